//! The repository that is bisected. The user's checkout, index and refs are never touched.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::app::terminal;
use crate::data::exit::{Failure, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Commit(pub String);

impl Commit {
    pub fn named(revision: &str) -> Result<Self> {
        git(None, ["rev-parse", "--git-dir"])
            .map_err(|failure| failure.within("bisect runs inside a git repository"))?;
        git(None, ["rev-parse", "--verify", "--quiet", "--end-of-options", &format!("{revision}^{{commit}}")])
            .map(Self)
            .map_err(|_| Failure::usage(format!("{revision} names no commit of this repository; check the name, or fetch it (a CI clone may be shallow)")))
    }

    pub fn short(&self) -> &str {
        self.0.get(..10).unwrap_or(&self.0)
    }

    /// The short name and the subject.
    pub fn describe(&self) -> String {
        let subject =
            git(None, ["log", "-1", "--no-show-signature", "--format=%s", &self.0, "--"]).unwrap_or_default();
        crate::data::text::printable(&format!(
            "{} {}",
            self.short(),
            crate::data::text::excerpt(&subject, 60)
        ))
    }

    pub fn descends_from(&self, other: &Self) -> bool {
        git(None, ["merge-base", "--is-ancestor", &other.0, &self.0]).is_ok()
    }
}

/// The commits that could be the first bad one, `bad` among them. Those that would halve the rest best come first.
pub fn suspects(bad: &Commit, good: &[Commit]) -> Result<Vec<Commit>> {
    let good = good.iter().map(|commit| format!("^{}", commit.0));
    let arguments = ["rev-list", "--bisect-all", &bad.0].map(str::to_owned).into_iter().chain(good);
    let listed = git(None, arguments.chain(["--".to_owned()]))?;
    Ok(listed.lines().filter_map(|line| line.split(' ').next()).map(|name| Commit(name.to_owned())).collect())
}

/// A checkout in a temporary folder, removed on drop.
pub struct Worktree {
    pub path: PathBuf,
    _parent: TempDir,
}

impl Worktree {
    pub fn add(commit: &Commit) -> Result<Self> {
        let parent = TempDir::with_prefix("llmbench-bisect-")
            .map_err(|error| Failure::cannot_measure(format!("cannot create a temporary folder: {error}")))?;
        let path = parent.path().join("llmbench-bisect");
        git(
            None,
            ["worktree".as_ref(), "add".as_ref(), "--detach".as_ref(), path.as_os_str(), commit.0.as_ref()],
        )?;
        Ok(Self { path, _parent: parent })
    }

    /// Untracked files stay, so that builds are incremental.
    pub fn check_out(&self, commit: &Commit) -> Result<()> {
        git(Some(&self.path), ["checkout", "--force", "--detach", &commit.0, "--"]).map(drop)
    }
}

impl Drop for Worktree {
    fn drop(&mut self) {
        let arguments = ["worktree", "remove", "--force"].map(OsStr::new);
        if let Err(failure) = git(None, arguments.into_iter().chain([self.path.as_os_str()])) {
            terminal::say(&format!("warning: {failure}; `git worktree prune` clears what is left"));
        }
    }
}

fn git(directory: Option<&Path>, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
    let mut command = Command::new("git");
    // In a group of its own, Ctrl-C cannot stop it halfway.
    command.args(["-c", "core.hooksPath=/dev/null"]).args(arguments).stdin(Stdio::null()).process_group(0);
    // Inside a hook these point at the user's checkout.
    command.env_remove("GIT_INDEX_FILE");
    if let Some(directory) = directory {
        command.current_dir(directory).env_remove("GIT_DIR").env_remove("GIT_WORK_TREE");
    }
    let output = command.output().map_err(|error| Failure::usage(format!("cannot run git: {error}")))?;
    if !output.status.success() {
        return Err(Failure::usage(format!("git: {}", String::from_utf8_lossy(&output.stderr).trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

//! Which commit a run measured, for `history`.

use std::process::{Command, Stdio};

/// That of the CI job, or else of the repository in which llmbench was started.
pub fn current() -> Option<String> {
    let of_ci = ["GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "GIT_COMMIT"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok().filter(|commit| is_hash(commit)));
    of_ci.or_else(|| {
        let git = Command::new("git").args(["rev-parse", "HEAD"]).stdin(Stdio::null()).output().ok()?;
        Some(String::from_utf8(git.stdout).ok()?.trim().to_owned()).filter(|commit| is_hash(commit))
    })
}

fn is_hash(text: &str) -> bool {
    (7..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

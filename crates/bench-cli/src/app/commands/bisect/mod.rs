//! `llmbench bisect`: the commit that made a server slower.

mod git;
mod regression;

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::json;

use super::ab_test::{AbFlags, AbRequest, SideFailure};
use super::measure::{Context, with_context};
use crate::analysis::compare::Comparison;
use crate::analysis::run::Run;
use crate::app::cli::Settings;
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::Folder;
use crate::data::secrets;
use crate::data::turns::Role;
use crate::data::verdict::Verdict;
use crate::load::process::Process;
use git::{Commit, Worktree};
use regression::Regression;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench bisect --good b6000 --bad master --build 'cmake -B build && cmake --build build -t llama-server' \\
                  --serve 'build/bin/llama-server -m /models/m.gguf --port {port}' --input-tokens 2500

Both commands run at the top of a temporary worktree. The last line of the output is the first bad commit.

Exit codes: 0 found, 2 --bad is no worse than --good, 3 one of those two does not build or start, 4 inconclusive.")]
#[command(mut_arg("serve", |flag| flag.required(true).help("A shell command that starts a revision's server on {port}")))]
#[command(mut_arg("url", |flag| flag.help("Where a command without {port} will listen")))]
pub struct Bisect {
    /// A revision without the regression
    #[arg(long, value_name = "REV")]
    good: String,
    /// A later revision that has it
    #[arg(long, value_name = "REV")]
    bad: String,
    /// A shell command that builds a revision; where it fails, the revision is skipped
    #[arg(long, value_name = "COMMAND")]
    build: Option<String>,
    #[command(flatten)]
    ab_test: AbFlags,
}

struct Bisection<'a> {
    request: &'a AbRequest,
    build: Option<&'a str>,
    settings: &'a [Settings],
    /// The good revision stays built here, to be measured afresh against each of the others.
    baseline: Worktree,
    candidate: Worktree,
}

impl Bisect {
    pub fn execute(self) -> Result<Exit> {
        self.build.iter().for_each(|build| secrets::register_in_command(build));
        let request = self.ab_test.load()?;
        let settings = request.measurement.steps()?;
        let ab_test = request.ab_test(&settings, &settings)?;
        let out = settings.first().and_then(|step| step.out.as_deref());
        Folder::check(out)?;
        let (good, bad) = (Commit::named(&self.good)?, Commit::named(&self.bad)?);
        if good == bad || !bad.descends_from(&good) {
            return Err(Failure::usage(format!(
                "--good {} must be an ancestor of --bad {}",
                self.good, self.bad
            )));
        }
        if settings.iter().any(|step| step.dry_run) {
            let commits = git::suspects(&bad, &[good])?.len();
            return ab_test.dry_run(&format!(
                "{commits} commits need about {} comparisons.\n",
                comparisons(commits) + 1
            ));
        }
        with_context(async |context| {
            let bisection = Bisection {
                request: &request,
                build: self.build.as_deref(),
                settings: &settings,
                baseline: Worktree::add(&good)?,
                candidate: Worktree::add(&bad)?,
            };
            let (regression, folder) = bisection.confirm(context, &good, &bad, out).await?;
            bisection.narrow(context, good, bad, &regression, &folder).await
        })
    }
}

fn comparisons(commits: usize) -> u32 {
    commits.next_power_of_two().ilog2()
}

impl Bisection<'_> {
    /// Shows that the ends differ. That comparison is the run in the run folder, and the others go below it.
    async fn confirm(
        &self,
        context: &mut Context,
        good: &Commit,
        bad: &Commit,
        out: Option<&Path>,
    ) -> Result<(Regression, PathBuf)> {
        terminal::say(&format!("Checking that {} is worse than {}", bad.describe(), good.describe()));
        self.build(context, &self.baseline).await.map_err(|failure| failure.within("--good"))?;
        let folder = out.map_or_else(Folder::unused_path, Path::to_owned);
        let run = self.measure(context, bad, &folder, |so_far| so_far.is_open()).await.map_err(|failed| {
            failed.failure.within(if failed.role == Role::Candidate { "--bad" } else { "--good" })
        })?;
        match Comparison::so_far(&run).and_then(|ends| Some((ends.verdict?, Regression::shown_by(&ends)))) {
            Some((Verdict::Fail, regression)) => Ok((regression, folder)),
            Some((Verdict::Pass, _)) => Err(Failure::usage(
                "--bad is no worse than --good, so there is nothing to find; check that the workload shows the regression",
            )),
            _ if let Some(obstacle) = Comparison::so_far(&run).and_then(|mut ends| ends.obstacles.pop()) => {
                Err(Failure { exit: Exit::Inconclusive, message: format!("--bad cannot be held against --good: {obstacle}") })
            }
            _ => Err(Failure {
                exit: Exit::Inconclusive,
                message: "--bad cannot be told from --good, so the search would follow noise; raise --max-repeats or --requests".into(),
            }),
        }
    }

    async fn narrow(
        &self,
        context: &mut Context,
        good: Commit,
        mut bad: Commit,
        regression: &Regression,
        folder: &Path,
    ) -> Result<Exit> {
        let (mut good, mut skipped) = (vec![good], Vec::new());
        let suspects = loop {
            let suspects = git::suspects(&bad, &good)?;
            let Some(commit) =
                suspects.iter().find(|commit| **commit != bad && !skipped.contains(*commit)).cloned()
            else {
                break suspects;
            };
            terminal::say(&format!("\n{} commits are left; trying {}", suspects.len(), commit.describe()));
            let is_open = |so_far: &Comparison| {
                regression.judge(so_far) == Verdict::Inconclusive && !so_far.has_broken_work()
            };
            let verdict = match self.measure(context, &commit, &folder.join(commit.short()), is_open).await {
                Ok(run) => Comparison::so_far(&run).map_or(Verdict::Inconclusive, |revision| {
                    let verdict = regression.judge(&revision);
                    if verdict == Verdict::Pass && revision.verdict != Some(verdict) {
                        terminal::say(
                            "This revision would not pass a gate, but it clearly lacks the regression that --bad has.",
                        );
                    }
                    verdict
                }),
                Err(SideFailure { role: Role::Candidate, failure }) if failure.exit != Exit::Interrupted => {
                    terminal::say(&failure.message);
                    Verdict::Inconclusive
                }
                Err(failed) => {
                    let last_good = good.last().map_or("", Commit::short);
                    terminal::say(&format!("To go on from here: --good {last_good} --bad {}", bad.short()));
                    return Err(failed.failure);
                }
            };
            terminal::print_unless_json(&format!(
                "\n{}: {}\n",
                ["good", "skipped", "bad"][verdict as usize],
                commit.describe()
            ))?;
            match verdict {
                Verdict::Pass => good.push(commit),
                Verdict::Inconclusive => skipped.push(commit),
                Verdict::Fail => bad = commit,
            }
        };
        let is_found = suspects.len() <= 1;
        let answer = if is_found {
            format!("The first bad commit is {}\n{}", bad.describe(), bad.0)
        } else {
            let lines: String = suspects.iter().map(|commit| format!("\n  {}", commit.describe())).collect();
            format!("Skipped commits hide the first bad one. It is one of:{lines}")
        };
        let hashes: Vec<_> = suspects.iter().map(|commit| &commit.0).collect();
        let json =
            || json!({"answer": answer, "first_bad_commit": is_found.then_some(&bad.0), "suspects": hashes});
        terminal::answer(|| format!("\n{answer}\n"), json)?;
        Ok(if is_found { Exit::Success } else { Exit::Inconclusive })
    }

    async fn measure(
        &self,
        context: &mut Context,
        commit: &Commit,
        out: &Path,
        is_open: impl Fn(&Comparison) -> bool,
    ) -> Result<Run, SideFailure> {
        let prepared = async {
            self.candidate.check_out(commit)?;
            self.build(context, &self.candidate).await?;
            self.request.ab_test(self.settings, self.settings)
        };
        let mut ab_test = prepared.await.map_err(|failure| SideFailure { role: Role::Candidate, failure })?;
        ab_test.set_directory(Role::Baseline, &self.baseline.path);
        ab_test.set_directory(Role::Candidate, &self.candidate.path);
        ab_test.measure(context, Some(out), is_open).await
    }

    async fn build(&self, context: &Context, worktree: &Worktree) -> Result<()> {
        let Some(command) = self.build else { return Ok(()) };
        terminal::say(&format!("Building: {}", secrets::scrub_command(command)));
        let mut build = Process::shell(command, Some(&worktree.path))?;
        while !context.interrupt.is_cancelled() {
            match build.exit_status() {
                Some(status) if status.success() => return Ok(()),
                Some(status) => {
                    return Err(Failure::cannot_measure(format!(
                        "the build {}",
                        build.exit_report(status).await
                    )));
                }
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
        Err(Failure { exit: Exit::Interrupted, message: "interrupted".into() })
    }
}

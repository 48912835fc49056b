//! `bisect` in a real repository whose commits set the engine's speed.

use std::process::Command;

use rustix::process::{Pid, Signal, test_kill_process};

use crate::support::{BINARY, Sandbox, wait_until};

const FAST: &str = "--sim-step-ms 6";
const SLOW: &str = "--sim-step-ms 30";
const DOES_NOT_START: &str = "--no-such-flag";
const DOES_NOT_BUILD: &str = "broken";

struct Repository {
    sandbox: Sandbox,
    commits: Vec<String>,
}

impl Repository {
    fn with(history: &[&str]) -> Self {
        let mut repository = Self { sandbox: Sandbox::new(), commits: Vec::new() };
        repository.git("init --quiet");
        repository.sandbox.write(".git/info/exclude", "/runs\n/tmp");
        std::fs::create_dir(repository.sandbox.path("tmp")).unwrap();
        for (number, flags) in history.iter().enumerate() {
            repository.sandbox.write("source", flags);
            repository.git("add source");
            repository.git(&format!(
                "-c user.name=test -c user.email=test@example.com commit --allow-empty -m {number}"
            ));
            repository.commits.push(repository.git("rev-parse HEAD").trim().to_owned());
        }
        repository.sandbox.write("source", "work in progress");
        repository
    }

    fn git(&self, line: &str) -> String {
        let mut git = Command::new("git");
        git.args(line.split(' ')).current_dir(self.sandbox.path("")).env("GIT_CONFIG_GLOBAL", "/dev/null");
        let output = git.output().unwrap();
        assert!(output.status.success(), "git {line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn bisect(&self, good: usize, bad: usize, build: &str) -> String {
        format!(
            "bisect --good {} --bad {} --build '{build}' \
             --serve 'exec {BINARY} serve --model builtin:simulated $(cat built) --port {{port}}' \
             --input-tokens 30 --output-tokens 3 --requests 3 --repeats 3 --max-regression 100%,throughput=off",
            self.commits[good], self.commits[bad]
        )
    }

    #[track_caller]
    fn assert_untouched(&self) {
        assert_eq!(self.git("status --porcelain"), " M source\n");
        assert_eq!(self.git("rev-parse HEAD").trim(), self.commits.last().unwrap());
        assert_eq!(self.git("worktree list").lines().count(), 1);
    }
}

const BUILD: &str = "! grep broken source && cp source built";

#[test]
fn it_finds_the_commit_past_those_that_do_not_build_or_start() {
    let repository = Repository::with(&[FAST, FAST, DOES_NOT_BUILD, DOES_NOT_START, FAST, SLOW, SLOW]);
    let ran = repository.sandbox.run(&repository.bisect(0, 6, BUILD));
    ran.exits(0).says("skipped:");
    assert_eq!(ran.stdout.lines().last().unwrap(), repository.commits[5]);
    repository.assert_untouched();
}

#[test]
fn it_names_every_suspect_where_skipped_commits_hide_the_first() {
    let repository = Repository::with(&[FAST, DOES_NOT_BUILD, DOES_NOT_START, SLOW]);
    let ran = repository.sandbox.run(&repository.bisect(0, 3, BUILD));
    let suspects = ran.exits(4).stdout.split("It is one of").nth(1).unwrap();
    assert!(repository.commits[1..].iter().all(|commit| suspects.contains(&commit[..10])), "{suspects}");
}

#[test]
fn it_refuses_ends_that_do_not_differ() {
    let repository = Repository::with(&[SLOW, FAST, DOES_NOT_BUILD]);
    let sandbox = &repository.sandbox;
    sandbox
        .run(&(repository.bisect(0, 1, BUILD) + " --max-repeats 60"))
        .exits(2)
        .says("no worse than --good");
    sandbox.run(&repository.bisect(1, 0, BUILD)).exits(2).says("must be an ancestor");
    sandbox.run(&repository.bisect(0, 2, BUILD)).exits(3).says("--bad: the build ended");
    sandbox
        .run("bisect --good nothing --bad HEAD --serve 'x {port}'")
        .exits(2)
        .says("nothing names no commit");
    repository.assert_untouched();
}

#[test]
fn ctrl_c_leaves_no_worktree_and_no_process() {
    let repository = Repository::with(&[FAST, SLOW]);
    let sandbox = &repository.sandbox;
    let note = sandbox.path("tmp/note");
    let build = format!("echo $$ $PWD > {}; exec sleep 600", note.display());
    let running = sandbox.start(&repository.bisect(0, 1, &build));
    wait_until("the build has begun", || std::fs::read(&note).is_ok_and(|text| text.ends_with(b"\n")));
    running.signal(Signal::INT);
    running.finish().exits(130);
    let note = sandbox.read("tmp/note");
    let (pid, worktree) = note.trim().split_once(' ').unwrap();
    assert!(test_kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap()).is_err());
    assert!(!std::path::Path::new(worktree).exists());
    repository.assert_untouched();
}

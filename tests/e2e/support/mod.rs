//! Runs the binary in a folder of its own, and starts servers for it.

pub mod mock;
pub mod schema;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_llmbench");

/// A working directory that is removed afterwards.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    pub fn lines(&self, name: &str) -> Vec<Value> {
        self.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// `line` is what would follow `llmbench` in a shell.
    pub fn command(&self, line: &str) -> Command {
        self.command_after("", line)
    }

    /// The same, after shell commands such as `ulimit -n 256;`.
    pub fn command_after(&self, prelude: &str, line: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{prelude} exec \"$0\" {line}"), BINARY]).current_dir(self.0.path());
        for name in [
            "LLMBENCH_API_KEY",
            "OPENAI_API_KEY",
            "ANTHROPIC_API_KEY",
            "OPENAI_BASE_URL",
            "ANTHROPIC_BASE_URL",
            "GITHUB_STEP_SUMMARY",
            "JOB_COMPLETION_INDEX",
        ] {
            command.env_remove(name);
        }
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        self.command(line).output().unwrap().into()
    }

    pub fn start(&self, line: &str) -> Running {
        Running(Some(self.command(line).spawn().unwrap()))
    }

    /// Runs a command that must succeed, with `--out run`, and gives its `run.json`.
    #[track_caller]
    pub fn measure(&self, line: &str) -> Value {
        let _ = std::fs::remove_dir_all(self.path("run"));
        self.run(&format!("{line} --out run")).exits(0);
        let run = self.json("run/run.json");
        schema::assert_fits("", &run);
        run
    }
}

pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert_eq!(self.code, Some(code), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    /// On either stream, wherever lines were wrapped.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        let words: Vec<&str> = self.stdout.split_whitespace().chain(self.stderr.split_whitespace()).collect();
        assert!(words.join(" ").contains(text), "no {text:?} in\n{}\n{}", self.stdout, self.stderr);
        self
    }
}

/// A child process that is killed on drop.
pub struct Running(Option<Child>);

impl Running {
    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(self.0.as_ref().unwrap());
        kill_process(pid, signal).unwrap();
        // A thread on another core runs on for a moment after the signal is sent.
        if signal == Signal::STOP {
            waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)
                .unwrap();
        }
    }

    pub fn finish(mut self) -> Ran {
        self.0.take().unwrap().wait_with_output().unwrap().into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = (child.kill(), child.wait());
        }
    }
}

/// `llmbench serve` on a free port.
pub struct Engine {
    pub url: String,
    _process: Running,
}

impl Engine {
    pub fn start(flags: &str) -> Self {
        Self::start_after("", flags)
    }

    /// The same, after shell commands such as `ulimit -n 256;`.
    pub fn start_after(prelude: &str, flags: &str) -> Self {
        let mut command = Command::new("sh");
        let mut child = command
            .args(["-c", &format!("{prelude} exec \"$0\" \"$@\""), BINARY, "serve", "--port", "0"])
            .args(shlex::split(flags).unwrap())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (stdout, process) = (child.stdout.take().unwrap(), Running(Some(child)));
        let line =
            BufReader::new(stdout).lines().next().expect("the engine ended without listening").unwrap();
        Self { url: line.strip_prefix("listening on ").unwrap().to_owned(), _process: process }
    }
}

/// Polls until `condition` holds. The limit only keeps a broken test from hanging.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The codes of a run's findings, but for `client-limited`, which a busy machine can add to any run.
pub fn finding_codes(run: &Value) -> Vec<&str> {
    let codes = run["findings"].as_array().unwrap().iter().map(|finding| finding["code"].as_str().unwrap());
    codes.filter(|code| *code != "client-limited").collect()
}

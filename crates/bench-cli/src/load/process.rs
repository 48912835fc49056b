//! Servers that llmbench starts, and that never outlive it.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::data::exit::{Failure, Result};
use crate::data::text;

/// Runs its arguments beside a watchdog in the same process group. The watchdog reads a pipe that only llmbench
/// writes to, so it ends the group however llmbench dies, `kill -9` included.
const WITH_WATCHDOG: &str = r#"exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill -s TERM 0; sleep 5; kill -s KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-"#;

/// How long a server may take to shut down before it is killed.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const KEPT_LINES: usize = 20;
const LONGEST_LINE: u64 = 4096;

type Tail = Arc<Mutex<VecDeque<String>>>;

/// A process and its descendants, ended on drop.
pub struct Process {
    child: Child,
    /// Its closing tells the watchdog that llmbench is gone.
    _watchdog_pipe: Option<ChildStdin>,
    output: Tail,
    /// A port whose closing shows that the server behind a shell is gone too.
    pub port: Option<u16>,
}

impl Process {
    pub fn shell(command: &str, directory: Option<&Path>) -> Result<Self> {
        Self::start(&["sh", "-c", command].map(str::to_owned), directory, false)
    }

    /// With `echo`, what the process writes to standard error is shown as it comes.
    pub fn start(arguments: &[String], directory: Option<&Path>, echo: bool) -> Result<Self> {
        let mut command = Command::new("sh");
        command.args(["-c", WITH_WATCHDOG, "sh"]).args(arguments).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if let Some(directory) = directory {
            command.current_dir(directory);
        }
        let mut child =
            command.spawn().map_err(|error| Failure::cannot_measure(format!("cannot start sh: {error}")))?;
        let output = Tail::default();
        follow(child.stdout.take(), output.clone(), false);
        follow(child.stderr.take(), output.clone(), echo);
        Ok(Self { _watchdog_pipe: child.stdin.take(), child, output, port: None })
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// The last lines of its output.
    pub fn output(&self) -> Vec<String> {
        self.output.lock().map(|lines| lines.iter().cloned().collect()).unwrap_or_default()
    }

    /// Describes an exit, with the last lines of output.
    pub async fn exit_report(&self, status: ExitStatus) -> String {
        // The last lines may still be in the pipe.
        tokio::time::sleep(Duration::from_millis(100)).await;
        let lines: String = self.output().iter().map(|line| format!("\n  | {line}")).collect();
        format!("ended ({status}){lines}")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The watchdog ignores TERM and keeps the group alive, so its id cannot have passed to another.
        let group = Pid::from_child(&self.child);
        let _ = kill_process_group(group, Signal::TERM);
        let began = Instant::now();
        while (self.exit_status().is_none() || self.port.is_some_and(is_listening))
            && began.elapsed() < SHUTDOWN_TIMEOUT
        {
            std::thread::sleep(Duration::from_millis(10));
        }
        let _ = kill_process_group(group, Signal::KILL);
        let _ = self.child.wait();
    }
}

fn follow(pipe: Option<impl Read + Send + 'static>, tail: Tail, echo: bool) {
    let Some(mut pipe) = pipe.map(BufReader::new) else { return };
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        while pipe.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut bytes).is_ok_and(|read| read > 0) {
            let line = text::printable(String::from_utf8_lossy(&bytes).trim_end());
            bytes.clear();
            // An error is shown once, in the exit report.
            if echo && !line.starts_with("error") {
                log::info!("engine: {line}");
            }
            let Ok(mut tail) = tail.lock() else { return };
            if tail.len() == KEPT_LINES {
                tail.pop_front();
            }
            tail.push_back(line);
        }
    });
}

pub fn is_listening(port: u16) -> bool {
    TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), Duration::from_millis(200)).is_ok()
}

pub fn free_port() -> Result<u16> {
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
    address
        .map(|address| address.port())
        .map_err(|error| Failure::cannot_measure(format!("no free port: {error}")))
}

//! Starts a real server on free loopback ports, and ends it again.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group};
use tempfile::NamedTempFile;

use crate::support::wait_until;

/// A file or folder below `$LLMBENCH_SERVERS`.
pub fn installed(path: &str) -> String {
    let servers = std::env::var("LLMBENCH_SERVERS")
        .expect("set LLMBENCH_SERVERS to the folder that .ci/extended installs in");
    let path = Path::new(&servers).join(path);
    let found =
        path.canonicalize().unwrap_or_else(|error| panic!("{} is not installed: {error}", path.display()));
    found.display().to_string()
}

/// A file below `tests/servers`.
pub fn script(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/servers").join(path)
}

pub struct RealServer {
    pub url: String,
    pub port: u16,
    /// It leads a process group of its own, which holds whatever it starts.
    child: Child,
    log: NamedTempFile,
}

impl RealServer {
    /// SmolLM2 in Q8_0 as `smollm2`, with more flags for `llama-server`.
    pub fn llama_cpp(flags: &str) -> Self {
        let port = free_ports();
        let arguments = [&port.to_string(), "q8_0", "--alias", "smollm2"].map(str::to_owned);
        let arguments: Vec<String> = arguments.into_iter().chain(shlex::split(flags).unwrap()).collect();
        Self::start("llama.cpp", port, &arguments, ("/health", "ok"))
    }

    /// SmolLM2 in Q8_0 as `smollm2:latest`.
    pub fn ollama() -> Self {
        let port = free_ports();
        Self::start(
            "ollama",
            port,
            &[port.to_string(), installed("llama.cpp/q8_0.gguf")],
            ("/api/tags", "smollm2"),
        )
    }

    /// The scripted models of `tests/servers/triton/models`. gRPC is on the next port, and metrics on the one after.
    pub fn triton() -> Self {
        let port = free_ports();
        let mut server = Self::start("triton", port, &[port.to_string()], ("/v2/health/ready", ""));
        server.wait_for(port + 2, ("/metrics", "nv_inference"));
        server
    }

    /// vLLM's Rust frontend over a scripted engine, as `smollm2`.
    pub fn vllm() -> Self {
        let port = free_ports();
        Self::start(
            "vllm-rs",
            port,
            &[installed("llama.cpp/model"), port.to_string()],
            ("/v1/models", "smollm2"),
        )
    }

    /// One of the servers of `tests/servers/tasks/start.sh`.
    pub fn for_task(task: &str) -> Self {
        let port = free_ports();
        Self::start("tasks", port, &[port.to_string(), task.into()], ("/health", "ok"))
    }

    /// Ollama with an embedding model.
    pub fn ollama_embedding() -> Self {
        let port = free_ports();
        Self::start(
            "ollama",
            port,
            &[port.to_string(), installed("tasks/embed.gguf")],
            ("/api/tags", "smollm2"),
        )
    }

    /// The whole of vLLM over a card that follows its grammars, with more flags for `vllm serve`.
    pub fn guided_vllm(flags: &str) -> Self {
        let (port, template) =
            (free_ports(), installed("tasks/llama.cpp/models/templates/Qwen-Qwen2.5-7B-Instruct.jinja"));
        let own = "--distributed-executor-backend guided.Guided --no-async-scheduling --enable-prompt-tokens-details \
               --enable-auto-tool-choice --tool-call-parser hermes";
        let mut arguments =
            vec![installed("llama.cpp/model"), port.to_string(), "--chat-template".into(), template];
        arguments.extend(shlex::split(&format!("{own} {flags}")).unwrap());
        Self::start("vllm", port, &arguments, ("/v1/models", "smollm2"))
    }

    /// vLLM itself over a stand-in for the card, as `smollm2`, with more flags for `vllm serve`.
    pub fn python_vllm(flags: &str) -> Self {
        let port = free_ports();
        let mut arguments = vec![installed("llama.cpp/model"), port.to_string()];
        arguments.extend(shlex::split(flags).unwrap());
        Self::start("vllm", port, &arguments, ("/v1/models", "smollm2"))
    }

    /// SGLang itself over a stand-in for the card, as `smollm2`. It needs a network with only loopback.
    pub fn sglang() -> Self {
        let port = free_ports();
        Self::start("sglang", port, &[port.to_string()], ("/v1/models", "smollm2"))
    }

    /// Dynamo over two of NVIDIA's mock workers, and so many that only prefill. It needs such a network too, in which
    /// its further ports are free.
    pub fn dynamo(prefill_workers: usize) -> Self {
        let (port, workers) = (free_ports(), [("PREFILL_WORKERS", prefill_workers.to_string())]);
        let arguments = [port.to_string(), "--max-model-len".into(), "4096".into()];
        let mut server = Self::start_with("dynamo", port, &arguments, &workers, ("/v1/models", "smollm2"));
        for worker in 0..2 + prefill_workers as u16 {
            server.wait_for(port, ("/health", &format!(":{}/", port + 20 + worker)));
        }
        server
    }

    fn start(name: &str, port: u16, arguments: &[String], sign_of_life: (&str, &str)) -> Self {
        Self::start_with(name, port, arguments, &[], sign_of_life)
    }

    fn start_with(
        name: &str,
        port: u16,
        arguments: &[String],
        variables: &[(&str, String)],
        sign_of_life: (&str, &str),
    ) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || log.as_file().try_clone().unwrap();
        let mut command = Command::new(script(&format!("{name}/start.sh")));
        command.arg(installed(name)).args(arguments).envs(variables.iter().cloned()).process_group(0);
        let child = command.stdin(Stdio::null()).stdout(output()).stderr(output()).spawn().unwrap();
        let mut server = Self { url: format!("http://127.0.0.1:{port}"), port, child, log };
        server.wait_for(port, sign_of_life);
        server
    }

    fn wait_for(&mut self, port: u16, (route, text): (&str, &str)) {
        wait_until(&format!("{route} answers"), || {
            assert_eq!(self.child.try_wait().unwrap(), None, "the server ended");
            get(port, route).is_some_and(|reply| reply.get(9..12) == Some("200") && reply.contains(text))
        });
    }
}

impl Drop for RealServer {
    fn drop(&mut self) {
        let (group, began) = (Pid::from_child(&self.child), Instant::now());
        // Given the chance, Triton removes its shared memory.
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill_process(group, Signal::TERM);
        }
        while matches!(self.child.try_wait(), Ok(None)) && began.elapsed() < Duration::from_secs(10) {
            std::thread::sleep(Duration::from_millis(20));
        }
        if test_kill_process_group(group).is_ok() {
            let _ = kill_process_group(group, Signal::KILL);
        }
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log =
                String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap_or_default()).into_owned();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("The server's last words:\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}

/// The first of three free ports in a row. They lie below those that the system hands out, so that no other
/// socket takes one while the server starts.
fn free_ports() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let place = (std::process::id() % 4000 * 16 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 4000;
        let first = 20_000 + 3 * place as u16;
        if (first..first + 3).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok()) {
            return first;
        }
    }
}

fn get(port: u16, route: &str) -> Option<String> {
    let (mut socket, mut reply) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
    socket.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
    socket
        .write_all(format!("GET {route} HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: close\r\n\r\n").as_bytes())
        .ok()?;
    socket.read_to_string(&mut reply).ok()?;
    Some(reply)
}

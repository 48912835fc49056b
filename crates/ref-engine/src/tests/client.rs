//! A served engine, and a bare HTTP client that shows each write and how the body ended.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::runtime::Runtime;

use crate::ServeOptions;
use crate::http::Server;

/// Only a broken engine takes this long.
const PATIENCE: Duration = Duration::from_secs(40);

pub struct Served {
    address: SocketAddr,
    _runtime: Runtime,
}

pub struct Reply {
    pub status: u16,
    pub head: String,
    /// The body, as the server wrote it.
    pub writes: Vec<String>,
    pub ended_cleanly: bool,
}

impl Served {
    pub fn start(flags: &str, files: Option<&Path>) -> Self {
        let options =
            ServeOptions::from_flags(&format!("--port 0 --device cpu --threads 2 {flags}")).unwrap();
        let runtime = Runtime::new().unwrap();
        let server = runtime
            .block_on(Server::start(
                options,
                crate::Downloaded { model: files.map(Path::to_owned), draft: None },
            ))
            .unwrap();
        let address = server.address();
        runtime.spawn(server.run());
        Self { address, _runtime: runtime }
    }

    /// The simulated model, with steps that take no time unless `flags` say otherwise.
    pub fn simulated(flags: &str) -> Self {
        let free = "--sim-step-ms 0 --sim-prefill-ms 0 --sim-decode-ms 0 --sim-attention-ms 0";
        Self::start(&format!("--model builtin:simulated {free} {flags}"), None)
    }

    /// Sends a request and leaves the reply unread. Dropping the result hangs up.
    pub fn send(&self, method: &str, path: &str, body: impl ToString) -> TcpStream {
        let body = body.to_string();
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\nContent-Length: {}",
            body.len()
        );
        self.begin(&format!("{head}\r\n\r\n{body}"))
    }

    /// Opens a connection and sends any text.
    pub fn begin(&self, text: &str) -> TcpStream {
        let mut connection = TcpStream::connect(self.address).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        // The server may refuse a body before it has all been written.
        let _ = connection.write_all(text.as_bytes());
        connection
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Reply {
        Reply::read(self.send("POST", path, body))
    }

    pub fn get(&self, path: &str) -> Reply {
        Reply::read(self.send("GET", path, ""))
    }

    /// Waits until the series whose line holds `series` has this value.
    #[track_caller]
    pub fn await_metric(&self, series: &str, value: usize) {
        let (start, ending) = (Instant::now(), format!("}} {value}"));
        loop {
            let metrics = self.get("/metrics").writes.concat();
            if metrics
                .lines()
                .any(|line| line.starts_with("llmbench:") && line.contains(series) && line.ends_with(&ending))
            {
                return;
            }
            assert!(start.elapsed() < PATIENCE, "{series} never became {value}:\n{metrics}");
            thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Reply {
    pub fn read(mut connection: TcpStream) -> Self {
        let mut bytes = Vec::new();
        // A reset shows as a body that did not end cleanly.
        let _ = connection.read_to_end(&mut bytes);
        let text = String::from_utf8(bytes).unwrap();
        let Some((head, mut body)) = text.split_once("\r\n\r\n") else {
            return Self { status: 0, head: text, writes: Vec::new(), ended_cleanly: false };
        };
        let (status, head) = (head[9..12].parse().unwrap(), head.to_owned());
        if !head.contains("transfer-encoding: chunked") {
            return Self { status, head, writes: vec![body.to_owned()], ended_cleanly: true };
        }
        let mut writes = Vec::new();
        while let Some((len @ 1.., rest)) =
            body.split_once("\r\n").map(|(len, rest)| (usize::from_str_radix(len, 16).unwrap(), rest))
        {
            writes.push(rest[..len].to_owned());
            body = &rest[len + 2..];
        }
        Self { status, head, writes, ended_cleanly: body == "0\r\n\r\n" }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.writes.concat()).unwrap()
    }

    /// `[DONE]` comes as a string.
    pub fn events(&self) -> Vec<Value> {
        let parse =
            |data: &str| if data == "[DONE]" { data.into() } else { serde_json::from_str(data).unwrap() };
        self.writes
            .concat()
            .split_terminator("\n\n")
            .map(|event| parse(event.strip_prefix("data: ").unwrap()))
            .collect()
    }

    /// The text at `pointer` in all events, joined.
    pub fn streamed_text(&self, pointer: &str) -> String {
        self.events().iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
    }
}

//! A server that sends tokens at fixed intervals and records when it really did, so that a client's error can be measured.
//! It shares no code with the client's protocols. `GET /truth` gives the record since it was last asked.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::Instant;

use super::arrival;

const LARGEST_REQUEST: usize = 16 << 20;
const MOST_TOKENS: u64 = 100_000;

#[derive(Clone, Copy)]
pub struct Timing {
    pub first: Duration,
    pub gap: Duration,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Truth {
    pub requests: u64,
    pub tokens: u64,
    /// From the arrival of the request's last packet to the writing of the first token.
    pub ttft_ms_mean: f64,
    pub tpot_ms_mean: f64,
}

impl Truth {
    fn add(&mut self, tokens: u64, ttft_ms: f64, tpot_ms: f64) {
        self.requests += 1;
        self.tokens += tokens;
        self.ttft_ms_mean += (ttft_ms - self.ttft_ms_mean) / self.requests as f64;
        self.tpot_ms_mean += (tpot_ms - self.tpot_ms_mean) / self.requests as f64;
    }
}

pub async fn serve(port: u16, timing: Timing) -> io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_nodelay(true)?;
    arrival::ask_for_stamps(&socket)?;
    socket.bind(([127, 0, 0, 1], port).into())?;
    let listener = socket.listen(65_535)?;
    writeln!(io::stdout(), "listening on http://{}", listener.local_addr()?)?;
    let truth = Arc::new(Mutex::default());
    loop {
        tokio::spawn(serve_connection(listener.accept().await?.0, timing, truth.clone()));
    }
}

async fn serve_connection(mut stream: TcpStream, timing: Timing, truth: Arc<Mutex<Truth>>) -> io::Result<()> {
    let record = || truth.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    loop {
        let (head, body, arrived) = read_request(&stream).await?;
        let (status, reply) = match head.split(' ').take(2).collect::<Vec<_>>()[..] {
            ["post", "/v1/chat/completions"] => {
                let (tokens, ttft_ms, tpot_ms) = stream_answer(&mut stream, &body, arrived, timing).await?;
                record().add(tokens, ttft_ms, tpot_ms);
                stream.write_all(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n").await?;
                continue;
            }
            ["get", "/truth"] => (200, json!(std::mem::take(&mut *record()))),
            ["get", "/v1/models" | "/health"] => (200, json!({"data": [{"id": "metronome"}]})),
            _ => (404, json!({"error": "the metronome only streams chat completions"})),
        };
        let reply = reply.to_string();
        stream
            .write_all(
                format!("HTTP/1.1 {status} \r\ncontent-length: {}\r\n\r\n{reply}", reply.len()).as_bytes(),
            )
            .await?;
    }
}

async fn read_request(stream: &TcpStream) -> io::Result<(String, Vec<u8>, SystemTime)> {
    let mut bytes = Vec::new();
    while bytes.len() < LARGEST_REQUEST {
        let arrived = stream.async_io(Interest::READABLE, || arrival::read(stream, &mut bytes)).await?;
        let Some(end) = memchr::memmem::find(&bytes, b"\r\n\r\n") else { continue };
        let head = String::from_utf8_lossy(&bytes[..end]).to_lowercase();
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok())
            .unwrap_or(0);
        if bytes.len() - (end + 4) >= length {
            return Ok((head, bytes.split_off(end + 4), arrived));
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

/// Streams the answer but for its end marker, and gives its tokens, true TTFT and true TPOT.
async fn stream_answer(
    stream: &mut TcpStream,
    body: &[u8],
    arrived: SystemTime,
    timing: Timing,
) -> io::Result<(u64, f64, f64)> {
    let request: Value = serde_json::from_slice(body)?;
    let tokens = request["max_tokens"]
        .as_u64()
        .or(request["max_completion_tokens"].as_u64())
        .unwrap_or(16)
        .clamp(1, MOST_TOKENS);
    let prompt_tokens = memchr::memchr_iter(b' ', body).count().max(1);
    drop(request);
    let event = |rest: &str| {
        let event = format!(
            "data: {{\"id\":\"chatcmpl-metronome\",\"object\":\"chat.completion.chunk\",\"created\":1,\"model\":\"metronome\",{rest}}}\n\n"
        );
        format!("{:x}\r\n{event}\r\n", event.len())
    };
    let token =
        event(r#""choices":[{"index":0,"delta":{"content":" the"},"logprobs":null,"finish_reason":null}]"#);
    stream
        .write_all(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n",
        )
        .await?;
    let first_due = Instant::now() + timing.first.saturating_sub(arrived.elapsed().unwrap_or_default());
    let (mut first, mut last) = (arrived, arrived);
    for place in 0..tokens as u32 {
        tokio::time::sleep_until(first_due + timing.gap * place).await;
        last = SystemTime::now();
        if place == 0 {
            first = last;
        }
        stream.write_all(token.as_bytes()).await?;
    }
    let usage = event(&format!(
        r#""choices":[],"usage":{{"prompt_tokens":{prompt_tokens},"completion_tokens":{tokens}}}"#
    ));
    stream.write_all(usage.as_bytes()).await?;
    let ms = |from, to: SystemTime| to.duration_since(from).unwrap_or_default().as_secs_f64() * 1e3;
    Ok((tokens, ms(arrived, first), ms(first, last) / (tokens - 1).max(1) as f64))
}

//! A server for tests that plays a script on tokio's paused clock, so that times are exact and nothing sleeps.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::time::{Instant, Sleep};

use super::connection::{Connection, Request, Transport};
use crate::data::record::{Fault, Reuse};

/// A status, and the reads of the body with their times in milliseconds after the request.
#[derive(Clone, Default)]
pub struct Script {
    status: u16,
    reads: VecDeque<(u64, String)>,
    retry_after: Option<Duration>,
}

impl Script {
    pub fn ok() -> Self {
        Self { status: 200, ..Self::default() }
    }

    pub fn refuse(status: u16, message: &str) -> Self {
        Self { status, ..Self::default() }.raw(1, json!({"error": {"message": message}}).to_string())
    }

    pub fn retry_after(self, seconds: u64) -> Self {
        Self { retry_after: Some(Duration::from_secs(seconds)), ..self }
    }

    pub fn raw(mut self, ms: u64, bytes: impl Into<String>) -> Self {
        self.reads.push_back((ms, bytes.into()));
        self
    }

    pub fn event(self, ms: u64, data: Value) -> Self {
        self.raw(ms, format!("data: {data}\n\n"))
    }

    pub fn delta(self, ms: u64, delta: Value) -> Self {
        self.event(ms, json!({"choices": [{"delta": delta}]}))
    }

    pub fn chunks(self, field: &str, text: &str, first_ms: u64, gap_ms: u64, count: u64) -> Self {
        (0..count).fold(self, |script, place| script.delta(first_ms + place * gap_ms, json!({field: text})))
    }

    pub fn words(self, first_ms: u64, gap_ms: u64, count: u64) -> Self {
        self.chunks("content", " word", first_ms, gap_ms, count)
    }

    fn last_ms(&self) -> u64 {
        self.reads.back().map_or(0, |(ms, _)| *ms)
    }

    pub fn usage(self, input: u64, output: u64) -> Self {
        let ms = self.last_ms();
        self.event(ms, json!({"choices": [], "usage": {"prompt_tokens": input, "completion_tokens": output}}))
    }

    pub fn done(self) -> Self {
        let ms = self.last_ms();
        self.raw(ms, "data: [DONE]\n\n")
    }
}

type ScriptFn = dyn Fn(usize, &Value) -> Script + Send + Sync;

/// Lists the model `m`, and answers the n-th POST with the script for its number and body.
#[derive(Clone)]
pub struct Scripted {
    write: Arc<ScriptFn>,
    posts: Arc<AtomicUsize>,
    page: Option<Arc<dyn Fn() -> String + Send + Sync>>,
}

impl Scripted {
    pub fn new(write: impl Fn(usize, &Value) -> Script + Send + Sync + 'static) -> Self {
        Self { write: Arc::new(write), posts: Arc::default(), page: None }
    }

    /// Answers every other GET with this text.
    pub fn with_page(self, page: impl Fn() -> String + Send + Sync + 'static) -> Self {
        Self { page: Some(Arc::new(page)), ..self }
    }

    pub fn posts(&self) -> usize {
        self.posts.load(Ordering::Relaxed)
    }
}

impl Transport for Scripted {
    fn connection(&self) -> Box<dyn Connection> {
        let timer = Box::pin(tokio::time::sleep(Duration::ZERO));
        Box::new(ScriptedConnection {
            server: self.clone(),
            script: Script::default(),
            began: Instant::now(),
            timer,
        })
    }
}

struct ScriptedConnection {
    server: Scripted,
    script: Script,
    began: Instant,
    timer: Pin<Box<Sleep>>,
}

impl Connection for ScriptedConnection {
    fn open(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    fn send<'a>(&'a mut self, request: &'a Request) -> BoxFuture<'a, Result<u16, Fault>> {
        self.began = Instant::now();
        self.script = match &request.body {
            Some(body) => (self.server.write)(
                self.server.posts.fetch_add(1, Ordering::Relaxed),
                &serde_json::from_slice(body).unwrap(),
            ),
            None if request.route == "/v1/models" => Script::ok().raw(0, r#"{"data":[{"id":"m"}]}"#),
            None => match &self.server.page {
                Some(page) => Script::ok().raw(0, page()),
                None => Script::refuse(404, "no such route"),
            },
        };
        Box::pin(async { Ok(self.script.status) })
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>> {
        if let Some((ms, _)) = self.script.reads.front() {
            self.timer.as_mut().reset(self.began + Duration::from_millis(*ms));
            ready!(self.timer.as_mut().poll(cx));
        }
        Poll::Ready(self.script.reads.pop_front().map(|(_, text)| Ok(text.into())))
    }

    fn close(&mut self) {
        self.script.reads.clear();
    }

    fn reuse(&self) -> Reuse {
        Reuse::Ready
    }

    fn retry_after(&self) -> Option<Duration> {
        self.script.retry_after
    }
}

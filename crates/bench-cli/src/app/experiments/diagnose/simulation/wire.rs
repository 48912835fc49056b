//! The simulated server's OpenAI frontend, as a transport.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, Sleep};

use super::engine::{Engine, Job};
use super::profile::{Defect, Profile};
use crate::data::record::{Fault, Reuse};
use crate::load::transport::{Connection, Request, Transport};

#[derive(Clone)]
pub struct Server {
    profile: Arc<Profile>,
    jobs: UnboundedSender<Job>,
}

impl Server {
    pub fn start(profile: Profile) -> Self {
        let (jobs, inbox) = unbounded_channel();
        tokio::spawn(Engine::new(profile.clone()).serve(inbox));
        Self { profile: Arc::new(profile), jobs }
    }
}

impl Transport for Server {
    fn connection(&self) -> Box<dyn Connection> {
        let timer = Box::pin(tokio::time::sleep(Duration::ZERO));
        Box::new(SimulatedConnection { server: self.clone(), reads: None, next: None, timer, exchanges: 0 })
    }
}

struct SimulatedConnection {
    server: Server,
    reads: Option<UnboundedReceiver<(Instant, Bytes)>>,
    next: Option<(Instant, Bytes)>,
    timer: Pin<Box<Sleep>>,
    exchanges: u32,
}

impl SimulatedConnection {
    fn answer(&mut self, status: u16, body: Value) -> u16 {
        (self.reads, self.next) = (None, Some((Instant::now(), body.to_string().into())));
        status
    }

    fn generate(&mut self, body: &Value) -> u16 {
        const DELAYED_ACK_MS: f64 = 40.0;
        let profile = self.server.profile.clone();
        let text = body["messages"][0]["content"].as_str().unwrap().to_owned();
        let words = text.bytes().filter(|byte| *byte == b' ').count() as f64;
        let mut input = profile.template + (words * profile.tokens_per_word).round() as usize;
        let mut output = body["max_tokens"].as_u64().unwrap() as usize;
        let mut held_until = Instant::now();
        match profile.defect {
            Defect::Truncation { tokens } => input = input.min(tokens - 16),
            Defect::OutputCap { tokens } => output = output.min(tokens),
            Defect::Nagle if self.exchanges > 0 => {
                held_until += Duration::from_secs_f64((DELAYED_ACK_MS + 2.0 * profile.round_trip_ms) / 1e3);
            }
            _ => {}
        }
        if input + output > profile.context {
            return self.answer(400, json!({"error": {"message": "the context is too short"}}));
        }
        let (reply, reads) = unbounded_channel();
        (self.reads, self.next) = (Some(reads), None);
        let _ = self.server.jobs.send(Job {
            text,
            input,
            output,
            streams: body["stream"] == true,
            held_until,
            reply,
        });
        200
    }
}

impl Connection for SimulatedConnection {
    fn open(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    fn send<'a>(&'a mut self, request: &'a Request) -> BoxFuture<'a, Result<u16, Fault>> {
        let profile = &self.server.profile;
        let context = profile.lists_context.then_some(profile.context);
        let status = match &request.body {
            Some(body) if request.route == "/v1/chat/completions" => {
                self.generate(&serde_json::from_slice(body).unwrap())
            }
            None if request.route == "/v1/models" => {
                self.answer(200, json!({"data": [{"id": "m", "max_model_len": context}]}))
            }
            _ => self.answer(404, json!({})),
        };
        self.exchanges += 1;
        Box::pin(async move { Ok(status) })
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>> {
        if self.next.is_none()
            && let Some(reads) = &mut self.reads
        {
            self.next = ready!(reads.poll_recv(cx));
        }
        if let Some((arrives, _)) = self.next.as_ref().filter(|(arrives, _)| *arrives > Instant::now()) {
            self.timer.as_mut().reset(*arrives);
            ready!(self.timer.as_mut().poll(cx));
        }
        Poll::Ready(self.next.take().map(|(_, bytes)| Ok(bytes)))
    }

    fn close(&mut self) {
        (self.reads, self.next, self.exchanges) = (None, None, 0);
    }

    fn reuse(&self) -> Reuse {
        Reuse::Ready
    }
}

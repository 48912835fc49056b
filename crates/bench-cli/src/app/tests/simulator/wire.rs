//! The simulated server's gateway, router and OpenAI frontend, as a transport.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, Sleep};

use super::engine::{Blocked, Engine, Job};
use super::profile::{Injected, Profile};
use crate::data::record::{Fault, FaultKind, Reuse};
use crate::load::transport::{Connection, Request, Transport};

fn milliseconds(ms: f64) -> Duration {
    Duration::from_secs_f64(ms / 1e3)
}

#[derive(Clone)]
pub struct Server {
    profile: Arc<Profile>,
    replicas: Arc<[UnboundedSender<Job>]>,
    blocked: Blocked,
    gateway: Arc<Mutex<Gateway>>,
}

struct Gateway {
    rng: ChaCha8Rng,
    turn: usize,
    /// The starts of the latest long prompts, and where each went.
    prefixes: Vec<(String, usize)>,
    /// What the rate limit has let through and not yet made up for, and when that was.
    debt: (f64, Instant),
}

impl Server {
    pub fn start(profile: Profile) -> Self {
        let blocked = Arc::new(Mutex::new(Instant::now()));
        let replica = |place| {
            let (jobs, inbox) = unbounded_channel();
            tokio::spawn(Engine::new(profile.clone(), place, blocked.clone()).serve(inbox));
            jobs
        };
        let replicas: Arc<[_]> = (0..profile.replicas).map(replica).collect();
        if profile.others_per_s > 0.0 {
            tokio::spawn(other_clients(profile.clone(), replicas.clone()));
        }
        let rng = ChaCha8Rng::seed_from_u64(!profile.seed);
        let gateway = Gateway { rng, turn: 0, prefixes: Vec::new(), debt: (0.0, Instant::now()) };
        Self { profile: Arc::new(profile), replicas, blocked, gateway: Arc::new(Mutex::new(gateway)) }
    }

    /// The replica for the prompt, or the status with which the gateway turns it away.
    fn route(&self, text: &str) -> Result<usize, u16> {
        const PREFIX_BYTES: usize = 600;
        let (gateway, replicas) = (&mut *self.gateway.lock().unwrap(), self.replicas.len());
        gateway.turn += 1;
        let (mut replica, mut is_blind) = (gateway.turn % replicas, false);
        for defect in &self.profile.defects {
            match *defect {
                Injected::RateLimit { per_s, burst, status } => {
                    let debt = (gateway.debt.0 - per_s * gateway.debt.1.elapsed().as_secs_f64()).max(0.0);
                    if debt + 1.0 > burst {
                        return Err(status);
                    }
                    gateway.debt = (debt + 1.0, Instant::now());
                }
                Injected::Failures { share } if gateway.rng.random_bool(share) => return Err(500),
                Injected::BlindRouter { is_random } => {
                    (is_blind, replica) =
                        (true, if is_random { gateway.rng.random_range(0..replicas) } else { replica })
                }
                _ => {}
            }
        }
        let Some(start) = text.get(..PREFIX_BYTES).filter(|_| !is_blind && replicas > 1) else {
            return Ok(replica);
        };
        replica = gateway.prefixes.iter().find(|(known, _)| known == start).map_or(replica, |(_, own)| *own);
        gateway.prefixes.insert(0, (start.to_owned(), replica));
        gateway.prefixes.truncate(8);
        Ok(replica)
    }
}

/// Poisson arrivals of chat-sized requests.
async fn other_clients(profile: Profile, replicas: Arc<[UnboundedSender<Job>]>) {
    let mut rng = ChaCha8Rng::seed_from_u64(profile.seed / 2);
    loop {
        tokio::time::sleep(milliseconds(1e3 * rng.sample::<f64, _>(rand_distr::Exp1) / profile.others_per_s))
            .await;
        let (input, output) = (rng.random_range(100..1100), rng.random_range(30..300));
        let job = Job {
            text: String::new(),
            input,
            output,
            streams: true,
            held_until: Instant::now(),
            reply: None,
        };
        let _ = replicas[rng.random_range(0..replicas.len())].send(job);
    }
}

impl Transport for Server {
    fn connection(&self) -> Box<dyn Connection> {
        let timer = Box::pin(tokio::time::sleep(Duration::ZERO));
        Box::new(SimulatedConnection {
            server: self.clone(),
            reads: None,
            next: None,
            timer,
            cut: None,
            exchanges: 0,
        })
    }
}

struct SimulatedConnection {
    server: Server,
    reads: Option<UnboundedReceiver<(Instant, Bytes)>>,
    next: Option<(Instant, Bytes)>,
    timer: Pin<Box<Sleep>>,
    /// When the gateway breaks the reply off.
    cut: Option<Pin<Box<Sleep>>>,
    exchanges: u32,
}

impl SimulatedConnection {
    fn answer(&mut self, status: u16, body: Value) -> u16 {
        let sent = Instant::now().max(*self.server.blocked.lock().unwrap());
        let arrives = sent + milliseconds(self.server.profile.round_trip_ms);
        (self.reads, self.next) = (None, Some((arrives, body.to_string().into())));
        status
    }

    fn generate(&mut self, body: &Value) -> u16 {
        const DELAYED_ACK_MS: f64 = 40.0;
        let (profile, now) = (self.server.profile.clone(), Instant::now());
        let messages = body["messages"].as_array().unwrap().iter();
        let text: String = messages.map(|message| message["content"].as_str().unwrap()).collect();
        let replica = match self.server.route(&text) {
            Ok(replica) => self.server.replicas[replica].clone(),
            Err(status) => return self.answer(status, json!({"error": {"message": "not now"}})),
        };
        let words = text.bytes().filter(|byte| *byte == b' ').count() as f64;
        let mut input = profile.template + (words * profile.tokens_per_word).round() as usize;
        let mut output = body["max_tokens"].as_u64().unwrap() as usize;
        let (mut held_until, mut tokenized) = (now, now);
        for defect in &profile.defects {
            match *defect {
                Injected::Truncation { tokens } => input = input.min(tokens - 16),
                Injected::OutputCap { tokens } => output = output.min(tokens),
                Injected::Nagle if self.exchanges > 0 => {
                    held_until += milliseconds(DELAYED_ACK_MS + 2.0 * profile.round_trip_ms)
                }
                Injected::Timeout { ms } => self.cut = Some(Box::pin(tokio::time::sleep(milliseconds(ms)))),
                Injected::BlockingTokenizer { token_ms } => {
                    let mut blocked = self.server.blocked.lock().unwrap();
                    tokenized = now.max(*blocked) + milliseconds(token_ms * input as f64);
                    *blocked = tokenized;
                }
                _ => {}
            }
        }
        if input + output > profile.context {
            return self.answer(400, json!({"error": {"message": "the context is too short"}}));
        }
        let (reply, reads) = unbounded_channel();
        (self.reads, self.next) = (Some(reads), None);
        let job =
            Job { text, input, output, streams: body["stream"] == true, held_until, reply: Some(reply) };
        if tokenized > now {
            tokio::spawn(async move {
                tokio::time::sleep_until(tokenized).await;
                let _ = replica.send(job);
            });
        } else {
            let _ = replica.send(job);
        }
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
        self.cut = None;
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
        if self.cut.as_mut().is_some_and(|cut| cut.as_mut().poll(cx).is_ready()) {
            self.close();
            return Poll::Ready(Some(Err(Fault::new(FaultKind::Truncated, "the connection was closed"))));
        }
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
        (self.reads, self.next, self.cut, self.exchanges) = (None, None, None, 0);
    }

    fn reuse(&self) -> Reuse {
        Reuse::Ready
    }
}

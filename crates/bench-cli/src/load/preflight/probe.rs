//! Single requests sent before a run, off the record.

use tokio_util::sync::CancellationToken;

use super::notice;
use crate::data::record::{Fault, FaultKind, Outcome, Record, Reuse};
use crate::data::units::{MILLISECOND, Micros, SECOND, to_ms};
use crate::load::clock::Clock;
use crate::load::driver::Exchange;
use crate::load::endpoint::Endpoint;
use crate::load::message::Message;
use crate::load::transport::Connection;
use crate::load::transport::http::SHORTEST_IDLE;
use crate::load::workload::Prompt;

/// The output limits to probe with. The first is quick, and below the 16 that servers fall back on when they
/// overlook the limit. The others are for models that reason before they say anything.
const LIMITS: [u32; 3] = [8, 128, 1024];
/// For a server that has shown that it generates. A long prompt on a CPU takes minutes.
pub const PROBE_TIMEOUT: Micros = 180 * SECOND;

pub struct Prober {
    pub endpoint: Endpoint,
    stream: bool,
    clock: Clock,
    connection: Box<dyn Connection>,
    /// The last probe ended well, so its connection should serve again.
    connected: bool,
    pub output_tokens: u32,
    /// The last prompt and the answer to it, if it got one.
    pub last_exchange: Option<Vec<Message>>,
    /// How long a probe may take; `PROBE_TIMEOUT` once the server has given output.
    timeout: Micros,
}

impl Prober {
    pub async fn new(mut endpoint: Endpoint, stream: bool, clock: Clock, timeout: Micros) -> Self {
        let (mut connection, began) = (endpoint.transport.connection(), clock.now());
        connection.open().await;
        endpoint.connect_lead = (3 * (clock.now() - began)).clamp(5 * MILLISECOND, 2 * SECOND);
        let output_tokens = LIMITS[0].max(endpoint.plan.api.protocol().fewest_tokens());
        Self {
            endpoint,
            stream,
            clock,
            connection,
            connected: false,
            output_tokens,
            last_exchange: None,
            timeout,
        }
    }

    /// `false` if there is no higher limit to try.
    pub fn raise_limit(&mut self) -> bool {
        let higher = LIMITS.into_iter().find(|limit| *limit > self.output_tokens);
        self.output_tokens = higher.unwrap_or(self.output_tokens);
        higher.is_some()
    }

    /// Whether the answer ran past the limit that was sent. Counts by a foreign tokenizer get some room.
    pub fn overran(record: &Record) -> bool {
        let limit = record.asked_output_tokens;
        limit > 0 && record.timed_tokens().is_some_and(|tokens| tokens > limit * 3 / 2)
    }

    /// An empty answer is no fault here: the server has still accepted the request.
    pub async fn ask(&mut self, words: usize) -> Result<Record, Fault> {
        let mut record = self.ask_once(words).await?;
        let timeout = std::mem::replace(&mut self.timeout, PROBE_TIMEOUT);
        // The server is slow and not silent, and the counts come only with a whole answer.
        if timeout < PROBE_TIMEOUT && record.outcome == Outcome::CutOff && !Self::overran(&record) {
            record = self.ask_once(words).await?;
        }
        Ok(record)
    }

    async fn ask_once(&mut self, words: usize) -> Result<Record, Fault> {
        let text = self.endpoint.words.sample(words, &mut rand::rng());
        self.send(Prompt::probe(self.endpoint.plan.api.task(), &text, self.output_tokens), words).await
    }

    /// `words` is about how many the prompt has.
    pub async fn send(&mut self, prompt: Prompt, words: usize) -> Result<Record, Fault> {
        if self.connected {
            // Lets a server's closing of the connection be told from a reset.
            tokio::time::sleep(SHORTEST_IDLE).await;
        }
        let (output_tokens, protocol) = (self.output_tokens, self.endpoint.plan.api.protocol());
        let choices = self.endpoint.extra_body.as_ref().map_or(1, |extra| protocol.choices(extra));
        let request = self.endpoint.request(&prompt, self.stream);
        let exchange = Exchange {
            endpoint: &self.endpoint,
            clock: self.clock,
            deadline: Some(self.clock.now() + self.timeout),
            most_chunks: Some(choices.saturating_mul(2 * u64::from(output_tokens)) as usize),
            keeps_answer: true,
            stop: &CancellationToken::new(),
        };
        let planned = Record { planned_us: self.clock.now(), ..prompt.record(self.stream) };
        let notice = format!(
            "Waiting up to {} s for {} to answer a test request of {words} words",
            self.timeout / SECOND,
            self.endpoint.plan.url
        );
        let mut reply = notice::if_slow(notice, exchange.run(&mut *self.connection, &request, planned)).await;
        reply.hide_prompt(&prompt.messages);
        if self.connected && reply.record.connection != Reuse::Ready {
            self.endpoint.transport.stop_reusing();
        }
        self.connected = reply.record.is_ok();
        self.last_exchange = reply.as_message(1).map(|answer| [&prompt.messages[..], &[answer]].concat());
        let prompt = reply.record.input_tokens.is_none().then(|| prompt.text());
        let record = self.endpoint.count_tokens(reply, prompt);
        self.endpoint
            .notes
            .test_ttft_ms
            .extend(record.chunks_us.first().map(|at| to_ms(at.saturating_sub(record.start_us))));
        match &record.error {
            Some(fault) if fault.kind != FaultKind::Empty => Err(fault.clone()),
            None if record.outcome == Outcome::CutOff && record.chunks_us.is_empty() => Err(Fault::new(
                FaultKind::Timeout,
                format!("no output for a test request within {} s", self.timeout / SECOND),
            )),
            _ => Ok(record),
        }
    }
}

//! Single requests sent before a run, off the record.

use tokio_util::sync::CancellationToken;

use crate::data::record::{Fault, FaultKind, Outcome, Record, Reuse};
use crate::data::units::{MILLISECOND, Micros, SECOND};
use crate::load::clock::Clock;
use crate::load::driver::Exchange;
use crate::load::endpoint::Endpoint;
use crate::load::message::Message;
use crate::load::transport::Connection;
use crate::load::transport::http::SHORTEST_IDLE;
use crate::load::workload::Prompt;

/// Few enough to be quick, and below the 16 that servers fall back on when they overlook the limit.
pub const PROBE_TOKENS: u32 = 8;
/// Long enough for a server that loads its model on first use.
const PROBE_TIMEOUT: Micros = 180 * SECOND;

pub struct Prober {
    pub endpoint: Endpoint,
    stream: bool,
    clock: Clock,
    connection: Box<dyn Connection>,
    /// The last probe ended well, so its connection should serve again.
    connected: bool,
}

impl Prober {
    pub async fn new(mut endpoint: Endpoint, stream: bool, clock: Clock) -> Self {
        let (mut connection, began) = (endpoint.transport.connection(), clock.now());
        connection.open().await;
        endpoint.connect_lead = (3 * (clock.now() - began)).clamp(5 * MILLISECOND, 2 * SECOND);
        Self { endpoint, stream, clock, connection, connected: false }
    }

    /// Whether the answer ran past the limit that was sent. Counts by a foreign tokenizer get some room.
    pub fn overran(record: &Record) -> bool {
        record.output_tokens.is_some_and(|tokens| tokens > record.asked_output_tokens * 3 / 2)
    }

    /// An empty answer is no fault here: the server has still accepted the request.
    pub async fn ask(&mut self, words: usize) -> Result<Record, Fault> {
        if self.connected {
            // Lets a server's closing of the connection be told from a reset.
            tokio::time::sleep(SHORTEST_IDLE).await;
        }
        let text = self.endpoint.words.sample(words, &mut rand::rng());
        let output_tokens = PROBE_TOKENS.max(self.endpoint.plan.api.protocol().fewest_tokens());
        let prompt = Prompt { messages: vec![Message::user(&text)], output_tokens, ..Prompt::default() };
        let request = self.endpoint.request(&prompt, self.stream);
        let exchange = Exchange {
            endpoint: &self.endpoint,
            clock: self.clock,
            deadline: Some(self.clock.now() + PROBE_TIMEOUT),
            most_chunks: Some(2 * prompt.output_tokens as usize),
            stop: &CancellationToken::new(),
        };
        let planned = Record { planned_us: self.clock.now(), ..prompt.record(self.stream) };
        let reply = exchange.run(&mut *self.connection, &request, planned).await;
        if self.connected && reply.record.connection != Reuse::Ready {
            self.endpoint.transport.stop_reusing();
        }
        self.connected = reply.record.is_ok();
        let prompt = reply.record.input_tokens.is_none().then_some(text);
        let record = self.endpoint.count_tokens(reply, prompt);
        match &record.error {
            Some(fault) if fault.kind != FaultKind::Empty => Err(fault.clone()),
            None if record.outcome == Outcome::CutOff && record.chunks_us.is_empty() => {
                Err(Fault::new(FaultKind::Timeout, format!("no output within {} s", PROBE_TIMEOUT / SECOND)))
            }
            _ => Ok(record),
        }
    }
}

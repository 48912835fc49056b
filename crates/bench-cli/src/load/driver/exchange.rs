//! One request, from its first byte out to its last byte in. This is the timed path.

use tokio_util::sync::CancellationToken;

use super::Reply;
use super::poll_on_wake::PollOnWake;
use crate::data::record::{Fault, FaultKind, Outcome, Record};
use crate::data::units::{MILLISECOND, Micros, Span};
use crate::load::clock::Clock;
use crate::load::endpoint::Endpoint;
use crate::load::protocol::Decoder;
use crate::load::transport::{self, Connection, Request};

/// How long the body may stay open after the end marker before its connection is given up.
const LINGER: Micros = 100 * MILLISECOND;

pub struct Exchange<'a> {
    pub endpoint: &'a Endpoint,
    pub clock: Clock,
    /// When the step's deadline cuts the request off.
    pub deadline: Option<Micros>,
    /// Hang up once this many chunks have come.
    pub most_chunks: Option<usize>,
    pub stop: &'a CancellationToken,
}

impl Exchange<'_> {
    /// Sends `request` and completes `record`, which says what was planned.
    pub async fn run(&self, connection: &mut dyn Connection, request: &Request, record: Record) -> Reply {
        let mut decoder = Decoder::new(self.endpoint.plan.api, &self.endpoint.plan.dialect, record.streamed);
        let mut reply = Reply { record, ..Reply::default() };
        reply.record.start_us = self.clock.now();
        let ending = self.converse(connection, request, &mut decoder, &mut reply).await;
        let ended = self.clock.now();
        reply.record.connection = connection.reuse();
        let read_to_its_end = match &ending {
            Ok(Outcome::Ok) if decoder.has_ended() => self.drain(connection, ended + LINGER).await,
            Ok(outcome) => *outcome == Outcome::Ok,
            Err(fault) => matches!(fault.kind, FaultKind::Http(_)),
        };
        if !read_to_its_end {
            connection.close();
        }
        reply.conclude(ending, ended);
        reply
    }

    async fn converse(
        &self,
        connection: &mut dyn Connection,
        request: &Request,
        decoder: &mut Decoder,
        reply: &mut Reply,
    ) -> Result<Outcome, Fault> {
        let alarm = tokio::time::sleep_until(self.clock.instant(self.next_limit(&reply.record)));
        let stopped = self.stop.cancelled();
        tokio::pin!(alarm, stopped);
        let (mut alarm, mut stopped) = (PollOnWake::new(alarm), PollOnWake::new(stopped));
        tokio::select! {
            biased;
            begun = transport::begin(connection, request) => begun?,
            () = &mut alarm => return self.overdue(&reply.record).unwrap_or(Ok(Outcome::CutOff)),
            () = &mut stopped => return Ok(Outcome::CutOff),
        }
        reply.record.first_byte_us = Some(self.clock.now());
        let mut last_read = self.clock.now();
        loop {
            let read = tokio::select! {
                biased;
                read = transport::read(connection) => read,
                () = &mut stopped => return Ok(Outcome::CutOff),
                () = &mut alarm => {
                    if let Some(ending) = self.overdue(&reply.record) {
                        return ending;
                    }
                    // The alarm is moved only when it rings, not with every token.
                    alarm.get_mut_and_wake().as_mut().reset(self.clock.instant(self.next_limit(&reply.record)));
                    continue;
                }
            };
            let now = self.clock.now();
            let Some(bytes) = read else {
                return decoder.finish(|update| reply.take(update, last_read)).map(|()| Outcome::Ok);
            };
            // A server that never pauses would keep the alarm from being looked at.
            if now > self.last_moment(&reply.record) {
                return self.overdue(&reply.record).unwrap_or(Ok(Outcome::CutOff));
            }
            last_read = now;
            let was_silent = reply.record.chunks_us.is_empty();
            decoder.feed(&bytes?, |update| reply.take(update, now))?;
            reply.check_size()?;
            if decoder.has_ended() {
                return Ok(Outcome::Ok);
            }
            if self.most_chunks.is_some_and(|most| reply.record.chunks_us.len() >= most) {
                return Ok(Outcome::CutOff);
            }
            if was_silent && !reply.record.chunks_us.is_empty() {
                alarm.get_mut_and_wake().as_mut().reset(self.clock.instant(self.next_limit(&reply.record)));
            }
        }
    }

    /// Reads to the end of the body, so that the connection can serve again.
    async fn drain(&self, connection: &mut dyn Connection, until: Micros) -> bool {
        let to_the_end = async {
            while self.clock.now() < until {
                match transport::read(connection).await {
                    Some(Ok(_)) => {}
                    end => return end.is_none(),
                }
            }
            false
        };
        tokio::time::timeout_at(self.clock.instant(until), to_the_end).await.unwrap_or(false)
    }

    fn times_out_at(&self, record: &Record) -> Micros {
        record.start_us + self.endpoint.plan.timeout.0
    }

    /// Silence counts only once output has begun: before that the request may simply be in the server's queue.
    fn stalls_at(&self, record: &Record) -> Micros {
        record.chunks_us.last().map_or(Micros::MAX, |last| last + self.endpoint.plan.idle_timeout.0)
    }

    fn last_moment(&self, record: &Record) -> Micros {
        self.times_out_at(record).min(self.deadline.unwrap_or(Micros::MAX))
    }

    fn next_limit(&self, record: &Record) -> Micros {
        self.last_moment(record).min(self.stalls_at(record))
    }

    fn overdue(&self, record: &Record) -> Option<Result<Outcome, Fault>> {
        let limit = Some(self.next_limit(record)).filter(|limit| *limit <= self.clock.now())?;
        let late = |kind, what: &str, span: Span, flag: &str| {
            Err(Fault::new(kind, format!("{what} {span} ({flag})")))
        };
        Some(match limit {
            _ if Some(limit) == self.deadline => Ok(Outcome::CutOff),
            _ if limit == self.times_out_at(record) => {
                late(FaultKind::Timeout, "not finished within", self.endpoint.plan.timeout, "--timeout")
            }
            _ => late(
                FaultKind::Stall,
                "the stream fell silent for",
                self.endpoint.plan.idle_timeout,
                "--idle-timeout",
            ),
        })
    }
}

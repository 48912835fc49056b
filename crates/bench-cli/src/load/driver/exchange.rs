//! One request, from its first byte out to its last byte in. This is the timed path.

use std::pin::{Pin, pin};
use std::time::SystemTime;

use tokio::time::Sleep;
use tokio_util::sync::CancellationToken;

use super::drain::drain;
use super::limits::{Deadlines, Overdue};
use super::poll_on_wake::PollOnWake;
use crate::data::record::{Fault, FaultKind, Outcome, Record};
use crate::data::units::{MILLISECOND, Micros};
use crate::load::clock::Clock;
use crate::load::endpoint::Endpoint;
use crate::load::in_flight::Progress;
use crate::load::monitors::stalls::StallLog;
use crate::load::protocol::{Decoder, Reply};
use crate::load::transport::{self, Connection, Request};

/// How long a single request's body may stay open after the end marker before its connection is given up.
const DRAIN_TIMEOUT: Micros = 100 * MILLISECOND;

pub struct Exchange<'a> {
    pub endpoint: &'a Endpoint,
    pub clock: Clock,
    /// When the step's deadline cuts the request off.
    pub deadline: Option<Micros>,
    /// Hang up once this many chunks have come.
    pub most_chunks: Option<usize>,
    /// The answer will be sent back in a later turn.
    pub keeps_answer: bool,
    pub stop: &'a CancellationToken,
}

/// How a request ended, and when.
type Ending = Result<(Outcome, Micros), Fault>;

impl From<Overdue> for Ending {
    fn from(overdue: Overdue) -> Self {
        match overdue {
            Overdue::CutOff(at) => Ok((Outcome::CutOff, at)),
            Overdue::Failed(fault) => Err(fault),
        }
    }
}

impl Exchange<'_> {
    /// Sends `request`, completes `record`, which says what was planned, and leaves the connection fit for another.
    pub async fn run(&self, connection: &mut dyn Connection, request: &Request, record: Record) -> Reply {
        let (reply, needs_draining) =
            self.measure(connection, request, record, &StallLog::default(), &Progress::default()).await;
        if needs_draining {
            drain(connection, self.clock, self.clock.now() + DRAIN_TIMEOUT).await;
        }
        reply
    }

    /// The same, but it returns at the reply's end marker, and tells whether the body may go on after that.
    pub(super) async fn measure(
        &self,
        connection: &mut dyn Connection,
        request: &Request,
        record: Record,
        stalls: &StallLog,
        progress: &Progress,
    ) -> (Reply, bool) {
        let plan = &self.endpoint.plan;
        let mut decoder = Decoder::new(plan.api, &plan.dialect, record.streamed);
        if self.keeps_answer && !plan.dialect.plain_answers {
            decoder.keep_answer(plan.api);
        }
        let mut reply = Reply::new(record);
        let (deadline, timeout, idle_timeout) =
            (self.deadline.unwrap_or(Micros::MAX), plan.timeout, plan.idle_timeout);
        let limits = Deadlines { deadline, timeout, idle_timeout, stalls, extended_to: 0 };
        reply.record.start_us = self.clock.now();
        let ending =
            self.send_and_read(connection, request, limits, &mut decoder, &mut reply, progress).await;
        let record = &mut reply.record;
        let last_seen = record.chunks_us.last().copied().or(record.first_byte_us).unwrap_or(record.start_us);
        let ended = ending.as_ref().map_or_else(|_| self.clock.now(), |(_, at)| *at).max(last_seen);
        (record.connection, record.worker) = (connection.reuse(), connection.take_worker());
        record.response_id = decoder.response_id().map(Into::into);
        // Chunks of one read share the time of the last, though the others may have come earlier.
        record.kernel_stamped &= record.chunks_us.windows(2).all(|pair| pair[0] != pair[1]);
        let top_n = || self.endpoint.extra_body.as_ref()?["top_n"].as_u64();
        let ending = ending.and_then(|(outcome, _)| {
            if outcome == Outcome::Ok { reply.check_results(top_n()).map(|()| outcome) } else { Ok(outcome) }
        });
        let is_ok = matches!(ending, Ok(Outcome::Ok));
        if !is_ok && !matches!(ending, Err(Fault { kind: FaultKind::Http(_), .. })) {
            connection.close();
        }
        reply.given = decoder.take_given();
        reply.conclude(ending, ended);
        (reply, is_ok && decoder.has_ended())
    }

    async fn send_and_read(
        &self,
        connection: &mut dyn Connection,
        request: &Request,
        mut limits: Deadlines<'_>,
        decoder: &mut Decoder,
        reply: &mut Reply,
        progress: &Progress,
    ) -> Ending {
        let timer = pin!(tokio::time::sleep_until(self.clock.instant(limits.next(&reply.record))));
        let stopped = pin!(self.stop.cancelled());
        let (mut timer, mut stopped) = (PollOnWake::new(timer), PollOnWake::new(stopped));
        {
            let mut head = pin!(transport::begin(connection, request));
            loop {
                tokio::select! {
                    biased;
                    head = &mut head => break head?,
                    () = &mut timer => match limits.on_timer(&reply.record, self.clock.now()) {
                        Some(overdue) => return overdue.into(),
                        None => self.reset(&mut timer, limits.next(&reply.record)),
                    },
                    () = &mut stopped => return Ok((Outcome::CutOff, self.clock.now())),
                }
            }
        }
        let mut arrival = Arrival { at: reply.record.start_us, stamp: None };
        arrival.update(connection, self.clock, self.clock.now());
        reply.record.first_byte_us = Some(arrival.at);
        reply.record.input_tokens = connection.input_tokens();
        reply.record.kernel_stamped = arrival.stamp.is_some();
        loop {
            let read = tokio::select! {
                biased;
                read = transport::read(connection) => read,
                () = &mut stopped => return Ok((Outcome::CutOff, self.clock.now())),
                () = &mut timer => {
                    if let Some(overdue) = limits.on_timer(&reply.record, self.clock.now()) {
                        return overdue.into();
                    }
                    // The timer is moved only when it fires, not with every token.
                    self.reset(&mut timer, limits.next(&reply.record));
                    continue;
                }
            };
            let (now, last_read) = (self.clock.now(), arrival.at);
            arrival.update(connection, self.clock, now);
            let Some(bytes) = read else {
                reply.note_whole_body();
                decoder.finish(|update| reply.take(update, last_read))?;
                return Ok((Outcome::Ok, arrival.at));
            };
            if let Some(overdue) = limits.on_read(&reply.record, arrival.at, now) {
                return overdue.into();
            }
            let (bytes, was_silent) = (bytes?, reply.record.chunks_us.is_empty());
            reply.record.kernel_stamped &= arrival.stamp.is_some();
            decoder.feed(&bytes, |update| reply.take(update, arrival.at))?;
            reply.check_size()?;
            progress.update(&reply.record);
            if decoder.has_ended() {
                return Ok((Outcome::Ok, arrival.at));
            }
            if self.most_chunks.is_some_and(|most| reply.record.chunks_us.len() >= most) {
                return Ok((Outcome::CutOff, now));
            }
            if was_silent && !reply.record.chunks_us.is_empty() {
                self.reset(&mut timer, limits.next(&reply.record));
            }
        }
    }

    fn reset(&self, timer: &mut PollOnWake<Pin<&mut Sleep>>, to: Micros) {
        timer.get_mut_and_wake().as_mut().reset(self.clock.instant(to));
    }
}

/// When the bytes that were last read had arrived.
struct Arrival {
    at: Micros,
    /// The kernel's receive time, if that is what `at` is.
    stamp: Option<SystemTime>,
}

impl Arrival {
    fn update(&mut self, connection: &dyn Connection, clock: Clock, now: Micros) {
        let stamp = connection.received_at();
        if stamp.is_some() && stamp == self.stamp {
            return;
        }
        // A time well before the last read's means that the system's clock was set in between.
        let received = stamp.and_then(|stamp| clock.convert(stamp)).filter(|at| at + MILLISECOND >= self.at);
        *self = Self { at: received.unwrap_or(now).max(self.at), stamp: received.and(stamp) };
    }
}

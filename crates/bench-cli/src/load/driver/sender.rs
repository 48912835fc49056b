//! Sends one request at a time for a user, each when it is due, over a connection that it keeps.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::backoff::Backoff;
use super::exchange::Exchange;
use super::requests::REQUEST_ID;
use super::requests::{Building, Place};
use super::step::Step;
use crate::data::record::{Outcome, Phase, Record};
use crate::data::text;
use crate::data::units::Micros;
use crate::load::events::Finished;
use crate::load::transport::{Connection, Request};
use crate::load::workload::{CancelAt, Prompt};

/// A longer `Retry-After` tells of a quota that is used up, which no step should wait for.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);

pub struct Sender {
    user: u32,
    step: Arc<Step>,
    /// One for each replica.
    connections: Vec<Box<dyn Connection>>,
    /// That of the current conversation.
    replica: usize,
    /// The last reply's body may go on after its end marker.
    needs_draining: bool,
    backoff: Backoff,
    /// A child of the step's token, so that users do not contend for one lock with every token.
    stop: CancellationToken,
}

/// When a request should start, and how much longer it was held behind the cap.
#[derive(Clone, Copy)]
pub struct Due {
    pub planned: Micros,
    pub queued: Micros,
}

/// A request that has ended.
pub struct Answered {
    pub turn: u32,
    pub prompt: Prompt,
    pub finished: Finished,
}

impl Sender {
    pub fn new(user: u32, connections: Vec<Box<dyn Connection>>, step: Arc<Step>) -> Self {
        let (backoff, stop) = (Backoff::new(user), step.drive.stop.child_token());
        Self { user, step, connections, replica: 0, needs_draining: false, backoff, stop }
    }

    /// Without `due` it starts as soon as it is connected. There is no answer if the step is over before then.
    pub async fn send(
        mut self,
        place: Place,
        turn: u32,
        building: Building,
        due: Option<Due>,
    ) -> (Self, Option<Answered>) {
        let mut answered = None;
        if let Some((prompt, request)) = building.finish().await
            && let Some(due) = self.get_ready(place.replica, due).await
        {
            let finished = self.ask(&prompt, &request, due, place, turn).await;
            answered = Some(Answered { turn, prompt, finished });
        }
        (self, answered)
    }

    /// The next request is due from the moment that the last one is seen to have ended. Any wait of ours after
    /// that, for a prompt, a drain or a connection, thus shows as a late send. The time until it was seen is in no
    /// request's latency, but lowers the load, and so is recorded.
    pub fn next_due(&mut self, last: &mut Record, think_time: Micros) -> Due {
        let mut wait = think_time;
        if last.is_failed() {
            let retry_after = self.connections[self.replica].retry_after();
            if let Some(asked) = retry_after.filter(|asked| *asked > LONGEST_RETRY_AFTER) {
                self.step
                    .give_up(format!("the server asks for a wait of {}", text::roughly(asked.as_secs_f64())));
            } else if retry_after.is_some() || !self.step.drive.endpoint.plan.dialect.like_vllm_client {
                let backoff = self.backoff.after_failure(retry_after);
                let time_left = self.step.deadline.unwrap_or(Micros::MAX).saturating_sub(last.end_us);
                last.backoff_us = backoff.min(time_left);
                wait = wait.saturating_add(backoff);
            }
        } else {
            self.backoff.reset();
        }
        if last.cancelled {
            // Hanging up cost the connection, and opening another is no part of the next request.
            wait = wait.max(self.step.drive.endpoint.connect_lead);
        }
        let free_at = last.end_us.saturating_add(wait);
        last.noticed_late_us = self.step.drive.clock.now().saturating_sub(free_at);
        Due { planned: free_at + last.noticed_late_us, queued: 0 }
    }

    /// Leaves the last reply's connection fit for another request, or closes it.
    pub async fn finish_reading(&mut self) {
        if !std::mem::take(&mut self.needs_draining) {
            return;
        }
        let (drive, connection) = (&self.step.drive, &mut *self.connections[self.replica]);
        if drive.plan.load.new_connections || !drive.endpoint.replica(self.replica).transport.is_reusing() {
            connection.close();
        } else {
            self.step.drains.drain(connection, drive.clock).await;
        }
    }

    /// Connects to `replica` shortly before the request is due, and waits until then. `None` if the step is over.
    async fn get_ready(&mut self, replica: usize, due: Option<Due>) -> Option<Due> {
        self.finish_reading().await;
        self.replica = replica;
        let (step, drive) = (&*self.step, &self.step.drive);
        let planned = due.map_or(0, |due| due.planned);
        step.wait_until(planned.saturating_sub(drive.endpoint.connect_lead)).await?;
        if drive.plan.load.new_connections {
            self.connections[replica].close();
        } else {
            step.unless_over(self.connections[replica].open()).await?;
        }
        step.wait_until(planned).await?;
        Some(due.unwrap_or_else(|| Due { planned: drive.clock.now(), queued: 0 }))
    }

    async fn ask(
        &mut self,
        prompt: &Prompt,
        request: &Request,
        due: Due,
        place: Place,
        turn: u32,
    ) -> Finished {
        let (step, drive) = (&self.step, &self.step.drive);
        let endpoint = drive.endpoint.replica(self.replica);
        let record = Record {
            replica: drive.endpoint.plan.replicas.get(self.replica).cloned(),
            shard: drive.shard.tag(),
            step: drive.step,
            phase: if turn == 0 && place.index < drive.plan.load.lead_in_requests() {
                Phase::WarmUp
            } else {
                drive.phase
            },
            index: place.index,
            user: self.user,
            turn,
            turns: place.turns,
            planned_us: due.planned,
            offset_us: drive.plan.load.window.map(|_| due.planned.saturating_sub(step.origin)),
            queued_us: due.queued,
            request_id: request.headers.get(REQUEST_ID).and_then(|id| Some(id.to_str().ok()?.into())),
            ..prompt.record(step.streams())
        };
        drive.events.started(record.phase, drive.clock.now());
        let number = step.failure_streak().started();
        let (cancel_after, most_chunks) = match prompt.cancel {
            Some(CancelAt::Time(wait)) => (Some(wait), None),
            Some(CancelAt::Chunk(chunks)) => (None, Some(chunks as usize)),
            None => (None, None),
        };
        let hang_up = prompt.hang_up_after.or(cancel_after).map(|wait| due.planned.saturating_add(wait));
        let exchange = Exchange {
            endpoint,
            clock: drive.clock,
            deadline: step.deadline.into_iter().chain(hang_up).min(),
            most_chunks,
            keeps_answer: prompt.is_continued,
            stop: &self.stop,
        };
        let connection = &mut *self.connections[self.replica];
        let progress = drive.in_flight.add(due.planned, prompt.class.clone());
        let (mut reply, needs_draining) =
            exchange.measure(connection, request, record, &step.stalls, &progress).await;
        reply.hide_prompt(&prompt.messages);
        reply.record.shared_tokens = prompt.shared_tokens_of(reply.record.input_tokens);
        let is_due = most_chunks
            .map_or(hang_up <= Some(drive.clock.now()), |most| reply.record.chunks_us.len() >= most);
        reply.record.cancelled = prompt.cancel.is_some() && is_due && reply.record.outcome == Outcome::CutOff;
        if reply.record.is_failed() {
            // A lead-in leaves out the wait of the first wave, and not its failures.
            reply.record.phase = drive.phase;
        }
        self.needs_draining = needs_draining;
        let has_retry_after = connection.retry_after().is_some();
        if let Some(reason) =
            step.failure_streak().ended(number, self.replica, &reply.record, has_retry_after)
        {
            step.give_up(reason);
        }
        if self.connections[self.replica].received_at().is_none() {
            // Other users' reads are waiting for their times to be taken.
            tokio::task::yield_now().await;
        }
        let needs_counting = reply.record.input_tokens.is_none() && endpoint.counts_prompts_itself();
        Finished {
            reply,
            prompt: (needs_counting || drive.endpoint.saves_text).then(|| prompt.text()),
            constraints: prompt.constraints.clone(),
        }
    }
}

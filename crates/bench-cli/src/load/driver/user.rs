//! One simulated user: a connection, and the turns of one conversation after another.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::supply::Job;
use super::{Exchange, Finished, Shared};
use crate::data::record::{Outcome, Phase, Record};
use crate::data::units::Micros;
use crate::load::transport::{Connection, Request};
use crate::load::workload::{Conversation, Prompt};

pub struct User {
    id: u32,
    step: Arc<Shared>,
    /// One for each replica.
    connections: Vec<Box<dyn Connection>>,
    /// That of the current conversation.
    replica: usize,
    /// A child of the step's token, so that users do not contend for one lock with every token.
    stop: CancellationToken,
}

/// When a request should start, and how much longer it was held behind the cap.
#[derive(Clone, Copy)]
pub struct Due {
    pub planned: Micros,
    pub queued: Micros,
}

impl User {
    pub fn new(nth: u32, connections: Vec<Box<dyn Connection>>, step: Arc<Shared>) -> Self {
        let id = step.drive.shard.place(nth.into()) as u32;
        Self { id, connections, replica: 0, stop: step.drive.stop.child_token(), step }
    }

    /// Has a connection to `replica` ready, so that the next request need not wait for one.
    pub async fn prepare(&mut self, replica: usize) {
        self.replica = replica;
        if self.step.drive.plan.load.new_connections {
            self.connections[replica].close();
        } else {
            self.step.unless_over(self.connections[replica].open()).await;
        }
    }

    /// Holds the conversation. Without `due` it starts at the moment the user is free.
    pub async fn converse(&mut self, job: Job, due: Option<Due>) {
        let Job {
            index,
            conversation: Conversation { opening: mut prompt, follow_ups, .. },
            mut request,
            ..
        } = job;
        let mut due = due;
        let mut follow_ups = follow_ups.into_iter();
        for turn in 0.. {
            let Some(finished) = self.ask(&prompt, &request, due, index, turn).await else { return };
            let Some(next) = follow_ups.next() else { return self.step.deliver(finished) };
            let think_until = self.step.drive.clock.now() + next.think_time;
            let record = &finished.reply.record;
            prompt.continue_with(record.is_ok().then_some(&finished.reply.text), record, next);
            self.step.deliver(finished);
            request = self.step.drive.endpoint.replica(self.replica).request(&prompt, self.step.streams());
            let lead = self.step.drive.endpoint.connect_lead;
            self.step.unless_over(self.step.drive.clock.sleep_until(think_until.saturating_sub(lead))).await;
            self.prepare(self.replica).await;
            due = Some(Due { planned: think_until.max(self.step.drive.clock.now()), queued: 0 });
        }
    }

    async fn ask(
        &mut self,
        prompt: &Prompt,
        request: &Request,
        due: Option<Due>,
        index: u64,
        turn: u32,
    ) -> Option<Finished> {
        let (step, drive) = (&self.step, &self.step.drive);
        let due = due.unwrap_or_else(|| Due { planned: drive.clock.now(), queued: 0 });
        if due.planned > drive.clock.now() {
            step.unless_over(drive.clock.sleep_until(due.planned)).await?;
        }
        if step.is_over() {
            return None;
        }
        let endpoint = drive.endpoint.replica(self.replica);
        let record = Record {
            replica: drive.endpoint.plan.replicas.get(self.replica).cloned(),
            shard: drive.shard.tag(),
            step: drive.step,
            phase: if turn == 0 && index < drive.plan.load.lead_in_requests() {
                Phase::WarmUp
            } else {
                drive.phase
            },
            index,
            user: self.id,
            turn,
            planned_us: due.planned,
            queued_us: due.queued,
            ..prompt.record(step.streams())
        };
        let number = step.failure_streak().started();
        let exchange = Exchange {
            endpoint,
            clock: drive.clock,
            deadline: step
                .deadline
                .into_iter()
                .chain(prompt.hang_up_after.map(|wait| due.planned + wait))
                .min(),
            most_chunks: None,
            stop: &self.stop,
        };
        let reply = exchange.run(&mut *self.connections[self.replica], request, record).await;
        if let Some(reason) = step.failure_streak().ended(number, &reply.record) {
            step.give_up(reason);
        }
        if reply.record.outcome != Outcome::CutOff {
            // Lets the connection's own task put it back, and other users' reads be stamped first.
            tokio::task::yield_now().await;
        }
        let needs_counting = reply.record.input_tokens.is_none() && endpoint.counts_prompts_itself();
        Some(Finished { reply, prompt: needs_counting.then(|| prompt.text()) })
    }
}

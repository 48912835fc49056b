//! One simulated user, who holds one session after another.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select_all};

use super::requests::{Building, Place};
use super::sender::{Answered, Due, Sender};
use super::step::Step;
use super::supply::Job;
use crate::data::units::Micros;
use crate::load::events::Finished;
use crate::load::transport::Connection;
use crate::load::workload::{Conversation, Prompt, Ready, Session};

pub struct User {
    id: u32,
    step: Arc<Step>,
    /// There is one for each request that a session has had under way at once. The last to be used is on top.
    idle: Vec<Sender>,
}

/// The requests of a session that are being built, are waiting for their time, or are in flight.
struct UnderWay {
    place: Place,
    session: Session,
    sending: Vec<BoxFuture<'static, (Sender, Option<Answered>)>>,
    /// Long prompts, begun while the requests before them are served.
    ahead: HashMap<u32, Building>,
}

impl User {
    pub fn new(nth: u32, connections: Vec<Box<dyn Connection>>, step: Arc<Step>) -> Self {
        let id = step.drive.shard.place(nth.into()) as u32;
        Self { id, idle: vec![Sender::new(id, connections, step.clone())], step }
    }

    /// Holds `job`'s conversation, and in a closed loop one after another until the step is over. Without `due`
    /// the first starts as soon as the user is connected.
    pub async fn work(&mut self, job: Job, due: Option<Due>) {
        let mut next = Some((job, due));
        while let Some((job, due)) = next {
            next = self.converse(job, due).await.map(|(job, due)| (job, Some(due)));
        }
    }

    /// Leaves its connections fit for other requests, or closes them.
    pub async fn finish_reading(&mut self) {
        for sender in &mut self.idle {
            sender.finish_reading().await;
        }
    }

    /// Gives the user's next conversation, if it has one.
    async fn converse(&mut self, job: Job, due: Option<Due>) -> Option<(Job, Due)> {
        let Job { place, conversation: Conversation { opening, follow_ups, .. }, request } = job;
        let started = due.map_or_else(|| self.step.drive.clock.now(), |due| due.planned);
        let (session, ready) = Session::begin(follow_ups, started);
        let mut under_way = UnderWay { place, session, sending: Vec::new(), ahead: HashMap::new() };
        self.send(&mut under_way, 0, Building::Done(Box::new((opening, request))), due);
        self.send_all(&mut under_way, ready, started);
        while !under_way.sending.is_empty() {
            let (mut sender, answered);
            ((sender, answered), _, under_way.sending) =
                select_all(std::mem::take(&mut under_way.sending)).await;
            let Some(Answered { turn, prompt, mut finished }) = answered else { continue };
            let ready = under_way.session.take_reply(turn, prompt, &finished.reply);
            if ready.is_empty() && under_way.sending.is_empty() {
                let next = self.take_next_job(&mut sender, finished).await;
                self.idle.push(sender);
                return next;
            }
            // A backoff, or lateness in noticing the end, moves all that follow alike.
            let soonest = ready.iter().map(|next| next.wait).min();
            let free_at =
                soonest.map(|wait| sender.next_due(&mut finished.reply.record, wait).planned - wait);
            self.step.deliver(finished);
            self.idle.push(sender);
            self.send_all(&mut under_way, ready, free_at.unwrap_or(0));
        }
        None
    }

    /// Their waits count from `from`.
    fn send_all(&mut self, under_way: &mut UnderWay, ready: Vec<Ready>, from: Micros) {
        for Ready { turn, prompt, wait } in ready {
            if !self.step.is_over() {
                let building =
                    under_way.ahead.remove(&turn).unwrap_or_else(|| self.build(under_way.place, prompt));
                self.send(
                    under_way,
                    turn,
                    building,
                    Some(Due { planned: from.saturating_add(wait), queued: 0 }),
                );
            }
        }
    }

    fn send(&mut self, under_way: &mut UnderWay, turn: u32, building: Building, due: Option<Due>) {
        let another = || Sender::new(self.id, self.step.drive.endpoint.connections(), self.step.clone());
        let sender = self.idle.pop().unwrap_or_else(another);
        under_way.sending.push(sender.send(under_way.place, turn, building, due).boxed());
        for (next, prompt) in under_way.session.unwritten_after(turn) {
            under_way.ahead.entry(next).or_insert_with(|| self.build(under_way.place, prompt.clone()));
        }
    }

    fn build(&self, place: Place, prompt: Prompt) -> Building {
        Building::start(place, &self.step.drive.endpoint, prompt, self.step.streams())
    }

    async fn take_next_job(&mut self, sender: &mut Sender, mut last: Finished) -> Option<(Job, Due)> {
        if !self.step.is_closed_loop() || self.step.is_over() {
            self.step.deliver(last);
            return None;
        }
        if !last.reply.record.is_failed() {
            let due = sender.next_due(&mut last.reply.record, 0);
            self.step.deliver(last);
            return Some((self.step.supply.next().await?, due));
        }
        // The record tells of a backoff only if another request follows.
        let job = self.step.supply.next().await;
        let next = job.map(|job| (job, sender.next_due(&mut last.reply.record, 0)));
        self.step.deliver(last);
        next
    }
}

//! The one loop that sends load. It is handed a schedule, a workload, a transport and a clock, and leaves
//! finished requests in an inbox; it writes no file and computes no figure.

mod exchange;
mod failure_streak;
mod poll_on_wake;
mod reply;
mod supply;
mod user;
mod watched;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use crate::data::plan::{Mode, Pattern, StepPlan};
use crate::data::record::Phase;
use crate::data::shard::Shard;
use crate::data::timeline::{Event, StepEnd};
use crate::data::units::Micros;
use crate::load::clock::Clock;
use crate::load::endpoint::Endpoint;
use crate::load::schedule::Schedule;
use crate::load::workload::Conversations;
pub use exchange::Exchange;
use failure_streak::FailureStreak;
pub use reply::Reply;
use supply::{Job, Supply};
use user::{Due, User};
pub use watched::watched;

pub struct Finished {
    pub reply: Reply,
    /// Kept only where the tokenizer has to count it.
    pub prompt: Option<String>,
}

/// What waits to be saved. It is emptied on a timer, so that ending a request wakes no other thread.
#[derive(Default)]
pub struct Pending {
    pub requests: Vec<Finished>,
    pub events: Vec<Event>,
}

#[derive(Clone, Default)]
pub struct Inbox(Arc<Mutex<Pending>>);

impl Inbox {
    pub fn lock(&self) -> MutexGuard<'_, Pending> {
        lock(&self.0)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// One phase of one step.
pub struct Drive {
    pub step: usize,
    pub phase: Phase,
    /// The load of all shards together.
    pub plan: StepPlan,
    pub shard: Shard,
    /// When the timetable has it begin, which may be before the clock's origin.
    pub due: Option<i64>,
    pub endpoint: Arc<Endpoint>,
    pub clock: Clock,
    pub inbox: Inbox,
    /// Cuts off what is in flight. The driver cancels it too, when the step is hopeless.
    pub stop: CancellationToken,
}

/// What the users of a step share.
struct Shared {
    drive: Drive,
    supply: Supply,
    deadline: Option<Micros>,
    failure_streak: Mutex<FailureStreak>,
    given_up: OnceLock<String>,
    /// Users of an open loop that are between requests; the latest is reused first, while its connection is warm.
    idle: Mutex<Vec<User>>,
}

impl Drive {
    pub async fn run(self, conversations: Conversations) -> StepEnd {
        let load = &self.plan.load;
        let stream = self.plan.mode == Mode::Stream;
        let has_no_user =
            load.pattern.concurrency().is_some_and(|users| self.shard.part_of(users.into()) == 0);
        let requests = if has_no_user {
            Some(0)
        } else {
            load.requests.map(|measured| measured + load.lead_in_requests())
        };
        let ahead = jobs_ahead(&load.pattern, self.shard);
        let supply = Supply::start(conversations, self.endpoint.clone(), stream, requests, ahead).await;
        let mut step = Shared {
            supply,
            deadline: None,
            failure_streak: Mutex::default(),
            given_up: OnceLock::new(),
            idle: Mutex::default(),
            drive: self,
        };
        let lines = step.connect_for_a_burst().await;
        let Start { origin, late_us, deadline } = step.drive.start();
        step.deadline = deadline;
        let step = Arc::new(step);
        let users = lines.into_iter().enumerate().rev();
        lock(&step.idle).extend(users.map(|(nth, lines)| User::new(nth as u32, lines, step.clone())));

        let (running, mut all_done) = mpsc::channel::<()>(1);
        let (unsent, ran_dry) = admit(&step, origin, running).await;
        all_done.recv().await;
        lock(&step.idle).clear();

        let at_us = step.drive.clock.now();
        let stopped = step.drive.stop.is_cancelled();
        let deadline = step.deadline.filter(|deadline| at_us >= *deadline || !(ran_dry || stopped));
        let given_up = step.given_up.get().cloned();
        StepEnd {
            shard: step.drive.shard.tag(),
            began_us: Some(origin),
            late_us,
            at_us,
            cut_at_us: deadline.or(stopped.then_some(at_us)),
            interrupted: stopped && given_up.is_none(),
            stopped: given_up,
            unsent,
            ..StepEnd::default()
        }
    }

    /// As soon as it can, but not before it is due.
    fn start(&self) -> Start {
        let ready = self.clock.now() + self.endpoint.connect_lead;
        let origin = self.due.map_or(ready, |due| ready.max(due.max(0).cast_unsigned()));
        let late_us = self.due.map_or(0, |due| origin.cast_signed().abs_diff(due));
        // A shard that is a little late ends with the others, and so is in time for the next step.
        let ends = |duration: Micros| origin + duration - if 2 * late_us < duration { late_us } else { 0 };
        Start { origin, late_us, deadline: self.plan.load.duration.map(|duration| ends(duration.0)) }
    }
}

struct Start {
    origin: Micros,
    late_us: Micros,
    deadline: Option<Micros>,
}

fn jobs_ahead(pattern: &Pattern, shard: Shard) -> usize {
    const SPARE: usize = 32;
    let soon =
        pattern.concurrency().map(f64::from).or(pattern.rate_per_s().map(|rate| (rate / 4.0).min(4096.0)));
    // A trace may hold a burst anywhere.
    SPARE + soon.map_or(256, |soon| shard.part_of(soon as u64)) as usize
}

/// Lets users in as the schedule says. Gives how many were due but never got in, and whether the work ran out
/// before the deadline.
async fn admit(step: &Arc<Shared>, origin: Micros, running: mpsc::Sender<()>) -> (u64, bool) {
    let Drive { plan, shard, clock, endpoint, .. } = &step.drive;
    let closed_loop = plan.load.pattern.concurrency().is_some();
    let cap =
        plan.load.max_concurrency.map(|cap| Arc::new(Semaphore::new(shard.part_of(cap.into()) as usize)));
    let mut schedule = Schedule::new(plan.load.pattern.clone(), *shard, plan.workload.seed, plan.repeat);
    let mut timer = clock.timer();
    let (mut users, mut unsent) = (lock(&step.idle).len() as u32, 0);
    // When the cap last let a waiting request through.
    let mut freed_at = 0;
    while !schedule.is_full()
        && let Some(job) = step.supply.next().await
    {
        let planned = origin.saturating_add(schedule.next_entry(job.conversation.at));
        if step.drive.stop.is_cancelled() || step.deadline.is_some_and(|deadline| planned >= deadline) {
            return (unsent, false);
        }
        let wake = if closed_loop { planned } else { planned.saturating_sub(endpoint.connect_lead) };
        step.unless_over(timer.until(wake)).await;
        if step.is_over() {
            unsent += u64::from(!closed_loop && planned <= clock.now());
            if let Some(deadline) = step
                .deadline
                .filter(|_| plan.load.pattern.rate_per_s().is_some() && plan.load.requests.is_none())
            {
                // An endless supply need not write the prompts of a backlog for it to be counted.
                let last = (deadline - 1).min(clock.now());
                let backlog = std::iter::repeat_with(|| schedule.next_entry(0))
                    .take_while(|at| origin.saturating_add(*at) <= last);
                return (unsent + backlog.count() as u64, false);
            }
            continue;
        }
        let permit = match cap.clone().map(|cap| cap.clone().try_acquire_owned().map_err(|_| cap)) {
            Some(Err(full)) => {
                let Some(Ok(permit)) = step.unless_over(full.acquire_owned()).await else {
                    unsent += 1;
                    continue;
                };
                freed_at = clock.now();
                Some(permit)
            }
            free => free.and_then(Result::ok),
        };
        let idle = lock(&step.idle).pop();
        let user = idle.unwrap_or_else(|| {
            users += 1;
            User::new(users - 1, endpoint.connections(), step.clone())
        });
        // A burst has one planned start for all; otherwise a closed loop's user is due when it is free.
        let due = (!closed_loop || step.is_burst())
            .then(|| Due { planned, queued: freed_at.saturating_sub(planned) });
        let (step, running) = (step.clone(), running.clone());
        tokio::spawn(async move {
            serve(&step, user, job, due, closed_loop).await;
            drop((permit, running));
        });
    }
    (unsent, true)
}

async fn serve(step: &Shared, mut user: User, job: Job, due: Option<Due>, closed_loop: bool) {
    user.prepare(job.replica).await;
    user.converse(job, due).await;
    if !closed_loop {
        return lock(&step.idle).push(user);
    }
    while !step.is_over()
        && let Some(job) = step.supply.next().await
    {
        user.prepare(job.replica).await;
        user.converse(job, None).await;
    }
}

impl Shared {
    fn streams(&self) -> bool {
        self.drive.plan.mode == Mode::Stream
    }

    fn is_burst(&self) -> bool {
        matches!(self.drive.plan.load.pattern, Pattern::Closed { ramp, .. } if ramp.0 == 0)
    }

    /// Users that start at one instant must all be connected before it.
    async fn connect_for_a_burst(&self) -> Vec<Vec<Box<dyn crate::load::transport::Connection>>> {
        let load = &self.drive.plan.load;
        let users =
            load.pattern.concurrency().filter(|_| self.is_burst() && !load.new_connections).unwrap_or(0);
        let users = self.drive.shard.part_of(u64::from(users).min(load.requests.unwrap_or(u64::MAX)));
        let mut connections: Vec<_> = (0..users).map(|_| self.drive.endpoint.connections()).collect();
        // In groups that fit a server's listen backlog.
        for group in connections.chunks_mut(64) {
            self.unless_over(futures_util::future::join_all(
                group.iter_mut().flatten().map(|connection| connection.open()),
            ))
            .await;
        }
        connections
    }

    fn is_over(&self) -> bool {
        self.drive.stop.is_cancelled()
            || self.deadline.is_some_and(|deadline| self.drive.clock.now() >= deadline)
    }

    /// Waits for `work`, but not past the end of the step.
    async fn unless_over<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let deadline = self.drive.clock.instant(self.deadline.unwrap_or(Micros::MAX));
        tokio::time::timeout_at(deadline, self.drive.stop.run_until_cancelled(work)).await.ok().flatten()
    }

    fn failure_streak(&self) -> MutexGuard<'_, FailureStreak> {
        lock(&self.failure_streak)
    }

    fn give_up(&self, reason: String) {
        self.given_up.get_or_init(|| reason);
        self.drive.stop.cancel();
    }

    fn deliver(&self, finished: Finished) {
        self.drive.inbox.lock().requests.push(finished);
    }
}

//! Runs one phase of a step: lets users in as the schedule says, and waits for the last of them.

use std::sync::{Arc, Mutex};

use tokio::sync::{Semaphore, mpsc};

use super::drive::{Drive, Start};
use super::sender::Due;
use super::step::{Panic, Step, lock};
use super::supply::Supply;
use super::user::User;
use crate::data::plan::{Mode, Pattern};
use crate::data::shape::Shape;
use crate::data::shard::Shard;
use crate::data::timeline::StepEnd;
use crate::data::units::Micros;
use crate::load::monitors::stalls::StallLog;
use crate::load::schedule::Schedule;
use crate::load::transport::Connection;
use crate::load::workload::Conversations;

/// Users that are between conversations. The latest is reused first, while its connection is warm, so there are
/// never more than were once busy at the same time.
type IdleUsers = Arc<Mutex<Vec<User>>>;

/// Also gives the first panic of any of the step's tasks.
pub async fn run(
    drive: Drive,
    conversations: Conversations,
    stalls: Arc<StallLog>,
) -> (StepEnd, Option<Panic>) {
    let load = &drive.plan.load;
    let has_no_user = load.pattern.concurrency().is_some_and(|users| drive.shard.part_of(users.into()) == 0);
    let requests =
        if has_no_user { Some(0) } else { load.requests.map(|measured| measured + load.lead_in_requests()) };
    let (stream, ahead) = (drive.plan.mode == Mode::Stream, jobs_ahead(&load.pattern, drive.shard));
    let supply = Supply::start(conversations, drive.endpoint.clone(), stream, requests, ahead).await;
    let mut step = Step::new(drive, supply, stalls);
    let connections = connect_for_a_burst(&step).await;
    let start = step.drive.start();
    (step.origin, step.deadline) = (start.origin, start.deadline);
    let step = Arc::new(step);
    let users = connections.into_iter().enumerate().rev();
    let idle =
        Arc::new(Mutex::new(users.map(|(nth, own)| User::new(nth as u32, own, step.clone())).collect()));

    let (running, mut all_done) = mpsc::channel::<()>(1);
    let admitted = step.catching_panics(admit(&step, idle, start.origin, running)).await.unwrap_or_default();
    all_done.recv().await;
    (step_end(&step, start, admitted), step.take_panic())
}

fn step_end(step: &Step, start: Start, admitted: Admitted) -> StepEnd {
    let at_us = step.drive.clock.now();
    let stopped = step.drive.stop.is_cancelled();
    let deadline = step.deadline.filter(|deadline| at_us >= *deadline || !(admitted.ran_out || stopped));
    let cut = deadline.and(step.effective_deadline()).map(|cut| cut.max(start.origin));
    let given_up = step.given_up().cloned();
    StepEnd {
        shard: step.drive.shard.tag(),
        began_us: Some(start.origin),
        late_us: start.late_us,
        at_us,
        cut_at_us: cut.or(stopped.then_some(at_us)),
        lost_to_stall_us: deadline
            .zip(cut)
            .map(|(due, cut)| due.saturating_sub(cut))
            .filter(|lost| *lost > 0),
        interrupted: stopped && given_up.is_none(),
        server_down: step.failure_streak().server_down(given_up.is_some()).map(ToString::to_string),
        stopped: given_up,
        unsent: admitted.unsent,
    }
}

fn jobs_ahead(pattern: &Pattern, shard: Shard) -> usize {
    const SPARE: usize = 32;
    let rate = pattern.rate_per_s().or(pattern.shape().map(Shape::peak_per_second));
    let soon = pattern.concurrency().map(f64::from).or(rate.map(|rate| (rate / 4.0).min(4096.0)));
    // A trace may hold a burst anywhere.
    SPARE + soon.map_or(256, |soon| shard.part_of(soon as u64)) as usize
}

fn is_burst(pattern: &Pattern) -> bool {
    matches!(pattern, Pattern::Closed { ramp, .. } if ramp.0 == 0)
}

/// Users that start at one instant must all be connected before it.
async fn connect_for_a_burst(step: &Step) -> Vec<Vec<Box<dyn Connection>>> {
    let load = &step.drive.plan.load;
    let users = load.pattern.concurrency().filter(|_| is_burst(&load.pattern) && !load.new_connections);
    let users =
        step.drive.shard.part_of(u64::from(users.unwrap_or(0)).min(load.requests.unwrap_or(u64::MAX)));
    let mut connections: Vec<_> = (0..users).map(|_| step.drive.endpoint.connections()).collect();
    // In groups that fit a server's listen backlog.
    for group in connections.chunks_mut(64) {
        step.unless_over(futures_util::future::join_all(
            group.iter_mut().flatten().map(|connection| connection.open()),
        ))
        .await;
    }
    connections
}

#[derive(Default)]
struct Admitted {
    /// Requests that were due but never sent.
    unsent: u64,
    /// The work ran out before the deadline.
    ran_out: bool,
}

async fn admit(step: &Arc<Step>, idle: IdleUsers, origin: Micros, running: mpsc::Sender<()>) -> Admitted {
    let Drive { plan, shard, clock, endpoint, .. } = &step.drive;
    let closed_loop = step.is_closed_loop();
    let cap =
        plan.load.max_concurrency.map(|cap| Arc::new(Semaphore::new(shard.part_of(cap.into()) as usize)));
    let mut schedule = Schedule::new(plan.load.pattern.clone(), *shard, plan.workload.seed, plan.repeat);
    let mut timer = clock.timer();
    let (mut users, mut unsent) = (lock(&idle).len() as u32, 0);
    // When the cap last let a waiting request through.
    let mut freed_at = 0;
    while !schedule.is_full()
        && let Some(job) = step.supply.next().await
    {
        let planned = origin.saturating_add(schedule.next_entry(job.conversation.at));
        if schedule.has_ended() {
            break;
        }
        if step.drive.stop.is_cancelled() || step.deadline.is_some_and(|deadline| planned >= deadline) {
            return Admitted { unsent, ran_out: false };
        }
        let wake = if closed_loop { planned } else { planned.saturating_sub(endpoint.connect_lead) };
        step.unless_over(timer.until(wake)).await;
        if step.is_over() {
            let last =
                step.effective_deadline().map_or(Micros::MAX, |end| end.saturating_sub(1)).min(clock.now());
            unsent += u64::from(!closed_loop && planned <= last);
            let is_endless = plan.load.pattern.shape().is_some()
                || (step.deadline.is_some() && plan.load.pattern.rate_per_s().is_some());
            if is_endless && plan.load.requests.is_none() {
                // An endless supply need not write the prompts of a backlog for it to be counted.
                let backlog = std::iter::repeat_with(|| schedule.next_entry(0))
                    .take_while(|at| origin.saturating_add(*at) <= last);
                return Admitted { unsent: unsent + backlog.count() as u64, ran_out: false };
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
        let reused = lock(&idle).pop();
        let mut user = reused.unwrap_or_else(|| {
            users += 1;
            User::new(users - 1, endpoint.connections(), step.clone())
        });
        // A burst has one planned start for all; otherwise a closed loop's user begins once it is connected.
        let due = (!closed_loop || is_burst(&plan.load.pattern))
            .then(|| Due { planned, queued: freed_at.saturating_sub(planned) });
        let (step, idle, running) = (step.clone(), idle.clone(), running.clone());
        tokio::spawn(async move {
            let work = async move {
                user.work(job, due).await;
                if !closed_loop {
                    // The user is back before its place is free, so that a capped load reuses its connections.
                    user.finish_reading().await;
                    lock(&idle).push(user);
                }
            };
            // Boxed, or the task would hold the large future twice.
            step.catching_panics(Box::pin(work)).await;
            drop((permit, running));
        });
    }
    Admitted { unsent, ran_out: true }
}

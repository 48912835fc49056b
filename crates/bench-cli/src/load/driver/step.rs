//! What the users of a running step share.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use futures_util::FutureExt;

use super::drain::DrainPolicy;
use super::drive::Drive;
use super::failure_streak::FailureStreak;
use super::supply::Supply;
use crate::data::plan::Mode;
use crate::data::units::Micros;
use crate::load::events::Finished;
use crate::load::monitors::stalls::StallLog;
use crate::load::read_batching::ReadBatching;

pub type Panic = Box<dyn Any + Send>;

pub const PANICKED: &str = "llmbench itself failed; please report the panic above as a bug";

pub struct Step {
    pub drive: Drive,
    pub supply: Supply,
    /// Where its schedule begins.
    pub origin: Micros,
    pub deadline: Option<Micros>,
    pub stalls: Arc<StallLog>,
    pub drains: DrainPolicy,
    failure_streak: Mutex<FailureStreak>,
    given_up: OnceLock<String>,
    panic: Mutex<Option<Panic>>,
    last_end: AtomicU64,
    batching: Option<ReadBatching>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Step {
    pub fn new(drive: Drive, supply: Supply, stalls: Arc<StallLog>) -> Self {
        Self {
            batching: ReadBatching::for_step(&drive.plan),
            drive,
            supply,
            origin: 0,
            deadline: None,
            stalls,
            drains: DrainPolicy::default(),
            failure_streak: Mutex::default(),
            given_up: OnceLock::new(),
            panic: Mutex::default(),
            last_end: AtomicU64::new(0),
        }
    }

    pub fn streams(&self) -> bool {
        self.drive.plan.mode == Mode::Stream
    }

    pub fn is_closed_loop(&self) -> bool {
        self.drive.plan.load.pattern.concurrency().is_some()
    }

    pub fn is_over(&self) -> bool {
        self.drive.stop.is_cancelled()
            || self.deadline.is_some_and(|deadline| self.drive.clock.now() >= deadline)
    }

    /// The deadline, unless llmbench was stalled across it. Then the step ends where the stall began, since from
    /// there on no load was sent and nothing was read.
    pub fn effective_deadline(&self) -> Option<Micros> {
        let deadline = self.deadline?;
        let stalled_from = self.stalls.start_of_stall_at(deadline, self.drive.clock.now());
        let last_end = self.last_end.load(Ordering::Relaxed);
        Some(stalled_from.map_or(deadline, |from| from.max(last_end).min(deadline)))
    }

    /// Waits for `work`, but not past the end of the step.
    pub async fn unless_over<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let deadline = self.drive.clock.instant(self.deadline.unwrap_or(Micros::MAX));
        tokio::time::timeout_at(deadline, self.drive.stop.run_until_cancelled(work)).await.ok().flatten()
    }

    /// `None` if the step is over by then.
    pub async fn wait_until(&self, at: Micros) -> Option<()> {
        if at > self.drive.clock.now() {
            self.unless_over(self.drive.clock.sleep_until(at)).await;
        }
        (!self.is_over()).then_some(())
    }

    pub fn failure_streak(&self) -> MutexGuard<'_, FailureStreak> {
        lock(&self.failure_streak)
    }

    pub fn give_up(&self, reason: String) {
        self.given_up.get_or_init(|| reason);
        self.drive.stop.cancel();
    }

    pub fn given_up(&self) -> Option<&String> {
        self.given_up.get()
    }

    /// A panic in `work` ends the step, which would otherwise go on with less load than it reports.
    pub async fn catching_panics<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let stop = |panic| {
            lock(&self.panic).get_or_insert(panic);
            self.give_up(PANICKED.into());
        };
        AssertUnwindSafe(work).catch_unwind().await.map_err(stop).ok()
    }

    pub fn take_panic(&self) -> Option<Panic> {
        lock(&self.panic).take()
    }

    pub fn deliver(&self, finished: Finished) {
        let reply = &finished.reply;
        self.last_end.fetch_max(reply.record.end_us, Ordering::Relaxed);
        self.batching.iter().for_each(|batching| batching.follow(&reply.record));
        self.drive.events.finished(finished);
    }
}

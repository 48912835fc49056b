//! Lets the reads of many streams share a wake-up, which costs more than a read does.
//!
//! It is safe only where the kernel stamps each read and no start is timed, so a step turns it on for itself.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::data::plan::StepPlan;
use crate::data::record::Record;

/// Well below any gap between tokens, and below the shortest stall that the heartbeat reports.
const PAUSE: Duration = Duration::from_micros(800);
/// Fewer streams seldom have two reads within one pause.
const FEWEST_USERS: u32 = 64;

/// The runtime's hook takes no argument, and one step runs at a time.
static IS_ON: AtomicBool = AtomicBool::new(false);

/// For a runtime with one thread, to call before it goes to sleep.
pub fn pause_before_parking() {
    if IS_ON.load(Ordering::Relaxed) {
        std::thread::sleep(PAUSE);
    }
}

/// Batching ends when this is dropped.
pub struct ReadBatching(());

impl ReadBatching {
    /// Absent unless every request of the step follows its user's last at once.
    pub fn for_step(plan: &StepPlan) -> Option<Self> {
        let is_untimed = !plan.workload.any(|own| own.think_time.0 > 0 || own.dataset.is_some())
            && !plan.load.new_connections;
        (is_untimed && plan.load.pattern.concurrency() >= Some(FEWEST_USERS)).then(|| Self(()))
    }

    /// It is on for as long as requests succeed with a receive time for each chunk.
    pub fn follow(&self, record: &Record) {
        IS_ON.store(record.is_ok() && record.kernel_stamped, Ordering::Relaxed);
    }
}

impl Drop for ReadBatching {
    fn drop(&mut self) {
        IS_ON.store(false, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::plan::{Load, Pattern};
    use crate::data::units::{Rate, Span};

    #[test]
    fn only_a_large_closed_loop_without_timed_starts_batches() {
        let plan = |pattern| StepPlan { load: Load { pattern, ..Load::default() }, ..StepPlan::default() };
        let mut thinking = plan(Pattern::closed(64));
        thinking.workload.think_time = Span(1);
        let rate = Pattern::Rate { rate: Rate::each_second(999.0), burstiness: None };
        let plans = [plan(Pattern::closed(64)), plan(Pattern::closed(63)), plan(rate), thinking];
        assert_eq!(plans.map(|plan| ReadBatching::for_step(&plan).is_some()), [true, false, false, false]);
    }
}

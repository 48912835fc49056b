//! A waker that can hold back the wake-ups that its own task causes.
//!
//! Taking a chunk from hyper's body wakes the connection's task. Here that is the same task, which would be
//! scheduled a second time for every token.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Poll, Wake, Waker};

const OPEN: u8 = 0;
const HOLDING: u8 = 1;
const HELD_ONE: u8 = 2;

pub struct WakeFilter {
    shared: Arc<Shared>,
    waker: Waker,
}

struct Shared {
    state: AtomicU8,
    task: Waker,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        if self.state.compare_exchange(HOLDING, HELD_ONE, Ordering::AcqRel, Ordering::Acquire) == Err(OPEN) {
            self.task.wake_by_ref();
        }
    }
}

impl WakeFilter {
    pub fn new(task: &Waker) -> Self {
        let shared = Arc::new(Shared { state: OPEN.into(), task: task.clone() });
        Self { waker: shared.clone().into(), shared }
    }

    /// The waker to hand on, which wakes `task`.
    pub fn waker_for(&mut self, task: &Waker) -> &Waker {
        if !self.shared.task.will_wake(task) {
            *self = Self::new(task);
        }
        &self.waker
    }

    /// A wake-up during `poll` is dropped if that is ready, since the caller will then poll again by itself.
    pub fn hold_during<T>(&self, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        self.shared.state.store(HOLDING, Ordering::Release);
        let result = poll();
        if self.shared.state.swap(OPEN, Ordering::AcqRel) == HELD_ONE && result.is_pending() {
            self.shared.task.wake_by_ref();
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Counter(AtomicU8);

    impl Wake for Counter {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    #[test]
    fn only_a_wake_up_during_a_ready_poll_is_dropped() {
        let counter = Arc::new(Counter(0.into()));
        let mut filter = WakeFilter::new(Waker::noop());
        let waker = filter.waker_for(&counter.clone().into()).clone();
        for (result, expected) in [(Poll::Ready(()), 0), (Poll::Pending, 1)] {
            let _ = filter.hold_during(|| {
                waker.wake_by_ref();
                result
            });
            assert_eq!(counter.0.load(Ordering::Relaxed), expected);
        }
        waker.wake();
        assert_eq!(counter.0.load(Ordering::Relaxed), 2);
    }
}

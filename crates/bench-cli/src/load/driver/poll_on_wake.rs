//! A future that is polled only after it has itself asked to be.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

/// A stream's task wakes for every token, and would look at its time limit and its stop token each time. Both
/// take a lock and miss the cache. Only one task may poll it.
pub struct PollOnWake<F> {
    future: F,
    flag: Option<Arc<WakeFlag>>,
}

struct WakeFlag {
    is_woken: AtomicBool,
    task: Waker,
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

impl<F> PollOnWake<F> {
    pub fn new(future: F) -> Self {
        Self { future, flag: None }
    }

    /// For changing the future, which is then polled again.
    pub fn get_mut_and_wake(&mut self) -> &mut F {
        self.flag.iter().for_each(|flag| flag.is_woken.store(true, Ordering::Release));
        &mut self.future
    }
}

impl<F: Future + Unpin> Future for PollOnWake<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let Self { future, flag } = self.get_mut();
        let flag = flag
            .get_or_insert_with(|| Arc::new(WakeFlag { is_woken: true.into(), task: cx.waker().clone() }));
        if !flag.is_woken.swap(false, Ordering::AcqRel) {
            return Poll::Pending;
        }
        Pin::new(future).poll(&mut Context::from_waker(&flag.clone().into()))
    }
}

//! A future that is polled only after it has itself asked to be.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

/// A stream's task wakes for every token, and would look at its time limit and its stop token each time. Both
/// take a lock, in memory that has gone cold. It belongs to the task that first polls it.
pub struct Dormant<F> {
    future: F,
    bell: Option<Arc<Bell>>,
}

struct Bell {
    has_rung: AtomicBool,
    task: Waker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

impl<F> Dormant<F> {
    pub fn new(future: F) -> Self {
        Self { future, bell: None }
    }

    /// For changing the future, which is then polled again.
    pub fn rouse(&mut self) -> &mut F {
        self.bell.iter().for_each(|bell| bell.has_rung.store(true, Ordering::Release));
        &mut self.future
    }
}

impl<F: Future + Unpin> Future for Dormant<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let Self { future, bell } = self.get_mut();
        let bell =
            bell.get_or_insert_with(|| Arc::new(Bell { has_rung: true.into(), task: cx.waker().clone() }));
        if !bell.has_rung.swap(false, Ordering::AcqRel) {
            return Poll::Pending;
        }
        Pin::new(future).poll(&mut Context::from_waker(&bell.clone().into()))
    }
}

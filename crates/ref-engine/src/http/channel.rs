//! Carries one request's events from the engine's thread to its response.
//!
//! The engine never waits for a reader. What can pile up is bounded all the same: an event is 40 bytes, a
//! request has no more of them than its output limit, and it keeps its place in the queue until it is sent.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::shared_detokenizer::DetokenizerQueue;
use crate::scheduler::{Cancel, Event, Sink, TimedEvent};

struct Shared {
    cancelled: OnceLock<Cancel>,
    /// Given back by the reader before its response ends, so that the client's next request finds it free.
    /// A request that runs on without a reader keeps it until the engine drops its end.
    permit: Mutex<Option<Arc<OwnedSemaphorePermit>>>,
}

pub struct Sender {
    events: UnboundedSender<TimedEvent>,
    shared: Arc<Shared>,
    detokenizer: Option<DetokenizerQueue>,
}

pub struct Receiver {
    events: UnboundedReceiver<TimedEvent>,
    shared: Arc<Shared>,
    cancels_on_drop: bool,
}

pub fn open(
    permit: Arc<OwnedSemaphorePermit>,
    detokenizer: Option<DetokenizerQueue>,
    cancels_on_drop: bool,
) -> (Sender, Receiver) {
    let (sender, receiver) = unbounded_channel();
    let shared = Arc::new(Shared { cancelled: OnceLock::new(), permit: Mutex::new(Some(permit)) });
    (
        Sender { events: sender, shared: Arc::clone(&shared), detokenizer },
        Receiver { events: receiver, shared, cancels_on_drop },
    )
}

impl Sink for Sender {
    fn send(&mut self, event: Event) {
        let timed = (event, Instant::now());
        // Sending fails only when nobody is left to tell.
        match self.detokenizer.as_ref().filter(|detokenizer| detokenizer.delays(event)) {
            Some(detokenizer) => detokenizer.send(timed, self.events.clone()),
            None => drop(self.events.send(timed)),
        }
    }

    fn cancelled(&self) -> Option<Cancel> {
        self.shared.cancelled.get().copied()
    }
}

impl Receiver {
    /// `None` if the engine has stopped.
    pub async fn next(&mut self) -> Option<TimedEvent> {
        let timed = self.events.recv().await;
        if let Some((Event::Token { finish: Some(_), .. }, _)) = timed {
            self.release_permit();
        }
        timed
    }

    pub fn cancel(&self, reason: Cancel) {
        self.shared.cancelled.get_or_init(|| reason);
        self.release_permit();
    }

    fn release_permit(&self) {
        self.shared.permit.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        if self.cancels_on_drop {
            self.cancel(Cancel::HungUp);
        }
    }
}

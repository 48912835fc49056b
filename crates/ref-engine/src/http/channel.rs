//! Carries one request's events from the engine's thread to its response.
//!
//! The engine never waits for a reader. What can pile up is bounded all the same: an event is 40 bytes, a
//! request has no more of them than its output limit, and it keeps its place in the queue until it is sent.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::detour::Detour;
use crate::scheduler::{Cancel, Event, Sink, Stamped};

struct Link {
    cancelled: OnceLock<Cancel>,
    /// Given back by the reader before its response ends, so that the client's next request finds it free.
    /// A request that runs on without a reader keeps it until the engine drops its end.
    place: Mutex<Option<Arc<OwnedSemaphorePermit>>>,
}

pub struct Sender {
    events: UnboundedSender<Stamped>,
    link: Arc<Link>,
    detour: Option<Detour>,
}

pub struct Receiver {
    events: UnboundedReceiver<Stamped>,
    link: Arc<Link>,
    cancels_on_drop: bool,
}

pub fn open(
    place: Arc<OwnedSemaphorePermit>,
    detour: Option<Detour>,
    cancels_on_drop: bool,
) -> (Sender, Receiver) {
    let (sender, receiver) = unbounded_channel();
    let link = Arc::new(Link { cancelled: OnceLock::new(), place: Mutex::new(Some(place)) });
    (
        Sender { events: sender, link: Arc::clone(&link), detour },
        Receiver { events: receiver, link, cancels_on_drop },
    )
}

impl Sink for Sender {
    fn send(&mut self, event: Event) {
        let stamped = (event, Instant::now());
        // Sending fails only when nobody is left to tell.
        match self.detour.as_ref().filter(|detour| detour.delays(event)) {
            Some(detour) => detour.send(stamped, self.events.clone()),
            None => drop(self.events.send(stamped)),
        }
    }

    fn cancelled(&self) -> Option<Cancel> {
        self.link.cancelled.get().copied()
    }
}

impl Receiver {
    /// `None` if the engine has stopped.
    pub async fn next(&mut self) -> Option<Stamped> {
        let stamped = self.events.recv().await;
        if let Some((Event::Token { finish: Some(_), .. }, _)) = stamped {
            self.give_place_back();
        }
        stamped
    }

    pub fn cancel(&self, reason: Cancel) {
        self.link.cancelled.get_or_init(|| reason);
        self.give_place_back();
    }

    fn give_place_back(&self) {
        self.link.place.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        if self.cancels_on_drop {
            self.cancel(Cancel::HungUp);
        }
    }
}

//! The fault of one slow post-processor for all responses.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;

use crate::Error;
use crate::scheduler::{Event, TimedEvent};

/// A thread that serves its queue in order.
pub struct SharedDetokenizer(mpsc::Sender<Work>);

/// One request's handle on the shared detokenizer's queue.
pub struct DetokenizerQueue {
    queue: mpsc::Sender<Work>,
    cost: Duration,
    every_token: bool,
}

struct Work {
    timed: TimedEvent,
    cost: Duration,
    destination: UnboundedSender<TimedEvent>,
}

impl SharedDetokenizer {
    pub fn start() -> Result<Self, Error> {
        let (queue, inbox) = mpsc::channel::<Work>();
        let serve = move || {
            let mut busy_until = Instant::now();
            for work in inbox.into_iter().filter(|work| !work.destination.is_closed()) {
                // It sleeps, to leave a small machine's cores to the client, and keeps its own clock, so that
                // oversleeping does not lower its rate.
                busy_until = busy_until.max(work.timed.1) + work.cost;
                thread::sleep(busy_until.saturating_duration_since(Instant::now()));
                let _ = work.destination.send(work.timed);
            }
        };
        thread::Builder::new()
            .name("detokenizer".into())
            .spawn(serve)
            .map_err(Error::while_trying_to("start a thread"))?;
        Ok(Self(queue))
    }

    /// A streamed request pays `cost` for every token, any other once.
    pub fn queue(&self, cost: Duration, streams: bool) -> DetokenizerQueue {
        DetokenizerQueue { queue: self.0.clone(), cost, every_token: streams }
    }
}

impl DetokenizerQueue {
    pub fn delays(&self, event: Event) -> bool {
        matches!(event, Event::Token { finish, .. } if self.every_token || finish.is_some())
    }

    pub fn send(&self, timed: TimedEvent, destination: UnboundedSender<TimedEvent>) {
        let _ = self.queue.send(Work { timed, cost: self.cost, destination });
    }
}

//! Carries the driver's events to the thread that observes them.

use std::sync::{Arc, Mutex, PoisonError};

use super::endpoint::Endpoint;
use super::protocol::Reply;
use crate::data::event::{Entry, Event};
use crate::data::record::Phase;
use crate::data::units::Micros;

pub struct Finished {
    pub reply: Reply,
    /// Kept only where the tokenizer has to count it.
    pub prompt: Option<String>,
}

/// A queue that is emptied on a timer, so that an event wakes no other thread.
#[derive(Clone, Default)]
pub struct EventSink(Arc<Mutex<Vec<Queued>>>);

enum Queued {
    Event(Event),
    /// Its tokens may still have to be counted, which must not hold up the streams.
    Finished(Box<Finished>),
}

impl EventSink {
    pub fn started(&self, phase: Phase, at_us: Micros) {
        self.emit(Event::Sent { at_us, phase });
    }

    pub fn finished(&self, request: Finished) {
        self.push(Queued::Finished(Box::new(request)));
    }

    pub fn emit(&self, event: Event) {
        self.push(Queued::Event(event));
    }

    fn push(&self, queued: Queued) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(queued);
    }

    /// The events since the last call, in order.
    pub fn take(&self, step: usize, endpoint: &Endpoint) -> Vec<Entry> {
        let queued = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let event = |queued| match queued {
            Queued::Event(event) => event,
            Queued::Finished(request) => {
                Event::Request(Box::new(endpoint.count_tokens(request.reply, request.prompt)))
            }
        };
        queued.into_iter().map(|queued| Entry { step, event: event(queued) }).collect()
    }
}

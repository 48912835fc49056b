//! Where the driver leaves what it has measured.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::data::timeline::Event;
use crate::load::protocol::Reply;

pub struct Finished {
    pub reply: Reply,
    /// Kept only where the tokenizer has to count it.
    pub prompt: Option<String>,
}

/// What waits to be saved. It is emptied on a timer, so that ending a request wakes no other thread.
#[derive(Default)]
pub struct Pending {
    pub requests: Vec<Finished>,
    pub events: Vec<Event>,
}

#[derive(Clone, Default)]
pub struct Inbox(Arc<Mutex<Pending>>);

impl Inbox {
    pub fn lock(&self) -> MutexGuard<'_, Pending> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

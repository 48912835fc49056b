//! How long a user waits after a failure, before its next request.

use std::time::Duration;

use crate::data::units::{MILLISECOND, Micros, SECOND};

/// As in OpenAI's and Anthropic's SDKs.
const FIRST: Micros = 500 * MILLISECOND;
/// Lower than theirs, so that the load is back soon after the server is.
const LONGEST: Micros = 2 * SECOND;
/// Up to this share is taken off a user's waits, so that users do not all return at once.
const JITTER: f64 = 0.25;

pub struct Backoff {
    next: Micros,
    scale: f64,
}

impl Backoff {
    pub fn new(user: u32) -> Self {
        // Multiples of the golden ratio spread evenly, for any number of users.
        const GOLDEN_RATIO: f64 = 0.618_033_988_75;
        Self { next: FIRST, scale: 1.0 - JITTER * (f64::from(user) * GOLDEN_RATIO).fract() }
    }

    pub fn reset(&mut self) {
        self.next = FIRST;
    }

    /// What the server asked for, or else a wait that doubles with each failure in a row.
    pub fn after_failure(&mut self, retry_after: Option<Duration>) -> Micros {
        let own = (self.next as f64 * self.scale) as Micros;
        self.next = (2 * self.next).min(LONGEST);
        let asked = retry_after.map(|wait| wait.as_micros().try_into().unwrap_or(Micros::MAX));
        asked.filter(|wait| *wait > 0).unwrap_or(own)
    }
}

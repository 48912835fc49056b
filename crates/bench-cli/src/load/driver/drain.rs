//! Reads what follows a reply's end marker, so that its connection can be used again.

use std::sync::atomic::{AtomicU32, Ordering};

use futures_util::FutureExt;

use crate::data::units::{MILLISECOND, Micros};
use crate::load::clock::Clock;
use crate::load::transport::{self, Connection};

/// A user's next request is late by this wait, so it is no longer than connecting anew may take.
const LONGEST_WAIT: Micros = 20 * MILLISECOND;
/// After a wait in vain, so many replies are not waited for. Some gateways keep every body open for seconds.
const SKIPPED_WAITS: u32 = 100;

/// Hangs up unless the body ends by `until`, and tells whether it did.
pub async fn drain(connection: &mut dyn Connection, clock: Clock, until: Micros) -> bool {
    let to_the_end = async {
        loop {
            match transport::read(connection).await {
                // A server that never pauses would keep the timer from being seen.
                Some(Ok(_)) if clock.now() <= until + LONGEST_WAIT => {}
                end => return end.is_none(),
            }
        }
    };
    let has_ended = if until > clock.now() {
        tokio::time::timeout_at(clock.instant(until), to_the_end).await.ok()
    } else {
        to_the_end.now_or_never()
    };
    if has_ended != Some(true) {
        connection.close();
    }
    has_ended == Some(true)
}

/// Learns, for all users of a step, whether the end of a body is worth waiting for.
#[derive(Default)]
pub struct DrainPolicy {
    to_skip: AtomicU32,
}

impl DrainPolicy {
    pub async fn drain(&self, connection: &mut dyn Connection, clock: Clock) {
        // Two users may take the same count, which only skips one wait more.
        let to_skip = self.to_skip.load(Ordering::Relaxed);
        if to_skip > 0 {
            self.to_skip.store(to_skip - 1, Ordering::Relaxed);
            drain(connection, clock, clock.now()).await;
        } else if !drain(connection, clock, clock.now() + LONGEST_WAIT).await {
            self.to_skip.store(SKIPPED_WAITS, Ordering::Relaxed);
        }
    }
}

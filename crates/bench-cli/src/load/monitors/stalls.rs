//! The latest long stalls of llmbench's event loop, for telling whether a time limit passed during one.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use crate::data::units::{MILLISECOND, Micros};

/// Five missed heartbeats. A shorter stall is too small a part of any time limit to matter.
const SHORTEST: Micros = 20 * MILLISECOND;
/// Tasks ask right after the stall that held them up, so few need be kept.
const KEPT: usize = 16;

/// It knows of no stall until a heartbeat feeds it.
#[derive(Default)]
pub struct StallLog(Mutex<State>);

#[derive(Default)]
struct State {
    last_beat: Option<Micros>,
    stalls: VecDeque<(Micros, Micros)>,
}

impl State {
    /// After a stall, other tasks may run before the heartbeat does.
    fn ongoing(&self, now: Micros) -> Option<(Micros, Micros)> {
        self.last_beat.filter(|last| now.saturating_sub(*last) >= SHORTEST).map(|last| (last, now))
    }
}

impl StallLog {
    pub fn beat(&self, now: Micros) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(stall) = state.ongoing(now) {
            state.stalls.truncate(KEPT - 1);
            state.stalls.push_front(stall);
        }
        state.last_beat = Some(now);
    }

    /// When the stall began that `moment` fell into, if it fell into one.
    pub fn start_of_stall_at(&self, moment: Micros, now: Micros) -> Option<Micros> {
        let state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut stalls = state.ongoing(now).into_iter().chain(state.stalls.iter().copied());
        stalls.find(|(from, to)| (*from..=*to).contains(&moment)).map(|(from, _)| from)
    }
}

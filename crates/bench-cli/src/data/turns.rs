//! Two servers in one run: who goes when, and when the verdict is looked at.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The chance of failing a build between equal servers, over all checks and looks.
pub const FALSE_ALARMS: f64 = 0.01;
/// Most comparisons end at the first look, so it gets the most of that chance.
const FIRST_LOOK_SHARE: f64 = 0.7;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Turns {
    /// Repeats of each side before the first look, and between looks.
    pub repeats: u32,
    /// The most repeats of each side.
    pub max_repeats: u32,
    /// So many of the plan's first targets are the candidate's, and the rest the baseline's.
    pub candidate_targets: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Candidate,
    Baseline,
}

impl Role {
    pub fn name(self) -> &'static str {
        ["candidate", "baseline"][self as usize]
    }

    /// Who goes first alternates. The candidate opens, as it is the likelier not to start.
    pub fn in_turn(repeat: u32) -> [Self; 2] {
        if repeat.is_multiple_of(2) {
            [Self::Candidate, Self::Baseline]
        } else {
            [Self::Baseline, Self::Candidate]
        }
    }
}

impl Turns {
    pub const DEFAULT_REPEATS: u32 = 5;

    pub fn default_budget(repeats: u32) -> u32 {
        4 * repeats.max(Self::DEFAULT_REPEATS)
    }

    pub fn is_look(self, done: u32) -> bool {
        done.is_multiple_of(self.repeats) || done == self.max_repeats
    }

    /// The part of the false alarms that the look after `done` repeats may raise. The parts add up to one, so
    /// looking again raises no more of them.
    pub fn alarm_share(self, done: u32) -> f64 {
        match self.max_repeats.div_ceil(self.repeats.max(1)) {
            0 | 1 => 1.0,
            _ if done <= self.repeats => FIRST_LOOK_SHARE,
            looks => (1.0 - FIRST_LOOK_SHARE) / f64::from(looks - 1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_looks_together_spend_the_false_alarms_once() {
        for (repeats, max_repeats) in [(5, 20), (5, 5), (3, 20), (1, 7)] {
            let turns = Turns { repeats, max_repeats, candidate_targets: 1 };
            let looks = (1..=max_repeats).filter(|done| turns.is_look(*done));
            assert!((looks.map(|done| turns.alarm_share(done)).sum::<f64>() - 1.0).abs() < 1e-12);
        }
    }
}

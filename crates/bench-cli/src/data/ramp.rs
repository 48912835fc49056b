//! A request rate that rises from a step's first request to its last.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::units::Rate;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ramp {
    /// The rate at the start.
    pub from: Rate,
    /// The rate at the end.
    pub to: Rate,
    /// How it rises between them.
    pub curve: RampCurve,
    /// The rate follows a request's place among so many, not the time.
    pub requests: u64,
    /// The shape of the gaps, as for a steady rate.
    pub burstiness: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RampCurve {
    Linear,
    Exponential,
}

impl Ramp {
    /// Requests a second, for the gap before the request at `place`.
    pub fn rate_at(self, place: u64) -> f64 {
        let (from, to) = (self.from.per_second(), self.to.per_second());
        let progress = place as f64 / self.requests.saturating_sub(1).max(1) as f64;
        match self.curve {
            _ if progress >= 1.0 => to,
            RampCurve::Linear => from + (to - from) * progress,
            RampCurve::Exponential => from * (to / from).powf(progress),
        }
    }

    /// The steady rate that would send as many requests in the same time.
    pub fn mean_rate(self) -> f64 {
        let (from, to) = (self.from.per_second(), self.to.per_second());
        match self.curve {
            _ if from == to => from,
            RampCurve::Linear => (to - from) / (to / from).ln(),
            RampCurve::Exponential => (to / from).ln() / (1.0 / from - 1.0 / to),
        }
    }
}

impl std::fmt::Display for Ramp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let curve = if self.curve == RampCurve::Linear { "" } else { ", exponential" };
        write!(f, "ramp {}..{}/s{curve}", self.from.per_second(), self.to.per_second())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mean_rate_is_that_of_all_gaps_together() {
        for (curve, midway) in [(RampCurve::Linear, 50.5), (RampCurve::Exponential, 10.0)] {
            let [from, to] = [1.0, 100.0].map(Rate::each_second);
            let ramp = Ramp { from, to, curve, requests: 100_001, burstiness: None };
            assert_eq!([0, 50_000, 100_000].map(|place| ramp.rate_at(place)), [1.0, midway, 100.0]);
            let seconds: f64 = (1..ramp.requests).map(|place| 1.0 / ramp.rate_at(place)).sum();
            assert!((ramp.mean_rate() * seconds / 1e5 - 1.0).abs() < 1e-3, "{curve:?}");
        }
    }
}

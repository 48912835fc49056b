//! What the server's own metrics said during a step.

use serde::Serialize;

use crate::data::timeline::ServerSample;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ServerSummary {
    pub samples: usize,
    pub queued: Option<Level>,
    pub running: Option<Level>,
    pub kv_use: Option<Level>,
    /// The last sample's, which covers the step.
    pub prefix_hit_rate: Option<f64>,
    pub preemptions: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Level {
    pub mean: f64,
    pub max: f64,
}

impl ServerSummary {
    pub fn of(samples: &[ServerSample]) -> Option<Self> {
        let level = |value: fn(&ServerSample) -> Option<f64>| {
            let values = || samples.iter().filter_map(value);
            Some(Level { mean: super::mean(values())?, max: values().reduce(f64::max)? })
        };
        (!samples.is_empty()).then(|| Self {
            samples: samples.len(),
            queued: level(|sample| sample.queued),
            running: level(|sample| sample.running),
            kv_use: level(|sample| sample.kv_use),
            prefix_hit_rate: samples.iter().rev().find_map(|sample| sample.prefix_hit_rate),
            preemptions: samples.iter().rev().find_map(|sample| sample.preemptions),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gauges_give_a_mean_and_a_peak_and_counters_their_last_value() {
        let sample = |queued, preemptions| ServerSample { queued, preemptions, ..ServerSample::default() };
        let summary = ServerSummary::of(&[
            sample(Some(1.0), Some(0.0)),
            sample(Some(5.0), None),
            sample(None, Some(2.0)),
        ])
        .unwrap();
        assert_eq!(summary.queued, Some(Level { mean: 3.0, max: 5.0 }));
        assert_eq!((summary.running, summary.preemptions), (None, Some(2.0)));
        assert_eq!(ServerSummary::of(&[]), None);
    }
}

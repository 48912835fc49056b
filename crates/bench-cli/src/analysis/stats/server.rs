//! What the server's own metrics said during a step.

use serde::Serialize;

use super::moments::Moments;
use crate::data::timeline::{ServerSample, Speculation};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ServerSummary {
    pub samples: usize,
    pub queued: Option<Level>,
    pub running: Option<Level>,
    pub kv_use: Option<Level>,
    /// The last sample's, which covers the step.
    pub prefix_hit_rate: Option<f64>,
    pub preemptions: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speculation: Option<Speculation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Level {
    pub mean: f64,
    pub max: f64,
}

#[derive(Debug, Default)]
pub struct ServerAccumulator {
    seen: usize,
    /// Queued, running and KV use.
    gauges: [Moments; 3],
    prefix_hit_rate: Option<f64>,
    preemptions: Option<f64>,
    speculation: Option<Speculation>,
    /// Evenly spaced samples for the charts: one in 2 to the power of `halvings`.
    pub kept: Vec<ServerSample>,
    halvings: u32,
}

impl ServerAccumulator {
    /// More than a chart can show apart.
    const MOST_KEPT: usize = 512;

    pub fn add(&mut self, sample: &ServerSample) {
        for (gauge, value) in self.gauges.iter_mut().zip([sample.queued, sample.running, sample.kv_use]) {
            value.into_iter().for_each(|value| gauge.add(value));
        }
        self.prefix_hit_rate = sample.prefix_hit_rate.or(self.prefix_hit_rate);
        self.preemptions = sample.preemptions.or(self.preemptions);
        self.speculation = sample.speculation.or(self.speculation);
        if self.kept.len() == Self::MOST_KEPT {
            self.kept = self.kept.iter().step_by(2).copied().collect();
            self.halvings += 1;
        }
        self.kept.extend(self.seen.is_multiple_of(1 << self.halvings).then_some(*sample));
        self.seen += 1;
    }

    pub fn summary(&self) -> Option<ServerSummary> {
        let [queued, running, kv_use] =
            self.gauges.map(|gauge| Some(Level { mean: gauge.mean()?, max: gauge.max()? }));
        let Self { seen: samples, prefix_hit_rate, preemptions, .. } = *self;
        (samples > 0).then_some(ServerSummary {
            samples,
            speculation: self.speculation,
            queued,
            running,
            kv_use,
            prefix_hit_rate,
            preemptions,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary_of(samples: &[ServerSample]) -> Option<ServerSummary> {
        let mut server = ServerAccumulator::default();
        samples.iter().for_each(|sample| server.add(sample));
        server.summary()
    }

    #[test]
    fn gauges_give_a_mean_and_a_peak_and_counters_their_last_value() {
        let sample = |queued, preemptions| ServerSample { queued, preemptions, ..ServerSample::default() };
        let summary =
            summary_of(&[sample(Some(1.0), Some(0.0)), sample(Some(5.0), None), sample(None, Some(2.0))])
                .unwrap();
        assert_eq!(summary.queued, Some(Level { mean: 3.0, max: 5.0 }));
        assert_eq!((summary.running, summary.preemptions), (None, Some(2.0)));
        assert_eq!(summary_of(&[]), None);
    }
}

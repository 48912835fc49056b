//! What the server's own metrics said during a step.

use schemars::JsonSchema;
use serde::Serialize;

use super::moments::Moments;
use crate::data::timeline::{ServerSample, Speculation};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct ServerSummary {
    /// How many readings were taken.
    pub samples: usize,
    /// The requests that waited to be admitted.
    pub queued: Option<Level>,
    /// The requests in the batch.
    pub running: Option<Level>,
    /// The share of the KV cache in use. Its maximum is that of the fullest engine.
    pub kv_use: Option<Level>,
    /// The prompt tokens that the server counted in the step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_tokens: Option<f64>,
    /// The share of them that came from its cache.
    pub prefix_hit_rate: Option<f64>,
    /// How often it put a running request back.
    pub preemptions: Option<f64>,
    /// How well its drafts guessed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speculation: Option<Speculation>,
    #[serde(skip)]
    pub counters_fell: bool,
}

/// What can be struck out of a summary and its samples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServerFigure {
    Requests,
    KvUse,
    Hits,
    Preemptions,
    Speculation,
}

impl ServerFigure {
    pub fn strike_from(self, sample: &mut ServerSample) {
        match self {
            Self::Requests => (sample.queued, sample.running) = (None, None),
            Self::KvUse => (sample.kv_use, sample.fullest_kv_use) = (None, None),
            Self::Hits => (sample.prefix_hit_rate, sample.prompt_tokens) = (None, None),
            Self::Preemptions => sample.preemptions = None,
            Self::Speculation => sample.speculation = None,
        }
    }
}

impl ServerSummary {
    pub fn without(mut self, figures: &[ServerFigure]) -> Self {
        for figure in figures {
            match figure {
                ServerFigure::Requests => (self.queued, self.running) = (None, None),
                ServerFigure::KvUse => self.kv_use = None,
                ServerFigure::Hits => (self.prefix_hit_rate, self.prompt_tokens) = (None, None),
                ServerFigure::Preemptions => self.preemptions = None,
                ServerFigure::Speculation => self.speculation = None,
            }
        }
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Level {
    /// The mean of the readings.
    pub mean: f64,
    /// The highest.
    pub max: f64,
}

#[derive(Debug, Default)]
pub struct ServerAccumulator {
    seen: usize,
    /// Queued, running and KV use.
    gauges: [Moments; 3],
    fullest_kv_use: f64,
    prompt_tokens: Option<f64>,
    counters_fell: bool,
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
        self.fullest_kv_use = self.fullest_kv_use.max(sample.fullest_kv_use.unwrap_or(0.0));
        self.counters_fell |= sample.counters_fell;
        // Together, so that an early rate does not pass for that of all the tokens.
        if sample.prompt_tokens.or(sample.prefix_hit_rate).is_some() {
            (self.prompt_tokens, self.prefix_hit_rate) = (sample.prompt_tokens, sample.prefix_hit_rate);
        }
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
        let Self { seen: samples, prompt_tokens, prefix_hit_rate, preemptions, counters_fell, .. } = *self;
        (samples > 0).then_some(ServerSummary {
            samples,
            speculation: self.speculation,
            queued,
            running,
            kv_use: kv_use.map(|used| Level { max: used.max.max(self.fullest_kv_use), ..used }),
            prompt_tokens,
            counters_fell,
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

//! What the GPUs drew during a step, and what that comes to for a token.
//!
//! An exporter repeats its last values until it refreshes them, by default for 30 s. So a reading counts as new only
//! if it differs from the one before, and energy is stated only where new readings cover the step.

use schemars::JsonSchema;
use serde::Serialize;

use super::moments::Moments;
use crate::data::gpu::GpuSample;
use crate::data::units::{Micros, SECOND, to_seconds};

/// The share of a step that must lie between its first and last new reading.
const LEAST_COVERAGE: f64 = 0.75;
/// Over less, not knowing just when a reading was new could be a tenth of the figure.
const SHORTEST_SPAN: Micros = 2 * SECOND;
/// Without an energy counter, power is integrated, and could do anything within a longer gap.
const LONGEST_GAP: Micros = 3 * SECOND;
/// More than a chart can show apart.
const MOST_KEPT: usize = 512;

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Energy {
    /// With `--gpu-metrics`, what the cards reported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuSummary>,
    /// The cards' energy over the output tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub joules_per_output_token: Option<f64>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct GpuSummary {
    /// How many cards were read.
    pub cards: u32,
    /// How many readings were taken.
    pub samples: u64,
    /// The mean power of all cards together.
    pub mean_power_w: Option<f64>,
    /// Their energy over the step.
    pub energy_j: Option<f64>,
    /// Why there is no energy, or none for a token.
    pub withheld: Option<String>,
    /// The most memory that they used together.
    pub max_memory_used_mib: Option<f64>,
    /// The mean share of the time in which a kernel ran.
    pub mean_utilization: Option<f64>,
    /// The highest temperature of any card.
    pub max_temperature_c: Option<f64>,
    /// The share of the readings in which power or heat held a clock down.
    pub throttled_share: Option<f64>,
}

#[derive(Debug, Default)]
pub struct GpuAccumulator {
    /// The tokens are those of some shards only, while the energy is that of all.
    is_partial: bool,
    seen: u64,
    last: Option<GpuSample>,
    /// Memory, use, temperature and throttling.
    gauges: [Moments; 4],
    /// The time and the energy so far at new readings: the earliest and the latest of them.
    new: Vec<(Micros, f64)>,
    last_new: Option<GpuSample>,
    flaw: Option<&'static str>,
    /// Evenly spaced samples for the charts.
    pub kept: Vec<GpuSample>,
    halvings: u32,
}

impl GpuAccumulator {
    pub fn new(is_partial: bool) -> Self {
        Self { is_partial, ..Self::default() }
    }

    pub fn add(&mut self, sample: &GpuSample) {
        let values = [
            sample.memory_used_mib,
            sample.utilization,
            sample.temperature_c,
            sample.throttled.map(f64::from),
        ];
        for (gauge, value) in self.gauges.iter_mut().zip(values) {
            value.into_iter().for_each(|value| gauge.add(value));
        }
        if self.kept.len() == MOST_KEPT {
            self.kept = self.kept.iter().step_by(2).copied().collect();
            self.halvings += 1;
        }
        self.kept.extend(self.seen.is_multiple_of(1 << self.halvings).then_some(*sample));
        self.seen += 1;
        let is_new = |last: GpuSample| match sample.energy_j {
            Some(_) => last.energy_j != sample.energy_j,
            None => GpuSample { at_us: sample.at_us, ..last } != *sample,
        };
        if self.last.replace(*sample).is_some_and(is_new) {
            self.add_new(sample);
        }
    }

    fn add_new(&mut self, sample: &GpuSample) {
        let so_far = self.new.last().map_or(0.0, |(_, joules)| *joules);
        let used = match self.last_new.replace(*sample) {
            None => Ok(0.0),
            Some(last) => {
                let gap = sample.at_us.saturating_sub(last.at_us);
                match (last.energy_j.zip(sample.energy_j), last.power_w.zip(sample.power_w)) {
                    (Some((before, now)), _) if now >= before => Ok(now - before),
                    (Some(_), _) => Err("the energy counter went back"),
                    (None, Some((before, now))) if gap <= LONGEST_GAP => {
                        Ok((before + now) / 2.0 * to_seconds(gap))
                    }
                    (None, Some(_)) => {
                        Err("there is no energy counter, and power was new less often than every 3 s")
                    }
                    (None, None) => Err("the cards report neither energy nor power"),
                }
            }
        };
        self.flaw = self.flaw.or(used.err());
        if self.new.len() >= 4 * MOST_KEPT {
            // Only the ends matter, so the middle gives way.
            self.new.drain(MOST_KEPT..3 * MOST_KEPT);
        }
        self.new.push((sample.at_us, so_far + used.unwrap_or(0.0)));
    }

    /// The mean power between the first and the last new reading of the step.
    fn mean_power(&self, from: Micros, duration_s: f64) -> Result<f64, String> {
        if let Some(flaw) = self.flaw {
            return Err(flaw.into());
        }
        let mut inside = self
            .new
            .iter()
            .filter(|(at, _)| at.checked_sub(from).is_some_and(|t| to_seconds(t) <= duration_s));
        let ends = inside.next().zip(inside.next_back());
        let (span, joules) =
            ends.map_or((0, 0.0), |(first, last)| (last.0.saturating_sub(first.0), last.1 - first.1));
        if span < SHORTEST_SPAN || to_seconds(span) < LEAST_COVERAGE * duration_s {
            return Err(format!(
                "new readings cover only {:.1} s of the step's {duration_s:.1} s; lengthen the step, or have the \
                 exporter refresh more often (dcgm-exporter -c 1000)",
                to_seconds(span)
            ));
        }
        Ok(joules / to_seconds(span))
    }

    /// `from` and `duration_s` are the span over which the step's throughput is counted.
    pub fn summary(&self, from: Option<f64>, duration_s: Option<f64>, output_tokens: Option<u64>) -> Energy {
        let Some(last) = self.last else { return Energy::default() };
        let duration_s = duration_s.unwrap_or(0.0);
        let power = self.mean_power(from.unwrap_or(0.0) as Micros, duration_s);
        let mean_power_w = power.as_ref().ok().copied();
        let energy_j = mean_power_w.map(|watts| watts * duration_s);
        let tokens = output_tokens.filter(|tokens| *tokens > 0 && !self.is_partial);
        let [memory, utilization, temperature, throttled] = self.gauges;
        let partial = self.is_partial.then(|| "this shard has only its share of the tokens".to_owned());
        Energy {
            joules_per_output_token: energy_j.zip(tokens).map(|(joules, tokens)| joules / tokens as f64),
            gpu: Some(GpuSummary {
                cards: last.cards,
                samples: self.seen,
                mean_power_w,
                energy_j,
                withheld: power.err().or(partial),
                max_memory_used_mib: memory.max(),
                mean_utilization: utilization.mean(),
                max_temperature_c: temperature.max(),
                throttled_share: throttled.mean(),
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A step of 1,000 tokens on a card that draws about 400 W, read five times a second from an exporter that
    /// refreshes every `refresh_s`.
    fn energy(step_s: u64, refresh_s: f64, has_counter: bool) -> Energy {
        let mut gpu = GpuAccumulator::default();
        for tick in 0..=step_s * 5 {
            let refreshes = ((tick as f64 / 5.0 + 0.1) / refresh_s).floor();
            gpu.add(&GpuSample {
                at_us: tick * SECOND / 5,
                power_w: Some(399.0 + 2.0 * (refreshes % 2.0)),
                energy_j: has_counter.then_some(9e6 + 400.0 * refreshes * refresh_s),
                ..GpuSample::default()
            });
        }
        gpu.summary(Some(0.0), Some(step_s as f64), Some(1000))
    }

    #[test]
    fn fresh_readings_give_the_true_energy_by_counter_or_by_power() {
        for (step_s, refresh_s, has_counter) in
            [(10, 0.2, true), (20, 1.0, false), (600, 30.0, true), (3600, 0.2, true)]
        {
            let joules = energy(step_s, refresh_s, has_counter).joules_per_output_token.unwrap();
            assert!((joules / (0.4 * step_s as f64) - 1.0).abs() < 0.01, "{step_s} s: {joules}");
        }
    }

    #[test]
    fn sparse_readings_give_none_and_say_why() {
        for (step_s, refresh_s, has_counter, why) in [
            (20, 30.0, true, "cover only 0.0 s"),
            (70, 30.0, true, "cover only 30.0 s"),
            (1, 0.2, true, "cover only 0.8 s"),
            (600, 30.0, false, "no energy counter"),
        ] {
            let energy = energy(step_s, refresh_s, has_counter);
            let withheld = energy.gpu.unwrap().withheld.unwrap();
            assert!(energy.joules_per_output_token.is_none() && withheld.contains(why), "{withheld}");
        }
    }
}

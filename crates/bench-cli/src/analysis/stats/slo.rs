//! Whether a step met its SLOs. A failed request counts as infinitely slow.

use serde::Serialize;
use statrs::distribution::{Binomial, DiscreteCDF};

use super::client::ClientSummary;
use super::latencies::samples_of;
use super::series::{mean, nearest_rank};
use super::tally::{Tally, per_second};
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::Mode;
use crate::data::record::{Outcome, Record};
use crate::data::slo::{Slo, samples_for};
use crate::data::text;
use crate::data::verdict::Verdict;

/// With few samples, this unlikely a count of misses still fails a percentile.
const BEYOND_CHANCE: f64 = 0.01;
/// The most gaps that one failed request stands for, so that a huge output limit cannot outweigh a step.
const MOST_GAPS_MISSED: u32 = 4095;

#[derive(Clone, Debug, Serialize)]
pub struct SloSummary {
    pub verdict: Verdict,
    /// The share of requests that succeeded within every latency limit.
    pub attainment: Option<f64>,
    /// Such requests a second.
    pub goodput_per_s: Option<f64>,
    pub checks: Vec<SloCheck>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SloCheck {
    pub slo: Slo,
    pub verdict: Verdict,
    /// The figure itself is within the limit, whether or not that is enough for a verdict.
    #[serde(skip)]
    pub looks_met: bool,
    /// What was measured, in words.
    pub detail: String,
}

/// What the SLOs of a step are judged on.
pub struct Measured<'a> {
    pub tally: &'a Tally,
    pub client: &'a ClientSummary,
    pub unsent: u64,
    pub duration_s: Option<f64>,
    pub is_complete: bool,
}

#[derive(Debug, Default)]
pub struct SloAccumulator {
    slos: Vec<Slo>,
    /// The requests that succeeded within every limit, and those that missed one. One that was cut off within its
    /// limits is neither.
    good: u64,
    missed: u64,
    /// The gaps that failed requests should have had.
    failed_gaps: u64,
    /// The ages of the requests that were cut off: those without a first token, and all.
    ages: [Vec<f64>; 2],
}

impl SloAccumulator {
    pub fn new(slos: &[Slo], mode: Mode) -> Self {
        let slos =
            slos.iter().filter(|slo| mode == Mode::Stream || !slo.needs_streaming()).cloned().collect();
        Self { slos, ..Self::default() }
    }

    pub fn add(&mut self, record: &Record) {
        if record.is_failed() {
            self.failed_gaps +=
                u64::from(record.asked_output_tokens.saturating_sub(1).clamp(1, MOST_GAPS_MISSED));
        }
        for (metric, ages) in [Metric::Ttft, Metric::E2e].into_iter().zip(&mut self.ages) {
            ages.extend(lower_bound_of(record, metric));
        }
        let misses = record.is_failed() || self.slos.iter().any(|slo| is_missed_by(slo, record));
        self.missed += u64::from(misses);
        self.good += u64::from(record.is_ok() && !misses);
    }

    /// `None` if no SLO applies to the step.
    pub fn summary(&self, step: &Measured) -> Option<SloSummary> {
        let checks: Vec<SloCheck> = self.slos.iter().map(|slo| self.check(slo, step)).collect();
        let judged = (self.good + self.missed) as f64 + step.unsent as f64;
        Some(SloSummary {
            verdict: checks.iter().map(|check| check.verdict).max()?,
            attainment: (judged > 0.0).then(|| self.good as f64 / judged),
            goodput_per_s: per_second(Some(self.good), step.duration_s),
            checks,
        })
    }

    fn check(&self, slo: &Slo, step: &Measured) -> SloCheck {
        let requests = step.tally.requests;
        let plain = |value: Option<f64>, show: fn(f64) -> String| match value {
            Some(value) => (verdict_on(slo, value), Some(value), show(value)),
            None if requests.failed > 0 && requests.ok == 0 => {
                (Verdict::Fail, None, "no request succeeded".into())
            }
            None => (Verdict::Inconclusive, None, "nothing to judge by".into()),
        };
        let rate = |count| per_second(count, step.duration_s);
        let (verdict, value, detail) = match slo.figure {
            Figure::Latency(metric, statistic) => self.check_latency(slo, metric, statistic, step),
            Figure::Errors => plain(requests.error_rate(), |share| format!("{:.2}%", share * 100.0)),
            Figure::Throughput => {
                plain(rate(step.tally.output_tokens.total()), |rate| text::figure(rate) + " tok/s")
            }
            Figure::Requests => {
                plain(rate(Some(requests.ok).filter(|ok| *ok > 0)), |rate| text::figure(rate) + " req/s")
            }
        };
        let looks_met = verdict != Verdict::Fail && value.is_none_or(|value| slo.is_met_by(value));
        let (verdict, caveat) = match verdict {
            Verdict::Fail if lag_explains_miss(slo, value, step.client) => {
                (Verdict::Inconclusive, ", but llmbench itself ran late")
            }
            Verdict::Pass if !step.is_complete => (Verdict::Inconclusive, ", but the step is incomplete"),
            _ => (verdict, ""),
        };
        SloCheck { slo: slo.clone(), verdict, looks_met, detail: detail + caveat }
    }

    /// The verdict, the value that it rests on, and that value in words.
    fn check_latency(
        &self,
        slo: &Slo,
        metric: Metric,
        statistic: Statistic,
        step: &Measured,
    ) -> (Verdict, Option<f64>, String) {
        let failed = step.tally.requests.failed;
        let (unanswered, ages) = match metric {
            Metric::Ttft => (failed.saturating_add(step.unsent), &self.ages[0][..]),
            Metric::E2e => (failed.saturating_add(step.unsent), &self.ages[1][..]),
            Metric::Tpot => (failed, &[][..]),
            Metric::Itl => (self.failed_gaps, &[][..]),
        };
        let mut samples = step.tally.latencies.get(metric).clone();
        ages.iter().filter(|age| !slo.is_met_by(**age)).for_each(|age| samples.add(*age));
        let Some(value) = samples.get_with_misses(statistic, unanswered) else {
            return (Verdict::Inconclusive, None, "no samples".into());
        };
        let shown = if value.is_finite() {
            text::milliseconds(value / 1e3)
        } else {
            "failed or unsent requests miss it".into()
        };
        let count = samples.count().saturating_add(unanswered);
        if let Statistic::Percentile(percent) = statistic
            && count < samples_for(percent)
        {
            let slow = samples.buckets().filter(|(value, _)| !slo.is_met_by(*value));
            let misses = unanswered + slow.map(|(_, count)| u64::from(count)).sum::<u64>();
            let chance = |misses: u64| {
                Binomial::new(1.0 - percent / 100.0, count).map_or(1.0, |binomial| binomial.sf(misses - 1))
            };
            if misses == 0 || chance(misses) > BEYOND_CHANCE {
                let needs =
                    format!("{shown} from {count} samples; this percentile needs {}", samples_for(percent));
                return (Verdict::Inconclusive, Some(value), needs);
            }
        }
        (verdict_on(slo, value), Some(value), shown)
    }
}

fn verdict_on(slo: &Slo, value: f64) -> Verdict {
    if slo.is_met_by(value) { Verdict::Pass } else { Verdict::Fail }
}

/// A request that was cut off took at least its age.
fn lower_bound_of(record: &Record, metric: Metric) -> Option<f64> {
    let is_open = metric == Metric::E2e || (metric == Metric::Ttft && record.ttft().is_none());
    (record.outcome == Outcome::CutOff && is_open)
        .then(|| record.end_us.saturating_sub(record.planned_us) as f64)
}

/// Whether the SLO's statistic, over this request's own samples, is past the limit.
fn is_missed_by(slo: &Slo, record: &Record) -> bool {
    let Figure::Latency(metric, statistic) = slo.figure else { return false };
    let samples = || samples_of(record, metric).chain(lower_bound_of(record, metric));
    let within = || samples().filter(|sample| slo.is_met_by(*sample)).count() as u64;
    let needed = |quantile| nearest_rank(quantile, samples().count() as u64).unwrap_or(0);
    match statistic {
        Statistic::Mean => mean(samples()).is_some_and(|mean| !slo.is_met_by(mean)),
        Statistic::Percentile(percent) => within() < needed(percent / 100.0),
        Statistic::Max => within() < needed(1.0),
    }
}

fn lag_explains_miss(slo: &Slo, value: Option<f64>, client: &ClientSummary) -> bool {
    let Figure::Latency(metric, _) = slo.figure else { return client.doubts(slo.figure) };
    let bounds = client.error_bounds.iter().filter(|bound| bound.metric == metric);
    let error = bounds.map(|bound| bound.error_ms * 1e3).fold(0.0, f64::max);
    value.is_some_and(|value| value.is_finite() && (client.is_saturated() || slo.is_met_by(value - error)))
}

//! Whether a step met its SLOs. A failed request counts as infinitely slow.

use serde::Serialize;
use statrs::distribution::{Binomial, DiscreteCDF};

use crate::analysis::stats::{self, StepSummary};
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::Mode;
use crate::data::record::{Outcome, Record};
use crate::data::slo::{Slo, samples_for};
use crate::data::text;
use crate::data::verdict::Verdict;

/// With few samples, this unlikely a count of misses still fails a percentile.
const BEYOND_CHANCE: f64 = 0.01;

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

impl SloSummary {
    /// `None` if no SLO applies to the step.
    pub fn of(slos: &[Slo], records: &[Record], step: &StepSummary) -> Option<Self> {
        let slos: Vec<&Slo> =
            slos.iter().filter(|slo| step.mode == Mode::Stream || !slo.needs_streaming()).collect();
        let checks: Vec<SloCheck> = slos.iter().map(|slo| slo.check(records, step)).collect();
        let misses = |record: &Record| record.is_failed() || slos.iter().any(|slo| slo.is_missed_by(record));
        let good = records.iter().filter(|record| record.is_ok() && !misses(record)).count() as f64;
        // A request that was cut off within its limits is neither.
        let judged =
            good + records.iter().filter(|record| misses(record)).count() as f64 + step.unsent as f64;
        Some(Self {
            verdict: checks.iter().map(|check| check.verdict).max()?,
            attainment: (judged > 0.0).then(|| good / judged),
            goodput_per_s: step.duration_s.map(|seconds| good / seconds),
            checks,
        })
    }
}

impl Slo {
    /// What one request adds to a latency SLO, in microseconds.
    fn samples(&self, metric: Metric, record: &Record) -> Vec<f64> {
        if record.is_failed() {
            // It stands for all the gaps that it should have had.
            let weight =
                if metric == Metric::Itl { record.asked_output_tokens.clamp(2, 4096) - 1 } else { 1 };
            return vec![f64::INFINITY; weight as usize];
        }
        let age = record.end_us.saturating_sub(record.planned_us) as f64;
        let overdue = (record.outcome == Outcome::CutOff && !self.is_met_by(age)).then_some(age);
        match metric {
            Metric::Ttft => record.ttft().map(|ttft| ttft as f64).or(overdue).into_iter().collect(),
            Metric::E2e => record.e2e().map(|e2e| e2e as f64).or(overdue).into_iter().collect(),
            Metric::Tpot => record.tpot().into_iter().collect(),
            Metric::Itl => record.gaps().map(|gap| gap as f64).collect(),
        }
    }

    fn is_missed_by(&self, record: &Record) -> bool {
        let Figure::Latency(metric, statistic) = self.figure else { return false };
        statistic.of(self.samples(metric, record)).is_some_and(|value| !self.is_met_by(value))
    }

    fn check(&self, records: &[Record], step: &StepSummary) -> SloCheck {
        let plain = |value: Option<f64>, show: fn(f64) -> String| match value {
            Some(value) => (if self.is_met_by(value) { Verdict::Pass } else { Verdict::Fail }, show(value)),
            None if step.requests.failed > 0 && step.requests.ok == 0 => {
                (Verdict::Fail, "no request succeeded".into())
            }
            None => (Verdict::Inconclusive, "nothing to judge by".into()),
        };
        let (metric, (verdict, detail)) = match self.figure {
            Figure::Latency(metric, statistic) => {
                (metric.name(), self.check_latency(metric, statistic, records, step.unsent))
            }
            Figure::Errors => {
                ("errors", plain(step.requests.error_rate(), |share| format!("{:.2}%", share * 100.0)))
            }
            Figure::Throughput => {
                ("throughput", plain(step.output_tokens_per_s, |rate| text::figure(rate) + " tok/s"))
            }
            Figure::Requests => {
                ("throughput", plain(step.requests_per_s, |rate| text::figure(rate) + " req/s"))
            }
        };
        let looks_met = match self.figure {
            Figure::Latency(metric, statistic) if verdict == Verdict::Inconclusive => {
                self.value(metric, statistic, records).is_none_or(|value| self.is_met_by(value))
            }
            _ => verdict != Verdict::Fail,
        };
        let (verdict, caveat) = match verdict {
            Verdict::Fail
                if step.client.voided.contains(&metric) && self.could_be_met_but_for(step, records) =>
            {
                (Verdict::Inconclusive, ", but llmbench itself ran late")
            }
            Verdict::Pass if !step.complete => (Verdict::Inconclusive, ", but the step is incomplete"),
            _ => (verdict, ""),
        };
        SloCheck { slo: self.clone(), verdict, looks_met, detail: detail + caveat }
    }

    fn value(&self, metric: Metric, statistic: Statistic, records: &[Record]) -> Option<f64> {
        statistic.of(records.iter().flat_map(|record| self.samples(metric, record)).collect())
    }

    /// Whether the client's lateness is large enough to explain a miss.
    fn could_be_met_but_for(&self, step: &StepSummary, records: &[Record]) -> bool {
        let Figure::Latency(metric, statistic) = self.figure else { return true };
        let bends = step.client.bends.iter().filter(|bend| bend.metric == metric.name());
        let bend = bends.map(|bend| bend.bend_ms * 1e3).fold(0.0, f64::max);
        let value = self.value(metric, statistic, records);
        value.is_some_and(|value| {
            value.is_finite() && (step.client.is_saturated() || self.is_met_by(value - bend))
        })
    }

    fn check_latency(
        &self,
        metric: Metric,
        statistic: Statistic,
        records: &[Record],
        unsent: u64,
    ) -> (Verdict, String) {
        let mut samples: Vec<f64> = records.iter().flat_map(|record| self.samples(metric, record)).collect();
        if matches!(metric, Metric::Ttft | Metric::E2e) {
            samples.extend(std::iter::repeat_n(f64::INFINITY, unsent.min(1 << 24) as usize));
        }
        let (count, misses) =
            (samples.len() as u64, samples.iter().filter(|value| !self.is_met_by(**value)).count() as u64);
        let Some(value) = statistic.of(samples) else { return (Verdict::Inconclusive, "no samples".into()) };
        let shown = if value.is_finite() {
            text::milliseconds(value / 1e3)
        } else {
            "failed or unsent requests miss it".into()
        };
        if let Statistic::Percentile(percent) = statistic {
            let (needed, quantile) = (samples_for(percent), percent / 100.0);
            let chance = |misses: u64| {
                Binomial::new(1.0 - quantile, count).map_or(1.0, |binomial| binomial.sf(misses - 1))
            };
            if count < needed && (misses == 0 || chance(misses) > BEYOND_CHANCE) {
                return (
                    Verdict::Inconclusive,
                    format!("{shown} from {count} samples; this percentile needs {needed}"),
                );
            }
        }
        (if self.is_met_by(value) { Verdict::Pass } else { Verdict::Fail }, shown)
    }
}

impl Statistic {
    fn of(self, samples: Vec<f64>) -> Option<f64> {
        match self {
            Self::Mean => stats::mean(samples),
            Self::Percentile(percent) => stats::quantile(samples, percent / 100.0),
            Self::Max => stats::quantile(samples, 1.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::plan::StepPlan;
    use crate::data::timeline::Timeline;

    fn judge(slo: &str, records: &[Record]) -> SloSummary {
        let timeline = Timeline { ends: vec![Default::default()], ..Timeline::default() };
        StepSummary::new(0, &StepPlan::default(), &[slo.parse().unwrap()], records, &timeline).slo.unwrap()
    }

    fn with_ttft(ms: u64, count: usize) -> Vec<Record> {
        vec![Record::streamed_at(0, [ms, 1000]); count]
    }

    #[test]
    fn a_percentile_allows_its_share_of_misses() {
        let mixed = |slow| [with_ttft(100, 200 - slow), with_ttft(900, slow)].concat();
        assert_eq!(judge("ttft.p99<500ms", &mixed(2)).verdict, Verdict::Pass);
        let failed = judge("ttft.p99<500ms", &mixed(3));
        assert_eq!(
            (failed.verdict, failed.attainment, failed.goodput_per_s),
            (Verdict::Fail, Some(0.985), Some(197.0))
        );
    }

    #[test]
    fn too_few_samples_cannot_pass_but_can_plainly_fail() {
        assert_eq!(judge("ttft.p99<500ms", &with_ttft(100, 20)).verdict, Verdict::Inconclusive);
        assert_eq!(
            judge("ttft.p99<500ms", &[with_ttft(100, 19), with_ttft(900, 1)].concat()).verdict,
            Verdict::Inconclusive
        );
        assert_eq!(judge("ttft.p99<500ms", &with_ttft(900, 20)).verdict, Verdict::Fail);
    }

    #[test]
    fn a9_failures_count_against_latency_slos() {
        let failed = Record { outcome: Outcome::Failed, ..Record::streamed_at(0, [1, 2]) };
        let records = [with_ttft(100, 80), vec![failed; 20]].concat();
        assert_eq!(judge("ttft.p90<500ms", &records).verdict, Verdict::Fail);
        assert_eq!(judge("errors<25%", &records).verdict, Verdict::Pass);
    }

    #[test]
    fn a_cut_off_request_misses_only_what_its_age_exceeds() {
        let cut_at = |ms: u64| {
            vec![Record { outcome: Outcome::CutOff, end_us: ms * 1000, ..Record::streamed_at(0, []) }; 50]
        };
        assert_eq!(judge("e2e.p90<2s", &[with_ttft(100, 50), cut_at(1500)].concat()).verdict, Verdict::Pass);
        assert_eq!(judge("e2e.p90<2s", &[with_ttft(100, 50), cut_at(2500)].concat()).verdict, Verdict::Fail);
    }
}

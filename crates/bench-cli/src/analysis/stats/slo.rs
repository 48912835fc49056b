//! Whether a step met its SLOs. A failed or stuck request counts as infinitely slow.

use schemars::JsonSchema;
use serde::Serialize;
use statrs::distribution::{Binomial, DiscreteCDF};

use super::client::ClientSummary;
use super::latencies::{rounded_ms, samples_of};
use super::series::{mean, nearest_rank};
use super::tally::{Tally, per_second};
use super::unfinished::{Longest, Unfinished, with_lower_bounds};
use crate::data::defect::Defect;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::Mode;
use crate::data::record::Record;
use crate::data::slo::{Slo, samples_for};
use crate::data::text;
use crate::data::verdict::Verdict;

/// With few samples, this unlikely a count of misses still fails a percentile.
const BEYOND_CHANCE: f64 = 0.01;
/// The most gaps that one failed request stands for, so that a huge output limit cannot outweigh a step.
const MOST_GAPS_MISSED: u32 = 4095;
const UNANSWERED: &str = "stuck, failed or unsent requests miss it";

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct SloSummary {
    /// The worst of the checks' verdicts.
    pub verdict: Verdict,
    /// The share of requests that succeeded within every latency limit.
    pub attainment: Option<f64>,
    /// The requests a second that succeeded within every latency limit.
    pub goodput_per_s: Option<f64>,
    /// One for each SLO.
    pub checks: Vec<SloCheck>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct SloCheck {
    /// The objective.
    pub slo: Slo,
    /// Whether it is met.
    pub verdict: Verdict,
    /// The figure itself is within the limit, whether or not that is enough for a verdict.
    #[serde(skip)]
    pub looks_met: bool,
    /// What was measured, in words.
    pub detail: String,
}

impl SloSummary {
    pub(super) fn limit_by(&mut self, defect: &Defect) {
        for check in &mut self.checks {
            let verdict = defect.kind.limit(check.verdict);
            if verdict != check.verdict {
                check.detail += &format!(", but {}", defect.detail);
            }
            check.looks_met &= verdict != Verdict::Fail;
            check.verdict = verdict;
        }
        self.verdict = defect.kind.limit(self.verdict);
    }
}

/// What the SLOs of a step are judged on.
pub struct Measured<'a> {
    pub tally: &'a Tally,
    /// What tells a stuck request from one that was only cut off.
    pub longest: Option<&'a Longest>,
    pub stuck: &'a [Unfinished],
    /// The other requests that were cut off.
    pub unfinished: &'a [Unfinished],
    pub client: &'a ClientSummary,
    pub unsent: u64,
    pub duration_s: Option<f64>,
    /// The step, or all of it that the figures are of, has ended.
    pub has_ended: bool,
}

#[derive(Clone, Debug, Default)]
pub struct SloAccumulator {
    slos: Vec<Slo>,
    /// The requests that succeeded within every limit, and those that missed one. One that was cut off within its
    /// limits is neither.
    good: u64,
    missed: u64,
    /// Those of the missed that were cut off.
    missed_unfinished: u64,
    /// The gaps that failed requests should have had.
    failed_gaps: u64,
    /// The successful requests that reached no answer, and so miss any limit on it.
    without_answer: u64,
    /// The inputs of embeddings and rerank, whose throughput is in tokens read.
    inputs: u64,
}

impl SloAccumulator {
    pub fn new(slos: &[Slo], mode: Mode) -> Self {
        let slos =
            slos.iter().filter(|slo| mode == Mode::Stream || !slo.needs_streaming()).cloned().collect();
        Self { slos, ..Self::default() }
    }

    pub fn add(&mut self, record: &Record) {
        if record.is_failed() {
            self.failed_gaps += gaps_of(record.asked_output_tokens);
        }
        self.without_answer += u64::from(record.lacks_answer());
        self.inputs += u64::from(record.inputs.unwrap_or(0));
        let misses = misses(&self.slos, record);
        self.missed += u64::from(misses);
        self.missed_unfinished += u64::from(misses && !record.is_ok() && !record.is_failed());
        self.good += u64::from(record.is_ok() && !misses);
    }

    pub fn merge(&mut self, other: &Self) {
        self.good += other.good;
        self.missed += other.missed;
        self.missed_unfinished += other.missed_unfinished;
        self.failed_gaps += other.failed_gaps;
        self.without_answer += other.without_answer;
        self.inputs += other.inputs;
    }

    /// `None` if no SLO applies to the step.
    pub fn summary(&self, step: &Measured) -> Option<SloSummary> {
        let checks: Vec<SloCheck> = self.slos.iter().map(|slo| self.check(slo, step)).collect();
        // A stuck request misses even the limits that its lower bounds say nothing of.
        let also_stuck = (step.stuck.len() as u64).saturating_sub(self.missed_unfinished);
        let judged = (self.good + self.missed + also_stuck) as f64 + step.unsent as f64;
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
            Figure::Errors => plain(requests.share(requests.failed + step.stuck.len() as u64), |share| {
                format!("{:.2}%", share * 100.0)
            }),
            Figure::Valid => plain(step.tally.valid.mean(), |share| format!("{:.2}%", share * 100.0)),
            Figure::Throughput => {
                let tokens =
                    if self.inputs > 0 { step.tally.input_total() } else { step.tally.output_total() };
                plain(rate(tokens), |rate| text::figure(rate) + " tok/s")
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
            Verdict::Pass if !step.has_ended => (Verdict::Inconclusive, ", so far"),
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
        let (latencies, failed) =
            (&step.tally.latencies, step.tally.requests.failed + step.stuck.len() as u64);
        let unanswered = match metric {
            Metric::Ttft | Metric::E2e => failed.saturating_add(step.unsent),
            Metric::Tpot => failed,
            Metric::FirstAnswer => (failed + self.without_answer).saturating_add(step.unsent),
            Metric::Itl => {
                self.failed_gaps
                    + step.stuck.iter().map(|stuck| gaps_of(stuck.asked_output_tokens)).sum::<u64>()
            }
        };
        let samples = latencies.get(metric);
        let lower_bounds = || {
            step.unfinished
                .iter()
                .filter_map(|request| request.lower_bound(metric, statistic, latencies.longest_tail))
        };
        let overdue = || lower_bounds().filter(|bound| !slo.is_met_by(*bound));
        // With nothing finished, only a wait that is already past the limit says anything.
        let value = with_lower_bounds(samples, lower_bounds(), statistic, unanswered)
            .or_else(|| overdue().reduce(f64::min));
        let Some(value) = value else { return (Verdict::Inconclusive, None, "no samples".into()) };
        let why_missed = match self.without_answer {
            count @ 1.. if metric == Metric::FirstAnswer => {
                format!("{count} requests reached no answer, only reasoning")
            }
            _ => UNANSWERED.into(),
        };
        // The step's own figure is the one that is shown, so that one step has one p95.
        let shown =
            match latencies.value(metric, statistic).map(|own| (own, text::milliseconds(rounded_ms(own)))) {
                Some((own, shown)) if slo.is_met_by(own) && !slo.is_met_by(value) => {
                    format!("{shown}, but {why_missed}")
                }
                Some((_, shown)) => shown,
                None if value.is_finite() => format!("at least {}", text::milliseconds(rounded_ms(value))),
                None => why_missed,
            };
        let unanswered = unanswered.saturating_add(overdue().count() as u64);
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

fn misses(slos: &[Slo], record: &Record) -> bool {
    let is_garbage =
        record.valid == Some(false) || (record.is_ok() && record.flaw.is_some_and(|flaw| flaw.is_certain()));
    record.is_failed()
        || is_garbage
        || slos.iter().any(|slo| slo.covers(record.class.as_deref()) && is_missed_by(slo, record))
}

/// Whether it counts towards goodput.
pub fn is_good(slos: &[Slo], record: &Record) -> bool {
    record.is_ok() && !misses(slos, record)
}

fn verdict_on(slo: &Slo, value: f64) -> Verdict {
    if slo.is_met_by(value) { Verdict::Pass } else { Verdict::Fail }
}

/// The gaps that a request without an answer should have had.
fn gaps_of(asked_output_tokens: u32) -> u64 {
    asked_output_tokens.saturating_sub(1).clamp(1, MOST_GAPS_MISSED).into()
}

/// Whether the SLO's statistic, over this request's own samples, is past the limit.
fn is_missed_by(slo: &Slo, record: &Record) -> bool {
    let Figure::Latency(metric, statistic) = slo.figure else { return false };
    if metric == Metric::FirstAnswer && record.lacks_answer() {
        return true;
    }
    let lower_bound = Unfinished::of(record).and_then(|request| request.lower_bound(metric, statistic, 0.0));
    let unfinished_stream =
        if metric == Metric::Itl && !record.is_ok() { &record.chunks_us[..] } else { &[] };
    let gaps_so_far = || unfinished_stream.windows(2).map(|pair| pair[1].saturating_sub(pair[0]) as f64);
    let samples = || samples_of(record, metric).chain(gaps_so_far()).chain(lower_bound);
    let within = || samples().filter(|sample| slo.is_met_by(*sample)).count() as u64;
    let needed = |quantile| nearest_rank(quantile, samples().count() as u64).unwrap_or(0);
    match statistic {
        Statistic::Mean => mean(samples()).is_some_and(|mean| !slo.is_met_by(mean)),
        Statistic::Percentile(percent) => within() < needed(percent / 100.0),
        Statistic::Max => within() < needed(1.0),
    }
}

fn lag_explains_miss(slo: &Slo, value: Option<f64>, client: &ClientSummary) -> bool {
    let Some(value) = value.filter(|value| value.is_finite()) else { return false };
    let Some([worse, _]) = client.error_shares(slo.figure) else { return true };
    slo.is_met_by(match slo.figure {
        Figure::Latency(metric, statistic) => {
            value - client.error_bound(metric, statistic).map_or(0.0, |bound| bound.error_ms * 1e3)
        }
        Figure::Errors | Figure::Valid => value,
        Figure::Throughput | Figure::Requests => value / (1.0 - worse),
    })
}

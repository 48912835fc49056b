//! One figure at one point, on both sides.

use serde::Serialize;

use super::estimate::{BOUND_RISK, Estimate, Evidence, Sample, counting_variance};
use super::pair::Pair;
use crate::analysis::point::Point;
use crate::analysis::stats::{self, Moments, Step};
use crate::data::metric::{Figure, Metric};
use crate::data::verdict::Verdict;

#[derive(Clone, Debug, Serialize)]
pub struct FigureCheck {
    pub point: String,
    /// The point's place among the comparison's pairs.
    #[serde(skip)]
    pub pair: usize,
    pub metric: Figure,
    pub unit: &'static str,
    /// The mean over repeats; geometric, but for the error rate.
    pub baseline: Option<f64>,
    pub candidate: Option<f64>,
    /// Candidate over baseline; for the error rate, candidate less baseline.
    pub change: Option<f64>,
    pub interval: Option<[f64; 2]>,
    /// The share by which the figure may get worse. Absent without a gate.
    pub limit: Option<f64>,
    pub verdict: Option<Verdict>,
    pub repeats_to_settle: Option<usize>,
    /// Why the figure cannot be judged.
    pub doubt: Option<&'static str>,
    /// Repeats that were left out because the load generator could not keep up, so that nothing bounds their error.
    pub left_out: usize,
    /// The share of the candidate's requests that were stuck, where no baseline's was. That is no chance event.
    #[serde(skip)]
    pub(super) newly_stuck: f64,
    /// How far the load generator's lag may have raised the shift, and lowered it.
    #[serde(skip)]
    pub(super) lag: [f64; 2],
    /// The figure in each repeat of the baselines, and of the candidate.
    pub repeats: [Vec<f64>; 2],
    #[serde(skip)]
    pub estimate: Option<Estimate>,
}

impl Pair<'_> {
    /// `setting` holds all of the evidence but its samples. `None` if neither side has the figure.
    pub fn check(&self, place: usize, metric: Figure, setting: &Evidence) -> Option<FigureCheck> {
        let (in_tokens, is_unequal) = (self.counts_tokens(), self.unequal_output().is_some());
        let is_e2e = matches!(metric, Figure::Latency(Metric::E2e, _));
        let per_token = in_tokens && (metric == Figure::Throughput || is_e2e && is_unequal);
        let mut left_out = 0;
        let mut samples = |point: &Point| -> Vec<Sample> {
            let sample = |step: &&Step| {
                let value =
                    Some(metric.to_scale(metric.of(step, per_token)?)).filter(|value| value.is_finite())?;
                left_out += usize::from(step.summary.client.error_shares(metric).is_none());
                step.summary
                    .client
                    .error_shares(metric)
                    .is_some()
                    .then_some(Sample { value, at: step.summary.step as f64 })
            };
            point.steps.iter().filter_map(sample).collect()
        };
        let (baselines, candidate) =
            (self.baselines.iter().map(&mut samples).collect(), samples(&self.candidate));
        let mut evidence = Evidence { baselines, candidate, ..setting.clone() };
        if metric.is_share() {
            let counts = if metric == Figure::Valid { self.invalid_counts() } else { self.counts() };
            evidence = Evidence { noise: 0.0, counting: counting_variance(counts), ..evidence };
        }
        let sides = [evidence.baselines.concat(), evidence.candidate.clone()];
        if sides.iter().all(Vec::is_empty) && left_out == 0 {
            return None;
        }
        let [baseline, candidate] = sides
            .each_ref()
            .map(|side| stats::mean(side.iter().map(|s| s.value)).map(|mean| metric.off_scale(mean)));
        let estimate = evidence.estimate();
        let doubt = match estimate.as_ref().map(|estimate| estimate.margin(BOUND_RISK)) {
            None | Some(None) if left_out > 0 => Some("the load generator could not keep up"),
            None => Some("only one side has it"),
            Some(None) => Some("one repeat a side shows no noise; measure with --repeats 5"),
            _ if is_unequal && !in_tokens && (is_e2e || metric == Figure::Throughput) => {
                Some("the answers differ in length and nothing counted their tokens; pass --tokenizer")
            }
            _ => None,
        };
        Some(FigureCheck {
            point: self.title.clone(),
            pair: place,
            metric,
            unit: metric.unit(per_token),
            baseline,
            candidate,
            change: estimate.as_ref().map(|estimate| metric.off_scale(estimate.shift)),
            interval: None,
            limit: None,
            verdict: None,
            repeats_to_settle: None,
            doubt,
            left_out,
            lag: self.lag(metric),
            newly_stuck: if metric == Figure::Errors { self.newly_stuck() } else { 0.0 },
            repeats: sides.map(|side| side.iter().map(|sample| metric.off_scale(sample.value)).collect()),
            estimate,
        })
    }

    fn lag(&self, metric: Figure) -> [f64; 2] {
        /// Keeps a figure that may be all lag from giving an infinite shift.
        const MOST_SHARE: f64 = 0.99;
        let [baseline, candidate] =
            [&self.baselines[..], std::slice::from_ref(&self.candidate)].map(|points| {
                let shares = || {
                    points
                        .iter()
                        .flat_map(|point| &point.steps)
                        .filter_map(|step| step.summary.client.error_shares(metric))
                };
                let worse = stats::mean(shares().map(|[worse, _]| -(-worse.min(MOST_SHARE)).ln_1p()));
                [worse, stats::mean(shares().map(|[_, better]| better.ln_1p()))]
                    .map(|shift| shift.unwrap_or(0.0))
            });
        [candidate[0] + baseline[1], candidate[1] + baseline[0]]
    }

    fn newly_stuck(&self) -> f64 {
        let stuck = |point: &Point| point.steps.iter().map(|step| step.summary.stuck_requests).sum::<u64>();
        let [_, (_, sent)] = self.counts();
        if self.baselines.iter().any(|point| stuck(point) > 0) {
            0.0
        } else {
            stuck(&self.candidate) as f64 / sent.max(1.0)
        }
    }

    /// The invalid and the judged replies of each side.
    fn invalid_counts(&self) -> [(f64, f64); 2] {
        [&self.baselines[..], std::slice::from_ref(&self.candidate)].map(|points| {
            let steps = points.iter().flat_map(|point| &point.steps).map(|step| &step.summary.work);
            steps.fold((0.0, 0.0), |(invalid, judged), more| {
                (invalid + more.invalid.values().sum::<u64>() as f64, judged + more.judged as f64)
            })
        })
    }

    /// The failed and the sent requests of each side.
    fn counts(&self) -> [(f64, f64); 2] {
        [&self.baselines[..], std::slice::from_ref(&self.candidate)].map(|points| {
            let requests = points.iter().flat_map(|point| &point.steps).map(|step| &step.summary);
            requests.fold((0.0, 0.0), |(failed, sent), more| {
                (failed + more.failed_or_stuck() as f64, sent + more.requests.sent as f64)
            })
        })
    }
}

impl Point<'_> {
    /// The figure in each repeat, on the scale on which figures are compared, and its unit.
    pub fn repeats(&self, figure: Figure) -> (Moments, &'static str) {
        let per_token = figure == Figure::Throughput && self.counts_tokens();
        let values = self.steps.iter().filter_map(|step| Some(figure.to_scale(figure.of(step, per_token)?)));
        let mut repeats = Moments::default();
        values.filter(|value| value.is_finite()).for_each(|value| repeats.add(value));
        (repeats, figure.unit(per_token))
    }
}

impl FigureCheck {
    pub fn bound(&mut self, risk: f64) {
        self.interval = self.estimate.as_ref().and_then(|estimate| {
            let margin = estimate.margin(risk)?;
            let [a, b] = [-margin, margin].map(|margin| self.metric.off_scale(estimate.shift + margin));
            Some([a.min(b), a.max(b)])
        });
    }

    pub fn judge(&mut self, alarm_risk: f64) {
        let Some(limit) = self.limit.map(|share| self.metric.shift_of(share)) else { return };
        let estimate = self.estimate.as_ref().filter(|_| self.doubt.is_none());
        let verdict = estimate.map_or(Verdict::Inconclusive, |estimate| estimate.verdict(limit, alarm_risk));
        // Lag matters only if taking it out could change the verdict.
        let [raised, lowered] = self.lag;
        let without_lag = if verdict == Verdict::Fail { -raised } else { lowered };
        let holds = estimate
            .is_none_or(|estimate| estimate.moved_by(without_lag).verdict(limit, alarm_risk) == verdict);
        if !holds && verdict != Verdict::Inconclusive {
            (self.verdict, self.doubt) =
                (Some(Verdict::Inconclusive), Some("the load generator lagged enough to change the verdict"));
            return;
        }
        let verdict = if self.newly_stuck > limit { Verdict::Fail } else { verdict };
        self.verdict = Some(verdict);
        self.repeats_to_settle = (estimate.filter(|_| verdict == Verdict::Inconclusive))
            .and_then(|estimate| estimate.repeats_to_settle(limit, alarm_risk));
    }

    /// The verdict; without a gate, which side of no change the interval lies on.
    pub fn outcome(&self) -> &'static str {
        let shifts = self
            .interval
            .filter(|_| self.doubt.is_none())
            .map(|ends| ends.map(|end| self.metric.to_scale(end)));
        match (self.verdict, shifts) {
            (Some(verdict), _) => verdict.name(),
            (None, None) => "unknown",
            (None, Some(ends)) if ends.iter().all(|end| *end > 0.0) => "worse",
            (None, Some(ends)) if ends.iter().all(|end| *end < 0.0) => "better",
            _ => "within noise",
        }
    }
}

impl Figure {
    /// A step that was cut short counts for its errors alone.
    fn of(self, step: &Step, per_token: bool) -> Option<f64> {
        let summary = &step.summary;
        match self {
            Self::Errors => summary.requests.share(summary.failed_or_stuck()),
            _ if !summary.complete => None,
            Self::Valid => summary.work.valid_share,
            Self::Throughput if per_token => summary.output_tokens_per_s,
            Self::Throughput | Self::Requests => summary.requests_per_s,
            Self::Latency(metric, statistic) => {
                let ms = summary.latency_ms(metric, statistic)?;
                Some(if per_token { ms / summary.mean_lengths.output? } else { ms })
            }
        }
    }

    fn unit(self, per_token: bool) -> &'static str {
        match (self, per_token) {
            (Self::Latency(..), false) => "ms",
            (Self::Latency(..), true) => "ms/tok",
            (Self::Throughput, false) | (Self::Requests, _) => "req/s",
            (Self::Throughput, true) => "tok/s",
            (Self::Errors | Self::Valid, _) => "share",
        }
    }
}

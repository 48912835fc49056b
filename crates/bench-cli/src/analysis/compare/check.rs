//! One figure at one point, on both sides.

use schemars::JsonSchema;
use serde::Serialize;

use super::estimate::{BOUND_RISK, Estimate, Evidence, Noise, Repeat, counting_variance};
use super::pair::Pair;
use crate::analysis::point::Point;
use crate::analysis::stats::{self, Moments, Step};
use crate::data::class::ClassName;
use crate::data::metric::{Figure, Metric};
use crate::data::verdict::Verdict;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct FigureCheck {
    /// The load and mode.
    pub point: String,
    /// The point's place among the comparison's pairs.
    #[serde(skip)]
    pub pair: usize,
    /// The class whose figure it is. Absent for a figure of all requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<ClassName>,
    /// The figure, such as `ttft.p50`.
    pub metric: Figure,
    /// The unit of `baseline` and `candidate`.
    pub unit: &'static str,
    /// The baselines' mean over repeats: geometric, but for a share.
    pub baseline: Option<f64>,
    /// The candidate's mean, taken in the same way.
    pub candidate: Option<f64>,
    /// Candidate over baseline; for the error rate, candidate less baseline.
    pub change: Option<f64>,
    /// The range of `change`, at the comparison's `confidence`.
    pub interval: Option<[f64; 2]>,
    /// The share by which the figure may get worse. Absent without a gate.
    pub limit: Option<f64>,
    /// Whether the change is within the limit. Null without a gate.
    pub verdict: Option<Verdict>,
    /// About how many repeats would decide an open verdict.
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
    /// The candidate did not do the work, so it can be shown to be worse, and nothing else.
    #[serde(skip)]
    pub(super) is_flattered: bool,
    /// The figure in each repeat of the baselines, and of the candidate.
    pub repeats: [Vec<f64>; 2],
    #[serde(skip)]
    pub estimate: Option<Estimate>,
}

impl Pair<'_> {
    /// `setting` holds all of the evidence but its samples. `None` if neither side has the figure.
    pub fn check(&self, place: usize, metric: Figure, setting: &Evidence) -> Option<FigureCheck> {
        self.check_as(place, metric, setting, self.is_per_token(metric))
    }

    /// Whether the figure is compared for a token, and not for a request.
    pub fn is_per_token(&self, metric: Figure) -> bool {
        let is_e2e = matches!(metric, Figure::Latency(Metric::E2e, _));
        self.counts_tokens() && (metric == Figure::Throughput || is_e2e && self.unequal_output().is_some())
    }

    pub fn check_as(
        &self,
        place: usize,
        metric: Figure,
        setting: &Evidence,
        per_token: bool,
    ) -> Option<FigureCheck> {
        self.check_among(None, place, metric, setting, per_token)
    }

    /// The same for each class. The shares fix how the throughput is split, so only a latency has these.
    pub fn class_checks(&self, place: usize, metric: Figure, setting: &Evidence) -> Vec<FigureCheck> {
        let classes =
            self.candidate.plan.workload.class_names().filter(|_| matches!(metric, Figure::Latency(..)));
        classes
            .filter_map(|class| {
                self.check_among(Some(class), place, metric, setting, self.is_per_token(metric))
            })
            .collect()
    }

    fn check_among(
        &self,
        class: Option<&ClassName>,
        place: usize,
        metric: Figure,
        setting: &Evidence,
        per_token: bool,
    ) -> Option<FigureCheck> {
        let grows_with_answers =
            matches!(metric, Figure::Latency(Metric::E2e, _) | Figure::Throughput | Figure::Requests);
        let is_other_work = grows_with_answers && !per_token && self.unequal_output().is_some();
        let mut left_out = 0;
        let mut samples = |point: &Point| -> Vec<Repeat> {
            let sample = |step: &&Step| {
                let value = Some(metric.to_scale(metric.of(step, class, per_token)?))
                    .filter(|value| value.is_finite())?;
                let kept_up =
                    step.summary.client.error_shares(metric).is_some() && !step.summary.was_stalled();
                left_out += usize::from(!kept_up);
                kept_up.then_some(Repeat { value, at: step.summary.step as f64 })
            };
            point.steps.iter().filter_map(sample).collect()
        };
        let (baselines, candidate) =
            (self.baselines.iter().map(&mut samples).collect(), samples(&self.candidate));
        let mut evidence = Evidence { baselines, candidate, ..setting.clone() };
        if metric.is_share() {
            let counts = if metric == Figure::Valid { self.invalid_counts() } else { self.counts() };
            evidence =
                Evidence { noise: Noise::Unstated(0.0), counting: counting_variance(counts), ..evidence };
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
            _ if !metric.is_share() && self.flatters_baseline() => Some("a baseline did not do the work"),
            Some(None) => Some("one repeat a side shows no noise; measure with --repeats 5"),
            _ if is_other_work && self.counts_tokens() => Some("the answers differ in length"),
            _ if is_other_work => {
                Some("the answers differ in length and nothing counted their tokens; pass --tokenizer")
            }
            _ => None,
        };
        Some(FigureCheck {
            point: self.title.clone(),
            pair: place,
            class: class.cloned(),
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
            is_flattered: !metric.is_share() && !self.candidate_defects.is_empty(),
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
        self.repeats_as(figure, figure == Figure::Throughput && self.counts_tokens())
    }

    pub fn repeats_as(&self, figure: Figure, per_token: bool) -> (Moments, &'static str) {
        let unstalled = self.steps.iter().filter(|step| !step.summary.was_stalled());
        let values = unstalled.filter_map(|step| Some(figure.to_scale(figure.of(step, None, per_token)?)));
        let mut repeats = Moments::default();
        values.filter(|value| value.is_finite()).for_each(|value| repeats.add(value));
        (repeats, figure.unit(per_token))
    }
}

impl FigureCheck {
    /// `ttft.p50`, or `chat:ttft.p50`.
    pub fn name(&self) -> String {
        self.class.iter().map(|class| format!("{class}:")).collect::<String>() + &self.metric.to_string()
    }

    pub fn bound(&mut self, risk: f64) {
        self.interval = self.estimate.as_ref().and_then(|estimate| {
            let margin = estimate.margin(risk)?;
            let [a, b] = [-margin, margin].map(|margin| self.metric.off_scale(estimate.shift + margin));
            Some([a.min(b), a.max(b)])
        });
        if self.is_flattered && self.side_of_no_change() != "worse" {
            self.doubt = Some("the candidate did not do the work");
        }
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
        self.verdict.map_or_else(|| self.side_of_no_change(), Verdict::name)
    }

    fn side_of_no_change(&self) -> &'static str {
        let shifts = self
            .interval
            .filter(|_| self.doubt.is_none())
            .map(|ends| ends.map(|end| self.metric.to_scale(end)));
        match shifts {
            None => "unknown",
            Some(ends) if ends.iter().all(|end| *end > 0.0) => "worse",
            Some(ends) if ends.iter().all(|end| *end < 0.0) => "better",
            _ => "within noise",
        }
    }
}

impl Figure {
    /// A step that was cut short counts for its errors alone.
    fn of(self, step: &Step, class: Option<&ClassName>, per_token: bool) -> Option<f64> {
        let summary = &step.summary;
        match self {
            Self::Errors => summary.requests.share(summary.failed_or_stuck()),
            _ if !summary.complete => None,
            Self::Valid => summary.work.valid_share,
            Self::Throughput if per_token => summary.output_tokens_per_s,
            Self::Throughput | Self::Requests => summary.requests_per_s,
            Self::Latency(metric, statistic) => {
                let (ms, lengths) = match class.map(|name| summary.class(name)) {
                    Some(own) => (own?.latency_ms(metric, statistic)?, own?.group.mean_lengths),
                    None => (summary.latency_ms(metric, statistic)?, summary.mean_lengths),
                };
                Some(if per_token { ms / lengths.output? } else { ms })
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

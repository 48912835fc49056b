//! Two sides of runs against each other, with the verdict of a gate.

use itertools::Itertools;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::check::FigureCheck;
use super::estimate::{BOUND_RISK, Evidence, Noise};
use super::matching;
use super::pair::Pair;
use crate::analysis::difference::differences;
use crate::analysis::findings::Finding;
use crate::analysis::point::Point;
use crate::analysis::run::Run;
use crate::data::defect::Defect;
use crate::data::exit::Result;
use crate::data::gate::GatePlan;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::slo::Slo;
use crate::data::turns::{FALSE_ALARMS, Role};
use crate::data::verdict::Verdict;

/// A run, and how a report names it.
#[derive(Clone, Copy)]
pub struct Named<'a> {
    pub name: &'a str,
    pub run: &'a Run,
}

/// Runs of a baseline against one of a candidate.
#[derive(Serialize, JsonSchema)]
pub struct Comparison<'a> {
    /// Whether the candidate passes. Null without a gate.
    pub verdict: Option<Verdict>,
    /// The confidence of the checks' intervals. A gate's end at the one-sided 95% bound that decides a pass.
    pub confidence: f64,
    /// What was taken for the noise between runs, besides what the runs show.
    pub noise: f64,
    #[serde(skip)]
    pub noise_is_stated: bool,
    /// One for each figure at each load.
    pub checks: Vec<FigureCheck>,
    /// The candidate's SLOs.
    pub slos: Vec<PointSlo>,
    /// Work that the baselines did and the candidate did not. It fails a gate, whatever the figures.
    pub broken_work: Vec<String>,
    /// What rules out a pass, whatever the figures.
    pub obstacles: Vec<String>,
    /// The settings in which the sides differ.
    pub differences: Vec<String>,
    /// Which baselines were left out, and why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outdated_baselines: Option<String>,
    /// What is abnormal in the comparison or in the candidate.
    pub findings: Vec<Finding>,
    #[serde(skip)]
    pub pairs: Vec<Pair<'a>>,
    #[serde(skip)]
    pub baselines: Vec<Named<'a>>,
    #[serde(skip)]
    pub candidate: Named<'a>,
}

/// An SLO in the worst of a point's repeats.
#[derive(Serialize, JsonSchema)]
pub struct PointSlo {
    /// The load and mode.
    pub point: String,
    /// The objective.
    pub slo: Slo,
    /// Whether it is met.
    pub verdict: Verdict,
    /// What was measured, in words.
    pub detail: String,
}

/// What is asked of a comparison.
#[derive(Clone, Default)]
pub struct Terms {
    /// Without it, changes are shown and not judged.
    pub is_gate: bool,
    pub plan: GatePlan,
}

impl Terms {
    /// The gate that was saved with the run.
    pub fn of(run: &Run) -> Self {
        Self { is_gate: true, plan: run.plan().gate.clone() }
    }
}

impl<'a> Comparison<'a> {
    /// Of separate runs. Without a baseline, only SLOs are judged.
    pub fn of_runs(baselines: Vec<Named<'a>>, candidate: Named<'a>, terms: &Terms) -> Result<Self> {
        let points = Point::all(candidate.run);
        let (asked, allowed) =
            (if terms.is_gate { Point::asked_of_a_build } else { Point::asked }, &terms.plan.allow);
        let mut matches = vec![Vec::new(); points.len()];
        for baseline in &baselines {
            let matched = matching::matched(baseline.run, &points, asked, allowed);
            let matched = matched
                .map_err(|failure| failure.within(format!("{} and {}", baseline.name, candidate.name)))?;
            matches.iter_mut().zip(matched).for_each(|(of_point, point)| of_point.push(point));
        }
        let pair = |(baselines, point): (_, Point<'a>)| Pair::new(point.title(), baselines, point, allowed);
        let pairs: Vec<Pair> = matches.into_iter().zip(points).map(pair).collect();
        let obstacles = baselines.iter().chain([&candidate]).flat_map(obstacles_of).collect();
        let figures = pairs.iter().flat_map(|pair| pair.candidate.plan.limits(&terms.plan));
        let figures =
            figures.filter(|(figure, _)| !figure.is_share()).unique_by(|(figure, _)| figure.to_string());
        let noise = terms.plan.noise.map_or(Noise::Unknown { figures: figures.count() }, Noise::Stated);
        let setting = Evidence { noise, ..Evidence::default() };
        Ok(Self::unjudged(baselines, candidate, pairs, obstacles).judged(terms, &setting, FALSE_ALARMS))
    }

    /// Of the two sides that took turns in `run`, if it is such a run.
    pub fn within(run: &'a Run, terms: &Terms) -> Option<Self> {
        Self::of_turns(run, terms, run.header.complete)
    }

    /// The same between two turns, as if the run ended there.
    pub fn so_far(run: &'a Run) -> Option<Self> {
        Self::of_turns(run, &Terms::of(run), true)
    }

    fn of_turns(run: &'a Run, terms: &Terms, has_ended: bool) -> Option<Self> {
        let turns = run.plan().gate.turns?;
        let (candidates, baselines): (Vec<Point>, Vec<Point>) =
            Point::all(run).into_iter().partition(|point| point.plan.target < turns.candidate_targets);
        let pair = |(baseline, candidate): (Point<'a>, Point<'a>)| {
            let title = candidate.title();
            let title =
                title.strip_prefix(&format!("{}, ", Role::Candidate.name())).unwrap_or(&title).to_owned();
            Pair::new(title, vec![baseline], candidate, &terms.plan.allow)
        };
        let pairs: Vec<Pair> = baselines.into_iter().zip(candidates).map(pair).collect();

        let mut obstacles = Vec::new();
        if !has_ended || run.steps.iter().any(|step| !step.summary.complete) {
            obstacles.push("the run is incomplete".to_owned());
        }
        obstacles.extend(run.server_down());
        let asked_otherwise = pairs
            .iter()
            .flat_map(|pair| {
                differences(&pair.baselines[0].asked_of_a_build(), &pair.candidate.asked_of_a_build())
            })
            .filter(|difference| !difference.is_among(&terms.plan.allow));
        obstacles.extend(
            asked_otherwise.map(|difference| format!("{difference}{}", difference.allowance())).unique(),
        );
        let done = run.steps.last().map_or(0, |step| step.plan.repeat.saturating_add(1));
        let noise = Noise::Unstated(terms.plan.noise.unwrap_or(0.0));
        let setting = Evidence { in_turns: true, noise, ..Evidence::default() };
        let named = |role: Role| Named { name: role.name(), run };
        let comparison =
            Self::unjudged(vec![named(Role::Baseline)], named(Role::Candidate), pairs, obstacles);
        Some(comparison.judged(terms, &setting, FALSE_ALARMS * turns.alarm_share(done)))
    }

    fn unjudged(
        baselines: Vec<Named<'a>>,
        candidate: Named<'a>,
        pairs: Vec<Pair<'a>>,
        mut obstacles: Vec<String>,
    ) -> Self {
        let mut broken_work = Vec::new();
        for pair in &pairs {
            let new: Vec<&Defect> = pair.new_defects().collect();
            broken_work.extend(new.iter().map(|defect| in_words(candidate.name, &pair.title, defect)));
            let old = pair.candidate_defects.iter().filter(|defect| !new.contains(defect));
            obstacles.extend(old.map(|defect| in_words(candidate.name, &pair.title, defect)));
            for (baseline, defects) in baselines.iter().zip(&pair.baseline_defects) {
                obstacles.extend(defects.iter().map(|defect| in_words(baseline.name, &pair.title, defect)));
            }
        }
        let mut differences: Vec<String> = Vec::new();
        for pair in &pairs {
            for difference in
                pair.baselines.iter().flat_map(|baseline| pair.candidate.differences_from(baseline))
            {
                differences.extend(Some(difference.to_string()).filter(|text| !differences.contains(text)));
            }
        }
        // Repeats show the same thing many times over, so each code stands once.
        let mut findings: Vec<Finding> = pairs.iter().filter_map(unequal_output).collect();
        for finding in candidate.run.findings() {
            findings.extend(Some(finding).filter(|new| findings.iter().all(|known| known.code != new.code)));
        }
        let (checks, slos) = (Vec::new(), Vec::new());
        Self {
            verdict: None,
            confidence: 0.0,
            noise: 0.0,
            noise_is_stated: false,
            checks,
            slos,
            broken_work,
            obstacles,
            differences,
            outdated_baselines: None,
            findings,
            pairs,
            baselines,
            candidate,
        }
    }

    fn judged(mut self, terms: &Terms, setting: &Evidence, false_alarms: f64) -> Self {
        for (place, pair) in self.pairs.iter().enumerate().filter(|(_, pair)| !pair.baselines.is_empty()) {
            let figures: Vec<(Figure, Option<f64>)> = if terms.is_gate {
                let limits = pair.candidate.plan.limits(&terms.plan);
                limits.into_iter().map(|(figure, limit)| (figure, Some(limit))).collect()
            } else {
                let reasons = pair.candidate.steps.iter().any(|step| step.summary.answers_late());
                let answer = reasons.then_some(Figure::Latency(Metric::FirstAnswer, Statistic::P50));
                Figure::SHOWN
                    .into_iter()
                    .chain(answer)
                    .chain([Figure::Valid])
                    .map(|figure| (figure, None))
                    .collect()
            };
            let check = |(figure, limit)| Some(FigureCheck { limit, ..pair.check(place, figure, setting)? });
            self.checks.extend(figures.iter().copied().filter_map(check));
            for (figure, limit) in figures {
                let of_classes = pair.class_checks(place, figure, setting);
                self.checks.extend(of_classes.into_iter().map(|check| FigureCheck { limit, ..check }));
            }
        }
        let risk = if terms.is_gate { BOUND_RISK } else { BOUND_RISK / 2.0 };
        let alarm_risk = false_alarms / self.checks.len().max(1) as f64;
        for check in &mut self.checks {
            check.bound(risk);
            check.judge(alarm_risk);
        }
        (self.confidence, self.noise) = (1.0 - 2.0 * risk, setting.noise.size());
        self.noise_is_stated = terms.plan.noise.is_some();
        if terms.is_gate {
            self.slos = self
                .pairs
                .iter()
                .flat_map(|pair| worst_slos(pair, &self.candidate.run.plan().slos))
                .collect();
            let mut answered = self.pairs.iter().map(|pair| {
                (&pair.title, pair.candidate.steps.iter().any(|step| step.summary.requests.ok > 0))
            });
            if let Some((title, _)) = answered.find(|(_, is_answered)| !is_answered) {
                self.obstacles.push(format!("no request succeeded at {title}"));
            }
            let verdicts = self.checks.iter().filter_map(|check| check.verdict);
            let verdicts = verdicts.chain(self.slos.iter().map(|slo| slo.verdict));
            let verdicts = verdicts.chain(self.broken_work.first().map(|_| Verdict::Fail));
            let verdict = verdicts.max().unwrap_or(Verdict::Inconclusive);
            self.verdict =
                Some(if self.obstacles.is_empty() { verdict } else { verdict.max(Verdict::Inconclusive) });
        }
        self
    }

    pub fn is_in_turns(&self) -> bool {
        self.candidate.run.plan().gate.turns.is_some()
    }

    /// Whether more repeats could change the verdict. They add nothing to an SLO, which is judged in each.
    pub fn is_open(&self) -> bool {
        let is_open = |verdict: Option<Verdict>| verdict == Some(Verdict::Inconclusive);
        is_open(self.verdict)
            && !self.has_broken_work()
            && self.checks.iter().any(|check| is_open(check.verdict))
    }

    /// On either side.
    pub fn has_broken_work(&self) -> bool {
        self.pairs.iter().any(|pair| !pair.candidate_defects.is_empty() || pair.flatters_baseline())
    }

    /// What would turn the open checks into a verdict.
    pub fn advice(&self) -> Option<String> {
        let is_open =
            |check: &&FigureCheck| check.verdict == Some(Verdict::Inconclusive) && check.doubt.is_none();
        let needs = self.checks.iter().filter(is_open).map(|check| check.repeats_to_settle);
        let needed = needs.collect::<Option<Vec<usize>>>().map(|needs| needs.into_iter().max());
        let flag = if self.is_in_turns() { "--max-repeats" } else { "--repeats" };
        Some(match needed.filter(|needed| needed.is_some()) {
            _ if self.verdict != Some(Verdict::Inconclusive) || needed == Some(None) => return None,
            Some(Some(repeats)) => format!("About {repeats} repeats a side would settle it: {flag} {repeats}."),
            _ if self.is_in_turns() => "No reasonable number of repeats would settle it: the change lies at its limit, \
                or the machine is too noisy for it. Lengthen the steps, or widen the limit."
                .to_owned(),
            _ => "No number of repeats would settle it, as the noise between runs reaches the limit. Add baselines, \
                state a quiet machine's --noise, widen the limit, or measure both servers in turns with `llmbench ab`."
                .to_owned(),
        })
    }
}

pub(super) fn in_words(run: &str, point: &str, defect: &Defect) -> String {
    format!("in {run} at {point}, {defect}")
}

/// What keeps a run from being a whole measurement. The judge has said the rest, step by step.
pub(super) fn obstacles_of(Named { name, run }: &Named) -> Vec<String> {
    let mut obstacles = Vec::new();
    let missing = run.steps.iter().fold(0_u64, |sum, step| sum.saturating_add(step.summary.missing_requests));
    let lost =
        if missing > 0 { format!(": its requests.jsonl lacks {missing} requests") } else { String::new() };
    obstacles.extend((!is_whole(run)).then(|| format!("{name} is incomplete{lost}")));
    obstacles
        .extend(run.header.prediction.as_ref().map(|_| format!("{name} is a prediction, not a measurement")));
    obstacles.extend(run.plan().partial_shards().map(|shards| {
        format!(
            "{name} holds only {} of {}; merge them all first",
            crate::data::shard::named(&shards.indices),
            shards.count
        )
    }));
    let is_apart = run.steps.iter().any(|step| step.summary.overlaps_poorly());
    obstacles.extend(is_apart.then(|| format!("the shards of {name} overlap poorly")));
    obstacles.extend(run.server_down().map(|down| format!("in {name}, {down}")));
    obstacles
}

fn is_whole(run: &Run) -> bool {
    run.header.complete
        && run.steps.len() == run.plan().steps.len()
        && run.steps.iter().all(|step| step.summary.complete)
}

fn worst_slos(pair: &Pair, slos: &[Slo]) -> Vec<PointSlo> {
    let checks =
        || pair.candidate.steps.iter().flat_map(|step| &step.summary.slo).flat_map(|slo| &slo.checks);
    let worst = |slo: &Slo| {
        let check = checks().filter(|check| check.slo == *slo).max_by_key(|check| check.verdict)?;
        Some(PointSlo {
            point: pair.title.clone(),
            slo: slo.clone(),
            verdict: check.verdict,
            detail: check.detail.clone(),
        })
    };
    slos.iter().filter_map(worst).collect()
}

fn unequal_output(pair: &Pair) -> Option<Finding> {
    let lengths = pair.unequal_output()?;
    let mut finding = lengths.finding(&pair.candidate.steps);
    finding.message += if lengths.in_tokens {
        " Throughput and E2E are compared per token."
    } else {
        " Without token counts, throughput and E2E cannot be compared."
    };
    [finding.evidence["baseline"], finding.evidence["candidate"]] = lengths.means.map(|mean| json!(mean));
    Some(finding)
}

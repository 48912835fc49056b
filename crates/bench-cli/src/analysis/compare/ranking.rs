//! Any number of runs against each other. Runs are ranked only at loads at which they were asked the same.

use serde::Serialize;
use serde_json::Value;

use super::comparison::{ASSUMED_NOISE, Named, obstacles_of};
use super::estimate::{BOUND_RISK, Evidence};
use super::pair::Pair;
use crate::analysis::difference::differences;
use crate::analysis::point::Point;
use crate::analysis::stats::mean;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::Pattern;
use crate::data::verdict::Verdict;

/// A run that fails this share of its requests more than another ranks below it, or shedding load would pass as speed.
const MORE_ERRORS: f64 = 0.01;

#[derive(Default)]
pub struct RankingTerms {
    /// Absent for the usual figure of each kind of load.
    pub by: Option<Figure>,
    pub noise: Option<f64>,
    /// Settings in which the runs may differ.
    pub allowed: Vec<String>,
    /// Nothing is ranked.
    pub side_by_side: bool,
}

#[derive(Serialize)]
pub struct Ranking<'a> {
    pub loads: Vec<LoadRanking<'a>>,
    /// Of the runs that are searches, from the highest.
    pub capacities: Vec<CapacityStanding<'a>>,
    /// What keeps runs from being ranked against the first.
    pub differences: Vec<String>,
    pub warnings: Vec<String>,
    pub noise: f64,
    #[serde(skip)]
    pub runs: Vec<Named<'a>>,
}

#[derive(Serialize)]
pub struct LoadRanking<'a> {
    pub point: String,
    /// Absent where the runs are only shown.
    pub ranked_by: Option<Figure>,
    /// From the best.
    pub runs: Vec<Standing<'a>>,
}

#[derive(Serialize)]
pub struct Standing<'a> {
    pub run: &'a str,
    /// Runs that are within noise of each other share one.
    pub rank: Option<usize>,
    /// Against the first.
    pub ratio: Option<f64>,
    /// The intervals of one load hold together, at 95%.
    pub interval: Option<[f64; 2]>,
    /// Why the ratio has no interval, or does not decide the rank.
    pub doubt: Option<&'static str>,
    pub repeats: usize,
    pub slo: Option<Verdict>,
    /// Means over the repeats, by the names that SLOs use.
    pub figures: serde_json::Map<String, Value>,
    #[serde(skip)]
    pub place: usize,
    #[serde(skip)]
    pub point: Point<'a>,
}

#[derive(Serialize)]
pub struct CapacityStanding<'a> {
    pub run: &'a str,
    pub rank: Option<usize>,
    /// Users, or requests a second. Absent where no load met the SLOs.
    pub capacity: Option<f64>,
    /// A load that it does not hold.
    pub missed_at: Option<f64>,
    pub is_rate: bool,
    #[serde(skip)]
    pub point: Option<Point<'a>>,
}

impl<'a> Ranking<'a> {
    pub fn of(runs: Vec<Named<'a>>, terms: &RankingTerms) -> Self {
        let noise = terms.noise.unwrap_or(ASSUMED_NOISE);
        let mut groups: Vec<(Value, Vec<Standing>)> = Vec::new();
        let barred = |first: &Value, second: &Value| {
            let mut all = differences(first, second);
            all.retain(|difference| !difference.is_among(&terms.allowed));
            all
        };
        for (place, named) in runs.iter().enumerate().filter(|(_, named)| named.run.header.capacity.is_none())
        {
            for point in Point::all(named.run).into_iter().filter(|point| !point.steps.is_empty()) {
                let (asked, standing) = (point.asked(), Standing::new(place, named.name, point));
                let fits = |(known, members): &&mut (Value, Vec<Standing>)| {
                    members.iter().all(|member| member.place != place) && barred(known, &asked).is_empty()
                };
                match groups.iter_mut().find(fits) {
                    Some((_, members)) => members.push(standing),
                    None => groups.push((asked, vec![standing])),
                }
            }
        }
        let mut reasons = Vec::new();
        if let Some((asked, firsts)) = groups.first() {
            for (other, members) in groups.iter().filter(|(_, members)| members[0].place != firsts[0].place) {
                let nearest = groups
                    .iter()
                    .filter(|(_, own)| own[0].place == firsts[0].place)
                    .map(|(own, _)| barred(own, other));
                let nearest = nearest.min_by_key(Vec::len).unwrap_or_else(|| barred(asked, other));
                reasons.extend(
                    nearest.iter().map(|difference| difference.between(firsts[0].run, members[0].run)),
                );
            }
        }
        let setting = Evidence { noise, noise_is_stated: terms.noise.is_some(), ..Evidence::default() };
        let loads =
            groups.into_iter().map(|(_, members)| LoadRanking::of(members, terms, &setting)).collect();
        let capacities = capacities(&runs, terms, &mut reasons);
        let warnings = runs.iter().flat_map(|named| obstacles_of(named, &terms.allowed)).collect();
        let differences = itertools::Itertools::unique(reasons.into_iter()).collect();
        Self { loads, capacities, differences, warnings, noise, runs }
    }
}

impl<'a> Standing<'a> {
    fn new(place: usize, run: &'a str, point: Point<'a>) -> Self {
        let figures = Figure::SHOWN.into_iter().chain([Figure::Requests]);
        let figures =
            figures.filter_map(|figure| Some((figure.to_string(), point.level(figure)?.into()))).collect();
        let slo = point.slo_verdict();
        let repeats = point.steps.len();
        Self {
            run,
            rank: None,
            ratio: None,
            interval: None,
            doubt: None,
            repeats,
            slo,
            figures,
            place,
            point,
        }
    }
}

impl<'a> LoadRanking<'a> {
    fn of(mut runs: Vec<Standing<'a>>, terms: &RankingTerms, setting: &Evidence) -> Self {
        let plan = runs[0].point.plan;
        let is_labelled_alike = runs.iter().all(|other| other.point.plan.label == plan.label);
        let label = plan.label.clone().filter(|_| is_labelled_alike);
        let point = crate::data::plan::StepPlan { label, repeat: 0, ..plan.clone() }.title();
        if runs.len() < 2 || terms.side_by_side {
            return Self { point, ranked_by: None, runs };
        }
        let in_tokens = runs.iter().all(|standing| standing.point.counts_tokens());
        // At a set rate every server that keeps up has the same throughput.
        let figure = terms.by.unwrap_or(match plan.load.pattern {
            Pattern::Closed { .. } if in_tokens => Figure::Throughput,
            Pattern::Closed { .. } => Figure::Requests,
            _ => Figure::Latency(Metric::E2e, Statistic::P50),
        });
        let errors = |standing: &Standing| standing.point.level(Figure::Errors).unwrap_or(1.0);
        let fewest_errors = runs.iter().map(errors).fold(1.0, f64::min);
        let sheds = |standing: &Standing| errors(standing) > fewest_errors + MORE_ERRORS;
        let badness = |standing: &Standing| {
            let own = if figure == Figure::Throughput && !in_tokens { Figure::Requests } else { figure };
            standing.point.repeats(own).0.mean().unwrap_or(f64::INFINITY)
        };
        runs.sort_by(|a, b| sheds(a).cmp(&sheds(b)).then(badness(a).total_cmp(&badness(b))));
        let risk = BOUND_RISK / 2.0 / (runs.len() - 1) as f64;
        let against = |first: &Standing<'a>, other: &Standing<'a>| {
            let pair = Pair {
                title: String::new(),
                baselines: vec![first.point.clone()],
                candidate: other.point.clone(),
            };
            let mut check = pair.check(0, figure, setting)?;
            check.bound(risk);
            Some(check)
        };
        // The first of those that share a rank.
        let mut leader = 0;
        for place in 0..runs.len() {
            if badness(&runs[place]).is_infinite() {
                runs[place].doubt = Some("it lacks the figure");
                continue;
            }
            if let Some(check) = against(&runs[0], &runs[place]).filter(|_| place > 0) {
                let is_tied = against(&runs[leader], &runs[place])
                    .is_some_and(|check| check.outcome() == "within noise");
                if !is_tied || sheds(&runs[place]) != sheds(&runs[leader]) {
                    leader = place;
                }
                let doubt = sheds(&runs[place])
                    .then_some("more of its requests failed, so it ranks below")
                    .or(check.doubt);
                (runs[place].ratio, runs[place].interval, runs[place].doubt) =
                    (check.change, check.interval, doubt);
            }
            runs[place].rank = Some(leader + 1);
        }
        Self { point, ranked_by: Some(figure), runs }
    }
}

/// A search brackets its answer. Runs share a rank unless one held a load that the other missed.
fn capacities<'a>(
    runs: &[Named<'a>],
    terms: &RankingTerms,
    reasons: &mut Vec<String>,
) -> Vec<CapacityStanding<'a>> {
    let (mut standings, mut first, mut are_alike) = (Vec::new(), None, !terms.side_by_side);
    for named in runs {
        let Some((capacity, some_step)) = named.run.header.capacity.as_ref().zip(Point::all(named.run).pop())
        else {
            continue;
        };
        let is_rate = some_step.plan.load.pattern.concurrency().is_none();
        let mut asked = some_step.asked();
        asked["load"] = if is_rate { "a rate" } else { "users" }.into();
        // A search draws new requests for each step.
        asked["workload"]["seed"] = Value::Null;
        asked["slos"] = serde_json::json!(named.run.plan().slos);
        let (first_name, first_asked) = first.get_or_insert_with(|| (named.name, asked.clone()));
        for difference in differences(first_asked, &asked).iter().filter(|it| !it.is_among(&terms.allowed)) {
            reasons.push(difference.between(first_name, named.name));
            are_alike = false;
        }
        let missed = capacity.failing_step.and_then(|step| named.run.steps.get(step));
        let holds =
            |point: &Point| point.steps.iter().any(|step| Some(step.summary.step) == capacity.passing_step);
        standings.push(CapacityStanding {
            run: named.name,
            rank: None,
            capacity: capacity.rate_per_s.or(capacity.concurrency.map(f64::from)),
            missed_at: capacity
                .range
                .map(|[_, limit]| limit)
                .or(missed
                    .and_then(|step| step.summary.rate_per_s.or(step.summary.concurrency.map(f64::from)))),
            is_rate,
            point: Point::all(named.run).into_iter().find(holds),
        });
    }
    if are_alike && standings.len() > 1 {
        standings.sort_by(|a, b| b.capacity.unwrap_or(0.0).total_cmp(&a.capacity.unwrap_or(0.0)));
        let mut leader = 0;
        for place in 0..standings.len() {
            let is_beaten = standings[place]
                .missed_at
                .zip(standings[leader].capacity)
                .is_some_and(|(missed, held)| missed <= held);
            leader = if is_beaten { place } else { leader };
            standings[place].rank = standings[place].capacity.map(|_| leader + 1);
        }
    }
    standings
}

impl Point<'_> {
    /// A figure's mean over the repeats, as a comparison takes it.
    pub fn level(&self, figure: Figure) -> Option<f64> {
        let is_missing = figure == Figure::Throughput && self.repeats(figure).1 != "tok/s";
        let chunks = || mean(self.steps.iter().filter_map(|step| step.summary.output_tokens_per_s));
        if is_missing { chunks() } else { self.repeats(figure).0.mean().map(|level| figure.off_scale(level)) }
    }
}

//! Any number of runs against each other. Runs are ranked only at loads at which they were asked the same.

use std::cmp::Ordering;

use itertools::Itertools;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::comparison::{Named, in_words, obstacles_of};
use super::estimate::{BOUND_RISK, Evidence, Noise, USUAL_NOISE};
use super::pair::Pair;
use crate::analysis::difference::differences;
use crate::analysis::point::Point;
use crate::analysis::stats::mean;
use crate::data::defect::Defect;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::Pattern;
use crate::data::verdict::Verdict;
use crate::data::work_done::WorkDone;

/// A run that fails this share of its requests more than another ranks below it, or shedding load would pass as speed.
const MORE_ERRORS: f64 = 0.01;
/// The same for replies that break their schema, which vary more by chance.
const MORE_INVALID: f64 = 0.05;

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

/// Three or more runs, or searches, from the best.
#[derive(Serialize, JsonSchema)]
pub struct Ranking<'a> {
    /// A ranking for each load that the runs measured.
    pub loads: Vec<LoadRanking<'a>>,
    /// The capacities of the runs that are searches, from the highest.
    pub capacities: Vec<CapacityStanding<'a>>,
    /// What keeps runs from being ranked against the first.
    pub differences: Vec<String>,
    /// What qualifies the ranking.
    pub warnings: Vec<String>,
    /// The standard deviation that was assumed between whole runs of one server.
    pub noise: f64,
    #[serde(skip)]
    pub runs: Vec<Named<'a>>,
}

#[derive(Serialize, JsonSchema)]
pub struct LoadRanking<'a> {
    /// The load and mode.
    pub point: String,
    /// The figure that decides. Null where the runs are only shown.
    pub ranked_by: Option<Figure>,
    /// The answers differ in length, so E2E is ranked for a token.
    pub per_token: bool,
    /// The runs, from the best.
    pub runs: Vec<Standing<'a>>,
}

#[derive(Serialize, JsonSchema)]
pub struct Standing<'a> {
    /// The run's name.
    pub run: &'a str,
    /// Its place, from 1. Runs that are within noise of each other share one.
    pub rank: Option<usize>,
    /// Its figure over that of the first.
    pub ratio: Option<f64>,
    /// The range of that ratio. The intervals of one load hold together, at 95%.
    pub interval: Option<[f64; 2]>,
    /// Why the ratio has no interval, or does not decide the rank.
    pub doubt: Option<&'static str>,
    /// The work that it did not do. It then has no rank.
    pub broken_work: Vec<Defect>,
    /// The figure that it is ranked by.
    pub value: Option<f64>,
    /// How often the load was measured.
    pub repeats: usize,
    /// The worst verdict on its SLOs.
    pub slo: Option<Verdict>,
    /// Means over the repeats, by the names that SLOs use.
    pub figures: serde_json::Map<String, Value>,
    #[serde(skip)]
    pub place: usize,
    #[serde(skip)]
    pub point: Point<'a>,
}

#[derive(Serialize, JsonSchema)]
pub struct CapacityStanding<'a> {
    /// The run's name.
    pub run: &'a str,
    /// Its place, from 1. Capacities that cannot be told apart share one.
    pub rank: Option<usize>,
    /// Users, or requests a second. Absent where no load met the SLOs.
    pub capacity: Option<f64>,
    /// A load that it does not hold.
    pub missed_at: Option<f64>,
    /// The capacity is in requests a second, and not in users.
    pub is_rate: bool,
    #[serde(skip)]
    pub point: Option<Point<'a>>,
}

impl<'a> Ranking<'a> {
    pub fn of(runs: Vec<Named<'a>>, terms: &RankingTerms) -> Self {
        let noise = terms.noise.map_or(Noise::Unstated(USUAL_NOISE), Noise::Stated);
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
        let setting = Evidence { noise, ..Evidence::default() };
        let loads: Vec<LoadRanking> =
            groups.into_iter().map(|(_, members)| LoadRanking::of(members, terms, &setting)).collect();
        let mut warnings: Vec<String> = runs.iter().flat_map(obstacles_of).collect();
        let defects = loads.iter().flat_map(|load| {
            load.runs
                .iter()
                .flat_map(move |it| it.broken_work.iter().map(move |defect| (it.run, &load.point, defect)))
        });
        let defects = defects.unique_by(|(run, _, defect)| (*run, defect.kind));
        warnings.extend(defects.map(|(run, point, defect)| in_words(run, point, defect)));
        let capacities = capacities(&runs, terms, &mut reasons, &mut warnings);
        let differences = reasons.into_iter().unique().collect();
        Self { loads, capacities, differences, warnings, noise: noise.size(), runs }
    }
}

impl<'a> Standing<'a> {
    fn new(place: usize, run: &'a str, point: Point<'a>) -> Self {
        let figures = Figure::SHOWN.into_iter().chain([Figure::Requests, Figure::Valid]);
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
            broken_work: Vec::new(),
            value: None,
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
        let points: Vec<Point> = runs.iter().map(|standing| standing.point.clone()).collect();
        for standing in &mut runs {
            standing.broken_work = standing.point.broken_work_beside(&points, &terms.allowed);
        }
        if runs.len() < 2 || terms.side_by_side {
            return Self { point, ranked_by: None, per_token: false, runs };
        }
        let (mut runs, mut broken): (Vec<_>, Vec<_>) =
            runs.into_iter().partition(|it| it.broken_work.is_empty());
        let in_tokens = runs.iter().all(|standing| standing.point.counts_tokens());
        // At a set rate every server that keeps up has the same throughput.
        let figure = terms.by.unwrap_or(match plan.load.pattern {
            Pattern::Closed { .. } if in_tokens => Figure::Throughput,
            Pattern::Closed { .. } => Figure::Requests,
            _ => Figure::Latency(Metric::E2e, Statistic::P50),
        });
        let pair = |first: &Standing<'a>, other: &Standing<'a>| {
            Pair::new(String::new(), vec![first.point.clone()], other.point.clone(), &terms.allowed)
        };
        // One unit serves the whole load, or the order and the ratios would be of different things.
        let by_length = |it: &&Standing| it.point.answer_lengths(in_tokens).mean();
        let extremes =
            runs.iter().minmax_by(|a, b| by_length(a).partial_cmp(&by_length(b)).unwrap_or(Ordering::Equal));
        let per_token = in_tokens
            && extremes.into_option().is_some_and(|(short, long)| pair(short, long).is_per_token(figure));
        let level = |standing: &Standing| standing.point.repeats_as(figure, per_token).0.mean();
        let badness = |standing: &Standing| level(standing).unwrap_or(f64::INFINITY);
        let lapses = Lapses::fewest(&runs);
        runs.sort_by(|a, b| {
            lapses.of(a).is_some().cmp(&lapses.of(b).is_some()).then(badness(a).total_cmp(&badness(b)))
        });
        let risk = BOUND_RISK / 2.0 / runs.len().saturating_sub(1).max(1) as f64;
        let against = |first: &Standing<'a>, other: &Standing<'a>| {
            let mut check = pair(first, other).check_as(0, figure, setting, per_token)?;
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
                let lapse = lapses.of(&runs[place]);
                if !is_tied || lapse.is_some() != lapses.of(&runs[leader]).is_some() {
                    leader = place;
                }
                (runs[place].ratio, runs[place].interval, runs[place].doubt) =
                    (check.change, check.interval, lapse.or(check.doubt));
            }
            runs[place].rank = Some(leader + 1);
        }
        broken
            .iter_mut()
            .for_each(|standing| standing.doubt = Some("it did not do the work, so it has no rank"));
        runs.extend(broken);
        runs.iter_mut()
            .for_each(|standing| standing.value = level(standing).map(|level| figure.off_scale(level)));
        Self { point, ranked_by: Some(figure), per_token: per_token && figure != Figure::Throughput, runs }
    }
}

/// The shares of the requests that failed, and of the replies that were invalid.
struct Lapses([f64; 2]);

impl Lapses {
    fn shares(standing: &Standing) -> [f64; 2] {
        let level = |figure| standing.point.level(figure);
        [level(Figure::Errors).unwrap_or(1.0), 1.0 - level(Figure::Valid).unwrap_or(1.0)]
    }

    fn fewest(runs: &[Standing]) -> Self {
        Self([0, 1].map(|kind| runs.iter().map(|it| Self::shares(it)[kind]).fold(1.0, f64::min)))
    }

    /// Why the run ranks below those with the fewest, however fast it is.
    fn of(&self, standing: &Standing) -> Option<&'static str> {
        let ([errors, invalid], [fewest_errors, fewest_invalid]) = (Self::shares(standing), self.0);
        ((errors > fewest_errors + MORE_ERRORS).then_some("more of its requests failed, so it ranks below"))
            .or((invalid > fewest_invalid + MORE_INVALID)
                .then_some("fewer of its replies were valid, so it ranks below"))
    }
}

/// A search brackets its answer. Runs share a rank unless one held a load that the other missed.
fn capacities<'a>(
    runs: &[Named<'a>],
    terms: &RankingTerms,
    reasons: &mut Vec<String>,
    warnings: &mut Vec<String>,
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
        let work = |point: &Point| WorkDone::of(&point.steps);
        let rivals: Vec<WorkDone> = standings.iter().filter_map(|it| it.point.as_ref()).map(work).collect();
        for standing in &mut standings {
            let Some(point) = &standing.point else { continue };
            let own = work(point);
            let beside = rivals.iter().flat_map(|rival| own.defects_against(rival, &terms.allowed));
            if let Some(defect) = point.broken_work().cloned().chain(beside).next() {
                warnings.push(in_words(standing.run, &point.title(), &defect));
                standing.capacity = None;
            }
        }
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

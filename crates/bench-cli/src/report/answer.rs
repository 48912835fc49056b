//! The answer of one run: its verdict, and the few figures that matter.

use itertools::Itertools;

use super::document::{Answer, KeyFigure};
use super::words::{self, counted, figure_name, with_unit};
use crate::analysis::findings::{CheckOutcome, Severity, checklist};
use crate::analysis::penalty::streaming_penalties;
use crate::analysis::point::Point;
use crate::analysis::run::Run;
use crate::analysis::sizing::money;
use crate::analysis::stats::{SloCheck, Step, mean};
use crate::data::header::Capacity;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::Pattern;
use crate::data::slo::Slo;
use crate::data::text::{brief, brief_time};
use crate::data::verdict::Verdict;

/// With more of its requests failing, that is the first thing to know of a run.
const MANY_FAILURES: f64 = 0.01;

/// `warnings` qualify whatever the answer is. A run that ranks deployments has that of its `ranking`.
pub fn of(run: &Run, warnings: Vec<String>, ranking: Option<Answer>) -> Answer {
    let points: Vec<Point> = Point::all(run).into_iter().filter(|point| !point.steps.is_empty()).collect();
    let mut answer = ranking.unwrap_or_else(|| match &run.header.capacity {
        Some(capacity) if run.verdict() > Some(capacity.verdict) => {
            let mut missed = of_sweep(run, &points);
            missed.lines.push(capacity.summary.clone());
            missed
        }
        Some(capacity) => of_search(run, capacity, &points),
        None if run.plan().is_diagnosis() => of_diagnosis(run),
        None => of_sweep(run, &points),
    });
    if run.header.prediction.is_some() && !answer.headline.to_lowercase().contains("predicted") {
        answer.headline.insert_str(0, "Predicted. ");
    }
    answer.lines.extend(what_a_rate_counts(run));
    answer.lines.extend(warnings);
    let plan = run.plan();
    let labels = plan.steps.iter().map(|step| step.label.clone().unwrap_or_default());
    answer.facts = [
        words::facts_of("Label", labels.unique().exactly_one()),
        words::workloads([run]),
        words::facts_of(
            "Server",
            plan.targets.iter().filter(|target| !target.url.is_empty()).map(words::server),
        ),
        words::date(run),
    ]
    .concat();
    answer
}

/// A rate of sessions is easily taken for one of requests, which would size a fleet several times too large.
fn what_a_rate_counts(run: &Run) -> Option<String> {
    /// Shares that add up to the whole may miss it by rounding.
    const ONE_REQUEST: f64 = 1.001;
    let at_a_rate =
        |step: &&Step| step.summary.rate_per_s.is_some() || step.plan.load.pattern.shape().is_some();
    let step = run.steps.iter().rfind(at_a_rate).filter(|step| step.requests_a_session() > ONE_REQUEST)?;
    let (turns, capacity) = (step.requests_a_session(), run.header.capacity.as_ref());
    let asked = capacity.and_then(|own| own.target_rate_per_s.or(own.rate_per_s)).or(step.summary.rate_per_s);
    let example = asked.map(|rate| {
        let [sessions, requests, fewer] = [rate, rate * turns, rate / turns].map(brief);
        format!(" So {sessions}/s is {requests} requests a second, and {sessions} requests a second would be {fewer}/s.")
    });
    Some(format!("A rate counts sessions, of {} requests each.{}", brief(turns), example.unwrap_or_default()))
}

fn at(run: &Run, point: &Point, verdict: Option<Verdict>, headline: String) -> Answer {
    // A capacity is the one load that its page states. The step that shows it had its own draw of arrivals.
    let figures_of = match (shows_capacity(run, point), &run.header.prediction) {
        (true, None) => "In the step that confirmed it".into(),
        (true, Some(_)) => "At that load".into(),
        (false, _) => capitalised(&place(point, &[])),
    };
    Answer { verdict, headline, figures_of, figures: key_figures(run, point), ..Answer::default() }
}

pub fn at_step(run: &Run, step: &Step, verdict: Option<Verdict>, headline: String) -> Answer {
    at(run, &Point { plan: &step.plan, target: run.target_of(step), steps: vec![step] }, verdict, headline)
}

fn shows_capacity(run: &Run, point: &Point) -> bool {
    let found = run
        .header
        .capacity
        .as_ref()
        .filter(|found| found.cost_fixed.is_none() && found.passing_step.is_some());
    found.is_some_and(|found| found.rate_per_s.is_some() || found.concurrency.is_some())
        && point
            .steps
            .iter()
            .any(|step| Some(step.summary.step) == found.and_then(|found| found.passing_step))
}

/// `at 16 users`, `on the trace`. A label is named only where it tells points apart.
fn place(point: &Point, all: &[Point]) -> String {
    let label = point.plan.label.as_ref().filter(|_| !all.iter().map(|other| &other.plan.label).all_equal());
    let load = match point.plan.load.pattern {
        Pattern::Shape { .. } => "under the shaped load".into(),
        Pattern::Trace { .. } => format!("on the {}", words::load(point.plan)),
        _ => format!("at {}", words::load(point.plan)),
    };
    load + &label.map(|label| format!(" ({label})")).unwrap_or_default()
}

fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

fn of_search(run: &Run, capacity: &Capacity, points: &[Point]) -> Answer {
    let summary = &capacity.summary;
    let (headline, rest) = summary
        .split_at([". ", "; "].iter().filter_map(|end| summary.find(end)).min().unwrap_or(summary.len()));
    let headline = format!("{}.", headline.trim_end_matches('.'));
    let holds =
        |point: &&Point| point.steps.iter().any(|step| Some(step.summary.step) == capacity.passing_step);
    let mut answer = match points.iter().find(holds) {
        Some(point) => at(run, point, Some(capacity.verdict), headline),
        None => Answer { verdict: Some(capacity.verdict), headline, ..Answer::default() },
    };
    answer
        .lines
        .extend(Some(capitalised(rest.trim_start_matches(['.', ';', ' ']))).filter(|rest| !rest.is_empty()));
    answer
}

fn of_diagnosis(run: &Run) -> Answer {
    let checks = checklist(run);
    let count = |outcome| checks.iter().filter(|check| check.outcome == outcome).count();
    let faults = run.findings().into_iter().filter(|finding| finding.severity > Severity::Info);
    let found = faults.map(|finding| finding.code).unique().join(", ");
    let (passed, open) = (count(CheckOutcome::Passed), count(CheckOutcome::CouldNotTell));
    let (verdict, headline) = match count(CheckOutcome::Found) {
        1.. if found.is_empty() => {
            (Verdict::Pass, "No fault was found; see the notes among the findings.".into())
        }
        1.. => (Verdict::Fail, format!("Found: {found}.")),
        _ if passed == 0 => (Verdict::Inconclusive, "No check could tell.".into()),
        _ if found.is_empty() => (Verdict::Pass, "No fault was found.".into()),
        _ => (Verdict::Inconclusive, format!("No check found its fault, but see: {found}.")),
    };
    let lines =
        vec![format!("Of {}, {passed} passed and {open} could not tell.", counted(checks.len(), "check"))];
    Answer { verdict: Some(verdict), headline, lines, ..Answer::default() }
}

fn of_sweep(run: &Run, points: &[Point]) -> Answer {
    let summaries = || run.steps.iter().map(|step| &step.summary);
    let (sent, failed) = summaries()
        .fold((0, 0), |(sent, failed), step| (sent + step.requests.sent, failed + step.requests.failed));
    let errors = summaries()
        .flat_map(|step| step.errors.iter().map(|(kind, count)| (kind, *count)))
        .into_grouping_map()
        .sum();
    let commonest = errors.into_iter().max_by_key(|(kind, count)| (*count, *kind)).map(|(kind, _)| kind);
    let failures =
        commonest.map(|kind| format!("{failed} of {sent} requests failed, most often with {kind}."));
    let Some(peak) =
        points.iter().filter(|point| speed(point) > 0.0).max_by(|a, b| speed(a).total_cmp(&speed(b)))
    else {
        let (verdict, headline) = match failed {
            0 => (Verdict::Inconclusive, "No request finished."),
            _ => (Verdict::Fail, "No request succeeded."),
        };
        return Answer {
            verdict: Some(verdict),
            headline: headline.into(),
            lines: Vec::from_iter(failures),
            ..Answer::default()
        };
    };
    let mut answer = of_slos(run, points).unwrap_or_else(|| {
        let rate = [Figure::Throughput, Figure::Requests]
            .into_iter()
            .find_map(|figure| Some(with_unit(figure, value(peak, figure)?)));
        let (rate, load) = (rate.unwrap_or_default(), place(peak, points));
        let headline = if points.len() > 1 {
            format!("The highest throughput of the {} loads was {rate}, {load}.", points.len())
        } else {
            format!("{rate} {load}.")
        };
        at(run, peak, None, headline)
    });
    match failures {
        Some(failures) if answer.verdict.is_none() && failed as f64 > MANY_FAILURES * sent as f64 => {
            answer.lines.push(std::mem::replace(&mut answer.headline, failures));
            answer.verdict = Some(Verdict::Fail);
        }
        failures => answer.lines.extend(failures),
    }
    let broken = points.iter().flat_map(|point| point.broken_work().map(move |defect| (point, defect)));
    for (point, defect) in broken.unique_by(|(_, defect)| defect.kind) {
        let sentence = format!("{}, {defect}.", capitalised(&place(point, points)));
        // A speed is no headline for work that was not done.
        if answer.verdict.is_none()
            && peak.broken_work().any(|own| own.kind == defect.kind && own.kind.fails())
        {
            answer.lines.insert(0, std::mem::replace(&mut answer.headline, sentence));
            answer.verdict = Some(Verdict::Fail);
        } else {
            answer.lines.push(sentence);
        }
    }
    let costliest = streaming_penalties(run).into_iter().max_by(|a, b| a.penalty.total_cmp(&b.penalty));
    answer.lines.extend(costliest.and_then(|worst| {
        let load = words::load(&run.steps.get(*worst.stream_steps.first()?)?.plan);
        Some(format!(
            "Streaming cost up to {:.0}% of the throughput, at {load}.",
            worst.penalty.max(0.0) * 100.0
        ))
    }));
    answer
}

/// Tokens a second, or else requests.
fn speed(point: &Point) -> f64 {
    value(point, Figure::Throughput).or(value(point, Figure::Requests)).unwrap_or(0.0)
}

fn of_slos(run: &Run, points: &[Point]) -> Option<Answer> {
    let judged: Vec<(&Point, Verdict)> =
        points.iter().filter_map(|point| Some((point, point.slo_verdict()?))).collect();
    let verdict = judged.iter().map(|(_, verdict)| *verdict).max()?;
    let with =
        |wanted: Verdict| judged.iter().filter(move |(_, own)| *own == wanted).map(|(point, _)| *point);
    let by_load = |a: &&Point, b: &&Point| a.offered().total_cmp(&b.offered());
    let (highest_met, lowest_worst) = (with(Verdict::Pass).max_by(by_load), with(verdict).min_by(by_load)?);
    let form_a_curve = (judged.iter().map(|(point, _)| point.plan))
        .map(|step| (&step.label, step.mode, step.target, step.load.pattern.concurrency().is_some()))
        .all_equal();
    let headline = match (verdict, highest_met) {
        (Verdict::Pass, Some(met)) if judged.len() == 1 => format!("SLOs met {}.", place(met, points)),
        (Verdict::Pass, Some(met)) if form_a_curve => {
            format!("SLOs met at every load, up to {}.", words::load(met.plan))
        }
        (Verdict::Pass, _) => "SLOs met in every step.".into(),
        (Verdict::Fail, Some(met)) if form_a_curve && met.offered() < lowest_worst.offered() => {
            format!("SLOs met {}, and missed {}.", place(met, points), place(lowest_worst, points))
        }
        _ => {
            let outcome = if verdict == Verdict::Fail { "missed" } else { "undecided" };
            match (with(verdict).count(), judged.len()) {
                (1, _) => format!("SLOs {outcome} {}.", place(lowest_worst, points)),
                (count, all) if count == all => format!("SLOs {outcome} at all {all} loads."),
                (count, all) => format!("SLOs {outcome} at {count} of {all} loads."),
            }
        }
    };
    let mut answer = at(run, highest_met.unwrap_or(lowest_worst), Some(verdict), headline);
    let checks =
        || lowest_worst.steps.iter().flat_map(|step| checks_of(step).iter().map(move |check| (*step, check)));
    let worst = checks().filter(|(_, check)| verdict != Verdict::Pass && check.verdict == verdict);
    for (step, check) in worst.unique_by(|(_, check)| check.slo.to_string()) {
        let load = place(lowest_worst, points);
        let is_named =
            ["missed", "undecided"].iter().any(|word| answer.headline == format!("SLOs {word} {load}."));
        let load = (!is_named).then(|| capitalised(&load) + ", ");
        answer.lines.push(format!("{}{}.", load.unwrap_or_default(), in_words(step, check)));
    }
    let shown = lowest_worst.steps.first().filter(|_| verdict == Verdict::Fail);
    answer.lines.extend(shown.into_iter().flat_map(|step| super::classes::behind_misses(run, step)));
    answer.lines.extend(run.steps.iter().flat_map(super::workloads::breaches).take(3));
    Some(answer)
}

fn checks_of(step: &Step) -> &[SloCheck] {
    step.summary.slo.as_ref().map_or(&[], |slo| &slo.checks)
}

/// `TTFT p99 is 16.5 s, 33 times the limit of 500 ms`.
pub fn in_words(step: &Step, check: &SloCheck) -> String {
    if let (Figure::Latency(metric, _), Verdict::Fail) = (check.slo.figure, check.verdict)
        && let Some((ms, limit)) = step.summary.value_for(&check.slo).zip(check.slo.limit_ms(metric))
        && ms > limit
        && limit > 0.0
    {
        let excess = match ms / limit {
            ratio if ratio >= 10.0 => format!("{ratio:.0} times"),
            ratio if ratio >= 2.0 => format!("{ratio:.1} times"),
            ratio => format!("{:.0}% over", ((ratio - 1.0) * 100.0).ceil()),
        };
        return format!(
            "{} is {}, {excess} the limit of {}",
            words::figure_of(check.slo.class.as_deref(), check.slo.figure),
            brief_time(ms),
            brief_time(limit)
        );
    }
    format!("{} has {}", check.slo, check.detail)
}

/// The plain mean over the repeats, which for one is the step's own figure.
pub fn value(point: &Point, figure: Figure) -> Option<f64> {
    mean(point.steps.iter().filter_map(|step| step.summary.value(figure)))
}

fn key_figures(run: &Run, point: &Point) -> Vec<KeyFigure> {
    let slos = || run.plan().slos.iter().filter(|slo| slo.class.is_none()).map(|slo| slo.figure);
    let usual = if value(point, Figure::Latency(Metric::Ttft, Statistic::P50)).is_some() {
        Metric::Ttft
    } else {
        Metric::E2e
    };
    let has_slo = |metric| slos().any(|figure| matches!(figure, Figure::Latency(own, _) if own == metric));
    let medians = [usual, Metric::Tpot].into_iter().filter(|metric| !has_slo(*metric));
    let latencies = medians.map(|metric| Figure::Latency(metric, Statistic::P50));
    let tail = (!has_slo(usual)).then_some(Figure::Latency(usual, Statistic::P99));
    let figures = slos().chain(latencies).chain(tail).sorted_by_key(|figure| match figure {
        Figure::Latency(metric, _) => *metric as usize,
        _ => usize::MAX,
    });
    let key_figure = |figure: Figure| {
        let checks = point
            .steps
            .iter()
            .flat_map(|step| checks_of(step))
            .filter(|check| check.slo.class.is_none() && check.slo.figure == figure);
        let verdict = checks.map(|check| check.verdict).max();
        Some(KeyFigure {
            verdict,
            ..KeyFigure::new(figure_name(figure), with_unit(figure, value(point, figure)?))
        })
    };
    let mut shown: Vec<KeyFigure> = figures
        .chain([Figure::Throughput])
        .chain((!shows_capacity(run, point)).then_some(Figure::Requests))
        .unique_by(ToString::to_string)
        .filter_map(key_figure)
        .collect();
    let of_steps =
        |figure: &dyn Fn(&Step) -> Option<f64>| mean(point.steps.iter().filter_map(|step| figure(step)));
    let of_class = |slo: &Slo| {
        let checks = point.steps.iter().flat_map(|step| checks_of(step)).filter(|check| check.slo == *slo);
        let name = words::figure_of(Some(slo.class.as_deref()?), slo.figure);
        let value = with_unit(slo.figure, of_steps(&|step| step.summary.value_for(slo))?);
        Some(KeyFigure { verdict: checks.map(|check| check.verdict).max(), ..KeyFigure::new(name, value) })
    };
    shown.splice(..0, run.plan().slos.iter().filter_map(of_class));
    let hits = of_steps(&|step| super::workloads::notable_hit_rate(step));
    shown.extend(hits.map(|share| KeyFigure::new("cache hit rate", format!("{:.0}%", share * 100.0))));
    let attainment = of_steps(&|step| step.summary.slo.as_ref()?.attainment);
    shown.extend(
        attainment.map(|share| KeyFigure::new("requests within the SLOs", format!("{:.1}%", share * 100.0))),
    );
    let cost =
        of_steps(&|step| run.cost_per_million_output_tokens(step)).filter(|_| run.header.capacity.is_none());
    shown.extend(cost.map(|cost| KeyFigure::new("cost of a million tokens", money(cost))));
    let day = run
        .header
        .capacity
        .iter()
        .flat_map(|own| [("fixed fleet", own.cost_fixed), ("autoscaled", own.cost_autoscaled)]);
    shown.splice(..0, day.filter_map(|(name, cost)| Some(KeyFigure::new(name, money(cost?)))));
    let energy = of_steps(&|step| step.summary.energy.joules_per_output_token);
    shown.extend(energy.map(|joules| KeyFigure::new("energy a token", format!("{} J", brief(joules)))));
    shown
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::plan::{Load, StepPlan};
    use crate::data::record::{Fault, FaultKind, Outcome, Record};

    /// Each step is its users, its TTFT, and how many of its 20 requests fail.
    fn answer(slo: Option<&str>, steps: &[(u32, u64, usize)]) -> String {
        let records = |&(_, ttft, failures): &(u32, u64, usize)| {
            let error = Some(Fault::new(FaultKind::Http(429), ""));
            let mut records = vec![Record::streamed_at(0, [ttft, ttft + 20]); 20 - failures];
            records.resize(20, Record { outcome: Outcome::Failed, error, ..Record::default() });
            records
        };
        let plan = |users| StepPlan {
            load: Load { pattern: Pattern::closed(users), ..Load::default() },
            ..StepPlan::default()
        };
        let mut run = Run::of(steps.iter().map(|step| (plan(step.0), Vec::new())).collect());
        run.header.plan.slos.extend(slo.map(|slo| slo.parse().unwrap()));
        run.steps = steps
            .iter()
            .enumerate()
            .map(|(index, step)| Step::of(run.plan(), index, records(step)))
            .collect();
        let answer = of(&run, Vec::new(), None);
        [vec![answer.headline], answer.lines].concat().join(" ")
    }

    #[test]
    fn the_headline_is_what_the_user_asked_or_what_went_wrong() {
        let slo = Some("ttft.p90<500ms");
        for (answer, expected) in [
            (
                answer(slo, &[(64, 16_500, 0)]),
                "SLOs missed at 64 users. TTFT p90 is 16.5 s, 33 times the limit of 500 ms.",
            ),
            (
                answer(slo, &[(64, 900, 0), (4, 50, 0), (32, 600, 0), (16, 90, 0)]),
                "SLOs met at 16 users, and missed at 32 users. At 32 users, TTFT p90 is 600 ms, 20% over the limit of 500 ms.",
            ),
            (answer(slo, &[(4, 50, 0), (16, 90, 0)]), "SLOs met at every load, up to 16 users."),
            (
                answer(Some("ttft.p99<1s"), &[(4, 50, 0)]),
                "SLOs undecided at 4 users. ttft.p99<1s has 50.00 ms from 20 samples; this percentile needs 100.",
            ),
            (
                answer(None, &[(1, 180, 0), (2, 80, 0)]),
                "The highest throughput of the 2 loads was 400 tok/s, at 2 users.",
            ),
            (
                answer(None, &[(1, 80, 5)]),
                "5 of 20 requests failed, most often with http_429. 300 tok/s at 1 user.",
            ),
            (
                answer(slo, &[(1, 80, 20)]),
                "No request succeeded. 20 of 20 requests failed, most often with http_429.",
            ),
        ] {
            assert_eq!(answer, expected);
        }
    }
}

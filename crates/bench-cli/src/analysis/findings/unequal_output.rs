//! `unequal-output`: two sides of a comparison gave answers of different lengths.

use serde_json::json;

use super::scope::{finished, numbers};
use super::{Finding, Severity};

use crate::analysis::run::{Run, Step};
use crate::analysis::stats::mean;
use crate::data::text::figure;

const LEAST_RATIO: f64 = 1.2;
/// Sampled answers vary, so the difference must be this many standard errors.
const CERTAINTY: f64 = 4.0;

/// A step's answers, in tokens and in characters: mean, and variance of the mean.
struct Side<'a> {
    step: &'a Step,
    tokens: Option<(f64, f64)>,
    chars: Option<(f64, f64)>,
}

struct Difference<'a> {
    long: &'a Step,
    short: &'a Step,
    more: f64,
    fewer: f64,
    unit: &'static str,
}

pub fn find(run: &Run) -> Option<Finding> {
    let mut points: Vec<Vec<Side>> = Vec::new();
    for step in run.steps.iter().filter(|step| step.summary.requests.ok >= 4) {
        let is_same =
            |other: &Step| (&other.plan.workload, &other.plan.load) == (&step.plan.workload, &step.plan.load);
        match points.iter_mut().find(|point| is_same(point[0].step)) {
            Some(point) => point.push(Side::of(step)),
            None => points.push(vec![Side::of(step)]),
        }
    }
    let side = |side: &Side| (side.step.plan.target, side.step.plan.mode);
    points.retain(|point| point.iter().any(|other| side(other) != side(&point[0])));
    let pairs =
        points.iter().flat_map(|point| point.iter().flat_map(move |a| point.iter().map(move |b| (a, b))));
    let unequal: Vec<Difference> = pairs
        .filter(|(a, b)| side(a) != side(b))
        .filter_map(|(long, short)| Difference::between(long, short))
        .collect();
    // Two sides in one mode make the plainest example.
    let rank = |pair: &&Difference| {
        (pair.long.plan.mode == pair.short.plan.mode, (100.0 * pair.more / pair.fewer) as u64)
    };
    let &Difference { long, short, more, fewer, unit } = unequal.iter().max_by_key(rank)?;
    let speed = |step: &Step, length: f64| figure(step.summary.requests_per_s.unwrap_or(0.0) * length);
    Some(Finding {
        code: "unequal-output",
        severity: Severity::Warning,
        message: format!(
            "Answers averaged {more:.0} {unit} at {} and {fewer:.0} at {} ({:.1}x). Requests a second and E2E \
             therefore compare unequal work; in {unit} a second the two made {} and {}. The sides most likely \
             differ in their default sampling, or in honouring ignore_eos.",
            name(run, long),
            name(run, short),
            more / fewer,
            speed(long, more),
            speed(short, fewer)
        ),
        evidence: json!({"ratio": more / fewer, "lengths": [more, fewer], "unit": unit}),
        advice:
            "Send both the same sampling (--temperature 0) and leave out --allow-eos; until then compare \
                 per token."
                .into(),
        steps: numbers(unequal.iter().flat_map(|pair| [&pair.long, &pair.short])),
    })
}

fn name(run: &Run, step: &Step) -> String {
    let is_ambiguous = step.plan.label.is_none() && run.plan().targets.len() > 1;
    format!(
        "{}{}",
        if is_ambiguous { format!("#{}, ", step.summary.step) } else { String::new() },
        step.plan.title()
    )
}

impl<'a> Difference<'a> {
    fn between(long: &Side<'a>, short: &Side<'a>) -> Option<Self> {
        let by_tokens = long.tokens.zip(short.tokens).map(|lengths| (lengths, "tokens"));
        let by_chars = long.chars.zip(short.chars).map(|lengths| (lengths, "characters"));
        let (((more, variance), (fewer, other_variance)), unit) = by_tokens.or(by_chars)?;
        (more >= LEAST_RATIO * fewer && more - fewer >= CERTAINTY * (variance + other_variance).sqrt())
            .then_some(Self { long: long.step, short: short.step, more, fewer, unit })
    }
}

impl<'a> Side<'a> {
    fn of(step: &'a Step) -> Self {
        let spread = |lengths: Vec<f64>| {
            let average = mean(lengths.iter().copied()).filter(|average| *average > 0.0)?;
            Some((
                average,
                mean(lengths.iter().map(|length| (length - average).powi(2)))? / lengths.len() as f64,
            ))
        };
        let is_counted = step.summary.counts_tokens();
        let tokens = finished(step).filter_map(|record| record.output_tokens.map(f64::from));
        Self {
            step,
            tokens: spread(tokens.collect()).filter(|_| is_counted),
            chars: spread(finished(step).map(|record| record.output_chars as f64).collect()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;
    use crate::data::plan::StepPlan;
    use crate::data::record::Record;

    fn two_targets(lengths: [[u64; 4]; 2]) -> Run {
        let step = |target: usize| {
            let answer =
                |tokens| Record { asked_output_tokens: 90, ..request(0, 100, (1..=tokens).map(|t| 10 * t)) };
            (StepPlan { target, ..closed(4, 100, 90) }, lengths[target].map(answer).to_vec())
        };
        let mut run = Run::of(vec![step(0), step(1)]);
        run.header.plan.targets.push(Default::default());
        run
    }

    #[test]
    fn a_threefold_difference_is_one_finding_and_chance_is_none() {
        insta::assert_snapshot!(wording(&two_targets([[90; 4], [28, 30, 30, 32]])));
        assert!(!codes(&two_targets([[90, 20, 90, 40], [10, 90, 20, 30]])).contains(&"unequal-output"));
    }
}

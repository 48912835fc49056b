//! `unequal-output`: two sides of a comparison gave answers of different lengths.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Severity};
use crate::analysis::judge::differ_beyond_chance;
use crate::analysis::point::Point;
use crate::analysis::run::Run;
use crate::analysis::stats::{Moments, mean};
use crate::data::text::figure;

/// The answers of two sides that were asked the same.
pub struct AnswerLengths {
    sides: [Side; 2],
    pub in_tokens: bool,
}

struct Side {
    name: String,
    lengths: Moments,
    mean: f64,
    requests_per_s: f64,
    steps: Vec<usize>,
}

impl AnswerLengths {
    /// Each side has a name and its points. Absent unless both have answers.
    pub fn of(sides: [(String, &[Point]); 2]) -> Option<Self> {
        let in_tokens = sides.iter().flat_map(|(_, points)| *points).all(Point::counts_tokens);
        let [first, second] = sides.map(|(name, points)| {
            let lengths: Moments =
                points.iter().map(|point| point.answer_lengths(in_tokens)).collect::<Vec<_>>().iter().sum();
            let rates =
                points.iter().flat_map(|point| &point.steps).filter_map(|step| step.summary.requests_per_s);
            let steps = points.iter().flat_map(Point::step_numbers).collect();
            Some(Side {
                name,
                lengths,
                mean: lengths.mean().filter(|mean| *mean > 0.0)?,
                requests_per_s: mean(rates)?,
                steps,
            })
        });
        Some(Self { sides: [first?, second?], in_tokens })
    }

    pub fn means(&self) -> [f64; 2] {
        self.sides.each_ref().map(|side| side.mean)
    }

    /// The longer side, and the shorter.
    fn by_length(&self) -> [&Side; 2] {
        let [first, second] = &self.sides;
        if first.mean >= second.mean { [first, second] } else { [second, first] }
    }

    fn ratio(&self) -> f64 {
        let [long, short] = self.by_length();
        long.mean / short.mean
    }

    fn differ_beyond_chance(&self) -> bool {
        let [long, short] = self.by_length();
        differ_beyond_chance(short.lengths, long.lengths)
    }

    pub fn details(&self, steps: Vec<usize>) -> Details {
        let ([long, short], unit) = (self.by_length(), if self.in_tokens { "tokens" } else { "characters" });
        let speed = |side: &Side| figure(side.requests_per_s * side.mean);
        Details {
            severity: Severity::Warning,
            message: format!(
                "Answers averaged {:.0} {unit} at {} and {:.0} at {} ({:.1}x). Requests a second and E2E \
                 therefore compare unequal work; in {unit} a second the two made {} and {}. The sides most likely \
                 differ in their default sampling, or in honouring ignore_eos.",
                long.mean,
                long.name,
                short.mean,
                short.name,
                self.ratio(),
                speed(long),
                speed(short)
            ),
            evidence: json!({"ratio": self.ratio(), "lengths": [long.mean, short.mean], "unit": unit}),
            advice: "Send both the same sampling (--temperature 0) and leave out --allow-eos; until then compare per token.".into(),
            steps,
        }
    }
}

pub fn judge(run: &Run) -> Vec<Details> {
    let mut points = Point::all(run);
    points.retain(|point| !point.steps.is_empty());
    let mut unequal = Vec::new();
    for (place, a) in points.iter().enumerate() {
        let is_other_side = |b: &&Point| {
            (a.plan.target, a.plan.mode) != (b.plan.target, b.plan.mode)
                && (&a.plan.workload, &a.plan.load) == (&b.plan.workload, &b.plan.load)
        };
        for b in points[place + 1..].iter().filter(is_other_side) {
            let lengths =
                AnswerLengths::of([a, b].map(|point| (name(run, point), std::slice::from_ref(point))));
            unequal.extend(
                lengths
                    .filter(AnswerLengths::differ_beyond_chance)
                    .map(|lengths| (a.plan.mode == b.plan.mode, lengths)),
            );
        }
    }
    let mut steps: Vec<usize> =
        unequal.iter().flat_map(|(_, lengths)| &lengths.sides).flat_map(|side| side.steps.clone()).collect();
    steps.sort_unstable();
    steps.dedup();
    // Two sides in one mode make the plainest example.
    let plainest =
        unequal.iter().max_by_key(|(is_one_mode, lengths)| (*is_one_mode, (100.0 * lengths.ratio()) as u64));
    plainest.map(|(_, lengths)| lengths.details(steps)).into_iter().collect()
}

fn name(run: &Run, point: &Point) -> String {
    match point.steps.first().filter(|_| point.plan.label.is_none() && run.plan().targets.len() > 1) {
        Some(first) => format!("#{}, {}", first.summary.step, point.title()),
        None => point.title(),
    }
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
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

//! `unequal-output`: two sides of a comparison gave answers of different lengths.

use crate::analysis::findings::prelude::*;
use crate::analysis::{judge::differ_beyond_chance, point::Point};

rule!("unequal-output", WholeRun(judge));

/// The answers of two sides that were asked the same.
pub struct AnswerLengths<'a> {
    /// The longer first.
    sides: [Side<'a>; 2],
    /// In the order in which the sides were given.
    pub means: [f64; 2],
    pub in_tokens: bool,
    ratio: f64,
}

struct Side<'a> {
    name: String,
    lengths: Moments,
    mean: f64,
    steps: Vec<&'a Step>,
}

impl<'a> AnswerLengths<'a> {
    /// Each side has a name and its points. Absent unless both have answers.
    pub fn of(sides: [(String, &[Point<'a>]); 2]) -> Option<Self> {
        let in_tokens = sides.iter().flat_map(|(_, points)| *points).all(Point::counts_tokens);
        let [first, second] = sides.map(|(name, all)| {
            let lengths: Moments =
                all.iter().map(|it| it.answer_lengths(in_tokens)).collect_vec().iter().sum();
            let steps = all.iter().flat_map(|point| point.steps.clone()).collect();
            Some(Side { name, lengths, mean: lengths.mean().filter(|mean| *mean > 0.0)?, steps })
        });
        let (first, second) = (first?, second?);
        let means = [first.mean, second.mean];
        let sides = if means[1] > means[0] { [second, first] } else { [first, second] };
        Some(Self { ratio: sides[0].mean / sides[1].mean, sides, means, in_tokens })
    }

    pub fn finding(&self, steps: &[&Step]) -> Finding {
        let (sides, ratio) = (self.sides.each_ref(), self.ratio);
        let unit = if self.in_tokens { "tokens" } else { "characters" };
        let [longer, shorter] = sides.map(|side| format!("{:.0} {unit} at {}", side.mean, side.name));
        let rate = |side: &Side| mean(side.steps.each(|step| step.requests_per_s)).unwrap_or(0.0) * side.mean;
        let [fast, slow] = sides.map(rate).map(figure);
        let message = format!(
            "Answers averaged {longer} and {shorter} ({ratio:.1}x). Requests a second and E2E therefore compare \
             unequal work; in {unit} a second the two made {fast} and {slow}. The sides most likely differ in their \
             default sampling, or in honouring ignore_eos."
        );
        let advice = "Send both the same sampling (--temperature 0) and leave out --allow-eos; until then compare per token.";
        let evidence = json!({"ratio": ratio, "lengths": sides.map(|side| side.mean), "unit": unit});
        Finding { code: RULE.code, ..Finding::new(message, advice, evidence, steps) }
    }
}

fn judge(run: &Run) -> Vec<Finding> {
    let name = |point: &Point| match (point.steps.first(), &point.plan.label, run.plan().targets.len()) {
        (Some(first), None, 2..) => format!("#{}, {}", first.number(), point.title()),
        _ => point.title(),
    };
    let points = Point::all(run);
    let unequal = points.iter().array_combinations().filter_map(|[a, b]| {
        let is_same_load = (&a.plan.workload, &a.plan.load) == (&b.plan.workload, &b.plan.load);
        (is_same_load && (a.plan.target, a.plan.mode) != (b.plan.target, b.plan.mode)).then_some(())?;
        let own = AnswerLengths::of([a, b].map(|point| (name(point), std::slice::from_ref(point))))?;
        let [long, short] = own.sides.each_ref().map(|side| side.lengths);
        differ_beyond_chance(short, long).then_some((a.plan.mode == b.plan.mode, own))
    });
    let unequal = unequal.collect_vec();
    let steps = unequal.iter().flat_map(|(_, own)| &own.sides).map(|side| side.steps.clone()).concat();
    // Two sides in one mode make the plainest example.
    let plainest = highest(unequal.iter().max_set_by_key(|one| one.0), |one| one.1.ratio);
    plainest.map(|(_, lengths)| lengths.finding(&steps)).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn two_targets(lengths: [[u64; 4]; 2]) -> Run {
        let answer = |last| Record { asked_output_tokens: 90, ..request(0, 100, (1..=last).map(|n| 10 * n)) };
        let step = |target| (StepPlan { target, ..closed(4, 100, 90) }, lengths[target].map(answer).to_vec());
        let mut run = Run::of(vec![step(0), step(1)]);
        run.header.plan.targets.push(Default::default());
        run
    }

    #[test]
    fn a_threefold_difference_is_one_finding_and_chance_is_none() {
        assert_snapshot!(wording(&two_targets([[90; 4], [28, 30, 30, 32]])));
        assert!(!codes(&two_targets([[90, 20, 90, 40], [10, 90, 20, 30]])).contains(&"unequal-output"));
    }
}

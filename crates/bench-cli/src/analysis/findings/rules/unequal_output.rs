//! `unequal-output`: two sides of a comparison gave answers of different lengths.

use crate::analysis::findings::prelude::*;
use crate::analysis::{judge::differ_beyond_chance, point::Point, stats::Moments};

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_run("unequal-output", judge);

/// The answers of two sides that were asked the same.
pub struct AnswerLengths<'a> {
    sides: [Side<'a>; 2],
    pub in_tokens: bool,
}

struct Side<'a> {
    name: String,
    lengths: Moments,
    mean: f64,
    requests_per_s: f64,
    steps: Vec<&'a Step>,
}

impl<'a> AnswerLengths<'a> {
    /// Each side has a name and its points. Absent unless both have answers.
    pub fn of(sides: [(String, &[Point<'a>]); 2]) -> Option<Self> {
        let in_tokens = sides.iter().flat_map(|(_, points)| *points).all(Point::counts_tokens);
        let [first, second] = sides.map(|(name, points)| {
            let lengths: Moments =
                points.iter().map(|point| point.answer_lengths(in_tokens)).collect_vec().iter().sum();
            let steps = points.iter().flat_map(|point| point.steps.iter().copied()).collect_vec();
            let requests_per_s = mean(steps.iter().filter_map(|step| step.summary.requests_per_s))?;
            Some(Side {
                name,
                lengths,
                mean: lengths.mean().filter(|mean| *mean > 0.0)?,
                requests_per_s,
                steps,
            })
        });
        Some(Self { sides: [first?, second?], in_tokens })
    }

    pub fn means(&self) -> [f64; 2] {
        self.sides.each_ref().map(|side| side.mean)
    }

    /// The longer side, the shorter, and the ratio of their lengths.
    fn by_length(&self) -> (&Side<'a>, &Side<'a>, f64) {
        let [first, second] = &self.sides;
        let (long, short) = if first.mean >= second.mean { (first, second) } else { (second, first) };
        (long, short, long.mean / short.mean)
    }

    pub fn finding(&self, steps: &[&Step]) -> Finding {
        let ((long, short, ratio), unit) =
            (self.by_length(), if self.in_tokens { "tokens" } else { "characters" });
        let [longer, shorter] = [long, short].map(|side| format!("{:.0} {unit} at {}", side.mean, side.name));
        let [fast, slow] = [long, short].map(|side| figure(side.requests_per_s * side.mean));
        let message = format!(
            "Answers averaged {longer} and {shorter} ({ratio:.1}x). Requests a second and E2E therefore compare \
             unequal work; in {unit} a second the two made {fast} and {slow}. The sides most likely differ in their \
             default sampling, or in honouring ignore_eos."
        );
        let advice = "Send both the same sampling (--temperature 0) and leave out --allow-eos; until then compare per token.";
        let evidence = json!({"ratio": ratio, "lengths": [long.mean, short.mean], "unit": unit});
        Finding { code: RULE.code, ..Finding::new(message, advice, evidence, steps) }
    }
}

fn judge(run: &Run) -> Vec<Finding> {
    let name = |point: &Point| match point
        .steps
        .first()
        .filter(|_| point.plan.label.is_none() && run.plan().targets.len() > 1)
    {
        Some(first) => format!("#{}, {}", first.summary.step, point.title()),
        None => point.title(),
    };
    let (points, mut unequal) = (Point::all(run), Vec::new());
    for (a, b) in points.iter().tuple_combinations() {
        let are_sides = (a.plan.target, a.plan.mode) != (b.plan.target, b.plan.mode)
            && (&a.plan.workload, &a.plan.load) == (&b.plan.workload, &b.plan.load);
        let lengths = are_sides
            .then(|| AnswerLengths::of([a, b].map(|point| (name(point), std::slice::from_ref(point)))));
        let lengths = lengths
            .flatten()
            .filter(|own| differ_beyond_chance(own.by_length().1.lengths, own.by_length().0.lengths));
        unequal.extend(lengths.map(|lengths| (a.plan.mode == b.plan.mode, lengths)));
    }
    let steps = unequal
        .iter()
        .flat_map(|(_, lengths)| &lengths.sides)
        .flat_map(|side| side.steps.clone())
        .collect_vec();
    // Two sides in one mode make the plainest example.
    let plainest =
        unequal.iter().max_by(|a, b| a.0.cmp(&b.0).then(a.1.by_length().2.total_cmp(&b.1.by_length().2)));
    plainest.map(|(_, lengths)| lengths.finding(&steps)).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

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

//! The two sides of a comparison at one load.

use crate::analysis::findings::rules::unequal_output::AnswerLengths;
use crate::analysis::point::Point;

/// The share by which mean answer lengths may differ before a gate compares per token.
const EQUAL_LENGTHS: f64 = 0.05;

/// One point of the candidate, with the same point of each baseline.
pub struct Pair<'a> {
    pub title: String,
    pub baselines: Vec<Point<'a>>,
    pub candidate: Point<'a>,
}

impl Pair<'_> {
    pub fn counts_tokens(&self) -> bool {
        self.baselines.iter().chain([&self.candidate]).all(Point::counts_tokens)
    }

    /// The lengths of the two sides' answers, where they differ.
    pub fn unequal_output(&self) -> Option<AnswerLengths> {
        let name = |side: &str| format!("the {side}'s {}", self.title);
        let lengths = AnswerLengths::of([
            (name("baseline"), &self.baselines),
            (name("candidate"), std::slice::from_ref(&self.candidate)),
        ])?;
        // Words vary in length, so characters differ more than tokens by chance.
        let tolerance = EQUAL_LENGTHS * if lengths.in_tokens { 1.0 } else { 3.0 };
        let [baseline, candidate] = lengths.means();
        ((candidate / baseline - 1.0).abs() > tolerance).then_some(lengths)
    }
}

//! The two sides of a comparison at one load.

use crate::analysis::findings::rules::unequal_output::AnswerLengths;
use crate::analysis::point::Point;
use crate::data::defect::Defect;

/// The share by which mean answer lengths may differ before a gate compares per token.
const EQUAL_LENGTHS: f64 = 0.05;

/// One point of the candidate, with the same point of each baseline.
pub struct Pair<'a> {
    pub title: String,
    pub baselines: Vec<Point<'a>>,
    pub candidate: Point<'a>,
    /// The work that each baseline did not do, and that the candidate did not.
    pub baseline_defects: Vec<Vec<Defect>>,
    pub candidate_defects: Vec<Defect>,
}

impl<'a> Pair<'a> {
    pub fn new(title: String, baselines: Vec<Point<'a>>, candidate: Point<'a>, allowed: &[String]) -> Self {
        let baseline_defects =
            baselines.iter().map(|baseline| baseline.broken_work_beside([&candidate], allowed)).collect();
        let candidate_defects = candidate.broken_work_beside(&baselines, allowed);
        Self { title, baselines, candidate, baseline_defects, candidate_defects }
    }

    /// The candidate's broken work that is a regression by itself: it harms users, and no baseline has it.
    pub fn new_defects(&self) -> impl Iterator<Item = &Defect> {
        let is_old = |new: &Defect| self.baseline_defects.iter().flatten().any(|old| old.kind == new.kind);
        (self.candidate_defects.iter())
            .filter(move |defect| defect.kind.fails() && !self.baselines.is_empty() && !is_old(defect))
    }

    /// Whether a baseline skipped work that the candidate did, and so may only seem faster.
    pub fn flatters_baseline(&self) -> bool {
        let is_shared = |old: &Defect| self.candidate_defects.iter().any(|new| new.kind == old.kind);
        !self.baseline_defects.iter().flatten().all(is_shared)
    }

    pub fn counts_tokens(&self) -> bool {
        self.baselines.iter().chain([&self.candidate]).all(Point::counts_tokens)
    }

    /// The lengths of the two sides' answers, where they differ.
    pub fn unequal_output(&self) -> Option<AnswerLengths<'_>> {
        let name = |side: &str| format!("the {side}'s {}", self.title);
        let lengths = AnswerLengths::of([
            (name("baseline"), &self.baselines),
            (name("candidate"), std::slice::from_ref(&self.candidate)),
        ])?;
        // Words vary in length, so characters differ more than tokens by chance.
        let tolerance = EQUAL_LENGTHS * if lengths.in_tokens { 1.0 } else { 3.0 };
        let [baseline, candidate] = lengths.means;
        ((candidate / baseline - 1.0).abs() > tolerance).then_some(lengths)
    }
}

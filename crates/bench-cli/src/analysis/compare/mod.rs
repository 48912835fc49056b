//! Comparisons and gates, computed from runs. `docs/gating.md` gives the method and its error rates.

mod check;
mod comparison;
mod estimate;
mod matching;
mod pair;
mod scale;
#[cfg(test)]
mod simulation;

pub use check::FigureCheck;
pub use comparison::{Comparison, Named, Terms};
pub use estimate::BOUND_RISK;

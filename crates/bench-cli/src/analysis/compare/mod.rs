//! Comparisons and gates, computed from runs. `docs/gating.md` gives the method and its error rates.

mod check;
mod comparison;
mod estimate;
mod matching;
mod pair;
mod ranking;
mod scale;
#[cfg(test)]
mod simulation;

pub use check::FigureCheck;
pub use comparison::{Comparison, Named, Terms};
pub use estimate::{BOUND_RISK, SHARED_MACHINE_NOISE, USUAL_NOISE, ratio_of_samples};
pub use ranking::{LoadRanking, Ranking, RankingTerms, Standing};

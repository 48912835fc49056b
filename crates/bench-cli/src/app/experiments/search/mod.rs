//! Finds the highest load that meets the SLOs. Short probes find the boundary, and longer steps confirm it.

mod bracket;
mod by_bracket;
mod by_model;
mod by_sessions;
mod run;
mod steps;
#[cfg(test)]
mod tests;
mod too_high;

pub use bracket::LoadKind;
pub use steps::Search;

//! A step's figures from its events, in one pass and in bounded memory.

mod accumulator;
mod classes;
mod client;
mod cross_check;
mod excerpts;
mod gpu;
mod histogram;
mod latencies;
mod moments;
mod over_time;
mod overlap;
mod reorder;
mod sample;
mod series;
mod server;
mod sessions;
mod shortfall;
mod slo;
mod steady;
mod step;
mod summary;
mod tally;
#[cfg(test)]
mod tests;
mod totals;
mod unfinished;
mod windows;
mod work;

pub use accumulator::StepAccumulator;
pub use classes::ClassSummary;
pub use cross_check::{Disagreement, HitSource, NOTABLE_UNPLANNED_SHARE, Subject};
pub use histogram::Histogram;
pub use latencies::{Distribution, Latencies, samples_of};
pub use moments::Moments;
pub use over_time::{Breach, WindowSummary};
pub use sample::Sample;
pub use series::{deviation, mean, median, peak_overlap, quantile, statistic_of};
pub use shortfall::Tokens;
pub use slo::{SloCheck, is_good};
pub use step::Step;
pub use summary::StepSummary;
pub use tally::Group;
pub use windows::Window;

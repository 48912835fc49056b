//! The three tests that rules apply to times: a contrast, a trend and a period. And the sizes that matter.

mod contrast;
mod period;
mod sizes;
mod trend;

pub use {contrast::Effect, period::Rhythm, sizes::*, trend::Trend};

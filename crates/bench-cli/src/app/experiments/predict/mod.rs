//! What a load that was never run would give: learns a model from some source, and plays the load through it.

mod capacity;
mod day;
mod predictor;
mod probe;
mod sources;
mod unmeasured;

pub use capacity::{long_run, unit_of_capacity};
pub use day::check_day;
pub use predictor::Predictor;
pub use probe::{Question, probe};
pub use sources::Learnt;

//! What a load that was never run would give: learns a model from some source, and plays the load through it.

mod capacity;
mod predictor;
mod probe;
mod sources;

pub use capacity::unit_of_capacity;
pub use predictor::Predictor;
pub use probe::probe;
pub use sources::Learnt;

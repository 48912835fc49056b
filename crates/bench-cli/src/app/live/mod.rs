//! What is shown while a step runs: a panel on a terminal, and in a log a line now and then.

mod progress;
mod status;
mod trend;

pub use progress::StepProgress;
pub use status::result_line;

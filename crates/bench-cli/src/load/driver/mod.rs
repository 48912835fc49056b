//! The one loop that sends load. It is handed a schedule, a workload, a transport and a clock; it writes no file
//! and computes no figure.

mod backoff;
mod drain;
mod drive;
mod exchange;
mod failure_streak;
mod limits;
mod poll_on_wake;
mod requests;
mod run;
mod sender;
mod step;
mod supply;
mod user;
mod watched;

pub use drive::Drive;
pub use exchange::Exchange;
pub use watched::watched;

//! Why a server in production was slow.
//!
//! A log and metrics are both a `source`. `stretch` finds the slow time and the calm around it, and `server` learns
//! the model from that calm. `changes` looks for what the server did differently, `shift` for what the traffic did,
//! and `weigh` names those whose `replay` gives the slowness back.

mod case;
mod changes;
mod explain;
mod models;
mod of_log;
mod of_metrics;
mod replay;
mod server;
mod shift;
mod source;
mod stretch;
mod weigh;
mod wording;

pub use explain::{Explained, explain};
pub use stretch::with_surroundings;

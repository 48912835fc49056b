//! What is watched beside the requests while a step runs.

pub mod gpu;
pub mod health;
pub mod lateness;
pub mod server_metrics;
pub mod stalls;

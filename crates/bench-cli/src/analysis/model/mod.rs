//! One model of the server: a continuous batch whose steps cost the sum of their work.
//!
//! `timeline` finds the steps in a run's chunks, `placement` puts the prompts in them, and the `fit_` files find the
//! costs, the scheduler's habits and the limits. `from_table` does the same for means alone. `engine` and `play`
//! send any traffic through the result.

mod agreement;
mod breakdown;
mod capacity;
mod engine;
mod explanation;
mod fit_costs;
mod fit_frontend;
mod fit_limits;
mod fit_scheduler;
mod fitted;
mod forecast;
mod from_records;
mod from_table;
mod hidden_replicas;
mod observed;
mod placement;
mod play;
mod reach;
mod regression;
mod server;
mod timeline;
mod traffic;

pub use breakdown::Parts;
pub use capacity::{RateLimit, rate_limit};
pub use explanation::Explanation;
pub use fitted::Model;
pub use forecast::{ranges, typical_server};
pub use from_records::from_records;
pub use from_table::{error_on_table, from_table};
pub use observed::Observed;
pub use play::{Detail, Served, play};
pub use reach::{Excess, Reach};
pub use server::Server;
pub use traffic::{Call, Session, Traffic};

//! One model of a deployment: routers over pools of workers, each a continuous batch with a cache of blocks, whose
//! steps cost the sum of their work.
//!
//! `stretch` gives a run's requests their workers and prefixes, `timeline` finds each worker's steps in their chunks,
//! `placement` puts the prompts in them, and the `fit_` files find the costs, habits and limits. `from_table` does the
//! same for means alone, and `from_timings` for a log or metrics. `play` sends any traffic through the result, by `pool`, `router`, `worker` and `cache`.

mod agreement;
mod autoscale;
mod breakdown;
mod cache;
mod capacity;
mod changed;
mod excerpt;
mod fit_cache;
mod fit_costs;
mod fit_drafts;
mod fit_frontend;
mod fit_limits;
mod fit_pool;
mod fit_routing;
mod fit_scheduler;
mod fitted;
mod forecast;
mod from_records;
mod from_table;
mod from_timings;
mod given;
mod hidden_workers;
mod interference;
mod job;
mod model_fit;
mod observed;
mod placement;
mod play;
#[cfg(test)]
mod play_tests;
mod pool;
mod prefix_tree;
mod reach;
mod regression;
mod replay;
mod router;
mod server;
mod stretch;
mod timeline;
mod traffic;
mod worker;

pub use agreement::{Misses, agreement};
pub use autoscale::Fleet;
pub use breakdown::Parts;
pub use cache::Segment;
pub use capacity::{LoadLimit, Unit, load_limit};
pub use changed::Changed;
pub use excerpt::TrafficExcerpt;
pub use fitted::Model;
pub use forecast::{ranges, typical_server};
pub use from_records::from_records;
pub use from_table::{error_on_table, from_table};
pub use from_timings::{TimedCosts, from_timings};
pub use interference::interference_in;
pub use model_fit::ModelFit;
pub use observed::Observed;
pub use play::{Detail, MOST_REQUESTS, Served, play};
pub use prefix_tree::PrefixTree;
pub use reach::{Excess, Reach};
pub use replay::{Replay, replay_step};
pub use server::{Pool, Server};
pub use stretch::Stretch;
pub use timeline::{Round, Stint, Timeline};
pub use traffic::{Call, Session, Traffic};

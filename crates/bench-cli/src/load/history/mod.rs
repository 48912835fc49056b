//! A deployment's metrics over time, from Prometheus or from watching its own pages. No request goes to a model.

mod prometheus;
mod selector;
mod series;
mod watch;

pub use prometheus::Prometheus;
pub use selector::Selector;
pub use watch::watch;

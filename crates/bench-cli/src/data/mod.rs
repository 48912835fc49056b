//! What is saved: units, metric names, the plan, records and the run folder. It knows no other layer.

pub mod api;
pub mod costs;
pub mod data_file;
pub mod event;
pub mod exit;
pub mod experiment;
pub mod folder;
pub mod gate;
pub mod gpu;
pub mod header;
pub mod measured_load;
pub mod metric;
mod mode;
pub mod model;
pub mod plan;
pub mod price;
pub mod ramp;
pub mod record;
pub mod secrets;
pub mod shape;
pub mod shard;
pub mod slo;
pub mod text;
pub mod timeline;
pub mod turns;
pub mod units;
pub mod verdict;

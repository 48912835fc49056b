//! From a plan to records: workloads, schedules, protocols, transports and the driver.

pub mod address;
mod answer_check;
pub mod api_keys;
pub mod clock;
pub mod constraints;
pub mod driver;
pub mod endpoint;
pub mod events;
pub mod history;
pub mod in_flight;
pub mod location;
pub mod markers;
pub mod media;
pub mod message;
pub mod monitors;
pub mod preflight;
pub mod process;
pub mod protocol;
pub mod read_batching;
pub mod results;
pub mod schedule;
mod schema;
pub mod target;
pub mod tokenizer;
mod tool_layouts;
pub mod transport;
pub mod workload;

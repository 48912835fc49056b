//! The flags and scenario files that describe a measurement, and how they become the planner's plain values.

mod bench_serve;
mod classes;
mod flags;
mod gate;
mod hints;
mod load;
mod measurement;
mod scenario;
mod settings;
mod shard;
mod target;
mod usage;
mod words;
mod workload;

pub use bench_serve::{BenchServeFlags, is_vllm_flag};
pub use flags::{FlagText, Flags};
pub use gate::GateFlags;
pub use hints::{BENCH_SERVE_ADVICE, setting_for};
pub use load::round_window;
pub use measurement::{Measurement, MeasurementFlags};
pub use scenario::Scenario;
pub use settings::{Settings, run_spec};
pub use target::headers;
pub use usage::error_message;
pub use words::{arguments, words};

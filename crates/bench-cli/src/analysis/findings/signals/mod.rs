//! Measurements that several rules share. None of them decides anything.

pub mod admission;
pub mod backlog;
pub mod batch;
pub mod climb;
pub mod clumps;
pub mod failures;
pub mod freezes;
pub mod groups;
pub mod injection;
mod knee;
pub mod pauses;
pub mod probes;
pub mod repeats;
pub mod serial;
pub mod speed;
pub mod stream;
pub mod wander;

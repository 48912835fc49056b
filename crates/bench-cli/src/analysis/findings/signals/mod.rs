//! Measurements that several rules share. None of them decides anything.

pub mod backlog;
pub mod batch;
pub mod clumps;
pub mod failures;
pub mod groups;
pub mod injection;
pub mod noise;
pub mod occupancy;
pub mod pauses;
pub mod probes;
pub mod repeats;
pub mod serial;
pub mod speed;
pub mod stream;

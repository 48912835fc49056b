//! Measurements that several rules share. None of them decides anything.

pub mod backlog;
pub mod clumps;
pub mod failures;
pub mod groups;
pub mod injection;
pub mod occupancy;
pub mod pauses;
pub mod repeats;
pub mod serial;
pub mod speed;
pub mod stream;

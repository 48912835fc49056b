//! Measurements that several rules share. None of them decides anything.

pub mod backlog;
pub mod climb;
pub mod clumps;
mod knee;
pub mod serial;

//! The measurements that choose each step from the last.

pub mod diagnose;
pub mod search;
pub mod selftest;

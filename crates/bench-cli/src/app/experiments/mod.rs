//! The measurements that choose each step from the last.

pub mod diagnose;
pub mod predict;
pub mod search;
pub mod selftest;
pub mod traffic;

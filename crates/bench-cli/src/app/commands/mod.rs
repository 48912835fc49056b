//! The commands, one a file.

mod ab;
mod ab_test;
mod bench;
mod bisect;
mod command_line;
mod compare;
mod diagnose;
mod explain;
mod history;
mod in_turn;
mod manual;
mod measure;
mod merge;
mod predict;
mod publish;
mod report;
mod run;
mod saved;
mod search;
mod selftest;
mod serve;
mod surface;
mod sweep;
mod tune;

pub use command_line::{execute, parse};

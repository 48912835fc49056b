//! The production `diagnose` against simulated servers.

mod case;
mod faults;
mod table;

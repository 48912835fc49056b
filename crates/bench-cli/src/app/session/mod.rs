//! A run in progress: measures steps one after another, and saves as it goes.

mod phases;
mod saver;
mod saving;
mod state;
mod steps;

pub use state::Session;

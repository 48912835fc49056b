//! `llmbench tune`: the best of a grid of server settings.

mod command;
mod grid;
mod guide;
mod trials;

pub use command::Tune;

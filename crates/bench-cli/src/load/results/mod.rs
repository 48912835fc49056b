//! What other tools measured: the result files of `vllm bench serve`, and tables of means.

mod measured;
mod read;
mod table;
mod vllm;

pub use measured::Measured;
pub use read::{import, read};

//! A `vllm bench serve` line, with vLLM's defaults. The flags are those of vLLM 0.35, and `sonnet`'s from before.

mod dataset;
mod flags;
mod spelling;
#[cfg(test)]
mod tests;
mod translate;
mod unsupported;

pub use flags::BenchServeFlags;
pub use spelling::{is_vllm_flag, normalize};

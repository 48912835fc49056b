//! The arithmetic of a Llama-family forward pass, one folder an operation.
//!
//! This crate knows nothing of models, requests or files. On a CPU the result for a token depends only on
//! that token's own inputs: never on the batch around it, the thread count or where its cache cells lie.
//!
//! Shapes that do not fit together are a bug in the caller and panic.

mod argmax;
mod attention;
mod cpu;
pub mod cuda;
mod embedding;
mod layout;
mod math;
mod matmul;
mod matrix;
mod memory;
mod pool;
mod prefetch;
mod rms_norm;
mod rope;
mod sample;
#[cfg(target_arch = "x86_64")]
mod simd;
mod swiglu;
#[cfg(test)]
mod testing;
mod time_slice;

pub use attention::{Heads, KvCache};
pub use cpu::{Cpu, Isa};
pub use layout::{BatchLayout, Output, PAGE_CELLS, Sequence};
pub use matmul::{Activations, MAX_COLUMNS, PackedMatrix, Write};
pub use matrix::{Format, Matrix};
pub use memory::Arena;
pub use rope::{HeadTransform, Rotations};
pub use sample::Draw;
pub use time_slice::request_long_time_slices;

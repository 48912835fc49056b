//! Products in 16-bit integers, for Q8_0 and for floats.
//!
//! Every row of weights and of activations is scaled to a Euclidean length just under 2^15.5 and rounded. By
//! Cauchy-Schwarz their dot product then fits 32 bits, so it needs no rescaling on the way, whatever the
//! length. That has three effects: a vector multiplies twice as many pairs a cycle as in f32; the rounding error
//! is about that of f16; and the sums are exact, so that no tiling or batch can change a result.

pub mod layout;
pub mod plain;
#[cfg(target_arch = "x86_64")]
pub mod simd;

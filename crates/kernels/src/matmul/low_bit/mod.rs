//! Products in bytes, for weights of four to six bits.
//!
//! Activations are rounded to bytes, with a scale for each run of 32. A group's dot product is exact, and the groups
//! are added in f32 in the order of their columns by every variant, so that no tiling or batch can change a result.

pub mod input;
pub mod layout;
pub mod plain;
#[cfg(target_arch = "x86_64")]
pub mod simd;

//! Scales rows to the length at which any two have a dot product within 32 bits.

use crate::math::{ROUNDER, sum_of_squares};

/// The longest row. Rounding adds at most the root of this to a row's length.
pub const MAX_COLUMNS: usize = 1 << 16;
/// Leaves room for that rounding below 46,340, the root of `i32::MAX`.
const ROW_LENGTH: f32 = 46_000.0;
const LARGEST_WORD: f32 = 32_640.0;

/// What to multiply `values` by, so that they have the standard length and `peak` still fits a word.
#[inline(always)]
pub(super) fn gain(values: &[f32], peak: f32) -> f32 {
    let length = sum_of_squares(values).sqrt();
    match length {
        _ if !length.is_finite() => f32::NAN,
        // Squares this small have lost their precision. The row rounds to zero.
        ..1e-15 => 1.0,
        _ => (ROW_LENGTH / length).min(LARGEST_WORD / peak),
    }
}

#[inline(always)]
pub(super) fn round(value: f32) -> i16 {
    (value + ROUNDER).to_bits() as i16
}

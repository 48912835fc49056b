//! The product of one panel in plain Rust. It gives the same bits as every other variant.

use std::ops::Range;

use super::layout::{PANEL_ROWS, Panel, wide_index};
use crate::matmul::activations::Activations;
use crate::pool::Scratch;

pub fn multiply(
    panel: &Panel<'_>,
    input: &Activations,
    tokens: Range<usize>,
    scratch: &mut Scratch,
    finish: impl Fn(usize, &[i32; PANEL_ROWS]),
) {
    let columns = input.columns();
    let words = if panel.is_q8 {
        let wide = scratch.take(columns * PANEL_ROWS);
        for column in 0..columns {
            (0..PANEL_ROWS).for_each(|row| wide[wide_index(row, column)] = panel.weight(row, column));
        }
        wide
    } else {
        panel.words
    };
    for token in tokens {
        let mut sums = [0i32; 2 * PANEL_ROWS];
        let pairs = input.words_from(token).as_chunks::<2>().0;
        for (weights, pair) in words.as_chunks::<{ 2 * PANEL_ROWS }>().0.iter().zip(pairs) {
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = sum.wrapping_add(i32::from(weights[index]) * i32::from(pair[index % 2]));
            }
        }
        finish(token, &std::array::from_fn(|row| sums[2 * row].wrapping_add(sums[2 * row + 1])));
    }
}

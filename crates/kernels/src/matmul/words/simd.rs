//! Products in vectors: tiles for a batch, which arithmetic bounds, and streams for a few tokens, which memory
//! bounds. A vector holds a pair of columns of a panel's rows.

use std::ops::Range;

use bytemuck::{cast, cast_slice};

use super::layout::{PANEL_ROWS, Panel, Q8_BLOCK_WORDS};
use crate::matmul::activations::Activations;
use crate::matrix::Q8_BLOCK;
use crate::pool::Scratch;
use crate::prefetch::{Lookahead, STREAMS, prefetch_stream};
use crate::simd::Simd;

/// The most tokens that [`stream`] takes.
pub const STREAMING_TOKENS: usize = 4;
/// A tile takes this many pairs of columns between two turns of its loop.
const TURN_PAIRS: usize = 4;

/// With AVX2, six sums, the weights and an input fill the registers. With AVX-512, more rows of input than the
/// first-level cache has ways would evict each other wherever a row is a multiple of 4 KiB.
const fn tile_tokens<S: Simd>() -> usize {
    if S::IS_WIDE { 8 } else { 6 }
}

/// Multiplies one panel by a batch, and calls `finish` with each token's sums.
#[inline(always)]
pub fn multiply<S: Simd>(
    simd: S,
    panel: &Panel<'_>,
    input: &Activations,
    tokens: Range<usize>,
    scratch: &mut Scratch,
    finish: impl Fn(usize, &[i32; PANEL_ROWS]),
) {
    let (columns, tiles) = (input.columns(), tokens.len().div_ceil(tile_tokens::<S>()));
    let pairs = if panel.is_q8 {
        widen(simd, panel.words, scratch.take(columns / 2))
    } else {
        cast_slice(panel.words)
    };
    let ahead = &mut Lookahead::after(panel.words, tiles * pairs.len() / 2);
    let mut first = tokens.start;
    for tiles_left in (1..=tiles).rev() {
        let (count, inputs) = ((tokens.end - first).div_ceil(tiles_left), input.words_from(first));
        let sums: &[S::Integers] = match count {
            1 => &tile::<S, 1>(simd, pairs, inputs, ahead),
            2 => &tile::<S, 2>(simd, pairs, inputs, ahead),
            3 => &tile::<S, 3>(simd, pairs, inputs, ahead),
            4 => &tile::<S, 4>(simd, pairs, inputs, ahead),
            5 => &tile::<S, 5>(simd, pairs, inputs, ahead),
            7 if S::IS_WIDE => &tile::<S, 7>(simd, pairs, inputs, ahead),
            8 if S::IS_WIDE => &tile::<S, 8>(simd, pairs, inputs, ahead),
            _ => &tile::<S, 6>(simd, pairs, inputs, ahead),
        };
        for (token, &sums) in (first..).zip(sums) {
            finish(token, &cast(sums));
        }
        first += count;
    }
}

#[inline(always)]
fn tile<S: Simd, const T: usize>(
    simd: S,
    pairs: &[S::Integers],
    inputs: &[i16],
    ahead: &mut Lookahead,
) -> [S::Integers; T] {
    simd.run(
        #[inline(always)]
        || {
            let columns = 2 * pairs.len();
            assert!(inputs.len() >= T * columns);
            let (mut sums, mut next, mut inputs) = ([simd.integers(0); T], *ahead, inputs.as_ptr());
            let (turns, rest) = pairs.as_chunks::<TURN_PAIRS>();
            for turn in turns {
                for (pair, &weights) in turn.iter().enumerate() {
                    if pair % 2 == 0 {
                        next.advance();
                    }
                    // SAFETY: `inputs` is at the turn's first column, and by the assertion there are `T` rows.
                    unsafe { accumulate(simd, &mut sums, weights, inputs.add(2 * pair), columns) };
                }
                inputs = inputs.wrapping_add(2 * TURN_PAIRS);
            }
            for (pair, &weights) in rest.iter().enumerate() {
                // SAFETY: likewise, for the columns after the last turn.
                unsafe { accumulate(simd, &mut sums, weights, inputs.add(2 * pair), columns) };
            }
            *ahead = next;
            sums
        },
    )
}

#[inline(always)]
fn widen<'a, S: Simd>(simd: S, words: &[i16], wide: &'a mut [S::Integers]) -> &'a [S::Integers] {
    for (block, out) in words.as_chunks().0.iter().zip(wide.as_chunks_mut::<{ Q8_BLOCK / 2 }>().0) {
        for_each_q8_pair(
            simd,
            block,
            #[inline(always)]
            |pair, weights| out[pair] = weights,
        );
    }
    wide
}

/// Multiplies up to [`STREAMS`] panels by every token in one pass, a block of columns from each in turn.
/// Calls `finish` with each panel's place in `panels`, each token and their sums.
#[inline(always)]
pub fn stream<S: Simd>(
    simd: S,
    panels: &[Panel<'_>],
    input: &Activations,
    finish: impl Fn(usize, usize, &[i32; PANEL_ROWS]),
) {
    match input.rows() {
        1 => stream_with::<S, 1>(simd, panels, input, finish),
        2 => stream_with::<S, 2>(simd, panels, input, finish),
        3 => stream_with::<S, 3>(simd, panels, input, finish),
        _ => stream_with::<S, STREAMING_TOKENS>(simd, panels, input, finish),
    }
}

#[inline(always)]
fn stream_with<S: Simd, const T: usize>(
    simd: S,
    panels: &[Panel<'_>],
    input: &Activations,
    finish: impl Fn(usize, usize, &[i32; PANEL_ROWS]),
) {
    let (columns, inputs) = (input.columns(), input.words_from(0));
    assert!(inputs.len() == T * columns && panels.len() <= STREAMS);
    let mut all_sums = [[simd.integers(0); T]; STREAMS];
    for first in (0..columns).step_by(Q8_BLOCK) {
        let (count, inputs) = (Q8_BLOCK.min(columns - first), inputs[first..].as_ptr());
        for (panel, stored) in panels.iter().zip(&mut all_sums) {
            let mut sums = *stored;
            if panel.is_q8 && count == Q8_BLOCK {
                let block = &panel.words.as_chunks().0[first / Q8_BLOCK];
                prefetch_stream(&block[..PANEL_ROWS]);
                for_each_q8_pair(
                    simd,
                    block,
                    #[inline(always)]
                    |pair, weights| {
                        // All of a block's lines at once would fill the core's queue of misses, and stop its arithmetic.
                        if pair % 2 == 1 {
                            prefetch_stream(&block[(pair + 1) * PANEL_ROWS..][..PANEL_ROWS]);
                        }
                        // SAFETY: the pair lies within these `count` columns, and there are `T` rows.
                        unsafe { accumulate(simd, &mut sums, weights, inputs.add(2 * pair), columns) }
                    },
                );
            } else {
                let words = &panel.words[first * PANEL_ROWS..][..count * PANEL_ROWS];
                for (pair, weights) in words.as_chunks::<{ 2 * PANEL_ROWS }>().0.iter().enumerate() {
                    prefetch_stream(weights);
                    // SAFETY: likewise.
                    unsafe { accumulate(simd, &mut sums, cast(*weights), inputs.add(2 * pair), columns) };
                }
            }
            *stored = sums;
        }
    }
    for (stream, sums) in all_sums[..panels.len()].iter().enumerate() {
        for (token, &sums) in sums.iter().enumerate() {
            finish(stream, token, &cast(sums));
        }
    }
}

/// Calls `each` with the index and the widened weights of every pair of columns in a block.
#[inline(always)]
fn for_each_q8_pair<S: Simd>(
    simd: S,
    block: &[i16; Q8_BLOCK_WORDS],
    mut each: impl FnMut(usize, S::Integers),
) {
    let vectors = block.as_chunks().0;
    let multipliers = simd.double_words(&vectors[0]);
    for (pair, bytes) in vectors[1..].iter().enumerate() {
        // With the byte at the top of a word, the rounded high product is byte * multiplier / 128.
        each(pair, simd.scale_words(simd.raise_bytes(bytes), multipliers));
    }
}

/// Adds one pair of columns to the sums of `T` tokens.
///
/// # Safety
/// Two words are readable at `inputs + token * columns` for every token below `T`.
#[inline(always)]
unsafe fn accumulate<S: Simd, const T: usize>(
    simd: S,
    sums: &mut [S::Integers; T],
    weights: S::Integers,
    inputs: *const i16,
    columns: usize,
) {
    for (token, sums) in sums.iter_mut().enumerate() {
        // SAFETY: readable by the caller's promise.
        let pair = simd.integers(unsafe { inputs.add(token * columns).cast::<i32>().read_unaligned() });
        *sums = simd.add_dot_words(*sums, weights, pair);
    }
}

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

/// Multiplies `P` panels that follow each other by a batch, so that each input that is loaded serves them all.
/// Calls `finish` with each panel's place in `panels`, each token and their sums.
#[inline(always)]
pub fn multiply<S: Simd, const P: usize>(
    simd: S,
    panels: &[Panel<'_>; P],
    input: &Activations,
    tokens: Range<usize>,
    scratch: &mut Scratch,
    finish: impl Fn(usize, usize, &[i32; PANEL_ROWS]),
) {
    let (len, tiles) = (input.columns() / 2, tokens.len().div_ceil(tile_tokens::<S>()));
    let mut pairs = [&[][..]; P];
    for ((pairs, panel), wide) in pairs.iter_mut().zip(panels).zip(scratch.take(P * len).chunks_mut(len)) {
        *pairs = if panel.is_q8 { widen(simd, panel.words, wide) } else { cast_slice(panel.words) };
    }
    let ahead = &mut Lookahead::after(panels[P - 1].words, tiles * len / 2);
    let mut first = tokens.start;
    for tiles_left in (1..=tiles).rev() {
        let (count, inputs) = ((tokens.end - first).div_ceil(tiles_left), input.words_from(first));
        let sums: &[[S::Integers; P]] = match count {
            1 => &tile::<S, P, 1>(simd, pairs, inputs, ahead),
            2 => &tile::<S, P, 2>(simd, pairs, inputs, ahead),
            3 => &tile::<S, P, 3>(simd, pairs, inputs, ahead),
            4 => &tile::<S, P, 4>(simd, pairs, inputs, ahead),
            5 => &tile::<S, P, 5>(simd, pairs, inputs, ahead),
            7 if S::IS_WIDE => &tile::<S, P, 7>(simd, pairs, inputs, ahead),
            8 if S::IS_WIDE => &tile::<S, P, 8>(simd, pairs, inputs, ahead),
            _ => &tile::<S, P, 6>(simd, pairs, inputs, ahead),
        };
        for (token, sums) in (first..).zip(sums) {
            for (panel, &sums) in sums.iter().enumerate() {
                finish(panel, token, &cast(sums));
            }
        }
        first += count;
    }
}

#[inline(always)]
fn tile<S: Simd, const P: usize, const T: usize>(
    simd: S,
    pairs: [&[S::Integers]; P],
    inputs: &[i16],
    ahead: &mut Lookahead,
) -> [[S::Integers; P]; T] {
    simd.run(
        #[inline(always)]
        || {
            let (len, columns) = (pairs[0].len(), 2 * pairs[0].len());
            assert!(inputs.len() >= T * columns && pairs.iter().all(|pairs| pairs.len() == len));
            let (mut sums, mut next, inputs) = ([[simd.integers(0); P]; T], *ahead, inputs.as_ptr());
            macro_rules! add_pair {
                ($pair:expr) => {{
                    let pair = $pair;
                    // SAFETY: `pair` is below `len`, and by the assertion there are that many, and `T` rows.
                    unsafe {
                        let weights = std::array::from_fn(|panel| *pairs[panel].get_unchecked(pair));
                        accumulate(simd, &mut sums, weights, inputs.add(2 * pair), columns);
                    }
                }};
            }
            for turn in 0..len / TURN_PAIRS {
                for pair in 0..TURN_PAIRS {
                    if pair % 2 == 0 {
                        (0..P).for_each(|_| next.advance());
                    }
                    add_pair!(turn * TURN_PAIRS + pair);
                }
            }
            for pair in len - len % TURN_PAIRS..len {
                add_pair!(pair);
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
    let mut all_sums = [[[simd.integers(0)]; T]; STREAMS];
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
                        unsafe { accumulate(simd, &mut sums, [weights], inputs.add(2 * pair), columns) }
                    },
                );
            } else {
                let words = &panel.words[first * PANEL_ROWS..][..count * PANEL_ROWS];
                for (pair, weights) in words.as_chunks::<{ 2 * PANEL_ROWS }>().0.iter().enumerate() {
                    prefetch_stream(weights);
                    // SAFETY: likewise.
                    unsafe { accumulate(simd, &mut sums, [cast(*weights)], inputs.add(2 * pair), columns) };
                }
            }
            *stored = sums;
        }
    }
    for (stream, sums) in all_sums[..panels.len()].iter().enumerate() {
        for (token, &[sums]) in sums.iter().enumerate() {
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

/// Adds one pair of columns of `P` panels to the sums of `T` tokens.
///
/// # Safety
/// Two words are readable at `inputs + token * columns` for every token below `T`.
#[inline(always)]
unsafe fn accumulate<S: Simd, const P: usize, const T: usize>(
    simd: S,
    sums: &mut [[S::Integers; P]; T],
    weights: [S::Integers; P],
    inputs: *const i16,
    columns: usize,
) {
    for (token, sums) in sums.iter_mut().enumerate() {
        // SAFETY: readable by the caller's promise.
        let pair = simd.integers(unsafe { inputs.add(token * columns).cast::<i32>().read_unaligned() });
        for (sums, weights) in sums.iter_mut().zip(weights) {
            *sums = simd.add_dot_words(*sums, weights, pair);
        }
    }
}

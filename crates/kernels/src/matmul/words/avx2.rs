//! Products with AVX2: tiles for a batch, which arithmetic bounds, and streams for a few tokens, which
//! memory bounds.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::Range;

use super::layout::{PANEL_ROWS, Panel, Q8_BLOCK_WORDS};
use crate::matmul::activations::Activations;
use crate::matrix::Q8_BLOCK;
use crate::pool::Scratch;
use crate::prefetch::{Lookahead, STREAMS, prefetch_stream};

/// Twelve sums, two vectors of weights, an input and a product fill the sixteen registers.
const TILE_TOKENS: usize = 6;
/// The most tokens that [`stream`] takes.
pub const STREAMING_TOKENS: usize = 4;

/// Rows 0 to 7 and rows 8 to 15.
type Rows = [__m256i; 2];

/// Multiplies one panel by a batch, and calls `finish` with each token's sums.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply(
    panel: &Panel<'_>,
    input: &Activations,
    tokens: Range<usize>,
    scratch: &mut Scratch,
    finish: impl Fn(usize, &[i32; PANEL_ROWS]),
) {
    let (columns, tiles) = (input.columns(), tokens.len().div_ceil(TILE_TOKENS));
    let finish = |first: usize, sums: &[Rows]| {
        (first..).zip(sums).for_each(|(token, sums)| finish(token, as_integers(sums)))
    };
    let words =
        if panel.is_q8 { widen(panel.words, scratch.take(columns * PANEL_ROWS)) } else { panel.words };
    let ahead = &mut Lookahead::after(panel.words, tiles * columns / 2);
    let mut first = tokens.start;
    for tiles_left in (1..=tiles).rev() {
        let (count, inputs) = ((tokens.end - first).div_ceil(tiles_left), input.words_from(first));
        match count {
            1 => finish(first, &tile::<1>(words, inputs, columns, ahead)),
            2 => finish(first, &tile::<2>(words, inputs, columns, ahead)),
            3 => finish(first, &tile::<3>(words, inputs, columns, ahead)),
            4 => finish(first, &tile::<4>(words, inputs, columns, ahead)),
            5 => finish(first, &tile::<5>(words, inputs, columns, ahead)),
            _ => finish(first, &tile::<6>(words, inputs, columns, ahead)),
        }
        first += count;
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn tile<const T: usize>(words: &[i16], inputs: &[i16], columns: usize, ahead: &mut Lookahead) -> [Rows; T] {
    assert!(words.len() == columns * PANEL_ROWS && inputs.len() >= T * columns);
    let mut sums = [[_mm256_setzero_si256(); 2]; T];
    let mut next = *ahead;
    for (pair, [low, high]) in words.as_chunks().0.as_chunks().0.iter().enumerate() {
        next.advance();
        // SAFETY: by the assertion, `2 * pair + 1` is a column and there are `T` rows of input.
        unsafe { accumulate(&mut sums, [load(low), load(high)], inputs.as_ptr().add(2 * pair), columns) };
    }
    *ahead = next;
    sums
}

#[target_feature(enable = "avx2")]
fn widen<'a>(words: &[i16], wide: &'a mut [i16]) -> &'a [i16] {
    let outputs = wide.as_chunks_mut::<{ 2 * PANEL_ROWS }>().0.as_chunks_mut::<{ Q8_BLOCK / 2 }>().0;
    for (block, out) in words.as_chunks().0.iter().zip(outputs) {
        for_each_q8_pair(block, |pair, weights| {
            // SAFETY: both types are 64 bytes in which every bit pattern is valid.
            out[pair] = unsafe { transmute::<Rows, [i16; 2 * PANEL_ROWS]>(weights) }
        });
    }
    wide
}

/// Multiplies up to [`STREAMS`] panels by every token in one pass, a block of columns from each in turn.
/// Calls `finish` with each panel's place in `panels`, each token and their sums.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn stream(panels: &[Panel<'_>], input: &Activations, finish: impl Fn(usize, usize, &[i32; PANEL_ROWS])) {
    match input.rows() {
        1 => stream_with::<1>(panels, input, finish),
        2 => stream_with::<2>(panels, input, finish),
        3 => stream_with::<3>(panels, input, finish),
        _ => stream_with::<STREAMING_TOKENS>(panels, input, finish),
    }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn stream_with<const T: usize>(
    panels: &[Panel<'_>],
    input: &Activations,
    finish: impl Fn(usize, usize, &[i32; PANEL_ROWS]),
) {
    let (columns, inputs) = (input.columns(), input.words_from(0));
    assert!(inputs.len() == T * columns && panels.len() <= STREAMS);
    let mut all_sums = [[[_mm256_setzero_si256(); 2]; T]; STREAMS];
    for first in (0..columns).step_by(Q8_BLOCK) {
        let count = Q8_BLOCK.min(columns - first);
        for (panel, stored) in panels.iter().zip(&mut all_sums) {
            let mut sums = *stored;
            // SAFETY: both branches pass only pairs within these `count` columns, and there are `T` rows.
            let mut add = |pair: usize, weights| unsafe {
                accumulate(&mut sums, weights, inputs.as_ptr().add(first + 2 * pair), columns)
            };
            if panel.is_q8 && count == Q8_BLOCK {
                let block = &panel.words.as_chunks().0[first / Q8_BLOCK];
                prefetch_stream(block);
                for_each_q8_pair(block, add);
            } else {
                let words = &panel.words[first * PANEL_ROWS..][..count * PANEL_ROWS];
                for (pair, [low, high]) in words.as_chunks().0.as_chunks().0.iter().enumerate() {
                    prefetch_stream(low);
                    add(pair, [load(low), load(high)]);
                }
            }
            *stored = sums;
        }
    }
    for (stream, sums) in all_sums[..panels.len()].iter().enumerate() {
        sums.iter().enumerate().for_each(|(token, sums)| finish(stream, token, as_integers(sums)));
    }
}

/// Calls `each` with the index and the widened weights of every pair of columns in a block.
#[inline]
#[target_feature(enable = "avx2")]
fn for_each_q8_pair(block: &[i16; Q8_BLOCK_WORDS], mut each: impl FnMut(usize, Rows)) {
    let vectors = block.as_chunks().0;
    let both = load(&vectors[0]);
    let low = _mm256_blend_epi16::<0xAA>(both, _mm256_slli_epi32::<16>(both));
    let high = _mm256_blend_epi16::<0x55>(both, _mm256_srli_epi32::<16>(both));
    for (pair, bytes) in vectors[1..].iter().enumerate() {
        // With the byte at the top of a word, the rounded high product is byte * multiplier / 128.
        let bytes = load(bytes);
        let low = _mm256_mulhrs_epi16(_mm256_slli_epi16::<8>(bytes), low);
        let high = _mm256_mulhrs_epi16(_mm256_and_si256(bytes, _mm256_set1_epi16(-256)), high);
        each(pair, [low, high]);
    }
}

/// Adds one pair of columns to the sums of `T` tokens.
///
/// # Safety
/// Two words are readable at `inputs + token * columns` for every token below `T`.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn accumulate<const T: usize>(
    sums: &mut [Rows; T],
    weights: Rows,
    inputs: *const i16,
    columns: usize,
) {
    for (token, sums) in sums.iter_mut().enumerate() {
        // SAFETY: readable by the caller's promise.
        let pair = _mm256_set1_epi32(unsafe { inputs.add(token * columns).cast::<i32>().read_unaligned() });
        sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(weights[0], pair));
        sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(weights[1], pair));
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(words: &[i16; PANEL_ROWS]) -> __m256i {
    // SAFETY: the array is 32 bytes long.
    unsafe { _mm256_loadu_si256(words.as_ptr().cast()) }
}

fn as_integers(sums: &Rows) -> &[i32; PANEL_ROWS] {
    // SAFETY: both types are 64 bytes in which every bit pattern is valid, and vectors are aligned more strictly.
    unsafe { &*std::ptr::from_ref(sums).cast() }
}

//! Products with AVX2. A batch unpacks a panel once for all its tiles; a few tokens unpack it in registers.
//!
//! A vector holds one step of eight rows. Its products add up in 16 bits for a whole group: they may wrap on the
//! way, but the offset that they start from brings the end within range.

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::{cast, cast_ref, pod_read_unaligned};

use super::input::{ByteActivations, Run, centre};
use super::layout::{
    MULTIPLE_PLANES, MULTIPLE_SPREAD, PLANE_BYTES, Panel, Piece, RUN_STEPS, STEP_COLUMNS, spread,
};
use crate::matmul::words::layout::PANEL_ROWS;
use crate::matrix::low_bit::{LowBit, RUN};
use crate::pool::Scratch;
use crate::prefetch::{Lookahead, STREAMS, prefetch_stream};

/// Ten sums, two vectors of weights, an input and a product leave two registers to spare.
const TILE_TOKENS: usize = 5;
/// The most tokens that [`stream`] takes.
pub const STREAMING_TOKENS: usize = 2;

/// Rows 0 to 7 and rows 8 to 15.
type Integers = [__m256i; 2];
type Floats = [__m256; 2];
/// A run's scales and least values, or the scales of its two groups.
type Factors = [Floats; 2];
/// A run's steps, and then the bits of its factors.
type Unpacked = [Integers; RUN_STEPS + 2];

/// The kernels for one [`LowBit`], whose fields are its parameters.
struct Kernel<const BITS: usize, const GROUPS: usize, const HAS_MIN: bool>;

macro_rules! for_kind {
    ($kind:expr, $($call:tt)*) => {
        match ($kind.bits, $kind.groups, $kind.has_min) {
            (4, 1, false) => Kernel::<4, 1, false>::$($call)*,
            (4, 1, true) => Kernel::<4, 1, true>::$($call)*,
            (5, 1, false) => Kernel::<5, 1, false>::$($call)*,
            (5, 1, true) => Kernel::<5, 1, true>::$($call)*,
            (4, ..) => Kernel::<4, 8, true>::$($call)*,
            (5, ..) => Kernel::<5, 8, true>::$($call)*,
            _ => Kernel::<6, 16, false>::$($call)*,
        }
    };
}

/// Repeats the body for each step of a run, as a constant. The compiler does not unroll a loop this long, and would
/// then look up every shift and mask.
macro_rules! for_each_step {
    ($step:ident, $body:block) => { for_each_step!($step, $body, 0 1 2 3 4 5 6 7) };
    ($step:ident, $body:block, $($value:literal)*) => {$({
        const $step: usize = $value;
        $body
    })*};
}

/// Where a run's weights come from.
enum Source<'a> {
    Planes(&'a [u8]),
    Unpacked(&'a Unpacked, &'a mut Lookahead),
}

/// Multiplies one panel by a batch, and calls `finish` with each token's sums.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply(
    panel: Panel<'_>,
    input: &ByteActivations,
    tokens: Range<usize>,
    scratch: &mut Scratch,
    finish: &dyn Fn(usize, &[f32; PANEL_ROWS]),
) {
    let runs = scratch.take(input.row(0).len());
    for_kind!(panel.kind, unpack(panel.bytes, runs));
    let tiles = tokens.len().div_ceil(TILE_TOKENS);
    let ahead = &mut Lookahead::after(panel.bytes, tiles * runs.len() * RUN_STEPS / 2);
    let mut first = tokens.start;
    for tiles_left in (1..=tiles).rev() {
        let count = (tokens.end - first).div_ceil(tiles_left);
        let sums: &[Floats] = match count {
            ..=3 => &for_kind!(panel.kind, tile::<3>(runs, input, first, count, ahead)),
            4 => &for_kind!(panel.kind, tile::<4>(runs, input, first, count, ahead)),
            _ => &for_kind!(panel.kind, tile::<TILE_TOKENS>(runs, input, first, count, ahead)),
        };
        (first..first + count).zip(sums).for_each(|(token, sums)| finish(token, cast_ref(sums)));
        first += count;
    }
}

/// Multiplies up to [`STREAMS`] panels of one kind by `tokens` tokens in one pass, a block from each in turn.
/// Calls `finish` with each panel's place in `panels`, each token and their sums.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn stream(
    panels: &[Panel<'_>],
    input: &ByteActivations,
    tokens: usize,
    finish: &dyn Fn(usize, usize, &[f32; PANEL_ROWS]),
) {
    match tokens {
        1 => for_kind!(panels[0].kind, stream::<1>(panels, input, finish)),
        _ => for_kind!(panels[0].kind, stream::<STREAMING_TOKENS>(panels, input, finish)),
    }
}

impl<const BITS: usize, const GROUPS: usize, const HAS_MIN: bool> Kernel<BITS, GROUPS, HAS_MIN> {
    const KIND: LowBit = LowBit { bits: BITS, groups: GROUPS, has_min: HAS_MIN };
    const BLOCK_BYTES: usize = PANEL_ROWS * Self::KIND.block_bytes();
    const HEADER_BYTES: usize = PANEL_ROWS * Self::KIND.header_bytes();
    const BLOCK_RUNS: usize = Self::KIND.block_columns() / RUN;
    const RUN_GROUPS: usize = GROUPS / Self::BLOCK_RUNS;

    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn unpack(panel: &[u8], runs: &mut [Unpacked]) {
        for (block, runs) in
            panel.chunks_exact(Self::BLOCK_BYTES).zip(runs.chunks_exact_mut(Self::BLOCK_RUNS))
        {
            let header = Self::header(block);
            for (index, run) in runs.iter_mut().enumerate() {
                let planes = &mut Source::Planes(Self::planes(block, index));
                for_each_step!(STEP, { run[STEP] = Self::weights::<STEP>(planes) });
                [run[RUN_STEPS], run[RUN_STEPS + 1]] = cast(Self::factors(&header, index));
            }
        }
    }

    /// Takes `count` tokens from `first` on, and repeats the last to fill the tile.
    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn tile<const T: usize>(
        runs: &[Unpacked],
        input: &ByteActivations,
        first: usize,
        count: usize,
        ahead: &mut Lookahead,
    ) -> [Floats; T] {
        let mut rows = [&[][..]; T];
        for (token, row) in rows.iter_mut().enumerate() {
            *row = &input.row(first + token.min(count - 1))[..runs.len()];
        }
        let (mut sums, mut next) = ([[_mm256_setzero_ps(); 2]; T], *ahead);
        for (index, run) in runs.iter().enumerate() {
            let factors = cast_ref::<_, Factors>(run.last_chunk::<2>().expect("a run ends in its factors"));
            Self::add_run(&mut sums, Source::Unpacked(run, &mut next), factors, &rows, index);
        }
        *ahead = next;
        sums
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn stream<const T: usize>(
        panels: &[Panel<'_>],
        input: &ByteActivations,
        finish: &dyn Fn(usize, usize, &[f32; PANEL_ROWS]),
    ) {
        let mut rows = [&[][..]; T];
        rows.iter_mut().enumerate().for_each(|(token, row)| *row = input.row(token));
        let mut all_sums = [[[_mm256_setzero_ps(); 2]; T]; STREAMS];
        for index in 0..rows[0].len() / Self::BLOCK_RUNS {
            for (panel, stored) in panels.iter().zip(&mut all_sums) {
                let (block, mut sums) =
                    (&panel.bytes[index * Self::BLOCK_BYTES..][..Self::BLOCK_BYTES], *stored);
                prefetch_stream(&block[..Self::HEADER_BYTES]);
                let header = Self::header(block);
                for run in 0..Self::BLOCK_RUNS {
                    let planes = Self::planes(block, run);
                    prefetch_stream(planes);
                    let (factors, run) = (Self::factors(&header, run), index * Self::BLOCK_RUNS + run);
                    Self::add_run(&mut sums, Source::Planes(planes), &factors, &rows, run);
                }
                *stored = sums;
            }
        }
        for (stream, sums) in all_sums[..panels.len()].iter().enumerate() {
            sums.iter().enumerate().for_each(|(token, sums)| finish(stream, token, cast_ref(sums)));
        }
    }

    /// Adds run `index` of each row to its sums.
    #[inline(always)]
    fn add_run<const T: usize>(
        sums: &mut [Floats; T],
        mut source: Source<'_>,
        factors: &Factors,
        rows: &[&[Run]; T],
        index: usize,
    ) {
        let (steps, mut runs) = (RUN_STEPS / Self::RUN_GROUPS, [&rows[0][index]; T]);
        runs.iter_mut().zip(rows).for_each(|(run, row)| *run = &row[index]);
        let mut dots = Self::start_group(&runs, 0);
        for_each_step!(STEP, {
            add_step(&mut dots, Self::weights::<STEP>(&mut source), &runs, STEP);
            if (STEP + 1).is_multiple_of(steps) {
                Self::end_group(sums, &dots, [&factors[STEP / steps], &factors[1]], &runs);
                if STEP + 1 < RUN_STEPS {
                    dots = Self::start_group(&runs, 1);
                }
            }
        });
    }

    #[inline(always)]
    fn weights<const STEP: usize>(source: &mut Source<'_>) -> Integers {
        match source {
            Source::Planes(planes) => gather(planes, const { spread(BITS, BITS)[STEP] }),
            Source::Unpacked(run, ahead) => {
                if STEP.is_multiple_of(2) {
                    ahead.advance();
                }
                run[STEP]
            }
        }
    }

    #[inline(always)]
    fn start_group<const T: usize>(runs: &[&Run; T], group: usize) -> [Integers; T] {
        // SAFETY: only functions that have the features lead here.
        unsafe {
            let mut dots = [[_mm256_setzero_si256(); 2]; T];
            for (dots, run) in dots.iter_mut().zip(runs) {
                *dots = [_mm256_set1_epi32(cast(run.offset(Self::KIND, group))); 2];
            }
            dots
        }
    }

    #[inline(always)]
    fn end_group<const T: usize>(
        sums: &mut [Floats; T],
        dots: &[Integers; T],
        [scales, mins]: [&Floats; 2],
        runs: &[&Run; T],
    ) {
        for (token, run) in runs.iter().enumerate() {
            for (half, sum) in sums[token].iter_mut().enumerate() {
                // SAFETY: only functions that have the features lead here.
                unsafe {
                    let dot = _mm256_cvtepi32_ps(_mm256_madd_epi16(dots[token][half], _mm256_set1_epi16(1)));
                    *sum = _mm256_fmadd_ps(dot, _mm256_mul_ps(scales[half], _mm256_set1_ps(run.scale)), *sum);
                    if HAS_MIN {
                        *sum = _mm256_fmadd_ps(mins[half], _mm256_set1_ps(run.total), *sum);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn planes(block: &[u8], run: usize) -> &[u8] {
        &block[Self::HEADER_BYTES + run * BITS * PLANE_BYTES..][..BITS * PLANE_BYTES]
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn header(block: &[u8]) -> Header<'_> {
        let halves = |field: usize| {
            let [low, high] = pod_read_unaligned(&block[2 * PANEL_ROWS * field..][..2 * PANEL_ROWS]);
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        };
        let multiples = &block[PANEL_ROWS * Self::KIND.halves_bytes()..Self::HEADER_BYTES];
        let mut gathered = [[_mm256_setzero_si256(); 2]; MULTIPLE_PLANES + 1];
        if GROUPS == 8 {
            for (out, pieces) in gathered.iter_mut().zip(MULTIPLE_SPREAD) {
                *out = gather(multiples, pieces);
            }
        }
        Header { halves: [halves(0), halves(usize::from(HAS_MIN))], multiples, gathered }
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn factors(header: &Header<'_>, run: usize) -> Factors {
        let mut factors = header.halves;
        for (field, factor) in factors.iter_mut().enumerate().filter(|_| GROUPS > 1) {
            for (half, factor) in factor.iter_mut().enumerate() {
                let multiple = if GROUPS == 8 {
                    // Moves byte `run % 4` of each lane to its bottom, and clears the others.
                    let places = _mm256_setr_epi32(0, 4, 8, 12, 0, 4, 8, 12);
                    let places = _mm256_add_epi32(places, _mm256_set1_epi32(run as i32 % 4 - 256));
                    _mm256_shuffle_epi8(header.gathered[2 * field + run / 4][half], places)
                } else {
                    let bytes = &header.multiples[(2 * run + field) * PANEL_ROWS + 8 * half..][..8];
                    _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(pod_read_unaligned(bytes)))
                };
                *factor = _mm256_mul_ps(*factor, _mm256_cvtepi32_ps(multiple));
            }
        }
        let shift = centre(Self::KIND) - Self::KIND.zero();
        if shift > 0 {
            let [scales, mins] = &mut factors;
            for (min, scale) in mins.iter_mut().zip(scales) {
                *min = _mm256_fmadd_ps(*scale, _mm256_set1_ps(shift.into()), *min);
            }
        }
        factors
    }
}

/// What the runs of a block share.
struct Header<'a> {
    /// The scale, and the minimum or else the scale again.
    halves: Factors,
    multiples: &'a [u8],
    /// Six-bit multiples as bytes.
    gathered: [Integers; MULTIPLE_PLANES + 1],
}

#[inline(always)]
fn add_step<const T: usize>(dots: &mut [Integers; T], weights: Integers, runs: &[&Run; T], step: usize) {
    for (dots, run) in dots.iter_mut().zip(runs) {
        // SAFETY: only functions that have the features lead here.
        unsafe {
            let values = _mm256_set1_epi32(cast(run.quants.as_chunks::<STEP_COLUMNS>().0[step]));
            dots[0] = in_order(_mm256_add_epi16(dots[0], _mm256_maddubs_epi16(weights[0], values)));
            dots[1] = in_order(_mm256_add_epi16(dots[1], _mm256_maddubs_epi16(weights[1], values)));
        }
    }
}

#[inline(always)]
fn gather(planes: &[u8], pieces: [Piece; 3]) -> Integers {
    // SAFETY: only functions that have the features lead here.
    unsafe {
        let mut step = [_mm256_setzero_si256(); 2];
        for Piece { plane, shift, mask } in pieces {
            let lanes: Integers = pod_read_unaligned(&planes[plane * PLANE_BYTES..][..PLANE_BYTES]);
            for (step, lanes) in step.iter_mut().zip(lanes) {
                let shifted = _mm256_srl_epi32(lanes, _mm_cvtsi32_si128(shift.cast_signed()));
                *step =
                    _mm256_or_si256(*step, _mm256_and_si256(shifted, _mm256_set1_epi32(mask.cast_signed())));
            }
        }
        step
    }
}

/// Keeps the compiler from regrouping a chain of sums, which would spill the products to memory.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: the instruction is empty.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

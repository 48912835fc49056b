//! Products in vectors. A batch unpacks a panel once for all its tiles; a few tokens unpack it in registers.
//!
//! A vector holds one step of a panel's rows. Its products add up in 16 bits for a whole group: they may wrap on the
//! way, but the offset that they start from brings the end within range. With VNNI they add up in 32 bits.

use std::ops::Range;

use bytemuck::{cast, pod_read_unaligned};

use super::input::{ByteActivations, Run, centre};
use super::layout::{
    MULTIPLE_PLANES, MULTIPLE_SPREAD, PLANE_BYTES, Panel, Piece, RUN_STEPS, STEP_COLUMNS, spread,
};
use crate::matmul::words::layout::PANEL_ROWS;
use crate::matrix::low_bit::{LowBit, RUN};
use crate::pool::Scratch;
use crate::prefetch::{Lookahead, STREAMS, prefetch_stream};
use crate::simd::Simd;

/// The most tokens that [`stream`] takes.
pub const STREAMING_TOKENS: usize = 2;

/// With AVX2, five dot products, the weights and an input leave one vector to spare. With AVX-512 the sums stay in
/// registers too, and the limit is the registers that point at the rows of input.
const fn tile_tokens<S: Simd>() -> usize {
    if S::IS_WIDE { 8 } else { 5 }
}

/// A run's scales and least values, or the scales of its two groups.
type Factors<S> = [<S as Simd>::Floats; 2];
/// A run's steps, and then the bits of its factors.
type Unpacked<S> = [<S as Simd>::Integers; RUN_STEPS + 2];

/// The kernels for one [`LowBit`], whose fields are its parameters.
#[derive(Clone, Copy)]
struct Kernel<S, const BITS: usize, const GROUPS: usize, const HAS_MIN: bool>(S);

macro_rules! for_kind {
    ($simd:expr, $kind:expr, $($call:tt)*) => {
        match ($kind.bits, $kind.groups, $kind.has_min) {
            (4, 1, false) => Kernel::<_, 4, 1, false>($simd).$($call)*,
            (4, 1, true) => Kernel::<_, 4, 1, true>($simd).$($call)*,
            (5, 1, false) => Kernel::<_, 5, 1, false>($simd).$($call)*,
            (5, 1, true) => Kernel::<_, 5, 1, true>($simd).$($call)*,
            (4, ..) => Kernel::<_, 4, 8, true>($simd).$($call)*,
            (5, ..) => Kernel::<_, 5, 8, true>($simd).$($call)*,
            _ => Kernel::<_, 6, 16, false>($simd).$($call)*,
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
enum Source<'a, S: Simd> {
    Planes(&'a [u8]),
    Unpacked(&'a Unpacked<S>, &'a mut Lookahead),
}

/// Multiplies one panel by a batch, and calls `finish` with each token's sums.
#[inline(always)]
pub fn multiply<S: Simd>(
    simd: S,
    panel: Panel<'_>,
    input: &ByteActivations,
    tokens: Range<usize>,
    scratch: &mut Scratch,
    finish: impl Fn(usize, &[f32; PANEL_ROWS]),
) {
    let runs = scratch.take(input.row(0).len());
    for_kind!(simd, panel.kind, unpack(panel.bytes, runs));
    let tiles = tokens.len().div_ceil(tile_tokens::<S>());
    let ahead = &mut Lookahead::after(panel.bytes, tiles * runs.len() * RUN_STEPS / 2);
    let mut first = tokens.start;
    for tiles_left in (1..=tiles).rev() {
        let count = (tokens.end - first).div_ceil(tiles_left);
        macro_rules! tile {
            ($size:literal) => {
                &for_kind!(simd, panel.kind, tile::<$size>(runs, input, first, count, ahead))
            };
        }
        let sums: &[S::Floats] = if S::IS_WIDE {
            match count {
                ..=4 => tile!(4),
                5 | 6 => tile!(6),
                7 => tile!(7),
                _ => tile!(8),
            }
        } else {
            match count {
                ..=3 => tile!(3),
                4 => tile!(4),
                _ => tile!(5),
            }
        };
        for (token, &sums) in (first..first + count).zip(sums) {
            finish(token, &cast(sums));
        }
        first += count;
    }
}

/// Multiplies up to [`STREAMS`] panels of one kind by `tokens` tokens in one pass, a block from each in turn.
/// Calls `finish` with each panel's place in `panels`, each token and their sums.
#[inline(always)]
pub fn stream<S: Simd>(
    simd: S,
    panels: &[Panel<'_>],
    input: &ByteActivations,
    tokens: usize,
    finish: impl Fn(usize, usize, &[f32; PANEL_ROWS]),
) {
    let (one, two);
    let sums = if tokens == 1 {
        one = for_kind!(simd, panels[0].kind, stream::<1>(panels, input));
        one.as_flattened()
    } else {
        two = for_kind!(simd, panels[0].kind, stream::<STREAMING_TOKENS>(panels, input));
        two.as_flattened()
    };
    for stream in 0..panels.len() {
        for token in 0..tokens {
            finish(stream, token, &cast(sums[stream * tokens + token]));
        }
    }
}

impl<S: Simd, const BITS: usize, const GROUPS: usize, const HAS_MIN: bool> Kernel<S, BITS, GROUPS, HAS_MIN> {
    const KIND: LowBit = LowBit { bits: BITS, groups: GROUPS, has_min: HAS_MIN };
    const BLOCK_BYTES: usize = PANEL_ROWS * Self::KIND.block_bytes();
    const HEADER_BYTES: usize = PANEL_ROWS * Self::KIND.header_bytes();
    const BLOCK_RUNS: usize = Self::KIND.block_columns() / RUN;
    const RUN_GROUPS: usize = GROUPS / Self::BLOCK_RUNS;

    fn unpack(self, panel: &[u8], runs: &mut [Unpacked<S>]) {
        self.0.run(
            #[inline(always)]
            || {
                for (block, runs) in
                    panel.chunks_exact(Self::BLOCK_BYTES).zip(runs.chunks_exact_mut(Self::BLOCK_RUNS))
                {
                    let header = self.header(block);
                    for (index, run) in runs.iter_mut().enumerate() {
                        let planes = &mut Source::Planes(Self::planes(block, index));
                        for_each_step!(STEP, { run[STEP] = self.weights::<STEP>(planes) });
                        [run[RUN_STEPS], run[RUN_STEPS + 1]] = cast(self.factors(&header, index));
                    }
                }
            },
        )
    }

    /// Takes `count` tokens from `first` on, and repeats the last to fill the tile.
    fn tile<const T: usize>(
        self,
        runs: &[Unpacked<S>],
        input: &ByteActivations,
        first: usize,
        count: usize,
        ahead: &mut Lookahead,
    ) -> [S::Floats; T] {
        self.0.run(
            #[inline(always)]
            || {
                let mut rows = [&[][..]; T];
                for (token, row) in rows.iter_mut().enumerate() {
                    *row = &input.row(first + token.min(count - 1))[..runs.len()];
                }
                let (mut sums, mut next) = ([self.0.floats(0.0); T], *ahead);
                for (index, run) in runs.iter().enumerate() {
                    let factors = bytemuck::cast_slice(&run[RUN_STEPS..]);
                    self.add_run(&mut sums, Source::Unpacked(run, &mut next), factors, &rows, index);
                }
                *ahead = next;
                sums
            },
        )
    }

    fn stream<const T: usize>(
        self,
        panels: &[Panel<'_>],
        input: &ByteActivations,
    ) -> [[S::Floats; T]; STREAMS] {
        self.0.run(
            #[inline(always)]
            || {
                let mut rows = [&[][..]; T];
                rows.iter_mut().enumerate().for_each(|(token, row)| *row = input.row(token));
                let mut all_sums = [[self.0.floats(0.0); T]; STREAMS];
                for index in 0..rows[0].len() / Self::BLOCK_RUNS {
                    for (panel, stored) in panels.iter().zip(&mut all_sums) {
                        let (block, mut sums) =
                            (&panel.bytes[index * Self::BLOCK_BYTES..][..Self::BLOCK_BYTES], *stored);
                        prefetch_stream(&block[..Self::HEADER_BYTES]);
                        let header = self.header(block);
                        for run in 0..Self::BLOCK_RUNS {
                            let planes = Self::planes(block, run);
                            let (factors, run) = (self.factors(&header, run), index * Self::BLOCK_RUNS + run);
                            self.add_run(&mut sums, Source::Planes(planes), &factors, &rows, run);
                        }
                        *stored = sums;
                    }
                }
                all_sums
            },
        )
    }

    /// Adds run `index` of each row to its sums.
    #[inline(always)]
    fn add_run<const T: usize>(
        self,
        sums: &mut [S::Floats; T],
        mut source: Source<'_, S>,
        factors: &[S::Floats],
        rows: &[&[Run]; T],
        index: usize,
    ) {
        let (steps, mut runs) = (RUN_STEPS / Self::RUN_GROUPS, [&rows[0][index]; T]);
        runs.iter_mut().zip(rows).for_each(|(run, row)| *run = &row[index]);
        let mut dots = self.start_group(&runs, 0);
        for_each_step!(STEP, {
            if STEP == steps {
                dots = self.start_group(&runs, 1);
            }
            let weights = self.weights::<STEP>(&mut source);
            for (dots, run) in dots.iter_mut().zip(&runs) {
                let values = self.0.integers(cast(run.quants.as_chunks::<STEP_COLUMNS>().0[STEP]));
                *dots = self.0.add_dot_bytes(*dots, weights, values);
            }
            if (STEP + 1).is_multiple_of(steps) {
                self.end_group(sums, &dots, [&factors[STEP / steps], &factors[1]], &runs);
            }
        });
    }

    #[inline(always)]
    fn weights<const STEP: usize>(self, source: &mut Source<'_, S>) -> S::Integers {
        match source {
            Source::Planes(planes) => {
                if STEP < BITS {
                    prefetch_stream(&planes[STEP * PLANE_BYTES..][..PLANE_BYTES]);
                }
                self.gather(planes, const { spread(BITS, BITS)[STEP] })
            }
            Source::Unpacked(run, ahead) => {
                if STEP.is_multiple_of(2) {
                    ahead.advance();
                }
                run[STEP]
            }
        }
    }

    #[inline(always)]
    fn start_group<const T: usize>(self, runs: &[&Run; T], group: usize) -> [S::Integers; T] {
        let mut dots = [self.0.integers(0); T];
        for (dots, run) in dots.iter_mut().zip(runs) {
            *dots = self.0.integers(cast(run.offset(Self::KIND, group)));
        }
        dots
    }

    #[inline(always)]
    fn end_group<const T: usize>(
        self,
        sums: &mut [S::Floats; T],
        dots: &[S::Integers; T],
        [scales, mins]: [&S::Floats; 2],
        runs: &[&Run; T],
    ) {
        let simd = self.0;
        for (token, run) in runs.iter().enumerate() {
            let ones = simd.integers(cast([1i16; 2]));
            let dot =
                simd.to_floats(if S::HAS_VNNI { dots[token] } else { simd.dot_words(dots[token], ones) });
            sums[token] = simd.mul_add(dot, simd.mul(*scales, simd.floats(run.scale)), sums[token]);
            if HAS_MIN {
                sums[token] = simd.mul_add(*mins, simd.floats(run.total), sums[token]);
            }
        }
    }

    #[inline(always)]
    fn planes(block: &[u8], run: usize) -> &[u8] {
        &block[Self::HEADER_BYTES + run * BITS * PLANE_BYTES..][..BITS * PLANE_BYTES]
    }

    #[inline(always)]
    fn header(self, block: &[u8]) -> Header<'_, S> {
        let fields = block.as_chunks::<{ 2 * PANEL_ROWS }>().0;
        let halves =
            [self.0.widen_halves(&cast(fields[0])), self.0.widen_halves(&cast(fields[usize::from(HAS_MIN)]))];
        let multiples = &block[PANEL_ROWS * Self::KIND.halves_bytes()..Self::HEADER_BYTES];
        let mut gathered = [self.0.integers(0); MULTIPLE_PLANES + 1];
        if GROUPS == 8 {
            for (out, pieces) in gathered.iter_mut().zip(MULTIPLE_SPREAD) {
                *out = self.gather(multiples, pieces);
            }
        }
        Header { halves, multiples, gathered }
    }

    #[inline(always)]
    fn factors(self, header: &Header<'_, S>, run: usize) -> Factors<S> {
        let (simd, mut factors) = (self.0, header.halves);
        for (field, factor) in factors.iter_mut().enumerate().filter(|_| GROUPS > 1) {
            let multiple = if GROUPS == 8 {
                simd.byte(header.gathered[2 * field + run / 4], run % 4)
            } else {
                simd.widen_bytes(&cast(header.multiples.as_chunks::<PANEL_ROWS>().0[2 * run + field]))
            };
            *factor = simd.mul(*factor, simd.to_floats(multiple));
        }
        let shift = centre(Self::KIND) - Self::KIND.zero();
        if shift > 0 {
            factors[1] = simd.mul_add(factors[0], simd.floats(shift.into()), factors[1]);
        }
        factors
    }

    #[inline(always)]
    fn gather(self, planes: &[u8], pieces: [Piece; 3]) -> S::Integers {
        let (simd, mut step) = (self.0, self.0.integers(0));
        for Piece { plane, shift, mask } in pieces {
            let lanes = pod_read_unaligned(&planes[plane * PLANE_BYTES..][..PLANE_BYTES]);
            step = simd.or(step, simd.and(simd.shift_right(lanes, shift), simd.integers(mask.cast_signed())));
        }
        step
    }
}

/// What the runs of a block share.
struct Header<'a, S: Simd> {
    /// The scale, and the minimum or else the scale again.
    halves: Factors<S>,
    multiples: &'a [u8],
    /// Six-bit multiples as bytes.
    gathered: [S::Integers; MULTIPLE_PLANES + 1],
}

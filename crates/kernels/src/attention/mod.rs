//! Causal attention over a paged cache, with grouped queries.
//!
//! A tile is up to six queries that share a key-value head. It walks its sequence's cells in blocks, in the
//! order of their positions, with a running softmax. A masked cell adds exactly zero, so a result is the same
//! to the bit whichever queries share its tile and however many masked cells are visited.

mod cache;
pub(crate) mod cuda;
mod plain;
#[cfg(target_arch = "x86_64")]
mod simd;
#[cfg(test)]
mod tests;

use cache::HalfLine;
pub use cache::KvCache;

use crate::math::exp;
use crate::pool::{Disjoint, Scratch};
use crate::{BatchLayout, Cpu, Isa, PAGE_CELLS};

const LINE: usize = PAGE_CELLS;
const TILE_QUERIES: usize = 6;
const BLOCK_PAGES: usize = 16;
const BLOCK_CELLS: usize = BLOCK_PAGES * PAGE_CELLS;

/// How many heads a layer has, and how long each is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub size: usize,
}

impl Heads {
    pub fn query_width(self) -> usize {
        self.query * self.size
    }

    pub fn key_width(self) -> usize {
        self.key_value * self.size
    }

    /// The length of a row that holds all queries, then all keys, then all values.
    pub fn qkv_width(self) -> usize {
        self.query_width() + 2 * self.key_width()
    }

    /// The size of one token's f16 keys and values.
    pub fn cell_bytes(self, layers: usize) -> usize {
        layers * 2 * self.key_width() * size_of::<u16>()
    }
}

/// The inner loops, which each instruction set writes its own way.
trait Lines: Copy {
    /// Sixteen floats in registers.
    type Line: Copy;

    fn load(self, values: &[f32; LINE]) -> Self::Line;
    fn store(self, line: Self::Line) -> [f32; LINE];
    /// Adds `factors[q * stride + i] * runs[n][i]` to `sums[q][n]`, for each `i` in order. Meanwhile it may ask for
    /// as many lines from each of `later` on.
    fn accumulate<const Q: usize, const N: usize>(
        self,
        sums: &mut [[Self::Line; N]; Q],
        factors: &[f32],
        stride: usize,
        runs: [&[HalfLine]; N],
        later: [&HalfLine; N],
    );
    /// Raises `peak` to the largest score, turns each score into `exp(score - peak)` and returns their sum.
    fn exponentiate(self, scores: &mut [[f32; LINE]], peak: &mut f32) -> f32;
    /// A hint that these lines will be read soon.
    fn prefetch(self, _lines: &[HalfLine]) {}
}

/// One head of one token.
#[derive(Clone, Copy)]
struct Query<'a> {
    values: &'a [f32],
    /// How many cells of the page list it sees.
    visible: usize,
}

struct Tile<'a> {
    queries: &'a [Query<'a>],
    pages: &'a [u32],
    head: &'a [HalfLine],
    /// If no earlier tile has read these pages, so that they come from main memory: the pages that the thread will
    /// probably read next.
    next_if_cold: Option<&'a [u32]>,
}

impl Cpu {
    /// Writes one row of `query_width` values for each row of `qkv`, whose keys and values must be stored.
    pub fn attention(
        &mut self,
        qkv: &[f32],
        layout: &BatchLayout,
        layer: usize,
        cache: &KvCache,
        out: &mut [f32],
    ) {
        let heads = cache.heads();
        let group = heads.query / heads.key_value;
        assert_eq!(
            (qkv.len(), out.len()),
            (layout.rows() * heads.qkv_width(), layout.rows() * heads.query_width())
        );
        let (isa, out, rows) = (self.isa, Disjoint::new(out), layout.rows());
        // Tasks are numbered by head and row. Those that start a run of tokens compute it; the rest are empty.
        let run_tokens = (1..TILE_QUERIES)
            .find(|tokens| (tokens * group).is_multiple_of(TILE_QUERIES))
            .unwrap_or(TILE_QUERIES);
        self.pool.run(heads.key_value * rows, |task, scratch| {
            let (head, row) = (task / rows, task % rows);
            let index = layout.sequences().partition_point(|sequence| sequence.rows.end <= row);
            let (sequence, next) = (&layout.sequences()[index], layout.sequences().get(index + 1));
            if !(row - sequence.rows.start).is_multiple_of(run_tokens) {
                return;
            }
            let total = run_tokens.min(sequence.rows.end - row) * group;
            for first in (0..total).step_by(TILE_QUERIES) {
                let count = TILE_QUERIES.min(total - first);
                let places: [_; TILE_QUERIES] = std::array::from_fn(|index| {
                    let index = first + index.min(count - 1);
                    (row + index / group, (head * group + index % group) * heads.size)
                });
                let queries = places.map(|(row, offset)| Query {
                    values: &qkv[row * heads.qkv_width() + offset..][..heads.size],
                    visible: layout.positions()[row] as usize + 1,
                });
                let mut pages = &layout.pages()[sequence.pages.clone()];
                if !layout.visits_masked() {
                    pages = &pages[..queries[count - 1].visible.div_ceil(PAGE_CELLS)];
                }
                let is_cold = first == 0 && row == sequence.rows.start;
                let next_if_cold =
                    is_cold.then(|| next.map_or(&[][..], |next| &layout.pages()[next.pages.clone()]));
                let tile =
                    Tile { queries: &queries[..count], pages, head: cache.head(layer, head), next_if_cold };
                let results = tile.attend_on(isa, scratch);
                for ((row, offset), result) in places.into_iter().zip(results.chunks(heads.size)) {
                    // SAFETY: each head of each row belongs to one tile of one task.
                    unsafe { out.part(row * heads.query_width() + offset, heads.size) }
                        .copy_from_slice(result);
                }
            }
        });
    }
}

impl Tile<'_> {
    /// Returns each query's result, one after another.
    fn attend_on<'s>(&self, _isa: Isa, scratch: &'s mut Scratch) -> &'s [f32] {
        #[cfg(target_arch = "x86_64")]
        crate::simd::return_with_simd!(_isa, |simd| simd::attend(simd, self, scratch));
        self.attend::<1>(plain::Plain, scratch)
    }

    /// Its keys and then its values, for heads of `size`.
    #[inline(always)]
    fn page(&self, page: u32, size: usize) -> &[HalfLine] {
        &self.head[page as usize * 2 * size..][..2 * size]
    }

    /// Takes `N` pages of keys, or `N` lines of each value, at a time.
    #[inline(always)]
    fn attend<'s, const N: usize>(&self, isa: impl Lines, scratch: &'s mut Scratch) -> &'s [f32] {
        match self.queries.len() {
            1 => self.attend_with::<1, N>(isa, scratch),
            2 => self.attend_with::<2, N>(isa, scratch),
            3 => self.attend_with::<3, N>(isa, scratch),
            4 => self.attend_with::<4, N>(isa, scratch),
            5 => self.attend_with::<5, N>(isa, scratch),
            _ => self.attend_with::<6, N>(isa, scratch),
        }
    }

    #[inline(always)]
    fn attend_with<'s, const Q: usize, const N: usize>(
        &self,
        isa: impl Lines,
        scratch: &'s mut Scratch,
    ) -> &'s [f32] {
        let size = self.queries[0].values.len();
        let (scores, rest) = scratch.take::<f32>(Q * (BLOCK_CELLS + 2 * size)).split_at_mut(Q * BLOCK_CELLS);
        let (queries, results) = rest.split_at_mut(Q * size);
        let scale = (size as f32).sqrt().recip();
        for (scaled, query) in queries.chunks_mut(size).zip(self.queries) {
            scaled.iter_mut().zip(query.values).for_each(|(scaled, value)| *scaled = value * scale);
        }
        results.fill(0.0);
        let (mut peaks, mut totals) = ([f32::MIN; Q], [0.0; Q]);
        let zeros = [[isa.load(&[0.0; LINE]); N]; Q];

        for (block, pages) in self.pages.chunks(BLOCK_PAGES).enumerate() {
            // Memory is kept busy throughout: a page's values arrive while its keys are used, and the keys of the
            // next block while its values are.
            let later = self.pages.get((block + 1) * BLOCK_PAGES..).filter(|later| !later.is_empty());
            let later = self.next_if_cold.map_or(&[][..], |next| later.unwrap_or(next));
            for indices in groups::<N>(pages.len()) {
                if block == 0 && self.next_if_cold.is_some() {
                    for &next in pages.iter().skip(indices[0] + N).take(N) {
                        isa.prefetch(&self.page(next, size)[..size]);
                    }
                }
                let (mut sums, lines) = (zeros, each(indices, |index| self.page(pages[index], size)));
                let wanted = if self.next_if_cold.is_some() { size } else { 0 };
                let (keys, wanted) =
                    (each(lines, |lines| &lines[..size]), each(lines, |lines| &lines[wanted]));
                isa.accumulate(&mut sums, queries, size, keys, wanted);
                for (query, sums) in sums.into_iter().enumerate() {
                    for (index, sum) in indices.into_iter().zip(sums) {
                        scores.as_chunks_mut().0[query * BLOCK_PAGES + index] = isa.store(sum);
                    }
                }
            }
            for query in 0..Q {
                let scores = &mut scores[query * BLOCK_CELLS..][..pages.len() * PAGE_CELLS];
                let visible =
                    self.queries[query].visible.saturating_sub(block * BLOCK_CELLS).min(scores.len());
                scores[visible..].fill(f32::NEG_INFINITY);
                let old_peak = peaks[query];
                let total = isa.exponentiate(scores.as_chunks_mut().0, &mut peaks[query]);
                let shrink = exp(old_peak - peaks[query]);
                totals[query] = totals[query] * shrink + total;
                results[query * size..][..size].iter_mut().for_each(|result| *result *= shrink);
            }
            let (results, width) = (results.as_chunks_mut().0, size / LINE);
            for parts in groups::<N>(width) {
                let mut sums = zeros;
                for (query, sums) in sums.iter_mut().enumerate() {
                    for (sum, part) in sums.iter_mut().zip(parts) {
                        *sum = isa.load(&results[query * width + part]);
                    }
                }
                for (index, &page) in pages.iter().enumerate() {
                    let values = &self.page(page, size)[size..];
                    let wanted = match later.get(index) {
                        Some(&page) => self.page(page, size),
                        None => values,
                    };
                    let (values, wanted) = (
                        each(parts, |part| &values[part * LINE..][..LINE]),
                        each(parts, |part| &wanted[part * LINE]),
                    );
                    isa.accumulate(&mut sums, &scores[index * PAGE_CELLS..], BLOCK_CELLS, values, wanted);
                }
                for (query, sums) in sums.into_iter().enumerate() {
                    for (sum, part) in sums.into_iter().zip(parts) {
                        results[query * width + part] = isa.store(sum);
                    }
                }
            }
        }
        for (result, total) in results.chunks_mut(size).zip(totals) {
            result.iter_mut().for_each(|value| *value /= total);
        }
        results
    }
}

/// The indices below `count`, `N` at a time. The last is repeated to fill its group.
#[inline(always)]
fn groups<const N: usize>(count: usize) -> impl Iterator<Item = [usize; N]> {
    (0..count).step_by(N).map(move |first| std::array::from_fn(|at| (first + at).min(count - 1)))
}

/// An array's `map`, which the compiler leaves as a call in functions this large.
#[inline(always)]
fn each<T: Copy, U: Copy, const N: usize>(items: [T; N], map: impl Fn(T) -> U) -> [U; N] {
    let mut out = [map(items[0]); N];
    for at in 1..N {
        out[at] = map(items[at]);
    }
    out
}

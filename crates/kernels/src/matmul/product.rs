//! Shares a product among the threads.

use std::cell::RefCell;
use std::ops::Range;

use super::activations::Activations;
use super::low_bit::input::ByteActivations;
use super::pack::{Band, PackedMatrix};
use super::words::layout::PANEL_ROWS;
use super::{low_bit, words};
#[cfg(target_arch = "x86_64")]
use crate::matrix::low_bit::LowBit;
use crate::pool::{Disjoint, Pool, Scratch};
#[cfg(target_arch = "x86_64")]
use crate::prefetch::{STREAMS, prefetch_far, prefetch_near};
#[cfg(target_arch = "x86_64")]
use crate::simd::{Simd, Vectors, return_with_simd};
use crate::{Cpu, Isa};

/// Activations of up to this size stay in the second-level cache while the weights stream past.
const TOKEN_BLOCK_BYTES: usize = 320 << 10;

thread_local! {
    /// Kept from one product to the next, to avoid allocation.
    static BYTES: RefCell<ByteActivations> = RefCell::default();
}

/// What a product does to its output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Write {
    Replace,
    Add,
}

impl Cpu {
    /// Multiplies each row of `input` by `weights`, giving one row of `weights.rows()` values in `out`.
    pub fn matmul(&mut self, weights: &PackedMatrix, input: &Activations, write: Write, out: &mut [f32]) {
        let (isa, width) = (self.isa, weights.rows());
        assert_eq!((input.columns(), out.len()), (weights.columns(), input.rows() * width));
        let out = &Disjoint::new(out);
        BYTES.with_borrow_mut(|bytes| {
            if weights.bands.iter().any(|band| band.format.low_bit().is_some()) {
                bytes.set(isa, &mut self.pool, input);
            }
            for band in &weights.bands {
                Product { band, input, bytes, write, out, width }.run(isa, &mut self.pool);
            }
        });
    }

    /// Names the weights of the next product, which idle threads may fetch while one thread does what comes between.
    pub fn expect(&mut self, weights: &PackedMatrix) {
        self.pool.expect(&weights.bands[0].words);
    }
}

/// The product of one band.
struct Product<'a> {
    band: &'a Band,
    input: &'a Activations,
    /// The same input, if the band is of a low-bit format.
    bytes: &'a ByteActivations,
    write: Write,
    out: &'a Disjoint<'a, f32>,
    width: usize,
}

impl Product<'_> {
    fn run(&self, _isa: Isa, pool: &mut Pool) {
        #[cfg(target_arch = "x86_64")]
        if let Some(Vectors::Vnni(simd)) = _isa.vectors {
            return self.run_with(simd, pool);
        }
        #[cfg(target_arch = "x86_64")]
        return_with_simd!(_isa, |simd| self.run_with(simd, pool));
        self.for_each_block(pool, 1, |index, tokens, scratch| self.multiply_plainly(index, tokens, scratch));
    }

    /// Calls `multiply` for the first of every `group` panels and each block of tokens.
    fn for_each_block(
        &self,
        pool: &mut Pool,
        group: usize,
        multiply: impl Fn(usize, Range<usize>, &mut Scratch) + Sync,
    ) {
        let (tokens, groups) = (self.input.rows(), self.band.panels().div_ceil(group));
        let blocks = (tokens * self.input.columns() * size_of::<i16>()).div_ceil(TOKEN_BLOCK_BYTES);
        pool.run(blocks * groups, |task, scratch| {
            let block = task / groups;
            multiply(task % groups * group, tokens * block / blocks..tokens * (block + 1) / blocks, scratch);
        });
    }

    fn multiply_plainly(&self, index: usize, tokens: Range<usize>, scratch: &mut Scratch) {
        if let Some(kind) = self.band.format.low_bit() {
            let (panel, finish) =
                (self.band.low_bit_panel(kind, index), |token, values: &_| self.store(index, token, values));
            low_bit::plain::multiply(panel, self.bytes, tokens, scratch, &finish);
        } else {
            let finish = |token, sums: &_| self.scale_and_store(index, token, sums);
            words::plain::multiply(&self.band.word_panel(index), self.input, tokens, scratch, finish);
        }
    }

    #[cfg(target_arch = "x86_64")]
    fn run_with<S: Simd>(&self, simd: S, pool: &mut Pool) {
        let streaming_tokens = self
            .band
            .format
            .low_bit()
            .map_or(words::simd::STREAMING_TOKENS, |_| low_bit::simd::STREAMING_TOKENS);
        if (1..=streaming_tokens).contains(&self.input.rows()) {
            let panels = self.band.panels();
            let tasks = panels.div_ceil(STREAMS).next_multiple_of(pool.threads()).min(panels);
            return pool.run(tasks, |task, _| {
                simd.run(
                    #[inline(always)]
                    || self.stream(simd, task, tasks),
                )
            });
        }
        match self.band.format.low_bit() {
            Some(kind) => self.multiply_low_bit(simd, kind, pool),
            // Only AVX-512 has the registers for the sums of two panels.
            None if S::IS_WIDE => self.multiply_words::<2>(simd, pool),
            None => self.multiply_words::<1>(simd, pool),
        }
    }

    /// Takes every panel whose index leaves `task` when divided by `tasks`.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn stream(&self, simd: impl Simd, task: usize, tasks: usize) {
        let count = (self.band.panels() - task).div_ceil(tasks);
        let indices: [_; STREAMS] = std::array::from_fn(|stream| task + stream.min(count - 1) * tasks);
        if let Some(kind) = self.band.format.low_bit() {
            let panels = indices.map(|index| self.band.low_bit_panel(kind, index));
            low_bit::simd::stream(
                simd,
                &panels[..count],
                self.bytes,
                self.input.rows(),
                #[inline(always)]
                |stream, token, values| self.store(indices[stream], token, values),
            );
        } else {
            indices.iter().for_each(|&index| self.prefetch_scales(index));
            let panels = indices.map(|index| self.band.word_panel(index));
            words::simd::stream(
                simd,
                &panels[..count],
                self.input,
                #[inline(always)]
                |stream, token, sums| self.scale_and_store(indices[stream], token, sums),
            );
        }
    }

    #[cfg(target_arch = "x86_64")]
    fn multiply_low_bit(&self, simd: impl Simd, kind: LowBit, pool: &mut Pool) {
        self.for_each_block(pool, 1, |index, tokens, scratch| {
            simd.run(
                #[inline(always)]
                || {
                    self.prefetch_results(index, tokens.clone());
                    low_bit::simd::multiply(
                        simd,
                        self.band.low_bit_panel(kind, index),
                        self.bytes,
                        tokens,
                        scratch,
                        #[inline(always)]
                        |token, values| self.store(index, token, values),
                    );
                },
            )
        });
    }

    /// Takes `P` panels at a time, and repeats the last to fill the group.
    #[cfg(target_arch = "x86_64")]
    fn multiply_words<const P: usize>(&self, simd: impl Simd, pool: &mut Pool) {
        self.for_each_block(pool, P, |first, tokens, scratch| {
            simd.run(
                #[inline(always)]
                || {
                    let count = P.min(self.band.panels() - first);
                    for index in first..first + count {
                        self.prefetch_scales(index);
                        self.prefetch_results(index, tokens.clone());
                    }
                    words::simd::multiply::<_, P>(
                        simd,
                        &std::array::from_fn(|panel| self.band.word_panel(first + panel.min(count - 1))),
                        self.input,
                        tokens,
                        scratch,
                        #[inline(always)]
                        |panel, token, sums| {
                            if panel < count {
                                self.scale_and_store(first + panel, token, sums);
                            }
                        },
                    );
                },
            )
        });
    }

    /// Each token's result goes to a line of its own, which is seldom still in the cache.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn prefetch_results(&self, panel: usize, tokens: Range<usize>) {
        let first = self.band.first_row + panel * PANEL_ROWS;
        tokens.for_each(|token| prefetch_far(self.out.address(token * self.width + first).cast()));
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn prefetch_scales(&self, panel: usize) {
        let scales = &self.band.scales[panel];
        [&scales[0], &scales[PANEL_ROWS - 1]]
            .into_iter()
            .for_each(|scale| prefetch_near(std::ptr::from_ref(scale).cast()));
    }

    #[inline(always)]
    fn scale_and_store(&self, panel: usize, token: usize, sums: &[i32; PANEL_ROWS]) {
        let (scales, token_scale, mut values) =
            (&self.band.scales[panel], self.input.scale(token), [0.0; PANEL_ROWS]);
        for row in 0..PANEL_ROWS {
            values[row] = sums[row] as f32 * scales[row] * token_scale;
        }
        self.store(panel, token, &values);
    }

    #[inline(always)]
    fn store(&self, panel: usize, token: usize, values: &[f32; PANEL_ROWS]) {
        let first = panel * PANEL_ROWS;
        let (start, len) =
            (token * self.width + self.band.first_row + first, PANEL_ROWS.min(self.band.rows - first));
        // SAFETY: each pair of a panel and a token belongs to one task.
        let out = unsafe { self.out.part(start, len) };
        // The whole panel is a case of its own, so that it compiles to vectors.
        match (<&mut [f32; PANEL_ROWS]>::try_from(&mut *out), self.write) {
            (Ok(out), Write::Replace) => *out = *values,
            (Ok(out), Write::Add) => {
                let before = *out;
                *out = std::array::from_fn(|row| before[row] + values[row]);
            }
            (Err(_), Write::Replace) => out.copy_from_slice(&values[..len]),
            (Err(_), Write::Add) => out.iter_mut().zip(values).for_each(|(out, value)| *out += value),
        }
    }
}

//! Shares a product among the threads.

use std::cell::RefCell;
use std::ops::Range;

use super::activations::Activations;
use super::low_bit::input::ByteActivations;
use super::pack::{Band, PackedMatrix};
use super::words::layout::PANEL_ROWS;
use super::{low_bit, words};
use crate::pool::{Disjoint, Pool, Scratch};
#[cfg(target_arch = "x86_64")]
use crate::prefetch::{STREAMS, prefetch_far, prefetch_near};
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
                Product { isa, band, input, bytes, write, out, width }.run(&mut self.pool);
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
    isa: Isa,
    band: &'a Band,
    input: &'a Activations,
    /// The same input, if the band is of a low-bit format.
    bytes: &'a ByteActivations,
    write: Write,
    out: &'a Disjoint<'a, f32>,
    width: usize,
}

impl Product<'_> {
    fn run(&self, pool: &mut Pool) {
        let (tokens, panels) = (self.input.rows(), self.band.panels());
        #[cfg(target_arch = "x86_64")]
        if self.isa.has_avx2() && (1..=self.streaming_tokens()).contains(&tokens) {
            let tasks = panels.div_ceil(STREAMS).next_multiple_of(pool.threads()).min(panels);
            // SAFETY: the features were detected.
            return pool.run(tasks, |task, _| unsafe { self.stream(task, tasks) });
        }
        let blocks = (tokens * self.input.columns() * size_of::<i16>()).div_ceil(TOKEN_BLOCK_BYTES);
        pool.run(blocks * panels, |task, scratch| {
            let block = task / panels;
            self.multiply(task % panels, tokens * block / blocks..tokens * (block + 1) / blocks, scratch);
        });
    }

    #[cfg(target_arch = "x86_64")]
    fn streaming_tokens(&self) -> usize {
        self.band.format.low_bit().map_or(words::avx2::STREAMING_TOKENS, |_| low_bit::avx2::STREAMING_TOKENS)
    }

    /// Takes every panel whose index leaves `task` when divided by `tasks`.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn stream(&self, task: usize, tasks: usize) {
        let count = (self.band.panels() - task).div_ceil(tasks);
        let indices: [_; STREAMS] = std::array::from_fn(|stream| task + stream.min(count - 1) * tasks);
        if let Some(kind) = self.band.format.low_bit() {
            let panels = indices.map(|index| self.band.low_bit_panel(kind, index));
            let finish = |stream: usize, token, values: &_| self.store(indices[stream], token, values);
            low_bit::avx2::stream(&panels[..count], self.bytes, self.input.rows(), &finish);
        } else {
            indices.iter().for_each(|&index| self.prefetch_scales(index));
            let panels = indices.map(|index| self.band.word_panel(index));
            let finish = |stream: usize, token, sums: &_| self.scale_and_store(indices[stream], token, sums);
            words::avx2::stream(&panels[..count], self.input, finish);
        }
    }

    fn multiply(&self, index: usize, tokens: Range<usize>, scratch: &mut Scratch) {
        #[cfg(target_arch = "x86_64")]
        if self.isa.has_avx2() {
            // SAFETY: the features were detected.
            return unsafe { self.multiply_with_avx2(index, tokens, scratch) };
        }
        if let Some(kind) = self.band.format.low_bit() {
            let finish = |token, values: &_| self.store(index, token, values);
            low_bit::plain::multiply(
                self.band.low_bit_panel(kind, index),
                self.bytes,
                tokens,
                scratch,
                &finish,
            );
        } else {
            let finish = |token, sums: &_| self.scale_and_store(index, token, sums);
            words::plain::multiply(&self.band.word_panel(index), self.input, tokens, scratch, finish);
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn multiply_with_avx2(&self, index: usize, tokens: Range<usize>, scratch: &mut Scratch) {
        self.prefetch_scales(index);
        // Each token's result goes to a line of its own, which is seldom still in the cache.
        let first = self.band.first_row + index * PANEL_ROWS;
        tokens.clone().for_each(|token| prefetch_far(self.out.address(token * self.width + first).cast()));
        if let Some(kind) = self.band.format.low_bit() {
            let finish = |token, values: &_| self.store(index, token, values);
            low_bit::avx2::multiply(
                self.band.low_bit_panel(kind, index),
                self.bytes,
                tokens,
                scratch,
                &finish,
            );
        } else {
            let finish = |token, sums: &_| self.scale_and_store(index, token, sums);
            words::avx2::multiply(&self.band.word_panel(index), self.input, tokens, scratch, finish);
        }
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
        // The whole panel is a case of its own, so that it compiles to two vectors.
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

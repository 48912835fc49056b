//! The input of a product, as rows of 16-bit integers with a scale each.

use super::rounding::{MAX_COLUMNS, gain, round};
use crate::Cpu;
use crate::math::max_magnitude;
use crate::pool::Disjoint;

/// Rows of input ready for [`Cpu::matmul`]. Reusing one value avoids allocation.
#[derive(Default)]
pub struct Activations {
    words: Vec<i16>,
    scales: Vec<f32>,
    columns: usize,
}

impl Activations {
    pub fn rows(&self) -> usize {
        self.scales.len()
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Becomes a copy of some rows of `all`.
    pub fn gather(&mut self, all: &Self, rows: impl Iterator<Item = usize>) {
        self.columns = all.columns;
        self.words.clear();
        self.scales.clear();
        for row in rows {
            self.words.extend_from_slice(&all.words_from(row)[..all.columns]);
            self.scales.push(all.scale(row));
        }
    }

    /// The words of row `first` and of all rows after it.
    pub(super) fn words_from(&self, first: usize) -> &[i16] {
        &self.words[first * self.columns..self.rows() * self.columns]
    }

    #[inline(always)]
    pub(super) fn scale(&self, row: usize) -> f32 {
        self.scales[row]
    }

    #[cfg(test)]
    pub(crate) fn to_f32(&self) -> Vec<f32> {
        self.words_from(0)
            .iter()
            .enumerate()
            .map(|(at, &word)| f32::from(word) * self.scale(at / self.columns))
            .collect()
    }
}

impl Cpu {
    /// Prepares rows of `columns` values for a product.
    pub fn quantize(&mut self, values: &[f32], columns: usize, out: &mut Activations) {
        self.quantize_with(values.len() / columns, columns, out, |row, buffer| {
            buffer.copy_from_slice(&values[row * columns..][..columns]);
        });
    }

    /// Prepares the rows that `compute` writes, each while it is still in the cache.
    pub(crate) fn quantize_with(
        &mut self,
        rows: usize,
        columns: usize,
        out: &mut Activations,
        compute: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        assert!(columns <= MAX_COLUMNS);
        out.columns = columns;
        out.scales.resize(rows, 0.0);
        out.words.resize(out.words.len().max(rows * columns), 0);
        let (isa, scales) = (self.isa, Disjoint::new(&mut out.scales));
        self.pool.for_each_chunk(&mut out.words[..rows * columns], columns, |row, words, scratch| {
            let values = scratch.take(columns);
            // SAFETY: each row is run once.
            let scale = unsafe { &mut scales.part(row, 1)[0] };
            isa.vectorize(
                #[inline(always)]
                || {
                    compute(row, values);
                    let gain = gain(values, max_magnitude(values));
                    words.iter_mut().zip(&*values).for_each(|(word, value)| *word = round(value * gain));
                    *scale = gain.recip();
                },
            );
        });
    }
}

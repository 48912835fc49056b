//! Matrix products in 16-bit integers.
//!
//! Every row of weights and of activations is scaled to a Euclidean length just under 2^15.5 and rounded. By
//! Cauchy-Schwarz their dot product then fits 32 bits, so it needs no rescaling on the way, whatever the
//! length. That has three effects: AVX2 multiplies twice as many pairs a cycle as in f32; the rounding error
//! is about that of f16; and the sums are exact, so that no tiling or batch can change a result.

#[cfg(target_arch = "x86_64")]
mod avx2;
pub(crate) mod cuda;
mod pack;
mod plain;
#[cfg(test)]
mod tests;

use pack::PANEL_ROWS;
pub use pack::{Activations, MAX_COLUMNS, PackedMatrix};

use crate::Cpu;
use crate::pool::Disjoint;

/// Activations of up to this size stay in the second-level cache while the weights stream past.
const TOKEN_BLOCK_BYTES: usize = 320 << 10;

/// What a product does to its output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Write {
    Replace,
    Add,
}

impl Cpu {
    /// Multiplies each row of `input` by `weights`, giving one row of `weights.rows()` values in `out`.
    pub fn matmul(&mut self, weights: &PackedMatrix, input: &Activations, write: Write, out: &mut [f32]) {
        let (tokens, width) = (input.rows(), weights.rows());
        assert_eq!((input.columns(), out.len()), (weights.columns(), tokens * width));
        let (isa, panels, out) = (self.isa, width.div_ceil(PANEL_ROWS), Disjoint::new(out));
        let finish = |panel: usize, token: usize, sums: &[i32; PANEL_ROWS]| {
            let first_row = panel * PANEL_ROWS;
            // SAFETY: each pair of a panel and a token belongs to one task.
            let out = unsafe { out.part(token * width + first_row, PANEL_ROWS.min(width - first_row)) };
            isa.vectorize(
                #[inline(always)]
                || scale_into(weights.scales(panel), sums, input.scale(token), write, out),
            );
        };

        #[cfg(target_arch = "x86_64")]
        if isa.has_avx2() && (1..=avx2::STREAMING_TOKENS).contains(&tokens) {
            let tasks = panels.div_ceil(avx2::STREAMS).next_multiple_of(self.pool.threads()).min(panels);
            return self.pool.run(tasks, |task, _| {
                let (count, index) = ((panels - task).div_ceil(tasks), |stream| task + stream * tasks);
                let streams: [_; avx2::STREAMS] =
                    std::array::from_fn(|stream| weights.panel(index(stream.min(count - 1))));
                // SAFETY: the features were detected.
                unsafe {
                    avx2::stream(&streams[..count], input, |stream, token, sums| {
                        finish(index(stream), token, sums)
                    })
                };
            });
        }

        let blocks = (tokens * input.columns() * size_of::<i16>()).div_ceil(TOKEN_BLOCK_BYTES);
        self.pool.run(blocks * panels, |task, scratch| {
            let (block, index) = (task / panels, task % panels);
            let tokens = tokens * block / blocks..tokens * (block + 1) / blocks;
            let (panel, finish) = (weights.panel(index), |token, sums: &_| finish(index, token, sums));
            match isa.has_avx2() {
                // SAFETY: the features were detected.
                #[cfg(target_arch = "x86_64")]
                true => unsafe { avx2::multiply(&panel, input, tokens, scratch, finish) },
                _ => plain::multiply(&panel, input, tokens, scratch, finish),
            }
        });
    }
}

#[inline(always)]
fn scale_into(
    scales: &[f32; PANEL_ROWS],
    sums: &[i32; PANEL_ROWS],
    token_scale: f32,
    write: Write,
    out: &mut [f32],
) {
    let mut values = [0.0; PANEL_ROWS];
    for row in 0..PANEL_ROWS {
        values[row] = sums[row] as f32 * scales[row] * token_scale;
    }
    // The whole panel is a case of its own, so that it compiles to two vectors.
    match (<&mut [f32; PANEL_ROWS]>::try_from(&mut *out), write) {
        (Ok(out), Write::Replace) => *out = values,
        (Ok(out), Write::Add) => (0..PANEL_ROWS).for_each(|row| out[row] += values[row]),
        (Err(_), Write::Replace) => out.copy_from_slice(&values[..out.len()]),
        (Err(_), Write::Add) => out.iter_mut().zip(values).for_each(|(out, value)| *out += value),
    }
}

//! Activations as bytes.

use crate::Isa;
use crate::matmul::activations::Activations;
use crate::matmul::rounding::round;
use crate::matrix::low_bit::{LowBit, RUN};
use crate::pool::Pool;

const LARGEST_BYTE: f32 = 127.0;

/// 32 columns of one token.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Run {
    pub quants: [i8; RUN],
    pub scale: f32,
    /// The sum of the values, which a group's least value multiplies.
    pub total: f32,
    /// What takes each [`centre`] out of a dot product: for 8, for 16, and for 32 in either half of the run.
    /// The first of a pair is for columns 0 and 1 of every four, the second for columns 2 and 3. For VNNI a pair
    /// holds the bits of their sum instead.
    offsets: [[i16; 2]; 4],
}

/// What the product takes from every quant, so that the sums of half a group fit 16 bits.
pub const fn centre(kind: LowBit) -> u8 {
    if kind.has_min && kind.bits == 5 { 16 } else { kind.zero() }
}

impl Run {
    #[inline(always)]
    fn new(words: &[i16; RUN], row_scale: f32, is_for_vnni: bool) -> Self {
        let peak = f32::from(words.iter().fold(1, |peak, word| peak.max(word.unsigned_abs())));
        let (gain, scale) = (LARGEST_BYTE / peak, row_scale * peak / LARGEST_BYTE);
        let mut rounded = [0; RUN];
        rounded.iter_mut().zip(words).for_each(|(out, &word)| *out = round(f32::from(word) * gain));
        let mut halves = [[0i16; 2]; 2];
        for (sums, half) in halves.iter_mut().zip(rounded.as_chunks::<{ RUN / 2 }>().0) {
            let columns: [i16; 4] =
                std::array::from_fn(|at| half[at] + half[4 + at] + half[8 + at] + half[12 + at]);
            *sums = [columns[0] + columns[1], columns[2] + columns[3]];
        }
        let whole = [halves[0][0] + halves[1][0], halves[0][1] + halves[1][1]];
        let times = |sums: [i16; 2], centre: i16| {
            if is_for_vnni {
                bytemuck::cast(-i32::from(centre) * i32::from(sums[0] + sums[1]))
            } else {
                [-centre * sums[0], -centre * sums[1]]
            }
        };
        let mut quants = [0; RUN];
        quants.iter_mut().zip(rounded).for_each(|(out, quant)| *out = quant as i8);
        Self {
            quants,
            scale,
            total: scale * f32::from(whole[0] + whole[1]),
            offsets: [times(whole, 8), times(whole, 16), times(halves[0], 32), times(halves[1], 32)],
        }
    }

    /// Where the sums of one of its groups start.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn offset(&self, kind: LowBit, group: usize) -> [i16; 2] {
        match centre(kind) {
            0 => [0; 2],
            8 => self.offsets[0],
            16 => self.offsets[1],
            _ => self.offsets[2 + group],
        }
    }
}

/// Reusing one value avoids allocation.
#[derive(Default)]
pub struct ByteActivations {
    runs: Vec<Run>,
    runs_per_row: usize,
}

impl ByteActivations {
    /// The rows of `input` must be whole runs.
    pub fn set(&mut self, isa: Isa, pool: &mut Pool, input: &Activations) {
        self.runs_per_row = input.columns() / RUN;
        let len = input.rows() * self.runs_per_row;
        self.runs.resize(self.runs.len().max(len), Run::default());
        pool.for_each_chunk(&mut self.runs[..len], self.runs_per_row, |row, runs, _| {
            isa.vectorize(
                #[inline(always)]
                || {
                    for (run, words) in runs.iter_mut().zip(input.words_from(row).as_chunks().0) {
                        *run = Run::new(words, input.scale(row), isa.has_vnni());
                    }
                },
            )
        });
    }

    #[inline(always)]
    pub fn row(&self, token: usize) -> &[Run] {
        &self.runs[token * self.runs_per_row..][..self.runs_per_row]
    }
}

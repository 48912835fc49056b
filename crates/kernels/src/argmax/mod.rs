//! The greedy choice of a token.

pub(crate) mod cuda;

use crate::Cpu;
use crate::math::max;

impl Cpu {
    /// The index of the first largest value in each row of `columns`; 0 for a row of NaN.
    pub(crate) fn argmax(&mut self, values: &[f32], columns: usize, out: &mut [u32]) {
        const RUN: usize = 1024;
        assert_eq!(values.len(), out.len() * columns);
        let isa = self.isa;
        self.pool.for_each_chunk(out, 1, |row, out, _| {
            let row = &values[row * columns..][..columns];
            let (mut best, mut start) = (f32::NEG_INFINITY, 0);
            for (index, run) in row.chunks(RUN).enumerate() {
                let largest = isa.vectorize(
                    #[inline(always)]
                    || max(run),
                );
                if largest > best {
                    (best, start) = (largest, index * RUN);
                }
            }
            out[0] = (start + row[start..].iter().position(|&value| value == best).unwrap_or(0)) as u32;
        });
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{cpus, noise};

    #[test]
    fn finds_the_first_largest_and_passes_over_nan() {
        let mut values = noise(1, 3 * 2500);
        (values[3], values[2499]) = (f32::NAN, 2.0);
        (values[2500 + 1030], values[2500 + 2100]) = (2.0, 2.0);
        values[5000..].fill(f32::NAN);
        for mut cpu in cpus() {
            let mut best = [9; 3];
            cpu.argmax(&values, 2500, &mut best);
            assert_eq!(best, [2499, 1030, 0]);
        }
    }
}

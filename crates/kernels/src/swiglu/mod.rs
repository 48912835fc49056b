//! The gated activation of the feed-forward block.

mod cuda;

use crate::math::exp;
use crate::{Activations, Cpu};

impl Cpu {
    /// For each row of `columns` gates and then `columns` values: SiLU(gate) times value, ready for a product.
    pub fn swiglu(&mut self, gate_up: &[f32], columns: usize, out: &mut Activations) {
        self.quantize_with(
            gate_up.len() / (2 * columns),
            columns,
            out,
            #[inline(always)]
            |row, buffer| {
                let (gates, ups) = gate_up[row * 2 * columns..][..2 * columns].split_at(columns);
                for ((out, gate), up) in buffer.iter_mut().zip(gates).zip(ups) {
                    *out = gate / (1.0 + exp(-gate)) * up;
                }
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, cpus, noise};

    #[test]
    fn matches_the_definition_far_from_zero_too() {
        let mut values = noise(1, 3 * 2 * 50);
        (values[0], values[1], values[51]) = (-500.0, 500.0, 0.001);
        let expected: Vec<_> = values
            .chunks(100)
            .flat_map(|row| (0..50).map(|at| row[at] / (1.0 + (-row[at]).exp()) * row[50 + at]))
            .collect();
        for mut cpu in cpus() {
            let mut out = Activations::default();
            cpu.swiglu(&values, 50, &mut out);
            assert_close(&out.to_f32(), &expected, 5e-5);
        }
    }
}

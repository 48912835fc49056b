//! Root-mean-square normalization.

pub(crate) mod cuda;

use crate::math::sum_of_squares;
use crate::{Activations, Cpu};

impl Cpu {
    /// Normalizes each row of `weight.len()` values, ready for a product.
    pub fn rms_norm(&mut self, values: &[f32], weight: &[f32], epsilon: f32, out: &mut Activations) {
        let columns = weight.len();
        self.quantize_with(
            values.len() / columns,
            columns,
            out,
            #[inline(always)]
            |row, buffer| {
                buffer.copy_from_slice(&values[row * columns..][..columns]);
                normalize(buffer, weight, epsilon);
            },
        );
    }
}

#[inline(always)]
pub(crate) fn normalize(values: &mut [f32], weight: &[f32], epsilon: f32) {
    let factor = (sum_of_squares(values) / values.len() as f32 + epsilon).sqrt().recip();
    values.iter_mut().zip(weight).for_each(|(value, weight)| *value *= factor * weight);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, cpus, noise};

    #[test]
    fn matches_the_definition() {
        let (values, weight) = (noise(1, 3 * 70), noise(2, 70));
        let mut expected = Vec::new();
        for row in values.chunks(70) {
            let rms = (row.iter().map(|value| value * value).sum::<f32>() / 70.0 + 0.01).sqrt();
            expected.extend(row.iter().zip(&weight).map(|(value, weight)| value / rms * weight));
        }
        for mut cpu in cpus() {
            let mut out = Activations::default();
            cpu.rms_norm(&values, &weight, 0.01, &mut out);
            assert_close(&out.to_f32(), &expected, 1e-4);
        }
    }
}

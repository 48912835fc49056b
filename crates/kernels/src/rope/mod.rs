//! What happens to queries and keys between their projection and attention.

pub(crate) mod cuda;

use crate::rms_norm::normalize;
use crate::{Cpu, Heads};

/// The cosines and then the sines for each row of a batch, shared by all layers.
#[derive(Default)]
pub struct Rotations(Vec<f32>);

impl Rotations {
    pub fn set(&mut self, positions: &[u32], frequencies: &[f32]) {
        self.0.clear();
        for &position in positions {
            let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
            self.0.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
        }
    }
}

/// The optional steps before the rotation.
#[derive(Default, Clone, Copy)]
pub struct HeadTransform<'a> {
    /// Added to the whole row of queries, keys and values.
    pub bias: Option<&'a [f32]>,
    /// The weights with which each query head and each key head is normalized.
    pub norms: Option<[&'a [f32]; 2]>,
    pub epsilon: f32,
}

impl Cpu {
    /// Transforms rows of queries, keys and values in place, and turns each query and key head by its row's
    /// position. Element `i` of a head pairs with element `i + size / 2`.
    pub fn rope(
        &mut self,
        qkv: &mut [f32],
        heads: Heads,
        transform: HeadTransform<'_>,
        rotations: &Rotations,
    ) {
        let (isa, half) = (self.isa, heads.size / 2);
        self.pool.for_each_chunk(qkv, heads.qkv_width(), |row, values, _| {
            let (cosines, sines) = rotations.0[row * heads.size..][..heads.size].split_at(half);
            isa.vectorize(
                #[inline(always)]
                || {
                    values
                        .iter_mut()
                        .zip(transform.bias.unwrap_or_default())
                        .for_each(|(value, bias)| *value += bias);
                    for (index, head) in
                        values.chunks_mut(heads.size).take(heads.query + heads.key_value).enumerate()
                    {
                        if let Some(norms) = transform.norms {
                            normalize(head, norms[usize::from(index >= heads.query)], transform.epsilon);
                        }
                        let (front, back) = head.split_at_mut(half);
                        for (((x, y), cos), sin) in front.iter_mut().zip(back).zip(cosines).zip(sines) {
                            (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
                        }
                    }
                },
            );
        });
    }
}

#[cfg(test)]
mod tests {
    use std::f32::consts::FRAC_PI_2;

    use super::*;
    use crate::testing::{assert_close, cpus};

    #[test]
    fn adds_normalizes_and_turns_queries_and_keys_but_only_adds_to_values() {
        let heads = Heads { query: 1, key_value: 1, size: 2 };
        let mut rotations = Rotations::default();
        rotations.set(&[0, 1], &[FRAC_PI_2]);
        let transform =
            HeadTransform { bias: Some(&[1.0; 6]), norms: Some([&[1.0, 2.0], &[3.0, 4.0]]), epsilon: 0.0 };
        for mut cpu in cpus() {
            let mut rows = [4.0; 12];
            cpu.rope(&mut rows, heads, transform, &rotations);
            assert_close(&rows, &[1.0, 2.0, 3.0, 4.0, 5.0, 5.0, -2.0, 1.0, -4.0, 3.0, 5.0, 5.0], 1e-6);
        }
    }
}

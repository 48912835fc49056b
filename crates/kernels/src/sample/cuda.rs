//! Launches and checks `sample.cu`.

use super::{Draw, NEGLIGIBLE};
use crate::Output;
use crate::cuda::batch::{Batch, Part};
use crate::cuda::check::{compare, reference_cpu, seeded};
use crate::cuda::error::Result;
use crate::cuda::gpu::{Buffer, Gpu, WARP};
use crate::cuda::launch::Grid;

impl Gpu {
    /// Replaces the token of each output that has a draw.
    ///
    /// # Safety
    ///
    /// `tokens` must be what `argmax` wrote for this batch.
    pub(crate) unsafe fn sample(
        &self,
        batch: &Batch,
        logits: &Buffer<f32>,
        tokens: &mut Buffer<u32>,
    ) -> Result<()> {
        let (rows, columns) = (batch.shape().outputs, batch.vocabulary);
        assert!(rows * columns <= logits.len() && rows <= tokens.len());
        // SAFETY: the arguments are those of `sample`; the buffers hold `rows` rows, and a row every token.
        unsafe {
            self.launch(
                &self.kernels.sample,
                Grid(rows, 1, WARP * WARP),
                [logits, &columns, &batch.part(Part::Draws), &NEGLIGIBLE, tokens],
            )
        }
    }

    pub(crate) fn check_sample(&self, columns: usize) -> Result<()> {
        /// Rounding may move a draw by this share of the weight.
        const TOLERANCE: f32 = 1e-4;
        let draws = [
            (1.0, usize::MAX, 1.0, 0.0),
            (0.7, usize::MAX, 1.0, 1f32.next_down()),
            (1.0, usize::MAX, 1.0, 0.5),
            (2.0, 40, 1.0, 0.8),
            (1.0, usize::MAX, 0.3, 0.6),
            (0.5, 20, 0.7, 0.4),
        ];
        let outputs = |shift: f32| -> Vec<_> {
            let draw = |(temperature, top_k, top_p, share): (f32, usize, f32, f32)| {
                Some(Draw { temperature, top_k, top_p, share: (share + shift).clamp(0.0, 1f32.next_down()) })
            };
            [None]
                .into_iter()
                .chain(draws.map(draw))
                .map(|draw| Output { draw, ..Output::greedy(0) })
                .collect()
        };
        let rows = draws.len() + 1;
        let mut values: Vec<_> = seeded(1, rows * columns).iter().map(|value| 4.0 * value).collect();
        // Tokens that must be passed over: the first of the second row, and the last of the third.
        (values[columns], values[3 * columns - 1]) = (f32::NAN, f32::NEG_INFINITY);

        let (mut logits, mut out, mut chosen) = (self.upload(&values)?, self.buffer(rows)?, vec![0; rows]);
        let batch = self.plain_batch(&[0], columns, &outputs(0.0))?;
        self.choose_tokens(&batch, &mut logits, &self.end_tokens(&[])?, &mut out)?;
        self.download(&out, 0, &mut chosen)?;

        let mut cpu = reference_cpu()?;
        let [lowest, highest] = [-TOLERANCE, TOLERANCE].map(|shift| {
            let mut tokens = vec![0; rows];
            cpu.choose_tokens(&values, columns, &outputs(shift), &mut tokens);
            tokens
        });
        let actual: Vec<_> = chosen.iter().map(|&token| token as f32).collect();
        let allowed: Vec<_> =
            (0..rows).map(|row| chosen[row].max(lowest[row]).min(highest[row]) as f32).collect();
        compare("sampling", &actual, &allowed, 0.0)
    }
}

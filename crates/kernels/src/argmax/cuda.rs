//! Launches and checks `argmax.cu`.

use crate::Output;
use crate::cuda::batch::{Batch, Part};
use crate::cuda::check::{compare, reference_cpu, seeded};
use crate::cuda::error::Result;
use crate::cuda::gpu::{Buffer, Gpu};
use crate::cuda::launch::{Grid, threads_for, word};

/// The tokens that end an answer, on the card.
pub struct EndTokens {
    tokens: Buffer<u32>,
    count: usize,
    highest: usize,
}

impl Gpu {
    pub fn end_tokens(&self, tokens: &[u32]) -> Result<EndTokens> {
        let highest = tokens.iter().max().map_or(0, |&token| token as usize);
        Ok(EndTokens { tokens: self.upload(tokens)?, count: tokens.len(), highest })
    }

    /// Writes a token for each output of the batch, of which there must be one.
    pub fn choose_tokens(
        &self,
        batch: &Batch,
        logits: &mut Buffer<f32>,
        ends: &EndTokens,
        out: &mut Buffer<u32>,
    ) -> Result<()> {
        self.argmax(batch, logits, ends, out)?;
        // SAFETY: `argmax` has just written the tokens.
        unsafe { self.sample(batch, logits, out) }
    }

    /// The index of each output's first largest logit; 0 for a row of NaN. Where an output may not end, the
    /// logits of `ends` become minus infinity first.
    fn argmax(
        &self,
        batch: &Batch,
        logits: &mut Buffer<f32>,
        ends: &EndTokens,
        out: &mut Buffer<u32>,
    ) -> Result<()> {
        let (rows, columns) = (batch.shape().outputs, batch.vocabulary);
        assert!(rows * columns <= logits.len() && rows <= out.len() && ends.highest < columns);
        // SAFETY: the arguments are those of `argmax`; the buffers hold `rows` rows, and a row every end token.
        unsafe {
            self.launch(
                &self.kernels.argmax,
                Grid(rows, 1, threads_for(columns)),
                [logits, &columns, &batch.part(Part::MayEnd), &ends.tokens, &ends.count, out],
            )
        }
    }

    pub(crate) fn check_argmax(&self, columns: usize) -> Result<()> {
        const ROWS: usize = 5;
        let (middle, last) = (columns / 2, columns - 1);
        let mut values = seeded(1, ROWS * columns);
        // By row: NaN before the best; a tie; only NaN; an end token that may win; one that may not.
        (values[0], values[last]) = (f32::NAN, 2.0);
        (values[columns + middle], values[columns + last]) = (2.0, 2.0);
        values[2 * columns..3 * columns].fill(f32::NAN);
        (values[3 * columns + middle], values[4 * columns + middle]) = (2.0, 2.0);
        let outputs: [_; ROWS] =
            std::array::from_fn(|row| Output { may_end: row < 4, ..Output::greedy(row) });

        let (mut logits, mut out, mut chosen) = (self.upload(&values)?, self.buffer(ROWS)?, [0; ROWS]);
        let batch = self.plain_batch(&[0; ROWS], columns, &outputs)?;
        self.argmax(&batch, &mut logits, &self.end_tokens(&[word(middle), word(last)])?, &mut out)?;
        self.download(&out, 0, &mut chosen)?;

        let mut expected = [0; ROWS];
        (values[4 * columns + middle], values[4 * columns + last]) = (f32::NEG_INFINITY, f32::NEG_INFINITY);
        reference_cpu()?.argmax(&values, columns, &mut expected);
        compare("argmax", &chosen.map(|token| token as f32), &expected.map(|token| token as f32), 0.0)?;
        compare("argmax", &self.floats(&logits)?[3 * columns..], &values[3 * columns..], 0.0)
    }
}

//! A prompt that a trace gives as a length and the ids of its blocks. Equal ids become equal text.

use super::words::Words;
use crate::data::plan::Calibration;

#[derive(Clone, Debug, PartialEq)]
pub struct Blocks {
    pub tokens: u32,
    /// What lies beyond these is new.
    pub ids: Vec<u64>,
    /// It has a fraction where lengths are scaled.
    pub block_tokens: f64,
    /// Decides each id's text.
    pub salt: u64,
    pub words: Words,
    pub calibration: Calibration,
}

impl Blocks {
    pub fn write(&self) -> String {
        let (mut text, mut written) = (String::new(), 0);
        let all = self.calibration.words_for_prompt(self.tokens);
        for (id, blocks) in self.ids.iter().zip(1_u32..) {
            // Rounding the running total keeps each block's error from adding up.
            let by_its_end = self.calibration.words_in(self.block_tokens * f64::from(blocks)).min(all);
            self.words.append_block(&mut text, self.salt, *id, by_its_end - written);
            written = by_its_end;
        }
        self.words.append(&mut text, all - written, &mut rand::rng());
        text
    }

    pub fn size(&self) -> usize {
        size_of_val(&self.ids[..])
    }
}

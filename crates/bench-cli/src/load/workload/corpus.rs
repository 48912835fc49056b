//! Natural text for prompts: lines drawn at random from a file, as in vLLM's `sonnet` dataset.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use rand::Rng;
use rand::seq::IndexedRandom;

use crate::data::exit::{Failure, Result};

/// The whole text is held in memory.
const LARGEST_FILE: u64 = 16 << 20;

/// No line is blank, and there is at least one.
#[derive(Clone, PartialEq)]
pub struct Corpus(Arc<[String]>);

impl Corpus {
    pub fn read(path: &Path) -> Result<Self> {
        let bad = |cause: &dyn std::fmt::Display| Failure::usage(format!("{}: {cause}", path.display()));
        let mut file = std::fs::File::open(path).map_err(|error| bad(&error))?.take(LARGEST_FILE + 1);
        let mut text = String::new();
        let read = encoding_rs_io::DecodeReaderBytes::new(&mut file).read_to_string(&mut text);
        if file.limit() == 0 {
            return Err(bad(&format!("it is over the limit of {} MiB", LARGEST_FILE >> 20)));
        }
        read.map_err(|error| bad(&error))?;
        Self::of(&text).ok_or_else(|| bad(&"it holds no text"))
    }

    fn of(text: &str) -> Option<Self> {
        let lines =
            text.trim_start_matches('\u{feff}').lines().map(str::trim).filter(|line| !line.is_empty());
        Some(Self(lines.map(str::to_owned).collect())).filter(|corpus| !corpus.0.is_empty())
    }

    /// Tells one text from another in a saved plan.
    pub fn fingerprint(&self) -> String {
        let mut digest = flate2::Crc::new();
        self.0.iter().flat_map(|line| [line.as_bytes(), b"\n"]).for_each(|bytes| digest.update(bytes));
        format!("{:08x}", digest.sum())
    }

    /// Appends `count` words, each line after a line break. The last line is cut short where the count ends.
    pub fn append(&self, text: &mut String, count: usize, rng: &mut impl Rng) {
        let lines = std::iter::from_fn(|| self.0.choose(rng));
        for (place, word) in lines.flat_map(|line| line.split_whitespace().enumerate()).take(count) {
            text.extend([if place == 0 { "\n" } else { " " }, word]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_whole_lines_up_to_the_count_of_words() {
        let mut text = String::new();
        Corpus::of("\u{feff}one  two three\r\n\r\n").unwrap().append(&mut text, 7, &mut rand::rng());
        assert_eq!(text, "\none two three\none two three\none");
        assert!(Corpus::of(" \n\t\n").is_none());
    }
}

//! Finds the parts of a secret in a text, since servers echo the start of a key that they refuse.

use std::ops::Range;

/// The shortest part that is looked for.
const WINDOW: usize = size_of::<u64>();

/// Every run of `WINDOW` characters in a secret, sorted.
pub struct Fragments(Vec<u64>);

/// Each run of ASCII, with its place. Any other might begin or end inside a character.
fn windows(text: &str) -> impl Iterator<Item = (usize, u64)> {
    let runs = text.as_bytes().array_windows::<WINDOW>().enumerate();
    runs.filter(|(_, run)| run.is_ascii()).map(|(at, run)| (at, u64::from_be_bytes(*run)))
}

impl Fragments {
    pub fn of(secret: &str) -> Self {
        let mut runs: Vec<u64> = windows(secret).map(|(_, run)| run).collect();
        runs.sort_unstable();
        Self(runs)
    }

    /// The stretches of `text` that the secret has too.
    pub fn find(&self, text: &str) -> Vec<Range<usize>> {
        let mut found: Vec<Range<usize>> = Vec::new();
        for (at, _) in windows(text).filter(|(_, run)| self.0.binary_search(run).is_ok()) {
            match found.last_mut() {
                Some(last) if at <= last.end => last.end = at + WINDOW,
                _ => found.push(at..at + WINDOW),
            }
        }
        found
    }
}

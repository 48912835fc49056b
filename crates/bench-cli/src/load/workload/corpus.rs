//! Natural text for prompts: the user's own text or code, or lines drawn at random as in vLLM's `sonnet` dataset.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use rand::Rng;
use rand::seq::IndexedRandom;

use super::file::{Opened, open};
use crate::data::exit::{Failure, Result};

/// The whole text is held in memory.
const LARGEST_FILE: u64 = 16 << 20;

const BUILT_IN: &str = "builtin:prose";
/// Folders that tools fill, whose files are not the user's own.
const NOT_OWN: [&str; 3] = ["target", "node_modules", "__pycache__"];

#[derive(Clone, Debug, PartialEq)]
pub enum Corpus {
    /// No line is blank, and there is at least one.
    Lines(Arc<[String]>),
    /// It is not blank.
    Running(Arc<str>),
}

impl Corpus {
    pub fn read(path: &Path) -> Result<Self> {
        let (text, is_whole) = read_text(path)?;
        if !is_whole {
            return Err(bad(path, format!("it is over the limit of {} MiB", LARGEST_FILE >> 20)));
        }
        Self::of(&text).ok_or_else(|| bad(path, "it holds no text"))
    }

    /// A file, or the text files below a folder. Of more than the limit, the start is used.
    pub fn read_running(path: &Path) -> Result<Self> {
        let mut text = String::new();
        if path == Path::new(BUILT_IN) {
            text = include_str!("prose.txt").into();
        } else if path.is_dir() {
            gather(path, &mut text)?;
        } else {
            text = read_text(path)?.0;
        }
        if text.trim().is_empty() {
            return Err(bad(path, "it holds no text"));
        }
        Ok(Self::Running(text.replace("\r\n", "\n").into()))
    }

    pub fn running_text(&self) -> Option<Arc<str>> {
        if let Self::Running(text) = self { Some(text.clone()) } else { None }
    }

    fn lines(&self) -> &[String] {
        if let Self::Lines(lines) = self { lines } else { &[] }
    }

    fn of(text: &str) -> Option<Self> {
        let lines =
            text.trim_start_matches('\u{feff}').lines().map(str::trim).filter(|line| !line.is_empty());
        Some(Self::Lines(lines.map(str::to_owned).collect())).filter(|corpus| !corpus.lines().is_empty())
    }

    /// Tells one text from another in a saved plan.
    pub fn fingerprint(&self) -> String {
        let mut digest = flate2::Crc::new();
        digest.update(self.running_text().unwrap_or_default().as_bytes());
        self.lines().iter().flat_map(|line| [line.as_bytes(), b"\n"]).for_each(|bytes| digest.update(bytes));
        format!("{:08x}", digest.sum())
    }

    /// Appends `count` words, each line after a line break. The last line is cut short where the count ends.
    pub fn append(&self, text: &mut String, count: usize, rng: &mut impl Rng) {
        let lines = std::iter::from_fn(|| self.lines().choose(rng));
        for (place, word) in lines.flat_map(|line| line.split_whitespace().enumerate()).take(count) {
            text.extend([if place == 0 { "\n" } else { " " }, word]);
        }
    }
}

fn bad(path: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::usage(format!("{}: {cause}", path.display()))
}

/// Up to the limit, and whether that is all.
fn read_text(path: &Path) -> Result<(String, bool)> {
    let Opened::Text(file) = open(path).map_err(|error| bad(path, error))? else {
        return Err(bad(path, "it is Parquet, not plain text; --dataset sends its rows"));
    };
    let mut bytes = Vec::new();
    file.reader.take(LARGEST_FILE + 1).read_to_end(&mut bytes).map_err(|error| bad(path, error))?;
    Ok((String::from_utf8_lossy(&bytes).into_owned(), bytes.len() as u64 <= LARGEST_FILE))
}

/// Passes over links, hidden files, where secrets are kept, and whatever is not UTF-8 text.
fn gather(folder: &Path, text: &mut String) -> Result<()> {
    let entries = std::fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let mut entries = entries.map_err(|error| bad(folder, error))?;
    entries.sort_by_key(std::fs::DirEntry::file_name);
    for entry in entries {
        let (name, room) = (
            entry.file_name().to_string_lossy().into_owned(),
            LARGEST_FILE.saturating_sub(text.len() as u64),
        );
        match entry.metadata() {
            _ if name.starts_with('.') || NOT_OWN.contains(&&*name) => {}
            Ok(kind) if kind.is_dir() => gather(&entry.path(), text)?,
            Ok(kind) if kind.is_file() && kind.len() <= room => {
                if let Some(own) =
                    std::fs::read_to_string(entry.path()).ok().filter(|own| !own.contains('\0'))
                {
                    text.extend([own.trim_start_matches('\u{feff}'), "\n"]);
                }
            }
            _ => {}
        }
    }
    Ok(())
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

//! Natural text for prompts: the user's own text or code, or lines drawn at random as in vLLM's `sonnet` dataset.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use rand::Rng;
use rand::seq::IndexedRandom;

use super::file::{Opened, open};
use crate::data::exit::{Failure, Result};
use crate::data::text::decode;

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
    let is_whole = bytes.len() as u64 <= LARGEST_FILE;
    // The limit may fall within a character.
    while !is_whole && bytes.pop().is_some_and(|byte| byte & 0xc0 == 0x80) {}
    Ok((decode(&bytes).map_err(|cause| bad(path, cause))?, is_whole))
}

/// Passes over the places where secrets are kept: hidden files, and what `.gitignore` hides, in a repository or not.
/// Also over links, and whatever is not text.
fn gather(folder: &Path, text: &mut String) -> Result<()> {
    let walk = ignore::WalkBuilder::new(folder)
        .require_git(false)
        .filter_entry(|entry| {
            // A `!` in an ignore file would bring back a hidden one.
            let name = entry.file_name().to_string_lossy();
            !name.starts_with('.') && !NOT_OWN.contains(&&*name)
        })
        .sort_by_file_name(Ord::cmp)
        .build();
    for entry in walk {
        let entry = entry.map_err(|error| bad(folder, error))?;
        let room = LARGEST_FILE.saturating_sub(text.len() as u64);
        if entry.metadata().is_ok_and(|kind| kind.is_file() && kind.len() <= room)
            && let Some(own) = std::fs::read(entry.path()).ok().and_then(|bytes| decode(&bytes).ok())
        {
            text.extend([&own, "\n"]);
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

    #[test]
    fn a_folder_gives_nothing_that_gitignore_hides() {
        let project = tempfile::tempdir().unwrap();
        let files = [
            (".gitignore", "*.pem\n!.env\n/src/local/\n"),
            ("src/.gitignore", "secrets.toml\n"),
            ("src/main.rs", "main"),
            ("src/key.pem", "SECRET"),
            ("src/secrets.toml", "SECRET"),
            ("src/.env", "SECRET"),
            ("src/local/notes.txt", "SECRET"),
            ("src/util/mod.rs", "util"),
        ];
        for (name, content) in files {
            let path = project.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, content).unwrap();
        }
        std::os::unix::fs::symlink(project.path().join("src/key.pem"), project.path().join("src/link"))
            .unwrap();
        for folder in [project.path().to_owned(), project.path().join("src")] {
            assert_eq!(Corpus::read_running(&folder).unwrap(), Corpus::Running("main\nutil\n".into()));
        }
    }

    #[test]
    fn a_file_in_another_encoding_is_refused_with_the_way_to_save_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, b"Caf\xe9 au lait").unwrap();
        assert!(Corpus::read_running(file.path()).unwrap_err().message.contains("save it as UTF-8"));
    }
}

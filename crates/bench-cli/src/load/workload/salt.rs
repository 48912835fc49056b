//! Fresh words in front of a file's rows, so that no cache knows them from an earlier run, step or pass.

use rand::Rng;

use super::file::Row;
use super::prefixes::TEXT_BLOCK_BYTES;
use super::words::{SALT_WORDS, Words};
use crate::load::constraints::Tools;
use crate::load::message::{Message, Part};

/// The rows of a pass through a file that get the words.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SaltedRows {
    #[default]
    None,
    /// Those long enough for a prefix cache to keep. Three words would only distort the others.
    Cacheable,
    All,
}

/// The same for all rows of a pass, so that they still share what they shared.
#[derive(Default)]
pub struct Salt {
    words: String,
    rows: SaltedRows,
}

impl Salt {
    pub fn new(words: &Words, rows: SaltedRows, rng: &mut impl Rng) -> Self {
        let mut text = String::new();
        words.append(&mut text, SALT_WORDS, rng);
        Self { words: format!("{} ", text.trim_start()), rows }
    }

    /// `turns` is how many of the row's are sent.
    pub fn is_for(&self, row: &Row, turns: usize) -> bool {
        let messages = || row.turns.iter().take(turns).flat_map(|turn| turn.input.messages());
        let bytes = || {
            let texts = messages().map(|message| message.text().len());
            let tools = row.tools.as_ref().map(|tools| tools.bytes);
            texts.chain(row.documents.iter().map(String::len)).chain(tools).sum::<usize>()
        };
        match self.rows {
            SaltedRows::None => false,
            SaltedRows::Cacheable => {
                bytes() >= TEXT_BLOCK_BYTES || messages().any(|message| message.media().next().is_some())
            }
            SaltedRows::All => true,
        }
    }

    /// A cache matches from the very start, be that a system text or a picture.
    pub fn add_to_messages(&self, messages: &mut [Message]) {
        let Some(first) = messages.first_mut() else { return };
        match first.parts.first_mut() {
            Some(Part::Text(text) | Part::ToolResult { text, .. }) => text.insert_str(0, &self.words),
            _ => first.parts.insert(0, Part::Text(self.words.clone())),
        }
    }

    /// Many chat templates put the tools before every message.
    pub fn add_to_tools(&self, tools: &mut Tools) {
        if let Some(first) = tools.functions.first_mut().and_then(|function| function.as_object_mut()) {
            let description = first.get("description").and_then(|text| text.as_str()).unwrap_or_default();
            first.insert("description".into(), format!("{}{description}", self.words).into());
        }
    }
}

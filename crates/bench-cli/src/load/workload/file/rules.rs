//! Which of a file's rows are used, under what names, and what other files they may name.

use std::path::PathBuf;

use serde_json::Value;

use super::row::Row;
use crate::data::data_file::SampleTotals;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RowRules {
    /// Only the rows in which this field has this text.
    pub only: Option<(&'static str, String)>,
    /// A field's name in the file, and the name that it is read under.
    pub renamed: Vec<(String, &'static str)>,
    pub lengths: Option<LengthLimits>,
    /// Rows may name images and audio below it, as well as below the file's own folder.
    pub media_root: Option<PathBuf>,
}

/// In tokens, of a conversation's first request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LengthLimits {
    pub longest_prompt: u32,
    pub longest_total: u32,
    /// Takes the place of the row's own output length.
    pub output: Option<u32>,
}

impl RowRules {
    /// The item with its fields renamed, unless it is left out.
    pub(super) fn select(&self, mut item: Value) -> Option<Value> {
        if let Some((field, wanted)) = &self.only {
            item.as_object_mut()?.shift_remove(*field).filter(|value| value == wanted)?;
        }
        if let Some(fields) = item.as_object_mut() {
            let renamed = self.renamed.iter().filter(|(theirs, ours)| theirs != ours);
            // All are taken out first, since one's new name may be another's old one.
            let moved: Vec<_> = renamed
                .filter_map(|(theirs, ours)| Some((ours.to_string(), fields.shift_remove(theirs)?)))
                .collect();
            fields.extend(moved);
        }
        Some(item)
    }

    pub(super) fn allows(&self, row: &Row) -> bool {
        let Some(limits) = self.lengths else { return true };
        let mut first = SampleTotals::default();
        Row { turns: row.turns.iter().take(1).cloned().collect(), ..Row::default() }.add_to(&mut first);
        let output = limits.output.map_or(first.output_tokens, f64::from);
        first.input_tokens <= limits.longest_prompt.into()
            && first.input_tokens + output <= limits.longest_total.into()
    }

    /// Why rows are left out, to follow "since".
    pub(super) fn reason(&self) -> String {
        let only = self.only.iter().map(|(field, wanted)| format!("their `{field}` is not {wanted}"));
        let lengths = self.lengths.iter().map(|limits| {
            format!(
                "their prompt is over about {} tokens, or over {} with its answer",
                limits.longest_prompt, limits.longest_total
            )
        });
        only.chain(lengths).collect::<Vec<_>>().join(", or ")
    }
}

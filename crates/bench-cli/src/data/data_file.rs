//! A dataset or trace as the plan describes it. Its rows are not part of the plan.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::class::ClassName;
use crate::data::units::{Micros, Span, to_seconds};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataFile {
    /// The file, as it was named.
    pub path: String,
    /// A hash of the rows' content, however the file spells it.
    pub fingerprint: String,
    /// The requests in the whole file.
    pub requests: u64,
    /// The conversations that are used; beyond so many, a step uses them again.
    pub kept: u64,
    /// Its rows have documents to rank.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_documents: bool,
    /// The classes that a trace's rows name, each with its requests.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub classes: BTreeMap<ClassName, u64>,
    /// Only for planning, so it is not saved.
    #[serde(skip)]
    pub sample: SampleTotals,
}

impl PartialEq for DataFile {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

/// Totals over the conversations of a file that a run uses.
#[derive(Clone, Debug, Default)]
pub struct SampleTotals {
    /// Tells apart the samples that one run takes of one file.
    pub id: u64,
    /// Where its rows may name files, beside its own folder.
    pub media_root: Option<PathBuf>,
    /// How many conversations have so many turns.
    pub conversations_by_turns: BTreeMap<u64, u64>,
    pub input_tokens: f64,
    pub output_tokens: f64,
    /// The earliest and latest row's time, in microseconds.
    pub times: Option<(i64, i64)>,
    pub longest_by_turn: Vec<Longest>,
    pub holds: Contents,
    pub requests_by_class: BTreeMap<ClassName, u64>,
    /// The count and the sum of the recorded pauses, by their number of binary digits.
    pub pauses: BTreeMap<u32, (u64, f64)>,
    pub longest_pause: Micros,
}

/// The most tokens that a turn has in any conversation, history included.
#[derive(Clone, Copy, Debug, Default)]
pub struct Longest {
    pub prompt: f64,
    pub with_answer: f64,
}

/// What a file holds besides plain text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contents {
    pub agent_sessions: bool,
    /// Lengths as numbers, for which llmbench writes the text.
    pub lengths: bool,
    /// Tools that are offered.
    pub tools: bool,
    /// JSON schemas that answers are held to.
    pub schemas: bool,
    pub images: bool,
    pub audio: bool,
    /// Images or audio by URL, which the server has to fetch.
    pub links: bool,
    /// A conversation has no audio.
    pub rows_without_audio: bool,
    /// A row has documents to rank.
    pub documents: bool,
}

impl SampleTotals {
    /// With at most `turns` of each conversation.
    pub fn requests(&self, turns: Option<u32>) -> u64 {
        let most = turns.map_or(u64::MAX, u64::from);
        self.conversations_by_turns.iter().map(|(turns, count)| most.min(*turns) * count).sum()
    }

    pub fn add_pause(&mut self, pause: Micros) {
        let (count, seconds) = self.pauses.entry(Micros::BITS - pause.leading_zeros()).or_default();
        (*count, *seconds) = (*count + 1, *seconds + to_seconds(pause));
        self.longest_pause = self.longest_pause.max(pause);
    }

    /// Before a request, in seconds, with none longer than about `most`.
    pub fn mean_pause_s(&self, most: Option<Span>) -> f64 {
        let most_s = to_seconds(most.map_or(Span::LONGEST, |most| most.0));
        let capped = self.pauses.values().map(|(count, seconds)| seconds.min(*count as f64 * most_s));
        capped.sum::<f64>() / self.requests(None).max(1) as f64
    }

    /// From the first row's time to the last's.
    pub fn span(&self) -> Span {
        Span(self.times.map_or(0, |(first, last)| last.abs_diff(first)))
    }

    /// A request's mean input and output in tokens.
    pub fn mean_lengths(&self) -> (f64, f64) {
        let requests = self.requests(None).max(1) as f64;
        (self.input_tokens / requests, self.output_tokens / requests)
    }
}

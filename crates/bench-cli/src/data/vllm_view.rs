//! Where the client of `vllm bench serve` would have seen a stream otherwise than its record has it.

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::units::Micros;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct VllmView {
    /// The chunks that it times beyond the record's: those without text, and those of other choices.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub also_timed_us: Vec<Micros>,
    /// The record's chunks that it passes over.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub untimed_us: Vec<Micros>,
    /// The tokens that it would count, where they differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_tokens: Option<u32>,
    /// Whether it would count the request as completed, where that differs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completed: Option<bool>,
}

impl VllmView {
    /// The chunks that it times, given those of the record.
    pub fn chunks_us(&self, own: &[Micros]) -> Vec<Micros> {
        let kept = own.iter().merge_join_by(&self.untimed_us, Ord::cmp).filter(|chunk| chunk.is_left());
        kept.map(|chunk| chunk.into_left()).merge(&self.also_timed_us).copied().collect()
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.also_timed_us[..]) + size_of_val(&self.untimed_us[..])
    }
}

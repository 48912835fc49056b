//! How well the shards of a step ran at the same time.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::Serialize;

use crate::data::plan::StepPlan;
use crate::data::timeline::StepEnd;
use crate::data::units::{Micros, to_ms};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Overlap {
    /// The part of the step in which every shard was sending, from 0 to 1.
    pub share: f64,
    /// The rest of the step.
    pub apart_ms: f64,
    /// From the first shard's beginning to the last's.
    pub start_skew_ms: f64,
    /// The shard that began last.
    pub last_to_begin: u32,
}

impl Overlap {
    /// Absent unless two shards had something to send.
    pub fn of(
        plan: &StepPlan,
        senders: &BTreeSet<u32>,
        ends: &[StepEnd],
        longest_conversation: Micros,
    ) -> Option<Self> {
        let spans: Vec<(u32, Micros, Micros)> = (ends.iter())
            .filter_map(|end| {
                let shard = end.shard.filter(|shard| senders.contains(shard))?;
                Some((shard, end.began_us?, end.at_us.saturating_sub(end.began_us?)))
            })
            .collect();
        let longest = spans.iter().map(|(.., length)| *length).max().filter(|_| spans.len() > 1)?;
        // One run's users also stop up to a conversation apart, and arrivals follow one schedule to its end.
        let slack = match plan.load.pattern.concurrency() {
            Some(_) => longest_conversation,
            None => longest,
        };
        let ends = || {
            spans
                .iter()
                .map(|(_, began, length)| began.saturating_add(longest.min(length.saturating_add(slack))))
        };
        let first_began = spans.iter().map(|(_, began, _)| *began).min()?;
        let (last_to_begin, last_began, _) = *spans.iter().max_by_key(|(_, began, _)| *began)?;
        let (together, whole) = (ends().min()?.saturating_sub(last_began), ends().max()? - first_began);
        Some(Self {
            share: together as f64 / whole.max(1) as f64,
            apart_ms: to_ms(whole - together),
            start_skew_ms: to_ms(last_began - first_began),
            last_to_begin,
        })
    }

    pub fn is_poor(&self) -> bool {
        const LEAST_SHARE: f64 = 0.9;
        // Clocks that NTP keeps differ by less.
        const CLOCK_ERROR_MS: f64 = 20.0;
        self.share < LEAST_SHARE && self.apart_ms > CLOCK_ERROR_MS
    }
}

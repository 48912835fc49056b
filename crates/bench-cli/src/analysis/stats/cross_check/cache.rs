//! The step's one cache hit rate: from the replies, or else from the server's counters.

use schemars::JsonSchema;
use serde::Serialize;

use super::disagreement::{Disagreement, Subject};
use super::sent::Sent;
use crate::data::record::Record;

/// Of the prompts' tokens. Less changes no reading of a TTFT.
pub const NOTABLE_UNPLANNED_SHARE: f64 = 0.1;
/// Counters that hold at most this much besides the answered requests are a witness against their replies.
const SAME_REQUESTS: f64 = 1.1;
/// More than those other requests can account for.
const WIDEST_GAP: f64 = 0.15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HitSource {
    Replies,
    Metrics,
}

/// What successful replies say of the cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheCounts {
    cached: f64,
    /// The prompts of the replies that have a count, and of those that have none.
    told: f64,
    untold: f64,
    has_a_zero: bool,
}

impl CacheCounts {
    pub fn add(&mut self, record: &Record) {
        let Some(input) = record.input_tokens.filter(|_| record.is_ok()).map(f64::from) else { return };
        let Some(cached) = record.cached_tokens else { return self.untold += input };
        (self.cached, self.told) = (self.cached + f64::from(cached), self.told + input);
        self.has_a_zero |= cached == 0;
    }

    /// Some servers give a count only for a hit. One that has been seen to give a zero is not among them.
    pub fn missing_means_zero(&self) -> bool {
        self.told > 0.0 && !self.has_a_zero
    }

    /// A missing count that is not zero is unknown, and its prompt is in neither half.
    pub fn rate(&self, missing_means_zero: bool) -> Option<f64> {
        let whole = self.told + if missing_means_zero { self.untold } else { 0.0 };
        (whole > 0.0).then(|| self.cached / whole)
    }
}

/// The hit rate by the server's counters, and the prompt tokens that they cover.
#[derive(Clone, Copy)]
pub struct Counters {
    pub rate: f64,
    pub prompt_tokens: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HitRate {
    pub rate: f64,
    pub source: HitSource,
    /// The hits beyond what could hit, as a share of the prompts for which that is known.
    pub unplanned_share: Option<f64>,
}

#[derive(Debug, Default)]
pub struct CacheCheck {
    pub replies: CacheCounts,
    /// Some reply's count was struck out, so the rest are no fair sample.
    pub replies_are_void: bool,
    /// Random words are never sent twice. Text from a file may be, and `--extra-body` may replace the prompt.
    prompts_may_repeat: bool,
    unplanned_tokens: f64,
}

impl CacheCheck {
    pub fn new(prompts_may_repeat: bool) -> Self {
        Self { prompts_may_repeat, ..Self::default() }
    }

    pub fn add(&mut self, record: &Record, could_hit: Option<f64>) {
        self.replies.add(record);
        if let Some((cached, could_hit)) = record.cached_tokens.filter(|_| record.is_ok()).zip(could_hit) {
            self.unplanned_tokens += (f64::from(cached) - could_hit).max(0.0);
        }
    }

    /// Whether the replies leave nothing for counters to add.
    pub fn replies_suffice(&self) -> bool {
        let replies = &self.replies;
        !self.replies_are_void
            && replies.told > 0.0
            && (replies.missing_means_zero() || replies.untold == 0.0)
    }

    pub fn hit_rate(&self, counters: Option<Counters>, sent: &Sent) -> Result<Option<HitRate>, Disagreement> {
        let share_of_judged =
            |tokens: f64| (sent.judged_tokens > 0.0).then(|| (tokens / sent.judged_tokens).clamp(0.0, 1.0));
        let replies = self.replies.rate(self.replies.missing_means_zero()).filter(|_| !self.replies_are_void);
        let replies = replies.map(|rate| HitRate {
            rate,
            source: HitSource::Replies,
            unplanned_share: share_of_judged(self.unplanned_tokens),
        });
        let metrics = counters.map(|Counters { rate, .. }| HitRate {
            rate,
            source: HitSource::Metrics,
            // The misses must at least hold all that was new.
            unplanned_share: (sent.prompt_tokens())
                .and_then(|(_, most)| share_of_judged(sent.new_tokens - (1.0 - rate) * most)),
        });
        let Some(best) = (if self.replies_suffice() { replies } else { metrics.or(replies) }) else {
            return Ok(None);
        };
        let refuse = |seen| Err(Disagreement::of_step(Subject::CacheHits, seen));
        let percent = 100.0 * best.rate;
        // Counters may overlook a tier of the cache, so only their surplus speaks against the replies.
        let contradicts = |counters: &Counters| {
            let tokens = counters.prompt_tokens.zip(sent.prompt_tokens());
            tokens.is_some_and(|(theirs, (ours, _))| theirs <= SAME_REQUESTS * ours)
                && counters.rate > best.rate + WIDEST_GAP
        };
        if let Some(counters) = counters.filter(contradicts) {
            let theirs = 100.0 * counters.rate;
            refuse(format!(
                "the replies count {percent:.0}% of the prompt tokens as cached, and the metrics {theirs:.0}%"
            ))
        } else if best.unplanned_share > Some(NOTABLE_UNPLANNED_SHARE) && !self.prompts_may_repeat {
            refuse(format!(
                "the server counts {percent:.0}% of the prompt tokens as cached, among them text that is certainly \
                 new, as one with a separate prefill does"
            ))
        } else {
            Ok(Some(best))
        }
    }
}

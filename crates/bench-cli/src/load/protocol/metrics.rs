//! A series on a Prometheus page, and the quantities that protocols map their servers' series to.

use prometheus_scraper::borrowed::{LabelPair, MetricValue};
use prometheus_scraper::{TextFormat, text_parse_family};

pub const METRICS_PATH: &str = "/metrics";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quantity {
    Queued,
    Running,
    /// Queued and running together, from a server that does not count the running apart.
    InFlight,
    KvUse,
    KvBlocksUsed,
    KvBlocks,
    /// Requests that are preempted just now. Each rise counts.
    Paused,
    /// Of speculative decoding, in an engine's latest batches.
    AcceptRate,
    AcceptLength,
    /// The gauges of a server that publishes this move only when it grows.
    Refreshes,
    Preemptions,
    /// Each request's prompt counts once in these. The first is the sum of the other two.
    PromptTokens,
    CachedTokens,
    UncachedTokens,
    /// The prompts of requests that have ended, where only those count in `CachedTokens`.
    EndedPromptTokens,
    /// The requests in `PromptTokens` and in `CachedTokens`, where they may differ.
    PromptsCounted,
    CachedCounted,
    /// Tokens that were looked up in the engine's own cache, and found.
    Queries,
    Hits,
    /// The same for a cache outside it, which is asked for what the engine's own lacks.
    ExternalQueries,
    ExternalHits,
    QueriedBlocks,
    ReusedBlocks,
    MissedBlocks,
    /// The drafts of speculative decoding, their tokens, and those of them that were kept.
    Drafts,
    DraftTokens,
    AcceptedTokens,
    /// The same of requests that have ended, by position in the draft.
    FirstDraftTokens,
    LaterDraftTokens,
    EndedAcceptedTokens,
    /// Of requests that have ended: the steps that checked a draft, all tokens, and the requests.
    Verifications,
    OutputTokens,
    EndedRequests,
}

impl Quantity {
    /// Whether it runs from the server's start, and never falls.
    pub fn is_counter(self) -> bool {
        use Quantity::*;
        !matches!(
            self,
            Queued
                | Running
                | InFlight
                | KvUse
                | KvBlocksUsed
                | KvBlocks
                | Paused
                | AcceptRate
                | AcceptLength
        )
    }

    /// Whether its series in one engine are parts of a whole. Otherwise they are an old and a new name.
    pub fn adds_up(self) -> bool {
        !matches!(self, Self::InFlight | Self::KvUse | Self::AcceptRate | Self::AcceptLength)
    }

    /// Several servers have taken over vLLM's names for these.
    pub fn of_speculation(name: &str) -> Option<Self> {
        Some(match name {
            "spec_decode_num_drafts_total" => Self::Drafts,
            "spec_decode_num_draft_tokens_total" => Self::DraftTokens,
            "spec_decode_num_accepted_tokens_total" => Self::AcceptedTokens,
            _ => return None,
        })
    }
}

/// One line of a page. Lines are parsed singly, so that a broken one costs only itself.
pub struct Series<'a> {
    pub name: std::borrow::Cow<'a, str>,
    labels: Vec<LabelPair<'a>>,
    pub value: f64,
}

impl<'a> Series<'a> {
    /// `None` for a comment, a broken line, or a value that is no count or share.
    pub fn parse(line: &'a str) -> Option<Self> {
        let mut family = text_parse_family(line, TextFormat::Prometheus).ok()?;
        let metric = family.metric.pop()?;
        let MetricValue::Untyped(value) = metric.value else { return None };
        let value = Some(value.as_f64()).filter(|value| (0.0..1e18).contains(value))?;
        Some(Self { name: family.name, labels: metric.label, value })
    }

    /// The rest of the name after `prefix` and a colon, which some collectors turn into an underscore.
    pub fn name_after(&self, prefix: &str) -> Option<&str> {
        self.name.strip_prefix(prefix)?.strip_prefix([':', '_'])
    }

    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.labels.iter().map(|label| (&*label.name, &*label.value))
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels().find(|(own, _)| *own == name).map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Series;

    #[test]
    fn labels_may_hold_anything_and_a_timestamp_may_follow() {
        let series = Series::parse(r#"a:b{model="x} 9,\"y\\", kind="used",} 2.5e1 1700000000"#).unwrap();
        assert_eq!((&*series.name, series.label("kind"), series.value), ("a:b", Some("used"), 25.0));
    }

    #[test]
    fn what_is_no_count_is_left_out() {
        for line in ["", "# TYPE a 1", "a", "a NaN", "a +Inf", "a -1", "a{b=\"c} 1", "{\"json\": 1}"] {
            assert!(Series::parse(line).is_none(), "{line}");
        }
    }

    proptest! {
        #[test]
        fn any_line_gives_a_finite_value_or_none(line in r#"(a|é|\{|\}|=|"|\\|,| |1|e999|b="c"){0,16}"#) {
            prop_assert!(Series::parse(&line).is_none_or(|series| series.value.is_finite()));
        }
    }
}

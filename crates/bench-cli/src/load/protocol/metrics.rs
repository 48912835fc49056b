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
    /// Counters of prompt tokens, or of blocks of them.
    Hits,
    Misses,
    Queries,
    /// A gauge, from a server without those counters.
    HitRate,
    /// A counter, or a gauge of paused requests: each rise counts.
    Preemptions,
    /// Counters of speculative decoding: the drafts, their tokens, and those of them that were kept.
    Drafts,
    DraftTokens,
    AcceptedTokens,
    /// Gauges, from a server without those counters.
    AcceptRate,
    AcceptLength,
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

    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.iter().find(|label| label.name == name).map(|label| &*label.value)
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

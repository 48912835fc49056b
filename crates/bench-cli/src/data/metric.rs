//! The names of what is measured, as SLOs, gate limits, comparisons and reports all spell them.

use std::fmt;
use std::str::FromStr;

use crate::data::text;
use crate::data::units::serde_as_text;

/// A latency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    Ttft,
    Tpot,
    Itl,
    E2e,
    /// To the first output that is not reasoning.
    #[serde(rename = "first_answer")]
    FirstAnswer,
}

/// One number that sums up the samples of a latency.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Statistic {
    Mean,
    /// Above 0 and below 100.
    Percentile(f64),
    Max,
}
serde_as_text!(Statistic);

/// One number of a step: `ttft.p99`, `throughput`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Figure {
    Latency(Metric, Statistic),
    /// Output tokens a second.
    Throughput,
    /// Finished requests a second.
    Requests,
    /// The share of requests that failed.
    Errors,
    /// The share of judged replies that kept to their tools or schema.
    Valid,
}
serde_as_text!(Figure);

impl Metric {
    /// Those that every report shows.
    pub const ALL: [Self; 4] = [Self::Ttft, Self::Tpot, Self::Itl, Self::E2e];
    /// With the one that differs from TTFT only for a model that reasons.
    pub const EVERY: [Self; 5] = [Self::Ttft, Self::Tpot, Self::Itl, Self::E2e, Self::FirstAnswer];

    pub fn name(self) -> &'static str {
        ["ttft", "tpot", "itl", "e2e", "first_answer"][self as usize]
    }

    /// Also knows vLLM's `e2el`.
    pub fn named(name: &str) -> Option<Self> {
        Self::EVERY
            .into_iter()
            .find(|known| known.name() == name.replace('-', "_"))
            .or((name == "e2el").then_some(Self::E2e))
    }
}

impl Statistic {
    pub const P50: Self = Self::Percentile(50.0);
    pub const P90: Self = Self::Percentile(90.0);
    pub const P95: Self = Self::Percentile(95.0);
    pub const P99: Self = Self::Percentile(99.0);
    /// Those that every step states.
    pub const USUAL: [Self; 6] = [Self::Mean, Self::P50, Self::P90, Self::P95, Self::P99, Self::Max];
}

impl FromStr for Statistic {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let percent = name.strip_prefix('p').and_then(|percent| percent.parse().ok());
        match (name, percent) {
            ("mean", _) => Ok(Self::Mean),
            ("median", _) => Ok(Self::P50),
            ("max", _) => Ok(Self::Max),
            (_, Some(percent)) if percent > 0.0 && percent < 100.0 => Ok(Self::Percentile(percent)),
            _ => Err("not a statistic"),
        }
    }
}

impl Figure {
    const OTHERS: [Self; 4] = [Self::Errors, Self::Throughput, Self::Requests, Self::Valid];

    /// Its name without the statistic.
    pub fn metric_name(self) -> &'static str {
        match self {
            Self::Latency(metric, _) => metric.name(),
            Self::Throughput => "throughput",
            Self::Requests => "requests",
            Self::Errors => "errors",
            Self::Valid => "valid_share",
        }
    }

    pub fn more_is_better(self) -> bool {
        matches!(self, Self::Throughput | Self::Requests | Self::Valid)
    }

    /// Two shares are compared by their difference, and other figures by their ratio.
    pub fn is_share(self) -> bool {
        matches!(self, Self::Errors | Self::Valid)
    }

    pub fn needs_streaming(self) -> bool {
        matches!(self, Self::Latency(metric, _) if metric != Metric::E2e)
    }
}

impl FromStr for Figure {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let (first, statistic) = name.split_once('.').unwrap_or((name, ""));
        if let Some(metric) = Metric::named(first) {
            return statistic.parse().map(|statistic| Self::Latency(metric, statistic)).map_err(|_| {
                format!("say which figure of it: {first}.p99, {first}.p50, {first}.mean or {first}.max")
            });
        }
        let name = if matches!(name, "valid" | "valid-share") { "valid_share" } else { name };
        Self::OTHERS.into_iter().find(|known| known.metric_name() == name).ok_or_else(|| {
            let known = [&Metric::EVERY.map(Metric::name)[..], &Self::OTHERS.map(Self::metric_name)].concat();
            let hint = text::closest(first, known.clone())
                .map(|near| format!(" (did you mean {near}?)"))
                .unwrap_or_default();
            format!("unknown metric {first:?}{hint}; there are {}", known.join(", "))
        })
    }
}

impl fmt::Display for Statistic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mean => f.write_str("mean"),
            Self::Percentile(percent) => write!(f, "p{percent}"),
            Self::Max => f.write_str("max"),
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latency(metric, statistic) => write!(f, "{}.{statistic}", metric.name()),
            other => f.write_str(other.metric_name()),
        }
    }
}

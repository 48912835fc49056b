//! What a gate checks and how much worse each figure may get: `5%`, `ttft.p99=20%`, `errors=0.5%`, `tpot=off`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Turns;
use crate::plan::Mode;
use crate::stats::Distribution;
use crate::units::{number_and_unit, serde_as_text};

const DEFAULT_LIMIT: f64 = 0.05;
const DEFAULT_ERROR_LIMIT: f64 = 0.01;
const LATENCIES: [&str; 4] = ["ttft", "tpot", "itl", "e2e"];

/// How a run is to be gated. It is saved with the plan, and `gate`'s flags go over it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GatePlan {
    /// A later entry overrides an earlier one for the same figure.
    pub max_regression: Vec<Limit>,
    pub noise: Option<f64>,
    /// Set when the run holds both sides of a comparison.
    pub turns: Option<Turns>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Figure {
    /// A metric and one of its statistics.
    Latency(&'static str, &'static str),
    Throughput,
    Errors,
}
serde_as_text!(Figure);

#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    text: String,
    /// Absent for all the default figures but the error rate.
    figure: Option<Figure>,
    /// Absent when the figure is not gated.
    share: Option<f64>,
}
serde_as_text!(Limit);

impl GatePlan {
    /// Each gated figure of a step in `mode`, with its limit.
    pub fn limits(&self, mode: Mode) -> Vec<(Figure, f64)> {
        let general = self.max_regression.iter().rfind(|limit| limit.figure.is_none());
        let general = general.map_or(Some(DEFAULT_LIMIT), |limit| limit.share);
        let medians: &[&str] = if mode == Mode::Stream { &["ttft", "tpot"] } else { &["e2e"] };
        let mut limits: Vec<_> =
            medians.iter().map(|metric| (Figure::Latency(metric, "p50"), general)).collect();
        limits.extend([(Figure::Throughput, general), (Figure::Errors, Some(DEFAULT_ERROR_LIMIT))]);
        for (figure, share) in
            self.max_regression.iter().filter_map(|limit| Some((limit.figure?, limit.share)))
        {
            match limits.iter_mut().find(|(known, _)| *known == figure) {
                Some(known) => known.1 = share,
                None => limits.push((figure, share)),
            }
        }
        limits.into_iter().filter_map(|(figure, share)| Some((figure, share?))).collect()
    }
}

impl Figure {
    /// What `compare` shows.
    pub const SHOWN: [Self; 9] = [
        Self::Latency("ttft", "p50"),
        Self::Latency("ttft", "p99"),
        Self::Latency("tpot", "p50"),
        Self::Latency("tpot", "p99"),
        Self::Latency("itl", "p99"),
        Self::Latency("e2e", "p50"),
        Self::Latency("e2e", "p99"),
        Self::Throughput,
        Self::Errors,
    ];

    /// Onto the scale on which figures are compared: differences are even there, and more is worse.
    pub fn to_scale(self, value: f64) -> f64 {
        match self {
            Self::Latency(..) => value.ln(),
            Self::Throughput => -value.ln(),
            Self::Errors => value,
        }
    }

    /// Back from that scale. A shift gives a ratio, or for the error rate a difference.
    pub fn off_scale(self, value: f64) -> f64 {
        match self {
            Self::Latency(..) => value.exp(),
            Self::Throughput => (-value).exp(),
            Self::Errors => value,
        }
    }

    /// The shift that a regression by `share` makes.
    pub fn shift_of(self, share: f64) -> f64 {
        self.to_scale(match self {
            Self::Latency(..) => 1.0 + share,
            Self::Throughput => (1.0 - share).max(1e-3),
            Self::Errors => share,
        })
    }
}

impl FromStr for Figure {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let (metric, statistic) = name.split_once('.').unwrap_or((name, "p50"));
        let statistic = if statistic == "median" { "p50" } else { statistic };
        let statistics = Distribution::STATISTICS.map(|(name, _)| name);
        match LATENCIES.into_iter().find(|known| *known == metric) {
            Some(metric) => (statistics.into_iter().find(|known| *known == statistic))
                .map(|statistic| Self::Latency(metric, statistic))
                .ok_or_else(|| format!("{metric} has {}", statistics.join(", "))),
            None if name == "throughput" => Ok(Self::Throughput),
            None if name == "errors" => Ok(Self::Errors),
            None => Err(format!(
                "unknown metric {name:?}; there are {}, throughput, errors",
                LATENCIES.join(", ")
            )),
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latency(metric, statistic) => write!(f, "{metric}.{statistic}"),
            Self::Throughput => f.write_str("throughput"),
            Self::Errors => f.write_str("errors"),
        }
    }
}

impl FromStr for Limit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text: String = text.to_lowercase().split_whitespace().collect();
        let (figure, value) = match text.split_once('=') {
            Some((figure, value)) => (Some(figure.parse()?), value),
            None => (None, text.as_str()),
        };
        let share = match number_and_unit(value) {
            Some((percent, "%")) if percent <= 1e6 => Some(percent / 100.0),
            Some((fraction, "")) if fraction < 1.0 => Some(fraction),
            _ if value == "off" && figure == Some(Figure::Errors) => {
                return Err(
                    "errors are always gated, or shedding load would pass as speed; raise their limit".into(),
                );
            }
            _ if value == "off" => None,
            _ => return Err("write a limit such as 5%, ttft.p99=20%, errors=0.5% or tpot=off".into()),
        };
        Ok(Self { figure, share, text })
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(given: &[&str], mode: Mode) -> String {
        let max_regression = given.iter().map(|limit| limit.parse().unwrap()).collect();
        let limits = GatePlan { max_regression, ..GatePlan::default() }.limits(mode);
        limits.iter().map(|(figure, share)| format!("{figure} {share}")).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn a_named_limit_wins_over_the_general_one_which_leaves_errors_alone() {
        assert_eq!(limits(&[], Mode::NonStream), "e2e.p50 0.05, throughput 0.05, errors 0.01");
        assert_eq!(
            limits(&["TTFT=10%", "50%", "tpot=off", "itl.p99=200%"], Mode::Stream),
            "ttft.p50 0.1, throughput 0.5, errors 0.01, itl.p99 2"
        );
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, hint) in [
            ("5", "5%"),
            ("-5%", "5%"),
            ("ttft.p42=5%", "p99"),
            ("speed=5%", "throughput"),
            ("errors=off", "always"),
        ] {
            assert!(text.parse::<Limit>().unwrap_err().contains(hint), "{text}");
        }
    }
}

//! What a gate checks and how much worse each figure may get: `5%`, `ttft.p99=20%`, `errors=0.5%`, `tpot=off`.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::mode::Mode;
use crate::data::turns::Turns;
use crate::data::units::{number_and_unit, serde_as_text};

const DEFAULT_LIMIT: f64 = 0.05;
const DEFAULT_ERROR_LIMIT: f64 = 0.01;
const DEFAULT_VALID_LIMIT: f64 = 0.05;

/// How a run is to be gated. It is saved with the plan, and `gate`'s flags go over it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GatePlan {
    /// How much worse each figure may get. A later entry overrides an earlier one for the same figure.
    pub max_regression: Vec<Limit>,
    /// The stated standard deviation between whole runs of one server.
    pub noise: Option<f64>,
    /// Settings in which runs may differ, and findings that do not keep the gate from passing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow: Vec<String>,
    /// Set when the run holds both sides of a comparison.
    pub turns: Option<Turns>,
}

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
    /// The default, with `figures` checked too.
    pub fn following(figures: &[Figure]) -> Self {
        let limit = |figure: &Figure| Limit {
            text: format!("{figure}={DEFAULT_LIMIT}"),
            figure: Some(*figure),
            share: Some(DEFAULT_LIMIT),
        };
        Self { max_regression: figures.iter().map(limit).collect(), ..Self::default() }
    }

    /// Each gated figure of a step in `mode`, with its limit.
    pub fn limits(&self, mode: Mode) -> Vec<(Figure, f64)> {
        self.limits_with(mode, &[])
    }

    /// The same for a step whose replies are held to tools or a schema. Giving those up would pass as speed.
    pub fn limits_of_constrained(&self, mode: Mode) -> Vec<(Figure, f64)> {
        self.limits_with(mode, &[(Figure::Valid, Some(DEFAULT_VALID_LIMIT))])
    }

    fn limits_with(&self, mode: Mode, further: &[(Figure, Option<f64>)]) -> Vec<(Figure, f64)> {
        let general = self.max_regression.iter().rfind(|limit| limit.figure.is_none());
        let general = general.map_or(Some(DEFAULT_LIMIT), |limit| limit.share);
        let medians: &[Metric] =
            if mode == Mode::Stream { &[Metric::Ttft, Metric::Tpot] } else { &[Metric::E2e] };
        let mut limits: Vec<_> =
            medians.iter().map(|metric| (Figure::Latency(*metric, Statistic::P50), general)).collect();
        limits.extend([(Figure::Throughput, general), (Figure::Errors, Some(DEFAULT_ERROR_LIMIT))]);
        limits.extend(further);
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

impl FromStr for Limit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text: String = text.to_lowercase().split_whitespace().collect();
        let (figure, value) = match text.split_once('=') {
            Some((name, value)) => {
                let median = Metric::named(name).map(|metric| Figure::Latency(metric, Statistic::P50));
                (Some(median.map_or_else(|| name.parse(), Ok)?), value)
            }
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
            ("ttft.p142=5%", "p99"),
            ("speed=5%", "throughput"),
            ("errors=off", "always"),
        ] {
            assert!(text.parse::<Limit>().unwrap_err().contains(hint), "{text}");
        }
    }
}

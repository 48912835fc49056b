//! Service-level objectives as users write them: `ttft.p99<500ms`, `errors<1%`, `throughput>1000`.

mod verdict;

use crate::text;
use crate::units::{self, micros_in, number_and_unit, serde_as_text};
pub use verdict::{Check, SloSummary, Verdict};

#[derive(Clone, Debug, PartialEq)]
pub struct Slo {
    text: String,
    pub measure: Measure,
    /// In microseconds for a latency, else a share or a rate a second.
    limit: f64,
    /// A value equal to the limit passes.
    inclusive: bool,
}
serde_as_text!(Slo);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Measure {
    Latency(Metric, Statistic),
    Errors,
    TokensPerSecond,
    RequestsPerSecond,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    Ttft,
    Tpot,
    Itl,
    E2e,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Statistic {
    Mean,
    /// Above 0 and below 1.
    Quantile(f64),
    Max,
}

impl Metric {
    const ALL: [Self; 4] = [Self::Ttft, Self::Tpot, Self::Itl, Self::E2e];

    pub fn name(self) -> &'static str {
        ["ttft", "tpot", "itl", "e2e"][self as usize]
    }
}

impl Slo {
    pub fn needs_streaming(&self) -> bool {
        matches!(self.measure, Measure::Latency(metric, _) if metric != Metric::E2e)
    }

    /// The limit in milliseconds, if this is an SLO on `metric`.
    pub fn limit_ms(&self, metric: Metric) -> Option<f64> {
        matches!(self.measure, Measure::Latency(own, _) if own == metric).then_some(self.limit / 1e3)
    }

    /// The requests that it takes to judge this SLO. A request has many gaps, so ITL needs no more than others.
    pub fn samples_needed(&self) -> u64 {
        match self.measure {
            Measure::Latency(metric, Statistic::Quantile(quantile)) if metric != Metric::Itl => {
                samples_for(quantile)
            }
            _ => 1,
        }
    }

    fn is_met_by(&self, value: f64) -> bool {
        let is_floor = self.measure.is_floor();
        (if is_floor { value > self.limit } else { value < self.limit })
            || (self.inclusive && value == self.limit)
    }
}

/// With fewer, the percentile is just the maximum.
fn samples_for(quantile: f64) -> u64 {
    (1.0 / (1.0 - quantile) - 1e-6).ceil() as u64
}

impl Measure {
    pub fn is_floor(self) -> bool {
        matches!(self, Self::TokensPerSecond | Self::RequestsPerSecond)
    }

    fn parse(name: &str) -> Result<Self, String> {
        let (metric, statistic) = name.split_once('.').unwrap_or((name, ""));
        let latency = Metric::ALL.into_iter().find(|known| known.name() == metric.replace("e2el", "e2e"));
        let percentile = statistic.strip_prefix('p').and_then(|percent| percent.parse::<f64>().ok());
        Ok(match (latency, statistic) {
            (Some(metric), "mean") => Self::Latency(metric, Statistic::Mean),
            (Some(metric), "median") => Self::Latency(metric, Statistic::Quantile(0.5)),
            (Some(metric), "max") => Self::Latency(metric, Statistic::Max),
            (Some(metric), _) => match percentile.filter(|percent| *percent > 0.0 && *percent < 100.0) {
                Some(percent) => Self::Latency(metric, Statistic::Quantile(percent / 100.0)),
                None => {
                    return Err(format!(
                        "say which figure of it: {0}.p99, {0}.p50, {0}.mean or {0}.max",
                        metric.name()
                    ));
                }
            },
            _ if name == "errors" => Self::Errors,
            _ if name == "throughput" => Self::TokensPerSecond,
            _ if name == "requests" => Self::RequestsPerSecond,
            _ => {
                let known = ["ttft", "tpot", "itl", "e2e", "errors", "throughput", "requests"];
                let hint = text::closest(metric, known)
                    .map(|near| format!(" (did you mean {near}?)"))
                    .unwrap_or_default();
                return Err(format!(
                    "unknown metric {metric:?}{hint}; there are {}, as in ttft.p99<500ms",
                    known.join(", ")
                ));
            }
        })
    }
}

impl std::str::FromStr for Slo {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text: String = text.to_lowercase().split_whitespace().collect();
        let (name, bound) = text
            .split_once(['<', '>'])
            .ok_or("write an SLO such as 'ttft.p99<500ms' or 'errors<1%', in quotes")?;
        let measure = Measure::parse(name)?;
        if measure.is_floor() != text[name.len()..].starts_with('>') {
            return Err(format!(
                "{name} takes {}",
                if measure.is_floor() { "a floor: >" } else { "a ceiling: <" }
            ));
        }
        let value = bound.trim_start_matches('=');
        let limit = match (measure, number_and_unit(value)) {
            (Measure::Latency(..), parsed) => parsed
                .and_then(|(number, unit)| Some(number * micros_in(unit)? as f64))
                .ok_or("the limit needs its unit: 500ms or 2s")?,
            (Measure::Errors, _) => units::share(value)?,
            (Measure::TokensPerSecond, Some((number, "" | "/s" | "tok/s"))) => number,
            (Measure::TokensPerSecond, _) => {
                return Err("write output tokens a second: throughput>1000".into());
            }
            (Measure::RequestsPerSecond, _) => value.parse::<units::Rate>()?.per_second(),
        };
        // `errors<0%` can only mean none.
        Ok(Self { measure, limit, inclusive: bound.starts_with('=') || limit == 0.0, text })
    }
}

impl std::fmt::Display for Slo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slos_parse_with_their_units() {
        let slo: Slo = "TTFT.p99.9 <= 1.5s".parse().unwrap();
        assert!(
            matches!(slo.measure, Measure::Latency(Metric::Ttft, Statistic::Quantile(q)) if (q - 0.999).abs() < 1e-12)
        );
        assert!(slo.is_met_by(1.5e6) && !slo.is_met_by(1.6e6));
        assert!("requests>120/min".parse::<Slo>().unwrap().is_met_by(2.1));
        assert!(!"errors<1%".parse::<Slo>().unwrap().is_met_by(0.01));
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, hint) in [
            ("ttft.p99", "in quotes"),
            ("ttft<5ms", "ttft.p99"),
            ("ttft.p99<500", "unit"),
            ("ttft.p99>5ms", "ceiling"),
            ("tftt.p99<5ms", "did you mean ttft"),
            ("errors<5", "share"),
        ] {
            assert!(text.parse::<Slo>().unwrap_err().contains(hint), "{text}");
        }
    }
}

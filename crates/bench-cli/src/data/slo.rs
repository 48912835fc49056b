//! Service-level objectives as users write them: `ttft.p99<500ms`, `errors<1%`, `chat:throughput>1000`.

use crate::data::class::{ClassName, class_name};
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::units::{self, micros_in, number_and_unit, serde_as_text};

#[derive(Clone, Debug, PartialEq)]
pub struct Slo {
    /// Without its class.
    text: String,
    /// Absent where it holds for all requests together.
    pub class: Option<ClassName>,
    pub figure: Figure,
    /// In microseconds for a latency, else a share or a rate a second.
    limit: f64,
    /// A value equal to the limit passes.
    inclusive: bool,
}
serde_as_text!(Slo);

impl Slo {
    /// Whether it holds for a request of that class.
    pub fn covers(&self, class: Option<&str>) -> bool {
        self.class.is_none() || self.class.as_deref() == class
    }

    pub fn needs_streaming(&self) -> bool {
        self.figure.needs_streaming()
    }

    /// The limit in milliseconds, if this is an SLO on `metric`.
    pub fn limit_ms(&self, metric: Metric) -> Option<f64> {
        matches!(self.figure, Figure::Latency(own, _) if own == metric).then_some(self.limit / 1e3)
    }

    /// The requests that it takes to judge this SLO. A request has many gaps, so ITL needs no more than others.
    pub fn samples_needed(&self) -> u64 {
        match self.figure {
            Figure::Latency(metric, Statistic::Percentile(percent)) if metric != Metric::Itl => {
                samples_for(percent)
            }
            _ => 1,
        }
    }

    pub fn is_met_by(&self, value: f64) -> bool {
        let is_floor = self.figure.more_is_better();
        (if is_floor { value > self.limit } else { value < self.limit })
            || (self.inclusive && value == self.limit)
    }
}

/// With fewer, the percentile is just the maximum.
pub fn samples_for(percent: f64) -> u64 {
    (1.0 / (1.0 - percent / 100.0) - 1e-6).ceil() as u64
}

impl std::str::FromStr for Slo {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (class, text) = match text.rsplit_once(':').filter(|(_, rest)| rest.contains(['<', '>'])) {
            Some((class, rest)) => (Some(class_name(class)?), rest),
            None => (None, text),
        };
        let text: String = text.to_lowercase().split_whitespace().collect();
        let (name, bound) = text
            .split_once(['<', '>'])
            .ok_or("write an SLO such as 'ttft.p99<500ms' or 'errors<1%', in quotes")?;
        let figure = name.parse::<Figure>()?;
        if figure.more_is_better() != text[name.len()..].starts_with('>') {
            return Err(format!(
                "{name} takes {}",
                if figure.more_is_better() { "a floor: >" } else { "a ceiling: <" }
            ));
        }
        let value = bound.trim_start_matches('=');
        let limit = match (figure, number_and_unit(value)) {
            (Figure::Latency(..), parsed) => parsed
                .and_then(|(number, unit)| Some(number * micros_in(unit)? as f64))
                .ok_or("the limit needs its unit: 500ms or 2s")?,
            (Figure::Errors | Figure::Valid, _) => units::share(value)?,
            (Figure::Throughput, Some((number, "" | "/s" | "tok/s"))) => number,
            (Figure::Throughput, _) => {
                return Err("write output tokens a second: throughput>1000".into());
            }
            (Figure::Requests, _) => value.parse::<units::Rate>()?.per_second(),
        };
        // `errors<0%` can only mean none, and `valid_share>100%` all.
        let is_extreme = limit == 0.0 || (figure == Figure::Valid && limit == 1.0);
        Ok(Self { class, figure, limit, inclusive: bound.starts_with('=') || is_extreme, text })
    }
}

impl std::fmt::Display for Slo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.class.iter().try_for_each(|class| write!(f, "{class}:"))?;
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slos_parse_with_their_units() {
        let slo: Slo = "TTFT.p99.9 <= 1.5s".parse().unwrap();
        assert_eq!(slo.figure, Figure::Latency(Metric::Ttft, Statistic::Percentile(99.9)));
        assert!(slo.is_met_by(1.5e6) && !slo.is_met_by(1.6e6));
        assert!("requests>120/min".parse::<Slo>().unwrap().is_met_by(2.1));
        assert!(!"errors<1%".parse::<Slo>().unwrap().is_met_by(0.01));
    }

    #[test]
    fn a_class_keeps_its_spelling() {
        let slo: Slo = "Team A : TTFT.p90<1s".parse().unwrap();
        assert_eq!((slo.class.as_deref(), &*slo.to_string()), (Some("Team A"), "Team A:ttft.p90<1s"));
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

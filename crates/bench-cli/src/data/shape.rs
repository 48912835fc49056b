//! A request rate over time, as ramps and plateaus: `4/s:1min,4/s..14/s:30s`.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;

use crate::data::units::{Rate, Span, number_and_unit, serde_as_text, to_seconds};

/// A day at a stage a minute.
const MOST_STAGES: usize = 1440;

/// At least one stage has a rate above zero.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape(Vec<Stage>);
serde_as_text!(Shape);

/// An absent rate is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Stage {
    from: Option<Rate>,
    to: Option<Rate>,
    length: Span,
}

impl Stage {
    /// Requests a second at its start and at its end, and its seconds.
    fn numbers(self) -> (f64, f64, f64) {
        let [from, to] = [self.from, self.to].map(|rate| rate.map_or(0.0, Rate::per_second));
        (from, to, to_seconds(self.length.0))
    }

    fn arrivals(self) -> f64 {
        let (from, to, seconds) = self.numbers();
        (from + to) / 2.0 * seconds
    }
}

impl Shape {
    pub fn length(&self) -> Span {
        Span(self.0.iter().map(|stage| stage.length.0).sum())
    }

    /// The requests that are expected in all.
    pub fn arrivals(&self) -> f64 {
        self.0.iter().map(|stage| stage.arrivals()).sum()
    }

    /// The first that is above zero.
    pub fn first_rate(&self) -> Rate {
        self.0.iter().find_map(|stage| stage.from.or(stage.to)).unwrap_or(Rate::each_second(1.0))
    }

    pub fn peak_per_second(&self) -> f64 {
        self.0.iter().map(|stage| stage.numbers()).map(|(from, to, _)| from.max(to)).fold(0.0, f64::max)
    }

    /// The second by which so many `arrivals` are expected; `None` if the shape ends first.
    pub fn time_of(&self, mut arrivals: f64) -> Option<f64> {
        let mut began = 0.0;
        for stage in &self.0 {
            let (from, to, seconds) = stage.numbers();
            if arrivals < stage.arrivals() {
                let rate_by_then = (from * from + 2.0 * (to - from) / seconds * arrivals).max(0.0).sqrt();
                return Some(began + 2.0 * arrivals / (from + rate_by_then).max(f64::MIN_POSITIVE));
            }
            (arrivals, began) = (arrivals - stage.arrivals(), began + seconds);
        }
        None
    }
}

impl FromStr for Stage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (rates, length) =
            text.rsplit_once(':').ok_or("write RATE:TIME or RATE..RATE:TIME, as in 4/s:1min")?;
        let rate = |text: &str| match number_and_unit(text) {
            Some((0.0, _)) => Ok(None),
            _ => text.parse().map(Some),
        };
        let (from, to) = rates.split_once("..").unwrap_or((rates, rates));
        Ok(Self { from: rate(from)?, to: rate(to)?, length: Span::positive(length)? })
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let stage =
            |(text, number): (&str, usize)| text.parse().map_err(|cause| format!("stage {number}: {cause}"));
        let shape = Self(text.trim().trim_end_matches(',').split(',').zip(1..).map(stage).try_collect()?);
        if shape.0.len() > MOST_STAGES || shape.length().0 > Span::LONGEST {
            Err(format!("the limits are {MOST_STAGES} stages and 30 days"))
        } else if shape.arrivals() == 0.0 {
            Err("every rate is zero".into())
        } else {
            Ok(shape)
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rate = |rate: Option<Rate>| rate.map_or("0/s".into(), |rate| rate.to_string());
        let stage = |stage: &Stage| {
            format!("{}:{}", [stage.from, stage.to].map(rate).iter().dedup().join(".."), stage.length)
        };
        f.write_str(&self.0.iter().map(stage).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrivals_follow_plateaus_ramps_and_silences() {
        let shape: Shape = "4/s:1min, 0/s:10s, 0..120/min:10s,2/s..0/s:10s".parse().unwrap();
        assert_eq!(shape.to_string(), "4/s:60s,0/s:10s,0/s..120/min:10s,2/s..0/s:10s");
        assert_eq!((shape.arrivals(), shape.peak_per_second()), (260.0, 4.0));
        for (arrivals, second) in [(0.0, 0.0), (120.0, 30.0), (240.0, 70.0), (242.5, 75.0), (257.5, 85.0)] {
            assert!((shape.time_of(arrivals).unwrap() - second).abs() < 1e-9, "{arrivals}");
        }
        assert_eq!(shape.time_of(260.0), None);
    }

    #[test]
    fn a_bad_stage_is_named() {
        for (text, cause) in
            [("4/s:1min,8:10s", "stage 2: a rate needs its unit"), ("4/s", "RATE:TIME"), ("0/s:5s", "zero")]
        {
            assert!(text.parse::<Shape>().unwrap_err().contains(cause), "{text}");
        }
    }
}

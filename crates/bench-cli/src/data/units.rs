//! Quantities as users write them: `30s`, `120/min`, `100..400`, `5%`. They are saved in the same spelling.

use std::fmt;
use std::str::FromStr;

/// Microseconds: a length of time, or a moment counted from the run's origin.
pub type Micros = u64;

pub const MILLISECOND: Micros = 1_000;
pub const SECOND: Micros = 1_000_000;

pub fn to_ms(micros: Micros) -> f64 {
    micros as f64 / 1e3
}

pub fn to_seconds(micros: Micros) -> f64 {
    micros as f64 / 1e6
}

pub fn unix_now() -> Micros {
    jiff::Timestamp::now().as_microsecond().max(0).cast_unsigned()
}

/// Saves a type as its `Display` text and reads it back with `FromStr`.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                String::json_schema(generator)
            }
        }
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;

/// Splits `1.5s` into a number that is finite and not negative, and what follows it.
pub fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    number.parse().ok().filter(|value: &f64| value.is_finite()).map(|value| (value, unit.trim()))
}

pub fn micros_in(unit: &str) -> Option<Micros> {
    match unit.to_ascii_lowercase().as_str() {
        "us" | "µs" => Some(1),
        "ms" => Some(MILLISECOND),
        "s" | "sec" | "second" | "seconds" => Some(SECOND),
        "m" | "min" | "minute" | "minutes" => Some(60 * SECOND),
        "h" | "hr" | "hour" | "hours" => Some(3600 * SECOND),
        _ => None,
    }
}

/// A length of time of at most 30 days. A bare number means seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Micros);
serde_as_text!(Span);

impl Span {
    pub const LONGEST: Micros = 30 * 24 * 3600 * SECOND;

    /// For flags where zero makes no sense.
    pub fn positive(text: &str) -> Result<Self, String> {
        text.parse()
            .and_then(|span: Self| if span.0 > 0 { Ok(span) } else { Err("it must be above zero".into()) })
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let micros = number_and_unit(text)
            .and_then(|(number, unit)| {
                Some(number * if unit.is_empty() { SECOND } else { micros_in(unit)? } as f64)
            })
            .ok_or("write a time such as 500ms, 30s or 2min")?;
        if micros > Self::LONGEST as f64 {
            Err("the limit is 30 days".into())
        } else {
            Ok(Self(micros.round() as Micros))
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            micros if micros % SECOND == 0 => write!(f, "{}s", micros / SECOND),
            micros => write!(f, "{}ms", to_ms(micros)),
        }
    }
}

/// Requests per unit of time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    count: f64,
    per: Micros,
}
serde_as_text!(Rate);

impl Rate {
    pub fn each_second(count: f64) -> Self {
        Self { count, per: SECOND }
    }

    /// `parts` of `whole`, in the same unit.
    pub fn part(self, parts: f64, whole: f64) -> Self {
        Self { count: self.count * parts / whole, ..self }
    }

    pub fn per_second(self) -> f64 {
        self.count / to_seconds(self.per)
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXAMPLE: &str = "write a rate such as 2/s or 120/min";
        let (count, unit) = number_and_unit(text).ok_or(EXAMPLE)?;
        if unit.is_empty() {
            return Err(format!("a rate needs its unit: {count}/s or {count}/min?"));
        }
        let per = unit.strip_prefix('/').and_then(|unit| micros_in(unit.trim())).filter(|per| *per >= SECOND);
        let rate = Self { count, per: per.ok_or(EXAMPLE)? };
        if (1.0 / 3600.0..=1e6).contains(&rate.per_second()) {
            Ok(rate)
        } else {
            Err("a rate lies between 1/h and 1000000/s".into())
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = match self.per / SECOND {
            1 => "s",
            60 => "min",
            _ => "h",
        };
        match f.precision() {
            Some(digits) => write!(
                f,
                "{}/{unit}",
                format!("{:.digits$}", self.count).trim_end_matches('0').trim_end_matches('.')
            ),
            None => write!(f, "{}/{unit}", self.count),
        }
    }
}

/// A part of a whole, from 0 to 1, written `80%` or `0.8`.
pub fn share(text: &str) -> Result<f64, String> {
    match number_and_unit(text) {
        Some((percent, "%")) if percent <= 100.0 => Ok(percent / 100.0),
        Some((fraction, "")) if fraction <= 1.0 => Ok(fraction),
        _ => Err("write a share between 0% and 100%".into()),
    }
}

/// A finite number above zero.
pub fn positive_number(text: &str) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| (1e-6..=1e9).contains(number));
    number.ok_or_else(|| "write a number above zero".into())
}

/// A number of tokens: fixed, or drawn anew for each request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lengths {
    Fixed(u32),
    /// Both bounds are included.
    Uniform(u32, u32),
    Normal {
        mean: u32,
        deviation: u32,
    },
    LogNormal {
        mean: u32,
        deviation: u32,
    },
}
serde_as_text!(Lengths);

impl Lengths {
    pub const LONGEST: u32 = 10_000_000;

    pub fn mean(self) -> f64 {
        match self {
            Self::Fixed(mean) | Self::Normal { mean, .. } | Self::LogNormal { mean, .. } => mean.into(),
            Self::Uniform(low, high) => f64::from(low + high) / 2.0,
        }
    }

    pub fn draw(self, rng: &mut impl rand::Rng) -> u32 {
        let mut deviate = || rng.sample::<f64, _>(rand_distr::StandardNormal);
        let drawn = match self {
            Self::Fixed(tokens) => return tokens,
            Self::Uniform(low, high) => return rng.random_range(low..=high),
            Self::Normal { mean, deviation } => f64::from(mean) + f64::from(deviation) * deviate(),
            Self::LogNormal { mean, deviation } => {
                let variance = (f64::from(deviation) / f64::from(mean)).powi(2).ln_1p();
                f64::from(mean) * (variance.sqrt() * deviate() - variance / 2.0).exp()
            }
        };
        (drawn.round() as u32).clamp(1, Self::LONGEST)
    }
}

impl FromStr for Lengths {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let tokens = |part: &str| {
            part.trim().parse().ok().filter(|tokens| (1..=Self::LONGEST).contains(tokens)).ok_or_else(|| {
                "write a length from 1 to 10000000 tokens: 128, 100..400, normal:MEAN:SD or lognormal:MEAN:SD".to_owned()
            })
        };
        if let Some((low, high)) = text.split_once("..") {
            let (low, high) = (tokens(low)?, tokens(high)?);
            return if low <= high {
                Ok(Self::Uniform(low, high))
            } else {
                Err(format!("did you mean {high}..{low}?"))
            };
        }
        match text.trim().split(':').collect::<Vec<_>>()[..] {
            ["normal", mean, deviation] => {
                Ok(Self::Normal { mean: tokens(mean)?, deviation: tokens(deviation)? })
            }
            ["lognormal", mean, deviation] => {
                Ok(Self::LogNormal { mean: tokens(mean)?, deviation: tokens(deviation)? })
            }
            _ => tokens(text).map(Self::Fixed),
        }
    }
}

impl fmt::Display for Lengths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(tokens) => write!(f, "{tokens}"),
            Self::Uniform(low, high) => write!(f, "{low}..{high}"),
            Self::Normal { mean, deviation } => write!(f, "normal:{mean}:{deviation}"),
            Self::LogNormal { mean, deviation } => write!(f, "lognormal:{mean}:{deviation}"),
        }
    }
}

/// Rounded down, so that a safe rate stays safe.
pub fn three_figures(rate: f64) -> f64 {
    let unit = 10_f64.powf(rate.log10().floor() - 2.0);
    format!("{:.2e}", (rate / unit + 1e-9).floor() * unit).parse().unwrap_or(rate)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::SeedableRng;

    #[test]
    fn a_rate_needs_its_unit() {
        assert_eq!("120/min".parse::<Rate>().unwrap().per_second(), 2.0);
        assert!("120".parse::<Rate>().unwrap_err().contains("120/s or 120/min"));
        assert!("0/s".parse::<Rate>().is_err());
    }

    #[test]
    fn saved_spellings_read_back() {
        for text in ["30s", "1500ms", "0.37ms", "0s"] {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), text);
        }
        for text in ["128", "100..400", "normal:500:100", "lognormal:500:400"] {
            assert_eq!(text.parse::<Lengths>().unwrap().to_string(), text);
        }
        assert_eq!("0.5/h".parse::<Rate>().ok(), None);
        assert_eq!("2.5/min".parse::<Rate>().unwrap().to_string(), "2.5/min");
    }

    #[test]
    fn a33_lengths_are_exact_and_ranges_have_explicit_bounds() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let mut draws = |text: &str| {
            let lengths: Lengths = text.parse().unwrap();
            (0..20_000).map(|_| lengths.draw(&mut rng)).collect::<Vec<_>>()
        };
        assert!(draws("1024").iter().all(|&tokens| tokens == 1024));
        let range = draws("10..20");
        assert_eq!((range.iter().min(), range.iter().max()), (Some(&10), Some(&20)));
        for text in ["normal:500:100", "lognormal:500:400"] {
            let mean = draws(text).iter().sum::<u32>() / 20_000;
            assert!((490..=510).contains(&mean), "{text}: {mean}");
        }
    }

    #[test]
    fn a_rate_is_rounded_down() {
        assert_eq!([4.567, 0.019_99, 1234.0, 4.5].map(three_figures), [4.56, 0.0199, 1230.0, 4.5]);
    }

    proptest::proptest! {
        #[test]
        fn no_text_causes_a_panic(text in "[0-9a-z./:%é -]{0,24}") {
            let _ = (text.parse::<Span>(), text.parse::<Rate>(), text.parse::<Lengths>(), share(&text));
        }
    }
}

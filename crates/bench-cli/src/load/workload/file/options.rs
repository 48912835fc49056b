//! What the flags say about how a file is to be read.

use std::str::FromStr;

use itertools::Itertools;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReadOptions {
    pub order: Order,
    /// The most conversations that the run will use.
    pub most_rows: usize,
    pub format: Option<DatasetFormat>,
    pub time_unit: Option<TimeUnit>,
    /// Each of the user's turns in a row's `messages` is a request.
    pub turn_by_turn: bool,
}

#[cfg(test)]
impl ReadOptions {
    pub fn new(order: Order, most_rows: usize) -> Self {
        Self { order, most_rows, format: None, time_unit: None, turn_by_turn: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// A dataset: a uniform sample, shuffled by the seed.
    Shuffled { seed: u64 },
    /// A dataset: its first rows, in their order.
    AsWritten,
    /// A trace: the earliest rows first.
    ByTime,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeUnit {
    /// With spaces between. The first is its name.
    spellings: &'static str,
    pub(super) micros: f64,
}

impl TimeUnit {
    pub const DAYS: Self = Self { spellings: "days", micros: 86_400e6 };
    pub const SECONDS: Self = Self { spellings: "seconds s sec secs", micros: 1e6 };
    pub const MILLISECONDS: Self = Self { spellings: "milliseconds ms msec millis", micros: 1e3 };
    pub const MICROSECONDS: Self = Self { spellings: "microseconds us usec micros", micros: 1.0 };
    pub const NANOSECONDS: Self = Self { spellings: "nanoseconds ns nsec nanos", micros: 1e-3 };
    pub(super) const ALL: [Self; 5] =
        [Self::SECONDS, Self::MILLISECONDS, Self::MICROSECONDS, Self::NANOSECONDS, Self::DAYS];

    pub(super) fn spellings() -> impl Iterator<Item = &'static str> {
        Self::ALL.into_iter().flat_map(|unit| unit.spellings.split(' '))
    }

    pub(super) fn name(self) -> &'static str {
        self.spellings.split(' ').next().unwrap_or_default()
    }

    pub(super) fn to_micros(self, number: f64) -> i64 {
        (number * self.micros).round() as i64
    }
}

impl FromStr for TimeUnit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_spelled = |unit: &Self| unit.spellings.split(' ').any(|spelling| spelling == text);
        Self::ALL.into_iter().find(is_spelled).ok_or("write s, ms, us, ns or days")
    }
}

/// A value of `--dataset-format`. Fields are known by their names, so it holds only what a file cannot say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DatasetFormat {
    pub(super) name: &'static str,
    pub(super) container: Container,
    pub(super) time_unit: Option<TimeUnit>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Container {
    Text,
    Table,
    Json,
    Parquet,
    /// Whichever has named fields.
    Structured,
}

/// Its rows' `messages` are whole conversations, with a request for each of the user's turns.
pub(super) const MULTI_TURN: &str = "vllm-multi-turn";

const FORMATS: &[(&str, Container, Option<TimeUnit>)] = &[
    ("text", Container::Text, None),
    ("csv tsv", Container::Table, None),
    ("json jsonl", Container::Json, None),
    ("parquet", Container::Parquet, None),
    ("sharegpt openai mt-bench spec-bench guidellm litellm", Container::Structured, None),
    (
        "weka mlperf mlperf-agentic tracelab otel openinference langfuse langsmith",
        Container::Structured,
        None,
    ),
    (MULTI_TURN, Container::Structured, None),
    ("mooncake aiperf", Container::Structured, Some(TimeUnit::MILLISECONDS)),
    ("azure bailian burstgpt timed-trace vidur", Container::Structured, Some(TimeUnit::SECONDS)),
];

impl FromStr for DatasetFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let formats = FORMATS.iter().flat_map(|&(names, container, time_unit)| {
            names.split(' ').map(move |name| Self { name, container, time_unit })
        });
        let found = formats.clone().find(|format| format.name == text.to_lowercase().replace('_', "-"));
        found.ok_or_else(|| format!("the formats are {}", formats.map(|format| format.name).join(", ")))
    }
}

//! What the flags say about how a file is to be read.

use std::str::FromStr;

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
pub enum TimeUnit {
    Seconds,
    Milliseconds,
    Microseconds,
    Nanoseconds,
}

impl TimeUnit {
    pub(super) fn micros(self) -> f64 {
        match self {
            Self::Seconds => 1e6,
            Self::Milliseconds => 1e3,
            Self::Microseconds => 1.0,
            Self::Nanoseconds => 1e-3,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Seconds => "seconds",
            Self::Milliseconds => "milliseconds",
            Self::Microseconds => "microseconds",
            Self::Nanoseconds => "nanoseconds",
        }
    }
}

impl FromStr for TimeUnit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "s" | "sec" | "secs" | "seconds" => Ok(Self::Seconds),
            "ms" | "msec" | "millis" | "milliseconds" => Ok(Self::Milliseconds),
            "us" | "usec" | "micros" | "microseconds" => Ok(Self::Microseconds),
            "ns" | "nsec" | "nanos" | "nanoseconds" => Ok(Self::Nanoseconds),
            _ => Err("write s, ms, us or ns"),
        }
    }
}

/// A value of `--dataset-format`. Fields are known by their names, so it holds only what a file cannot say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DatasetFormat {
    pub(super) name: &'static str,
    pub(super) container: Container,
    pub(super) time_unit: Option<TimeUnit>,
    /// A row's `messages` are a whole conversation, with a request for each of the user's turns.
    pub(super) is_multi_turn: bool,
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

const fn format(name: &'static str, container: Container) -> DatasetFormat {
    DatasetFormat { name, container, time_unit: None, is_multi_turn: false }
}

const fn trace(name: &'static str, unit: TimeUnit) -> DatasetFormat {
    DatasetFormat { time_unit: Some(unit), ..format(name, Container::Structured) }
}

const FORMATS: &[DatasetFormat] = &[
    format("text", Container::Text),
    format("csv", Container::Table),
    format("tsv", Container::Table),
    format("json", Container::Json),
    format("jsonl", Container::Json),
    format("parquet", Container::Parquet),
    format("sharegpt", Container::Structured),
    format("openai", Container::Structured),
    format("mt-bench", Container::Structured),
    format("spec-bench", Container::Structured),
    format("guidellm", Container::Structured),
    format("litellm", Container::Structured),
    format("weka", Container::Structured),
    format("mlperf", Container::Structured),
    format("mlperf-agentic", Container::Structured),
    format("tracelab", Container::Structured),
    format("otel", Container::Structured),
    DatasetFormat { is_multi_turn: true, ..format("vllm-multi-turn", Container::Structured) },
    trace("mooncake", TimeUnit::Milliseconds),
    trace("aiperf", TimeUnit::Milliseconds),
    trace("azure", TimeUnit::Seconds),
    trace("bailian", TimeUnit::Seconds),
    trace("burstgpt", TimeUnit::Seconds),
    trace("timed-trace", TimeUnit::Seconds),
    trace("vidur", TimeUnit::Seconds),
];

impl FromStr for DatasetFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.to_lowercase().replace('_', "-");
        FORMATS.iter().find(|format| format.name == name).copied().ok_or_else(|| {
            let names: Vec<&str> = FORMATS.iter().map(|format| format.name).collect();
            format!("the formats are {}", names.join(", "))
        })
    }
}

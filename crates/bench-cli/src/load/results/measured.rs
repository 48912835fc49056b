//! One measured load, and the bounds that its figures must keep.

use crate::data::measured_load::MeasuredLoad;
use crate::data::record::Record;
use crate::data::units::Lengths;

/// Each row is played through the model many times, and no published result has more users.
const MOST_USERS: f64 = 8192.0;
/// A day.
const LONGEST_MS: f64 = 8.64e7;
/// No model makes a token faster, so a smaller TPOT is in seconds.
const SHORTEST_TPOT_MS: f64 = 0.2;

pub struct Measured {
    pub means: MeasuredLoad,
    /// Present where the file has the time of every chunk.
    pub records: Vec<Record>,
    pub model: Option<String>,
}

/// The figures of one load as a file states them.
#[derive(Default)]
pub struct Stated {
    pub users: Option<f64>,
    pub rate_per_s: Option<f64>,
    pub requests: Option<f64>,
    pub input_tokens: f64,
    pub output_tokens: f64,
    pub ttft_ms: f64,
    pub tpot_ms: f64,
}

impl Stated {
    pub fn checked(self) -> Result<MeasuredLoad, String> {
        let within = |name: &str, value: f64, low: f64, high: f64| {
            if (low..=high).contains(&value) {
                Ok(value)
            } else {
                Err(format!("{name} is {value}, and must lie between {low} and {high}"))
            }
        };
        if self.tpot_ms > 0.0 && self.tpot_ms < SHORTEST_TPOT_MS {
            return Err(format!(
                "a TPOT of {} ms is faster than any server; is it in seconds?",
                self.tpot_ms
            ));
        }
        let longest = f64::from(Lengths::LONGEST);
        let users = self.users.map(|users| within("the concurrency", users, 1.0, MOST_USERS)).transpose()?;
        let rate_per_s = self.rate_per_s.map(|rate| within("the rate", rate, 1e-3, 1e6)).transpose()?;
        Ok(MeasuredLoad {
            users: users.map(|users| users.round() as u32),
            rate_per_s: rate_per_s.filter(|_| users.is_none()),
            requests: self
                .requests
                .map(|count| within("the number of requests", count, 1.0, 1e12))
                .transpose()?
                .map(|count| count as u64),
            input_tokens: within("the input length", self.input_tokens, 1.0, longest)?.round() as u32,
            output_tokens: within("the output length", self.output_tokens, 2.0, longest)?.round() as u32,
            ttft_ms: within("the TTFT", self.ttft_ms, 1e-3, LONGEST_MS)?,
            tpot_ms: within("the TPOT", self.tpot_ms, SHORTEST_TPOT_MS, LONGEST_MS)?,
        })
    }
}

//! One load of which only the means are known: a row of a table, or another tool's result.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MeasuredLoad {
    /// One of these two is present.
    pub users: Option<u32>,
    pub rate_per_s: Option<f64>,
    pub requests: Option<u64>,
    pub input_tokens: u32,
    pub output_tokens: u32,
    pub ttft_ms: f64,
    pub tpot_ms: f64,
}

impl MeasuredLoad {
    pub fn requests_per_user(&self) -> Option<u64> {
        Some(self.requests?.div_ceil(self.users?.max(1).into()))
    }

    /// The part of a request's time that is its TTFT.
    pub fn share_before_first_token(&self) -> f64 {
        self.ttft_ms / (self.ttft_ms + self.tpot_ms * f64::from(self.output_tokens))
    }
}

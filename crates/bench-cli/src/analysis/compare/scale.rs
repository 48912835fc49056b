//! The scale on which two values of a figure are compared.

use crate::data::metric::{Figure, Metric, Statistic};

impl Figure {
    /// What `compare` shows.
    pub const SHOWN: [Self; 9] = [
        Self::Latency(Metric::Ttft, Statistic::P50),
        Self::Latency(Metric::Ttft, Statistic::P99),
        Self::Latency(Metric::Tpot, Statistic::P50),
        Self::Latency(Metric::Tpot, Statistic::P99),
        Self::Latency(Metric::Itl, Statistic::P99),
        Self::Latency(Metric::E2e, Statistic::P50),
        Self::Latency(Metric::E2e, Statistic::P99),
        Self::Throughput,
        Self::Errors,
    ];

    /// Onto the scale on which figures are compared: differences are even there, and more is worse.
    pub fn to_scale(self, value: f64) -> f64 {
        match self {
            Self::Latency(..) => value.ln(),
            Self::Throughput | Self::Requests => -value.ln(),
            Self::Errors => value,
            Self::Valid => 0.0 - value,
        }
    }

    /// Back from that scale. A shift gives a ratio, or for the error rate a difference.
    pub fn off_scale(self, value: f64) -> f64 {
        match self {
            Self::Latency(..) => value.exp(),
            Self::Throughput | Self::Requests => (-value).exp(),
            Self::Errors => value,
            Self::Valid => 0.0 - value,
        }
    }

    /// The shift that a regression by `share` makes.
    pub fn shift_of(self, share: f64) -> f64 {
        self.to_scale(match self {
            Self::Latency(..) => 1.0 + share,
            Self::Throughput | Self::Requests => (1.0 - share).max(1e-3),
            Self::Errors => share,
            Self::Valid => -share,
        })
    }
}

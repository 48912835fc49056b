//! What vLLM's flags say about its result.

use std::str::FromStr;

use serde_json::{Map, Value};

pub struct Options {
    pub latencies: Vec<Latency>,
    /// From 0 to 100.
    pub percentiles: Vec<f64>,
    /// Without any, goodput is by the run's SLOs.
    pub goodput: Vec<GoodputLimit>,
    /// Adds each request's lengths, times and error.
    pub detailed: bool,
    /// Without a rate, vLLM takes every request to arrive at the start, and to wait in the client until it is sent.
    pub all_arrive_at_once: bool,
    /// Settings as the command line had them, in place of what the plan implies.
    pub settings: Map<String, Value>,
    pub metadata: Map<String, Value>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            latencies: vec![Latency::Ttft, Latency::Tpot, Latency::Itl, Latency::E2el],
            percentiles: vec![50.0, 90.0, 95.0, 99.0],
            goodput: Vec::new(),
            detailed: false,
            all_arrive_at_once: false,
            settings: Map::new(),
            metadata: Map::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Latency {
    Ttft,
    Tpot,
    Itl,
    E2el,
    ClientQueue,
    E2elWithClientQueue,
}

impl Latency {
    const ALL: [Self; 6] =
        [Self::Ttft, Self::Tpot, Self::Itl, Self::E2el, Self::ClientQueue, Self::E2elWithClientQueue];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ttft => "ttft",
            Self::Tpot => "tpot",
            Self::Itl => "itl",
            Self::E2el => "e2el",
            Self::ClientQueue => "client_queue_time",
            Self::E2elWithClientQueue => "e2el_including_client_queue",
        }
    }
}

impl FromStr for Latency {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = Self::ALL.into_iter().find(|latency| latency.name() == text.trim());
        named.ok_or_else(|| format!("the metrics are {}", Self::ALL.map(Self::name).join(", ")))
    }
}

/// A request counts towards goodput if it is within every such limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GoodputLimit {
    pub latency: Latency,
    pub ms: f64,
}

impl FromStr for GoodputLimit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once(':').map(|(name, ms)| (name.parse(), ms.trim().parse::<f64>())) {
            Some((Ok(latency @ (Latency::Ttft | Latency::Tpot | Latency::E2el)), Ok(ms))) if ms >= 0.0 => {
                Ok(Self { latency, ms })
            }
            _ => Err("write ttft, tpot or e2el with a limit in milliseconds, such as ttft:500"),
        }
    }
}

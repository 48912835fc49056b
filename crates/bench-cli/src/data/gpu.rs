//! What the GPUs report while a step runs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::units::Micros;

/// One reading of all watched cards together. What not every card reports is absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GpuSample {
    /// When it was taken.
    pub at_us: Micros,
    /// How many cards were read.
    pub cards: u32,
    /// Their power.
    pub power_w: Option<f64>,
    /// The cards' own counters, which run from when the driver was loaded.
    pub energy_j: Option<f64>,
    /// Their memory in use.
    pub memory_used_mib: Option<f64>,
    /// The mean share of the time in which a kernel ran, from 0 to 1.
    pub utilization: Option<f64>,
    /// The temperature of the hottest.
    pub temperature_c: Option<f64>,
    /// Whether power or heat held a card's clock down.
    pub throttled: Option<bool>,
}

impl GpuSample {
    /// `None` without a card.
    pub fn of_all(cards: &[Self]) -> Option<Self> {
        let sum = |part: fn(&Self) -> Option<f64>| cards.iter().map(part).sum::<Option<f64>>();
        (!cards.is_empty()).then(|| Self {
            at_us: 0,
            cards: cards.len() as u32,
            power_w: sum(|card| card.power_w),
            energy_j: sum(|card| card.energy_j),
            memory_used_mib: sum(|card| card.memory_used_mib),
            utilization: sum(|card| card.utilization).map(|sum| sum / cards.len() as f64),
            temperature_c: cards.iter().filter_map(|card| card.temperature_c).reduce(f64::max),
            throttled: cards.iter().filter_map(|card| card.throttled).max(),
        })
    }
}

//! What the driver is asked to do.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::data::plan::StepPlan;
use crate::data::record::Phase;
use crate::data::shard::Shard;
use crate::data::units::Micros;
use crate::load::clock::Clock;
use crate::load::endpoint::Endpoint;
use crate::load::events::EventSink;
use crate::load::in_flight::Board;

/// One phase of one step.
pub struct Drive {
    pub step: usize,
    pub phase: Phase,
    /// The load of all shards together.
    pub plan: StepPlan,
    pub shard: Shard,
    /// When the timetable has it begin, which may be before the clock's origin.
    pub due: Option<i64>,
    pub endpoint: Arc<Endpoint>,
    pub clock: Clock,
    pub events: EventSink,
    pub in_flight: Board,
    /// Cuts off what is in flight. The driver cancels it too, when it gives the step up.
    pub stop: CancellationToken,
}

pub struct Start {
    pub origin: Micros,
    pub late_us: Micros,
    pub deadline: Option<Micros>,
}

impl Drive {
    /// As soon as it can, but not before it is due.
    pub(super) fn start(&self) -> Start {
        let ready = self.clock.now() + self.endpoint.connect_lead;
        let origin = self.due.map_or(ready, |due| ready.max(due.max(0).cast_unsigned()));
        let late_us = self.due.map_or(0, |due| origin.cast_signed().abs_diff(due));
        // A shard that is a little late ends with the others, and so is in time for the next step.
        let ends = |duration: Micros| origin + duration - if 2 * late_us < duration { late_us } else { 0 };
        Start { origin, late_us, deadline: self.plan.load.duration.map(|duration| ends(duration.0)) }
    }
}

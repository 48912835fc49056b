//! The one stream of events that a run consists of. The driver emits it, and a run folder plays it again.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::class::ClassName;
use super::exit::Result;
use super::gpu::GpuSample;
use super::plan::StepPlan;
use super::record::{Phase, Record};
use super::timeline::{ClientSample, ServerSample, StepEnd};
use super::units::Micros;

/// A line of `timeline.jsonl`: an event of one step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Entry {
    /// The step's place in `plan.steps`.
    #[serde(default)]
    pub step: usize,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Event {
    /// A step was added to the plan during the run. `run.json` may not list it yet.
    Planned {
        /// When it was added.
        at_us: Micros,
        /// What it sends.
        plan: Box<StepPlan>,
    },
    /// A request went out, and is in flight until its `Request` follows. It is not saved.
    #[serde(skip)]
    Sent {
        at_us: Micros,
        phase: Phase,
    },
    /// A request ended. It is saved in `requests.jsonl`.
    #[serde(skip)]
    Request(Box<Record>),
    Client(ClientSample),
    Server(ServerSample),
    /// The frontend was asked for a page that needs no engine, and answered.
    HealthCheck {
        /// When it was asked.
        from_us: Micros,
        /// When it answered.
        at_us: Micros,
    },
    End(StepEnd),
    Gpu(GpuSample),
    /// The step sent so many more requests than `requests.jsonl` holds. A reader finds that, and `merge` saves it.
    Missing {
        /// When the step ended.
        at_us: Micros,
        /// How many are missing.
        requests: u64,
    },
    /// A kind that a later release wrote.
    #[serde(other)]
    Unknown,
}

/// A request that has not ended, as far as it has come.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InFlight {
    pub class: Option<ClassName>,
    pub planned_us: Micros,
    /// When its first and its latest output came.
    pub output_us: Option<(Micros, Micros)>,
    pub chunks: u64,
}

/// Whatever follows a run: its folder, its figures, the progress bar.
pub trait Observer {
    /// Takes the events since the last call, which may be none.
    fn observe(&mut self, entries: &[Entry], now: Micros) -> Result<()>;
}

impl Entry {
    /// Its place in the stream. A sample of the client's lag comes before the requests that it covers.
    pub fn order(&self) -> (usize, Micros) {
        let at = match &self.event {
            Event::Planned { at_us, .. } | Event::Sent { at_us, .. } | Event::Missing { at_us, .. } => *at_us,
            Event::Request(record) => record.end_us,
            Event::Client(sample) => sample.from_us,
            Event::Server(sample) => sample.at_us,
            Event::HealthCheck { at_us, .. } => *at_us,
            Event::End(end) => end.at_us,
            Event::Gpu(sample) => sample.at_us,
            Event::Unknown => 0,
        };
        (self.step, at)
    }
}

impl Event {
    /// Counts its times from an origin that lies `by` earlier.
    pub fn shift(&mut self, by: Micros) {
        let later = |at: &mut Micros| *at = at.saturating_add(by);
        match self {
            Self::Planned { at_us, .. } | Self::Sent { at_us, .. } | Self::Missing { at_us, .. } => {
                later(at_us)
            }
            Self::Request(record) => record.shift(by),
            Self::Client(sample) => {
                let stalls = sample.stalls_us.iter_mut().flat_map(|(from, to)| [from, to]);
                stalls.chain([&mut sample.from_us, &mut sample.at_us]).for_each(later);
            }
            Self::Server(sample) => later(&mut sample.at_us),
            Self::HealthCheck { from_us, at_us } => [from_us, at_us].into_iter().for_each(later),
            Self::End(end) => {
                end.began_us.iter_mut().chain(&mut end.cut_at_us).chain([&mut end.at_us]).for_each(later)
            }
            Self::Gpu(sample) => later(&mut sample.at_us),
            Self::Unknown => {}
        }
    }
}

/// Whether `first` goes before `second` when two streams are joined. An error goes first, so that it is seen.
pub fn comes_first(first: &Result<Entry>, second: &Result<Entry>) -> bool {
    first.as_ref().ok().map(Entry::order) < second.as_ref().ok().map(Entry::order)
}

//! What the planner is asked for. These are plain values, whether they came from flags, a scenario or a command.

use std::path::PathBuf;
use std::sync::Arc;

use crate::app::otlp::Receiver;
use crate::data::class::ClassName;
use crate::data::gate::GatePlan;
use crate::data::plan::{Load, Mode, Workload};
use crate::data::price::Price;
use crate::data::shard::Shard;
use crate::data::slo::Slo;
use crate::data::units::{Lengths, Span};
use crate::load::constraints::Constraints;
use crate::load::target::TargetSpec;
use crate::load::workload::{DatasetFormat, Order, RowRules, TimeUnit};

#[derive(Default)]
pub struct RunSpec {
    /// One for each of a scenario's steps, or one for the flags alone.
    pub sweeps: Vec<SweepSpec>,
    pub recording: Recording,
    pub slos: Vec<Slo>,
    pub price: Option<Price>,
    pub gate: GatePlan,
    pub shard: Option<Shard>,
    pub start: Option<Start>,
    pub out: Option<PathBuf>,
}

/// What is noted with a run, and where else its metrics go.
#[derive(Clone, Default)]
pub struct Recording {
    pub commit: Option<String>,
    pub otlp: Option<Receiver>,
}

/// A run whose steps begin at set times.
#[derive(Clone, Copy)]
pub struct Start {
    pub unix_us: u64,
    /// Set aside for each step or warm-up that ends by count.
    pub step_time: Option<Span>,
}

/// One target, measured at every combination of lengths, load and mode.
pub struct SweepSpec {
    pub label: Option<String>,
    pub target: TargetSpec,
    /// Without its lengths and its file.
    pub workload: Workload,
    pub constraints: Option<Arc<Constraints>>,
    /// An empty list leaves the length to the file or the default.
    pub input_tokens: Vec<Lengths>,
    pub output_tokens: Vec<Lengths>,
    pub file: Option<FileSpec>,
    pub classes: Vec<ClassSpec>,
    pub loads: Vec<Load>,
    pub modes: Modes,
    pub repeats: u32,
    pub pause: Span,
}

pub struct ClassSpec {
    pub name: ClassName,
    pub share: f64,
    /// Only its workload counts.
    pub sweep: SweepSpec,
}

/// A dataset or trace that has not been read yet.
#[derive(Clone, PartialEq)]
pub struct FileSpec {
    pub path: PathBuf,
    pub order: Order,
    pub format: Option<DatasetFormat>,
    pub time_unit: Option<TimeUnit>,
    pub rules: RowRules,
    /// A step ends with the file, rather than send a row again.
    pub once: bool,
    /// It is a trace under a load of the user's, which suits only agents' sessions.
    pub only_sessions: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Modes {
    Only(Mode),
    Both,
}

impl Modes {
    /// Which goes first alternates, so that a server that speeds up or slows down over time favours neither.
    pub(super) fn in_turn(self, turn: usize) -> Vec<Mode> {
        match self {
            Self::Only(mode) => vec![mode],
            Self::Both if turn.is_multiple_of(2) => vec![Mode::Stream, Mode::NonStream],
            Self::Both => vec![Mode::NonStream, Mode::Stream],
        }
    }
}

impl SweepSpec {
    /// Whether the two send the same requests to the same server, be it at other loads.
    pub fn asks_the_same(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&ClassSpec, &ClassSpec)| {
            (&a.name, a.share) == (&b.name, b.share) && a.sweep.asks_the_same(&b.sweep)
        };
        (&self.target, &self.workload, &self.file, self.lengths())
            == (&other.target, &other.workload, &other.file, other.lengths())
            && self.classes.iter().zip(&other.classes).all(is_same)
    }

    /// The steps of one repeat.
    pub(super) fn step_count(&self) -> usize {
        let factors = [
            self.input_tokens.len(),
            self.output_tokens.len(),
            self.loads.len(),
            self.modes.in_turn(0).len(),
        ];
        factors.into_iter().fold(1, |product, factor| product.saturating_mul(factor.max(1)))
    }

    /// Each pair of input and output length. A length that was not given stays open.
    pub(super) fn lengths(&self) -> Vec<(Option<Lengths>, Option<Lengths>)> {
        let or_open = |given: &[Lengths]| {
            if given.is_empty() { vec![None] } else { given.iter().copied().map(Some).collect() }
        };
        let (inputs, outputs) = (or_open(&self.input_tokens), or_open(&self.output_tokens));
        inputs.iter().flat_map(|input| outputs.iter().map(|output| (*input, *output))).collect()
    }
}

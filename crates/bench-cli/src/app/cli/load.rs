//! The flags that say how hard and how long to push.

use std::path::PathBuf;

use clap::{ValueEnum, value_parser};

use crate::app::planner::Modes;
use crate::data::api::Task;
use crate::data::exit::{Failure, Result};
use crate::data::plan::{Load, Mode, Pattern};
use crate::data::shape::Shape;
use crate::data::units::{self, MILLISECOND, Rate, Span};

const MOST_USERS: i64 = 1_000_000;

#[derive(clap::Args, Clone)]
pub struct LoadFlags {
    /// Users, who each wait for their last answer; a list is swept [default: 1]
    #[arg(long, short, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u32).range(1..=MOST_USERS))]
    pub concurrency: Vec<u32>,
    /// Sessions that begin whatever the server does: 2/s; a list is swept
    ///
    /// A session is one request, or with --turns or an agent's trace, several.
    #[arg(long, value_delimiter = ',', conflicts_with = "concurrency")]
    pub rate: Vec<Rate>,
    /// A rate that changes within one step, as plateaus and ramps: '4/s:1min,4/s..14/s:30s'
    #[arg(long, value_name = "STAGES", conflicts_with_all = ["concurrency", "rate"])]
    pub shape: Option<Shape>,
    /// Replay a Mooncake, Azure, Bailian or agents' trace on its own clock; agents' sessions also take --concurrency or --rate
    #[arg(long, value_name = "FILE", conflicts_with_all = ["dataset", "input_tokens", "shared_prefix"])]
    pub trace: Option<PathBuf>,
    /// Play the trace so many times as fast; a step for each number [default: 1]
    #[arg(long, value_name = "X", value_delimiter = ',', value_parser = units::positive_number)]
    pub speed: Vec<f64>,
    /// How a rate's arrivals are spaced [default: poisson]
    #[arg(long, ignore_case = true)]
    pub arrivals: Option<Arrivals>,
    /// The shape of gamma arrivals: 1 is Poisson, and lower is burstier [default: 0.5]
    #[arg(long, value_name = "SHAPE", value_parser = units::positive_number)]
    pub burstiness: Option<f64>,
    /// With a rate or a trace, the most requests in flight; waiting behind it is reported apart
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MOST_USERS))]
    pub max_concurrency: Option<u32>,
    /// Measured requests a step, exactly [default: 4 a user and at least 20; a file's, up to 1000 of a dataset]
    #[arg(long, short = 'n', value_name = "N", value_parser = value_parser!(u64).range(1..=1 << 40))]
    pub requests: Option<u64>,
    /// How long each step lasts; what is then in flight is cut off [default: 30s at a rate]
    #[arg(long, value_name = "TIME", value_parser = Span::positive)]
    pub duration: Option<Span>,
    /// Also give the figures and SLO state of each stretch of this length [default: about a twentieth of a --shape]
    #[arg(long, value_name = "TIME", value_parser = Span::positive)]
    pub window: Option<Span>,
    /// Requests sent before each step and left out of its figures
    #[arg(long, value_name = "N", default_value = "0", value_parser = value_parser!(u64).range(..=1 << 40))]
    pub warmup: u64,
    /// `both` measures each load in the two modes in turns, and gives the streaming penalty [default: stream, where text is generated]
    #[arg(long, ignore_case = true)]
    pub mode: Option<ModeFlag>,
    /// How often the whole sweep is run
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u32).range(1..=1000))]
    pub repeats: u32,
    /// Idle time before each step
    #[arg(long, value_name = "TIME", default_value = "0s")]
    pub pause: Span,
    /// The time over which users start [default: 0.37ms a user]
    #[arg(long, value_name = "TIME")]
    pub ramp: Option<Span>,
    /// Start all users at the same instant
    #[arg(long, conflicts_with = "ramp")]
    pub burst: bool,
    /// Open a connection for every request, and count the time that takes
    #[arg(long)]
    pub new_connections: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Arrivals {
    Poisson,
    Constant,
    Gamma,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ModeFlag {
    Stream,
    NonStream,
    Both,
}

impl LoadFlags {
    pub fn is_given(&self) -> bool {
        !self.concurrency.is_empty() || !self.rate.is_empty() || self.shape.is_some() || self.trace.is_some()
    }

    pub fn modes(&self, task: Task) -> Result<Modes> {
        Ok(match self.mode {
            None if task.generates() => Modes::Only(Mode::Stream),
            None | Some(ModeFlag::NonStream) => Modes::Only(Mode::NonStream),
            Some(_) if task.takes_batches() => {
                return Err(Failure::usage("embeddings and rerank do not stream; leave --mode out"));
            }
            Some(ModeFlag::Stream) => Modes::Only(Mode::Stream),
            Some(ModeFlag::Both) => Modes::Both,
        })
    }

    pub fn is_on_a_traces_clock(&self) -> bool {
        self.trace.is_some() && self.concurrency.is_empty() && self.rate.is_empty() && self.shape.is_none()
    }

    /// One for each concurrency or rate. Without `--requests` or `--duration`, their lengths stay open.
    pub fn loads(&self) -> Result<Vec<Load>> {
        let has_rate = !self.rate.is_empty() || self.shape.is_some();
        let is_closed = !has_rate && !self.is_on_a_traces_clock();
        refuse(
            !has_rate && (self.arrivals.is_some() || self.burstiness.is_some()),
            "--arrivals and --burstiness need --rate",
        )?;
        refuse(
            !self.is_on_a_traces_clock() && !self.speed.is_empty(),
            "--speed needs --trace, and no other load",
        )?;
        refuse(
            is_closed && self.max_concurrency.is_some(),
            "--max-concurrency caps a --rate or a --trace; use --concurrency alone",
        )?;
        refuse(!is_closed && (self.burst || self.ramp.is_some()), "--ramp and --burst need --concurrency")?;
        let patterns: Vec<Pattern> = if is_closed {
            let users = if self.concurrency.is_empty() { &[1][..] } else { &self.concurrency };
            users.iter().map(|users| self.closed(*users)).collect()
        } else if self.is_on_a_traces_clock() {
            let speeds = if self.speed.is_empty() { &[1.0][..] } else { &self.speed };
            speeds.iter().map(|speed| Pattern::Trace { speed: *speed }).collect()
        } else {
            let burstiness = self.burstiness()?;
            let shaped = self.shape.clone().map(|shape| Pattern::Shape { shape, burstiness });
            self.rate.iter().map(|rate| Pattern::Rate { rate: *rate, burstiness }).chain(shaped).collect()
        };
        Ok(patterns.into_iter().map(|pattern| self.load(pattern)).collect())
    }

    fn load(&self, pattern: Pattern) -> Load {
        let Self { requests, duration, warmup, max_concurrency, new_connections, .. } = *self;
        let window = self.window.or(pattern.shape().map(|shape| round_window(shape.length())));
        Load { pattern, requests, duration, warmup, max_concurrency, new_connections, lead_in: false, window }
    }

    fn closed(&self, concurrency: u32) -> Pattern {
        match self.ramp.or(self.burst.then_some(Span(0))) {
            Some(ramp) => Pattern::Closed { concurrency, ramp },
            None => Pattern::closed(concurrency),
        }
    }

    fn burstiness(&self) -> Result<Option<f64>> {
        Ok(match (self.arrivals, self.burstiness) {
            (None | Some(Arrivals::Gamma), Some(shape)) => Some(shape),
            (Some(_), Some(_)) => return Err(Failure::usage("--burstiness shapes gamma arrivals only")),
            (Some(Arrivals::Gamma), None) => Some(0.5),
            (None | Some(Arrivals::Poisson), None) => Some(1.0),
            (Some(Arrivals::Constant), None) => None,
        })
    }
}

/// The shortest round time that cuts `length` into no more windows than a table can show.
pub fn round_window(length: Span) -> Span {
    const MOST_WINDOWS: u64 = 24;
    const ROUND_MS: [u64; 12] =
        [500, 1000, 2000, 5000, 10_000, 30_000, 60_000, 120_000, 300_000, 600_000, 1_800_000, 3_600_000];
    let round =
        ROUND_MS.into_iter().map(|ms| ms * MILLISECOND).find(|window| window * MOST_WINDOWS >= length.0);
    Span(round.unwrap_or(length.0 / MOST_WINDOWS))
}

pub(super) fn refuse(is_wrong: bool, message: &str) -> Result<()> {
    if is_wrong { Err(Failure::usage(message)) } else { Ok(()) }
}

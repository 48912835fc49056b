//! The flags that say how hard and how long to push.

use std::path::PathBuf;

use clap::{ValueEnum, value_parser};

use crate::app::planner::Modes;
use crate::data::exit::{Failure, Result};
use crate::data::plan::{Load, Mode, Pattern};
use crate::data::units::{self, Rate, Span};

const MOST_USERS: i64 = 1_000_000;

#[derive(clap::Args, Clone)]
pub struct LoadFlags {
    /// Users that each send a request as soon as their last has ended; a step for each number [default: 1]
    #[arg(long, short, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u32).range(1..=MOST_USERS))]
    pub concurrency: Vec<u32>,
    /// Requests that arrive whatever the server does: 2/s,120/min; a step for each rate
    #[arg(long, value_delimiter = ',', conflicts_with = "concurrency")]
    pub rate: Vec<Rate>,
    /// Replay a Mooncake, Azure or BurstGPT trace on its own clock
    #[arg(long, value_name = "FILE", conflicts_with_all = ["concurrency", "rate", "dataset", "input_tokens", "shared_prefix"])]
    pub trace: Option<PathBuf>,
    /// Play the trace so many times as fast; a step for each number [default: 1]
    #[arg(long, value_name = "X", value_delimiter = ',', value_parser = units::positive_number)]
    pub speed: Vec<f64>,
    /// How a rate's requests are spaced [default: poisson]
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
    /// Requests sent before each step and left out of its figures
    #[arg(long, value_name = "N", default_value = "0", value_parser = value_parser!(u64).range(..=1 << 40))]
    pub warmup: u64,
    /// `both` measures each load in the two modes in turns, and gives the streaming penalty
    #[arg(long, default_value = "stream", ignore_case = true)]
    pub mode: ModeFlag,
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

impl From<ModeFlag> for Modes {
    fn from(flag: ModeFlag) -> Self {
        match flag {
            ModeFlag::Stream => Self::Only(Mode::Stream),
            ModeFlag::NonStream => Self::Only(Mode::NonStream),
            ModeFlag::Both => Self::Both,
        }
    }
}

impl LoadFlags {
    /// One for each concurrency or rate. Without `--requests` or `--duration`, their lengths stay open.
    pub fn loads(&self) -> Result<Vec<Load>> {
        let is_closed = self.rate.is_empty() && self.trace.is_none();
        refuse(
            self.rate.is_empty() && (self.arrivals.is_some() || self.burstiness.is_some()),
            "--arrivals and --burstiness need --rate",
        )?;
        refuse(self.trace.is_none() && !self.speed.is_empty(), "--speed needs --trace")?;
        refuse(
            is_closed && self.max_concurrency.is_some(),
            "--max-concurrency caps a --rate or a --trace; use --concurrency alone",
        )?;
        refuse(!is_closed && (self.burst || self.ramp.is_some()), "--ramp and --burst need --concurrency")?;
        let patterns: Vec<Pattern> = if is_closed {
            let users = if self.concurrency.is_empty() { &[1][..] } else { &self.concurrency };
            users.iter().map(|users| self.closed(*users)).collect()
        } else if self.trace.is_some() {
            let speeds = if self.speed.is_empty() { &[1.0][..] } else { &self.speed };
            speeds.iter().map(|speed| Pattern::Trace { speed: *speed }).collect()
        } else {
            self.rate.iter().map(|rate| self.at_rate(*rate)).collect::<Result<_>>()?
        };
        Ok(patterns.into_iter().map(|pattern| self.load(pattern)).collect())
    }

    fn load(&self, pattern: Pattern) -> Load {
        let Self { requests, duration, warmup, max_concurrency, new_connections, .. } = *self;
        Load { pattern, requests, duration, warmup, max_concurrency, new_connections, lead_in: false }
    }

    fn closed(&self, concurrency: u32) -> Pattern {
        match self.ramp.or(self.burst.then_some(Span(0))) {
            Some(ramp) => Pattern::Closed { concurrency, ramp },
            None => Pattern::closed(concurrency),
        }
    }

    fn at_rate(&self, rate: Rate) -> Result<Pattern> {
        let burstiness = match (self.arrivals, self.burstiness) {
            (None | Some(Arrivals::Gamma), Some(shape)) => Some(shape),
            (Some(_), Some(_)) => return Err(Failure::usage("--burstiness shapes gamma arrivals only")),
            (Some(Arrivals::Gamma), None) => Some(0.5),
            (None | Some(Arrivals::Poisson), None) => Some(1.0),
            (Some(Arrivals::Constant), None) => None,
        };
        Ok(Pattern::Rate { rate, burstiness })
    }
}

fn refuse(is_wrong: bool, message: &str) -> Result<()> {
    if is_wrong { Err(Failure::usage(message)) } else { Ok(()) }
}

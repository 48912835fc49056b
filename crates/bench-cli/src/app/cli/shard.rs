//! The flags that split a run over machines, and what a scheduler's environment adds to them.

use std::path::{Path, PathBuf};

use crate::app::planner::Start;
use crate::data::exit::{Failure, Result};
use crate::data::shard::Shard;
use crate::data::units::{SECOND, Span, to_seconds};

/// Kubernetes' Indexed Job, and Slurm's `srun`.
const INDEX_VARIABLES: [&str; 2] = ["JOB_COMPLETION_INDEX", "SLURM_PROCID"];
/// The first is set only under `srun`.
const COUNT_VARIABLES: [&str; 2] = ["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"];
const LONGEST_WAIT: Span = Span(7 * 24 * 3600 * SECOND);

#[derive(clap::Args, Clone, Default, PartialEq)]
pub struct ShardFlags {
    /// Send only part I of N of the load, counted from 0. With auto/N, I comes from a Kubernetes Indexed Job or
    /// srun, and the run folder is --out's shard-I; with auto, srun gives N too
    #[arg(long, value_name = "I/N", value_parser = choice)]
    shard: Option<Choice>,
    /// When the first step begins, in seconds since 1970; every later step then begins at a set time too
    #[arg(long = "start-at", value_name = "UNIX_SECONDS", value_parser = unix_micros)]
    start_unix_us: Option<u64>,
    /// With --start-at, the time set aside for each step or warm-up that ends by count [default: at 25 tokens a second a user]
    #[arg(long, value_name = "TIME", value_parser = Span::positive)]
    step_time: Option<Span>,
}

/// What is absent comes from the environment.
#[derive(Clone, Copy, PartialEq)]
struct Choice {
    index: Option<u32>,
    count: Option<u32>,
}

fn choice(text: &str) -> Result<Choice, String> {
    let number = |part: &str| match part.trim() {
        "auto" => Ok(None),
        digits => {
            digits.parse().map(Some).map_err(|_| "write I/N, such as 0/3, or auto/N, or auto".to_owned())
        }
    };
    match text.split_once('/') {
        Some((index, count)) => Ok(Choice { index: number(index)?, count: number(count)? }),
        None => Ok(Choice { index: None, count: number(text)? }),
    }
}

fn unix_micros(text: &str) -> Result<u64, String> {
    let seconds = text.trim().parse().ok().filter(|seconds: &f64| (0.0..1e13).contains(seconds));
    let seconds = seconds.ok_or("write seconds since 1970, such as $(( $(date +%s) + 30 ))")?;
    if seconds < 1e9 {
        return Err(format!(
            "that is decades ago, so every step would be late; for {seconds} s from now, write $(( $(date +%s) + {seconds} ))"
        ));
    }
    Ok((seconds * SECOND as f64).round() as u64)
}

impl ShardFlags {
    /// For the commands that choose each step from the last.
    pub fn refuse(&self, command: &str) -> Result<()> {
        if *self == Self::default() {
            return Ok(());
        }
        Err(Failure::usage(format!(
            "{command} chooses each step from the last, so it takes no --shard, --start-at or --step-time; use them with sweep or run, and then merge"
        )))
    }

    /// Also refuses flags that make no sense together, or at `unix_now_us`.
    pub fn resolve(
        &self,
        variable: impl Fn(&str) -> Option<String>,
        unix_now_us: u64,
    ) -> Result<Option<Shard>> {
        match self.start_unix_us.map(|start| start.saturating_sub(unix_now_us)) {
            Some(wait) if wait > LONGEST_WAIT.0 => {
                return Err(Failure::usage(format!(
                    "--start-at lies {:.0} days ahead, and the limit is 7; {}",
                    to_seconds(wait) / 86_400.0,
                    if wait > 100 * unix_now_us {
                        "it takes seconds, not milliseconds"
                    } else {
                        "for a minute from now, write $(( $(date +%s) + 60 ))"
                    }
                )));
            }
            None if self.step_time.is_some() => return Err(Failure::usage("--step-time needs --start-at")),
            _ => {}
        }
        let from = |names: [&str; 2], what: &str| {
            let found = names.into_iter().find_map(|name| Some((name, variable(name)?)));
            let (name, value) = found.ok_or_else(|| {
                Failure::usage(format!(
                    "--shard needs its {what}: neither {} nor {} is set, so write it out, as in --shard 0/3",
                    names[0], names[1]
                ))
            })?;
            let bad = |_| {
                Failure::usage(format!("--shard: {name} holds no whole number; write I/N, as in --shard 0/3"))
            };
            value.trim().parse().map_err(bad)
        };
        let Some(Choice { index, count }) = self.shard else {
            if let Some(tasks @ 2..) =
                variable(COUNT_VARIABLES[0]).and_then(|tasks| tasks.parse::<u32>().ok())
            {
                crate::app::terminal::say(&format!(
                    "note: each of srun's {tasks} tasks sends the whole load; --shard auto splits it among them."
                ));
            }
            return Ok(None);
        };
        let index = index.map_or_else(|| from(INDEX_VARIABLES, "index"), Ok)?;
        let count = count.map_or_else(|| from(COUNT_VARIABLES, "count"), Ok)?;
        if !(1..=Shard::MOST).contains(&count) {
            return Err(Failure::usage(format!(
                "--shard: a run has from 1 to {} shards, not {count}",
                Shard::MOST
            )));
        }
        if index >= count {
            return Err(Failure::usage(format!(
                "--shard {index}/{count}: shards count from 0, so the last is {}/{count}",
                count - 1
            )));
        }
        Ok(Some(Shard { index, count }))
    }

    pub fn start(&self) -> Option<Start> {
        Some(Start { unix_us: self.start_unix_us?, step_time: self.step_time })
    }

    /// Shards that share a command line need folders apart.
    pub fn folder(&self, out: Option<&Path>, shard: Option<Shard>) -> Option<PathBuf> {
        match shard.filter(|_| self.shard.is_some_and(|choice| choice.index.is_none())) {
            Some(shard) => Some(out?.join(format!("shard-{}", shard.index))),
            None => out.map(Path::to_owned),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Line {
        #[command(flatten)]
        sharding: ShardFlags,
    }

    fn resolve(flags: &str, environment: &[(&str, &str)]) -> Result<Option<(u32, u32)>, String> {
        let variable = |name: &str| {
            environment.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        };
        let shard =
            Line::parse_from(flags.split_whitespace()).sharding.resolve(variable, 1_800_000_000 * SECOND);
        shard.map(|shard| shard.map(|shard| (shard.index, shard.count))).map_err(|failure| failure.message)
    }

    #[test]
    fn a_scheduler_gives_what_the_flag_leaves_out() {
        let srun = [("SLURM_PROCID", "2"), ("SLURM_NTASKS", "8"), ("SLURM_STEP_NUM_TASKS", "4")];
        assert_eq!(resolve("--shard auto", &srun), Ok(Some((2, 4))));
        assert_eq!(resolve("--shard 0/3", &srun), Ok(Some((0, 3))));
        assert_eq!(resolve("", &srun), Ok(None));
        for flag in ["--shard auto/3", "--shard 3"] {
            assert_eq!(resolve(flag, &[("JOB_COMPLETION_INDEX", "1")]), Ok(Some((1, 3))));
        }
    }

    #[test]
    fn mistakes_say_what_to_write() {
        for (flags, expected) in [
            ("--shard 3/3", "the last is 2/3"),
            ("--shard 0/0", "from 1 to 4096"),
            ("--shard auto/3", "neither JOB_COMPLETION_INDEX nor SLURM_PROCID"),
            ("--start-at 1800000000000", "seconds, not milliseconds"),
            ("--step-time 1s", "needs --start-at"),
        ] {
            let message = resolve(flags, &[]).unwrap_err();
            assert!(message.contains(expected), "{flags}: {message}");
        }
    }
}

//! The settings that flags and scenario files share, and the plain values that they stand for.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Parser;
use itertools::Itertools;

use super::gate::GateFlags;
use super::load::LoadFlags;
use super::shard::ShardFlags;
use super::target::TargetFlags;
use super::workload::WorkloadFlags;
use crate::app::otlp::Receiver;
use crate::app::planner::{ClassSpec, FileSpec, Recording, RunSpec, SweepSpec};
use crate::data::class::ClassName;
use crate::data::exit::{Failure, Result};
use crate::data::gate::GatePlan;
use crate::data::plan::Workload;
use crate::data::price::Price;
use crate::data::slo::Slo;
use crate::data::units::unix_now;
use crate::load::endpoint::ClassFields;
use crate::load::workload::{Corpus, Order, RowRules};

/// Everything that describes a measurement. A scenario file's keys are these flags' names.
#[derive(Parser, Clone)]
#[command(no_binary_name = true, about = None, long_about = None)]
pub struct Settings {
    #[command(flatten, next_help_heading = "Target")]
    pub target: TargetFlags,
    #[command(flatten, next_help_heading = "Workload")]
    pub workload: WorkloadFlags,
    #[command(flatten, next_help_heading = "Load")]
    pub load: LoadFlags,
    #[command(flatten, next_help_heading = "Many machines")]
    pub sharding: ShardFlags,
    #[command(flatten, next_help_heading = "Gate")]
    pub gate: GateFlags,

    /// An objective such as 'ttft.p99<500ms', or for one class 'chat:ttft.p90<1s'; repeat for more
    ///
    /// The latencies are ttft, tpot, itl, e2e and first_answer, each with mean, max or a percentile. The others are
    /// 'errors<1%', 'throughput>1000', 'requests>5/s' and 'valid_share>=99%'.
    #[arg(long, value_delimiter = ',', help_heading = "Results")]
    pub slo: Vec<Slo>,
    /// What one replica costs, such as 3/h
    #[arg(long, help_heading = "Results")]
    pub price: Option<Price>,
    /// A name for the steps in reports
    #[arg(long, value_name = "TEXT", help_heading = "Results")]
    pub label: Option<String>,
    /// The commit or version of the server, for `history` [default: the CI job's commit, else this folder's HEAD]
    #[arg(long, value_name = "TEXT", help_heading = "Results")]
    pub commit: Option<String>,
    /// Send metrics to an OpenTelemetry receiver, over HTTP: localhost:4318
    #[arg(long, value_name = "URL", help_heading = "Results")]
    pub otlp: Option<String>,
    /// The run folder [default: runs/DATE-TIME]
    #[arg(long, value_name = "DIR", help_heading = "Results")]
    pub out: Option<PathBuf>,
    /// Show the plan, its estimated duration and the disk that it needs, and send nothing
    #[arg(long, help_heading = "Results")]
    pub dry_run: bool,

    #[arg(skip)]
    pub classes: Vec<ClassSettings>,
}

#[derive(Clone)]
pub struct ClassSettings {
    pub name: ClassName,
    /// Absent for a class of a trace, whose rows are its workload.
    pub share: Option<f64>,
    pub settings: Settings,
}

impl Settings {
    fn sweep_spec(&self) -> Result<SweepSpec> {
        let mut spec = self.without_classes()?;
        for ClassSettings { name, share, settings } in &self.classes {
            let sweep =
                settings.without_classes().map_err(|failure| failure.within(format!("class {name}")))?;
            if sweep.input_tokens.len() > 1 || sweep.output_tokens.len() > 1 {
                return Err(Failure::usage(format!(
                    "class {name} has a list of lengths; give it one, or a range such as 100..400"
                )));
            }
            let (headers, extra_body) = (sweep.target.http.headers.clone(), sweep.target.extra_body.clone());
            spec.target.classes.insert(name.clone(), ClassFields { headers, extra_body });
            spec.classes.extend(share.map(|share| ClassSpec { name: name.clone(), share, sweep }));
        }
        if let Some(first) = spec.classes.first() {
            // The preflight measures one text's tokens a word.
            if !spec.classes.iter().map(|class| &class.sweep.workload.corpus).all_equal() {
                return Err(Failure::usage(
                    "the classes differ in their corpus; give one --corpus, which holds for all",
                ));
            }
            spec.target.corpus.clone_from(&first.sweep.target.corpus);
            spec.workload.corpus.clone_from(&first.sweep.workload.corpus);
        }
        Ok(spec)
    }

    fn without_classes(&self) -> Result<SweepSpec> {
        let mut target = self.target.spec()?;
        let loads = self.load.loads()?;
        let file = self.file_spec();
        let task = target.api.unwrap_or_default().task();
        let (workload, constraints) =
            (self.workload.workload(file.is_some(), task)?, self.workload.constraints()?);
        // A grammar ends in the very token that `ignore_eos` bars.
        target.dialect.ignore_eos &= constraints.is_none();
        target.corpus = self
            .workload
            .corpus
            .as_deref()
            .map(Corpus::read_running)
            .transpose()
            .map_err(|failure| failure.within("--corpus"))?;
        let workload = Workload {
            corpus: target.corpus.as_ref().map(Corpus::fingerprint),
            constraints: constraints.as_ref().map(|constraints| constraints.fingerprint()),
            ..workload
        };
        Ok(SweepSpec {
            label: self.label.clone(),
            target,
            workload,
            constraints: constraints.map(Arc::new),
            input_tokens: self.workload.input_tokens.clone(),
            output_tokens: self.workload.output_tokens.clone(),
            file,
            classes: Vec::new(),
            loads,
            modes: self.load.modes(task)?,
            repeats: self.load.repeats,
            pause: self.load.pause,
        })
    }

    fn file_spec(&self) -> Option<FileSpec> {
        let (path, order) = match (&self.load.trace, &self.workload.dataset) {
            (Some(trace), _) if self.load.is_on_a_traces_clock() => (trace, Order::ByTime),
            (trace, dataset) => {
                (trace.as_ref().or(dataset.as_ref())?, Order::Shuffled { seed: self.workload.seed })
            }
        };
        let WorkloadFlags { dataset_format: format, time_unit, .. } = self.workload;
        Some(FileSpec {
            path: path.clone(),
            order,
            format,
            time_unit,
            rules: RowRules { media_root: self.workload.media_root.clone(), ..RowRules::default() },
            once: false,
            only_sessions: self.load.trace.is_some() && order != Order::ByTime,
        })
    }
}

/// `steps` are the settings of each of a scenario's steps, or of the flags alone.
pub fn run_spec(steps: &[Settings]) -> Result<RunSpec> {
    let sweeps = steps.iter().map(Settings::sweep_spec).collect::<Result<_>>()?;
    check_whole_run_settings(steps)?;
    let Some(first) = steps.first() else { return Ok(RunSpec::default()) };
    let shard = first.sharding.resolve(|name| std::env::var(name).ok(), unix_now())?;
    Ok(RunSpec {
        sweeps,
        recording: Recording {
            commit: first.commit.clone(),
            otlp: first.otlp.as_deref().map(Receiver::new).transpose()?,
        },
        slos: first.slo.clone(),
        price: first.price,
        gate: first.gate.over(GatePlan::default()),
        shard,
        start: first.sharding.start(),
        out: first.sharding.folder(first.out.as_deref(), shard),
    })
}

fn check_whole_run_settings(steps: &[Settings]) -> Result<()> {
    let gate = |step: &Settings| step.gate.over(GatePlan::default());
    for ([first, other], number) in steps.array_windows().zip(2..) {
        let differences = [
            ("`slo`", first.slo != other.slo),
            ("`commit` or `otlp`", (&first.commit, &first.otlp) != (&other.commit, &other.otlp)),
            ("`price`", first.price != other.price),
            ("`out`", first.out != other.out),
            ("`dry-run`", first.dry_run != other.dry_run),
            ("`max-regression` or `noise`", gate(first) != gate(other)),
            ("`shard`, `start-at` or `step-time`", first.sharding != other.sharding),
        ];
        if let Some((key, _)) = differences.into_iter().find(|(_, differs)| *differs) {
            return Err(Failure::usage(format!(
                "step {number} of the scenario changes {key}, which holds for the whole run; set it above the first [[steps]]"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
impl crate::app::planner::DraftPlan {
    pub fn from_line(flags: &str) -> Self {
        Self::new(run_spec(&[Settings::from_line(flags)]).unwrap()).unwrap()
    }
}

//! From settings to the list of steps.

mod check;
mod defaults;
mod estimate;
mod timetable;

use std::path::PathBuf;

use crate::app::cli::{Settings, ShardFlags};
use crate::data::exit::{Failure, Result};
use crate::data::gate::GatePlan;
use crate::data::plan::{Mode, Plan, StepPlan, Timetable};
use crate::data::shard::{Shard, Shards};
use crate::data::slo::Slo;
use crate::load::preflight::Needs;
use crate::load::target::TargetSpec;
use crate::load::workload::{DataFile, Order};
pub use check::check_slos;

const MOST_STEPS: usize = 10_000;

/// A plan before its targets have been met. What was left to defaults is still open.
#[derive(Default)]
pub struct DraftPlan {
    pub targets: Vec<TargetSpec>,
    pub steps: Vec<StepPlan>,
    pub slos: Vec<Slo>,
    /// So that no file is read twice.
    files: Vec<((PathBuf, Order, usize), DataFile)>,
    /// Steps of unknown size will follow.
    open_ended: bool,
    pub gate: GatePlan,
    pub shard: Option<Shard>,
    pub out: Option<PathBuf>,
    sharding: ShardFlags,
}

impl DraftPlan {
    /// `arms` are a scenario's steps, or the flags alone. A repeat runs every arm before the next begins, so
    /// that a drifting server affects all alike.
    pub fn new(arms: &[Settings]) -> Result<Self> {
        Self::default().with(arms)
    }

    /// For a command that makes steps of its own from the first.
    pub fn open_ended(settings: &Settings) -> Result<Self> {
        Self { open_ended: true, ..Self::default() }.with(std::slice::from_ref(settings))
    }

    fn with(self, arms: &[Settings]) -> Result<Self> {
        let mut draft = self;
        for repeat in 0..arms.iter().map(|arm| arm.load.repeats).max().unwrap_or(0) {
            for arm in arms.iter().filter(|arm| repeat < arm.load.repeats) {
                draft.add(arm, repeat)?;
            }
        }

        check::whole_run_settings(arms)?;
        if let Some(first) = arms.first() {
            (draft.slos, draft.gate) = (first.slo.clone(), first.gate.over(GatePlan::default()));
            draft.sharding = first.sharding.clone();
            draft.shard =
                first.sharding.resolve(|name| std::env::var(name).ok(), crate::data::units::unix_now())?;
            draft.out = first.sharding.folder(first.out.as_deref(), draft.shard);
        }
        draft.check()?;
        Ok(draft)
    }

    /// Call once the defaults are filled in.
    pub fn plan(&self) -> Plan {
        Plan {
            slos: self.slos.clone(),
            gate: self.gate.clone(),
            steps: self.steps.clone(),
            shards: self.shard.map(Shards::from),
            timetable: self.timetable(),
            ..Plan::default()
        }
    }

    fn timetable(&self) -> Option<Timetable> {
        Some(timetable::timetable(&self.steps, self.sharding.start_unix_us?, self.sharding.step_time))
    }

    fn add(&mut self, arm: &Settings, repeat: u32) -> Result<()> {
        let mut spec = arm.target.spec()?;
        if !matches!(spec.location, crate::load::location::Location::Bundled { .. }) {
            spec.model = spec.model.or(arm.workload.mix.first().map(|first| first.model.clone()));
        }
        let target = self.targets.iter().position(|known| *known == spec).unwrap_or_else(|| {
            self.targets.push(spec);
            self.targets.len() - 1
        });
        let loads = arm.load.loads()?;
        let lengths = arm.workload.input_tokens.len().max(1) * arm.workload.output_tokens.len().max(1);
        if self.steps.len() + lengths.saturating_mul(loads.len() * arm.load.mode.in_turn(0).len())
            > MOST_STEPS
        {
            return Err(Failure::usage(format!(
                "the plan has more than the limit of {MOST_STEPS} steps; shorten the lists or lower --repeats"
            )));
        }
        let workloads = arm.workload.workloads(self.file(arm)?)?;
        let points = workloads.iter().flat_map(|workload| loads.iter().map(move |load| (workload, load)));
        for (point, (workload, load)) in points.enumerate() {
            // Steps that differ in length need a name that says so.
            let lengths = [("in", workload.input_tokens), ("out", workload.output_tokens)];
            let lengths =
                lengths.into_iter().filter_map(|(side, tokens)| Some(format!("{} {side}", tokens?)));
            let parts: Vec<String> =
                arm.label.iter().cloned().chain(lengths.filter(|_| workloads.len() > 1)).collect();
            let label = (!parts.is_empty()).then(|| parts.join(", "));
            for mode in arm.load.mode.in_turn(point + repeat as usize) {
                let (label, workload, load) = (label.clone(), workload.clone(), load.clone());
                self.steps.push(StepPlan {
                    label,
                    target,
                    mode,
                    repeat,
                    pause: arm.load.pause,
                    workload,
                    load,
                });
            }
        }
        Ok(())
    }

    fn file(&mut self, arm: &Settings) -> Result<Option<DataFile>> {
        let load = &arm.load;
        let (path, order, usual) = match (&load.trace, &arm.workload.dataset) {
            (Some(trace), _) => (trace, Order::ByTime, u64::MAX),
            (None, Some(dataset)) => {
                let users = load.concurrency.iter().copied().max().unwrap_or(0);
                (dataset, Order::Shuffled { seed: arm.workload.seed }, defaults::most_dataset_requests(users))
            }
            (None, None) => return Ok(None),
        };
        let rows = load.requests.unwrap_or(if self.open_ended || load.duration.is_some() {
            u64::MAX
        } else {
            usual
        });
        let key = (path.clone(), order, usize::try_from(rows).unwrap_or(usize::MAX));
        if let Some((_, file)) = self.files.iter().find(|(known, _)| *known == key) {
            return Ok(Some(file.clone()));
        }
        let file = DataFile::read(path, order, key.2)?;
        let (held, kept) = (file.sample.requests(arm.workload.turns), file.sample.requests(None));
        let using = if kept < file.requests {
            format!(", of which {} conversations are used", file.kept)
        } else {
            String::new()
        };
        crate::app::terminal::say(&format!("{} holds {} requests{using}.", file.path, file.requests));
        if let Some(asked) = load.requests.filter(|asked| *asked > held) {
            let then =
                if order == Order::ByTime { "the step ends with the trace" } else { "rows will be reused" };
            crate::app::terminal::say(&format!(
                "warning: {asked} requests were asked for and the file has {held}, so {then}."
            ));
        }
        self.files.push((key, file.clone()));
        Ok(Some(file))
    }

    pub fn needs(&self, target: usize) -> Needs {
        let steps = || self.steps.iter().filter(|step| step.target == target);
        let prompt = |step: &StepPlan| step.workload.mean_lengths().0 as u32;
        Needs {
            streaming: steps().any(|step| step.mode == Mode::Stream),
            longest_prompt: steps().map(prompt).max().unwrap_or(0),
        }
    }

    /// The most connections that are known to be open at once.
    pub fn most_connections(&self) -> u64 {
        let connections = |step: &StepPlan| {
            let users = step.load.pattern.concurrency().or(step.load.max_concurrency).unwrap_or(0);
            let users = u64::from(users).min(step.load.requests.unwrap_or(u64::MAX).max(step.load.warmup));
            let replicas = self.targets.get(step.target).map_or(0, |target| target.replicas.len()) as u64 + 1;
            self.shard.unwrap_or_default().part_of(users) * replicas
        };
        self.steps.iter().map(connections).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn titles(flags: &str) -> Vec<String> {
        DraftPlan::new(&[Settings::from_line(flags)]).unwrap().steps.iter().map(StepPlan::title).collect()
    }

    #[test]
    fn modes_take_turns_at_going_first() {
        assert_eq!(
            titles("--rate 2/s --mode both --repeats 2"),
            ["rate 2/s", "rate 2/s, non-stream", "rate 2/s, non-stream, repeat 1", "rate 2/s, repeat 1"]
        );
    }

    #[test]
    fn lengths_are_swept_like_loads() {
        assert_eq!(
            titles("--input-tokens 10,20..30 -c 1,2"),
            [
                "10 in, concurrency 1",
                "10 in, concurrency 2",
                "20..30 in, concurrency 1",
                "20..30 in, concurrency 2"
            ]
        );
    }
}

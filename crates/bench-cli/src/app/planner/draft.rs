//! A plan in the making: each sweep expanded into steps, and its file read.

use std::path::PathBuf;

use super::spec::{ClassSpec, FileSpec, Recording, RunSpec, Start, SweepSpec};
use super::{check, defaults, estimate, timetable};
use crate::app::terminal;
use crate::data::api::Task;
use crate::data::class::unknown_class;
use crate::data::data_file::DataFile;
use crate::data::exit::{Failure, Result};
use crate::data::gate::GatePlan;
use crate::data::plan::{Class, Load, Mode, Pattern, Plan, StepPlan, Timetable, Workload};
use crate::data::price::Price;
use crate::data::ramp::Ramp;
use crate::data::secrets;
use crate::data::shard::{Shard, Shards};
use crate::data::slo::Slo;
use crate::data::text;
use crate::data::units::{Micros, SECOND, to_seconds};
use crate::load::endpoint::Endpoint;
use crate::load::location::Location;
use crate::load::preflight::Needs;
use crate::load::target::TargetSpec;
use crate::load::workload::{Datasets, Order, ReadOptions, RowRules};

/// Every step is in `run.json`, which is written whole.
const MOST_STEPS: usize = 10_000;
/// Longer than a tool takes: the user had walked away.
const LONG_PAUSE: Micros = 120 * SECOND;

/// A plan before the preflight. What was left to defaults is still open.
#[derive(Default)]
pub struct DraftPlan {
    pub targets: Vec<TargetSpec>,
    pub steps: Vec<StepPlan>,
    pub recording: Recording,
    pub slos: Vec<Slo>,
    pub price: Option<Price>,
    /// The rows of the steps' files.
    pub datasets: Datasets,
    /// So that no file is read twice.
    files: Vec<((PathBuf, ReadOptions, RowRules), DataFile)>,
    /// Steps of unknown size will follow.
    open_ended: bool,
    pub gate: GatePlan,
    pub shard: Option<Shard>,
    pub out: Option<PathBuf>,
    start: Option<Start>,
}

impl DraftPlan {
    /// A repeat runs every sweep before the next repeat begins, so that a drifting server affects all alike.
    pub fn new(spec: RunSpec) -> Result<Self> {
        Self::build(spec, false)
    }

    /// For a command that makes steps of its own from the first.
    pub fn open_ended(spec: RunSpec) -> Result<Self> {
        Self::build(spec, true)
    }

    fn build(spec: RunSpec, open_ended: bool) -> Result<Self> {
        let RunSpec { sweeps, recording, slos, price, gate, shard, start, out } = spec;
        let mut draft =
            Self { recording, slos, price, gate, shard, start, out, open_ended, ..Self::default() };
        for repeat in 0..sweeps.iter().map(|sweep| sweep.repeats).max().unwrap_or(0) {
            for sweep in sweeps.iter().filter(|sweep| repeat < sweep.repeats) {
                draft.add(sweep, repeat)?;
            }
        }
        check::check_slos(&draft.slos, &draft.steps)?;
        check::check_steps(&draft.steps, shard.unwrap_or_default(), start)?;
        Ok(draft)
    }

    /// `endpoints` are the targets whose preflight has run.
    pub fn fill_defaults(&mut self, endpoints: &[Endpoint]) {
        for target in 0..self.targets.len() {
            let steps = self.steps.iter_mut().filter(|step| step.target == target);
            defaults::fill_defaults(steps.collect(), endpoints.get(target));
        }
    }

    /// Whether several servers have to be started, and can be started one after another.
    pub fn has_servers_in_turn(&self) -> bool {
        let locations = self.targets.iter().map(|target| &target.location);
        let mut started = locations.filter(|location| !matches!(location, Location::Url(_)));
        // A timetable leaves no room for a start.
        self.start.is_none() && started.next().is_some_and(|first| started.any(|other| other != first))
    }

    /// `fill_defaults` and `check_fit` for one target alone.
    pub fn settle(&mut self, target: usize, endpoint: &Endpoint) -> Result<()> {
        let own = self.steps.iter_mut().filter(|step| step.target == target);
        defaults::fill_defaults(own.collect(), Some(endpoint));
        let own = self.steps.iter().filter(|step| step.target == target);
        let own: Vec<StepPlan> = own.map(|step| StepPlan { target: 0, ..step.clone() }).collect();
        check::check_fit(&own, std::slice::from_ref(endpoint), self.open_ended)
    }

    /// Checks the steps against their servers. Call once the defaults are filled in.
    pub fn check_fit(&self, endpoints: &[Endpoint]) -> Result<()> {
        check::check_fit(&self.steps, endpoints, self.open_ended)
    }

    /// `endpoints` are the targets whose preflight has run.
    pub fn duration_in_words(&self, endpoints: &[Endpoint]) -> String {
        estimate::duration_in_words(&self.steps, self.timetable(), endpoints)
    }

    /// Call once the defaults are filled in.
    pub fn plan(&self) -> Plan {
        Plan {
            slos: self.slos.clone(),
            price_per_hour: self.price,
            gate: self.gate.clone(),
            steps: self.steps.clone(),
            shards: self.shard.map(Shards::from),
            timetable: self.timetable(),
            ..Plan::default()
        }
    }

    fn timetable(&self) -> Option<Timetable> {
        self.start.map(|start| timetable::timetable(&self.steps, start.unix_us, start.step_time))
    }

    fn add(&mut self, sweep: &SweepSpec, repeat: u32) -> Result<()> {
        if self.steps.len().saturating_add(sweep.step_count()) > MOST_STEPS {
            return Err(Failure::usage(format!(
                "the plan has more than the limit of {MOST_STEPS} steps; shorten the lists or lower --repeats"
            )));
        }
        let (target, open, lengths) = (self.target(sweep), self.workload(sweep)?, sweep.lengths());
        let known: Vec<_> = open.class_names().cloned().collect();
        if let Some(name) = sweep.target.classes.keys().find(|name| !known.contains(name)) {
            return Err(Failure::usage(format!("in the trace {}", unknown_class(name, &known))));
        }
        let points = lengths.iter().flat_map(|pair| sweep.loads.iter().map(move |load| (*pair, load)));
        for (point, ((input_tokens, output_tokens), load)) in points.enumerate() {
            // Steps that differ in length need a name that says so.
            let sides = [("in", input_tokens), ("out", output_tokens)];
            let sides = sides.into_iter().filter_map(|(side, tokens)| Some(format!("{} {side}", tokens?)));
            let parts: Vec<String> =
                sweep.label.iter().cloned().chain(sides.filter(|_| lengths.len() > 1)).collect();
            let label = (!parts.is_empty()).then(|| secrets::redact_in_name(&parts.join(", ")));
            let workload = Workload { input_tokens, output_tokens, ..open.clone() };
            let once = open.dataset.as_ref().filter(|_| sweep.file.as_ref().is_some_and(|file| file.once));
            let load = once.map_or(load.clone(), |file| at_most(load, file.sample.requests(workload.turns)));
            for mode in sweep.modes.in_turn(point + repeat as usize) {
                let (label, workload, load) = (label.clone(), workload.clone(), load.clone());
                self.steps.push(StepPlan {
                    label,
                    experiment: None,
                    target,
                    mode,
                    repeat,
                    pause: sweep.pause,
                    workload,
                    load,
                });
            }
        }
        Ok(())
    }

    /// With its file and its classes, and without its lengths.
    fn workload(&mut self, sweep: &SweepSpec) -> Result<Workload> {
        sweep.constraints.iter().for_each(|constraints| self.datasets.add_constraints(constraints.clone()));
        let dataset = self.file(sweep)?;
        let class = |ClassSpec { name, share, sweep }: &ClassSpec| {
            let (input_tokens, output_tokens) = sweep.lengths()[0];
            let open = self.workload(sweep).map_err(|failure| failure.within(format!("class {name}")))?;
            Ok(Class {
                name: name.clone(),
                share: *share,
                workload: Workload { input_tokens, output_tokens, ..open },
            })
        };
        let classes = sweep.classes.iter().map(class).collect::<Result<_>>()?;
        Ok(Workload { dataset, classes, ..sweep.workload.clone() })
    }

    /// The index of the sweep's target, which is added if it is new.
    fn target(&mut self, sweep: &SweepSpec) -> usize {
        let mut spec = sweep.target.clone();
        if !matches!(spec.location, Location::Bundled { .. }) {
            spec.model = spec.model.or(sweep.workload.mix.first().map(|first| first.model.clone()));
        }
        self.targets.iter().position(|known| *known == spec).unwrap_or_else(|| {
            self.targets.push(spec);
            self.targets.len() - 1
        })
    }

    fn file(&mut self, sweep: &SweepSpec) -> Result<Option<DataFile>> {
        // A sweep's loads differ only in their pattern.
        let Some((spec, load)) = sweep.file.as_ref().zip(sweep.loads.first()) else { return Ok(None) };
        let FileSpec { path, order, format, time_unit, rules, once, only_sessions } = spec.clone();
        let users = sweep.loads.iter().filter_map(|load| load.pattern.concurrency()).max().unwrap_or(0);
        let needs_all = order == Order::ByTime
            || self.open_ended
            || load.duration.is_some()
            || load.pattern.shape().is_some();
        let rows = load.requests.unwrap_or(if needs_all {
            u64::MAX
        } else {
            defaults::most_dataset_requests(users)
        });
        // A query and its documents may be a row each.
        let rows_each = sweep.workload.batch.unwrap_or(1) + u32::from(sweep.workload.task == Task::Rerank);
        let most_rows =
            usize::try_from(rows.saturating_mul(if order == Order::ByTime { 1 } else { rows_each.into() }))
                .unwrap_or(usize::MAX);
        let turn_by_turn = sweep.workload.turns.is_some_and(|turns| turns > 1);
        let key = (path.clone(), ReadOptions { order, most_rows, format, time_unit, turn_by_turn }, rules);
        if let Some((_, file)) = self.files.iter().find(|(known, _)| *known == key) {
            return Ok(Some(file.clone()));
        }
        let file = self.datasets.read(&path, key.1, &key.2)?;
        if only_sessions && !file.sample.holds.agent_sessions {
            return Err(Failure::usage(format!(
                "{} holds no agents' sessions, so --trace cannot be used with --concurrency, --rate or --shape; to send its rows at that load, give it to --dataset",
                file.path
            )));
        }
        let (held, kept) = (file.sample.requests(sweep.workload.turns), file.sample.requests(None));
        let using = if kept < file.requests {
            format!(", of which {} conversations are used", file.kept)
        } else {
            String::new()
        };
        terminal::say(&format!("{} holds {} requests{using}.", file.path, file.requests));
        if file.sample.longest_pause > LONG_PAUSE && sweep.workload.max_wait.is_none() {
            let longest = text::roughly(to_seconds(file.sample.longest_pause));
            terminal::say(&format!(
                "note: its sessions pause for up to {longest}; --max-wait 10s would cap that."
            ));
        }
        if let Some(asked) = load.requests.filter(|asked| *asked > held && !once) {
            let then =
                if order == Order::ByTime { "the step ends with the trace" } else { "rows will be reused" };
            terminal::say(&format!(
                "warning: {asked} requests were asked for and the file has {held}, so {then}."
            ));
        }
        self.files.push((key, file.clone()));
        Ok(Some(file))
    }

    pub fn needs(&self, target: usize) -> Needs {
        let steps = || self.steps.iter().filter(|step| step.target == target);
        let prompt = |(_, own): (f64, &Workload)| own.mean_lengths().0 as u32 / own.batch.unwrap_or(1);
        Needs {
            streaming: steps().any(|step| step.mode == Mode::Stream),
            longest_prompt: steps().flat_map(|step| step.workload.parts()).map(prompt).max().unwrap_or(0),
            conversations: steps().any(|step| step.workload.mean_turns() > 1.0),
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

/// `load` with no more than `most` requests, and no users that would have none.
fn at_most(load: &Load, most: u64) -> Load {
    let requests = load.requests.map_or(most, |requests| requests.min(most));
    let pattern = match load.pattern.clone() {
        Pattern::Closed { concurrency, .. } if u64::from(concurrency) > requests => {
            Pattern::closed(requests as u32)
        }
        Pattern::Ramp(ramp) => Pattern::Ramp(Ramp { requests, ..ramp }),
        other => other,
    };
    Load { pattern, requests: Some(requests), ..*load }
}

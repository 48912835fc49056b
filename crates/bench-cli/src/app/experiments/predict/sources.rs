//! Learns the server's model from run folders, vLLM's result files and tables.

use std::path::PathBuf;

use itertools::Itertools;
use serde_json::json;

use crate::analysis::difference::differences;
use crate::analysis::model::from_timings;
use crate::analysis::model::{Model, Observed, error_on_table, from_records, from_table};
use crate::analysis::run::Run;
use crate::app::experiments::traffic::Source;
use crate::data::deployment::Deployment;
use crate::data::exit::{Failure, Result};
use crate::data::folder::{ObservedRun, SavedRun};
use crate::data::measured_load::MeasuredLoad;
use crate::data::observed::ObservedServer;
use crate::data::plan::SharedPrefix;
use crate::data::plan::{TargetPlan, Workload, model_name};
use crate::data::secrets;
use crate::data::server_notes::Software;
use crate::data::units::{Lengths, Micros};
use crate::data::what_if::Spelling;
use crate::load::results::{self, Measured};
use crate::load::workload::Datasets;

/// Answers under this share of their limit are worth a warning.
const SHORT_ANSWERS: f64 = 0.95;
/// The model has about so many values, and would fit fewer requests whatever they showed.
const FEWEST_REQUESTS: usize = 8;

pub struct Learnt {
    pub model: Model,
    pub sources: Vec<String>,
    /// Empty where the sources do not name their server.
    pub target: TargetPlan,
    /// What was measured last, with a file's rows reduced to their mean lengths.
    pub workload: Workload,
    /// Each that was measured.
    pub workloads: Vec<Workload>,
    pub spelling: Spelling,
    pub warnings: Vec<String>,
}

impl Learnt {
    pub fn source(&self, datasets: Datasets) -> Source {
        Source { datasets, calibration: self.target.calibration, media_tokens: self.model.media_tokens }
    }

    /// `allowed` is as for `--allow`.
    pub fn from_files(paths: &[PathBuf], allowed: &[String]) -> Result<Self> {
        let (mut runs, mut loads) = (Vec::new(), Vec::new());
        for path in paths {
            if let Some(observed) = ObservedRun::open(path)? {
                let name = secrets::redact_in_name(&path.display().to_string());
                return match paths {
                    [_] => Self::of_observed(&observed.server()?, name),
                    _ => Err(Failure::usage(format!("{name} was observed, and is a SOURCE only by itself"))),
                };
            }
            if path.is_dir() || path.ends_with("run.json") {
                let saved = SavedRun::open(path)?;
                let mut header = saved.header.clone();
                header.plan.gate.allow.extend_from_slice(allowed);
                let run = Run::replay(header, saved.events()?)?;
                check(&run).map_err(|cause| Failure::usage(format!("{} {cause}", path.display())))?;
                runs.push(run);
            } else {
                loads.extend(results::read(path)?);
            }
        }
        check_one_server(&runs, &loads, allowed)?;
        Self::new(
            &runs,
            &loads,
            paths.iter().map(|path| secrets::redact_in_name(&path.display().to_string())).collect(),
        )
    }

    fn of_observed(server: &ObservedServer, source: String) -> Result<Self> {
        let model = from_timings(server)
            .ok_or_else(|| Failure::usage(format!("{source} shows too little for a model")))?;
        let [input, cached, output] = server.mean_tokens;
        let prefix = SharedPrefix { tokens: cached as u32, share: 1.0, groups: 1 };
        let workload = Workload {
            shared_prefix: Some(prefix).filter(|own| own.tokens > 0),
            ..of_lengths(input, output)
        };
        let warning = "The log counts no cached tokens, so these prompts are taken to hit the cache as often as its own did.";
        Ok(Self {
            model,
            target: TargetPlan {
                model: server.model.clone().unwrap_or_else(|| source.clone()),
                ..TargetPlan::default()
            },
            sources: vec![source],
            workloads: vec![workload.clone()],
            workload,
            spelling: Spelling { software: server.software, ..Spelling::default() },
            warnings: Vec::from_iter((!server.counts_hits).then(|| warning.into())),
        })
    }

    pub fn new(runs: &[Run], loads: &[Measured], sources: Vec<String>) -> Result<Self> {
        let detailed = loads.iter().filter(|load| !load.records.is_empty()).map(|load| Observed {
            records: &load.records,
            whole: 0..Micros::MAX,
            is_closed_loop: load.means.users.is_some(),
            ..Observed::default()
        });
        let observed: Vec<Observed> =
            runs.iter().flat_map(|run| &run.steps).flat_map(Observed::of).chain(detailed).collect();
        let rows: Vec<MeasuredLoad> =
            loads.iter().filter(|load| load.records.is_empty()).map(|load| load.means).collect();
        let stated =
            runs.iter().map(|run| run.header.deployment(0)).fold(Deployment::default(), Deployment::or);
        let model = if observed.is_empty() {
            from_table(&rows)
        } else {
            from_records(&observed, &stated).map(|(model, _)| model)
        };
        let mut model = model.filter(|model| model.figures.fit.tpot_error.is_some()).ok_or_else(|| {
            Failure::usage(format!(
                "{} shows too little for a model: it needs whole streamed answers of several tokens",
                sources.join(", ")
            ))
        })?;

        let mut warnings = Vec::new();
        if !observed.is_empty() && !rows.is_empty() {
            // Chunks say far more than means, so the means only check the result.
            let doubt = error_on_table(&model.server, &rows)
                .doubt
                .map(|doubt| format!("on the loads that have only means, {doubt}"));
            model.figures.fit.doubt = model.figures.fit.doubt.take().or(doubt);
        }
        let steps = || runs.iter().flat_map(|run| &run.steps);
        let broken = steps()
            .find_map(|step| Some(format!("at {}, {}", step.plan.title(), step.summary.broken_work()?)));
        let answered =
            observed.iter().flat_map(|stretch| stretch.records).filter(|record| record.is_ok()).count();
        let too_few = (1..FEWEST_REQUESTS).contains(&answered).then(|| {
            format!("it has only {answered} of the {FEWEST_REQUESTS} answers that it takes to check a fit")
        });
        let fit = &mut model.figures.fit;
        fit.doubt = broken.or(fit.doubt.take()).or(too_few);
        fit.explains_run = fit.doubt.is_none();
        let share = model.server.mean_length_factor();
        if share < SHORT_ANSWERS {
            warnings.push(format!(
                "The measured answers had {:.0}% of the tokens that were asked for, and so have these.",
                share * 100.0
            ));
        }
        let targets: Vec<&TargetPlan> = runs.iter().flat_map(|run| &run.plan().targets).collect();
        let name = loads.iter().find_map(|load| load.model.as_deref());
        let unnamed = || TargetPlan {
            model: name.map_or_else(|| sources.join(", "), secrets::redact_in_name),
            ..TargetPlan::default()
        };
        let target = targets
            .first()
            .map_or_else(unnamed, |target| TargetPlan { metrics_url: None, ..(*target).clone() });
        let workloads =
            steps().flat_map(|step| step.plan.by_class()).map(|own| own.workload).dedup().collect();
        let software = runs.iter().find_map(|run| run.header.servers.first()?.software);
        let spelling = Spelling {
            software: software.or(Software::from_api(target.api)),
            is_dynamo: target.dialect.asks_for_workers,
            block_tokens: stated.block_tokens,
        };
        Ok(Self {
            model,
            target,
            workload: last_workload(runs, loads),
            workloads,
            spelling,
            sources,
            warnings,
        })
    }
}

/// Refuses to pool what may be two servers.
fn check_one_server(runs: &[Run], loads: &[Measured], allowed: &[String]) -> Result<()> {
    let targets = || runs.iter().flat_map(|run| &run.plan().targets);
    // A server that llmbench starts has a new port each time.
    let servers = targets().map(|target| match &target.serve {
        Some(command) => json!({"serve": command, "model": target.model_name()}),
        None => json!({"url": target.urls(), "model": target.model_name()}),
    });
    let models = (targets().map(|target| &*target.model))
        .chain(loads.iter().filter_map(|load| load.model.as_deref()))
        .map(|model| json!({"model": secrets::redact_in_name(model_name(model))}));
    let mut all =
        (servers.tuple_windows().chain(models.tuple_windows())).flat_map(|(a, b)| differences(&a, &b));
    all.find(|difference| !difference.is_among(allowed)).map_or(Ok(()), |difference| {
        let words = difference.between("one source", "another") + &difference.allowance();
        Err(Failure::usage(format!("a model is of one server, but {words}")))
    })
}

fn check(run: &Run) -> Result<(), &'static str> {
    if run.header.prediction.is_some() {
        Err("is a prediction itself; name the measurements that it came from")
    } else if run.plan().targets.len() > 1 {
        Err("measured several servers, and a model is of one")
    } else if run.plan().partial_shards().is_some() {
        Err("holds only a part of its shards; merge them all first")
    } else if run.steps.iter().all(|step| Observed::of(step).is_empty()) {
        Err(
            "has no streamed answer, and the model is learnt from the times of chunks; measure with --mode stream",
        )
    } else {
        Ok(())
    }
}

fn of_lengths(input: f64, output: f64) -> Workload {
    let [input_tokens, output_tokens] =
        [input, output].map(|tokens| Some(Lengths::Fixed((tokens.round() as u32).max(1))));
    Workload { input_tokens, output_tokens, ..Workload::default() }
}

fn last_workload(runs: &[Run], loads: &[Measured]) -> Workload {
    let step = runs.iter().flat_map(|run| &run.steps).rfind(|step| step.summary.requests.ok > 0);
    match (step, loads.last()) {
        (Some(step), _) if step.plan.workload.input_tokens.is_some() => step.plan.workload.clone(),
        (Some(step), _) => step
            .summary
            .mean_lengths
            .input
            .zip(step.summary.mean_lengths.output)
            .map(|(input, output)| of_lengths(input, output))
            .unwrap_or_default(),
        (None, Some(load)) => of_lengths(load.means.input_tokens.into(), load.means.output_tokens.into()),
        (None, None) => Workload::default(),
    }
}

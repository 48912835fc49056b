//! `llmbench predict`: what a load that was never run would give.

use std::path::{Path, PathBuf};

use super::measure::with_context;
use super::publish;
use super::sweep::exit_code;
use crate::analysis::model::{Detail, Unit};
use crate::app::cli::{self, MeasurementFlags, Settings};
use crate::app::experiments::predict::{
    Learnt, Predictor, Question, check_day, long_run, probe, unit_of_capacity,
};
use crate::app::planner::{self, DraftPlan};
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::Folder;
use crate::data::plan::{Plan, StepPlan, TargetPlan};
use crate::data::secrets;
use crate::data::units::{Rate, Span};
use crate::data::what_if::{self, Change, Choices};

/// Where the measurements of a live server go, within the prediction's folder.
const MEASURED: &str = "measured";
/// Past so many tokens, 20 MB of them, a prediction keeps only each request's first and last.
const MOST_TIMED_TOKENS: f64 = 2e6;
/// Past so many requests, 50 MB of them, it packs its records.
const MOST_PLAIN_REQUESTS: f64 = 1e5;

#[derive(clap::Args)]
#[command(
    arg_required_else_help = true,
    after_help = "\
Without a SOURCE it measures the server for about two minutes. With --slo and no load, it predicts the capacity.

Examples:
  llmbench predict runs/a --concurrency 16,64,256 --input-tokens 4000
  llmbench predict --url localhost:8000 --slo 'ttft.p90<1s' --target-rate 40/s
  llmbench predict runs/a --rate 40/s --set replicas=1..8 --slo 'ttft.p90<1s'"
)]
pub struct Predict {
    /// Run folders, or result files of `vllm bench serve`
    ///
    /// A CSV of concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms will do too.
    #[arg(value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// Size a fleet for so many sessions: 40/s
    #[arg(long, value_name = "RATE")]
    target_rate: Option<Rate>,
    /// Change replicas, kv_tokens, max_running or more; a list or 1..8 is ranked
    ///
    /// Repeat it for more keys. Those of one worker are max_running, token_budget, kv_tokens (its KV cache) and
    /// prefix_cache (on, off). The others are replicas, prefill_workers, routing (round-robin, least-loaded,
    /// cache-aware) and speed (a factor).
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<Choices>,
    /// Plan a --trace or a --shape, with replicas that take so long to start
    #[arg(long, value_name = "TIME", conflicts_with = "target_rate")]
    autoscale: Option<Span>,
    #[command(flatten)]
    measurement: MeasurementFlags,
}

impl Predict {
    pub fn execute(self) -> Result<Exit> {
        let measurement = self.measurement.load(None)?;
        if let Some(flag) = ["url", "serve", "engine"]
            .into_iter()
            .find(|flag| measurement.flags.has(flag) && !self.sources.is_empty())
        {
            return Err(Failure::usage(format!(
                "predict learns from saved results or from a live server, so give a SOURCE or --{flag}, not both"
            )));
        }
        let allowed = measurement.steps_for(self.sources.is_empty())?.swap_remove(0).gate.allow;
        let saved =
            (!self.sources.is_empty()).then(|| Learnt::from_files(&self.sources, &allowed)).transpose()?;
        let settings = measurement.steps_for(saved.as_ref().is_none_or(|learnt| learnt.target.bundled))?;
        settings.iter().try_for_each(|step| step.sharding.refuse("predict"))?;
        let mut draft = DraftPlan::new(cli::run_spec(&settings)?)?;
        if draft.steps.iter().any(|step| !step.workload.task.generates()) {
            return Err(Failure::usage(
                "the model is of a server that generates text, so predict takes no other task",
            ));
        }
        Folder::check(draft.out.as_deref())?;
        let has_load = settings.iter().any(|step| step.load.is_given());
        let seeks_capacity = self.target_rate.is_some() || (!has_load && !draft.slos.is_empty());
        if seeks_capacity && draft.steps.iter().any(|step| step.workload != draft.steps[0].workload) {
            return Err(Failure::usage(
                "a capacity is for one workload; give one input and one output length",
            ));
        }
        let deployments = what_if::deployments(&self.set).map_err(Failure::usage)?;
        self.autoscale
            .map_or(Ok(()), |start_up| check_day(start_up, &draft.steps, &draft.slos, &deployments))?;
        if !self.set.is_empty() {
            if has_load && seeks_capacity {
                return Err(Failure::usage(
                    "--set ranks deployments either at a load or by their capacity; leave out the load or --target-rate",
                ));
            }
            // Half a minute would pass a deployment whose queue only grows.
            for load in
                draft.steps.iter_mut().map(|step| &mut step.load).filter(|load| load.requests.is_none())
            {
                load.duration = load.duration.or(load.pattern.rate_per_s().map(long_run));
            }
        }
        if settings.iter().any(|step: &Settings| step.dry_run) {
            return dry_run(draft, saved.as_ref());
        }
        let out = draft.out.clone().unwrap_or_else(Folder::unused_path);
        let limit_in =
            seeks_capacity.then(|| unit_of_capacity(&draft.steps[0], &draft.slos, self.target_rate));
        let limit_in = limit_in.or(self.autoscale.map(|_| Unit::SessionsASecond));
        let learnt = saved.map_or_else(|| measure(&mut draft, &out, limit_in, &deployments), Ok)?;
        adopt_defaults(&mut draft, &learnt);

        let source = learnt.source(draft.datasets.clone());
        let plan = Plan {
            command: secrets::scrub_arguments(cli::arguments()),
            scenario: measurement.scenario_name(),
            targets: draft
                .targets
                .iter()
                .map(|target| TargetPlan { classes: target.saved_classes(), ..TargetPlan::default() })
                .collect(),
            ..draft.plan()
        };
        let mut folder = Folder::create(Some(&out))?;
        let steps = if has_load || !seeks_capacity { &draft.steps[..] } else { &[] };
        let [requests, tokens] = size_of(steps, deployments.len());
        if requests > MOST_PLAIN_REQUESTS {
            folder.pack_requests()?;
        }
        let mut predictor = Predictor::new(&learnt, &source, plan, Some(&mut folder));
        if tokens > MOST_TIMED_TOKENS || (seeks_capacity && deployments.len() > 1) {
            predictor.detail = Detail::for_slos(&draft.slos);
        }
        let mut predicted = deployments.iter().try_for_each(|changes| {
            predictor.change(changes);
            steps.iter().try_for_each(|step| match self.autoscale {
                Some(start_up) => predictor.plan_day(step, start_up),
                None => predictor.predict(step.clone()),
            })
        });
        if seeks_capacity {
            predicted = predicted
                .and_then(|()| predictor.find_capacities(&draft.steps[0], self.target_rate, &deployments));
        }
        let run = predictor.finish();
        if let Err(failure) = predicted {
            folder.discard();
            if self.sources.is_empty() {
                terminal::say(&format!(
                    "The measurements are saved, and serve as a SOURCE: {}",
                    learnt.sources.join(" ")
                ));
            }
            return Err(failure);
        }
        folder.close()?;
        publish::save(&run, &folder.documents)?;
        publish::print(&run)?;
        terminal::say(&format!("\nSaved in {}", out.display()));
        Ok(exit_code(&run))
    }
}

/// About how many requests and output tokens the steps have, when each is played so many times.
fn size_of(steps: &[StepPlan], times: usize) -> [f64; 2] {
    let each = steps
        .iter()
        .map(|step| (planner::expected_requests(step) * times as f64, step.workload.mean_lengths().1));
    each.fold([0.0; 2], |[requests, tokens], (more, output)| [requests + more, tokens + more * output])
}

fn dry_run(mut draft: DraftPlan, saved: Option<&Learnt>) -> Result<Exit> {
    let cost = match saved {
        None => {
            "These steps would be predicted, not sent. Learning the model would load the target for about two minutes."
        }
        Some(learnt) => {
            adopt_defaults(&mut draft, learnt);
            draft.targets.clear();
            "These steps would be predicted, and nothing sent."
        }
    };
    draft.fill_defaults(&[]);
    publish::dry_run(&format!("{}\n{cost}\n", planner::describe_steps(&draft)), &draft.steps)
}

/// `limit_in` is present if the highest load that meets the SLOs matters.
fn measure(
    draft: &mut DraftPlan,
    out: &Path,
    limit_in: Option<Unit>,
    deployments: &[Vec<Change>],
) -> Result<Learnt> {
    if draft.targets.len() > 1 {
        return Err(Failure::usage("the scenario names several servers, and a model is of one"));
    }
    let folder = out.join(MEASURED);
    Folder::check(Some(&folder))?;
    with_context(async |context| {
        let endpoints = context.connect(draft).await?;
        terminal::say("Measuring for about two minutes to learn the server's model.");
        let plan = Plan { gate: draft.gate.clone(), ..Plan::default() };
        let mut session = context.session(plan, endpoints, Some(&folder))?;
        let limit_under = limit_in.map(|unit| (&draft.slos[..], unit));
        let measured = probe(&mut session, Question { steps: &draft.steps, limit_under, deployments }).await;
        let saved = session.finish(measured.is_ok());
        measured.and(saved)?;
        let first_error =
            session.run.steps.iter().flat_map(|step| step.summary.error_samples.values()).next().cloned();
        Learnt::new(&[session.run], &[], vec![folder.display().to_string()]).map_err(|failure| {
            Failure::cannot_measure(first_error.map_or(failure.message.clone(), |error| {
                format!("{}; requests failed with: {error}", failure.message)
            }))
        })
    })
}

/// What the flags leave open is as it was measured.
fn adopt_defaults(draft: &mut DraftPlan, learnt: &Learnt) {
    let (measured, mut adopted) = (&learnt.workload, Vec::new());
    for StepPlan { workload, load, .. } in &mut draft.steps {
        let is_synthetic = workload.dataset.is_none() && workload.classes.is_empty();
        if is_synthetic && workload.shared_prefix.is_none() && workload.input_tokens.is_none() {
            (workload.input_tokens, workload.shared_prefix) = (measured.input_tokens, measured.shared_prefix);
            adopted.extend(measured.input_tokens.map(|tokens| format!("--input-tokens {tokens}")));
            adopted.extend(measured.shared_prefix.map(|prefix| format!("--shared-prefix {}", prefix.tokens)));
            if let Some(turns) = measured.turns.filter(|_| workload.turns.is_none()) {
                (workload.turns, workload.think_time, workload.turn_tokens) =
                    (Some(turns), measured.think_time, measured.turn_tokens);
                adopted.push(format!("--turns {turns}"));
            }
        }
        if is_synthetic && workload.output_tokens.is_none() {
            workload.output_tokens = measured.output_tokens;
            adopted.extend(measured.output_tokens.map(|tokens| format!("--output-tokens {tokens}")));
        }
        // The opening burst weighs on a mean TTFT by how many requests follow it.
        let each =
            learnt.model.requests_per_user.filter(|_| load.requests.is_none() && load.duration.is_none());
        if let Some((users, each)) = load.pattern.concurrency().zip(each) {
            load.requests = Some(workload.requests_for(users, each));
            adopted.push(format!("{each} requests a user"));
        }
    }
    if !adopted.is_empty() {
        terminal::say(&format!(
            "As in the source: {}.",
            itertools::Itertools::unique(adopted.iter()).cloned().collect::<Vec<_>>().join(", ")
        ));
    }
    draft.fill_defaults(&[]);
}

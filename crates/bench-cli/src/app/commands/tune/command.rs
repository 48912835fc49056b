//! The course of a tuning: the grid, then the confirmation, saved after each server.

use std::path::{Path, PathBuf};

use clap::value_parser;
use itertools::Itertools;

use super::grid::{self, Knob};
use super::guide::{self, USUAL_STARTS};
use super::trials::{Task, Tuner};
use crate::analysis::run::Run;
use crate::app::cli::{self, MeasurementFlags, Scenario};
use crate::app::commands::measure::{Context, with_context};
use crate::app::commands::publish;
use crate::app::planner::DraftPlan;
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::{self, Documents, Folder, SavedRun};
use crate::data::header::{FORMAT, Header};
use crate::data::plan::Plan;
use crate::data::secrets;
use crate::data::tuning::{Goal, Score, Setting, Trial, TrialOutcome, Tuning};
use crate::data::units::unix_now;

/// The fewest turns that give an interval worth reading.
const USUAL_TURNS: u8 = 3;

#[derive(clap::Args)]
#[command(after_help = "\
Each {NAME} in --serve or --engine takes the values of its --try. With the same --out, it goes on where it stopped.

Examples:
  llmbench tune --serve 'vllm serve M --port {port} --max-num-seqs {seqs}' \\
    --try seqs=32,64,128 --rate 8/s --slo 'ttft.p90<1s' --out runs/tune

Exit codes: 0 a setting meets the SLOs, 1 none does, 3 none could be measured, 4 the winner was not shown to meet them.")]
#[command(mut_arg("url", |flag| flag.help("Where a command without {port} will listen")))]
pub struct Tune {
    /// Short for --scenario
    #[arg(value_name = "SCENARIO", conflicts_with = "scenario")]
    named: Option<String>,
    /// The values to try for one {NAME}; repeat for more. A value may be empty, or hold several flags
    #[arg(long = "try", value_name = "NAME=A,B", required = true, allow_hyphen_values = true)]
    knobs: Vec<Knob>,
    /// What to rank by [default: goodput where a load is given, else capacity]
    #[arg(long, ignore_case = true)]
    by: Option<Goal>,
    /// How often the two best settings are each started and measured again [default: 3, or 0 where the model ranked them]
    #[arg(long, value_name = "TURNS", value_parser = value_parser!(u8).range(..=100))]
    confirm: Option<u8>,
    /// Start every setting, even where the model could rank them
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    measurement: MeasurementFlags,
}

/// A tuning, and where it is saved.
struct Ledger {
    header: Header,
    tuning: Tuning,
    documents: Documents,
}

impl Tune {
    pub fn execute(self) -> Result<Exit> {
        let mut measurement = self.measurement.load(self.named)?;
        let flags = &mut measurement.flags;
        let (is_dry_run, out) = (flags.has("dry-run"), flags.written("out").last().map(PathBuf::from));
        flags.retain(|name| !["dry-run", "out"].contains(&name));
        let template = ["serve", "engine"].into_iter().find_map(|flag| Some((flag, flags.text(flag)?)));
        let template = template.ok_or_else(|| {
            Failure::usage("tune starts the servers itself, so it needs --serve 'COMMAND {port} {NAME}', or --engine '--slots {NAME}'")
        })?;
        let settings = grid::settings(&self.knobs, template.0, &template.1)?;
        let has_load = measurement.scenario.is_some()
            || ["concurrency", "rate", "shape", "trace"].iter().any(|flag| measurement.flags.has(flag));
        let goal = self.by.unwrap_or(if has_load { Goal::Goodput } else { Goal::Capacity });
        if goal == Goal::Goodput && !has_load {
            return Err(Failure::usage("goodput is measured at a load, so give --rate or --concurrency"));
        }
        let folder = out.unwrap_or_else(Folder::unused_path);
        // Before anything is saved or said, since the command line holds the values of every setting.
        settings.iter().for_each(|setting| secrets::register_in_command(&grid::fill(&template.1, setting)));
        let tags = secrets::Tags::of(&folder);
        let tuner = Tuner { goal, measurement, template, folder, tags };
        let first = tuner.draft(&settings[0])?;
        if first.slos.is_empty() {
            return Err(Failure::usage("tune needs an objective, such as --slo 'ttft.p99<500ms'"));
        }
        let widest_first = guide::widest_first(&tuner, &settings).filter(|_| !self.all);
        if is_dry_run {
            let commands = settings.iter().map(|setting| tuner.command(setting) + "\n");
            let starts = 2 * self.confirm.unwrap_or(if widest_first.is_some() { 0 } else { USUAL_TURNS });
            let started = if widest_first.is_some() {
                format!(" of which the model would have about {USUAL_STARTS} started,")
            } else {
                String::new()
            };
            let list = format!(
                "{} settings,{started} and {starts} more starts to confirm the best:\n{}",
                settings.len(),
                commands.collect::<String>()
            );
            return publish::dry_run(&list, &first.steps);
        }
        let mut ledger = Ledger::open(&tuner, &first, &settings)?;
        let tuned = with_context(async |context| {
            if let Some(order) = widest_first {
                learn(context, &tuner, &order, &settings, &mut ledger).await?;
            }
            try_each(context, &tuner, &settings, &mut ledger).await?;
            let turns = self.confirm.unwrap_or(if ledger.tuning.not_started().next().is_some() {
                0
            } else {
                USUAL_TURNS
            });
            confirm(context, &tuner, &settings, turns.into(), &mut ledger).await
        });
        ledger.header.complete = tuned.is_ok();
        let run = ledger.save()?;
        terminal::say("");
        publish::print(&run)?;
        terminal::say(&format!("\nSaved in {}", tuner.folder.display()));
        tuned.map_err(|failure| match failure.exit {
            Exit::Interrupted => {
                let message = format!(
                    "interrupted; the same command goes on from here with --out {}",
                    tuner.folder.display()
                );
                Failure { message, ..failure }
            }
            _ => failure,
        })?;
        if ledger.tuning.trials.iter().all(|trial| trial.outcome != TrialOutcome::Measured) {
            let cause =
                ledger.tuning.trials.iter().find_map(|trial| trial.note.as_deref()).unwrap_or_default();
            return Err(Failure::cannot_measure(format!(
                "no setting could be measured; the first failed with: {cause}"
            )));
        }
        Ok(ledger.tuning.verdict().exit())
    }
}

fn tell(trial: &Trial) {
    if let Some(note) = &trial.note {
        terminal::say(&format!("{} {}: {note}", trial.name(), trial.outcome.in_words()));
    }
}

/// The two best settings of the grid, with their scores.
fn finalists(tuning: &Tuning) -> Vec<(Trial, Score)> {
    tuning.by_grid().into_iter().take(2).map(|(trial, score)| (trial.clone(), score.clone())).collect()
}

/// Learns the model from the first setting of `order` that starts, and lets it score all.
async fn learn(
    context: &mut Context,
    tuner: &Tuner,
    order: &[&Setting],
    settings: &[Setting],
    ledger: &mut Ledger,
) -> Result<()> {
    for setting in order {
        if ledger.tuning.model_run.is_some() || ledger.has_tried(&tuner.saved(setting)) {
            continue;
        }
        let run = tuner.unused_name("model", &Trial { setting: tuner.saved(setting), ..Trial::default() });
        try_one(context, tuner, setting, Some(&run), ledger).await?;
    }
    let Some(run) = &ledger.tuning.model_run else { return Ok(()) };
    match guide::predictions(tuner, settings, run) {
        Ok(predictions) => ledger.tuning.predictions = predictions,
        Err(doubt) => terminal::say(&format!(
            "The server's model does not hold, so every setting is started: {}.",
            doubt.message
        )),
    }
    Ok(())
}

/// In the model's order, until what is left cannot win. A model that promised too much thus costs starts, and no winner.
async fn try_each(
    context: &mut Context,
    tuner: &Tuner,
    settings: &[Setting],
    ledger: &mut Ledger,
) -> Result<()> {
    let predictions = ledger.tuning.predictions.clone();
    let place = |setting: &&Setting| predictions.iter().position(|own| own.setting == tuner.saved(setting));
    for setting in settings.iter().sorted_by_cached_key(place) {
        let (ranked, predicted) =
            (ledger.tuning.by_grid(), place(&setting).and_then(|place| predictions[place].scores.first()));
        let is_beaten =
            ranked.first().zip(predicted).is_some_and(|((_, best), own)| best.is_as_good_as(own, tuner.goal));
        let has_enough =
            ledger.tuning.trials.iter().filter(|trial| trial.run.is_some()).count() >= USUAL_STARTS;
        if !(is_beaten && has_enough || ledger.has_tried(&tuner.saved(setting))) {
            try_one(context, tuner, setting, None, ledger).await?;
        }
    }
    Ok(())
}

/// With a `model_run`, the server is probed first.
async fn try_one(
    context: &mut Context,
    tuner: &Tuner,
    setting: &Setting,
    model_run: Option<&str>,
    ledger: &mut Ledger,
) -> Result<()> {
    let (named, tuning) = (Trial { setting: tuner.saved(setting), ..Trial::default() }, &mut ledger.tuning);
    terminal::say(&format!("\nSetting {} of {}: {}", tuning.trials.len() + 1, tuning.settings, named.name()));
    let before = finalists(tuning);
    let task = model_run.map_or(Task::Try(before.first().map(|(_, best)| best)), Task::Learn);
    let trial = tuner.run(context, setting, task).await?;
    tell(&trial);
    tuning.model_run = tuning
        .model_run
        .take()
        .or(model_run.filter(|_| trial.outcome == TrialOutcome::Measured).map(str::to_owned));
    tuning.trials.push(trial);
    if finalists(tuning) != before {
        tuning.turns.clear();
    }
    ledger.save().map(drop)
}

async fn confirm(
    context: &mut Context,
    tuner: &Tuner,
    settings: &[Setting],
    turns: usize,
    ledger: &mut Ledger,
) -> Result<()> {
    let finalists = finalists(&ledger.tuning);
    if finalists.len() < 2 || finalists[0].1.missed.is_some() {
        return Ok(());
    }
    for turn in 0..turns {
        // Who goes first alternates, so that a machine that slows down favours neither.
        for (finalist, score) in [&finalists[turn % 2], &finalists[1 - turn % 2]] {
            let setting = settings.iter().find(|setting| tuner.saved(setting) == finalist.setting);
            let Some(setting) = setting.filter(|_| ledger.tuning.turns_of(finalist).count() <= turn) else {
                continue;
            };
            terminal::say(&format!("\nConfirming, turn {} of {turns}: {}", turn + 1, finalist.name()));
            // The question of capacity is whether the runner-up holds the winner's load too.
            let load = if tuner.goal == Goal::Capacity { &finalists[0].1.load } else { &score.load };
            let trial = tuner.run(context, setting, Task::Confirm(load)).await?;
            tell(&trial);
            ledger.tuning.turns.push(trial);
            ledger.save()?;
        }
    }
    Ok(())
}

impl Ledger {
    /// Goes on with the tuning in the tuner's folder, or begins one there.
    fn open(tuner: &Tuner, first: &DraftPlan, settings: &[Setting]) -> Result<Self> {
        let mut shared_flags = secrets::scrub_arguments(tuner.measurement.scenario_name());
        shared_flags.extend(tuner.measurement.flags.that_bear_on_figures());
        shared_flags.extend(tuner.measurement.scenario.iter().flat_map(Scenario::as_flags));
        let hidden = secrets::hidden_settings(&tuner.template.1);
        if !hidden.is_empty() {
            let what = format!("the hidden values of --{}", tuner.template.0);
            shared_flags.push(tuner.tags.tagged(&what, &hidden.join("\0")));
        }
        let mut tuning =
            Tuning { goal: tuner.goal, shared_flags, settings: settings.len(), ..Tuning::default() };
        let plan = Plan {
            command: secrets::scrub_arguments(cli::arguments()),
            scenario: tuner.measurement.scenario_name(),
            slos: first.slos.clone(),
            ..Plan::default()
        };
        let llmbench = env!("CARGO_PKG_VERSION").into();
        let mut header =
            Header { format: FORMAT, llmbench, origin_unix_us: unix_now(), plan, ..Header::default() };
        (tuning.workload, tuning.allowed) = (first.steps[0].workload.clone(), first.gate.allow.clone());
        let documents = match earlier(&tuner.folder, &tuning)? {
            Some((origin_unix_us, earlier)) => {
                let grid: Vec<Setting> = settings.iter().map(|setting| tuner.saved(setting)).collect();
                let count = earlier.trials.len();
                tuning.trials =
                    earlier.trials.into_iter().filter(|trial| grid.contains(&trial.setting)).collect();
                if tuning.trials.len() < count {
                    return Err(Failure::usage(format!(
                        "{} holds settings that this grid lacks; keep every value of --try, or choose another --out",
                        tuner.folder.display()
                    )));
                }
                (header.origin_unix_us, tuning.turns, tuning.model_run) =
                    (origin_unix_us, earlier.turns, earlier.model_run);
                // What kept a server from starting may have been put right since.
                tuning.trials.retain(|trial| trial.outcome != TrialOutcome::DidNotStart);
                terminal::say(&format!(
                    "Going on: {} of {} settings are done.",
                    tuning.trials.len(),
                    settings.len()
                ));
                Documents::of(&tuner.folder)
            }
            None => Folder::create(Some(&tuner.folder))?.documents,
        };
        tuner.tags.save(&tuner.folder).map_err(|error| {
            Failure::cannot_measure(format!("cannot write in {}: {error}", tuner.folder.display()))
        })?;
        let mut ledger = Self { header, tuning, documents };
        ledger.save().map(|_| ledger)
    }

    fn has_tried(&self, saved: &Setting) -> bool {
        self.tuning.trials.iter().any(|trial| trial.setting == *saved)
    }

    fn save(&mut self) -> Result<Run> {
        self.header.best = self.tuning.winner().map(|(trial, _)| trial.setting.clone());
        let run = Run::new(Header { tuning: Some(self.tuning.clone()), ..self.header.clone() });
        publish::save(&run, &self.documents).map(|()| run)
    }
}

/// The tuning that `folder` holds, and when it began. Fails if it measured something other than `new`.
fn earlier(folder: &Path, new: &Tuning) -> Result<Option<(u64, Tuning)>> {
    let saved = folder::holds_a_run(folder).then(|| SavedRun::open(folder)).transpose()?;
    let Some((began, Some(old))) = saved.map(|saved| (saved.header.origin_unix_us, saved.header.tuning))
    else {
        return Ok(None);
    };
    let only_in = |one: &Tuning, other: &Tuning| {
        one.shared_flags.iter().find(|flag| !other.shared_flags.contains(flag)).cloned()
    };
    let difference = (only_in(&old, new).map(|flag| format!("with {flag}")))
        .or(only_in(new, &old).map(|flag| format!("without {flag}")))
        .or((old.goal != new.goal).then(|| "with another --by".into()))
        .or((serde_json::json!(old.workload) != serde_json::json!(new.workload))
            .then(|| "with other prompts".into()));
    match difference {
        Some(difference) => Err(Failure::usage(format!(
            "{} holds a tuning that was measured {difference}; give the same flags to go on with it, or choose another --out",
            folder.display()
        ))),
        None => Ok(Some((began, old))),
    }
}

//! Measures one setting: starts its server, scouts, measures, and stops it again.

use std::path::PathBuf;

use itertools::Itertools;

use super::grid;
use crate::analysis::findings::{Severity, rules::overloaded};
use crate::analysis::model::Unit;
use crate::analysis::run::Run;
use crate::analysis::tuning::HOPELESS;
use crate::app::cli::{self, Measurement};
use crate::app::commands::measure::Context;
use crate::app::commands::search::CapacitySearch;
use crate::app::experiments::predict::{Question, probe};
use crate::app::planner::DraftPlan;
use crate::app::servers::Servers;
use crate::app::session::Session;
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::plan::{Load, Pattern, Plan, StepPlan};
use crate::data::secrets;
use crate::data::text::{self, brief};
use crate::data::tuning::{Goal, Score, Setting, Trial, TrialOutcome};
use crate::data::units::{Rate, SECOND, Span};
use crate::data::verdict::Verdict;
use crate::data::work_done::WorkDone;

/// A scout is this many times shorter than its step.
const SCOUT_SHORTER: u64 = 4;
/// Fewer requests or seconds than these say too little.
const LEAST_SCOUT_REQUESTS: u64 = 10;
const SHORTEST_SCOUT: u64 = 3 * SECOND;

/// What all trials share.
pub struct Tuner {
    pub goal: Goal,
    pub measurement: Measurement,
    /// The flag that starts the server, and its text with the knobs still open.
    pub template: (&'static str, String),
    pub folder: PathBuf,
    pub tags: secrets::Tags,
}

#[derive(Clone, Copy)]
pub enum Task<'a> {
    /// A setting of the grid, and the best score so far.
    Try(Option<&'a Score>),
    /// The same for the first, after probes that teach the model. They are saved in the run folder of this name.
    Learn(&'a str),
    /// A turn of the confirmation, at this load.
    Confirm(&'a Load),
}

impl Tuner {
    fn measurement_of(&self, setting: &Setting) -> Result<Measurement> {
        self.measurement.with(self.template.0, &grid::fill(&self.template.1, setting))
    }

    fn shown(&self, setting: &Setting) -> Setting {
        let shown = |name: &String, value| secrets::scrub_choice(&self.template.1, name, value);
        setting.iter().map(|(name, value)| (name.clone(), shown(name, value))).collect()
    }

    /// The filled template, as it may be shown and saved.
    pub fn command(&self, setting: &Setting) -> String {
        grid::fill(&secrets::scrub_command(&self.template.1), &self.shown(setting))
    }

    /// The setting without its secrets. A tag tells a hidden value from the others.
    pub fn saved(&self, setting: &Setting) -> Setting {
        let mut saved = self.shown(setting);
        for (shown, value) in saved.values_mut().zip(setting.values()).filter(|(shown, value)| shown != value)
        {
            *shown = self.tags.tagged(shown, value);
        }
        saved
    }

    /// The workload is settled before any server is seen, so that all get the same.
    pub fn draft(&self, setting: &Setting) -> Result<DraftPlan> {
        let measurement = self.measurement_of(setting)?;
        let mut draft = match self.goal {
            Goal::Capacity => CapacitySearch::of(measurement).draft()?,
            Goal::Goodput => {
                let steps = measurement.steps()?;
                steps.iter().try_for_each(|step| step.sharding.refuse("tune"))?;
                DraftPlan::new(cli::run_spec(&steps)?)?
            }
        };
        draft.fill_defaults(&[]);
        let is_one_workload = draft
            .steps
            .array_windows()
            .all(|[a, b]| (a.target, a.mode, &a.workload) == (b.target, b.mode, &b.workload));
        if !is_one_workload {
            return Err(Failure::usage(
                "tune ranks on one workload, so it takes one mode and one input and output length",
            ));
        }
        Ok(draft)
    }

    /// Fails only if interrupted, or if nothing can be saved. What goes wrong with the server is the trial's outcome.
    pub async fn run(&self, context: &mut Context, setting: &Setting, task: Task<'_>) -> Result<Trial> {
        let mut draft = self.draft(setting)?;
        let command = match self.template.0 {
            "serve" => self.command(setting),
            _ => draft.targets[0].location.command().unwrap_or_default(),
        };
        let mut trial = Trial { setting: self.saved(setting), command, ..Trial::default() };
        let measured = self.measure(context, setting, &mut draft, task, &mut trial).await;
        if let Some(death) = context.servers.deaths().await.pop().filter(|_| trial.run.is_some()) {
            (trial.outcome, trial.note) = (TrialOutcome::Failed, Some(death));
        }
        context.servers = Servers::default();
        trial.note = trial.note.as_deref().map(secrets::redact);
        measured.map(|()| trial)
    }

    async fn measure(
        &self,
        context: &mut Context,
        setting: &Setting,
        draft: &mut DraftPlan,
        task: Task<'_>,
        trial: &mut Trial,
    ) -> Result<()> {
        let endpoints = match context.connect(draft).await {
            Err(failure) if failure.exit != Exit::Interrupted => {
                (trial.outcome, trial.note) = (TrialOutcome::DidNotStart, Some(failure.message));
                return Ok(());
            }
            endpoints => endpoints?,
        };
        let plan = Plan { scenario: self.measurement.scenario_name(), steps: Vec::new(), ..draft.plan() };
        if let Task::Learn(run) = task {
            terminal::say("Measuring for about two minutes to learn the server's model.");
            let probes = Plan { slos: Vec::new(), ..plan.clone() };
            let mut session = context.session(probes, endpoints.clone(), Some(&self.folder.join(run)))?;
            let limit_under = (self.goal == Goal::Capacity)
                .then(|| (&draft.slos[..], Unit::of(&draft.steps[0].load.pattern)));
            let probed =
                probe(&mut session, Question { steps: &draft.steps, limit_under, deployments: &[] }).await;
            let saved = session.finish(probed.is_ok());
            probed.and(saved)?;
        }
        let run =
            self.unused_name(if matches!(task, Task::Confirm(_)) { "turns" } else { "settings" }, trial);
        let best = if let Task::Try(best) = task { best } else { None };
        let mut session = context.session(plan, endpoints.clone(), Some(&self.folder.join(&run)))?;
        trial.run = Some(run);
        let measured = match (task, self.goal) {
            (Task::Confirm(load), _) => {
                at_loads(
                    &mut session,
                    &[StepPlan { load: load.clone(), ..draft.steps[0].clone() }],
                    None,
                    trial,
                )
                .await
            }
            (_, Goal::Goodput) => at_loads(&mut session, &draft.steps, best, trial).await,
            (_, Goal::Capacity) => {
                async {
                    if holds_half_of(&mut session, &draft.steps[0], best, trial).await? {
                        CapacitySearch::of(self.measurement_of(setting)?)
                            .search_in(&mut session, draft, &endpoints[0])
                            .await?;
                        trial.scores.extend(at_capacity(&session.run));
                        let capacity =
                            session.run.header.capacity.as_ref().filter(|_| trial.scores.is_empty());
                        trial.note = capacity.map(|capacity| capacity.summary.clone());
                    }
                    Ok(())
                }
                .await
            }
        };
        let saved = session.finish(measured.is_ok());
        measured.and(saved)?;
        let doubts = doubts_of(&session.run);
        trial.scores.iter_mut().for_each(|score| score.doubts.extend(doubts.clone()));
        let first_error =
            || session.run.steps.iter().find_map(|step| step.summary.error_samples.values().next());
        let is_unanswered = session.run.steps.iter().all(|step| step.summary.requests.ok == 0);
        let unanswered =
            first_error().filter(|_| is_unanswered).map(|error| format!("no request succeeded: {error}"));
        if let Some(cause) = session.run.server_down().or(unanswered) {
            (trial.outcome, trial.note) = (TrialOutcome::Failed, Some(cause));
        }
        Ok(())
    }

    /// An interrupted trial keeps its folder.
    pub fn unused_name(&self, parent: &str, trial: &Trial) -> String {
        let safe = |c: char| if c.is_ascii_alphanumeric() || "=.-".contains(c) { c } else { '_' };
        let name: String = text::excerpt(&trial.name(), 100).chars().map(safe).collect();
        let mut names = (1..).map(|count| {
            if count == 1 { format!("{parent}/{name}") } else { format!("{parent}/{name}+{count}") }
        });
        names.find(|name| !self.folder.join(name).exists()).unwrap_or_default()
    }
}

/// The score of a search. Its safe rate may lie a little below that of the step that showed it.
fn at_capacity(run: &Run) -> Option<Score> {
    let capacity = run.header.capacity.as_ref()?;
    let step = capacity.passing_step?;
    let mut score = Score::of(run.steps.get(step..=step)?)?;
    if let (Pattern::Rate { rate, .. }, Some(safe)) = (&mut score.load.pattern, capacity.rate_per_s) {
        *rate = Rate::each_second(safe);
    }
    score.range = capacity.range;
    if capacity.verdict != Verdict::Pass {
        (score.undecided, score.doubts) = (true, vec![capacity.summary.clone()]);
    }
    Some(score)
}

/// What the report of a setting's own run would warn of. A search goes past the limit on purpose.
fn doubts_of(run: &Run) -> Vec<String> {
    let fit = run.model().and_then(|model| model.figures.fit.doubt.as_ref());
    let fit = fit.map(|doubt| format!("The server model does not explain its run: {doubt}."));
    let findings = run.findings().into_iter().filter(|finding| finding.severity > Severity::Info);
    let findings = findings
        .map(|finding| finding.code)
        .filter(|code| run.header.capacity.is_none() || *code != overloaded::RULE.code);
    let names = findings.unique().join(", ");
    fit.into_iter().chain((!names.is_empty()).then(|| format!("Its run has findings: {names}."))).collect()
}

/// A short form of the step; `None` where that would save too little.
fn scout_of(step: &StepPlan) -> Option<StepPlan> {
    let users = step.load.pattern.concurrency();
    step.load.pattern.rate_per_s().or(users.map(f64::from))?;
    // Every user needs a second request for the load to settle.
    let fewest = step.workload.requests_for(users.unwrap_or(0), 2).max(LEAST_SCOUT_REQUESTS);
    let shorter =
        |whole: u64, least: u64| Some((whole / SCOUT_SHORTER).max(least)).filter(|part| 2 * part <= whole);
    let requests = step.load.requests.and_then(|requests| shorter(requests, fewest));
    let duration = step.load.duration.and_then(|duration| shorter(duration.0, SHORTEST_SCOUT)).map(Span);
    let load = Load { requests, duration, ..step.load.clone() };
    (requests.is_some() || duration.is_some()).then(|| StepPlan {
        label: Some("scout".into()),
        load,
        ..step.clone()
    })
}

async fn score(session: &mut Session, repeats: impl IntoIterator<Item = StepPlan>) -> Result<Option<Score>> {
    let first = session.run.steps.len();
    for step in repeats {
        session.measure(step).await?;
    }
    Ok(Score::of(&session.run.steps[first..]))
}

/// Measures each load in full, unless its scout is hopeless against `best`.
async fn at_loads(
    session: &mut Session,
    steps: &[StepPlan],
    best: Option<&Score>,
    trial: &mut Trial,
) -> Result<()> {
    let mut best_scout = 0.0_f64;
    for step in steps.iter().filter(|step| step.repeat == 0) {
        let scout = score(session, scout_of(step)).await?;
        if let Some((scout, _)) =
            scout.as_ref().zip(best).filter(|(scout, best)| scout.is_hopeless_against(best))
        {
            best_scout = best_scout.max(scout.goodput_per_s);
            continue;
        }
        let full =
            score(session, steps.iter().filter(|other| other.same_point(step)).cloned().collect::<Vec<_>>())
                .await?;
        trial.scores.extend(
            full.map(|full| Score { scout_goodput_per_s: scout.map(|scout| scout.goodput_per_s), ..full }),
        );
    }
    if let Some(best) = best.and_then(|best| best.scout_goodput_per_s).filter(|_| trial.scores.is_empty()) {
        let note = format!(
            "a short step gave a goodput of {} req/s, where the best gave {}",
            brief(best_scout),
            brief(best)
        );
        (trial.outcome, trial.note) = (TrialOutcome::Dropped, Some(note));
    }
    Ok(())
}

/// Whether the setting is worth a search. It is not if it fails the SLOs far below the best capacity so far.
async fn holds_half_of(
    session: &mut Session,
    template: &StepPlan,
    best: Option<&Score>,
    trial: &mut Trial,
) -> Result<bool> {
    let Some(best) = best else { return Ok(true) };
    let pattern = match best.load.pattern {
        Pattern::Rate { rate, burstiness } => Pattern::Rate { rate: rate.part(HOPELESS, 1.0), burstiness },
        _ => Pattern::closed(((best.offered() * HOPELESS) as u32).max(1)),
    };
    let whole = StepPlan { load: Load { pattern, ..best.load.clone() }, ..template.clone() };
    let step = session.measure(scout_of(&whole).unwrap_or(whole)).await?;
    // A floor on throughput may well be missed at half the load.
    let mut checks = step.summary.slo.iter().flat_map(|slo| &slo.checks);
    // The best so far may be so only because it does less.
    let does_more_work = best.work.defects_against(&WorkDone::of(&[step]), &[]).next().is_some();
    let missed = checks.find(|check| {
        check.verdict == Verdict::Fail && !check.slo.figure.more_is_better() && !does_more_work
    });
    if let Some(missed) = missed {
        let note = format!(
            "it misses {} ({}) at {}, half of the best capacity",
            missed.slo, missed.detail, step.plan.load.pattern
        );
        (trial.outcome, trial.note) = (TrialOutcome::Dropped, Some(note));
    }
    Ok(missed.is_none())
}

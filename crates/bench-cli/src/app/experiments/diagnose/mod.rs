//! The experiments of `llmbench diagnose`. They only choose steps: `findings` judges what the steps recorded.

mod agenda;
mod alone;
mod cliff;
mod course;
mod crowd;
mod diagnosis;
mod gentle;
mod ladder;
mod serial;
mod sizing;
mod steps;

use crate::analysis::findings::Rule;
use crate::app::session::Session;
use crate::app::terminal;
use crate::data::exit::Result;
use crate::data::experiment::Experiment;
use crate::data::plan::{Pattern, StepPlan};
use agenda::agenda;
use diagnosis::{Diagnosis, Stop};
use gentle::Budget;

/// The preflight's longer probe. It is kept short, since it stays behind in a slot.
pub const CALIBRATION_TOKENS: u32 = 128;
/// The highest rung, with probes and health checks beside it; or the most that steady arrivals keep in flight.
pub const MOST_CONNECTIONS: u32 = 2 * ladder::MOST_USERS;

#[derive(Default)]
pub struct Options {
    pub is_gentle: bool,
    /// The user's own workload and load.
    pub given: Vec<StepPlan>,
    /// Only the workload was given, and it is sent at the knee.
    pub finds_its_load: bool,
}

/// The findings that have an experiment.
pub fn codes() -> impl Iterator<Item = &'static str> {
    Rule::all().filter(|rule| !rule.experiments.is_empty()).map(|rule| rule.code)
}

/// What a diagnosis will send at most, and for how long.
pub fn budget_in_words(options: &Options) -> String {
    match options.is_gentle {
        true => Budget::in_words(),
        false => "A whole diagnosis takes about four minutes and at most five, and loads the server fully. \
             For one that is in use, pass --gentle."
            .into(),
    }
}

/// What `--dry-run` prints.
pub fn describe(checks: &[String], options: &Options) -> String {
    let items = agenda(checks, options.is_gentle, !options.given.is_empty());
    let lines: String =
        items.iter().map(|item| format!("  {}: {}\n", item.experiment.label(), item.sends)).collect();
    format!("{}\n\nThe experiments, in order, and within those limits:\n{lines}", budget_in_words(options))
}

/// Runs the experiments for the plan's `checks` against its first target.
pub async fn diagnose(session: &mut Session, options: &Options) -> Result<()> {
    let mut items = agenda(&session.run.plan().checks, options.is_gentle, !options.given.is_empty());
    let place = |experiment| items.iter().position(|item| item.experiment == experiment);
    if let Some((given, ladder)) =
        place(Experiment::GivenLoad).zip(place(Experiment::Ladder)).filter(|_| options.finds_its_load)
    {
        items.swap(given, ladder);
    }
    let mut diagnosis = Diagnosis::new(session, options.is_gentle.then(Budget::default));
    let (mut done, mut sizings) = (Vec::new(), 0);
    for (place, item) in items.iter().enumerate() {
        let later = || items[place + 1..].iter();
        let later_s = later().map(|later| later.seconds).sum();
        let fixed_s = later().filter(|later| later.is_a_wait()).map(|later| later.seconds).sum();
        let work = async {
            // Longer prompts give a truer speed, but must wait until the slots need not be fresh.
            if sizings == 0 || (sizings == 1 && item.experiment != Experiment::Serial) {
                sizings += 1;
                diagnosis.share_time(item.seconds, 0.0, 0.0);
                let more = if sizings == 1 {
                    CALIBRATION_TOKENS
                } else {
                    diagnosis.input_for(0.3).clamp(128, gentle::LONGEST_PROMPT)
                };
                diagnosis.size(more).await?;
            }
            diagnosis.share_time(item.seconds, later_s, fixed_s);
            run(&mut diagnosis, item.experiment, options).await?;
            done.push(item.experiment);
            if place > 0 && place + 1 < items.len() && (item.has_checkpoint || options.is_gentle) {
                diagnosis.borrow_time(3.0);
                course::checkpoint(&mut diagnosis).await?;
            }
            Ok(())
        };
        match work.await {
            Ok(()) | Err(Stop::OutOfTime | Stop::OverBudget) => {}
            Err(Stop::LatencyRose(how)) => {
                terminal::say(&format!("Stopping: {how}."));
                break;
            }
            Err(Stop::NoAnswer) => return Ok(()),
            Err(Stop::Failed(failure)) => return Err(failure),
        }
        if course::is_down(&mut diagnosis).await {
            return Ok(());
        }
    }
    let plan = &mut session.run.header.plan;
    let is_undone = |rule: &&Rule| {
        rule.is_among(&plan.checks) && rule.experiments.first().is_some_and(|own| !done.contains(own))
    };
    let undone = Rule::all().filter(is_undone).map(|rule| rule.code.to_owned()).collect();
    *if options.is_gentle { &mut plan.left_out } else { &mut plan.out_of_time } = undone;
    Ok(())
}

async fn run(diagnosis: &mut Diagnosis<'_>, experiment: Experiment, options: &Options) -> Result<(), Stop> {
    match experiment {
        Experiment::Probes => course::first_probes(diagnosis).await,
        Experiment::Serial => serial::rounds(diagnosis).await,
        Experiment::OutputLengths => alone::output_lengths(diagnosis).await,
        Experiment::Connections => alone::connections(diagnosis).await,
        Experiment::Prefixes => alone::prefixes(diagnosis).await,
        Experiment::GivenLoad => given_load(diagnosis, options).await,
        Experiment::Ladder => ladder::requests(diagnosis).await,
        Experiment::Refusals => ladder::refusals(diagnosis).await,
        Experiment::Injection => crowd::injection(diagnosis).await,
        Experiment::Drain => cliff::search(diagnosis).await,
        Experiment::TokenLadder => ladder::tokens(diagnosis).await,
        Experiment::Modes => crowd::modes(diagnosis).await,
        Experiment::Sustained => course::sustained(diagnosis).await,
        Experiment::Rest => course::rest(diagnosis).await,
        Experiment::HangUps => crowd::hang_ups(diagnosis).await,
        Experiment::PromptLengths => alone::prompt_lengths(diagnosis).await,
        Experiment::LongAnswers => course::long_answers(diagnosis).await,
        Experiment::SilentAnswer => course::silent_answer(diagnosis).await,
        Experiment::Sizing | Experiment::ShortFills | Experiment::BatchSizes => Ok(()),
    }
}

/// The user's steps, cut to the time that there is. The most that they had in flight stands for the knee.
async fn given_load(diagnosis: &mut Diagnosis<'_>, options: &Options) -> Result<(), Stop> {
    const LONGEST_S: f64 = 40.0;
    let each =
        steps::span((LONGEST_S.min(diagnosis.seconds_left() - 1.0) / options.given.len() as f64).max(1.0));
    for given in &options.given {
        let mut step = StepPlan { experiment: Some(Experiment::GivenLoad), ..given.clone() };
        if options.finds_its_load {
            let users = diagnosis.limits.at_the_knee(ladder::MOST_USERS);
            (step.load.pattern, step.load.requests) = (Pattern::closed(users), Some(2 * u64::from(users)));
        }
        step.load.duration = Some(step.load.duration.filter(|own| own.0 < each.0).unwrap_or(each));
        let in_flight = diagnosis.measure(step).await?.summary.peak_in_flight as u32;
        if !options.finds_its_load {
            diagnosis.limits.knee =
                diagnosis.limits.knee.max(Some(in_flight.clamp(4, 4 * ladder::MOST_USERS)));
        }
    }
    Ok(())
}

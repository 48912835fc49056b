//! Measures two servers in turns, in one run. `ab` does it once, and `bisect` for each revision.

use std::path::Path;

use clap::value_parser;

use super::measure::Context;
use super::publish;
use crate::analysis::compare::Comparison;
use crate::analysis::run::Run;
use crate::app::cli::{self, Measurement, MeasurementFlags, Settings};
use crate::app::planner::{self, DraftPlan};
use crate::app::servers::Servers;
use crate::app::session::Session;
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::gate::GatePlan;
use crate::data::plan::{Plan, StepPlan};
use crate::data::turns::{Role, Turns};
use crate::load::endpoint::Endpoint;
use crate::load::location::Location;

#[derive(clap::Args)]
#[command(mut_arg("repeats", |flag| flag.default_value("5").help("Turns of each side before the verdict is first looked at")))]
pub struct AbFlags {
    /// The most turns of each side; more are added only while the verdict is open [default: 4 times --repeats, at least 20]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=4000))]
    max_repeats: Option<u32>,
    #[command(flatten)]
    measurement: MeasurementFlags,
}

impl AbFlags {
    pub fn load(self) -> Result<AbRequest> {
        Ok(AbRequest { max_repeats: self.max_repeats, measurement: self.measurement.load(None)? })
    }
}

pub struct AbRequest {
    max_repeats: Option<u32>,
    pub measurement: Measurement,
}

impl AbRequest {
    pub fn ab_test(&self, baseline: &[Settings], candidate: &[Settings]) -> Result<AbTest> {
        let given = candidate.iter().map(|step| step.load.repeats).max().unwrap_or(1);
        let repeats =
            if given > 1 || self.measurement.flags.has("repeats") { given } else { Turns::DEFAULT_REPEATS };
        let repeats = match self.max_repeats {
            Some(most) if most < repeats && self.measurement.flags.has("repeats") => {
                return Err(Failure::usage(format!("--max-repeats {most} is below --repeats {repeats}")));
            }
            most => repeats.min(most.unwrap_or(repeats)),
        };
        let sides = [one_repeat(candidate)?, one_repeat(baseline)?];
        let turns = Turns {
            repeats,
            max_repeats: self.max_repeats.unwrap_or(Turns::default_budget(repeats)),
            candidate_targets: sides[0].targets.len(),
        };
        Ok(AbTest { sides, turns, scenario: self.measurement.scenario_name() })
    }
}

pub struct AbTest {
    /// One repeat of each `Role`.
    sides: [DraftPlan; 2],
    pub turns: Turns,
    scenario: Option<String>,
}

/// Why an A/B test has no result, and whose turn it was.
pub struct SideFailure {
    pub role: Role,
    pub failure: Failure,
}

fn one_repeat(settings: &[Settings]) -> Result<DraftPlan> {
    settings.iter().try_for_each(|step| step.sharding.refuse("a comparison in turns"))?;
    let mut draft = DraftPlan::new(cli::run_spec(settings)?)?;
    draft.steps.retain(|step| step.repeat == 0);
    Ok(draft)
}

impl AbTest {
    /// Runs a side's command in `folder`.
    pub fn set_directory(&mut self, role: Role, folder: &Path) {
        for target in &mut self.sides[role as usize].targets {
            if let Location::Command { directory, .. } = &mut target.location {
                *directory = Some(folder.to_owned());
            }
        }
    }

    /// `more` ends the description.
    pub fn dry_run(mut self, more: &str) -> Result<Exit> {
        self.sides.iter_mut().for_each(|side| side.fill_defaults(&[]));
        let [mut both, baseline] = self.sides;
        both.targets.extend(baseline.targets);
        let Turns { repeats, max_repeats, .. } = self.turns;
        let steps = planner::describe(&both);
        let description =
            format!("{steps}That is one turn. Each side gets from {repeats} to {max_repeats}.\n{more}");
        publish::dry_run(&description, &both.steps)
    }

    /// Takes turns until the comparison is no longer `is_open`, then saves and prints it.
    pub async fn measure(
        mut self,
        context: &mut Context,
        out: Option<&Path>,
        is_open: impl Fn(&Comparison) -> bool,
    ) -> Result<Run, SideFailure> {
        let mut role = Role::Candidate;
        let outcome = async {
            let endpoints = self.connect(context, role).await?;
            let DraftPlan { slos, gate, .. } = &self.sides[0];
            let gate = GatePlan { turns: Some(self.turns), ..gate.clone() };
            let plan = Plan { scenario: self.scenario.clone(), slos: slos.clone(), gate, ..Plan::default() };
            // A URL that does not answer is found before any time is spent.
            let mut baseline = Vec::new();
            if !self.starts(Role::Baseline) {
                role = Role::Baseline;
                baseline = self.connect(context, role).await?;
            }
            let mut session = context.session(plan, endpoints.into_iter().chain(baseline).collect(), out)?;
            let measured = self.take_turns(context, &mut session, &mut role, is_open).await;
            context.conclude(session, measured).await
        }
        .await;
        context.servers = Servers::default();
        outcome.map_err(|failure| SideFailure { role, failure })
    }

    async fn take_turns(
        &mut self,
        context: &mut Context,
        session: &mut Session,
        current: &mut Role,
        is_open: impl Fn(&Comparison) -> bool,
    ) -> Result<()> {
        for repeat in 0..self.turns.max_repeats {
            for role in Role::in_turn(repeat) {
                *current = role;
                self.take_turn(context, session, role, repeat).await?;
            }
            if self.turns.is_look(repeat + 1) {
                if !Comparison::so_far(&session.run).is_some_and(|comparison| is_open(&comparison)) {
                    break;
                }
                terminal::say(&format!("The verdict is open after {} turns of each side.", repeat + 1));
            }
        }
        Ok(())
    }

    /// A command's server lives for one turn: two rarely fit one GPU, and each start is a source of noise.
    async fn take_turn(
        &mut self,
        context: &mut Context,
        session: &mut Session,
        role: Role,
        repeat: u32,
    ) -> Result<()> {
        let first_target = if role == Role::Candidate { 0 } else { self.turns.candidate_targets };
        let is_first_turn = session.run.steps.is_empty();
        if self.starts(role) && !is_first_turn {
            for (endpoint, target) in self.connect(context, role).await?.into_iter().zip(first_target..) {
                session.set_target(target, endpoint);
            }
        }
        for step in &self.sides[role as usize].steps {
            let label = [role.name()].into_iter().chain(step.label.as_deref()).collect::<Vec<_>>().join(", ");
            let target = first_target + step.target;
            session.measure(StepPlan { label: Some(label), target, repeat, ..step.clone() }).await?;
        }
        for death in context.servers.deaths().await {
            terminal::say(&format!("warning: in the {}'s turn {death}", role.name()));
        }
        context.servers = Servers::default();
        Ok(())
    }

    fn starts(&self, role: Role) -> bool {
        self.sides[role as usize].targets.iter().any(|target| !matches!(target.location, Location::Url(_)))
    }

    async fn connect(&mut self, context: &mut Context, role: Role) -> Result<Vec<Endpoint>> {
        let connected = context.connect(&mut self.sides[role as usize]).await;
        connected.map_err(|failure| match failure.exit {
            Exit::Interrupted => Failure { message: "interrupted".into(), ..failure },
            _ => failure.within(format!("the {}", role.name())),
        })
    }
}

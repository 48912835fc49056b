//! `llmbench search`: the highest load that meets the SLOs.

use super::measure::with_context;
use super::publish;
use crate::analysis::sizing;
use crate::app::cli::{self, Measurement, MeasurementFlags, Settings};
use crate::app::experiments::search::{LoadKind, Search};
use crate::app::open_files::make_room_for;
use crate::app::planner::{self, DraftPlan};
use crate::app::session::Session;
use crate::data::costs::Costs;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::Folder;
use crate::data::header::Capacity;
use crate::data::plan::{Load, Plan};
use crate::data::text;
use crate::data::units::{self, Rate};
use crate::data::verdict::Verdict;
use crate::load::endpoint::Endpoint;

const MOST_USERS: f64 = 4096.0;
const HIGHEST_RATE: f64 = 10_000.0;

#[derive(clap::Args)]
#[command(after_help = "\
Exit codes: 0 a capacity was confirmed, 1 no load meets the SLOs, 3 the server died, 4 not confirmed.

Examples:
  llmbench search --url localhost:8000 --slo 'ttft.p90<1s' --slo 'tpot.p90<50ms'
  llmbench search --url localhost:8000 --slo 'ttft.p90<1s' --target-rate 40/s")]
pub struct SearchCommand {
    /// Short for --scenario
    #[arg(value_name = "SCENARIO", conflicts_with = "scenario")]
    named: Option<String>,
    #[command(flatten)]
    bounds: Bounds,
    #[command(flatten)]
    measurement: MeasurementFlags,
}

#[derive(clap::Args, Default)]
struct Bounds {
    /// What to raise [default: concurrency, or rate with --target-rate]
    ///
    /// --concurrency or --rate gives the load to start from, and --requests the fewest in a step.
    #[arg(long, ignore_case = true)]
    by: Option<By>,
    /// The highest load to try: users, or a rate with its unit [default: 4096, or 10000/s]
    #[arg(long, value_name = "LOAD")]
    max: Option<String>,
    /// Size a fleet for so many sessions: 40/s
    #[arg(long, value_name = "RATE")]
    target_rate: Option<Rate>,
}

/// A search as it was asked for.
pub struct CapacitySearch {
    bounds: Bounds,
    measurement: Measurement,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum By {
    Concurrency,
    Rate,
}

/// A search before its server is seen.
struct Prepared {
    axis: LoadKind,
    settings: Settings,
    highest: f64,
    /// As it was asked for, before any default.
    load: Load,
}

impl SearchCommand {
    pub fn execute(self) -> Result<Exit> {
        CapacitySearch { bounds: self.bounds, measurement: self.measurement.load(self.named)? }.execute()
    }
}

impl CapacitySearch {
    /// With every flag of its own left out.
    pub fn of(measurement: Measurement) -> Self {
        Self { bounds: Bounds::default(), measurement }
    }

    fn execute(self) -> Result<Exit> {
        let (prepared, mut draft) = self.prepare()?;
        Folder::check(prepared.settings.out.as_deref())?;
        if prepared.settings.dry_run {
            draft.fill_defaults(&[]);
            return dry_run(&self.search(&prepared, &draft, planner::ASSUMED), draft);
        }
        with_context(async |context| {
            make_room_for(0)?;
            let endpoints = context.connect(&mut draft).await?;
            let plan = Plan { scenario: self.measurement.scenario_name(), steps: Vec::new(), ..draft.plan() };
            let mut session = context.session(plan, endpoints.clone(), prepared.settings.out.as_deref())?;
            let found = self.find(&prepared, &mut session, &draft, &endpoints[0]).await;
            let run = context.conclude(session, found).await?;
            Ok(run.verdict().unwrap_or_default().exit())
        })
    }

    /// Its one step is the template of all.
    pub fn draft(&self) -> Result<DraftPlan> {
        self.prepare().map(|(_, draft)| draft)
    }

    /// For another command, which has connected `draft` and begun the session. The answer goes into its header.
    pub async fn search_in(
        &self,
        session: &mut Session,
        draft: &DraftPlan,
        endpoint: &Endpoint,
    ) -> Result<()> {
        self.find(&self.prepare()?.0, session, draft, endpoint).await
    }

    async fn find(
        &self,
        prepared: &Prepared,
        session: &mut Session,
        draft: &DraftPlan,
        endpoint: &Endpoint,
    ) -> Result<()> {
        let found = self.search(prepared, draft, endpoint.costs).run(session).await;
        if let Some(down) = session.run.server_down() {
            let summary = format!("No capacity was found: {down}.");
            session.run.header.capacity = Some(Capacity::none(Verdict::Inconclusive, summary));
            return Err(Failure::cannot_measure(down));
        }
        let mut capacity = found?;
        sizing::size(&mut capacity, &session.run, self.bounds.target_rate);
        session.run.header.capacity = Some(capacity);
        Ok(())
    }

    fn prepare(&self) -> Result<(Prepared, DraftPlan)> {
        let axis = self.axis()?;
        let settings = self.settings(axis)?;
        settings.sharding.refuse("search")?;
        let draft = DraftPlan::open_ended(cli::run_spec(std::slice::from_ref(&settings))?)?;
        if draft.slos.is_empty() {
            return Err(Failure::usage("search needs an objective, such as --slo 'ttft.p99<500ms'"));
        }
        if draft.steps.len() > 1 {
            return Err(Failure::usage(
                "search takes one mode, one input and output length, and one load to start from",
            ));
        }
        Ok((
            Prepared { axis, settings, highest: self.highest(axis)?, load: draft.steps[0].load.clone() },
            draft,
        ))
    }

    fn search(&self, prepared: &Prepared, draft: &DraftPlan, costs: Costs) -> Search {
        let template = draft.steps[0].clone();
        let ((input, output), pattern) = (template.workload.mean_lengths(), &template.load.pattern);
        let start = pattern.rate_per_s().or(pattern.concurrency().map(f64::from));
        Search {
            axis: prepared.axis,
            start: start.filter(|_| self.measurement.flags.has(flags_of(prepared.axis).0)),
            highest: prepared.highest,
            load: prepared.load.clone(),
            ramp: prepared.settings.load.ramp,
            burst: prepared.settings.load.burst,
            request_s: costs.seconds_alone(input, output),
            template,
        }
    }

    fn axis(&self) -> Result<LoadKind> {
        let steps = self.measurement.steps()?;
        Ok(match self.bounds.by {
            Some(By::Rate) => LoadKind::Rate,
            Some(By::Concurrency) => LoadKind::Concurrency,
            None if self.measurement.flags.has("concurrency") => LoadKind::Concurrency,
            None if self.measurement.flags.has("rate") || self.bounds.target_rate.is_some() => LoadKind::Rate,
            None if steps.iter().any(|step| !step.load.rate.is_empty()) => LoadKind::Rate,
            None => LoadKind::Concurrency,
        })
    }

    /// With one load, which the search replaces. A scenario's own loads and their lengths are left out.
    fn settings(&self, axis: LoadKind) -> Result<Settings> {
        let (own, other) = flags_of(axis);
        if let Some(flag) =
            [other, "trace", "shape", "repeats"].into_iter().find(|flag| self.measurement.flags.has(flag))
        {
            return Err(Failure::usage(format!(
                "a search by {own} chooses its own steps, so it takes no --{flag}"
            )));
        }
        let mut measurement = self.measurement.clone();
        if !measurement.flags.has(own) {
            measurement.flags.set(own, if axis == LoadKind::Rate { "1/s" } else { "1" })?;
        }
        let (flags, mut steps) = (&measurement.flags, measurement.steps()?);
        let Some(scenario) = &measurement.scenario else { return Ok(steps.swap_remove(0)) };
        let sweeps = cli::run_spec(&steps)?.sweeps;
        if sweeps.array_windows().any(|[a, b]| !a.asks_the_same(b)) {
            return Err(Failure::usage(format!(
                "the steps of {} differ in their workload or server, and a search is of one",
                scenario.name
            )));
        }
        let mut settings = steps.swap_remove(0);
        let load = &mut settings.load;
        (load.requests, load.duration) = (
            load.requests.filter(|_| flags.has("requests")),
            load.duration.filter(|_| flags.has("duration")),
        );
        (load.repeats, load.mode) = (1, load.mode.filter(|_| flags.has("mode")));
        Ok(settings)
    }

    fn highest(&self, axis: LoadKind) -> Result<f64> {
        let highest = match (axis, &self.bounds.max) {
            (LoadKind::Concurrency, None) => Ok(MOST_USERS),
            (LoadKind::Rate, None) => Ok(HIGHEST_RATE),
            (LoadKind::Concurrency, Some(users)) => {
                units::positive_number(users).map(|users| users.clamp(1.0, 1e6).floor())
            }
            (LoadKind::Rate, Some(rate)) => rate.parse().map(Rate::per_second),
        };
        highest.map_err(|cause| Failure::usage(format!("--max: {cause}")))
    }
}

/// The flag that gives the load to start from, and the one that it rules out.
fn flags_of(axis: LoadKind) -> (&'static str, &'static str) {
    if axis == LoadKind::Rate { ("rate", "concurrency") } else { ("concurrency", "rate") }
}

fn dry_run(search: &Search, mut draft: DraftPlan) -> Result<Exit> {
    draft.steps[0].load = Load { pattern: draft.steps[0].load.pattern.clone(), ..search.load.clone() };
    let slos: Vec<String> = draft.slos.iter().map(ToString::to_string).collect();
    let [probe, confirmation] = [false, true].map(|confirming| search.seconds(confirming));
    let course = match search.axis {
        LoadKind::Concurrency => format!(
            "It doubles the users, up to {}, halves the gap to the first load that misses, and confirms both sides.",
            search.highest
        ),
        LoadKind::Rate => format!(
            "It probes from {} to past the limit, up to {}/s, for about {} each, and confirms the safe rate for about {}.\n\
             Estimated duration {} at 50 tokens a second for each user, and more if the server's model does not hold.",
            search.start.map_or("the model's estimate".into(), |rate| format!("{rate}/s")),
            search.highest,
            text::roughly(probe),
            text::roughly(confirmation),
            text::roughly(5.0 * probe + confirmation)
        ),
    };
    let steps = planner::describe_steps(&draft);
    let slos = slos.join(" or ");
    let description =
        format!("{steps}\nThe search varies this step's load until it misses {slos}.\n{course}\n");
    publish::dry_run(&description, &draft.steps)
}

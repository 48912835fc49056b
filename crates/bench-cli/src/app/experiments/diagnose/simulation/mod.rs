//! The production `diagnose`, driver and preflight against seeded simulated servers.

mod engine;
mod profile;
mod wire;

use std::sync::Mutex;

use tokio_util::sync::CancellationToken;

use crate::analysis::findings::signals::serial::{Part, Round};
use crate::analysis::findings::{CheckOutcome, Scope, checklist};
use crate::analysis::run::Run;
use crate::analysis::stats::quantile;
use crate::app::session::Session;
use crate::data::plan::Plan;
use crate::data::units::to_seconds;
use crate::load::clock::Clock;
use crate::load::preflight::Needs;
use crate::load::target::TargetSpec;
use profile::Profile;
use wire::Server;

const HEALTHY: &str = "healthy";
/// The rules were tuned on seeds below this.
const UNSEEN_SEEDS: u64 = 3_000_000;

fn on_a_paused_clock<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(work)
}

/// Also gives the simulated seconds that it took.
fn diagnosis(profile: &Profile) -> (Run, f64) {
    on_a_paused_clock(async {
        let (clock, needs) =
            (Clock::simulated(), Needs { streaming: true, longest_prompt: super::CALIBRATION_TOKENS });
        let endpoint =
            TargetSpec::connect_for_test("--url localhost:1", Server::start(profile.clone()), needs, clock);
        let plan = Plan { checks: super::codes().map(str::to_owned).collect(), ..Plan::default() };
        let mut session = Session::new(plan, None, clock, CancellationToken::new());
        session.add_target(endpoint.await.unwrap());
        super::diagnose(&mut session).await.unwrap();
        (session.run, to_seconds(clock.now()))
    })
}

/// How one server was judged.
struct Case {
    given: &'static str,
    is_found: bool,
    false_alarms: Vec<&'static str>,
    is_undecided: bool,
    is_fast: bool,
    seconds: f64,
    /// The true and the reported slot count, where the finding gives one.
    slots: Option<(usize, Option<u64>)>,
}

fn case(given: &'static str, seed: u64) -> Case {
    let profile = Profile::draw(given, seed);
    let (run, seconds) = diagnosis(&profile);
    let (findings, checks) = (run.findings(), checklist(&run));
    let own = findings.iter().find(|finding| finding.code.name() == given);
    let counted = own.and_then(|finding| finding.evidence.get("admitted").or(finding.evidence.get("slots")));
    let case = Case {
        given,
        is_found: own.is_some(),
        false_alarms: findings
            .iter()
            .map(|finding| finding.code.name())
            .filter(|code| !profile.has(given, code))
            .collect(),
        is_undecided: checks
            .iter()
            .any(|check| check.code.name() == given && check.outcome == CheckOutcome::CouldNotTell),
        is_fast: profile.prefill_ms < 0.3,
        seconds,
        slots: counted.map(|count| (profile.slots, count.as_u64())),
    };
    if !case.is_right() {
        let is_telling = |code: &str| code == given || case.false_alarms.contains(&code);
        let details: Vec<_> = checks.iter().filter(|check| is_telling(check.code.name())).collect();
        println!("{given}, seed {seed}, {seconds:.0} s: {details:?}\n    {profile:.3?}");
        for round in Scope::each(&run)
            .flat_map(|scope| Round::all(&scope))
            .filter(|_| is_telling("drift") || is_telling("slot-pollution"))
        {
            println!(
                "    TTFT {:.0?}, decoding {:.0?}",
                round.series(Part::Prefill),
                round.series(Part::Decode)
            );
        }
    }
    case
}

impl Case {
    fn is_right(&self) -> bool {
        self.false_alarms.is_empty() && (self.is_found || self.given == HEALTHY)
    }
}

fn cases(first_seed: u64, healthy: u64, each_defect: u64) -> Vec<Case> {
    let counts = [(HEALTHY, healthy)].into_iter().chain(super::codes().map(|code| (code, each_defect)));
    let queue = Mutex::new(
        counts
            .flat_map(|(given, count)| (0..count).map(move |n| (given, first_seed + n)))
            .collect::<Vec<_>>(),
    );
    let next = || queue.lock().unwrap().pop();
    let work = || std::iter::from_fn(next).map(|(given, seed)| case(given, seed)).collect::<Vec<_>>();
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..std::thread::available_parallelism().map_or(1, usize::from))
            .map(|_| scope.spawn(work))
            .collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

fn table(cases: &[Case]) -> String {
    let mut table =
        "| server | servers | found | missed | could not tell | false alarms |\n|---|--:|--:|--:|--:|---|\n"
            .to_owned();
    for given in [HEALTHY].into_iter().chain(super::codes()) {
        let row: Vec<&Case> = cases.iter().filter(|case| case.given == given).collect();
        let count = |holds: fn(&Case) -> bool| match given {
            HEALTHY => "-".to_owned(),
            _ => row.iter().filter(|case| holds(case)).count().to_string(),
        };
        let mut alarms: Vec<&str> = row.iter().flat_map(|case| case.false_alarms.iter().copied()).collect();
        alarms.sort_unstable();
        let alarms: Vec<String> =
            alarms.chunk_by(|a, b| a == b).map(|same| format!("{} `{}`", same.len(), same[0])).collect();
        table += &format!(
            "| {} | {} | {} | {} | {} | {} |\n",
            if given == HEALTHY { given.to_owned() } else { format!("`{given}`") },
            row.len(),
            count(|case| case.is_found),
            count(|case| !case.is_found && !case.is_undecided),
            count(|case| case.is_undecided),
            if alarms.is_empty() { "0".into() } else { alarms.join(", ") }
        );
    }
    table
}

#[test]
fn each_defect_gives_its_finding_and_no_other() {
    let cases = cases(0, 3, 1);
    assert!(cases.iter().all(Case::is_right), "{}", table(&cases));
}

#[test]
fn a_rate_is_overloaded_only_above_what_the_server_sustains() {
    let codes = |rate: f64, seed: u64| {
        // Two slots and 0.2 s a request sustain 10 a second.
        let steady = Profile {
            jitter: 0.05,
            neighbour: 1.0,
            pause_every_ms: 1e9,
            cold_ms: 0.0,
            ..Profile::draw(HEALTHY, seed)
        };
        let profile =
            Profile { slots: 2, step_ms: 50.0, prefill_ms: 0.0, decode_ms: 0.0, tokens_a_step: 1, ..steady };
        let flags = format!(
            "--url localhost:1 --rate {rate}/s --duration 20s --input-tokens 8 --output-tokens 4 --seed {seed}"
        );
        let run = on_a_paused_clock(async { Session::simulate(&flags, Server::start(profile)).await });
        run.findings()
            .iter()
            .map(|finding| {
                (finding.code.name(), finding.evidence["sustained_per_s"].as_f64().map(f64::round))
            })
            .collect::<Vec<_>>()
    };
    for seed in 0..5 {
        assert_eq!(codes(8.5, seed), [], "seed {seed}");
        assert_eq!(codes(14.0, seed), [("overloaded", Some(10.0))], "seed {seed}");
    }
}

/// `LLMBENCH_TUNING=N` takes N servers of each kind from the seeds that tuning may use.
#[test]
#[ignore = "900 diagnoses take half a minute"]
fn confusion_table() {
    let tuning = std::env::var("LLMBENCH_TUNING").ok().map(|count| count.parse().unwrap());
    let cases = tuning.map_or_else(|| cases(UNSEEN_SEEDS, 300, 50), |count| cases(0, 3 * count, count));
    println!("{}", table(&cases));
    for (kind, is_fast) in [("GPU", true), ("CPU", false)] {
        let seconds = || {
            cases
                .iter()
                .filter(|case| case.given == HEALTHY && case.is_fast == is_fast)
                .map(|case| case.seconds)
        };
        println!(
            "healthy, at a {kind}'s speed: median {:.0?} s, longest {:.0?} s",
            quantile(seconds(), 0.5),
            quantile(seconds(), 1.0)
        );
    }
    for given in ["queueing", "slot-pollution"] {
        let slots: Vec<_> =
            cases.iter().filter(|case| case.given == given).filter_map(|case| case.slots).collect();
        let within = |margin| {
            slots
                .iter()
                .filter(|(real, told)| told.is_some_and(|told| told.abs_diff(*real as u64) <= margin))
                .count()
        };
        let untold = slots.iter().filter(|(_, told)| told.is_none()).count();
        println!(
            "{given}: of {} slot counts, {} exact, {} within one, {untold} not given",
            slots.len(),
            within(0),
            within(1)
        );
    }
    assert!(cases.iter().all(|case| case.seconds < 300.0));
    let share = |given: Option<&str>, holds: fn(&Case) -> bool| {
        let kind = || cases.iter().filter(|case| given.is_none_or(|given| case.given == given));
        kind().filter(|case| holds(case)).count() as f64 / kind().count() as f64
    };
    for given in [Some(HEALTHY), None] {
        assert!(share(given, |case| !case.false_alarms.is_empty()) <= 0.01, "false alarms among {given:?}");
    }
    for code in super::codes() {
        assert!(share(Some(code), |case| case.is_found) >= 0.95, "{code} is missed too often");
    }
}

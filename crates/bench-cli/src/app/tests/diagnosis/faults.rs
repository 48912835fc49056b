//! Each experiment once, on a server small enough for a debug build. `table` has the whole diagnoses.

use super::case::diagnosis;
use crate::analysis::findings::signals::serial::Rounds;
use crate::analysis::findings::{CheckOutcome, Finding, Scope, Severity, checklist};
use crate::analysis::run::Run;
use crate::app::experiments::diagnose::Options;
use crate::app::planner::DraftPlan;
use crate::app::session::Session;
use crate::app::tests::simulator::profile::Injected::*;
use crate::app::tests::simulator::profile::Surroundings;
use crate::app::tests::simulator::{Profile, Server, on_a_paused_clock};

/// Few slots and slow steps make few tokens to parse.
fn small() -> Profile {
    Profile {
        step_ms: 50.0,
        prefill_ms: 0.4,
        decode_ms: 0.2,
        attention_cells: 1e4,
        chunk: 512,
        slots: 12,
        context: 8192,
        tokens_a_step: 1,
        jitter: 0.03,
        pause_every_ms: 1e9,
        cold_ms: 0.0,
        counts_all_as_cached: false,
        ..Profile::draw("healthy", 0)
    }
}

fn only(code: &str, profile: &Profile) -> Run {
    diagnosis(profile, &[code], &Options::default()).0
}

fn warnings(run: &Run) -> Vec<&'static str> {
    run.findings().iter().filter(|one| one.severity > Severity::Info).map(|one| one.code).collect()
}

macro_rules! faults {
    ($($test:ident: $code:literal, { $($field:ident: $value:expr),* } $(, $key:literal in $range:expr)?;)*) => {$(
        #[test]
        fn $test() {
            let run = only($code, &Profile { $($field: $value,)* ..small() });
            assert_eq!(warnings(&run), [$code], "{:#?}", checklist(&run));
            $(
                let figure = run.findings()[0].evidence[$key].as_f64().unwrap();
                assert!($range.contains(&figure), "{figure}");
            )?
        }
    )*};
}

faults! {
    a_cap: "queueing", { slots: 6 }, "admitted" in 6.0..=6.0;
    a_small_cache: "kv-pressure", { kv_tokens: 4200, context: 4096, slots: 20 }, "kv_tokens" in 3000.0..=4200.0;
    a_cliff: "batch-cliff", { defects: vec![Cliff { above: 8, slowdown: 1.6 }] }, "batch_size" in 8.0..=8.0;
    a_slow_replica: "uneven-replicas", { replicas: 3, slots: 4, defects: vec![SlowReplica { slowdown: 2.0 }] };
    a_blind_router: "cache-blind-routing", { replicas: 3, defects: vec![BlindRouter { is_random: false }] }, "replicas" in 3.0..=3.0;
    no_reuse: "prefix-cache-miss", { defects: vec![NoPrefixReuse] };
    a_blocking_tokenizer: "frontend-blocked", { defects: vec![BlockingTokenizer { token_ms: 0.2 }] };
    a_tokenizer_that_outlasts_the_streams: "frontend-blocked", { step_ms: 20.0, prefill_ms: 0.08, tokens_a_step: 3, defects: vec![BlockingTokenizer { token_ms: 0.3 }] };
    a_whole_prefill: "prefill-stall", { defects: vec![WholePrefill] };
    collections: "periodic-pauses", { defects: vec![Pauses { every_ms: 3e3, ms: 200.0 }] }, "period_ms" in 2700.0..=3300.0;
    heat: "throttling", { defects: vec![Throttle { after_ms: 20e3, slowdown: 1.5 }] }, "slowdown" in 1.4..=1.6;
    sleep: "cold-start", { defects: vec![Sleep { after_ms: 20e3, waking_ms: 5e3 }] };
    a_leak: "corrupt-output", { defects: vec![Corruption { above: 8, share: 0.5, leaks: true }] };
    a_limiter_that_says_503: "rate-limited", { defects: vec![RateLimit { per_s: 4.0, burst: 6.0, status: 503 }] }, "passing_per_s" in 3.5..=4.5;
    a_gateways_timeout: "stream-cut", { defects: vec![Timeout { ms: 15e3 }] }, "after_s" in 14.9..=15.1;
    ignored_hang_ups: "abandoned-work", { defects: vec![IgnoredHangUps] };
    a_slow_frontend: "streaming-penalty", { defects: vec![SlowFrontend { token_ms: 12.0 }] };
    a_unified_cache: "slot-pollution", { slots: 6, attention_cells: 3e3, defects: vec![UnifiedCache { is_used: false, flash: false }] };
}

#[test]
fn a_server_with_nothing_but_a_cap_passes_every_check_that_is_within_reach() {
    let (run, seconds) = diagnosis(&Profile { counts_cached: true, ..small() }, &[], &Options::default());
    let others: Vec<_> =
        checklist(&run).into_iter().filter(|one| one.outcome != CheckOutcome::Passed).collect();
    assert_eq!(
        others.iter().map(|one| one.code).collect::<Vec<_>>(),
        ["queueing", "kv-pressure"],
        "{others:#?}"
    );
    // It reads too slowly for a roomy cache to be filled in time.
    assert_eq!(others[1].outcome, CheckOutcome::CouldNotTell);
    assert_eq!(warnings(&run), ["queueing"]);
    assert!(seconds < 300.0, "{seconds}");
}

#[test]
fn a_server_too_slow_for_the_ladder_is_still_told_of_its_four_slots() {
    let slow = Profile { step_ms: 90.0, prefill_ms: 11.0, decode_ms: 8.0, chunk: 256, slots: 4, ..small() };
    let (run, seconds) = diagnosis(&slow, &[], &Options::default());
    let cap = run.findings().into_iter().find(|one| one.code == "queueing");
    assert_eq!(cap.map(|one| one.evidence["admitted"].clone()), Some(4.into()), "{:#?}", checklist(&run));
    assert!(seconds < 300.0, "{seconds}");
}

/// llama.cpp on two cores. With one cache, equal probes that take 3.3 s at first take 10 s once its slots are full.
fn on_two_cores(seed: u64, prefill_ms: f64, is_unified: bool) -> Profile {
    let defects = Vec::from_iter(is_unified.then_some(UnifiedCache { is_used: false, flash: false }));
    let attention_cells = 950.0;
    Profile { seed, step_ms: 25.0, prefill_ms, decode_ms: 3.0, attention_cells, slots: 4, defects, ..small() }
}

#[test]
fn a_whole_diagnosis_names_the_pollution_of_a_server_that_it_slows_to_a_crawl() {
    for (seed, prefill_ms) in [(1, 2.0), (2, 1.2), (4, 8.0)] {
        for is_unified in [true, false] {
            let (run, seconds) =
                diagnosis(&on_two_cores(seed, prefill_ms, is_unified), &[], &Options::default());
            let all = Rounds::all(&Scope::each(&run).next().unwrap());
            let probes: Vec<_> = all.iter().filter(|own| !own.is_decode).map(Rounds::series).collect();
            let others: Vec<_> = warnings(&run).into_iter().filter(|code| *code != "queueing").collect();
            let expected = Vec::from_iter(is_unified.then_some("slot-pollution"));
            assert_eq!(others, expected, "{prefill_ms} ms a token: {probes:.0?}\n{:#?}", checklist(&run));
            assert!(seconds < 300.0, "{seconds}");
        }
    }
}

#[test]
fn a_slow_server_still_has_time_for_a_timeout_of_thirty_seconds() {
    let slow = Profile {
        step_ms: 21.0,
        prefill_ms: 0.84,
        decode_ms: 0.75,
        attention_cells: 4250.0,
        chunk: 128,
        slots: 256,
        defects: vec![Timeout { ms: 30e3 }],
        ..small()
    };
    let (run, seconds) = diagnosis(&slow, &[], &Options::default());
    assert!(run.findings().iter().any(|one| one.code == "stream-cut"), "{:#?}", checklist(&run));
    assert!(seconds < 300.0, "{seconds}");
}

#[test]
fn beside_other_traffic_no_cap_is_made_up() {
    let run = only("queueing", &Profile { slots: 16, ..small() }.set_in(Surroundings::OtherTraffic));
    let findings = run.findings();
    assert!(findings.iter().any(|one| one.code == "other-traffic"), "{findings:#?}");
    assert!(
        findings.iter().all(|one| one.evidence.get("admitted").is_none_or(|count| count == 16)),
        "{findings:#?}"
    );
}

#[test]
fn a_gentle_diagnosis_keeps_to_its_budget_and_stops_when_latency_rises() {
    let gentle =
        |profile: &Profile| diagnosis(profile, &[], &Options { is_gentle: true, ..Options::default() }).0;
    let outcome = |run: &Run, code| checklist(run).iter().find(|one| one.code == code).unwrap().outcome;
    let sent = |run: &Run| run.steps.iter().map(|step| step.summary.requests.sent).sum::<u64>();
    let (steady, tiring) = (
        gentle(&small()),
        gentle(&Profile { defects: vec![Drift { per_request: 0.0, per_second: 0.1 }], ..small() }),
    );
    assert!(steady.steps.iter().all(|step| step.summary.peak_in_flight <= 2) && sent(&steady) <= 200);
    assert_eq!(outcome(&steady, "stream-cut"), CheckOutcome::Passed);
    assert_eq!(outcome(&steady, "queueing"), CheckOutcome::CouldNotTell);
    assert_eq!(outcome(&tiring, "stream-cut"), CheckOutcome::CouldNotTell);
    assert!(sent(&tiring) < sent(&steady));
}

#[test]
fn a_rate_is_overloaded_only_above_what_the_server_sustains() {
    let codes = |rate: f64, seed: u64| {
        // Two slots and 0.2 s a request sustain 10 a second.
        let profile = Profile { seed, slots: 2, jitter: 0.05, prefill_ms: 0.0, decode_ms: 0.0, ..small() };
        let flags = format!(
            "--url localhost:1 --rate {rate}/s --duration 20s --input-tokens 8 --output-tokens 4 --seed {seed}"
        );
        let run = on_a_paused_clock(async { Session::simulate(&flags, Server::start(profile)).await });
        let sustained = |evidence: &serde_json::Value| evidence["sustained_per_s"].as_f64().map(f64::round);
        run.findings()
            .iter()
            .filter(|finding| finding.code != "queueing")
            .map(|finding| (finding.code, sustained(&finding.evidence)))
            .collect::<Vec<_>>()
    };
    for seed in 0..5 {
        assert_eq!(codes(8.5, seed), [], "seed {seed}");
        assert_eq!(codes(14.0, seed), [("overloaded", Some(10.0))], "seed {seed}");
    }
}

#[test]
fn a_sweep_of_many_lengths_tells_a_cap_from_a_want_of_compute() {
    let cap = |slots, seed| {
        let profile = Profile { seed, slots, step_ms: 16.0, prefill_ms: 0.1, chunk: 256, ..small() };
        let flags = format!(
            "--url localhost:1 -c 64 -n 128 --input-tokens 200..400 --output-tokens 24..40 --seed {seed}"
        );
        let run = on_a_paused_clock(async { Session::simulate(&flags, Server::start(profile)).await });
        let finding = run.findings().into_iter().find(|one| one.code == "queueing");
        finding.and_then(|one| one.evidence["admitted"].as_u64())
    };
    for seed in 0..3 {
        assert_eq!([cap(16, seed), cap(256, seed)], [Some(16), None], "seed {seed}");
    }
}

fn sweep(profile: Profile, load: &str) -> Vec<Finding> {
    let flags = format!("--url localhost:1 --seed 1 {load}");
    on_a_paused_clock(async { Session::simulate(&flags, Server::start(profile)).await }).findings()
}

fn quick() -> Profile {
    Profile { step_ms: 16.0, prefill_ms: 0.05, decode_ms: 0.1, slots: 256, ..small() }
}

#[test]
fn a_full_cache_is_found_without_metrics_and_its_cure_gains_what_was_promised() {
    let load = "-c 24 -n 96 --input-tokens 300..1200 --output-tokens 20..60";
    let findings = sweep(Profile { kv_tokens: 6000, context: 2048, ..quick() }, load);
    assert_eq!(findings.iter().map(|one| one.code).collect::<Vec<_>>(), ["kv-pressure"], "{findings:#?}");
    let remedy = &findings[0].evidence["remedy"];
    let kv_tokens = remedy["settings"]["kv_tokens"].as_str().unwrap().parse().unwrap();
    let flags = format!("--url localhost:1 --seed 1 {load}");
    let profile = Profile { kv_tokens, context: 2048, ..quick() };
    let cured = on_a_paused_clock(async { Session::simulate(&flags, Server::start(profile)).await });
    assert_eq!(warnings(&cured), [""; 0]);
    let e2e_ms = cured.steps[0].summary.latencies.e2e_ms.unwrap().mean;
    assert!((remedy["e2e_ms"][1].as_f64().unwrap() / e2e_ms - 1.0).abs() < 0.15, "{remedy} for {e2e_ms}");
}

#[test]
fn a_stray_failure_does_not_hide_a_fall_in_throughput() {
    let fallen = |users: &str| {
        let defects = vec![Cliff { above: 16, slowdown: 1.8 }, Failures { share: 0.01 }];
        let load = format!("-c {users} -n 136 --input-tokens 32 --output-tokens 32");
        let findings = sweep(Profile { defects, ..quick() }, &load);
        findings.iter().map(|one| one.code).collect::<Vec<_>>()
    };
    assert_eq!(fallen("16,17"), ["batch-cliff", "errors"]);
    assert_eq!(fallen("16,20"), ["unexplained", "errors"]);
}

#[test]
fn equal_replicas_are_not_uneven_under_unequal_requests() {
    let load = "--rate 20/s --duration 15s --input-tokens 50..4000 --output-tokens 10..120";
    assert_eq!(sweep(Profile { replicas: 3, ..quick() }, load), []);
}

/// Each of llama.cpp's first streams costs almost a whole step, and later ones a third of that.
#[test]
fn few_slots_are_raised_for_the_load_and_tell_neither_the_knee_nor_the_gain() {
    let advice = |slots, step_ms| {
        let profile = Profile { slots, step_ms, decode_ms: 7.0, ..quick() };
        let findings = sweep(profile, "-c 16 -n 48 --input-tokens 20..40 --output-tokens 60..100");
        let advice = &findings.iter().find(|one| one.code == "queueing").unwrap().advice;
        let admits_all = (16..32).any(|size| advice.contains(&format!("from {slots} to {size} ")));
        [admits_all, advice.contains("by the server's model")]
    };
    assert_eq!([advice(3, 1.0), advice(3, 30.0)], [[true, false]; 2]);
    assert_eq!([advice(8, 1.0), advice(8, 60.0)], [[false; 2], [true; 2]]);
}

#[test]
fn an_overload_behind_few_slots_is_told_to_add_slots() {
    let findings = sweep(
        Profile { slots: 16, ..quick() },
        "--rate 40/s --duration 10s --input-tokens 20..80 --output-tokens 20..60",
    );
    assert_eq!(findings.iter().map(|one| one.code).collect::<Vec<_>>(), ["overloaded", "queueing"]);
    assert!(
        findings[0].advice.starts_with("Raise the limit on running requests from 16 to"),
        "{findings:#?}"
    );
}

#[test]
fn pauses_and_a_blind_router_are_named_beside_other_users() {
    let beside_others = |profile: Profile| profile.set_in(Surroundings::OtherTraffic);
    let paused = beside_others(Profile { defects: vec![Pauses { every_ms: 4e3, ms: 300.0 }], ..quick() });
    let blind =
        Profile { replicas: 3, prefill_ms: 0.1, defects: vec![BlindRouter { is_random: false }], ..quick() };
    for (code, profile) in [("periodic-pauses", paused), ("cache-blind-routing", beside_others(blind))] {
        assert_eq!(warnings(&only(code, &profile)), [code]);
    }
}

#[test]
fn a_fault_beyond_the_reach_of_its_experiment_is_not_passed() {
    let slow_reader = Profile { kv_tokens: 100_000, slots: 64, ..small() };
    let short_context =
        Profile { context: 1024, step_ms: 20.0, defects: vec![Timeout { ms: 45e3 }], ..small() };
    for (code, profile) in [("kv-pressure", slow_reader), ("stream-cut", short_context)] {
        assert_eq!(checklist(&only(code, &profile))[0].outcome, CheckOutcome::CouldNotTell, "{code}");
    }
}

#[test]
fn a_diagnosis_names_the_overload_of_the_load_that_it_was_given() {
    let mut draft =
        DraftPlan::from_line("--rate 14/s --duration 20s --input-tokens 40 --output-tokens 4 --seed 1");
    draft.fill_defaults(&[]);
    let profile = Profile { slots: 2, prefill_ms: 0.0, decode_ms: 0.0, ..small() };
    let (run, _) = diagnosis(&profile, &["queueing"], &Options { given: draft.steps, ..Options::default() });
    assert!(warnings(&run).contains(&"overloaded"), "{:#?}", run.findings());
}

#[test]
fn a_slow_server_with_more_replicas_than_quick_repeats_is_not_told_that_its_cache_is_off() {
    let profile =
        Profile { replicas: 8, prefill_ms: 2.0, defects: vec![BlindRouter { is_random: false }], ..small() };
    let (run, _) = diagnosis(&profile, &["prefix-cache-miss", "cache-blind-routing"], &Options::default());
    assert_eq!(warnings(&run), ["cache-blind-routing"]);
}

//! The server's model, `predict` and `search` against seeded simulated servers, with which they share no code.

use rand::{Rng, SeedableRng};

use super::simulated::{plain, session, sweep};
use super::simulator::{Injected, Profile, on_a_paused_clock};
use crate::app::experiments::search::{LoadKind, Search};
use crate::data::plan::{Load, StepPlan};
use crate::data::verdict::Verdict;

const VARIED: &str = "--input-tokens 100..1500 --output-tokens 20..80";

#[test]
fn a_sweep_shows_the_costs_the_budget_and_a_cap_and_its_queue_is_waiting() {
    let run = sweep(&Profile { slots: 12, ..plain() }, &format!("-c 2,24 -n 60 {VARIED}"));
    let model = &run.model().unwrap().figures;
    for (fitted, truth) in
        [(model.step_ms, 20.0), (model.prefill_ms_per_token, 0.2), (model.ms_per_request, 0.3)]
    {
        assert!((fitted.unwrap() / truth - 1.0_f64).abs() < 0.15, "{model:?}");
    }
    assert_eq!(
        (model.token_budget, model.max_running, model.kv_tokens, model.fit.explains_run),
        (Some(512), Some(12), None, true)
    );
    let waiting = |step: usize| {
        let parts = run.model_fit().breakdowns[step].unwrap().ttft.unwrap();
        parts.waiting / (parts.waiting + parts.prefill + parts.overhead)
    };
    assert!(waiting(0) < 0.2 && waiting(1) > 0.8, "{:?}", run.model_fit().breakdowns);
}

#[test]
fn a_budget_that_the_streams_take_nothing_of_is_found() {
    let run = sweep(
        &Profile { chunk: 128, ..plain() },
        "-c 48 -n 120 --input-tokens 100..500 --output-tokens 60..200",
    );
    let model = &run.model().unwrap().figures;
    assert_eq!((model.token_budget, model.budget_is_for_prompts), (Some(128), Some(true)), "{model:?}");
    assert!(model.fit.ttft_error < Some(0.1), "{model:?}");
}

#[test]
fn a_budget_that_splits_no_prompt_shows_in_those_that_wait() {
    let fit = |chunk| {
        let run = sweep(&Profile { chunk, ..plain() }, "-c 48 -n 144 --input-tokens 64 --output-tokens 16");
        let model = run.model().unwrap().figures.clone();
        (model.token_budget, model.fit.explains_run)
    };
    assert_eq!([256, 8192].map(fit), [(Some(256), true), (None, true)]);
}

#[test]
fn a_full_kv_cache_is_not_taken_for_a_cap() {
    let run = sweep(&Profile { kv_tokens: 9000, ..plain() }, &format!("-c 24 -n 80 {VARIED}"));
    let model = &run.model().unwrap().figures;
    assert!(
        model.max_running.is_none() && model.kv_tokens.is_some_and(|pool| (8100..9900).contains(&pool)),
        "{model:?}"
    );
}

#[test]
fn one_user_with_one_length_shows_the_step_and_nothing_else() {
    let model = sweep(&plain(), "-c 1 -n 8 --output-tokens 40").model().unwrap().figures.clone();
    assert!((model.step_ms.unwrap() - 20.3).abs() < 0.5, "{model:?}");
    assert_eq!([model.ms_per_request, model.prefill_ms_per_token, model.round_trip_ms], [None; 3]);
    assert_eq!([model.token_budget, model.max_running], [None; 2]);
}

#[test]
fn a_slow_link_is_not_taken_for_the_usual_one_even_where_requests_queue() {
    let far = Profile { round_trip_ms: 80.0, slots: 4, ..plain() };
    for users in [1, 16] {
        let model = sweep(&far, &format!("-c {users} -n 60 {VARIED}")).model().unwrap().figures.clone();
        assert!(model.round_trip_ms.is_some_and(|ms| (70.0..90.0).contains(&ms)), "{model:?}");
    }
}

#[test]
fn a_server_that_changes_its_speed_is_not_explained() {
    let run = sweep(&Profile { neighbour: 3.0, ..plain() }, &format!("-c 4 -n 80 {VARIED}"));
    assert!(!run.model().unwrap().figures.fit.explains_run);
}

#[test]
fn a_long_run_is_not_known_by_its_start() {
    let load = "-c 24 --duration 90s --input-tokens 50 --output-tokens 100..200";
    let fast = Profile { step_ms: 3.0, decode_ms: 0.02, ..plain() };
    let slowing =
        Profile { defects: vec![Injected::Throttle { after_ms: 28_000.0, slowdown: 1.8 }], ..fast.clone() };
    let [steady, slowed] = [fast, slowing].map(|profile| sweep(&profile, load));
    assert!(!slowed.steps[0].sample_is_complete());
    let [steady, slowed] = [steady, slowed].map(|run| run.model().unwrap().figures.fit.clone());
    assert!(steady.explains_run && steady.tpot_error < Some(0.03), "{steady:?}");
    assert!(!slowed.explains_run, "{slowed:?}");
}

#[test]
fn workers_that_no_reply_names_are_counted_by_their_timing() {
    for replicas in 1..=4 {
        let run = sweep(&Profile { replicas, ..plain() }, &format!("-c 12 -n 100 {VARIED}"));
        let model = &run.model().unwrap().figures;
        assert!(model.replicas == replicas && model.fit.explains_run, "{replicas}: {model:?}");
    }
}

#[test]
fn a_search_among_agents_answers_in_users_within_five_minutes() {
    let profile = Profile { slots: 12, counts_cached: true, remembered_prompts: 200, ..plain() };
    let agents = "--input-tokens 600..900 --turns 6 --turn-tokens 50..200 --output-tokens 30..60 --think-time 2s --slo ttft.p90<700ms";
    let (capacity, seconds) = on_a_paused_clock(async {
        let mut session = session(&profile, &format!("-c 1 {agents}")).await;
        let template = session.run.header.plan.steps.remove(0);
        let (axis, load, request_s) =
            (LoadKind::Concurrency, Load::default(), session.first_guess().seconds_alone(750.0, 45.0));
        let search = Search {
            axis,
            start: None,
            highest: 4096.0,
            load,
            ramp: None,
            burst: false,
            template,
            request_s,
        };
        (search.run(&mut session).await.unwrap(), session.clock.now() / 1_000_000)
    });
    assert!(seconds <= 300 && capacity.verdict == Verdict::Pass, "{seconds} s: {capacity:?}");
    let users = capacity.concurrency.unwrap();
    let long_run = |users| {
        sweep(&profile, &format!("-c {users} --ramp 20s --duration 4min --seed 9 {agents}")).slo_verdict()
    };
    assert_eq!(
        [users, users * 3 / 2].map(long_run),
        [Some(Verdict::Pass), Some(Verdict::Fail)],
        "{capacity:?}"
    );
}

fn rate_search(template: StepPlan, load: Load, request_s: f64) -> Search {
    Search {
        axis: LoadKind::Rate,
        start: None,
        highest: 1e4,
        load,
        ramp: None,
        burst: false,
        template,
        request_s,
    }
}

/// Of a search on a seeded server and workload: how many fresh ten-minute runs at its rate meet the SLO, how many at
/// that rate over 0.85, and whether the model guided it.
fn search_and_hold(seed: u64, runs: u64) -> ([u64; 2], bool) {
    let rng = &mut rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let profile = Profile { slots: [4, 16, 256][rng.random_range(0..3)], ..Profile::healthy(seed) };
    let (prompt, answer) =
        ((rng.random_range(150.0..400.0) / profile.prefill_ms).min(2500.0) as u32, rng.random_range(12..32));
    let alone_ms =
        f64::from(prompt) * profile.prefill_ms * 1.3 + 2.0 * profile.step_ms + profile.round_trip_ms;
    let slo =
        format!("ttft.p{}<{:.0}ms", [90, 95][rng.random_range(0..2)], alone_ms * rng.random_range(4.0..9.0));
    let flags =
        format!("--input-tokens {}..{} --output-tokens {answer} --slo {slo}", prompt * 3 / 4, prompt * 5 / 4);
    let (capacity, seconds) = on_a_paused_clock(async {
        let mut session = session(&profile, &format!("--rate 1/s {flags}")).await;
        let template = session.run.header.plan.steps.remove(0);
        let request_s = session.first_guess().seconds_alone(prompt.into(), answer.into());
        let load = Load { duration: None, ..template.load.clone() };
        let search = rate_search(template, load, request_s);
        (search.run(&mut session).await.unwrap(), session.clock.now() / 1_000_000)
    });
    let holds = [1.0, 0.85].map(|share| {
        let rate = capacity.rate_per_s.unwrap() / share;
        let run = |run: &u64| {
            sweep(&profile, &format!("--rate {rate}/s --duration 10min --seed {} {flags}", 9000 + run))
        };
        (0..runs).filter(|number| run(number).slo_verdict() == Some(Verdict::Pass)).count() as u64
    });
    println!(
        "{seed}: {holds:?} of {runs} after {seconds} s, {} slots, {flags}: {}",
        profile.slots, capacity.summary
    );
    (holds, capacity.summary.contains("ten-minute"))
}

#[test]
#[ignore = "hours of simulated load"]
fn a_searched_rate_holds_and_is_near_the_limit() {
    let number = |name: &str, usual: u64| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (first, servers, runs) = (number("FIRST_SEED", 100), number("SERVERS", 20), number("RUNS", 6));
    let results: Vec<_> = (first..first + servers).map(|seed| search_and_hold(seed, runs)).collect();
    let held = results.iter().map(|([held, _], _)| held).sum::<u64>() as f64 / (servers * runs) as f64;
    // The limit is the rate at which half of the runs hold.
    let near = results.iter().filter(|([_, higher], _)| higher * 2 <= runs).count() as u64;
    let guided = results.iter().filter(|(_, is_guided)| *is_guided).count();
    println!(
        "{:.0}% held; {near} of {servers} within 15% of the limit; {guided} guided by the model",
        held * 100.0
    );
    assert!(held >= 0.9 && near * 2 > servers);
}

#[test]
fn a_search_by_rate_among_sessions_holds_in_a_long_run_and_a_short_one_is_not_called_overloaded() {
    let profile = Profile { slots: 12, counts_cached: true, remembered_prompts: 200, ..plain() };
    let chat = "--input-tokens 600..900 --turns 4 --turn-tokens 50..200 --output-tokens 30..60 --think-time 3s --slo ttft.p90<700ms";
    on_a_paused_clock(async {
        let mut searching = session(&profile, &format!("--rate 1/s {chat}")).await;
        let template = searching.run.header.plan.steps.remove(0);
        let load = Load { pattern: template.load.pattern.clone(), ..Load::default() };
        let request_s = searching.first_guess().seconds_alone(750.0, 45.0);
        let search = rate_search(template, load, request_s);
        let rate = search.run(&mut searching).await.unwrap().rate_per_s.unwrap();
        assert!(searching.clock.now() < 300_000_000, "{}", searching.clock.now());
        for (factor, duration, verdict) in
            [(1.0, "10min", "pass"), (1.5, "10min", "fail"), (1.0, "20s", "pass")]
        {
            let mut fresh = session(
                &profile,
                &format!("--rate {}/s --duration {duration} --seed 5 {chat}", rate * factor),
            )
            .await;
            fresh.measure_planned().await.unwrap();
            assert_eq!(fresh.run.slo_verdict().unwrap().name(), verdict, "{factor} times {rate}/s");
            assert!(
                verdict == "fail" || fresh.run.findings().iter().all(|finding| finding.code != "overloaded")
            );
        }
    });
}

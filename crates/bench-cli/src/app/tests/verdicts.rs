//! Servers whose faults a verdict must not overlook, driven for real on a simulated clock.

use crate::analysis::compare::{Comparison, Named, Terms};
use crate::analysis::run::Run;
use crate::app::session::Session;
use crate::data::verdict::Verdict;
use crate::load::transport::scripted::{Script, Scripted};

const FOR_GOOD_MS: u64 = 1_000_000;

/// A token after 100 ms, and then one each 10 ms.
fn answer(tokens: u64) -> Script {
    Script::ok().words(100, 10, tokens as _)
}

fn healthy(_: usize) -> Script {
    answer(80).usage(50, 80).done()
}

async fn measure(flags: &str, script: impl Fn(usize) -> Script + Send + Sync + 'static) -> Run {
    let flags = format!("--input-tokens 50 --output-tokens 80 {flags}");
    let mut run = Session::simulate(&flags, Scripted::new(move |post, _| script(post))).await;
    run.header.complete = true;
    run
}

fn codes(run: &Run) -> Vec<&'static str> {
    run.findings().iter().map(|finding| finding.code).collect()
}

fn gate(baseline: &Run, candidate: &Run) -> Verdict {
    let terms = Terms::of(candidate);
    let baselines = vec![Named { name: "old", run: baseline }];
    Comparison::of_runs(baselines, Named { name: "new", run: candidate }, &terms).unwrap().verdict.unwrap()
}

#[tokio::test(start_paused = true)]
async fn requests_that_hang_or_freeze_fail_an_slo_and_a_gate() {
    let flags = "--rate 8/s --arrivals constant --duration 20s --repeats 2";
    let (with_slo, sound) = (format!("{flags} --slo itl.max<1s"), measure(flags, healthy).await);
    assert!(sound.steps[0].summary.requests.cut_off > 0);
    assert_eq!((codes(&sound), gate(&sound, &sound)), (vec![], Verdict::Pass));
    assert_eq!(measure(&with_slo, healthy).await.slo_verdict(), Some(Verdict::Pass));
    for tokens_first in [0, 3] {
        let sick = move |post| {
            if post % 50 == 7 { answer(tokens_first).raw(FOR_GOOD_MS, "\n") } else { healthy(post) }
        };
        let run = measure(flags, sick).await;
        assert_eq!((codes(&run), gate(&sound, &run)), (vec!["stuck-requests"], Verdict::Fail));
        assert!(run.steps[0].summary.latencies.e2e_ms.unwrap().max > 15_000.0);
        let slo = measure(&with_slo, sick).await.steps.remove(0).summary.slo.unwrap();
        assert!(slo.verdict == Verdict::Fail && slo.attainment < Some(0.99), "{slo:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_slo_shows_the_steps_own_percentile() {
    let script = |post| match post % 40 {
        7 => Script::ok().raw(FOR_GOOD_MS, "\n"),
        8 => Script::refuse(500, "broken"),
        other => Script::ok().words(100 + 10 * other as u64, 10, 80).done(),
    };
    let step = measure("--rate 8/s --duration 20s --slo ttft.p90<5s", script).await.steps.remove(0).summary;
    assert_eq!(step.slo.unwrap().checks[0].detail, format!("{:.1} ms", step.latencies.ttft_ms.unwrap().p90));
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_is_served_in_order_is_not_stuck() {
    let (origin, free_at) = (tokio::time::Instant::now(), std::sync::Mutex::new(0));
    let one_slot = move |_| {
        let (now, mut free_at) = (origin.elapsed().as_millis() as u64, free_at.lock().unwrap());
        *free_at = now.max(*free_at) + 890;
        Script::ok().words(*free_at - 790 - now, 10, 80).done()
    };
    assert_eq!(measure("--rate 8/s --duration 8s", one_slot).await.steps[0].summary.stuck_requests, 0);
}

#[tokio::test(start_paused = true)]
async fn counts_that_contradict_the_limit_or_the_chunks_pass_no_gate() {
    let flags = "-c 2 -n 8 --repeats 3";
    let sound = measure(flags, healthy).await;
    let twice = measure(flags, |_| answer(80).usage(50, 160).done()).await;
    assert_eq!((codes(&twice), gate(&sound, &twice)), (vec!["implausible-counts"], Verdict::Inconclusive));
    let figures = &twice.steps[0].summary;
    assert!(figures.output_tokens_per_s.is_none() && figures.latencies.tpot_ms.is_none());
    let allowed =
        measure(&format!("{flags} --allow implausible-counts"), |_| answer(80).usage(50, 160).done()).await;
    assert_eq!(gate(&sound, &allowed), Verdict::Pass);
    assert!(
        codes(&measure(flags, |_| answer(80).usage(50, 20).done()).await).contains(&"implausible-counts")
    );
    // A server that truly runs past the limit counts rightly.
    assert!(codes(&measure(flags, |_| answer(160).usage(50, 160).done()).await).is_empty());
}

#[tokio::test(start_paused = true)]
async fn answers_cut_short_under_ignore_eos_pass_only_when_allowed() {
    let quarter = |_| answer(20).usage(50, 20).done();
    let run = measure("-c 2 -n 8 --repeats 3", quarter).await;
    let allowed = measure("-c 2 -n 8 --repeats 3 --allow short-output", quarter).await;
    assert_eq!([gate(&run, &run), gate(&allowed, &allowed)], [Verdict::Inconclusive, Verdict::Pass]);
    let natural = measure("-c 2 -n 8 --repeats 3 --allow-eos", quarter).await;
    assert_eq!(gate(&natural, &natural), Verdict::Pass);
}

#[tokio::test(start_paused = true)]
async fn a_silent_tail_that_the_deadline_cuts_is_neither_stuck_nor_a_gap() {
    let silent_tail = |_| answer(20).raw(4000, "\n").usage(50, 80).done();
    let step = measure("--rate 8/s --duration 12s", silent_tail).await.steps.remove(0).summary;
    assert!(step.requests.cut_off > 10);
    assert_eq!((step.stuck_requests, step.latencies.itl_ms.unwrap().max), (0, 10.0));
}

#[tokio::test(start_paused = true)]
async fn requests_behind_one_long_answer_are_not_stuck() {
    let one_slot = |post| match post {
        0 => healthy(post),
        1 => Script::ok().words(900, 10, 2000).done(),
        _ => Script::ok().raw(FOR_GOOD_MS, "\n"),
    };
    let step = measure("-c 4 --duration 10s", one_slot).await.steps.remove(0).summary;
    assert_eq!((step.requests.cut_off, step.stuck_requests), (4, 0));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_died_at_the_end_passes_no_gate() {
    let sound = measure("-c 2 -n 8 --repeats 3", healthy).await;
    let mut died = sound.clone();
    died.steps[2].ends[0].server_down = Some("connection refused".into());
    assert_eq!([gate(&sound, &sound), gate(&sound, &died)], [Verdict::Pass, Verdict::Inconclusive]);
}

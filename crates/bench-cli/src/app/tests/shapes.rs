//! Shapes of load, windows and hang-ups, against scripted servers on a simulated clock.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::app::session::Session;
use crate::data::verdict::Verdict;
use crate::load::transport::scripted::{Script, Scripted};

/// Serves ten requests a second, one after another.
fn one_at_a_time() -> Scripted {
    let free_at = Mutex::new(Instant::now());
    Scripted::new(move |_, _| {
        let mut free_at = free_at.lock().unwrap();
        *free_at = Instant::now().max(*free_at) + Duration::from_millis(100);
        Script::ok().words((*free_at - Instant::now()).as_millis() as u64, 0, 2).done()
    })
}

#[tokio::test(start_paused = true)]
async fn a_spike_breaks_the_slo_until_its_backlog_has_drained() {
    let flags = |last| {
        format!(
            "--shape 5/s:20s,40/s:10s,5/s:{last} --arrivals constant --window 10s --slo 'ttft.p50<1s' --input-tokens 5"
        )
    };
    let summary = Session::simulate(&flags("90s"), one_at_a_time()).await.steps.remove(0).summary;
    let windows = &summary.over_time.windows;
    assert_eq!((summary.requests.ok, summary.requests.cut_off), (950, 0));
    assert_eq!(windows.iter().map(|window| window.requests.sent).collect::<Vec<_>>()[..4], [50, 50, 400, 50]);
    // The spike leaves 300 requests, which drain at five a second.
    assert_eq!(
        (windows[2].backlog, windows[3].requests_per_s, windows[3].output_tokens_per_s),
        (300, 10.0, Some(20.0))
    );
    let breaches = |summary: &crate::analysis::stats::StepSummary| {
        summary.over_time.slo_breaches.iter().map(|breach| (breach.from_s, breach.to_s)).collect::<Vec<_>>()
    };
    assert_eq!(breaches(&summary), [(20.0, Some(90.0))]);

    let short = Session::simulate(&flags("10s"), one_at_a_time()).await.steps.remove(0).summary;
    assert_eq!(
        (breaches(&short), short.requests.ok, short.duration_s),
        (vec![(20.0, None)], 550, Some(65.0))
    );
}

#[tokio::test(start_paused = true)]
async fn windows_widen_rather_than_grow_without_bound() {
    let run = Session::simulate("--duration 5s --window 1ms --input-tokens 5", one_at_a_time()).await;
    let windows = &run.steps[0].summary.over_time.windows;
    assert_eq!((windows.len(), windows[1].from_s), (625, 0.008));
    assert_eq!(windows.iter().map(|window| window.requests.sent).sum::<u64>(), 50);
}

#[tokio::test(start_paused = true)]
async fn hang_ups_are_counted_apart_and_break_nothing() {
    let server = || Scripted::new(|_, _| Script::ok().words(100, 10, 20).done());
    let flags = "--rate 20/s -n 400 --input-tokens 5 --output-tokens 20 --cancel 25% --slo 'errors<1%' --slo 'e2e.max<300ms'";
    let run = Session::simulate(flags, server()).await;
    let (step, requests) = (&run.steps[0], run.steps[0].summary.requests);
    assert!((80..120).contains(&requests.cancelled), "{requests:?}");
    assert_eq!(
        (requests.ok + requests.cancelled, requests.cut_off, step.summary.stuck_requests),
        (400, 0, 0)
    );
    assert!(
        step.sample
            .iter()
            .filter(|record| record.cancelled)
            .all(|record| (1..=10).contains(&record.chunks_us.len()))
    );
    assert_eq!((run.slo_verdict(), run.findings().len()), (Some(Verdict::Pass), 0));

    let run = Session::simulate("-n 3 --cancel 100% --cancel-after 50ms", server()).await;
    assert!(
        run.steps[0]
            .sample
            .iter()
            .all(|record| record.cancelled && record.end_us - record.planned_us == 50_000)
    );
}

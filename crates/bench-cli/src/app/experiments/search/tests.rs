//! Searches against scripted servers, on the simulated clock.

use std::sync::Mutex;

use super::{LoadKind, Search};
use crate::analysis::run::Run;
use crate::app::cli::Settings;
use crate::app::session::Session;
use crate::data::header::Capacity;
use crate::data::verdict::Verdict;
use crate::load::transport::scripted::{Script, Scripted};

/// Six slots; a request holds one for 500 ms, the first token coming after 50.
async fn search(axis: LoadKind, flags: &str) -> (Capacity, Run) {
    let (origin, slots) = (tokio::time::Instant::now(), Mutex::new([0; 6]));
    let server = Scripted::new(move |_, _| {
        let (now, mut slots) = (origin.elapsed().as_millis() as u64, slots.lock().unwrap());
        let free_at = slots.iter_mut().min().unwrap();
        *free_at = now.max(*free_at) + 500;
        Script::ok().words(*free_at - 450 - now, 50, 10).done()
    });
    search_on(server, axis, flags).await
}

async fn search_on(server: Scripted, axis: LoadKind, flags: &str) -> (Capacity, Run) {
    let mut session = Session::simulated(flags, server);
    let template = session.run.header.plan.steps.remove(0);
    let given = Settings::from_line(flags).load;
    let search = Search {
        axis,
        start: None,
        highest: 4096.0,
        load: given.loads().unwrap().remove(0),
        ramp: given.ramp,
        burst: given.burst,
        template,
        request_s: 0.5,
    };
    (search.run(&mut session).await.unwrap(), session.run)
}

#[tokio::test(start_paused = true)]
async fn the_slot_count_is_the_capacity_under_a_ttft_slo() {
    let (capacity, run) = search(LoadKind::Concurrency, "--slo ttft.p99<200ms").await;
    assert_eq!((capacity.concurrency, capacity.rate_per_s, capacity.verdict), (Some(6), None, Verdict::Pass));
    let above = &run.steps[capacity.failing_step.unwrap()].summary;
    assert_eq!((above.concurrency, above.requests.sent), (Some(7), 100));
}

#[tokio::test(start_paused = true)]
async fn few_requests_or_long_conversations_leave_no_user_idle() {
    for flags in ["--slo ttft.max<200ms --requests 4", "--slo ttft.max<200ms --turns 8"] {
        assert_eq!(search(LoadKind::Concurrency, flags).await.0.concurrency, Some(6), "{flags}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_queue_of_the_first_wave_is_no_limit_unless_a_burst_is_asked_for() {
    // One prefill at a time, of 50 ms, and then a second of decoding: 21 users never meet, and each more adds 50 ms.
    let capacity = async |flags| {
        let (origin, free_at) = (tokio::time::Instant::now(), Mutex::new(0));
        let server = Scripted::new(move |_, _| {
            let (now, mut free_at) = (origin.elapsed().as_millis() as u64, free_at.lock().unwrap());
            *free_at = now.max(*free_at) + 50;
            Script::ok().words(*free_at - now, 100, 11).done()
        });
        search_on(server, LoadKind::Concurrency, flags).await.0.concurrency
    };
    assert_eq!(capacity("--slo ttft.max<220ms").await, Some(24));
    assert_eq!(capacity("--slo ttft.max<220ms --burst").await, Some(4));
}

#[tokio::test(start_paused = true)]
async fn a_rate_search_ends_at_what_the_server_sustains_within_two_minutes() {
    let began = tokio::time::Instant::now();
    let (capacity, run) = search(LoadKind::Rate, "--slo ttft.p90<200ms --rate 1/s --arrivals constant").await;
    let rate = capacity.rate_per_s.unwrap();
    assert!((11.3..=12.2).contains(&rate), "{capacity:?} by {:?}", run.model().map(|model| &model.figures));
    assert!(began.elapsed().as_secs() < 120);
}

#[tokio::test(start_paused = true)]
async fn a28_a_search_ends_when_nothing_passes_and_when_everything_does() {
    let none = search(LoadKind::Concurrency, "--slo ttft.p50<10ms").await.0;
    assert_eq!((none.concurrency, none.verdict), (None, Verdict::Fail));
    let lax = search(LoadKind::Concurrency, "--slo errors<1%").await.0;
    assert!(lax.concurrency <= Some(32) && lax.summary.contains("stopped growing"), "{lax:?}");
}

#[tokio::test(start_paused = true)]
async fn a_throughput_floor_is_judged_at_the_capacity() {
    assert_eq!(
        search(LoadKind::Concurrency, "--slo ttft.p90<200ms,throughput>100").await.0.concurrency,
        Some(6)
    );
    assert_eq!(
        search(LoadKind::Concurrency, "--slo ttft.p90<200ms,throughput>500").await.0.verdict,
        Verdict::Fail
    );
}

//! Shards and their merge against the one run that they stand for, on a simulated clock.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::analysis::merge::{Merge, Part};
use crate::analysis::run::Run;
use crate::app::session::Session;
use crate::data::event::{Entry, Event};
use crate::data::exit::Result;
use crate::data::units::{SECOND, unix_now};
use crate::load::transport::scripted::{Script, Scripted};

const LONG_AGO: u64 = 1_500_000_000;

/// Answers at the length asked for, a token every `gap_ms`.
fn server(gap_ms: u64) -> Scripted {
    Scripted::new(move |_, body| {
        let tokens = body["max_tokens"].as_u64().unwrap();
        Script::ok()
            .words(gap_ms, gap_ms, tokens as _)
            .usage(prompt(body).split(' ').count() as u64, tokens)
            .done()
    })
}

fn prompt(body: &Value) -> &str {
    body["messages"][0]["content"].as_str().unwrap()
}

/// As if its process had begun at `origin_unix_us`.
async fn measure(flags: &str, server: Scripted, origin_unix_us: u64) -> Run {
    let mut session = Session::simulated(flags, server);
    session.run.header.origin_unix_us = origin_unix_us;
    session.measure_planned().await.unwrap();
    session.run.header.complete = true;
    session.run
}

fn events(run: &Run) -> impl Iterator<Item = Result<Entry>> {
    run.steps.iter().flat_map(|step| {
        let requests = step.sample.iter().map(|record| Event::Request(Box::new(record.clone())));
        let events = requests.chain(step.ends.iter().cloned().map(Event::End));
        events.map(|event| Entry { step: step.summary.step, event }).sorted_by_key(Entry::order).map(Ok)
    })
}

fn merged(runs: impl IntoIterator<Item = Run>, allow_missing: bool) -> Result<Run> {
    let runs: Vec<Run> = runs.into_iter().collect();
    let part = |run: &Run| {
        let name = format!("part{:?}", run.plan().shards.as_ref().map_or(&[][..], |shards| &shards.indices));
        Part::new(name, run.header.clone(), events(run)).unwrap()
    };
    let merge = Merge::new(runs.iter().map(part).collect(), allow_missing)?;
    Run::replay(merge.header.clone(), merge.events(|place| Ok(events(&runs[place])))?)
}

/// Three shards whose processes began a second apart, and the same flags unsharded. All are due at one time.
async fn whole_and_shards(flags: &str) -> (Run, Vec<Run>) {
    let now = unix_now() / SECOND;
    let flags = format!("{flags} --start-at {}", now + 10);
    let mut shards = Vec::new();
    for index in 0..3 {
        shards.push(measure(&format!("{flags} --shard {index}/3"), server(10), (now + index) * SECOND).await);
    }
    (measure(&flags, server(10), now * SECOND).await, shards)
}

fn requests(run: &Run, step: usize, with_times: bool) -> Vec<Value> {
    let mut records: Vec<_> = run.steps[step].sample.iter().collect();
    records.sort_by_key(|record| (record.index, record.turn));
    let describe = |record: &crate::data::record::Record| {
        let planned = with_times.then_some(record.planned_us);
        json!([record.index, record.turn, record.input_tokens, record.output_tokens, planned])
    };
    records.into_iter().map(describe).collect()
}

#[tokio::test(start_paused = true)]
async fn merged_shards_hold_the_requests_of_one_run() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.jsonl");
    let row = |n: u64| {
        json!({"timestamp": n * n, "input_length": 9 + n, "output_length": 1 + n % 5}).to_string() + "\n"
    };
    std::fs::write(&trace, (0..20).map(row).collect::<String>()).unwrap();
    let lengths = "--input-tokens 5..50 --output-tokens 2..20";
    for (flags, is_open) in [
        (format!("-c 1,7,12 -n 41 --warmup 4 {lengths}"), false),
        (format!("-c 4 -n 23 --turns 3 {lengths}"), false),
        (format!("--rate 30/s,7/s -n 50 {lengths}"), true),
        ("--rate 20/s --arrivals gamma --duration 3s --max-concurrency 90 --input-tokens 5..50 --output-tokens 1".into(), true),
        (format!("--trace {}", trace.display()), true),
    ] {
        let (whole, shards) = whole_and_shards(&flags).await;
        let joined = merged(shards, false).unwrap();
        for (index, step) in whole.steps.iter().enumerate() {
            assert_eq!(requests(&joined, index, is_open), requests(&whole, index, is_open), "{flags}");
            let summary = &joined.steps[index].summary;
            assert_eq!((summary.concurrency, summary.rate_per_s), (step.summary.concurrency, step.summary.rate_per_s));
            assert!(summary.complete && !summary.overlaps_poorly(), "{flags}: {:?}", summary.overlap);
            assert!(is_open || summary.peak_in_flight == step.summary.peak_in_flight, "{flags}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_shard_states_its_share_and_the_work_follows_the_users() {
    let (_, shards) = whole_and_shards("-c 4,2 -n 40 --output-tokens 2").await;
    let shares = |step: usize| -> Vec<_> {
        let steps = shards.iter().map(|shard| &shard.steps[step]);
        steps
            .map(|step| {
                (
                    step.summary.concurrency.unwrap(),
                    step.plan.load.requests.unwrap(),
                    step.summary.requests.sent,
                )
            })
            .collect()
    };
    assert_eq!(shares(0), [(2, 20, 20), (1, 10, 10), (1, 10, 10)]);
    assert_eq!(shares(1), [(1, 20, 20), (1, 20, 20), (0, 0, 0)]);
}

#[tokio::test(start_paused = true)]
async fn prompts_are_a_shards_own_and_a_shared_prefix_is_common() {
    let prompts = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    for index in 0..3 {
        let prompts = prompts.clone();
        let server = Scripted::new(move |_, body| {
            prompts.lock().unwrap().push(prompt(body).to_owned());
            Script::ok().words(1, 1, 2).done()
        });
        measure(
            &format!(
                "-c 3 -n 30 --input-tokens 40 --shared-prefix 30 --start-at {LONG_AGO} --shard {index}/3"
            ),
            server,
            (LONG_AGO - 9) * SECOND,
        )
        .await;
    }
    let distinct = |words: usize| {
        let prompts = prompts.lock().unwrap();
        let starts = prompts.iter().map(|prompt| prompt.split_whitespace().take(words).collect::<String>());
        starts.collect::<std::collections::HashSet<_>>().len()
    };
    assert_eq!((distinct(30), distinct(40)), (1, 30));
}

#[tokio::test(start_paused = true)]
async fn percentiles_come_from_the_records_and_a_slow_shard_stays_lined_up() {
    let flags = |index| format!("-c 3,6 -n 30 --output-tokens 10 --start-at {LONG_AGO} --shard {index}/3");
    let mut shards = Vec::new();
    for (index, gap_ms) in [10, 10, 30].into_iter().enumerate() {
        shards.push(measure(&flags(index), server(gap_ms), (LONG_AGO - 9) * SECOND).await);
    }
    let run = merged(shards, false).unwrap();
    let (ttft, overlap) =
        (run.steps[1].summary.latencies.ttft_ms.unwrap(), run.steps[1].summary.overlap.unwrap());
    assert!(ttft.p50 <= 11.0 && ttft.p90 >= 30.0, "{ttft:?}");
    assert_eq!(overlap.start_skew_ms, 0.0);
    insta::assert_snapshot!(run.findings()[0].message, @"At concurrency 3, the shards overlap for only 43% of the step. They began together, and some finished long before the others. For the rest the server had a part of the load, so latency and throughput both read too low.");
}

#[tokio::test(start_paused = true)]
async fn a_late_shard_says_so_and_is_in_time_for_the_next_step() {
    let flags =
        |index| format!("-c 2,4 --duration 10s --output-tokens 10 --start-at {LONG_AGO} --shard {index}/2");
    let (punctual, late) = (
        measure(&flags(0), server(10), (LONG_AGO - 1) * SECOND).await,
        measure(&flags(1), server(10), (LONG_AGO + 4) * SECOND).await,
    );
    let lateness: Vec<_> = late.steps.iter().map(|step| step.ends[0].lateness()).collect();
    assert_eq!(lateness, [Some("shard 1 began 4000 ms late".to_owned()), None]);
    let findings = merged([late, punctual], false).unwrap().findings();
    assert_eq!((findings.len(), &findings[0].steps[..]), (1, &[0][..]));
    insta::assert_snapshot!(findings[0].message, @"At concurrency 2, the shards overlap for only 59% of the step. Shard 1 began 4000 ms after the first. For the rest the server had a part of the load, so latency and throughput both read too low.");
}

#[tokio::test(start_paused = true)]
async fn a_missing_repeated_or_mismatched_shard_is_named() {
    let (whole, shards) = whole_and_shards("-c 6 -n 12 --output-tokens 2").await;
    let other = async |flags| measure(flags, server(10), 0).await;
    for (third, expected) in [
        (None, "missing: shard 2 of 3"),
        (Some(shards[1].clone()), "shard 1 is repeated"),
        (Some(whole), "is a whole run, not a shard"),
        (
            Some(other("-c 6 -n 12 --output-tokens 2 --shard 2/4").await),
            "part[2] is shard 2 of 4, and part[0] is one of 3",
        ),
        (
            Some(other("-c 6 -n 12 --output-tokens 3 --shard 2/3").await),
            "step 0.workload.output_tokens is 2 in part[0] and 3 in part[2]",
        ),
        (Some(other("-c 6,7 -n 12 --output-tokens 2 --shard 2/3").await), "it has 2 steps, not 1"),
    ] {
        let failure = merged(shards[..2].iter().cloned().chain(third), false).unwrap_err();
        assert!(
            failure.exit == crate::data::exit::Exit::Usage && failure.message.contains(expected),
            "{failure}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_merge_without_a_shard_states_the_load_that_it_holds_and_can_be_completed() {
    let (whole, shards) = whole_and_shards("-c 6 -n 12 --output-tokens 2 --slo e2e.max<1s").await;
    let partial = merged(shards[..2].to_vec(), true).unwrap();
    assert_eq!(
        (partial.header.complete, partial.steps[0].summary.concurrency, partial.slo_verdict()),
        (false, Some(4), None)
    );
    let completed = merged([partial, shards[2].clone()], false).unwrap();
    assert_eq!(requests(&completed, 0, false), requests(&whole, 0, false));
    assert_eq!((completed.header.complete, completed.slo_verdict()), (true, whole.slo_verdict()));
}

#[tokio::test(start_paused = true)]
async fn a_shard_that_was_killed_leaves_its_step_incomplete() {
    let (_, mut shards) = whole_and_shards("-c 6 -n 12 --output-tokens 2").await;
    shards[1].steps[0].ends.clear();
    shards[1].header.complete = false;
    let run = merged(shards, false).unwrap();
    assert!(!run.header.complete && !run.steps[0].summary.complete);
}

#[tokio::test(start_paused = true)]
async fn a_wrong_clock_does_not_pass_for_overlap() {
    let (_, shards) = whole_and_shards("-c 6 -n 12 --output-tokens 2").await;
    let with_leads = |leads: [i64; 3]| {
        let mut shards = shards.clone();
        shards
            .iter_mut()
            .zip(leads)
            .for_each(|(shard, lead)| shard.header.plan.targets[0].clock_lead_s = Some(lead));
        merged(shards, false).unwrap().steps[0].summary.overlap.unwrap().start_skew_ms
    };
    assert_eq!((with_leads([500, 501, 499]), with_leads([0, 0, 30])), (0.0, 30_000.0));
}

//! The driver and the figures together, against scripted servers on a simulated clock.

use serde_json::{Value, json};

use crate::analysis::stats::StepSummary;
use crate::app::session::Session;
use crate::data::plan::TokenSource;
use crate::load::transport::scripted::{Script, Scripted};

async fn measure_with(
    flags: &str,
    write: impl Fn(usize, &Value) -> Script + Send + Sync + 'static,
) -> StepSummary {
    Session::simulate(flags, Scripted::new(write)).await.steps.remove(0).summary
}

async fn measure(flags: &str, script: Script) -> StepSummary {
    measure_with(flags, move |_, _| script.clone()).await
}

async fn one(script: Script) -> StepSummary {
    measure("-n 1", script).await
}

fn counts(step: &StepSummary) -> [u64; 4] {
    [step.requests.sent, step.requests.ok, step.requests.failed, step.requests.cut_off]
}

#[track_caller]
fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    assert!((actual - expected).abs() <= tolerance, "{actual} is not within {tolerance} of {expected}");
}

#[tokio::test(start_paused = true)]
async fn a1_a_role_chunk_does_not_stop_the_ttft_clock() {
    for role in
        [json!({"role": "assistant"}), json!({"role": "assistant", "content": null}), json!({"content": ""})]
    {
        let step = one(Script::ok().delta(5, role).words(200, 10, 3).done()).await;
        assert_eq!((step.latencies.ttft_ms.unwrap().p50, step.latencies.itl_ms.unwrap().max), (200.0, 10.0));
        assert!(step.first_byte_ms.unwrap().max <= 5.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a2_reasoning_is_output() {
    for field in ["reasoning", "reasoning_content"] {
        let thinking = Script::ok().chunks(field, " hm", 100, 10, 50);
        let step = one(thinking.clone().words(600, 10, 10).done()).await;
        assert_eq!(
            (
                step.latencies.ttft_ms.unwrap().p50,
                step.latencies.first_answer_ms.unwrap().p50,
                step.output_tokens
            ),
            (100.0, 600.0, Some(60))
        );
        let step = one(thinking.done()).await;
        assert_eq!((step.requests.ok, step.latencies.first_answer_ms), (1, None));
    }
}

#[tokio::test(start_paused = true)]
async fn a4_comments_are_ignored() {
    let step = one(Script::ok().raw(500, ":\n\n").raw(1000, ": ping\n\n").words(2000, 10, 2).done()).await;
    assert_eq!(step.latencies.ttft_ms.unwrap().p50, 2000.0);
}

#[tokio::test(start_paused = true)]
async fn a8_a_usage_event_is_no_chunk() {
    let step = one(Script::ok().words(10, 10, 32).raw(900, "\n").usage(5, 32).done()).await;
    assert_eq!(
        (step.output_tokens, step.latencies.itl_ms.unwrap().count, step.latencies.e2e_ms.unwrap().max),
        (Some(32), 31, 320.0)
    );
}

#[tokio::test(start_paused = true)]
async fn a9_failures_have_their_own_names_and_stay_out_of_the_latencies() {
    let step = measure_with("-n 10", |post, _| match post {
        0 => Script::ok().words(1, 1, 5).event(6, json!({"error": {"message": "out of memory"}})).done(),
        1 => Script::ok().words(1, 1, 5),
        2 => Script::refuse(429, "slow down"),
        3 => Script::refuse(503, "full"),
        _ => Script::ok().words(100, 10, 5).done(),
    });
    let step = step.await;
    assert_eq!(json!(step.errors), json!({"stream_error": 1, "truncated": 1, "http_429": 1, "http_503": 1}));
    assert_eq!(
        (&*step.error_samples["stream_error"], &*step.error_samples["http_429"]),
        ("out of memory", "slow down")
    );
    assert_eq!((step.latencies.ttft_ms.unwrap().min, step.output_tokens), (100.0, Some(30)));
}

#[tokio::test(start_paused = true)]
async fn a10_empty_answers_are_not_zero_ttft() {
    let step = measure_with("-n 10", |post, _| {
        if post < 6 { Script::ok().done() } else { Script::ok().words(100, 1, 2).done() }
    })
    .await;
    let ttft = step.latencies.ttft_ms.unwrap();
    assert_eq!((ttft.count, ttft.p50, step.errors["empty"]), (4, 100.0, 6));
}

fn counted(script: Script, ms: u64, total: u64) -> Script {
    script.event(ms, json!({"choices": [{"delta": {"content": "x"}}], "usage": {"completion_tokens": total}}))
}

#[tokio::test(start_paused = true)]
async fn a11_events_are_not_tokens() {
    let step =
        one((1..=25).fold(Script::ok(), |script, event| counted(script, event * 40, event * 4)).done()).await;
    assert_eq!(
        (step.latencies.itl_ms.unwrap().p50, step.latencies.tpot_ms.unwrap().p50, step.output_tokens_per_s),
        (40.0, 10.0, Some(100.0))
    );
}

#[tokio::test(start_paused = true)]
async fn a12_a_bundled_first_event_does_not_flatter_tpot() {
    let step =
        one((0..=20).fold(Script::ok(), |script, event| counted(script, 100 + event * 5, 5 + event)).done())
            .await;
    assert_eq!((step.latencies.tpot_ms.unwrap().p50, step.tpot_estimated), (5.0, false));
    assert!(one(Script::ok().words(100, 5, 21).usage(9, 25).done()).await.tpot_estimated);
}

#[tokio::test(start_paused = true)]
async fn a13_output_length_is_measured_not_assumed() {
    let server = Scripted::new(|_, body| {
        let script = Script::ok().words(50, 5, 24);
        if body["stream_options"]["include_usage"] == true {
            script.usage(9, 24).done()
        } else {
            script.done()
        }
    });
    let run = Session::simulate("-n 1 --output-tokens 512", server).await;
    let step = &run.steps[0].summary;
    assert_eq!(
        (step.output_tokens, step.output_token_source, step.latencies.tpot_ms.unwrap().p50),
        (Some(24), Some(TokenSource::Server), 5.0)
    );
    assert_eq!(run.findings()[0].code, "short-output");
}

#[tokio::test(start_paused = true)]
async fn a14_the_servers_counts_win_and_the_source_is_named() {
    let step = measure(
        "-n 1 --input-tokens 50",
        Script::ok().chunks("content", " ", 10, 1, 100).usage(62, 100).done(),
    )
    .await;
    assert_eq!(
        (step.input_tokens, step.output_tokens, step.input_token_source),
        (Some(62), Some(100), Some(TokenSource::Server))
    );
    assert_eq!(one(Script::ok().words(1, 1, 7).done()).await.output_token_source, Some(TokenSource::Chunks));
}

#[tokio::test(start_paused = true)]
async fn a15_tpot_and_itl_are_different_figures() {
    let step = one(Script::ok().words(1000, 10, 10).words(1300, 0, 1).done()).await;
    let itl = step.latencies.itl_ms.unwrap();
    assert_eq!((step.latencies.tpot_ms.unwrap().p50, itl.p50, itl.max), (30.0, 10.0, 210.0));
}

#[tokio::test(start_paused = true)]
async fn a16_requests_in_a_row_do_not_overlap() {
    assert_eq!(measure("-n 3", Script::ok().words(200, 0, 1).done()).await.peak_in_flight, 1);
}

#[tokio::test(start_paused = true)]
async fn a17_work_in_flight_at_the_deadline_counts() {
    let step =
        measure("-c 10 --burst --duration 60s --output-tokens 400", Script::ok().words(100, 100, 400).done())
            .await;
    assert_eq!(
        (counts(&step), step.latencies.ttft_ms.unwrap().count, step.latencies.e2e_ms.unwrap().count),
        ([20, 10, 0, 10], 20, 10)
    );
    assert_near(step.output_tokens_per_s.unwrap(), 100.0, 0.2);
}

#[tokio::test(start_paused = true)]
async fn a18_steady_figures_leave_out_the_first_wave() {
    let serial_prefill = async |requests: u32| {
        let (origin, free_at) = (tokio::time::Instant::now(), std::sync::Mutex::new(0));
        measure_with(&format!("-c 10 -n {requests}"), move |_, _| {
            let (now, mut free_at) = (origin.elapsed().as_millis() as u64, free_at.lock().unwrap());
            *free_at = now.max(*free_at) + 50;
            Script::ok().words(*free_at - now, 10, 101).done()
        })
        .await
    };
    assert!(serial_prefill(20).await.steady.is_none());
    let (short, long) = (serial_prefill(50).await, serial_prefill(1000).await);
    assert!(short.latencies.ttft_ms.unwrap().mean > 1.5 * long.latencies.ttft_ms.unwrap().mean);
    let (short, long) = (short.steady.unwrap(), long.steady.unwrap());
    assert_eq!(short.latencies.ttft_ms.unwrap().mean, long.latencies.ttft_ms.unwrap().mean);
    assert_near(short.output_tokens_per_s.unwrap() / long.output_tokens_per_s.unwrap(), 1.0, 0.01);
}

#[tokio::test(start_paused = true)]
async fn a19_waiting_behind_our_cap_is_counted_and_shown_apart() {
    let step = measure(
        "--rate 10/s --arrivals constant --max-concurrency 1 -n 8",
        Script::ok().words(500, 0, 1).done(),
    )
    .await;
    let e2e = step.latencies.e2e_ms.unwrap();
    assert_eq!(
        (e2e.mean, e2e.max, step.service_e2e_ms.unwrap().max, step.queued_ms.unwrap().mean),
        (1900.0, 3300.0, 500.0, 1400.0)
    );
    assert!(!step.client.is_limited());
}

#[tokio::test(start_paused = true)]
async fn requests_still_behind_the_cap_at_the_deadline_are_reported() {
    let step = measure(
        "--rate 10/s --arrivals constant --max-concurrency 1 --duration 1900ms",
        Script::ok().words(500, 0, 1).done(),
    )
    .await;
    assert_eq!((counts(&step), step.unsent), ([4, 3, 0, 1], 15));
}

#[tokio::test(start_paused = true)]
async fn a20_a_rate_is_sent_on_absolute_deadlines() {
    let step =
        measure("--rate 200/s --arrivals constant --duration 10s", Script::ok().words(1, 0, 1).done()).await;
    assert_eq!((step.requests.sent, step.client.send_lateness_ms.unwrap().max), (2000, 0.0));
    assert_near(step.sent_per_s.unwrap(), 200.0, 1e-6);
}

#[tokio::test(start_paused = true)]
async fn a24_a_slow_request_holds_up_no_other_user() {
    let step = measure_with("-c 4 --duration 5050ms", |post, _| {
        Script::ok().words(if post == 0 { 5000 } else { 100 }, 0, 1).done()
    })
    .await;
    assert_eq!(step.requests.ok, 151);
    assert_near(step.mean_in_flight.unwrap(), 4.0, 0.05);
}

#[tokio::test(start_paused = true)]
async fn a27_silence_and_slowness_have_separate_limits() {
    let step = measure_with("-c 4 -n 4 --idle-timeout 1s --timeout 30s", |post, _| match post {
        0 => Script::ok().words(10, 10, 3).raw(900, ": ping\n\n").words(1500, 0, 1).done(),
        1 => Script::ok().words(900, 900, 20).done(),
        2 => Script::ok().words(20_000, 10, 3).done(),
        _ => Script::ok().words(900, 900, 40).done(),
    });
    let step = step.await;
    assert_eq!((step.requests.ok, json!(step.errors)), (2, json!({"stall": 1, "timeout": 1})));
}

#[tokio::test(start_paused = true)]
async fn a28_counts_are_exact_and_absent_figures_are_null() {
    let server = Scripted::new(|_, _| Script::refuse(500, "broken"));
    let run = Session::simulate("-c 3 -n 10 --warmup 2", server.clone()).await;
    let step = json!(run.steps[0].summary);
    assert_eq!(
        (server.posts(), &step["requests"]["sent"], &step["errors"]),
        (12, &json!(10), &json!({"http_500": 10}))
    );
    for figure in
        ["ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "output_tokens", "output_tokens_per_s", "requests_per_s"]
    {
        assert!(step[figure].is_null(), "{figure}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_hopeless_step_stops_early_and_says_why() {
    let step = measure("-c 4 --duration 1h", Script::refuse(500, "broken").raw(50, " ")).await;
    assert!(step.stopped.unwrap().ends_with("the last with HTTP 500: broken") && step.requests.sent < 200);
}

#[tokio::test(start_paused = true)]
async fn refusals_beside_slow_successes_are_not_hopeless() {
    let step = measure_with("-c 4 --duration 15s", |post, _| match post {
        0 => Script::ok().words(14_000, 0, 1).done(),
        _ => Script::refuse(429, "full").raw(50, " "),
    });
    let step = step.await;
    assert_eq!((step.stopped, step.requests.ok), (None, 1));
}

#[tokio::test(start_paused = true)]
async fn a_whole_reply_has_no_ttft_and_no_invented_count() {
    let step = measure(
        "-n 1 --mode non-stream",
        Script::ok().raw(300, r#"{"choices":[{"message":{"content":"héllo"}}]}"#),
    )
    .await;
    assert_eq!(
        (step.latencies.ttft_ms, step.latencies.e2e_ms.unwrap().p50, step.output_tokens),
        (None, 300.0, None)
    );
    assert_eq!(step.mean_lengths.output_chars, Some(5.0));
}

#[tokio::test(start_paused = true)]
async fn the_streaming_penalty_compares_the_two_modes() {
    let server = Scripted::new(|_, body| match body["stream"].as_bool().unwrap() {
        true => Script::ok().words(40, 40, 10).usage(9, 10).done(),
        false => Script::ok()
            .raw(100, r#"{"choices":[{"message":{"content":"x"}}],"usage":{"completion_tokens":10}}"#),
    });
    let penalties = crate::analysis::penalty::streaming_penalties(
        &Session::simulate("--mode both --repeats 2", server).await,
    );
    assert_eq!(
        (penalties.len(), penalties[0].unit, &penalties[0].stream_steps[..]),
        (1, "tok/s", &[0, 3][..])
    );
    assert_near(penalties[0].penalty, 0.75, 1e-9);
    penalties[0].range.unwrap().into_iter().for_each(|bound| assert_near(bound, 0.75, 1e-9));
}

#[tokio::test(start_paused = true)]
async fn each_turn_resends_the_history_with_its_answers() {
    let server = Scripted::new(|_, body| {
        let messages = body["messages"].as_array().unwrap();
        assert!(
            messages
                .iter()
                .skip(1)
                .step_by(2)
                .all(|message| *message == json!({"role": "assistant", "content": " word word"}))
        );
        let words: usize = messages
            .iter()
            .map(|message| message["content"].as_str().unwrap().split_whitespace().count())
            .sum();
        Script::ok().words(10, 1, 2).usage(words as u64, 2).done()
    });
    let step = Session::simulate("-c 2 -n 8 --turns 3 --input-tokens 10 --think-time 1s", server)
        .await
        .steps
        .remove(0)
        .summary;
    let by_turn: Vec<_> =
        step.by_turn.iter().map(|turn| (turn.requests.ok, turn.mean_lengths.input.unwrap())).collect();
    assert_eq!(by_turn, [(3, 10.0), (3, 22.0), (2, 34.0)]);
    assert!(step.latencies.ttft_ms.unwrap().max <= 11.0, "thinking is not latency");
}

#[tokio::test(start_paused = true)]
async fn a_prompt_that_an_error_quotes_is_not_saved() {
    let step = measure_with("-n 1 --input-tokens 20", |_, body| {
        Script::refuse(400, &format!("#: {}!", body["messages"][0]["content"].as_str().unwrap()))
    });
    let message = &step.await.error_samples["http_400"];
    assert!(message.starts_with("#: [prompt]") && message.len() < 20, "{message}");
}

#[tokio::test(start_paused = true)]
async fn tokens_after_the_last_text_are_part_of_every_figure() {
    let finish = json!({"choices": [{"finish_reason": "length"}]});
    let script = Script::ok().words(100, 10, 20).event(890, finish).usage(9, 80).done();
    let step = measure("-n 1 --output-tokens 80", script).await;
    assert_near(step.latencies.tpot_ms.unwrap().mean, 10.0, 1e-9);
    assert_near(step.service_e2e_ms.unwrap().mean, 890.0, 1e-9);
    assert_near(step.output_tokens_per_s.unwrap(), 80.0 / 0.89, 0.01);
}

//! vLLM's figures on awkward streams. `tests/e2e/real/vllm_client.rs` holds vLLM's own client to the same ones.

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::analysis::run::Run;
use crate::app::planner::DraftPlan;
use crate::app::session::Session;
use crate::load::clock::Clock;
use crate::load::target::TargetSpec;
use crate::load::transport::scripted::{Script, Scripted};
use crate::report::vllm::{self, Options};

const STREAMS: &str = include_str!("../../../fixtures/awkward_streams.json");

/// Plays one backend's streams in turn, as `bench serve` would.
async fn play(backend: &str, api: &str) -> (Vec<Value>, Run, Value) {
    let streams = serde_json::from_str::<Value>(STREAMS).unwrap()[backend].as_array().unwrap().clone();
    let flags = format!("--api {api} -c 1 -n {} --input-tokens 9 --output-tokens 20", streams.len());
    let served = streams.clone();
    let server = Scripted::new(move |post, _| {
        served[post]["events"].as_array().unwrap().iter().fold(Script::ok(), |script, event| {
            let data = event[1].as_str().map_or(event[1].to_string(), str::to_owned);
            script.raw(event[0].as_u64().unwrap(), format!("data: {data}\n\n"))
        })
    });
    let (mut draft, mut endpoint) =
        (DraftPlan::from_line(&flags), TargetSpec::draft_for_test(&flags, server));
    draft.fill_defaults(&[]);
    endpoint.plan.dialect.like_vllm_client = true;
    let mut session = Session::new(draft.plan(), None, Clock::simulated(), CancellationToken::new());
    session.add_target(endpoint);
    session.measure_planned().await.unwrap();
    let (mut line, options) = (Vec::new(), Options { detailed: true, ..Options::default() });
    vllm::write(&mut line, &session.run, &options, || Ok(std::iter::empty())).unwrap();
    (streams, session.run, serde_json::from_slice(&line).unwrap())
}

#[tokio::test(start_paused = true)]
async fn each_stream_is_read_as_vllms_client_reads_it() {
    let backends = [
        ("openai", "openai-completions"),
        ("openai-chat", "openai-chat"),
        ("openai-responses", "openai-responses"),
    ];
    for (backend, api) in backends {
        let (streams, _, result) = play(backend, api).await;
        for (place, stream) in streams.iter().enumerate() {
            let first = std::iter::once(&result["ttfts"][place]).filter(|ttft| **ttft != 0.0);
            let timed_ms: Vec<u64> = (first.chain(result["itls"][place].as_array().unwrap()))
                .scan(0, |at_ms, wait| {
                    *at_ms += (wait.as_f64().unwrap() * 1e3).round() as u64;
                    Some(*at_ms)
                })
                .collect();
            let (completed, tokens) = (result["errors"][place] == "", &result["output_lens"][place]);
            assert_eq!(
                json!({"completed": completed, "output_tokens": tokens, "timed_ms": timed_ms}),
                stream["vllm"],
                "{backend}: {}",
                stream["name"]
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_totals_cover_what_vllm_completes_with_no_wait_after_a_failure() {
    let (_, run, result) = play("openai", "openai-completions").await;
    for (key, expected) in [
        ("duration", 1.8),
        ("completed", 6.0),
        ("failed", 2.0),
        ("total_input_tokens", 54.0),
        ("total_output_tokens", 14.0),
        ("mean_ttft_ms", 100.0),
        ("mean_tpot_ms", 100.0),
        ("mean_e2el_ms", 1400.0 / 6.0),
        ("max_output_tokens_per_s", 7.0),
        ("max_concurrent_requests", 4.0),
    ] {
        assert!((result[key].as_f64().unwrap() - expected).abs() < 1e-6, "{key}: {}", result[key]);
    }
    // By llmbench's own rules the answer that ended early for an unknown reason is a failure too.
    assert_eq!(run.steps[0].summary.requests.failed, 3);
}

#[tokio::test(start_paused = true)]
async fn the_peak_rate_counts_tokens_and_not_chunks() {
    let server =
        Scripted::new(|_, _| Script::ok().chunks("content", " a b c", 100, 250, 6).usage(9, 18).done());
    let run = Session::simulate("-c 1 -n 1 --output-tokens 18", server).await;
    let result = vllm::first_figures(&run, &Options::default(), std::iter::empty()).unwrap();
    assert_eq!(result["max_output_tokens_per_s"], 12.0);
}

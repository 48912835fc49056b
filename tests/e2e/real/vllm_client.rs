//! `llmbench bench serve` and `vllm bench serve` on the same awkward streams.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::server::installed;
use crate::support::mock::Mock;
use crate::support::{Ran, Sandbox};

/// By backend. Each has its events with their times, and what vLLM's client makes of them.
const STREAMS: &str = include_str!("../../../crates/bench-cli/fixtures/awkward_streams.json");
const OUTPUT_TOKENS: u64 = 20;
/// Events lie 100 ms apart, so a chunk that one client times and the other does not moves a time by more.
const TOLERANCE_MS: f64 = 40.0;
/// Of a rate, which also holds each client's own delay between requests.
const TOLERANCE_SHARE: f64 = 0.05;

/// Answers the requests of the load with `streams` in turn, and llmbench's probes with the first.
fn serve(streams: &[Value]) -> Mock {
    let (streams, served) = (streams.to_vec(), AtomicUsize::new(0));
    Mock::start(move |request, wire| {
        if !request.head.starts_with("post /v1/") {
            return wire.refuse(404, "no such route");
        }
        let limits = ["max_tokens", "max_completion_tokens", "max_output_tokens"];
        let is_load = limits.iter().any(|name| request.body[name] == OUTPUT_TOKENS);
        let stream = &streams[if is_load { served.fetch_add(1, Ordering::Relaxed) } else { 0 }];
        let began = Instant::now();
        wire.begin_stream();
        for event in stream["events"].as_array().unwrap() {
            std::thread::sleep(
                Duration::from_millis(event[0].as_u64().unwrap()).saturating_sub(began.elapsed()),
            );
            wire.chunk(&format!(
                "data: {}\n\n",
                event[1].as_str().map_or(event[1].to_string(), str::to_owned)
            ));
        }
        wire.chunk("");
    })
}

/// vLLM's client cannot do without one. Each word is a token.
fn write_tokenizer(sandbox: &Sandbox) {
    let words = ["?", "pear", "plum", "fig"].into_iter().zip(0..);
    let vocab: serde_json::Map<_, _> = words.map(|(word, id)| (word.to_owned(), json!(id))).collect();
    let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "?"});
    let tokenizer = json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model});
    std::fs::create_dir(sandbox.path("words")).unwrap();
    sandbox.write("words/tokenizer.json", tokenizer.to_string());
    sandbox.write("words/tokenizer_config.json", r#"{"tokenizer_class": "PreTrainedTokenizerFast"}"#);
}

fn run_vllm(sandbox: &Sandbox, line: &str) -> Ran {
    let home = installed("vllm");
    Command::new(installed("vllm/client/bin/vllm"))
        .args(line.split_whitespace())
        .current_dir(sandbox.path(""))
        .env("PYTHONPATH", format!("{home}/client"))
        .env("PYTHONPYCACHEPREFIX", format!("{home}/cache/python"))
        .env_remove("PYTHONDONTWRITEBYTECODE")
        .env_remove("OPENAI_API_KEY")
        .envs([("HF_HUB_OFFLINE", "1"), ("VLLM_NO_USAGE_STATS", "1"), ("DO_NOT_TRACK", "1")])
        .output()
        .unwrap()
        .into()
}

fn assert_reads_as_expected(client: &str, result: &Value, streams: &[Value]) {
    for (place, stream) in streams.iter().enumerate() {
        let (expected, name) = (&stream["vllm"], format!("{client} on {}", stream["name"]));
        assert_eq!(result["errors"][place] == "", expected["completed"], "{name}");
        assert_eq!(result["output_lens"][place], expected["output_tokens"], "{name}");
        let waits = std::iter::once(&result["ttfts"][place]).filter(|ttft| **ttft != 0.0);
        let mut at_ms = 0.0;
        let waits = waits.chain(result["itls"][place].as_array().unwrap());
        let timed: Vec<f64> = waits.map(|wait| wait.as_f64().unwrap() * 1e3).collect();
        assert_eq!(timed.len(), expected["timed_ms"].as_array().unwrap().len(), "{name}: {timed:?}");
        for (wait_ms, due_ms) in timed.iter().zip(expected["timed_ms"].as_array().unwrap()) {
            at_ms += wait_ms;
            assert!((at_ms - due_ms.as_f64().unwrap()).abs() < TOLERANCE_MS, "{name}: {timed:?}");
        }
    }
}

#[test]
#[ignore = "needs vLLM's client"]
fn both_clients_give_the_same_figures() {
    let sandbox = Sandbox::new();
    write_tokenizer(&sandbox);
    let by_backend: Value = serde_json::from_str(STREAMS).unwrap();
    for (backend, route) in
        [("openai", "completions"), ("openai-chat", "chat/completions"), ("openai-responses", "responses")]
    {
        let streams = by_backend[backend].as_array().unwrap();
        let line = |file: &str| {
            format!(
                "bench serve --base-url {} --backend {backend} --endpoint /v1/{route} --model mock --dataset-name random \
                 --random-input-len 9 --random-output-len {OUTPUT_TOKENS} --num-prompts {} --max-concurrency 1 \
                 --percentile-metrics ttft,tpot,itl,e2el --goodput ttft:150 --save-result --save-detailed --result-filename {file}",
                serve(streams).url,
                streams.len()
            )
        };
        run_vllm(&sandbox, &format!("{} --tokenizer words", line("theirs.json"))).exits(0);
        sandbox.measure(&line("ours.json"));
        let (theirs, ours) = (sandbox.json("theirs.json"), sandbox.json("ours.json"));
        assert_reads_as_expected("vLLM", &theirs, streams);
        assert_reads_as_expected("llmbench", &ours, streams);
        for (key, their) in
            theirs.as_object().unwrap().iter().filter_map(|(key, value)| Some((key, value.as_f64()?)))
        {
            let our = ours[key].as_f64().unwrap_or(f64::NAN);
            println!("{backend} {key}: vLLM {their:.2}, llmbench {our:.2}");
            let tolerance = match key.as_str() {
                // These go by whole seconds, which chunks 100 ms apart fall on either side of.
                "max_output_tokens_per_s" | "max_concurrent_requests" => continue,
                _ if key.ends_with("_ms") => TOLERANCE_MS,
                _ if theirs[key].is_u64() => 0.0,
                _ => TOLERANCE_SHARE * their,
            };
            assert!((our - their).abs() <= tolerance, "{backend} {key}: vLLM {their}, llmbench {our}");
        }
    }
}

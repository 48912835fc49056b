//! Each fault does what its flag says. Times are checked only from below, which holds on a busy machine.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::client::{Reply, Served};

const COMPLETIONS: &str = "/v1/completions";
const TRITON: &str = "/v2/models/ensemble/generate_stream";

fn openai(max_tokens: usize, stream: bool) -> Value {
    json!({"prompt": vec![7; 40], "max_tokens": max_tokens, "temperature": 0, "stream": stream})
}

fn triton(max_tokens: usize, stream: bool) -> Value {
    json!({"text_input": "Hi", "max_tokens": max_tokens, "stream": stream, "return_num_output_tokens": true})
}

#[test]
fn buffering_clumps_events() {
    for (flags, expected) in
        [("", &[1; 10][..]), ("--buffer-tokens 4", &[4, 4, 2]), ("--buffer-responses", &[10])]
    {
        let reply = Served::simulated(flags).post(COMPLETIONS, openai(10, true));
        assert_eq!(
            reply.writes.iter().map(|write| write.matches("\"text\"").count()).collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
fn streams_share_one_slow_detokenizer_and_other_responses_pass_it_once() {
    let engine = Served::simulated("--detokenize-ms triton=10");
    let start = Instant::now();
    let streams = [(); 4].map(|()| engine.send("POST", TRITON, triton(10, true)));
    assert_eq!(streams.map(|stream| Reply::read(stream).events().len()), [10; 4]);
    assert!(start.elapsed() >= Duration::from_millis(4 * 10 * 10));

    // At 10 ms a token, each of these would outlast the client's patience.
    assert_eq!(engine.post(TRITON, triton(10_000, false)).events()[0]["num_output_tokens"], 10_000);
    assert!(engine.post(COMPLETIONS, openai(10_000, true)).ended_cleanly);
    let abandoned = engine.send("POST", TRITON, triton(10_000, true));
    engine.await_metric("generation_tokens_total", 30_040);
    drop(abandoned);
    assert!(engine.post(TRITON, triton(1, true)).ended_cleanly);
}

#[test]
fn default_sampling_makes_one_frontends_answers_shorter() {
    let engine = Served::simulated("--sim-answer-tokens 20");
    assert_eq!(engine.post(TRITON, triton(500, false)).events()[0]["num_output_tokens"], 500);
    let sampled =
        |seed| engine.post(COMPLETIONS, json!({"prompt": "Hi", "max_tokens": 500, "seed": seed})).json();
    let total: u64 = (0..100).map(|seed| sampled(seed)["usage"]["completion_tokens"].as_u64().unwrap()).sum();
    assert!((1500..2500).contains(&total), "{total}");
}

#[test]
fn errors_come_at_their_rate_and_in_their_kind() {
    let engine = Served::simulated("--error-rate 25%");
    assert_eq!(
        [(); 8].map(|()| engine.post(COMPLETIONS, openai(9, true)).status),
        [200, 200, 200, 500, 200, 200, 200, 500]
    );

    let engine = Served::simulated("--error-rate 1 --error-kind event");
    let events = engine.post(COMPLETIONS, openai(9, true)).events();
    assert_eq!([&events[3]["error"]["type"], &events[4]], ["server_error", "[DONE]"]);
    assert!(engine.post(TRITON, triton(2, true)).events()[1]["error"].is_string());
    assert_eq!(engine.post(COMPLETIONS, openai(9, false)).status, 500);

    let engine = Served::simulated("--error-rate 1 --error-kind disconnect");
    let broken = engine.post(COMPLETIONS, openai(9, true));
    assert_eq!((broken.status, broken.events().len(), broken.ended_cleanly), (200, 3, false));
    assert!(!engine.post(COMPLETIONS, openai(9, false)).ended_cleanly);
}

#[test]
fn an_ignored_disconnect_runs_to_its_limit() {
    let engine = Served::simulated("--ignore-disconnects --sim-step-ms 2");
    let client = engine.send("POST", COMPLETIONS, openai(300, true));
    engine.await_metric("prompt_tokens_total", 40);
    drop(client);
    engine.await_metric("generation_tokens_total", 300);
}

#[test]
fn silent_limits_and_lost_prefixes_show_only_in_the_usage() {
    let second_usage = |flags| {
        let engine = Served::simulated(flags);
        let [_, usage] = [(); 2].map(|()| engine.post(COMPLETIONS, openai(9, false)).json()["usage"].take());
        ["/prompt_tokens", "/completion_tokens", "/prompt_tokens_details/cached_tokens"]
            .map(|count| usage.pointer(count).unwrap().clone())
    };
    assert_eq!(second_usage(""), [40, 9, 32]);
    assert_eq!(second_usage("--no-prefix-reuse"), [40, 9, 0]);
    assert_eq!(second_usage("--truncate-prompts 20 --cap-output 5"), [20, 5, 16]);
}

#[test]
fn answers_are_garbage_only_above_the_given_load() {
    let text = |flags| Served::simulated(flags).post(COMPLETIONS, openai(200, true)).writes.concat();
    assert!(text("--corrupt-above 0 --sim-step-ms 1").contains(r#""text":"!""#));
    assert!(!text("--corrupt-above 1").contains(r#""text":"!""#));
}

#[test]
fn a_blocking_tokenizer_takes_its_time_for_each_token() {
    let (engine, start) = (Served::simulated("--blocking-tokenizer-ms 2000"), Instant::now());
    assert!(engine.post(COMPLETIONS, openai(1, true)).ended_cleanly);
    assert!(start.elapsed() >= Duration::from_millis(80));
}

//! Each frontend over a real socket.

use serde_json::{Value, json};

use super::client::{Reply, Served};
use super::support::fixture;

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

#[test]
fn chat_streams_what_it_would_have_sent_whole() {
    let engine = Served::start("--model builtin:tiny", None);
    let content = json!([{"type": "text", "text": "word ".repeat(30)}]);
    let body = json!({"messages": [{"role": "user", "content": content}], "max_completion_tokens": 5, "temperature": 0});
    let whole = engine.post(CHAT, &body).json();
    assert_eq!(whole["object"], "chat.completion");
    assert_eq!(whole["choices"][0]["finish_reason"], "length");
    let usage = |cached| json!({"prompt_tokens": 36, "completion_tokens": 5, "total_tokens": 41, "prompt_tokens_details": {"cached_tokens": cached}});
    assert_eq!(whole["usage"], usage(0));

    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let reply = engine.post(CHAT, with(body.clone(), json!({"stream": true, "stream_options": options})));
    assert!(reply.ended_cleanly && reply.head.contains("text/event-stream"));
    assert_eq!(reply.streamed_text("/choices/0/delta/content"), whole["choices"][0]["message"]["content"]);
    assert_eq!(reply.streamed_text("/choices/0/delta/role"), "assistant");
    assert_eq!(reply.streamed_text("/choices/0/finish_reason"), "length");
    let events = reply.events();
    assert!(events[..5].iter().map(|event| &event["usage"]["completion_tokens"]).eq(&[1, 2, 3, 4, 5]));
    assert_eq!(
        [&events[5]["choices"], &events[5]["usage"], &events[6]],
        [&json!([]), &usage(32), &json!("[DONE]")]
    );

    let plain = engine.post(CHAT, with(body, json!({"stream": true}))).events();
    assert!(plain.len() == 6 && plain.iter().all(|event| event["usage"].is_null()));
}

#[test]
fn all_frontends_give_the_same_text() {
    let engine = Served::start("--default-temperature 0", Some(&fixture("qwen3")));
    let (prompt, model) = ("The tide", "/v2/models/some/name/versions/1");
    let openai = json!({"prompt": prompt, "max_tokens": 30, "ignore_eos": true});
    let triton = json!({"text_input": prompt, "parameters": {"max_tokens": 30, "end_id": -1}, "return_num_output_tokens": true});
    let llamacpp = json!({"prompt": prompt, "n_predict": 30, "ignore_eos": true});
    let streamed = |path: &str, body: &Value| engine.post(path, with(body.clone(), json!({"stream": true})));

    let text = engine.post(COMPLETIONS, &openai).json()["choices"][0]["text"].as_str().unwrap().to_owned();
    assert!(text.len() >= 20);
    assert_eq!(streamed(COMPLETIONS, &openai).streamed_text("/choices/0/text"), text);

    let echoed = engine.post(&format!("{model}/generate"), &triton).json();
    assert_eq!([&echoed["model_name"], &echoed["text_output"]], ["some/name", &format!("{prompt}{text}")]);
    let one_event = engine.post(
        &format!("{model}/generate_stream"),
        with(triton.clone(), json!({"exclude_input_in_output": true})),
    );
    assert_eq!((one_event.events().len(), one_event.streamed_text("/text_output")), (1, text.clone()));
    let reply = streamed(&format!("{model}/generate_stream"), &triton);
    assert_eq!(reply.streamed_text("/text_output"), text);
    assert_eq!(
        reply.events().iter().map(|event| event["num_output_tokens"].as_u64().unwrap()).sum::<u64>(),
        30
    );

    assert_eq!(engine.post("/completion", &llamacpp).json()["content"], text);
    let reply = streamed("/completion", &llamacpp);
    let last = reply.events().pop().unwrap();
    assert_eq!(reply.streamed_text("/content"), text);
    assert_eq!(
        [&last["stop"], &last["stop_type"], &last["timings"]["predicted_n"]],
        [&json!(true), &json!("limit"), &json!(30)]
    );
}

#[test]
fn a_stop_string_across_tokens_ends_the_answer_and_frees_the_slot() {
    let engine = Served::simulated("--sim-step-ms 5 --ignore-disconnects --default-temperature 0");
    let text = engine.post(COMPLETIONS, json!({"prompt": [5, 6]})).json()["choices"][0]["text"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(text.split_whitespace().count(), 16);
    let reply = engine.post(
        COMPLETIONS,
        json!({"prompt": [5, 6], "max_tokens": 30_000, "stream": true, "stop": text[12..18]}),
    );
    assert_eq!(reply.streamed_text("/choices/0/text"), text[..12]);
    assert_eq!(reply.streamed_text("/choices/0/finish_reason"), "stop");
    engine.await_metric("finished_reason=\"stop\"", 1);
}

#[test]
fn a_seed_repeats_a_sampled_answer() {
    let engine = Served::simulated("");
    let text = |seed| {
        engine.post(COMPLETIONS, json!({"prompt": "Hi", "seed": seed, "ignore_eos": true})).json()["choices"]
            [0]["text"]
            .clone()
    };
    assert_eq!(text(Some(1)), text(Some(1)));
    assert_ne!(text(Some(1)), text(Some(2)));
    assert_ne!(text(None), text(None));
}

#[test]
fn the_server_describes_itself() {
    let engine = Served::simulated("--ctx 999");
    let model = &engine.get("/v1/models").json()["data"][0];
    assert_eq!([&model["id"], &model["owned_by"]], ["builtin:simulated", "llmbench-simulated"]);
    assert_eq!(model["max_model_len"], 999);
    for path in ["/health", "/v2", "/v2/health/ready", "/v2/models/ensemble/ready"] {
        assert_eq!(engine.get(path).status, 200, "{path}");
    }
    let (metadata, config) =
        (engine.get("/v2/models/a/b").json(), engine.get("/v2/models/a/b/config").json());
    assert_eq!(
        [&metadata["name"], &config["name"], &metadata["inputs"][0]["name"]],
        ["a/b", "a/b", "text_input"]
    );
    assert_eq!(
        config["input"][0],
        json!({"name": "text_input", "data_type": "TYPE_STRING", "dims": [1], "optional": false})
    );

    for _ in 0..2 {
        engine.post(COMPLETIONS, json!({"prompt": vec![1; 40], "max_tokens": 3, "ignore_eos": true}));
    }
    engine.await_metric("prefix_cache_queries_total", 80);
    engine.await_metric("prefix_cache_hits_total", 32);
    engine.await_metric("generation_tokens_total", 6);
    engine.await_metric("request_queue_time_seconds_bucket{model_name=\"builtin:simulated\",le=\"+Inf\"", 2);
}

#[test]
fn bad_requests_are_refused_with_their_cause() {
    let engine = Served::simulated("--ctx 100");
    let prompt = |more| with(json!({"prompt": "Hi"}), more).to_string();
    for (path, body, status, expected) in [
        (CHAT, "{\"messages\": [".into(), 400, "parse the request body as JSON"),
        (CHAT, format!("{{\"x\": {}", "[".repeat(100_000)), 400, "recursion limit"),
        (CHAT, json!({"messages": []}).to_string(), 400, "at least one message"),
        (
            CHAT,
            json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}).to_string(),
            400,
            "not text, an image or audio",
        ),
        (COMPLETIONS, "{}".into(), 400, "prompt is missing"),
        (COMPLETIONS, prompt(json!({"prompt": ""})), 400, "empty"),
        (COMPLETIONS, prompt(json!({"prompt": [1, 99_999]})), 400, "token 99999"),
        (
            COMPLETIONS,
            prompt(json!({"prompt": "a ".repeat(150)})),
            400,
            "is 100 tokens, but the prompt has 151",
        ),
        (COMPLETIONS, prompt(json!({"prompt": "a".repeat(10_000)})), 400, "10000 bytes"),
        (COMPLETIONS, prompt(json!({"max_tokens": u64::MAX})), 400, "asks for"),
        (COMPLETIONS, prompt(json!({"max_tokens": 0})), 400, "at least 1"),
        (COMPLETIONS, prompt(json!({"max_tokens": -1})), 400, "max_tokens"),
        (COMPLETIONS, prompt(json!({"temperature": -1})), 400, "temperature"),
        (COMPLETIONS, prompt(json!({"stop": vec!["x"; 17]})), 400, "at most 16"),
        (COMPLETIONS, prompt(json!({"n": 2})), 400, "n must be 1"),
        (COMPLETIONS, " ".repeat((8 << 20) + 1), 413, "8 MiB"),
        ("/v1/moderations", "{}".into(), 404, "POST /v1/moderations"),
        ("/health", "{}".into(), 405, "POST /health"),
    ] {
        let reply = engine.post(path, body);
        let error = &reply.json()["error"];
        assert!(
            reply.status == status && error["message"].as_str().unwrap().contains(expected),
            "{expected}: {error}"
        );
        assert_eq!(error["type"], "invalid_request_error");
    }
    let reply = engine.post("/v2/models/m/generate", json!({"text_input": "Hi"}));
    assert_eq!(
        (reply.status, reply.json()),
        (400, json!({"error": "bad input: missing field `max_tokens`"}))
    );
    let filled =
        engine.post("/completion", json!({"prompt": "Hi", "n_predict": 500, "ignore_eos": true})).json();
    assert_eq!([&filled["tokens_predicted"], &filled["truncated"]], [&json!(99), &json!(true)]);
}

#[test]
fn a_full_queue_gives_503_until_clients_hang_up() {
    let engine = Served::simulated("--slots 1 --queue 2 --sim-step-ms 5");
    let endless =
        |stream| json!({"prompt": "Hi", "max_tokens": 30_000, "ignore_eos": true, "stream": stream});
    let clients = [true, false, true].map(|stream| engine.send("POST", COMPLETIONS, endless(stream)));
    engine.await_metric("num_requests_waiting", 2);
    engine.await_metric("num_requests_running", 1);
    let refused = engine.post(COMPLETIONS, endless(true));
    assert!(refused.status == 503 && refused.head.contains("retry-after: 1"));
    assert_eq!(refused.json()["error"]["code"], "queue_full");

    drop(clients);
    engine.await_metric("finished_reason=\"abort\"", 3);
    assert_eq!(engine.post(COMPLETIONS, json!({"prompt": "Hi"})).status, 200);
}

#[test]
fn a_client_that_does_not_read_holds_up_nobody_and_loses_nothing() {
    // Far more output than the sockets' buffers hold.
    const TOKENS: usize = 100_000;
    let engine = Served::simulated("--slots 1 --queue 1 --ctx 200000");
    let body = json!({"prompt": "Hi", "max_tokens": TOKENS, "temperature": 0, "stream": true});
    let stalled = engine.send("POST", COMPLETIONS, &body);
    engine.await_metric("generation_tokens_total", TOKENS);
    assert_eq!(engine.post(COMPLETIONS, json!({"prompt": "Hi", "ignore_eos": true})).status, 200);

    let _also_stalled = engine.send("POST", COMPLETIONS, &body);
    engine.await_metric("generation_tokens_total", 2 * TOKENS + 16);
    assert_eq!(
        engine.post(COMPLETIONS, json!({"prompt": "Hi"})).status,
        503,
        "unread answers pile up without bound"
    );
    assert_eq!(Reply::read(stalled).writes.len(), TOKENS);
}

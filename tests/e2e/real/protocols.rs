//! Every API that each real server speaks, in both modes.

use serde_json::{Value, json};

use super::server::{RealServer, installed, script};
use crate::support::{Engine, Sandbox};

const REQUESTS: u64 = 4;
const INPUT_TOKENS: u64 = 64;
const OUTPUT_TOKENS: u64 = 16;

/// A sweep in both modes in which every request succeeded.
pub struct Sweep {
    pub run: Value,
    pub records: Vec<Value>,
}

impl Sweep {
    #[track_caller]
    pub fn of(url: &str, flags: &str, api: &str) -> Self {
        let sandbox = Sandbox::new();
        let run = sandbox.measure(&format!(
            "sweep --url {url} {flags} --mode both --repeats 1 --concurrency 2 --requests {REQUESTS} --warmup 0 \
             --input-tokens {INPUT_TOKENS} --output-tokens {OUTPUT_TOKENS}"
        ));
        let sweep = Self { run, records: sandbox.lines("run/requests.jsonl") };
        assert_eq!(sweep.target()["api"], api);
        for (step, mode) in sweep.steps().into_iter().zip(["stream", "non-stream"]) {
            let requests = json!({"sent": REQUESTS, "ok": REQUESTS, "failed": 0, "cut_off": 0});
            assert_eq!(
                (&step["mode"], &step["requests"]),
                (&mode.into(), &requests),
                "{api}: {}",
                step["error_samples"]
            );
        }
        sweep
    }

    fn target(&self) -> &Value {
        &self.run["plan"]["targets"][0]
    }

    fn steps(&self) -> [&Value; 2] {
        [&self.run["steps"][0], &self.run["steps"][1]]
    }

    /// The server counted, and the prompts had the length asked for.
    #[track_caller]
    pub fn has_counts(&self) -> &Self {
        for record in &self.records {
            assert_eq!([&record["input_source"], &record["output_source"]], ["server"; 2], "{record}");
            assert!(record["input_tokens"].as_u64().unwrap().abs_diff(INPUT_TOKENS) <= 4, "{record}");
            let (tokens, chunks) =
                (record["output_tokens"].as_u64().unwrap(), record["chunks_us"].as_array().unwrap());
            assert!((chunks.len() as u64..=OUTPUT_TOKENS).contains(&tokens), "{record}");
        }
        self
    }

    #[track_caller]
    pub fn has_full_answers(&self) -> &Self {
        for step in self.steps() {
            assert_eq!(step["output_tokens"], REQUESTS * OUTPUT_TOKENS, "{}", self.target()["api"]);
        }
        assert!(self.steps()[0]["itl_ms"]["count"].as_u64().unwrap() >= REQUESTS, "nothing was streamed");
        self
    }

    /// What Triton's scripted models say, to the character.
    #[track_caller]
    fn has_the_scripted_text(&self, chunks_in_a_stream: u64) -> &Self {
        let text = " the quick brown fox jumps over a lazy dog the quick brown fox jumps over a";
        for record in &self.records {
            assert_eq!(record["output_chars"], text.len(), "{record}");
            let chunks = if record["streamed"] == true { chunks_in_a_stream } else { 1 };
            assert_eq!(record["chunks_us"].as_array().unwrap().len() as u64, chunks, "{record}");
        }
        self
    }
}

#[test]
#[ignore = "needs llama.cpp in $LLMBENCH_SERVERS"]
fn llama_cpp_is_measured_through_its_five_apis() {
    let server = RealServer::llama_cpp("-c 2048 -np 1 -t 1 --metrics --api-key sesame-4711");
    let sweep = |route: &str, flags: &str, api| {
        Sweep::of(&format!("{}{route}", server.url), &format!("--api-key sesame-4711 {flags}"), api)
    };
    let found = sweep("", "", "openai-chat");
    found.has_counts().has_full_answers();
    sweep("", "--api openai-completions", "openai-completions").has_counts().has_full_answers();
    sweep("/v1/responses", "", "openai-responses").has_counts().has_full_answers();
    // This route drops `ignore_eos`.
    sweep("/v1/messages", "", "anthropic").has_counts();
    let native = sweep("", "--api llamacpp", "llamacpp");
    native.has_counts().has_full_answers();
    for sweep in [found, native] {
        assert_eq!(
            [&sweep.target()["model"], &sweep.target()["context_tokens"]],
            [&json!("smollm2"), &json!(2048)]
        );
        assert!(
            sweep
                .records
                .iter()
                .all(|record| record["cached_tokens"].is_u64() && record["finish_reason"] == "length")
        );
    }
    // Three users share one slot.
    let load = "--concurrency 3 --requests 6 --warmup 0 --input-tokens 64 --output-tokens 100";
    let run = Sandbox::new()
        .measure(&format!("sweep --url {}/completion --api-key sesame-4711 {load}", server.url));
    let seen = &run["steps"][0]["server"];
    assert_eq!([&seen["running"]["max"], &seen["queued"]["max"]], [1.0, 2.0], "{seen}");
    Sandbox::new()
        .run(&format!("sweep --url {} --api anthropic {load}", server.url))
        .exits(3)
        .says("--api-key");
}

#[test]
#[ignore = "needs Ollama and llama.cpp's model in $LLMBENCH_SERVERS"]
fn ollama_is_measured_through_its_five_apis() {
    let server = RealServer::ollama();
    for (route, flags, api) in [
        ("", "", "openai-chat"),
        ("/v1/completions", "", "openai-completions"),
        ("", "--api openai-responses", "openai-responses"),
        ("", "--api anthropic", "anthropic"),
        ("", "--api ollama --model smollm2", "ollama"),
        ("/api/generate", "", "ollama"),
    ] {
        let sweep = Sweep::of(&format!("{}{route}", server.url), flags, api);
        assert_eq!(sweep.has_counts().target()["model"], "smollm2:latest");
        assert_eq!(sweep.target()["context_tokens"], json!((api == "ollama").then_some(4096)));
        assert!(sweep.target()["metrics_url"].is_null() && sweep.steps()[0]["server"].is_null());
    }
}

#[test]
#[ignore = "needs Triton in $LLMBENCH_SERVERS"]
fn triton_is_measured_over_http_and_grpc() {
    let server = RealServer::triton();
    for (port, api) in [(server.port, "triton"), (server.port + 1, "triton-grpc")] {
        let url = format!("127.0.0.1:{port}");
        let found = Sweep::of(&url, "", api);
        assert_eq!(found.has_the_scripted_text(OUTPUT_TOKENS).target()["model"], "ensemble");
        assert_eq!(
            found.steps().map(|step| &step["output_tokens"]),
            [&json!(REQUESTS * OUTPUT_TOKENS), &Value::Null]
        );
        assert_eq!(found.target()["metrics_url"], format!("http://127.0.0.1:{}/metrics", server.port + 2));
        assert!(found.steps()[0]["server"]["queued"]["max"].is_f64());

        let sweep = |flags: &str| Sweep::of(&url, &format!("--api {api} {flags}"), api);
        sweep("--model tensorrt_llm_bls/versions/1").has_the_scripted_text(OUTPUT_TOKENS);
        sweep("--model vllm_model").has_the_scripted_text(OUTPUT_TOKENS).has_counts().has_full_answers();
        sweep("--model coupled").has_the_scripted_text(1);
        let tokenizer = format!("--tokenizer {}", installed("llama.cpp/model"));
        sweep(&format!(r#"{tokenizer} --extra-body '{{"stop_words": ["x", "y"], "hint": 1}}'"#))
            .has_full_answers();

        let fail = |flags: &str| {
            Sandbox::new().run(&format!("sweep --url {url} --api {api} --concurrency 1 --requests 2 {flags}"))
        };
        fail("--model nope").exits(3).says("It serves: ensemble, tensorrt_llm_bls");
        fail(r#"--extra-body '{"text_input": "FAIL 2"}'"#).exits(3).says("injected failure");
    }
}

#[test]
#[ignore = "needs vllm-rs and llama.cpp's model in $LLMBENCH_SERVERS"]
fn vllms_frontend_is_measured_through_its_apis() {
    let server = RealServer::vllm();
    for (flags, api) in [("", "openai-chat"), ("--api openai-completions", "openai-completions")] {
        let sweep = Sweep::of(&server.url, flags, api);
        assert_eq!(sweep.has_counts().has_full_answers().target()["context_tokens"], 2048);
    }
    // The scripted engine fails at this length, and vLLM still ends the stream with [DONE].
    let sandbox = Sandbox::new();
    sandbox
        .run(&format!("sweep --url {} --concurrency 1 --requests 2 --output-tokens 13 --out run", server.url))
        .exits(3);
    assert_eq!(sandbox.json("run/run.json")["steps"][0]["errors"], json!({"stream_error": 2}));
}

#[test]
#[ignore = "needs OpenAI's Python client in $LLMBENCH_SERVERS, and the model hub"]
fn openais_own_client_streams_from_the_bundled_engine() {
    let engine = Engine::start("--model HuggingFaceTB/SmolLM2-135M-Instruct --slots 2");
    let output = std::process::Command::new(format!("{}/bin/python", installed("openai")))
        .arg(script("openai/ask.py"))
        .args([&format!("{}/v1", engine.url), "What is the capital of France?"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let pieces: Vec<String> = serde_json::from_slice(&output.stdout).unwrap();
    assert!(pieces.len() > 1 && pieces.concat().contains("Paris"), "{pieces:?}");
}

//! Each task and workload against a real server.

use serde_json::{Value, json};

use super::server::{RealServer, installed};
use crate::support::{Sandbox, finding_codes};

/// Each server is started when its turn comes.
type ServerAndApis = (fn() -> RealServer, &'static [&'static str]);

/// The first step of a run in which every request succeeded.
#[track_caller]
fn step(sandbox: &Sandbox, server: &RealServer, line: &str) -> Value {
    let mut run = sandbox.measure(&format!("{line} --url {}", server.url));
    for step in run["steps"].as_array().unwrap() {
        assert_eq!(step["requests"]["failed"], 0, "{line}: {}", step["error_samples"]);
    }
    run["steps"][0].take()
}

fn number(step: &Value, pointer: &str) -> f64 {
    step.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("no {pointer} in {step}"))
}

#[test]
#[ignore = "needs llama.cpp, Ollama and their models"]
fn embeddings_and_rerank() {
    let servers: [ServerAndApis; 3] = [
        (|| RealServer::for_task("embed"), &["openai-embeddings"]),
        (RealServer::ollama_embedding, &["ollama-embeddings", "openai-embeddings"]),
        (|| RealServer::for_task("rerank"), &["rerank", "tei-rerank"]),
    ];
    for (start, apis) in servers {
        let server = start();
        for api in apis {
            let step = step(
                &Sandbox::new(),
                &server,
                &format!("sweep --api {api} --batch 3 -n 2 --input-tokens 40"),
            );
            let tokens = if *api == "tei-rerank" { Value::Null } else { 240.into() };
            assert_eq!((&step["inputs"], &step["input_tokens"]), (&6.into(), &tokens), "{api}");
        }
    }
}

#[test]
#[ignore = "needs llama.cpp and SmolVLM"]
fn images() {
    let server = RealServer::for_task("vision");
    for api in ["openai-chat", "openai-responses", "anthropic"] {
        let line = format!(
            "sweep --api {api} --images 1 --image-size 330x250 -n 2 --input-tokens 24 --output-tokens 16"
        );
        let step = step(&Sandbox::new(), &server, &line);
        // The model makes 64 tokens of each tile, and a cache would have kept them.
        assert!(
            number(&step, "/input_tokens") - number(&step, "/cached_tokens") > 2.0 * 64.0,
            "{api}: {step}"
        );
    }
}

#[test]
#[ignore = "needs transformers and Whisper"]
fn transcription() {
    let server = RealServer::for_task("whisper");
    for mode in ["non-stream", "stream"] {
        let line = format!(
            "sweep --api transcription --model {} --audio 2s -n 2 --wait 2min --mode {mode}",
            installed("tasks/whisper")
        );
        let step = step(&Sandbox::new(), &server, &line);
        assert_eq!(step["audio_s"], 4.0);
        assert!(
            (number(&step, "/real_time_factor") * 2000.0 / number(&step, "/e2e_ms/mean") - 1.0).abs() < 0.01
        );
    }
}

#[test]
#[ignore = "needs llama.cpp and its templates"]
fn reasoning() {
    let (server, sandbox) = (RealServer::for_task("reasoning"), Sandbox::new());
    let answered = step(&sandbox, &server, "sweep -n 2 --input-tokens 48 --output-tokens 24");
    assert!(number(&answered, "/first_answer_ms/min") > number(&answered, "/ttft_ms/min"));
    assert!(
        (0.3..0.7).contains(&number(&answered, "/reasoning_share")),
        "the budget is 12 tokens: {answered}"
    );
    let line = format!(
        "sweep --url {} -n 2 --input-tokens 48 --output-tokens 8 --slo 'first_answer.p50<1h'",
        server.url
    );
    sandbox.run(&line).exits(1).says("no request reached an answer");
}

#[test]
#[ignore = "needs llama.cpp and Ollama"]
fn schemas_on_a_real_model() {
    let schema = json!({"type": "object", "required": ["mood"], "additionalProperties": false, "properties": {"mood": {"enum": ["glad", "sad"]}}});
    let servers: [ServerAndApis; 2] = [
        (|| RealServer::llama_cpp(""), &["openai-chat", "llamacpp"]),
        (RealServer::ollama, &["ollama", "openai-chat"]),
    ];
    for (start, apis) in servers {
        let server = start();
        for api in apis {
            let line = format!("sweep --api {api} --json-schema '{schema}' -n 2 --input-tokens 48");
            assert_eq!(step(&Sandbox::new(), &server, &line)["valid_share"], 1.0, "{api}");
        }
    }
}

#[test]
#[ignore = "needs vLLM"]
fn vllms_grammars_and_tool_parser() {
    let (server, sandbox) = (RealServer::guided_vllm(""), Sandbox::new());
    for api in ["openai-chat", "openai-responses", "anthropic"] {
        assert_eq!(
            step(&sandbox, &server, &format!("run structured --api {api} -c 2 -n 2"))["valid_share"],
            1.0,
            "{api}"
        );
        let tools = step(&sandbox, &server, &format!("run tools --api {api} -c 1 -n 3 --mode both"));
        assert_eq!((&tools["tool_calls"], &tools["valid_share"]), (&3.into(), &1.0.into()), "{api}");
    }
    // Without `strict`, vLLM lets the arguments be any JSON, and the card takes the shortest.
    let loose =
        r#"sweep -n 2 --tools '[{"name": "f", "parameters": {"type": "object", "required": ["a"]}}]'"#;
    assert_eq!(step(&sandbox, &server, loose)["valid_share"], 0.0);
}

#[test]
#[ignore = "needs vLLM"]
fn speculation_and_a_corpus_on_vllm() {
    let server =
        RealServer::guided_vllm(r#"--speculative-config '{"method": "ngram", "num_speculative_tokens": 4}'"#);
    let sandbox = Sandbox::new();
    let random = step(&sandbox, &server, "sweep -n 4 --output-tokens 31");
    assert_eq!(random["server"]["speculation"], json!({"acceptance_rate": 0.5, "acceptance_length": 3.0}));
    sandbox.run("report run").says("the prompts are random words");
    let corpus = concat!(env!("CARGO_MANIFEST_DIR"), "/src/load/driver");
    let line = format!(
        "sweep -n 30 -c 4 --input-tokens 500 --output-tokens 4 --corpus {corpus} --tokenizer {}",
        installed("llama.cpp/model")
    );
    assert!(number(&step(&sandbox, &server, &line), "/cache_hit_rate") < 0.05);
    let lengths: Vec<Value> =
        sandbox.lines("run/requests.jsonl").iter().map(|record| record["input_tokens"].clone()).collect();
    assert_eq!(lengths, [500; 30]);
    assert!(!sandbox.run("report run").stdout.contains("random words"));
}

#[test]
#[ignore = "needs vLLM"]
fn agents_and_a_spike_on_vllm() {
    let (server, sandbox) = (RealServer::guided_vllm("--max-num-seqs 4"), Sandbox::new());
    let request = |t: u32, first: u32, blocks: u32| json!({"t": t, "in": blocks * 64 + 9, "out": 8, "api_time": 1, "hash_ids": (first..first + blocks).collect::<Vec<_>>()});
    let agent = json!({"t": 9, "type": "subagent", "duration_ms": 7000, "requests": [request(0, 100, 10), request(4, 100, 30)]});
    sandbox.write("trace.json", json!({"block_size": 64, "requests": [request(0, 0, 20), agent, request(10, 0, 24), request(12, 0, 40)]}).to_string());
    let agents = step(&sandbox, &server, "sweep --dataset trace.json --max-wait 200ms -c 3");
    assert_eq!((&agents["requests"]["ok"], &agents["sessions"]["finished"]), (&15.into(), &3.into()));
    assert!(
        (number(&agents, "/cache_hit_rate") - number(&agents, "/possible_cache_hit_rate")).abs() < 0.03,
        "{agents}"
    );
    assert_eq!(finding_codes(&sandbox.json("run/run.json")), [""; 0]);

    // Four slots serve at most eight a second, so the spike leaves a backlog of four seconds at least.
    let spike = "--shape 2/s:4s,24/s:2s,2/s:16s --arrivals constant --window 2s --input-tokens 64 --output-tokens 32 --cancel 10%";
    sandbox.run(&format!("sweep --url {} {spike} --slo 'ttft.p50<500ms' --out spike", server.url)).exits(1);
    let step = &sandbox.json("spike/run.json")["steps"][0];
    assert_eq!((&step["slo_breaches"][0]["from_s"], &step["requests"]["cut_off"]), (&4.0.into(), &0.into()));
    assert!(
        number(step, "/slo_breaches/0/to_s") >= 10.0 && number(step, "/requests/cancelled") > 0.0,
        "{step}"
    );
}

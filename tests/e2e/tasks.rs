//! Tools, media, corpora, embeddings, rerank and transcription, through the binary.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::mock::Mock;
use crate::support::{Engine, Sandbox, finding_codes};

const QUICK_ENGINE: &str = "--model builtin:simulated --sim-step-ms 1 --sim-prefill-ms 0.001";
/// One red pixel.
const PNG: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg==";

fn png() -> Vec<u8> {
    base64::Engine::decode(&base64::engine::general_purpose::STANDARD, PNG).unwrap()
}

/// Half a second of silence at 8 kHz.
fn wav() -> Vec<u8> {
    let format = b"WAVEfmt \x10\0\0\0\x01\0\x01\0\x40\x1f\0\0\x80\x3e\0\0\x02\0\x10\0data\x40\x1f\0\0";
    [&b"RIFF\x64\x1f\0\0"[..], format, &[0; 8000]].concat()
}

#[test]
fn each_workloads_scenario_runs_on_the_simulated_engine() {
    let (engine, sandbox) = (Engine::start(QUICK_ENGINE), Sandbox::new());
    for (scenario, key) in [
        ("coding-agents --turns 3 --think-time 0s --ramp 0s", "/sessions/waiting_share"),
        ("tools", "/valid_share"),
        ("structured --mode non-stream", "/valid_share"),
        ("reasoning --output-tokens 140", "/reasoning_share"),
        ("natural-text --output-tokens 9", "/ttft_ms/p50"),
        ("images --image-size 64x48", "/ttft_ms/p50"),
        ("transcription --audio 2s --mode both", "/real_time_factor"),
        ("embeddings", "/inputs_per_s"),
        ("rerank", "/input_tokens_per_s"),
    ] {
        let run = sandbox.measure(&format!("run {scenario} --url {} -c 2 -n 6", engine.url));
        for step in run["steps"].as_array().unwrap() {
            assert_eq!(step["requests"]["ok"], 6, "{scenario}: {}", step["error_samples"]);
            assert!(step.pointer(key).and_then(Value::as_f64) > Some(0.0), "{scenario}: {step}");
        }
        assert!(
            !finding_codes(&run).iter().any(|code| code.contains("cache") || code.contains("count")),
            "{scenario}"
        );
    }
    let spike = sandbox.measure(&format!(
        "run spike --url {} --shape 10/s:1s --window 500ms --output-tokens 9 --slo 'errors<1%'",
        engine.url
    ));
    assert_eq!(spike["steps"][0]["windows"][1]["from_s"], 0.5);
    assert_eq!(sandbox.run("report run --format csv").exits(0).stdout.lines().count(), 2);
}

#[test]
fn embeddings_work_in_search_gate_and_every_report_without_a_ttft() {
    let (engine, sandbox) = (Engine::start(QUICK_ENGINE), Sandbox::new());
    for (route, api) in [
        ("/api/embed", "ollama-embeddings"),
        ("/embed", "tei-embeddings"),
        ("/v2/rerank", "cohere-rerank"),
        ("/rerank", "tei-rerank"),
    ] {
        let run = sandbox.measure(&format!("sweep --url {}{route} --batch 3 -n 2", engine.url));
        assert_eq!((&run["plan"]["targets"][0]["api"], &run["steps"][0]["inputs"]), (&api.into(), &6.into()));
    }
    let line = format!("--url {}/v1/embeddings --batch 4 --input-tokens 30", engine.url);
    let found = sandbox.measure(&format!("search {line} --max 2 --slo 'e2e.p50<1min'"));
    assert_eq!(
        (&found["capacity"]["concurrency"], &found["steps"][0]["mean_lengths"]["input"]),
        (&2.into(), &120.0.into())
    );
    sandbox.measure(&format!("sweep {line} -n 4 --repeats 3"));
    for format in ["table", "markdown", "csv", "html"] {
        let report = sandbox.run(&format!("report run --format {format}")).exits(0).stdout.to_lowercase();
        assert!(
            !report.contains("ttft") && (report.contains("inputs/s") || report.contains("inputs_per_s")),
            "{report}"
        );
    }
    sandbox.run("gate run --baseline run --max-regression 99% --max-regression e2e=1000000% --max-regression throughput=off").exits(0).says("e2e.p50");
    sandbox.run(&format!("sweep {line} --slo 'ttft.p99<1s'")).exits(2).says("do not stream");
}

#[test]
fn a_gate_fails_a_server_whose_answers_stop_being_valid() {
    let sandbox = Sandbox::new();
    for (name, answer) in [("good", "{}"), ("bad", "[]")] {
        let mock = Mock::after_probes(move |_, wire| {
            wire.json(200, &json!({"choices": [{"message": {"content": answer}}]}))
        });
        let schema = r#"--json-schema '{"type": "object"}'"#;
        sandbox
            .run(&format!(
                "sweep --url {} {schema} --mode non-stream -n 10 --repeats 2 --out {name}",
                mock.url
            ))
            .exits(0);
    }
    sandbox.run("gate good --baseline bad --max-regression off").says("valid_share 0.00% 100.00% +100.00pt");
    sandbox
        .run("gate bad --baseline good --max-regression off")
        .exits(1)
        .says("valid_share 100.00% 0.00% -100.00pt");
}

#[test]
fn media_that_a_dataset_names_is_found_beside_it() {
    let (mock, sandbox) = (Mock::healthy(), Sandbox::new());
    std::fs::create_dir(sandbox.path("set")).unwrap();
    sandbox.write("set/dot.jpg", png());
    sandbox.write("set/hush.wav", wav());
    let url = format!("data:image/png;base64,{PNG}");
    let parts = json!([{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}]);
    let rows = [
        json!({"text": "What?", "image": "dot.jpg"}),
        json!({"messages": [{"role": "user", "content": parts}]}),
        json!({"prompt": "What?", "images": [PNG]}),
    ];
    sandbox.write("set/rows.jsonl", rows.map(|row| format!("{row}\n")).concat());
    sandbox.measure(&format!("sweep --url {} --dataset set/rows.jsonl --verbatim", mock.url));
    assert_eq!(
        mock.load().iter().map(|request| request.body["messages"][0]["content"].clone()).collect::<Vec<_>>(),
        vec![parts; 3]
    );

    let engine = Engine::start(QUICK_ENGINE);
    sandbox.write("set/speech.csv", "audio,text\nhush.wav,nothing\nhush.wav,again\n");
    let run =
        sandbox.measure(&format!("sweep --url {} --api transcription --dataset set/speech.csv", engine.url));
    assert_eq!(run["steps"][0]["audio_s"], 1.0);
}

#[test]
fn synthetic_media_is_new_for_each_request_and_a_session_keeps_its_header() {
    let (mock, sandbox) = (Mock::healthy(), Sandbox::new());
    sandbox.measure(&format!(
        "sweep --url {} -n 4 --turns 2 --images 2 --image-size 48x32 --audio 100ms",
        mock.url
    ));
    let (load, mut media) = (mock.load(), HashSet::new());
    for request in &load {
        let parts =
            request.body["messages"].as_array().unwrap().last().unwrap()["content"].as_array().unwrap();
        assert_eq!(
            parts.iter().map(|part| &part["type"]).collect::<Vec<_>>(),
            ["text", "image_url", "image_url", "input_audio"]
        );
        media.extend(parts[1..].iter().map(Value::to_string));
    }
    assert_eq!(media.len(), 12);
    let ids: Vec<&str> = load
        .iter()
        .filter_map(|request| request.head.lines().find(|line| line.starts_with("x-session-id:")))
        .collect();
    assert!(ids[0] == ids[1] && ids[1] != ids[2] && ids[2] == ids[3], "{ids:?}");
}

#[test]
fn a_corpus_gives_passages_that_no_cache_knows() {
    let (mock, sandbox) = (Mock::healthy(), Sandbox::new());
    let letter = |place: u32| char::from(b'a' + (place % 26) as u8);
    let text: String = (0..600).map(|place| format!(" w{}{}", letter(place / 26), letter(place))).collect();
    sandbox.write("book.txt", &text);
    sandbox.measure(&format!("sweep --url {} --corpus book.txt -n 30 --input-tokens 40", mock.url));
    let load = mock.load();
    assert!(load.iter().all(|request| request.words().len() == 40));
    // A few reach the end of the text and go on elsewhere.
    assert!(load.iter().filter(|request| text.contains(&request.words()[3..].join(" "))).count() > 20);
    assert_eq!(load.iter().map(|request| request.words()[..4].join(" ")).collect::<HashSet<_>>().len(), 30);
}

#[test]
fn what_cannot_work_is_named_before_any_load() {
    let (mock, sandbox) = (Mock::healthy(), Sandbox::new());
    sandbox.write("cut.png", &png()[..50]);
    sandbox.write("cut.wav", &wav()[..500]);
    sandbox.write("image.jsonl", "{\"text\": \"a\"}\n{\"text\": \"b\", \"image\": \"cut.png\"}");
    sandbox.write("audio.jsonl", "{\"audio\": \"cut.wav\"}");
    sandbox.write("text.txt", "Hello");
    sandbox.write("schema.json", "{\"type\": \"dict\"}");
    for (flags, message) in [
        (
            "--dataset image.jsonl",
            "image.jsonl, line 2: `image` is cut.png: the PNG image is damaged or cut short",
        ),
        ("--dataset audio.jsonl", "cut.wav: the WAV file is empty or cut short"),
        ("--dataset text.txt --api transcription", "nothing to transcribe"),
        ("--json-schema schema.json", "--json-schema schema.json: not a valid JSON Schema"),
        ("--tools absent.json", "--tools absent.json: No such file"),
        ("--corpus cut.png", "--corpus"),
        ("--trace text.txt -c 2", "give it to --dataset"),
        ("--batch 4", "--batch is for embeddings and rerank"),
        ("--api rerank --turns 2", "--turns does not apply to rerank"),
        ("--api openai-completions --images 1", "cannot carry images"),
        ("--cancel 5% --mode non-stream", "add --cancel-after"),
        ("--slo 'valid_share>90%'", "needs --tools or --json-schema"),
    ] {
        sandbox.run(&format!("sweep --url {} {flags}", mock.url)).exits(2).says(message);
    }
    assert!(mock.load().is_empty());
}

#[test]
fn a_workload_that_outgrows_the_context_is_told_how_to_fit() {
    let (engine, sandbox) = (Engine::start(&format!("{QUICK_ENGINE} --ctx 1000")), Sandbox::new());
    // Over what is looked at to recognise a file.
    let ids: Vec<u32> = (0..60_000).collect();
    let requests =
        [json!({"t": 0, "in": 900, "out": 9}), json!({"t": 0, "in": 4000, "out": 100, "hash_ids": ids})];
    sandbox.write("trace.json", json!({"block_size": 64, "requests": requests}).to_string());
    let line = format!("sweep --url {} --dataset trace.json", engine.url);
    sandbox
        .run(&line)
        .says("context of 1000 tokens from request 2 of a session")
        .says("--scale-lengths 0.23 makes every request fit");
    assert_eq!(sandbox.measure(&format!("{line} --scale-lengths 0.23"))["steps"][0]["requests"]["ok"], 2);
    let synthetic = format!(
        "sweep --url {} --input-tokens 500 --turn-tokens 200 --output-tokens 9 -n 4 --turns",
        engine.url
    );
    sandbox.run(&format!("{synthetic} 4")).says("--turns 3 stops before that");
    assert!(!sandbox.run(&format!("{synthetic} 3")).exits(0).stderr.contains("outgrows"));
}

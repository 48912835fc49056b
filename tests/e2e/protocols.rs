//! The APIs besides OpenAI's, and the server's metrics, where no real server is needed.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::support::mock::Mock;
use crate::support::{Engine, Sandbox};

const LOAD: &str = "--concurrency 2 --requests 4 --warmup 0 --input-tokens 40 --output-tokens 12";

#[test]
fn the_engine_gives_the_same_counts_through_each_frontend() {
    let (engine, sandbox) = (Engine::start("--model builtin:simulated"), Sandbox::new());
    for (target, api) in [
        (" --api triton", "triton"),
        ("/v2/models/ensemble/generate_stream", "triton"),
        (" --api llamacpp", "llamacpp"),
        ("/completion", "llamacpp"),
    ] {
        let run =
            sandbox.measure(&format!("sweep --url {}{target} {LOAD} --mode both --repeats 1", engine.url));
        let target = &run["plan"]["targets"][0];
        assert_eq!([&target["api"], &target["simulated"]], [&json!(api), &json!(true)], "{target}");
        for step in [&run["steps"][0], &run["steps"][1]] {
            assert_eq!([&step["requests"]["ok"], &step["output_tokens"]], [4, 48], "{api}");
            assert!((152..=168).contains(&step["input_tokens"].as_u64().unwrap()), "{api}");
            assert_eq!(step["ttft_ms"].is_object(), step["mode"] == "stream");
        }
    }
}

#[test]
fn anthropics_api_gets_its_own_headers_and_key() {
    let mock = Mock::start(|request, wire| {
        let usage = json!({"input_tokens": request.words().len(), "output_tokens": request.output_tokens()});
        wire.json(
            200,
            &json!({"type": "message", "content": [{"type": "text", "text": "a"}], "usage": usage}),
        );
    });
    let line = format!("sweep --url {}/v1/messages {LOAD} --mode non-stream", mock.url);
    let keys = &format!(
        "export OPENAI_API_KEY=for-openai-1 ANTHROPIC_API_KEY=for-anthropic-2 ANTHROPIC_BASE_URL={};",
        mock.url
    );
    crate::support::Ran::from(Sandbox::new().command_after(keys, &line).output().unwrap()).exits(0);
    let head = &mock.load()[0].head;
    assert!(
        head.contains("x-api-key: for-anthropic-2\r\n") && head.contains("anthropic-version: 2023-06-01\r\n"),
        "{head}"
    );
    assert!(!head.contains("for-openai-1"));
}

#[test]
fn the_engines_metrics_are_found_saved_and_summed_up() {
    let (engine, sandbox) = (Engine::start("--model builtin:simulated --slots 2"), Sandbox::new());
    let load =
        "--concurrency 5 --duration 2s --warmup 5 --input-tokens 200 --shared-prefix 150 --output-tokens 40";
    let run = sandbox.measure(&format!("sweep --url {} {load}", engine.url));
    assert_eq!(run["plan"]["targets"][0]["metrics_url"], format!("{}/metrics", engine.url));
    let seen = &run["steps"][0]["server"];
    assert_eq!([&seen["running"]["max"], &seen["preemptions"]], [2.0, 0.0], "{seen}");
    assert!((1.0..=3.0).contains(&seen["queued"]["max"].as_f64().unwrap()), "{seen}");
    assert!((0.6..0.8).contains(&seen["prefix_hit_rate"].as_f64().unwrap()), "{seen}");
    let timeline = sandbox.lines("run/timeline.jsonl");
    assert_eq!(seen["samples"], timeline.iter().filter(|entry| entry["kind"] == "server").count());

    let run = sandbox.measure(&format!("sweep --url {} {LOAD} --metrics-url none", engine.url));
    assert!(run["steps"][0]["server"].is_null());
}

/// Gives its URL, and the heads of the requests that it gets.
fn metrics_page(status: u16, counter: fn(usize) -> usize) -> (String, Arc<Mutex<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, heads) =
        (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<String>>::default());
    let kept = heads.clone();
    std::thread::spawn(move || {
        for (reading, mut socket) in listener.incoming().flatten().enumerate() {
            let head =
                BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            kept.lock().unwrap().extend(head);
            let _ = write!(
                socket,
                "HTTP/1.1 {status} X\r\nconnection: close\r\n\r\nvllm:num_preemptions_total {}\n",
                counter(reading)
            );
        }
    });
    (url, heads)
}

#[test]
fn metrics_elsewhere_get_neither_key_nor_headers() {
    let (mock, (page, heads)) = (Mock::healthy(), metrics_page(200, |_| 5));
    let secrets = "--api-key sesame-1 -H 'X-Team: sesame-2'";
    let run =
        Sandbox::new().measure(&format!("sweep --url {} {LOAD} {secrets} --metrics-url {page}", mock.url));
    assert_eq!(run["steps"][0]["server"]["preemptions"], 0.0);
    let heads = heads.lock().unwrap();
    assert!(heads.starts_with("GET /metrics ") && !heads.contains("sesame"), "{heads}");
    assert!(mock.load()[0].head.contains("bearer sesame-1"));
}

#[test]
fn a_page_that_several_servers_answer_in_turn_is_left_alone() {
    let readings = |duration: &str| {
        let (mock, (page, heads)) = (Mock::healthy(), metrics_page(200, |reading| 5 + reading % 2));
        let load = format!("--rate 20/s --duration {duration} --output-tokens 4");
        Sandbox::new().run(&format!("sweep --url {} {load} --metrics-url {page}", mock.url)).says("in turn");
        heads.lock().unwrap().matches("GET ").count()
    };
    assert!(readings("3s") <= readings("1s") + 1);
}

#[test]
fn metrics_that_cannot_be_read_do_not_stop_a_run() {
    let (mock, sandbox) = (Mock::healthy(), Sandbox::new());
    let sweep = |page: &str| sandbox.run(&format!("sweep --url {} {LOAD} --metrics-url {page}", mock.url));
    sweep(&metrics_page(503, |_| 5).0).exits(0).says("warning: cannot read the metrics at");
    sweep("ftp://127.0.0.1").exits(2).says("--metrics-url: the scheme ftp");
}

#[test]
fn a_connection_that_ends_with_its_reply_is_replaced_and_nothing_is_sent_twice() {
    let mock = Mock::after_probes(|_, wire| {
        wire.send("HTTP/1.1 200 OK\r\n\r\n{\"choices\":[{\"message\":{\"content\":\"a\"}}]}");
        wire.close();
    });
    let run = Sandbox::new().measure(&format!("sweep --url {} {LOAD} --mode non-stream", mock.url));
    assert_eq!((&run["steps"][0]["requests"]["ok"], mock.load().len()), (&json!(4), 4));
}

#[test]
fn the_rerank_route_is_spoken_in_the_shape_that_its_server_takes() {
    for (field, api) in [("texts", "tei-rerank"), ("documents", "rerank")] {
        let mock = Mock::start(move |request, wire| {
            let is_taken = request.head.starts_with("post /rerank ");
            let Some(texts) = request.body[field].as_array().filter(|_| is_taken) else {
                return wire.refuse(400, "a field is missing");
            };
            let words = texts.iter().flat_map(|text| text.as_str().unwrap().split_whitespace());
            let tokens = words.count() + 8 * texts.len();
            let scores: Vec<_> =
                (0..texts.len()).map(|index| json!({"index": index, "score": 0.5})).collect();
            let body = json!(scores).to_string();
            wire.send(&format!(
                "HTTP/1.1 200 OK\r\nx-compute-tokens: {tokens}\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            ));
        });
        let sandbox = Sandbox::new();
        let run = sandbox
            .measure(&format!("sweep --url {}/rerank -c 1 -n 2 --batch 2 --input-tokens 50", mock.url));
        assert_eq!(run["plan"]["targets"][0]["api"], api);
        assert!(
            sandbox.lines("run/requests.jsonl").iter().all(|record| record["input_tokens"] == 100),
            "{api}"
        );
    }
}

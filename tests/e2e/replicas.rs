//! Several `--url`s, and the workers behind one.

use serde_json::json;

use crate::support::mock::Mock;
use crate::support::{Engine, Sandbox};

#[test]
fn replicas_take_conversations_in_turn_and_have_figures_of_their_own() {
    for load in ["-c 1", "-c 4 --burst", "--rate 500/s"] {
        let (sound, broken) = (Mock::healthy(), Mock::after_probes(|_, wire| wire.refuse(500, "broken")));
        let run = Sandbox::new()
            .measure(&format!("sweep --url {} --url {} {load} -n 12 --turns 2", sound.url, broken.url));
        assert_eq!((sound.load().len(), broken.load().len()), (6, 6), "{load}");
        assert_eq!(run["plan"]["targets"][0]["replicas"], json!([sound.url, broken.url]));
        for replica in run["steps"][0]["by_replica"].as_array().unwrap() {
            let is_sound = replica["name"] == sound.url;
            assert_eq!(replica["requests"][if is_sound { "ok" } else { "failed" }], 6, "{load}");
            assert_eq!(replica["ttft_ms"].is_object(), is_sound);
        }
        assert_eq!(run["steps"][0]["by_replica"].as_array().unwrap().len(), 2);
        // A second turn goes where the first went, so that its history is in that server's cache.
        assert_eq!(sound.load().iter().filter(|request| request.body["messages"][2].is_object()).count(), 3);
    }
}

#[test]
fn a_list_of_engines_is_reported_by_replica_and_all_their_metrics_are_read() {
    let engines = [(); 2].map(|()| Engine::start("--model builtin:simulated --sim-step-ms 1"));
    let (sandbox, urls) = (Sandbox::new(), format!("{},{}", engines[0].url, engines[1].url));
    let ran =
        sandbox.run(&format!("sweep --url {urls} --api openai-chat -c 2 -n 4 --output-tokens 4 --out run"));
    for engine in &engines {
        let host = engine.url.trim_start_matches("http://");
        ran.exits(0).says(&format!("{host} 2/2")).says(&format!("{}/metrics", engine.url));
    }
}

#[test]
fn a_replica_that_is_down_or_named_twice_stops_the_run_before_any_load() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    sandbox
        .run(&format!("sweep --url {} --url {closed}", mock.url))
        .exits(3)
        .says(&format!("the replica http://{closed}"));
    sandbox.run(&format!("sweep --url {0} --url {0}/v1", mock.url)).exits(2).says("twice");
    sandbox.run(&format!("diagnose --url {} --url {closed}", mock.url)).exits(2).says("one server");
    assert!(mock.load().is_empty());
}

#[test]
fn the_workers_behind_a_router_are_reported_and_priced_and_never_contacted() {
    let workers = [(); 3].map(|()| Mock::healthy());
    let urls = workers.each_ref().map(|worker| worker.url.clone());
    let list = json!({"workers": urls.each_ref().map(|url| json!({"url": url, "is_healthy": true}))});
    let named = urls.clone();
    let router = Mock::start(move |request, wire| {
        let head = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked";
        wire.send(&format!("{head}\r\nx-smg-routed-worker-id: {}\r\n\r\n", named[request.number % 3]));
        wire.words(request.output_tokens());
        wire.end_stream();
    })
    .with_page("/workers", list);
    let sandbox = Sandbox::new();
    let ran = sandbox.run(&format!("sweep --url {} -c 1 -n 9 --price 1.2/h --out run", router.url));
    ran.exits(0).says("has 3 workers").says("--metrics-url").says(&urls[2]);
    let step = &sandbox.json("run/run.json")["steps"][0];
    let groups = step["by_replica"].as_array().unwrap();
    assert!(
        groups.len() == 3
            && groups
                .iter()
                .all(|own| own["requests"]["ok"] == 3 && urls.iter().any(|url| own["name"] == *url))
    );
    let [cost, rate] =
        ["cost_per_million_output_tokens", "output_tokens_per_s"].map(|key| step[key].as_f64().unwrap());
    assert!((cost * rate - 1000.0).abs() < 1e-6, "{step}");
    assert!(workers.iter().all(|worker| worker.heads().is_empty()));
    assert!(router.load().iter().all(|request| request.body["nvext"].is_null()));
}

#[test]
fn a_server_that_looks_like_dynamo_and_refuses_its_extras_gets_none() {
    let strict = Mock::start(|request, wire| {
        if request.body["nvext"].is_null() { wire.answer(request) } else { wire.refuse(400, "unknown field") }
    })
    .with_page("/health", json!({"instances": []}));
    let run = Sandbox::new().measure(&format!("sweep --url {} -c 1 -n 4", strict.url));
    assert_eq!(run["steps"][0]["requests"]["ok"], 4);
}

#[test]
fn metrics_url_repeats_for_each_workers_page() {
    let engines = [(); 2].map(|()| Engine::start("--model builtin:simulated --sim-step-ms 1"));
    let [first, second] = engines.each_ref().map(|engine| format!("{}/metrics", engine.url));
    let sweep =
        format!("sweep --url {} -n 2 --output-tokens 4 --metrics-url {first} --metrics-url", engines[0].url);
    let run = Sandbox::new().measure(&format!("{sweep} {second}"));
    assert_eq!(run["plan"]["targets"][0]["metrics_url"], format!("{first}, {second}"));
    Sandbox::new().run(&format!("{sweep} none")).exits(2).says("not both");
}

//! Several `--url`s.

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

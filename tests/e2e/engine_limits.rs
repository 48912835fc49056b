//! The engine as a process: with few descriptors, and with drafts.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::{Engine, Sandbox};

#[test]
fn idle_connections_beyond_the_descriptor_limit_block_nobody() {
    // The timeout is too long to be what makes room.
    let engine = Engine::start_after("ulimit -n 128;", "--model builtin:simulated --client-timeout 3600");
    let address = engine.url.trim_start_matches("http://");
    let _idle: Vec<_> = (0..300).map(|_| TcpStream::connect(address).unwrap()).collect();
    let load = "--concurrency 4 --requests 8 --input-tokens 8 --output-tokens 4 --timeout 60s";
    let run = Sandbox::new().measure(&format!("sweep --url {} {load}", engine.url));
    assert_eq!(run["steps"][0]["requests"]["ok"], 8);
}

#[test]
fn the_acceptance_figures_are_the_engines_own_counts() {
    // This model repeats itself, which drafts can guess.
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../ref-engine/fixtures/qwen3");
    let (engine, sandbox) =
        (Engine::start(&format!("--model {model} --speculate ngram --threads 1")), Sandbox::new());
    let counts = || {
        let (mut socket, mut page) =
            (TcpStream::connect(engine.url.trim_start_matches("http://")).unwrap(), String::new());
        socket
            .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
            .and_then(|()| socket.read_to_string(&mut page))
            .unwrap();
        let lines = page.lines().filter(|line| line.starts_with("llmbench:spec_decode"));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect::<Vec<f64>>()
    };
    let run = sandbox
        .measure(&format!("sweep --url {} -c 2 -n 30 --input-tokens 40 --output-tokens 200", engine.url));
    let [drafts, drafted, accepted] = counts()[..] else { panic!("no counters") };
    let figure = |name: &str| run["steps"][0]["server"]["speculation"][name].as_f64().unwrap();
    // The preflight's few tokens are in the engine's counts too.
    let pairs = [
        (figure("acceptance_rate"), accepted / drafted),
        (figure("acceptance_length"), 1.0 + accepted / drafts),
    ];
    assert!(pairs.iter().all(|(ours, own)| (ours / own - 1.0).abs() < 0.05), "{pairs:?}");
}

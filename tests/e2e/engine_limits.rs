//! The engine as a process with few descriptors.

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

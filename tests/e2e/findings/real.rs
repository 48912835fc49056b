//! `diagnose` against software that llmbench's authors did not write.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};

use serde_json::Value;

use super::{assert_outcome, finding};
use crate::real::server::RealServer;
use crate::support::{Engine, Sandbox, wait_until};

fn llama_cpp(cache: &str) -> Value {
    let server = RealServer::llama_cpp(&format!("-c 8192 -np 4 --cache-ram 0 -fa off {cache}"));
    Sandbox::new().measure(&format!("diagnose --url {} --api llamacpp --only slot-pollution", server.url))
}

#[test]
#[ignore = "needs llama.cpp"]
fn llama_cpp_with_a_unified_cache_pollutes_its_slots() {
    assert_outcome(&llama_cpp("-kvu"), "slot-pollution", "found");
}

#[test]
#[ignore = "needs llama.cpp"]
fn llama_cpp_with_a_cache_for_each_slot_does_not() {
    assert_outcome(&llama_cpp("-no-kvu"), "slot-pollution", "passed");
}

#[test]
#[ignore = "needs Ollama"]
fn ollama_serves_one_at_a_time_and_cuts_prompts() {
    let server = RealServer::ollama();
    let run =
        Sandbox::new().measure(&format!("diagnose --url {} --only queueing,truncated-prompt", server.url));
    assert_eq!(finding(&run, "queueing")["evidence"]["admitted"], 1);
    assert!(finding(&run, "truncated-prompt")["evidence"]["counted_tokens"].as_u64().unwrap() <= 4096);
}

struct Nginx(Child);

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn behind_nginx(directives: &str) -> Value {
    let (sandbox, engine) = (Sandbox::new(), Engine::start("--model builtin:simulated"));
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let folders =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    let configuration = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
         http {{
           access_log off; {}
           server {{ listen {address}; location / {{ proxy_pass {}; proxy_http_version 1.1; {directives} }} }}
         }}",
        folders.join(" "),
        engine.url
    );
    sandbox.write("nginx.conf", configuration);
    let mut command = Command::new("nginx");
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(sandbox.path(""));
    let _nginx = Nginx(command.spawn().expect("nginx is not installed"));
    wait_until("nginx listens", || TcpStream::connect(address).is_ok());
    sandbox.measure(&format!("diagnose --url {address} --only buffered-stream"))
}

#[test]
#[ignore = "needs nginx"]
fn nginx_with_gzip_and_buffering_holds_the_stream() {
    let run = behind_nginx("proxy_buffering on; gzip on; gzip_types text/event-stream;");
    assert_outcome(&run, "buffered-stream", "found");
}

#[test]
#[ignore = "needs nginx"]
fn nginx_without_them_does_not() {
    assert_outcome(&behind_nginx("proxy_buffering off;"), "buffered-stream", "passed");
}

/// Saved from vLLM 0.35, with a stand-in for the card, at 2.9 requests a second. It holds 3.7.
#[test]
fn a_vllm_whose_batch_is_still_filling_is_not_overloaded() {
    let run = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/samples/vllm-filling-its-batch");
    let report = Sandbox::new().run(&format!("report '{run}'"));
    report.exits(0).says("16/41");
    assert!(!report.stdout.contains("overloaded"), "{}", report.stdout);
}

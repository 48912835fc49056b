//! `diagnose` through a real nginx, in front of the reference engine.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};

use serde_json::Value;

use super::{assert_outcome, finding, warnings};
use crate::support::{Engine, Sandbox, wait_until};

struct Nginx(Child);

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// One engine for each of `engines`' flags, taken in turn.
fn behind_nginx(engines: &[&str], directives: &str, flags: &str) -> Value {
    let start = |flags: &&str| Engine::start(&format!("--model builtin:simulated {flags}"));
    let (sandbox, engines) = (Sandbox::new(), engines.iter().map(start).collect::<Vec<_>>());
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let folders =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    let servers: String =
        engines.iter().map(|engine| engine.url.replace("http://", "server ") + ";").collect();
    // Pages other than the API's go to the first engine, so that they do not take turns from the requests.
    let configuration = format!(
        "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 4096; }}
         http {{
           access_log off; proxy_http_version 1.1; proxy_buffering off; client_max_body_size 16m; {}
           limit_req_zone $binary_remote_addr zone=five:1m rate=5r/s;
           upstream engines {{ {servers} }}
           server {{
             listen {address} backlog=4096;
             location / {{ proxy_pass {}; }}
             location /v1/chat/ {{ proxy_pass http://engines; {directives} }}
           }}
         }}",
        folders.join(" "),
        engines[0].url
    );
    sandbox.write("nginx.conf", configuration);
    let mut command = Command::new("nginx");
    command.args(["-e", "error.log", "-c", "nginx.conf", "-p"]).arg(sandbox.path(""));
    let _nginx = Nginx(command.spawn().expect("nginx is not installed"));
    wait_until("nginx listens", || TcpStream::connect(address).is_ok());
    sandbox.measure(&format!("diagnose --url {address} {flags}"))
}

/// Enough slots that they lie past the knee.
const ROOMY: &str = "--slots 512 --sim-step-ms 20";

#[test]
#[ignore = "needs nginx"]
fn gzip_and_buffering_hold_the_stream() {
    let directives = "proxy_buffering on; gzip on; gzip_types text/event-stream;";
    assert_outcome(&behind_nginx(&[""], directives, "--only buffered-stream"), "buffered-stream", "found");
}

#[test]
#[ignore = "needs nginx"]
fn without_them_it_flows() {
    assert_outcome(&behind_nginx(&[""], "", "--only buffered-stream"), "buffered-stream", "passed");
}

#[test]
#[ignore = "needs nginx"]
fn limit_req_is_a_rate_limit_though_it_answers_503() {
    let run = behind_nginx(&[ROOMY], "limit_req zone=five burst=10 nodelay;", "");
    assert_eq!(warnings(&run), ["rate-limited"], "{:#}", run["findings"]);
    let rate = finding(&run, "rate-limited")["evidence"]["passing_per_s"].as_f64().unwrap();
    assert!((4.5..5.5).contains(&rate), "{rate}");
}

#[test]
#[ignore = "needs nginx"]
fn a_read_timeout_cuts_what_is_silent_for_that_long() {
    let run = behind_nginx(&[ROOMY], "proxy_read_timeout 5s;", "");
    assert_eq!(warnings(&run), ["stream-cut"], "{:#}", run["findings"]);
    assert_eq!(finding(&run, "stream-cut")["evidence"]["after_s"].as_f64().unwrap().round(), 5.0);
}

/// Taking turns is also blind to the caches.
#[test]
#[ignore = "needs nginx"]
fn round_robin_over_a_fast_and_a_slow_engine() {
    let run = behind_nginx(&[ROOMY, "--slots 512 --sim-step-ms 50"], "", "");
    let mut codes = warnings(&run);
    codes.sort_unstable();
    assert_eq!(codes, ["cache-blind-routing", "uneven-replicas"], "{:#}", run["findings"]);
}

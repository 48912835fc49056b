//! GPU readings coming in, metrics going out, and servers that take turns.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::Value;

use crate::support::{BINARY, Engine, Ran, Sandbox};

const SIMULATED: &str = "--model builtin:simulated --sim-step-ms 2";
const WORKLOAD: &str = "--concurrency 2 --input-tokens 40 --output-tokens 10";

/// Two cards of 250 W and 50 W, of which the first is at its power cap. The driver reserves 1 GiB of the 30 in use.
const NVML: &str = r#"
#include <time.h>
typedef unsigned long long u64;
static unsigned watts[] = {250, 50};
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned **card) { *card = watts + index; return 0; }
int nvmlDeviceGetPowerUsage(unsigned *card, unsigned *mw) { *mw = *card * 1000; return 0; }
int nvmlDeviceGetTotalEnergyConsumption(unsigned *card, u64 *mj) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *mj = *card * (now.tv_sec * 1000ULL + now.tv_nsec / 1000000);
    return 0;
}
struct memory { u64 total, free, used; };
int nvmlDeviceGetMemoryInfo(unsigned *card, struct memory *m) { *m = (struct memory){80ULL << 30, 50ULL << 30, 30ULL << 30}; return 0; }
struct memory_v2 { unsigned version; u64 total, reserved, free, used; };
int nvmlDeviceGetMemoryInfo_v2(unsigned *card, struct memory_v2 *m) {
    if (m->version != (sizeof *m | 2 << 24)) return 25;
    *m = (struct memory_v2){m->version, 80ULL << 30, 1ULL << 30, 50ULL << 30, 29ULL << 30};
    return 0;
}
struct rates { unsigned gpu, memory; };
int nvmlDeviceGetUtilizationRates(unsigned *card, struct rates *r) { *r = (struct rates){90, 20}; return 0; }
int nvmlDeviceGetTemperature(unsigned *card, unsigned sensor, unsigned *celsius) { return 3; }
int nvmlDeviceGetCurrentClocksThrottleReasons(unsigned *card, u64 *reasons) { *reasons = card == watts ? 4 : 1; return 0; }
"#;

/// Answers each request with what `answer` makes of its head and body.
fn page(answer: impl Fn(&str, Vec<u8>) -> String + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten().map(BufReader::new) {
            let lines = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head = lines.collect::<Vec<_>>().join("\n");
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut body = vec![0; length.unwrap_or(0)];
            let _ = stream.read_exact(&mut body);
            let text = answer(&head, body);
            let reply = format!(
                "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{text}",
                text.len()
            );
            let _ = stream.get_mut().write_all(reply.as_bytes());
        }
    });
    address
}

#[test]
fn nvml_is_loaded_when_asked_for_and_gives_joules_a_token() {
    let (sandbox, engine) = (Sandbox::new(), Engine::start(SIMULATED));
    sandbox.write("nvml.c", NVML);
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o", "libnvidia-ml.so.1", "nvml.c"]).current_dir(sandbox.path(""));
    assert!(compiler.status().unwrap().success());
    let run = |flags: &str| -> Ran {
        let line = format!("sweep --url {} {WORKLOAD} --duration 4s --gpu-metrics nvml {flags}", engine.url);
        sandbox.command(&line).env("LD_LIBRARY_PATH", sandbox.path("")).output().unwrap().into()
    };
    run("--gpus 5").exits(2).says("no card 5, only 0, 1");
    run("--gpus 0 --out run").exits(0).says("J/token");
    let step = &sandbox.json("run/run.json")["steps"][0];
    let true_joules = 250.0 / step["output_tokens_per_s"].as_f64().unwrap();
    assert!((step["joules_per_output_token"].as_f64().unwrap() / true_joules - 1.0).abs() < 0.05, "{step}");
    let gpu =
        ["max_memory_used_mib", "throttled_share", "max_temperature_c"].map(|key| step["gpu"][key].as_f64());
    assert_eq!(gpu, [Some(29696.0), Some(1.0), None]);
    assert!(sandbox.read("run/report.html").contains("GPU power"));
    let anew: Value = serde_json::from_str(&sandbox.run("report run --format json").exits(0).stdout).unwrap();
    assert_eq!(anew, sandbox.json("run/run.json"));
}

#[test]
fn an_exporter_that_refreshes_every_half_minute_gives_no_joules() {
    let (sandbox, engine, began) = (Sandbox::new(), Engine::start(SIMULATED), Instant::now());
    let exporter = page(move |_, _| {
        let energy = began.elapsed().as_secs() / 30 * 9_000_000;
        format!(
            "DCGM_FI_DEV_POWER_USAGE{{gpu=\"0\"}} 300\nDCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{{gpu=\"0\"}} {energy}\n"
        )
    });
    let sweep = format!("sweep --url {} {WORKLOAD} --duration 3s --gpu-metrics", engine.url);
    sandbox.run(&format!("{sweep} {exporter} --out run")).exits(0).says("joules a token are withheld");
    assert_eq!(sandbox.json("run/run.json")["steps"][0]["joules_per_output_token"], Value::Null);
    assert!(sandbox.lines("run/timeline.jsonl").iter().any(|line| line["power_w"] == 300.0));
    sandbox.run(&format!("{sweep} {}", engine.url)).exits(3).says("reports no card");
}

#[test]
fn otlp_gets_every_request_and_the_key_for_it_reaches_no_output() {
    let (sandbox, engine, exports) =
        (Sandbox::new(), Engine::start(SIMULATED), Arc::new(Mutex::new(Vec::new())));
    let kept = exports.clone();
    let receiver = page(move |head, body| {
        kept.lock().unwrap().push((head.to_owned(), body));
        "{}".into()
    });
    let mut sweep = sandbox
        .command(&format!("sweep --url {} {WORKLOAD} --requests 12 --otlp {receiver} --out run", engine.url));
    let ran: Ran =
        sweep.env("OTEL_EXPORTER_OTLP_HEADERS", "api-key=open%20sesame-123").output().unwrap().into();
    assert!(!(sandbox.read("run/run.json") + &ran.exits(0).stderr).contains("sesame"));
    let (head, body) = exports.lock().unwrap().pop().unwrap();
    assert!(head.starts_with("POST /v1/metrics ") && head.contains("api-key: open sesame-123"), "{head}");
    let body: Value = serde_json::from_slice(&body).unwrap();
    let metrics = body["resourceMetrics"][0]["scopeMetrics"][0]["metrics"].as_array().unwrap();
    let counts: Vec<&Value> =
        metrics.iter().map(|metric| &metric["histogram"]["dataPoints"][0]["count"]).collect();
    assert_eq!(counts, [12, 12, 108, 12]);
}

#[test]
fn a_receiver_that_never_answers_costs_no_request() {
    let (sandbox, engine, silent) =
        (Sandbox::new(), Engine::start(SIMULATED), TcpListener::bind("127.0.0.1:0").unwrap());
    let otlp = silent.local_addr().unwrap();
    let ran = sandbox.run(&format!("sweep --url {} {WORKLOAD} --requests 12 --otlp {otlp}", engine.url));
    ran.exits(0).says("12/12 ok").says("is dropped");
}

#[test]
fn each_server_of_a_scenario_lives_only_for_its_turn() {
    let sandbox = Sandbox::new();
    // As on one GPU, a server cannot start while another is up.
    let script = format!(
        "kill -0 $(cat pid) && exit 9\necho $$ >pid\necho $1 >>starts\nexec '{BINARY}' serve {SIMULATED} --slots $1 --port $2"
    );
    sandbox.write("server.sh", script);
    let step = |slots: u32| format!("[[steps]]\nserve = 'exec sh server.sh {slots} {{port}}'\n");
    sandbox.write(
        "both.toml",
        format!("concurrency = [1, 2]\nrequests = 4\noutput-tokens = 4\n{}{}", step(1), step(2)),
    );
    let run = sandbox.measure("run both.toml --repeats 2");
    assert_eq!(sandbox.read("starts"), "1\n2\n1\n2\n");
    assert_eq!(
        (run["plan"]["targets"].as_array().unwrap().len(), run["steps"].as_array().unwrap().len()),
        (2, 8)
    );
    assert!(run["steps"].as_array().unwrap().iter().all(|step| step["requests"]["ok"] == 4));
}

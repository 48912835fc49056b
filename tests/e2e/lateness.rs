//! A stall of llmbench is not held against the server. The stall is a SIGSTOP, which a busy machine only lengthens.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::mock::Mock;
use crate::support::{Sandbox, wait_until};

/// Stops the client for `stall` after its first request. The server answers that, with one token, during the stall.
fn stalled(flags: &str, tls: bool, stall: Duration) -> Sandbox {
    let [stopped, answered] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let mock = Mock::after_probes({
        let (stopped, answered) = (stopped.clone(), answered.clone());
        move |request, wire| {
            wait_until("the client is stopped", || stopped.load(Ordering::SeqCst));
            wire.answer(request);
            answered.store(true, Ordering::SeqCst);
        }
    });
    let url = if tls { crate::network::behind_tls(&mock.url, true).0 } else { mock.url.clone() };
    let sandbox = Sandbox::new();
    let client = sandbox.start(&format!("sweep --url {url} --insecure --output-tokens 1 {flags} --out run"));
    wait_until("a request arrives", || !mock.load().is_empty());
    client.signal(Signal::STOP);
    // Lets the signal reach every thread.
    std::thread::sleep(Duration::from_millis(100));
    stopped.store(true, Ordering::SeqCst);
    wait_until("it is answered", || answered.load(Ordering::SeqCst));
    std::thread::sleep(stall);
    client.signal(Signal::CONT);
    client.finish();
    sandbox
}

fn micros(time: &Value) -> u64 {
    time.as_u64().unwrap()
}

#[cfg(target_os = "linux")]
#[test]
fn a_read_has_the_time_of_its_arrival_and_the_users_lost_time_is_in_no_latency() {
    for tls in [false, true] {
        let records = stalled("-c 1 -n 2", tls, Duration::from_secs(1)).lines("run/requests.jsonl");
        let (ended, late) = (micros(&records[0]["end_us"]), micros(&records[0]["noticed_late_us"]));
        assert_eq!(
            (&records[0]["kernel_stamped"], micros(&records[1]["planned_us"])),
            (&json!(true), ended + late)
        );
        assert!(late > 500_000, "{records:?}");
    }
}

#[test]
fn chunks_that_share_a_read_have_no_times_of_their_own() {
    let sandbox = Sandbox::new();
    sandbox.measure(&format!("sweep --url {} -n 1 --output-tokens 3", Mock::healthy().url));
    assert_eq!(sandbox.lines("run/requests.jsonl")[0].get("kernel_stamped"), None);
}

#[test]
fn a_timeout_that_passes_during_a_stall_fails_nothing() {
    let run = stalled("-n 1 --timeout 3s", false, Duration::from_millis(3100)).json("run/run.json");
    assert_eq!((&run["steps"][0]["requests"]["ok"], &run["steps"][0]["errors"]), (&json!(1), &json!({})));
}

#[test]
fn a_step_whose_deadline_passes_during_a_stall_ends_where_the_stall_began() {
    let sandbox = stalled("--rate 2/s --arrivals constant --duration 4s", false, Duration::from_secs(4));
    let end = sandbox.lines("run/timeline.jsonl").into_iter().find(|line| line["kind"] == "end").unwrap();
    let measured = micros(&end["cut_at_us"]) - micros(&end["began_us"]);
    assert_eq!(measured + micros(&end["lost_to_stall_us"]), 4_000_000);
    assert!(micros(&end["unsent"]) <= 1, "{end}");
    for record in sandbox.lines("run/requests.jsonl") {
        assert!(micros(&record["end_us"]) <= micros(&end["cut_at_us"]), "{record}");
    }
}

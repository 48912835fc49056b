//! Faults that only real sockets and processes can show.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::support::mock::Mock;
use crate::support::{Ran, Sandbox, wait_until};

/// Answers only once `streams` requests are open at the same time.
fn needing_at_once(streams: usize) -> Mock {
    let all_here = Barrier::new(streams);
    Mock::after_probes(move |request, wire| {
        all_here.wait();
        wire.answer(request);
    })
}

#[test]
fn a21_no_pool_caps_the_concurrency() {
    for start in ["", "--burst"] {
        let run = Sandbox::new().measure(&format!(
            "sweep --url {} -c 256 -n 256 --timeout 60s {start}",
            needing_at_once(256).url
        ));
        assert_eq!(
            (&run["steps"][0]["requests"]["ok"], &run["steps"][0]["peak_in_flight"]),
            (&json!(256), &json!(256))
        );
        assert_eq!(run["steps"][0]["connections"]["new"], 0, "connecting is off the timed path");
    }
}

#[test]
fn a22_the_limit_on_open_files_is_raised_or_the_run_refused() {
    let (sandbox, mock) = (Sandbox::new(), needing_at_once(200));
    let sweep = |limit| {
        Ran::from(
            sandbox
                .command_after(limit, &format!("sweep --url {} -c 200 -n 200 --timeout 60s", mock.url))
                .output()
                .unwrap(),
        )
    };
    sweep("ulimit -n 100;").exits(2).says("ulimit -Hn");
    assert!(mock.load().is_empty());
    sweep("ulimit -Sn 100;").exits(0).says("200/200");
}

#[test]
fn a23_a_client_that_was_held_up_says_so() {
    let (asked, frozen) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
    let mock = Mock::after_probes({
        let (asked, frozen) = (asked.clone(), frozen.clone());
        move |request, wire| {
            asked.store(true, Ordering::SeqCst);
            wait_until("the client is stopped", || frozen.load(Ordering::SeqCst));
            wire.begin_stream();
            wire.words(1);
            // One read takes both parts, with the time of the second, so the first token seems this much later.
            std::thread::sleep(Duration::from_millis(100));
            wire.words(request.output_tokens() - 1);
            wire.end_stream();
        }
    });
    let sandbox = Sandbox::new();
    let client = sandbox.start(&format!("sweep --url {} -n 2 --out run", mock.url));
    wait_until("the request arrives", || asked.load(Ordering::SeqCst));
    client.signal(Signal::STOP);
    frozen.store(true, Ordering::SeqCst);
    // The answer piles up meanwhile; a busy machine can only make this longer.
    std::thread::sleep(Duration::from_millis(600));
    client.signal(Signal::CONT);
    client.finish().exits(0).says("warning[client-limited]");
    assert!(
        sandbox.json("run/run.json")["steps"][0]["client"]["voided"]
            .as_array()
            .unwrap()
            .contains(&json!("ttft"))
    );
}

#[test]
fn a26_connections_are_reused_unless_asked_otherwise() {
    for (flag, expected) in [("", true), ("--new-connections", false)] {
        let mock = Mock::healthy();
        Sandbox::new().measure(&format!("sweep --url {} -n 20 {flag}", mock.url));
        assert_eq!(mock.load().iter().any(|request| request.on_connection > 0), expected);
    }
}

#[test]
fn a26_an_idle_connection_that_was_closed_under_a_request_is_counted_apart() {
    let mock =
        Mock::after_probes(
            |request, wire| if request.on_connection > 0 { wire.close() } else { wire.answer(request) },
        );
    let run =
        Sandbox::new().measure(&format!("sweep --url {} --rate 2/s --arrivals constant -n 4", mock.url));
    let step = &run["steps"][0];
    assert_eq!(
        (&step["requests"]["ok"], &step["connections"]["resent"]),
        (&json!(4), &json!(mock.load().len() - 4))
    );
    assert!(mock.load().len() > 4);
}

#[test]
fn a26_a_server_that_closes_after_every_answer_causes_no_failure() {
    let mock = Mock::start(|request, wire| {
        wire.answer(request);
        wire.close();
    });
    let run = Sandbox::new().measure(&format!("sweep --url {} -c 2 -n 40", mock.url));
    assert_eq!((&run["steps"][0]["requests"]["ok"], mock.load().len()), (&json!(40), 40));
}

#[test]
fn each_fault_is_counted_under_its_name_and_nothing_is_retried() {
    let mock = Mock::after_probes(|request, wire| match request.number {
        2 => wire.refuse(429, "slow down"),
        3 => wire.refuse(503, "no \x1b[31mroom"),
        4 => wire.close(),
        5..=8 => {
            wire.begin_stream();
            wire.words(3);
            match request.number {
                5 => wire.close(),
                6 => wire.hang(),
                7 => drop(wire.chunk("data: {\"error\":\"engine died\"}\n\n")),
                _ => while wire.chunk(&"x".repeat(1 << 16)) {},
            }
        }
        9 => {
            wire.begin_stream();
            wire.end_stream();
        }
        _ => wire.answer(request),
    });
    let sandbox = Sandbox::new();
    let ran =
        sandbox.run(&format!("sweep --url {} -n 9 --idle-timeout 2s --new-connections --out run", mock.url));
    ran.exits(0).says("1 failed with stream_error: engine died").says("limit of 8 MiB");
    assert!(!ran.stdout.contains('\x1b'));
    let expected = json!({"http_429": 1, "http_503": 1, "reset": 1, "truncated": 1, "stall": 1, "stream_error": 1, "too_large": 1, "empty": 1});
    assert_eq!((&sandbox.json("run/run.json")["steps"][0]["errors"], mock.load().len()), (&expected, 9));
}

#[test]
fn a28_a_run_without_a_success_exits_3() {
    let (sandbox, mock) = (Sandbox::new(), Mock::after_probes(|_, wire| wire.refuse(500, "broken")));
    sandbox
        .run(&format!("sweep --url {} -c 3 -n 10 --out run", mock.url))
        .exits(3)
        .says("no request succeeded")
        .says("broken");
    assert_eq!((mock.load().len(), &sandbox.json("run/run.json")["steps"][0]["ttft_ms"]), (10, &json!(null)));
}

#[test]
fn a_url_where_nothing_listens_exits_3_and_leaves_no_folder() {
    // Bound but not listening, so that no other process can take the port meanwhile.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let sandbox = Sandbox::new();
    sandbox
        .run(&format!("sweep --url {}", socket.local_addr().unwrap()))
        .exits(3)
        .says("refused")
        .says("--wait");
    assert!(!sandbox.path("runs").exists());
}

#[test]
fn retry_after_is_read_from_the_reply() {
    let mock = Mock::after_probes(|request, wire| match request.number {
        2 => drop(wire.send("HTTP/1.1 429 X\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n")),
        _ => wire.answer(request),
    });
    let sandbox = Sandbox::new();
    sandbox.measure(&format!("sweep --url {} -c 1 -n 2", mock.url));
    let records = sandbox.lines("run/requests.jsonl");
    let time = |record: usize, key: &str| records[record][key].as_u64().unwrap();
    assert_eq!((time(0, "backoff_us"), time(1, "planned_us") - time(0, "end_us")), (1_000_000, 1_000_000));
    assert!(time(1, "start_us") >= time(1, "planned_us") && records[1].get("backoff_us").is_none());
}

#[test]
fn a_body_that_stays_open_after_its_end_marker_is_not_waited_for() {
    let mock = Mock::start(|request, wire| {
        wire.begin_stream();
        wire.words(request.output_tokens());
        wire.chunk("data: [DONE]\n\n");
        wire.hang();
    });
    let sandbox = Sandbox::new();
    let run = sandbox.measure(&format!("sweep --url {} -c 1 -n 4", mock.url));
    assert_eq!(
        (&run["steps"][0]["requests"]["ok"], &run["steps"][0]["connections"]["new"]),
        (&json!(4), &json!(0))
    );
    let records = sandbox.lines("run/requests.jsonl");
    for pair in records.windows(2) {
        let seen_to_end =
            pair[0]["end_us"].as_u64().unwrap() + pair[0]["noticed_late_us"].as_u64().unwrap_or(0);
        assert_eq!(pair[1]["planned_us"], seen_to_end);
    }
}

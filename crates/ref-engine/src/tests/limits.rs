//! Clients that are slow, silent or too many cannot hold the server's memory or its connections.

use std::io::Read;

use serde_json::json;

use super::client::{Reply, Served};

const COMPLETIONS: &str = "/v1/completions";

fn head(body_bytes: usize) -> String {
    format!("POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {body_bytes}\r\n\r\n")
}

#[test]
fn waiting_for_a_client_ends_but_a_long_answer_does_not() {
    let engine = Served::simulated("--client-timeout 1 --sim-step-ms 100");
    let long = engine.send("POST", COMPLETIONS, json!({"prompt": "a", "max_tokens": 30, "ignore_eos": true}));
    let beginnings = [
        String::new(),
        "POST /v1/comp".into(),
        "GET /health HTTP/1.1\r\nHost: test\r\n\r\n".into(),
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(),
        head(100) + "{",
    ];
    let replies = beginnings.map(|text| engine.begin(&text)).map(|mut connection| {
        let mut reply = Vec::new();
        connection.read_to_end(&mut reply).expect("the server should have closed it");
        String::from_utf8_lossy(&reply).into_owned()
    });
    assert!(replies[2].starts_with("HTTP/1.1 200") && replies[4].starts_with("HTTP/1.1 408"), "{replies:?}");
    assert_eq!(Reply::read(long).json()["usage"]["completion_tokens"], 30);
}

#[test]
fn stuck_uploads_hold_up_large_bodies_until_they_go_and_small_ones_never() {
    let engine = Served::simulated("--client-timeout 600");
    // More than the system buffers, so that the server has begun to read when the write returns.
    let stuck = [(); 8].map(|()| engine.begin(&(head(8 << 20) + &" ".repeat(7 << 20))));
    let request = json!({"prompt": "a", "max_tokens": 1}).to_string();
    let mut large = engine.send("POST", COMPLETIONS, request.clone() + &" ".repeat(70_000));
    assert_eq!(engine.post(COMPLETIONS, &request).status, 200);
    large.set_nonblocking(true).unwrap();
    assert!(large.read(&mut [0]).is_err(), "it was answered beyond the limit");
    large.set_nonblocking(false).unwrap();
    drop(stuck);
    assert_eq!(Reply::read(large).status, 200);
}

#[test]
fn a_body_of_countless_small_values_and_endless_headers_are_refused() {
    let engine = Served::simulated("--ctx 1000");
    let reply = engine.post(COMPLETIONS, format!(r#"{{"prompt": [{}1]}}"#, "1,".repeat(200_000)));
    assert!(reply.status == 413 && reply.writes[0].contains("101000 JSON values"), "{:?}", reply.writes);
    let padded = json!({"prompt": "a", "max_tokens": 1, "user": "1,".repeat(200_000)});
    assert_eq!(engine.post(COMPLETIONS, padded).status, 200);
    let endless = format!("GET /health HTTP/1.1\r\nCookie: {}", "a".repeat(64 << 10));
    assert_eq!(Reply::read(engine.begin(&endless[..64 << 10])).status, 431);
}

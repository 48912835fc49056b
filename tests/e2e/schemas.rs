//! Checking replies against a recursive schema holds nothing up.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::mock::Mock;
use crate::support::{Sandbox, wait_until};

/// Writes the schema of an expression with these operators, and starts a server that answers one of depth 12.
fn serve(sandbox: &Sandbox, signs: [&str; 4], leaf: Value) -> Mock {
    let node = json!({"$ref": "#"});
    let operator =
        |sign| json!({"type": "object", "properties": {"left": node, "right": node, "op": {"const": sign}}});
    let branches: Vec<Value> = signs.map(operator).into_iter().chain([json!({"type": "number"})]).collect();
    sandbox.write("schema.json", json!({"anyOf": branches}).to_string());
    let answer = (0..12).fold(leaf, |left, _| json!({"left": left, "right": 1, "op": "/"})).to_string();
    Mock::after_probes(move |_, wire| {
        wire.begin_stream();
        wire.chunk(&format!("data: {}\n\n", json!({"choices": [{"delta": {"content": answer}}]})));
        wire.end_stream();
    })
}

#[test]
fn a_deep_reply_is_valid() {
    let sandbox = Sandbox::new();
    let mock = serve(&sandbox, ["+", "-", "*", "/"], json!(1));
    let run = sandbox
        .measure(&format!("sweep --url {} --json-schema schema.json -n 20 --output-tokens 99", mock.url));
    assert_eq!([&run["steps"][0]["valid_share"], &run["steps"][0]["judged"]], [1.0, 20.0]);
}

#[test]
fn replies_that_cannot_be_checked_hold_up_neither_a_signal_nor_their_records() {
    let sandbox = Sandbox::new();
    let mock = serve(&sandbox, ["/"; 4], json!("one"));
    let running = sandbox.start(&format!(
        "sweep --url {} --json-schema schema.json -c 1 --duration 10min --output-tokens 99 --out run",
        mock.url
    ));
    wait_until("replies have come", || mock.load().len() > 30);
    running.signal(Signal::TERM);
    running.finish().exits(130).says("could not be checked");
    assert!(sandbox.lines("run/requests.jsonl").len() >= mock.load().len());
}

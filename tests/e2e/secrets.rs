//! However a key is given and however it is echoed, no file of the run folder and no output holds it.

use base64::Engine;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use crate::support::Sandbox;
use crate::support::mock::Mock;

/// Every spelling but base64 keeps `hush` as it is.
const KEY: &str = "hush/1+hush<2>hush";
const LOAD: &str = "-n 4 --input-tokens 1 --output-tokens 2";

#[track_caller]
fn assert_nowhere(sandbox: &Sandbox, line: &str, parts: &[&str]) {
    let mut texts = Vec::new();
    let reports = ["markdown", "csv", "junit", "vllm"].map(|format| format!("report run --format {format}"));
    for line in [format!("{line} --out run")].iter().chain(&reports) {
        let ran = sandbox.run(line);
        ran.exits(0);
        texts.extend([ran.stdout, ran.stderr]);
    }
    let files = std::fs::read_dir(sandbox.path("run")).unwrap();
    texts.extend(
        files.map(|file| String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap()).into_owned()),
    );
    for line in texts.iter().flat_map(|text| text.lines()) {
        assert!(parts.iter().all(|part| !line.contains(part)), "{line}");
    }
}

#[test]
fn a_key_under_any_name_and_in_any_echo_is_saved_nowhere() {
    let basic = base64::engine::general_purpose::STANDARD.encode(format!("me:{KEY}"));
    let echo = format!(
        "bad {} {} {} {basic} hush-list hush-object",
        KEY.replace('/', "\\/").replace('<', "\\u003c"),
        utf8_percent_encode(KEY, NON_ALPHANUMERIC),
        KEY.replace('<', "&lt;").replace('/', "&#x2F;"),
    );
    let mock = Mock::after_probes(move |request, wire| {
        if request.number % 2 == 0 { wire.refuse(400, &echo) } else { wire.answer(request) }
    });
    let body = json!({
        "api_keys": ["hush-list"], "credentials": {"value": "hush-object"}, "user": KEY,
        "stop_token": "</s>", "prompt_cache_key": "tenant-1",
    });
    let sandbox = Sandbox::new();
    let flags = format!("--api-key '{KEY}' --label 'with {KEY}' --model '{KEY}' --extra-body '{body}'");
    assert_nowhere(&sandbox, &format!("sweep --url {} {LOAD} {flags}", mock.url), &["hush", &basic[8..20]]);

    let saved = &sandbox.json("run/run.json")["plan"]["targets"][0]["extra_body"];
    assert_eq!([&saved["stop_token"], &saved["prompt_cache_key"]], ["</s>", "tenant-1"]);
    assert!(sandbox.read("run/requests.jsonl").contains("bad [redacted] [redacted] [redacted]"));
    let sent = mock.load().pop().unwrap().body;
    assert_eq!((&sent["api_keys"], &sent["model"]), (&body["api_keys"], &json!(KEY)));
}

#[cfg(feature = "engine")]
#[test]
fn the_keys_of_a_server_command_are_saved_nowhere() {
    let command = format!(
        r#"echo --api-key hush-first hush-second -H 'Authorization: Bearer hush-header' --config '{{"auth": ["hush-json"]}}' && exec '{}' serve --model builtin:simulated --port {{port}}"#,
        crate::support::BINARY
    );
    let line = format!("sweep {LOAD} --serve {}", shlex::try_quote(&command).unwrap());
    assert_nowhere(&Sandbox::new(), &line, &["hush"]);
}

#[test]
fn the_gate_sees_a_changed_cache_key() {
    let (mock, sandbox) = (Mock::healthy(), Sandbox::new());
    for tenant in ["one", "two"] {
        let body = json!({"prompt_cache_key": tenant});
        sandbox
            .run(&format!("sweep --url {} {LOAD} --extra-body '{body}' --out {tenant}", mock.url))
            .exits(0);
    }
    sandbox.run("gate two --baseline one").says("prompt_cache_key is one in");
}

//! However a key is given and however it is echoed, no file of the run folder and no output holds it.

use base64::Engine;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use crate::support::mock::Mock;
use crate::support::{Ran, Sandbox};

/// Every spelling but base64 keeps `hush` as it is.
const KEY: &str = "hush/1+hush<2>hush";
const LOAD: &str = "-n 4 --input-tokens 1 --output-tokens 2";

/// The name and the content of everything below `path`.
fn read_all(path: &std::path::Path, texts: &mut Vec<String>) {
    texts.push(path.display().to_string());
    match std::fs::read_dir(path) {
        Ok(files) => files.for_each(|file| read_all(&file.unwrap().path(), texts)),
        Err(_) => texts.push(String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned()),
    }
}

#[track_caller]
fn assert_nowhere(sandbox: &Sandbox, line: &str, parts: &[&str]) {
    let mut texts = Vec::new();
    let reports = ["markdown", "csv", "junit", "vllm"].map(|format| format!("report run --format {format}"));
    for line in [format!("{line} --out run")].iter().chain(&reports) {
        let ran = sandbox.run(line);
        ran.exits(0);
        texts.extend([ran.stdout, ran.stderr]);
    }
    read_all(&sandbox.path("run"), &mut texts);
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
        r#"DB_PASS=hush GITHUB_PAT=hush_1 X=hush2 echo 'https://h/m?X-Amz-Signature=hush3' --api-key hush-first hush-second -H 'Authorization: Bearer hush-header' --config '{{"auth": ["hush-json"]}}' && exec '{}' serve --model builtin:simulated --port {{port}}"#,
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

#[test]
fn the_start_of_a_key_that_a_server_echoes_is_saved_nowhere() {
    let key = "hush-Tf83kLm29QpXw7Zr4Vb6Nh1Yc5Ud0Ge2";
    let mock = Mock::after_probes(move |request, wire| match request.number % 2 {
        0 => wire.refuse(400, &format!("the key {}... is over its quota", &key[..24])),
        _ => wire.answer(request),
    });
    let line = format!("sweep --url {} {LOAD} --api-key {key}", mock.url);
    assert_nowhere(&Sandbox::new(), &line, &["hush", "Tf83kLm2", "QpXw7Zr4"]);
}

#[test]
fn a_vendors_key_goes_only_to_the_server_in_its_base_url() {
    let (named, other, sandbox) = (Mock::healthy(), Mock::healthy(), Sandbox::new());
    let variables = format!(
        "export OPENAI_API_KEY=hush-openai ANTHROPIC_API_KEY=hush-anthropic OPENAI_BASE_URL={}/v1;",
        named.url
    );
    let run = |line: String| Ran::from(sandbox.command_after(&variables, &line).output().unwrap());
    let (a, b) = (&named.url, &other.url);
    for servers in [format!("{a},{b}"), format!("{b},{a}"), format!("{a} --metrics-url {b}")] {
        run(format!("sweep --url {servers} -c 2 {LOAD}")).exits(0);
    }
    run(format!("sweep --url {b} --api anthropic {LOAD}"));
    assert!(named.heads().iter().all(|head| head.contains("bearer hush-openai\r\n")), "{:#?}", named.heads());
    assert!(other.heads().iter().any(|head| head.starts_with("get /metrics")));
    assert!(other.heads().iter().all(|head| !head.contains("hush")), "{:#?}", other.heads());

    let locked = Mock::start(|_, wire| wire.refuse(401, "no key"));
    run(format!("sweep --url {}", locked.url))
        .exits(3)
        .says("--api-key or LLMBENCH_API_KEY")
        .says("OPENAI_BASE_URL");
}

#[cfg(feature = "engine")]
#[test]
fn a_tuning_saves_no_secret_and_still_tells_its_settings_apart() {
    let sandbox = Sandbox::new();
    let start = format!("exec '{}' serve --model builtin:simulated --port $1", crate::support::BINARY);
    sandbox.write(
        "server.sh",
        format!("echo \"$@ $DB_LOGIN\"; echo $3 >>starts; [ $3 != hush3Kq9 ] && {start}"),
    );
    let tune = |login: &str, values: &str| {
        format!(
            "tune --serve 'DB_LOGIN={login} sh server.sh {{port}} --x {{x}} --dtype {{dtype}} \"https://h/m?sig=hushSig\"' \
             --try x={values} --try dtype=fp8 -c 1 {LOAD} --slo 'e2e.p50<1min' --confirm 0"
        )
    };
    assert_nowhere(&sandbox, &tune("hush4pw", "hush1Xk2,hush2Zq7,hush3Kq9"), &["hush"]);
    let trials = sandbox.json("run/run.json")["tuning"]["trials"].as_array().unwrap().clone();
    let values: std::collections::BTreeSet<_> =
        trials.iter().map(|one| one["setting"]["x"].to_string()).collect();
    assert_eq!((values.len(), &trials[0]["setting"]["dtype"]), (3, &json!("fp8")));
    assert!(trials[2]["note"].as_str().unwrap().contains("--x [redacted] --dtype fp8"), "{}", trials[2]);

    let resume = |login, values| sandbox.run(&format!("{} --out run", tune(login, values)));
    resume("hush5pw", "hush1Xk2,hush2Zq7,hush3Kq9").exits(2).says("the hidden values of --serve");
    resume("hush4pw", "hush1Xk2,hush6Lm4,hush3Kq9").exits(2).says("settings that this grid lacks");
    resume("hush4pw", "hush2Zq7,hush1Xk2,hush3Kq9,7").exits(0).says("2 of 4 settings are done");
    assert_eq!(sandbox.read("starts"), "hush1Xk2\nhush2Zq7\nhush3Kq9\nhush3Kq9\n7\n");
}

#[test]
fn bench_serve_sends_openais_key_anywhere_as_vllm_does_and_says_so() {
    let (mock, sandbox) = (Mock::healthy(), Sandbox::new());
    let line =
        format!("bench serve --base-url {} --backend openai-chat --num-prompts 1 --input-len 9", mock.url);
    let ran = Ran::from(sandbox.command(&line).env("OPENAI_API_KEY", "hush-openai").output().unwrap());
    ran.exits(0).says("OPENAI_API_KEY is sent to the server");
    assert!(mock.load()[0].head.contains("bearer hush-openai\r\n"));
    assert!(!sandbox.run(&line).exits(0).stderr.contains("OPENAI_API_KEY"));
}

#[test]
fn values_to_try_that_are_refused_are_not_quoted() {
    let ran = Sandbox::new().run(r#"tune --serve 's {port} {x}' --try 'x=hush1Xk2,"hush2Zq7'"#);
    assert!(!ran.exits(2).says("no partner").stderr.contains("hush"), "{}", ran.stderr);
}

#[test]
fn an_answer_in_a_broken_reply_is_saved_only_with_save_text() {
    const EVENTS: [&str; 8] = [
        "data: {\"choices\":[{\"delta\":{\"content\":\"hush syntax\"}]}\n\n",
        "data: {\"choices\":\"hush type\"}\n\n",
        "data: hush plain\n\n",
        "hush unframed\n",
        "data: {\"choices\":[{\"delta\":{\"content\":\"hush cut",
        "data: {\"choices\":[{\"delta\":{\"speech\":\"hush unknown\"}}]}\n\ndata: [DONE]\n\n",
        "data: {\"error\":{\"code\":500},\"choices\":[{\"text\":\"hush beside\"}]}\n\n",
        "data: {\"choices\":[{\"text\":\"hush is what I said\"}]}\n\ndata: {\"error\":\"bad call: hush is what I said\"}\n\n",
    ];
    let mock = Mock::after_probes(|request, wire| match request.number % 10 {
        8 => wire.json(500, &json!({"status": "failed", "partial": "hush partial"})),
        9 => wire.answer(request),
        place => {
            wire.begin_stream();
            wire.chunk(EVENTS[place]);
            wire.send("0\r\n\r\n");
        }
    });
    let (sandbox, line) =
        (Sandbox::new(), format!("sweep --url {} -c 10 -n 10 --input-tokens 1 --output-tokens 2", mock.url));
    assert_nowhere(&sandbox, &line, &["hush"]);
    let records = sandbox.read("run/requests.jsonl");
    for cause in [
        "not the JSON of this API (expected",
        "speech: …",
        "code: 500",
        "bad call: [answer]",
        "status: failed",
    ] {
        assert!(records.contains(cause), "{cause} in {records}");
    }
    sandbox.measure(&format!("{line} --save-text"));
    for text in ["hush syntax", "hush type", "hush plain", "hush unframed", "hush unknown"] {
        assert!(sandbox.read("run/requests.jsonl").contains(text), "{text}");
    }
}

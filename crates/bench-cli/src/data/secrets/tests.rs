//! The registry is shared by all tests, so each has secrets of its own.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use serde_json::json;

use super::names::names_a_secret;
use super::registry::REDACTED;
use super::*;

#[test]
fn a_key_is_found_within_a_quoted_command_or_a_setting() {
    for (command, key) in [
        ("ssh host 'vllm serve --api-key nested-one --port {port}'", "nested-one"),
        ("sh -c 'HF_TOKEN=nested-two server'", "nested-two"),
        ("docker run --env=HF_TOKEN=nested-three image", "nested-three"),
    ] {
        register_in_command(command);
        assert!(!redact(command).contains(key), "{}", redact(command));
    }
}

#[test]
fn a_url_without_a_scheme_loses_its_credentials_too() {
    assert_eq!(
        scrub_arguments(["--url", "me:pw@h:1?key=a%2Bb", "--url=h:2"].map(String::from)),
        ["--url", "h:1/", "--url=h:2"]
    );
}

#[test]
fn a_saved_command_line_holds_no_credentials() {
    let line = "--api-key k1 --api-key=k2 --header X-Auth:v -HCookie:c --url http://u:p@h/v1?key=z --seed 7";
    assert_eq!(
        scrub_arguments(line.split(' ').map(str::to_owned)).join(" "),
        "--api-key [redacted] --api-key=[redacted] --header X-Auth: [redacted] -HCookie: [redacted] \
             --url http://h/v1 --seed 7"
    );
}

#[test]
fn keys_inside_a_server_command_are_found() {
    let command = "HF_TOKEN=hf_zq81 vllm serve --api-key 'sk zq82' --max-tokens 81920";
    register_in_command(command);
    assert_eq!(redact(command), "HF_TOKEN=[redacted] vllm serve --api-key '[redacted]' --max-tokens 81920");
}

#[test]
fn keys_inside_an_extra_body_are_found() {
    let saved = scrub_json(&serde_json::json!({"auth": {"api_key": "zq83zq83"}, "top_k": 5}));
    assert_eq!(saved, serde_json::json!({"auth": {"api_key": REDACTED}, "top_k": 5}));
    assert_eq!(redact("bad key zq83zq83"), "bad key [redacted]");
}

#[test]
fn names_of_credentials_are_told_from_their_look_alikes() {
    let secret = "api_key apiKey apikey --api-keys X-Api-Key HF_TOKEN developer_token backend_token access_tokens \
                  API_KEY_2 client_secret credentials auth Cookie Proxy-Authorization";
    let plain = "stop_token stopToken eos_token --pad-token reasoning_end_token cost_per_token max_tokens \
                 stop_token_ids prompt_cache_key promptCacheKey Idempotency-Key routing_key --api-key-file author";
    for (names, expected) in [(secret, true), (plain, false)] {
        names.split_whitespace().for_each(|name| assert_eq!(names_a_secret(name), expected, "{name}"));
    }
}

#[test]
fn every_way_to_pass_a_key_in_a_command_is_found() {
    for (command, shown) in [
        ("s --api-key zq01-a zq01-b --port 1", "s --api-key # # --port 1"),
        ("s --api-key=zq02-a zq02-b && tail log", "s --api-key=# # && tail log"),
        ("s --hf-token zq03-a some/model", "s --hf-token # some/model"),
        (
            r#"s --c '{"port": {port}, "keys": ["zq04-a", "zq04-b"]}'"#,
            r##"s --c '{"port": {port}, "keys": ["#", "#"]}'"##,
        ),
        (r#"s --c="{\"a\":{\"token\":\"zq05/a\"}}""#, r##"s --c="{\"a\":{\"token\":\"#\"}}""##),
        (r#"s --c "{'api_key': 'zq06-a'}""#, r#"s --c "{'api_key': '#'}""#),
        ("s -H 'Authorization: Bearer zq07-a'", "s -H 'Authorization: #'"),
        ("s --header 'X-Team: zq08-abcd'", "s --header 'X-Team: #'"),
        ("s --upstream 'X-Api-Key:zq09-a'", "s --upstream 'X-Api-Key:#'"),
        ("s --set a=1,token=zq10-a,b=2", "s --set a=1,token=#,b=2"),
        ("s --to 'http://auth:8765/?key=zq11-a&b=2'", "s --to 'http://auth:8765/?key=#&b=2'"),
        ("s --to=redis://me:zq12%2Fa@h", "s --to=redis://me:#@h"),
        (r"s --api-key 'zq13'\''a'", "s --api-key '#'"),
        ("s --stop-token zq14-a --cache-key zq14-b", "s --stop-token zq14-a --cache-key zq14-b"),
    ] {
        register_in_command(command);
        assert_eq!(redact(command).replace(REDACTED, "#"), shown);
    }
    register_in_command("s --api-key zq15-a,zq15-b -H 'Authorization: Basic bWU6enExNS1j'");
    assert_eq!(redact("zq15-b zq15-c"), "[redacted] [redacted]");
}

#[test]
fn an_extra_body_loses_its_secrets_wherever_they_stand_and_nothing_else() {
    register("zq20-known");
    let schema = json!({"properties": {"password": {"type": "string", "description": "a word"}}});
    let body = |[a, b, c, d, known, number]: [&str; 6], pin: serde_json::Value| {
        json!({
            "copy": format!("see {a}"), "api_keys": [a, b], "auth": {"type": "bearer", "value": c},
            "headers": [{"name": "api-key", "value": d}, format!("Authorization: Bearer {number}")],
            "user": known, "weights": {known: 1}, "password": pin,
            "stop_token": "</s>", "prompt_cache_key": "tenant-1", "bad_token": 50256, "schema": schema,
        })
    };
    let given = body(["zq21-a", "b", "zq22-a", "zq23-a", "zq20-known", "zq24-abcd"], json!(918_273));
    assert_eq!(scrub_json(&given), body([REDACTED; 6], json!(REDACTED)));
    let saved = scrub_arguments(["--extra-body", r#"{"key": "abc"}"#].map(String::from));
    assert_eq!(saved[1], r#"{"key":"[redacted]"}"#);
}

#[test]
fn an_escaped_echo_is_recognised() {
    let key = "zq30/a+b\"é<c d=";
    register(key);
    for echo in [
        r#"zq30\/a+b\"\u00e9\u003Cc d="#,
        r#"zq30\\\/a+b\\\"\\u00e9<c d="#,
        r#"zq30/a+b"\xc3\xa9<c d="#,
        "zq30%2Fa%2bb%22%C3%A9%3Cc+d%3D",
        "%7Aq30%252Fa%252Bb%2522%25C3%25A9%253Cc%2520d%253D",
        "zq30&#x2F;a&#43;b&quot;&eacute;&amp;lt;c d&equals;",
        "ZQ30/A+B\"é<C D=",
    ] {
        assert_eq!(redact(&format!("bad {echo}.")), "bad [redacted].", "{echo}");
    }
    for user in ["", "a:", "ann:", "anna:"] {
        for alphabet in [STANDARD, URL_SAFE] {
            let encoded = alphabet.encode(format!("{user}{key}"));
            let left = redact(&encoded).replace(REDACTED, "");
            assert!(left.len() <= encoded.len() - key.len(), "{left} of {encoded}");
        }
    }
}

#[test]
fn overlapping_and_long_secrets_leave_nothing_behind() {
    let long = "zq41/".repeat(100);
    for secret in ["zq40-abc", "abc-zq40x", &long] {
        register(secret);
    }
    assert_eq!(redact(&format!("zq40-abc-zq40x {}", long.replace('/', "%2F"))), "[redacted] [redacted]");
}

#[test]
fn a_name_loses_a_key_but_not_a_placeholder_or_an_ordinary_header() {
    register("zq50");
    register("zq51-a-real-key");
    register_header("X-Model", "zq52-model");
    assert_eq!(redact_in_name("zq50 zq51-a-real-key zq52-model"), "zq50 [redacted] zq52-model");
}

#[test]
fn what_one_run_redacted_may_equal_what_another_kept() {
    assert!(may_be_equal(&json!(REDACTED), &json!("</s>")));
    assert!(may_be_equal(&json!([{"a": "x k y k z"}]), &json!([{"a": "x [redacted] y [redacted] z"}])));
    assert!(!may_be_equal(&json!("x [redacted] y"), &json!("x k z")));
    assert!(!may_be_equal(&json!(REDACTED), &json!(null)));
    assert!(!may_be_equal(&json!(["a"]), &json!(["b"])));
}

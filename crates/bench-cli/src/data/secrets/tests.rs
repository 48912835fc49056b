//! The registry is shared by all tests, so each has secrets of its own.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use serde_json::json;

use super::choices::scrub_choices;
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
        ("s --stop-token zqeot --cache-key zqteam", "s --stop-token zqeot --cache-key zqteam"),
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

#[test]
fn an_echo_of_a_part_of_a_key_is_recognised() {
    let key = "sk-zq60-Tf83kLm29QpXw7Zr4Vb6Nh1Yc5";
    register(key);
    for part in [&key[..24], &key[..8], &key[10..20], &key[key.len() - 9..]] {
        assert_eq!(redact(&format!("bad é{part}… key")), "bad é[redacted]… key", "{part}");
    }
    assert_eq!(redact_in_name(&format!("model-of-{}", &key[..24])), "model-of-[redacted]");
    register("zq61-no-key-required");
    assert_eq!(redact("a model is required"), "a model is required");
}

#[test]
fn a_commands_value_is_hidden_whatever_its_name() {
    for (command, shown) in [
        ("DB_LOGIN=swordfish X=hunter2 N=4821 s --port {port}", "DB_LOGIN=# X=# N=# s --port {port}"),
        ("A='one two --three' s --b 'open the door' --c=p@ss --d hunter2", "A=# s --b # --c=# --d #"),
        ("s --login swordfish --pin 4929123456781234 -phunter2", "s --login # --pin # #"),
        ("s --db-pass abc --license '#abc1234' dGVzdA==", "s --db-pass # --license # #"),
        ("s --model 'https://b.example/m.gguf?se=1&sig=abc'", "s --model https://b.example/m.gguf?#"),
        ("s --model ghp_16C7e42F292c6912E7710c8 --to=redis://me:a@h:1/0", "s --model # --to=redis://#@h:1/0"),
        ("s https://h/hooks/T0aB1cD2eF3g wJalrXUtnFEMI/K7MDENG/bPxRfiCY", "s https://h# #"),
        ("docker run -e X=abc --env=Y=abc i/j:v1 --u ann:secret", "docker run -e X=# --env=Y=# i/j:v1 --u #"),
        ("ssh h 'X=abc s --port {port} --y hunter2'", "ssh h 'X=# s --port {port} --y #'"),
        (r#"s --c '{"n": {port}, "u": ["hunter2", 3]}'"#, r##"s --c '{"n": {port}, "u": ["#", 3]}'"##),
        (
            "echo hunter2 | login && s \\\n --x \\\n hunter2 'unclosed9",
            "echo # | login && s \\\n --x \\\n # '#",
        ),
    ] {
        assert_eq!(scrub_command(command).replace(REDACTED, "#"), shown);
    }
}

#[test]
fn ordinary_settings_stay_in_a_command() {
    for command in [
        "vllm serve Qwen/Qwen3-30B-A3B-Instruct-2507 --port {port} --max-num-seqs 64 --kv-cache-dtype fp8_e4m3",
        "CUDA_VISIBLE_DEVICES=0,1 VLLM_ATTENTION_BACKEND=FLASHINFER HF_TOKEN=$HF_TOKEN exec my-server -tp 2",
        "python3 -m sglang.launch_server --model-path meta-llama/Llama-3.1-8B --host 0.0.0.0 --mem-fraction=0.85",
        "build/bin/llama-server -m /models/m-Q4_K_M.gguf -ctk q8_0 -fa off -no-kvu --cache-ram -1 >log.txt 2>&1",
        "cmake -B build -DGGML_CUDA=ON && cmake --build build -j8 && PORT=8000 s -t $(nproc)",
        r#"s --speculative-config '{"method": "ngram", "num_speculative_tokens": {n}}' --bytes 21474836480"#,
        "docker run --gpus all -p {port}:8000 -v ~/.cache:/root/.cache --shm-size 16g vllm/vllm-openai:v0.6.0",
        "s --scheduling-policy round-robin --error-rate 25% --rate 2/s --eps 1e-5 --to http://localhost:{port}/v1",
    ] {
        assert_eq!(scrub_command(command), command);
    }
}

#[test]
fn what_a_command_hides_is_sought_in_echoes_unless_it_is_a_word() {
    register_in_command("LOGIN=zq70hunter MOOD=cheerful s --model 'https://h/m?sig=zq71Xk29LmQp83Tf&se=1'");
    assert_eq!(redact("zq70hunter, zq71Xk29LmQp83Tf, cheerful"), "[redacted], [redacted], cheerful");
}

#[test]
fn each_value_to_try_is_judged_by_where_it_goes() {
    for (template, list, shown) in [
        ("s --api-key {k}", "k=abc,1234,", "k=#,#,"),
        ("LOGIN={p} s", "p=swordfish,hunter2,a b", "p=#,#,#"),
        ("s --model 'https://h/m?sig={s}'", "s=abc,def", "s=#,#"),
        ("s {more}", "more=--x 1,--api-key abc,--y hunter2,Tf83kLm29QpX", "more=--x 1,--api-key #,--y #,#"),
        ("s --x {x}", "x=64,0.9,fp8,bfloat16,least-loaded", "x=64,0.9,fp8,bfloat16,least-loaded"),
        ("ATTENTION={backend} s", "backend=FLASH_ATTN,FLASHINFER", "backend=FLASH_ATTN,FLASHINFER"),
        ("s --c '{c}'", r#"c={"a":1,"b":"on"},,--no-cache"#, r#"c={"a":1,"b":"on"},,--no-cache"#),
    ] {
        let saved = scrub_arguments(["--try", list, &format!("--serve={template}")].map(String::from));
        assert_eq!(saved[1].replace(REDACTED, "#"), shown);
    }
}

proptest::proptest! {
    #[test]
    fn any_command_is_safe_to_scrub(command in r#"(s| |--a|-b|=|'|"|\\|\{|\}|\[|:|://|\?|@|é|\$A|#|;|,){0,24}"#) {
        scrub_command(&command);
        scrub_choices(&command, &format!("s={command}"));
    }
}

//! SGLang and Dynamo, which run only in a network with nothing but loopback, and with `$MODEL_DIR` set.

use serde_json::json;

use super::protocols::Sweep;
use super::server::RealServer;

#[test]
#[ignore = "needs SGLang in $LLMBENCH_SERVERS"]
fn sglang_is_measured_through_its_apis_and_states_its_limits() {
    let server = RealServer::sglang();
    for api in ["openai-chat", "openai-completions", "sglang"] {
        let sweep = Sweep::of(&server.url, &format!("--api {api} --wait 1min"), api);
        let stated = &sweep.has_counts().has_full_answers().run["servers"][0]["deployment"];
        assert_eq!(
            [&stated["kv_tokens"], &stated["token_budget"], &stated["max_running"]],
            [400_000, 8192, 256],
            "{api}"
        );
    }
    for api in ["openai-responses", "anthropic"] {
        Sweep::of(&server.url, &format!("--api {api}"), api).has_counts();
    }
}

#[test]
#[ignore = "needs Dynamo in $LLMBENCH_SERVERS"]
fn dynamo_is_measured_through_its_apis_and_names_its_workers() {
    for prefill_workers in [0, 1] {
        let server = RealServer::dynamo(prefill_workers);
        for api in ["openai-chat", "openai-completions"] {
            let sweep = Sweep::of(&server.url, &format!("--api {api} --wait 1min"), api);
            let stated = &sweep.has_counts().has_full_answers().run["servers"][0]["deployment"];
            assert_eq!(
                [&stated["workers"], &stated["prefill_workers"]],
                [&json!(2), &json!(prefill_workers)]
            );
            for record in &sweep.records {
                let named = [&record["worker"], &record["prefill_worker"]].map(serde_json::Value::is_string);
                assert_eq!(named, [true, prefill_workers > 0], "{api}: {record}");
            }
        }
    }
}

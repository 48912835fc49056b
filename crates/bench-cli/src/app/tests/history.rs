//! What goes back to the server in a conversation's next turn.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::app::session::Session;
use crate::load::clock::Clock;
use crate::load::preflight::Needs;
use crate::load::target::TargetSpec;
use crate::load::transport::scripted::{Script, Scripted};

const TOOLS: &str = r#"--tools '{"name": "f", "inputSchema": {"type": "object", "required": ["a"]}}'"#;
const ARGUMENTS: &str = r#"{"a":1}"#;

/// The bodies of the requests, each of which must have succeeded and been valid.
async fn sent(flags: &str, script: Script) -> Vec<Value> {
    let bodies = Arc::new(Mutex::new(Vec::new()));
    let seen = bodies.clone();
    let server = Scripted::new(move |_, body| {
        seen.lock().unwrap().push(body.clone());
        script.clone()
    });
    let summary = Session::simulate(&format!("-c 1 {flags}"), server).await.steps.remove(0).summary;
    assert_eq!((summary.requests.failed, summary.work.invalid.len()), (0, 0), "{summary:?}");
    std::mem::take(&mut bodies.lock().unwrap())
}

async fn second_turn(flags: &str, script: Script) -> Value {
    sent(&format!("-n 2 --turns 2 {TOOLS} {flags}"), script).await.remove(1)
}

fn stream(events: Value) -> Script {
    events.as_array().unwrap().iter().fold(Script::ok(), |script, event| script.event(10, event.clone()))
}

fn whole(reply: Value) -> Script {
    Script::ok().raw(10, reply.to_string())
}

#[tokio::test(start_paused = true)]
async fn a_chat_answer_goes_back_with_all_that_was_attached_to_it_and_to_its_calls() {
    let signature = json!({"google": {"thought_signature": "c2ln"}});
    let detail = |text: &str| json!([{"type": "reasoning.text", "index": 0, "text": text}]);
    let deltas = [
        json!({"role": "assistant", "content": "", "annotations": [], "refusal": null}),
        json!({"reasoning_content": "h", "reasoning_details": detail("h")}),
        json!({"reasoning_content": "m", "reasoning_details": detail("m")}),
        json!({"reasoning_details": [{"type": "reasoning.text", "index": 0, "signature": "c2ln"}]}),
        json!({"content": "Well", "unheard_of": {"state": "c3Q="}}),
        json!({"tool_calls": [{"index": 0, "id": "x", "type": "function", "function": {"name": "f", "mark": 7}}]}),
        json!({"tool_calls": [{"index": 0, "type": "function", "function": {"arguments": ARGUMENTS}, "extra_content": signature}]}),
        json!({"content": ", then"}),
    ];
    let expected = json!({
        "role": "assistant",
        "content": "Well, then",
        "reasoning_content": "hm",
        "reasoning_details": [{"type": "reasoning.text", "index": 0, "text": "hm", "signature": "c2ln"}],
        "unheard_of": {"state": "c3Q="},
        "tool_calls": [{"id": "x", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS, "mark": 7}, "extra_content": signature}],
    });
    let streamed = deltas.into_iter().fold(Script::ok(), |script, delta| script.delta(10, delta)).done();
    assert_eq!(second_turn("", streamed).await["messages"][1], expected);
    let reply = whole(json!({"choices": [{"message": expected}]}));
    assert_eq!(second_turn("--mode non-stream", reply).await["messages"][1], expected);
}

#[tokio::test(start_paused = true)]
async fn a_call_counts_where_a_gateway_numbers_blocks_as_choices() {
    let call = json!({"index": 1, "id": "x", "function": {"name": "f", "arguments": ARGUMENTS}});
    let script = stream(json!([
        {"choices": [{"index": 0, "delta": {"content": "Well"}}]},
        {"choices": [{"index": 1, "delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]},
    ]));
    assert_eq!(second_turn("", script).await["messages"][2]["tool_call_id"], "x");
}

#[tokio::test(start_paused = true)]
async fn anthropics_blocks_go_back_in_order_and_only_our_own_calls_get_results() {
    let expected = json!([
        {"type": "thinking", "thinking": "hm", "signature": "c2ln"},
        {"type": "redacted_thinking", "data": "c2Vh"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "text", "text": "Well", "citations": [{"cited_text": "c"}]},
        {"type": "tool_use", "id": "functions.f:0", "name": "f", "input": {"a": 1}, "caller": {"type": "direct"}},
    ]);
    let start = |index: u32, block: Value| json!({"type": "content_block_start", "index": index, "content_block": block});
    let delta =
        |index: u32, delta: Value| json!({"type": "content_block_delta", "index": index, "delta": delta});
    let streamed = stream(json!([
        start(0, json!({"type": "thinking", "thinking": "", "signature": ""})),
        delta(0, json!({"type": "thinking_delta", "thinking": "h"})),
        delta(0, json!({"type": "thinking_delta", "thinking": "m"})),
        delta(0, json!({"type": "signature_delta", "signature": "c2ln"})),
        start(1, expected[1].clone()),
        start(2, json!({"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}})),
        delta(2, json!({"type": "input_json_delta", "partial_json": "{\"query\":\"q\"}"})),
        start(3, expected[3].clone()),
        start(4, json!({"type": "text", "text": ""})),
        delta(4, json!({"type": "citations_delta", "citation": {"cited_text": "c"}})),
        delta(4, json!({"type": "text_delta", "text": "Well"})),
        start(5, json!({"type": "text", "text": "\n"})),
        start(6, json!({"type": "tool_use", "id": "functions.f:0", "name": "f", "input": {}, "caller": {"type": "direct"}})),
        delta(6, json!({"type": "input_json_delta", "partial_json": ARGUMENTS})),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
    ]));
    for (mode, script) in [("stream", streamed), ("non-stream", whole(json!({"content": expected})))] {
        let body = second_turn(&format!("--api anthropic --mode {mode}"), script).await;
        assert_eq!(body["messages"][1]["content"], expected, "{mode}");
        let results = body["messages"][2]["content"].as_array().unwrap();
        assert_eq!((results.len(), &results[0]["tool_use_id"]), (1, &"functions.f:0".into()));
    }
}

#[tokio::test(start_paused = true)]
async fn the_items_of_a_response_go_back_wherever_the_stream_told_them() {
    let items = json!([
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2Vh"},
        {"type": "message", "id": "msg_1", "role": "assistant", "phase": "commentary", "content": [{"type": "output_text", "text": "Well"}]},
        {"type": "function_call", "id": "fc_1", "call_id": "x", "name": "f", "arguments": ARGUMENTS},
    ]);
    let text = json!({"type": "response.output_text.delta", "delta": "Well"});
    let added = json!({"type": "response.output_item.added", "output_index": 2, "item": {"type": "function_call", "call_id": "x", "name": "f"}});
    let piece = json!({"type": "response.function_call_arguments.delta", "output_index": 2, "delta": "{\"a"});
    let arguments =
        json!({"type": "response.function_call_arguments.done", "output_index": 2, "arguments": ARGUMENTS});
    let done = |index: usize| json!({"type": "response.output_item.done", "output_index": index, "item": items[index]});
    let end = |output: &Value| json!({"type": "response.completed", "response": {"output": output}});
    // vLLM makes its ids anew for the last event.
    let mut renamed = items.clone();
    renamed[2]["call_id"] = "y".into();
    for (mode, script) in [
        ("stream", stream(json!([done(0), text, done(1), added, piece, arguments, done(2), end(&renamed)]))),
        ("stream", stream(json!([done(0), text, done(1), added, done(2), end(&json!([]))]))),
        ("stream", stream(json!([text, added, piece, end(&items)]))),
        ("stream", stream(json!([end(&items)]))),
        ("non-stream", whole(json!({"output": items}))),
    ] {
        let body = second_turn(&format!("--api openai-responses --mode {mode}"), script).await;
        let input = body["input"].as_array().unwrap();
        assert_eq!((json!(input[1..4]), &input[4]["call_id"], input.len()), (items.clone(), &"x".into(), 5));
    }
}

#[tokio::test(start_paused = true)]
async fn ollamas_thinking_and_calls_go_back() {
    let call = json!({"id": "x", "function": {"index": 0, "name": "f", "arguments": {"a": 1}}});
    let lines = [
        json!({"message": {"role": "assistant", "content": "", "thinking": "h"}}),
        json!({"message": {"role": "assistant", "content": "", "thinking": "m"}}),
        json!({"message": {"role": "assistant", "content": "", "tool_calls": [call]}, "done": true}),
    ];
    let script = lines.iter().fold(Script::ok(), |script, line| script.raw(10, format!("{line}\n")));
    let body = second_turn("--api ollama", script).await;
    assert_eq!(
        body["messages"][1],
        json!({"role": "assistant", "content": "", "thinking": "hm", "tool_calls": [call]})
    );
    assert_eq!(body["messages"][2]["tool_call_id"], "x");
}

#[tokio::test(start_paused = true)]
async fn answers_go_back_plain_only_to_a_server_that_refuses_its_own_fields() {
    for (field, is_refused, probes) in
        [("content", false, 2), ("reasoning", false, 3), ("reasoning", true, 4)]
    {
        let server = Scripted::new(move |_, body| match body["messages"][1].get("reasoning") {
            Some(_) if is_refused => Script::refuse(400, "property 'reasoning' is unsupported"),
            _ => Script::ok().chunks(field, " hm", 10, 10, 4).words(50, 10, 4).done(),
        });
        let needs = Needs { streaming: true, longest_prompt: 50, conversations: true };
        let endpoint =
            TargetSpec::connect_for_test("", server.clone(), needs, Clock::simulated()).await.unwrap();
        assert_eq!((endpoint.plan.dialect.plain_answers, server.posts()), (is_refused, probes), "{field}");
    }
}

/// For each request, the texts that end in a mark for the cache.
async fn marked(flags: &str) -> Vec<Vec<String>> {
    let script = whole(json!({"content": [{"type": "text", "text": "Well"}]}));
    let of_body = |body: Value| {
        let messages = body["messages"].as_array().unwrap().iter().map(|message| &message["content"]);
        let blocks = [&body["tools"], &body["system"]]
            .into_iter()
            .chain(messages)
            .filter_map(Value::as_array)
            .flatten();
        let marked = blocks.filter(|block| block["cache_control"]["type"] == "ephemeral");
        marked.map(|block| block["text"].as_str().or(block["name"].as_str()).unwrap().to_owned()).collect()
    };
    sent(&format!("--api anthropic --input-tokens 30 {flags}"), script)
        .await
        .into_iter()
        .map(of_body)
        .collect()
}

#[tokio::test(start_paused = true)]
async fn anthropics_cache_is_told_of_what_is_repeated_and_of_nothing_else() {
    assert_eq!(marked("-n 1").await, [[""; 0]]);
    assert_eq!(marked(&format!("-n 1 {TOOLS} --tool-choice auto")).await, [["f"]]);
    let requests = marked("-n 4 --shared-prefix 20 --turns 2 --turn-tokens 5").await;
    let words =
        |texts: &Vec<String>| texts.iter().map(|text| text.split_whitespace().count()).collect::<Vec<_>>();
    assert_eq!(requests.iter().map(words).collect::<Vec<_>>(), [[20, 10], [20, 5], [20, 10], [20, 5]]);
    assert!(requests.iter().all(|texts| texts[0] == requests[0][0]));
}

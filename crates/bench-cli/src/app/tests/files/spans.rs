//! One request for each call, whatever traced it.

use serde_json::{Value, json};

use super::played::{PNG, lines, play, play_rows, refusal, saved, words};
use crate::load::workload::Order;

/// Its times are in seconds.
fn span(id: &str, parent: &str, [start, end]: [f64; 2], attributes: Value) -> Value {
    json!({"trace_id": "0123456789abcdef", "span_id": id, "parent_span_id": parent, "start_time": start, "end_time": end, "attributes": attributes})
}

fn counted(input: u32, output: u32) -> Value {
    json!({"gen_ai.usage.input_tokens": input, "gen_ai.usage.output_tokens": output})
}

fn only_body(attributes: Value) -> Value {
    play_rows("--trace", &[span("a", "", [0.0, 1.0], attributes)]).bodies.remove(0)
}

fn generation(input: Value, usage: Value) -> Value {
    json!({"id": "a", "type": "GENERATION", "trace_id": "t", "start_time": "2026-03-02 09:00:00.000000", "input": input, "usage_details": usage})
}

#[test]
fn layers_around_a_call_add_no_request_and_calls_within_a_call_do() {
    let lengths = |spans: &[Value]| {
        play_rows("--trace", spans)
            .requests
            .into_iter()
            .map(|(_, input, output)| (input, output))
            .collect::<Vec<_>>()
    };
    let client = span("client", "", [0.0, 4.0], counted(30, 3));
    let http = span("http", "client", [0.1, 3.0], json!({"http.request.method": "POST"}));
    assert_eq!(
        lengths(&[span("server", "http", [1.0, 2.0], counted(30, 3)), http, client.clone()]),
        [(30, 3)]
    );
    assert_eq!(lengths(&[client.clone(), client.clone()]), [(30, 3)], "exported twice");
    let steps =
        [span("a", "client", [0.0, 1.0], counted(10, 1)), span("b", "client", [2.0, 3.0], counted(20, 2))];
    assert_eq!(
        lengths(&[&steps[..], std::slice::from_ref(&client)].concat()),
        [(10, 1), (20, 2)],
        "a sum of its steps"
    );
    assert_eq!(lengths(&[client.clone(), steps[1].clone()]), [(30, 3), (20, 2)], "another call");
    let tool = span("tool", "client", [1.0, 3.0], json!({"gen_ai.operation.name": "execute_tool"}));
    assert_eq!(lengths(&[client.clone(), tool, span("a", "tool", [1.0, 2.0], counted(30, 3))]), [(30, 3); 2]);
    let mut failed = span("first try", "client", [0.0, 1.0], counted(30, 0));
    failed["status"] = json!({"code": 2});
    assert_eq!(
        lengths(&[client, failed, span("second try", "client", [2.0, 4.0], counted(30, 3))]),
        [(30, 3)]
    );
}

#[test]
fn a_call_has_the_clients_text_and_the_servers_count_though_they_lie_in_two_files() {
    let folder = tempfile::tempdir().unwrap();
    let text = json!({"gen_ai.input.messages": [{"role": "user", "content": "Hi"}], "gen_ai.request.max_tokens": 99});
    let files = [
        ("client.json", span("a", "", [0.0, 2.0], text)),
        ("server.json", span("b", "a", [0.5, 1.0], counted(9, 3))),
    ];
    for (name, span) in files {
        std::fs::write(folder.path().join(name), span.to_string()).unwrap();
    }
    assert_eq!(play("--trace", folder.path()).requests, [(0, 1, 3)]);
}

#[test]
fn every_convention_gives_the_same_messages_and_tools() {
    let (url, schema) = (format!("data:image/png;base64,{PNG}"), json!({"type": "object"}));
    let tool = json!({"type": "function", "function": {"name": "look", "parameters": schema}});
    let asked = json!([{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}]);
    let calls = json!([{"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}]);
    let messages = json!([
        {"role": "user", "content": asked},
        {"role": "assistant", "content": null, "tool_calls": calls},
        {"role": "tool", "content": "{\"a\": 1}", "tool_call_id": "c"},
    ]);
    let gen_ai = json!({"gen_ai.tool.definitions": json!([tool]).to_string(), "gen_ai.input.messages": json!([
        {"role": "user", "parts": [{"type": "text", "content": "What?"}, {"type": "blob", "modality": "image", "content": PNG}]},
        {"role": "assistant", "parts": [{"type": "tool_call", "id": "c", "name": "look", "arguments": {}}]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "{\"a\": 1}"}]},
    ]).to_string()});
    let openinference = json!({
        "openinference.span.kind": "LLM",
        "llm.tools.0.tool.json_schema": tool.to_string(),
        "llm.input_messages.0.message.role": "user",
        "llm.input_messages.0.message.contents.0.message_content.type": "text",
        "llm.input_messages.0.message.contents.0.message_content.text": "What?",
        "llm.input_messages.0.message.contents.1.message_content.type": "image",
        "llm.input_messages.0.message.contents.1.message_content.image.image.url": url,
        "llm.input_messages.10.message.role": "tool",
        "llm.input_messages.10.message.content": "{\"a\": 1}",
        "llm.input_messages.10.message.tool_call_id": "c",
        "llm.input_messages.2.message.role": "assistant",
        "llm.input_messages.2.message.tool_calls.0.tool_call.id": "c",
        "llm.input_messages.2.message.tool_calls.0.tool_call.function.name": "look",
    });
    let phoenix = json!({"llm.tools": [{"tool.json_schema": tool.to_string()}], "llm.input_messages": [
        {"message.role": "user", "message.contents": [
            {"message_content.type": "text", "message_content.text": "What?"},
            {"message_content": {"type": "image", "image": {"image": {"url": url}}}}]},
        {"message": {"role": "assistant", "tool_calls": [{"tool_call": {"id": "c", "function": {"name": "look"}}}]}},
        {"message.role": "tool", "message.content": "{\"a\": 1}", "message.tool_call_id": "c"},
    ]});
    let openllmetry = json!({
        "llm.request.functions.0.name": "look", "llm.request.functions.0.parameters": schema.to_string(),
        "gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": asked.to_string(),
        "gen_ai.prompt.1.role": "assistant", "gen_ai.prompt.1.tool_calls.0.id": "c", "gen_ai.prompt.1.tool_calls.0.name": "look",
        "gen_ai.prompt.2.role": "tool", "gen_ai.prompt.2.content": "{\"a\": 1}", "gen_ai.prompt.2.tool_call_id": "c",
    });
    let langchain = json!([messages[0], {"role": "assistant", "additional_kwargs": {"tool_calls": calls}}, messages[2], {"role": "tool", "content": tool}]);
    let request = json!({"messages": messages, "tools": [tool]});
    let records =
        [gen_ai, openinference, phoenix, openllmetry].map(|attributes| span("a", "", [0.0, 1.0], attributes));
    let generations = [langchain, request.to_string().into()].map(|input| generation(input, json!({})));
    for record in records.into_iter().chain(generations) {
        let body = &play_rows("--trace", std::slice::from_ref(&record)).bodies[0];
        assert_eq!((&body["messages"], &body["tools"]), (&messages, &json!([tool])), "{record}");
    }
}

#[test]
fn a_link_stays_a_link_and_a_servers_own_tool_is_read_again() {
    let body = only_body(json!({"gen_ai.input.messages": [
        {"role": "user", "parts": [{"type": "uri", "modality": "image", "uri": "https://example.com/a.png"}]},
        {"role": "assistant", "parts": [{"type": "server_tool_call", "name": "search", "server_tool_call": {"query": "rivers"}}]},
        {"role": "user", "content": "More"},
    ]}));
    assert_eq!(body["messages"][0]["content"][0]["image_url"]["url"], "https://example.com/a.png");
    assert!(body["messages"][1]["content"].as_str().unwrap().contains("rivers"));
}

#[test]
fn a_prompt_that_was_not_recorded_whole_is_sent_at_its_length() {
    let said = |text: &str| json!([{"role": "user", "content": text}]);
    for (messages, tokens) in [
        (said("__REDACTED__"), 40),
        ("[{\"role\": \"user\", \"con".into(), 40),
        (said("The last turn"), 3000),
    ] {
        let body = only_body(json!({"gen_ai.input.messages": messages, "gen_ai.usage.input_tokens": tokens}));
        assert_eq!(words(&body).len(), tokens, "{messages}");
    }
    let usage = json!({"input": 10, "input_cached_tokens": 30, "output": 2, "output_reasoning_tokens": 5, "total": 47});
    assert_eq!(play_rows("--trace", &[generation(json!({"args": ["x"]}), usage)]).requests, [(0, 40, 7)]);
}

#[test]
fn a_call_that_cannot_be_played_refuses_its_file() {
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "@@@langfuseMedia:type=image/png|id=a@@@"}}]}]);
    let choices = json!({"gen_ai.usage.input_tokens": 5, "gen_ai.request.choice.count": 3});
    for (record, expected) in [
        (generation(image, json!({"input": 900})), "langfuseMedia"),
        (generation(Value::Null, json!({})), "neither its prompt nor its count"),
        (span("a", "", [0.0, 1.0], choices), "`gen_ai.request.choice.count` is 3"),
    ] {
        let message = refusal(&saved(lines(&[record])), Order::ByTime);
        assert!(message.contains(expected), "{message}");
    }
}

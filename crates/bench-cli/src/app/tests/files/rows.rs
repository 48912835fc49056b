//! A field that bears on the load is used, or its file is refused.

use serde_json::{Value, json};

use super::played::{PNG, lines, play, play_rows, refusal, saved, words};
use crate::load::workload::Order;

fn body(row: Value) -> Value {
    play_rows("--dataset", &[row]).bodies.remove(0)
}

#[test]
fn an_answer_is_as_long_as_it_was_wherever_the_row_says_so() {
    let chat = json!([{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]);
    for row in [
        json!({"prompt": "Hi", "max_tokens": 4096, "completion_tokens": 7}),
        json!({"prompt": "Hi", "max_tokens": 4096, "usage": {"completion_tokens": 7}}),
        json!({"request": {"prompt": "Hi", "max_tokens": 4096}, "response": {"usage": {"completion_tokens": 7}}}),
        json!({"prompt": "Hi", "sampling_params": {"max_new_tokens": 7}}),
        json!({"inputs": "Hi", "parameters": {"max_new_tokens": 7}}),
        json!({"prompt": "Hi", "options": {"num_predict": 7}}),
        json!({"custom_id": "a", "params": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 7}}),
        json!({"request": {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}], "generationConfig": {"maxOutputTokens": 7}}}),
        json!({"conversations": chat, "output_tokens": 7}),
        json!({"turns": [{"text": "Hi", "max_tokens": 7}], "output_length": 9}),
    ] {
        let sent = body(row.clone());
        assert_eq!((words(&sent), &sent["max_tokens"]), (vec!["Hi"], &json!(7)), "{row}");
    }
}

#[test]
fn a_prompt_has_its_context_and_its_system_text() {
    for row in [
        json!({"context": "One two", "question": "three"}),
        json!({"contexts": ["One", "two"], "input": "three"}),
        json!({"system": "One two", "turns": ["three"]}),
        json!({"prefix": "One two", "prompt": "three"}),
        json!({"messages": [{"type": "system", "content": "One two"}, {"type": "human", "content": "three"}]}),
    ] {
        assert_eq!(words(&body(row.clone())), ["One", "two", "three"], "{row}");
    }
    let table = saved("input\n\"[{\"\"role\"\": \"\"user\"\", \"\"content\"\": \"\"Hi\"\"}]\"\n");
    assert_eq!(words(&play("--dataset-format csv --dataset", &table).bodies[0]), ["Hi"]);
}

#[test]
fn a_prompt_has_the_tokens_that_a_cache_had_and_shares_them() {
    let usages = [
        json!({"input_tokens": 22, "cache_read_input_tokens": 128, "cache_creation_input_tokens": 50, "output_tokens": 1}),
        json!({"prompt_tokens": 200, "prompt_tokens_details": {"cached_tokens": 128}, "completion_tokens": 1}),
        json!({"prompt_tokens": 200, "cache_read_input_tokens": 128, "completion_tokens": 1}),
    ];
    for usage in usages {
        let played = play_rows("--trace", &[0, 1000].map(|at| json!({"timestamp": at, "usage": usage})));
        assert_eq!(played.requests, [(0, 200, 1), (1000, 200, 1)]);
        let common = words(&played.bodies[0])
            .iter()
            .zip(words(&played.bodies[1]))
            .take_while(|(a, b)| *a == b)
            .count();
        assert!((128..132).contains(&common), "{common} of {usage}");
    }
}

#[test]
fn each_row_of_a_session_has_its_own_tools_and_format() {
    let tools =
        |name| json!([{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}]);
    let format = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}});
    let rows = [
        json!({"conversation_id": 1, "text": "One", "tools": tools("first")}),
        json!({"conversation_id": 1, "text": "Two", "tools": tools("second"), "response_format": format}),
    ];
    let bodies = play_rows("--dataset", &rows).bodies;
    assert_eq!((&bodies[0]["tools"], &bodies[0]["response_format"]), (&tools("first"), &Value::Null));
    assert_eq!((&bodies[1]["tools"], &bodies[1]["response_format"]), (&tools("second"), &format));
    assert_eq!(words(&bodies[1])[0], "One");
}

#[test]
fn a_gateways_log_plays_each_call_to_a_model_at_its_own_time() {
    let row = |second: u32, text: &str, cache_hit: &str| {
        let times = [second, second + 5].map(|second| format!("2026-03-02 10:00:0{second}"));
        json!({"call_type": "acompletion", "session_id": "s", "startTime": times[0], "endTime": times[1], "cache_hit": cache_hit,
            "messages": [{"role": "user", "content": text}], "prompt_tokens": 9, "completion_tokens": 50})
    };
    let rows = [row(0, "one", "False"), row(1, "one", "True"), row(2, "two", "None")];
    assert_eq!(play_rows("--trace", &rows).requests, [(0, 1, 50), (2000, 1, 50)]);
}

#[test]
fn an_image_is_sent_as_an_image_however_a_part_spells_it() {
    let url = format!("data:image/png;base64,{PNG}");
    let parts = [
        json!({"type": "blob", "modality": "image", "mime_type": "image/png", "content": PNG}),
        json!({"type": "uri", "modality": "image", "uri": url}),
        json!({"type": "file", "mediaType": "image/png", "data": PNG}),
        json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}),
        json!({"type": "image_url", "value": url}),
        json!({"inlineData": {"mimeType": "image/png", "data": PNG}}),
        json!({"image": {"format": "png", "source": {"bytes": PNG}}}),
    ];
    let image = json!({"type": "image_url", "image_url": {"url": url}});
    for part in parts {
        let sent = body(json!({"messages": [{"role": "user", "parts": [{"text": "What?"}, part]}]}));
        assert_eq!(sent["messages"][0]["content"][1], image, "{part}");
    }
    assert_eq!(body(json!({"question": "What?", "image_1": PNG}))["messages"][0]["content"][1], image);

    let calls = ["a", "b"].map(|id| json!({"type": "tool_use", "id": id, "name": "look", "input": {}}));
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": [{"type": "text", "text": "Seen"}, image]});
    let messages = json!([{"role": "user", "content": "Look"}, {"role": "assistant", "content": calls}, result("a"), result("b")]);
    let sent = body(json!({"messages": messages}))["messages"].as_array().unwrap().clone();
    let roles: Vec<&Value> = sent.iter().map(|message| &message["role"]).collect();
    assert_eq!(roles, ["user", "assistant", "tool", "tool", "user", "user"]);
    assert_eq!((&sent[3]["content"], &sent[4]["content"][0]), (&json!("Seen"), &image));
}

#[test]
fn what_cannot_be_sent_is_refused_by_its_name() {
    let with_part = |part: Value| json!({"messages": [{"role": "user", "content": [part]}]});
    for (row, expected) in [
        (json!({"prompt": "a", "n": 4}), "`n` is 4"),
        (json!({"body": {"prompt": "a", "best_of": 2}}), "`best_of` is 2"),
        (json!({"prompt": "a", "history": [["b", "c"]]}), "`history`"),
        (json!({"input": "a", "previous_response_id": "r"}), "`previous_response_id`"),
        (json!({"prompt": "a", "guided_regex": "b+"}), "`guided_regex`"),
        (json!({"ContextTokens": 5, "GeneratedTokens": 1, "NumImages": 2}), "`NumImages` is 2"),
        (json!({"prompt": "a", "think_time": 3}), "`think_time` has no unit"),
        (json!({"input": "a", "observations": ["an id"]}), "`observations`"),
        (
            json!({"max_tokens": 7, "prompts": vec!["a".repeat(1000); 300]}),
            "`max_tokens` stands beside a list",
        ),
        (with_part(json!({"type": "blob", "modality": "video", "content": PNG})), "video and other files"),
        (with_part(json!({"type": "input_image", "file_id": "f"})), "only its id"),
    ] {
        let message = refusal(&saved(lines(&[row])), Order::AsWritten);
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(words(&body(json!({"prompt": "a", "n": 1, "history": [], "num_images": 0}))), ["a"]);
}

#[test]
fn between_semicolons_a_point_in_a_time_must_be_known_for_a_decimal_one() {
    let trace = |first: &str| saved(format!("timestamp_s;isl;osl\n{first};5;1\n1.500;5;1"));
    assert!(refusal(&trace("0"), Order::ByTime).contains("part the thousands"));
    assert_eq!(play("--trace", &trace("0.000")).starts(), [0, 1500]);
}

#[test]
fn a_date_is_read_in_any_spelling_that_leaves_no_doubt() {
    let trace =
        |second: &str| saved(format!("timestamp\tisl\tosl\n2026-03-13T23:59:00Z\t5\t1\n{second}\t5\t1"));
    let at_midnight = [
        "14 Mar 2026",
        "2026/03/14",
        "March 14, 2026",
        "14.03.2026",
        "3/14/2026 12:00 AM",
        "2026-03-14 01:00:00 +0100",
    ];
    for date in at_midnight {
        assert_eq!(play("--trace", &trace(date)).starts(), [0, 60_000], "{date}");
    }
    for date in [
        "2026/03/14 13:00:01.5",
        "14-Mar-2026 13:00:01,500",
        "Sat, 14 Mar 2026 13:00:01.5 GMT",
        "Saturday, March 14, 2026 at 1:00:01.5 PM",
        "14/Mar/2026:15:00:01.5 +0200",
        "2026-3-14 13:00:01.5 UTC",
    ] {
        assert_eq!(play("--trace", &trace(date)).starts(), [0, 60_000 + 13 * 3_600_000 + 1500], "{date}");
    }
    for (date, expected) in [
        ("03/04/2026", "which is the day"),
        ("14/03/26", "not a time"),
        ("14 Mar 2026 09:00 CET", "not a time"),
        ("09:00:00", "not a time"),
    ] {
        assert!(refusal(&trace(date), Order::ByTime).contains(expected), "{date}");
    }
    let timedeltas = saved("time,isl,osl\n0 days 00:00:00,5,1\n0 days 00:00:01.500000,5,1\nP0DT0H0M2S,5,1");
    assert_eq!(play("--trace", &timedeltas).starts(), [0, 1500, 2000]);
}

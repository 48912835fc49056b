//! Tool calls, schemas and reasoning, against scripted servers on a simulated clock.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::analysis::run::Run;
use crate::analysis::stats::StepSummary;
use crate::app::session::Session;
use crate::data::verdict::Verdict;
use crate::load::transport::scripted::{Script, Scripted};

const TOOLS: &str = r#"'[{"name": "f", "parameters": {"type": "object", "required": ["a"]}}]'"#;

/// The step's figures, and the body of its last request.
async fn ask(flags: &str, script: impl Fn(usize) -> Script + Send + Sync + 'static) -> (StepSummary, Value) {
    let last = Arc::new(Mutex::new(Value::Null));
    let seen = last.clone();
    let server = Scripted::new(move |post, body| {
        *seen.lock().unwrap() = body.clone();
        script(post)
    });
    let summary = Session::simulate(flags, server).await.steps.remove(0).summary;
    (summary, last.lock().unwrap().take())
}

async fn two_turns(api: &str, events: Vec<Value>) -> Value {
    let flags = format!("--api {api} --tools {TOOLS} -n 2 --turns 2 --turn-tokens 1");
    let (summary, body) = ask(&flags, move |_| {
        events.iter().fold(Script::ok(), |script, event| script.event(10, event.clone()))
    })
    .await;
    assert_eq!(
        (summary.work.valid_share, summary.work.tool_calls, body.get("ignore_eos")),
        (Some(1.0), Some(4), None),
        "{api}"
    );
    body
}

#[tokio::test(start_paused = true)]
async fn chat_calls_are_joined_by_index_and_each_is_answered() {
    let delta = |call: Value| json!({"choices": [{"delta": {"tool_calls": [call]}}]});
    let body = two_turns(
        "openai-chat",
        vec![
            json!({"choices": [{"delta": {"content": "Well"}}]}),
            delta(json!({"index": 0, "id": "x", "function": {"name": "f", "arguments": "{\"a\""}})),
            delta(json!({"index": 1, "id": "y", "function": {"name": "f", "arguments": "{\"a\":2}"}})),
            delta(json!({"index": 0, "function": {"arguments": ":1}"}})),
            json!({"choices": [{"finish_reason": "tool_calls"}]}),
        ],
    )
    .await;
    let call = |id, arguments| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}});
    let messages = &body["messages"];
    assert_eq!(
        messages[1],
        json!({"role": "assistant", "content": "Well", "tool_calls": [call("x", "{\"a\":1}"), call("y", "{\"a\":2}")]})
    );
    assert_eq!((&messages[2]["role"], &messages[2]["tool_call_id"]), (&"tool".into(), &"x".into()));
    assert_eq!(
        (&messages[3], &messages[4]),
        (&json!({"role": "tool", "content": "ok", "tool_call_id": "y"}), &Value::Null)
    );
    assert_eq!(
        (&body["tools"][0]["function"]["name"], &body["tool_choice"]),
        (&"f".into(), &"required".into())
    );
}

#[tokio::test(start_paused = true)]
async fn responses_calls_go_back_as_items() {
    let call = |index: u32, id: &str| {
        [
            json!({"type": "response.output_item.added", "output_index": index, "item": {"type": "function_call", "call_id": id, "name": "f", "arguments": ""}}),
            json!({"type": "response.function_call_arguments.delta", "output_index": index, "delta": "{\"a\":"}),
            json!({"type": "response.function_call_arguments.delta", "output_index": index, "delta": "1}"}),
        ]
    };
    let end = [json!({"type": "response.completed", "response": {"status": "completed"}})];
    let body = two_turns("openai-responses", [&call(0, "x")[..], &call(1, "y"), &end].concat()).await;
    assert_eq!(
        body["input"][1],
        json!({"type": "function_call", "call_id": "x", "name": "f", "arguments": "{\"a\":1}"})
    );
    assert_eq!(body["input"][4], json!({"type": "function_call_output", "call_id": "y", "output": "ok"}));
    assert_eq!(
        body["tools"],
        json!([{"type": "function", "name": "f", "parameters": {"type": "object", "required": ["a"]}}])
    );
}

#[tokio::test(start_paused = true)]
async fn anthropics_results_share_one_message() {
    let call = |index: u32, id: &str| {
        [
            json!({"type": "content_block_start", "index": index, "content_block": {"type": "tool_use", "id": id, "name": "f", "input": {}}}),
            json!({"type": "content_block_delta", "index": index, "delta": {"partial_json": "{\"a\":"}}),
            json!({"type": "content_block_delta", "index": index, "delta": {"partial_json": "1}"}}),
        ]
    };
    let body = two_turns(
        "anthropic",
        [&call(0, "x")[..], &call(1, "y"), &[json!({"type": "message_stop"})]].concat(),
    )
    .await;
    let messages = &body["messages"];
    assert_eq!(
        messages[1]["content"][0],
        json!({"type": "tool_use", "id": "x", "name": "f", "input": {"a": 1}})
    );
    assert_eq!((&messages[2]["role"], &messages[3]), (&"user".into(), &Value::Null));
    assert_eq!(
        messages[2]["content"][1],
        json!({"type": "tool_result", "tool_use_id": "y", "content": "ok", "cache_control": {"type": "ephemeral"}})
    );
    assert_eq!(
        (&body["tools"][0]["input_schema"]["type"], &body["tool_choice"]),
        (&"object".into(), &json!({"type": "any"}))
    );
}

#[tokio::test(start_paused = true)]
async fn a_datasets_calls_are_sent_as_they_are_in_any_spelling() {
    let expected = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": null, "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "f", "arguments": "{\"a\":1}"}}]},
        {"role": "tool", "content": "7", "tool_call_id": "call00001"},
    ]);
    let rows = [
        json!({"messages": expected, "tools": [{"type": "function", "function": {"name": "f"}}]}),
        json!({"tools": "[{\"name\": \"f\"}]", "conversations": [{"from": "human", "value": "Hi"},
            {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"a\": 1}}"}, {"from": "observation", "value": "7"}]}),
        json!({"tools": [{"name": "f"}], "messages": [{"role": "user", "content": "Hi"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "call00001", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call00001", "content": [{"type": "text", "text": "7"}]}]}]}),
        json!({"tools": [{"type": "function", "name": "f"}], "input": [{"role": "user", "content": "Hi"},
            {"type": "function_call", "call_id": "call00001", "name": "f", "arguments": "{\"a\":1}"},
            {"type": "function_call_output", "call_id": "call00001", "output": "7"}]}),
    ];
    for (row, turns) in rows.iter().flat_map(|row| [(row, ""), (row, "--turns 2")]) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, row.to_string()).unwrap();
        let (_, body) = ask(&format!("--dataset {} {turns}", file.path().display()), |_| {
            Script::ok().words(1, 1, 2).done()
        })
        .await;
        assert_eq!(
            (&body["messages"], &body["tools"]),
            (&expected, &json!([{"type": "function", "function": {"name": "f"}}])),
            "{row}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_valid_share_is_held_to_its_slo() {
    let flags = r#"-n 10 --json-schema '{"type": "object", "required": ["a"]}' --slo 'valid_share>=90%' --slo 'valid>75%'"#;
    let (summary, body) = ask(flags, |post| {
        let (text, reason) = [("{\"secret\": 1}", "stop"), ("{\"a\": ", "length")]
            .get(post)
            .copied()
            .unwrap_or(("{\"a\": 1}", "stop"));
        Script::ok().event(10, json!({"choices": [{"delta": {"content": text}, "finish_reason": reason}]}))
    })
    .await;
    assert_eq!(
        (&body["response_format"]["json_schema"]["schema"]["type"], body.get("ignore_eos")),
        (&"object".into(), None)
    );
    let causes = json!({"the answer breaks #/required": 1, "the answer is not JSON, and --output-tokens cut the answer short": 1});
    assert_eq!((summary.work.valid_share, json!(summary.work.invalid)), (Some(0.8), causes));
    let slo = summary.slo.unwrap();
    assert_eq!(
        (slo.checks[0].verdict, slo.checks[1].verdict, slo.attainment),
        (Verdict::Fail, Verdict::Pass, Some(0.8))
    );
}

#[tokio::test(start_paused = true)]
async fn the_first_answer_has_an_slo_of_its_own_which_reasoning_alone_misses() {
    let flags = "-n 4 --slo 'ttft.max<100ms' --slo 'first_answer.max<1s' --slo 'first_answer.max<2s'";
    let verdicts = |summary: &StepSummary| {
        summary.slo.iter().flat_map(|slo| &slo.checks).map(|check| check.verdict).collect::<Vec<_>>()
    };
    let reasoning = || Script::ok().chunks("reasoning_content", " hm", 57, 10, 30);
    let (late, _) = ask(flags, move |_| reasoning().words(1771, 10, 10).done()).await;
    assert_eq!(
        (late.latencies.first_answer_ms.unwrap().max, late.work.reasoning_share),
        (1771.0, Some(0.75))
    );
    assert_eq!(
        (verdicts(&late), late.answers_late()),
        (vec![Verdict::Pass, Verdict::Fail, Verdict::Pass], true)
    );
    let (never, _) = ask(flags, move |_| reasoning().done()).await;
    assert_eq!(verdicts(&never), [Verdict::Pass, Verdict::Fail, Verdict::Fail]);
    assert!(never.slo.unwrap().checks[2].detail.contains("4 requests reached no answer"));
}

/// Each piece is the number of the token that it comes with, a call's index, a name and arguments. The model makes
/// a token at 100 ms, and then one every 10 ms.
async fn called(pieces: Vec<(u64, u32, &'static str, String)>, counts_as_it_streams: bool) -> Run {
    let server = Scripted::new(move |_, _| {
        let event = |script: Script, (token, index, name, arguments): &(u64, u32, &str, String)| {
            let call = json!({"index": index, "function": {"name": name, "arguments": arguments}});
            let usage = counts_as_it_streams.then(|| json!({"completion_tokens": token + 1}));
            script.event(
                100 + 10 * token,
                json!({"choices": [{"delta": {"tool_calls": [call]}}], "usage": usage}),
            )
        };
        pieces.iter().fold(Script::ok(), event).usage(55, pieces[pieces.len() - 1].0 + 1).done()
    });
    Session::simulate(&format!("--tools {TOOLS} -c 2 -n 8 --input-tokens 50"), server).await
}

fn tpot_ms(run: &Run) -> Option<f64> {
    run.steps[0].summary.latencies.tpot_ms.as_ref().map(|tpot| tpot.mean.round())
}

#[tokio::test(start_paused = true)]
async fn calls_that_a_parser_holds_back_give_the_true_tpot_or_none_and_are_not_blamed_on_a_proxy() {
    let arguments = || json!({"a": "the morning and the evening of each day this week"}).to_string();
    let name_then_arguments = || vec![(19, 0, "f", String::new()), (39, 0, "", arguments())];
    let whole_calls = || vec![(29, 0, "f", arguments()), (59, 1, "f", arguments())];
    for (pieces, counts, tpot) in [
        (name_then_arguments(), false, None),
        (name_then_arguments(), true, Some(10.0)),
        (whole_calls(), false, None),
        (whole_calls(), true, Some(10.0)),
        (vec![(39, 0, "f", arguments())], false, None),
    ] {
        let run = called(pieces, counts).await;
        assert_eq!(tpot_ms(&run), tpot);
        let findings = run.findings();
        let finding = findings.iter().find(|finding| finding.code == "buffered-stream").unwrap();
        assert!(finding.message.contains("tool parser") && !finding.advice.contains("proxy"), "{finding:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_streamed_call_has_a_tpot_unless_its_markup_is_much_of_it() {
    for (markup, tokens, tpot) in [(0, 30, Some(10.0)), (12, 30, None), (12, 400, Some(10.0))] {
        let pieces =
            (markup..tokens).map(|token| (token, 0, if token == markup { "f" } else { "" }, " a".into()));
        assert_eq!(tpot_ms(&called(pieces.collect(), false).await), tpot, "{markup} of {tokens}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_are_held_to_the_parameters_of_an_mcp_tool() {
    let tools = r#"'{"tools": [{"name": "f", "inputSchema": {"type": "object", "required": ["town"]}, "annotations": {}}]}'"#;
    let (summary, body) = ask(&format!("--tools {tools} -n 8 --slo 'valid_share>=95%'"), |_| {
        Script::ok()
            .delta(10, json!({"tool_calls": [{"function": {"name": "f", "arguments": "{\"colour\":7}"}}]}))
            .done()
    })
    .await;
    assert_eq!(
        (summary.work.valid_share, summary.slo.unwrap().checks[0].verdict),
        (Some(0.0), Verdict::Fail)
    );
    assert_eq!(
        body["tools"][0]["function"],
        json!({"name": "f", "parameters": {"type": "object", "required": ["town"]}})
    );
}

//! Agents' sessions from each format, against a scripted server on a simulated clock.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::analysis::stats::Step;
use crate::app::session::Session;
use crate::load::transport::scripted::{Script, Scripted};

struct Replayed {
    step: Step,
    /// In the order of their arrival.
    bodies: Vec<Value>,
}

/// The server takes 100 ms for each token that is asked for, and a word for a token. `flags` end in the file's.
async fn replay(flags: &str, rows: &[Value]) -> Replayed {
    let (file, bodies) = (tempfile::NamedTempFile::new().unwrap(), Arc::new(Mutex::new(Vec::new())));
    std::fs::write(&file, rows.iter().map(|row| format!("{row}\n")).collect::<String>()).unwrap();
    let seen = bodies.clone();
    let server = Scripted::new(move |_, body| {
        seen.lock().unwrap().push(body.clone());
        let tokens = body["max_tokens"].as_u64().unwrap();
        Script::ok().words(100, 100, tokens).usage(words(body).len() as u64, tokens).done()
    });
    let step = Session::simulate(&format!("{flags} {}", file.path().display()), server).await.steps.remove(0);
    Replayed { step, bodies: bodies.lock().unwrap().clone() }
}

fn words(body: &Value) -> Vec<&str> {
    let contents =
        body["messages"].as_array().unwrap().iter().filter_map(|message| message["content"].as_str());
    contents.flat_map(str::split_whitespace).collect()
}

impl Replayed {
    /// In milliseconds, by session and then by the file's order.
    fn starts(&self) -> Vec<u64> {
        let mut starts: Vec<_> = self
            .step
            .sample
            .iter()
            .map(|record| (record.index, record.turn, record.start_us / 1000))
            .collect();
        starts.sort_unstable();
        starts.into_iter().map(|(.., start)| start).collect()
    }

    fn common_words(&self, one: usize, other: usize) -> usize {
        words(&self.bodies[one]).iter().zip(words(&self.bodies[other])).take_while(|(a, b)| *a == b).count()
    }
}

fn request(t: f64, ids: &[u64], out: u32, think_time: f64) -> Value {
    json!({"t": t, "type": "n", "in": ids.len() * 64 + 5, "out": out, "hash_ids": ids, "api_time": 1.0, "think_time": think_time})
}

/// Both sub-agents begin half a second after the first request ends. As in the published files, `t` is their end.
fn weka(second_status: &str) -> Value {
    let agent = |status: &str, lasted: f64, requests: Value| json!({"t": 1.5 + lasted, "type": "subagent", "agent_id": "a", "status": status, "duration_ms": lasted * 1e3, "requests": requests});
    json!({"id": "one", "block_size": 64, "hash_id_scope": "local", "requests": [
        request(0.0, &[1, 2], 2, 0.0),
        agent("completed", 4.0, json!([request(0.0, &[7], 3, 0.0), request(3.0, &[7, 8], 3, 2.0)])),
        agent(second_status, 1.0, json!([request(0.0, &[7, 9], 50, 0.0)])),
        request(6.5, &[1, 2, 3], 2, 5.5),
        request(900.0, &[1, 4], 2, 892.5),
    ]})
}

#[tokio::test(start_paused = true)]
async fn sub_agents_run_side_by_side_and_their_parent_waits_for_the_slower() {
    let replayed = replay("--max-wait 3s --dataset", &[weka("completed")]).await;
    assert_eq!(replayed.starts(), [0, 700, 3000, 700, 6700, 9900]);
    let sessions = replayed.step.summary.work.sessions.as_ref().unwrap();
    assert_eq!((sessions.finished, sessions.duration_ms.unwrap().max), (1, 10_100.0));
    assert_eq!(sessions.waiting_share, Some(5600.0 / 10_100.0));
    // Blocks 7, 7, 1 and 2, and 1 come again, among 12 blocks and 6 tails.
    assert_eq!(replayed.step.summary.work.possible_cache_hit_rate, Some(5.0 * 64.0 / (12.0 * 64.0 + 30.0)));
    assert!(
        (128..131).contains(&replayed.common_words(0, 4)) && (64..67).contains(&replayed.common_words(1, 2))
    );

    let unawaited = replay("--max-wait 3s --dataset", &[weka("async_launched")]).await;
    assert_eq!(unawaited.starts()[4], 4300);
    assert_eq!(
        replay("--max-wait 3s --speed 2 --trace", &[weka("completed")]).await.starts(),
        [0, 450, 1750, 450, 5950, 9150]
    );
}

#[tokio::test(start_paused = true)]
async fn in_newer_captures_a_parent_goes_on_beside_its_sub_agent() {
    let agent = json!({"t": 2.0, "type": "subagent", "requests": [request(2.0, &[7], 40, 0.0), request(20.0, &[7], 1, 1.0)]});
    let requests =
        [request(0.0, &[1], 1, 0.0), agent, request(3.0, &[1], 1, 2.0), request(22.0, &[1], 1, 18.0)];
    let replayed = replay("--dataset", &[json!({"block_size": 64, "requests": requests})]).await;
    assert_eq!(replayed.starts(), [0, 1100, 6100, 2100, 7200]);
}

#[tokio::test(start_paused = true)]
async fn blocks_are_new_for_each_trace_and_each_pass_and_scale_with_the_lengths() {
    let trace = json!({"id": "same", "hash_id_scope": "local", "requests": [request(0.0, &[1, 2], 10, 0.0), request(1.0, &[1, 2, 3], 10, 0.0)]});
    let replayed = replay("-n 8 --scale-lengths 0.3 --dataset", &[trace.clone(), trace]).await;
    assert_eq!(replayed.bodies.iter().map(|body| words(body).len()).collect::<Vec<_>>(), [40, 59].repeat(4));
    assert_eq!(replayed.bodies[0]["max_tokens"], 3);
    assert!([0, 2, 4, 6].iter().all(|first| replayed.common_words(*first, first + 1) >= 38));
    assert!(
        [(0, 2), (0, 4), (0, 6), (2, 4), (2, 6)]
            .iter()
            .all(|(one, other)| replayed.common_words(*one, *other) < 4)
    );
}

#[tokio::test(start_paused = true)]
async fn every_user_gets_a_session_and_a_rate_counts_sessions() {
    let users = replay("-c 3 --max-wait 0s --trace", &[weka("completed")]).await.step.summary;
    assert_eq!((users.requests.ok, users.work.sessions.unwrap().finished), (18, 3));
    let rate =
        replay("--rate 1/s --arrivals constant -n 15 --max-wait 0s --dataset", &[weka("completed")]).await;
    assert_eq!([0, 6, 12].map(|place| rate.starts()[place]), [0, 1000, 2000]);
    let sessions = rate.step.summary.work.sessions.unwrap();
    assert_eq!((sessions.started, sessions.finished), (3, 2), "--requests cut the third short");
}

#[tokio::test(start_paused = true)]
async fn an_mlperf_conversation_is_sent_with_its_tools_and_recorded_calls() {
    let tools = json!([{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]);
    let calls =
        json!([{"id": "a:0", "type": "function", "function": {"name": "bash", "arguments": "{\"c\": 1}"}}]);
    let row = |turn: u32, role: &str, mut rest: Value| {
        (rest["conversation_id"], rest["turn"], rest["role"]) = ("c".into(), turn.into(), role.into());
        rest
    };
    let rows = [
        row(1, "user", json!({"system": "Be brief.", "content": "Fix it", "tools": tools})),
        row(2, "assistant", json!({"reasoning_content": "Look.", "tool_calls": calls})),
        row(
            3,
            "tool",
            json!({"tool_results": [{"tool_call_id": "a:0", "content": "two files"}], "delay_seconds": 0.25}),
        ),
        row(4, "assistant", json!({"content": "Done"})),
        row(5, "user", json!({"content": "Thanks", "delay_seconds": 2})),
    ];
    let replayed = replay("--output-tokens 1 --verbatim --dataset", &rows).await;
    assert_eq!(replayed.starts(), [0, 350, 2450]);
    assert!(replayed.bodies.iter().all(|body| body["tools"] == tools && body.get("tool_choice").is_none()));
    let expected = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Fix it"},
        {"role": "assistant", "content": null, "reasoning_content": "Look.", "tool_calls": calls},
        {"role": "tool", "content": "two files", "tool_call_id": "a:0"},
        {"role": "assistant", "content": "Done"},
        {"role": "user", "content": "Thanks"},
    ]);
    assert_eq!(replayed.bodies[2]["messages"], expected);
}

#[tokio::test(start_paused = true)]
async fn a_tracelab_round_shares_the_prefix_that_it_states() {
    let round = |index: u32, prefix: u32, [asked, answered]: [u32; 2]| {
        let event = |kind: &str, second: u32| json!({"event_type": kind, "timestamp": format!("2026-06-01T05:40:{second:02}Z")});
        json!({"session_id": "s", "round_index": index, "input_tokens_total": 320, "prefix_tokens": prefix, "output_tokens": 1,
            "timing_events": [event("tool_result", asked), event("tool_call", answered)], "tools": [{"tool_name": "Bash"}]})
    };
    let replayed =
        replay("--dataset", &[round(1, 200, [12, 15]), round(0, 300, [0, 10]), round(2, 0, [45, 50])]).await;
    assert_eq!(replayed.starts(), [0, 2100, 32_200]);
    assert!((192..195).contains(&replayed.common_words(0, 1)) && replayed.common_words(1, 2) < 4);

    let row = |index: u32, prefix: u32| json!({"session_id": 1, "round_idx": index, "Prefix Len": prefix, "input_len": 32, "output_len": 1, "tool_wait_after_ms": 700});
    let table = replay("--dataset", &[row(0, 0), row(1, 32)]).await;
    assert_eq!((table.starts(), words(&table.bodies[1]).len()), (vec![0, 800], 64));
}

#[tokio::test(start_paused = true)]
async fn a_bailian_request_waits_for_its_parent_and_for_its_own_time() {
    let row = |id: u32, parent: i32, at: f64, out: u32| json!({"chat_id": id, "parent_chat_id": parent, "timestamp": at, "input_length": 32, "output_length": out, "hash_ids": [0, id]});
    let rows = [
        row(10, -1, 0.0, 20),
        row(11, 99, 0.5, 1),
        row(12, 10, 1.0, 1),
        row(13, 12, 600.0, 1),
        row(14, -1, 7200.0, 1),
    ];
    assert_eq!(replay("--trace", &rows).await.starts(), [0, 2000, 600_000, 500, 7_200_000]);
    assert_eq!(replay("--max-wait 4s --trace", &rows).await.starts(), [0, 2000, 5000, 500, 4500]);
}

#[tokio::test(start_paused = true)]
async fn spans_fan_out_and_in_as_they_were_recorded() {
    let calls = [("plan", 0, 2, 1), ("left", 3, 9, 1), ("right", 3, 5, 30), ("join", 10, 11, 1)];
    let flat = calls.map(|(text, start, end, tokens)| {
        json!({"trace_id": "t", "span_id": text, "start_time": format!("2026-02-25T10:00:{start:02}"), "end_time": format!("2026-02-25T10:00:{end:02}"),
            "attributes": {"gen_ai.input.messages": json!([{"role": "user", "content": text}]).to_string(), "gen_ai.usage.output_tokens": tokens}})
    });
    let otlp = calls.map(|(text, start, end, tokens)| {
        let messages = json!([{"role": "user", "parts": [{"type": "text", "content": text}]}]).to_string();
        json!({"traceId": "t", "spanId": text, "startTimeUnixNano": format!("17000000{start:02}000000000"), "endTimeUnixNano": format!("17000000{end:02}000000000"),
            "attributes": [{"key": "gen_ai.input.messages", "value": {"stringValue": messages}},
                {"key": "gen_ai.usage.output_tokens", "value": {"intValue": tokens.to_string()}}]})
    });
    let tool =
        json!({"trace_id": "t", "span_id": "x", "attributes": {"gen_ai.operation.name": "execute_tool"}});
    let files = [
        vec![json!({"spans": flat})],
        [&flat[..], &[tool]].concat(),
        vec![json!({"resourceSpans": [{"scopeSpans": [{"spans": otlp}]}]})],
    ];
    for rows in files {
        let replayed = replay("--dataset", &rows).await;
        assert_eq!(replayed.starts(), [0, 1100, 1100, 5100]);
        assert_eq!(words(&replayed.bodies[3]), ["join"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_synthetic_sessions_later_turns_have_their_own_size_and_are_grouped_by_depth() {
    let server =
        Scripted::new(|_, body| Script::ok().words(100, 10, 10).usage(words(body).len() as u64, 10).done());
    let run =
        Session::simulate("-n 4 --turns 4 --input-tokens 1000 --turn-tokens 400 --output-tokens 10", server)
            .await;
    assert_eq!(
        run.steps[0].sample.iter().map(|record| record.input_tokens.unwrap()).collect::<Vec<_>>(),
        [1000, 1410, 1820, 2230]
    );
    let depths =
        run.steps[0].summary.work.by_depth.iter().map(|depth| (depth.up_to_tokens, depth.group.requests.ok));
    assert_eq!(depths.collect::<Vec<_>>(), [(1024, 1), (2048, 2), (4096, 1)]);
}

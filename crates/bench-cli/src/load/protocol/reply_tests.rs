//! Streams as real servers send them, each of one model: a token at 100 ms, and then one every 10 ms up to 80.

use serde_json::{Value, json};

use super::{Decoder, Reply};
use crate::data::api::{Api, Dialect};
use crate::data::record::{FaultKind, Outcome, Record};
use crate::load::message::Message;

/// Events, each with the number of the token at whose time it comes.
type Events = Vec<(u64, Value)>;

const LAST: u64 = 79;
/// TPOT and E2E in milliseconds, and the output tokens.
const TRUE_FIGURES: (f64, u64, u32) = (10.0, 890, 80);

fn play_in(api: Api, events: Events) -> Reply {
    let mut decoder = Decoder::new(api, &Dialect::default(), true);
    let mut reply = Reply::new(Record { streamed: true, asked_output_tokens: 80, ..Record::default() });
    let fed = events.into_iter().try_for_each(|(token, event)| {
        let at = 100_000 + 10_000 * token;
        decoder.feed(format!("data: {event}\n\n").as_bytes(), |update| reply.take(update, at))
    });
    reply.conclude(fed.and_then(|()| decoder.finish(|_| {})).map(|()| Outcome::Ok), 10_000_000);
    reply
}

fn play(parts: impl IntoIterator<Item = Events>) -> Record {
    play_in(Api::OpenaiChat, parts.into_iter().flatten().collect()).record
}

fn deltas(tokens: impl IntoIterator<Item = u64>, delta: Value) -> Events {
    tokens.into_iter().map(|token| (token, json!({"choices": [{"delta": delta}]}))).collect()
}

fn words(tokens: impl IntoIterator<Item = u64>) -> Events {
    deltas(tokens, json!({"content": " pear"}))
}

fn finish(token: u64, reason: &str) -> Events {
    vec![(token, json!({"choices": [{"delta": {}, "finish_reason": reason}]}))]
}

fn ending(token: u64, usage: Value) -> Events {
    [finish(token, "length"), vec![(token, json!({"choices": [], "usage": usage}))]].concat()
}

fn total(tokens: u32) -> Value {
    json!({"completion_tokens": tokens})
}

fn with_reasoning(tokens: u32) -> Value {
    json!({"completion_tokens": 80, "completion_tokens_details": {"reasoning_tokens": tokens}})
}

/// Gives each event the count that `count` makes of its token's number.
fn counted(mut events: Events, count: impl Fn(u32) -> u32) -> Events {
    events.iter_mut().for_each(|(token, event)| event["usage"] = total(count(*token as u32)));
    events
}

fn in_fours() -> Events {
    deltas((3..80).step_by(4), json!({"content": " pear pear pear pear"}))
}

fn figures(record: &Record) -> (f64, u64, u32) {
    (record.tpot().unwrap() / 1000.0, record.e2e().unwrap() / 1000, record.output_tokens.unwrap())
}

#[test]
fn hidden_reasoning_is_counted_and_stays_out_of_tpot() {
    for usage in [
        with_reasoning(60),
        json!({"completion_tokens": 80, "reasoning_tokens": 60}),
        json!({"prompt_tokens": 5, "completion_tokens": 20, "total_tokens": 85, "completion_tokens_details": {"reasoning_tokens": 60}}),
        json!({"prompt_tokens": 5, "completion_tokens": 20, "total_tokens": 85}),
    ] {
        let record = play([words(60..80), ending(LAST, usage.clone())]);
        assert_eq!(figures(&record), TRUE_FIGURES, "{usage}");
        assert_eq!((record.reasoning_tokens, record.textless_tokens), (Some(60), Some(60)));
        assert!(!record.tpot_is_estimated());
    }
    let running = play([counted(words(60..80), |token| token + 1), ending(LAST, with_reasoning(60))]);
    assert_eq!(figures(&running), TRUE_FIGURES);
}

#[test]
fn a_summary_does_not_pass_for_the_reasoning() {
    let summary = deltas([30, 31, 50], json!({"reasoning": " hmm"}));
    let record = play([summary, words(60..80), ending(LAST, with_reasoning(60))]);
    assert_eq!((figures(&record), record.textless_tokens), (TRUE_FIGURES, Some(57)));
}

#[test]
fn streamed_reasoning_is_not_taken_for_hidden() {
    for field in ["reasoning_content", "content"] {
        let record =
            play([deltas(0..60, json!({field: " hmm"})), words(60..80), ending(LAST, with_reasoning(60))]);
        assert_eq!((figures(&record), record.textless_tokens), (TRUE_FIGURES, None), "{field}");
    }
}

#[test]
fn the_other_apis_tell_of_hidden_reasoning_too() {
    let usage = |name: &str| json!({"output_tokens": 80, "output_tokens_details": {name: 60}});
    for (api, delta, last) in [
        (
            Api::Anthropic,
            json!({"type": "content_block_delta", "delta": {"text": " pear"}}),
            json!({"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": usage("thinking_tokens")}),
        ),
        (
            Api::OpenaiResponses,
            json!({"type": "response.output_text.delta", "delta": " pear"}),
            json!({"type": "response.completed", "response": {"usage": usage("reasoning_tokens")}}),
        ),
    ] {
        let events = (60..80).map(|token| (token, delta.clone())).chain([(LAST, last)]).collect();
        assert_eq!(figures(&play_in(api, events).record), TRUE_FIGURES, "{api}");
    }
}

#[test]
fn tokens_after_the_last_text_are_timed() {
    for visible in [1, 20, 72] {
        for events in [words(0..visible), counted(words(0..visible), |token| token + 1)] {
            let record = play([events, ending(LAST, total(80))]);
            assert_eq!((figures(&record), record.textless_tokens), (TRUE_FIGURES, Some(80 - visible as u32)));
            assert!(record.gaps().all(|gap| gap == 10_000) && !record.tpot_is_estimated());
        }
    }
    let both = play([words(40..50), ending(LAST, with_reasoning(40))]);
    assert_eq!((figures(&both), both.textless_tokens), (TRUE_FIGURES, Some(70)));
}

#[test]
fn a_late_finish_reason_is_no_tail() {
    for (events, tokens) in [(words(0..80), 80), (words(0..80), 81), (words(0..80), 84), (in_fours(), 80)] {
        let record = play([events, ending(LAST + 50, total(tokens))]);
        assert_eq!((record.e2e(), record.textless_tokens), (Some(890_000), None));
    }
}

#[test]
fn counts_are_found_in_other_places_and_under_other_names() {
    for last in [
        json!({"choices": [{"delta": {}, "finish_reason": "length", "usage": total(80)}]}),
        json!({"choices": [{"finish_reason": "length"}], "x_groq": {"usage": total(80)}}),
        json!({"choices": [{"finish_reason": "length"}], "timings": {"predicted_n": 80}}),
        json!({"choices": [{"finish_reason": "length"}], "usage": {"output_tokens": 80.0, "prompt_tokens": -1}}),
    ] {
        let record = play([in_fours(), vec![(LAST, last.clone())]]);
        assert_eq!(figures(&record), TRUE_FIGURES, "{last}");
        assert!(record.tpot_is_estimated());
    }
}

#[test]
fn a_lone_first_token_is_not_taken_for_a_bundle() {
    let later = deltas((4..80).step_by(4), json!({"content": " pear pear pear pear"}));
    assert_eq!(play([words(0..1), later, ending(76, total(77))]).tpot(), Some(10_000.0));
}

#[test]
fn each_chunks_count_is_kept_however_the_server_reckons() {
    for events in [counted(in_fours(), |token| token + 1), counted(in_fours(), |_| 4)] {
        let record = play([events, finish(LAST, "length")]);
        assert_eq!((figures(&record), record.chunk_tokens), (TRUE_FIGURES, vec![4; 20]));
    }
    let repeated_total = play([counted(words(0..80), |_| 80), finish(LAST, "length")]);
    assert_eq!((figures(&repeated_total), repeated_total.first_chunk_tokens), (TRUE_FIGURES, None));
}

#[test]
fn reasoning_may_come_as_typed_parts() {
    for delta in [
        json!({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": " hmm"}]}]}),
        json!({"content": [{"type": "reasoning", "summary": [{"text": " hmm"}]}]}),
        json!({"content": null, "reasoning_details": [{"type": "reasoning.text", "text": " hmm"}]}),
        json!({"reasoning": " hmm", "reasoning_details": [{"text": " hmm"}]}),
    ] {
        let answer = deltas(40..80, json!({"content": [{"type": "text", "text": " pear"}]}));
        let record = play([deltas(0..40, delta.clone()), answer, ending(LAST, total(80))]);
        assert_eq!((figures(&record), record.answer_us), (TRUE_FIGURES, Some(500_000)), "{delta}");
        assert_eq!(record.output_chars, 40 * 4 + 40 * 5);
    }
}

fn choice(index: u64) -> Value {
    json!({"index": index, "delta": {"content": format!(" c{index}")}})
}

#[test]
fn several_choices_are_timed_by_one() {
    let in_turns = (0..160).map(|n| (n / 2, json!({"choices": [choice(n % 2)]}))).collect();
    let together = (0..80).map(|token| (token, json!({"choices": [choice(0), choice(1)]}))).collect();
    for events in [in_turns, together] {
        let Reply { record, text, .. } =
            play_in(Api::OpenaiChat, [events, ending(LAST, total(160))].concat());
        assert_eq!((figures(&record), record.choices), ((10.0, 890, 160), Some(2)));
        assert!(record.gaps().all(|gap| gap == 10_000) && text == " c0".repeat(80));
    }
    let uneven =
        (0..160).filter(|n| n % 2 == 1 || *n < 40).map(|n| (n / 2, json!({"choices": [choice(n % 2)]})));
    assert_eq!(figures(&play([uneven.collect(), ending(LAST, total(100))])), (10.0, 890, 100));
}

#[test]
fn an_index_that_numbers_chunks_or_blocks_makes_no_choices() {
    for per_index in [1, 40] {
        let events = (0..80).map(|token| (token, json!({"choices": [choice(token / per_index)]}))).collect();
        let record = play([events, ending(LAST, total(80))]);
        assert_eq!((figures(&record), record.choices), (TRUE_FIGURES, None));
    }
}

#[test]
fn a_finish_reason_can_fail_the_request() {
    let fails = |tokens: u64, reason: &str| {
        let fault = play([words(0..tokens), finish(tokens - 1, reason)]).error;
        fault.is_some_and(|fault| fault.kind == FaultKind::StreamError && fault.message.contains(reason))
    };
    for reason in ["abort", "error", "network_error", "Cancelled", "insufficient_system_resource"] {
        assert!(fails(5, reason) && fails(80, reason), "{reason}");
    }
    assert!(fails(5, "upstream_gone") && !fails(80, "upstream_gone"));
    for reason in ["stop", "STOP", "eos_token", "tool_calls", "content_filter"] {
        assert!(!fails(5, reason), "{reason}");
    }
}

#[test]
fn an_error_is_found_flat_or_inside_a_choice() {
    for event in
        [json!({"object": "error", "message": "full"}), json!({"choices": [{"error": {"message": "full"}}]})]
    {
        let fault = play([words(0..3), vec![(3, event)]]).error.unwrap();
        assert_eq!((fault.kind, &*fault.message), (FaultKind::StreamError, "full"));
    }
}

#[test]
fn a_reply_without_output_shows_what_the_server_sent() {
    for (body, kind, words) in [
        (
            r#"{"id":"x","base_resp":{"status_code":1008,"status_msg":"no credit"}}"#,
            FaultKind::Empty,
            "status_code: 1008, status_msg: no credit",
        ),
        (
            "data: {\"choices\":[{\"finish_reason\":\"content_filter\"}]}\n\ndata: [DONE]\n\n",
            FaultKind::Empty,
            "finish_reason: content_filter",
        ),
        ("data: {\"detail\":\"no credit\"}\n\n", FaultKind::Truncated, "detail: no credit"),
        ("<h1>Sign in</h1>\n", FaultKind::Truncated, "<h1>Sign in</h1>"),
    ] {
        let mut decoder = Decoder::new(Api::OpenaiChat, &Dialect::default(), true);
        let fault = decoder.feed(body.as_bytes(), |_| {}).and_then(|()| decoder.finish(|_| {})).unwrap_err();
        assert_eq!(fault.kind, kind, "{body}");
        assert!(fault.message.ends_with(&format!("; the server sent {words}")), "{fault}");
    }
}

#[test]
fn a_prompt_that_an_error_quotes_is_not_kept() {
    let mut reply = play_in(Api::OpenaiChat, vec![(0, json!({"error": "cannot parse 'my private diary'"}))]);
    reply.hide_prompt(&[Message::user("my private diary")]);
    assert_eq!(reply.record.error.unwrap().message, "cannot parse '[prompt]'");
}

use clap::ValueEnum;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::Decoder;
use crate::data::api::{Api, Dialect};
use crate::data::record::FaultKind;
use crate::load::protocol::SIZE_LIMIT;
use crate::load::protocol::testing::{capture, framed, unhex};
use crate::load::protocol::update::Update;

/// The texts of a reply's chunks, all its updates written out, and how it ended.
#[derive(Debug, Default, PartialEq)]
pub struct Decoded {
    pub texts: Vec<String>,
    pub updates: Vec<String>,
    pub fault: Option<FaultKind>,
}

pub fn decode<'a>(api: Api, stream: bool, reads: impl IntoIterator<Item = &'a [u8]>) -> Decoded {
    let mut decoded = Decoded::default();
    let mut keep = |update: Update| {
        decoded.texts.extend(update.has_output().then(|| update.text.to_string()));
        decoded.updates.push(format!("{update:?}"));
    };
    let mut decoder = Decoder::new(api, &Dialect::default(), stream);
    let fed = reads.into_iter().try_for_each(|read| decoder.feed(read, &mut keep));
    decoded.fault = fed.and_then(|()| decoder.finish(&mut keep)).err().map(|fault| fault.kind);
    decoded
}

fn chat(bytes: &str) -> Decoded {
    decode(Api::OpenaiChat, true, [bytes.as_bytes()])
}

fn delta(text: &str) -> String {
    format!("data: {{\"choices\":[{{\"delta\":{{\"content\":\"{text}\"}}}}]}}\n\n")
}

const DONE: &str = "data: [DONE]\n\n";

#[test]
fn a3_a_character_split_across_reads_stays_whole() {
    let stream = delta("€😀") + DONE;
    let decoded = decode(Api::OpenaiChat, true, stream.as_bytes().chunks(1));
    assert_eq!((decoded.texts, decoded.fault), (vec!["€😀".to_owned()], None));
}

#[test]
fn a5_every_legal_form_gives_the_same_events() {
    let plain = delta("a") + &delta("b") + DONE;
    let forms = [
        plain.replace('\n', "\r\n"),
        plain.replace('\n', "\r"),
        plain.replace("data: ", "data:"),
        plain.replace("\"choices\":", "\"choices\":\ndata: "),
        plain.replace("data: {", "event: chunk\nid: 7\nretry: 5\ndata: {"),
        plain.replace("}\n\n", "}\nevent: chunk\n\n\n: ping\n\ndata:\n\n"),
        format!("\u{feff}{plain}"),
        plain.trim_end().to_owned(),
    ];
    assert_eq!(chat(&plain).texts, ["a", "b"]);
    for form in forms {
        assert_eq!(chat(&form), chat(&plain), "{form:?}");
        assert_eq!(
            decode(Api::OpenaiChat, true, form.as_bytes().chunks(1)),
            chat(&plain),
            "{form:?} bytewise"
        );
    }
}

#[test]
fn a6_unicode_separators_do_not_end_a_line() {
    let text = "a\u{85}b\u{2028}c\u{2029}d";
    assert_eq!(chat(&(delta(text) + DONE)).texts, [text]);
    assert_eq!(chat(&format!("event: e\n{}{DONE}", delta(text))).texts, [text]);
}

#[test]
fn a7_large_events_and_crowded_reads_are_parsed() {
    let large = delta(&"x".repeat(1 << 20)) + DONE;
    assert_eq!(decode(Api::OpenaiChat, true, large.as_bytes().chunks(1000)).texts[0].len(), 1 << 20);
    assert_eq!(chat(&(delta("x").repeat(500) + DONE)).texts.len(), 500);
}

#[test]
fn a7_an_endless_line_event_or_body_fails_at_the_limit_and_names_it() {
    let data_line = format!("data: {}\n", "x".repeat(4089));
    for (stream, read) in [(true, "x".repeat(4096)), (true, data_line), (false, "x".repeat(4096))] {
        let mut decoder = Decoder::new(Api::OpenaiChat, &Dialect::default(), stream);
        let fault =
            (0..SIZE_LIMIT / 4096 + 2).find_map(|_| decoder.feed(read.as_bytes(), |_| {}).err()).unwrap();
        assert_eq!(fault.kind, FaultKind::TooLarge);
        assert!(fault.message.contains("8 MiB"));
    }
}

#[test]
fn a9_a_stream_that_dies_is_no_success() {
    let five = delta("x").repeat(5);
    assert_eq!(
        chat(&format!("{five}data: {{\"error\":{{\"message\":\"oom\"}}}}\n\n{DONE}")).fault,
        Some(FaultKind::StreamError)
    );
    assert_eq!(chat(&five).fault, Some(FaultKind::Truncated));
    let finished = five + "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"length\"}]}\n\n";
    assert_eq!(chat(&finished).fault, None);
    assert_eq!(chat(&(finished + "data: {\"usage\":{\"prompt_t")).fault, Some(FaultKind::Truncated));
}

#[test]
fn plain_json_in_place_of_a_stream_is_read_as_one_message() {
    assert_eq!(chat("\n{\"choices\":[{\"message\":{\"content\":\"all\"}}]}").texts, ["all"]);
    assert_eq!(chat("{\"error\":\"busy\"}").fault, Some(FaultKind::StreamError));
}

#[test]
fn an_event_named_error_fails_whatever_its_data() {
    for data in ["busy", "{\"reason\":\"busy\"}"] {
        let stream = format!("{}event: error\ndata: {data}\n\n{DONE}", delta("x"));
        assert_eq!(chat(&stream).fault, Some(FaultKind::StreamError), "{data}");
    }
}

#[test]
fn invalid_utf8_fails_at_once() {
    let mut decoder = Decoder::new(Api::OpenaiChat, &Dialect::default(), true);
    assert_eq!(decoder.feed(b"data: \xff\n", |_| {}).unwrap_err().kind, FaultKind::BadResponse);
}

/// Pieces of streams, sound and broken, which random bytes alone would never form.
fn piece() -> impl Strategy<Value = Vec<u8>> {
    let fixed = prop::sample::select(vec![
        "\n",
        "\r",
        "\r\n",
        "\n\n",
        ":",
        ": ping\n",
        "data",
        "data:",
        "data: ",
        "event: e\n",
        "\u{feff}",
        " ",
        "{",
        "{}",
        DONE,
        "data: {\"choices\":[{\"text\":\"é\",\"finish_reason\":\"stop\"}]}\n\n",
        "data: {\"usage\":\ndata: {\"completion_tokens\":3}}\r\n\r\n",
    ]);
    prop_oneof![
        6 => fixed.prop_map(|text| text.as_bytes().to_vec()),
        6 => "[a-z €😀]{0,5}".prop_map(|text| delta(&text).into_bytes()),
        1 => prop::collection::vec(any::<u8>(), 0..4),
    ]
}

/// The messages of one API: recorded ones, and for the rest what its source says.
fn messages(api: Api) -> Vec<Vec<u8>> {
    let split = |names: &[&str], ending: &str| -> Vec<Vec<u8>> {
        let bodies: String = names.iter().map(|name| capture(name).body).collect();
        bodies.split_inclusive(ending).map(Into::into).collect()
    };
    let events =
        |messages: &[&str]| messages.iter().map(|json| format!("data:{json}\n\n").into_bytes()).collect();
    match api {
        Api::OpenaiChat => {
            split(&["vllm/v1_chat_stream_continuous_usage", "vllm-rs/v1_chat_error_midstream"], "\n\n")
        }
        Api::OpenaiCompletions => split(&["vllm/v1_completions_stream_multibyte"], "\n\n"),
        Api::OpenaiResponses => split(&["llama.cpp/responses_stream"], "\n\n"),
        Api::Anthropic => split(&["llama.cpp/messages_stream"], "\n\n"),
        Api::Triton => split(&["triton/stream_ok", "triton/stream_error_midstream"], "\n\n"),
        Api::TritonGrpc => {
            split(&["triton/grpc_stream_ok_with_empty_final", "triton/grpc_error_midstream"], "\n")
                .iter()
                .map(|line| framed(&unhex(str::from_utf8(line).unwrap().trim())))
                .collect()
        }
        Api::Llamacpp => split(&["llama.cpp/native_completion_stream"], "\n\n"),
        Api::Ollama => split(&["ollama/api_chat_stream_emoji", "ollama/api_generate_stream"], "\n"),
        Api::Tgi => events(&[
            r#"{"token":{"text":"é","special":false},"generated_text":null}"#,
            r#"{"token":{"text":"</s>","special":true},"generated_text":"é","details":{"generated_tokens":4294967295}}"#,
        ]),
        Api::Sglang => events(&[
            r#"{"text":"a\ufffd","meta_info":{"completion_tokens":1}}"#,
            r#"{"text":"a😀","meta_info":{"completion_tokens":2}}"#,
            r#"{"text":"é","meta_info":{"finish_reason":{"type":"length"}}}"#,
            "[DONE]",
        ]),
        Api::OpenaiEmbeddings | Api::OllamaEmbeddings | Api::TeiEmbeddings => {
            vec![
                br#"{"data":[{"index":0,"embedding":[0.5]}],"usage":{"prompt_tokens":3}}"#.into(),
                b"[[1e-3],[2]]".into(),
            ]
        }
        Api::Rerank | Api::CohereRerank | Api::TeiRerank => {
            vec![br#"{"results":[{"index":1,"relevance_score":0.5}]}"#.into()]
        }
        Api::Transcription => events(&[
            r#"{"type":"transcript.text.delta","delta":"é"}"#,
            r#"{"choices":[{"delta":{"content":"a"},"finish_reason":"stop"}]}"#,
            r#"{"type":"transcript.text.done","text":"é","usage":{"seconds":1e300}}"#,
        ]),
    }
}

/// Mostly one API's messages in any order, some with a byte changed or their end cut off.
fn stream() -> impl Strategy<Value = (Api, Vec<Vec<u8>>)> {
    prop::strategy::Union::new(Api::value_variants().iter().map(|&api| {
        let message = prop::sample::select(messages(api)).boxed();
        let damaged = (message.clone(), any::<prop::sample::Index>(), any::<Option<u8>>()).prop_map(
            |(mut bytes, at, byte)| {
                let at = at.index(bytes.len());
                match byte {
                    Some(byte) => bytes[at] = byte,
                    None => bytes.truncate(at),
                }
                bytes
            },
        );
        (Just(api), prop::collection::vec(prop_oneof![12 => message, 1 => damaged, 1 => piece()], 0..10))
    }))
}

fn cut<'a>(bytes: &'a [u8], sizes: &[usize]) -> Vec<&'a [u8]> {
    let (mut reads, mut rest) = (Vec::new(), bytes);
    for size in sizes.iter().cycle() {
        let Some((read, later)) = rest.split_at_checked(*size) else { break };
        reads.push(read);
        rest = later;
    }
    reads.push(rest);
    reads
}

#[test]
fn a_broken_grpc_stream_is_no_success() {
    let grpc = |bytes: &[u8]| decode(Api::TritonGrpc, true, [bytes]).fault;
    let word = &messages(Api::TritonGrpc)[0];
    assert_eq!((grpc(word), grpc(&word[..9])), (Some(FaultKind::Truncated), Some(FaultKind::Truncated)));
    assert_eq!(grpc(&[0, 255, 255, 255, 255]), Some(FaultKind::TooLarge));
    assert_eq!(grpc(b"<html>"), Some(FaultKind::BadResponse));
}

#[test]
fn a_last_line_needs_no_ending_but_must_be_whole() {
    let ollama = |text: &str| decode(Api::Ollama, true, [text.as_bytes()]).fault;
    assert_eq!(ollama("{\"response\":\"a\"}\n\n{\"done\":true}"), None);
    assert_eq!(ollama("{\"response\":\"a\"}\n{\"done\":tr"), Some(FaultKind::Truncated));
    assert_eq!(ollama("{\"response\":\"a\",\"done\":false}\n"), Some(FaultKind::Truncated));
    assert_eq!(ollama("{\"response\":\"a\"}\n{\"error\":\"oom\"}\n"), Some(FaultKind::StreamError));
}

proptest! {
    // `PROPTEST_CASES=1000000` turns this into a long fuzzing run.
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_split_of_the_same_bytes_gives_the_same_events(
        pieces in prop::collection::vec(piece(), 0..14),
        sizes in prop::collection::vec(1..40_usize, 1..9),
    ) {
        let bytes = pieces.concat();
        let reads = cut(&bytes, &sizes);
        for (api, stream) in Api::value_variants().iter().flat_map(|api| [(*api, true), (*api, false)]) {
            prop_assert_eq!(decode(api, stream, reads.clone()), decode(api, stream, [bytes.as_slice()]));
        }
    }

    #[test]
    fn any_split_of_each_apis_own_messages_gives_the_same_events(
        (api, pieces) in stream(),
        sizes in prop::collection::vec(1..200_usize, 1..9),
    ) {
        let bytes = pieces.concat();
        for stream in [true, false] {
            prop_assert_eq!(decode(api, stream, cut(&bytes, &sizes)), decode(api, stream, [bytes.as_slice()]));
        }
    }
}

//! Every protocol against what real servers sent, and what each sends.

use serde_json::{Value, json};

use super::kserve::{self, InferRequest};
use super::testing::{CAPTURES, Capture, capture, framed, read, request, unhex};
use super::{Ask, error_text};
use crate::data::api::{Api, Dialect, TritonInput, TritonModel};
use crate::data::text::excerpt;
use crate::load::address::Address;
use crate::load::message::{Message, Role};

/// `None` for a page that is no answer to a prompt.
fn describe(Capture { route, stream, status, body }: Capture) -> Option<String> {
    let (api, bytes) = if route.starts_with("/inference.") {
        (Api::TritonGrpc, body.lines().flat_map(|line| framed(&unhex(line))).collect())
    } else {
        (
            Address::parse(&format!("h{route}")).unwrap().api.filter(|_| !route.ends_with("/config"))?,
            body.clone().into_bytes(),
        )
    };
    if status != 200 {
        return Some(format!("HTTP {status}: {:?}", excerpt(&error_text(&body), 70)));
    }
    let count = |tokens: Option<u32>| tokens.map_or("-".into(), |tokens| tokens.to_string());
    Some(match read(api, stream, bytes) {
        Ok(answer) => format!(
            "{:?} chunks={} in={} cached={} out={} {}",
            answer.text,
            answer.chunks,
            count(answer.input),
            count(answer.cached),
            count(answer.output),
            answer.finish_reason.as_deref().unwrap_or("-")
        ),
        Err(fault) => format!("fails: {fault}"),
    })
}

#[test]
fn recorded_replies_give_their_text_counts_and_errors() {
    let list = |folder: &str| {
        std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap())
    };
    let mut lines = Vec::new();
    for server in list(CAPTURES) {
        for file in list(&format!("{CAPTURES}/{server}")) {
            let name = format!("{server}/{}", file.trim_end_matches(".txt"));
            lines.extend(describe(capture(&name)).map(|outcome| format!("{name}: {outcome}")));
        }
    }
    lines.sort();
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn a_grpc_request_equals_that_of_tritons_own_client() {
    const RECORDED: &str = "0a08656e73656d626c651a013122280a22747269746f6e5f656e61626c655f656d7074795f66696e616c5f7265737\
        06f6e7365120208012a170a0a746578745f696e707574120542595445531a0201012a170a0a6d61785f746f6b656e731205494e5433321a0\
        201012a120a0673747265616d1204424f4f4c1a0201013a090500000048656c6c6f3a04030000003a0101";
    let inputs = [("text_input", "BYTES"), ("max_tokens", "INT32"), ("stream", "BOOL")]
        .map(|(name, datatype)| TritonInput { name: name.into(), datatype: datatype.into() });
    let triton = Some(TritonModel { inputs: inputs.into(), batched: true, decoupled: true });
    let (_, body) = request(Api::TritonGrpc, &Dialect { triton, ..Dialect::default() }, true);
    let mut sent: InferRequest = kserve::only_message(&body).unwrap();
    sent.inputs.reverse();
    sent.raw_input_contents.reverse();
    assert_eq!(sent, kserve::decode(&unhex(RECORDED)).unwrap());
}

#[test]
fn every_api_carries_a_whole_conversation() {
    let messages =
        [(Role::System, "Be brief."), (Role::User, "Hi"), (Role::Assistant, "Hello"), (Role::User, "Bye")]
            .map(|(role, content)| Message::new(role, content));
    let dialect = Dialect { temperature: Some(0.0), ignore_eos: true, ..Dialect::default() };
    let line = |api: Api, stream| {
        let ask = Ask {
            model: "m",
            messages: &messages,
            output_tokens: 20,
            stream,
            dialect: &dialect,
            constraints: None,
            repeats: Default::default(),
        };
        format!("{api} {} {}", api.protocol().route(&ask), api.protocol().body(&ask))
    };
    let lines: Vec<String> = Api::generating().flat_map(|api| [line(api, true), line(api, false)]).collect();
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn every_api_is_known_again_by_its_route() {
    for api in Api::all().filter(|api| !api.protocol().is_grpc()) {
        let (route, _) = request(api, &Dialect::default(), true);
        let named = Address::parse(&format!("h{route}")).unwrap().api;
        assert_eq!(named, (route != "/generate").then_some(api), "{route}");
    }
}

#[test]
fn ollamas_other_route_takes_one_text() {
    let (route, body) = request(Api::Ollama, &Dialect { single_prompt: true, ..Dialect::default() }, false);
    let expected =
        json!({"model": "ensemble", "stream": false, "options": {"num_predict": 3}, "prompt": "Hello"});
    assert_eq!((&*route, serde_json::from_slice::<Value>(&body).unwrap()), ("/api/generate", expected));
}

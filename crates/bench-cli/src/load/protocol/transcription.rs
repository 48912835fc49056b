//! OpenAI's audio transcriptions: a form with a file, and a transcript that may be streamed.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use serde_json::{Value, json};
use url::Url;

use super::ask::Ask;
use super::finish::is_given;
use super::interface::{Accepts, Parser, Protocol};
use super::update::{Update, Usage};
use super::{discovery, json, openai};
use crate::data::api::Dialect;
use crate::data::record::{Fault, FaultKind};
use crate::load::message::Message;

const ROUTE: &str = "/v1/audio/transcriptions";
/// Its boundary is too long to stand in a sound by chance.
const CONTENT_TYPE: &str = "multipart/form-data; boundary=llmbench-5f0c2a9e7b314d68a1c4e9b2d7f03a56";

pub struct Transcription;

impl Protocol for Transcription {
    fn route(&self, _: &Ask) -> String {
        ROUTE.into()
    }

    /// The form's fields.
    fn body(&self, ask: &Ask) -> Value {
        let mut body = json!({"model": ask.model});
        ask.add_sampling(&mut body);
        if ask.stream {
            body["stream"] = true.into();
            if ask.dialect.stream_usage {
                body["stream_include_usage"] = true.into();
            }
        }
        body
    }

    fn encode(&self, ask: &Ask, body: Value) -> Bytes {
        let boundary = CONTENT_TYPE.rsplit('=').next().unwrap_or_default();
        let mut form = Vec::new();
        let mut add = |name: &str, rest_of_head: &str, content: &[u8]| {
            let name = name.replace(['"', '\r', '\n'], "_");
            let head = format!(
                "--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"{rest_of_head}\r\n\r\n"
            );
            [head.as_bytes(), content, b"\r\n"].into_iter().for_each(|bytes| form.extend_from_slice(bytes));
        };
        for (name, value) in body.as_object().into_iter().flatten() {
            // A form repeats the field for each item of a list.
            for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
                add(name, "", value.as_str().map_or_else(|| value.to_string(), str::to_owned).as_bytes());
            }
        }
        if let Some(sound) = ask.messages.iter().flat_map(Message::media).next() {
            let head =
                format!("; filename=\"audio.{}\"\r\nContent-Type: {}", sound.format, sound.mime_type());
            add("file", &head, sound.bytes());
        }
        form.extend_from_slice(format!("--{boundary}--\r\n").as_bytes());
        form.into()
    }

    fn content_type(&self) -> Option<&'static str> {
        Some(CONTENT_TYPE)
    }

    fn accepts(&self, _: &Dialect) -> Accepts {
        Accepts { audio: true, ..Accepts::default() }
    }

    fn headers(&self, url: &Url, key: Option<&HeaderValue>) -> HeaderMap {
        openai::headers(url, key)
    }

    fn parser(&self, _: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader::default())
    }

    fn routes(&self) -> &'static [&'static str] {
        &[ROUTE]
    }
}

/// Reads a whole reply, vLLM's chat-like stream, OpenAI's typed events, and bare text.
#[derive(Default)]
struct Reader {
    has_text: bool,
    /// Pieces have come of a text that a later event repeats whole.
    has_deltas: bool,
}

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        // transformers streams bare text, with no end marker, and `response_format` can ask for it.
        if !json::is_done(message) && !message.trim_start().starts_with(['{', '<']) {
            self.has_text = true;
            return Ok(Update {
                text: message.into(),
                results: message.is_empty().then_some(1),
                finish_reason: Some("stop".into()),
                ..Update::default()
            });
        }
        let reply = if json::is_done(message) { json!({"type": "done"}) } else { json::parse(message)? };
        if !reply["error"].is_null() {
            return Err(json::stream_error(message));
        }
        let (choice, usage) = (&reply["choices"][0], &reply["usage"]);
        let end = reply["type"].as_str().is_some_and(|kind| kind.ends_with("done"));
        // Without a type it is the whole reply, or a segment of a stream that has no end marker.
        let may_be_last = reply["type"].is_null() && reply["text"].is_string();
        if !may_be_last && reply["type"].is_null() && reply["choices"].is_null() {
            return Err(Fault::new(
                FaultKind::BadResponse,
                format!("no transcript in {}", json::words_in(message)),
            )
            .about(message));
        }
        // A segment repeats its deltas, and the last event all that came before it.
        let is_repeated = if end { self.has_text } else { self.has_deltas };
        let delta = reply["delta"].as_str().or(choice["delta"]["content"].as_str());
        self.has_deltas = delta.is_some() || self.has_deltas && !reply["text"].is_string();
        let text = delta.or(reply["text"].as_str().filter(|_| !is_repeated)).unwrap_or_default();
        self.has_text |= !text.is_empty();
        let count = |names: [&str; 2]| names.into_iter().find_map(|name| discovery::tokens(&usage[name]));
        Ok(Update {
            text: text.to_owned().into(),
            // A sound without speech has an empty transcript, which is no failure.
            results: ((end || may_be_last) && !self.has_text).then_some(1),
            // `usage` is what is billed, in whole seconds.
            audio_s: [&reply["duration"], &usage["seconds"]].into_iter().find_map(seconds),
            usage: Usage {
                input: count(["prompt_tokens", "input_tokens"]),
                output: count(["completion_tokens", "output_tokens"]),
                ..Usage::default()
            },
            finish_reason: choice["finish_reason"]
                .as_str()
                .filter(|reason| is_given(reason))
                .or(may_be_last.then_some("stop"))
                .map(|reason| reason.to_owned().into()),
            end,
            ..Update::default()
        })
    }
}

/// Some servers write it as a string.
fn seconds(length: &Value) -> Option<f64> {
    let seconds = length.as_f64().or_else(|| length.as_str()?.trim().parse().ok());
    seconds.filter(|seconds| seconds.is_finite() && *seconds > 0.0)
}

#[cfg(test)]
mod tests {
    use super::{Parser, Reader};
    use crate::data::api::Api;
    use crate::data::record::FaultKind;
    use crate::load::protocol::testing::{Answer, events, read};

    #[test]
    fn every_segment_of_a_stream_is_read_once() {
        let segment =
            |text: &str| format!(r#"{{"type":"transcript.text.segment","speaker":"A","text":"{text}"}}"#);
        let (first, second) = (segment("Hi"), segment(" you"));
        let done =
            r#"{"type":"transcript.text.done","text":"Hi you","usage":{"input_tokens":9,"output_tokens":2}}"#;
        let delta = r#"{"type":"transcript.text.delta","delta":"Hi"}"#;
        for stream in [&[&*first, &second, done][..], &[delta, &first, &second, done]] {
            assert_eq!(
                read(Api::Transcription, true, events(stream)),
                Ok(Answer::of("Hi you", 2).counts(9, 2))
            );
        }
        assert_eq!(read(Api::Transcription, true, events(&[&first])), Err(FaultKind::Truncated));
        let untyped = events(&[r#"{"text":"Hi"}"#, r#"{"text":" you"}"#]);
        assert_eq!(read(Api::Transcription, true, untyped).unwrap().text, "Hi you");
    }

    #[test]
    fn the_exact_length_comes_before_the_billed_one() {
        for (reply, seconds) in [
            (r#"{"text":"a","duration":2.1,"usage":{"seconds":3}}"#, Some(2.1)),
            (r#"{"text":"a","duration":"2.1"}"#, Some(2.1)),
            (r#"{"text":"a","duration":0,"usage":{"seconds":3}}"#, Some(3.0)),
            (r#"{"text":"a","duration":"NaN"}"#, None),
        ] {
            assert_eq!(Reader::default().parse(reply).unwrap().audio_s, seconds, "{reply}");
        }
    }

    #[test]
    fn each_form_of_reply_gives_its_transcript_once() {
        let typed = [
            r#"{"type":"transcript.text.delta","delta":"Hi"}"#,
            r#"{"type":"transcript.text.done","text":"Hi"}"#,
        ];
        let chat_like = [
            r#"{"choices":[{"delta":{"content":"Hi"}}]}"#,
            r#"{"choices":[],"usage":{"completion_tokens":1}}"#,
            "[DONE]",
        ];
        for (stream, body, text) in [
            (true, events(&typed), Ok("Hi")),
            (true, events(&chat_like), Ok("Hi")),
            (true, events(&["H", "i"]), Ok("Hi")),
            (true, events(&typed[..1]), Err(FaultKind::Truncated)),
            (false, r#"{"text":""}"#.into(), Ok("")),
            (false, r#"{"detail":"busy"}"#.into(), Err(FaultKind::BadResponse)),
            (false, "<html>".into(), Err(FaultKind::BadResponse)),
        ] {
            assert_eq!(
                read(Api::Transcription, stream, &body).map(|answer| answer.text),
                text.map(String::from),
                "{body}"
            );
        }
    }
}

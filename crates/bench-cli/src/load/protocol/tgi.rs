//! The native API of Hugging Face's Text Generation Inference.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::ask::Ask;
use super::discovery::{Answer, ServedModel, Server, page, tokens};
use super::interface::{ModelField, Parser, Protocol};
use super::json::{self, Text, non_empty};
use super::metrics::{Quantity, Series};
use super::update::{Update, Usage};
use crate::data::api::Dialect;
use crate::data::record::Fault;

const STREAM: &str = "/generate_stream";
const WHOLE: &str = "/generate";

pub struct Generate;

impl Protocol for Generate {
    fn route(&self, ask: &Ask) -> String {
        if ask.stream { STREAM } else { WHOLE }.into()
    }

    fn body(&self, ask: &Ask) -> Value {
        let mut parameters = json!({"max_new_tokens": ask.output_tokens, "details": true});
        if let Some(temperature) = ask.dialect.temperature {
            // TGI refuses a temperature of 0.
            parameters["do_sample"] = (temperature > 0.0).into();
            if temperature > 0.0 {
                parameters["temperature"] = temperature.into();
            }
        }
        json!({"parameters": parameters, "inputs": ask.prompt()})
    }

    fn has_ignore_eos(&self, _: &Dialect) -> bool {
        false
    }

    fn parser(&self, _: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader { tokens: 0 })
    }

    fn routes(&self) -> &'static [&'static str] {
        &[STREAM, WHOLE]
    }

    fn model_field(&self) -> ModelField {
        ModelField::Absent
    }

    fn models<'a>(&'a self, server: &'a dyn Server) -> Answer<'a, Vec<ServedModel>> {
        Box::pin(async move {
            let info = page(server, "/info").await?;
            Ok(ServedModel::read(&info["model_id"], tokens(&info["max_total_tokens"])).into_iter().collect())
        })
    }

    fn quantity(&self, series: &Series) -> Option<Quantity> {
        Some(match series.name_after("tgi")? {
            "queue_size" => Quantity::Queued,
            "batch_current_size" => Quantity::Running,
            _ => return None,
        })
    }
}

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow)]
    token: Option<Token<'a>>,
    /// The whole answer, which the last event of a stream repeats.
    #[serde(borrow)]
    generated_text: Option<Text<'a>>,
    #[serde(borrow)]
    details: Option<Details<'a>>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Token<'a> {
    #[serde(borrow)]
    text: Option<Text<'a>>,
    special: Option<bool>,
}

#[derive(Default, Deserialize)]
struct Details<'a> {
    #[serde(borrow)]
    finish_reason: Option<Text<'a>>,
    generated_tokens: Option<u32>,
    input_length: Option<u32>,
}

struct Reader {
    /// Each event is one token.
    tokens: u32,
}

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        let reply: Reply = json::parse(message)?;
        if reply.error.is_some() {
            return Err(json::stream_error(message));
        }
        let (details, end) = (reply.details.unwrap_or_default(), reply.generated_text.is_some());
        let text = match reply.token {
            Some(token) => {
                self.tokens = self.tokens.saturating_add(1);
                token.text.filter(|_| token.special != Some(true))
            }
            None => reply.generated_text.filter(|_| self.tokens == 0),
        };
        let output = details.generated_tokens.or(Some(self.tokens).filter(|tokens| *tokens > 0));
        Ok(Update {
            text: json::text(text),
            usage: Usage { input: details.input_length, output, ..Usage::default() },
            finish_reason: non_empty(details.finish_reason),
            end,
            ..Update::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::data::api::Api;
    use crate::data::record::FaultKind;
    use crate::load::protocol::testing::{Answer, events, read};

    const FIRST: &str =
        r#"{"index":1,"token":{"id":7,"text":" all","special":false},"generated_text":null,"details":null}"#;

    #[test]
    fn special_tokens_count_and_the_repeated_answer_does_not() {
        let last = r#"{"token":{"text":"</s>","special":true},"generated_text":" all all","details":{"finish_reason":"eos_token","generated_tokens":3,"input_length":4}}"#;
        let expected = Answer::of(" all all", 2).counts(4, 3).because("eos_token");
        assert_eq!(read(Api::Tgi, true, events(&[FIRST, FIRST, last])), Ok(expected));
    }

    #[test]
    fn a_whole_reply_is_its_generated_text() {
        let reply = r#"{"generated_text":" all","details":{"finish_reason":"length","generated_tokens":1,"tokens":[]}}"#;
        assert_eq!(read(Api::Tgi, false, reply), Ok(Answer::of(" all", 1).output(1).because("length")));
    }

    #[test]
    fn overload_under_status_200_and_a_missing_end_are_failures() {
        let overloaded = r#"{"error":"Model is overloaded","error_type":"overloaded"}"#;
        assert_eq!(read(Api::Tgi, true, events(&[overloaded])), Err(FaultKind::StreamError));
        assert_eq!(read(Api::Tgi, true, events(&[FIRST])), Err(FaultKind::Truncated));
    }
}

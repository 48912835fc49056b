//! The replies of OpenAI's chat completions and completions, in the variants that other servers send.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::finish::{AT_LIMIT, finish_reason};
use super::interface::Parser;
use super::json::{self, Count, LONGEST_LIST, List, Text};
use super::origin::Origin;
use super::update::{CallPiece, Update, Usage, VllmReading};
use crate::data::record::{Fault, FaultKind};

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow)]
    choices: Option<List<Choice<'a>>>,
    usage: Option<Counts>,
    x_groq: Option<Box<Groq>>,
    timings: Option<Box<Timings>>,
    #[serde(borrow)]
    nvext: Option<&'a RawValue>,
    error: Option<IgnoredAny>,
    #[serde(borrow)]
    object: Option<Text<'a>>,
}

#[derive(Default, Deserialize)]
struct Choice<'a> {
    #[serde(default)]
    index: Count,
    #[serde(borrow)]
    delta: Option<Content<'a>>,
    #[serde(borrow)]
    message: Option<Box<Content<'a>>>,
    #[serde(borrow)]
    text: Option<Text<'a>>,
    #[serde(borrow)]
    finish_reason: Option<Text<'a>>,
    /// Moonshot's place for the counts, of this choice alone.
    usage: Option<Box<Counts>>,
    error: Option<Box<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Content<'a> {
    #[serde(borrow)]
    content: Parts<'a>,
    #[serde(borrow)]
    refusal: Option<Text<'a>>,
    #[serde(borrow)]
    reasoning: Parts<'a>,
    #[serde(borrow)]
    reasoning_content: Parts<'a>,
    reasoning_details: Option<Box<Value>>,
    tool_calls: Option<Vec<ToolCall>>,
    function_call: Option<Box<Function>>,
    #[serde(rename = "role", deserialize_with = "is_present")]
    has_role: bool,
}

fn is_present<'de, D: serde::Deserializer<'de>>(field: D) -> Result<bool, D::Error> {
    IgnoredAny::deserialize(field).map(|_| true)
}

impl Content<'_> {
    /// vLLM's client takes an empty text for a token that has none, unless it comes with the role.
    fn is_timed_by_vllm(&self) -> bool {
        let holds_any = |parts: &Parts| match parts {
            Parts::None => false,
            Parts::Plain(text) => !text.is_empty(),
            Parts::Typed(parts) => !parts.as_array().is_some_and(Vec::is_empty),
        };
        [&self.content, &self.reasoning, &self.reasoning_content].into_iter().any(holds_any)
            || self.tool_calls.as_ref().is_some_and(|calls| !calls.is_empty())
            || self.function_call.is_some()
            || matches!(self.content, Parts::Plain(_)) && !self.has_role
    }
}

/// A string, or typed parts of which some may be reasoning.
#[derive(Default)]
enum Parts<'a> {
    #[default]
    None,
    Plain(Cow<'a, str>),
    Typed(Box<Value>),
}

impl<'de: 'a, 'a> Deserialize<'de> for Parts<'a> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PartsVisitor)
    }
}

/// Written out, since an untagged enum would buffer every token's text before trying its variants.
struct PartsVisitor;

impl<'de> serde::de::Visitor<'de> for PartsVisitor {
    type Value = Parts<'de>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("text or a list of parts")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Parts::None)
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(Parts::Plain(text.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Parts::Plain(text.to_owned().into()))
    }

    fn visit_seq<A: serde::de::SeqAccess<'de>>(self, parts: A) -> Result<Self::Value, A::Error> {
        Box::deserialize(serde::de::value::SeqAccessDeserializer::new(parts)).map(Parts::Typed)
    }

    fn visit_map<A: serde::de::MapAccess<'de>>(self, part: A) -> Result<Self::Value, A::Error> {
        Box::deserialize(serde::de::value::MapAccessDeserializer::new(part)).map(Parts::Typed)
    }
}

impl<'a> Parts<'a> {
    fn add_to(self, update: &mut Update<'a>, is_reasoning: bool) {
        match self {
            Self::None => {}
            Self::Plain(text) if is_reasoning => update.reasoning += text,
            Self::Plain(text) => update.text += text,
            Self::Typed(parts) => add_part(&parts, update, is_reasoning),
        }
    }
}

fn add_part(part: &Value, update: &mut Update, is_reasoning: bool) {
    match part {
        Value::String(text) if is_reasoning => update.reasoning.to_mut().push_str(text),
        Value::String(text) => update.text.to_mut().push_str(text),
        Value::Array(parts) => parts.iter().for_each(|part| add_part(part, update, is_reasoning)),
        Value::Object(_) => {
            let kind = part["type"].as_str().unwrap_or_default();
            let is_reasoning = is_reasoning || kind.starts_with("think") || kind.starts_with("reasoning");
            for name in ["text", "content", "refusal"] {
                add_part(&part[name], update, is_reasoning);
            }
            for name in ["thinking", "reasoning", "summary"] {
                add_part(&part[name], update, true);
            }
        }
        _ => {}
    }
}

#[derive(Default, Deserialize)]
pub struct ToolCall {
    #[serde(default)]
    index: Count,
    id: Option<String>,
    function: Option<Function>,
    #[serde(flatten)]
    attached: Map<String, Value>,
}

#[derive(Default, Deserialize)]
struct Function {
    name: Option<String>,
    arguments: Option<Value>,
    #[serde(flatten)]
    attached: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Counts {
    prompt_tokens: Count,
    completion_tokens: Count,
    total_tokens: Count,
    prompt_tokens_details: Option<Details>,
    completion_tokens_details: Option<Details>,
    // Other servers' names and places for the same.
    input_tokens: Count,
    output_tokens: Count,
    cached_tokens: Count,
    prompt_cache_hit_tokens: Count,
    reasoning_tokens: Count,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Details {
    cached_tokens: Count,
    reasoning_tokens: Count,
}

impl Counts {
    fn usage(&self) -> Usage {
        let either = |usual: Count, other: Count| {
            usual.get().filter(|count| *count > 0).or(other.get()).or(usual.get())
        };
        let cached = either(self.prompt_tokens_details.unwrap_or_default().cached_tokens, self.cached_tokens);
        let mut usage = Usage {
            input: either(self.prompt_tokens, self.input_tokens),
            cached: cached.or(self.prompt_cache_hit_tokens.get()),
            output: either(self.completion_tokens, self.output_tokens),
            reasoning: either(
                self.completion_tokens_details.unwrap_or_default().reasoning_tokens,
                self.reasoning_tokens,
            ),
        };
        if let Some(apart) = self.reasoning_counted_apart(usage) {
            (usage.output, usage.reasoning) =
                (usage.output.map(|output| output.saturating_add(apart)), Some(apart));
        }
        usage
    }

    /// xAI and Gemini leave reasoning out of `completion_tokens`, and Gemini shows it only in the total.
    fn reasoning_counted_apart(&self, usage: Usage) -> Option<u32> {
        let (output, input) = (usage.output?, usage.input.filter(|input| *input > 0));
        let rest = input.and_then(|input| self.total_tokens.get()?.checked_sub(input)?.checked_sub(output));
        match usage.reasoning.filter(|reasoning| *reasoning > 0) {
            Some(reasoning) => (rest == Some(reasoning) || reasoning > output).then_some(reasoning),
            // Gateways to Anthropic leave the cached part out of the prompt instead.
            None => rest.filter(|rest| {
                *rest > 0 && output > 0 && usage.cached.is_none_or(|cached| cached > *rest || cached == 0)
            }),
        }
    }
}

#[derive(Deserialize)]
struct Groq {
    usage: Option<Counts>,
}

/// llama.cpp sends these even where it sends no `usage`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Timings {
    cache_n: Count,
    prompt_n: Count,
    predicted_n: Count,
}

impl Timings {
    fn usage(&self) -> Usage {
        let cached = self.cache_n.get();
        let input = self.prompt_n.get().map(|new| new.saturating_add(cached.unwrap_or(0)));
        Usage { input, cached, output: self.predicted_n.get(), reasoning: None }
    }
}

#[derive(Default)]
pub struct Reader {
    /// The counts that came inside each choice.
    by_choice: BTreeMap<u32, Usage>,
    /// A `usage` has come, which says more than `timings`.
    has_usage: bool,
    is_chat: bool,
    has_origin: bool,
}

impl Reader {
    pub fn of_chat() -> Self {
        Self { is_chat: true, ..Self::default() }
    }

    fn choice<'a>(&mut self, choice: Choice<'a>) -> Result<Update<'a>, Fault> {
        if let Some(error) = choice.error {
            return Err(Fault::new(FaultKind::StreamError, json::error_text(&error.to_string())));
        }
        let mut update = Update {
            choice: choice.index.get().unwrap_or(0),
            finish_reason: finish_reason(choice.finish_reason, AT_LIMIT),
            ..Update::default()
        };
        if let Some(counts) = choice.usage.filter(|_| self.by_choice.len() <= LONGEST_LIST) {
            self.by_choice.insert(update.choice, counts.usage());
            update.usage = self.sum_of_choices();
        }
        let content = choice.delta.or(choice.message.map(|message| *message)).unwrap_or_default();
        content.content.add_to(&mut update, false);
        if update.text.is_empty() {
            update.text =
                json::non_empty(choice.text).or(json::non_empty(content.refusal)).unwrap_or_default();
        }
        // A server may send the same reasoning under several names.
        for parts in [
            content.reasoning,
            content.reasoning_content,
            content.reasoning_details.map_or(Parts::None, Parts::Typed),
        ] {
            if update.reasoning.is_empty() {
                parts.add_to(&mut update, true);
            }
        }
        let older_call = content
            .function_call
            .map(|function| vec![ToolCall { function: Some(*function), ..ToolCall::default() }]);
        if let Some(calls) = content.tool_calls.filter(|calls| !calls.is_empty()).or(older_call) {
            add_calls(&mut update, calls);
        }
        Ok(update)
    }

    fn sum_of_choices(&self) -> Usage {
        let sum = |count: fn(&Usage) -> Option<u32>| {
            self.by_choice.values().filter_map(count).reduce(u32::saturating_add)
        };
        let any = self.by_choice.values().next().copied().unwrap_or_default();
        Usage { output: sum(|usage| usage.output), reasoning: sum(|usage| usage.reasoning), ..any }
    }
}

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        if json::is_done(message) {
            return Ok(Update::end());
        }
        let reply: Reply = json::parse(message)?;
        if reply.error.is_some() || reply.object.is_some_and(|object| object.0 == "error") {
            return Err(json::stream_error(message));
        }
        let List { first, rest } = reply.choices.unwrap_or(List { first: None, rest: Vec::new() });
        let is_timed =
            |first: &Choice| !self.is_chat || first.delta.as_ref().is_some_and(Content::is_timed_by_vllm);
        let vllm = Some(VllmReading {
            is_timed: first.as_ref().is_some_and(is_timed),
            output_tokens: reply.usage.as_ref().and_then(|counts| counts.completion_tokens.get()),
            needs_end: false,
        });
        let mut update = Update { vllm, ..self.choice(first.unwrap_or_default())? };
        // Every chunk repeats the workers, and only the last adds the times.
        if let Some(nvext) = reply.nvext.filter(|_| !self.has_origin || update.finish_reason.is_some()) {
            update.origin = Origin::of_nvext(nvext);
            self.has_origin |= update.origin.is_some();
        }
        for choice in rest {
            let other = self.choice(choice)?;
            if other.usage != Usage::default() {
                update.usage = other.usage;
            }
            update.other_choices.push(other);
        }
        if let Some(counts) = reply.usage.or(reply.x_groq.and_then(|groq| groq.usage)) {
            (update.usage, self.has_usage) = (counts.usage(), true);
        } else if let Some(timings) = reply.timings.filter(|_| !self.has_usage) {
            update.usage = timings.usage();
        }
        Ok(update)
    }
}

pub fn add_calls(update: &mut Update, calls: Vec<ToolCall>) {
    for ToolCall { index, id, function, mut attached } in calls {
        let Function { name, arguments, attached: of_function } = function.unwrap_or_default();
        if !of_function.is_empty() {
            attached.insert("function".into(), of_function.into());
        }
        let arguments = match arguments {
            Some(Value::String(fragment)) => fragment,
            whole => whole.map(|whole| whole.to_string()).unwrap_or_default(),
        };
        update.add_call(CallPiece {
            index: index.get(),
            id: id.unwrap_or_default(),
            name: name.unwrap_or_default(),
            arguments,
            attached,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_call_is_output_once_it_has_a_name_or_arguments() {
        let call = |inner: &str| format!(r#"{{"choices":[{{"delta":{{"tool_calls":[{inner}]}}}}]}}"#);
        assert!(!Reader::default().parse(&call(r#"{"index":0}"#)).unwrap().has_output());
        assert_eq!(
            Reader::default().parse(&call(r#"{"function":{"name":"f","arguments":"{"}}"#)).unwrap().tool_call,
            "f{"
        );
    }
}

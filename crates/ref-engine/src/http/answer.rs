//! What the simulated model makes of its tokens when it is asked to reason, to call a tool or to follow a schema.

use serde::Deserialize;
use serde_json::{Value, json};

use super::example::example;

/// Of JSON under common tokenizers.
const CHARS_A_TOKEN: usize = 3;

/// The fields of a chat request that shape its answer.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Asked {
    pub tools: Value,
    tool_choice: Value,
    response_format: Value,
    reasoning_effort: Value,
}

#[derive(Default)]
pub struct Answer {
    /// So many of the first tokens are reasoning.
    reasoning: usize,
    /// The text of each token after those, where it is JSON.
    json: Option<Vec<String>>,
    /// The tool that the JSON is the arguments of.
    tool: Option<Value>,
    sent: usize,
}

impl Answer {
    /// Left to itself, the model calls a tool unless it has just had a tool's result.
    pub fn new(asked: &Asked, follows_a_result: bool) -> Self {
        let mut functions = asked.tools.as_array().into_iter().flatten().map(|tool| &tool["function"]);
        let function = match asked.tool_choice.as_str() {
            _ if asked.tool_choice.is_object() => {
                functions.find(|function| function["name"] == asked.tool_choice["function"]["name"])
            }
            Some("none") => None,
            choice => functions.next().filter(|_| choice == Some("required") || !follows_a_result),
        };
        let any_object = json!({"type": "object"});
        let schema = match (function, asked.response_format["type"].as_str()) {
            (Some(function), _) => function.get("parameters").or(Some(&any_object)),
            (None, Some("json_schema")) => Some(&asked.response_format["json_schema"]["schema"]),
            (None, kind) => (kind == Some("json_object")).then_some(&any_object),
        };
        let tokens = |schema| {
            let json: Vec<char> = example(schema).to_string().chars().collect();
            json.chunks(CHARS_A_TOKEN).map(String::from_iter).collect()
        };
        let reasoning = match asked.reasoning_effort.as_str() {
            None | Some("none") => 0,
            Some("minimal" | "low") => 32,
            Some("medium") => 128,
            Some(_) => 512,
        };
        Self {
            reasoning,
            json: schema.map(tokens),
            tool: function.map(|function| function["name"].clone()),
            sent: 0,
        }
    }

    pub fn is_plain(&self) -> bool {
        self.reasoning == 0 && self.json.is_none()
    }

    /// Its tokens, if it ends by itself after a known number.
    pub fn length(&self) -> Option<usize> {
        Some(self.reasoning + self.json.as_ref()?.len())
    }

    pub fn reasoning_among(&self, tokens: usize) -> Option<usize> {
        (self.reasoning > 0).then_some(self.reasoning.min(tokens))
    }

    /// Why it ended, if it is whole after so many tokens.
    pub fn finish_reason(&self, tokens: usize) -> Option<&'static str> {
        (tokens >= self.length()?).then_some(if self.tool.is_some() { "tool_calls" } else { "stop" })
    }

    /// The fields of a message or a delta for the tokens up to `tokens` that are not yet sent. `text` is theirs, a
    /// word each.
    pub fn fields(&mut self, text: &str, tokens: usize) -> Value {
        let from = std::mem::replace(&mut self.sent, tokens);
        let answer_begins =
            text.match_indices(' ').nth(self.reasoning.saturating_sub(from)).map(|(at, _)| at);
        let (reasoning, words) = text.split_at(answer_begins.unwrap_or(text.len()));
        let [from, to] = [from, tokens].map(|tokens| tokens.saturating_sub(self.reasoning));
        let answer: String = self
            .json
            .as_ref()
            .map_or(words.into(), |json| json.iter().take(to).skip(from).cloned().collect());
        let mut fields = json!({"content": null});
        if !reasoning.is_empty() {
            fields["reasoning_content"] = reasoning.into();
        }
        match &self.tool {
            _ if answer.is_empty() => {}
            None => fields["content"] = answer.into(),
            Some(name) if from == 0 => {
                let id = format!("call_{:016x}", rand::random::<u64>());
                fields["tool_calls"] = json!([{"index": 0, "id": id, "type": "function", "function": {"name": name, "arguments": answer}}]);
            }
            Some(_) => fields["tool_calls"] = json!([{"index": 0, "function": {"arguments": answer}}]),
        }
        fields
    }
}

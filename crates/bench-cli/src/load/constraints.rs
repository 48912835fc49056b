//! The tools that a request offers, the schema that it asks for, and whether a reply keeps to them.

use std::io::Read;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::message::ToolCall;
use super::schema::{Misfit, Schema};
use super::tool_layouts;

/// Ten times the tools of the largest agents.
const LARGEST_FILE: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tools {
    /// Each as OpenAI's `function` object.
    pub functions: Vec<Value>,
    /// Absent leaves it to the server.
    pub choice: Option<ToolChoice>,
    /// Of the functions as JSON.
    pub bytes: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToolChoice {
    None,
    Auto,
    Required,
    Named(String),
}

#[derive(Default)]
pub struct Constraints {
    pub tools: Option<Tools>,
    /// OpenAI's `json_schema` object: `name`, `schema`, and perhaps `strict`.
    pub format: Option<Value>,
    /// One for each tool, or one for the answer. Empty where replies are not judged.
    compiled: Vec<Schema>,
}

impl From<&str> for ToolChoice {
    fn from(word: &str) -> Self {
        match word {
            "none" => Self::None,
            "auto" => Self::Auto,
            "required" | "any" => Self::Required,
            name => Self::Named(name.into()),
        }
    }
}

impl Tools {
    pub fn parse(list: Vec<Value>, choice: Option<&Value>) -> Result<Self, String> {
        let function = |(tool, number): (Value, usize)| {
            tool_layouts::function(tool).map_err(|cause| format!("tool {number} {cause}"))
        };
        let choice = choice.and_then(|choice| {
            let name = choice["function"]["name"].as_str().or(choice["name"].as_str());
            let word = || choice.as_str().or(choice["type"].as_str()).map(ToolChoice::from);
            name.map(|name| ToolChoice::Named(name.into())).or_else(word)
        });
        let functions: Vec<Value> = list.into_iter().zip(1..).map(function).collect::<Result<_, String>>()?;
        Ok(Self {
            bytes: functions.iter().map(|function| function.to_string().len()).sum(),
            functions,
            choice,
        })
    }

    fn demand_a_call(&self) -> bool {
        matches!(self.choice, Some(ToolChoice::Required | ToolChoice::Named(_)))
    }

    fn place_of(&self, name: &str) -> Option<usize> {
        self.functions.iter().position(|function| function["name"] == name)
    }
}

impl Constraints {
    /// A dataset's tools, which are sent as they stand and not judged by.
    pub fn offering(tools: Tools) -> Self {
        Self { tools: Some(tools), ..Self::default() }
    }

    /// `given` is a file's path, or the JSON itself.
    pub fn of_tools(given: &str, choice: ToolChoice) -> Result<Self, String> {
        let list = tool_layouts::listed(read_json(given)?);
        for (tool, number) in list.iter().zip(1..) {
            tool_layouts::check_parameters(tool).map_err(|cause| format!("tool {number} {cause}"))?;
        }
        let tools = Tools { choice: Some(choice), ..Tools::parse(list, None)? };
        match &tools.choice {
            _ if tools.functions.is_empty() => return Err("it lists no tool".into()),
            Some(ToolChoice::Named(name)) if tools.place_of(name).is_none() => {
                return Err(format!(
                    "it has no tool `{name}`; --tool-choice takes required, auto, none or a tool's name"
                ));
            }
            _ => {}
        }
        let mut constraints = Self::default();
        for function in &tools.functions {
            let schema = function
                .get("parameters")
                .filter(|schema| !schema.is_null())
                .cloned()
                .unwrap_or(json!({"type": "object"}));
            constraints
                .compile(schema)
                .map_err(|cause| format!("the parameters of {}: {cause}", function["name"]))?;
        }
        Ok(Self { tools: Some(tools), ..constraints })
    }

    /// Takes a bare schema, or one inside OpenAI's `response_format` or `json_schema`.
    pub fn of_schema(given: &str) -> Result<Self, String> {
        const KEYWORDS: [&str; 10] =
            ["type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "pattern"];
        let mut json = read_json(given)?;
        for wrapper in ["response_format", "json_schema"] {
            json = json.get(wrapper).cloned().unwrap_or(json);
        }
        let mut format = if json["schema"].is_object() { json } else { json!({"schema": json}) };
        if !KEYWORDS.iter().any(|keyword| format["schema"].get(keyword).is_some()) {
            return Err("it is no JSON Schema, or one that any answer fits: it has no `type`".into());
        }
        if !format["name"].is_string() {
            format["name"] = "answer".into();
        }
        let mut constraints = Self::default();
        constraints.compile(format["schema"].clone())?;
        Ok(Self { format: Some(format), ..constraints })
    }

    fn compile(&mut self, schema: Value) -> Result<(), String> {
        self.compiled.push(Schema::compile(schema)?);
        Ok(())
    }

    /// Tells one set from another in a saved plan.
    pub fn fingerprint(&self) -> String {
        let mut digest = flate2::Crc::new();
        digest.update(json!([self.tools, self.format]).to_string().as_bytes());
        format!("{}:{:08x}", if self.tools.is_some() { "tools" } else { "json-schema" }, digest.sum())
    }

    /// Whether a grammar decides where the answer ends. `ignore_eos` would bar the only token that it then allows.
    pub fn end_the_answer(&self) -> bool {
        self.format.is_some() || self.tools.as_ref().is_some_and(Tools::demand_a_call)
    }

    /// `None` where there is nothing to judge. The error quotes nothing of the reply, since records keep it.
    pub fn judge(&self, text: &str, calls: &[ToolCall]) -> Option<Result<(), String>> {
        let first = self.compiled.first()?;
        let Some(tools) = &self.tools else { return Some(validate(text, first, "the answer")) };
        if calls.is_empty() {
            return tools.demand_a_call().then(|| Err("no tool was called".into()));
        }
        Some(calls.iter().try_for_each(|call| {
            let is_allowed = match &tools.choice {
                Some(ToolChoice::Named(name)) => *name == call.name,
                choice => *choice != Some(ToolChoice::None),
            };
            let place = tools
                .place_of(&call.name)
                .filter(|_| is_allowed)
                .ok_or("a tool was called that was not offered")?;
            // Servers stream nothing for a call without arguments.
            let arguments = if call.arguments.trim().is_empty() { "{}" } else { &call.arguments };
            validate(arguments, &self.compiled[place], &format!("a call of `{}`", call.name))
        }))
    }
}

/// A reply that could not be checked does not count as valid.
fn validate(text: &str, schema: &Schema, what: &str) -> Result<(), String> {
    let json: Value = serde_json::from_str(text).map_err(|_| format!("{what} is not JSON"))?;
    schema.check(json).map_err(|misfit| match misfit {
        Misfit::At(place) => format!("{what} breaks {place}"),
        Misfit::Somewhere => format!("{what} breaks the schema"),
        Misfit::Undecided => format!("{what} could not be checked, as the schema takes too many steps"),
    })
}

impl PartialEq for Constraints {
    fn eq(&self, other: &Self) -> bool {
        (&self.tools, &self.format) == (&other.tools, &other.format)
    }
}

impl std::fmt::Debug for Constraints {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.fingerprint())
    }
}

/// Whether a flag's value is JSON itself, and not the path of a file.
pub fn is_inline(given: &str) -> bool {
    given.trim_start().starts_with(['{', '['])
}

fn read_json(given: &str) -> Result<Value, String> {
    let json = if is_inline(given) {
        given.into()
    } else {
        let (file, mut bytes) = (std::fs::File::open(given).map_err(|error| error.to_string())?, Vec::new());
        if file.take(LARGEST_FILE + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())? as u64
            > LARGEST_FILE
        {
            return Err(format!("it is over the limit of {} MiB", LARGEST_FILE >> 20));
        }
        crate::data::text::decode(&bytes)?
    };
    serde_json::from_str(&json).map_err(|error| format!("not valid JSON: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCHEMA: &str = r##"{"type": "object", "required": ["age"], "properties": {"age": {"$ref": "#/$defs/age"}},
        "$defs": {"age": {"type": "integer", "minimum": 0}}}"##;

    #[test]
    fn an_answer_is_held_to_the_whole_schema_and_never_quoted() {
        let wrapped =
            format!(r#"{{"type": "json_schema", "json_schema": {{"name": "answer", "schema": {SCHEMA}}}}}"#);
        for constraints in [SCHEMA, &wrapped].map(|given| Constraints::of_schema(given).unwrap()) {
            let judged = |text| constraints.judge(text, &[]).unwrap().err();
            assert_eq!(judged(r#" {"age": 3}"#), None);
            assert_eq!(judged(r#"{"age": -3}"#).unwrap(), "the answer breaks #/$defs/age/minimum");
            assert_eq!(judged("{}").unwrap(), "the answer breaks #/required");
            assert_eq!(judged(r#"{"age": "#).unwrap(), "the answer is not JSON");
        }
    }

    #[test]
    fn every_call_must_name_an_offered_tool_and_fit_it() {
        let list = format!(
            r#"[{{"name": "a", "input_schema": {SCHEMA}}}, {{"type": "function", "function": {{"name": "b"}}}}]"#
        );
        let judged = |choice: &str, calls: &[(&str, &str)]| {
            let call = |&(name, arguments): &(&str, &str)| ToolCall {
                name: name.into(),
                arguments: arguments.into(),
                ..ToolCall::default()
            };
            let calls: Vec<ToolCall> = calls.iter().map(call).collect();
            Constraints::of_tools(&list, choice.into())
                .unwrap()
                .judge("", &calls)
                .map(|result| result.is_ok())
        };
        assert_eq!(judged("required", &[("a", r#"{"age": 1}"#), ("b", "")]), Some(true));
        assert_eq!(judged("required", &[("b", ""), ("a", "{}")]), Some(false));
        assert_eq!([judged("auto", &[("c", "{}")]), judged("a", &[("b", "{}")])], [Some(false); 2]);
        assert_eq!([judged("required", &[]), judged("auto", &[])], [Some(false), None]);
    }

    #[test]
    fn a_bad_schema_is_refused_with_its_cause() {
        for (given, cause) in [
            (r#"{"type": "dict"}"#, "not a valid JSON Schema"),
            (r#"{"$ref": "file:///other.json"}"#, "other.json"),
            (r#"{"name": "Ada", "age": 36}"#, "any answer fits"),
            (r#"{"type": "object",}"#, "trailing comma"),
            ("[1]", "any answer fits"),
        ] {
            let error = Constraints::of_schema(given).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert!(Constraints::of_tools("[3]", ToolChoice::Auto).unwrap_err().contains("tool 1"));
    }
}

//! A tool's definition in the layouts of OpenAI's chat and Responses APIs, Anthropic's API and MCP.

use serde_json::Value;

/// Where the layouts have a tool's JSON Schema, the one that llmbench keeps first.
const PARAMETERS: [&str; 3] = ["parameters", "input_schema", MCP_PARAMETERS];
const MCP_PARAMETERS: &str = "inputSchema";
/// Fields with a structure that is known to hold no parameters.
const BESIDE_PARAMETERS: [&str; 6] =
    ["cache_control", "annotations", "outputSchema", "icons", "execution", "_meta"];
/// A schema for arguments has one of these. Without any, everything would fit it.
const KEYWORDS: [&str; 7] = ["type", "properties", "required", "$ref", "anyOf", "oneOf", "allOf"];

/// The tools of a file: a list, a request or MCP's `tools/list` result that holds one, or a single tool.
pub fn listed(json: Value) -> Vec<Value> {
    let list = ["", "/tools", "/result/tools"]
        .into_iter()
        .find_map(|place| json.pointer(place)?.as_array().cloned());
    list.unwrap_or_else(|| vec![json])
}

/// The tool as OpenAI's `function` object. The error goes on from "tool 3 ".
pub fn function(tool: Value) -> Result<Value, String> {
    let function = if tool["function"].is_object() { tool["function"].clone() } else { tool };
    let is_named = function["name"].as_str().is_some_and(|name| !name.is_empty());
    let (Value::Object(mut fields), true) = (function, is_named) else {
        return Err("is not a function with a `name`".into());
    };
    fields.shift_remove("type");
    let Some(place) =
        PARAMETERS.into_iter().find(|name| fields.get(*name).is_some_and(|schema| !schema.is_null()))
    else {
        let is_structured = |value: &Value| {
            parsed(value).is_object() || value.as_array().is_some_and(|list| !list.is_empty())
        };
        let unknown = fields
            .iter()
            .find(|(name, value)| is_structured(value) && !BESIDE_PARAMETERS.contains(&name.as_str()));
        return match unknown {
            Some((name, _)) => Err(format!("has `{}`, and {}", name.escape_debug(), no_parameters())),
            None => Ok(fields.into()),
        };
    };
    let schema = parsed(&fields[place]);
    // The rest of an MCP tool is for its host, and no API takes it.
    fields.retain(|name, _| match place {
        MCP_PARAMETERS => name == "name" || name == "description",
        _ => !PARAMETERS[1..].contains(&name.as_str()),
    });
    fields.insert(PARAMETERS[0].into(), schema);
    Ok(fields.into())
}

/// Fails unless calls of `tool` can be held to its parameters. The error goes on from "tool 3 ".
pub fn check_parameters(tool: &Value) -> Result<(), String> {
    match &function(tool.clone())?["parameters"] {
        // OpenAI's layouts, and no other, allow a function without arguments to leave them out.
        Value::Null if tool["type"] == "function" => Ok(()),
        Value::Null => Err(format!("has {}; for none, write \"parameters\": {{}}", no_parameters())),
        Value::Object(schema)
            if schema.is_empty() || KEYWORDS.iter().any(|name| schema.contains_key(*name)) =>
        {
            Ok(())
        }
        _ => Err("has parameters that are no JSON Schema, with a `type` and `properties`".into()),
    }
}

fn no_parameters() -> String {
    format!("no parameters under `{}`", PARAMETERS.join("`, `"))
}

/// Exporters write a schema as a string of JSON.
fn parsed(value: &Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| value.clone())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_layout_gives_the_same_function() {
        let schema = json!({"type": "object", "required": ["town"]});
        let expected = json!({"name": "f", "description": "d", "parameters": schema});
        let mcp = json!({"name": "f", "title": "F", "description": "d", "inputSchema": schema, "annotations": {"readOnlyHint": true}});
        for file in [
            json!([{"type": "function", "function": expected}]),
            json!({"model": "m", "tools": [{"type": "function", "name": "f", "description": "d", "parameters": schema}]}),
            json!({"type": "custom", "name": "f", "description": "d", "input_schema": schema}),
            json!([{"name": "f", "description": "d", "parameters": schema.to_string()}]),
            json!({"tools": [mcp]}),
            json!({"jsonrpc": "2.0", "id": 1, "result": {"tools": [mcp]}}),
        ] {
            let [tool] = &listed(file.clone())[..] else { panic!("{file}") };
            assert_eq!(
                (function(tool.clone()), check_parameters(tool)),
                (Ok(expected.clone()), Ok(())),
                "{file}"
            );
        }
    }

    #[test]
    fn a_tool_whose_parameters_cannot_be_found_is_refused() {
        let schema = json!({"type": "object", "required": ["town"]});
        for (tool, cause) in [
            (json!({"name": "f", "args_schema": schema}), "has `args_schema`, and no parameters"),
            (json!({"type": "function", "function": {"name": "f", "params": schema}}), "has `params`"),
            (json!({"name": "f", "arguments": [{"name": "town"}]}), "has `arguments`"),
            (json!({"name": "f", "description": "d"}), "for none, write"),
            (json!({"name": "f", "parameters": {"town": {"type": "string"}}}), "no JSON Schema"),
            (json!({"name": "f", "inputSchema": {"json": schema}}), "no JSON Schema"),
            (json!({"toolSpec": {"name": "f"}}), "with a `name`"),
        ] {
            let error = check_parameters(&tool).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert_eq!(check_parameters(&json!({"type": "function", "name": "f"})), Ok(()));
    }
}

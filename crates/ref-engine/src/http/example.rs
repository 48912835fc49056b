//! A value that fits a JSON Schema, as the simulated model's structured output.
//!
//! It follows types, constants, local references and bounds, but not patterns or conditions.

use serde_json::{Value, json};

/// Beyond this depth only what is required is filled in, so that a recursive schema ends.
const OPTIONAL_DEPTH: usize = 4;
const MOST_DEPTH: usize = 32;
/// The values and letters of one example, which bounds the work that a request can ask for.
const MOST_PARTS: usize = 10_000;

pub fn example(schema: &Value) -> Value {
    Builder { root: schema, parts_left: MOST_PARTS }.value(schema, 0)
}

struct Builder<'a> {
    root: &'a Value,
    parts_left: usize,
}

impl Builder<'_> {
    fn value(&mut self, schema: &Value, depth: usize) -> Value {
        if depth > MOST_DEPTH || self.take(1) == 0 {
            return Value::Null;
        }
        if let Some(fixed) = schema.get("const").or(schema["enum"].get(0)) {
            return fixed.clone();
        }
        let referred = schema["$ref"].as_str().and_then(|path| self.root.pointer(path.strip_prefix('#')?));
        if let Some(other) =
            referred.or(["anyOf", "oneOf", "allOf"].iter().find_map(|key| schema[key].get(0)))
        {
            return self.value(other, depth + 1);
        }
        let count = |key: &str, usual: u64| schema[key].as_u64().unwrap_or(usual) as usize;
        let implied = if schema["properties"].is_object() { "object" } else { "string" };
        match schema["type"].as_str().or(schema["type"][0].as_str()).unwrap_or(implied) {
            "object" => {
                let is_required = |name: &str| {
                    schema["required"].as_array().is_some_and(|names| names.iter().any(|known| known == name))
                };
                let properties = schema["properties"].as_object().into_iter().flatten();
                let wanted = properties.filter(|(name, _)| depth < OPTIONAL_DEPTH || is_required(name));
                Value::Object(
                    wanted.map(|(name, schema)| (name.clone(), self.value(schema, depth + 1))).collect(),
                )
            }
            "array" => {
                let items = self.take(
                    count("minItems", (depth < OPTIONAL_DEPTH).into()).min(count("maxItems", u64::MAX)),
                );
                (0..items).map(|_| self.value(&schema["items"], depth + 1)).collect()
            }
            "integer" | "number" => {
                let above = schema["exclusiveMinimum"].as_f64().map(|bound| bound.floor() + 1.0);
                let lowest = above.or(schema["minimum"].as_f64().map(f64::ceil));
                json!(lowest.unwrap_or(schema["maximum"].as_f64().map_or(1.0, |most| most.floor().min(1.0)))
                    as i64)
            }
            "boolean" => true.into(),
            "null" => Value::Null,
            _ => {
                let letters = self.take(count("minLength", 0).max(7).min(count("maxLength", u64::MAX)));
                "example".chars().cycle().take(letters).collect::<String>().into()
            }
        }
    }

    /// As many of `wanted` as are left.
    fn take(&mut self, wanted: usize) -> usize {
        let taken = wanted.min(self.parts_left);
        self.parts_left -= taken;
        taken
    }
}

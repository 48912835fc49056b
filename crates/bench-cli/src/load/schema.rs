//! Holds JSON to a schema, in a number of steps that grows only with its length.
//!
//! To explain a failure, boon tries every field against every branch of a union, which in a recursive schema takes
//! exponential time. For a plain yes or no it leaves a branch at its first wrong field. So that is asked first, with
//! the short fields in front, and both questions have a limit.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

use boon::{CompileError, Compiler, Format, SchemaIndex, Schemas, SchemeUrlLoader, ValidationError};
use serde_json::{Value, json};

use crate::data::text;

/// A step is one part of the schema tried on one value. Ordinary replies take under five for each of their values,
/// and a union of a hundred kinds of object takes about fifty.
const STEPS_A_VALUE: usize = 100;
const FEWEST_STEPS: usize = 2000;
/// Under a second, however long the reply is.
const MOST_STEPS: usize = 2_000_000;
/// boon has no limit of its own, and a format is the only code of ours that it calls.
const STEP_FORMAT: &str = "llmbench-step";

thread_local! {
    static STEPS_LEFT: Cell<usize> = const { Cell::new(0) };
}

pub struct Schema {
    compiled: Schemas,
    itself: SchemaIndex,
    /// Under `not`, boon asks only for a yes or no.
    negation: SchemaIndex,
}

#[derive(Debug, PartialEq)]
pub enum Misfit {
    /// At this place in the schema, such as `#/properties/age/minimum`.
    At(String),
    /// Finding the place would take too many steps.
    Somewhere,
    /// So would finding whether it fits.
    Undecided,
}

impl Schema {
    pub fn compile(mut schema: Value) -> Result<Self, String> {
        const NAMES: [&str; 2] = ["urn:schema:itself", "urn:schema:negation"];
        let mut compiler = Compiler::new();
        // The server gets the schema alone, so it cannot follow a reference to another file either.
        compiler.use_loader(Box::new(SchemeUrlLoader::new()));
        compiler.enable_format_assertions();
        compiler.register_format(Format { name: STEP_FORMAT, func: |_| take_a_step() });
        count_steps_in(&mut schema);
        let cause = |error: CompileError| {
            format!("not a valid JSON Schema: {}", text::excerpt(&format!("{error:#}"), 500))
        };
        compiler.add_resource(NAMES[0], schema).map_err(cause)?;
        compiler.add_resource(NAMES[1], json!({"not": {"$ref": NAMES[0]}})).map_err(cause)?;
        let mut compiled = Schemas::new();
        let itself = compiler.compile(NAMES[0], &mut compiled).map_err(cause)?;
        let negation = compiler.compile(NAMES[1], &mut compiled).map_err(cause)?;
        Ok(Self { compiled, itself, negation })
    }

    pub fn check(&self, mut json: Value) -> Result<(), Misfit> {
        let steps = (FEWEST_STEPS + STEPS_A_VALUE * put_short_fields_first(&mut json)).min(MOST_STEPS);
        let fits = within(steps, || self.compiled.validate(&json, self.negation).is_err());
        if fits.ok_or(Misfit::Undecided)? {
            return Ok(());
        }
        let place = within(steps, || self.compiled.validate(&json, self.itself).err().map(first_place));
        Err(place.flatten().map_or(Misfit::Somewhere, Misfit::At))
    }
}

fn first_place(mut error: ValidationError) -> String {
    while !error.causes.is_empty() {
        error = error.causes.swap_remove(0);
    }
    let place = error.schema_url.split_once('#').map_or("", |(_, place)| place);
    let keyword = error.kind.keyword_path().map(|path| format!("/{}", path.keyword)).unwrap_or_default();
    format!("#{}{keyword}", text::excerpt(place, 120))
}

/// `None` if the steps ran out.
fn within<T>(steps: usize, validate: impl FnOnce() -> T) -> Option<T> {
    STEPS_LEFT.set(steps);
    // Validation only reads the schema and the value, so leaving it halfway breaks nothing.
    panic::catch_unwind(AssertUnwindSafe(validate)).ok()
}

/// boon goes on after a format has failed, so the last step unwinds to `within`. That prints nothing.
fn take_a_step() -> Result<(), Box<dyn std::error::Error>> {
    let Some(left) = STEPS_LEFT.get().checked_sub(1) else { panic::resume_unwind(Box::new(())) };
    STEPS_LEFT.set(left);
    Ok(())
}

/// Gives `STEP_FORMAT` to each part of the schema from which validation can branch. It takes the place of the
/// schema's own formats, which servers treat as remarks.
fn count_steps_in(schema: &mut Value) {
    const DATA: [&str; 6] = ["const", "default", "dependentRequired", "enum", "examples", "$vocabulary"];
    const BY_NAME: [&str; 6] =
        ["$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"];
    let fields = match schema {
        Value::Object(fields) => fields,
        Value::Array(list) => return list.iter_mut().for_each(count_steps_in),
        _ => return,
    };
    let mut branches = fields.contains_key("$dynamicRef") || fields.contains_key("$recursiveRef");
    for (keyword, value) in fields.iter_mut().filter(|(keyword, _)| !DATA.contains(&keyword.as_str())) {
        branches |=
            value.is_object() || value.as_array().is_some_and(|list| list.iter().any(Value::is_object));
        match value.as_object_mut().filter(|_| BY_NAME.contains(&keyword.as_str())) {
            Some(parts) => parts.values_mut().for_each(count_steps_in),
            None => count_steps_in(value),
        }
    }
    if fields.get("format").is_some_and(Value::is_string) {
        fields.shift_remove("format");
    }
    if branches {
        fields.entry("format").or_insert(STEP_FORMAT.into());
    }
}

/// The field that tells the branches of a union apart is a short one. Gives the number of values.
fn put_short_fields_first(json: &mut Value) -> usize {
    1 + match json {
        Value::Array(items) => items.iter_mut().map(put_short_fields_first).sum(),
        Value::Object(fields) => {
            let sized = |(name, mut value)| (put_short_fields_first(&mut value), name, value);
            let mut all: Vec<(usize, String, Value)> =
                std::mem::take(fields).into_iter().map(sized).collect();
            all.sort_by_key(|(size, ..)| *size);
            let values = all.iter().map(|(size, ..)| size).sum();
            fields.extend(all.into_iter().map(|(_, name, value)| (name, value)));
            values
        }
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A number, or one of four operators. `operator` makes the branch of each.
    fn expression(union: &str, operator: impl Fn(&str) -> Value) -> Schema {
        let branches = ["+", "-", "*", "/"].map(operator).into_iter().chain([json!({"type": "number"})]);
        let node = json!({union: branches.collect::<Vec<_>>()});
        Schema::compile(json!({"$ref": "#/$defs/node", "$defs": {"node": node}})).unwrap()
    }

    fn operator(sign: &str) -> Value {
        let node = json!({"$ref": "#/$defs/node"});
        json!({"type": "object", "required": ["op", "left", "right"],
               "properties": {"left": node, "right": node, "op": {"const": sign}}})
    }

    fn nested(depth: usize, leaf: Value) -> Value {
        (0..depth).fold(leaf, |left, _| json!({"left": left, "right": 1, "op": "/"}))
    }

    #[test]
    fn a_deep_reply_is_judged_rightly_by_a_recursive_schema() {
        for schema in ["anyOf", "oneOf"].map(|union| expression(union, operator)) {
            for depth in [12, 40] {
                assert_eq!(schema.check(nested(depth, json!(1))), Ok(()));
                assert_eq!(schema.check(nested(depth, json!("one"))), Err(Misfit::Somewhere));
            }
            assert!(matches!(schema.check(nested(2, json!("one"))), Err(Misfit::At(_))));
            let full = (0..10).fold(json!(1), |side, _| json!({"left": side, "right": side, "op": "*"}));
            assert_eq!(schema.check(full), Ok(()));
        }
    }

    #[test]
    fn a_check_that_cannot_be_cut_short_is_given_up() {
        let schema = expression("anyOf", |_| operator("/"));
        assert_eq!(schema.check(nested(40, json!("one"))), Err(Misfit::Undecided));
        assert_eq!(schema.check(nested(40, json!(1))), Ok(()));
    }

    #[test]
    fn counting_steps_changes_no_verdict() {
        let fits = |schema: &Value, json| Schema::compile(schema.clone()).unwrap().check(json).is_ok();
        let mut schema = json!({"properties": {
            "format": {"const": {"a": {"b": 1}}},
            "day": {"format": "date"},
            "mail": {"format": "email", "not": {"const": "a"}},
        }, "additionalProperties": false});
        for draft in
            ["http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema"]
        {
            schema["$schema"] = draft.into();
            assert!(fits(&schema, json!({"format": {"a": {"b": 1}}, "day": "soon", "mail": "me"})));
            assert!(!fits(&schema, json!({"format": 1})) && !fits(&schema, json!({"mail": "a"})));
        }
    }
}

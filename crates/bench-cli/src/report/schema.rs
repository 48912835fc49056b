//! The JSON Schema of what llmbench saves and prints, made from the types and their comments.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Map, Value, json};

use super::run_file::RunFile;
use crate::analysis::compare::Ranking;
use crate::analysis::history::History;
use crate::data::event::Entry;
use crate::data::observed::Incident;
use crate::data::record::Record;

const DEFINITIONS: &str = "#/$defs/";

pub fn schema() -> Value {
    let settings = SchemaSettings::draft2020_12().for_serialize().with_transform(RecursiveTransform(tidy));
    let mut generator = settings.into_generator();
    generator.subschema_for::<RunFile>();
    generator.subschema_for::<Incident>();
    generator.subschema_for::<Ranking>();
    generator.subschema_for::<History>();
    generator.subschema_for::<Record>();
    generator.subschema_for::<Entry>();
    let definitions: Map<String, Value> = generator
        .take_definitions(true)
        .into_iter()
        .map(|(name, schema)| (snake_case(&name), schema))
        .collect();
    let reference = |name: &str| json!({"$ref": format!("{DEFINITIONS}{}", snake_case(name))});
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "llmbench run.json",
        "description": "A run, or the incident that `explain` saved. Keys may be added within a format, so a reader \
            ignores those that it does not know. The definitions also have a line of requests.jsonl (record) and of \
            timeline.jsonl (entry), and what `gate`, `compare` and `history` print beside their `answer` (comparison, ranking, history).",
        "type": "object",
        "if": {"required": ["observed"]},
        "then": reference(&Incident::schema_name()),
        "else": reference(&RunFile::schema_name()),
        "$defs": definitions,
    })
}

fn tidy(schema: &mut Schema) {
    // Defaults are for reading old folders, and strict validators refuse formats such as `uint64`.
    schema.remove("default");
    schema.remove("format");
    if let Some(Value::String(target)) = schema.get_mut("$ref") {
        *target = format!("{DEFINITIONS}{}", snake_case(target.trim_start_matches(DEFINITIONS)));
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    if let Some(Value::Object(tag)) = schema.pointer_mut("/properties/kind") {
        tag.entry("description").or_insert("Which of the kinds this is.".into());
    }
}

/// `StepPlan` as `step_plan`, like the keys.
fn snake_case(name: &str) -> String {
    let parts =
        name.chars().map(|letter| if letter.is_uppercase() { format!("_{letter}") } else { letter.into() });
    parts.collect::<String>().trim_start_matches('_').to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn undescribed(place: &str, schema: &Value, found: &mut Vec<String>) {
        let properties = schema["properties"].as_object().into_iter().flatten();
        found.extend(
            properties
                .filter(|(_, own)| own["description"].is_null())
                .map(|(key, _)| format!("{place}.{key}")),
        );
        for variant in ["oneOf", "anyOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten() {
            undescribed(place, variant, found);
        }
    }

    #[test]
    fn every_property_has_a_description_and_every_type_a_name_of_its_own() {
        let (schema, mut found) = (schema(), Vec::new());
        for (name, definition) in schema["$defs"].as_object().unwrap() {
            undescribed(name, definition, &mut found);
            assert!(!name.ends_with(|last: char| last.is_ascii_digit()), "{name}");
        }
        assert_eq!(found, [""; 0]);
        assert!(schema["$defs"]["step"]["properties"].as_object().unwrap().len() > 50);
    }
}

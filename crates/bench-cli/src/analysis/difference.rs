//! Where two sets of settings differ. They are compared as JSON, so that new settings are covered.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::data::{secrets, text};

#[derive(Clone, Debug, PartialEq)]
pub struct Difference {
    /// Where it stands in the plan: `workload.input_tokens`.
    path: String,
    values: [Value; 2],
}

pub fn differences(first: &Value, second: &Value) -> Vec<Difference> {
    below("", first, second)
}

fn below(path: &str, first: &Value, second: &Value) -> Vec<Difference> {
    // Each class is a set of settings in turn.
    if let (Value::Array(before), Value::Array(after)) = (first, second)
        && path.ends_with("classes")
        && before.len() == after.len()
    {
        let within = |(a, b): (&Value, &Value)| {
            below(&format!("{path}.{}", a["name"].as_str().unwrap_or_default()), a, b)
        };
        return before.iter().zip(after).flat_map(within).collect();
    }
    let (Value::Object(before), Value::Object(after)) = (first, second) else {
        let is_same = secrets::may_be_equal(first, second)
            || first.as_f64().is_some_and(|n| Some(n) == second.as_f64());
        let difference = || Difference { path: path.into(), values: [first.clone(), second.clone()] };
        return (!is_same).then(difference).into_iter().collect();
    };
    // A file is known by its content, wherever it lies.
    let has_fingerprint = before.contains_key("fingerprint") && after.contains_key("fingerprint");
    let keys: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
    let within =
        |key: &String| below(format!("{path}.{key}").trim_start_matches('.'), &first[key], &second[key]);
    keys.into_iter().filter(|key| !(has_fingerprint && *key == "path")).flat_map(within).collect()
}

impl Difference {
    pub fn is_among(&self, names: &[String]) -> bool {
        let path = format!(".{}.", self.path);
        names.iter().any(|name| path.contains(&format!(".{}.", name.replace('-', "_"))))
    }

    /// The way to accept it, to follow its words.
    pub fn allowance(&self) -> String {
        format!(" (--allow {} accepts that)", self.path.rsplit('.').next().unwrap_or_default())
    }

    /// In words, with the two sides so named.
    pub fn between(&self, first: &str, second: &str) -> String {
        let [before, after] = self.values.each_ref().map(|value| match value {
            Value::Null => "unset".to_owned(),
            Value::String(text) => text::excerpt(text, 80),
            other => text::excerpt(&other.to_string(), 80),
        });
        format!("{} is {before} in {first} and {after} in {second}", self.path)
    }
}

impl std::fmt::Display for Difference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.between("the baseline", "the candidate"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_file_is_compared_by_its_content() {
        let named = |path: &str, fingerprint: &str| {
            let plan = |path, fingerprint| json!({"dataset": {"path": path, "fingerprint": fingerprint}});
            super::differences(&plan("a", "1"), &plan(path, fingerprint))
                .into_iter()
                .map(|d| d.path)
                .collect::<Vec<_>>()
        };
        assert!(named("b", "1").is_empty());
        assert_eq!(named("a", "2"), ["dataset.fingerprint"]);
    }
}

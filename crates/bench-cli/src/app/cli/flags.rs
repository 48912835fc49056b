//! Settings in layers: a scenario's keys, then a step's, then the flags.

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::data::secrets;

/// Settings that stand in for each other: naming one in an upper layer drops the others from below.
const ALTERNATIVES: [&[&str]; 7] = [
    &["input-tokens", "dataset", "trace"],
    &["concurrency", "rate", "shape", "trace"],
    &["tools", "json-schema"],
    &["requests", "duration"],
    &["url", "serve"],
    &["ramp", "burst"],
    &["arrivals", "burstiness"],
];

/// Settings that belong to a kind of load, and go when an upper layer chooses another kind.
const OF_THE_LOAD: [(&str, &[&str]); 4] = [
    ("concurrency", &["ramp", "burst"]),
    ("rate", &["arrivals", "burstiness", "max-concurrency"]),
    ("shape", &["arrivals", "burstiness", "max-concurrency"]),
    ("trace", &["speed", "max-concurrency", "time-unit"]),
];

/// Settings of synthetic prompts, which go when an upper layer names a file.
const SYNTHETIC: [&str; 7] =
    ["shared-prefix", "prefix-share", "prefix-groups", "turn-tokens", "images", "image-size", "audio"];

/// The settings that were named, by their flags' names, with their values unparsed.
#[derive(Clone, Debug, Default)]
pub struct Flags(BTreeMap<String, Vec<OsString>>);

impl Flags {
    pub fn set(&mut self, name: &str, values: impl IntoIterator<Item = impl Into<OsString>>) {
        self.0.insert(name.to_owned(), values.into_iter().map(Into::into).collect());
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Removes a setting, and gives its last value.
    pub fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)?.pop().map(|value| value.to_string_lossy().into_owned())
    }

    /// These settings, with `upper`'s in their place where both set one.
    pub fn under(&self, upper: &Self) -> Self {
        let mut merged = self.0.clone();
        if upper.has("dataset") || upper.has("trace") {
            merged.retain(|name, _| !SYNTHETIC.contains(&name.as_str()));
        }
        // A shape has a length of its own.
        if upper.has("shape") {
            merged.retain(|name, _| name != "requests" && name != "duration");
        }
        for group in ALTERNATIVES.iter().filter(|group| group.iter().any(|name| upper.has(name))) {
            merged.retain(|name, _| !group.contains(&name.as_str()));
        }
        if let Some((_, kept)) = OF_THE_LOAD.iter().find(|(load, _)| upper.has(load)) {
            let is_foreign =
                |name: &str| !kept.contains(&name) && OF_THE_LOAD.iter().any(|(_, own)| own.contains(&name));
            merged.retain(|name, _| !is_foreign(name));
        }
        merged.extend(upper.0.clone());
        Self(merged)
    }

    /// Each as `--name=value`, without secrets.
    pub fn that_bear_on_figures(&self) -> Vec<String> {
        let bearing =
            self.iter().filter(|(name, _)| !["wait", "otlp", "api-key", "commit", "out"].contains(name));
        secrets::scrub_arguments(bearing.flat_map(|(name, values)| {
            values.iter().map(move |value| format!("--{name}={}", value.to_string_lossy()))
        }))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &[OsString])> {
        self.0.iter().map(|(name, values)| (name.as_str(), values.as_slice()))
    }
}

//! Settings in layers: a scenario's keys, then a step's, then the flags.

use std::collections::BTreeMap;
use std::ffi::OsString;

use clap::Args;

use super::workload::WorkloadFlags;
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

/// The settings that were named, with their values unparsed.
#[derive(Clone, Debug, Default)]
pub struct Flags {
    /// By their flags' names.
    values: BTreeMap<String, Vec<OsString>>,
    /// Those of each of a scenario's `[[classes]]`, with its `name` and `share`.
    pub(super) classes: Vec<Flags>,
}

/// The flags of a workload, but for those that hold for a whole step.
pub(super) fn workload_names() -> Vec<String> {
    let command = WorkloadFlags::augment_args(clap::Command::new(""));
    let names = command.get_arguments().filter_map(|flag| flag.get_long());
    names.filter(|name| !["seed", "classes"].contains(name)).map(str::to_owned).collect()
}

impl Flags {
    pub fn set(&mut self, name: &str, values: impl IntoIterator<Item = impl Into<OsString>>) {
        self.values.insert(name.to_owned(), values.into_iter().map(Into::into).collect());
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    /// Removes a setting, and gives its last value.
    pub fn take(&mut self, name: &str) -> Option<String> {
        self.values.remove(name)?.pop().map(|value| value.to_string_lossy().into_owned())
    }

    /// These settings, with `upper`'s in their place where both set one.
    pub fn under(&self, upper: &Self) -> Self {
        let mut merged = self.values.clone();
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
        if !upper.classes.is_empty() {
            merged.remove("classes");
        }
        merged.extend(upper.values.clone());
        let classes = if upper.has("classes") || !upper.classes.is_empty() {
            upper.classes.clone()
        } else {
            self.classes.iter().map(|class| class.under(&upper.only(&workload_names()))).collect()
        };
        Self { values: merged, classes }
    }

    /// Those of these names, without any classes.
    pub(super) fn only(&self, names: &[String]) -> Self {
        let values = self.values.iter().filter(|(name, _)| names.contains(name));
        Self {
            values: values.map(|(name, values)| (name.clone(), values.clone())).collect(),
            classes: Vec::new(),
        }
    }

    /// Each as `--name=value`, without secrets.
    pub fn that_bear_on_figures(&self) -> Vec<String> {
        let bearing =
            self.iter().filter(|(name, _)| !["wait", "otlp", "api-key", "commit", "out"].contains(name));
        let mut flags = secrets::scrub_arguments(bearing.flat_map(|(name, values)| {
            values.iter().map(move |value| format!("--{name}={}", value.to_string_lossy()))
        }));
        for (class, number) in self.classes.iter().zip(1..) {
            flags
                .extend(class.that_bear_on_figures().iter().map(|flag| format!("{flag} for class {number}")));
        }
        flags
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &[OsString])> {
        self.values.iter().map(|(name, values)| (name.as_str(), values.as_slice()))
    }
}

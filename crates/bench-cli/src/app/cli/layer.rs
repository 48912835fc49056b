//! Settings in layers: a scenario's keys, then a step's, then the flags. All are parsed by the same rules, as
//! flags, once the layers have been laid over each other.

use std::collections::BTreeMap;
use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser};

use super::Settings;
use crate::data::exit::{Failure, Result};

/// Settings that stand in for each other: naming one in an upper layer drops the others from below.
const ALTERNATIVES: [&[&str]; 6] = [
    &["input-tokens", "dataset", "trace"],
    &["concurrency", "rate", "trace"],
    &["requests", "duration"],
    &["url", "serve"],
    &["ramp", "burst"],
    &["arrivals", "burstiness"],
];

/// Settings that belong to a kind of load, and go when an upper layer chooses another kind.
const OF_THE_LOAD: [(&str, &[&str]); 3] = [
    ("concurrency", &["ramp", "burst"]),
    ("rate", &["arrivals", "burstiness", "max-concurrency"]),
    ("trace", &["speed", "max-concurrency"]),
];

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

    /// These settings, with `upper`'s in their place where both speak.
    pub fn under(&self, upper: &Self) -> Self {
        let mut merged = self.0.clone();
        if upper.has("dataset") || upper.has("trace") {
            merged.retain(|name, _| {
                !["shared-prefix", "prefix-share", "prefix-groups"].contains(&name.as_str())
            });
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

    pub fn settings(&self) -> Result<Settings> {
        let command = Settings::command();
        let mut arguments: Vec<OsString> = Vec::new();
        let mut own = self.clone();
        super::vllm::settle(&mut own);
        for (name, values) in &own.0 {
            let is_switch = command
                .get_arguments()
                .any(|flag| flag.get_long() == Some(name) && !flag.get_action().takes_values());
            for value in values.iter().filter(|value| !is_switch || *value != "false") {
                let mut argument = OsString::from(format!("--{name}"));
                if !is_switch || value != "true" {
                    argument.extend(["=".as_ref(), value.as_os_str()]);
                }
                arguments.push(argument);
            }
        }
        Settings::try_parse_from(arguments).map_err(|error| {
            // The rest is advice on the command line, which a scenario is not.
            Failure::usage(super::complaint(&error).split("\n\n").next().unwrap_or_default())
        })
    }

    pub fn names() -> Vec<String> {
        Settings::command().get_arguments().filter_map(|flag| flag.get_long().map(str::to_owned)).collect()
    }
}

fn all_arguments() -> Vec<clap::Arg> {
    Settings::command().get_arguments().cloned().chain(super::vllm::arguments()).collect()
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self::default();
        for flag in all_arguments() {
            let id = flag.get_id().as_str();
            if let Some(name) =
                flag.get_long().filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine))
            {
                flags.set(name, matches.get_raw(id).into_iter().flatten());
            }
        }
        super::vllm::translate(&mut flags)
            .map_err(|failure| clap::Error::raw(clap::error::ErrorKind::ValueValidation, failure.message))?;
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = self.under(&Self::from_arg_matches(matches)?);
        Ok(())
    }
}

impl Args for Flags {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(all_arguments())
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

//! Takes `Flags` from clap unparsed, and parses them once their layers have been laid over each other.

use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser};

use super::flags::Flags;
use super::settings::Settings;
use super::usage::error_message;
use crate::data::exit::{Failure, Result};

impl Flags {
    /// Without the settings of any classes.
    pub(super) fn parse(&self) -> Result<Settings> {
        let command = Settings::command();
        let mut arguments: Vec<OsString> = Vec::new();
        for (name, values) in self.iter() {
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
            Failure::usage(error_message(&error).split("\n\n").next().unwrap_or_default())
        })
    }

    pub fn names() -> Vec<String> {
        Settings::command().get_arguments().filter_map(|flag| flag.get_long().map(str::to_owned)).collect()
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self::default();
        for flag in Settings::command().get_arguments() {
            let id = flag.get_id().as_str();
            if let Some(name) =
                flag.get_long().filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine))
            {
                flags.set(name, matches.get_raw(id).into_iter().flatten());
            }
        }
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = self.under(&Self::from_arg_matches(matches)?);
        Ok(())
    }
}

impl Args for Flags {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(Settings::command().get_arguments())
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

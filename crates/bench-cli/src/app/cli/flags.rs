//! Settings in layers: a scenario's keys, then a step's, then the flags. Each value is parsed once, in its layer.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::sync::LazyLock;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, CommandFactory, FromArgMatches, Parser};
use itertools::Itertools;

use super::settings::Settings;
use super::usage::error_message;
use super::workload::WorkloadFlags;
use crate::data::exit::{Failure, Result};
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

static DEFINITION: LazyLock<Command> = LazyLock::new(Settings::command);

/// Every setting's name and flag.
fn definitions() -> impl Iterator<Item = (&'static str, &'static Arg)> {
    DEFINITION.get_arguments().filter_map(|flag| Some((flag.get_long()?, flag)))
}

/// The flags of a workload, but for those that hold for a whole step.
pub(super) fn workload_names() -> Vec<String> {
    let command = WorkloadFlags::augment_args(Command::new(""));
    let names = command.get_arguments().filter_map(|flag| flag.get_long());
    names.filter(|name| !["seed", "classes"].contains(name)).map(str::to_owned).collect()
}

/// One layer as it was written elsewhere: a table of a scenario, or a line of vLLM's.
#[derive(Default)]
pub struct FlagText(BTreeMap<String, Vec<OsString>>);

impl FlagText {
    pub fn set(&mut self, name: &str, values: impl IntoIterator<Item = impl Into<OsString>>) {
        self.0.insert(name.to_owned(), values.into_iter().map(Into::into).collect());
        self.0.retain(|_, values| !values.is_empty());
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn parse(&self) -> Result<Flags> {
        let mut arguments: Vec<OsString> = Vec::new();
        for (name, flag) in definitions() {
            let is_switch = !flag.get_action().takes_values();
            for value in
                self.0.get(name).into_iter().flatten().filter(|value| !is_switch || *value != "false")
            {
                let mut argument = OsString::from(format!("--{name}"));
                if !is_switch || value != "true" {
                    argument.extend(["=".as_ref(), value.as_os_str()]);
                }
                arguments.push(argument);
            }
        }
        let layer = DEFINITION.clone().try_get_matches_from(arguments).map_err(without_advice)?;
        Ok(Flags { layers: vec![layer], classes: Vec::new() }.only(|name| self.has(name)))
    }
}

/// The rest of clap's message is advice on the command line, which a scenario is not.
fn without_advice(error: clap::Error) -> Failure {
    Failure::usage(error_message(&error).split("\n\n").next().unwrap_or_default())
}

/// The settings that were named.
#[derive(Clone, Debug, Default)]
pub struct Flags {
    /// Their typed values. No setting is in two layers.
    layers: Vec<ArgMatches>,
    pub(super) classes: Vec<ClassFlags>,
}

/// One of a scenario's `[[classes]]`.
#[derive(Clone, Debug)]
pub(super) struct ClassFlags {
    pub name: String,
    pub share: Option<String>,
    pub flags: Flags,
}

impl Flags {
    pub fn names() -> Vec<String> {
        definitions().map(|(name, _)| name.to_owned()).collect()
    }

    /// The layer that has this setting, and its flag.
    fn find(&self, name: &str) -> Option<(&ArgMatches, &'static Arg)> {
        let (_, flag) = definitions().find(|(own, _)| *own == name)?;
        Some((self.layers.iter().find(|layer| layer.contains_id(flag.get_id().as_str()))?, flag))
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn is_empty(&self) -> bool {
        definitions().all(|(name, _)| !self.has(name))
    }

    /// Whether any flag under this heading of the help is among them.
    pub fn has_any_under(&self, heading: &str) -> bool {
        definitions().any(|(name, flag)| flag.get_help_heading() == Some(heading) && self.has(name))
    }

    /// A setting's values as they were written.
    pub fn written(&self, name: &str) -> impl Iterator<Item = &OsStr> {
        self.find(name).and_then(|(layer, flag)| layer.get_raw(flag.get_id().as_str())).into_iter().flatten()
    }

    /// The last of them.
    pub fn text(&self, name: &str) -> Option<String> {
        self.written(name).last().map(|value| value.to_string_lossy().into_owned())
    }

    /// Replaces this one setting.
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) -> Result<()> {
        let mut text = FlagText::default();
        text.set(name, [value]);
        self.retain(|own| own != name);
        self.layers.extend(text.parse()?.layers);
        Ok(())
    }

    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        for (_, flag) in definitions().filter(|(name, _)| !is_kept(name)) {
            // It fails only for a flag that the layer cannot have.
            self.layers.iter_mut().for_each(|layer| drop(layer.try_clear_id(flag.get_id().as_str())));
        }
    }

    /// Without any classes.
    pub(super) fn only(&self, is_kept: impl Fn(&str) -> bool) -> Self {
        let mut kept = Self { layers: self.layers.clone(), classes: Vec::new() };
        kept.retain(is_kept);
        kept
    }

    pub(super) fn of_the_workload(&self) -> Self {
        let names = workload_names();
        self.only(|name| names.iter().any(|own| own == name))
    }

    /// These settings, with `upper`'s in their place where both set one.
    pub fn under(&self, upper: &Self) -> Self {
        let mut merged = self.only(|name| !upper.replaces(name));
        merged.layers.extend(upper.layers.iter().cloned());
        merged.classes = if upper.has("classes") || !upper.classes.is_empty() {
            upper.classes.clone()
        } else {
            let under = |class: &ClassFlags| ClassFlags {
                flags: class.flags.under(&upper.of_the_workload()),
                ..class.clone()
            };
            self.classes.iter().map(under).collect()
        };
        merged
    }

    /// Whether that setting of a lower layer gives way to these.
    fn replaces(&self, name: &str) -> bool {
        let has_any = |names: &[&str]| names.iter().any(|name| self.has(name));
        let is_of_another_load = OF_THE_LOAD.iter().any(|(_, own)| own.contains(&name))
            && OF_THE_LOAD
                .iter()
                .find(|(load, _)| self.has(load))
                .is_some_and(|(_, own)| !own.contains(&name));
        self.has(name)
            || is_of_another_load
            || ALTERNATIVES.iter().any(|group| group.contains(&name) && has_any(group))
            || (SYNTHETIC.contains(&name) && has_any(&["dataset", "trace"]))
            // A shape has a length of its own.
            || (["requests", "duration"].contains(&name) && self.has("shape"))
            || (name == "classes" && !self.classes.is_empty())
    }

    /// The defaults with each layer over them, and without the settings of any classes.
    pub(super) fn resolve(&self) -> Result<Settings> {
        self.check_conflicts()?;
        let mut settings = Settings::try_parse_from::<_, &str>([]).map_err(without_advice)?;
        self.layers
            .iter()
            .try_for_each(|layer| settings.update_from_arg_matches(layer))
            .map_err(without_advice)?;
        Ok(settings)
    }

    /// clap has checked each layer by itself.
    fn check_conflicts(&self) -> Result<()> {
        let is_on = |flag: &Arg| self.layers.iter().any(|layer| is_given(layer, flag));
        for (_, flag) in definitions().filter(|(_, flag)| is_on(flag)) {
            if let Some(other) =
                DEFINITION.get_arg_conflicts_with(flag).into_iter().find(|other| is_on(other))
            {
                let [one, other] = [flag, other].map(|flag| flag.get_long().unwrap_or_default());
                return Err(Failure::usage(format!("--{one} cannot be used with --{other}")));
            }
        }
        Ok(())
    }

    /// Each as `--name=value`, without secrets.
    pub fn that_bear_on_figures(&self) -> Vec<String> {
        let names = Self::names().into_iter().sorted();
        let bearing =
            names.filter(|name| !["wait", "otlp", "api-key", "commit", "out"].contains(&name.as_str()));
        let mut flags = secrets::scrub_arguments(bearing.flat_map(|name| {
            self.written(&name).map(|value| format!("--{name}={}", value.to_string_lossy())).collect_vec()
        }));
        for (class, number) in self.classes.iter().zip(1..) {
            let share = class.share.iter().map(|share| format!("--share={share}"));
            let own =
                class.flags.that_bear_on_figures().into_iter().chain([format!("--name={}", class.name)]);
            flags.extend(own.chain(share).map(|flag| format!("{flag} for class {number}")));
        }
        flags
    }
}

fn is_given(layer: &ArgMatches, flag: &Arg) -> bool {
    layer.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given =
            definitions().filter(|(_, flag)| is_given(matches, flag)).map(|(name, _)| name).collect_vec();
        Ok(Self { layers: vec![matches.clone()], classes: Vec::new() }.only(|name| given.contains(&name)))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = self.under(&Self::from_arg_matches(matches)?);
        Ok(())
    }
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        command.args(DEFINITION.get_arguments())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

#[cfg(test)]
impl Settings {
    pub fn from_line(flags: &str) -> Self {
        let matches = DEFINITION.clone().try_get_matches_from(shlex::split(flags).unwrap()).unwrap();
        Flags::from_arg_matches(&matches).unwrap().settings().unwrap()
    }
}

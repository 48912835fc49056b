//! Which flags each command takes, and which of them `-h` shows.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::data::exit::{Failure, Result};
use crate::data::text::is_among;

/// Flags that the measuring commands share and some have no use for: the flags, those commands, and the reason.
const UNUSED: [(&str, &str, &str); 9] = [
    (
        "shard start-at step-time",
        "search predict diagnose tune ab bisect",
        "it chooses each step from the last; use it with sweep or run, and then merge",
    ),
    ("max-regression noise", "search predict diagnose tune", "it has no baseline; use it with gate or ab"),
    ("price", "diagnose ab bisect", "it gives no cost; use it with sweep, search or predict"),
    ("trace speed shape repeats", "search", "it chooses its own steps"),
    ("allow", "diagnose", "it reports all that it finds"),
    ("batch", "predict", "its model is of a server that generates text"),
    ("serve", "ab", "its servers come from --baseline and --candidate"),
    ("engine", "ab bisect", "it measures servers of your own"),
    ("commit", "bisect", "it measures many commits"),
];

/// What most people need. `-h` shows all flags of a command that is not listed.
const USUAL: [(&str, &str); 10] = [
    (
        "sweep",
        "scenario url model concurrency rate requests duration input-tokens output-tokens dataset slo out",
    ),
    ("run", "url model concurrency rate requests duration slo out dry-run"),
    ("search", "scenario by target-rate url input-tokens output-tokens classes slo price out"),
    ("predict", "scenario set target-rate autoscale url concurrency rate classes slo price out"),
    ("diagnose", "scenario gentle url model concurrency input-tokens output-tokens out dry-run"),
    ("tune", "scenario try serve concurrency rate slo out dry-run"),
    ("ab", "scenario baseline candidate concurrency input-tokens output-tokens max-regression out"),
    ("bisect", "scenario good bad build serve concurrency input-tokens max-regression out"),
    ("explain", "prometheus selector url duration from to out"),
    (
        "serve",
        "model host port slots ctx kv-cells device speculate backend base-url dataset-name dataset-path \
         num-prompts request-rate max-concurrency random-input-len random-output-len save-result",
    ),
];

fn why_unused(command: &str, flag: &Arg) -> Option<&'static str> {
    let flag = flag.get_long()?;
    let entry =
        UNUSED.iter().find(|(flags, commands, _)| is_among(flags, flag) && is_among(commands, command));
    entry.map(|(.., reason)| *reason)
}

/// Hides the flags that a command refuses, shortens its `-h`, and adds the flags that every command has.
pub fn shape(command: Command) -> Command {
    if command.has_subcommands() {
        return command.mut_subcommands(shape);
    }
    let name = command.get_name().to_owned();
    let usual = USUAL.iter().find(|(own, _)| *own == name).map(|(_, flags)| *flags);
    let command = command.mut_args(|flag| {
        let is_rare =
            usual.zip(flag.get_long()).is_some_and(|(usual, own)| own != "format" && !is_among(usual, own));
        if why_unused(&name, &flag).is_some() { flag.hide(true) } else { flag.hide_short_help(is_rare) }
    });
    let format = Arg::new("format")
        .long("format")
        .value_name("FORMAT")
        .value_parser(["table", "json"])
        .hide_possible_values(true)
        .ignore_case(true)
        .help("table, or json for programs, errors included");
    let quiet = Arg::new("quiet")
        .long("quiet")
        .short('q')
        .action(ArgAction::SetTrue)
        .help("Print no progress or notes");
    let has_format = command.get_arguments().any(|flag| flag.get_id() == "format");
    command
        .args((!has_format).then_some(format).into_iter().chain([quiet]).map(|flag| flag.help_heading(None)))
}

pub fn refuse_unused(definition: &Command, matches: &ArgMatches) -> Result<()> {
    let Some((name, matches)) = matches.subcommand() else { return Ok(()) };
    for flag in definition.find_subcommand(name).into_iter().flat_map(Command::get_arguments) {
        if let Some(reason) = why_unused(name, flag)
            && matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
        {
            let flag = flag.get_long().unwrap_or_default();
            return Err(Failure::usage(format!("{name} takes no --{flag}, since {reason}")));
        }
    }
    Ok(())
}

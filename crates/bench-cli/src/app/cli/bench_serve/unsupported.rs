//! vLLM's other flags. They are parsed, so that prefixes resolve as in vLLM and a refusal can name them.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches};

#[derive(Clone, Copy)]
enum Handling {
    /// It changes nothing that is sent or measured.
    Accepted,
    /// It belongs to a dataset that is refused itself, and vLLM too ignores it with any other.
    OfOtherDataset,
    Refused(&'static str),
}

use Handling::{Accepted, OfOtherDataset, Refused};

const PLOTS: Handling = Refused("report.html in the run folder has the charts");

const SWITCHES: [(&str, Handling); 10] = [
    ("trust-remote-code", Accepted),
    ("disable-tqdm", Accepted),
    // vLLM reads it only for a dataset of the hub.
    ("no-stream", OfOtherDataset),
    ("no-reranker", OfOtherDataset),
    ("custom-ensure-client-side-data", OfOtherDataset),
    ("enable-multimodal-chat", Refused("llmbench sends only text")),
    ("use-beam-search", Refused("vLLM's client sends nothing for it either; --extra-body can")),
    ("profile", Refused("POST to the server's /start_profile and /stop_profile around the run")),
    ("plot-timeline", PLOTS),
    ("plot-dataset-stats", PLOTS),
];

const WITH_VALUE: [(&str, Handling); 22] = [
    ("tokenizer-mode", Accepted),
    ("timeline-itl-thresholds", PLOTS),
    ("request-id-prefix", Refused("llmbench sends no request ids")),
    (
        "chat-template-kwargs",
        Refused(
            "the server applies the template, so put chat_template_kwargs in --extra-body, with --backend openai-chat",
        ),
    ),
    ("random-batch-size", OfOtherDataset),
    ("random-mm-base-items-per-request", OfOtherDataset),
    ("random-mm-num-mm-items-range-ratio", OfOtherDataset),
    ("random-mm-limit-mm-per-prompt", OfOtherDataset),
    ("random-mm-bucket-config", OfOtherDataset),
    ("random-mm-video-encode-fps", OfOtherDataset),
    ("hf-subset", OfOtherDataset),
    ("hf-split", OfOtherDataset),
    ("hf-name", OfOtherDataset),
    ("hf-output-len", OfOtherDataset),
    ("bfcl-categories", OfOtherDataset),
    ("blazedit-min-distance", OfOtherDataset),
    ("blazedit-max-distance", OfOtherDataset),
    ("asr-min-audio-len-sec", OfOtherDataset),
    ("asr-max-audio-len-sec", OfOtherDataset),
    ("speed-bench-dataset-subset", OfOtherDataset),
    ("speed-bench-output-len", OfOtherDataset),
    ("speed-bench-category", OfOtherDataset),
];

/// The names of all flags on the command line, supported or not, without their dashes.
pub struct Given(Vec<String>);

impl Given {
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|given| given == name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    /// A sentence for each flag that llmbench cannot honour.
    pub fn refusals(&self) -> impl Iterator<Item = String> {
        self.unsupported().filter_map(|(name, handling)| match handling {
            Refused(advice) => Some(format!("--{name} is not supported; {advice}")),
            Accepted | OfOtherDataset => None,
        })
    }

    fn unsupported(&self) -> impl Iterator<Item = (&'static str, Handling)> {
        SWITCHES.into_iter().chain(WITH_VALUE).filter(|(name, _)| self.has(name))
    }
}

pub fn is_of_unsupported_dataset(flag: &str) -> bool {
    SWITCHES
        .iter()
        .chain(&WITH_VALUE)
        .any(|(name, handling)| *name == flag && matches!(handling, OfOtherDataset))
}

impl FromArgMatches for Given {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_given = |id: &&str| matches.value_source(id) == Some(ValueSource::CommandLine);
        Ok(Self(
            matches.ids().map(clap::Id::as_str).filter(is_given).map(|id| id.replace('_', "-")).collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

impl Args for Given {
    fn augment_args(command: clap::Command) -> clap::Command {
        let flag = |(name, _): (&'static str, Handling)| Arg::new(name).long(name).hide(true);
        command
            .args(SWITCHES.map(|switch| flag(switch).action(ArgAction::SetTrue)))
            .args(WITH_VALUE.map(flag))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

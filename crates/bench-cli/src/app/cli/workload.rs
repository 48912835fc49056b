//! The flags that say what is asked.

use std::path::PathBuf;

use crate::data::exit::{Failure, Result};
use crate::data::plan::{SharedPrefix, WeightedModel, Workload};
use crate::data::units::{self, Lengths, Span};
use crate::load::workload::{DatasetFormat, TimeUnit};

#[derive(clap::Args, Clone)]
pub struct WorkloadFlags {
    /// Prompt length as the server counts it: 128, 100..400, normal:MEAN:SD or lognormal:MEAN:SD; a list is swept [default: 256]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pub input_tokens: Vec<Lengths>,
    /// Answer length, in the same forms [default: a file's own, else 128]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pub output_tokens: Vec<Lengths>,
    /// Prompts from a file: ShareGPT, OpenAI messages or batch, JSONL, MT-Bench, CSV, Parquet or one a line
    #[arg(long, value_name = "FILE", conflicts_with_all = ["input_tokens", "shared_prefix"])]
    pub dataset: Option<PathBuf>,
    /// What the file is, where its content cannot say: text, csv, jsonl, vllm-multi-turn, mooncake, timed-trace and more
    #[arg(long, value_name = "NAME")]
    pub dataset_format: Option<DatasetFormat>,
    /// The unit of a trace's times: s, ms, us or ns [default: from the file, and printed]
    #[arg(long, value_name = "UNIT")]
    pub time_unit: Option<TimeUnit>,
    /// Send a file's rows unchanged even when they come again, so that a prefix cache may know them
    #[arg(long)]
    pub verbatim: bool,
    /// So many of a prompt's tokens are a prefix that it shares with others
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=i64::from(Lengths::LONGEST)))]
    pub shared_prefix: Option<u32>,
    /// The part of the prompts that has a shared prefix [default: 100%]
    #[arg(long, value_name = "SHARE", value_parser = units::share)]
    pub prefix_share: Option<f64>,
    /// How many different shared prefixes there are [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub prefix_groups: Option<u32>,
    /// Turns a conversation; each resends the history with its answers [default: 1, or all of a row's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub turns: Option<u32>,
    /// The mean wait between an answer and the next turn
    #[arg(long, value_name = "TIME")]
    pub think_time: Option<Span>,
    /// Models or adapters by weight, reported apart: base=3,my-lora=1
    #[arg(long, value_name = "MODEL=WEIGHT", value_delimiter = ',', value_parser = weighted_model)]
    pub mix: Vec<WeightedModel>,
    /// Repeats lengths and arrival times; the text of prompts is always new
    #[arg(long, default_value = "0")]
    pub seed: u64,
}

fn weighted_model(text: &str) -> Result<WeightedModel, String> {
    let (model, weight) = text.rsplit_once('=').unwrap_or((text, "1"));
    if model.trim().is_empty() {
        return Err("write MODEL=WEIGHT".into());
    }
    Ok(WeightedModel { model: model.trim().to_owned(), weight: units::positive_number(weight)? })
}

impl WorkloadFlags {
    /// Without its lengths and its file, which the planner adds.
    pub fn workload(&self, has_file: bool) -> Result<Workload> {
        let shared_prefix = self.shared_prefix()?;
        if self.think_time.is_some_and(|time| time.0 > 0) && self.turns.is_none() && !has_file {
            return Err(Failure::usage("--think-time is the wait between turns, so it needs --turns"));
        }
        if (self.dataset_format.is_some() || self.time_unit.is_some()) && !has_file {
            return Err(Failure::usage(
                "--dataset-format and --time-unit describe the file of --dataset or --trace",
            ));
        }
        if self.verbatim && !has_file {
            return Err(Failure::usage(
                "--verbatim is for a file's rows; for a prefix that repeats, use --shared-prefix",
            ));
        }
        Ok(Workload {
            verbatim: self.verbatim,
            shared_prefix,
            turns: self.turns,
            think_time: self.think_time.unwrap_or_default(),
            mix: self.mix.clone(),
            seed: self.seed,
            ..Workload::default()
        })
    }

    fn shared_prefix(&self) -> Result<Option<SharedPrefix>> {
        let Some(tokens) = self.shared_prefix else {
            let stray = self.prefix_share.is_some() || self.prefix_groups.is_some();
            return if stray {
                Err(Failure::usage("--prefix-share and --prefix-groups need --shared-prefix N"))
            } else {
                Ok(None)
            };
        };
        if let Some(short) = self.input_tokens.iter().find(|lengths| lengths.mean() <= tokens.into()) {
            return Err(Failure::usage(format!(
                "--input-tokens {short} is the whole prompt, so it must be longer than --shared-prefix {tokens}"
            )));
        }
        let prefix = SharedPrefix {
            tokens,
            share: self.prefix_share.unwrap_or(1.0),
            groups: self.prefix_groups.unwrap_or(1),
        };
        Ok((tokens > 0).then_some(prefix))
    }
}

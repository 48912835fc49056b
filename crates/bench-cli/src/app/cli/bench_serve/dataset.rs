//! vLLM's text datasets as llmbench's workloads.

use std::path::Path;

use super::flags::{BenchServeFlags, DatasetFlags, MOST_USERS};
use super::unsupported::is_of_unsupported_dataset;
use crate::app::cli::flags::FlagText;
use crate::app::planner::SweepSpec;
use crate::data::exit::{Failure, Result};
use crate::data::units::Lengths;
use crate::load::workload::{Corpus, LengthLimits, Order, RowRules};

#[derive(Clone, Copy, PartialEq)]
pub enum Dataset {
    Random,
    PrefixRepetition,
    Sonnet,
    ShareGpt,
    Custom,
    SpecBench,
    BurstGpt,
    TimedTrace,
}

/// The flags of one dataset begin with its name.
const NAMES: [(&str, Dataset); 8] = [
    ("random", Dataset::Random),
    ("prefix_repetition", Dataset::PrefixRepetition),
    ("sonnet", Dataset::Sonnet),
    ("sharegpt", Dataset::ShareGpt),
    ("custom", Dataset::Custom),
    ("spec_bench", Dataset::SpecBench),
    ("burstgpt", Dataset::BurstGpt),
    ("timed_trace", Dataset::TimedTrace),
];

/// vLLM leaves out the conversations beyond these, so without them the load would be much heavier than its own.
const SHAREGPT_LIMITS: LengthLimits =
    LengthLimits { longest_prompt: 1024, longest_total: 2048, output: None };
/// The sizes that a replay tells apart by the number of a row's hash ids.
const BLOCK_SIZES: [u32; 8] = [8, 16, 32, 64, 128, 256, 512, 1024];

impl Dataset {
    pub fn named(name: &str) -> Result<Self, String> {
        let advice = match name {
            "hf" | "speed_bench" => "save its text rows as JSONL, for --dataset-name custom".to_owned(),
            "random-mm" | "custom_audio" | "custom_image" => {
                "use llmbench sweep, with --images, --audio or a --dataset that names the files".to_owned()
            }
            _ => format!("use one of {}", NAMES.map(|(name, _)| name).join(", ")),
        };
        let known = NAMES.iter().find(|(known, _)| *known == name);
        known
            .map(|(_, dataset)| *dataset)
            .ok_or_else(|| format!("--dataset-name {name} is not supported; {advice}"))
    }

    pub fn ignores_eos(self) -> bool {
        matches!(self, Self::Random | Self::TimedTrace)
    }

    pub fn is_templated_by_vllm(self) -> bool {
        matches!(self, Self::Custom | Self::SpecBench | Self::Sonnet)
    }

    pub fn is_self_timed(self, line: &BenchServeFlags) -> bool {
        self == Self::TimedTrace && !line.load.no_self_timed
    }

    /// Whether a flag is only for other datasets.
    pub fn ignores(self, flag: &str) -> bool {
        let owner = NAMES.iter().find(|(name, _)| flag.starts_with(&format!("{}-", name.replace('_', "-"))));
        match flag {
            "input-len" => !matches!(self, Self::Random | Self::Sonnet),
            "output-len" => matches!(self, Self::BurstGpt | Self::TimedTrace),
            _ => is_of_unsupported_dataset(flag) || owner.is_some_and(|(_, owner)| *owner != self),
        }
    }

    /// At most so many. A file that may not be repeated can give fewer.
    pub fn requests(self, line: &BenchServeFlags) -> Result<u64> {
        let prefixes = u64::from(line.dataset.prefix_repetition_num_prefixes);
        match (self, u64::try_from(line.load.num_prompts).unwrap_or(0)) {
            (Self::Custom | Self::SpecBench, 0) => Ok(MOST_USERS.into()),
            (_, 0) => Err(Failure::usage("--num-prompts must be at least 1 for this dataset")),
            (Self::PrefixRepetition, requests) if requests < prefixes => Err(Failure::usage(format!(
                "--num-prompts {requests} is fewer than --prefix-repetition-num-prefixes {prefixes}"
            ))),
            // Every prefix gets the same number.
            (Self::PrefixRepetition, requests) => Ok(requests - requests % prefixes),
            (_, requests) => Ok(requests),
        }
    }

    /// Sets what `sweep` has flags for.
    pub fn set_flags(self, line: &BenchServeFlags, flags: &mut FlagText) -> Result<()> {
        let given = &line.dataset;
        if (line.load.self_timed || line.load.no_self_timed) && self != Self::TimedTrace {
            return Err(Failure::usage("--self-timed and --no-self-timed need --dataset-name timed_trace"));
        }
        flags.set("seed", [given.seed.to_string()]);
        let output = self.output_length(given)?;
        let spread = if self == Self::Random { given.random_range_ratio.output } else { 0.0 };
        flags.set("output-tokens", output.map(|output| varied(output, spread, 0)).transpose()?);
        let (input, prefix) = match self {
            Self::Random => {
                let (own, prefix) =
                    (given.input_len.unwrap_or(given.random_input_len), given.random_prefix_len);
                (varied(own, given.random_range_ratio.input, prefix)?, prefix)
            }
            Self::PrefixRepetition => {
                let prefix = given.prefix_repetition_prefix_len;
                flags.set("prefix-groups", [given.prefix_repetition_num_prefixes.to_string()]);
                (varied(given.prefix_repetition_suffix_len, 0.0, prefix)?, prefix)
            }
            Self::Sonnet => {
                let (input, prefix) =
                    (given.input_len.unwrap_or(given.sonnet_input_len), given.sonnet_prefix_len);
                if input <= prefix {
                    return Err(Failure::usage(format!(
                        "the input length {input} includes --sonnet-prefix-len {prefix}, so it must be longer"
                    )));
                }
                (input.to_string(), prefix)
            }
            _ => {
                if self.is_self_timed(line) {
                    flags.set("trace", [path(given)?]);
                    set_time_unit(flags, given.timed_trace_sec_multiplier);
                } else {
                    flags.set("dataset", [path(given)?]);
                }
                // vLLM sends only the first turn of a conversation.
                flags.set("turns", matches!(self, Self::ShareGpt | Self::SpecBench).then_some("1"));
                return Ok(());
            }
        };
        if given.dataset_path.is_some() && self != Self::Sonnet {
            return Err(Failure::usage(format!(
                "--dataset-name {} reads no file; say what --dataset-path holds, such as --dataset-name sharegpt",
                given.dataset_name
            )));
        }
        flags.set("input-tokens", [input]);
        flags.set("shared-prefix", [prefix.to_string()]);
        Ok(())
    }

    /// Absent where each row gives its own.
    fn output_length(self, given: &DatasetFlags) -> Result<Option<u32>> {
        let own = match self {
            Self::Random => Some(given.random_output_len),
            Self::PrefixRepetition => Some(given.prefix_repetition_output_len),
            Self::Sonnet => Some(given.sonnet_output_len),
            Self::ShareGpt => given.sharegpt_output_len,
            Self::Custom => given.custom_output_len.0,
            Self::SpecBench => Some(given.spec_bench_output_len),
            Self::BurstGpt | Self::TimedTrace => return Ok(None),
        };
        match given.output_len.map(|length| length.0) {
            Some(None) if self != Self::Custom => {
                Err(Failure::usage("--output-len -1 needs --dataset-name custom"))
            }
            general => Ok(general.unwrap_or(own)),
        }
    }

    /// Sets what `sweep` has no flags for.
    pub fn complete(self, line: &BenchServeFlags, sweep: &mut SweepSpec) -> Result<()> {
        let given = &line.dataset;
        sweep.workload.even_prefixes = self == Self::PrefixRepetition;
        if self == Self::Sonnet {
            let corpus = Corpus::read(path(given)?)?;
            sweep.workload.corpus = Some(corpus.fingerprint());
            sweep.target.corpus = Some(corpus);
        }
        let Some(file) = &mut sweep.file else { return Ok(()) };
        file.once = given.no_oversample || line.load.num_prompts < 1 || self == Self::TimedTrace;
        if (given.disable_shuffle || self == Self::TimedTrace) && !self.is_self_timed(line) {
            file.order = Order::AsWritten;
        }
        file.rules = self.row_rules(given)?;
        Ok(())
    }

    fn row_rules(self, given: &DatasetFlags) -> Result<RowRules> {
        let mut rules = RowRules::default();
        match self {
            Self::ShareGpt => {
                rules.lengths = Some(LengthLimits { output: self.output_length(given)?, ..SHAREGPT_LIMITS });
            }
            Self::SpecBench => {
                let category = given.spec_bench_category.clone().filter(|category| !category.is_empty());
                rules.only = category.map(|category| ("category", category));
            }
            Self::BurstGpt => rules.only = Some(("Model", "GPT-4".into())),
            Self::TimedTrace => {
                let size = given.timed_trace_chunk_hash_size;
                if !BLOCK_SIZES.contains(&size) {
                    return Err(Failure::usage(format!(
                        "--timed-trace-chunk-hash-size {size} is not supported; a block is a power of two from 8 to 1024"
                    )));
                }
                rules.renamed = vec![
                    (given.timed_trace_label_timestamp.clone(), "timestamp"),
                    (given.timed_trace_label_input_length.clone(), "input_length"),
                    (given.timed_trace_label_output_length.clone(), "output_length"),
                    (given.timed_trace_label_hash_ids.clone(), "hash_ids"),
                ];
            }
            _ => {}
        }
        Ok(rules)
    }
}

fn path(given: &DatasetFlags) -> Result<&Path> {
    let missing = || Failure::usage(format!("--dataset-name {} needs --dataset-path", given.dataset_name));
    given.dataset_path.as_deref().ok_or_else(missing)
}

/// A multiplier that is no unit of time plays a trace in seconds faster or slower.
fn set_time_unit(flags: &mut FlagText, multiplier: f64) {
    let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")];
    let unit = units.into_iter().find(|(seconds, _)| *seconds == multiplier).map(|(_, unit)| unit);
    flags.set("time-unit", [unit.unwrap_or("s")]);
    if unit.is_none() {
        flags.set("speed", [multiplier.recip().to_string()]);
    }
}

/// A length within `ratio` of `mean`, rounded outwards as in vLLM, with `added` tokens more.
fn varied(mean: u32, ratio: f64, added: u32) -> Result<String> {
    let low = (f64::from(mean) * (1.0 - ratio)).floor().max(1.0) as u32 + added;
    let high = (f64::from(mean) * (1.0 + ratio)).ceil() as u32 + added;
    if high > Lengths::LONGEST {
        return Err(Failure::usage(format!(
            "a length of {high} is over the limit of {} tokens",
            Lengths::LONGEST
        )));
    }
    Ok(if low == high { Lengths::Fixed(low) } else { Lengths::Uniform(low, high) }.to_string())
}

//! The flags of `vllm bench serve` that llmbench acts on, with vLLM's defaults.

use std::path::PathBuf;

use clap::{ValueEnum, value_parser};

use super::unsupported::Given;
use crate::data::ramp::RampCurve;
use crate::data::slo::Slo;
use crate::data::units::{self, Lengths, Span};
use crate::report::vllm::{GoodputLimit, Latency};

/// The most users of a closed loop. Without a rate or a cap, every request is one.
pub const MOST_USERS: u32 = 1_000_000;

#[derive(clap::Args)]
pub struct BenchServeFlags {
    // It comes first, since clap takes each later flag out of the matches as it fills it in.
    #[command(flatten)]
    pub given: Given,
    #[command(flatten, next_help_heading = "Server")]
    pub server: ServerFlags,
    #[command(flatten, next_help_heading = "Load")]
    pub load: LoadFlags,
    #[command(flatten, next_help_heading = "Dataset")]
    pub dataset: DatasetFlags,
    #[command(flatten, next_help_heading = "Sampling")]
    pub sampling: SamplingFlags,
    #[command(flatten, next_help_heading = "Result file")]
    pub result: ResultFlags,
    #[command(flatten, next_help_heading = "Only in llmbench")]
    pub own: OwnFlags,
}

/// Values that may hold a secret are plain text here, since clap quotes what it rejects.
#[derive(clap::Args)]
pub struct ServerFlags {
    /// openai or vllm for completions, openai-chat, or openai-responses
    #[arg(long, default_value = "openai")]
    pub backend: String,
    /// The server's URL, in place of --host and --port
    #[arg(long, value_name = "URL")]
    pub base_url: Option<String>,
    /// The server's name or address
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The server's port
    #[arg(long, default_value = "8000")]
    pub port: u16,
    /// [default: the backend's route, such as /v1/completions]
    #[arg(long, value_name = "PATH")]
    pub endpoint: Option<String>,
    /// Headers for every request
    #[arg(long, value_name = "KEY=VALUE", num_args = 0..)]
    pub header: Vec<String>,
    /// [default: the server's first]
    #[arg(long)]
    pub model: Option<String>,
    /// The name to ask for, where it differs from --model
    #[arg(long, value_name = "NAME")]
    pub served_model_name: Option<String>,
    /// Counts tokens where the server does not: a hub name, a folder or a tokenizer.json
    #[arg(long, value_name = "NAME")]
    pub tokenizer: Option<String>,
    /// Load no tokenizer, even with --tokenizer
    #[arg(long)]
    pub skip_tokenizer_init: bool,
    /// Each request asks for one of these adapters, chosen at random
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub lora_modules: Vec<String>,
    /// Only random is supported
    #[arg(long, default_value = "random", value_parser = ["random", "round-robin"], hide_possible_values = true)]
    pub lora_assignment: String,
    /// How long to wait for a server that is starting
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = value_parser!(u32).range(..=2_592_000))]
    pub ready_check_timeout_sec: u32,
    /// Accept any TLS certificate
    #[arg(long)]
    pub insecure: bool,
}

#[derive(clap::Args)]
pub struct LoadFlags {
    /// Measured requests; with custom and spec_bench, 0 or -1 sends every row once
    #[arg(long, value_name = "N", default_value = "1000", value_parser = value_parser!(i64).range(..=1 << 40))]
    pub num_prompts: i64,
    /// Requests a second; inf sends each as soon as --max-concurrency allows
    #[arg(long, value_name = "RATE", default_value = "inf", value_parser = rate_or_inf)]
    pub request_rate: f64,
    /// The shape of gamma arrivals: 1 is Poisson, lower is burstier, and inf is evenly spaced
    #[arg(long, value_name = "SHAPE", default_value = "1", value_parser = positive_or_inf)]
    pub burstiness: f64,
    /// The most requests in flight
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MOST_USERS)))]
    pub max_concurrency: Option<u32>,
    /// Requests sent first and left out of the figures
    #[arg(long, value_name = "N", default_value = "0", value_parser = value_parser!(u64).range(..=1 << 40))]
    pub num_warmups: u64,
    /// Raise the rate from the first request to the last
    #[arg(long, value_name = "CURVE", requires_all = ["ramp_up_start_rps", "ramp_up_end_rps"])]
    pub ramp_up_strategy: Option<Strategy>,
    /// Requests a second at the first request
    #[arg(long, value_name = "RATE", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub ramp_up_start_rps: Option<u32>,
    /// Requests a second at the last request
    #[arg(long, value_name = "RATE", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub ramp_up_end_rps: Option<u32>,
    /// Send a timed_trace on its own clock, which is the default
    #[arg(long, overrides_with = "no_self_timed")]
    pub self_timed: bool,
    /// Send a timed_trace's rows at --request-rate instead
    #[arg(long)]
    pub no_self_timed: bool,
    #[arg(long, hide = true, default_value = "0")]
    pub probe_request_rate: f64,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Strategy {
    Linear,
    Exponential,
}

impl From<Strategy> for RampCurve {
    fn from(strategy: Strategy) -> Self {
        match strategy {
            Strategy::Linear => Self::Linear,
            Strategy::Exponential => Self::Exponential,
        }
    }
}

#[derive(clap::Args)]
pub struct DatasetFlags {
    /// random, prefix_repetition, sonnet, sharegpt, custom, spec_bench, burstgpt or timed_trace
    #[arg(long, value_name = "NAME", default_value = "random")]
    pub dataset_name: String,
    /// The file, for all but random and prefix_repetition
    #[arg(long, value_name = "FILE")]
    pub dataset_path: Option<PathBuf>,
    /// Repeats lengths, arrival times and the choice of rows; generated text is always new
    #[arg(long, default_value = "0")]
    pub seed: u64,
    /// Overrides --random-input-len and --sonnet-input-len
    #[arg(long, value_name = "N", value_parser = tokens(1))]
    pub input_len: Option<u32>,
    /// Overrides the dataset's own flag for the output length
    #[arg(long, value_name = "N", value_parser = tokens_or_from_file)]
    pub output_len: Option<OutputLength>,
    /// Send fewer than --num-prompts rather than a row twice
    #[arg(long)]
    pub no_oversample: bool,
    /// Send rows in the order of the file
    #[arg(long)]
    pub disable_shuffle: bool,
    /// Send custom, spec_bench and sonnet prompts to a completions backend as they are, without a warning
    #[arg(long)]
    pub skip_chat_template: bool,

    /// Prompt tokens, with any chat template
    #[arg(long, value_name = "N", default_value = "1024", value_parser = tokens(1))]
    pub random_input_len: u32,
    /// Answer tokens
    #[arg(long, value_name = "N", default_value = "128", value_parser = tokens(1))]
    pub random_output_len: u32,
    /// How far lengths vary to either side: 0.3, or '{"input": 0.3, "output": 0.5}'
    #[arg(long, value_name = "RATIO", default_value = "0", value_parser = range_ratio)]
    pub random_range_ratio: RangeRatio,
    /// Tokens that all prompts share, added in front of --random-input-len
    #[arg(long, value_name = "N", default_value = "0", value_parser = tokens(0))]
    pub random_prefix_len: u32,

    /// Tokens of each shared prefix
    #[arg(long, value_name = "N", default_value = "256", value_parser = tokens(0))]
    pub prefix_repetition_prefix_len: u32,
    /// Tokens of each prompt's own text
    #[arg(long, value_name = "N", default_value = "256", value_parser = tokens(1))]
    pub prefix_repetition_suffix_len: u32,
    /// How many prefixes there are
    #[arg(long, value_name = "N", default_value = "10", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub prefix_repetition_num_prefixes: u32,
    /// Answer tokens
    #[arg(long, value_name = "N", default_value = "128", value_parser = tokens(1))]
    pub prefix_repetition_output_len: u32,

    /// Prompt tokens, with the prefix
    #[arg(long, value_name = "N", default_value = "550", value_parser = tokens(1))]
    pub sonnet_input_len: u32,
    /// Answer tokens
    #[arg(long, value_name = "N", default_value = "150", value_parser = tokens(1))]
    pub sonnet_output_len: u32,
    /// The part of --sonnet-input-len that all prompts share
    #[arg(long, value_name = "N", default_value = "200", value_parser = tokens(0))]
    pub sonnet_prefix_len: u32,

    /// [default: as long as the answer in the file]
    #[arg(long, value_name = "N", value_parser = tokens(1))]
    pub sharegpt_output_len: Option<u32>,
    /// -1 takes each row's output_tokens
    #[arg(long, value_name = "N", default_value = "256", value_parser = tokens_or_from_file)]
    pub custom_output_len: OutputLength,
    /// Answer tokens
    #[arg(long, value_name = "N", default_value = "256", value_parser = tokens(1))]
    pub spec_bench_output_len: u32,
    /// [default: all]
    #[arg(long, value_name = "NAME")]
    pub spec_bench_category: Option<String>,

    /// The tokens that each of a row's hash ids stands for
    #[arg(long, value_name = "N", default_value = "16", value_parser = tokens(1))]
    pub timed_trace_chunk_hash_size: u32,
    /// Turns timestamps into seconds: 0.001 for milliseconds
    #[arg(long, value_name = "X", default_value = "1", value_parser = multiplier)]
    pub timed_trace_sec_multiplier: f64,
    /// The field with a row's time
    #[arg(long, value_name = "FIELD", default_value = "timestamp")]
    pub timed_trace_label_timestamp: String,
    /// The field with its prompt tokens
    #[arg(long, value_name = "FIELD", default_value = "input_length")]
    pub timed_trace_label_input_length: String,
    /// The field with its answer tokens
    #[arg(long, value_name = "FIELD", default_value = "output_length")]
    pub timed_trace_label_output_length: String,
    /// The field with the ids of its blocks
    #[arg(long, value_name = "FIELD", default_value = "hash_ids")]
    pub timed_trace_label_hash_ids: String,
}

/// Absent where each row gives its own.
#[derive(Clone, Copy)]
pub struct OutputLength(pub Option<u32>);

#[derive(Clone, Copy, serde::Deserialize)]
pub struct RangeRatio {
    pub input: f64,
    pub output: f64,
}

#[derive(clap::Args)]
pub struct SamplingFlags {
    /// [default: the server's]
    #[arg(long, value_parser = temperature)]
    pub temperature: Option<f64>,
    /// Sent as top_p
    #[arg(long, value_parser = finite)]
    pub top_p: Option<f64>,
    /// Sent as top_k
    #[arg(long)]
    pub top_k: Option<i64>,
    /// Sent as min_p
    #[arg(long, value_parser = finite)]
    pub min_p: Option<f64>,
    /// Sent as frequency_penalty
    #[arg(long, value_parser = finite)]
    pub frequency_penalty: Option<f64>,
    /// Sent as presence_penalty
    #[arg(long, value_parser = finite)]
    pub presence_penalty: Option<f64>,
    /// Sent as repetition_penalty
    #[arg(long, value_parser = finite)]
    pub repetition_penalty: Option<f64>,
    /// Ask a completions backend for so many log probabilities a token
    #[arg(long, value_name = "N")]
    pub logprobs: Option<i64>,
    /// Let no answer end before its length; always on for random and timed_trace
    #[arg(long)]
    pub ignore_eos: bool,
    /// A JSON object merged into every request, over the flags above; --extra-body.KEY VALUE sets one field
    #[arg(long, value_name = "JSON")]
    pub extra_body: Option<String>,
}

#[derive(clap::Args)]
pub struct ResultFlags {
    /// Write vLLM's result file, besides the run folder
    #[arg(long)]
    pub save_result: bool,
    /// Add the result to its file as a new line
    #[arg(long)]
    pub append_result: bool,
    /// Include each request's lengths, times and error
    #[arg(long)]
    pub save_detailed: bool,
    /// [default: the current folder]
    #[arg(long, value_name = "DIR")]
    pub result_dir: Option<PathBuf>,
    /// [default: LABEL-RATEqps-MODEL-DATE.json]
    #[arg(long, value_name = "FILE")]
    pub result_filename: Option<PathBuf>,
    /// Names the step and the result file [default: the backend, for the file]
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,
    /// Further keys for the result file
    #[arg(long, value_name = "KEY=VALUE", num_args = 0..)]
    pub metadata: Vec<String>,
    /// Of ttft, tpot, itl, e2el, client_queue_time and e2el_including_client_queue
    #[arg(long, value_name = "METRICS", value_delimiter = ',', default_value = "ttft,tpot,itl", action = clap::ArgAction::Set)]
    pub percentile_metrics: Vec<Latency>,
    /// The percentiles to give of each
    #[arg(long, value_name = "PERCENTS", value_delimiter = ',', default_value = "99", value_parser = percentile, action = clap::ArgAction::Set)]
    pub metric_percentiles: Vec<f64>,
    /// Count the requests within limits on ttft, tpot or e2el, in milliseconds; the exit code does not change
    #[arg(long, value_name = "METRIC:MS", num_args = 1.., action = clap::ArgAction::Set)]
    pub goodput: Vec<GoodputLimit>,
}

/// As in `sweep`. They are spelled in full, so that they take no prefix from a flag of vLLM's.
#[derive(clap::Args)]
pub struct OwnFlags {
    /// The run folder [default: runs/DATE-TIME]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Show the plan, its estimated duration and the disk that it needs, and send nothing
    #[arg(long)]
    pub dry_run: bool,
    /// An objective that decides the exit code, such as 'ttft.p99<500ms'; repeat for more
    #[arg(long, value_delimiter = ',')]
    pub slo: Vec<Slo>,
    /// [default: $LLMBENCH_API_KEY, else $OPENAI_API_KEY, which as in vLLM goes to any server]
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,
    /// A PEM file of certificates to trust besides the system's
    #[arg(long, value_name = "FILE")]
    pub ca_cert: Option<PathBuf>,
    /// The longest that a request may take; the default is vLLM's
    #[arg(long, value_name = "TIME", default_value = "6h", value_parser = Span::positive)]
    pub timeout: Span,
    /// The longest that a stream may fall silent once its output has begun [default: 2min]
    #[arg(long, value_name = "TIME", value_parser = Span::positive)]
    pub idle_timeout: Option<Span>,
    /// The server's Prometheus page, or 'none' [default: found by itself]
    #[arg(long, value_name = "URL")]
    pub metrics_url: Vec<String>,
}

fn tokens(fewest: i64) -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(fewest..=i64::from(Lengths::LONGEST))
}

fn tokens_or_from_file(text: &str) -> Result<OutputLength, String> {
    match text.parse() {
        Ok(tokens @ 1..=Lengths::LONGEST) => Ok(OutputLength(Some(tokens))),
        _ if text == "-1" => Ok(OutputLength(None)),
        _ => Err(format!("write a length from 1 to {} tokens, or -1 for each row's own", Lengths::LONGEST)),
    }
}

fn finite(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or_else(|| "write a number".into())
}

fn within(text: &str, lowest: f64, highest: f64) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| (lowest..=highest).contains(number));
    number.ok_or_else(|| format!("write a number from {lowest} to {highest}"))
}

fn temperature(text: &str) -> Result<f64, String> {
    within(text, 0.0, 100.0)
}

fn percentile(text: &str) -> Result<f64, String> {
    within(text, 0.0, 100.0)
}

fn multiplier(text: &str) -> Result<f64, String> {
    within(text, 1e-9, 1e6)
}

fn positive_or_inf(text: &str) -> Result<f64, String> {
    if text.parse() == Ok(f64::INFINITY) { Ok(f64::INFINITY) } else { units::positive_number(text) }
}

fn rate_or_inf(text: &str) -> Result<f64, String> {
    let rate = positive_or_inf(text)?;
    if rate.is_finite() { format!("{rate}/s").parse().map(units::Rate::per_second) } else { Ok(rate) }
}

fn range_ratio(text: &str) -> Result<RangeRatio, String> {
    let both = text.parse().ok().map(|ratio| RangeRatio { input: ratio, output: ratio });
    both.or_else(|| serde_json::from_str(text).ok())
        .filter(|ratio| [ratio.input, ratio.output].iter().all(|ratio| (0.0..1.0).contains(ratio)))
        .ok_or_else(|| r#"write a ratio from 0 to below 1, or '{"input": 0.3, "output": 0.5}'"#.into())
}

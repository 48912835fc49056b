//! The flags of `llmbench serve`.

use std::ops::RangeInclusive;
use std::time::Duration;

use clap::builder::{RangedU64ValueParser, TypedValueParser};
use clap::{Args, ValueEnum};

/// How to run the reference engine.
#[derive(Args, Debug, Clone)]
pub struct ServeOptions {
    /// A Hugging Face name, a folder of safetensors, a GGUF file, builtin:tiny or builtin:simulated
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: String,

    /// The address to listen on. The engine has no authentication
    #[arg(long, default_value = "127.0.0.1")]
    pub(crate) host: String,

    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 8000)]
    pub(crate) port: u16,

    /// How many requests run at once
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count(1..=4096))]
    pub(crate) slots: usize,

    /// How many more requests may wait; the next gets a 503
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = count(0..=1 << 20))]
    pub(crate) queue: usize,

    /// Prompt and output tokens that one slot holds [default: the model's limit, at most 32768]
    #[arg(long, value_name = "N", value_parser = count(2..=1 << 20))]
    pub(crate) ctx: Option<usize>,

    /// Which cells of the cache attention runs over
    #[arg(long, value_enum, default_value_t = KvMode::Isolated)]
    pub(crate) kv: KvMode,

    /// Tokens that the whole cache holds [default: slots x ctx, within 8 GiB or what a GPU has free]
    #[arg(long, value_name = "N", value_parser = count(2..=1 << 30))]
    pub(crate) kv_cells: Option<usize>,

    /// Prompt tokens in one step. Fewer keep streams smooth [default: 256, or 2048 on a GPU]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 20))]
    pub(crate) prefill_chunk: Option<usize>,

    /// Where the model runs
    #[arg(long, value_enum, default_value_t = DeviceChoice::Auto)]
    pub(crate) device: DeviceChoice,

    /// How weights lie on a GPU
    #[arg(long, value_enum, default_value_t = GpuWeights::Auto)]
    pub(crate) gpu_weights: GpuWeights,

    /// Threads that compute on the CPU [default: one a core]
    #[arg(long, value_name = "N", value_parser = count(1..=1024))]
    pub(crate) threads: Option<usize>,

    /// How long a client may idle, take over its headers or its body, or leave its answer unread
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = count(1..=86_400).map(|seconds| Duration::from_secs(seconds as u64)))]
    pub(crate) client_timeout: Duration,

    /// The temperature of requests that give none [default: openai=1,triton=0,llamacpp=0.8]
    #[arg(long, value_name = "[FRONTEND=]T", value_delimiter = ',', value_parser = FrontendValue::parse)]
    pub(crate) default_temperature: Vec<FrontendValue>,

    #[command(flatten)]
    pub drafts: Drafts,
    #[command(flatten)]
    pub(crate) faults: Faults,

    #[command(flatten)]
    pub(crate) cost: CostModel,
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum KvMode {
    /// The slot's own
    Isolated,
    /// Every cell up to the highest in use, masked: the same tokens, but slower as slots fill
    Unified,
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceChoice {
    /// A GPU that the model fits, or else the CPU
    Auto,
    /// The CPU
    Cpu,
    /// The first visible NVIDIA GPU, or else an error
    Cuda,
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum GpuWeights {
    /// As BF16, unless the file is F16
    Auto,
    /// All as F16, in which large activations saturate
    F16,
    /// BF16, Q8_0, Q4_K and Q6_K as their file has them. This has not yet run on a real card
    Native,
}

#[derive(Args, Debug, Clone)]
#[command(next_help_heading = "Speculative decoding, which changes no token")]
pub struct Drafts {
    /// Guess the next tokens, and check them all in one step
    #[arg(long, value_enum, value_name = "HOW", conflicts_with = "draft_model")]
    pub(crate) speculate: Option<Speculation>,
    /// Let a smaller model with the same tokenizer guess them
    #[arg(long, value_name = "MODEL")]
    pub draft_model: Option<String>,
    /// The most guesses for a request in a step. Fewer are made where they do not pay
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = count(1..=64))]
    pub(crate) draft_tokens: usize,
}

impl Drafts {
    pub(crate) fn are_on(&self) -> bool {
        self.speculate.is_some() || self.draft_model.is_some()
    }
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum Speculation {
    /// By what followed the last tokens earlier in the request
    Ngram,
}

#[derive(Args, Debug, Clone)]
#[command(next_help_heading = "Faults to switch on")]
pub struct Faults {
    /// Hold each stream back until it has ended
    #[arg(long, conflicts_with = "buffer_tokens")]
    pub buffer_responses: bool,

    /// Send each stream in clumps of this many tokens
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 20))]
    pub buffer_tokens: Option<usize>,

    /// Pass all output through one detokenizer, which takes this long for each streamed token and for each
    /// non-streaming response. FRONTEND is openai, triton or llamacpp
    #[arg(long, value_name = "[FRONTEND=]MS", value_delimiter = ',', value_parser = FrontendValue::parse)]
    pub detokenize_ms: Vec<FrontendValue>,

    /// Compute each prompt in one step, whatever --prefill-chunk says, while all streams wait
    #[arg(long)]
    pub no_chunked_prefill: bool,

    /// Compute every prompt from its start
    #[arg(long)]
    pub no_prefix_reuse: bool,

    /// Keep generating for clients that have hung up
    #[arg(long)]
    pub ignore_disconnects: bool,

    /// Fail this share of requests, evenly spaced: 0.1 or 10%
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = share)]
    pub error_rate: f64,

    /// How those requests fail
    #[arg(long, value_enum, default_value_t = ErrorKind::Status, requires = "error_rate")]
    pub error_kind: ErrorKind,

    /// Silently keep only this many tokens from the end of each prompt
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 20))]
    pub truncate_prompts: Option<usize>,

    /// Silently end each answer after this many tokens
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 20))]
    pub cap_output: Option<usize>,

    /// Leave Nagle's algorithm on, so that small writes wait for the client's delayed acknowledgement
    #[arg(long)]
    pub nagle: bool,

    /// Take twice as long over a step of more requests than this
    #[arg(long, value_name = "N", value_parser = count(1..=4096))]
    pub cliff_above: Option<usize>,

    /// Stand still for 200 ms at this interval
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub pause_every: Option<Duration>,

    /// Run 1.6 times as slowly after this much work, until there has been a rest
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub throttle_after: Option<Duration>,

    /// After this long without work, take two seconds to wake up
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub sleep_after: Option<Duration>,

    /// Make every token "!" while more requests than this are running
    #[arg(long, value_name = "N", value_parser = count(0..=4096))]
    pub corrupt_above: Option<usize>,

    /// Hold all streams and new requests up for this long for each thousand tokens of a prompt
    #[arg(long, value_name = "MS", value_parser = amount)]
    pub blocking_tokenizer_ms: Option<f64>,
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// Status 500, before any work
    Status,
    /// An error event after a few tokens, under status 200
    Event,
    /// A broken connection after a few tokens
    Disconnect,
}

/// What a step of `builtin:simulated` costs. The defaults resemble an 8B model on a data-centre GPU.
#[derive(Args, Debug, Clone, Copy, PartialEq)]
#[command(next_help_heading = "Cost model of builtin:simulated")]
pub struct CostModel {
    /// The fixed time of a step
    #[arg(long = "sim-step-ms", value_name = "MS", default_value_t = 8.0, value_parser = amount)]
    pub step_ms: f64,

    /// Added for each prompt token in the step
    #[arg(long = "sim-prefill-ms", value_name = "MS", default_value_t = 0.05, value_parser = amount)]
    pub prefill_ms: f64,

    /// Added for each decoding request in the step
    #[arg(long = "sim-decode-ms", value_name = "MS", default_value_t = 0.03, value_parser = amount)]
    pub decode_ms: f64,

    /// Added for each million cells that the step's tokens attend over
    #[arg(long = "sim-attention-ms", value_name = "MS", default_value_t = 2.0, value_parser = amount)]
    pub attention_ms: f64,

    /// Each step's time varies evenly by up to this share
    #[arg(long = "sim-noise", value_name = "SHARE", default_value = "0", value_parser = share)]
    pub noise: f64,

    /// Every request makes all later steps slower by this share of their first cost
    #[arg(long = "sim-drift", value_name = "SHARE", default_value = "0", value_parser = share)]
    pub drift: f64,

    /// The mean length of a sampled answer. Greedy answers run to their limit
    #[arg(long = "sim-answer-tokens", value_name = "N", default_value_t = 170, value_parser = count(4..=1 << 20))]
    pub answer_tokens: usize,
}

/// A family of routes.
#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
#[value(rename_all = "lower")]
pub enum Frontend {
    OpenAi,
    Triton,
    LlamaCpp,
}

/// A number for one frontend, or for all.
#[derive(Debug, Clone, Copy)]
pub struct FrontendValue {
    frontend: Option<Frontend>,
    value: f64,
}

impl FrontendValue {
    fn parse(text: &str) -> Result<Self, String> {
        let Some((name, value)) = text.split_once('=') else {
            return Ok(Self { frontend: None, value: amount(text)? });
        };
        let frontend =
            Frontend::from_str(name, true).map_err(|_| "the frontends are openai, triton and llamacpp")?;
        Ok(Self { frontend: Some(frontend), value: amount(value)? })
    }
}

impl Frontend {
    /// The value given for this frontend, or else the one given for all.
    pub fn pick(self, values: &[FrontendValue]) -> Option<f64> {
        let given_for = |frontend| values.iter().rfind(|value| value.frontend == frontend);
        given_for(Some(self)).or(given_for(None)).map(|given| given.value)
    }
}

fn count(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

fn amount(text: &str) -> Result<f64, String> {
    let value = text.parse().ok().filter(|value| (0.0..=60_000.0).contains(value));
    value.ok_or_else(|| "expected a number from 0 to 60000".into())
}

fn seconds(text: &str) -> Result<Duration, String> {
    amount(text).map(Duration::from_secs_f64)
}

fn share(text: &str) -> Result<f64, String> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent, 100.0));
    let value =
        number.parse().ok().map(|value: f64| value / whole).filter(|share| (0.0..=1.0).contains(share));
    value.ok_or_else(|| "expected a share from 0 to 1, or from 0% to 100%".into())
}

impl ServeOptions {
    /// A warning for flags that do nothing with this kind of model.
    pub(crate) fn unused_flags_warning(&self, is_simulated: bool) -> Option<&'static str> {
        if is_simulated {
            (self.threads.is_some() || self.device == DeviceChoice::Cuda).then_some(
                "warning: builtin:simulated computes nothing, so --threads and --device have no effect",
            )
        } else {
            Self::from_flags("")
                .is_ok_and(|defaults| defaults.cost != self.cost)
                .then_some("warning: the --sim flags have no effect without --model builtin:simulated")
        }
    }

    pub(crate) fn from_flags(flags: &str) -> Result<Self, clap::Error> {
        let command =
            Self::augment_args(clap::Command::new("serve")).no_binary_name(true).args_override_self(true);
        clap::FromArgMatches::from_arg_matches(&command.try_get_matches_from(flags.split_whitespace())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frontends_own_value_wins_over_the_one_for_all() {
        let options = ServeOptions::from_flags("--detokenize-ms triton=2,0.5 --error-rate 25%").unwrap();
        assert_eq!(Frontend::Triton.pick(&options.faults.detokenize_ms), Some(2.0));
        assert_eq!(Frontend::OpenAi.pick(&options.faults.detokenize_ms), Some(0.5));
        assert_eq!(Frontend::OpenAi.pick(&options.default_temperature), None);
        assert_eq!(options.faults.error_rate, 0.25);
    }

    #[test]
    fn values_out_of_range_are_refused() {
        for flags in
            ["--slots 0", "--error-rate 10", "--sim-step-ms NaN", "--detokenize-ms tgi=1", "--threads 0"]
        {
            assert!(ServeOptions::from_flags(flags).is_err(), "{flags}");
        }
    }
}

//! The flags that say what is asked.

use std::path::PathBuf;

use super::load::refuse;
use crate::data::api::Task;
use crate::data::exit::{Failure, Result};
use crate::data::plan::{Cancel, Images, SharedPrefix, WeightedModel, Workload};
use crate::data::units::{self, Lengths, SECOND, Span};
use crate::load::constraints::{self, Constraints};
use crate::load::media::Pictures;
use crate::load::workload::{DatasetFormat, TimeUnit};

const USUAL_IMAGE_SIZE: (u16, u16) = (640, 480);
const USUAL_AUDIO: Span = Span(5 * SECOND);
/// 8K video, and more than any vision model reads.
const LARGEST_IMAGE_SIDE: u16 = 8192;
/// About 200 MB of JPEG, or of WAV.
const MOST_PIXELS: u64 = 1 << 30;
const LONGEST_AUDIO: Span = Span(2 * 3600 * SECOND);

#[derive(clap::Args, Clone)]
pub struct WorkloadFlags {
    /// Prompt length: 128, or a range such as 100..400 [default: 256]
    ///
    /// It is as the server counts it. normal:MEAN:SD and lognormal:MEAN:SD work too, and a list is swept.
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pub input_tokens: Vec<Lengths>,
    /// Answer length, in the same forms [default: a file's own, else 128]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pub output_tokens: Vec<Lengths>,
    /// Prompts from a file or folder
    ///
    /// It may hold ShareGPT, OpenAI messages or a batch, JSONL, CSV, Parquet, a prompt a line, or agents' sessions.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["input_tokens", "shared_prefix"])]
    pub dataset: Option<PathBuf>,
    /// What the file is, where its content cannot say: text, csv, jsonl, vllm-multi-turn, mooncake, timed-trace and more
    #[arg(long, value_name = "NAME")]
    pub dataset_format: Option<DatasetFormat>,
    /// The unit of a trace's times: s, ms, us, ns or days [default: from the file, and printed]
    #[arg(long, value_name = "UNIT")]
    pub time_unit: Option<TimeUnit>,
    /// A folder whose images and audio the file's rows may name and upload [default: only the file's own folder]
    #[arg(long, value_name = "DIR")]
    pub media_root: Option<PathBuf>,
    /// The longest that a pause or a gap of a trace lasts
    #[arg(long, value_name = "TIME")]
    pub max_wait: Option<Span>,
    /// Multiplies the lengths that a trace states, so that it fits a smaller context: 0.25
    #[arg(long, value_name = "FACTOR", value_parser = units::positive_number)]
    pub scale_lengths: Option<f64>,
    /// Cut prompts from this text or code, a file or a folder, in place of random words; or builtin:prose
    #[arg(long, value_name = "FILE")]
    pub corpus: Option<PathBuf>,
    /// Send a file's rows unchanged, without the three fresh words that keep a prefix cache from knowing them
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
    /// What each later turn adds, in the forms of --input-tokens [default: as much as the first, less its shared prefix]
    #[arg(long, value_name = "N", conflicts_with_all = ["dataset", "trace"])]
    pub turn_tokens: Option<Lengths>,
    /// The mean wait between an answer and the next turn
    #[arg(long, value_name = "TIME")]
    pub think_time: Option<Span>,
    /// Tools to offer, as a JSON file or JSON itself; each call is checked against its tool's schema
    #[arg(long, value_name = "FILE")]
    pub tools: Option<String>,
    /// required, auto, none or a tool's name [default: required]
    #[arg(long, value_name = "CHOICE")]
    pub tool_choice: Option<String>,
    /// A JSON Schema that answers must follow, as a file or JSON itself; each answer is checked against it
    #[arg(long, value_name = "FILE", conflicts_with = "tools")]
    pub json_schema: Option<String>,
    /// Synthetic images in each request, new every time
    #[arg(long, value_name = "N", conflicts_with_all = ["dataset", "trace"], value_parser = clap::value_parser!(u32).range(..=1000))]
    pub images: Option<u32>,
    /// WIDTHxHEIGHT, or 360p, 720p, 1080p or 4k [default: 640x480]
    #[arg(long, value_name = "SIZE", conflicts_with_all = ["dataset", "trace"], value_parser = image_size)]
    pub image_size: Option<(u16, u16)>,
    /// Synthetic sound of this length in each request [default: 5s for transcription]
    #[arg(long, value_name = "TIME", conflicts_with_all = ["dataset", "trace"], value_parser = Span::positive)]
    pub audio: Option<Span>,
    /// Texts to embed, or documents to rank, in each request; --input-tokens is the length of each [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=16_384))]
    pub batch: Option<u32>,
    /// The share of requests on which the user hangs up, within the first half of the answer; counted apart
    #[arg(long, value_name = "SHARE", value_parser = units::share)]
    pub cancel: Option<f64>,
    /// Hang up so long after the request's start instead
    #[arg(long, value_name = "TIME", value_parser = Span::positive)]
    pub cancel_after: Option<Span>,
    /// Models or adapters by weight, reported apart: base=3,my-lora=1
    #[arg(long, value_name = "MODEL=WEIGHT", value_delimiter = ',', value_parser = weighted_model)]
    pub mix: Vec<WeightedModel>,
    /// Kinds of traffic that run together, each a scenario with its share of the sessions: chat=70,rag=30
    #[arg(long = "classes", id = "classes", value_name = "SCENARIO=SHARE")]
    pub named_classes: Vec<String>,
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

fn image_size(text: &str) -> Result<(u16, u16), String> {
    let text = text.trim().to_lowercase();
    let size = match &*text {
        "360p" => "640x360",
        "720p" => "1280x720",
        "1080p" => "1920x1080",
        "4k" => "3840x2160",
        other => other,
    };
    let side = |side: &str| {
        side.trim().parse().ok().filter(|side| (Pictures::SMALLEST_SIDE..=LARGEST_IMAGE_SIDE).contains(side))
    };
    size.split_once(['x', '×', '*']).and_then(|(width, height)| side(width).zip(side(height))).ok_or_else(
        || {
            format!(
                "write WIDTHxHEIGHT, each from {} to {LARGEST_IMAGE_SIDE}, such as 640x480",
                Pictures::SMALLEST_SIDE
            )
        },
    )
}

impl WorkloadFlags {
    /// Reads `--tools` or `--json-schema`.
    pub fn constraints(&self) -> Result<Option<Constraints>> {
        refuse(self.tool_choice.is_some() && self.tools.is_none(), "--tool-choice needs --tools")?;
        let choice = self.tool_choice.as_deref().unwrap_or("required").into();
        let (flag, given, read) = match (&self.tools, &self.json_schema) {
            (Some(tools), _) => ("--tools", tools, Constraints::of_tools(tools, choice)),
            (None, Some(schema)) => ("--json-schema", schema, Constraints::of_schema(schema)),
            (None, None) => return Ok(None),
        };
        let name = if constraints::is_inline(given) { flag.into() } else { format!("{flag} {given}") };
        read.map(Some).map_err(|cause| Failure::usage(format!("{name}: {cause}")))
    }

    /// Refuses the flags that mean nothing to `task`.
    fn check_task(&self, task: Task) -> Result<()> {
        let (generates, transcribes) = (task.generates(), task == Task::Transcribe);
        let flags = [
            ("--output-tokens", !self.output_tokens.is_empty(), generates),
            ("--turns", self.turns > Some(1), generates),
            ("--tools", self.tools.is_some(), generates),
            ("--json-schema", self.json_schema.is_some(), generates),
            ("--images", self.images.is_some() || self.image_size.is_some(), generates),
            ("--audio", self.audio.is_some(), !task.takes_batches()),
            ("--input-tokens", !self.input_tokens.is_empty(), !transcribes),
            ("--shared-prefix", self.shared_prefix.is_some(), !transcribes),
            ("--corpus", self.corpus.is_some(), !transcribes),
        ];
        let work = ["generating text", "embeddings", "rerank", "transcription"][task as usize];
        if let Some((flag, ..)) = flags.into_iter().find(|(_, is_given, applies)| *is_given && !applies) {
            return Err(Failure::usage(format!("{flag} does not apply to {work}; leave it out")));
        }
        refuse(
            self.batch.is_some() && !task.takes_batches(),
            "--batch is for embeddings and rerank; add --api openai-embeddings or --api rerank",
        )
    }

    fn images(&self) -> Result<Option<Images>> {
        let (width, height) = self.image_size.unwrap_or(USUAL_IMAGE_SIZE);
        let count = self.images.unwrap_or(self.image_size.is_some().into());
        refuse(
            u64::from(count) * u64::from(width) * u64::from(height) > MOST_PIXELS,
            "a request's images are over the limit of a billion pixels; lower --images or --image-size",
        )?;
        Ok((count > 0).then_some(Images { count, width, height }))
    }

    /// Without its lengths and its file, which the planner adds.
    pub fn workload(&self, has_file: bool, task: Task) -> Result<Workload> {
        self.check_task(task)?;
        refuse(
            !has_file && (self.max_wait.is_some() || self.scale_lengths.is_some()),
            "--max-wait and --scale-lengths change the file of --dataset or --trace",
        )?;
        refuse(
            self.turn_tokens.is_some() && self.turns.is_none(),
            "--turn-tokens sizes later turns, so it needs --turns",
        )?;
        refuse(
            self.cancel_after.is_some() && self.cancel.is_none(),
            "--cancel-after needs --cancel, such as --cancel 10%",
        )?;
        refuse(self.audio > Some(LONGEST_AUDIO), "--audio is over the limit of 2 hours")?;
        let shared_prefix = self.shared_prefix()?;
        if self.think_time.is_some_and(|time| time.0 > 0) && self.turns.is_none() && !has_file {
            return Err(Failure::usage("--think-time is the wait between turns, so it needs --turns"));
        }
        if (self.dataset_format.is_some() || self.time_unit.is_some() || self.media_root.is_some())
            && !has_file
        {
            return Err(Failure::usage(
                "--dataset-format, --time-unit and --media-root describe the file of --dataset or --trace",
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
            task,
            batch: self.batch,
            turn_tokens: self.turn_tokens,
            max_wait: self.max_wait,
            scale_lengths: self.scale_lengths,
            images: self.images()?,
            audio: self.audio.or((task == Task::Transcribe && !has_file).then_some(USUAL_AUDIO)),
            cancel: self
                .cancel
                .filter(|share| *share > 0.0)
                .map(|share| Cancel { share, after: self.cancel_after }),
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

//! What a run measures, with every effective setting. It is saved in `run.json`, so it holds no secret.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

use crate::data::api::{Api, Dialect, Task};
use crate::data::class::{ClassName, ClassRequests};
use crate::data::costs::Extras;
use crate::data::data_file::DataFile;
use crate::data::experiment::Experiment;
use crate::data::gate::GatePlan;
use crate::data::metric::Figure;
pub use crate::data::mode::Mode;
use crate::data::price::Price;
use crate::data::ramp::Ramp;
use crate::data::secrets;
use crate::data::shape::Shape;
use crate::data::shard::Shards;
use crate::data::slo::Slo;
use crate::data::units::{Lengths, Micros, Rate, Span};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Plan {
    /// The command line, without its secrets.
    pub command: Vec<String>,
    /// The scenario's file or name.
    pub scenario: Option<String>,
    /// The first target's model.
    pub model: Option<String>,
    /// The objectives, such as `ttft.p99<500ms`.
    pub slos: Vec<Slo>,
    /// The price of one worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub price_per_hour: Option<Price>,
    /// How the run is to be gated.
    pub gate: GatePlan,
    /// The servers.
    pub targets: Vec<TargetPlan>,
    /// What each step sends, for all shards together.
    pub steps: Vec<StepPlan>,
    /// The part of a split run that this folder holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shards: Option<Shards>,
    /// With `--start-at`, when each step begins.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timetable: Option<Timetable>,
    /// The finding codes that `diagnose` tests for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<String>,
    /// The checks whose experiments did not fit into the time limit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub out_of_time: Vec<String>,
    /// The checks whose experiments `--gentle` did not send.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
}

impl Plan {
    pub fn is_diagnosis(&self) -> bool {
        !self.checks.is_empty()
    }

    /// Present when the run holds only a part of the load that the server met.
    pub fn partial_shards(&self) -> Option<&Shards> {
        self.shards.as_ref().filter(|shards| shards.is_partial())
    }

    /// How many processes recorded each step.
    pub fn senders(&self) -> usize {
        self.shards.as_ref().map_or(1, |shards| shards.indices.len())
    }

    /// `step` as far as this run holds it.
    pub fn share_of(&self, step: &StepPlan) -> StepPlan {
        self.partial_shards().map_or_else(|| step.clone(), |shards| shards.share(step))
    }
}

impl Shards {
    /// The step as these shards alone send it.
    pub fn share(&self, step: &StepPlan) -> StepPlan {
        let (load, turns) = (&step.load, u64::from(step.workload.turns.unwrap_or(1).max(1)));
        let part = |total: u32| self.each().map(|shard| shard.part_of(total.into())).sum::<u64>() as u32;
        let requests =
            |total| self.each().map(|shard| shard.requests(total, turns, load.pattern.concurrency())).sum();
        let pattern = match load.pattern.clone() {
            Pattern::Closed { concurrency, ramp } => Pattern::Closed { concurrency: part(concurrency), ramp },
            Pattern::Rate { rate, burstiness } => {
                Pattern::Rate { rate: rate.part(self.indices.len() as f64, self.count.into()), burstiness }
            }
            other => other,
        };
        let load = Load {
            pattern,
            requests: load.requests.map(requests),
            warmup: requests(load.warmup),
            max_concurrency: load.max_concurrency.map(part),
            ..*load
        };
        StepPlan { load, ..step.clone() }
    }
}

/// When the steps are to begin, so that shards stay lined up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Timetable {
    /// The start, in microseconds since 1970.
    pub start_unix_us: u64,
    /// One for each step.
    pub steps: Vec<StepTimes>,
}

/// Counted from the timetable's start.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepTimes {
    /// When its warm-up begins.
    pub warm_up_us: Option<Micros>,
    /// When its measured part begins.
    pub measured_us: Micros,
}

/// A server and the way it is spoken to, as the preflight settled them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TargetPlan {
    /// The server's address, without secrets.
    pub url: String,
    /// Every server that shares the load, `url` among them. Empty where there is one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<String>,
    /// The protocol.
    pub api: Api,
    /// The model that was asked for.
    pub model: String,
    /// The command that llmbench started the server with.
    pub serve: Option<String>,
    /// It is llmbench's own engine.
    pub bundled: bool,
    /// The server says that it runs a cost model, not a language model.
    pub simulated: bool,
    /// The longest context that it states.
    pub context_tokens: Option<u32>,
    /// The optional parts of a request that are sent to it.
    pub dialect: Dialect,
    /// The JSON that is merged into every request, without secrets.
    pub extra_body: Option<serde_json::Value>,
    /// The names of the headers of `--header`.
    pub headers: Vec<String>,
    /// What each class adds to its requests.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub classes: BTreeMap<ClassName, ClassRequests>,
    /// The proxy that the requests went through.
    pub proxy: Option<String>,
    /// It was spoken to over HTTP/2.
    pub http2: bool,
    /// Any TLS certificate was accepted.
    pub insecure: bool,
    /// The longest that a request may take.
    pub timeout: Span,
    /// The longest that a stream may fall silent.
    pub idle_timeout: Span,
    /// What counted tokens where the server did not.
    pub tokenizer: Option<String>,
    /// How words turn into its tokens.
    pub calibration: Calibration,
    /// The Prometheus page that is read during each step.
    pub metrics_url: Option<String>,
    /// How far the server's clock was ahead of the client's, give or take two seconds.
    pub clock_lead_s: Option<i64>,
}

pub fn is_loopback(url: &Url) -> bool {
    let is_local = |ip: std::net::IpAddr| ip.to_canonical().is_loopback() || ip.is_unspecified();
    match url.host() {
        Some(Host::Ipv4(ip)) => is_local(ip.into()),
        Some(Host::Ipv6(ip)) => is_local(ip.into()),
        Some(Host::Domain(name)) => name.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
        None => false,
    }
}

/// Without its folder or its publisher, since one file lies elsewhere for each build.
pub fn model_name(model: &str) -> &str {
    model.trim_end_matches('/').rsplit('/').next().unwrap_or(model)
}

impl TargetPlan {
    pub fn model_name(&self) -> &str {
        model_name(&self.model)
    }

    /// For saving: a key may stand in a URL's path, or in the name that a server gives its model.
    pub fn without_secrets(mut self) -> Self {
        let optional = [&mut self.tokenizer, &mut self.metrics_url].into_iter().flatten();
        for name in [&mut self.url, &mut self.model].into_iter().chain(&mut self.replicas).chain(optional) {
            *name = secrets::redact_in_name(name);
        }
        self.serve = self.serve.as_deref().map(secrets::redact_in_name);
        self
    }

    pub fn is_on_this_machine(&self) -> bool {
        Url::parse(&self.url).is_ok_and(|url| is_loopback(&url))
    }

    pub fn urls(&self) -> &[String] {
        if self.replicas.is_empty() { std::slice::from_ref(&self.url) } else { &self.replicas }
    }
}

/// How a prompt of so many words turns into tokens: `overhead + tokens_per_word × words`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Calibration {
    /// What the chat template and special tokens add.
    pub overhead: f64,
    /// The tokens of a prompt's word.
    pub tokens_per_word: f64,
    /// Who counted. Null when nothing could, and a word is taken for a token.
    pub source: Option<TokenSource>,
    /// The server's tokens a word, where they cannot be tokens and were set aside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub implausible_tokens_per_word: Option<f64>,
}

impl Default for Calibration {
    fn default() -> Self {
        Self { overhead: 0.0, tokens_per_word: 1.0, source: None, implausible_tokens_per_word: None }
    }
}

/// Who counted tokens, from the most trusted to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TokenSource {
    Server,
    Tokenizer,
    Chunks,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StepPlan {
    /// Set by a scenario or an experiment. Steps that differ only in mode or repeat share it.
    pub label: Option<String>,
    /// The part of a diagnosis that it belongs to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experiment: Option<Experiment>,
    /// An index into the plan's targets.
    pub target: usize,
    /// Whether the answers are streamed.
    pub mode: Mode,
    /// Which repeat of its load it is, from 0.
    pub repeat: u32,
    /// Idle time before the step.
    pub pause: Span,
    /// What the requests hold.
    pub workload: Workload,
    /// How hard and how long they are sent.
    pub load: Load,
}

impl StepPlan {
    /// Whether `other` measures the same thing, be it in another mode or repeat.
    pub fn same_point(&self, other: &Self) -> bool {
        (&self.label, self.target, &self.workload, &self.load)
            == (&other.label, other.target, &other.workload, &other.load)
    }

    /// The step as each of its classes alone would be, or else itself.
    pub fn by_class(&self) -> impl Iterator<Item = Self> {
        self.workload.parts().map(|(_, workload)| Self { workload: workload.clone(), ..self.clone() })
    }

    /// Each figure of it that `gate` checks, with its limit.
    pub fn limits(&self, gate: &GatePlan) -> Vec<(Figure, f64)> {
        if self.workload.extras().has_grammar {
            gate.limits_of_constrained(self.mode)
        } else {
            gate.limits(self.mode)
        }
    }

    /// How a sentence names the step: `concurrency 60, non-stream, repeat 2`.
    pub fn title(&self) -> String {
        let mut parts: Vec<String> = self.label.iter().cloned().collect();
        parts.push(self.load.pattern.to_string());
        parts.extend(
            (self.mode == Mode::NonStream && !self.workload.task.takes_batches())
                .then(|| self.mode.name().to_owned()),
        );
        parts.extend((self.repeat > 0).then(|| format!("repeat {}", self.repeat)));
        parts.join(", ")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Workload {
    /// The whole first prompt as the server counts it. Absent where a file's rows decide.
    pub input_tokens: Option<Lengths>,
    /// The length of an answer. Absent where a file's rows decide.
    pub output_tokens: Option<Lengths>,
    /// The file of `--dataset` or `--trace`.
    pub dataset: Option<DataFile>,
    /// A row that is sent again gets no fresh words in front.
    pub verbatim: bool,
    /// The beginning that prompts have in common.
    pub shared_prefix: Option<SharedPrefix>,
    /// Every shared prefix gets as many prompts as the others, where otherwise each prompt draws one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub even_prefixes: bool,
    /// The fingerprint of the text that takes the place of random words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub corpus: Option<String>,
    /// Absent means one, or as many as a dataset's row has.
    pub turns: Option<u32>,
    /// The mean of an exponential wait between an answer and the next turn.
    pub think_time: Span,
    /// The models that requests are spread over.
    pub mix: Vec<WeightedModel>,
    /// It fixes the lengths and the arrival times.
    pub seed: u64,
    /// What the model is asked to do.
    #[serde(skip_serializing_if = "Task::generates")]
    pub task: Task,
    /// The inputs to embed, or the documents to rank, in one request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch: Option<u32>,
    /// What each later turn adds. Absent means as much as the first has beyond its shared prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn_tokens: Option<Lengths>,
    /// The longest that a recorded pause lasts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_wait: Option<Span>,
    /// The factor on the lengths that a file states as numbers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale_lengths: Option<f64>,
    /// The synthetic images of each request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<Images>,
    /// The length of the sound in each request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audio: Option<Span>,
    /// The fingerprint of the tools or the JSON schema that replies are held to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub constraints: Option<String>,
    /// The requests on which the user hangs up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cancel: Option<Cancel>,
    /// Each session is of one of these, whose workload then counts in place of this.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<Class>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Class {
    /// The class's name.
    pub name: ClassName,
    /// Its share of the sessions.
    pub share: f64,
    /// What its requests hold.
    pub workload: Workload,
}

impl Workload {
    /// That of each class with its share of the sessions, or else itself.
    pub fn parts(&self) -> impl Iterator<Item = (f64, &Self)> + Clone {
        let of_classes = self.classes.iter().map(|class| (class.share, &class.workload));
        of_classes.chain(self.classes.is_empty().then_some((1.0, self)))
    }

    pub fn any(&self, holds: impl Fn(&Self) -> bool) -> bool {
        self.parts().any(|(_, part)| holds(part))
    }

    /// What a request of that class was drawn from.
    pub fn of_class(&self, name: Option<&str>) -> &Self {
        self.classes.iter().find(|class| Some(&*class.name) == name).map_or(self, |class| &class.workload)
    }

    /// Its own, or those of its trace.
    pub fn class_names(&self) -> impl Iterator<Item = &ClassName> {
        self.classes
            .iter()
            .map(|class| &class.name)
            .chain(self.dataset.iter().flat_map(|file| file.classes.keys()))
    }

    pub fn extras(&self) -> Extras {
        Extras {
            has_media: self.any(|own| own.images.is_some() || own.audio.is_some()),
            has_grammar: self.any(|own| own.constraints.is_some()),
        }
    }
}

/// The synthetic images of each request.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Images {
    /// How many there are.
    pub count: u32,
    /// Their width in pixels.
    pub width: u16,
    /// Their height in pixels.
    pub height: u16,
}

/// The requests on which the user hangs up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cancel {
    /// Their share of all requests.
    pub share: f64,
    /// Counted from the request's start. Absent means somewhere in the first half of the answer.
    pub after: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SharedPrefix {
    /// Its length.
    pub tokens: u32,
    /// The part of the prompts that starts with a shared prefix.
    pub share: f64,
    /// How many different prefixes there are.
    pub groups: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WeightedModel {
    /// The model or adapter.
    pub model: String,
    /// Its part of the requests, against the others'.
    pub weight: f64,
}

/// The step ends at `requests` or `duration`, whichever comes first, or when its trace does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Load {
    /// When requests are sent.
    pub pattern: Pattern,
    /// The requests that are measured.
    pub requests: Option<u64>,
    /// How long the step lasts.
    pub duration: Option<Span>,
    /// The requests before it, which are in no figure.
    pub warmup: u64,
    /// At a rate or in a trace, the most requests in flight.
    pub max_concurrency: Option<u32>,
    /// Every request opens a connection of its own, and the time for that counts.
    pub new_connections: bool,
    /// Users that start together queue behind each other, which a steady load does not. With this, each one's first
    /// request is warm-up, and the measured ones follow without a break.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lead_in: bool,
    /// The step's figures are also given for each stretch of this length.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<Span>,
}

impl Load {
    /// The load of the warm-up.
    pub fn warm_up(&self) -> Self {
        let pattern = match self.pattern {
            Pattern::Trace { .. } => Pattern::closed(1),
            Pattern::Ramp(ramp) => Pattern::Rate { rate: ramp.from, burstiness: ramp.burstiness },
            Pattern::Shape { ref shape, burstiness } => {
                Pattern::Rate { rate: shape.first_rate(), burstiness }
            }
            _ => self.pattern.clone(),
        };
        Self { pattern, requests: Some(self.warmup), duration: None, lead_in: false, ..*self }
    }

    pub fn lead_in_requests(&self) -> u64 {
        self.pattern.concurrency().filter(|_| self.lead_in).map_or(0, u64::from)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Pattern {
    /// Users start evenly over `ramp`; each sends its next request when the last has ended.
    Closed {
        /// The users.
        concurrency: u32,
        /// The time over which they start.
        ramp: Span,
    },
    /// Requests arrive whatever the server does.
    Rate {
        /// The arrivals, such as `2/s`.
        rate: Rate,
        /// The shape of the gaps' gamma distribution: 1 is Poisson, and absent is constant.
        burstiness: Option<f64>,
    },
    /// The same with a rate that rises.
    Ramp(Ramp),
    /// The same with a rate that follows ramps and plateaus in time. What is in flight at their end is waited for.
    Shape {
        /// The stages, as `--shape` takes them.
        shape: Shape,
        /// The shape of the gaps, as for a steady rate.
        burstiness: Option<f64>,
    },
    /// The workload's file on its own clock.
    Trace {
        /// How many times as fast it is played.
        speed: f64,
    },
    /// Single requests at set times, in order, for experiments.
    Script {
        /// The requests.
        arrivals: Vec<Arrival>,
    },
}

/// One request of a script. Its lengths take the place of the workload's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Arrival {
    /// When it is sent.
    pub at: Span,
    /// The length of its prompt.
    pub input_tokens: u32,
    /// The length of its answer.
    pub output_tokens: u32,
    /// Counted from its start; it is then recorded as cut off.
    pub hang_up_after: Option<Span>,
}

impl Default for Pattern {
    fn default() -> Self {
        Self::closed(1)
    }
}

impl Pattern {
    /// Wide enough for one request's set-up to end before the next begins, and no divisor of a round token gap.
    const STAGGER_MICROS: u64 = 370;

    /// A closed loop with the default staggered start.
    pub fn closed(concurrency: u32) -> Self {
        Self::Closed { concurrency, ramp: Span(u64::from(concurrency) * Self::STAGGER_MICROS) }
    }

    pub fn concurrency(&self) -> Option<u32> {
        if let Self::Closed { concurrency, .. } = self { Some(*concurrency) } else { None }
    }

    pub fn shape(&self) -> Option<&Shape> {
        if let Self::Shape { shape, .. } = self { Some(shape) } else { None }
    }

    pub fn rate_per_s(&self) -> Option<f64> {
        if let Self::Rate { rate, .. } = self { Some(rate.per_second()) } else { None }
    }
}

impl std::fmt::Display for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Closed { concurrency, .. } => write!(f, "concurrency {concurrency}"),
            Self::Rate { rate, .. } => write!(f, "rate {rate:.4}"),
            Self::Ramp(ramp) => write!(f, "{ramp}"),
            Self::Trace { speed } if *speed == 1.0 => write!(f, "trace"),
            Self::Trace { speed } => write!(f, "trace x{speed}"),
            Self::Script { .. } => write!(f, "script"),
            Self::Shape { shape, .. } => write!(f, "shape {shape}"),
        }
    }
}

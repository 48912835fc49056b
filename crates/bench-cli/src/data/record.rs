//! One request as it went: a line of `requests.jsonl`, and the source of every figure.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::answer::{Flaw, SavedText};
use crate::data::class::ClassName;
use crate::data::plan::TokenSource;
use crate::data::units::Micros;
use crate::data::vllm_view::VllmView;
use crate::data::{secrets, text};

/// The `finish_reason` of an answer that ran to its limit, whatever the API calls that.
pub const AT_LIMIT: &str = "length";

/// A line of `requests.jsonl`. Every moment is in microseconds from the run's origin.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Record {
    /// The step's place in `plan.steps`.
    pub step: usize,
    /// Whether it was warm-up or measured.
    pub phase: Phase,
    /// It was played on a model, and never sent.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub predicted: bool,
    /// The conversation's place in the step's workload.
    pub index: u64,
    /// Who sent it, from 0.
    pub user: u32,
    /// Its place in its conversation, from 0.
    pub turn: u32,
    /// The requests of its session, where that has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turns: Option<u32>,
    /// Its class of traffic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<ClassName>,
    /// Its model, in a mix of models.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The server's URL, where there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<String>,
    /// The worker behind that URL which made the answer, if the reply names it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<Box<str>>,
    /// The worker that computed the prompt, if that was another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_worker: Option<Box<str>>,
    /// The time from the end of that worker's part to the first token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handover_us: Option<Micros>,
    /// The shard that sent it, where there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<u32>,
    /// When it was due. Latencies count from here.
    pub planned_us: Micros,
    /// How far into its step that was. Set where the step has windows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset_us: Option<Micros>,
    /// How long after its planned start the request waited behind `--max-concurrency`.
    pub queued_us: Micros,
    /// When it was really sent.
    pub start_us: Micros,
    /// When the headers of the reply came.
    pub first_byte_us: Option<Micros>,
    /// The first output that is not reasoning.
    pub answer_us: Option<Micros>,
    /// When it ended.
    pub end_us: Micros,
    /// How long after `end_us` llmbench got to the end, so that a user who had more to ask stood idle.
    #[serde(skip_serializing_if = "is_zero")]
    pub noticed_late_us: Micros,
    /// How long the user waited after this request failed, before its next one. It is part of no latency.
    #[serde(skip_serializing_if = "is_zero")]
    pub backoff_us: Micros,
    /// Every chunk has a receive time of its own from the kernel, which a stall of llmbench cannot have moved.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub kernel_stamped: bool,
    /// The answer was asked for as a stream.
    pub streamed: bool,
    /// What it had to do to get a connection.
    pub connection: Reuse,
    /// How it ended.
    pub outcome: Outcome,
    /// It was cut off because its user hung up, as `--cancel` asks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cancelled: bool,
    /// Why it failed.
    pub error: Option<Fault>,
    /// Why the server ended the answer, in its own word.
    pub finish_reason: Option<String>,
    /// Sent as `x-request-id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<Box<str>>,
    /// What the server called its reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_id: Option<Box<str>>,
    /// How the answer looked corrupt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flaw: Option<Flaw>,
    /// With `--save-text`, what was asked and answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<Box<SavedText>>,
    /// The prompt tokens that were planned.
    pub asked_input_tokens: Option<u32>,
    /// The output tokens that were asked for.
    pub asked_output_tokens: u32,
    /// How much of the prompt repeats an earlier one on purpose.
    pub shared_tokens: u32,
    /// Which of the workload's shared prefixes a session's first prompt begins with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix_group: Option<u32>,
    /// The length of the prompt's text. Absent if it has more than text: media, tools or a schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_bytes: Option<u32>,
    /// The prompt tokens that were counted.
    pub input_tokens: Option<u32>,
    /// Who counted them.
    pub input_source: Option<TokenSource>,
    /// Those that the server says it had cached.
    pub cached_tokens: Option<u32>,
    /// The output of all choices together, with reasoning and tokens without text.
    pub output_tokens: Option<u32>,
    /// Who counted it.
    pub output_source: Option<TokenSource>,
    /// The part of the output that the server counts as reasoning, streamed or not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_tokens: Option<u32>,
    /// The part of the output whose text never came: hidden reasoning, or tokens after the last text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub textless_tokens: Option<u32>,
    /// How many answers were generated side by side. Absent means one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub choices: Option<u32>,
    /// The chunks of the other choices: `chunks_us` follows only the one that began first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub other_chunks: Option<u32>,
    /// When the last of the other choices gave its last output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub other_choices_end_us: Option<Micros>,
    /// The reasoning was not streamed, or only as a summary, so TPOT covers the answer alone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub hidden_reasoning: bool,
    /// When the last token was made, if tokens without text followed the last chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_token_us: Option<Micros>,
    /// The tokens of the first chunk, where the server counts as it streams.
    pub first_chunk_tokens: Option<u32>,
    /// Where that is unknown and chunks hold several tokens: the first chunk's share of them, by its text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_first_chunk_tokens: Option<u32>,
    /// A tool parser swallowed an unknown number of tokens before the first chunk, so there is no TPOT.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub first_chunk_unsized: bool,
    /// The characters of the output.
    pub output_chars: u64,
    /// The texts to embed or the documents to rank.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inputs: Option<u32>,
    /// The length of the sound in the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audio_us: Option<Micros>,
    /// The calls in the answer. Absent unless the request offered tools.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_calls: Option<u32>,
    /// Whether the answer kept to `--tools` or `--json-schema`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid: Option<bool>,
    /// Why the answer was not valid. It quotes nothing of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub invalid: Option<String>,
    /// When each chunk of output arrived; one entry for a whole reply.
    pub chunks_us: Vec<Micros>,
    /// A long prediction keeps only the first and the last of those times.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub only_ends: bool,
    /// The tokens that each chunk added to the server's count. Empty if that is unknown, or one for every chunk.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub chunk_tokens: Vec<u32>,
    /// Where vLLM's client would have seen the stream otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vllm: Option<Box<VllmView>>,
}

fn is_zero(time: &Micros) -> bool {
    *time == 0
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    WarmUp,
    #[default]
    Measured,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Ok,
    Failed,
    /// llmbench hung up: at the deadline, on Ctrl-C, or on purpose.
    CutOff,
}

/// What the request had to do to get a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reuse {
    /// One was open before the planned start.
    #[default]
    Ready,
    /// Connecting was part of the request's time.
    New,
    /// The server had closed the idle connection, so the request went again on a new one.
    Resent,
}

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Fault {
    /// The kind of failure, such as `timeout` or `http_429`.
    pub kind: FaultKind,
    /// What went wrong, without secrets.
    pub message: String,
    /// What the server sent that could not be understood. It may hold the answer, and so is not in the message.
    #[serde(skip)]
    reply: Option<Box<str>>,
}

impl Fault {
    const LONGEST_MESSAGE: usize = 400;

    pub fn new(kind: FaultKind, message: impl AsRef<str>) -> Self {
        Self { kind, message: Self::excerpt(message.as_ref()), reply: None }
    }

    pub fn about(self, reply: &str) -> Self {
        Self { reply: Some(Self::excerpt(reply).into()).filter(|_| !reply.trim().is_empty()), ..self }
    }

    /// With the reply that it is about in its message, for where an answer may be shown.
    pub fn with_reply(mut self) -> Self {
        self.message.extend(self.reply.take().map(|reply| format!("; the reply: {reply}")));
        self
    }

    pub fn without_reply(self) -> Self {
        Self { reply: None, ..self }
    }

    fn excerpt(text: &str) -> String {
        // Redacted before it is cut, or half a key could remain.
        text::printable(&text::excerpt(&secrets::redact(text), Self::LONGEST_MESSAGE))
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.kind {
            FaultKind::Http(status) => write!(f, "HTTP {status}: {}", self.message),
            _ => f.write_str(&self.message),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    Connect,
    Tls,
    Reset,
    Http(u16),
    StreamError,
    Truncated,
    Empty,
    Stall,
    Timeout,
    TooLarge,
    BadResponse,
    /// This machine ran out of descriptors or ports: no fault of the server's.
    ClientResources,
}
crate::data::units::serde_as_text!(FaultKind);

impl FaultKind {
    /// 429 says so; nginx's `limit_req` answers 503, as a full queue does.
    pub const REFUSALS: [Self; 2] = [Self::Http(429), Self::Http(503)];
    const NAMES: [(Self, &str); 11] = [
        (Self::Connect, "connect"),
        (Self::Tls, "tls"),
        (Self::Reset, "reset"),
        (Self::StreamError, "stream_error"),
        (Self::Truncated, "truncated"),
        (Self::Empty, "empty"),
        (Self::Stall, "stall"),
        (Self::Timeout, "timeout"),
        (Self::TooLarge, "too_large"),
        (Self::BadResponse, "bad_response"),
        (Self::ClientResources, "client_resources"),
    ];
}

impl std::fmt::Display for FaultKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Http(status) => write!(f, "http_{status}"),
            _ => f.write_str(Self::NAMES.iter().find(|(kind, _)| kind == self).map_or("", |(_, name)| name)),
        }
    }
}

impl std::str::FromStr for FaultKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let http = || text.strip_prefix("http_")?.parse().ok().map(Self::Http);
        let named = Self::NAMES.iter().find(|(_, name)| *name == text).map(|(kind, _)| *kind);
        named.or_else(http).ok_or_else(|| format!("unknown kind of error {text:?}"))
    }
}

impl Record {
    /// Counts its moments from an origin that lies `by` earlier.
    pub fn shift(&mut self, by: Micros) {
        let moments = [&mut self.planned_us, &mut self.start_us, &mut self.end_us].into_iter();
        let optional = [
            &mut self.first_byte_us,
            &mut self.answer_us,
            &mut self.last_token_us,
            &mut self.other_choices_end_us,
        ]
        .into_iter()
        .flatten();
        let vllm =
            self.vllm.iter_mut().flat_map(|view| view.also_timed_us.iter_mut().chain(&mut view.untimed_us));
        moments
            .chain(optional)
            .chain(&mut self.chunks_us)
            .chain(vllm)
            .for_each(|at| *at = at.saturating_add(by));
    }

    /// Its replica and worker, as far as they are known.
    pub fn served_by(&self) -> Option<String> {
        match (&self.replica, &self.worker) {
            (Some(replica), Some(worker)) => Some(format!("{replica} {worker}")),
            (replica, worker) => replica.as_deref().or(worker.as_deref()).map(str::to_owned),
        }
    }

    pub fn is_ok(&self) -> bool {
        self.outcome == Outcome::Ok
    }

    pub fn is_failed(&self) -> bool {
        self.outcome == Outcome::Failed
    }

    pub fn is_refused(&self) -> bool {
        self.error.as_ref().is_some_and(|fault| FaultKind::REFUSALS.contains(&fault.kind))
    }

    pub fn is_at_limit(&self) -> bool {
        self.finish_reason.as_deref() == Some(AT_LIMIT)
    }

    /// The chunk times that may enter latency figures other than TTFT.
    fn whole_stream(&self) -> &[Micros] {
        if self.is_ok() && self.streamed && !self.only_ends { &self.chunks_us } else { &[] }
    }

    pub fn ttft(&self) -> Option<Micros> {
        let first = self.chunks_us.first().filter(|_| self.streamed && !self.is_failed())?;
        Some(first.saturating_sub(self.planned_us))
    }

    /// The time to the first output that is not reasoning.
    pub fn first_answer(&self) -> Option<Micros> {
        Some(self.ttft().and(self.answer_us)?.saturating_sub(self.planned_us))
    }

    /// Whether it succeeded with nothing but reasoning.
    pub fn lacks_answer(&self) -> bool {
        self.is_ok() && self.answer_us.is_none() && (self.output_chars > 0 || self.reasoning_tokens > Some(0))
    }

    /// Whether it succeeded with output that nothing counted.
    pub fn lacks_output_count(&self) -> bool {
        self.is_ok() && self.output_tokens.is_none() && self.inputs.is_none() && !self.chunks_us.is_empty()
    }

    /// When the last token came, with or without text, in any choice.
    pub fn last_output_us(&self) -> Option<Micros> {
        self.chunks_us.last().copied().max(self.last_token_us).max(self.other_choices_end_us)
    }

    pub fn e2e(&self) -> Option<Micros> {
        Some(self.last_output_us().filter(|_| self.is_ok())?.saturating_sub(self.planned_us))
    }

    /// The chunks that TPOT covers.
    pub fn timed_chunks(&self) -> &[Micros] {
        let from = if self.hidden_reasoning { self.answer_us.unwrap_or(Micros::MAX) } else { 0 };
        &self.chunks_us[self.chunks_us.partition_point(|at| *at < from)..]
    }

    /// The tokens that TPOT covers: those of one choice, without hidden reasoning. Servers count choices
    /// together, so one choice's part is taken to be its share of the chunks.
    pub fn timed_tokens(&self) -> Option<u32> {
        let hidden = self.reasoning_tokens.filter(|_| self.hidden_reasoning).unwrap_or(0);
        let share = match (self.chunks_us.len() as f64, self.other_chunks) {
            (own, Some(others @ 1..)) => own / (own + f64::from(others)),
            _ => 1.0 / f64::from(self.choices.unwrap_or(1).max(1)),
        };
        Some((f64::from(self.output_tokens?.saturating_sub(hidden)) * share).round() as u32)
    }

    /// The tokens that came after the first chunk; the divisor of TPOT.
    pub fn later_tokens(&self) -> Option<u32> {
        let first = self.first_chunk_tokens.or(self.estimated_first_chunk_tokens).unwrap_or(1);
        self.timed_tokens()?.checked_sub(first).filter(|tokens| *tokens > 0 && !self.first_chunk_unsized)
    }

    /// In microseconds, with a fraction.
    pub fn tpot(&self) -> Option<f64> {
        let (first, later) = self.timed_chunks().split_first().filter(|_| self.is_ok() && self.streamed)?;
        let last = self.last_token_us.or(later.last().copied())?;
        Some(last.saturating_sub(*first) as f64 / f64::from(self.later_tokens()?))
    }

    /// Whether chunks held several tokens, and the server did not tell the first one's size.
    pub fn tpot_is_estimated(&self) -> bool {
        let has_tail = self.last_token_us.is_some();
        let tail = self.textless_tokens.filter(|_| has_tail).unwrap_or(0);
        let with_text = self.timed_tokens().unwrap_or(0).saturating_sub(tail);
        self.tpot().is_some()
            && self.first_chunk_tokens.is_none()
            && with_text as usize > self.timed_chunks().len()
    }

    /// Each pair of neighbouring chunk times.
    pub fn chunk_pairs(&self) -> impl Iterator<Item = (Micros, Micros)> + '_ {
        self.whole_stream().windows(2).map(|pair| (pair[0], pair[1]))
    }

    pub fn gaps(&self) -> impl Iterator<Item = Micros> + '_ {
        self.chunk_pairs().map(|(earlier, later)| later.saturating_sub(earlier))
    }

    /// How long after it could have gone the request went: llmbench's own delay.
    pub fn send_lateness(&self) -> Micros {
        self.start_us.saturating_sub(self.planned_us).saturating_sub(self.queued_us)
    }
}

#[cfg(test)]
impl Record {
    /// A successful stream of one token a chunk, with times in milliseconds.
    pub fn streamed_at(planned_ms: u64, chunks_ms: impl IntoIterator<Item = u64>) -> Self {
        let chunks_us: Vec<Micros> = chunks_ms.into_iter().map(|ms| ms * 1000).collect();
        Self {
            planned_us: planned_ms * 1000,
            start_us: planned_ms * 1000,
            end_us: chunks_us.last().copied().unwrap_or(planned_ms * 1000),
            streamed: true,
            asked_output_tokens: chunks_us.len() as u32,
            output_tokens: Some(chunks_us.len() as u32),
            output_source: Some(TokenSource::Server),
            chunks_us,
            ..Self::default()
        }
    }
}

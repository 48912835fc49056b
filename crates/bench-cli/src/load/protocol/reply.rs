//! Gathers a reply's updates into its record. No I/O: every update comes with the time of its read.

use serde::de::IgnoredAny;

use super::calls::Calls;
use super::finish::{self, Finish};
use super::framing::SIZE_LIMIT;
use super::json::LONGEST_LIST;
use super::origin::Origin;
use super::quotes;
use super::tokens::{self, Chunk};
use super::update::Update;
use super::vllm_client::VllmClient;
use crate::data::plan::TokenSource;
use crate::data::record::{Fault, FaultKind, Outcome, Record};
use crate::data::units::{Micros, SECOND};
use crate::data::{secrets, text};
use crate::load::message::{Message, Part, Role, ToolCall};

const LONGEST_FINISH_REASON: usize = 40;

#[derive(Debug, Default)]
pub struct Reply {
    pub record: Record,
    /// The answer and its tool calls. Once concluded, those of one choice.
    pub text: String,
    pub reasoning: String,
    /// All output of the other choices, once concluded.
    pub other_text: String,
    /// Those of the same choice, once concluded.
    pub calls: Vec<ToolCall>,
    /// `text` without the calls, where it has any.
    said: Option<String>,
    /// The answer as the server gave it, if it is to be sent back.
    pub given: Option<String>,
    seen: Seen,
}

/// What is needed only until the reply is concluded.
#[derive(Debug, Default)]
struct Seen {
    /// One for each of the record's `chunks_us`.
    chunks: Vec<Chunk>,
    finished_choices: Vec<u32>,
    calls: Calls,
    origin: Origin,
    vllm: VllmClient,
    results: u32,
    last_result: Option<u64>,
    choices_shared_a_message: bool,
    /// When the last finish reason came, and when the count of output last changed.
    finish_us: Option<Micros>,
    counted_us: Micros,
}

impl Reply {
    /// `record` says what was planned.
    pub fn new(record: Record) -> Self {
        Self { record, ..Self::default() }
    }

    pub fn take(&mut self, update: Update, at: Micros) {
        // Some servers fill every chunk but the last with zeros.
        let positive = |count: Option<u32>| count.filter(|tokens| *tokens > 0);
        let counted = positive(update.usage.output);
        if counted.is_some() && counted != self.record.output_tokens {
            self.seen.counted_us = at;
        }
        self.seen.vllm.take(&update, at);
        self.seen.choices_shared_a_message |= !update.other_choices.is_empty();
        update.choices().for_each(|choice| self.take_choice(choice, counted, at));
        let record = &mut self.record;
        record.output_tokens = counted.or(record.output_tokens);
        record.reasoning_tokens = positive(update.usage.reasoning).or(record.reasoning_tokens);
        let covers_all = !update.counts_by_result || update.results == record.inputs;
        record.input_tokens = positive(update.usage.input).filter(|_| covers_all).or(record.input_tokens);
        record.cached_tokens = update.usage.cached.or(record.cached_tokens);
        record.audio_us =
            record.audio_us.or(update.audio_s.map(|seconds| (seconds * SECOND as f64) as Micros));
        self.seen.results = update.results.unwrap_or(self.seen.results);
        self.seen.last_result = update.last_result;
        if let Some(origin) = update.origin {
            self.seen.origin = origin.after(std::mem::take(&mut self.seen.origin));
        }
    }

    /// The answer without its tool calls.
    pub fn said(&self) -> &str {
        self.said.as_ref().unwrap_or(&self.text)
    }

    /// The answer as a later turn holds it: absent after a failure or an empty one. `place` is where it will
    /// stand, and keeps made-up ids apart.
    pub fn as_message(&self, place: usize) -> Option<Message> {
        let text =
            Some(self.said()).filter(|text| !text.trim().is_empty()).map(|text| Part::Text(text.into()));
        let call = |(call, place): (&ToolCall, usize)| {
            let mut call = call.clone();
            if call.id.is_empty() {
                call.id = ToolCall::id_for(place);
            }
            // Servers refuse a history with arguments that are not JSON.
            if serde_json::from_str::<IgnoredAny>(&call.arguments).is_err() {
                call.arguments = "{}".into();
            }
            Part::ToolCall(call)
        };
        let calls = self.calls.iter().filter(|call| !call.name.is_empty()).zip(place..).map(call);
        let mut parts: Vec<Part> = text.into_iter().chain(calls).collect();
        if !self.record.is_ok() || parts.is_empty() {
            return None;
        }
        parts.extend(self.given.clone().map(Part::Given));
        Some(Message { role: Role::Assistant, parts })
    }

    /// Call when the body has ended as HTTP asks, whatever it held.
    pub fn note_whole_body(&mut self) {
        self.seen.vllm.has_whole_body = true;
    }

    /// Fails unless each input got its result. `top_n` is the most results that the request asked for.
    pub fn check_results(&self, top_n: Option<u64>) -> Result<(), Fault> {
        let (Some(inputs), results) = (self.record.inputs, self.seen.results) else { return Ok(()) };
        if let Some(stray) = self.seen.last_result.filter(|index| *index >= inputs.into()) {
            return Err(Fault::new(
                FaultKind::BadResponse,
                format!("a result has the index {stray}, among {inputs} inputs"),
            ));
        }
        if results == inputs
            || top_n.is_some_and(|top_n| top_n < inputs.into() && top_n == u64::from(results))
        {
            return Ok(());
        }
        Err(Fault::new(FaultKind::BadResponse, format!("{results} results came for {inputs} inputs")))
    }

    fn take_choice(&mut self, update: &Update, counted: Option<u32>, at: Micros) {
        update.calls.iter().for_each(|piece| self.seen.calls.add(update.choice, piece));
        let (record, seen) = (&mut self.record, &mut self.seen);
        if update.has_output() {
            let text_bytes = update.text.len() + update.tool_call.len();
            if text_bytes > 0 {
                record.answer_us.get_or_insert(at);
            }
            record.chunks_us.push(at);
            seen.chunks.push(Chunk {
                choice: update.choice,
                counted: counted.unwrap_or(0),
                text_bytes: text_bytes as u32,
                call_bytes: update.tool_call.len() as u32,
                reasoning_bytes: update.reasoning.len() as u32,
            });
            // A count from before this chunk is out of date.
            record.output_tokens = None;
            self.text.extend([&*update.text, &*update.tool_call]);
            self.reasoning.push_str(&update.reasoning);
        }
        let Some(reason) = &update.finish_reason else { return };
        let is_new = !seen.finished_choices.contains(&update.choice);
        if is_new && seen.finished_choices.len() < LONGEST_LIST {
            seen.finished_choices.push(update.choice);
            seen.finish_us = Some(at);
        }
        // An ordinary reason does not hide another choice's unusual one.
        if record.finish_reason.as_deref().is_none_or(|known| Finish::of(known) == Finish::Ordinary) {
            let reason = text::excerpt(&secrets::redact(reason), LONGEST_FINISH_REASON);
            record.finish_reason = Some(text::printable(&reason));
        }
    }

    pub fn check_size(&self) -> Result<(), Fault> {
        if self.text.len() + self.reasoning.len() > SIZE_LIMIT {
            return Err(Fault::new(
                FaultKind::TooLarge,
                format!("the answer is over llmbench's limit of {} MiB", SIZE_LIMIT >> 20),
            ));
        }
        Ok(())
    }

    pub fn conclude(&mut self, ending: Result<Outcome, Fault>, at: Micros) {
        let mut seen = std::mem::take(&mut self.seen);
        self.record.end_us = at;
        std::mem::take(&mut seen.origin).complete(&mut self.record);
        self.record.output_chars = (self.text.chars().count() + self.reasoning.chars().count()) as u64;
        let followed = seen.chunks.first().filter(|_| seen.has_several_choices()).map(|chunk| chunk.choice);
        if followed.is_some() {
            self.follow_first_choice(&mut seen.chunks);
            // It holds the pieces of all choices.
            self.given = None;
        }
        self.calls = seen.calls.of_choice(followed);
        self.said = without_calls(&self.text, &seen.chunks);
        let vllm_completes = seen.vllm.completes(&ending);
        let is_whole = ending == Ok(Outcome::Ok);
        let output = tokens::Output { chunks: &seen.chunks, text: &self.text, reasoning: &self.reasoning };
        output.place_tokens(&mut self.record, seen.finish_us, is_whole.then_some(seen.counted_us));
        let fault = if is_whole { self.cut_short() } else { None };
        let record = &mut self.record;
        // Only where llmbench stands in for vLLM's client does an answer without any text end well.
        if is_whole && record.chunks_us.is_empty() {
            let tokens = record.output_tokens.map_or(usize::MAX, |tokens| tokens as usize);
            record.chunks_us.extend(seen.vllm.timed_us.iter().take(tokens));
        }
        (record.outcome, record.error) = match fault.map_or(ending, Err) {
            Ok(outcome) => (outcome, None),
            Err(fault) => (Outcome::Failed, Some(fault)),
        };
        record.input_source = record.input_tokens.map(|_| TokenSource::Server);
        record.output_source = record.output_tokens.map(|_| TokenSource::Server);
        record.tool_calls = record.tool_calls.map(|_| self.calls.len() as u32);
        record.vllm = seen.vllm.view(record, vllm_completes);
        record.chunks_us.shrink_to_fit();
    }

    /// Takes out of a failure's message what it quotes of the prompt or the answer, which a run folder must not hold.
    pub fn hide_prompt(&mut self, messages: &[Message]) {
        if let Some(fault) = &mut self.record.error {
            let texts: Vec<_> = messages.iter().map(Message::text).collect();
            let message = quotes::remove(&fault.message, texts.iter().map(|text| &**text), "[prompt]");
            let answers = [&*self.text, &self.reasoning, &self.other_text];
            fault.message = quotes::remove(&message, answers.into_iter(), "[answer]");
        }
    }

    /// Gaps between the chunks of different choices mean nothing, so the record keeps the times of only one.
    fn follow_first_choice(&mut self, chunks: &mut Vec<Chunk>) {
        let choices: std::collections::BTreeSet<u32> = chunks.iter().map(|chunk| chunk.choice).collect();
        let (record, all) = (&mut self.record, std::mem::take(chunks));
        let (texts, reasonings) = (std::mem::take(&mut self.text), std::mem::take(&mut self.reasoning));
        let (mut texts, mut reasonings) = (texts.as_str(), reasonings.as_str());
        record.answer_us = None;
        for (chunk, at) in all.iter().zip(std::mem::take(&mut record.chunks_us)) {
            let (text, reasoning);
            (text, texts) = texts.split_at_checked(chunk.text_bytes as usize).unwrap_or_default();
            (reasoning, reasonings) =
                reasonings.split_at_checked(chunk.reasoning_bytes as usize).unwrap_or_default();
            if chunk.choice != all[0].choice {
                self.other_text.extend([reasoning, text]);
                record.other_choices_end_us = Some(at);
                continue;
            }
            // A running count may be of one choice or of all, so it says nothing about a chunk.
            chunks.push(Chunk { counted: 0, ..*chunk });
            record.chunks_us.push(at);
            record.answer_us = record.answer_us.or((!text.is_empty()).then_some(at));
            self.text.push_str(text);
            self.reasoning.push_str(reasoning);
        }
        record.choices = Some(choices.len() as u32);
        record.other_chunks = Some((all.len() - chunks.len()) as u32);
        // Fewer tokens than chunks is the count of one choice.
        record.output_tokens = record.output_tokens.filter(|tokens| *tokens as usize >= all.len());
    }

    /// The fault of an answer that ended in an error, or before its limit for a reason that no API documents.
    fn cut_short(&self) -> Option<Fault> {
        /// Of English text; it stands in for a count that the server left out.
        const BYTES_A_TOKEN: usize = 4;
        let record = &self.record;
        let reason = record.finish_reason.as_deref()?;
        if Finish::of(reason) != Finish::Unknown {
            return finish::error_in(reason);
        }
        let estimate = record.chunks_us.len().max((self.text.len() + self.reasoning.len()) / BYTES_A_TOKEN);
        let tokens =
            record.output_tokens.map_or(estimate as u32, |tokens| tokens / record.choices.unwrap_or(1));
        let asked = record.asked_output_tokens;
        (tokens < asked).then(|| {
            let message =
                format!("the server finished with the unknown reason \"{reason}\", short of {asked} tokens");
            Fault::new(FaultKind::StreamError, message)
        })
    }
}

/// Absent where `text` holds no call.
fn without_calls(mut text: &str, chunks: &[Chunk]) -> Option<String> {
    let said = |chunk: &Chunk| {
        let own;
        (own, text) = text.split_at_checked(chunk.text_bytes as usize).unwrap_or_default();
        own.get(..(chunk.text_bytes - chunk.call_bytes) as usize).unwrap_or_default()
    };
    chunks.iter().any(|chunk| chunk.call_bytes > 0).then(|| chunks.iter().map(said).collect())
}

impl Seen {
    /// Some gateways use a choice's index to number chunks or blocks of content. Real choices share messages,
    /// take turns, or each have a finish reason.
    fn has_several_choices(&self) -> bool {
        let pairs = || self.chunks.windows(2).map(|pair| (pair[0].choice, pair[1].choice));
        pairs().any(|(earlier, later)| earlier != later)
            && (self.choices_shared_a_message
                || self.finished_choices.len() > 1
                || pairs().any(|(earlier, later)| later < earlier)
                    && pairs().any(|(earlier, later)| later > earlier))
    }
}

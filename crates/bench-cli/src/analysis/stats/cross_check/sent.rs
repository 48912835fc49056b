//! The load as llmbench knows it, which is the witness against the server's own figures.

use crate::analysis::stats::moments::Moments;
use crate::data::api::Task;
use crate::data::plan::{StepPlan, TokenSource};
use crate::data::record::Record;

/// On the generous side, since it only excuses the server.
const BYTES_A_TOKEN: u32 = 3;
/// Random prompts now and then begin with the same word or two, and a file's rows with the same three.
const CHANCE_TOKENS: f64 = 8.0;

#[derive(Debug, Default)]
pub struct Sent {
    /// The prompts of the successful requests, as the server counted them.
    pub counted: Moments,
    /// The requests that failed, were cut off or came without a count, and their prompts where those are known.
    pub uncounted: u64,
    estimated: Moments,
    /// The users' first requests, which the server's counters hold and the step's records do not.
    lead_in: u64,
    pub is_closed_loop: bool,
    pub most_choices: u32,
    /// The prompts whose repeated part is known, and the rest of them, which no cache can have seen.
    pub judged_tokens: f64,
    pub new_tokens: f64,
    /// The time from first to last chunk, added up: at least for so long the server held a request.
    pub streaming_us: f64,
}

/// The tokens of a prompt that a cache may hold. `None` where more repeats than llmbench can measure: the history of
/// a turn, tools and schemas at the template's length, a query before each document, or a prompt for each choice.
pub fn could_hit(record: &Record, plan: &StepPlan, template: f64) -> Option<f64> {
    let is_known = record.turn == 0
        && record.tool_calls.is_none()
        && record.choices.unwrap_or(1) <= 1
        && plan.workload.of_class(record.class.as_deref()).constraints.is_none()
        && plan.workload.task != Task::Rerank;
    let inputs = f64::from(record.inputs.unwrap_or(1));
    is_known.then(|| f64::from(record.shared_tokens) + (template + CHANCE_TOKENS) * inputs)
}

pub fn counted_prompt(record: &Record) -> Option<u32> {
    record.input_tokens.filter(|_| record.is_ok() && record.input_source == Some(TokenSource::Server))
}

impl Sent {
    pub fn new(plan: &StepPlan) -> Self {
        Self {
            lead_in: plan.load.lead_in_requests(),
            is_closed_loop: plan.load.pattern.concurrency().is_some(),
            ..Self::default()
        }
    }

    pub fn add(&mut self, record: &Record, could_hit: Option<f64>) {
        self.most_choices = self.most_choices.max(record.choices.unwrap_or(1));
        if let [first, .., last] = record.chunks_us[..] {
            self.streaming_us += last.saturating_sub(first) as f64;
        }
        let Some(tokens) = counted_prompt(record).map(f64::from) else {
            let by_bytes = record.prompt_bytes.map(|bytes| bytes / BYTES_A_TOKEN);
            self.uncounted += 1;
            return self.estimated.add_known(record.asked_input_tokens.max(by_bytes));
        };
        self.counted.add(tokens);
        if let Some(could_hit) = could_hit {
            self.judged_tokens += tokens;
            self.new_tokens += (tokens - could_hit).max(0.0);
        }
    }

    /// The prompt tokens that the server has met: at least, and at most. `None` unless it counted some.
    pub fn prompt_tokens(&self) -> Option<(f64, f64)> {
        let (least, longest) = (self.counted.total()? as f64, self.counted.max()?);
        let others =
            (self.uncounted + self.lead_in) as f64 * longest.max(self.estimated.max().unwrap_or(0.0));
        // SGLang reads the prompt once more before it starts several choices.
        let readings = if self.most_choices > 1 { f64::from(self.most_choices) + 1.0 } else { 1.0 };
        Some((least, (least + others) * readings))
    }
}

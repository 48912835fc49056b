//! Gathers a reply's updates into its record. No I/O: every update comes with the time of its read.

use super::framing::SIZE_LIMIT;
use super::update::Update;
use crate::data::plan::TokenSource;
use crate::data::record::{Fault, FaultKind, Outcome, Record};
use crate::data::units::Micros;

#[derive(Debug, Default)]
pub struct Reply {
    pub record: Record,
    /// The answer and its tool calls.
    pub text: String,
    pub reasoning: String,
}

impl Reply {
    pub fn take(&mut self, update: Update, at: Micros) {
        let record = &mut self.record;
        // Some servers fill every chunk but the last with zeros.
        let counted = update.usage.output.filter(|tokens| *tokens > 0);
        if update.has_output() {
            if record.chunks_us.is_empty() {
                record.first_chunk_tokens = counted;
            }
            if !update.text.is_empty() || !update.tool_call.is_empty() {
                record.answer_us.get_or_insert(at);
            }
            record.chunks_us.push(at);
            // A count from before this chunk is out of date.
            record.output_tokens = None;
            self.text.extend([&*update.text, &*update.tool_call]);
            self.reasoning.push_str(&update.reasoning);
        }
        record.output_tokens = counted.or(record.output_tokens);
        record.input_tokens = update.usage.input.filter(|tokens| *tokens > 0).or(record.input_tokens);
        record.cached_tokens = update.usage.cached.or(record.cached_tokens);
        if let Some(reason) = update.finish_reason {
            record.finish_reason =
                Some(crate::data::text::excerpt(&crate::data::secrets::redact(&reason), 40));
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
        let record = &mut self.record;
        record.end_us = at;
        (record.outcome, record.error) = match ending {
            Ok(Outcome::Ok) if record.chunks_us.is_empty() => {
                (Outcome::Failed, Some(Fault::new(FaultKind::Empty, "the answer ended without any output")))
            }
            Ok(outcome) => (outcome, None),
            Err(fault) => (Outcome::Failed, Some(fault)),
        };
        record.output_chars = (self.text.chars().count() + self.reasoning.chars().count()) as u64;
        record.input_source = record.input_tokens.map(|_| TokenSource::Server);
        record.output_source = record.output_tokens.map(|_| TokenSource::Server);
        record.chunks_us.shrink_to_fit();
    }
}

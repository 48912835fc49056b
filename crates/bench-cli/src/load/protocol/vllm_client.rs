//! What the client of `vllm bench serve` makes of a stream, where that is not what llmbench makes of it.

use itertools::{EitherOrBoth, Itertools};

use super::update::Update;
use crate::data::record::{Fault, FaultKind, Outcome, Record};
use crate::data::units::Micros;
use crate::data::vllm_view::VllmView;

#[derive(Debug, Default)]
pub struct VllmClient {
    /// It speaks this API.
    is_reading: bool,
    needs_end: bool,
    pub has_whole_body: bool,
    pub timed_us: Vec<Micros>,
    output_tokens: Option<u32>,
}

impl VllmClient {
    pub fn take(&mut self, update: &Update, at: Micros) {
        let Some(reading) = update.vllm else { return };
        (self.is_reading, self.needs_end) = (true, reading.needs_end);
        if reading.is_timed {
            self.timed_us.push(at);
        } else {
            self.output_tokens = reading.output_tokens.or(self.output_tokens);
        }
    }

    /// It asks only for a chunk that it times, no error event, and a body that was not broken off.
    pub fn completes(&self, ending: &Result<Outcome, Fault>) -> bool {
        !self.timed_us.is_empty()
            && match ending {
                Ok(outcome) => *outcome == Outcome::Ok,
                Err(Fault { kind: FaultKind::Truncated, .. }) => self.has_whole_body && !self.needs_end,
                Err(fault) => fault.kind == FaultKind::Empty,
            }
    }

    /// Absent where it agrees with the concluded `record`.
    pub fn view(&self, record: &Record, completed: bool) -> Option<Box<VllmView>> {
        if !(self.is_reading && record.streamed) {
            return None;
        }
        let mut view = VllmView {
            completed: Some(completed).filter(|completed| *completed != record.is_ok()),
            output_tokens: self
                .output_tokens
                .filter(|tokens| *tokens > 0 && Some(*tokens) != record.output_tokens),
            ..VllmView::default()
        };
        for chunk in self.timed_us.iter().merge_join_by(&record.chunks_us, Ord::cmp) {
            match chunk {
                EitherOrBoth::Left(at) => view.also_timed_us.push(*at),
                EitherOrBoth::Right(at) => view.untimed_us.push(*at),
                EitherOrBoth::Both(..) => {}
            }
        }
        (view != VllmView::default()).then(|| Box::new(view))
    }
}

//! Carries the driver's events to the thread that observes them.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::answer_check;
use super::constraints::Constraints;
use super::endpoint::Endpoint;
use super::protocol::{AT_LIMIT, Reply};
use crate::data::answer::SavedText;
use crate::data::event::{Entry, Event};
use crate::data::record::{Fault, Phase};
use crate::data::secrets;
use crate::data::units::Micros;

/// Replies that come faster than they can be checked would hold up saving and signals for ever longer. Those of a
/// batch that are left after this time are not judged.
const LONGEST_JUDGING: Duration = Duration::from_millis(500);

pub struct Finished {
    pub reply: Reply,
    /// Kept only where the tokenizer has to count it, or it is to be saved.
    pub prompt: Option<String>,
    pub constraints: Option<Arc<Constraints>>,
}

impl Finished {
    /// Leaves the prompt only if the tokenizer has to count it.
    fn read_text(&mut self, endpoint: &Endpoint) {
        let reply = &mut self.reply;
        reply.record.flaw = answer_check::flaw(reply);
        let settle = if endpoint.saves_text { Fault::with_reply } else { Fault::without_reply };
        reply.record.error = reply.record.error.take().map(settle);
        reply.record.text = self.prompt.as_ref().filter(|_| endpoint.saves_text).map(|prompt| {
            let [prompt, answer, reasoning] =
                [prompt, &reply.text, &reply.reasoning].map(|text| secrets::redact(text));
            Box::new(SavedText { prompt, answer, reasoning })
        });
        self.prompt.take_if(|_| reply.record.input_tokens.is_some() || !endpoint.counts_prompts_itself());
    }

    /// Holds a whole reply to the request's tools or schema.
    fn judge(&mut self) {
        let reply = &mut self.reply;
        let Some(constraints) = self.constraints.as_ref().filter(|_| reply.record.is_ok()) else { return };
        let verdict = constraints.judge(reply.said(), &reply.calls);
        let is_at_limit = reply.record.finish_reason.as_deref() == Some(AT_LIMIT);
        reply.record.valid = verdict.as_ref().map(Result::is_ok);
        reply.record.invalid = verdict.and_then(Result::err).map(|cause| {
            if is_at_limit { format!("{cause}, and --output-tokens cut the answer short") } else { cause }
        });
    }
}

/// A queue that is emptied on a timer, so that an event wakes no other thread.
#[derive(Clone, Default)]
pub struct EventSink(Arc<Mutex<Vec<Queued>>>);

enum Queued {
    Event(Event),
    /// It may still have to be judged and its tokens counted, which must not hold up the streams.
    Finished(Box<Finished>),
}

impl EventSink {
    pub fn started(&self, phase: Phase, at_us: Micros) {
        self.emit(Event::Sent { at_us, phase });
    }

    pub fn finished(&self, request: Finished) {
        self.push(Queued::Finished(Box::new(request)));
    }

    pub fn emit(&self, event: Event) {
        self.push(Queued::Event(event));
    }

    fn push(&self, queued: Queued) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(queued);
    }

    /// The events since the last call, in order.
    pub fn take(&self, step: usize, endpoint: &Endpoint) -> Vec<Entry> {
        let queued = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let mut judging = Duration::ZERO;
        let mut event = |queued| match queued {
            Queued::Event(event) => event,
            Queued::Finished(mut request) => {
                if request.constraints.is_some() && judging < LONGEST_JUDGING {
                    let began = Instant::now();
                    request.judge();
                    judging += began.elapsed();
                }
                request.read_text(endpoint);
                Event::Request(Box::new(endpoint.count_tokens(request.reply, request.prompt)))
            }
        };
        queued.into_iter().map(|queued| Entry { step, event: event(queued) }).collect()
    }
}

//! A step's workload and schedule as the server's model takes them: the same lengths and times that a run would have.

use crate::analysis::model::{Call, Session, Traffic};
use crate::data::plan::{Calibration, Load, Pattern, StepPlan};
use crate::data::shard::Shard;
use crate::data::units::Rate;
use crate::load::schedule::Schedule;
use crate::load::workload::{
    self, BYTES_A_TOKEN, CancelAt, Conversation, Datasets, History, Prompt, PromptBuilder, ShardCursor,
};

/// What a chat template puts around an answer and the next turn.
const TURN_TEMPLATE_TOKENS: u32 = 10;

/// What turns any step into traffic.
#[derive(Clone, Default)]
pub struct Source {
    pub datasets: Datasets,
    pub calibration: Calibration,
}

impl Source {
    /// For the first target of a run in progress.
    pub fn of(session: &crate::app::session::Session) -> Self {
        let calibration =
            session.run.plan().targets.first().map(|target| target.calibration).unwrap_or_default();
        Self { datasets: session.datasets.clone(), calibration }
    }

    pub fn traffic(&self, step: &StepPlan) -> Traffic<'static> {
        let Load { pattern, max_concurrency, duration, .. } = &step.load;
        Traffic {
            sessions: self.sessions(step),
            users: pattern.concurrency(),
            max_concurrency: *max_concurrency,
            deadline: duration.map(|duration| duration.0),
        }
    }

    /// The step's workload without end, at one session a second. Each `run` has other lengths and arrivals.
    pub fn at_unit_rate(&self, step: &StepPlan, run: u64) -> Box<dyn Iterator<Item = Session>> {
        /// Beyond the repeats that can be measured.
        const FIRST_REPEAT: u32 = 1 << 16;
        let load = Load { pattern: at_rate(&step.load.pattern, 1.0), ..Load::default() };
        self.sessions(&StepPlan { load, repeat: FIRST_REPEAT + run as u32, ..step.clone() })
    }

    fn sessions(&self, step: &StepPlan) -> Box<dyn Iterator<Item = Session>> {
        let builder = PromptBuilder {
            datasets: self.datasets.clone(),
            salts_are_common: true,
            cursor: ShardCursor::without_text(),
            ..PromptBuilder::default()
        };
        let mut conversations = workload::conversations(step, builder);
        let mut schedule =
            Schedule::new(step.load.pattern.clone(), Shard::default(), step.workload.seed, step.repeat);
        let mut budget =
            step.load.requests.map_or(usize::MAX, |requests| requests.try_into().unwrap_or(usize::MAX));
        let mut prefixes = step.workload.shared_prefix.map(|prefix| Prefixes {
            groups: prefix.groups.max(1).into(),
            unseen: prefix.groups.max(1).into(),
        });
        let template = self.calibration.overhead as u32;
        Box::new(std::iter::from_fn(move || {
            let conversation = conversations.next().filter(|_| budget > 0)?;
            let at = if schedule.is_full() { 0 } else { schedule.next_entry(conversation.at) };
            let mut calls = calls(&conversation, template);
            calls.truncate(budget);
            budget -= calls.len();
            if calls[0].shared_tokens > 0 && prefixes.as_mut().is_some_and(Prefixes::next_is_new) {
                calls[0].shared_tokens = 0;
            }
            (!schedule.has_ended()).then_some(Session { at, calls })
        }))
    }
}

/// The same spacing of arrivals at another rate. Anything but a rate becomes Poisson arrivals.
pub fn at_rate(pattern: &Pattern, per_second: f64) -> Pattern {
    let burstiness = if let Pattern::Rate { burstiness, .. } = pattern { *burstiness } else { Some(1.0) };
    Pattern::Rate { rate: Rate::each_second(per_second), burstiness }
}

/// The first prompt with each shared prefix has to compute it.
struct Prefixes {
    groups: f64,
    /// On average, after the prompts so far.
    unseen: f64,
}

impl Prefixes {
    fn next_is_new(&mut self) -> bool {
        let before = self.unseen.round();
        self.unseen *= 1.0 - 1.0 / self.groups;
        self.unseen.round() < before
    }
}

fn calls(conversation: &Conversation, template: u32) -> Vec<Call> {
    let text_tokens = |prompt: &Prompt| {
        prompt.messages.iter().map(|message| message.text().len()).sum::<usize>().div_ceil(BYTES_A_TOKEN)
            as u32
    };
    let whole =
        |prompt: &Prompt| prompt.input_tokens.unwrap_or_else(|| text_tokens(prompt).saturating_add(template));
    let opening = &conversation.opening;
    // What a text shares is stated generously.
    let shared =
        if opening.input_tokens.is_some() { opening.shared_tokens } else { opening.shared_tokens / 4 * 3 };
    let mut calls = vec![call(opening, whole(opening), shared)];
    for (turn, before) in conversation.follow_ups.iter().zip(0_u32..) {
        let after = turn.after.clone().unwrap_or_else(|| vec![before]);
        let last = &calls
            [after.iter().copied().filter(|earlier| *earlier <= before).max().unwrap_or(before) as usize];
        let added = turn
            .added_tokens
            .unwrap_or_else(|| text_tokens(&turn.prompt))
            .saturating_add(TURN_TEMPLATE_TOKENS);
        let answered = last.input_tokens.saturating_add(last.output_tokens);
        let (input, shared) = match turn.history {
            History::Live => (answered.saturating_add(added), answered),
            History::Recorded => (last.input_tokens.saturating_add(added), last.input_tokens),
            History::Included => (whole(&turn.prompt), turn.prompt.shared_tokens),
        };
        calls.push(Call {
            after,
            pause: turn.think_time,
            not_before: turn.not_before,
            shares_own_history: true,
            ..call(&turn.prompt, input, shared)
        });
    }
    calls
}

fn call(prompt: &Prompt, input_tokens: u32, shared_tokens: u32) -> Call {
    let (hang_up_after, output_tokens) = match prompt.cancel {
        Some(CancelAt::Time(wait)) => (Some(wait), prompt.output_tokens),
        Some(CancelAt::Chunk(tokens)) => (None, tokens),
        None => (prompt.hang_up_after, prompt.output_tokens),
    };
    Call {
        shared_tokens: shared_tokens.min(input_tokens),
        hang_up_after,
        ..Call::new(input_tokens, output_tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::planner::DraftPlan;

    fn sessions(flags: &str) -> Vec<Session> {
        let mut draft = DraftPlan::from_line(flags);
        draft.fill_defaults(&[]);
        Source::default().traffic(&draft.steps[0]).sessions.collect()
    }

    #[test]
    fn a_conversation_grows_by_its_answers_and_ends_with_the_budget() {
        let sessions = sessions("--turns 3 --input-tokens 100 --output-tokens 20 --requests 4");
        let lengths: Vec<_> = sessions
            .iter()
            .flat_map(|session| &session.calls)
            .map(|call| (call.input_tokens, call.shared_tokens))
            .collect();
        assert_eq!(lengths, [(100, 0), (230, 120), (360, 250), (100, 0)]);
    }

    #[test]
    fn each_shared_prefix_is_computed_once() {
        let sessions = sessions("--shared-prefix 100 --prefix-groups 5 --requests 200");
        assert_eq!(sessions.iter().filter(|session| session.calls[0].shared_tokens == 0).count(), 5);
    }
}

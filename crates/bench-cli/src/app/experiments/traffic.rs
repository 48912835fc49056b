//! A step's workload and schedule as the server's model takes them: the same lengths and times that a run would have.

use crate::analysis::model::{Call, PrefixTree, Segment, Session, Traffic};
use crate::data::plan::{Calibration, Load, Pattern, StepPlan};
use crate::data::shard::Shard;
use crate::data::units::Rate;
use crate::load::message::Message;
use crate::load::schedule::Schedule;
use crate::load::workload::{
    self, BYTES_A_TOKEN, CancelAt, Conversation, Datasets, History, Prompt, PromptBuilder, ShardCursor,
};

/// What a chat template puts around an answer and the next turn.
const TURN_TEMPLATE_TOKENS: u32 = 10;

/// A text's prefixes are told apart to so many tokens.
const TEXT_BLOCK_TOKENS: usize = 32;

/// What turns any step into traffic.
#[derive(Clone, Default)]
pub struct Source {
    pub datasets: Datasets,
    pub calibration: Calibration,
    /// What a request's images and sound add to its prompt.
    pub media_tokens: u32,
}

impl Source {
    /// For the first target of a run in progress.
    pub fn of(session: &crate::app::session::Session) -> Self {
        let calibration =
            session.run.plan().targets.first().map(|target| target.calibration).unwrap_or_default();
        Self { datasets: session.datasets.clone(), calibration, media_tokens: 0 }
    }

    pub fn traffic(&self, step: &StepPlan) -> Traffic<'static> {
        let Load { pattern, max_concurrency, duration, .. } = &step.load;
        Traffic {
            users: pattern.concurrency(),
            max_concurrency: *max_concurrency,
            deadline: duration.map(|duration| duration.0),
            extras: step.workload.extras(),
            ..Traffic::open(self.sessions(step))
        }
    }

    /// The step's workload without end, at one session a second. Each `run` has other lengths and arrivals.
    pub fn at_unit_rate(&self, step: &StepPlan, run: u64) -> Traffic<'static> {
        /// Beyond the repeats that can be measured.
        const FIRST_REPEAT: u32 = 1 << 16;
        let load = Load { pattern: at_rate(&step.load.pattern, 1.0), ..Load::default() };
        self.traffic(&StepPlan { load, repeat: FIRST_REPEAT + run as u32, ..step.clone() })
    }

    fn sessions(&self, step: &StepPlan) -> impl Iterator<Item = Session> + use<> {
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
        let (workload, media_tokens) = (step.workload.clone(), self.media_tokens);
        let mut writer =
            CallWriter { tree: PrefixTree::default(), template: self.calibration.overhead as u32, media: 0 };
        std::iter::from_fn(move || {
            let conversation = conversations.next().filter(|_| budget > 0)?;
            let at = if schedule.is_full() { 0 } else { schedule.next_entry(conversation.at) };
            let has_media = workload.of_class(conversation.opening.class.as_deref()).extras().has_media;
            writer.media = if has_media { media_tokens } else { 0 };
            let mut calls = writer.calls(&conversation);
            calls.truncate(budget);
            budget -= calls.len();
            (!schedule.has_ended()).then(|| Session { at, calls: calls.into() })
        })
    }
}

/// The same spacing of arrivals at another rate. Anything but a rate becomes Poisson arrivals.
pub fn at_rate(pattern: &Pattern, per_second: f64) -> Pattern {
    let burstiness = if let Pattern::Rate { burstiness, .. } = pattern { *burstiness } else { Some(1.0) };
    Pattern::Rate { rate: Rate::each_second(per_second), burstiness }
}

struct CallWriter {
    tree: PrefixTree,
    /// What the chat template, and what media, add to a prompt.
    template: u32,
    media: u32,
}

impl CallWriter {
    fn calls(&mut self, conversation: &Conversation) -> Vec<Call> {
        let mut calls = vec![self.whole(&conversation.opening)];
        for (turn, before) in conversation.follow_ups.iter().zip(0_u32..) {
            let after = turn.after.clone().unwrap_or_else(|| vec![before]);
            let last = &calls
                [after.iter().copied().filter(|earlier| *earlier <= before).max().unwrap_or(before) as usize];
            let added = turn.added_tokens.unwrap_or_else(|| text_tokens(&turn.prompt));
            let going_on = |shared: u32| Call {
                shared_tokens: shared,
                prefix: last.prefix.clone(),
                history: last.history,
                ..call(
                    &turn.prompt,
                    shared.saturating_add(added).saturating_add(TURN_TEMPLATE_TOKENS + self.media),
                )
            };
            let own = match turn.history {
                History::Live => going_on(last.input_tokens.saturating_add(last.output_tokens)),
                History::Recorded => going_on(last.input_tokens),
                History::Included => self.whole(&turn.prompt),
            };
            calls.push(Call { after, pause: turn.think_time, not_before: turn.not_before, ..own });
        }
        calls
    }

    /// A prompt that builds on no answer.
    fn whole(&mut self, prompt: &Prompt) -> Call {
        let text = prompt.input_tokens.unwrap_or_else(|| text_tokens(prompt).saturating_add(self.template));
        let (prefix, shared_tokens) = match (&prompt.unwritten, prompt.prefix_group) {
            (Some(blocks), _) => self.tree.add(blocks.salt, blocks.ids.iter(), blocks.block_tokens, text),
            _ if prompt.input_tokens.is_none() => {
                let joined = Message::joined(&prompt.messages);
                let blocks = joined.as_bytes().chunks_exact(TEXT_BLOCK_TOKENS * BYTES_A_TOKEN);
                self.tree.add(0, blocks, TEXT_BLOCK_TOKENS as f64, text)
            }
            // Without a group, what all prompts share is their tools.
            (None, group) => {
                // The template is cached with it, but for what closes a turn and opens the answer.
                let head = self.template.saturating_sub(TURN_TEMPLATE_TOKENS / 2);
                let (strand, shared) = (group.unwrap_or(u32::MAX).into(), prompt.shared_tokens.min(text));
                let prefix = Segment { strand, tokens: shared.saturating_add(head).min(text) };
                ((shared > 0).then_some(prefix).into_iter().collect(), shared)
            }
        };
        let history = prompt.is_continued.then(|| self.tree.new_strand());
        Call { shared_tokens, prefix, history, ..call(prompt, text.saturating_add(self.media)) }
    }
}

fn text_tokens(prompt: &Prompt) -> u32 {
    prompt.messages.iter().map(|message| message.text().len()).sum::<usize>().div_ceil(BYTES_A_TOKEN) as u32
}

fn call(prompt: &Prompt, input_tokens: u32) -> Call {
    let (hang_up_after, output_tokens) = match prompt.cancel {
        Some(CancelAt::Time(wait)) => (Some(wait), prompt.output_tokens),
        Some(CancelAt::Chunk(tokens)) => (None, tokens),
        None => (prompt.hang_up_after, prompt.output_tokens),
    };
    Call { class: prompt.class.clone(), hang_up_after, ..Call::new(input_tokens, output_tokens) }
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
            .flat_map(|session| session.calls.iter())
            .map(|call| (call.input_tokens, call.shared_tokens))
            .collect();
        assert_eq!(lengths, [(100, 0), (230, 120), (360, 250), (100, 0)]);
    }

    #[test]
    fn the_template_is_cached_with_the_prefix_that_it_stands_before() {
        let mut draft = DraftPlan::from_line("--input-tokens 900 --shared-prefix 500 --requests 1");
        draft.fill_defaults(&[]);
        let mut source = Source::default();
        source.calibration.overhead = 30.0;
        let session = source.traffic(&draft.steps[0]).sessions.next().unwrap();
        assert_eq!((session.calls[0].shared_tokens, session.calls[0].prefix[0].tokens), (500, 525));
    }

    #[test]
    fn each_shared_prefix_is_one_strand_and_each_session_has_another() {
        use itertools::Itertools;
        let sessions = sessions("--shared-prefix 100 --prefix-groups 5 --turns 2 --requests 200");
        let calls = || sessions.iter().flat_map(|session| session.calls.iter());
        assert_eq!(calls().map(|call| call.prefix[0].strand).unique().count(), 5);
        assert_eq!(calls().map(|call| call.history.unwrap()).unique().count(), 100);
    }
}

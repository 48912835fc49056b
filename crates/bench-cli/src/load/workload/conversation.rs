//! A conversation as it is planned, in no protocol's terms.

use std::sync::Arc;

use super::blocks::Blocks;
use crate::data::api::Task;
use crate::data::class::ClassName;
use crate::data::record::Record;
use crate::data::units::{Micros, SECOND};
use crate::load::constraints::Constraints;
use crate::load::media;
use crate::load::message::{Message, Role};

/// A search query is short. A reranker reads it once with each document.
pub const QUERY_WORDS: usize = 8;

pub type Conversations = Box<dyn Iterator<Item = Conversation> + Send>;

/// Its requests are numbered from the opening, which is 0.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// When a trace or a script starts it.
    pub at: Micros,
    pub opening: Prompt,
    pub follow_ups: Vec<Turn>,
    /// Another shard sends it. It only keeps its place in the count, and has no text.
    pub is_foreign: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prompt {
    pub task: Task,
    /// To embed, each is an input. To rerank, the first is the query and the others are documents.
    pub messages: Vec<Message>,
    /// Stands for the messages until `write` is called. An agent's prompts are too long to hold all at once.
    pub unwritten: Option<Blocks>,
    pub constraints: Option<Arc<Constraints>>,
    pub class: Option<ClassName>,
    /// Overrides the target's model.
    pub model: Option<String>,
    /// The length that the prompt was built to have.
    pub input_tokens: Option<u32>,
    /// 0 where the task takes no limit.
    pub output_tokens: u32,
    /// How much of its start repeats another prompt on purpose.
    pub shared_tokens: u32,
    /// Which of the workload's shared prefixes that is.
    pub prefix_group: Option<u32>,
    /// Of the last answer, which a chat template may keep or drop.
    pub resent_reasoning: Option<ResentReasoning>,
    /// The length of the shared prefix that was written into its first message, or 0.
    pub prefix_bytes: usize,
    /// A later turn adds to it.
    pub is_continued: bool,
    /// An experiment's hang-up.
    pub hang_up_after: Option<Micros>,
    /// A user's.
    pub cancel: Option<CancelAt>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ResentReasoning {
    pub tokens: u32,
    /// About how long the prompt is without it.
    pub prompt_tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CancelAt {
    /// From the planned start.
    Time(Micros),
    Chunk(u32),
}

/// A request after the opening.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    /// The earlier requests that must have ended. Absent means the one before it.
    pub after: Option<Vec<u32>>,
    /// Counted from the end of the last of those, or without any from the conversation's start.
    pub think_time: Micros,
    /// The soonest that it is sent, counted from the conversation's planned start.
    pub not_before: Micros,
    pub prompt: Prompt,
    pub history: History,
    /// The length of a made-up turn's own text.
    pub added_tokens: Option<u32>,
}

/// What stands before a turn's own messages.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum History {
    /// The last prompt and the server's answer to it.
    #[default]
    Live,
    /// The last prompt. The turn begins with the answer that was recorded, whose tool calls it answers.
    Recorded,
    /// Nothing: the turn is the whole prompt.
    Included,
}

impl Conversation {
    /// Tells each prompt whether a later turn adds to it, and each such turn the prefix that it begins with.
    pub(super) fn link_turns(&mut self) {
        let mut is_continued = vec![false; self.follow_ups.len() + 1];
        for (turn, before) in self.follow_ups.iter_mut().zip(0..) {
            if turn.history != History::Included {
                turn.prompt.prefix_bytes = self.opening.prefix_bytes;
                for earlier in
                    turn.after.as_deref().unwrap_or(&[before]).iter().filter(|earlier| **earlier <= before)
                {
                    is_continued[*earlier as usize] = true;
                }
            }
        }
        self.prompts_mut()
            .zip(is_continued)
            .for_each(|(prompt, is_continued)| prompt.is_continued = is_continued);
    }

    pub fn prompts_mut(&mut self) -> impl Iterator<Item = &mut Prompt> {
        std::iter::once(&mut self.opening).chain(self.follow_ups.iter_mut().map(|turn| &mut turn.prompt))
    }

    /// Roughly, in bytes of memory.
    pub fn size(&self) -> usize {
        self.opening.size() + self.follow_ups.iter().map(|turn| turn.prompt.size()).sum::<usize>()
    }
}

impl Prompt {
    /// The least request of its task, for the preflight.
    pub fn probe(task: Task, text: &str, output_tokens: u32) -> Self {
        let messages = match task {
            Task::Generate | Task::Embed => vec![Message::user(text)],
            Task::Rerank => vec![Message::user(" the".repeat(QUERY_WORDS)), Message::user(text)],
            Task::Transcribe => vec![Message { role: Role::User, parts: vec![media::sound(SECOND).into()] }],
        };
        Self {
            task,
            messages,
            output_tokens: if task.generates() { output_tokens } else { 0 },
            ..Self::default()
        }
    }

    pub fn write(&mut self) {
        if let Some(blocks) = self.unwritten.take() {
            self.messages = vec![Message::user(blocks.write())];
        }
    }

    /// All that the model reads.
    pub fn text(&self) -> String {
        match (self.task, &self.messages[..]) {
            (Task::Rerank, [query, documents @ ..]) => {
                documents.iter().flat_map(|document| [query.text(), document.text()]).collect()
            }
            (Task::Embed, inputs) => inputs.iter().map(Message::text).collect(),
            (_, messages) => Message::joined(messages),
        }
    }

    /// Roughly, in bytes of memory.
    pub fn size(&self) -> usize {
        self.messages.iter().map(Message::size).chain(self.unwritten.as_ref().map(Blocks::size)).sum()
    }

    /// What it repeats, once the server's count of it shows whether the reasoning was kept.
    pub fn shared_tokens_of(&self, counted: Option<u32>) -> u32 {
        let was_kept = |reasoning: &ResentReasoning| {
            counted > Some(reasoning.prompt_tokens.saturating_add(reasoning.tokens / 2))
        };
        let kept = self.resent_reasoning.filter(was_kept).map_or(0, |reasoning| reasoning.tokens);
        self.shared_tokens.saturating_add(kept)
    }

    /// `None` if the model reads more than the messages' text.
    fn text_bytes(&self) -> Option<u32> {
        let has_media = self.messages.iter().any(|message| message.media().next().is_some());
        let bytes = self.messages.iter().map(|message| message.text().len());
        let bytes = match (self.task, &self.messages[..]) {
            _ if has_media || self.constraints.is_some() || self.resent_reasoning.is_some() => return None,
            (Task::Rerank, [query, documents @ ..]) => {
                bytes.skip(1).sum::<usize>() + query.text().len() * documents.len()
            }
            _ => bytes.sum(),
        };
        bytes.try_into().ok()
    }

    /// The part of a record that is known before sending.
    pub fn record(&self, streamed: bool) -> Record {
        let inputs = self.messages.len().saturating_sub(usize::from(self.task == Task::Rerank));
        let sounds = self.messages.iter().flat_map(Message::media).filter_map(|media| media.duration);
        Record {
            class: self.class.clone(),
            model: self.model.clone(),
            streamed,
            asked_input_tokens: self.input_tokens,
            asked_output_tokens: self.output_tokens,
            shared_tokens: self.shared_tokens,
            prefix_group: self.prefix_group,
            prompt_bytes: self.text_bytes(),
            inputs: self.task.takes_batches().then_some(inputs as u32),
            audio_us: sounds.reduce(Micros::saturating_add),
            tool_calls: self
                .constraints
                .as_ref()
                .and_then(|constraints| constraints.tools.as_ref())
                .map(|_| 0),
            ..Record::default()
        }
    }
}

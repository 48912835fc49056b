//! Prompts of random words, at the lengths asked for.

use rand::Rng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::builder::PromptBuilder;
use super::conversation::{Conversation, Prompt, QUERY_WORDS, Turn};
use crate::data::api::Task;
use crate::data::plan::{Arrival, StepPlan, Workload};
use crate::data::units::Lengths;
use crate::load::media::{self, Pictures};
use crate::load::message::{Message, Part, Role};
use crate::load::schedule::{Draw, seeded};

pub struct Synthetic {
    workload: Workload,
    builder: PromptBuilder,
    rng: ChaCha8Rng,
    /// The prefixes that are still to have their prompt in this round, where all get as many.
    unused_prefixes: Vec<u32>,
    /// Made on first use, which is not on the main thread.
    pictures: Option<Pictures>,
}

impl Synthetic {
    pub fn new(step: &StepPlan, builder: PromptBuilder) -> Self {
        Self {
            workload: step.workload.clone(),
            builder,
            unused_prefixes: Vec::new(),
            pictures: None,
            rng: seeded(step.workload.seed, step.repeat, Draw::Lengths),
        }
    }

    fn lengths(&mut self) -> (u32, u32) {
        let mut draw = |lengths: Option<Lengths>| lengths.map_or(1, |lengths| lengths.draw(&mut self.rng));
        (draw(self.workload.input_tokens), draw(self.workload.output_tokens))
    }

    pub fn scripted(&mut self, arrival: Arrival) -> Conversation {
        let hang_up_after = arrival.hang_up_after.map(|wait| wait.0);
        let opening = Prompt { hang_up_after, ..self.opening((arrival.input_tokens, arrival.output_tokens)) };
        Conversation { at: arrival.at.0, opening, ..Conversation::default() }
    }

    fn opening(&mut self, (input_tokens, output_tokens): (u32, u32)) -> Prompt {
        let calibration = self.builder.calibration;
        let (mut text, mut words, mut shared_tokens) =
            (String::new(), calibration.words_for_prompt(input_tokens), 0);
        let mut prefix_group = None;
        if let Some(prefix) =
            self.workload.shared_prefix.filter(|prefix| self.rng.random::<f64>() < prefix.share)
        {
            // One word is the request's own, unless the prefix is the whole of every prompt.
            let is_whole = self.workload.input_tokens == Some(Lengths::Fixed(prefix.tokens));
            let shared_words = calibration.words_in(prefix.tokens.into()).min(words - usize::from(!is_whole));
            let group = *prefix_group.insert(self.prefix_group(prefix.groups.max(1)));
            self.builder.append_shared(&mut text, group.into(), shared_words);
            (words, shared_tokens) = (words - shared_words, prefix.tokens.min(input_tokens));
        }
        let prefix_bytes = text.len();
        self.builder.append_fresh(&mut text, words);
        Prompt {
            prefix_bytes,
            prefix_group,
            messages: vec![Message::user(text)],
            input_tokens: Some(input_tokens),
            output_tokens,
            shared_tokens,
            ..Prompt::default()
        }
    }

    fn prefix_group(&mut self, groups: u32) -> u32 {
        if self.workload.even_prefixes && self.unused_prefixes.is_empty() {
            self.unused_prefixes.extend(0..groups);
            self.unused_prefixes.shuffle(&mut self.rng);
        }
        self.unused_prefixes.pop().unwrap_or_else(|| self.rng.random_range(0..groups))
    }

    /// Without `--turn-tokens`, as long as an opening without its shared prefix.
    fn follow_up(&mut self) -> Turn {
        let (input_tokens, output_tokens) = self.lengths();
        let own_tokens = match self.workload.turn_tokens {
            Some(lengths) => lengths.draw(&mut self.rng),
            None => {
                input_tokens.saturating_sub(self.workload.shared_prefix.map_or(0, |prefix| prefix.tokens))
            }
        };
        let mut text = String::new();
        self.builder.append_fresh(&mut text, self.builder.calibration.words_in(own_tokens.into()).max(1));
        let media = self.media();
        // It is the result of the answer's first tool call, and without one the user says it.
        let mut message = if media.is_empty() { Message::tool_result("", text) } else { Message::user(text) };
        message.parts.extend(media);
        Turn {
            prompt: Prompt { messages: vec![message], output_tokens, ..Prompt::default() },
            added_tokens: Some(own_tokens),
            ..Turn::default()
        }
    }

    /// They follow the text, so that a shared prefix stays one.
    fn media(&mut self) -> Vec<Part> {
        let mut parts = Vec::new();
        if self.builder.cursor.is_foreign {
            return parts;
        }
        if let Some(images) = self.workload.images {
            let pictures = self.pictures.get_or_insert_with(|| Pictures::new(images.width, images.height));
            parts.extend((0..images.count).map(|_| pictures.next().into()));
        }
        parts.extend(self.workload.audio.map(|length| media::sound(length.0).into()));
        parts
    }

    fn first_prompt(&mut self) -> Prompt {
        let lengths = self.lengths();
        let mut prompt = self.opening(lengths);
        match self.workload.task {
            Task::Generate => prompt.messages[0].parts.extend(self.media()),
            Task::Embed | Task::Rerank => self.fill_batch(&mut prompt),
            Task::Transcribe => {
                prompt = Prompt {
                    messages: vec![Message { role: Role::User, parts: self.media() }],
                    ..Prompt::default()
                }
            }
        }
        prompt
    }

    /// Each input has a length of its own.
    fn fill_batch(&mut self, prompt: &mut Prompt) {
        for _ in 1..self.workload.batch.unwrap_or(1) {
            let lengths = self.lengths();
            let input = self.opening(lengths);
            prompt.messages.extend(input.messages);
            prompt.shared_tokens = prompt.shared_tokens.saturating_add(input.shared_tokens);
            prompt.input_tokens = prompt.input_tokens.map(|tokens| tokens.saturating_add(lengths.0));
        }
        if self.workload.task == Task::Rerank {
            let mut query = String::new();
            self.builder.append_fresh(&mut query, QUERY_WORDS);
            prompt.messages.insert(0, Message::user(query));
        }
    }
}

impl Iterator for Synthetic {
    type Item = Conversation;

    fn next(&mut self) -> Option<Conversation> {
        let is_foreign = self.builder.cursor.advance();
        let opening = self.first_prompt();
        let follow_ups = (1..self.workload.turns.unwrap_or(1)).map(|_| self.follow_up()).collect();
        Some(Conversation { at: 0, opening, follow_ups, is_foreign })
    }
}

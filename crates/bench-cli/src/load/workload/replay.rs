//! Turns a file's rows into conversations.

use std::collections::HashSet;
use std::sync::Arc;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::builder::PromptBuilder;
use super::conversation::{Conversation, DEFAULT_OUTPUT_TOKENS, Prompt, Turn};
use super::file::{Input, Output, Row, RowTurn, stable_hash};
use crate::data::plan::{Pattern, StepPlan, Workload};
use crate::data::units::Lengths;
use crate::load::message::{Message, Role};
use crate::load::schedule::{Draw, seeded};

/// Mooncake's block size, for rows whose own cannot be worked out.
const BLOCK_TOKENS: u32 = 512;
/// English text under common tokenizers.
const BYTES_A_TOKEN: usize = 4;
/// Enough to keep a cache from knowing a row that is sent again.
const SALT_WORDS: usize = 3;

pub struct Replay {
    rows: Arc<[Row]>,
    /// For each row, the bytes at its start that another row has too.
    shared_bytes: Vec<usize>,
    workload: Workload,
    /// A trace ends with its file; a dataset starts over.
    cycles: bool,
    builder: PromptBuilder,
    rng: ChaCha8Rng,
    passes: ChaCha8Rng,
    place: usize,
    /// Put in front of every row of this pass through the file, so that rows still share what they shared.
    salt: String,
    seen_blocks: HashSet<u64>,
}

impl Replay {
    pub fn new(rows: Arc<[Row]>, step: &StepPlan, builder: PromptBuilder) -> Self {
        let mut replay = Self {
            shared_bytes: shared_bytes(&rows),
            rows,
            workload: step.workload.clone(),
            cycles: !matches!(step.load.pattern, Pattern::Trace { .. }),
            rng: seeded(step.workload.seed, step.repeat, Draw::Lengths),
            passes: ChaCha8Rng::seed_from_u64(builder.pass_seed),
            place: 0,
            salt: String::new(),
            seen_blocks: HashSet::new(),
            builder,
        };
        if replay.builder.file_was_sent {
            replay.begin_another_pass();
        }
        replay
    }

    fn begin_another_pass(&mut self) {
        self.place = 0;
        if !self.workload.verbatim {
            self.salt.clear();
            self.builder.words.append(&mut self.salt, SALT_WORDS, &mut self.passes);
            self.salt = format!("{} ", self.salt.trim_start());
            self.builder.salt = self.passes.random();
            self.seen_blocks.clear();
        }
    }

    fn output_tokens(&mut self, output: &Output) -> u32 {
        match (self.workload.output_tokens, output) {
            (Some(lengths), _) => lengths.draw(&mut self.rng),
            (None, Output::Tokens(tokens)) => *tokens,
            (None, Output::Like(answer)) => {
                let tokenizer = self.builder.tokenizer.as_ref().filter(|_| !self.builder.cursor.is_foreign);
                let counted = tokenizer.and_then(|tokenizer| tokenizer.count(answer));
                counted.unwrap_or(answer.len().div_ceil(BYTES_A_TOKEN) as u32).clamp(1, Lengths::LONGEST)
            }
            (None, Output::Unknown) => DEFAULT_OUTPUT_TOKENS,
        }
    }

    fn prompt(&mut self, turn: &RowTurn, session: Option<&str>) -> Prompt {
        let output_tokens = self.output_tokens(&turn.output);
        match &turn.input {
            Input::Messages(messages) => {
                Prompt { messages: messages.clone(), output_tokens, ..Prompt::default() }
            }
            Input::Length { tokens, blocks } => {
                // Without ids, a session's turns still begin alike.
                let implied = session.filter(|_| blocks.is_empty()).map(|session| {
                    (0..tokens.div_ceil(BLOCK_TOKENS))
                        .map(|block| stable_hash(session).wrapping_add(block.into()))
                        .collect::<Vec<_>>()
                });
                Prompt { output_tokens, ..self.prompt_of_blocks(*tokens, implied.as_ref().unwrap_or(blocks)) }
            }
        }
    }

    fn prompt_of_blocks(&mut self, tokens: u32, blocks: &[u64]) -> Prompt {
        let fits = |size: &u32| tokens.div_ceil(*size) as usize == blocks.len();
        let block_tokens =
            [BLOCK_TOKENS, 16, 32, 64, 128, 256, 1024].into_iter().find(fits).unwrap_or(BLOCK_TOKENS);
        let calibration = self.builder.calibration;
        let (mut text, mut words) = (String::new(), calibration.words_for_prompt(tokens));
        for id in blocks {
            let block_words = calibration.words_in(block_tokens.into()).min(words);
            self.builder.append_shared(&mut text, *id, block_words);
            words -= block_words;
        }
        self.builder.append_fresh(&mut text, words);
        let known = blocks.iter().take_while(|id| self.seen_blocks.contains(id)).count() as u32;
        if self.builder.salts_are_common || !self.builder.cursor.is_foreign {
            self.seen_blocks.extend(blocks);
        }
        let shared_tokens = known.saturating_mul(block_tokens).min(tokens);
        Prompt {
            messages: vec![Message::user(text)],
            input_tokens: Some(tokens),
            shared_tokens,
            ..Prompt::default()
        }
    }
}

impl Iterator for Replay {
    type Item = Conversation;

    fn next(&mut self) -> Option<Conversation> {
        if self.place == self.rows.len() && self.cycles {
            self.begin_another_pass();
        }
        let (rows, place) = (self.rows.clone(), self.place);
        let row = rows.get(place)?;
        self.place += 1;
        let is_foreign = self.builder.cursor.advance();
        let mut turns = row.turns.iter().take(self.workload.turns.map_or(usize::MAX, |turns| turns as usize));
        let mut opening = self.prompt(turns.next()?, row.session.as_deref());
        if opening.input_tokens.is_none() {
            // On the generous side, since it only excuses cache hits.
            opening.shared_tokens =
                ((self.shared_bytes[place] + self.salt.len()) / (BYTES_A_TOKEN - 1)) as u32;
            if let Some(first) = opening.messages.iter_mut().find(|message| message.role == Role::User) {
                first.content.insert_str(0, &self.salt);
            }
        }
        let follow_up = |turn: &RowTurn| Turn {
            think_time: turn.delay,
            prompt: self.prompt(turn, row.session.as_deref()),
        };
        let at =
            row.at.zip(rows[0].at).map_or(0, |(at, first)| at.saturating_sub(first).max(0).cast_unsigned());
        Some(Conversation { at, opening, follow_ups: turns.map(follow_up).collect(), is_foreign })
    }
}

/// In sorted order, the row that shares most with another is its neighbour.
fn shared_bytes(rows: &[Row]) -> Vec<usize> {
    let text = |place: usize| {
        let messages = match rows[place].turns.first().map(|turn| &turn.input) {
            Some(Input::Messages(messages)) => &messages[..],
            _ => &[],
        };
        messages.iter().flat_map(|message| message.content.bytes())
    };
    let mut order: Vec<usize> = (0..rows.len()).collect();
    order.sort_by(|a, b| text(*a).cmp(text(*b)));
    let mut shared = vec![0; rows.len()];
    for pair in order.windows(2) {
        let common = text(pair[0]).zip(text(pair[1])).take_while(|(a, b)| a == b).count();
        pair.iter().for_each(|place| shared[*place] = shared[*place].max(common));
    }
    shared
}

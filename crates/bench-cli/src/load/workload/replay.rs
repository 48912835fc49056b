//! Turns a file's rows into conversations.

use std::hash::{DefaultHasher, Hasher};
use std::io;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::builder::PromptBuilder;
use super::conversation::{BYTES_A_TOKEN, Conversation, DEFAULT_OUTPUT_TOKENS, Prompt, Turn};
use super::file::{Input, Output, Row, RowTurn, Rows, TraceCursor, stable_hash};
use super::recent::RecentBlocks;
use crate::data::plan::{Pattern, StepPlan, Workload};
use crate::data::units::{Lengths, Micros, Span};
use crate::load::message::{Message, Role};
use crate::load::schedule::{Draw, seeded};

/// Mooncake's block size, for rows whose own cannot be worked out.
const BLOCK_TOKENS: u32 = 512;
/// About the smallest block that a server caches.
const TEXT_BLOCK_BYTES: usize = 16 * BYTES_A_TOKEN;
/// Enough to keep a cache from knowing a row that is sent again.
const SALT_WORDS: usize = 3;

pub struct Replay {
    rows: Rows,
    /// Where a sample is read next.
    place: usize,
    /// Where a trace is read next.
    cursor: Option<TraceCursor>,
    /// For each row of a sample, the bytes at its start that another row has too.
    shared_bytes: Vec<usize>,
    workload: Workload,
    /// Present where the file's times are kept. The step then ends with the file; otherwise the file starts over.
    speed: Option<f64>,
    first_time: Option<i64>,
    builder: PromptBuilder,
    rng: ChaCha8Rng,
    passes: ChaCha8Rng,
    /// Put in front of every row of this pass through the file, so that rows still share what they shared.
    salt: String,
    seen_blocks: RecentBlocks,
}

impl Replay {
    pub fn new(rows: Rows, step: &StepPlan, builder: PromptBuilder) -> Self {
        let mut replay = Self {
            shared_bytes: if let Rows::Sample(rows) = &rows { shared_bytes(rows) } else { Vec::new() },
            rows,
            place: 0,
            cursor: None,
            workload: step.workload.clone(),
            speed: if let Pattern::Trace { speed } = step.load.pattern { Some(speed) } else { None },
            first_time: None,
            rng: seeded(step.workload.seed, step.repeat, Draw::Lengths),
            passes: ChaCha8Rng::seed_from_u64(builder.pass_seed),
            salt: String::new(),
            seen_blocks: RecentBlocks::default(),
            builder,
        };
        if replay.builder.file_was_sent {
            replay.begin_another_pass();
        }
        replay
    }

    fn begin_another_pass(&mut self) {
        (self.place, self.cursor) = (0, None);
        if !self.workload.verbatim {
            self.salt.clear();
            self.builder.words.append(&mut self.salt, SALT_WORDS, &mut self.passes);
            self.salt = format!("{} ", self.salt.trim_start());
            self.builder.salt = self.passes.random();
            self.seen_blocks = RecentBlocks::default();
        }
    }

    fn read_row(&mut self) -> io::Result<Option<Row>> {
        self.place += 1;
        match (&self.rows, &mut self.cursor) {
            (Rows::Sample(rows), _) => Ok(rows.get(self.place - 1).cloned()),
            (Rows::Trace(_), Some(cursor)) => cursor.next_row(),
            (Rows::Trace(trace), cursor) => cursor.insert(trace.cursor()?).next_row(),
        }
    }

    fn next_row(&mut self) -> Option<Row> {
        let mut row = self.read_row();
        if matches!(row, Ok(None)) && self.speed.is_none() {
            self.begin_another_pass();
            row = self.read_row();
        }
        row.inspect_err(|error| {
            log::info!("warning: the step ends early, since its trace cannot be read: {error}")
        })
        .ok()?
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
        let block_tokens = block_size(tokens, blocks.len());
        let calibration = self.builder.calibration;
        let (mut text, mut words) = (String::new(), calibration.words_for_prompt(tokens));
        for id in blocks {
            let block_words = calibration.words_in(block_tokens.into()).min(words);
            self.builder.append_shared(&mut text, *id, block_words);
            words -= block_words;
        }
        self.builder.append_fresh(&mut text, words);
        let known = self.seen_blocks.known_prefix(blocks) as u32;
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

    /// The bytes at the start of a text that other rows have too. Of a trace only the recent rows are known.
    fn shared_bytes(&mut self, messages: &[Message]) -> usize {
        if let Some(bytes) = self.shared_bytes.get(self.place - 1) {
            return *bytes;
        }
        let (text, mut hasher) = (Message::joined(messages), DefaultHasher::new());
        let id = |block: &[u8]| {
            hasher.write(block);
            hasher.finish()
        };
        let ids: Vec<u64> = text.as_bytes().chunks(TEXT_BLOCK_BYTES).map(id).collect();
        let known = self.seen_blocks.known_prefix(&ids);
        self.seen_blocks.extend(&ids);
        // The first block that differs may be shared in part.
        if known == 0 { 0 } else { text.len().min((known + 1) * TEXT_BLOCK_BYTES) }
    }

    fn add_salt(&self, prompt: &mut Prompt) {
        if let Some(first) = prompt.messages.iter_mut().find(|message| message.role == Role::User) {
            first.content.insert_str(0, &self.salt);
        }
    }

    fn follow_up(&mut self, row: &Row, before: &RowTurn, turn: &RowTurn) -> Turn {
        let mut prompt = self.prompt(turn, row.session.as_deref());
        let (earlier, messages) = (before.input.messages(), turn.input.messages());
        let repeats_history = turn.input.has_answer()
            || (!earlier.is_empty() && messages.len() > earlier.len() && messages.starts_with(earlier));
        if repeats_history {
            self.add_salt(&mut prompt);
        } else {
            // Rows of a session often each repeat its system prompt.
            let opening = row.turns[0].input.messages();
            prompt.messages.retain(|message| message.role != Role::System || !opening.contains(message));
        }
        let not_before =
            self.speed.map_or(0, |speed| (since(row.at, turn.at) as f64 / speed).round() as Micros);
        Turn {
            think_time: turn.delay,
            not_before: not_before.min(Span::LONGEST),
            is_whole: repeats_history || prompt.input_tokens.is_some(),
            prompt,
        }
    }
}

impl Iterator for Replay {
    type Item = Conversation;

    fn next(&mut self) -> Option<Conversation> {
        let row = self.next_row()?;
        let is_foreign = self.builder.cursor.advance();
        let mut opening = self.prompt(row.turns.first()?, row.session.as_deref());
        if opening.input_tokens.is_none() {
            // On the generous side, since it only excuses cache hits.
            let shared_bytes = self.shared_bytes(&opening.messages) + self.salt.len();
            opening.shared_tokens = (shared_bytes / (BYTES_A_TOKEN - 1)) as u32;
            self.add_salt(&mut opening);
        }
        let most = self.workload.turns.map_or(usize::MAX, |turns| (turns as usize).saturating_sub(1));
        let follow_ups =
            row.turns.windows(2).take(most).map(|pair| self.follow_up(&row, &pair[0], &pair[1])).collect();
        self.first_time = self.first_time.or(row.at);
        Some(Conversation { at: since(self.first_time, row.at), opening, follow_ups, is_foreign })
    }
}

fn since(start: Option<i64>, at: Option<i64>) -> Micros {
    start.zip(at).map_or(0, |(start, at)| at.saturating_sub(start).max(0).cast_unsigned())
}

/// The usual size at which `tokens` make so many blocks. Some traces give no id to a last, partial block.
fn block_size(tokens: u32, blocks: usize) -> u32 {
    let sizes = || [BLOCK_TOKENS, 16, 32, 64, 128, 256, 1024, 8].into_iter();
    (sizes().find(|size| tokens.div_ceil(*size) as usize == blocks))
        .or_else(|| sizes().find(|size| (tokens / size) as usize == blocks))
        .unwrap_or(BLOCK_TOKENS)
}

/// In sorted order, the row that shares most with another is its neighbour.
fn shared_bytes(rows: &[Row]) -> Vec<usize> {
    let text = |place: usize| {
        let messages = rows[place].turns.first().map_or(&[][..], |turn| turn.input.messages());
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

//! Turns a file's rows into conversations.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::blocks::Blocks;
use super::builder::PromptBuilder;
use super::conversation::{Conversation, History, Prompt, Turn};
use super::file::{Input, Output, Row, RowTurn, Rows, Sharing, TraceCursor, stable_hash};
use super::lengths::{BYTES_A_TOKEN, DEFAULT_OUTPUT_TOKENS};
use super::prefixes::{self, BLOCK_TOKENS, PREFIX_BLOCK_TOKENS, PrefixIds};
use super::recent::RecentBlocks;
use super::salt::{Salt, SaltedRows};
use crate::data::api::Task;
use crate::data::plan::{Pattern, StepPlan, Workload};
use crate::data::units::{Lengths, Micros, Span};
use crate::load::constraints::{Constraints, Tools};
use crate::load::media::MediaFolders;
use crate::load::message::{Message, Part, Role};
use crate::load::schedule::{Draw, seeded};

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
    /// The last row's time in the file, and in the replay.
    last_time: Option<(i64, Micros)>,
    media_folders: MediaFolders,
    builder: PromptBuilder,
    rng: ChaCha8Rng,
    passes: ChaCha8Rng,
    salt: Salt,
    seen_blocks: RecentBlocks,
}

impl Replay {
    pub fn new(rows: Rows, step: &StepPlan, builder: PromptBuilder) -> Self {
        let mut replay = Self {
            shared_bytes: if let Rows::Sample(rows) = &rows {
                prefixes::shared_bytes(rows)
            } else {
                Vec::new()
            },
            rows,
            place: 0,
            cursor: None,
            workload: step.workload.clone(),
            speed: if let Pattern::Trace { speed } = step.load.pattern { Some(speed) } else { None },
            last_time: None,
            media_folders: step
                .workload
                .dataset
                .as_ref()
                .and_then(|file| {
                    MediaFolders::of(Path::new(&file.path), file.sample.media_root.as_deref()).ok()
                })
                .unwrap_or_default(),
            rng: seeded(step.workload.seed, step.repeat, Draw::Lengths),
            passes: ChaCha8Rng::seed_from_u64(builder.pass_seed),
            salt: Salt::default(),
            seen_blocks: RecentBlocks::default(),
            builder,
        };
        replay.begin_pass(replay.builder.salted_rows);
        replay
    }

    fn begin_pass(&mut self, salted_rows: SaltedRows) {
        (self.place, self.cursor) = (0, None);
        if !self.workload.verbatim {
            self.salt = Salt::new(&self.builder.words, salted_rows, &mut self.passes);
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
            self.begin_pass(SaltedRows::All);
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
            (None, Output::Tokens(tokens)) => self.scaled(*tokens),
            (None, Output::Like(answer)) => {
                let tokenizer = self.builder.tokenizer.as_ref().filter(|_| !self.builder.cursor.is_foreign);
                let counted = tokenizer.and_then(|tokenizer| tokenizer.count(answer));
                counted.unwrap_or(answer.len().div_ceil(BYTES_A_TOKEN) as u32).clamp(1, Lengths::LONGEST)
            }
            (None, Output::Unknown) => DEFAULT_OUTPUT_TOKENS,
        }
    }

    fn scaled(&self, tokens: u32) -> u32 {
        let scaled = f64::from(tokens) * self.workload.scale_lengths.unwrap_or(1.0);
        (scaled.round() as u32).clamp(1, Lengths::LONGEST)
    }

    /// A recorded pause as it is replayed.
    fn pause(&self, recorded: Micros, speed: f64) -> Micros {
        ((recorded as f64 / speed).round() as Micros)
            .min(self.workload.max_wait.map_or(Span::LONGEST, |most| most.0))
    }

    fn prompt(&mut self, turn: &RowTurn, row: &Row, prefix_ids: &mut PrefixIds) -> Prompt {
        let output_tokens = self.output_tokens(&turn.output);
        let Input::Length { tokens, ref blocks, sharing } = turn.input else {
            return Prompt { messages: turn.input.messages().to_vec(), output_tokens, ..Prompt::default() };
        };
        let (ids, block_tokens) = match (sharing, row.session.as_deref().filter(|_| blocks.is_empty())) {
            (Some(Sharing::BlockTokens(size)), _) => (blocks.clone(), size),
            (Some(Sharing::Prefix(prefix)), _) if row.turns.len() == 1 => {
                (prefixes::common_ids(prefix.min(tokens)), PREFIX_BLOCK_TOKENS)
            }
            (Some(Sharing::Prefix(prefix)), _) => (prefix_ids.next(tokens, prefix), PREFIX_BLOCK_TOKENS),
            // Without ids, a session's turns still begin alike.
            (None, Some(session)) => {
                let ids = (0..tokens.div_ceil(BLOCK_TOKENS))
                    .map(|block| stable_hash(session).wrapping_add(block.into()));
                (ids.collect(), BLOCK_TOKENS)
            }
            (None, None) => (blocks.clone(), prefixes::block_size(tokens, blocks.len())),
        };
        Prompt { output_tokens, ..self.prompt_of_blocks(self.scaled(tokens), ids, block_tokens) }
    }

    fn prompt_of_blocks(&mut self, tokens: u32, ids: Vec<u64>, block_tokens: u32) -> Prompt {
        let block_tokens = f64::from(block_tokens) * self.workload.scale_lengths.unwrap_or(1.0);
        let known = self.seen_blocks.known_prefix(&ids);
        let PromptBuilder { ref words, calibration, salt, ref cursor, salts_are_common, .. } = self.builder;
        if salts_are_common || !cursor.is_foreign {
            self.seen_blocks.extend(&ids);
        }
        let blocks = Blocks { tokens, ids, block_tokens, salt, words: words.clone(), calibration };
        Prompt {
            unwritten: Some(blocks),
            input_tokens: Some(tokens),
            shared_tokens: ((known as f64 * block_tokens) as u32).min(tokens),
            ..Prompt::default()
        }
    }

    /// Words would be a hint to a model that transcribes, and its audio comes before them.
    fn salt_for(&self, row: &Row) -> Option<&Salt> {
        let turns = self.workload.turns.map_or(usize::MAX, |turns| turns as usize);
        Some(&self.salt).filter(|salt| self.workload.task != Task::Transcribe && salt.is_for(row, turns))
    }

    fn opening(&mut self, row: &Row, prefix_ids: &mut PrefixIds) -> Option<Prompt> {
        let mut opening = self.prompt(row.turns.first()?, row, prefix_ids);
        if !self.builder.cursor.is_foreign {
            opening.write();
        }
        if opening.input_tokens.is_none() {
            // Of a trace only the recent rows are known.
            let in_sample = self.shared_bytes.get(self.place - 1).copied();
            let shared =
                in_sample.unwrap_or_else(|| prefixes::known_bytes(&opening.messages, &mut self.seen_blocks));
            // On the generous side, since it only excuses cache hits.
            opening.shared_tokens = (shared / (BYTES_A_TOKEN - 1)) as u32;
            self.salt_for(row).inspect(|salt| salt.add_to_messages(&mut opening.messages));
        }
        Some(opening)
    }

    fn follow_ups(&mut self, row: &Row, prefix_ids: &mut PrefixIds) -> Vec<Turn> {
        let most = self.workload.turns.map_or(usize::MAX, |turns| (turns as usize).saturating_sub(1));
        let (mut turns, mut seen_text) = (Vec::new(), RecentBlocks::default());
        let (mut last_at, mut not_before) = (row.at, 0_u64);
        for ([before, turn], number) in row.turns.array_windows().take(most).zip(1..) {
            let mut prompt = self.prompt(turn, row, prefix_ids);
            let history = history(before, turn);
            if history == History::Live {
                // Rows of a session often each repeat its system prompt.
                prompt.messages.retain(|message| {
                    message.role != Role::System || !row.first_messages().contains(message)
                });
            } else if history == History::Included && prompt.input_tokens.is_none() {
                if number == 1 {
                    prefixes::known_bytes(row.first_messages(), &mut seen_text);
                }
                prompt.shared_tokens =
                    (prefixes::known_bytes(&prompt.messages, &mut seen_text) / BYTES_A_TOKEN) as u32;
                self.salt_for(row).inspect(|salt| salt.add_to_messages(&mut prompt.messages));
            }
            // An agent's session keeps its own times under any load.
            let speed = self.speed.or(turn.after.as_ref().map(|_| 1.0));
            not_before = not_before
                .saturating_add(speed.map_or(0, |speed| self.pause(since(last_at, turn.at), speed)));
            last_at = last_at.max(turn.at);
            turns.push(Turn {
                after: turn.after.clone(),
                think_time: self.pause(turn.delay, speed.filter(|_| turn.after.is_some()).unwrap_or(1.0)),
                not_before: if turn.at.is_some() { not_before } else { 0 },
                prompt,
                history,
                added_tokens: None,
            });
        }
        turns
    }

    /// Makes `first` the request of a task that does not generate. To fill a batch it takes further rows.
    fn adapt_to_task(&mut self, row: &Row, first: &mut Prompt) {
        let task = self.workload.task;
        if task == Task::Transcribe {
            return;
        }
        first.messages = vec![Message::user(first.text())];
        if task == Task::Rerank && !row.documents.is_empty() {
            let most = self.workload.batch.map_or(usize::MAX, |batch| batch as usize);
            return first.messages.extend(row.documents.iter().take(most).map(Message::user));
        }
        for _ in u32::from(task == Task::Embed)..self.workload.batch.unwrap_or(1) {
            // A trace's rows each have a time of their own, so there one row fills its whole batch.
            let other = if self.speed.is_some() { Some(row.clone()) } else { self.next_row() };
            let Some(next) = other.and_then(|row| self.opening(&row, &mut PrefixIds::new(0))) else { break };
            first.messages.push(Message::user(next.text()));
            first.input_tokens =
                first.input_tokens.zip(next.input_tokens).map(|(sum, more)| sum.saturating_add(more));
            first.shared_tokens = first.shared_tokens.saturating_add(next.shared_tokens);
        }
    }

    /// On the file's clock, with the gaps cut that would last longer than `--max-wait`.
    fn start_of(&mut self, row: &Row) -> Micros {
        let Some(at) = row.at else { return 0 };
        let (last_at, last_start) = self.last_time.unwrap_or((at, 0));
        let most = self.workload.max_wait.map_or(f64::MAX, |most| most.0 as f64 * self.speed.unwrap_or(1.0));
        let start = last_start.saturating_add(since(Some(last_at), Some(at)).min(most as Micros));
        self.last_time = Some((at, start));
        start
    }

    fn constraints(
        &self,
        row: &Row,
        tools: Option<&Tools>,
        format: Option<&serde_json::Value>,
    ) -> Option<Arc<Constraints>> {
        let mut constraints = tools.cloned().map_or_else(Constraints::default, |mut tools| {
            self.salt_for(row).inspect(|salt| salt.add_to_tools(&mut tools));
            Constraints::offering(tools)
        });
        constraints.format = format.cloned();
        (tools.is_some() || format.is_some()).then(|| Arc::new(constraints))
    }

    fn load_media(&self, conversation: &mut Conversation) -> Result<(), String> {
        let mut parts = conversation
            .prompts_mut()
            .flat_map(|prompt| &mut prompt.messages)
            .flat_map(|message| &mut message.parts);
        parts.try_for_each(|part| {
            if let Part::Media(media) = part { media.load(&self.media_folders) } else { Ok(()) }
        })
    }
}

impl Iterator for Replay {
    type Item = Conversation;

    fn next(&mut self) -> Option<Conversation> {
        let row = self.next_row()?;
        let is_foreign = self.builder.cursor.advance();
        let mut prefix_ids = PrefixIds::new(stable_hash(row.session.as_deref().unwrap_or_default()));
        let (mut opening, mut follow_ups) = (self.opening(&row, &mut prefix_ids)?, Vec::new());
        if self.workload.task.generates() {
            follow_ups = self.follow_ups(&row, &mut prefix_ids);
        } else {
            self.adapt_to_task(&row, &mut opening);
        }
        let mut conversation = Conversation { at: self.start_of(&row), opening, follow_ups, is_foreign };
        let of_row = self.constraints(&row, row.tools.as_deref(), None);
        for (prompt, turn) in conversation.prompts_mut().zip(&row.turns) {
            prompt.class.clone_from(&row.class);
            prompt.constraints = match (&turn.tools, &turn.format) {
                (None, None) => of_row.clone(),
                (tools, format) => {
                    self.constraints(&row, tools.as_deref().or(row.tools.as_deref()), format.as_deref())
                }
            };
        }
        if !is_foreign {
            self.load_media(&mut conversation)
                .inspect_err(|cause| log::info!("warning: the step ends early at {cause}"))
                .ok()?;
        }
        Some(conversation)
    }
}

fn history(before: &RowTurn, turn: &RowTurn) -> History {
    let earlier = before.input.messages();
    match &turn.input {
        Input::Continuation(_) => History::Recorded,
        Input::Length { .. } => History::Included,
        Input::Messages(messages) => {
            let repeats =
                !earlier.is_empty() && messages.len() > earlier.len() && messages.starts_with(earlier);
            if repeats || turn.input.has_answer() || turn.after.is_some() {
                History::Included
            } else {
                History::Live
            }
        }
    }
}

fn since(start: Option<i64>, at: Option<i64>) -> Micros {
    start.zip(at).map_or(0, |(start, at)| at.saturating_sub(start).max(0).cast_unsigned())
}

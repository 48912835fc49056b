//! Reads a file, says what was made of it, and holds its rows for the run.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use serde::de::IgnoredAny;

use super::agents::{Chats, Gatherer};
use super::fields::Fields;
use super::lines::Lines;
use super::open::{Opened, open};
use super::options::{Container, MULTI_TURN, Order, ReadOptions};
use super::parse::RowParser;
use super::row::{ChatIds, Output, Row, stable_hash};
use super::rules::RowRules;
use super::sample::{MEMORY_LIMIT, Sampler};
use super::syntax::{Syntax, syntax};
use super::times::TimeReader;
use super::trace::{Trace, TraceBuilder, TraceError};
use super::{json, parquet, table};
use crate::data::class::{ClassName, MOST_CLASSES};
use crate::data::data_file::{DataFile, SampleTotals};
use crate::data::exit::{Failure, Result};
use crate::data::text;
use crate::load::constraints::Constraints;
use crate::load::media::MediaFolders;
use crate::load::workload::lengths::DEFAULT_OUTPUT_TOKENS;

/// The content of the files that a plan names.
#[derive(Clone, Default)]
pub struct Datasets {
    rows: HashMap<u64, Rows>,
    /// By their fingerprints.
    constraints: HashMap<String, Arc<Constraints>>,
}

#[derive(Clone)]
pub enum Rows {
    Sample(Arc<[Row]>),
    Trace(Arc<Trace>),
}

impl Datasets {
    pub fn extend(&mut self, other: &Self) {
        self.rows.extend(other.rows.clone());
        self.constraints.extend(other.constraints.clone());
    }

    pub fn add_constraints(&mut self, constraints: Arc<Constraints>) {
        self.constraints.insert(constraints.fingerprint(), constraints);
    }

    pub(in crate::load::workload) fn constraints(&self, fingerprint: &str) -> Option<Arc<Constraints>> {
        self.constraints.get(fingerprint).cloned()
    }

    pub(in crate::load::workload) fn rows(&self, file: &DataFile) -> Rows {
        self.rows.get(&file.sample.id).cloned().unwrap_or(Rows::Sample(Arc::default()))
    }

    pub fn read(&mut self, path: &Path, options: ReadOptions, rules: &RowRules) -> Result<DataFile> {
        let folders = MediaFolders::of(path, rules.media_root.as_deref()).map_err(Failure::usage)?;
        let parser = RowParser::new(TimeReader::new(&options), folders);
        let mut pass = Pass { path: path.into(), options, rules, parser, seen: Seen::default() };
        let (rows, totals) = match options.order {
            Order::Shuffled { seed } => pass.sample(Some(seed))?,
            Order::AsWritten => pass.sample(None)?,
            Order::ByTime => pass.trace()?,
        };
        let fingerprint = format!("{:08x}", pass.seen.digest.sum());
        let id = stable_hash(&format!("{fingerprint} {options:?}"));
        self.rows.insert(id, rows);
        Ok(DataFile {
            path: path.display().to_string(),
            fingerprint,
            requests: pass.seen.requests,
            kept: totals.conversations_by_turns.values().sum(),
            has_documents: totals.holds.documents,
            classes: totals.requests_by_class.clone(),
            sample: SampleTotals { id, media_root: rules.media_root.clone(), ..totals },
        })
    }
}

/// The file itself, or a folder's files with such endings in the order of their names.
pub(super) fn files_of(path: &Path, endings: &[&str]) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files =
        std::fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        !name.starts_with('.') && endings.iter().any(|end| name.trim_end_matches(".gz").ends_with(end))
    });
    files.sort();
    if files.is_empty() {
        Err(std::io::Error::other(format!(
            "it is a folder without {} files",
            endings.join(" or ").replacen(" or ", ", ", endings.len() - 2)
        )))
    } else {
        Ok(files)
    }
}

type Keep<'a> = dyn FnMut(u64, Row) -> Result<(), String> + 'a;

/// The one pass through a file.
struct Pass<'a> {
    /// In a folder, the file that is being read.
    path: PathBuf,
    options: ReadOptions,
    rules: &'a RowRules,
    parser: RowParser,
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    agents: Gatherer,
    chats: Chats,
    /// By their names in lower case.
    classes: HashMap<String, ClassName>,
    digest: flate2::Crc,
    requests: u64,
    requests_with_length: u64,
    requests_without_length: u64,
    empty_rows: u64,
    rows_against_rules: u64,
    rows_with_history: u64,
    /// Its rows are numbered, and not its lines.
    is_parquet: bool,
}

impl Pass<'_> {
    fn bad_file(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::usage(format!("{}: {cause}", self.path.display()))
    }

    fn bad_row(&self, place: u64, cause: impl std::fmt::Display) -> Failure {
        let counted = if self.seen.is_parquet { "row" } else { "line" };
        Failure::usage(format!("{}, {counted} {place}: {cause}", self.path.display()))
    }

    fn sample(&mut self, seed: Option<u64>) -> Result<(Rows, SampleTotals)> {
        let mut sampler = Sampler::new(seed, self.options.most_rows);
        self.read_rows(&mut |_, row| {
            sampler.offer(row);
            Ok(())
        })?;
        let (hit_memory_limit, rows) = (sampler.hit_memory_limit, sampler.finish());
        let path = self.path.display();
        if hit_memory_limit {
            let (rows, mebibytes) = (rows.len(), MEMORY_LIMIT >> 20);
            log::info!(
                "note: using a sample of {rows} rows of {path}, the {mebibytes} MiB that are held at most"
            );
        }
        if self.options.time_unit.is_some() {
            log::info!("note: --time-unit has no effect, since only --trace replays the times of {path}");
        }
        let mut totals = SampleTotals::default();
        rows.iter().for_each(|row| row.add_to(&mut totals));
        Ok((Rows::Sample(rows.into()), totals))
    }

    fn trace(&mut self) -> Result<(Rows, SampleTotals)> {
        let mut builder = TraceBuilder::default();
        self.read_rows(&mut |line, row| builder.add(line, row).map_err(|error| error.to_string()))?;
        let failure = |error| match error {
            TraceError::NoTime(line) => self.bad_row(line, error),
            TraceError::Storage(_) => self.bad_file(error),
        };
        let (mut trace, mut totals) = builder.finish().map_err(failure)?;
        let path = self.path.display();
        if self.parser.times.first.is_some() {
            let reading = self.parser.times.describe(totals.span().0, self.seen.requests);
            let reading = reading.map_err(|cause| self.bad_file(cause))?;
            log::info!("{path} {reading}.");
        } else if trace.length > 1 && totals.span().0 == 0 {
            log::info!(
                "note: the sessions of {path} all begin at once; --concurrency or --rate spreads them"
            );
        }
        if trace.length > self.options.most_rows as u64 {
            totals = trace.truncate(self.options.most_rows as u64).map_err(|error| failure(error.into()))?;
        }
        Ok((Rows::Trace(Arc::new(trace)), totals))
    }

    fn read_rows(&mut self, keep: &mut Keep) -> Result<()> {
        let whole = self.path.clone();
        let files =
            files_of(&whole, &[".json", ".jsonl", ".parquet"]).map_err(|error| self.bad_file(error))?;
        for file in &files {
            self.path.clone_from(file);
            self.read_file(keep)?;
            for (name, held) in self.seen.agents.end_file(Some(file) == files.last()) {
                let (place, session) = (held.first_line, self.seen.agents.row_of(name, held));
                let Some(session) = session.map_err(|cause| self.bad_file(cause))? else { continue };
                self.take_session(place, session, keep).map_err(|cause| self.bad_row(place, cause))?;
            }
        }
        self.path = whole;
        self.log_notes();
        if self.seen.requests == 0 { Err(self.bad_file("it holds no request")) } else { Ok(()) }
    }

    fn take_item(&mut self, place: u64, item: serde_json::Value, keep: &mut Keep) -> Result<(), String> {
        let Some(mut item) = self.rules.select(item) else {
            self.seen.rows_against_rules += 1;
            return Ok(());
        };
        if let Some(session) = self.seen.agents.whole_session(&mut item)? {
            return self.take_session(place, session, keep);
        }
        if self.seen.agents.hold(place, &item, &mut self.parser)? {
            return Ok(());
        }
        self.parser.parse(item)?.into_iter().try_for_each(|(row, chat)| self.take_row(place, row, chat, keep))
    }

    /// A trace begins with the sessions that have no start time.
    fn take_session(&mut self, place: u64, mut session: Row, keep: &mut Keep) -> Result<(), String> {
        // The ids of two files may be alike, and a session is whole already.
        session.session = session.session.map(|id| format!("{id} {}", self.seen.requests));
        self.take_row(place, Row { at: session.at.or(Some(0)), ..session }, None, keep)
    }

    fn take_row(
        &mut self,
        place: u64,
        mut row: Row,
        chat: Option<ChatIds>,
        keep: &mut Keep,
    ) -> Result<(), String> {
        let seen = &mut self.seen;
        if row.asks_nothing() {
            seen.empty_rows += 1;
            return Ok(());
        }
        if !self.rules.allows(&row) {
            seen.rows_against_rules += 1;
            return Ok(());
        }
        if let Some(class) = &row.class {
            let known = seen.classes.entry(class.to_lowercase()).or_insert_with(|| class.clone());
            if known != class {
                return Err(format!("its class is {class}, and an earlier row's {known}; spell them alike"));
            }
        }
        if seen.classes.len() > MOST_CLASSES {
            return Err(format!(
                "`class` has more than the limit of {MOST_CLASSES} values; merge some, or rename it"
            ));
        }
        seen.digest.update(&serde_json::to_vec(&row).map_err(|error| error.to_string())?);
        chat.into_iter().for_each(|ids| seen.chats.link(&mut row, ids));
        let ReadOptions { turn_by_turn, format, .. } = self.options;
        if (turn_by_turn || format.is_some_and(|format| format.name == MULTI_TURN)) && row.holds_history() {
            row.split_history();
        }
        seen.rows_with_history += u64::from(row.holds_history());
        seen.requests += row.turns.len() as u64;
        for turn in &row.turns {
            seen.requests_with_length += u64::from(matches!(turn.output, Output::Tokens(_)));
            seen.requests_without_length += u64::from(turn.output == Output::Unknown);
        }
        keep(place, row)
    }

    fn read_file(&mut self, keep: &mut Keep) -> Result<()> {
        let (format, opened) = (self.options.format, open(&self.path).map_err(|error| self.bad_file(error))?);
        self.seen.is_parquet = matches!(opened, Opened::Parquet(_));
        let file = match (opened, format) {
            (Opened::Text(file), _) => file,
            (_, Some(format)) if !matches!(format.container, Container::Parquet | Container::Structured) => {
                return Err(
                    self.bad_file(format!("it is Parquet, not {} as --dataset-format says", format.name))
                );
            }
            (Opened::Parquet(file), _) => {
                let read = parquet::read(&file, &mut |place, item| self.take_item(place, item, keep));
                return read.map_err(|(place, cause)| self.bad_row(place, cause));
            }
        };
        let syntax = syntax(&file.head, &self.path, format).map_err(|cause| self.bad_file(cause))?;
        self.parser.times.is_table = matches!(syntax, Syntax::Table { .. });
        self.parser.is_one_object =
            file.head.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(&file.head).is_ok();
        let mut on_item = |place, item| self.take_item(place, item, keep);
        let mut beside_list = Fields::default();
        let read = match syntax {
            Syntax::Json => json::read(file, &mut on_item).map(|rest| beside_list = Fields::new(rest)),
            Syntax::JsonLines => Lines::new(file).read(json::line, &mut on_item),
            Syntax::Text => Lines::new(file).read(|line| Ok(line.into()), &mut on_item),
            Syntax::Table { delimiter, header_line } => {
                table::read(Lines::new(file), delimiter, header_line, &mut on_item)
            }
        };
        read.map_err(|(place, cause)| self.bad_row(place, cause))?;
        self.parser.pass_over_beside_list(beside_list).map_err(|cause| self.bad_file(cause))
    }

    fn log_notes(&self) {
        let (path, seen, unused) = (self.path.display(), &self.seen, &self.parser.reader.unused);
        if let Some(format) = seen.agents.format {
            log::info!("note: reading {path} as agents' sessions in {format}'s format");
        } else if !unused.is_empty() {
            let names = unused.iter().map(|name| format!("`{}`", text::excerpt(name, 60))).join(", ");
            log::info!("note: these fields of {path} are not used: {names}");
        }
        let against_rules = format!("are left out, since {}", self.rules.reason());
        let without_length = format!(
            "have no output length, unlike the others; without --output-tokens they ask for {DEFAULT_OUTPUT_TOKENS} tokens"
        );
        let history = "hold several turns, and each is sent as one request; --turns 2 or more replays them turn by turn";
        let counts = [
            (seen.rows_against_rules, "rows", &*against_rules),
            (
                seen.agents.other_spans,
                "spans",
                "are not successful calls to a chat or text model, and are left out",
            ),
            (
                seen.agents.repeats,
                "spans",
                "record a call that another span records too, and it is sent once",
            ),
            (
                seen.agents.texts_replaced,
                "spans",
                "hold too little of their prompt, so words of its length are sent",
            ),
            (
                seen.empty_rows,
                "rows",
                "have no user's turn, a length of 0 or a gateway's cached answer, and are left out",
            ),
            (seen.requests_without_length * seen.requests_with_length.min(1), "requests", &without_length),
            (seen.rows_with_history, "rows", history),
        ];
        for (count, things, note) in counts.into_iter().filter(|(count, ..)| *count > 0) {
            log::info!("note: {count} {things} of {path} {note}");
        }
    }
}

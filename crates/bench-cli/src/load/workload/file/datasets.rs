//! Reads a file, says what was made of it, and holds its rows for the run.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::IgnoredAny;

use super::agents::{Chats, Gatherer};
use super::lines::Lines;
use super::open::{Opened, open};
use super::options::{Container, Order, ReadOptions};
use super::parquet::ParquetFile;
use super::parse::RowParser;
use super::row::{Output, Row, stable_hash};
use super::rules::RowRules;
use super::sample::{MEMORY_LIMIT, Sampler};
use super::syntax::{Syntax, syntax};
use super::times::TimeReader;
use super::trace::{Trace, TraceBuilder, TraceError};
use super::{json, table};
use crate::data::data_file::{DataFile, SampleTotals};
use crate::data::exit::{Failure, Result};
use crate::data::text;
use crate::load::constraints::Constraints;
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
        let mut pass = Pass::new(path, options, rules);
        let (rows, totals) = match options.order {
            Order::Shuffled { seed } => pass.sample(Some(seed))?,
            Order::AsWritten => pass.sample(None)?,
            Order::ByTime => pass.trace()?,
        };
        pass.log_notes();
        let fingerprint = format!("{:08x}", pass.digest.crc().sum());
        let id = stable_hash(&format!("{fingerprint} {options:?}"));
        self.rows.insert(id, rows);
        Ok(DataFile {
            path: path.display().to_string(),
            fingerprint,
            requests: pass.requests,
            kept: totals.conversations_by_turns.values().sum(),
            has_documents: totals.holds.documents,
            sample: SampleTotals { id, ..totals },
        })
    }
}

/// Where the paths of a dataset's images and audio count from.
pub fn media_folder(dataset: &Path) -> PathBuf {
    if dataset.is_dir() { dataset.into() } else { dataset.with_file_name("") }
}

/// The file itself, or a folder's files of JSON in the order of their names.
fn files_of(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files =
        std::fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        !name.starts_with('.')
            && [".json", ".jsonl"].iter().any(|end| name.trim_end_matches(".gz").ends_with(end))
    });
    files.sort();
    if files.is_empty() {
        Err(std::io::Error::other("it is a folder without .json or .jsonl files"))
    } else {
        Ok(files)
    }
}

type Keep<'a> = dyn FnMut(u64, Row) -> Result<(), String> + 'a;

/// The one pass through a file.
struct Pass<'a> {
    /// In a folder, the file that is being read.
    path: PathBuf,
    agents: Gatherer,
    chats: Chats,
    options: ReadOptions,
    rules: &'a RowRules,
    parser: RowParser,
    digest: flate2::CrcWriter<std::io::Sink>,
    requests: u64,
    requests_with_length: u64,
    requests_without_length: u64,
    empty_rows: u64,
    rows_against_rules: u64,
    rows_with_history: u64,
    /// What the file's rows are numbered by.
    place_name: &'static str,
}

impl<'a> Pass<'a> {
    fn new(path: &Path, options: ReadOptions, rules: &'a RowRules) -> Self {
        let mut parser = RowParser::new(TimeReader::new(&options));
        parser.reader.folder = media_folder(path);
        Self {
            path: path.into(),
            agents: Gatherer::default(),
            chats: Chats::default(),
            options,
            rules,
            parser,
            digest: flate2::CrcWriter::new(std::io::sink()),
            requests: 0,
            requests_with_length: 0,
            requests_without_length: 0,
            empty_rows: 0,
            rows_against_rules: 0,
            rows_with_history: 0,
            place_name: "line",
        }
    }

    fn bad_file(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::usage(format!("{}: {cause}", self.path.display()))
    }

    fn bad_row(&self, place: u64, cause: impl std::fmt::Display) -> Failure {
        Failure::usage(format!("{}, {} {place}: {cause}", self.path.display(), self.place_name))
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
        if self.agents.format.is_none() {
            let reading = self.parser.times.describe(totals.span().0, self.requests);
            let reading = reading.map_err(|cause| self.bad_file(cause))?;
            log::info!("{} {reading}.", self.path.display());
        } else if trace.length > 1 && totals.span().0 == 0 {
            log::info!(
                "note: the sessions of {} have no start times, so all begin at once; --concurrency or --rate spreads them",
                self.path.display()
            );
        }
        if trace.length > self.options.most_rows as u64 {
            totals = trace.truncate(self.options.most_rows as u64).map_err(|error| failure(error.into()))?;
        }
        Ok((Rows::Trace(Arc::new(trace)), totals))
    }

    fn read_rows(&mut self, keep: &mut Keep) -> Result<()> {
        let whole = self.path.clone();
        for file in files_of(&whole).map_err(|error| self.bad_file(error))? {
            self.path = file;
            self.read_file(keep)?;
            for (place, session) in self.agents.finish() {
                self.take_session(place, session, keep).map_err(|cause| self.bad_row(place, cause))?;
            }
        }
        self.path = whole;
        if self.rows_against_rules > 0 {
            let (rows, path) = (self.rows_against_rules, self.path.display());
            log::info!("note: {rows} rows of {path} are left out, since {}", self.rules.reason());
        }
        if self.requests == 0 { Err(self.bad_file("it holds no request")) } else { Ok(()) }
    }

    fn take_item(&mut self, place: u64, item: serde_json::Value, keep: &mut Keep) -> Result<(), String> {
        let Some(mut item) = self.rules.select(item) else {
            self.rows_against_rules += 1;
            return Ok(());
        };
        if let Some(session) = self.agents.offer(place, &mut item, &mut self.parser.reader)? {
            return session.map_or(Ok(()), |session| self.take_session(place, session, keep));
        }
        let (chat, mut rows) = (Chats::ids(&item), Vec::new());
        self.parser.parse(item, &mut |row| rows.push(row))?;
        rows.into_iter().try_for_each(|row| self.take_row(place, row, chat, keep))
    }

    /// A trace begins with the sessions that have no start time.
    fn take_session(&mut self, place: u64, mut session: Row, keep: &mut Keep) -> Result<(), String> {
        // The ids of two files may be alike, and a session is whole already.
        session.session = session.session.map(|id| format!("{id} {}", self.requests));
        self.take_row(place, Row { at: session.at.or(Some(0)), ..session }, None, keep)
    }

    fn take_row(
        &mut self,
        place: u64,
        mut row: Row,
        chat: Option<(u64, Option<u64>)>,
        keep: &mut Keep,
    ) -> Result<(), String> {
        if row.asks_nothing() {
            self.empty_rows += 1;
            return Ok(());
        }
        if !self.rules.allows(&row) {
            self.rows_against_rules += 1;
            return Ok(());
        }
        serde_json::to_writer(&mut self.digest, &row).map_err(|error| error.to_string())?;
        chat.into_iter().for_each(|ids| self.chats.link(&mut row, ids));
        let splits_history =
            self.options.turn_by_turn || self.options.format.is_some_and(|format| format.is_multi_turn);
        if splits_history && row.holds_history() {
            row.split_history();
        }
        self.rows_with_history += u64::from(row.holds_history());
        self.requests += row.turns.len() as u64;
        for turn in &row.turns {
            self.requests_with_length += u64::from(matches!(turn.output, Output::Tokens(_)));
            self.requests_without_length += u64::from(turn.output == Output::Unknown);
        }
        keep(place, row)
    }

    fn read_file(&mut self, keep: &mut Keep) -> Result<()> {
        let source = self.source().map_err(|cause| self.bad_file(cause))?;
        let mut on_item = |place, item| self.take_item(place, item, keep);
        let mut other_keys = Vec::new();
        let read = match source {
            Source::Parquet(file) => file.read(&mut on_item),
            Source::Text(file, Syntax::Json) => json::read(file, &mut on_item).map(|keys| other_keys = keys),
            Source::Text(file, Syntax::JsonLines) => Lines::new(file).read(json::line, &mut on_item),
            Source::Text(file, Syntax::Text) => Lines::new(file).read(|line| Ok(line.into()), &mut on_item),
            Source::Text(file, Syntax::Table { delimiter, header_line }) => {
                table::read(Lines::new(file), delimiter, header_line, &mut on_item)
            }
        };
        read.map_err(|(place, cause)| self.bad_row(place, cause))?;
        other_keys.into_iter().for_each(|key| self.parser.reader.pass_over(key));
        Ok(())
    }

    fn source(&mut self) -> Result<Source, String> {
        let format = self.options.format;
        match open(&self.path).map_err(|error| error.to_string())? {
            Opened::Parquet(file) => {
                let allows_parquet =
                    |container| matches!(container, Container::Parquet | Container::Structured);
                if let Some(format) = format.filter(|format| !allows_parquet(format.container)) {
                    return Err(format!("it is Parquet, not {} as --dataset-format says", format.name));
                }
                self.place_name = "row";
                ParquetFile::open(file).map(Source::Parquet)
            }
            Opened::Text(file) => {
                let syntax = syntax(&file.head, &self.path, format)?;
                self.parser.times.is_table = matches!(syntax, Syntax::Table { .. });
                self.parser.is_one_object = file.head.trim_start().starts_with('{')
                    && serde_json::from_str::<IgnoredAny>(&file.head).is_ok();
                Ok(Source::Text(file, syntax))
            }
        }
    }

    fn log_notes(&self) {
        let path = self.path.display();
        if !self.parser.reader.unused.is_empty() {
            let quoted = |name: &String| format!("`{}`", text::excerpt(name, 60));
            let names: Vec<String> = self.parser.reader.unused.iter().map(quoted).collect();
            log::info!("note: these fields of {path} are not used: {}", names.join(", "));
        }
        if let Some(format) = self.agents.format {
            log::info!("note: reading {path} as agents' sessions in {format}'s format");
        }
        if self.agents.other_spans > 0 {
            let spans = self.agents.other_spans;
            log::info!("note: {spans} spans of {path} are not successful model calls, and are left out");
        }
        if self.empty_rows > 0 {
            let rows = self.empty_rows;
            log::info!("note: {rows} rows of {path} have no user's turn or a length of 0, and are left out");
        }
        if self.requests_with_length > 0 && self.requests_without_length > 0 {
            log::info!(
                "note: unlike the others, {} requests of {path} have no output length; without --output-tokens \
                 they ask for {DEFAULT_OUTPUT_TOKENS} tokens",
                self.requests_without_length
            );
        }
        if self.rows_with_history > 0 {
            log::info!(
                "note: {} rows of {path} hold several turns, and each is sent as one request; --turns 2 or more \
                 replays them turn by turn",
                self.rows_with_history
            );
        }
    }
}

enum Source {
    Text(super::open::TextFile, Syntax),
    Parquet(ParquetFile),
}

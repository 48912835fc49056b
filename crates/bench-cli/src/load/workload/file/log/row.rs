//! The values of one record that matter, and the request that they describe.

use std::num::NonZeroU32;
use std::sync::Arc;

use serde_json::Value;

use crate::data::observed::{Grouping, Labels, Logged, Moment};
use crate::load::workload::file::fields::Field;
use crate::load::workload::file::names::{Meaning, is_among};
use crate::load::workload::file::times::unit_of_epoch;
use crate::load::workload::file::{TimeUnit, dates, stable_hash};

pub const EXPECTED: &str = "expected `start_time`, `first_token_time` or `ttft_ms`, `end_time` or `latency_ms`, `input_tokens` and `output_tokens`";
pub const FIRST_TOKEN_ADVICE: &str =
    "add `first_token_time`, `completionStartTime` or `ttft_ms`, which only streamed requests have";
/// In the names of LiteLLM's other kinds of call.
const NOT_TEXT: [&str; 9] =
    ["embed", "rerank", "image", "speech", "transcri", "moderat", "file", "batch", "tool"];
/// No request takes a day. A longer time comes from a wrong unit, or from two zones.
const LONGEST_US: Moment = 86_400_000_000;
/// A gateway that saw no stream writes a first token this near the end.
const SAME_MOMENT_US: Moment = 1_000;
/// The year 9999.
const LATEST: Moment = 253_402_207_200_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Column {
    Start,
    FirstToken,
    End,
    Ttft,
    Latency,
    Input,
    Cached,
    Output,
    Id,
    Status,
    Error,
    CallType,
    GatewayHit,
    KeyAlias,
    Team,
    Key,
    User,
    Model,
    Worker,
}

#[derive(Clone)]
pub struct Cell {
    pub name: Arc<str>,
    pub meaning: Meaning,
    pub value: Value,
}

#[derive(Clone, Default)]
pub struct Row([Option<Cell>; Column::Worker as usize + 1]);

pub struct Entry {
    pub request: Logged,
    /// Without its groups.
    pub labels: Labels,
    /// As the log has them.
    pub groups: [Option<String>; Grouping::ALL.len()],
    pub key_alias: Option<String>,
}

impl Cell {
    /// For the parsers that take one, and for messages.
    fn field(&self) -> Field {
        Field { name: self.name.to_string(), meaning: self.meaning, value: self.value.clone() }
    }

    fn moment(&self) -> Result<Moment, String> {
        let zoned = self
            .value
            .as_str()
            .filter(|text| text.contains('-'))
            .and_then(|text| text.parse::<jiff::Timestamp>().ok());
        if let Some(at) = zoned {
            return Ok(at.as_microsecond());
        }
        let field = self.field();
        let Some(number) = field.number() else { return dates::date(&field) };
        let unit = self.meaning.unit.or(unit_of_epoch(number));
        let at = unit.map(|unit| unit.to_micros(number)).filter(|at| *at < LATEST);
        at.ok_or_else(|| {
            field.is_not(&format!("a date or a Unix time; name its unit, as in `{}_s`", self.name))
        })
    }

    fn length(&self) -> Result<Moment, String> {
        let field = self.field();
        if self.meaning.unit.is_none() && field.number().is_some() {
            return Err(format!("`{0}` has no unit; call it `{0}_ms` or `{0}_s`", self.name));
        }
        dates::duration(&field, TimeUnit::SECONDS).map(u64::cast_signed)
    }

    fn tokens(&self) -> Result<u32, String> {
        let plain = self.value.as_u64().or_else(|| self.value.as_str()?.parse().ok());
        let small = plain.and_then(|count| u16::try_from(count).ok());
        small.map_or_else(|| self.field().tokens(), |count| Ok(count.into()))
    }
}

impl Row {
    pub fn clear(&mut self) {
        self.0.fill(None);
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }

    /// Of several names for one column, the best known counts.
    pub fn put(&mut self, column: Column, cell: Cell) {
        let is_blank = match &cell.value {
            Value::String(text) => {
                ["", "null", "NULL", "None", "NaN", "NaT", "nan", "NA", "N/A", "n/a", "\\N", "-"]
                    .contains(&&**text)
            }
            other => other.is_null(),
        };
        let own = &mut self.0[column as usize];
        if !is_blank && own.as_ref().is_none_or(|own| cell.meaning.rank < own.meaning.rank) {
            *own = Some(cell);
        }
    }

    fn cell(&self, column: Column) -> Option<&Cell> {
        self.0[column as usize].as_ref()
    }

    fn text(&self, column: Column) -> Option<std::borrow::Cow<'_, str>> {
        let value = &self.cell(column)?.value;
        Some(value.as_str().map_or_else(|| value.to_string().into(), Into::into))
    }

    fn entry_of(&mut self, request: Logged, labels: Labels) -> Entry {
        let mut take = |column: Column| match self.0[column as usize].take()?.value {
            Value::String(text) => Some(text),
            other => Some(other.to_string()),
        };
        let groups = [Column::Team, Column::Key, Column::User, Column::Model, Column::Worker].map(&mut take);
        Entry { request, labels, groups, key_alias: take(Column::KeyAlias) }
    }

    fn has_failed(&self) -> bool {
        let is_bad = |status: &str| match status.parse::<f64>() {
            Ok(code) => code >= 400.0,
            Err(_) => is_among(
                status,
                "failure failed fail error errored timeout timed_out cancelled canceled aborted false",
            ),
        };
        let is_none = |error: &str| is_among(error, "false 0 ok");
        self.text(Column::Status).is_some_and(|status| status != "success" && is_bad(&status))
            || self.text(Column::Error).is_some_and(|error| !is_none(&error) && error != "{}")
    }

    /// Absent for an embedding, or an answer from the gateway's own cache.
    pub fn entry(&mut self) -> Result<Option<Entry>, String> {
        let makes_text = |kind: &str| !NOT_TEXT.iter().any(|word| kind.contains(word));
        let has_failed = self.has_failed();
        if self.text(Column::CallType).is_some_and(|kind| !makes_text(&kind))
            || self
                .cell(Column::CallType)
                .and(self.text(Column::GatewayHit))
                .is_some_and(|hit| hit.eq_ignore_ascii_case("true"))
        {
            return Ok(None);
        }
        let lacks = |what: &str| format!("it has no {what}; {EXPECTED}");
        let start = self.cell(Column::Start).ok_or_else(|| lacks("start time"))?.moment()?;
        let since_start = |moment: Column, length: Column| match (self.cell(moment), self.cell(length)) {
            (Some(cell), _) | (_, Some(cell)) if self.cell(moment).is_none() => cell.length().map(Some),
            (cell, _) => cell.map(|cell| Ok(cell.moment()? - start)).transpose(),
        };
        let mut request = Logged { start, ..Logged::default() };
        request.id = self
            .text(Column::Id)
            .and_then(|id| NonZeroU32::new((stable_hash(&id) % u64::from(u32::MAX)) as u32));
        let failed = Labels { has_failed: true, ..Labels::default() };
        if has_failed {
            return Ok(Some(self.entry_of(request, failed)));
        }
        let count = |column| self.cell(column).map(Cell::tokens).transpose();
        let (e2e, input, output) =
            (since_start(Column::End, Column::Latency)?, count(Column::Input)?, count(Column::Output)?);
        let (Some(e2e), Some(input), Some(output @ 1..)) = (e2e, input, output) else {
            // A row that was never completed. That a whole file is so shows in the end.
            return Ok(Some(self.entry_of(request, failed)));
        };
        if !(0..=LONGEST_US).contains(&e2e) {
            return Err(
                "it ends before it starts, or over a day later; check the times' units and zones".into()
            );
        }
        let is_streamed =
            |ttft: &Moment| *ttft > 0 && *ttft <= e2e && (output == 1 || e2e - ttft > SAME_MOMENT_US);
        let (ttft, cached) =
            (since_start(Column::FirstToken, Column::Ttft)?.filter(is_streamed), count(Column::Cached)?);
        // Some recorders count the cached part apart.
        let input = input + cached.filter(|cached| *cached > input).unwrap_or(0);
        (request.ttft_ms, request.e2e_ms) = (ttft.unwrap_or(0) as f32 / 1e3, e2e as f32 / 1e3);
        (request.input_tokens, request.cached_tokens, request.output_tokens) =
            (input.max(1), cached.unwrap_or(0), output);
        let labels = Labels { has_first_token: ttft.is_some(), ..Labels::default() };
        Ok(Some(self.entry_of(request, labels)))
    }
}

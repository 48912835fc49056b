//! Recognises the records of agents' layouts, and keeps those of a session on disk until its file has been read.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::call::{Call, fields_of, take_id};
use super::layouts::{self, LAYOUTS, Layout, Records};
use super::paths::select;
use super::{sessions, weka};
use crate::load::workload::file::fields::{Fields, pick, plain};
use crate::load::workload::file::names::{self, is_among};
use crate::load::workload::file::parse::RowParser;
use crate::load::workload::file::row::{Input, Row};
use crate::load::workload::file::store::Store;

/// Tracers draw 64 or 128 bits for an id.
const TRACE_ID_DIGITS: usize = 16;

#[derive(Default)]
pub struct Gatherer {
    /// The name of the format that was met.
    pub format: Option<&'static str>,
    /// That of the file's last record. A record that lacks its marks is read in it all the same.
    layout: Option<&'static Layout>,
    /// The filled fields of the last flat row that was of no layout. A table has millions alike.
    plain_names: Vec<String>,
    weka_traces: u64,
    sessions: HashMap<String, HeldSession>,
    store: Store,
    /// Those that are no model call, or one that failed.
    pub other_spans: u64,
    /// Spans of a call that another span stands for.
    pub repeats: u64,
    pub texts_replaced: u64,
}

pub struct HeldSession {
    pub first_line: u64,
    records: Records,
    /// Where each of its records lies in the store.
    places: Vec<Range<u64>>,
}

#[derive(Serialize, Deserialize)]
struct HeldRecord {
    /// A span's id, and its parent's. A tool's span has none, since a call that a tool makes is a call of its own.
    parent: Option<(String, String)>,
    call: Option<Call>,
}

fn cannot_keep(error: io::Error) -> String {
    format!("cannot keep its sessions in a temporary file: {error}; set TMPDIR to a folder with room")
}

impl Gatherer {
    /// The session that `item` is, if it is Weka's.
    pub fn whole_session(&mut self, item: &mut Value) -> Result<Option<Row>, String> {
        let Some(trace) = weka::is_trace(item).then(|| item.as_object_mut()).flatten() else {
            return Ok(None);
        };
        (self.format, self.weka_traces) = (Some("Weka"), self.weka_traces + 1);
        weka::session(Fields::new(std::mem::take(trace)), self.weka_traces).map(Some)
    }

    /// Tells whether `item` is a record of a session, or holds some.
    pub fn hold(&mut self, line: u64, item: &Value, parser: &mut RowParser) -> Result<bool, String> {
        let filled = || item.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        // Langfuse's mark is a value, and other marks lie in nested objects.
        let is_flat = filled()
            .all(|(name, value)| !value.is_object() && !value[0].is_object() && !is_among(name, "type"));
        if is_flat && self.layout.is_none() && filled().map(|(name, _)| name).eq(&self.plain_names) {
            return Ok(false);
        }
        let mut records = records_in(item);
        if is_flat && records.is_empty() {
            self.plain_names = filled().map(|(name, _)| name.clone()).collect();
        }
        records.extend(self.layout.filter(|_| records.is_empty()).map(|layout| (layout, item)));
        for (&(layout, record), number) in records.iter().zip(1..) {
            (self.format, self.layout) = (Some(layout.name), Some(layout));
            let place = |cause| if records.len() > 1 { format!("record {number}: {cause}") } else { cause };
            self.hold_record(line, record, layout, parser).map_err(place)?;
        }
        Ok(!records.is_empty())
    }

    fn hold_record(
        &mut self,
        line: u64,
        record: &Value,
        layout: &Layout,
        parser: &mut RowParser,
    ) -> Result<(), String> {
        let mut fields = fields_of(record, layout);
        let name = fields.get(names::SESSION).map(|id| plain(&id.value)).unwrap_or_default();
        if layout.records == Records::Rounds && is_among(&name, "total totals sum") {
            return Err(format!("`{name}` is not a session; remove the row of totals"));
        }
        let empty = || HeldSession { first_line: line, records: layout.records, places: Vec::new() };
        let session = self.sessions.entry(name).or_insert_with(empty);
        let [id, parent, kind] =
            [layouts::ID, layouts::PARENT, layouts::KIND].map(|names| take_id(&mut fields, names));
        let parent =
            (!parent.is_empty() && !is_among(&kind, layouts::TOOL_RUNS)).then(|| (id.clone(), parent));
        let is_other = layout.records == Records::Spans
            && (!is_model_call(&kind, &fields) || fields.has(layouts::FAILURE));
        self.other_spans += u64::from(is_other);
        let call = (!is_other).then(|| Call::read(id, record, fields, layout, parser)).transpose()?;
        let bytes = serde_json::to_vec(&HeldRecord { parent, call }).map_err(io::Error::from);
        session.places.push(bytes.and_then(|bytes| self.store.append(&bytes)).map_err(cannot_keep)?);
        Ok(())
    }

    /// The sessions that were held, each with its name and in the order of their first lines. The spans of one trace may lie in
    /// several files, so they wait for the last, unless the trace has a mere name that another file may use too.
    pub fn end_file(&mut self, is_last: bool) -> Vec<(String, HeldSession)> {
        self.layout = None;
        let is_unique = |id: &str| id.bytes().filter(u8::is_ascii_hexdigit).count() >= TRACE_ID_DIGITS;
        let ended = self
            .sessions
            .extract_if(|id, session| is_last || session.records != Records::Spans || !is_unique(id));
        ended.sorted_by(|a, b| (a.1.first_line, &a.0).cmp(&(b.1.first_line, &b.0))).collect()
    }

    /// Absent for a session without a call to a model.
    pub fn row_of(&mut self, name: String, session: HeldSession) -> Result<Option<Row>, String> {
        let (mut calls, mut parents) = (Vec::new(), HashMap::new());
        for place in session.places {
            let held = self.store.get(place).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
            let HeldRecord { parent, call } = held.map_err(cannot_keep)?;
            parents.extend(parent);
            calls.extend(call);
        }
        let recorded = calls.len();
        if session.records == Records::Spans {
            calls = sessions::distinct(calls, &parents);
        }
        if let Some(Call { id, .. }) =
            calls.iter().find(|call| matches!(call.turn.input, Input::Length { tokens: 0, .. }))
        {
            return Err(format!(
                "the call `{id}` of the trace `{name}` has neither its prompt nor its count of input tokens"
            ));
        }
        self.repeats += (recorded - calls.len()) as u64;
        let lacks_text = |call: &&Call| call.is_text_replaced && call.turn.input.messages().is_empty();
        self.texts_replaced += calls.iter().filter(lacks_text).count() as u64;
        Ok((recorded > 0).then(|| Row { session: Some(name), ..sessions::row(calls, session.records) }))
    }
}

pub fn is_model_call(kind: &str, fields: &Fields) -> bool {
    // Any span may have an `input.value`, and a server's span need not say its kind.
    let has_prompt = fields.get(names::MESSAGES).is_some_and(|prompt| !prompt.name.starts_with("input."));
    if kind.is_empty() {
        has_prompt || fields.has(names::INPUT_LENGTH)
    } else {
        is_among(kind, layouts::MODEL_CALLS)
    }
}

/// The item itself, and what it lists under such keys as `spans`.
pub fn records_in(item: &Value) -> Vec<(&'static Layout, &Value)> {
    // A table's column may have the whole path as its name.
    let has = |path: &str| !select(item, path).is_empty() || path.contains('.') && pick(item, path).is_some();
    let own = LAYOUTS.into_iter().find(|layout| layout.marks.iter().any(|paths| paths.split(' ').all(has)));
    let lists = item
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, list)| list[0].is_object() && is_among(name, names::LISTS));
    let listed = lists.flat_map(|(_, list)| select(list, "*")).flat_map(records_in);
    own.map(|layout| (layout, item)).into_iter().chain(listed).collect()
}

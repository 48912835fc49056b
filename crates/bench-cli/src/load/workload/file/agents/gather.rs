//! Recognises the records of agents' layouts, and holds those of a session until its file has been read.

use std::collections::HashMap;

use itertools::Itertools;
use serde_json::Value;

use super::call::{Call, fields_of, take_id};
use super::layouts::{self, LAYOUTS, Layout, Records};
use super::paths::select;
use super::{sessions, weka};
use crate::load::workload::file::fields::{Fields, pick, plain};
use crate::load::workload::file::names::{self, is_among};
use crate::load::workload::file::parse::RowParser;
use crate::load::workload::file::row::{Input, Row};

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
    sessions: HashMap<String, Session>,
    /// Those that are no model call, or one that failed.
    pub other_spans: u64,
    /// Spans of a call that another span stands for.
    pub repeats: u64,
    pub texts_replaced: u64,
}

struct Session {
    first_line: u64,
    records: Records,
    calls: Vec<Call>,
    /// By a span's id. A tool's span has none here, since a call that a tool makes is a call of its own.
    parents: HashMap<String, String>,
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
        let empty = || Session {
            first_line: line,
            records: layout.records,
            calls: Vec::new(),
            parents: HashMap::new(),
        };
        let session = self.sessions.entry(name).or_insert_with(empty);
        let [id, parent, kind] =
            [layouts::ID, layouts::PARENT, layouts::KIND].map(|names| take_id(&mut fields, names));
        if !parent.is_empty() && !is_among(&kind, layouts::TOOL_RUNS) {
            session.parents.insert(id.clone(), parent);
        }
        if layout.records == Records::Spans
            && (!is_model_call(&kind, &fields) || fields.has(layouts::FAILURE))
        {
            self.other_spans += 1;
        } else {
            session.calls.push(Call::read(id, record, fields, layout, parser)?);
        }
        Ok(())
    }

    /// The sessions that were held, each with its first line and in that order. The spans of one trace may lie in
    /// several files, so they wait for the last, unless the trace has a mere name that another file may use too.
    pub fn end_file(&mut self, is_last: bool) -> Result<Vec<(u64, Row)>, String> {
        self.layout = None;
        let is_unique = |id: &str| id.bytes().filter(u8::is_ascii_hexdigit).count() >= TRACE_ID_DIGITS;
        let ended = self
            .sessions
            .extract_if(|id, session| is_last || session.records != Records::Spans || !is_unique(id));
        let mut rows = Vec::new();
        for (name, mut session) in ended
            .filter(|(_, session)| !session.calls.is_empty())
            .sorted_by_key(|(name, session)| (session.first_line, name.clone()))
        {
            let recorded = session.calls.len();
            if session.records == Records::Spans {
                session.calls = sessions::distinct(session.calls, &session.parents);
            }
            if let Some(call) =
                session.calls.iter().find(|call| matches!(call.turn.input, Input::Length { tokens: 0, .. }))
            {
                let id = &call.id;
                return Err(format!(
                    "the call `{id}` of the trace `{name}` has neither its prompt nor its count of input tokens"
                ));
            }
            self.repeats += (recorded - session.calls.len()) as u64;
            self.texts_replaced += session
                .calls
                .iter()
                .filter(|call| call.is_text_replaced && call.turn.input.messages().is_empty())
                .count() as u64;
            rows.push((
                session.first_line,
                Row { session: Some(name), ..sessions::row(session.calls, session.records) },
            ));
        }
        Ok(rows)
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

//! Recognises the items of agents' formats, and holds those of a session until its file has been read.

use std::collections::HashMap;

use serde_json::Value;

use super::{mlperf, otel, tracelab, weka};
use crate::load::workload::file::fields::Fields;
use crate::load::workload::file::messages::{MessageReader, plain};
use crate::load::workload::file::row::Row;

#[derive(Default)]
pub struct Gatherer {
    /// The name of the format that was met.
    pub format: Option<&'static str>,
    traces: u64,
    lines: Sessions<mlperf::Line>,
    rounds: Sessions<tracelab::Round>,
    calls: Sessions<otel::Call>,
    /// Those that are no model call, or one that failed.
    pub other_spans: u64,
}

/// The parts of each session, by its id, with the line of its first.
struct Sessions<T>(HashMap<String, (u64, Vec<T>)>);

impl<T> Default for Sessions<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Sessions<T> {
    fn add(&mut self, id: String, line: u64, part: T) {
        self.0.entry(id).or_insert((line, Vec::new())).1.push(part);
    }

    fn finish(&mut self, session: fn(Vec<T>) -> Row) -> impl Iterator<Item = (u64, Row)> {
        self.0.drain().map(move |(id, (line, parts))| (line, Row { session: Some(id), ..session(parts) }))
    }
}

impl Gatherer {
    /// `None` if the item is of another format. Otherwise the session that it completes, if any.
    pub fn offer(
        &mut self,
        line: u64,
        item: &mut Value,
        reader: &mut MessageReader,
    ) -> Result<Option<Option<Row>>, String> {
        let fields =
            |item: &mut Value| Fields::new(item.as_object_mut().map(std::mem::take).unwrap_or_default());
        if weka::is_trace(item) {
            (self.format, self.traces) = (Some("Weka"), self.traces + 1);
            return Ok(Some(Some(weka::session(fields(item), self.traces)?)));
        } else if let Some(id) = mlperf::conversation_of(item).map(plain) {
            self.format = Some("MLPerf");
            self.lines.add(id, line, mlperf::line(fields(item), reader)?);
        } else if let Some(id) = tracelab::session_of(item).map(plain) {
            self.format = Some("TraceLab");
            self.rounds.add(id, line, tracelab::round(fields(item))?);
        } else if let Some(spans) = otel::spans_in(item) {
            self.format = Some("OpenTelemetry");
            for (span, number) in spans.into_iter().zip(1_u64..) {
                match otel::call(span, reader).map_err(|cause| format!("span {number}: {cause}"))? {
                    Some(call) => self.calls.add(otel::trace_of(span), line, call),
                    None => self.other_spans += 1,
                }
            }
        } else {
            return Ok(None);
        }
        Ok(Some(None))
    }

    /// The sessions that were held, each with its first line and in that order.
    pub fn finish(&mut self) -> Vec<(u64, Row)> {
        let mut rows: Vec<_> = (self.lines.finish(mlperf::session))
            .chain(self.rounds.finish(tracelab::session))
            .chain(self.calls.finish(otel::session))
            .collect();
        rows.sort_by(|(line, row), (other_line, other)| {
            (line, &row.session).cmp(&(other_line, &other.session))
        });
        rows
    }
}

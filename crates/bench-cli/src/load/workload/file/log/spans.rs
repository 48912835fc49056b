//! A traced call as a row of a log. The layouts of agents' files say where most of its values are.

use serde_json::Value;

use super::row::{Cell, Column, Row};
use crate::load::workload::file::TimeUnit;
use crate::load::workload::file::agents::{self, DURATION, FAILURE, KIND, Layout, select};
use crate::load::workload::file::fields::{Field, plain};
use crate::load::workload::file::names::{self, Meaning};

/// What a replay has no use for. The conventions give their lengths of time in seconds.
const PATHS: [(Column, &str); 7] = [
    (
        Column::FirstToken,
        "completion_start_time first_token_time gen_ai.completion_start_time langfuse.observation.completion_start_time \
         events.*.name=first_token|first_token_stream_event|new_token.time_unix_nano|timestamp|time",
    ),
    (
        Column::Ttft,
        "gen_ai.response.time_to_first_chunk gen_ai.response.time_to_first_token gen_ai.latency.time_to_first_token \
         gen_ai.server.time_to_first_token",
    ),
    (Column::Team, "metadata.user_api_key_team_alias metadata.team team.name team.id team tenant.id tenant"),
    (Column::KeyAlias, "metadata.user_api_key_alias"),
    (Column::User, "user.id enduser.id user_id"),
    (Column::Model, "gen_ai.request.model gen_ai.response.model llm.model_name provided_model_name model"),
    (Column::Worker, "metadata.worker metadata.api_base k8s.pod.name server.address"),
];

pub fn row(span: &Value, layout: &Layout) -> Row {
    let (mut fields, tree, mut row) = (agents::fields_of(span, layout), agents::tree(span), Row::default());
    let mut put = |column, name: &str, unit, value| {
        row.put(column, Cell { name: name.into(), meaning: Meaning { unit, ..Meaning::default() }, value })
    };
    let is_call = agents::is_model_call(&agents::take_id(&mut fields, KIND), &fields);
    put(Column::CallType, "kind", None, if is_call { "chat" } else { "tool" }.into());
    put(Column::Error, "error", None, fields.has(FAILURE).into());
    let unit_of = |name: &str| name.ends_with("nano").then_some(TimeUnit::NANOSECONDS);
    for (column, names) in
        [(Column::Start, names::TIME), (Column::End, names::END), (Column::Latency, DURATION)]
    {
        if let Some(Field { name, value, .. }) = fields.take(names) {
            put(column, &name, if names == DURATION { Some(layout.unit) } else { unit_of(&name) }, value);
        }
    }
    let mut counts = Vec::new();
    for (column, names) in [
        (Column::Input, names::INPUT_LENGTH),
        (Column::Output, names::OUTPUT_LENGTH),
        (Column::Cached, names::CACHED),
    ] {
        let sum =
            fields.take_all(names).iter().filter_map(|part| part.tokens().ok()).reduce(u32::saturating_add);
        counts.push(sum);
        put(column, "tokens", None, sum.into());
    }
    // A client's span and the server's have different ids, and the same trace and counts.
    let trace = fields.take(names::SESSION).map(|id| format!("{} {:?}", plain(&id.value), &counts[..2]));
    put(Column::Id, "id", None, trace.into());
    for (column, paths) in PATHS {
        let found = paths.split_whitespace().find_map(|path| Some((path, *select(&tree, path).first()?)));
        if let Some((path, value)) = found {
            put(column, path, (column == Column::Ttft).then_some(TimeUnit::SECONDS), value.clone());
        }
    }
    row
}

//! Picks a log's columns out of its rows, by their names and at any depth, and skips the rest unread.

use std::sync::Arc;

use foldhash::HashMap;
use serde::de::{
    self, Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::Value;

use super::row::{Cell, Column, Row};
use crate::load::workload::file::TimeUnit;
use crate::load::workload::file::names::{self, Meaning, Names, is_among, key};

/// Of several that a row has, the first here is used.
const NAMES: [(Column, &[Names]); 19] = [
    (
        Column::Start,
        &["start_time started_at start start_timestamp request_start request_time received_at", names::TIME],
    ),
    (
        Column::FirstToken,
        &[
            "completion_start_time first_token_time first_token_at first_token_timestamp first_token first_chunk_time first_byte_time",
        ],
    ),
    (Column::End, &[names::END, "end finish_time completion_time response_end last_token_time"]),
    (Column::Ttft, &["ttft time_to_first_token first_token_latency ttfb"]),
    (
        Column::Latency,
        &["e2e e2e_latency latency total_latency request_duration duration total_time response_time elapsed"],
    ),
    (Column::Input, &[names::INPUT_LENGTH, "tokens_in"]),
    (Column::Cached, &[names::CACHED, "cached_prompt_tokens"]),
    (Column::Output, &[names::OUTPUT_LENGTH, "tokens_out"]),
    (Column::Id, &["request_id id"]),
    (Column::Status, &["status status_code http_status success"]),
    (Column::Error, &["error error_message error_type"]),
    (Column::CallType, &["call_type"]),
    (Column::GatewayHit, &["cache_hit"]),
    (Column::KeyAlias, &["user_api_key_alias key_alias api_key_alias"]),
    (
        Column::Team,
        &[
            "user_api_key_team_alias team_alias team team_name tenant team_id tenant_id organization project app application",
            names::CLASS,
        ],
    ),
    (Column::Key, &["api_key key api_key_id api_key_hash user_api_key key_id"]),
    (Column::User, &["end_user user user_id username user_email email customer"]),
    (Column::Model, &["model model_name model_group"]),
    (Column::Worker, &["worker worker_id replica pod pod_name instance backend upstream api_base"]),
];
/// Objects that hold more of a row's values, some as JSON in a text.
const HOLDERS: Names =
    "metadata usage usage_object additional_usage_values prompt_tokens_details input_tokens_details";
/// No log nests those deeper, and none has more names.
const DEEPEST: usize = 4;
const MOST_NAMES: usize = 10_000;

#[derive(Clone)]
enum Use {
    Column(Column, Arc<str>, Meaning),
    Holder,
    None,
}

/// What each spelling that was met stands for.
#[derive(Default)]
pub struct Columns(HashMap<String, Use>);

fn use_of(name: &str) -> Use {
    let of_column = |(column, lists): &(Column, &[Names])| {
        let is_time = (*column as usize) <= Column::Latency as usize;
        let units = || [""].into_iter().chain(TimeUnit::spellings().filter(|_| is_time));
        lists.iter().flat_map(|names| names.split(' ')).enumerate().find_map(|(rank, known)| {
            let unit = units().find(|unit| key(known).chain(key(unit)).eq(key(name)))?;
            Some(Use::Column(*column, name.into(), Meaning { names: "", rank, unit: unit.parse().ok() }))
        })
    };
    NAMES.iter().find_map(of_column).unwrap_or(if is_among(name, HOLDERS) { Use::Holder } else { Use::None })
}

pub fn is_used(name: &str) -> bool {
    !matches!(use_of(name), Use::None)
}

impl Columns {
    fn get(&mut self, name: &str) -> Use {
        self.0.get(name).cloned().unwrap_or_else(|| {
            let found = use_of(name);
            self.0.extend((self.0.len() < MOST_NAMES).then(|| (name.to_owned(), found.clone())));
            found
        })
    }

    pub fn fill<'de, D: Deserializer<'de>>(&mut self, row: &mut Row, object: D) -> Result<(), D::Error> {
        row.clear();
        object.deserialize_map(Picker { columns: self, row, depth: 0 })
    }

    pub fn fill_from_cells(&mut self, row: &mut Row, names: &csv::StringRecord, cells: &csv::StringRecord) {
        row.clear();
        for (name, cell) in names.iter().zip(cells).filter(|(_, cell)| !cell.is_empty()) {
            match self.get(name) {
                Use::Column(column, name, meaning) => {
                    row.put(column, Cell { name, meaning, value: cell.into() })
                }
                Use::Holder => Picker { columns: self, row, depth: 1 }.open(cell),
                Use::None => {}
            }
        }
    }
}

struct Picker<'a> {
    columns: &'a mut Columns,
    row: &'a mut Row,
    depth: usize,
}

impl Picker<'_> {
    /// A text that is no JSON holds nothing of ours.
    fn open(self, text: &str) {
        let _ = serde_json::Deserializer::from_str(text).deserialize_map(self);
    }
}

impl<'de> DeserializeSeed<'de> for &mut Columns {
    type Value = Named;

    fn deserialize<D: Deserializer<'de>>(self, name: D) -> Result<Named, D::Error> {
        name.deserialize_str(self)
    }
}

pub struct Named(Use);

impl Visitor<'_> for &mut Columns {
    type Value = Named;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a name")
    }

    fn visit_str<E>(self, name: &str) -> Result<Named, E> {
        Ok(Named(self.get(name)))
    }
}

impl<'de> DeserializeSeed<'de> for Picker<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, holder: D) -> Result<(), D::Error> {
        holder.deserialize_any(self)
    }
}

macro_rules! pass_over {
    ($($visit:ident($($kind:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $kind)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for Picker<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(Named(found)) = entries.next_key_seed(&mut *self.columns)? {
            match found {
                // A holder's times, ids and states are those of something else.
                Use::Column(column, name, meaning) if self.depth == 0 || column.may_be_nested() => {
                    self.row.put(column, Cell { name, meaning, value: entries.next_value::<Value>()? })
                }
                Use::Holder if self.depth < DEEPEST => entries.next_value_seed(Picker {
                    columns: self.columns,
                    row: self.row,
                    depth: self.depth + 1,
                })?,
                _ => drop(entries.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.open(text);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<(), A::Error> {
        IgnoredAny::deserialize(de::value::SeqAccessDeserializer::new(list)).map(drop)
    }

    pass_over!(visit_unit(), visit_bool(bool), visit_u64(u64), visit_i64(i64), visit_f64(f64));
}

impl Column {
    fn may_be_nested(self) -> bool {
        matches!(self, Self::Input | Self::Cached | Self::Output | Self::KeyAlias | Self::Team | Self::Worker)
    }
}

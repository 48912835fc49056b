//! The rows of a Parquet file, as objects.

use std::cell::Cell;
use std::fs::File;
use std::iter;
use std::ops::ControlFlow;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use parquet::basic::{self, ConvertedType, LogicalType};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::FileMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::file::serialized_reader::ReadOptionsBuilder;
use parquet::record::Field;
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};
use polars_arrow_format::ipc::{self, planus::ReadAsRoot};
use serde_json::{Value, json};

use super::fields::plain;
use super::lines::{BadRow, OnItem, over_the_limit};
use super::parquet_limits::first_too_large;

/// Values that are decoded ahead in each column. The crate's 1,024 would hold that many long prompts at once.
const BATCH: usize = 4;

pub type Cells = Vec<(String, Value)>;

/// Rows are numbered from 1.
pub fn read(file: &File, on_item: &mut OnItem) -> Result<(), BadRow> {
    read_columns(file, &|_| true, &mut |number, cells| {
        on_item(number, Value::from_iter(cells)).map(ControlFlow::Continue)
    })
}

pub fn first_row(file: &File) -> Result<Option<Value>, BadRow> {
    let mut first = None;
    read_columns(file, &|_| true, &mut |_, cells| {
        first = Some(Value::from_iter(cells));
        Ok(ControlFlow::Break(()))
    })?;
    Ok(first)
}

/// The other columns are not unpacked.
pub fn read_columns(
    file: &File,
    is_wanted: &dyn Fn(&str) -> bool,
    on_row: &mut dyn FnMut(u64, Cells) -> Result<ControlFlow<()>, String>,
) -> Result<(), BadRow> {
    let reader = guarded(1, || open(file))?;
    let metadata = reader.metadata().file_metadata();
    let durations = guarded(1, || Ok(durations(metadata).unwrap_or_default()))?;
    let all = metadata.schema().get_fields().iter().zip(durations.into_iter().chain(iter::repeat(None)));
    let columns: Vec<_> = all.filter(|(column, _)| is_wanted(column.name())).collect();
    let projection = || schema_of(columns.iter().map(|(column, _)| Arc::clone(column)).collect());
    let mut number = 1;
    for group in 0..reader.num_row_groups() {
        let group = guarded(number, || reader.get_row_group(group))?;
        if let Some(row) = guarded(number, || first_too_large(file, &*group, is_wanted))? {
            return Err((number + row as u64, over_the_limit()));
        }
        let mut rows = guarded(number, || group.get_row_iter(Some(projection()?)))?.with_batch_size(BATCH);
        while let Some(row) = guarded(number, || rows.next().transpose())? {
            let cells =
                row.into_columns().into_iter().zip(&columns).map(|((name, field), (column, unit))| {
                    (name, time(&field, column, *unit).unwrap_or_else(|| value(&field)))
                });
            if on_row(number, cells.collect()).map_err(|cause| (number, cause))?.is_break() {
                return Ok(());
            }
            number += 1;
        }
    }
    Ok(())
}

fn schema_of(columns: Vec<TypePtr>) -> ParquetResult<Type> {
    Type::group_type_builder("rows").with_fields(columns).build()
}

/// The crate cannot convert DuckDB's intervals, so it is told that they are plain bytes.
fn open(file: &File) -> ParquetResult<SerializedFileReader<File>> {
    let as_written = SerializedFileReader::new(file.try_clone()?)?;
    let readable = |column: &TypePtr| {
        if column.get_basic_info().converted_type() != ConvertedType::INTERVAL {
            return Ok(column.clone());
        }
        let bytes = Type::primitive_type_builder(column.name(), basic::Type::FIXED_LEN_BYTE_ARRAY);
        bytes.with_length(12).with_repetition(column.get_basic_info().repetition()).build().map(Arc::new)
    };
    let columns = as_written.metadata().file_metadata().schema().get_fields().iter().map(readable);
    let schema = schema_of(columns.collect::<ParquetResult<_>>()?)?;
    let options = ReadOptionsBuilder::new().with_parquet_schema(SchemaDescriptor::new(schema.into()).into());
    SerializedFileReader::new_with_options(file.try_clone()?, options.build())
}

/// The unit of each column that is a timedelta. Parquet has no such type, so only Arrow's schema beside it tells.
fn durations(metadata: &FileMetaData) -> Option<Vec<Option<&'static str>>> {
    let entry = metadata.key_value_metadata()?.iter().find(|entry| entry.key == "ARROW:schema")?;
    let bytes = STANDARD.decode(entry.value.as_ref()?).ok()?;
    // A mark and a length stand before the message.
    let message = ipc::MessageRef::read_as_root(bytes.get(8..)?).ok()?;
    let ipc::MessageHeaderRef::Schema(schema) = message.header().ok()?? else { return None };
    let unit = |column: ipc::FieldRef| match column.type_().ok()?? {
        ipc::TypeRef::Duration(duration) => Some(["s", "ms", "us", "ns"][duration.unit().ok()? as usize]),
        _ => None,
    };
    Some(schema.fields().ok()??.iter().map(|column| unit(column.ok()?)).collect())
}

/// A time that the crate gives as a bare number or as bytes, written with its unit.
fn time(field: &Field, column: &Type, duration_unit: Option<&str>) -> Option<Value> {
    let text = match (field, column.get_basic_info().logical_type_ref()) {
        (Field::Long(nanos), Some(LogicalType::Timestamp { .. })) => return Some(date(nanos / 1000)),
        (Field::Long(nanos), Some(LogicalType::Time { .. })) => format!("{nanos}ns"),
        (Field::Long(count), _) => format!("{count}{}", duration_unit?),
        (Field::Bytes(bytes), _) if column.get_physical_type() == basic::Type::FIXED_LEN_BYTE_ARRAY => {
            let (&[months, days, millis], []) = bytes.data().as_chunks() else { return None };
            let [months, days, millis] = [months, days, millis].map(u32::from_le_bytes);
            format!("{months} months {days} days {millis}ms")
        }
        _ => return None,
    };
    Some(text.into())
}

fn date(micros: i64) -> Value {
    jiff::Timestamp::from_microsecond(micros).map_or(Value::Null, |at| at.to_string().into())
}

/// The crate panics on some damage, and on column types that it cannot convert. That is a bad file, so it is
/// reported as one, without the panic's own message.
fn guarded<T>(row: u64, read: impl FnOnce() -> ParquetResult<T>) -> Result<T, BadRow> {
    thread_local!(static IS_READING: Cell<bool> = const { Cell::new(false) });
    static QUIET_HOOK: Once = Once::new();
    QUIET_HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_READING.get() {
                usual(info);
            }
        }));
    });
    IS_READING.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    IS_READING.set(false);
    let damaged = |_| Err(ParquetError::General("it is damaged, or has a column of an unusual type".into()));
    outcome.unwrap_or_else(damaged).map_err(|error| {
        (row, format!("cannot read it as Parquet: {}", crate::data::text::excerpt(&error.to_string(), 200)))
    })
}

fn value(field: &Field) -> Value {
    match field {
        Field::Null => Value::Null,
        Field::Bool(flag) => (*flag).into(),
        Field::Long(number) => (*number).into(),
        Field::Float(number) => (*number).into(),
        Field::Double(number) => (*number).into(),
        Field::Str(text) => text.as_str().into(),
        // Some writers do not mark their text as such.
        Field::Bytes(bytes) => match bytes.as_utf8() {
            Ok(text) if !text.contains('\0') => text.into(),
            _ => json!({"bytes": format!("data:;base64,{}", STANDARD.encode(bytes))}),
        },
        Field::Date(days) => date(i64::from(*days).saturating_mul(86_400_000_000)),
        Field::TimeMillis(millis) => date(i64::from(*millis) * 1000),
        Field::TimestampMillis(millis) => date(millis.saturating_mul(1000)),
        Field::TimeMicros(micros) | Field::TimestampMicros(micros) => date(*micros),
        Field::Group(row) => {
            row.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect()
        }
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        Field::MapInternal(map) => {
            map.entries().iter().map(|(key, field)| (plain(&value(key)), value(field))).collect()
        }
        // Decimals, and the other widths of numbers.
        number => {
            number.to_string().trim_end_matches('.').parse().unwrap_or_else(|_| number.to_string().into())
        }
    }
}

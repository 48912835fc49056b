//! The rows of a Parquet file, as objects.

use std::cell::Cell;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use parquet::basic::Compression;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use serde_json::Value;

use super::lines::{BadRow, OnItem};

/// Values that are decoded ahead in each column. The crate's 1,024 would hold that many long prompts at once.
const BATCH: usize = 64;

pub struct ParquetFile(SerializedFileReader<File>);

impl ParquetFile {
    pub fn open(file: File) -> Result<Self, String> {
        let reader = guarded(|| SerializedFileReader::new(file))?;
        let codecs = reader.metadata().row_groups().iter().flat_map(|group| group.columns());
        for codec in codecs.map(|column| column.compression()) {
            let name = match codec {
                Compression::UNCOMPRESSED | Compression::SNAPPY | Compression::GZIP(_) => continue,
                Compression::ZSTD(_) => "zstd",
                Compression::BROTLI(_) => "Brotli",
                Compression::LZ4 | Compression::LZ4_RAW => "LZ4",
                Compression::LZO => "LZO",
            };
            return Err(format!("it is Parquet compressed with {name}; write it again with snappy or gzip"));
        }
        Ok(Self(reader))
    }

    /// Rows are numbered from 1.
    pub fn read(&self, on_item: &mut OnItem) -> Result<(), BadRow> {
        let mut rows =
            guarded(|| self.0.get_row_iter(None)).map_err(|cause| (1, cause))?.with_batch_size(BATCH);
        let mut number = 1;
        while let Some(row) = guarded(|| rows.next().transpose()).map_err(|cause| (number, cause))? {
            on_item(number, object(&row)).map_err(|cause| (number, cause))?;
            number += 1;
        }
        Ok(())
    }
}

/// The crate panics on some damage, and on column types that it cannot convert. That is a bad file, so it is
/// reported as one, without the panic's own message.
fn guarded<T>(read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T, String> {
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
    let cause = match outcome {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => crate::data::text::excerpt(&error.to_string(), 200),
        Err(_) => "it is damaged, or has a column of an unusual type".into(),
    };
    Err(format!("cannot read it as Parquet: {cause}"))
}

fn object(row: &Row) -> Value {
    Value::Object(row.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect())
}

fn value(field: &Field) -> Value {
    let date =
        |micros| jiff::Timestamp::from_microsecond(micros).map_or(Value::Null, |at| at.to_string().into());
    match field {
        Field::Null => Value::Null,
        Field::Bool(flag) => (*flag).into(),
        Field::Byte(number) => (*number).into(),
        Field::Short(number) => (*number).into(),
        Field::Int(number) => (*number).into(),
        Field::Long(number) => (*number).into(),
        Field::UByte(number) => (*number).into(),
        Field::UShort(number) => (*number).into(),
        Field::UInt(number) => (*number).into(),
        Field::ULong(number) => (*number).into(),
        Field::Float16(number) => number.to_f64().into(),
        Field::Float(number) => (*number).into(),
        Field::Double(number) => (*number).into(),
        Field::Decimal(_) => field.to_string().into(),
        Field::Str(text) => text.as_str().into(),
        // Some writers do not mark their text as such.
        Field::Bytes(bytes) => {
            bytes.as_utf8().map_or_else(|_| serde_json::json!({"bytes": bytes.len()}), Value::from)
        }
        Field::Date(days) => date(i64::from(*days).saturating_mul(86_400_000_000)),
        Field::TimeMillis(millis) => date(i64::from(*millis) * 1000),
        Field::TimestampMillis(millis) => date(millis.saturating_mul(1000)),
        Field::TimeMicros(micros) | Field::TimestampMicros(micros) => date(*micros),
        Field::Group(row) => object(row),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        Field::MapInternal(map) => {
            let key = |key: &Field| if let Field::Str(text) = key { text.clone() } else { key.to_string() };
            Value::Object(map.entries().iter().map(|(name, field)| (key(name), value(field))).collect())
        }
    }
}

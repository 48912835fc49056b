//! Writes the rows of requests as Parquet.

use std::io::{self, Write};
use std::sync::Arc;

use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType, DoubleType, Int64Type};
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::rows::{COLUMNS, Column, Row};

/// About 20 MB are held at once.
const ROWS_IN_A_GROUP: usize = 1 << 16;

/// One column of the current group. Only the list of its own type is used.
#[derive(Default)]
struct Values {
    /// For each row, 1 if it has a value.
    present: Vec<i16>,
    texts: Vec<ByteArray>,
    counts: Vec<i64>,
    numbers: Vec<f64>,
}

pub struct Table<'a> {
    out: &'a mut dyn Write,
    /// It needs an output that can be sent to other threads, so it fills a buffer that is emptied after each group.
    writer: SerializedFileWriter<Vec<u8>>,
    columns: [Values; COLUMNS.len()],
}

impl<'a> Table<'a> {
    pub fn new(out: &'a mut dyn Write) -> Result<Self> {
        let fields = COLUMNS.map(|(name, column)| match column {
            Column::Text(_) => format!("optional binary {name} (STRING);"),
            Column::Count(_) => format!("optional int64 {name};"),
            Column::Number(_) => format!("optional double {name};"),
            Column::Time(_) => format!("optional int64 {name} (TIMESTAMP(MICROS, true));"),
        });
        let schema = parse_message_type(&format!("message request {{ {} }}", fields.concat()))?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let writer = SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::new(properties))?;
        Ok(Self { out, writer, columns: std::array::from_fn(|_| Values::default()) })
    }

    pub fn add(&mut self, row: &Row) -> io::Result<()> {
        for ((_, column), values) in COLUMNS.iter().zip(&mut self.columns) {
            let added = match column {
                Column::Text(of) => of(row).map(|text| values.texts.push(text.into_bytes().into())),
                Column::Count(of) | Column::Time(of) => of(row).map(|count| values.counts.push(count)),
                Column::Number(of) => of(row).map(|number| values.numbers.push(number)),
            };
            values.present.push(added.is_some().into());
        }
        if self.columns[0].present.len() == ROWS_IN_A_GROUP {
            self.end_group().map_err(io::Error::other)?;
            self.out.write_all(&std::mem::take(self.writer.inner_mut()))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        if !self.columns[0].present.is_empty() {
            self.end_group().map_err(io::Error::other)?;
        }
        self.out.write_all(&self.writer.into_inner().map_err(io::Error::other)?)
    }

    fn end_group(&mut self) -> Result<()> {
        let mut group = self.writer.next_row_group()?;
        for ((_, column), values) in COLUMNS.iter().zip(&mut self.columns) {
            let Some(mut writer) = group.next_column()? else { break };
            let Values { present, texts, counts, numbers } = std::mem::take(values);
            match column {
                Column::Text(_) => writer.typed::<ByteArrayType>().write_batch(&texts, Some(&present), None),
                Column::Number(_) => writer.typed::<DoubleType>().write_batch(&numbers, Some(&present), None),
                _ => writer.typed::<Int64Type>().write_batch(&counts, Some(&present), None),
            }?;
            writer.close()?;
        }
        group.close().map(drop)
    }
}

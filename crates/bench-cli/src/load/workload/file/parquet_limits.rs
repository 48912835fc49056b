//! Measures a Parquet file's rows before they are built. A few bytes of it can stand for gigabytes.

use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;

use bytes::Bytes;
use parquet::column::page::PageReader;
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{AsBytes, DataType};
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::{ChunkReader, Length, RowGroupReader, SerializedPageReader};
use prost::encoding::decode_varint;

use super::lines::LARGEST_ROW;

/// A page is unpacked whole. Writers aim at 1 MB, and DuckDB at 100.
const LARGEST_PAGE: usize = 256 << 20;
/// What an item of a list counts for, beside its bytes.
const ITEM_BYTES: usize = 16;

/// The place in `group` of a row that is over the limit.
pub fn first_too_large(
    file: &File,
    group: &dyn RowGroupReader,
    is_wanted: &dyn Fn(&str) -> bool,
) -> Result<Option<usize>> {
    let (headers, rows) = (Arc::new(PageHeaders(file.try_clone()?)), group.metadata().num_rows() as usize);
    let mut sizes = Vec::new();
    for (place, column) in group.metadata().columns().iter().enumerate() {
        if !column.column_path().parts().first().is_some_and(|name| is_wanted(name)) {
            continue;
        }
        // It cannot tell which, so it names the group's first.
        if (column.num_values() as usize / rows.max(1)).saturating_mul(ITEM_BYTES) > LARGEST_ROW {
            return Ok(Some(0));
        }
        let mut pages = SerializedPageReader::new(headers.clone(), column, rows, None)?;
        while let Some(page) = pages.peek_next_page()? {
            check_page(page.num_levels.unwrap_or(0).saturating_mul(ITEM_BYTES))?;
            pages.skip_next_page()?;
        }
        let too_large = match group.get_column_reader(place)? {
            ColumnReader::ByteArrayColumnReader(reader) => add_sizes(reader, &mut sizes),
            ColumnReader::FixedLenByteArrayColumnReader(reader) => add_sizes(reader, &mut sizes),
            _ if column.column_descr().max_rep_level() == 0 => continue,
            ColumnReader::BoolColumnReader(reader) => add_sizes(reader, &mut sizes),
            ColumnReader::Int32ColumnReader(reader) => add_sizes(reader, &mut sizes),
            ColumnReader::Int64ColumnReader(reader) => add_sizes(reader, &mut sizes),
            ColumnReader::Int96ColumnReader(reader) => add_sizes(reader, &mut sizes),
            ColumnReader::FloatColumnReader(reader) => add_sizes(reader, &mut sizes),
            ColumnReader::DoubleColumnReader(reader) => add_sizes(reader, &mut sizes),
        }?;
        if too_large.is_some() {
            return Ok(too_large);
        }
    }
    Ok(None)
}

/// Adds a column to each row's size, and stops at one over the limit. Texts only point into their page.
fn add_sizes<T: DataType>(mut column: ColumnReaderImpl<T>, sizes: &mut Vec<usize>) -> Result<Option<usize>> {
    let (mut defined, mut repeated, mut values, mut row) = (Vec::new(), Vec::new(), Vec::new(), 0);
    while let (1.., _, items) =
        column.read_records(1, Some(&mut defined), Some(&mut repeated), &mut values)?
    {
        sizes.resize(sizes.len().max(row + 1), 0);
        sizes[row] +=
            items * ITEM_BYTES + values.drain(..).map(|value| value.as_bytes().len()).sum::<usize>();
        if sizes[row] > LARGEST_ROW {
            return Ok(Some(row));
        }
        defined.clear();
        repeated.clear();
        row += 1;
    }
    Ok(None)
}

fn check_page(bytes: usize) -> Result<()> {
    let (page, row) = (LARGEST_PAGE >> 20, LARGEST_ROW >> 20);
    let cause = || {
        format!(
            "a page is over the limit of {page} MiB; keep rows under {row} MiB, and write smaller row groups"
        )
    };
    if bytes > LARGEST_PAGE { Err(ParquetError::General(cause())) } else { Ok(()) }
}

/// Looks at each page's header as the crate comes to it, since the crate does not tell a page's unpacked size.
struct PageHeaders(File);

impl Length for PageHeaders {
    fn len(&self) -> u64 {
        self.0.len()
    }
}

impl ChunkReader for PageHeaders {
    type T = BufReader<File>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        // In Thrift's compact form: a tag, the page's type, a tag, and twice the size. A footer always follows.
        let mut size = self.get_bytes(start + 3, 5)?;
        check_page(decode_varint(&mut size).map_or(usize::MAX, |twice| twice as usize / 2))?;
        self.0.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        self.0.get_bytes(start, length)
    }
}

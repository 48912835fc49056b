//! From a file as it was saved to Parquet or a stream of UTF-8. Pipes work too.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::data::text::NOT_UTF_8;

/// How much of a file's start is looked at to recognise it.
const HEAD: u64 = 256 << 10;

/// The first bytes of formats that are refused, and their names.
const REFUSED: &[(&[u8], &str)] = &[
    (b"PK\x03\x04", "a zip archive or an Excel workbook"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook"),
    (b"ARROW1", "an Arrow file"),
    (b"\xff\xff\xff\xff", "an Arrow stream"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"BZh91AY", "compressed with bzip2"),
    (b"\xfd7zXZ", "compressed with xz"),
    (b"SQLite format 3", "an SQLite database"),
    (b"Obj\x01", "an Avro file"),
    (b"\x80\x04", "a Python pickle"),
    (b"\x80\x05", "a Python pickle"),
    (b"\x93NUMPY", "a NumPy array"),
    (b"%PDF-", "a PDF document"),
];
pub const READABLE: &str = "llmbench reads JSON, JSONL, CSV and plain text, gzipped or not, and Parquet";

pub enum Opened {
    Text(TextFile),
    Parquet(File),
}

pub struct TextFile {
    /// The start of the text, which `reader` still has before it.
    pub head: String,
    pub reader: Box<dyn BufRead>,
}

pub fn open(path: &Path) -> io::Result<Opened> {
    let file = File::open(path)?;
    let mut seekable = file.metadata()?.is_file().then(|| file.try_clone()).transpose()?;
    let (mut head, mut reader) = peek(file)?;
    if head.starts_with(&[0x1f, 0x8b]) {
        (head, reader) = peek(flate2::read::MultiGzDecoder::new(reader))?;
        seekable = None;
    }
    if head.starts_with(b"PAR1") {
        // Parquet's index is at its end.
        let copy = || {
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut reader, &mut copy).map(|_| copy)
        };
        return seekable.map_or_else(copy, Ok).map(Opened::Parquet);
    }
    if let Some((_, format)) = REFUSED.iter().find(|(magic, _)| head.starts_with(magic)) {
        return Err(io::Error::other(format!("it is {format}, not a text file; {READABLE}")));
    }
    // Passed through, damaged UTF-8 is reported with its line instead of being replaced.
    let (head, reader) =
        peek(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader))?;
    if head.contains(&0) {
        return Err(io::Error::other(format!("{NOT_UTF_8}. {READABLE}")));
    }
    Ok(Opened::Text(TextFile {
        head: String::from_utf8_lossy(&head).into_owned(),
        reader: Box::new(BufReader::with_capacity(1 << 16, reader)),
    }))
}

/// Reads the start without seeking.
fn peek(mut reader: impl Read + 'static) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut head = Vec::new();
    reader.by_ref().take(HEAD).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(reader))))
}

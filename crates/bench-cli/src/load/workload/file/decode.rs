//! From a file as it was saved to a stream of UTF-8: unzipped, transcoded, without its byte order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// How much of a file's start is looked at to recognise it.
const HEAD: u64 = 256 << 10;

pub struct Decoded {
    /// The start of the text, which `reader` still has before it.
    pub head: String,
    pub reader: Box<dyn BufRead>,
}

pub fn open(path: &Path) -> io::Result<Decoded> {
    let (mut head, mut reader) = peek(File::open(path)?)?;
    if head.starts_with(&[0x1f, 0x8b]) {
        (head, reader) = peek(flate2::read::MultiGzDecoder::new(reader))?;
    }
    let encoding = encoding_of(&head)?;
    if encoding == Some(WINDOWS_1252) {
        log::info!("note: {} is not UTF-8; reading it as Windows-1252", path.display());
    }
    let mut transcoder = DecodeReaderBytesBuilder::new();
    let (head, reader) =
        peek(transcoder.encoding(encoding).utf8_passthru(true).strip_bom(true).build(reader))?;
    Ok(Decoded {
        head: String::from_utf8_lossy(&head).into_owned(),
        reader: Box::new(BufReader::with_capacity(1 << 16, reader)),
    })
}

/// Reads the start without seeking, so that pipes work too.
fn peek(mut reader: impl Read + 'static) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut head = Vec::new();
    reader.by_ref().take(HEAD).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(reader))))
}

/// `None` for UTF-8, and wherever a byte order mark speaks for itself.
fn encoding_of(head: &[u8]) -> io::Result<Option<&'static Encoding>> {
    let is_broken_utf8 = str::from_utf8(head).is_err_and(|error| error.error_len().is_some());
    let has_sound_utf8 = || head.utf8_chunks().any(|chunk| !chunk.valid().is_ascii());
    match head {
        _ if Encoding::for_bom(head).is_some() => Ok(None),
        [1..=255, 0, 1..=255, 0, ..] => Ok(Some(UTF_16LE)),
        [0, 1..=255, 0, 1..=255, ..] => Ok(Some(UTF_16BE)),
        _ if head.starts_with(b"PAR1") || head.starts_with(b"PK\x03\x04") || head.contains(&0) => Err(
            io::Error::other("it is not a text file; export it as JSON, JSONL or CSV, gzipped if you like"),
        ),
        // One bad byte among sound characters is damage, and is reported with its line.
        _ if is_broken_utf8 && !has_sound_utf8() => Ok(Some(WINDOWS_1252)),
        _ => Ok(None),
    }
}

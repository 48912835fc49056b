//! Splits bytes into whole, valid, bounded lines that end in LF, CRLF or CR.

use super::limit::{SIZE_LIMIT, append, too_large, utf8};
use crate::data::record::{Fault, FaultKind};

/// Receives each message; returns `false` to hear no more.
pub type OnMessage<'a> = dyn FnMut(&str) -> Result<bool, Fault> + 'a;

#[derive(Default)]
pub struct Lines {
    /// The start of a line whose end has not arrived. Lines that lie within one read are never copied.
    partial: Vec<u8>,
    after_cr: bool,
    past_first_line: bool,
}

impl Lines {
    pub fn feed(&mut self, mut bytes: &[u8], on_line: &mut OnMessage) -> Result<(), Fault> {
        while !bytes.is_empty() {
            if std::mem::take(&mut self.after_cr) && bytes[0] == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) else {
                return append(&mut self.partial, bytes, "a line");
            };
            self.after_cr = bytes[end] == b'\r';
            if !self.complete(&bytes[..end], on_line)? {
                break;
            }
            bytes = &bytes[end + 1..];
        }
        Ok(())
    }

    /// Hands over a last line that has no ending. Gives `on_line`'s answer.
    pub fn finish(&mut self, on_line: &mut OnMessage) -> Result<bool, Fault> {
        if str::from_utf8(&self.partial).is_err_and(|error| error.error_len().is_none()) {
            return Err(Fault::new(FaultKind::Truncated, "the stream ended inside a character"));
        }
        if self.partial.is_empty() { Ok(true) } else { self.complete(&[], on_line) }
    }

    fn complete(&mut self, tail: &[u8], on_line: &mut OnMessage) -> Result<bool, Fault> {
        if self.partial.len() + tail.len() > SIZE_LIMIT {
            return Err(too_large("a line"));
        }
        let line = if self.partial.is_empty() {
            utf8(tail)?
        } else {
            self.partial.extend_from_slice(tail);
            utf8(&self.partial)?
        };
        let is_first = !std::mem::replace(&mut self.past_first_line, true);
        let wanted = on_line(if is_first { line.strip_prefix('\u{feff}').unwrap_or(line) } else { line });
        self.partial.clear();
        wanted
    }
}

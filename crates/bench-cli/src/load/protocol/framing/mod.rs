//! Cuts the bytes of a reply into messages, however the network happened to split them.

mod grpc;
mod lines;
mod sse;

use crate::data::record::{Fault, FaultKind};
pub use grpc::{Frames, frame};
use lines::Lines;
use sse::Events;

/// The most that one line, one event, one whole body or one answer's text may hold.
pub const SIZE_LIMIT: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Sse,
    /// One JSON object a line.
    Lines,
    /// Binary messages, each after its length. `Frames` cuts these, whether or not the reply is streamed.
    Grpc,
    /// The body is one message.
    Whole,
}

/// Receives each message; returns `false` to hear no more.
pub type OnMessage<'a> = dyn FnMut(&str) -> Result<bool, Fault> + 'a;

pub struct Framer {
    framing: Framing,
    lines: Lines,
    events: Events,
    body: Vec<u8>,
    /// Whether a byte other than white space has arrived.
    begun: bool,
}

impl Framer {
    pub fn new(framing: Framing) -> Self {
        Self { framing, lines: Lines::default(), events: Events::default(), body: Vec::new(), begun: false }
    }

    pub fn is_whole(&self) -> bool {
        self.framing == Framing::Whole
    }

    pub fn feed(&mut self, bytes: &[u8], on_message: &mut OnMessage) -> Result<(), Fault> {
        if !self.begun
            && let Some(first) = bytes.trim_ascii_start().first()
        {
            self.begun = true;
            // Some servers ignore `stream`, or report an error as plain JSON under status 200.
            if self.framing == Framing::Sse && *first == b'{' {
                self.framing = Framing::Whole;
            }
        }
        match self.framing {
            Framing::Sse => self.lines.feed(bytes, &mut |line| self.events.line(line, on_message)),
            Framing::Lines => self.lines.feed(bytes, &mut |line| {
                if line.trim_ascii().is_empty() { Ok(true) } else { on_message(line) }
            }),
            Framing::Whole | Framing::Grpc => append(&mut self.body, bytes, "the body"),
        }
    }

    /// Hands over what the end of the body completes.
    pub fn finish(&mut self, on_message: &mut OnMessage) -> Result<(), Fault> {
        match self.framing {
            Framing::Whole if !self.begun => Err(Fault::new(FaultKind::Empty, "the reply had no body")),
            Framing::Whole | Framing::Grpc => {
                on_message(utf8(&self.body)?.trim_start_matches('\u{feff}')).map(drop)
            }
            Framing::Lines => {
                let mut last_line = |line: &str| match serde_json::from_str::<serde::de::IgnoredAny>(line) {
                    _ if line.trim_ascii().is_empty() => Ok(true),
                    Err(error) if error.is_eof() => {
                        Err(Fault::new(FaultKind::Truncated, "the stream ended inside a line"))
                    }
                    _ => on_message(line),
                };
                self.lines.finish(&mut last_line).map(drop)
            }
            Framing::Sse => {
                // An end marker is whole even without its blank line; anything else may have been cut.
                if self.lines.finish(&mut |line| self.events.line(line, on_message))? {
                    match self.events.unfinished() {
                        Some("[DONE]") => drop(on_message("[DONE]")?),
                        Some(_) => {
                            return Err(Fault::new(FaultKind::Truncated, "the stream ended inside an event"));
                        }
                        None => {}
                    }
                }
                Ok(())
            }
        }
    }
}

fn too_large(what: &str) -> Fault {
    Fault::new(FaultKind::TooLarge, format!("{what} is over llmbench's limit of {} MiB", SIZE_LIMIT >> 20))
}

fn append(buffer: &mut Vec<u8>, bytes: &[u8], what: &str) -> Result<(), Fault> {
    if buffer.len() + bytes.len() > SIZE_LIMIT {
        return Err(too_large(what));
    }
    buffer.extend_from_slice(bytes);
    Ok(())
}

fn utf8(bytes: &[u8]) -> Result<&str, Fault> {
    str::from_utf8(bytes).map_err(|_| Fault::new(FaultKind::BadResponse, "the reply is not valid UTF-8"))
}

//! Cuts a reply that is text into messages.

use super::limit::{SIZE_LIMIT, VECTORS_LIMIT, append_up_to, utf8};
use super::lines::{Lines, OnMessage};
use super::sse::Events;
use crate::data::record::{Fault, FaultKind};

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

pub struct Framer {
    framing: Framing,
    lines: Lines,
    events: Events,
    body: Vec<u8>,
    /// Whether a byte other than white space has arrived.
    begun: bool,
    body_limit: usize,
}

impl Framer {
    pub fn new(framing: Framing) -> Self {
        Self {
            framing,
            lines: Lines::default(),
            events: Events::default(),
            body: Vec::new(),
            begun: false,
            body_limit: SIZE_LIMIT,
        }
    }

    pub fn for_vectors() -> Self {
        Self { body_limit: VECTORS_LIMIT, ..Self::new(Framing::Whole) }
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
            Framing::Whole | Framing::Grpc => {
                append_up_to(self.body_limit, &mut self.body, bytes, "the body")
            }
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
                if self.lines.finish(&mut |line| self.events.line(line, on_message))? {
                    self.events.finish(on_message)?;
                }
                Ok(())
            }
        }
    }
}

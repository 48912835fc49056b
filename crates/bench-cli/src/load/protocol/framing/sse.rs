//! Server-sent events, parsed by eventsource-stream.
//!
//! The crate is handed only whole, valid `data` and `event` lines of a bounded event: given anything else it can
//! panic, stall or grow without bound. It gets one line at a time, since it copies its buffer after each, except
//! that an event's last line goes with the blank one. So the usual event, a single line, costs one poll.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use bytes::BytesMut;
use eventsource_stream::{Event, EventStream};
use futures_util::{Stream, StreamExt};

use super::limit::{SIZE_LIMIT, too_large};
use super::lines::OnMessage;
use crate::data::record::{Fault, FaultKind};
use crate::load::protocol::json;

pub struct Events {
    parser: EventStream<Input>,
    input: Input,
    /// The latest line, held until the next shows whether it ends the event. Its memory is reused.
    held: BytesMut,
    /// Of the lines since the last blank one.
    size: usize,
}

impl Default for Events {
    fn default() -> Self {
        let input = Input::default();
        Self { parser: EventStream::new(input.clone()), input, held: BytesMut::new(), size: 0 }
    }
}

impl Events {
    pub fn line(&mut self, line: &str, on_message: &mut OnMessage) -> Result<bool, Fault> {
        if line.is_empty() {
            return match self.end_event()? {
                Some(event) if event.event == "error" => Err(json::stream_error(&event.data)),
                Some(event) if !event.data.trim_ascii().is_empty() => on_message(&event.data),
                _ => Ok(true),
            };
        }
        // The crate would copy an `id` for every later event, and llmbench never resumes a stream.
        let is_field =
            |name: &str| line.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(':'));
        if is_field("data") || is_field("event") {
            self.size += line.len();
            if self.size > SIZE_LIMIT {
                return Err(too_large("an event"));
            }
            if !self.held.is_empty() {
                self.parse_held()?;
            }
            self.held.reserve(line.len() + "\n\n".len());
            self.held.extend_from_slice(line.as_bytes());
            self.held.extend_from_slice(b"\n");
        }
        Ok(true)
    }

    /// At the end of the body. An end marker is whole even without its blank line; anything else may have been cut.
    pub fn finish(&mut self, on_message: &mut OnMessage) -> Result<(), Fault> {
        if self.size == 0 {
            return Ok(());
        }
        match self.end_event()? {
            Some(event) if json::is_done(&event.data) => on_message(&event.data).map(drop),
            _ => Err(Fault::new(FaultKind::Truncated, "the stream ended inside an event")),
        }
    }

    fn end_event(&mut self) -> Result<Option<Event>, Fault> {
        if std::mem::take(&mut self.size) == 0 {
            return Ok(None);
        }
        self.held.extend_from_slice(b"\n");
        self.parse_held()
    }

    fn parse_held(&mut self) -> Result<Option<Event>, Fault> {
        *self.input.lock() = Some(self.held.split());
        match self.parser.poll_next_unpin(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Some(Ok(event))) => Ok(Some(event)),
            Poll::Ready(Some(Err(error))) => Err(Fault::new(FaultKind::BadResponse, error.to_string())),
            Poll::Ready(None) | Poll::Pending => Ok(None),
        }
    }
}

/// The next bytes for the parser, which owns its source and offers no other way in. It is polled by hand after
/// each refill, so nothing needs waking and the lock is never contended.
#[derive(Clone, Default)]
struct Input(Arc<Mutex<Option<BytesMut>>>);

impl Input {
    fn lock(&self) -> MutexGuard<'_, Option<BytesMut>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Stream for Input {
    type Item = Result<BytesMut, Infallible>;

    fn poll_next(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.lock().take().map_or(Poll::Pending, |bytes| Poll::Ready(Some(Ok(bytes))))
    }
}

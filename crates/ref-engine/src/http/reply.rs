//! Sends a generation as a stream of events or as one body, in a frontend's format.

use std::fmt::{Display, Write};
use std::io;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::Value;

use super::app::App;
use super::error::ApiError;
use super::generation::{Failure, Generation, Piece, Progress};
use super::job::Job;

/// How a frontend encodes one request's output.
pub trait Format: Send + 'static {
    /// Adds the events for a piece that has text, an end or both.
    fn piece(&mut self, piece: &Piece, progress: &Progress, events: &mut Events);

    /// The body of a response that is not streamed. The piece holds all the text.
    fn body(&mut self, piece: &Piece, progress: &Progress) -> Value;

    fn error(&self, error: &ApiError) -> Value {
        error.to_json()
    }

    /// The event that closes every stream, if there is one.
    fn terminator(&self) -> Option<&'static str> {
        None
    }

    /// Whether the body of a response that is not streamed goes out as one event.
    fn is_always_event_stream(&self) -> bool {
        false
    }
}

/// Server-sent events, ready to be written.
#[derive(Default)]
pub struct Events(String);

impl Events {
    /// `data` must be one line, as compact JSON is.
    pub fn push(&mut self, data: impl Display) {
        // Writing to a string cannot fail.
        let _ = write!(self.0, "data: {data}\n\n");
    }
}

pub async fn respond(app: Arc<App>, job: Job, format: impl Format) -> Response {
    let (streams, faults) = (job.streams, &app.options.faults);
    let tokens_per_write =
        if faults.buffer_responses { usize::MAX } else { faults.buffer_tokens.unwrap_or(1) };
    match Generation::start(app, job).await {
        Ok(generation) if streams => {
            event_stream(Stream { generation, format, tokens_per_write, state: State::Open }.into_body())
        }
        Ok(generation) => respond_non_streaming(generation, format).await,
        Err(error) => error.respond_with(format.error(&error)),
    }
}

fn event_stream(body: Body) -> Response {
    ([(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")], body).into_response()
}

fn broken_connection() -> io::Result<String> {
    Err(io::ErrorKind::ConnectionAborted.into())
}

async fn respond_non_streaming(mut generation: Generation, mut format: impl Format) -> Response {
    let mut all = Piece { text: String::new(), end: None };
    while all.end.is_none() {
        match generation.next().await {
            Ok(piece) => all = Piece { text: all.text + &piece.text, end: piece.end },
            Err(Failure::Error(error)) => return error.respond_with(format.error(&error)),
            Err(Failure::Disconnect) => {
                return Body::from_stream(stream::iter([broken_connection()])).into_response();
            }
        }
    }
    let body = format.body(&all, &generation.progress);
    if !format.is_always_event_stream() {
        return Json(body).into_response();
    }
    let mut events = Events::default();
    events.push(body);
    event_stream(events.0.into())
}

struct Stream<F> {
    generation: Generation,
    format: F,
    /// Output is held back until the token count is a multiple of this.
    tokens_per_write: usize,
    state: State,
}

#[derive(PartialEq)]
enum State {
    Open,
    Ended,
}

impl<F: Format> Stream<F> {
    /// The body is asked for more only as the client reads, so a slow one leaves tokens undecoded.
    fn into_body(self) -> Body {
        Body::from_stream(stream::unfold(self, async |mut stream| match stream.state {
            State::Open => Some((stream.next_write().await, stream)),
            State::Ended => None,
        }))
    }

    async fn next_write(&mut self) -> io::Result<String> {
        let mut events = Events::default();
        loop {
            match self.generation.next().await {
                Ok(piece) => {
                    if !piece.text.is_empty() || piece.end.is_some() {
                        self.format.piece(&piece, &self.generation.progress, &mut events);
                    }
                    if piece.end.is_some() {
                        break;
                    }
                }
                Err(Failure::Error(error)) => break events.push(self.format.error(&error)),
                Err(Failure::Disconnect) => {
                    // The server writes out what it has only when the body pauses.
                    tokio::task::yield_now().await;
                    self.state = State::Ended;
                    return broken_connection();
                }
            }
            if !events.0.is_empty()
                && self.generation.progress.output_tokens.is_multiple_of(self.tokens_per_write)
            {
                return Ok(events.0);
            }
        }
        self.state = State::Ended;
        self.format.terminator().into_iter().for_each(|terminator| events.push(terminator));
        Ok(events.0)
    }
}

//! Server-sent events, a line at a time.
//!
//! eventsource-stream assembles the events, and is only ever handed whole `data` and `event` lines: given
//! anything else it can panic, stall or grow without bound. An event that is a single `data` line, which is
//! nearly every token, needs no assembling and skips it.

use std::convert::Infallible;
use std::sync::mpsc;
use std::task::Poll;

use eventsource_stream::{Event, Eventsource};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};

use super::{OnMessage, SIZE_LIMIT, too_large};
use crate::data::record::Fault;

#[derive(Default)]
pub struct Events {
    /// The value of the current event's first `data` line, while that is its only line.
    single: String,
    lines: usize,
    size: usize,
    assembler: Option<Assembler>,
}

impl Events {
    pub fn line(&mut self, line: &str, on_message: &mut OnMessage) -> Result<bool, Fault> {
        if line.is_empty() {
            return self.dispatch(on_message);
        }
        let (field, value) = line.split_once(':').unwrap_or((line, ""));
        if field != "data" && field != "event" {
            return Ok(true);
        }
        self.size += line.len();
        if self.size > SIZE_LIMIT {
            return Err(too_large("an event"));
        }
        if self.lines == 0 && field == "data" {
            self.single.push_str(value.strip_prefix(' ').unwrap_or(value));
        } else {
            let assembler = self.assembler.get_or_insert_with(Assembler::new);
            if !self.single.is_empty() {
                assembler.push(format!("data: {}\n", std::mem::take(&mut self.single)));
            }
            assembler.push(format!("{line}\n"));
        }
        self.lines += 1;
        Ok(true)
    }

    /// What is known of an event that still lacks its blank line.
    pub fn unfinished(&self) -> Option<&str> {
        (self.lines > 0).then_some(&self.single)
    }

    fn dispatch(&mut self, on_message: &mut OnMessage) -> Result<bool, Fault> {
        (self.lines, self.size) = (0, 0);
        if self.single.is_empty()
            && let Some(event) = self.assembler.as_mut().and_then(|it| it.push("\n".into()))
        {
            self.single = event.data;
        }
        let wanted = if self.single.trim_ascii().is_empty() { Ok(true) } else { on_message(&self.single) };
        self.single.clear();
        wanted
    }
}

/// eventsource-stream's asynchronous parser, driven by hand.
struct Assembler {
    lines: mpsc::Sender<String>,
    events: BoxStream<'static, Option<Event>>,
}

impl Assembler {
    fn new() -> Self {
        let (lines, queue) = mpsc::channel::<String>();
        let source = stream::poll_fn(move |_| {
            queue.try_recv().map_or(Poll::Pending, |line| Poll::Ready(Some(Ok::<_, Infallible>(line))))
        });
        Self { lines, events: source.eventsource().map(Result::ok).boxed() }
    }

    fn push(&mut self, line: String) -> Option<Event> {
        self.lines.send(line).ok()?;
        self.events.next().now_or_never()??
    }
}

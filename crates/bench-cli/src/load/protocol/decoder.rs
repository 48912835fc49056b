//! Turns the bytes of one reply into updates, and decides whether the reply ended well.

use super::finish;
use super::framing::{Framer, Frames, Framing};
use super::given::Given;
use super::interface::Parser;
use super::json;
use super::update::Update;
use crate::data::api::{Api, Dialect};
use crate::data::record::{Fault, FaultKind};

/// How much of a reply without output is kept, to show what the server said.
const LONGEST_OPENING: usize = 8 << 10;

pub struct Decoder {
    cutter: Cutter,
    parser: Box<dyn Parser>,
    progress: Progress,
    /// The start of the body, up to its first output.
    opening: Vec<u8>,
}

enum Cutter {
    Text(Box<Framer>),
    Binary(Frames),
}

#[derive(Default)]
struct Progress {
    /// A clean end of the body would now be a success.
    finished: bool,
    ended: bool,
    has_output: bool,
    like_vllm_client: bool,
    given: Option<Given>,
}

impl Progress {
    fn read(
        &mut self,
        parser: &mut dyn Parser,
        message: &str,
        on_update: &mut impl FnMut(Update),
    ) -> Result<bool, Fault> {
        let update = parser.parse(message)?;
        if let Some(given) = &mut self.given {
            given.add(message)?;
        }
        self.note(update, on_update)
    }

    /// Tells whether more is wanted.
    fn note(&mut self, update: Update, on_update: &mut impl FnMut(Update)) -> Result<bool, Fault> {
        let mut fault = None;
        self.has_output |= self.like_vllm_client && update.vllm.is_some_and(|reading| reading.is_timed);
        for choice in update.choices() {
            self.has_output |= choice.has_output();
            let Some(reason) = &choice.finish_reason else { continue };
            self.finished = true;
            // vLLM's client reads on to the counts. The request fails when it is concluded.
            if !self.like_vllm_client {
                fault = finish::error_in(reason).or(fault);
            }
        }
        self.ended = update.end;
        on_update(update);
        fault.map_or(Ok(!self.ended), Err)
    }
}

impl Decoder {
    pub fn new(api: Api, dialect: &Dialect, stream: bool) -> Self {
        let protocol = api.protocol();
        Self {
            cutter: match protocol.framing() {
                Framing::Grpc => Cutter::Binary(Frames::default()),
                _ if api.task().takes_batches() => Cutter::Text(Box::new(Framer::for_vectors())),
                framing => Cutter::Text(Box::new(Framer::new(if stream { framing } else { Framing::Whole }))),
            },
            parser: protocol.parser(dialect),
            progress: Progress {
                finished: protocol.ends_unmarked(),
                like_vllm_client: dialect.like_vllm_client,
                ..Progress::default()
            },
            opening: Vec::new(),
        }
    }

    /// Also keeps the answer as the server gives it, which costs a second reading of each message.
    pub fn keep_answer(&mut self, api: Api) {
        self.progress.given = api.protocol().gather().map(Given::new);
    }

    /// That answer, as JSON.
    pub fn take_given(&mut self) -> Option<String> {
        self.progress.given.take()?.into_json()
    }

    /// Whether the protocol's end marker has come; whatever follows it is ignored.
    pub fn has_ended(&self) -> bool {
        self.progress.ended
    }

    pub fn response_id(&self) -> Option<String> {
        super::response_id::response_id(&self.opening)
    }

    pub fn feed(&mut self, bytes: &[u8], mut on_update: impl FnMut(Update)) -> Result<(), Fault> {
        let Self { cutter, parser, progress, opening } = self;
        match cutter {
            _ if progress.ended => return Ok(()),
            Cutter::Text(framer) => {
                if !progress.has_output {
                    opening.extend(bytes.iter().take(LONGEST_OPENING - opening.len()));
                }
                framer.feed(bytes, &mut |message| progress.read(&mut **parser, message, &mut on_update))?;
            }
            Cutter::Binary(frames) => {
                frames.feed(bytes, |frame| progress.note(parser.parse_frame(frame)?, &mut on_update))?
            }
        }
        if progress.ended { self.check_ending() } else { Ok(()) }
    }

    /// Call when the body has ended cleanly. Status 200 alone is no success.
    pub fn finish(&mut self, mut on_update: impl FnMut(Update)) -> Result<(), Fault> {
        let Self { cutter, parser, progress, .. } = self;
        match cutter {
            _ if progress.ended => {}
            Cutter::Text(framer) => {
                framer.finish(&mut |message| progress.read(&mut **parser, message, &mut on_update))?;
                progress.finished |= framer.is_whole();
            }
            Cutter::Binary(frames) => frames.finish()?,
        }
        self.check_ending()
    }

    fn check_ending(&self) -> Result<(), Fault> {
        let Progress { finished, ended, has_output, .. } = self.progress;
        let (kind, problem) = match (finished || ended, has_output) {
            (true, true) => return Ok(()),
            (true, false) => (FaultKind::Empty, "the answer ended without any output"),
            (false, _) => (FaultKind::Truncated, "the stream ended with no finish reason or end marker"),
        };
        let opening = if has_output { "".into() } else { String::from_utf8_lossy(&self.opening) };
        let words = json::words_in(&opening);
        let said = if words.is_empty() { words } else { format!("; the server sent {words}") };
        Err(Fault::new(kind, format!("{problem}{said}")).about(&opening))
    }
}

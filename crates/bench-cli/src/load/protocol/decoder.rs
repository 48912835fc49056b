//! Turns the bytes of one reply into updates, and decides whether the reply ended well.

use super::framing::{Framer, Frames, Framing};
use super::interface::Parser;
use super::update::Update;
use crate::data::api::{Api, Dialect};
use crate::data::record::{Fault, FaultKind};

pub struct Decoder {
    cutter: Cutter,
    parser: Box<dyn Parser>,
    progress: Progress,
}

enum Cutter {
    Text(Box<Framer>),
    Binary(Frames),
}

struct Progress {
    /// A clean end of the body would now be a success.
    finished: bool,
    ended: bool,
}

impl Progress {
    /// Tells whether more is wanted.
    fn note(&mut self, update: Update, on_update: &mut impl FnMut(Update)) -> bool {
        self.finished |= update.finish_reason.is_some();
        self.ended = update.end;
        on_update(update);
        !self.ended
    }
}

impl Decoder {
    pub fn new(api: Api, dialect: &Dialect, stream: bool) -> Self {
        let protocol = api.protocol();
        Self {
            cutter: match protocol.framing() {
                Framing::Grpc => Cutter::Binary(Frames::default()),
                framing => Cutter::Text(Box::new(Framer::new(if stream { framing } else { Framing::Whole }))),
            },
            parser: protocol.parser(dialect),
            progress: Progress { finished: protocol.ends_unmarked(), ended: false },
        }
    }

    /// Whether the protocol's end marker has come; whatever follows it is ignored.
    pub fn has_ended(&self) -> bool {
        self.progress.ended
    }

    pub fn feed(&mut self, bytes: &[u8], mut on_update: impl FnMut(Update)) -> Result<(), Fault> {
        let Self { cutter, parser, progress } = self;
        match cutter {
            _ if progress.ended => Ok(()),
            Cutter::Text(framer) => {
                framer.feed(bytes, &mut |message| Ok(progress.note(parser.parse(message)?, &mut on_update)))
            }
            Cutter::Binary(frames) => {
                frames.feed(bytes, |frame| Ok(progress.note(parser.parse_frame(frame)?, &mut on_update)))
            }
        }
    }

    /// Call when the body has ended cleanly. Status 200 alone is no success.
    pub fn finish(&mut self, mut on_update: impl FnMut(Update)) -> Result<(), Fault> {
        let Self { cutter, parser, progress } = self;
        match cutter {
            _ if progress.ended => {}
            Cutter::Text(framer) => {
                framer.finish(&mut |message| Ok(progress.note(parser.parse(message)?, &mut on_update)))?;
                progress.finished |= framer.is_whole();
            }
            Cutter::Binary(frames) => frames.finish()?,
        }
        if progress.ended || progress.finished {
            Ok(())
        } else {
            Err(Fault::new(FaultKind::Truncated, "the stream ended with no finish reason or end marker"))
        }
    }
}

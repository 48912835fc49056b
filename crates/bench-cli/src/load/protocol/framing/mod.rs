//! Cuts the bytes of a reply into messages, however the network happened to split them.

mod framer;
mod grpc;
mod limit;
mod lines;
mod sse;

pub use framer::{Framer, Framing};
pub use grpc::{Frames, frame};
pub use limit::SIZE_LIMIT;

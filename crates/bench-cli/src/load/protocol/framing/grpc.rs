//! gRPC's framing: a flag for compression, a length in four bytes, and the message.

use bytes::Bytes;

use super::limit::{SIZE_LIMIT, too_large};
use crate::data::record::{Fault, FaultKind};

const HEADER: usize = 5;

pub fn frame(message: &impl prost::Message) -> Bytes {
    let payload = message.encode_to_vec();
    [&[0][..], &(payload.len() as u32).to_be_bytes(), &payload].concat().into()
}

#[derive(Default)]
pub struct Frames {
    /// The start of a message whose end has not arrived.
    partial: Vec<u8>,
}

impl Frames {
    /// `on_frame` returns `false` to hear no more.
    pub fn feed(
        &mut self,
        bytes: &[u8],
        mut on_frame: impl FnMut(&[u8]) -> Result<bool, Fault>,
    ) -> Result<(), Fault> {
        self.partial.extend_from_slice(bytes);
        let mut rest = self.partial.as_slice();
        while let Some((&[flag, ref length @ ..], after)) = rest.split_first_chunk::<HEADER>() {
            if flag != 0 {
                return Err(Fault::new(FaultKind::BadResponse, "the reply is compressed, or is not gRPC"));
            }
            let length = u32::from_be_bytes(*length) as usize;
            if length > SIZE_LIMIT {
                return Err(too_large("a gRPC message"));
            }
            let Some((message, later)) = after.split_at_checked(length) else { break };
            rest = if on_frame(message)? { later } else { &[] };
        }
        let used = self.partial.len() - rest.len();
        self.partial.drain(..used);
        Ok(())
    }

    pub fn finish(&self) -> Result<(), Fault> {
        if self.partial.is_empty() {
            Ok(())
        } else {
            Err(Fault::new(FaultKind::Truncated, "the stream ended inside a gRPC message"))
        }
    }
}

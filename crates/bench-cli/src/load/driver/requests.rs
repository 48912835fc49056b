//! Builds the requests of one session, without holding up the streams of others.

use std::sync::Arc;

use http::{HeaderName, HeaderValue};
use tokio::task::JoinHandle;

use crate::load::endpoint::Endpoint;
use crate::load::transport::Request;
use crate::load::workload::Prompt;

/// A prompt of this size is encoded in about the time that handing it to another thread takes.
const LARGEST_INLINE_BYTES: usize = 32 << 10;

/// vLLM, Envoy and most gateways put its value in their logs.
pub const REQUEST_ID: &str = "x-request-id";

/// What the requests of one conversation have in common.
#[derive(Clone, Copy)]
pub struct Place {
    /// In the step's workload.
    pub index: u64,
    /// Replicas take conversations in turn.
    pub replica: usize,
    /// As planned, where there are several. The step may end before the last.
    pub turns: Option<u32>,
    /// New for every conversation, so that no router has a place for it yet.
    pub session_id: u64,
}

impl Place {
    pub fn request(self, endpoint: &Endpoint, prompt: &Prompt, stream: bool) -> Request {
        let endpoint = endpoint.replica(self.replica);
        let mut request = endpoint.request(prompt, stream);
        if let Some(name) = endpoint.plan.dialect.session_header.as_ref().filter(|_| self.turns.is_some())
            && let (Ok(name), Ok(id)) =
                (HeaderName::try_from(name), HeaderValue::try_from(format!("{:016x}", self.session_id)))
        {
            request.headers.insert(name, id);
        }
        if !endpoint.plan.headers.iter().any(|name| name == REQUEST_ID)
            && let Ok(id) = HeaderValue::try_from(format!("{:032x}", rand::random::<u128>()))
        {
            request.headers.insert(REQUEST_ID, id);
        }
        request
    }
}

/// A request, and the prompt that it was made of.
pub enum Building {
    Done(Box<(Prompt, Request)>),
    Elsewhere(JoinHandle<(Prompt, Request)>),
}

impl Building {
    pub fn start(place: Place, endpoint: &Arc<Endpoint>, mut prompt: Prompt, stream: bool) -> Self {
        let (is_small, endpoint) =
            (prompt.unwritten.is_none() && prompt.size() <= LARGEST_INLINE_BYTES, endpoint.clone());
        let build = move || {
            prompt.write();
            let request = place.request(&endpoint, &prompt, stream);
            (prompt, request)
        };
        if is_small {
            Self::Done(Box::new(build()))
        } else {
            Self::Elsewhere(tokio::task::spawn_blocking(build))
        }
    }

    /// A panic in building goes on here. `None` if the runtime is shutting down.
    pub async fn finish(self) -> Option<(Prompt, Request)> {
        match self {
            Self::Done(built) => Some(*built),
            Self::Elsewhere(building) => match building.await {
                Ok(built) => Some(built),
                Err(error) => std::panic::resume_unwind(error.try_into_panic().ok()?),
            },
        }
    }
}

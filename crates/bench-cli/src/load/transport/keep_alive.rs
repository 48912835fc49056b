//! The rules of an HTTP connection that do not depend on the library below it: when it is reused, when a request
//! is sent again, and what a reply's head means.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::LOCATION;
use http::response::Parts;
use jiff::Timestamp;

use super::connection::{Connection, Request};
use super::peer::Peer;
use super::{grpc, headers};
use crate::data::record::{Fault, FaultKind, Reuse};
use crate::data::secrets;

/// uvicorn and llama.cpp close a connection after five idle seconds; an older one is replaced ahead of need.
const TRUSTED_IDLE: Duration = Duration::from_secs(4);
/// A connection that was in use more recently than this was not closed for idling: losing it is a reset.
pub const SHORTEST_IDLE: Duration = Duration::from_millis(20);
/// If the server's close and our request cross on the wire, we learn of it within a round trip.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(1);

/// One connection as an HTTP library provides it.
pub trait Backend: Send {
    /// Connects ahead of a request. A failure shows when that is sent.
    fn connect(&mut self) -> impl Future<Output = ()> + Send;
    /// `false` only if the connection is known to be of no more use.
    fn is_usable(&mut self) -> bool;
    /// Gives the reply's head, and whether it had to connect first. `just_used` says that the last reply ended
    /// a moment ago.
    fn send(
        &mut self,
        request: &Request,
        just_used: bool,
    ) -> impl Future<Output = (Result<Parts, Fault>, Reuse)> + Send;
    fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>>;
    fn received_at(&self) -> Option<SystemTime>;
    fn close(&mut self);
}

pub struct HttpConnection<B> {
    peer: Arc<Peer>,
    backend: B,
    /// Since when the connection has been open with nothing on it.
    idle_since: Option<Instant>,
    is_reading: bool,
    reuse: Reuse,
    retry_after: Option<Duration>,
    input_tokens: Option<u32>,
    worker: Option<Box<str>>,
}

impl<B: Backend> HttpConnection<B> {
    pub fn new(peer: Arc<Peer>, backend: B) -> Self {
        Self {
            peer,
            backend,
            idle_since: None,
            is_reading: false,
            reuse: Reuse::Ready,
            retry_after: None,
            input_tokens: None,
            worker: None,
        }
    }

    async fn send_or_resend(&mut self, request: &Request) -> Result<Parts, Fault> {
        let idle = self.idle_since.take().map(|since| since.elapsed());
        let was_idle = idle.is_some_and(|idle| idle >= SHORTEST_IDLE);
        let sent = Instant::now();
        let (head, reuse) = self.backend.send(request, idle.is_some() && !was_idle).await;
        self.reuse = reuse;
        let may_have_crossed = was_idle && reuse == Reuse::Ready && sent.elapsed() < LONGEST_ROUND_TRIP;
        if may_have_crossed && head.as_ref().is_err_and(|fault| fault.kind == FaultKind::Reset) {
            self.close();
            self.reuse = Reuse::Resent;
            return self.backend.send(request, false).await.0;
        }
        head
    }

    fn read_head(&mut self, head: &Parts) -> Result<u16, Fault> {
        let status = head.status.as_u16();
        self.peer.clock_lead_s.get_or_init(|| headers::clock_lead_s(&head.headers, Timestamp::now()));
        self.retry_after = headers::retry_after(&head.headers, Timestamp::now());
        self.input_tokens = headers::input_tokens(&head.headers);
        self.worker = crate::load::protocol::worker_in(&head.headers);
        if let Some(location) = head.headers.get(LOCATION).filter(|_| head.status.is_redirection()) {
            let location = secrets::without_credentials(&String::from_utf8_lossy(location.as_bytes()));
            return Err(Fault::new(
                FaultKind::Http(status),
                format!("moved to {location}; use that as --url"),
            ));
        }
        if self.peer.grpc {
            grpc::check_headers(&head.headers)?;
        }
        Ok(status)
    }
}

impl<B: Backend> Connection for HttpConnection<B> {
    fn open(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if self.idle_since.is_some_and(|since| since.elapsed() < TRUSTED_IDLE) && self.backend.is_usable()
            {
                return;
            }
            self.close();
            self.backend.connect().await;
            self.idle_since = Some(Instant::now());
        })
    }

    fn send<'a>(&'a mut self, request: &'a Request) -> BoxFuture<'a, Result<u16, Fault>> {
        Box::pin(async move {
            self.retry_after = None;
            let status = self.send_or_resend(request).await.and_then(|head| self.read_head(&head));
            self.is_reading = true;
            status.inspect_err(|_| self.close())
        })
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>> {
        if !self.is_reading {
            return Poll::Ready(None);
        }
        let read = ready!(self.backend.poll_body(cx));
        match &read {
            Some(Ok(_)) => {}
            Some(Err(_)) => self.close(),
            None => {
                self.is_reading = false;
                self.idle_since = self.peer.reusing.load(Ordering::Relaxed).then(Instant::now);
            }
        }
        Poll::Ready(read)
    }

    fn close(&mut self) {
        self.backend.close();
        (self.idle_since, self.is_reading) = (None, false);
    }

    fn reuse(&self) -> Reuse {
        self.reuse
    }

    fn received_at(&self) -> Option<SystemTime> {
        self.backend.received_at()
    }

    fn input_tokens(&self) -> Option<u32> {
        self.input_tokens
    }

    fn take_worker(&mut self) -> Option<Box<str>> {
        self.worker.take()
    }

    fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

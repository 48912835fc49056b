//! What the driver needs of a server. It sees only these traits, so simulated servers fit in too.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::data::api::Api;
use crate::data::record::{Fault, Reuse};

#[derive(Clone, Debug)]
pub struct Request {
    /// The path below the server's root.
    pub route: String,
    /// What to post; without it the request is a GET.
    pub body: Option<Bytes>,
    /// Its own, which go over those that every request to the server has.
    pub headers: http::HeaderMap,
}

pub trait Transport: Send + Sync {
    /// A connection for one user. Nothing is opened yet.
    fn connection(&self) -> Box<dyn Connection>;

    /// One for requests off the timed path.
    fn untimed_connection(&self) -> Box<dyn Connection> {
        self.connection()
    }

    /// Call on learning that the server closes a connection after each answer.
    fn stop_reusing(&self) {}

    fn is_reusing(&self) -> bool {
        true
    }

    /// How many seconds the server's clock is ahead of this machine's, by the `Date` of its first reply.
    fn clock_lead_s(&self) -> Option<i64> {
        None
    }

    /// A transport to the same server for `api`, if that needs other headers or another version of HTTP.
    fn speaking(&self, _: Api) -> Option<Arc<dyn Transport>> {
        None
    }
}

/// Carries one request at a time.
pub trait Connection: Send {
    /// Gets ready ahead of the timed path. A failure shows when the request is sent.
    fn open(&mut self) -> BoxFuture<'_, ()>;
    /// Sends the request and gives the reply's status.
    fn send<'a>(&'a mut self, request: &'a Request) -> BoxFuture<'a, Result<u16, Fault>>;
    /// The next bytes of the reply's body; `None` at its clean end.
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>>;
    /// Hangs up, so that the server can stop work on a reply that is no longer wanted.
    fn close(&mut self);
    /// How the latest request got its connection.
    fn reuse(&self) -> Reuse;

    /// When the kernel received the bytes that were last read, where that is known.
    fn received_at(&self) -> Option<SystemTime> {
        None
    }

    /// The prompt's tokens, if the latest reply's head counted them.
    fn input_tokens(&self) -> Option<u32> {
        None
    }

    /// The worker that the latest reply's head names.
    fn take_worker(&mut self) -> Option<Box<str>> {
        None
    }

    /// How long the latest reply asked its client to wait.
    fn retry_after(&self) -> Option<Duration> {
        None
    }
}

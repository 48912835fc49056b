//! Moves bytes to and from a server. The driver sees only these traits, so simulated servers fit in too.

mod connector;
mod grpc;
pub mod http;
#[cfg(test)]
pub mod scripted;
mod tls;

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::data::api::Api;
use crate::data::record::{Fault, FaultKind, Reuse};
use crate::load::protocol::{SIZE_LIMIT, error_text};

#[derive(Clone, Debug)]
pub struct Request {
    /// The path below the server's root.
    pub route: String,
    /// What to post; without it the request is a GET.
    pub body: Option<Bytes>,
}

pub trait Transport: Send + Sync {
    /// A line of its own to the server, for one user. Nothing is opened yet.
    fn connection(&self) -> Box<dyn Connection>;

    /// Call on learning that the server closes a connection after each answer.
    fn stop_reusing(&self) {}

    /// How many seconds the server's clock is ahead of this machine's, by the `Date` of its first reply.
    fn clock_lead_s(&self) -> Option<i64> {
        None
    }

    /// The way to the same server for `api`, if that needs other headers or another version of HTTP.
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
    /// How the latest request came by its connection.
    fn reuse(&self) -> Reuse;
}

pub async fn read(connection: &mut dyn Connection) -> Option<Result<Bytes, Fault>> {
    std::future::poll_fn(|cx| connection.poll_read(cx)).await
}

/// Sends the request; any status but success is a fault, in the server's own words.
pub async fn begin(connection: &mut dyn Connection, request: &Request) -> Result<(), Fault> {
    const LONGEST_ERROR_BODY: usize = 64 << 10;
    let status = connection.send(request).await?;
    if (200..300).contains(&status) {
        return Ok(());
    }
    let mut body = Vec::new();
    while let Some(Ok(bytes)) = read(connection).await {
        body.extend_from_slice(&bytes);
        if body.len() > LONGEST_ERROR_BODY {
            connection.close();
            break;
        }
    }
    let words = error_text(&String::from_utf8_lossy(&body));
    let reason = || {
        ::http::StatusCode::from_u16(status)
            .ok()
            .and_then(|code| code.canonical_reason())
            .unwrap_or("no message")
    };
    Err(Fault::new(FaultKind::Http(status), if words.is_empty() { reason() } else { &words }))
}

/// The whole body of a GET, for what lies off the timed path.
pub async fn get(transport: &dyn Transport, route: &str) -> Result<Vec<u8>, Fault> {
    call(transport, route, None).await
}

/// The same for a POST, if there is a `body`.
pub async fn call(transport: &dyn Transport, route: &str, body: Option<Bytes>) -> Result<Vec<u8>, Fault> {
    const PATIENCE: std::time::Duration = std::time::Duration::from_secs(10);
    let fetch = async {
        let mut connection = transport.connection();
        begin(&mut *connection, &Request { route: route.to_owned(), body }).await?;
        let mut body = Vec::new();
        while let Some(bytes) = read(&mut *connection).await {
            body.extend_from_slice(&bytes?);
            if body.len() > SIZE_LIMIT {
                return Err(Fault::new(
                    FaultKind::TooLarge,
                    format!("{route} is over {} MiB", SIZE_LIMIT >> 20),
                ));
            }
        }
        Ok(body)
    };
    let late = |_| Err(Fault::new(FaultKind::Timeout, format!("no answer from {route} within {PATIENCE:?}")));
    tokio::time::timeout(PATIENCE, fetch).await.unwrap_or_else(late)
}

//! HTTP through reqwest: for proxies, HTTP/2, systems other than Linux, and requests off the timed path.
//! Each user has a client of its own with one connection, so that no pool or stream limit can queue requests unseen.

use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, HeaderValue};
use http::response::Parts;
use http_body::Body;

use super::connection::Request;
use super::keep_alive::Backend;
use super::peer::{CONNECT_TIMEOUT, Peer, USER_AGENT};
use super::preconnect::Preconnect;
use super::{errors, grpc};
use crate::data::record::{Fault, FaultKind, Reuse};

pub struct ViaReqwest {
    peer: Arc<Peer>,
    client: Option<(reqwest::Client, Preconnect)>,
    body: Option<reqwest::Body>,
    /// The connection has carried a reply that did not announce its closing.
    kept_alive: bool,
}

impl ViaReqwest {
    pub fn new(peer: Arc<Peer>) -> Self {
        Self { peer, client: None, body: None, kept_alive: false }
    }

    fn client(&mut self) -> reqwest::Result<(reqwest::Client, Preconnect)> {
        if let Some(client) = &self.client {
            return Ok(client.clone());
        }
        let (peer, preconnect) = (&self.peer, Preconnect::default());
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(rustls::ClientConfig::clone(&peer.tls))
            .user_agent(USER_AGENT)
            .default_headers(peer.headers.clone())
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(None)
            .pool_max_idle_per_host(1)
            .connector_layer(preconnect.clone());
        builder = if peer.http2 { builder.http2_prior_knowledge() } else { builder.http1_only() };
        if peer.proxy.is_none() {
            builder = builder.no_proxy();
        }
        Ok(self.client.insert((builder.build()?, preconnect)).clone())
    }

    async fn attempt(
        &mut self,
        request: &Request,
        returning: bool,
    ) -> (reqwest::Result<reqwest::Response>, Reuse) {
        let (client, preconnect) = match self.client() {
            Ok(client) => client,
            Err(error) => return (Err(error), Reuse::New),
        };
        let url = self.peer.address.url(&request.route);
        let content_type = if self.peer.grpc { "application/grpc" } else { "application/json" };
        let outgoing = match &request.body {
            Some(body) => client
                .post(url)
                .header(CONTENT_TYPE, HeaderValue::from_static(content_type))
                .body(body.clone()),
            None => client.get(url),
        };
        preconnect.state().returning = returning;
        let response = outgoing.headers(request.headers.clone()).send().await;
        preconnect.state().returning = false;
        let dialled = std::mem::take(&mut preconnect.state().dialled);
        (response, if dialled { Reuse::New } else { Reuse::Ready })
    }
}

impl Backend for ViaReqwest {
    async fn connect(&mut self) {
        if let Ok((client, preconnect)) = self.client() {
            preconnect.state().keep_next = true;
            let _never_sent = client.head(self.peer.address.url("/")).send().await;
        }
    }

    fn is_usable(&mut self) -> bool {
        true
    }

    async fn send(&mut self, request: &Request, just_used: bool) -> (Result<Parts, Fault>, Reuse) {
        let returning = self.kept_alive && just_used;
        if returning {
            // Lets the connection's own task put it back in the pool.
            tokio::task::yield_now().await;
        }
        let (mut response, mut reuse) = self.attempt(request, returning).await;
        // It did not return, and nothing has been sent.
        if returning && reuse == Reuse::Ready && response.as_ref().is_err_and(reqwest::Error::is_connect) {
            (response, reuse) = self.attempt(request, false).await;
        }
        let head = response.map_err(|error| fault(error, FaultKind::Reset)).map(|response| {
            let (head, body) = http::Response::<reqwest::Body>::from(response).into_parts();
            let closes = |value: &HeaderValue| value.as_bytes().eq_ignore_ascii_case(b"close");
            self.kept_alive = !head.headers.get(CONNECTION).is_some_and(closes);
            self.body = Some(body);
            head
        });
        (head, reuse)
    }

    fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>> {
        while let Some(body) = &mut self.body {
            match ready!(Pin::new(body).poll_frame(cx)) {
                Some(Ok(frame)) => match frame.into_data() {
                    Ok(bytes) => return Poll::Ready(Some(Ok(bytes))),
                    Err(frame) => frame.trailers_ref().map_or(Ok(()), grpc::check_trailers)?,
                },
                Some(Err(error)) => return Poll::Ready(Some(Err(fault(error, FaultKind::Truncated)))),
                None => self.body = None,
            }
        }
        Poll::Ready(None)
    }

    fn received_at(&self) -> Option<SystemTime> {
        None
    }

    fn close(&mut self) {
        (self.body, self.client, self.kept_alive) = (None, None, false);
    }
}

fn fault(error: reqwest::Error, otherwise: FaultKind) -> Fault {
    let otherwise = if error.is_connect() { FaultKind::Connect } else { otherwise };
    let error = error.without_url();
    // The outermost message is only "error sending request".
    errors::fault(error.source().unwrap_or(&error), otherwise)
}

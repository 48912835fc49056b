//! HTTP/1.1 and HTTP/2 through reqwest. Each user has a client of its own with one connection, so that no pool
//! or stream limit can queue requests unseen.

use std::error::Error;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::{CONNECTION, CONTENT_TYPE, DATE, HeaderMap, HeaderValue, LOCATION};
use http_body::Body;
use rustix::io::Errno;

use super::connector::Parking;
use super::{Connection, Request, Transport, grpc, tls};
use crate::data::api::Api;
use crate::data::exit::Result;
use crate::data::record::{Fault, FaultKind, Reuse};
use crate::data::{secrets, text};
use crate::load::address::Address;

/// uvicorn and llama.cpp close a connection after five idle seconds; an older one is replaced ahead of need.
const TRUSTED_IDLE: Duration = Duration::from_secs(4);
/// A connection that was in use more recently than this was not closed for idling: losing it is a reset.
pub const SHORTEST_IDLE: Duration = Duration::from_millis(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
pub const USER_AGENT: &str = concat!("llmbench/", env!("CARGO_PKG_VERSION"));

#[derive(Clone, Default, PartialEq)]
pub struct Options {
    pub headers: HeaderMap,
    pub ca_cert: Option<PathBuf>,
    pub insecure: bool,
    pub http2: bool,
}

#[derive(Clone)]
pub struct Http(Arc<Shared>);

struct Shared {
    address: Address,
    options: Options,
    key: Option<HeaderValue>,
    grpc: bool,
    headers: HeaderMap,
    http2: bool,
    tls: rustls::ClientConfig,
    proxy: Option<String>,
    reusing: AtomicBool,
    clock_lead_s: OnceLock<Option<i64>>,
}

impl Http {
    pub fn new(address: Address, options: Options, key: Option<HeaderValue>, api: Api) -> Result<Self> {
        let (proxy, grpc) = (proxy_for(&address), api.protocol().is_grpc());
        let headers = address.headers(api, key.as_ref(), &options.headers);
        let http2 = options.http2 || grpc;
        let needs_roots = address.is_tls() || proxy.as_ref().is_some_and(|proxy| proxy.starts_with("https"));
        let tls = tls::config(options.ca_cert.as_deref(), options.insecure || !needs_roots, http2)?;
        let (reusing, clock_lead_s) = (AtomicBool::new(true), OnceLock::new());
        Ok(Self(Arc::new(Shared {
            address,
            options,
            key,
            grpc,
            headers,
            http2,
            tls,
            proxy,
            reusing,
            clock_lead_s,
        })))
    }

    /// The proxy that the environment names for this server, without its credentials.
    pub fn proxy(&self) -> Option<&str> {
        self.0.proxy.as_deref()
    }
}

fn proxy_for(address: &Address) -> Option<String> {
    let uri = address.to_string().parse().ok().filter(|_| !address.is_loopback())?;
    let intercept = hyper_util::client::proxy::matcher::Matcher::from_env().intercept(&uri)?;
    Some(secrets::without_credentials(&intercept.uri().to_string()))
}

/// A client with the system's roots and proxy, for downloads.
pub fn download_client() -> Result<reqwest::ClientBuilder> {
    let builder = reqwest::Client::builder().tls_backend_preconfigured(tls::config(None, false, false)?);
    Ok(builder.user_agent(USER_AGENT).connect_timeout(CONNECT_TIMEOUT).no_gzip())
}

impl Transport for Http {
    fn connection(&self) -> Box<dyn Connection> {
        Box::new(Line {
            shared: self.0.clone(),
            client: None,
            idle_since: None,
            body: None,
            kept_alive: false,
            reuse: Reuse::Ready,
        })
    }

    fn stop_reusing(&self) {
        self.0.reusing.store(false, Ordering::Relaxed);
    }

    fn clock_lead_s(&self) -> Option<i64> {
        *self.0.clock_lead_s.get()?
    }

    fn speaking(&self, api: Api) -> Option<Arc<dyn Transport>> {
        let Shared { address, options, key, grpc, headers, .. } = &*self.0;
        let differs = *grpc != api.protocol().is_grpc()
            || *headers != address.headers(api, key.as_ref(), &options.headers);
        let other = differs.then(|| Self::new(address.clone(), options.clone(), key.clone(), api));
        Some(Arc::new(other?.ok()?))
    }
}

struct Line {
    shared: Arc<Shared>,
    client: Option<(reqwest::Client, Parking)>,
    /// Since when the connection has been open with nothing on it.
    idle_since: Option<Instant>,
    body: Option<reqwest::Body>,
    /// The connection has carried a reply that did not announce its closing.
    kept_alive: bool,
    reuse: Reuse,
}

impl Line {
    fn client(&mut self) -> reqwest::Result<(reqwest::Client, Parking)> {
        if let Some(client) = &self.client {
            return Ok(client.clone());
        }
        let (shared, parking) = (&self.shared, Parking::default());
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(shared.tls.clone())
            .user_agent(USER_AGENT)
            .default_headers(shared.headers.clone())
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(None)
            .pool_max_idle_per_host(1)
            .connector_layer(parking.clone());
        builder = if shared.http2 { builder.http2_prior_knowledge() } else { builder.http1_only() };
        if shared.proxy.is_none() {
            builder = builder.no_proxy();
        }
        Ok(self.client.insert((builder.build()?, parking)).clone())
    }

    /// Also tells whether a connection had to be made.
    async fn attempt(
        &mut self,
        request: &Request,
        returning: bool,
    ) -> (reqwest::Result<reqwest::Response>, bool) {
        let (client, parking) = match self.client() {
            Ok(client) => client,
            Err(error) => return (Err(error), true),
        };
        let url = self.shared.address.url(&request.route);
        let content_type = if self.shared.grpc { "application/grpc" } else { "application/json" };
        let outgoing = match &request.body {
            Some(body) => client
                .post(url)
                .header(CONTENT_TYPE, HeaderValue::from_static(content_type))
                .body(body.clone()),
            None => client.get(url),
        };
        parking.state().returning = returning;
        let response = outgoing.send().await;
        parking.state().returning = false;
        let dialled = std::mem::take(&mut parking.state().dialled);
        (response, dialled)
    }
}

impl Connection for Line {
    fn open(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if self.idle_since.is_some_and(|since| since.elapsed() < TRUSTED_IDLE) {
                return;
            }
            self.close();
            if let Ok((client, parking)) = self.client() {
                parking.state().parking = true;
                let _decoy = client.head(self.shared.address.url("/")).send().await;
                self.idle_since = Some(Instant::now());
            }
        })
    }

    fn send<'a>(&'a mut self, request: &'a Request) -> BoxFuture<'a, Result<u16, Fault>> {
        Box::pin(async move {
            let idle = self.idle_since.take().map(|since| since.elapsed());
            let was_idle = idle.is_some_and(|idle| idle >= SHORTEST_IDLE);
            let returning = self.kept_alive && idle.is_some() && !was_idle;
            let sent = Instant::now();
            let (mut response, mut dialled) = self.attempt(request, returning).await;
            // It did not return, and nothing has been sent.
            if returning && !dialled && response.as_ref().is_err_and(reqwest::Error::is_connect) {
                (response, dialled) = self.attempt(request, false).await;
            }
            self.reuse = if dialled { Reuse::New } else { Reuse::Ready };
            // The server's close and our request crossed on the wire, so the news comes within a round trip.
            let crossed = was_idle && !dialled && sent.elapsed() < Duration::from_secs(1);
            if crossed
                && response.as_ref().is_err_and(|error| classify(error, FaultKind::Reset) == FaultKind::Reset)
            {
                self.close();
                self.reuse = Reuse::Resent;
                response = self.attempt(request, false).await.0;
            }
            let response = response.map_err(|error| fault(error, FaultKind::Reset))?;
            let status = response.status();
            self.shared.clock_lead_s.get_or_init(|| clock_lead_s(response.headers()));
            self.kept_alive = !response
                .headers()
                .get(CONNECTION)
                .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"close"));
            if let Some(location) = response.headers().get(LOCATION).filter(|_| status.is_redirection()) {
                let location = secrets::without_credentials(&String::from_utf8_lossy(location.as_bytes()));
                return Err(Fault::new(
                    FaultKind::Http(status.as_u16()),
                    format!("moved to {location}; use that as --url"),
                ));
            }
            if self.shared.grpc {
                grpc::check_headers(response.headers())?;
            }
            self.body = Some(response.into());
            Ok(status.as_u16())
        })
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>> {
        while let Some(body) = &mut self.body {
            match ready!(Pin::new(body).poll_frame(cx)) {
                Some(Ok(frame)) => match frame.into_data() {
                    Ok(bytes) => return Poll::Ready(Some(Ok(bytes))),
                    Err(frame) => {
                        if let Some(Err(fault)) = frame.trailers_ref().map(grpc::check_trailers) {
                            self.close();
                            return Poll::Ready(Some(Err(fault)));
                        }
                    }
                },
                Some(Err(error)) => {
                    self.close();
                    return Poll::Ready(Some(Err(fault(error, FaultKind::Truncated))));
                }
                None => {
                    self.body = None;
                    self.idle_since = self.shared.reusing.load(Ordering::Relaxed).then(Instant::now);
                }
            }
        }
        Poll::Ready(None)
    }

    fn close(&mut self) {
        (self.body, self.client, self.idle_since) = (None, None, None);
        self.kept_alive = false;
    }

    fn reuse(&self) -> Reuse {
        self.reuse
    }
}

fn clock_lead_s(headers: &HeaderMap) -> Option<i64> {
    let date =
        jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(headers.get(DATE)?.as_bytes()).ok()?;
    Some(date.as_second() - jiff::Timestamp::now().as_second())
}

fn fault(error: reqwest::Error, otherwise: FaultKind) -> Fault {
    let kind = classify(&error, otherwise);
    let error = error.without_url();
    // The outermost message is only "error sending request".
    let causes = text::with_causes(error.source().unwrap_or(&error));
    Fault::new(
        kind,
        causes
            .trim_start_matches("client error (Connect): ")
            .trim_start_matches("client error (SendRequest): "),
    )
}

fn classify(error: &reqwest::Error, otherwise: FaultKind) -> FaultKind {
    // An I/O error's `source` skips the error that it wraps.
    fn cause<'a>(error: &&'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
        let wrapped = error.downcast_ref::<std::io::Error>().and_then(|io| io.get_ref());
        wrapped.map(|inner| inner as &dyn Error).or((*error).source())
    }
    for cause in std::iter::successors(Some(error as &dyn Error), cause) {
        if cause.is::<rustls::Error>() {
            return FaultKind::Tls;
        }
        if cause.downcast_ref::<hyper::Error>().is_some_and(hyper::Error::is_parse) {
            return FaultKind::BadResponse;
        }
        match cause.downcast_ref().and_then(Errno::from_io_error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::ADDRNOTAVAIL | Errno::NOBUFS) => {
                return FaultKind::ClientResources;
            }
            Some(Errno::CONNRESET | Errno::PIPE) if !error.is_connect() => return FaultKind::Reset,
            _ => {}
        }
    }
    if error.is_connect() { FaultKind::Connect } else { otherwise }
}

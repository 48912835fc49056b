//! Direct HTTP/1.1, plain or over TLS, on hyper's connection API.
//!
//! reqwest hides the socket, and with it the kernel's receive times. It also gives each connection a task of its
//! own. Here the user's task drives the connection, so a token costs one wake-up.

use std::error::Error;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, SystemTime};

use base64::Engine;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::{
    ACCEPT, ACCEPT_ENCODING, AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE, HOST, HeaderValue, USER_AGENT,
};
use http::response::Parts;
use http::{Method, Response, Uri};
use http_body::Body;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tower_service::Service;
use url::{Position, Url};

use super::connection::Request;
use super::errors::fault;
use super::gzip::Gunzip;
use super::keep_alive::Backend;
use super::peer::{self, CONNECT_TIMEOUT, Peer};
use super::socket::{Socket, SocketHandle};
use super::wake_filter::WakeFilter;
use crate::data::record::{Fault, FaultKind, Reuse};

/// As reqwest has it. A NAT forgets a connection that is silent through a long prefill.
const TCP_KEEPALIVE: Duration = Duration::from_secs(15);

type BoxError = Box<dyn Error + Send + Sync>;

pub struct ViaHyper {
    peer: Arc<Peer>,
    open: Option<Open>,
}

/// An established connection. Dropping it closes the socket.
struct Open {
    sender: SendRequest<Full<Bytes>>,
    /// hyper's side, which does the reading and writing when polled. Absent once it has ended.
    io: Option<BoxFuture<'static, hyper::Result<()>>>,
    socket: SocketHandle,
    wakes: WakeFilter,
    body: Option<Incoming>,
    gunzip: Option<Box<Gunzip>>,
}

impl ViaHyper {
    pub fn new(peer: Arc<Peer>) -> Self {
        Self { peer, open: None }
    }

    async fn send_on(&mut self, open: Option<Open>, request: &Request) -> Result<Parts, Fault> {
        let outgoing = outgoing(&self.peer, request).map_err(|error| fault(&error, FaultKind::Connect))?;
        let open = match open {
            Some(open) => open,
            None => Open::dial(&self.peer).await?,
        };
        let open = self.open.insert(open);
        let response = open.send(outgoing).await.map_err(|error| fault(&error, FaultKind::Reset))?;
        let (head, body) = response.into_parts();
        let is_packed = |value: &HeaderValue| value.as_bytes().eq_ignore_ascii_case(b"gzip");
        open.gunzip = head.headers.get(CONTENT_ENCODING).is_some_and(is_packed).then(|| Gunzip::new().into());
        open.body = Some(body);
        Ok(head)
    }
}

impl Backend for ViaHyper {
    async fn connect(&mut self) {
        self.open = Open::dial(&self.peer).await.ok();
    }

    fn is_usable(&mut self) -> bool {
        self.open.as_mut().is_some_and(Open::is_usable)
    }

    async fn send(&mut self, request: &Request, just_used: bool) -> (Result<Parts, Fault>, Reuse) {
        // One that was just used has just been checked, when it was opened for this request.
        let is_usable = |open: &mut Open| (just_used && open.sender.is_ready()) || open.is_usable();
        let open = self.open.take().and_then(|mut open| is_usable(&mut open).then_some(open));
        let reuse = if open.is_some() { Reuse::Ready } else { Reuse::New };
        (self.send_on(open, request).await, reuse)
    }

    fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>> {
        let Some(open) = &mut self.open else { return Poll::Ready(None) };
        open.poll_plain(cx).map(|read| read.map_err(|error| fault(&*error, FaultKind::Truncated)).transpose())
    }

    fn received_at(&self) -> Option<SystemTime> {
        self.open.as_ref()?.socket.received_at()
    }

    fn close(&mut self) {
        self.open = None;
    }
}

impl Open {
    async fn dial(peer: &Peer) -> Result<Self, Fault> {
        match tokio::time::timeout(CONNECT_TIMEOUT, Self::new(peer)).await {
            Ok(open) => open.map_err(|error| fault(&*error, FaultKind::Connect)),
            Err(_) => {
                Err(Fault::new(FaultKind::Connect, format!("no connection within {CONNECT_TIMEOUT:?}")))
            }
        }
    }

    async fn new(peer: &Peer) -> Result<Self, BoxError> {
        let origin: Uri = peer.address.url("/").origin().ascii_serialization().parse()?;
        let mut connector = HttpConnector::new();
        connector.enforce_http(false);
        connector.set_nodelay(true);
        connector.set_keepalive(Some(TCP_KEEPALIVE));
        // Shared among a name's addresses, so that a dead one leaves time for the next.
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let (socket, handle) = Socket::new(connector.call(origin.clone()).await?.into_inner());
        if !peer.address.is_tls() {
            return Self::over(socket, handle).await;
        }
        let name =
            ServerName::try_from(origin.host().unwrap_or_default().trim_matches(['[', ']']).to_owned())?;
        let stream = tokio_rustls::TlsConnector::from(peer.tls.clone()).connect(name, socket).await?;
        Self::over(stream, handle).await
    }

    async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        socket: SocketHandle,
    ) -> Result<Self, BoxError> {
        let (sender, io) = http1::handshake(TokioIo::new(stream)).await?;
        let wakes = WakeFilter::new(Waker::noop());
        Ok(Self { sender, io: Some(Box::pin(io)), socket, wakes, body: None, gunzip: None })
    }

    /// Lets hyper read and write. It reports an error to whoever waits for the head or the body.
    fn poll_io(&mut self, task: &Waker) {
        let cx = &mut Context::from_waker(self.wakes.waker_for(task));
        if self.io.as_mut().is_some_and(|io| io.as_mut().poll(cx).is_ready()) {
            self.io = None;
        }
    }

    /// Nothing watches an idle connection, so this is where its closing is noticed.
    fn is_usable(&mut self) -> bool {
        self.socket.ask_the_kernel();
        // A task that has used up its turn would find hyper not ready.
        tokio::task::coop::unconstrained(async { self.poll_io(Waker::noop()) }).now_or_never();
        self.io.is_some() && self.sender.is_ready()
    }

    async fn send(&mut self, request: http::Request<Full<Bytes>>) -> hyper::Result<Response<Incoming>> {
        let mut response = pin!(self.sender.send_request(request));
        std::future::poll_fn(|cx| {
            self.poll_io(cx.waker());
            response.as_mut().poll(cx)
        })
        .await
    }

    /// hyper reads from the socket only when it has handed over all that it holds, so the socket's latest receive
    /// time is that of these bytes.
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<hyper::Result<Option<Bytes>>> {
        loop {
            self.poll_io(cx.waker());
            let Some(body) = &mut self.body else { return Poll::Ready(Ok(None)) };
            // Only `poll_io` fills the body, so the body need wake nobody.
            let poll = || Pin::new(body).poll_frame(&mut Context::from_waker(Waker::noop()));
            match ready!(self.wakes.hold_during(poll)).transpose()?.map(|frame| frame.into_data()) {
                Some(Ok(bytes)) => return Poll::Ready(Ok(Some(bytes))),
                Some(Err(_trailers)) => {}
                None => {
                    self.body = None;
                    return Poll::Ready(Ok(None));
                }
            }
        }
    }

    fn poll_plain(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, BoxError>> {
        loop {
            if let Some(gunzip) = &mut self.gunzip
                && let Some(plain) = gunzip.unpack()?
            {
                return Poll::Ready(Ok(Some(plain)));
            }
            match (ready!(self.poll_data(cx))?, &mut self.gunzip) {
                (data, None) => return Poll::Ready(Ok(data)),
                (Some(packed), Some(gunzip)) => gunzip.push(packed),
                (None, Some(gunzip)) => {
                    return Poll::Ready(gunzip.finish().map(|()| None).map_err(Into::into));
                }
            }
        }
    }
}

/// The request, with the same headers that reqwest would add.
fn outgoing(peer: &Peer, request: &Request) -> http::Result<http::Request<Full<Bytes>>> {
    let url = peer.address.url(&request.route);
    let mut headers = peer.headers.clone();
    headers.entry(HOST).or_insert(url[Position::BeforeHost..Position::AfterPort].parse()?);
    headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(peer::USER_AGENT));
    headers.entry(ACCEPT).or_insert(HeaderValue::from_static("*/*"));
    headers.entry(ACCEPT_ENCODING).or_insert(HeaderValue::from_static("gzip"));
    if let Some(login) = basic_login(&url) {
        headers.insert(AUTHORIZATION, login.parse()?);
    }
    if request.body.is_some() {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    headers.extend(request.headers.clone());
    let mut outgoing = http::Request::builder()
        .method(if request.body.is_some() { Method::POST } else { Method::GET })
        .uri(&url[Position::BeforePath..Position::AfterQuery])
        .body(Full::new(request.body.clone().unwrap_or_default()))?;
    *outgoing.headers_mut() = headers;
    Ok(outgoing)
}

fn basic_login(url: &Url) -> Option<String> {
    (!url.username().is_empty() || url.password().is_some()).then(|| {
        let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let login: Vec<u8> = percent_encoding::percent_decode_str(&login).collect();
        format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(login))
    })
}

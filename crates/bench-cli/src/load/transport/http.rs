//! The transport to a real server. It chooses the library that carries each connection.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use http::header::{HeaderMap, HeaderValue};

use super::connection::{Connection, Transport};
use super::keep_alive::HttpConnection;
pub use super::keep_alive::SHORTEST_IDLE;
pub use super::peer::USER_AGENT;
use super::peer::{CONNECT_TIMEOUT, Peer};
use super::tls;
use super::via_hyper::ViaHyper;
use super::via_reqwest::ViaReqwest;
use crate::data::api::Api;
use crate::data::exit::Result;
use crate::data::secrets;
use crate::load::address::Address;

#[derive(Clone, Default, PartialEq)]
pub struct Options {
    pub headers: HeaderMap,
    pub ca_cert: Option<PathBuf>,
    pub insecure: bool,
    pub http2: bool,
}

#[derive(Clone)]
pub struct Http {
    peer: Arc<Peer>,
    options: Options,
    key: Option<HeaderValue>,
}

impl Http {
    pub fn new(address: Address, options: Options, key: Option<HeaderValue>, api: Api) -> Result<Self> {
        let (proxy, grpc) = (proxy_for(&address), api.protocol().is_grpc());
        let headers = address.headers(api, key.as_ref(), &options.headers);
        let http2 = options.http2 || grpc;
        let needs_roots = address.is_tls() || proxy.as_ref().is_some_and(|proxy| proxy.starts_with("https"));
        let tls = tls::config(options.ca_cert.as_deref(), options.insecure || !needs_roots, http2)?.into();
        let (reusing, clock_lead_s) = (AtomicBool::new(true), OnceLock::new());
        let peer = Peer { address, headers, grpc, http2, tls, proxy, reusing, clock_lead_s };
        Ok(Self { peer: Arc::new(peer), options, key })
    }

    /// The proxy that the environment names for this server, without its credentials.
    pub fn proxy(&self) -> Option<&str> {
        self.peer.proxy.as_deref()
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
        let peer = &self.peer;
        if cfg!(target_os = "linux") && !peer.http2 && peer.proxy.is_none() {
            Box::new(HttpConnection::new(peer.clone(), ViaHyper::new(peer.clone())))
        } else {
            self.untimed_connection()
        }
    }

    fn untimed_connection(&self) -> Box<dyn Connection> {
        Box::new(HttpConnection::new(self.peer.clone(), ViaReqwest::new(self.peer.clone())))
    }

    fn stop_reusing(&self) {
        self.peer.reusing.store(false, Ordering::Relaxed);
    }

    fn is_reusing(&self) -> bool {
        self.peer.reusing.load(Ordering::Relaxed)
    }

    fn clock_lead_s(&self) -> Option<i64> {
        *self.peer.clock_lead_s.get()?
    }

    fn speaking(&self, api: Api) -> Option<Arc<dyn Transport>> {
        let Self { peer, options, key } = self;
        let differs = peer.grpc != api.protocol().is_grpc()
            || peer.headers != peer.address.headers(api, key.as_ref(), &options.headers);
        let other = differs.then(|| Self::new(peer.address.clone(), options.clone(), key.clone(), api));
        Some(Arc::new(other?.ok()?))
    }
}

//! What all HTTP connections to one server share.

use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use http::HeaderMap;

use crate::load::address::Address;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
pub const USER_AGENT: &str = concat!("llmbench/", env!("CARGO_PKG_VERSION"));

pub struct Peer {
    pub address: Address,
    /// The user's and the API's.
    pub headers: HeaderMap,
    pub grpc: bool,
    pub http2: bool,
    pub tls: Arc<rustls::ClientConfig>,
    /// Without its credentials.
    pub proxy: Option<String>,
    /// Whether a connection is used for another request.
    pub reusing: AtomicBool,
    pub clock_lead_s: OnceLock<Option<i64>>,
}

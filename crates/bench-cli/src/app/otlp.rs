//! Sends a run's metrics to an OTLP receiver. Only the newest export waits its turn, so a slow receiver delays nothing.

use std::sync::mpsc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use tokio::sync::watch;

use super::terminal;
use crate::data::api::Api;
use crate::data::event::{Entry, Event};
use crate::data::exit::{Failure, Result};
use crate::data::header::Header;
use crate::data::record::Phase;
use crate::data::secrets;
use crate::data::units::{Micros, SECOND};
use crate::load::address::Address;
use crate::load::transport::http::{Http, Options};
use crate::load::transport::{self, Transport};
use crate::report::export::otlp::Metrics;

const ROUTE: &str = "/v1/metrics";
const EXPORT_EVERY: Micros = 5 * SECOND;
/// How long the end of a run waits for the last export.
const LAST_EXPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// Where to send, as `--otlp` and OpenTelemetry's variables say.
#[derive(Clone)]
pub struct Receiver {
    http: Http,
    /// Without credentials.
    url: String,
    resource: Vec<(String, String)>,
}

/// The entries of a variable such as `a=1,b=two%20words`.
fn pairs(variable: &str) -> Result<Vec<(String, String)>> {
    let pair = |entry: &str| {
        let (key, value) = entry.split_once('=')?;
        Some((key.trim().to_owned(), percent_decode_str(value.trim()).decode_utf8().ok()?.into_owned()))
    };
    let list = std::env::var(variable).unwrap_or_default();
    (list.split(',').filter(|entry| !entry.trim().is_empty()).map(pair).collect::<Option<_>>())
        .ok_or_else(|| Failure::usage(format!("${variable} is not of the form name=value,name=value")))
}

impl Receiver {
    pub fn new(url: &str) -> Result<Self> {
        const HEADERS: &str = "OTEL_EXPORTER_OTLP_HEADERS";
        let mut address = Address::of_page(url.trim_end_matches('/'), "--otlp", ROUTE)?;
        if !address.url("").path().ends_with("/metrics") {
            address = address.page(ROUTE);
        }
        let mut headers = HeaderMap::new();
        for (name, value) in pairs(HEADERS)? {
            secrets::register_header(&name, &value);
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let added = header.and_then(|(name, value)| headers.try_append(name, value).ok());
            added.ok_or_else(|| {
                Failure::usage(format!("${HEADERS} holds something that is no HTTP header"))
            })?;
        }
        let mut resource = pairs("OTEL_RESOURCE_ATTRIBUTES")?;
        resource
            .extend(std::env::var("OTEL_SERVICE_NAME").ok().map(|name| ("service.name".to_owned(), name)));
        let (url, options) = (address.to_string(), Options { headers, ..Options::default() });
        Ok(Self { http: Http::new(address, options, None, Api::default())?, url, resource })
    }
}

pub struct Exporter {
    metrics: Metrics,
    resource: Vec<(String, String)>,
    next_export: Micros,
    /// Absent once the run is over.
    newest: Option<watch::Sender<Bytes>>,
    /// Disconnects when the sending thread has ended.
    finished: mpsc::Receiver<()>,
}

impl Exporter {
    pub fn start(receiver: &Receiver) -> Self {
        let ((newest, bodies), (finish, finished)) = (watch::channel(Bytes::new()), mpsc::channel());
        let Receiver { http, url, resource } = receiver.clone();
        let _ = std::thread::Builder::new().name("otlp".into()).spawn(move || {
            if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() {
                runtime.block_on(send_each(&http, &url, bodies));
                runtime.shutdown_background();
            }
            drop(finish);
        });
        Self { metrics: Metrics::default(), resource, next_export: 0, newest: Some(newest), finished }
    }

    pub fn observe(&mut self, entries: &[Entry], header: &Header, now: Micros) {
        let mut is_due = now >= self.next_export;
        for entry in entries {
            match &entry.event {
                Event::Request(record) if record.phase == Phase::Measured => self.metrics.add(record),
                Event::End(_) => is_due = true,
                _ => {}
            }
        }
        if let Some(newest) = self.newest.as_ref().filter(|_| is_due)
            && let Some(body) = self.metrics.export(header, &self.resource, now)
        {
            self.next_export = now + EXPORT_EVERY;
            newest.send_replace(body.into());
        }
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.newest = None;
        if self.finished.recv_timeout(LAST_EXPORT_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout) {
            terminal::say("warning: the OTLP receiver is slow, so the last export is dropped.");
        }
    }
}

async fn send_each(http: &dyn Transport, url: &str, mut bodies: watch::Receiver<Bytes>) {
    let mut has_warned = false;
    while bodies.changed().await.is_ok() {
        let body = bodies.borrow_and_update().clone();
        if let Err(fault) = transport::call(http, "", Some(body)).await
            && !std::mem::replace(&mut has_warned, true)
        {
            terminal::say(&format!(
                "warning: an export to {url} is dropped: {fault}. --otlp speaks HTTP, usually on port 4318."
            ));
        }
    }
}

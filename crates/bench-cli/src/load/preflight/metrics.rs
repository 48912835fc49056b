//! Finds the page on which a server publishes its metrics.

use std::sync::Arc;

use http::HeaderValue;

use super::discover::Calls;
use crate::data::api::Api;
use crate::data::exit::Result;
use crate::load::address::Address;
use crate::load::endpoint::Endpoint;
use crate::load::monitors::server_metrics::{Content, Source};
use crate::load::protocol::METRICS_PATH;
use crate::load::transport::http::{Http, Options};

#[derive(Clone, PartialEq)]
pub enum MetricsChoice {
    Find,
    At(Address),
    None,
}

impl MetricsChoice {
    pub fn parse(flag: Option<&str>) -> Result<Self> {
        Ok(match flag {
            None => Self::Find,
            Some("none") => Self::None,
            Some(url) => Self::At(Address::of_page(url, "--metrics-url", METRICS_PATH)?),
        })
    }
}

/// A server without metrics is no error.
pub async fn locate(
    choice: &MetricsChoice,
    http: &Options,
    key: Option<&HeaderValue>,
    server: &Address,
    endpoint: &Endpoint,
) -> Result<Option<Source>> {
    let protocol = endpoint.plan.api.protocol();
    match choice {
        MetricsChoice::None => return Ok(None),
        MetricsChoice::At(page) => {
            // It is kept whatever it says now, since some series appear only under load.
            let source = source(http, key, server, page)?;
            match source.survey().await {
                Ok(Content::Known) => {}
                Ok(_) => log::info!("warning: {page} holds no series that llmbench knows."),
                Err(fault) => log::info!("warning: cannot read the metrics at {page}: {fault}"),
            }
            return Ok(Some(source));
        }
        MetricsChoice::Find => {}
    }
    for route in protocol.metrics_paths() {
        if let found @ Some(_) = if_known(source(http, key, server, &server.page(route))?).await {
            return Ok(found);
        }
    }
    if let Some(offset) = protocol.metrics_port_offset(&Calls(endpoint)).await
        && let Some(port) = server.port().checked_add(offset)
        && let Some(page) = server.page_on_port(port, METRICS_PATH)
    {
        return Ok(if_known(source(http, key, server, &page)?).await);
    }
    Ok(None)
}

async fn if_known(source: Source) -> Option<Source> {
    let content = source.survey().await.ok()?;
    if content == Content::Unknown {
        log::info!("note: {} holds no series that llmbench knows, so it is not read.", source.url());
    }
    (content == Content::Known).then_some(source)
}

/// The key and the headers go only to the server that they were given for.
fn source(http: &Options, key: Option<&HeaderValue>, server: &Address, page: &Address) -> Result<Source> {
    let (options, key) = if page.same_origin(server) {
        (http.clone(), key.cloned())
    } else {
        (Options { headers: Default::default(), http2: false, ..http.clone() }, None)
    };
    Ok(Source::new(page.to_string(), Arc::new(Http::new(page.clone(), options, key, Api::default())?)))
}

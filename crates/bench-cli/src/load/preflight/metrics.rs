//! Finds the page on which a server publishes its metrics.

use std::sync::Arc;

use http::HeaderValue;

use super::discover::Calls;
use crate::data::api::Api;
use crate::data::deployment::MOST_WORKERS;
use crate::data::exit::{Failure, Result};
use crate::load::address::Address;
use crate::load::endpoint::Endpoint;
use crate::load::monitors::server_metrics::{Content, Source};
use crate::load::protocol::METRICS_PATH;
use crate::load::transport::http::{Http, Options};

#[derive(Clone, PartialEq)]
pub enum MetricsChoice {
    Find,
    /// The server's page, or one for each of its workers.
    At(Vec<Address>),
    None,
}

impl MetricsChoice {
    pub fn parse(urls: &[String]) -> Result<Self> {
        let page = |url: &String| Address::of_page(url, "--metrics-url", METRICS_PATH);
        match urls {
            [] => Ok(Self::Find),
            [only] if only == "none" => Ok(Self::None),
            _ if urls.iter().any(|url| url == "none") => {
                Err(Failure::usage("--metrics-url takes pages or 'none', not both"))
            }
            _ if urls.len() > MOST_WORKERS => Err(Failure::usage(format!(
                "--metrics-url names more than the limit of {MOST_WORKERS} pages"
            ))),
            _ => urls.iter().map(page).collect::<Result<_>>().map(Self::At),
        }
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
        MetricsChoice::At(pages) => {
            let mut sources = Vec::new();
            for page in pages {
                // It is kept whatever it says now, since some series appear only under load.
                let source = source(http, key, server, page)?;
                match source.survey().await {
                    Ok(Content::Known) => {}
                    Ok(_) => log::info!("warning: {page} holds no series that llmbench knows."),
                    Err(fault) => log::info!("warning: cannot read the metrics at {page}: {fault}"),
                }
                sources.push(source);
            }
            return Ok(sources.into_iter().reduce(Source::and));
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

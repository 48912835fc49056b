//! Asks a server for its workers and limits. One that states none is no error.

use std::time::Duration;

use super::dialect::SHORT_PROBE_WORDS;
use super::discover::Calls;
use super::probe::{PROBE_TIMEOUT, Prober};
use crate::data::api::Api;
use crate::data::deployment::{Deployment, layout_in_words};
use crate::data::server_notes::Software;
use crate::data::text;
use crate::load::clock::Clock;
use crate::load::endpoint::Endpoint;
use crate::load::protocol::{Listed, deployment_in_metrics, list_workers, sglang_limits};

/// These pages are answered from memory, so a server that takes longer has none.
const PAGE_TIMEOUT: Duration = Duration::from_secs(2);
/// Of a list of addresses, in characters.
const LONGEST_LIST: usize = 300;

/// Call once the endpoint's metrics are located. Unless it `owns_metrics`, they cover other replicas too.
pub async fn ask(endpoint: &mut Endpoint, owns_metrics: bool, streaming: bool, clock: Clock) {
    if endpoint.plan.api.protocol().is_grpc() {
        return;
    }
    let (server, model) = (Calls(endpoint), &endpoint.plan.model);
    let software = endpoint.notes.software.or(Software::from_api(endpoint.plan.api));
    let (listed, limits, pages) = tokio::join!(
        promptly(list_workers(&server, model, software.is_none())),
        promptly(async {
            if software == Some(Software::Sglang) {
                sglang_limits(&server).await
            } else {
                Deployment::default()
            }
        }),
        promptly(async { endpoint.metrics.as_ref()?.texts().await.ok() }),
    );
    let mut by_metrics = deployment_in_metrics(&pages.unwrap_or_default(), model);
    if !owns_metrics {
        (by_metrics.workers, by_metrics.prefill_workers) = (None, None);
    }
    let deployment = listed.deployment.or(by_metrics).or(limits);
    tell(&listed, deployment, by_metrics);
    endpoint.notes.deployment = deployment;
    let takes_nvext = matches!(endpoint.plan.api, Api::OpenaiChat | Api::OpenaiCompletions);
    if listed.is_dynamo && takes_nvext && !endpoint.plan.dialect.like_vllm_client {
        let mut asking = endpoint.clone();
        asking.plan.dialect.asks_for_workers = true;
        let answer = Prober::new(asking, streaming, clock, PROBE_TIMEOUT).await.ask(SHORT_PROBE_WORDS).await;
        endpoint.plan.dialect.asks_for_workers = answer.is_ok_and(|record| record.worker.is_some());
    }
}

async fn promptly<T: Default>(asking: impl Future<Output = T>) -> T {
    tokio::time::timeout(PAGE_TIMEOUT, asking).await.unwrap_or_default()
}

fn tell(listed: &Listed, deployment: Deployment, by_metrics: Deployment) {
    let Some(layout) = layout_in_words(deployment.layout()) else { return };
    log::info!("The server has {layout}.");
    if by_metrics.layout().iter().sum::<usize>() < listed.addresses.len() {
        log::info!(
            "note: the metrics do not cover them all. To read theirs, give --metrics-url for each: {}",
            text::excerpt(&listed.addresses.join(", "), LONGEST_LIST)
        );
    }
}

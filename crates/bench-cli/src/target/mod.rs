//! From the user's description of a target to a server that is running and understood.

mod address;
mod calibrate;
mod detect;
mod dialect;
mod discover;
mod endpoint;
mod launch;
mod metrics;
mod preflight;
mod probe;
mod process;
mod triton;

use std::sync::Arc;

use http::header::HeaderValue;
use serde_json::Value;

use crate::driver::Clock;
use crate::exit::Result;
use crate::plan::TargetPlan;
use crate::protocol::{Api, Dialect};
use crate::server_metrics::Source;
use crate::tokenizer::Tokenizer;
use crate::transport::Transport;
use crate::transport::http::{Http, Options};
use crate::units::{SECOND, Span};
use crate::workload::Words;
use crate::{progress, secrets};
pub use address::Address;
pub use endpoint::{Endpoint, Pace};
pub use launch::{Location, start_own};
pub use metrics::MetricsChoice;
use preflight::Preflight;
pub use process::Process;

/// A target as the user gave it. It holds secrets and is never saved.
#[derive(Clone, PartialEq)]
pub struct TargetSpec {
    pub location: Location,
    /// Further servers that share the load.
    pub replicas: Vec<Address>,
    pub api: Option<Api>,
    pub model: Option<String>,
    pub tokenizer: Option<String>,
    pub api_key: Option<HeaderValue>,
    pub http: Options,
    pub extra_body: Option<Value>,
    pub dialect: Dialect,
    pub timeout: Span,
    pub idle_timeout: Span,
    pub wait: Option<Span>,
    pub metrics: MetricsChoice,
}

/// What the preflight must know of the steps to come.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub streaming: bool,
    /// In tokens; it sizes the calibration probe.
    pub longest_prompt: u32,
}

/// The servers in use. Targets at one location share a process, and dropping this ends them all.
#[derive(Default)]
pub struct Servers(Vec<(Location, Address, Option<Process>)>);

impl Servers {
    pub async fn connect(&mut self, spec: &TargetSpec, needs: Needs, clock: Clock) -> Result<Endpoint> {
        let tokenizer = match &spec.tokenizer {
            Some(name) => Some(Arc::new(Tokenizer::load(name).await?)),
            None => None,
        };
        let mut endpoint = self.meet(spec, tokenizer.clone(), needs, clock).await?;
        for address in &spec.replicas {
            let own = TargetSpec { location: Location::Url(address.clone()), ..spec.clone() };
            let replica = self.meet(&own, tokenizer.clone(), needs, clock).await;
            let replica = replica.map_err(|failure| failure.within(format!("the replica {address}")))?;
            let [first, this] =
                [&endpoint, &replica].map(|known| format!("{} over {}", known.plan.model, known.plan.api));
            if first != this {
                progress::say(&format!(
                    "warning: {address} serves {this}, and {} serves {first}.",
                    endpoint.plan.url
                ));
            }
            endpoint.add_replica(replica);
        }
        endpoint.plan.metrics_url = endpoint.metrics.as_ref().map(Source::url);
        Ok(endpoint)
    }

    /// Starts the server at the spec's location if need be, and runs its preflight.
    async fn meet(
        &mut self,
        spec: &TargetSpec,
        tokenizer: Option<Arc<Tokenizer>>,
        needs: Needs,
        clock: Clock,
    ) -> Result<Endpoint> {
        const STARTUP_WAIT: Span = Span(600 * SECOND);
        let place = match self.0.iter().position(|(location, ..)| *location == spec.location) {
            Some(place) => place,
            None => {
                let (address, process) = spec.location.launch().await?;
                self.0.push((spec.location.clone(), address, process));
                self.0.len() - 1
            }
        };
        let (_, address, process) = &mut self.0[place];
        let api = spec.api.or(address.api);
        let http =
            Http::new(address.clone(), spec.http.clone(), spec.api_key.clone(), api.unwrap_or_default())?;
        let proxy = http.proxy().map(str::to_owned);
        if let Some(proxy) = &proxy {
            progress::say(&format!("Going through the proxy {proxy}; its delay is part of every figure."));
        }
        let mut draft = spec.draft(Arc::new(http), tokenizer);
        draft.plan =
            TargetPlan { url: address.to_string(), api: api.unwrap_or_default(), proxy, ..draft.plan };
        draft.plan.dialect.single_prompt = address.wants_single_prompt();
        draft.plan.model = spec.model.clone().or(address.model.clone()).unwrap_or_default();
        let wait = spec.wait.unwrap_or(if process.is_some() { STARTUP_WAIT } else { Span(0) });
        let preflight =
            Preflight { needs, api_is_fixed: api.is_some(), wait, process: process.as_mut(), clock };
        let mut endpoint = preflight.run(draft).await?;
        endpoint.metrics = metrics::locate(spec, address, &endpoint).await?;

        endpoint.plan.clock_lead_s = endpoint.transport.clock_lead_s();
        endpoint.plan.http2 |= endpoint.plan.api == Api::TritonGrpc;
        Ok(endpoint)
    }

    /// Describes each started server that has died.
    pub async fn deaths(&mut self) -> Vec<String> {
        let mut deaths = Vec::new();
        for process in self.0.iter_mut().filter_map(|(.., process)| process.as_mut()) {
            if let Some(status) = process.exit_status().filter(|status| !status.success()) {
                deaths.push(format!("the server {}", process.obituary(status).await));
            }
        }
        deaths
    }
}

impl TargetSpec {
    fn draft(&self, transport: Arc<dyn Transport>, tokenizer: Option<Arc<Tokenizer>>) -> Endpoint {
        let plan = TargetPlan {
            api: self.api.unwrap_or_default(),
            model: self.model.clone().unwrap_or_default(),
            serve: self.location.command(),
            bundled: matches!(self.location, Location::Bundled { .. }),
            dialect: self.dialect.clone(),
            extra_body: self.extra_body.as_ref().map(secrets::scrub_json),
            headers: self.http.headers.keys().map(ToString::to_string).collect(),
            http2: self.http.http2,
            insecure: self.http.insecure,
            timeout: self.timeout,
            idle_timeout: self.idle_timeout,
            tokenizer: self.tokenizer.clone(),
            ..TargetPlan::default()
        };
        let words = tokenizer.as_deref().map_or_else(Words::default, Words::for_tokenizer);
        Endpoint {
            plan,
            transport,
            extra_body: self.extra_body.clone(),
            tokenizer,
            words,
            connect_lead: 0,
            pace: Pace::default(),
            metrics: None,
            others: Vec::new(),
        }
    }
}

#[cfg(test)]
impl TargetSpec {
    /// What the given flags make of `transport`, before any preflight.
    pub fn draft_for_test(flags: &str, transport: impl Transport + 'static) -> Endpoint {
        crate::cli::Settings::from_line(flags).target.spec().unwrap().draft(Arc::new(transport), None)
    }

    /// The same after the preflight.
    pub async fn connect_for_test(
        flags: &str,
        transport: impl Transport + 'static,
        needs: Needs,
        clock: Clock,
    ) -> Result<Endpoint> {
        let target = crate::cli::Settings::from_line(flags).target;
        Preflight {
            needs,
            api_is_fixed: target.api.is_some(),
            wait: target.wait.unwrap_or_default(),
            process: None,
            clock,
        }
        .run(Self::draft_for_test(flags, transport))
        .await
    }
}

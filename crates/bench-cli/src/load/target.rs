//! From the user's description of a target to a server that is running and understood.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use crate::data::api::{Api, Dialect};
use crate::data::class::{ClassName, ClassRequests};
use crate::data::costs::Costs;
use crate::data::exit::Result;
use crate::data::plan::TargetPlan;
use crate::data::secrets;
use crate::data::units::{SECOND, Span};
use crate::load::address::Address;
use crate::load::api_keys::ApiKeys;
use crate::load::clock::Clock;
use crate::load::endpoint::{ClassFields, Endpoint};
use crate::load::location::Location;
use crate::load::monitors::gpu::GpuChoice;
use crate::load::preflight::metrics::{self, MetricsChoice};
use crate::load::preflight::{Needs, Preflight, deployment};
use crate::load::process::Process;
use crate::load::tokenizer::Tokenizer;
use crate::load::transport::Transport;
use crate::load::transport::http::{Http, Options};
use crate::load::workload::{Corpus, Words};

/// A target as the user gave it. It holds secrets and is never saved.
#[derive(Clone, PartialEq)]
pub struct TargetSpec {
    pub location: Location,
    /// Further servers that share the load.
    pub replicas: Vec<Address>,
    pub api: Option<Api>,
    pub model: Option<String>,
    pub tokenizer: Option<String>,
    pub api_keys: ApiKeys,
    pub http: Options,
    pub extra_body: Option<Value>,
    pub classes: BTreeMap<ClassName, ClassFields>,
    pub dialect: Dialect,
    pub timeout: Span,
    pub idle_timeout: Span,
    pub wait: Option<Span>,
    pub gpus: Option<GpuChoice>,
    pub metrics: MetricsChoice,
    pub saves_text: bool,
    /// The text that prompts are made of, which the preflight must calibrate on.
    pub corpus: Option<Corpus>,
}

impl TargetSpec {
    /// Runs the preflight against the server at `address`, which `process` may still be starting.
    pub async fn connect(
        &self,
        address: &Address,
        process: Option<&mut Process>,
        tokenizer: Option<Arc<Tokenizer>>,
        needs: Needs,
        clock: Clock,
    ) -> Result<Endpoint> {
        const STARTUP_WAIT: Span = Span(600 * SECOND);
        let api = self.api.or(address.api);
        let key = self.api_keys.for_server(address, api.unwrap_or_default())?;
        let http = Http::new(address.clone(), self.http.clone(), key.clone(), api.unwrap_or_default())?;
        let proxy = http.proxy().map(str::to_owned);
        if let Some(proxy) = &proxy {
            log::info!("Going through the proxy {proxy}; its delay is part of every figure.");
        }
        let mut draft = self.draft(Arc::new(http), tokenizer);
        draft.plan =
            TargetPlan { url: address.to_string(), api: api.unwrap_or_default(), proxy, ..draft.plan };
        draft.plan.dialect.single_prompt = address.wants_single_prompt();
        draft.plan.model = self.model.clone().or(address.model.clone()).unwrap_or_default();
        let wait = self.wait.unwrap_or(if process.is_some() { STARTUP_WAIT } else { Span(0) });
        let preflight = Preflight { needs, api_is_fixed: api.is_some(), wait, process, clock };
        let mut endpoint = preflight.run(draft).await?;
        if endpoint.words.are_tokens_of_a_corpus() {
            endpoint.plan.calibration.snap_to_one_token_a_word();
        }
        endpoint.metrics =
            metrics::locate(&self.metrics, &self.http, key.as_ref(), address, &endpoint).await?;
        let owns_metrics = self.replicas.is_empty() || self.metrics == MetricsChoice::Find;
        deployment::ask(&mut endpoint, owns_metrics, needs.streaming, clock).await;
        endpoint.plan.clock_lead_s = endpoint.transport.clock_lead_s();
        endpoint.plan.http2 |= endpoint.plan.api.protocol().is_grpc();
        Ok(endpoint)
    }

    pub fn saved_classes(&self) -> BTreeMap<ClassName, ClassRequests> {
        let saved = |own: &ClassFields| ClassRequests {
            headers: own.headers.keys().map(ToString::to_string).collect(),
            extra_body: own.extra_body.as_ref().map(secrets::scrub_json),
        };
        let classes = self.classes.iter().filter(|(_, own)| **own != ClassFields::default());
        classes.map(|(name, own)| (name.clone(), saved(own))).collect()
    }

    /// What is known before the preflight.
    pub fn draft(&self, transport: Arc<dyn Transport>, tokenizer: Option<Arc<Tokenizer>>) -> Endpoint {
        let plan = TargetPlan {
            classes: self.saved_classes(),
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
        let words = words.with_corpus(self.corpus.clone(), tokenizer.as_deref());
        Endpoint {
            plan,
            transport,
            extra_body: self.extra_body.clone(),
            classes: self.classes.clone(),
            tokenizer,
            words,
            connect_lead: 0,
            gpus: None,
            costs: Costs::default(),
            metrics: None,
            notes: Default::default(),
            saves_text: self.saves_text,
            others: Vec::new(),
        }
    }
}

//! A server that is ready to be measured, and all that is needed to address it.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use serde_json::Value;

use crate::data::api::Api;
use crate::data::class::ClassName;
use crate::data::costs::Costs;
use crate::data::plan::{TargetPlan, TokenSource};
use crate::data::record::Record;
use crate::data::server_notes::ServerNotes;
use crate::data::units::Micros;
use crate::load::monitors::gpu::Gpus;
use crate::load::monitors::server_metrics::Source;
use crate::load::protocol::{Ask, Repeats, Reply};
use crate::load::tokenizer::Tokenizer;
use crate::load::transport::{Connection, Request, Transport};
use crate::load::workload::{Prompt, Words};

/// What the requests of one class carry beyond their target's, secrets included.
#[derive(Clone, Default, PartialEq)]
pub struct ClassFields {
    pub headers: HeaderMap,
    pub extra_body: Option<Value>,
}

#[derive(Clone)]
pub struct Endpoint {
    pub plan: TargetPlan,
    pub transport: Arc<dyn Transport>,
    /// As given; the plan's copy has lost its secrets.
    pub extra_body: Option<Value>,
    pub classes: BTreeMap<ClassName, ClassFields>,
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub words: Words,
    /// How long before a planned start its connection is opened.
    pub connect_lead: Micros,
    pub gpus: Option<Gpus>,
    /// The server's speed for one user, as the preflight saw it.
    pub costs: Costs,
    pub metrics: Option<Source>,
    pub notes: ServerNotes,
    /// Records keep their prompts and answers.
    pub saves_text: bool,
    /// The replicas after the first, each as its own preflight found it.
    pub others: Vec<Endpoint>,
}

impl Endpoint {
    pub fn replica_count(&self) -> usize {
        1 + self.others.len()
    }

    pub fn replica(&self, index: usize) -> &Self {
        index.checked_sub(1).and_then(|other| self.others.get(other)).unwrap_or(self)
    }

    /// One for each replica. Nothing is opened yet.
    pub fn connections(&self) -> Vec<Box<dyn Connection>> {
        (0..self.replica_count()).map(|index| self.replica(index).transport.connection()).collect()
    }

    /// Shares the load with `other`. Their metrics add up, and so are of use only if every replica has them.
    pub fn add_replica(&mut self, other: Self) {
        self.plan.replicas = [self.plan.urls(), other.plan.urls()].concat();
        self.notes.deployment = self.notes.deployment.beside(other.notes.deployment);
        self.connect_lead = self.connect_lead.max(other.connect_lead);
        self.metrics = self.metrics.take().zip(other.metrics.clone()).map(|(own, added)| own.and(added));
        self.others.push(other);
    }

    /// The same server, addressed in another API.
    pub fn speaking(&self, api: Api) -> Self {
        let transport = self.transport.speaking(api).unwrap_or_else(|| self.transport.clone());
        Self { plan: TargetPlan { api, ..self.plan.clone() }, transport, ..self.clone() }
    }

    pub fn request(&self, prompt: &Prompt, stream: bool) -> Request {
        let ask = Ask {
            model: prompt.model.as_deref().unwrap_or(&self.plan.model),
            messages: &prompt.messages,
            output_tokens: prompt.output_tokens,
            stream,
            dialect: &self.plan.dialect,
            constraints: prompt.constraints.as_deref(),
            repeats: Repeats {
                start: prompt.shared_tokens > 0,
                prefix_bytes: prompt.prefix_bytes,
                whole: prompt.is_continued,
            },
        };
        let protocol = self.plan.api.protocol();
        let mut body = protocol.body(&ask);
        let own = prompt.class.as_ref().and_then(|class| self.classes.get(class));
        for extra in self.extra_body.iter().chain(own.and_then(|own| own.extra_body.as_ref())) {
            json_patch::merge(&mut body, extra);
        }
        let mut headers = own.map(|own| own.headers.clone()).unwrap_or_default();
        headers.extend(protocol.content_type().map(|kind| (CONTENT_TYPE, HeaderValue::from_static(kind))));
        Request {
            route: self.plan.dialect.route(&protocol.route(&ask)).to_owned(),
            body: Some(protocol.encode(&ask, body)),
            headers,
        }
    }

    pub fn counts_prompts_itself(&self) -> bool {
        self.plan.calibration.source == Some(TokenSource::Tokenizer)
    }

    /// Fills in the counts that the server left out: from the tokenizer, else from the chunks of a stream.
    /// `prompt` is given only where the tokenizer has to count it.
    pub fn count_tokens(&self, reply: Reply, prompt: Option<String>) -> Record {
        let mut record = reply.record;
        let count = |text: &str| self.tokenizer.as_ref()?.count(text);
        if let Some(tokens) = prompt.as_deref().and_then(count) {
            (record.input_tokens, record.input_source) = (Some(tokens), Some(TokenSource::Tokenizer));
        }
        if record.output_tokens.is_none() && record.inputs.is_none() && !record.chunks_us.is_empty() {
            let text = reply.reasoning + &reply.text + &reply.other_text;
            let tokenized = count(&text).map(|tokens| (tokens, TokenSource::Tokenizer));
            let chunks = record.chunks_us.len() as u32 + record.other_chunks.unwrap_or(0);
            let chunks = record.streamed.then_some((chunks, TokenSource::Chunks));
            (record.output_tokens, record.output_source) = tokenized.or(chunks).unzip();
        }
        record
    }
}

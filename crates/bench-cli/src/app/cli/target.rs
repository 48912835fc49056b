//! The flags that name a server and say how to speak to it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use http::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;

use crate::data::api::{Api, Dialect};
use crate::data::exit::{Failure, Result};
use crate::data::secrets;
use crate::data::units::Span;
use crate::load::address::Address;
use crate::load::api_keys::ApiKeys;
use crate::load::location::Location;
use crate::load::monitors::gpu::GpuChoice;
use crate::load::preflight::metrics::MetricsChoice;
use crate::load::target::TargetSpec;
use crate::load::transport::http::Options;

/// Values that may hold a secret are plain text here and are parsed below, since clap quotes what it rejects.
#[derive(clap::Args, Clone)]
pub struct TargetFlags {
    /// The server; repeat for replicas, which take requests in turn [default: the bundled engine]
    #[arg(long)]
    pub url: Vec<String>,
    /// A shell command that starts the server on {port}; llmbench stops it again
    #[arg(long, value_name = "COMMAND")]
    pub serve: Option<String>,
    /// Flags for the bundled engine, as for `llmbench serve`: '--slots 4 --kv unified'
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    pub engine: Option<String>,
    /// The protocol [default: found from the URL and the server's answers]
    #[arg(long, ignore_case = true)]
    pub api: Option<Api>,
    /// The model to ask for, or for the bundled engine to load [default: the server's first]
    #[arg(long)]
    pub model: Option<String>,
    /// Counts tokens where the server does not: a hub name, a folder or a tokenizer.json
    #[arg(long, value_name = "NAME")]
    pub tokenizer: Option<String>,
    /// The server's key [default: $LLMBENCH_API_KEY; or $OPENAI_API_KEY or $ANTHROPIC_API_KEY, for that vendor's host or base URL alone]
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,
    /// A header for every request, as 'Name: value'; repeat for more
    #[arg(long, short = 'H')]
    pub header: Vec<String>,
    /// The header that names a session in each of its requests, for a router; or 'none' [default: X-Session-ID]
    #[arg(long, value_name = "NAME")]
    pub session_header: Option<HeaderName>,
    /// A JSON object merged into every request; null removes a field
    #[arg(long, value_name = "JSON")]
    pub extra_body: Option<String>,
    /// 0 is greedy; 'server' sends none
    #[arg(long, default_value = "0", value_parser = temperature)]
    pub temperature: Temperature,
    /// Let answers end by themselves, before the length asked for
    #[arg(long)]
    pub allow_eos: bool,
    /// Send no server's extensions, only the API's standard fields
    #[arg(long)]
    pub plain: bool,
    /// The longest that a request may take
    #[arg(long, value_name = "TIME", default_value = "10min", value_parser = Span::positive)]
    pub timeout: Span,
    /// The longest that a stream may fall silent once its output has begun
    #[arg(long, value_name = "TIME", default_value = "2min", value_parser = Span::positive)]
    pub idle_timeout: Span,
    /// How long to wait for a server that is starting [default: 10min with --serve, else none]
    #[arg(long, value_name = "TIME")]
    pub wait: Option<Span>,
    /// A PEM file of certificates to trust besides the system's
    #[arg(long, value_name = "FILE")]
    pub ca_cert: Option<PathBuf>,
    /// Accept any TLS certificate
    #[arg(long)]
    pub insecure: bool,
    /// Speak HTTP/2, on one connection a user
    #[arg(long)]
    pub http2: bool,
    /// Record power, memory and use of the GPUs: 'nvml' for this machine's, or the URL of a DCGM exporter
    #[arg(long, value_name = "nvml|URL")]
    pub gpu_metrics: Option<String>,
    /// The cards that the server uses, numbered as by nvidia-smi [default: all]
    #[arg(long, value_name = "N,N", value_delimiter = ',')]
    pub gpus: Vec<u32>,
    /// The server's Prometheus page, or 'none'; repeat for each worker's [default: found by itself]
    #[arg(long, value_name = "URL")]
    pub metrics_url: Vec<String>,
    /// Keep each prompt and answer in requests.jsonl
    #[arg(long)]
    pub save_text: bool,
}

#[derive(Clone, Copy)]
pub struct Temperature(Option<f64>);

fn temperature(text: &str) -> Result<Temperature, String> {
    match text.parse() {
        Ok(value) if (0.0..=100.0).contains(&value) => Ok(Temperature(Some(value))),
        _ if text == "server" => Ok(Temperature(None)),
        _ => Err("write a number from 0, or 'server'".into()),
    }
}

impl TargetFlags {
    pub fn spec(&self) -> Result<TargetSpec> {
        if !self.gpus.is_empty() && self.gpu_metrics.is_none() {
            return Err(Failure::usage("--gpus chooses the cards that --gpu-metrics reads; give that too"));
        }
        let mut addresses = self.addresses()?.into_iter();
        let location = self.location(addresses.next())?;
        let is_bundled = matches!(location, Location::Bundled { .. });
        let by_url =
            if let Location::Url(address) | Location::Command { address: Some(address), .. } = &location {
                address.api
            } else {
                None
            };
        // The planner must know a task before the preflight does.
        let api = self.api.or(by_url.filter(|api| !api.task().generates()));
        let (generates, headers) = (api.unwrap_or_default().task().generates(), headers(&self.header)?);
        let usual = (!self.plain).then_some(HeaderName::from_static("x-session-id"));
        let session_header = self
            .session_header
            .clone()
            .or(usual)
            .filter(|name| name != "none" && !headers.contains_key(name));
        let api_keys = ApiKeys::new(self.api_key.as_deref(), |name| std::env::var(name).ok())?;
        Ok(TargetSpec {
            replicas: addresses.collect(),
            api,
            // The bundled engine is told its model, and then asked for the name.
            model: self.model.clone().filter(|_| !is_bundled),
            tokenizer: self.tokenizer.clone(),
            api_keys: if is_bundled { ApiKeys::default() } else { api_keys },
            http: Options {
                headers,
                ca_cert: self.ca_cert.clone(),
                insecure: self.insecure,
                http2: self.http2,
            },
            extra_body: self.extra_body()?,
            classes: BTreeMap::new(),
            dialect: Dialect {
                temperature: self.temperature.0,
                ignore_eos: generates && !self.allow_eos && !self.plain,
                session_header: session_header.map(|name| name.to_string()),
                stream_usage: true,
                chunk_usage: !self.plain,
                ..Dialect::default()
            },
            timeout: self.timeout,
            idle_timeout: self.idle_timeout,
            wait: self.wait,
            gpus: self.gpu_metrics.as_deref().map(|flag| GpuChoice::parse(flag, &self.gpus)).transpose()?,
            metrics: MetricsChoice::parse(&self.metrics_url)?,
            saves_text: self.save_text,
            location,
            corpus: None,
        })
    }

    fn addresses(&self) -> Result<Vec<Address>> {
        const MOST_REPLICAS: usize = 1024;
        // A comma may belong to a password or a query.
        let urls = self.url.iter().flat_map(|list| {
            let is_list = !list.contains(['@', '?']);
            list.split(move |c| c == ',' && is_list)
        });
        let addresses: Vec<Address> = urls.map(Address::parse).collect::<Result<_>>()?;
        if addresses.len() > MOST_REPLICAS {
            return Err(Failure::usage(format!(
                "--url names more than the limit of {MOST_REPLICAS} replicas"
            )));
        }
        if addresses.len() > 1 && self.serve.is_some() {
            return Err(Failure::usage(
                "--serve starts one server, so it takes one --url; start replicas yourself",
            ));
        }
        let mut seen = std::collections::HashSet::new();
        match addresses.iter().find(|address| !seen.insert(address.to_string())) {
            Some(twice) => Err(Failure::usage(format!("--url names {twice} twice; name each replica once"))),
            None => Ok(addresses),
        }
    }

    fn location(&self, address: Option<Address>) -> Result<Location> {
        if self.engine.is_some() && (address.is_some() || self.serve.is_some()) {
            return Err(Failure::usage(
                "--engine sets up the bundled engine, which is not used with --url or --serve",
            ));
        }
        match (&self.serve, address) {
            (Some(command), None) if !command.contains("{port}") => Err(Failure::usage(
                "--serve needs {port} where the server's port goes, or --url to say where it will listen",
            )),
            (Some(command), address) => {
                secrets::register_in_command(command);
                Ok(Location::Command { command: command.clone(), address, directory: None })
            }
            (None, Some(address)) => Ok(Location::Url(address)),
            (None, None) => {
                self.engine.iter().for_each(|flags| secrets::register_in_command(flags));
                let arguments = shlex::split(self.engine.as_deref().unwrap_or_default());
                let arguments =
                    arguments.ok_or_else(|| Failure::usage("--engine: a quotation mark is not closed"))?;
                Ok(Location::Bundled { model: self.model.clone(), arguments })
            }
        }
    }

    fn extra_body(&self) -> Result<Option<Value>> {
        let bad = |cause: String| {
            Failure::usage(format!("--extra-body {cause}; write a JSON object such as '{{\"top_k\": 1}}'"))
        };
        let Some(text) = &self.extra_body else { return Ok(None) };
        let body: Value =
            serde_json::from_str(text).map_err(|error| bad(format!("is not JSON ({error})")))?;
        secrets::scrub_json(&body);
        match &body {
            Value::Object(fields) if fields.contains_key("stream") => {
                Err(Failure::usage("--extra-body cannot set \"stream\"; use --mode"))
            }
            Value::Object(_) => Ok(Some(body)),
            _ => Err(bad("is not an object".into())),
        }
    }
}

pub fn headers(lines: &[String]) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (header, place) in lines.iter().zip(1..) {
        let bad = || {
            Failure::usage(format!("--header number {place} is not of the form 'Name: value', on one line"))
        };
        let (name, value) = header.split_once([':', '=']).ok_or_else(bad)?;
        secrets::register_header(name.trim(), value.trim());
        let name = HeaderName::try_from(name.trim()).map_err(|_| bad())?;
        headers.try_append(name, secret_value(value.trim()).ok_or_else(bad)?).map_err(|_| bad())?;
    }
    Ok(headers)
}

fn secret_value(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

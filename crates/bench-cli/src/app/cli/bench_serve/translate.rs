//! vLLM's flags as llmbench's own. They go through the parser of `sweep`, so the same checks hold.

use clap::ValueEnum;
use serde_json::{Map, Value, json};

use super::dataset::Dataset;
use super::flags::{BenchServeFlags, MOST_USERS};
use crate::app::cli::flags::FlagText;
use crate::app::cli::settings::run_spec;
use crate::app::planner::RunSpec;
use crate::app::terminal;
use crate::data::api::Api;
use crate::data::exit::{Failure, Result};
use crate::data::plan::{Load, Pattern};
use crate::data::ramp::Ramp;
use crate::data::secrets;
use crate::data::units::Rate;
use crate::load::api_keys;
use crate::report::vllm::Options;

/// Each backend with its API and the end of its route. Chat comes first, since its route also ends as completions do.
const BACKENDS: [(&str, Api, &str); 4] = [
    ("openai-chat", Api::OpenaiChat, "/chat/completions"),
    ("openai", Api::OpenaiCompletions, "/completions"),
    ("vllm", Api::OpenaiCompletions, "/completions"),
    ("openai-responses", Api::OpenaiResponses, "/responses"),
];

/// Other commands send it only to its vendor.
fn key_as_in_vllm() -> Option<String> {
    let key = |variable| std::env::var(variable).ok().filter(|key| !key.trim().is_empty());
    let variable = Api::OpenaiChat.protocol().vendor().key_variable;
    key(variable).filter(|_| key(api_keys::OWN_VARIABLE).is_none()).inspect(|_| {
        terminal::say(&format!(
            "note: as in vLLM's client, {variable} is sent to the server, whichever that is."
        ));
    })
}

impl BenchServeFlags {
    pub fn run_spec(&self) -> Result<RunSpec> {
        let (dataset, (api, route)) = self.check_support()?;
        let mut flags = FlagText::default();
        self.set_server(&mut flags, api, route)?;
        self.set_sampling(&mut flags, api, dataset)?;
        dataset.set_flags(self, &mut flags)?;
        self.set_load(&mut flags, dataset)?;
        self.set_own(&mut flags);
        let mut spec = run_spec(&[flags.parse()?.settings()?])?;
        for sweep in &mut spec.sweeps {
            dataset.complete(self, sweep)?;
            sweep.target.dialect.like_vllm_client = true;
            for load in &mut sweep.loads {
                if let Some(ramp) = self.ramp(load) {
                    load.pattern = Pattern::Ramp(ramp);
                }
            }
        }
        self.note_unused_flags(api, dataset);
        Ok(spec)
    }

    /// Names everything on the line that llmbench cannot do, so that one try shows it all.
    fn check_support(&self) -> Result<(Dataset, (Api, &'static str))> {
        let (name, backend) = (&self.dataset.dataset_name, &self.server.backend);
        let dataset = Dataset::named(name);
        let api = BACKENDS.iter().find(|(known, ..)| known == backend).map(|(_, api, route)| (*api, *route));
        let api = api.ok_or_else(|| {
            format!("--backend {backend} is not supported; use openai, vllm, openai-chat or openai-responses")
        });
        let by_value = [
            (
                self.load.probe_request_rate > 0.0,
                "--probe-request-rate is not supported; `llmbench diagnose` tests for stalls",
            ),
            (
                self.server.lora_assignment != "random" && self.server.lora_modules.len() > 1,
                "--lora-assignment round-robin is not supported; adapters are chosen at random",
            ),
        ];
        let refusals: Vec<String> = [dataset.clone().err(), api.clone().err()]
            .into_iter()
            .flatten()
            .chain(self.given.refusals())
            .chain(
                by_value.into_iter().filter(|(applies, _)| *applies).map(|(_, refusal)| refusal.to_owned()),
            )
            .collect();
        match (dataset, api) {
            (Ok(dataset), Ok(api)) if refusals.is_empty() => Ok((dataset, api)),
            _ => Err(Failure::usage(refusals.join("\n"))),
        }
    }

    fn set_server(&self, flags: &mut FlagText, api: Api, route: &str) -> Result<()> {
        let server = &self.server;
        let endpoint = server.endpoint.clone().unwrap_or_else(|| format!("/v1{route}"));
        let path = endpoint.split('?').next().unwrap_or_default().trim_end_matches('/');
        let path = format!("/{}", path.trim_start_matches('/'));
        match BACKENDS.iter().find(|(.., route)| path.ends_with(route)) {
            Some((_, its_api, _)) if *its_api == api => {}
            Some((backend, ..)) => {
                return Err(Failure::usage(format!(
                    "--endpoint {path} needs --backend {backend}, not {}",
                    server.backend
                )));
            }
            None => {
                return Err(Failure::usage(format!(
                    "with --backend {}, --endpoint must end in {route}",
                    server.backend
                )));
            }
        }
        let is_bare_ipv6 = server.host.parse::<std::net::Ipv6Addr>().is_ok();
        let host = if is_bare_ipv6 { format!("[{}]", server.host) } else { server.host.clone() };
        let base = server.base_url.clone().unwrap_or_else(|| format!("http://{host}:{}", server.port));
        // A base that ends in /v1, as OpenAI's clients take it, has it from the default route already.
        let base = base.trim_end_matches('/');
        let base = base.strip_suffix("/v1").filter(|_| server.endpoint.is_none()).unwrap_or(base);
        flags.set("url", [format!("{base}/{}", endpoint.trim_start_matches('/'))]);
        flags.set("api", [api.to_string()]);
        flags.set("header", &server.header);
        flags.set("model", server.served_model_name.as_ref().or(server.model.as_ref()));
        flags.set("tokenizer", server.tokenizer.iter().filter(|_| !server.skip_tokenizer_init));
        flags.set("mix", server.lora_modules.iter().map(|adapter| format!("{adapter}=1")));
        flags.set("wait", [format!("{}s", server.ready_check_timeout_sec)]);
        flags.set("insecure", [server.insecure.to_string()]);
        Ok(())
    }

    fn set_sampling(&self, flags: &mut FlagText, api: Api, dataset: Dataset) -> Result<()> {
        let sampling = &self.sampling;
        flags.set("temperature", [sampling.temperature.map_or("server".into(), |value| value.to_string())]);
        flags.set("allow-eos", [(!sampling.ignore_eos && !dataset.ignores_eos()).to_string()]);
        let fields = [
            ("top_p", json!(sampling.top_p)),
            ("top_k", json!(sampling.top_k)),
            ("min_p", json!(sampling.min_p)),
            ("frequency_penalty", json!(sampling.frequency_penalty)),
            ("presence_penalty", json!(sampling.presence_penalty)),
            ("repetition_penalty", json!(sampling.repetition_penalty)),
            ("logprobs", json!(sampling.logprobs.filter(|_| api == Api::OpenaiCompletions))),
        ];
        let given = fields.into_iter().filter(|(_, value)| !value.is_null());
        let mut body: Map<String, Value> = given.map(|(name, value)| (name.to_owned(), value)).collect();
        match sampling.extra_body.as_deref().map(serde_json::from_str) {
            Some(Ok(Value::Object(extra))) if extra.contains_key("stream") => {
                return Err(Failure::usage(
                    "--extra-body cannot set \"stream\"; `llmbench sweep --mode non-stream` measures whole replies",
                ));
            }
            Some(Ok(Value::Object(extra))) => body.extend(extra),
            None => {}
            // The parser of `sweep` says what is wrong with it.
            Some(_) => {
                flags.set("extra-body", &sampling.extra_body);
                return Ok(());
            }
        }
        flags.set("extra-body", (!body.is_empty()).then(|| Value::Object(body).to_string()));
        Ok(())
    }

    fn set_load(&self, flags: &mut FlagText, dataset: Dataset) -> Result<()> {
        let load = &self.load;
        let requests = dataset.requests(self)?;
        flags.set("requests", [requests.to_string()]);
        flags.set("warmup", [load.num_warmups.to_string()]);
        let ramp = load.ramp_up_strategy.and(load.ramp_up_start_rps.zip(load.ramp_up_end_rps));
        if ramp.is_some() && load.request_rate.is_finite() {
            return Err(Failure::usage("--ramp-up-strategy sets the rate itself; leave --request-rate out"));
        }
        if ramp.is_some_and(|(start, end)| start > end) {
            return Err(Failure::usage("--ramp-up-start-rps is above --ramp-up-end-rps"));
        }
        let rate =
            ramp.map(|(start, _)| start.into()).or(Some(load.request_rate).filter(|rate| rate.is_finite()));
        match rate {
            _ if flags.has("trace") => {}
            Some(rate) => {
                flags.set("rate", [format!("{rate}/s")]);
                if load.burstiness.is_finite() {
                    flags.set("burstiness", [load.burstiness.to_string()]);
                } else {
                    flags.set("arrivals", ["constant"]);
                }
            }
            // Without a rate, vLLM sends each request as soon as the cap lets it, and all at once if there is none.
            None => {
                let users = load.max_concurrency.map_or(requests, u64::from);
                if users > MOST_USERS.into() {
                    return Err(Failure::usage(format!(
                        "{requests} requests at once are over the limit of {MOST_USERS}; give --max-concurrency or --request-rate"
                    )));
                }
                flags.set("concurrency", [users.to_string()]);
                return Ok(());
            }
        }
        if let Some(cap) = load.max_concurrency {
            flags.set("max-concurrency", [cap.to_string()]);
        }
        Ok(())
    }

    /// The ramp that begins at the rate of `steady`, if one was asked for.
    fn ramp(&self, steady: &Load) -> Option<Ramp> {
        let Pattern::Rate { rate, burstiness } = steady.pattern else { return None };
        Some(Ramp {
            from: rate,
            to: Rate::each_second(self.load.ramp_up_end_rps?.into()),
            curve: self.load.ramp_up_strategy?.into(),
            requests: steady.requests?,
            burstiness,
        })
    }

    fn set_own(&self, flags: &mut FlagText) {
        let own = &self.own;
        flags.set("label", &self.result.label);
        flags.set("out", &own.out);
        flags.set("slo", own.slo.iter().map(ToString::to_string));
        flags.set("api-key", own.api_key.clone().or_else(key_as_in_vllm));
        flags.set("ca-cert", &own.ca_cert);
        flags.set("timeout", [own.timeout.to_string()]);
        flags.set("idle-timeout", own.idle_timeout.map(|limit| limit.to_string()));
        flags.set("metrics-url", &own.metrics_url);
    }

    /// vLLM passes over these in silence.
    fn note_unused_flags(&self, api: Api, dataset: Dataset) {
        let name = &self.dataset.dataset_name;
        for flag in self.given.names().filter(|flag| dataset.ignores(flag)) {
            terminal::say(&format!("note: --{flag} has no effect with --dataset-name {name}."));
        }
        let (has_ramp, is_self_timed) = (self.load.ramp_up_strategy.is_some(), dataset.is_self_timed(self));
        let has_rate = has_ramp || self.load.request_rate.is_finite();
        let is_saved = self.result.save_result || self.result.append_result;
        let conditions: [(&[&str], bool, &str); 6] = [
            (&["host", "port"], self.server.base_url.is_some(), "with --base-url"),
            (&["logprobs"], api != Api::OpenaiCompletions, "without a completions backend"),
            (&["request-rate", "ramp-up-strategy"], is_self_timed && has_rate, "without --no-self-timed"),
            (&["burstiness"], is_self_timed || !has_rate, "without a rate"),
            (&["ramp-up-start-rps", "ramp-up-end-rps"], !has_ramp, "without --ramp-up-strategy"),
            (
                &["result-dir", "result-filename", "metadata", "save-detailed"],
                !is_saved,
                "without --save-result",
            ),
        ];
        for (flags, _, condition) in conditions.into_iter().filter(|(_, holds, _)| *holds) {
            for flag in flags.iter().filter(|flag| self.given.has(flag)) {
                terminal::say(&format!("note: --{flag} has no effect {condition}."));
            }
        }
        if is_saved && self.result.save_detailed {
            terminal::say(
                "note: llmbench keeps no answers, so the result file will have no generated_texts.",
            );
        }
        if dataset.is_templated_by_vllm() && api == Api::OpenaiCompletions && !self.dataset.skip_chat_template
        {
            terminal::say(
                "warning: vLLM's client would wrap these prompts in the model's chat template, and llmbench sends \
                 them as they are. With --backend openai-chat the server applies the template.",
            );
        }
    }

    /// What goes into the result file, with the keys that repeat the command line.
    pub fn result_options(&self) -> Result<Options> {
        let (server, load, result) = (&self.server, &self.load, &self.result);
        let number_or_inf = |number: f64| if number.is_finite() { json!(number) } else { json!("inf") };
        let mut settings = Map::new();
        let mut set = |key: &str, value: Value| settings.insert(key.to_owned(), value);
        set("endpoint_type", json!(server.backend));
        set("backend", json!(server.backend));
        if let Some(model) = &server.model {
            set("model_id", json!(model));
            set("tokenizer_id", json!(server.tokenizer.as_ref().unwrap_or(model)));
        }
        if server.skip_tokenizer_init {
            set("tokenizer_id", Value::Null);
        }
        set("num_prompts", json!(load.num_prompts));
        set("request_rate", number_or_inf(load.request_rate));
        set("burstiness", number_or_inf(load.burstiness));
        set("max_concurrency", json!(load.max_concurrency));
        let mut metadata = Map::new();
        for (pair, place) in result.metadata.iter().zip(1..) {
            let (key, value) = pair.split_once('=').ok_or_else(|| {
                Failure::usage(format!("--metadata number {place} is not of the form KEY=VALUE"))
            })?;
            metadata.insert(key.trim().to_owned(), value.trim().into());
        }
        let metadata = secrets::scrub_json(&metadata.into()).as_object().cloned().unwrap_or_default();
        Ok(Options {
            latencies: result.percentile_metrics.clone(),
            percentiles: result.metric_percentiles.clone(),
            goodput: result.goodput.clone(),
            detailed: result.save_detailed,
            all_arrive_at_once: load.request_rate.is_infinite()
                && load.ramp_up_strategy.is_none()
                && !Dataset::named(&self.dataset.dataset_name)
                    .is_ok_and(|dataset| dataset.is_self_timed(self)),
            settings,
            metadata,
        })
    }

    /// vLLM's name for the result file.
    pub fn default_file_name(&self, model: &str, date: &str) -> String {
        let load = &self.load;
        let label =
            self.result.label.as_ref().filter(|label| !label.is_empty()).unwrap_or(&self.server.backend);
        let curve = load.ramp_up_strategy.and_then(|strategy| strategy.to_possible_value());
        let rate = match curve.zip(load.ramp_up_start_rps.zip(load.ramp_up_end_rps)) {
            Some((curve, (start, end))) => format!("ramp-up-{}-{start}qps-{end}qps", curve.get_name()),
            // As Python writes a float: 10.0, 0.5, inf.
            None => format!("{:?}qps", load.request_rate),
        };
        let cap = load.max_concurrency.map(|cap| format!("-concurrency{cap}")).unwrap_or_default();
        // The model's name may be the server's choice, and must not lead out of the folder.
        let model =
            crate::data::text::printable(model.rsplit('/').next().unwrap_or_default()).replace('\n', " ");
        format!("{label}-{rate}{cap}-{model}-{date}.json")
    }
}

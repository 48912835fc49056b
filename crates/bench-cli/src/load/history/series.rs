//! Gathers readings of vLLM's, SGLang's and Dynamo's series into each worker's track. No I/O.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::data::exit::{Failure, Result};
use crate::data::observed::{Metrics, Point, Signal, Signal::*, Track};
use crate::data::{secrets, text};
use crate::load::monitors::server_metrics::RANK_LABELS;

pub type Labels = BTreeMap<String, String>;

/// They take 320 MB.
const MOST_POINTS: usize = 20_000_000;
const TTFT_BUCKETS: Signal = FirstTokensWithin(0);
const OF_ALL: [(&str, Signal); 5] = [
    ("time_to_first_token_seconds_count", FirstTokens),
    ("time_to_first_token_seconds_sum", FirstTokenSeconds),
    ("time_to_first_token_seconds_bucket", TTFT_BUCKETS),
    ("inter_token_latency_seconds_count", Gaps),
    ("inter_token_latency_seconds_sum", GapSeconds),
];
/// By their prefixes. Of two names for one signal, the first that a worker has counts.
const SERVERS: [(&str, &[(&str, Signal)]); 3] = [
    (
        "vllm",
        &[
            ("time_per_output_token_seconds_count", Gaps),
            ("time_per_output_token_seconds_sum", GapSeconds),
            ("num_requests_running", Running),
            ("num_requests_waiting", Queued),
            ("kv_cache_usage_perc", KvUse),
            ("gpu_cache_usage_perc", KvUse),
            ("cache_config_info", KvTokens),
            ("prompt_tokens_total", PromptTokens),
            ("prompt_tokens_cached_total", CachedTokens),
            ("prefix_cache_hits_total", CachedTokens),
            ("generation_tokens_total", StreamedTokens),
            ("request_generation_tokens_count", Ended),
            ("request_generation_tokens_sum", EndedOutputTokens),
        ],
    ),
    (
        "sglang",
        &[
            ("num_running_reqs", Running),
            ("num_queue_reqs", Queued),
            ("token_usage", KvUse),
            ("max_total_num_tokens", KvTokens),
            ("num_requests_total", Ended),
            ("prompt_tokens_total", EndedPromptTokens),
            ("cached_tokens_total", EndedCachedTokens),
            ("generation_tokens_total", EndedOutputTokens),
        ],
    ),
    (
        "dynamo_frontend",
        &[
            ("inflight_requests", InFlight),
            ("queued_requests", Queued),
            ("input_sequence_tokens_sum", PromptTokens),
            ("cached_tokens_sum", CachedTokens),
            ("output_sequence_tokens_count", Ended),
            ("output_sequence_tokens_sum", EndedOutputTokens),
        ],
    ),
];

/// A pattern for the names of all of them, or of the one that each server has. Some collectors turn a colon into an
/// underscore.
pub fn names(only_one: bool) -> String {
    let own = |(prefix, own): &(&str, &[(&str, Signal)])| {
        let names = OF_ALL.iter().chain(*own).take(if only_one { 1 } else { usize::MAX });
        format!("{prefix}[:_]({})", names.map(|(name, _)| name).join("|"))
    };
    SERVERS.iter().map(own).join("|")
}

/// Sorted so that the better name for a signal comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    server: usize,
    namespace: Option<String>,
    model: Option<String>,
    worker: String,
    signal: Signal,
    rank: usize,
    /// Without those of the processes that repeat one engine's values.
    labels: Labels,
}

#[derive(Default)]
pub struct Gathered {
    series: BTreeMap<Key, Vec<Point>>,
    points: usize,
}

fn key(name: &str, mut labels: Labels) -> Option<Key> {
    let (server, name) = SERVERS.iter().enumerate().find_map(|(place, (prefix, _))| {
        Some((place, name.strip_prefix(prefix)?.strip_prefix([':', '_'])?))
    })?;
    let (rank, (_, signal)) =
        OF_ALL.iter().chain(SERVERS[server].1).find_position(|(own, _)| *own == name)?;
    let label = |names: &[&str]| {
        names.iter().find_map(|name| labels.get(*name)).filter(|value| !value.is_empty()).cloned()
    };
    let signal = match *signal {
        TTFT_BUCKETS => FirstTokensWithin((label(&["le"])?.parse::<f64>().ok()? * 1e6).round() as u64),
        // One priority's series repeats part of the total, and a request passes through both pools of a split server.
        gauge if gauge.is_gauge() && label(&["priority"]).is_some() => return None,
        _ if label(&["engine_type"]).is_some_and(|role| role == "prefill") => return None,
        other => other,
    };
    let engine = label(&["engine"]).filter(|engine| engine != "0");
    let worker =
        label(&["pod", "instance"]).into_iter().chain(label(&["worker_addr"])).chain(engine).join(" ");
    let (namespace, model) = (label(&["namespace"]), label(&["model_name", "model"]));
    labels.retain(|name, _| !RANK_LABELS.contains(&&**name) && name != "__name__");
    Some(Key { server, namespace, model, worker, signal, rank, labels })
}

impl Gathered {
    pub fn is_empty(&self) -> bool {
        self.series.is_empty()
    }

    pub fn add(&mut self, name: &str, labels: Labels, points: impl Iterator<Item = Point>) -> Result<()> {
        let Some(key) = key(name, labels) else { return Ok(()) };
        let setting = |name: &str| key.labels.get(name)?.parse::<f64>().ok();
        // vLLM states its cache's size in labels.
        let stated = setting("kv_cache_size_tokens")
            .or_else(|| Some(setting("num_gpu_blocks")? * setting("block_size")?));
        let known = self.series.entry(key).or_default();
        let before = known.len();
        known.extend(
            points
                .map(|(at, value)| (at, stated.unwrap_or(value)))
                .filter(|(_, value)| (0.0..1e15).contains(value)),
        );
        self.points += known.len() - before;
        match self.points > MOST_POINTS {
            true => Err(Failure::usage(format!(
                "the metrics have over {MOST_POINTS} readings, which is the limit; take a shorter time, or fewer pods by --selector"
            ))),
            false => Ok(()),
        }
    }

    /// Fails unless they are of one deployment. `models` leaves only those.
    pub fn into_metrics(mut self, models: &[String]) -> Result<Metrics> {
        let known = self.distinct(|key| key.model.clone());
        self.series
            .retain(|key, _| models.is_empty() || key.model.as_ref().is_none_or(|own| models.contains(own)));
        let counting = || self.series.keys().filter(|key| key.signal == FirstTokens);
        // Dynamo's frontend counts what its engines count too, and they say more.
        let server = counting().map(|key| key.server).min().ok_or_else(|| {
            match known.is_empty() || models.is_empty() {
                true => Failure::cannot_measure(
                    "the metrics count no request: no time_to_first_token_seconds of vLLM, SGLang or Dynamo",
                ),
                false => Failure::usage(format!(
                    "--model names none of the metrics' models, which are {}",
                    known.join(", ")
                )),
            }
        })?;
        self.series.retain(|key, _| key.server == server || key.server + 1 < SERVERS.len());
        let kinds = [
            ("servers", "--selector job=NAME", self.distinct(|key| Some(SERVERS[key.server].0.into()))),
            ("namespaces", "--selector namespace=NAME", self.distinct(|key| key.namespace.clone())),
            ("models", "--model NAME", self.distinct(|key| key.model.clone().filter(|_| models.is_empty()))),
        ];
        if let Some((kind, flag, names)) = kinds.iter().find(|(.., names)| names.len() > 1) {
            return Err(Failure::usage(format!(
                "the metrics are of several {kind} ({}); choose one with {flag}",
                names.join(", ")
            )));
        }
        let model = self.distinct(|key| key.model.clone()).into_iter().next();
        let (mut workers, mut ranks) = (BTreeMap::<String, Track>::new(), BTreeMap::new());
        for (key, points) in self.series {
            if *ranks.entry((key.worker.clone(), key.signal)).or_insert(key.rank) == key.rank {
                let track = workers
                    .entry(key.worker.clone())
                    .or_insert_with(|| Track { name: shown(&key.worker), ..Track::default() });
                track.series.entry(key.signal).or_default().push(cleaned(points, key.signal));
            }
        }
        let workers = workers.into_values().filter(|track| track.has(FirstTokens)).collect_vec();
        let all = workers.iter().flat_map(|track| &track.series[&FirstTokens]);
        let pauses = all
            .flat_map(|points| points.windows(2))
            .map(|pair| pair[1].0 - pair[0].0)
            .sorted_unstable()
            .collect_vec();
        let scrape_us = *pauses
            .get(pauses.len() / 2)
            .ok_or(Failure::cannot_measure("the metrics were read only once in that time"))?;
        let metrics = Metrics { workers, scrape_us, model, software: SERVERS[server].0 };
        metrics
            .first_to_last()
            .map(|_| metrics)
            .ok_or(Failure::cannot_measure("the server answered no request in that time"))
    }

    fn distinct(&self, of: impl Fn(&Key) -> Option<String>) -> Vec<String> {
        const MOST_LISTED: usize = 8;
        let counting = self.series.keys().filter(|key| key.signal == FirstTokens);
        counting.filter_map(of).unique().take(MOST_LISTED).map(|name| shown(&name)).collect()
    }
}

pub fn shown(label: &str) -> String {
    text::printable(&text::excerpt(&secrets::redact_in_name(label), 60))
}

/// One reading a moment. A counter that falls has begun again from zero.
fn cleaned(mut points: Vec<Point>, signal: Signal) -> Vec<Point> {
    points.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.total_cmp(&a.1)));
    points.dedup_by_key(|(at, _)| *at);
    let (mut last, mut before_restarts) = (0.0, 0.0);
    for (_, value) in points.iter_mut().filter(|_| !signal.is_gauge()) {
        before_restarts += if *value < last { last } else { 0.0 };
        last = *value;
        *value += before_restarts;
    }
    points
}

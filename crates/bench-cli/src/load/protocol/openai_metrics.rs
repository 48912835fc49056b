//! The metric names of servers that speak OpenAI's APIs and have none of their own.

use super::metrics::Quantity::{self, *};
use super::metrics::Series;

pub fn quantity(series: &Series) -> Option<Quantity> {
    let vllm_name = series.name_after("vllm").or(series.name_after("llmbench"));
    vllm_name.and_then(vllm).or_else(|| trtllm(series.name_after("trtllm")?))
}

/// The bundled engine uses these names too.
fn vllm(name: &str) -> Option<Quantity> {
    Some(match name {
        "num_requests_waiting" => Queued,
        "num_requests_running" => Running,
        "kv_cache_usage_perc" | "gpu_cache_usage_perc" => KvUse,
        "prefix_cache_hits_total" | "gpu_prefix_cache_hits_total" => Hits,
        "prefix_cache_queries_total" | "gpu_prefix_cache_queries_total" => Queries,
        "gpu_prefix_cache_hit_rate" => HitRate,
        "num_preemptions_total" => Preemptions,
        _ => return None,
    })
}

fn trtllm(name: &str) -> Option<Quantity> {
    Some(match name {
        "num_requests_waiting" => Queued,
        "num_requests_running" => Running,
        "kv_cache_utilization" => KvUse,
        "kv_cache_hit_rate" => HitRate,
        "num_paused_requests" => Preemptions,
        _ => return None,
    })
}

//! The metric names of servers that speak OpenAI's APIs and have none of their own.

use super::metrics::Quantity::{self, *};
use super::metrics::Series;

pub fn quantity(series: &Series) -> Option<Quantity> {
    let vllm_name = series.name_after("vllm").or(series.name_after("llmbench"));
    vllm_name
        .and_then(vllm)
        .or_else(|| trtllm(series.name_after("trtllm")?))
        .or_else(|| lmdeploy(series.name_after("lmdeploy")?))
        .or_else(|| dynamo(series.name_after("dynamo")?))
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
        "spec_decode_num_drafts_total" => Drafts,
        "spec_decode_num_draft_tokens_total" => DraftTokens,
        "spec_decode_num_accepted_tokens_total" => AcceptedTokens,
        _ => return None,
    })
}

fn trtllm(name: &str) -> Option<Quantity> {
    Some(match name {
        "num_requests_waiting" => Queued,
        "num_requests_running" => Running,
        "kv_cache_utilization" => KvUse,
        "kv_cache_reused_blocks_total" => Hits,
        "kv_cache_missed_blocks_total" => Misses,
        "kv_cache_hit_rate" => HitRate,
        "num_paused_requests" => Preemptions,
        _ => return None,
    })
}

fn lmdeploy(name: &str) -> Option<Quantity> {
    Some(match name {
        // The API server's own queue stands before the engine's, so the two add up.
        "num_requests_waiting" | "num_api_requests_waiting" => Queued,
        "num_requests_running" => Running,
        "gpu_cache_usage_perc" => KvUse,
        "cached_tokens_total" => Hits,
        "prompt_tokens_total" => Queries,
        "prefix_cache_hit_rate" => HitRate,
        _ => return None,
    })
}

/// The frontend and each worker (a component) have a page of their own.
fn dynamo(name: &str) -> Option<Quantity> {
    Some(match name {
        "frontend_queued_requests" => Queued,
        "frontend_inflight_requests" => InFlight,
        "frontend_cached_tokens_sum" => Hits,
        "frontend_input_sequence_tokens_sum" => Queries,
        "component_gpu_cache_usage_percent" | "component_kvstats_gpu_cache_usage_percent" => KvUse,
        "component_kv_cache_hit_rate" => HitRate,
        _ => return None,
    })
}

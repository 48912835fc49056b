//! The metric names of servers that speak OpenAI's APIs and have none of their own.

use super::metrics::Quantity::{self, *};
use super::metrics::Series;

pub fn quantity(series: &Series) -> Option<Quantity> {
    let vllm_name = series.name_after("vllm").or(series.name_after("llmbench"));
    vllm_name
        .and_then(vllm)
        .or_else(|| trtllm(series.name_after("trtllm")?, series))
        .or_else(|| lmdeploy(series.name_after("lmdeploy")?))
        .or_else(|| dynamo(series.name_after("dynamo")?))
}

/// The bundled engine uses these names too.
fn vllm(name: &str) -> Option<Quantity> {
    Some(match name {
        "num_requests_waiting" => Queued,
        "num_requests_running" => Running,
        "kv_cache_usage_perc" | "gpu_cache_usage_perc" => KvUse,
        "prompt_tokens_total" => PromptTokens,
        "prompt_tokens_cached_total" => CachedTokens,
        "prefix_cache_queries_total" => Queries,
        "prefix_cache_hits_total" => Hits,
        "external_prefix_cache_queries_total" => ExternalQueries,
        "external_prefix_cache_hits_total" => ExternalHits,
        // These began in blocks and went on in tokens, so only their ratio means anything.
        "gpu_prefix_cache_queries_total" => QueriedBlocks,
        "gpu_prefix_cache_hits_total" => ReusedBlocks,
        "num_preemptions_total" => Preemptions,
        _ => return Quantity::of_speculation(name),
    })
}

/// The first group needs `enable_iter_perf_stats`, and is brought up to date only when a request ends.
fn trtllm(name: &str, series: &Series) -> Option<Quantity> {
    Some(match name {
        "num_requests_waiting" => Queued,
        "num_requests_running" => Running,
        "kv_cache_utilization" => KvUse,
        "kv_cache_reused_blocks_total" => ReusedBlocks,
        "kv_cache_missed_blocks_total" => MissedBlocks,
        "num_paused_requests" => Paused,
        "spec_decode_acceptance_length" => AcceptLength,

        "request_success_total" => Refreshes,
        "prompt_tokens_total" => PromptTokens,
        "prompt_cached_tokens_total" => CachedTokens,
        "spec_decode_drafted_tokens_total" if series.label("token_position") == Some("0") => FirstDraftTokens,
        "spec_decode_drafted_tokens_total" => LaterDraftTokens,
        "spec_decode_accepted_tokens_total" => EndedAcceptedTokens,
        _ => return Quantity::of_speculation(name),
    })
}

fn lmdeploy(name: &str) -> Option<Quantity> {
    Some(match name {
        // The API server's own queue stands before the engine's, so the two add up.
        "num_requests_waiting" | "num_api_requests_waiting" => Queued,
        "num_requests_running" => Running,
        "gpu_cache_usage_perc" => KvUse,
        "prompt_tokens_total" => PromptTokens,
        "request_prompt_tokens_sum" => EndedPromptTokens,
        "cached_tokens_total" => CachedTokens,
        _ => return Quantity::of_speculation(name),
    })
}

/// The frontend and each worker (a component) have a page of their own.
fn dynamo(name: &str) -> Option<Quantity> {
    Some(match name {
        "frontend_queued_requests" => Queued,
        "frontend_inflight_requests" | "frontend_active_requests" => InFlight,
        "frontend_input_sequence_tokens_sum" => PromptTokens,
        "frontend_input_sequence_tokens_count" => PromptsCounted,
        "frontend_cached_tokens_sum" => CachedTokens,
        "frontend_cached_tokens_count" => CachedCounted,
        "component_gpu_cache_usage_percent" | "component_kvstats_gpu_cache_usage_percent" => KvUse,
        _ => return None,
    })
}

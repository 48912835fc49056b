//! The pages on which routers list their workers, and servers state their limits.

use std::collections::BTreeMap;

use serde_json::Value;

use super::discovery::{Server, entries, page};
use super::metrics::Series;
use super::origin::worker_name;
use super::sglang::info_page;
use crate::data::deployment::Deployment;

#[derive(Debug, Default, PartialEq)]
pub struct Listed {
    pub deployment: Deployment,
    /// They are only ever shown: llmbench contacts no address that the user did not give.
    pub addresses: Vec<String>,
    pub is_dynamo: bool,
}

/// By `/workers`, which SMG and the routers of vLLM and SGLang have, or by Dynamo's `/health`.
pub async fn list_workers(server: &dyn Server, model: &str, may_be_dynamo: bool) -> Listed {
    if may_be_dynamo && let Some(listed) = of_dynamo(&page(server, "/health").await.unwrap_or_default()) {
        return listed;
    }
    of_router(&page(server, "/workers").await.unwrap_or_default(), model)
}

fn of_roles(decoding: usize, prefilling: usize) -> Deployment {
    let workers = Some(decoding).filter(|workers| *workers > 0);
    Deployment { workers, prefill_workers: workers.and(Some(prefilling)), ..Deployment::default() }
}

fn of_router(list: &Value, model: &str) -> Listed {
    let healthy = || {
        entries(&list["workers"]).filter(|worker| worker["url"].is_string() && worker["is_healthy"] != false)
    };
    let names_models = healthy().any(|worker| worker["model_id"] == model);
    let own: Vec<&Value> = healthy().filter(|worker| !names_models || worker["model_id"] == model).collect();
    let prefilling = own.iter().filter(|worker| worker["worker_type"] == "prefill").count();
    // SMG does not state its settings. This key came into its list along with its guard against overload.
    let shuns_overload = own.iter().any(|worker| worker.get("http2").is_some());
    Listed {
        deployment: Deployment { shuns_overload, ..of_roles(own.len() - prefilling, prefilling) },
        addresses: own.iter().filter_map(|worker| worker["url"].as_str()).map(worker_name).collect(),
        is_dynamo: false,
    }
}

fn of_dynamo(health: &Value) -> Option<Listed> {
    let instances = health["instances"].as_array()?;
    let workers: Vec<&Value> =
        instances.iter().filter(|instance| instance["endpoint"] == "generate").collect();
    let prefilling = workers.iter().filter(|worker| worker["component"] == "prefill").count();
    // Each model has a namespace, and the list does not say which. The replies then tell the workers.
    let is_one_model = workers.windows(2).all(|pair| pair[0]["namespace"] == pair[1]["namespace"]);
    let deployment =
        if is_one_model { of_roles(workers.len() - prefilling, prefilling) } else { Deployment::default() };
    Some(Listed { deployment, addresses: Vec::new(), is_dynamo: true })
}

pub async fn sglang_limits(server: &dyn Server) -> Deployment {
    let info = info_page(server, "server_info").await.unwrap_or_default();
    let count = |name: &str| info[name].as_u64().filter(|count| *count > 0);
    // Data-parallel ranks divide the limits among themselves.
    let limit = |name: &str| u32::try_from(count(name)? / count("dp_size").unwrap_or(1)).ok();
    Deployment {
        kv_tokens: count("max_total_num_tokens"),
        block_tokens: count("page_size").and_then(|tokens| tokens.try_into().ok()),
        token_budget: count("chunked_prefill_size").and_then(|tokens| tokens.try_into().ok()),
        max_running: limit("max_running_requests").filter(|most| *most > 0),
        ..Deployment::default()
    }
}

/// What Prometheus pages state of the engines that serve `model`. One engine is no count, since a balancer may
/// hand out any one worker's page.
pub fn deployment_in_metrics(pages: &[String], model: &str) -> Deployment {
    /// An engine's other labels are its settings, or ranks that repeat its values.
    const IDENTITY: [&str; 4] = ["engine", "worker_addr", "dp_rank", "engine_type"];
    let all = || {
        let lines =
            pages.iter().enumerate().flat_map(|(page, text)| text.lines().map(move |line| (page, line)));
        lines
            .filter(|(_, line)| !line.contains("_bucket{"))
            .filter_map(|(page, line)| Some((page, Series::parse(line)?)))
    };
    let is_for =
        |series: &Series| series.label("model_name").or(series.label("model")).map(|name| name == model);
    // A gateway may rename a model.
    let names_it = all().any(|(_, series)| is_for(&series) == Some(true));
    let (mut stated, mut engines, mut blocks) = (Deployment::default(), BTreeMap::new(), None);
    for (page, series) in all().filter(|(_, series)| !names_it || is_for(series) != Some(false)) {
        let value = Some(series.value as u64).filter(|value| *value > 0);
        let setting = |name: &str| series.label(name)?.parse::<u64>().ok().filter(|value| *value > 0);
        let small = |value: Option<u64>| u32::try_from(value?).ok();
        let name = ["vllm", "sglang", "dynamo"].into_iter().find_map(|server| series.name_after(server));
        let size = match name.unwrap_or_default() {
            "cache_config_info" => {
                let tokens = |blocks: &str| setting(blocks)?.checked_mul(setting("block_size")?);
                (stated.block_tokens, stated.host_kv_tokens) =
                    (small(setting("block_size")), tokens("num_cpu_blocks"));
                setting("kv_cache_size_tokens").or(tokens("num_gpu_blocks"))
            }
            "max_total_num_tokens" => value,
            other => {
                match other {
                    "hicache_host_total_tokens" => stated.host_kv_tokens = value,
                    "frontend_model_total_kv_blocks" => blocks = value,
                    "frontend_model_kv_cache_block_size" => stated.block_tokens = small(value),
                    "frontend_model_max_num_batched_tokens" => stated.token_budget = small(value),
                    "frontend_model_max_num_seqs" => stated.max_running = small(value),
                    _ => {}
                }
                continue;
            }
        };
        let identity = IDENTITY.map(|name| series.label(name).map(str::to_owned));
        engines.insert((page, identity), (size, series.label("engine_type") == Some("prefill")));
    }
    let decoding = || engines.values().filter(|(_, only_prefills)| !only_prefills);
    let by_blocks =
        blocks.zip(stated.block_tokens).and_then(|(blocks, each)| blocks.checked_mul(each.into()));
    stated.kv_tokens = decoding().filter_map(|(size, _)| *size).min().or(by_blocks);
    let layout = of_roles(decoding().count(), engines.len() - decoding().count());
    if engines.len() > 1 { stated.or(layout) } else { stated }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::testing::capture;
    use super::*;

    fn stated(names: &[&str]) -> Deployment {
        deployment_in_metrics(&names.iter().map(|name| capture(name).body).collect::<Vec<_>>(), "smollm2")
    }

    #[test]
    fn recorded_pages_give_the_cache_and_the_limits_and_only_several_engines_a_count() {
        let sglang = stated(&["sglang/metrics"]);
        assert_eq!((sglang.kv_tokens, sglang.workers), (Some(400_000), None));
        assert_eq!(stated(&["sglang/metrics"; 3]).layout(), [3, 0]);
        let smg = stated(&["smg/engine_metrics"]);
        assert_eq!((smg.kv_tokens, smg.block_tokens, smg.workers), (Some(400_000), Some(64), Some(2)));
        let dynamo = stated(&["dynamo/metrics"]);
        assert_eq!(
            (dynamo.kv_tokens, dynamo.token_budget, dynamo.max_running),
            (Some(128_000), Some(8192), Some(256))
        );
    }

    #[test]
    fn routers_list_their_workers() {
        for name in ["smg/workers", "vllm-router/workers"] {
            let listed = of_router(&serde_json::from_str(&capture(name).body).unwrap(), "smollm2");
            assert_eq!((listed.deployment.layout(), listed.addresses.len()), ([2, 0], 2), "{name}");
            assert_eq!(listed.deployment.shuns_overload, name == "smg/workers");
        }
        let worker = |model, kind, is_healthy| json!({"url": "http://me:sesame@w/?key=k", "model_id": model, "worker_type": kind, "is_healthy": is_healthy});
        let workers =
            [("a", "prefill", true), ("a", "decode", true), ("a", "decode", false), ("b", "regular", true)];
        let listed = of_router(&json!({"workers": workers.map(|(a, b, c)| worker(a, b, c))}), "a");
        assert_eq!(listed.deployment.layout(), [1, 1]);
        assert!(
            listed.addresses.iter().all(|address| !address.contains("sesame") && !address.contains("key"))
        );
    }

    #[test]
    fn dynamo_lists_each_worker_once_among_its_endpoints() {
        let instance = |(namespace, component, endpoint)| json!({"namespace": namespace, "component": component, "endpoint": endpoint});
        let health = |own: &[_]| {
            of_dynamo(&json!({"instances": own.iter().copied().map(instance).collect::<Vec<_>>()}))
        };
        let (decode, prefill) = (("a", "backend", "generate"), ("a", "prefill", "generate"));
        assert_eq!(
            health(&[decode, decode, prefill, ("a", "prefill", "query")]).unwrap().deployment.layout(),
            [2, 1]
        );
        assert_eq!(health(&[decode, ("b", "backend", "generate")]).unwrap().deployment.workers, None);
        assert_eq!(of_dynamo(&json!({"status": "ok"})), None);
    }
}

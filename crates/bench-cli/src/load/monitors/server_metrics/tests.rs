//! Pages of real servers, and pages in the layouts that their sources give.

use super::page::Page;
use super::reading::sample;
use super::watch::Watch;
use crate::data::timeline::{ServerSample, Speculation};
use crate::load::protocol::testing::capture;

/// The first page is from before the step, and the others from within it.
fn watch(pages: &[&str]) -> (Watch, ServerSample) {
    let mut watch = Watch::default();
    watch.before_the_step(&Page::of(pages[0]));
    let last = pages[1..].iter().map(|page| watch.during_the_step(&Page::of(page))).collect::<Vec<_>>().pop();
    (watch, sample(last.as_slice()))
}

fn last(pages: &[&str]) -> ServerSample {
    watch(pages).1
}

/// Queued, running, KV use, hit rate and preemptions.
fn values(pages: &[&str]) -> [Option<f64>; 5] {
    let last = last(pages);
    [last.queued, last.running, last.kv_use, last.prefix_hit_rate, last.preemptions]
}

/// A real page, with a new value for each series whose line begins with that text.
fn changed(page: &str, changes: &[(&str, f64)]) -> String {
    assert!(changes.iter().all(|(start, _)| page.lines().any(|line| line.starts_with(start))));
    let line = |line: &str| match changes.iter().find(|(start, _)| line.starts_with(start)) {
        Some((_, value)) => format!("{} {value}\n", line.rsplit_once(' ').unwrap().0),
        None => format!("{line}\n"),
    };
    page.lines().map(line).collect()
}

fn speculation(rate: f64, length: f64) -> Option<Speculation> {
    Some(Speculation { acceptance_rate: Some(rate), acceptance_length: Some(length) })
}

#[test]
fn recorded_pages_of_single_servers_are_understood() {
    let of = |name| values(&["", &capture(name).body]);
    assert_eq!(of("vllm/metrics_under_load"), [0.0, 16.0, 0.007814407814407787, 0.0, 0.0].map(Some));
    assert_eq!(of("sglang/metrics"), [Some(0.0), Some(0.0), Some(0.0), Some(200_474.0 / 1_608_715.0), None]);
    assert_eq!(of("llama.cpp/metrics"), [Some(0.0), Some(0.0), None, None, None]);
    assert_eq!(of("triton/metrics"), [Some(0.0), None, None, None, None]);
    assert!(Page::of(&capture("vllm-rs/metrics").body).is_empty());
    assert_eq!(last(&["", &capture("sglang/metrics").body]).speculation, None);
}

/// Six streams on two data-parallel engines, with three drafts a step that are each kept with a chance of 0.7.
#[test]
fn vllms_engines_add_up_their_requests_hits_and_drafts() {
    let page = capture("vllm/metrics_two_engines_drafting").body;
    assert_eq!(Page::of(&page).0.len(), 2);
    let both = last(&["", &page]);
    assert_eq!((both.running, both.prefix_hit_rate), (Some(6.0), Some(16_896.0 / 24_485.0)));
    assert_eq!(both.speculation, speculation(978.0 / 1938.0, (646.0 + 978.0) / 646.0));
}

#[test]
fn a_routers_page_keeps_its_workers_apart_and_counts_each_prompt_once() {
    let page = capture("smg/engine_metrics").body;
    assert_eq!(Page::of(&page).0.len(), 2);
    let (all, tokens) = (last(&["", &page]), 2_100_295.0 + 2_066_094.0);
    assert_eq!(
        (all.prompt_tokens, all.prefix_hit_rate),
        (Some(tokens), Some((354_688.0 + 384_768.0) / tokens))
    );

    let of_first = |name| {
        format!(r#"vllm:{name}{{engine="0",model_name="smollm2",worker_addr="http://127.0.0.1:23200""#)
    };
    let busy = last(&[
        &page,
        &changed(&page, &[(&of_first("kv_cache_usage_perc"), 1.0), ("vllm:num_requests_running", 3.0)]),
    ]);
    assert_eq!((busy.running, busy.kv_use, busy.fullest_kv_use), (Some(6.0), Some(0.5), Some(1.0)));
    // One worker restarts while the other's growth would hide that in the sum.
    let restarted =
        changed(&page, &[(&of_first("prompt_tokens_total"), 5.0), ("vllm:prompt_tokens_total", 9e6)]);
    assert!(last(&[&page, &restarted]).counters_fell);
    // The router fails to read a worker once.
    let without_one: String =
        page.lines().filter(|line| !line.contains("23200")).flat_map(|line| [line, "\n"]).collect();
    let after_a_gap = last(&[&page, &without_one, &page]);
    assert_eq!((after_a_gap.counters_fell, after_a_gap.prompt_tokens), (false, Some(0.0)));
}

#[test]
fn dynamos_hit_rate_needs_both_halves_to_cover_the_same_requests() {
    let page = capture("dynamo/metrics").body;
    // Its 400 cancelled requests are among the prompts, and not among the cached.
    assert_eq!(values(&["", &page]), [Some(0.0), Some(0.0), None, None, None]);
    let later = changed(
        &page,
        &[
            ("dynamo_frontend_cached_tokens_sum", 250.0),
            ("dynamo_frontend_cached_tokens_count", 1092.0),
            ("dynamo_frontend_input_sequence_tokens_sum", 2_199_484.0),
            ("dynamo_frontend_input_sequence_tokens_count", 1492.0),
            ("dynamo_frontend_active_requests", 7.0),
            ("dynamo_frontend_inflight_requests", 7.0),
            ("dynamo_frontend_queued_requests", 3.0),
        ],
    );
    assert_eq!(values(&[&page, &later]), [Some(3.0), Some(4.0), None, Some(0.25), None]);
}

#[test]
fn sglang_has_a_queue_for_each_stage_and_a_request_counts_in_one() {
    let queues = [
        ("sglang:num_queue_reqs", 1.0),
        ("sglang:num_grammar_queue_reqs", 2.0),
        ("sglang:num_prefill_bootstrap_queue_reqs", 4.0),
        ("sglang:num_prefill_inflight_queue_reqs", 8.0),
        ("sglang:num_decode_prealloc_queue_reqs", 16.0),
        ("sglang:num_decode_transfer_queue_reqs", 32.0),
        ("sglang:num_decode_host_receive_queue_reqs", 5.0),
    ];
    let page = capture("sglang/metrics").body;
    assert_eq!(last(&[&page, &changed(&page, &queues)]).queued, Some(63.0));
    let side = |role, queue| changed(&page, &[(queue, 6.0)]).replace("unified", role);
    let prefill = side("prefill", "sglang:num_queue_reqs");
    let decode = side("decode", "sglang:num_decode_transfer_queue_reqs");
    assert_eq!(
        [&prefill, &decode, &(prefill.clone() + &decode)].map(|page| last(&["", page]).queued),
        [Some(6.0); 3]
    );
}

#[test]
fn ranks_of_one_engine_repeat_its_values_and_engines_add_up() {
    let one = changed(&capture("sglang/metrics").body, &[("sglang:num_running_reqs", 3.0)]);
    let of_ranks = |ranks: &[&str]| {
        let page: String = ranks.iter().map(|labels| one.replace(r#"tp_rank="0""#, labels)).collect();
        let last = last(&["", &page]);
        assert_eq!(last.prompt_tokens, Some(1_608_715.0));
        last.running
    };
    assert_eq!(of_ranks(&[r#"tp_rank="0""#, r#"tp_rank="1""#]), Some(3.0));
    let both = [(0, 0), (0, 1), (1, 2), (1, 3)].map(|(dp, tp)| format!(r#"dp_rank="{dp}",tp_rank="{tp}""#));
    assert_eq!(of_ranks(&both.each_ref().map(String::as_str)), Some(6.0));
    assert_eq!(of_ranks(&[r#"priority="",tp_rank="0""#, r#"priority="5",tp_rank="0""#]), Some(3.0));
}

#[test]
fn an_old_and_a_new_name_count_once() {
    let page = "vllm:gpu_cache_usage_perc 0.5\nvllm:kv_cache_usage_perc 0.5\n\
                vllm:gpu_prefix_cache_queries_total 100\nvllm:prefix_cache_queries_total 100\n\
                vllm:gpu_prefix_cache_hits_total 25\nvllm:prefix_cache_hits_total 25";
    let last = last(&["", page]);
    assert_eq!([last.kv_use, last.prompt_tokens, last.prefix_hit_rate], [0.5, 100.0, 0.25].map(Some));
}

#[test]
fn other_models_on_the_page_are_left_out() {
    let ours = capture("vllm/metrics_under_load").body;
    let page = Page::of(&(ours.clone() + &ours.replace("smollm2", "another")));
    let running =
        |model: &str| page.clone().of_models(&[model.into()]).sum(crate::load::protocol::Quantity::Running);
    assert_eq!([running("smollm2"), running("an alias")], [Some(16.0), Some(32.0)]);
}

#[test]
fn counters_count_from_the_start_of_the_step_and_never_fall() {
    let page = |hits: u32, queries: u32, preemptions: u32| {
        format!(
            "vllm:prefix_cache_hits_total {hits}\nvllm:prefix_cache_queries_total {queries}\nvllm:num_preemptions_total {preemptions}"
        )
    };
    assert_eq!(values(&[&page(900, 1000, 7), "", &page(925, 1100, 9)])[3..], [Some(0.25), Some(2.0)]);
    assert_eq!(values(&[&page(900, 1000, 7), &page(900, 1000, 7)])[3..], [None, Some(0.0)]);
    let fell = ServerSample { counters_fell: true, ..ServerSample::default() };
    assert_eq!(last(&[&page(0, 9, 7), &page(0, 0, 0), &page(1, 20, 8)]), fell);
    let of_pod = |pod: &str| format!("vllm:num_preemptions_total{{pod=\"{pod}\"}} 40");
    assert_eq!(last(&[&of_pod("a"), &of_pod("b")]), fell);
    let without_a_start = Watch::default().during_the_step(&Page::of(&page(9, 10, 7)));
    assert_eq!(sample(&[without_a_start]), ServerSample::default());
}

#[test]
fn the_hit_rate_is_the_steps_and_never_a_gauges() {
    for (gauge, hits, other, [before, after]) in [
        ("sglang:cache_hit_rate", "sglang:cached_tokens_total", "sglang:prompt_tokens_total", [1000, 1100]),
        (
            "trtllm_kv_cache_hit_rate",
            "trtllm_kv_cache_reused_blocks_total",
            "trtllm_kv_cache_missed_blocks_total",
            [100, 175],
        ),
        (
            "trtllm_kv_cache_hit_rate",
            "trtllm_prompt_cached_tokens_total",
            "trtllm_prompt_tokens_total",
            [1000, 1100],
        ),
        (
            "lmdeploy:prefix_cache_hit_rate",
            "lmdeploy:cached_tokens_total",
            "lmdeploy:prompt_tokens_total",
            [1000, 1100],
        ),
        (
            "vllm:gpu_prefix_cache_hit_rate",
            "llamacpp:prompt_tokens_cached_total",
            "llamacpp:prompt_tokens_total",
            [100, 175],
        ),
    ] {
        let page = |hit: u32, count: u32| format!("{gauge} 0.9\n{hits} {hit}\n{other} {count}");
        assert_eq!(values(&[&page(900, before), &page(925, after)])[3], Some(0.25), "{hits}");
        assert_eq!(values(&[&page(900, before), &page(900, before)])[3], None, "{hits}");
        assert_eq!(values(&["", &format!("{gauge} 0.9\n{other} 5")])[3], None, "{hits}");
    }
}

#[test]
fn external_hits_add_to_the_engines_own() {
    let rate = |[queries, hits, external_queries, external_hits]: [u32; 4]| {
        let page = format!(
            "vllm:prefix_cache_queries_total {queries}\nvllm:prefix_cache_hits_total {hits}\n\
             vllm:external_prefix_cache_queries_total {external_queries}\n\
             vllm:external_prefix_cache_hits_total {external_hits}"
        );
        last(&["", &page]).prefix_hit_rate
    };
    assert_eq!([rate([100, 20, 80, 30]), rate([0, 0, 100, 50])], [Some(0.5); 2]);
}

#[test]
fn replicas_are_weighted_by_their_prompts_and_one_without_a_count_leaves_it_unknown() {
    let reading = |page: &str| watch(&[""]).0.during_the_step(&Page::of(page));
    let sglang = |prompt: u32, uncached: u32| {
        reading(&format!(
            "sglang:prompt_tokens_total {prompt}\nsglang:uncached_prompt_tokens_histogram_sum {uncached}"
        ))
    };
    assert_eq!(sample(&[sglang(300, 200), sglang(100, 100)]).prefix_hit_rate, Some(0.25));
    assert_eq!(sample(&[sglang(300, 200), reading("vllm:prompt_tokens_total 100")]).prefix_hit_rate, None);
}

#[test]
fn the_other_servers_names_are_mapped() {
    let all = [Some(3.0), Some(4.0), Some(0.5), None, Some(1.0)];
    let sglang = "sglang:num_queue_reqs 3\nsglang:num_running_reqs 4\nsglang_token_usage 0.5\nsglang:num_retracted_requests_total 1";
    assert_eq!(values(&["", sglang]), all);
    let trtllm = "trtllm_num_requests_waiting 3\ntrtllm_num_requests_running 4\ntrtllm_kv_cache_utilization 0.5\n\
                  trtllm_num_paused_requests 1";
    assert_eq!(values(&["", trtllm, &trtllm.replace("paused_requests 1", "paused_requests 0")]), all);
    let triton = r#"nv_inference_pending_request_count{model="ensemble"} 1
        nv_trt_llm_request_metrics{request_type="waiting"} 2
        nv_trt_llm_request_metrics{request_type="active"} 4
        nv_trt_llm_request_metrics{request_type="max"} 64
        nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="used"} 50
        nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="max"} 100
        nv_trt_llm_inflight_batcher_metrics{inflight_batcher_specific_metric="paused_requests"} 1"#;
    assert_eq!(values(&["", triton]), all);
    assert_eq!(values(&["", "tgi_queue_size 3\ntgi_batch_current_size 4"])[..2], all[..2]);
    let lmdeploy = "lmdeploy:num_requests_waiting 2\nlmdeploy:num_api_requests_waiting 1\n\
                    lmdeploy:num_requests_running 4\nlmdeploy:gpu_cache_usage_perc 0.5";
    assert_eq!(values(&["", lmdeploy])[..3], all[..3]);
    assert_eq!(values(&["", "dynamo_component_gpu_cache_usage_percent 0.5"])[2], all[2]);
}

#[test]
fn trtllm_serves_gauges_are_read_only_when_a_request_has_ended() {
    let page = |ended: u32| {
        format!(
            "trtllm_num_requests_running 8\ntrtllm_request_success_total{{finished_reason=\"length\"}} {ended}"
        )
    };
    assert_eq!(last(&[&page(5), &page(5)]).running, None);
    assert_eq!(last(&[&page(5), &page(5), &page(6)]).running, Some(8.0));
    assert_eq!(last(&[&page(5), &page(6), &page(6)]).running, None);
}

#[test]
fn acceptance_comes_from_counters_under_any_servers_prefix() {
    for prefix in ["vllm:", "lmdeploy:", "trtllm_", "llamacpp:"] {
        let page = |drafts: u32, drafted: u32, accepted: u32| {
            format!(
                "{prefix}spec_decode_num_drafts_total {drafts}\n{prefix}spec_decode_num_draft_tokens_total {drafted}\n\
                 {prefix}spec_decode_num_accepted_tokens_total {accepted}\n\
                 {prefix}spec_decode_num_accepted_tokens_per_pos_total{{position=\"0\"}} {accepted}"
            )
        };
        assert_eq!(
            last(&[&page(100, 400, 10), &page(110, 440, 30)]).speculation,
            speculation(0.5, 3.0),
            "{prefix}"
        );
        assert_eq!(last(&[&page(5, 20, 1), &page(5, 20, 1)]).speculation, None, "{prefix}");
    }
    let by_iteration = "trtllm_spec_decode_num_draft_tokens_total 40\ntrtllm_spec_decode_num_accepted_tokens_total 20\n\
                        trtllm_spec_decode_acceptance_length 3";
    let by_position = |(position, accepted)| {
        format!(
            "trtllm_spec_decode_drafted_tokens_total{{token_position=\"{position}\"}} 10\n\
             trtllm_spec_decode_accepted_tokens_total{{token_position=\"{position}\"}} {accepted}\n"
        )
    };
    let by_position = [(0, 9), (1, 6), (2, 3), (3, 2)].map(by_position).concat();
    assert_eq!(
        [by_iteration, &by_position].map(|page| last(&["", page]).speculation),
        [speculation(0.5, 3.0); 2]
    );
}

fn sglang_gauges(rank: u32, running: u32, length: f64) -> String {
    let (labels, rate) =
        (format!("{{dp_rank=\"{rank}\",tp_rank=\"{rank}\"}}"), (length - 1.0).max(0.0) / 4.0);
    format!(
        "sglang:num_running_reqs{labels} {running}\nsglang:spec_accept_length{labels} {length}\n\
         sglang:spec_accept_rate{labels} {rate}\n"
    )
}

#[test]
fn idle_ranks_do_not_thin_the_acceptance() {
    let ranks = [sglang_gauges(0, 0, 0.0), sglang_gauges(1, 0, 1.2), sglang_gauges(2, 4, 3.0)].concat();
    assert_eq!(last(&[&ranks, &ranks]).speculation, speculation(0.5, 3.0));
}

#[test]
fn a_gauge_of_the_last_batch_is_weighted_by_the_load_under_which_it_was_read() {
    let idle = sglang_gauges(0, 0, 1.5);
    let (mut watch, _) = watch(&[&idle, &sglang_gauges(0, 6, 3.5), &sglang_gauges(0, 2, 1.5), &idle]);
    assert_eq!(sample(&[watch.after_the_step(&Page::of(&idle))]).speculation, speculation(0.5, 3.0));
}

#[test]
fn sglangs_count_of_verifications_comes_before_its_gauge() {
    let counters = "sglang:spec_verify_calls_total 100\nsglang:num_requests_total 10\n\
                    sglang:generation_tokens_total{is_streaming=\"true\"} 300\n\
                    sglang:generation_tokens_total{is_streaming=\"false\"} 10\n";
    let seen = last(&["", &(sglang_gauges(0, 1, 1.5) + counters)]).speculation.unwrap();
    assert_eq!(seen.acceptance_length, Some(3.0));
}

//! Turns the series of a Prometheus page into a `ServerSample`. No I/O.

use std::collections::BTreeMap;

use crate::data::api::Api;
use crate::data::timeline::{ServerSample, Speculation};
use crate::load::protocol::{Quantity, Series};

/// One page: for each quantity, the sum of its series and their number.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading(BTreeMap<Quantity, (f64, u32)>);

impl Reading {
    pub fn of(page: &str) -> Self {
        let mut reading = Self::default();
        // Most of a page is histograms.
        let lines = page.lines().filter(|line| !line.contains("_bucket{"));
        for series in lines.filter_map(Series::parse) {
            if let Some(quantity) = Api::all().find_map(|api| api.protocol().quantity(&series)) {
                let (sum, count) = reading.0.entry(quantity).or_default();
                (*sum, *count) = (*sum + series.value, *count + 1);
            }
        }
        reading
    }

    fn sum(&self, quantity: Quantity) -> Option<f64> {
        self.0.get(&quantity).map(|(sum, _)| *sum)
    }

    fn mean(&self, quantity: Quantity) -> Option<f64> {
        self.0.get(&quantity).map(|(sum, count)| sum / f64::from(*count))
    }
}

/// Turns counters, which run from the server's start, into their growth during one step.
pub struct Counters {
    last: Option<Reading>,
    growth: BTreeMap<Quantity, f64>,
}

impl Counters {
    /// Without a reading from before the step, growth counts from the first one in it.
    pub fn since(before: Option<Reading>) -> Self {
        Self { last: before, growth: BTreeMap::new() }
    }

    /// A server that does not speculate leaves its gauges at zero.
    fn speculation(&self, reading: &Reading) -> Option<Speculation> {
        use Quantity::*;
        let grown = |quantity| self.growth.get(&quantity).copied();
        match grown(Drafts).filter(|drafts| *drafts > 0.0) {
            Some(drafts) => Some(Speculation {
                acceptance_rate: share(grown(AcceptedTokens), grown(DraftTokens)),
                acceptance_length: 1.0 + grown(AcceptedTokens)? / drafts,
            }),
            None => Some(Speculation {
                acceptance_rate: reading.mean(AcceptRate),
                acceptance_length: reading.mean(AcceptLength).filter(|length| *length > 0.0)?,
            }),
        }
    }

    /// The sample's time is left to the caller.
    pub fn sample(&mut self, reading: Reading) -> ServerSample {
        use Quantity::*;
        for quantity in [Hits, Misses, Queries, Drafts, DraftTokens, AcceptedTokens, Preemptions] {
            if let Some((now, last)) = reading.sum(quantity).zip(self.last.as_ref()) {
                // Some servers publish a counter only once it has left zero.
                *self.growth.entry(quantity).or_default() +=
                    (now - last.sum(quantity).unwrap_or(0.0)).max(0.0);
            }
        }
        let grown = |quantity| self.growth.get(&quantity).copied();
        let queries = grown(Queries).or(grown(Hits).zip(grown(Misses)).map(|(hits, misses)| hits + misses));
        // A gauge holds another span of time, so it never stands in for counters that have not moved.
        let has_counters =
            reading.sum(Hits).is_some() && reading.sum(Queries).or(reading.sum(Misses)).is_some();
        let not_queued = |in_flight: f64| (in_flight - reading.sum(Queued).unwrap_or(0.0)).max(0.0);
        let sample = ServerSample {
            at_us: 0,
            queued: reading.sum(Queued),
            running: reading.sum(Running).or(reading.sum(InFlight).map(not_queued)),
            kv_use: reading.mean(KvUse).or(share(reading.sum(KvBlocksUsed), reading.sum(KvBlocks))),
            prefix_hit_rate: share(grown(Hits), queries).or(reading.mean(HitRate).filter(|_| !has_counters)),
            preemptions: grown(Preemptions),
            speculation: self.speculation(&reading),
        };
        if reading != Reading::default() {
            self.last = Some(reading);
        }
        sample
    }
}

fn share(part: Option<f64>, whole: Option<f64>) -> Option<f64> {
    Some((part? / whole.filter(|whole| *whole > 0.0)?).min(1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Queued, running, KV use, hit rate and preemptions on the last page; the first is from before the step.
    fn values(pages: &[&str]) -> [Option<f64>; 5] {
        let mut counters = Counters::since(Some(Reading::of(pages[0])));
        let samples: Vec<_> = pages[1..].iter().map(|page| counters.sample(Reading::of(page))).collect();
        let last = samples.last().unwrap();
        [last.queued, last.running, last.kv_use, last.prefix_hit_rate, last.preemptions]
    }

    #[test]
    fn recorded_pages_of_real_servers_are_understood() {
        let page = |name| crate::load::protocol::testing::capture(name).body;
        assert_eq!(
            values(&["", &page("vllm/metrics_under_load")]),
            [Some(0.0), Some(16.0), Some(0.007814407814407787), Some(0.0), Some(0.0)]
        );
        assert_eq!(values(&["", &page("llama.cpp/metrics")]), [Some(0.0), Some(0.0), None, None, None]);
        assert_eq!(values(&["", &page("triton/metrics")]), [Some(0.0), None, None, None, None]);
    }

    #[test]
    fn counters_count_from_the_start_of_the_step_and_survive_a_restart() {
        let page = |hits: u32, queries: u32, preemptions: u32| {
            format!(
                "vllm:prefix_cache_hits_total {hits}\nvllm:prefix_cache_queries_total {queries}\nvllm:num_preemptions_total {preemptions}"
            )
        };
        assert_eq!(values(&[&page(900, 1000, 7), &page(925, 1100, 9)])[3..], [Some(0.25), Some(2.0)]);
        assert_eq!(values(&[&page(900, 1000, 7), &page(900, 1000, 7)])[3..], [None, Some(0.0)]);
        assert_eq!(
            values(&[&page(0, 0, 7), &page(0, 0, 9), "", &page(0, 0, 0), &page(1, 2, 1)])[3..],
            [Some(0.5), Some(3.0)]
        );
        assert_eq!(Counters::since(None).sample(Reading::of(&page(9, 10, 7))), ServerSample::default());
    }

    #[test]
    fn the_hit_rate_is_the_steps_and_not_the_gauges() {
        for (gauge, hits, other, [before, after]) in [
            (
                "sglang:cache_hit_rate",
                "sglang:cached_tokens_total",
                "sglang:prompt_tokens_total",
                [1000, 1100],
            ),
            (
                "trtllm_kv_cache_hit_rate",
                "trtllm_kv_cache_reused_blocks_total",
                "trtllm_kv_cache_missed_blocks_total",
                [100, 175],
            ),
            (
                "lmdeploy:prefix_cache_hit_rate",
                "lmdeploy:cached_tokens_total",
                "lmdeploy:prompt_tokens_total",
                [1000, 1100],
            ),
        ] {
            let page = |hit: u32, count: u32| format!("{gauge} 0.9\n{hits} {hit}\n{other} {count}");
            assert_eq!(values(&[&page(900, before), &page(925, after)])[3], Some(0.25), "{gauge}");
            assert_eq!(values(&[&page(900, before), &page(900, before)])[3], None, "{gauge}");
        }
    }

    #[test]
    fn lmdeploy_and_dynamo_are_read() {
        let lmdeploy = "lmdeploy:num_requests_waiting 3\nlmdeploy:num_requests_running 4\nlmdeploy:gpu_cache_usage_perc 0.5";
        assert_eq!(values(&["", lmdeploy]), [Some(3.0), Some(4.0), Some(0.5), None, None]);
        let dynamo = "dynamo_frontend_queued_requests 3\ndynamo_frontend_inflight_requests 7\n\
                      dynamo_component_gpu_cache_usage_percent 0.5\ndynamo_frontend_cached_tokens_sum 1\n\
                      dynamo_frontend_input_sequence_tokens_sum 4";
        assert_eq!(values(&["", dynamo]), [Some(3.0), Some(4.0), Some(0.5), Some(0.25), None]);
    }

    #[test]
    fn engines_add_up_and_their_shares_average() {
        let page = "vllm:num_requests_waiting{engine=\"0\"} 2\nvllm:num_requests_waiting{engine=\"1\"} 3\n\
                    vllm:gpu_cache_usage_perc{engine=\"0\"} 0.25\nvllm:gpu_cache_usage_perc{engine=\"1\"} 0.75";
        assert_eq!(values(&["", page]), [Some(5.0), None, Some(0.5), None, None]);
    }

    #[test]
    fn the_other_servers_names_are_mapped() {
        let all = [Some(3.0), Some(4.0), Some(0.5), Some(0.25), Some(1.0)];
        let sglang = "sglang:num_queue_reqs{tp_rank=\"0\"} 3\nsglang:num_queue_reqs{tp_rank=\"1\"} 3\n\
                      sglang:num_running_reqs 4\nsglang_token_usage 0.5\nsglang:cache_hit_rate 0.25\n\
                      sglang:num_retracted_requests_total 1";
        assert_eq!(values(&["", sglang]), all);
        let trtllm = "trtllm_num_requests_waiting 3\ntrtllm_num_requests_running 4\ntrtllm_kv_cache_utilization 0.5\n\
                      trtllm_kv_cache_hit_rate 0.25\ntrtllm_num_paused_requests 1";
        assert_eq!(values(&["", trtllm]), all);
        let triton = r#"nv_inference_pending_request_count{model="ensemble"} 1
            nv_trt_llm_request_metrics{request_type="waiting"} 2
            nv_trt_llm_request_metrics{request_type="active"} 4
            nv_trt_llm_request_metrics{request_type="max"} 64
            nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="used"} 50
            nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="max"} 100
            nv_trt_llm_inflight_batcher_metrics{inflight_batcher_specific_metric="paused_requests"} 1"#;
        assert_eq!(values(&["", triton]), [all[0], all[1], all[2], None, all[4]]);
        assert_eq!(
            values(&["", "tgi_queue_size 3\ntgi_batch_current_size 4"]),
            [all[0], all[1], None, None, None]
        );
        assert_eq!(
            values(&["", "llamacpp:prompt_tokens_cached_total 1\nllamacpp:prompt_tokens_total 3"])[3],
            all[3]
        );
    }

    #[test]
    fn acceptance_comes_from_vllms_counters_or_sglangs_gauges() {
        let vllm = |drafts: u32, drafted: u32, accepted: u32| {
            Reading::of(&format!(
                "vllm:spec_decode_num_drafts_total {drafts}\nvllm:spec_decode_num_draft_tokens_total {drafted}\n\
                 vllm:spec_decode_num_accepted_tokens_total {accepted}\n\
                 vllm:spec_decode_num_accepted_tokens_per_pos_total{{position=\"0\"}} {accepted}"
            ))
        };
        let sglang = |rate, length| {
            Reading::of(&format!("sglang:spec_accept_rate {rate}\nsglang:spec_accept_length {length}"))
        };
        let seen = |before, now| Counters::since(Some(before)).sample(now).speculation;
        let expected = Some(Speculation { acceptance_rate: Some(0.5), acceptance_length: 3.0 });
        assert_eq!(
            [seen(vllm(100, 400, 10), vllm(110, 440, 30)), seen(sglang(0.0, 0.0), sglang(0.5, 3.0))],
            [expected; 2]
        );
        assert_eq!(
            [seen(vllm(5, 20, 1), vllm(5, 20, 1)), seen(sglang(0.0, 0.0), sglang(0.0, 0.0))],
            [None; 2]
        );
    }
}

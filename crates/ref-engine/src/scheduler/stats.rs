//! What the scheduler counts, and its Prometheus form under vLLM's series names.

use std::fmt::Write;
use std::time::Duration;

const QUEUE_BUCKETS_S: [f64; 9] = [0.001, 0.01, 0.1, 0.3, 1.0, 3.0, 10.0, 60.0, f64::INFINITY];

#[derive(Debug, Default, Clone, Copy)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    pub cache_usage: f64,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub preemptions: usize,
    /// Requests that ended with an end token or a stop string, at their limit, or by a hang-up.
    pub stopped: usize,
    pub at_limit: usize,
    pub aborted: usize,
    /// With drafts: how often some were checked, their tokens, and those that stayed.
    pub drafts: Option<[usize; 3]>,
    queued: Duration,
    queued_within: [usize; QUEUE_BUCKETS_S.len()],
}

impl Stats {
    pub fn new(has_drafts: bool) -> Self {
        Self { drafts: has_drafts.then_some([0; 3]), ..Self::default() }
    }

    pub fn record_draft(&mut self, tokens: usize, accepted: usize) {
        self.drafts.iter_mut().flatten().zip([1, tokens, accepted]).for_each(|(count, more)| *count += more);
    }

    pub fn record_queue_time(&mut self, time: Duration) {
        self.queued += time;
        for (count, bound) in self.queued_within.iter_mut().zip(QUEUE_BUCKETS_S) {
            *count += usize::from(time.as_secs_f64() <= bound);
        }
    }

    pub fn to_prometheus(self, model: &str) -> String {
        let model = model.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let mut text = String::new();
        let mut family = |name: &str, kind: &str, help: &str, samples: &[(&str, String, f64)]| {
            // Writing to a string cannot fail.
            let _ = writeln!(text, "# HELP llmbench:{name} {help}\n# TYPE llmbench:{name} {kind}");
            for (suffix, label, value) in samples {
                let _ = writeln!(text, "llmbench:{name}{suffix}{{model_name=\"{model}\"{label}}} {value}");
            }
        };
        for (name, help, value) in [
            ("num_requests_running", "Requests that have a slot.", self.running as f64),
            ("num_requests_waiting", "Requests that wait for a slot or for pages.", self.waiting as f64),
            (
                "kv_cache_usage_perc",
                "The share of the cache that running requests hold, 0 to 1.",
                self.cache_usage,
            ),
            ("prompt_tokens_total", "Prompt tokens admitted, cached ones too.", self.prompt_tokens as f64),
            ("generation_tokens_total", "Tokens generated.", self.generated_tokens as f64),
            (
                "prefix_cache_queries_total",
                "Prompt tokens that could have been cached.",
                self.prompt_tokens as f64,
            ),
            ("prefix_cache_hits_total", "Prompt tokens that were cached.", self.cached_tokens as f64),
            (
                "num_preemptions_total",
                "Times that a request lost its pages to an older one.",
                self.preemptions as f64,
            ),
        ] {
            family(
                name,
                if name.ends_with("_total") { "counter" } else { "gauge" },
                help,
                &[("", String::new(), value)],
            );
        }
        let of_drafts = [
            ("spec_decode_num_drafts_total", "Times that a request's guesses were checked."),
            ("spec_decode_num_draft_tokens_total", "Tokens that were guessed and checked."),
            ("spec_decode_num_accepted_tokens_total", "Those of them that were right."),
        ];
        for ((name, help), count) in of_drafts.into_iter().zip(self.drafts.into_iter().flatten()) {
            family(name, "counter", help, &[("", String::new(), count as f64)]);
        }
        let ends = [("stop", self.stopped), ("length", self.at_limit), ("abort", self.aborted)];
        let ends = ends.map(|(reason, count)| ("", format!(",finished_reason=\"{reason}\""), count as f64));
        family("request_success_total", "counter", "Requests that have ended.", &ends);

        let bounds = QUEUE_BUCKETS_S.map(|bound| format!(",le=\"{bound}\"").replace("inf", "+Inf"));
        let mut samples: Vec<_> = bounds
            .into_iter()
            .zip(self.queued_within)
            .map(|(le, count)| ("_bucket", le, count as f64))
            .collect();
        let [.., admitted] = self.queued_within;
        samples.extend([
            ("_sum", String::new(), self.queued.as_secs_f64()),
            ("_count", String::new(), admitted as f64),
        ]);
        family("request_queue_time_seconds", "histogram", "Time from arrival to a slot.", &samples);
        text
    }
}

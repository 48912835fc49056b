//! Names that other tools have for a setting. The nearest spelling among ours would point the wrong way.

pub const BENCH_SERVE_ADVICE: &str = "`llmbench bench serve` takes a whole line of vLLM's, with vLLM's defaults: \
    the server at 127.0.0.1:8000, completions, and its lengths and counts";

const HINTS: [(&[&str], &str); 5] = [
    (&["max-tokens", "max-new-tokens", "osl", "output-tokens-mean"], "output-tokens"),
    (&["prompt-tokens", "isl", "synthetic-input-tokens-mean"], "input-tokens"),
    (&["stream", "streaming", "no-stream"], "mode"),
    (&["users", "threads", "parallel"], "concurrency"),
    (&["qps", "rps"], "rate"),
];

/// Our name for `theirs`. Neither has its dashes.
pub fn setting_for(theirs: &str) -> Option<&'static str> {
    HINTS.iter().find(|(known, _)| known.contains(&theirs)).map(|(_, ours)| *ours)
}

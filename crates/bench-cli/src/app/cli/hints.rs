//! Names that other tools have for a setting. The nearest spelling among ours would point the wrong way.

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

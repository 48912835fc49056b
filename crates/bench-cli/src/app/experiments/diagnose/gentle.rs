//! `--gentle`: the little that a server in production is sent, and when to stop sending it.

use super::sizing::size;
use crate::analysis::findings::signals::speed::Checkpoint;
use crate::analysis::findings::{Scope, records::first_output_ms};
use crate::analysis::stats::median;
use crate::data::experiment::Experiment;
use crate::data::plan::StepPlan;
use crate::data::text::milliseconds;

pub const MOST_IN_FLIGHT: u32 = 2;
pub const LONGEST_PROMPT: u32 = 1500;
const MOST_REQUESTS: u32 = 200;
const MOST_INPUT_TOKENS: u64 = 90_000;
const MOST_OUTPUT_TOKENS: u64 = 12_000;
/// Latency has risen when a probe's TTFT has doubled and grown by this much, its pace is half as slow again, or so
/// many more requests are queued.
const LEAST_RISE_MS: f64 = 250.0;
const MOST_SLOWDOWN: f64 = 1.5;
const MOST_MORE_QUEUED: f64 = 4.0;

/// Those that need no more than a user or two.
pub const EXPERIMENTS: [Experiment; 6] = {
    use Experiment::*;
    [Probes, OutputLengths, Connections, Prefixes, LongAnswers, SilentAnswer]
};

/// What is left to send.
pub struct Budget {
    requests: u32,
    input_tokens: u64,
    output_tokens: u64,
}

impl Default for Budget {
    fn default() -> Self {
        Self { requests: MOST_REQUESTS, input_tokens: MOST_INPUT_TOKENS, output_tokens: MOST_OUTPUT_TOKENS }
    }
}

impl Budget {
    pub fn in_words() -> String {
        format!(
            "A gentle diagnosis has at most {MOST_IN_FLIGHT} requests in flight, and sends at most {MOST_REQUESTS} \
             requests, with {MOST_INPUT_TOKENS} tokens in and {MOST_OUTPUT_TOKENS} out. It stops if latency rises."
        )
    }

    /// Takes the step out of the budget, unless it does not fit.
    pub fn spend(&mut self, step: &StepPlan) -> bool {
        let size = size(step);
        let left = || {
            (size.in_flight <= MOST_IN_FLIGHT).then_some(Self {
                requests: self.requests.checked_sub(size.requests)?,
                input_tokens: self.input_tokens.checked_sub(size.input_tokens)?,
                output_tokens: self.output_tokens.checked_sub(size.output_tokens)?,
            })
        };
        left().map(|left| *self = left).is_some()
    }
}

/// How the latest probes are slower than the first, if they are. Whose fault that is does not matter.
pub fn rise_in_latency(scope: &Scope) -> Option<String> {
    let [first, .., latest] = Checkpoint::all(scope)[..] else { return None };
    let usual_ms = median(first.step.sample.iter().filter_map(first_output_ms))?;
    let queued = |probes: &Checkpoint| Some(probes.step.summary.server?.queued?.max);
    if latest.ttft_ms >= (2.0 * usual_ms).max(usual_ms + LEAST_RISE_MS) {
        Some(format!("TTFT rose from {} to {}", milliseconds(usual_ms), milliseconds(latest.ttft_ms)))
    } else if latest.pace_ms >= MOST_SLOWDOWN * first.pace_ms + 1.0 {
        Some(format!("TPOT rose from {} to {}", milliseconds(first.pace_ms), milliseconds(latest.pace_ms)))
    } else {
        let (before, now) = queued(&first).zip(queued(&latest))?;
        (now >= before + MOST_MORE_QUEUED)
            .then(|| format!("the server's queue grew from {before:.0} to {now:.0}"))
    }
}

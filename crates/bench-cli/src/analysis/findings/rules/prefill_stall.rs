//! `prefill-stall`: every running stream pauses while a long prompt is read.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{
    Scope, first_output_ms, least, numbers, prompt_tokens, stall_explains,
};
use crate::analysis::findings::signals::clumps::clumps;
use crate::analysis::stats::{Step, median};
use crate::data::experiment::Experiment;
use crate::data::record::Record;
use crate::data::text::milliseconds;
use crate::data::units::{Micros, to_ms};

/// Servers that do split prompts use pieces of up to a few hundred tokens on a CPU, and more where that is quick.
const SHORTEST_LONG_PROMPT: u32 = 900;
const SHORTEST_STALL_MS: f64 = 50.0;
/// How many of a step's longest and shortest prompts are looked at.
const SAMPLE: usize = 8;

/// A prompt that arrived among running streams, with no other prompt being read.
#[derive(Clone, Copy)]
pub struct Injection<'a> {
    step: &'a Step,
    tokens: u32,
    wait_ms: f64,
    /// The longest silence that every running stream had meanwhile.
    pause_ms: f64,
    usual_gap_ms: f64,
}

impl Injection<'_> {
    /// Whether the streams stood still for a good part of the prompt's wait.
    pub fn is_suspect(&self) -> bool {
        self.pause_ms >= SHORTEST_STALL_MS.max(4.0 * self.usual_gap_ms).max(0.3 * self.wait_ms)
    }
}

pub fn judge(scope: &Scope) -> Outcome {
    let mut steps = scope.of(Experiment::Injection);
    // A buffer joins many short pauses into one.
    steps.retain(|step| clumps(step).is_none());
    let all: Vec<Injection> = steps.into_iter().flat_map(injections).collect();
    let Some(longest) =
        all.iter().map(|one| one.tokens).max().filter(|tokens| *tokens >= SHORTEST_LONG_PROMPT)
    else {
        return Outcome::unknown("no long prompt was read while another stream could be seen running");
    };
    // Noise lengthens pauses, so the shortest of each kind stands for it.
    let kind = |from: u32, to: u32| all.iter().filter(move |one| (from..=to).contains(&one.tokens));
    let quietest = |from, to| kind(from, to).min_by(|a, b| a.pause_ms.total_cmp(&b.pause_ms)).copied();
    let long_from = longest - longest / 8;
    let Some(long) = quietest(long_from, longest) else { return Outcome::unknown("no long prompt was read") };
    let passed = Outcome::Passed(format!(
        "streams paused for {} of the {} that a prompt of {} tokens took",
        milliseconds(long.pause_ms),
        milliseconds(long.wait_ms),
        long.tokens
    ));
    if !long.is_suspect() {
        return passed;
    }
    let Some(short) = quietest(0, longest / 3).filter(|_| kind(long_from, longest).count() >= 2) else {
        return Outcome::unknown(
            "streams paused, but too few prompts were read to see whether that grows with them",
        );
    };
    let wait = |from, to| least(kind(from, to).map(|one| one.wait_ms)).unwrap_or(0.0);
    // Read in pieces, a longer prompt brings more pauses, and no longer ones.
    let growth_ms = long.pause_ms - short.pause_ms;
    if growth_ms < 0.75 * (wait(long_from, longest) - wait(0, longest / 3))
        || growth_ms < 0.8 * short.pause_ms
    {
        return passed;
    }
    let steps: Vec<&Step> = kind(long_from, longest).map(|one| one.step).collect();
    let finding = Details {
        severity: Severity::Warning,
        message: format!(
            "Every running stream paused for {} when a prompt of {} tokens arrived, and for {} with one of {}; \
             their usual gap is {}. The server reads a prompt in one piece, and decodes nothing meanwhile.",
            milliseconds(long.pause_ms),
            long.tokens,
            milliseconds(short.pause_ms),
            short.tokens,
            milliseconds(long.usual_gap_ms)
        ),
        evidence: json!({"prompt_tokens": [short.tokens, long.tokens], "pause_ms": [short.pause_ms, long.pause_ms]}),
        advice: "Have prompts read in smaller pieces (vLLM: --enable-chunked-prefill and a lower \
                 --max-num-batched-tokens; SGLang: --chunked-prefill-size; llama.cpp: a lower --batch-size; \
                 TensorRT-LLM: enable_chunked_context)."
            .into(),
        steps: numbers(&steps),
    };
    Outcome::found_unless(stall_explains(&steps, long.pause_ms), finding)
}

pub fn injections(step: &Step) -> Vec<Injection<'_>> {
    let mut streams: Vec<&Record> =
        step.sample.iter().filter(|r| r.streamed && !r.chunks_us.is_empty()).collect();
    streams.sort_by_key(|record| record.start_us);
    // Alone: every earlier request had begun to answer, and no later one had been sent.
    let (mut alone, mut answered_at) = (Vec::new(), 0);
    for (place, record) in streams.iter().enumerate() {
        let first = record.chunks_us[0];
        if answered_at <= record.start_us && streams.get(place + 1).is_none_or(|next| next.start_us >= first)
        {
            alone.push(*record);
        }
        answered_at = answered_at.max(first);
    }
    // What is left of a mostly cached prompt may fit one piece.
    alone.retain(|record| record.cached_tokens.unwrap_or(0) <= prompt_tokens(record).unwrap_or(0) / 2);
    alone.sort_by_key(|record| prompt_tokens(record));
    if alone.len() > 2 * SAMPLE {
        alone.drain(SAMPLE..alone.len() - SAMPLE);
    }
    alone.into_iter().filter_map(|record| injection(step, record, &streams)).collect()
}

fn injection<'a>(step: &'a Step, prompt: &Record, streams: &[&Record]) -> Option<Injection<'a>> {
    let (from, to) = (prompt.start_us, *prompt.chunks_us.first()?);
    let is_running = |record: &&&Record| {
        record.chunks_us[0] <= from && record.chunks_us.iter().filter(|at| **at > from).count() > 2
    };
    let running: Vec<&&Record> =
        streams.iter().filter(|record| record.end_us > from).filter(is_running).collect();
    let gaps = |record: &'_ Record| -> Vec<(Micros, Micros)> {
        record.chunks_us.windows(2).map(|p| (p[0], p[1])).collect()
    };
    let length = |(earlier, later): &(Micros, Micros)| to_ms(later.saturating_sub(*earlier));
    let pause = |record: &&&Record| {
        gaps(record)
            .iter()
            .filter(|(earlier, later)| *later > from && *earlier < to)
            .map(length)
            .fold(0.0, f64::max)
    };
    let (wait_ms, pause_ms) = (first_output_ms(prompt)?, least(running.iter().map(pause))?);
    let usual = gaps(running.first()?).iter().map(length).filter(|gap| *gap > 0.2).collect::<Vec<_>>();
    Some(Injection {
        step,
        tokens: prompt_tokens(prompt)?.saturating_sub(prompt.cached_tokens.unwrap_or(0)),
        wait_ms,
        pause_ms,
        usual_gap_ms: median(usual)?,
    })
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;

    /// A prompt costs 0.2 ms a token, and is read in pieces of `piece` tokens between a stream's steps of 10 ms.
    fn injected(piece: u64) -> Run {
        let step = |tokens: u64| {
            let (pieces, each_ms) = (tokens.div_ceil(piece), piece.min(tokens) / 5);
            let stream = (1..40_u64).map(|token| 10 * token + token.saturating_sub(10).min(pieces) * each_ms);
            let first = 100 + pieces * (10 + each_ms);
            (closed(2, 32, 2), vec![request(0, 32, stream), request(101, tokens as u32, [first, first + 10])])
        };
        Run::of([4000, 1000, 4000].map(step).into())
    }

    #[test]
    fn only_a_pause_that_grows_with_the_prompt_is_a_stall() {
        insta::assert_snapshot!(wording(&injected(8000)));
        assert_eq!(codes(&injected(2000)), [""; 0]);
    }
}

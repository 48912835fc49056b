//! `queueing`: the server runs only so many requests at once, and the rest wait.
//!
//! A server that is short of compute also keeps requests waiting, but it begins another whenever a prefill ends.
//! One with a cap begins none until a running request is done.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{
    Scope, finished, first_output_ms, last_output_ms, lateness_explains, least, most, numbers, prompt_tokens,
    title,
};
use crate::analysis::findings::signals::backlog::Backlog;
use crate::analysis::findings::signals::clumps::clumps;
use crate::analysis::stats::{Step, median, peak_overlap};
use crate::data::experiment::Experiment;
use crate::data::plan::Mode;
use crate::data::record::{FaultKind, Record};
use crate::data::text::milliseconds;
use crate::data::units::{Micros, to_ms};

/// What one step shows of a limit.
#[derive(Clone, Copy)]
pub struct Limit<'a> {
    step: &'a Step,
    pub admitted: u64,
    /// The step alone rules out a want of compute.
    pub is_cap: bool,
    /// Seen in how answers end, since their tokens cannot be watched.
    by_waves: bool,
}

pub fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of(Experiment::Ladder);
    // At a rate that the server cannot sustain, the queue is only a symptom.
    let limits: Vec<Limit> =
        steps.iter().filter(|step| Backlog::of(step).is_none()).filter_map(|step| limit(step)).collect();
    let length = |limit: &Limit| limit.step.summary.mean_lengths.output.unwrap_or(0.0);
    let is_confirmed = |limit: &&Limit| {
        // Short of compute, a server holds more streams when they are longer.
        let holds_when_longer = limits
            .iter()
            .any(|other| other.admitted == limit.admitted && length(other) >= 1.8 * length(limit).max(1.0));
        let is_exceeded = steps.iter().any(|step| most_streams(step) > limit.admitted + limit.admitted / 8);
        !is_exceeded && (holds_when_longer || limit.is_cap)
    };
    let Some(confirmed) = limits.iter().filter(is_confirmed).max_by_key(|limit| limit.admitted) else {
        return without_cap(&steps);
    };
    let showing: Vec<&Limit> = limits.iter().filter(|limit| limit.admitted == confirmed.admitted).collect();
    let fullest = showing.iter().max_by_key(|limit| limit.step.summary.peak_in_flight).unwrap_or(&confirmed);
    outcome(fullest, &showing.iter().map(|limit| limit.step).collect::<Vec<_>>())
}

fn without_cap(steps: &[&Step]) -> Outcome {
    let is_refusal = |record: &&Record| {
        record.error.as_ref().is_some_and(|fault| matches!(fault.kind, FaultKind::Http(429 | 503)))
    };
    let refused = steps.iter().flat_map(|step| &step.sample).filter(is_refusal).count();
    let users = steps.iter().map(|step| step.summary.peak_in_flight).max().unwrap_or(0);
    let at_once = steps.iter().map(|step| most_streams(step)).max().unwrap_or(0);
    match steps.last() {
        _ if refused > 0 => {
            Outcome::Unknown(format!("the server refused {refused} requests, and queued none"))
        }
        Some(_) if at_once == users && users > 1 => Outcome::Passed(format!("{users} streams ran at once")),
        Some(last)
            if hides_its_tokens(last) && last.summary.requests.ok == users && limit(last).is_none() =>
        {
            Outcome::Passed(format!("{users} answers did not come in waves"))
        }
        Some(_) => Outcome::Unknown(format!(
            "{at_once} of {users} streams ran at once, and compute may explain that"
        )),
        None => Outcome::unknown("no load was measured"),
    }
}

fn outcome(limit: &Limit, steps: &[&Step]) -> Outcome {
    let Limit { step, admitted, by_waves, .. } = *limit;
    let (summary, waits) = (&step.summary, || step.sample.iter().filter_map(first_output_ms));
    let (quickest, slowest) = (least(waits()).unwrap_or(0.0), most(waits()).unwrap_or(0.0));
    let seen = if by_waves {
        format!("answers came in waves of {admitted}")
    } else {
        format!("at most {admitted} {} generating at once", if admitted == 1 { "was" } else { "were" })
    };
    let queued_ms = summary.queued_ms.filter(|queued| queued.max > 0.0).map(|queued| queued.p50);
    let own_cap = queued_ms.map_or(String::new(), |ms| {
        format!(
            " Apart from that, the median request waited {} in llmbench, behind --max-concurrency.",
            milliseconds(ms)
        )
    });
    let finding = Details {
        severity: Severity::Warning,
        message: format!(
            "At {}, {} requests were in flight and {seen}. The server admits {admitted} at a time and the rest \
             wait their turn, so the first output took from {} to {}.{own_cap}",
            title(step),
            summary.peak_in_flight,
            milliseconds(quickest),
            milliseconds(slowest)
        ),
        evidence: json!({
            "admitted": admitted,
            "in_flight": summary.peak_in_flight,
            "seen_in": if by_waves { "waves" } else { "streams" },
            "first_output_ms": [quickest, slowest],
            "client_queued_ms": queued_ms,
        }),
        advice: format!(
            "Keep to {admitted} in flight, or raise the limit if memory allows (vLLM: --max-num-seqs; llama.cpp: \
             --parallel; Ollama: OLLAMA_NUM_PARALLEL; TensorRT-LLM: max_batch_size; SGLang: --max-running-requests)."
        ),
        steps: numbers(steps),
    };
    Outcome::found_unless(lateness_explains(steps, slowest - quickest), finding)
}

fn hides_its_tokens(step: &Step) -> bool {
    step.plan.mode == Mode::NonStream || clumps(step).is_some()
}

fn most_streams(step: &Step) -> u64 {
    peak_overlap(streams(step).into_iter().map(|stream| (stream.from, stream.to)))
}

/// Absent when all that were in flight ran together.
pub fn limit(step: &Step) -> Option<Limit<'_>> {
    if hides_its_tokens(step) {
        return waves(step);
    }
    let streams = streams(step);
    let admitted = most_streams(step);
    // Requests that were refused did not wait.
    let waiting = step.sample.iter().filter(|record| !record.is_failed());
    let present = peak_overlap(waiting.map(|record| (record.start_us, record.end_us)));
    let is_crowded = step.summary.concurrency.is_some() && present >= admitted + (admitted / 4).max(2);
    (1..present).contains(&admitted).then(|| Limit {
        step,
        admitted,
        // A single long wait may be a slow prefill. With many requests waiting, it means a cap.
        is_cap: holds(step, &streams, admitted) >= if is_crowded { 1 } else { 2 },
        by_waves: false,
    })
}

struct Stream<'a> {
    record: &'a Record,
    from: Micros,
    to: Micros,
}

/// By first token. Each ends a chunk early, since its last token and its successor's first may swap on the way.
fn streams(step: &Step) -> Vec<Stream<'_>> {
    let stream = |record| match Record::is_failed(record) {
        false => match record.chunks_us[..] {
            [from, .., to, _] if from < to => Some(Stream { record, from, to }),
            _ => None,
        },
        true => None,
    };
    let mut streams: Vec<Stream> = step.sample.iter().filter_map(stream).collect();
    streams.sort_by_key(|stream| stream.from);
    streams
}

/// How often, with `admitted` streams flowing, another request was left waiting for much longer than a prefill.
fn holds(step: &Step, streams: &[Stream], admitted: u64) -> usize {
    const SHORTEST_HOLD_MS: f64 = 10.0;
    let Some(prefill_ms) = prefill_ms(step, &streams[..admitted as usize]) else { return 0 };
    let mut holds = 0;
    let mut by_start: Vec<&Record> = step.sample.iter().filter(|record| !record.is_failed()).collect();
    by_start.sort_by_key(|record| record.start_us);
    let begun_at = |record: &Record| record.chunks_us.first().copied().unwrap_or(record.end_us);
    let (mut open, mut oldest_waiting) = (std::collections::BTreeSet::new(), 0);
    for (place, stream) in streams.iter().enumerate() {
        while open.first().is_some_and(|(to, _)| *to <= stream.from) {
            open.pop_first();
        }
        open.insert((stream.to, place));
        let Some(&(freed_at, first_done)) = open.first().filter(|_| open.len() as u64 == admitted) else {
            continue;
        };
        while by_start.get(oldest_waiting).is_some_and(|record| begun_at(record) <= freed_at) {
            oldest_waiting += 1;
        }
        let Some(waiting) = by_start.get(oldest_waiting) else { break };
        let since = stream.from.max(waiting.start_us);
        // A pause of the whole server is no hold, so the longest gap does not count.
        let chunks = &streams[first_done].record.chunks_us;
        let gaps = || {
            chunks
                .windows(2)
                .filter(|pair| pair[0] >= since && pair[1] <= freed_at)
                .map(|p| to_ms(p[1].saturating_sub(p[0])))
        };
        let flowing_ms = gaps().sum::<f64>() - most(gaps()).unwrap_or(0.0);
        holds += usize::from(gaps().count() >= 6 && flowing_ms >= SHORTEST_HOLD_MS.max(2.0 * prefill_ms));
    }
    holds
}

/// The most that beginning one more stream should take, from how the first ones began.
fn prefill_ms(step: &Step, first_wave: &[Stream]) -> Option<f64> {
    let longest = f64::from(
        step.sample.iter().filter_map(|r| r.asked_input_tokens.or(r.input_tokens)).max().unwrap_or(1),
    );
    let scaled = |ms: f64, record: &Record| {
        let own = prompt_tokens(record)
            .map_or(longest, |tokens| tokens.saturating_sub(record.cached_tokens.unwrap_or(0)).into());
        ms * (longest / own.max(1.0)).max(1.0)
    };
    let alone =
        least(step.sample.iter().filter_map(|record| Some(scaled(first_output_ms(record)?, record))))?;
    let spacings = first_wave
        .windows(2)
        .map(|pair| to_ms(pair[1].from.saturating_sub(pair[0].from.max(pair[1].record.start_us))));
    most(spacings.chain([alone]))
}

/// Equal requests that start together also end together, unless some had to wait for the others to end.
fn waves(step: &Step) -> Option<Limit<'_>> {
    let first_end = finished(step).map(|record| record.end_us).min()?;
    let together: Vec<&Record> = finished(step).filter(|record| record.start_us < first_end).collect();
    let service_ms = least(together.iter().filter_map(|record| last_output_ms(record)))?;
    let asked = together.first()?.asked_output_tokens;
    let size = |record: &&Record| record.output_tokens.map_or(record.output_chars as f64, f64::from);
    let (shortest, longest) = (least(together.iter().map(size))?, most(together.iter().map(size))?);
    let last_start = together.iter().map(|record| record.start_us).max()?;
    // Batches of prefill make waves too, so the time must go to decoding.
    let is_decoding =
        asked >= 16 && together.iter().all(|r| r.asked_input_tokens.is_some_and(|input| input / 4 <= asked));
    let started_together =
        to_ms(last_start - step.sample.iter().map(|r| r.start_us).min()?) < 0.5 * service_ms;
    (is_decoding && started_together && shortest >= 0.8 * longest).then_some(())?;

    let mut ends: Vec<f64> = together.iter().map(|record| to_ms(record.end_us)).collect();
    ends.sort_by(f64::total_cmp);
    let waves: Vec<&[f64]> = ends.chunk_by(|earlier, later| later - earlier < 0.3 * service_ms).collect();
    let [full @ .., rest] = &waves[..] else { return None };
    let admitted = full.first()?.len();
    let period_ms = median(waves.windows(2).map(|pair| pair[1][0] - pair[0][0]))?;
    (full.iter().all(|wave| wave.len() == admitted)
        && rest.len() <= admitted
        && period_ms >= 0.4 * service_ms)
        .then_some(Limit { step, admitted: admitted as u64, is_cap: full.len() >= 2, by_waves: true })
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;

    fn burst(chunk_ms: impl Fn(u64, u64) -> u64) -> Run {
        let records = (0..12).map(|user| request(0, 64, (0..32).map(|token| chunk_ms(user, token))));
        Run::of(vec![(closed(12, 64, 32), records.collect())])
    }

    #[test]
    fn a_cap_is_counted_in_streams() {
        let run = burst(|user, token| user / 4 * 360 + 50 + 10 * token);
        assert_eq!(run.findings()[0].evidence["admitted"], 4);
        insta::assert_snapshot!(wording(&run));
    }

    #[test]
    fn behind_a_buffer_it_is_counted_in_waves() {
        let run = burst(|user, _| user / 4 * 360 + 360 + user % 4);
        assert_eq!(codes(&run), ["buffered-stream", "queueing"]);
        assert_eq!(run.findings()[1].evidence["admitted"], 4);
    }

    #[test]
    fn one_prefill_after_another_is_no_cap() {
        assert_eq!(codes(&burst(|user, token| 100 + 100 * user + 10 * token)), [""; 0]);
        assert_eq!(codes(&burst(|user, token| 50 + 10 * user + 10 * token)), [""; 0]);
    }
}

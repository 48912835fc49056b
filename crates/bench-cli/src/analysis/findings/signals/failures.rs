//! Failed requests, sorted into those that an experiment asked for, those that were cut, and refusals.

use std::collections::BTreeMap;

use crate::analysis::findings::scope::{Scope, finished, least, most};
use crate::analysis::stats::{Step, median};
use crate::data::experiment::Experiment;
use crate::data::record::{FaultKind, Record};
use crate::data::units::{SECOND, to_ms};

pub fn kind(record: &Record) -> Option<FaultKind> {
    record.error.as_ref().map(|fault| fault.kind)
}

fn size(record: &Record) -> u32 {
    record.asked_input_tokens.unwrap_or(0).saturating_add(record.asked_output_tokens)
}

/// Counts each step's failures by the name of their kind, without those that a diagnosis provoked on purpose.
pub struct Failures {
    largest_answered: u32,
}

impl Failures {
    pub fn new(scope: &Scope) -> Self {
        let experiments = scope.steps.iter().filter(|step| step.plan.experiment.is_some());
        Self { largest_answered: experiments.flat_map(|step| finished(step)).map(size).max().unwrap_or(0) }
    }

    pub fn of(&self, step: &Step) -> BTreeMap<String, u64> {
        let mut counts = step.summary.errors.clone();
        counts.remove(&FaultKind::ClientResources.to_string());
        if step.plan.experiment.is_some_and(|experiment| experiment != Experiment::GivenLoad) {
            for kind in step.sample.iter().filter(|record| self.is_provoked(record)).filter_map(kind) {
                counts.entry(kind.to_string()).and_modify(|count| *count = count.saturating_sub(1));
            }
        }
        counts.retain(|_, count| *count > 0);
        counts
    }

    /// A diagnosis feels for the context's size, and asks for answers so short that they may have no text.
    fn is_provoked(&self, record: &Record) -> bool {
        const FITS_ANY_CONTEXT: u32 = 256;
        const TEXTLESS_TOKENS: u32 = 4;
        match kind(record) {
            Some(FaultKind::Http(400 | 413 | 422)) => size(record) > FITS_ANY_CONTEXT,
            Some(FaultKind::Http(500) | FaultKind::StreamError) => {
                record.chunks_us.is_empty() && size(record) > self.largest_answered
            }
            Some(FaultKind::Empty) => record.asked_output_tokens <= TEXTLESS_TOKENS,
            _ => false,
        }
    }
}

/// Requests that were ended at one elapsed time, which no other request outlasted.
pub struct Cut<'a> {
    pub after_ms: f64,
    pub requests: Vec<(&'a Step, &'a Record)>,
    /// The limit is on silence, and not on the whole.
    pub were_silent: bool,
}

impl<'a> Cut<'a> {
    /// Gateways are set in seconds. What fails sooner is refused or broken.
    const SHORTEST_MS: f64 = 900.0;

    pub fn of(scope: &Scope<'a>) -> Option<Self> {
        // Where other failures blur the picture, the requests that were sent to be cut still show it.
        Self::among(scope, &scope.steps, false).or_else(|| Self::among(scope, &scope.steps, true)).or_else(
            || Self::among(scope, &scope.of(Experiment::LongAnswers), true).filter(|_| scope.is_diagnosis()),
        )
    }

    /// With `were_silent` the time counts from a request's last sign of life, and otherwise from its start.
    fn among(scope: &Scope<'a>, steps: &[&'a Step], were_silent: bool) -> Option<Self> {
        let elapsed_ms: fn(&Record) -> f64 = if were_silent { last_silence_ms } else { whole_ms };
        let records = steps.iter().flat_map(|step| step.sample.iter().map(move |one| (*step, one)));
        let mut requests: Vec<(&Step, &Record)> = records
            .filter(|(_, record)| was_broken_off(record) && elapsed_ms(record) >= Self::SHORTEST_MS)
            .collect();
        let (broken, after_ms) = (requests.len(), median(requests.iter().map(|(_, one)| elapsed_ms(one)))?);
        // A timer may start at the first byte, and may be noticed only with the next token.
        let tolerance_ms = 0.05 * after_ms + 100.0;
        requests.retain(|(_, record)| (elapsed_ms(record) - after_ms).abs() <= tolerance_ms);
        let lasted_ms = if were_silent { wait_for_headers_ms } else { whole_ms };
        let mut all = scope.steps.iter().flat_map(|step| &step.sample);
        let is_outlasted =
            all.any(|record| !record.is_failed() && lasted_ms(record) > after_ms + 2.0 * tolerance_ms);
        let range = |of: fn(&Record) -> f64| {
            let values = || requests.iter().map(|(_, record)| of(record));
            most(values()).zip(least(values())).map_or(0.0, |(most, least)| most - least)
        };
        // A crash ends requests at one instant, and a fault at one token after as many tokens.
        let is_by_timer = range(|record| to_ms(record.end_us)) > 2.0 * range(elapsed_ms) + 100.0
            && (were_silent || range(|record| record.chunks_us.len() as f64) > 0.0);
        let is_round = (after_ms - (after_ms / 1e3).round() * 1e3).abs() <= 60.0;
        // One request is enough only where it was sent to be cut, and was so on the second.
        let fewest = if !scope.is_diagnosis() {
            3
        } else if is_round {
            1
        } else {
            2
        };
        (requests.len() >= fewest
            && 2 * requests.len() > broken
            && !is_outlasted
            && (is_by_timer || is_round))
            .then_some(Self { after_ms, requests, were_silent })
    }
}

fn whole_ms(record: &Record) -> f64 {
    to_ms(record.end_us.saturating_sub(record.start_us))
}

fn last_silence_ms(record: &Record) -> f64 {
    let last_sign = record.chunks_us.last().copied().or(record.first_byte_us).unwrap_or(record.start_us);
    to_ms(record.end_us.saturating_sub(last_sign))
}

/// Later silences may have been bridged by comments, which leave no record.
fn wait_for_headers_ms(record: &Record) -> f64 {
    to_ms(record.first_byte_us.unwrap_or(record.end_us).saturating_sub(record.start_us))
}

fn was_broken_off(record: &Record) -> bool {
    use FaultKind::*;
    // Some gateways close a stream as if it had ended well.
    let is_unfinished = record.is_ok()
        && record.finish_reason.is_none()
        && record.output_tokens.is_some_and(|tokens| tokens < record.asked_output_tokens / 10 * 9);
    is_unfinished
        || matches!(kind(record), Some(Truncated | Reset | StreamError | Http(408 | 502..=504 | 524)))
}

/// The requests a second that a step got through once it was being refused. Absent where few were refused.
pub fn passing_per_s(step: &Step) -> Option<f64> {
    const LEAST_REFUSED_SHARE: f64 = 0.1;
    // By then the burst allowance is used up.
    let from = step.sample.iter().find(|record| record.is_refused())?.start_us;
    let later: Vec<&Record> = step.sample.iter().filter(|record| record.start_us > from).collect();
    let seconds = Some(later.last()?.start_us - from).filter(|span| *span >= SECOND)? as f64 / SECOND as f64;
    let refused = later.iter().filter(|record| record.is_refused()).count();
    (refused as f64 >= LEAST_REFUSED_SHARE * later.len() as f64)
        .then(|| (later.len() - refused) as f64 / seconds)
}

/// The rate that gets through, if it stayed the same when more and longer requests were sent. A limit on requests in
/// flight lets fewer long ones through, and random failures let more through when more are sent.
pub fn proven_rate_limit(scope: &Scope) -> Option<f64> {
    const MOST_DIFFERENCE: f64 = 1.4;
    let steps = scope.steps.iter().filter(|step| step.plan.experiment == Some(Experiment::Refusals));
    let rates: Vec<f64> = steps.filter_map(|step| passing_per_s(step)).collect();
    let [.., short, long] = rates[..] else { return None };
    // Over a few seconds, one request more or less is a part of a low rate.
    (short.max(long) <= MOST_DIFFERENCE * short.min(long) + 0.5).then_some((short + long) / 2.0)
}

//! Failed requests, sorted into those that an experiment asked for, those that were cut, and refusals.

use std::collections::BTreeMap;

use crate::analysis::findings::prelude::*;
use crate::data::record::FaultKind::{self, *};

/// A server that sheds load only beyond so many requests in flight is protecting itself.
pub const AMPLE_IN_FLIGHT: u64 = 128;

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
        Self { largest_answered: all_finished(&scope.steps).map(size).max().unwrap_or(0) }
    }

    pub fn of(&self, step: &Step) -> BTreeMap<String, u64> {
        let mut counts = step.summary.errors.clone();
        for kind in
            step.sample.iter().filter(|one| !is_users_load(step) && self.is_provoked(one)).filter_map(kind)
        {
            counts.entry(kind.to_string()).and_modify(|count| *count = count.saturating_sub(1));
        }
        counts.retain(|kind, count| *count > 0 && *kind != ClientResources.to_string());
        counts
    }

    /// A diagnosis feels for the context's size, and asks for answers so short that they may have no text.
    fn is_provoked(&self, record: &Record) -> bool {
        const FITS_ANY_CONTEXT: u32 = 256;
        const TEXTLESS_TOKENS: u32 = 4;
        match kind(record) {
            Some(Http(400 | 413 | 422)) => size(record) > FITS_ANY_CONTEXT,
            Some(Http(500) | StreamError) => {
                record.chunks_us.is_empty() && size(record) > self.largest_answered
            }
            Some(Empty) => record.asked_output_tokens <= TEXTLESS_TOKENS,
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
    pub fn of(scope: &Scope<'a>) -> Option<Self> {
        // Where other failures blur the picture, the requests that were sent to be cut still show it.
        let tries =
            [(&scope.steps, false), (&scope.steps, true), (&scope.only(&[LongAnswers, SilentAnswer]), true)];
        tries.into_iter().find_map(|(steps, were_silent)| Self::among(scope, steps, were_silent))
    }

    /// With `were_silent` the time counts from a request's last sign of life, and otherwise from its start.
    fn among(scope: &Scope<'a>, steps: &[&'a Step], were_silent: bool) -> Option<Self> {
        /// A timer may start at the first byte, and be noticed only with the next token: this share, and a hiccup.
        const TOLERANCE: f64 = 0.05;
        let elapsed_ms = |record: &Record| {
            let last_sign = record.chunks_us.last().copied().or(record.first_byte_us).filter(|_| were_silent);
            to_ms(record.end_us.saturating_sub(last_sign.unwrap_or(record.start_us)))
        };
        let records = steps.iter().flat_map(|step| step.sample.iter().map(move |one| (*step, one)));
        // Gateways are set in seconds. What fails sooner is refused or broken.
        let mut requests: Vec<_> =
            records.filter(|(_, one)| was_broken_off(one) && SLIGHT * elapsed_ms(one) >= 1e3).collect();
        let (broken, after_ms) = (requests.len(), median(requests.iter().map(|(_, one)| elapsed_ms(one)))?);
        let tolerance_ms = TOLERANCE * after_ms + HICCUP_MS;
        requests.retain(|(_, record)| (elapsed_ms(record) - after_ms).abs() <= tolerance_ms);
        // Silences after the headers may have been bridged by comments, which leave no record.
        let lasted_ms = |one: &Record| {
            to_ms(
                one.first_byte_us.filter(|_| were_silent).unwrap_or(one.end_us).saturating_sub(one.start_us),
            )
        };
        let mut all = scope.steps.iter().flat_map(|step| &step.sample);
        let is_outlasted = all.any(|one| !one.is_failed() && lasted_ms(one) > after_ms + 2.0 * tolerance_ms);
        let range = |of: &dyn Fn(&Record) -> f64| {
            let values = || requests.iter().map(|(_, record)| of(record));
            most(values()).zip(least(values())).map_or(0.0, |(most, least)| most - least)
        };
        // A crash ends requests at one instant, and a fault at one token after as many tokens.
        let is_by_timer = range(&|one| to_ms(one.end_us)) > 2.0 * range(&elapsed_ms) + HICCUP_MS
            && (were_silent || range(&|one| one.chunks_us.len() as f64) > 0.0);
        let is_round = 2.0 * (after_ms - (after_ms / 1e3).round() * 1e3).abs() <= HICCUP_MS;
        // One request is enough only where it was sent to be cut, and was so on the second.
        let is_repeated = requests.len() > if scope.is_diagnosis() { usize::from(!is_round) } else { 2 };
        let is_cut = is_repeated && 2 * requests.len() > broken && !is_outlasted && (is_by_timer || is_round);
        is_cut.then_some(Self { after_ms, requests, were_silent })
    }
}

fn was_broken_off(record: &Record) -> bool {
    // Some gateways close a stream as if it had ended well.
    let is_short = record
        .output_tokens
        .is_some_and(|tokens| SLIGHT * f64::from(tokens) < record.asked_output_tokens.into());
    (record.is_ok() && record.finish_reason.is_none() && is_short)
        || matches!(kind(record), Some(Truncated | Reset | StreamError | Http(408 | 502..=504 | 524)))
}

/// The requests a second that a step got through once it was being refused. Absent where few were refused.
pub fn passing_per_s(step: &Step) -> Option<f64> {
    // By then the burst allowance is used up.
    let from = step.sample.iter().find(|record| record.is_refused())?.start_us;
    let later: Vec<&Record> = step.sample.iter().filter(|record| record.start_us > from).collect();
    let seconds = to_seconds(Some(later.last()?.start_us - from).filter(|span| *span >= SECOND)?);
    let passed = later.iter().filter(|record| !record.is_refused()).count() as f64;
    (later.len() as f64 >= SLIGHT * passed).then(|| passed / seconds)
}

/// The rate that gets through, if it stayed the same when more and longer requests were sent. A limit on requests in
/// flight lets fewer long ones through, and random failures let more through when more are sent.
pub fn proven_rate_limit(scope: &Scope) -> Option<f64> {
    let rates: Vec<f64> = scope.only(&[Refusals]).into_iter().filter_map(passing_per_s).collect();
    let [.., short, long] = rates[..] else { return None };
    (short.max(long) <= CLEAR * short.min(long)).then_some(short.midpoint(long))
}

//! Failed requests, sorted into those that an experiment asked for, those that were cut, and refusals.

use crate::analysis::findings::prelude::{FaultKind::*, *};

/// A server that sheds load only beyond so many requests in flight is protecting itself.
pub const AMPLE_IN_FLIGHT: u64 = 128;

pub fn fault_of(record: &Record) -> Option<FaultKind> {
    record.error.as_ref().map(|fault| fault.kind)
}

/// Counts each step's failures by the name of their kind, without those that a diagnosis provoked on purpose: it
/// feels for the context's size, and asks for answers so short that they may have no text.
pub fn failures<'a>(scope: &Scope, steps: &[&'a Step]) -> Vec<(&'a Step, BTreeMap<String, u64>)> {
    const FITS_ANY_CONTEXT: u32 = 256;
    const TEXTLESS_TOKENS: u32 = 4;
    let size = |one: &Record| one.asked_input_tokens.unwrap_or(0).saturating_add(one.asked_output_tokens);
    let largest_answered = all_finished(&scope.steps).map(size).max().unwrap_or(0);
    let is_ours = |one: &Record| match fault_of(one) {
        Some(Http(400 | 413 | 422)) => size(one) > FITS_ANY_CONTEXT,
        Some(Http(500) | StreamError) => one.chunks_us.is_empty() && size(one) > largest_answered,
        kind => kind == Some(Empty) && one.asked_output_tokens <= TEXTLESS_TOKENS,
    };
    steps.each(|step| {
        let mut counts = step.errors.clone();
        for kind in step.sample.iter().filter(|one| !is_users_load(step) && is_ours(one)).flat_map(fault_of) {
            counts.entry(kind.to_string()).and_modify(|count| *count = count.saturating_sub(1));
        }
        counts.retain(|kind, count| *count > 0 && *kind != ClientResources.to_string());
        (!counts.is_empty()).then_some((step, counts))
    })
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
        let (all, provoking) = (&scope.steps, &scope.only(&[LongAnswers, SilentAnswer]));
        [(all, false), (all, true), (provoking, true)].iter().find_map(|own| Self::among(scope, own.0, own.1))
    }

    /// With `were_silent` the time counts from a request's last sign of life, and otherwise from its start.
    fn among(scope: &Scope<'a>, steps: &[&'a Step], were_silent: bool) -> Option<Self> {
        /// A timer may start at the first byte, and be noticed only with the next token: this share, and a hiccup.
        const TOLERANCE: f64 = 0.05;
        let last_sign = |one: &Record| one.chunks_us.last().copied().or(one.first_byte_us);
        let since = |one: &Record| last_sign(one).filter(|_| were_silent).unwrap_or(one.start_us);
        let elapsed_ms = |one: &Record| length_ms((since(one), one.end_us));
        let sent = steps.iter().flat_map(|step| step.sample.iter().map(move |one| (*step, one)));
        // Gateways are set in seconds. What fails sooner is refused or broken.
        let broken =
            sent.filter(|one| was_broken_off(one.1) && SLIGHT * elapsed_ms(one.1) >= 1e3).collect_vec();
        let after_ms = median(broken.iter().map(|(_, one)| elapsed_ms(one)))?;
        let tolerance_ms = TOLERANCE * after_ms + HICCUP_MS;
        let requests = broken.those(|(_, one)| (elapsed_ms(one) - after_ms).abs() <= tolerance_ms);
        // Silences after the headers may have been bridged by comments, which leave no record.
        let until = |one: &Record| one.first_byte_us.filter(|_| were_silent).unwrap_or(one.end_us);
        let others = all_sent(&scope.steps).filter(|it| !it.is_failed()).map(|it| (it.start_us, until(it)));
        let is_outlasted = most(others.map(length_ms)) > Some(after_ms + 2.0 * tolerance_ms);
        let range = |of: &dyn Fn(&Record) -> f64| requests.iter().map(|one| of(one.1)).minmax().into_option();
        let (ends, lengths) = (range(&|one| to_ms(one.end_us))?, range(&elapsed_ms)?);
        // A crash ends requests at one instant, and a fault at one token after as many tokens.
        let is_by_timer = ends.1 - ends.0 > 2.0 * (lengths.1 - lengths.0) + HICCUP_MS
            && (were_silent || !requests.iter().map(|(_, one)| one.chunks_us.len()).all_equal());
        let is_round = 2.0 * (after_ms - (after_ms / 1e3).round() * 1e3).abs() <= HICCUP_MS;
        // One request is enough only where it was sent to be cut, and was so on the second.
        let fewest = if scope.is_diagnosis() { usize::from(!is_round) } else { 2 };
        let is_limit = requests.len() > fewest.max(broken.len() / 2) && !is_outlasted;
        (is_limit && (is_by_timer || is_round)).then_some(Self { after_ms, requests, were_silent })
    }
}

fn was_broken_off(one: &Record) -> bool {
    // Some gateways close a stream as if it had ended well.
    let is_short = one.output_tokens.is_some_and(|n| SLIGHT * f64::from(n) < one.asked_output_tokens.into());
    (one.is_ok() && one.finish_reason.is_none() && is_short)
        || matches!(fault_of(one), Some(Truncated | Reset | StreamError | Http(408 | 502..=504 | 524)))
}

/// The requests a second that a step got through once it was being refused. Absent where few were refused.
pub fn passing_per_s(step: &Step) -> Option<f64> {
    // By then the burst allowance is used up.
    let from = step.sample.iter().find(|record| record.is_refused())?.start_us;
    let later: Vec<&Record> = step.sample.iter().filter(|record| record.start_us > from).collect();
    let seconds = to_seconds(Some(later.last()?.start_us - from).filter(|span| *span >= SECOND)?);
    let passed = later.those(|record| !record.is_refused()).len() as f64;
    (later.len() as f64 >= SLIGHT * passed).then(|| passed / seconds)
}

/// The rate that gets through, if it stayed the same when more and longer requests were sent. A limit on requests in
/// flight lets fewer long ones through, and random failures let more through when more are sent.
pub fn proven_rate_limit(scope: &Scope) -> Option<f64> {
    let [.., short, long] = scope.only(&[Refusals]).each(passing_per_s)[..] else { return None };
    (short.max(long) <= CLEAR * short.min(long)).then_some(short.midpoint(long))
}

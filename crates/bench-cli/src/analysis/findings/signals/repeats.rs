//! What a cache saves when one user sends a prefix again and again.

use crate::analysis::findings::prelude::*;

/// Of what a cache could save, a hit saves at least this share, and a miss at most that.
pub const HIT: f64 = 0.5;
pub const MISS: f64 = 0.25;
/// Caches work in blocks, and a shorter prefix may not fill one.
const SHORTEST_PREFIX: u32 = 200;
/// A saving is not seen in a first token's time unless it is this large.
const LEAST_SAVING: Size = Size { factor: 1.0 / (1.0 - MISS), ms: 10.0 };

pub fn prefix_tokens(step: &Step) -> Option<u32> {
    let prefix = step.plan.workload.shared_prefix.filter(|_| step.requests.ok > 0)?;
    Some(prefix.tokens).filter(|tokens| *tokens >= SHORTEST_PREFIX)
}

/// The requests that followed the first with one prefix.
pub struct Repeats<'a> {
    pub step: &'a Step,
    pub is_whole_prompt: bool,
    /// The time to the first output of a short prompt, and of a new one of their length. Absent if these are alike.
    pub short_and_new_ms: Option<[f64; 2]>,
    pub times_ms: Vec<f64>,
    /// The part of the possible saving that each had, by its time.
    pub timed: Vec<f64>,
    /// Whether each was a hit, and its time. Those that were neither clearly are left out.
    pub hits: Vec<(bool, f64)>,
}

impl<'a> Repeats<'a> {
    pub fn all(scope: &Scope<'a>) -> Vec<Self> {
        let (steps, counts_are_hits) = (scope.of(&[Prefixes]).those(is_lone), counts_are_hits(scope));
        steps.each(|step| Self::of(step, &steps, counts_are_hits))
    }

    fn of(step: &'a Step, all: &[&Step], counts_are_hits: bool) -> Option<Self> {
        let own = &step.plan.workload;
        let prefix = prefix_tokens(step).filter(|_| own.shared_prefix.is_some_and(|own| own.groups == 1))?;
        let Some(Lengths::Fixed(length)) = own.input_tokens else { return None };
        let shape = |step: &Step| (step.plan.workload.output_tokens, step.plan.mode);
        let alike = all.those(|other| shape(other) == shape(step));
        let (new, repeats) = (alike.iter().map(|own| by_novelty(own).0).concat(), by_novelty(step).1);
        let new = new.each(|one| one.asked_input_tokens.zip(first_output_ms(one)));
        let short = least(new.each(|(size, ms)| (f64::from(size) <= MISS * f64::from(length)).then_some(ms)));
        let times = short.zip(least(new.each(|(size, ms)| (size == length).then_some(ms))));
        let shared = (f64::from(prefix) / f64::from(length)).min(1.0);
        let times_ms = repeats.each(first_output_ms);
        let times = times.filter(|(short, new)| *new >= LEAST_SAVING.over(*short) && shared >= HIT);
        let timed = times_ms.each(|ms| times.map(|(short, new)| (new - ms) / (shared * (new - short))));
        let counted = repeats.iter().map(|one| f64::from(one.cached_tokens.unwrap_or(0)) / f64::from(prefix));
        let is_counted = counts_are_hits && most(counted.clone()) >= Some(HIT);
        let savings = if is_counted { counted.collect() } else { timed.clone() };
        let clear = savings.iter().zip(&times_ms).filter(|(saving, _)| !(MISS..HIT).contains(*saving));
        let hits = clear.map(|(saving, ms)| (*saving >= HIT, *ms)).collect();
        let (is_whole_prompt, short_and_new_ms) = (prefix >= length, times.map(Into::into));
        Some(Self { step, is_whole_prompt, short_and_new_ms, times_ms, timed, hits })
    }

    pub fn misses(&self) -> usize {
        self.hits.iter().filter(|(is_hit, _)| !is_hit).count()
    }
}

/// The step's new prompts, and those whose prefix it had sent before.
fn by_novelty(step: &Step) -> (Vec<&Record>, Vec<&Record>) {
    let (mut is_known, openings) = (step.plan.load.warmup > 0, finished(step).filter(|one| one.turn == 0));
    openings.partition(|one| one.shared_tokens == 0 || !std::mem::replace(&mut is_known, true))
}

/// A disaggregated server counts even a new prompt as cached, since its decoder was handed the whole of it.
pub fn counts_are_hits(scope: &Scope) -> bool {
    let counts = |step: &Step| step.sample.first()?.cached_tokens.zip(prefix_tokens(step));
    scope.only(&[Prefixes]).each(counts).iter().all(|(own, all)| f64::from(*own) < HIT * f64::from(*all))
}

//! What a cache saves when one user sends a prefix again and again.

use crate::analysis::findings::prelude::*;
use crate::data::units::Lengths;

/// Of what a cache could save, a hit saves at least this share, and a miss at most that.
pub const HIT: f64 = 0.5;
pub const MISS: f64 = 0.25;
/// Caches work in blocks, and a shorter prefix may not fill one.
const SHORTEST_PREFIX: u32 = 200;
/// A saving is not seen in a first token's time unless it is this large.
const LEAST_SAVING: Size = Size { factor: 1.0 / (1.0 - MISS), ms: 10.0 };

pub fn prefix_tokens(step: &Step) -> Option<u32> {
    let prefix = step.plan.workload.shared_prefix.filter(|_| step.summary.requests.ok > 0)?;
    Some(prefix.tokens).filter(|tokens| *tokens >= SHORTEST_PREFIX)
}

/// The requests that followed the first with one prefix.
pub struct Repeats<'a> {
    pub step: &'a Step,
    pub is_whole_prompt: bool,
    /// The time to the first output of a short prompt, and of a new one of their length. Absent if these are alike.
    pub short_and_new_ms: Option<[f64; 2]>,
    pub times_ms: Vec<f64>,
    /// The part of the possible saving that each had, by its time and by the server's count.
    pub timed: Vec<f64>,
    pub counted: Vec<f64>,
}

impl<'a> Repeats<'a> {
    pub fn all(scope: &Scope<'a>) -> Vec<Self> {
        let mut steps = scope.of(&[Prefixes]);
        steps.retain(|step| is_lone(step));
        let counts_are_hits = counts_are_hits(scope);
        steps.iter().filter_map(|step| Self::of(step, &steps, counts_are_hits)).collect()
    }

    fn of(step: &'a Step, all: &[&Step], counts_are_hits: bool) -> Option<Self> {
        let workload = &step.plan.workload;
        let prefix =
            prefix_tokens(step).filter(|_| workload.shared_prefix.is_some_and(|own| own.groups == 1))?;
        let Some(Lengths::Fixed(length)) = workload.input_tokens else { return None };
        let (mut short, mut new, mut repeats) = (Vec::new(), Vec::new(), Vec::new());
        let is_alike = |other: &&&Step| {
            (other.plan.workload.output_tokens, other.plan.mode) == (workload.output_tokens, step.plan.mode)
        };
        for other in all.iter().filter(is_alike) {
            let mut is_known = other.plan.load.warmup > 0;
            for record in finished(other).filter(|record| record.turn == 0) {
                match record.asked_input_tokens? {
                    _ if record.shared_tokens > 0 && std::mem::replace(&mut is_known, true) => {
                        repeats.extend((other.summary.step == step.summary.step).then_some(record))
                    }
                    asked if asked == length => new.extend(first_output_ms(record)),
                    asked => short.extend(
                        first_output_ms(record).filter(|_| f64::from(asked) <= MISS * f64::from(length)),
                    ),
                }
            }
        }
        let shared = (f64::from(prefix) / f64::from(length)).min(1.0);
        let times = least(short)
            .zip(least(new))
            .filter(|(short, new)| *new >= LEAST_SAVING.over(*short) && shared >= HIT);
        let times_ms: Vec<f64> = repeats.iter().filter_map(|record| first_output_ms(record)).collect();
        let saving = |ms: &f64| times.map(|(short, new)| (new - ms) / (shared * (new - short)));
        let counts = counts_are_hits && repeats.iter().any(|record| record.cached_tokens.is_some());
        let count = |record: &&Record| {
            counts.then(|| f64::from(record.cached_tokens.unwrap_or(0)) / f64::from(prefix))
        };
        Some(Self {
            step,
            is_whole_prompt: prefix >= length,
            short_and_new_ms: times.map(Into::into),
            timed: times_ms.iter().filter_map(saving).collect(),
            counted: repeats.iter().filter_map(count).collect(),
            times_ms,
        })
    }

    /// Whether each was a hit, and its time. Those that were neither clearly are left out.
    pub fn hits(&self) -> Vec<(bool, f64)> {
        let savings =
            if self.counted.iter().any(|share| *share >= HIT) { &self.counted } else { &self.timed };
        let clear = savings.iter().zip(&self.times_ms).filter(|(saving, _)| !(MISS..HIT).contains(*saving));
        clear.map(|(saving, ms)| (*saving >= HIT, *ms)).collect()
    }

    pub fn misses(&self) -> usize {
        self.hits().iter().filter(|(is_hit, _)| !is_hit).count()
    }
}

/// A disaggregated server counts even a new prompt as cached, since its decoder was handed the whole of it.
pub fn counts_are_hits(scope: &Scope) -> bool {
    let firsts =
        scope.only(&[Prefixes]).into_iter().filter_map(|step| prefix_tokens(step).zip(step.sample.first()));
    firsts
        .into_iter()
        .all(|(prefix, first)| f64::from(first.cached_tokens.unwrap_or(0)) < HIT * f64::from(prefix))
}

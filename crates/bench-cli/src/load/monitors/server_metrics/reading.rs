//! What one page says of a step so far, in a form that adds up over pages. No I/O.

use std::ops::AddAssign;

use crate::data::timeline::{ServerSample, Speculation};

#[derive(Clone, Copy, Debug, Default)]
pub struct Ratio {
    pub part: f64,
    pub whole: f64,
}

impl Ratio {
    pub fn weighted(value: f64, weight: f64) -> Self {
        Self { part: value * weight, whole: weight }
    }

    pub fn get(self) -> Option<f64> {
        (self.whole > 0.0).then(|| self.part / self.whole)
    }
}

impl AddAssign for Ratio {
    fn add_assign(&mut self, other: Self) {
        (self.part, self.whole) = (self.part + other.part, self.whole + other.whole);
    }
}

#[derive(Debug, Default)]
pub struct Reading {
    pub queued: Option<f64>,
    pub running: Option<f64>,
    /// One for each engine.
    pub kv_uses: Vec<f64>,
    pub prompt_tokens: Option<f64>,
    pub hits: Option<Ratio>,
    pub preemptions: Option<f64>,
    pub accept_rate: Ratio,
    pub accept_length: Ratio,
    pub counters_fell: bool,
}

fn of_all(ratios: impl Iterator<Item = Option<Ratio>>) -> Option<f64> {
    let mut sum = Ratio::default();
    for ratio in ratios {
        sum += ratio?;
    }
    sum.get()
}

/// The replicas' pages together. A count that one of them lacks is unknown. The time is left to the caller.
pub fn sample(pages: &[Reading]) -> ServerSample {
    if pages.iter().any(|page| page.counters_fell) {
        return ServerSample { counters_fell: true, ..ServerSample::default() };
    }
    let sum = |count: fn(&Reading) -> Option<f64>| pages.iter().map(count).sum::<Option<f64>>();
    let kv_uses = || pages.iter().flat_map(|page| page.kv_uses.iter().copied());
    let acceptance_rate = of_all(pages.iter().map(|page| Some(page.accept_rate)));
    let acceptance_length = of_all(pages.iter().map(|page| Some(page.accept_length)));
    ServerSample {
        queued: sum(|page| page.queued),
        running: sum(|page| page.running),
        kv_use: of_all(kv_uses().map(|used| Some(Ratio::weighted(used, 1.0)))),
        fullest_kv_use: kv_uses().reduce(f64::max).filter(|_| kv_uses().count() > 1),
        prompt_tokens: sum(|page| page.prompt_tokens),
        prefix_hit_rate: of_all(pages.iter().map(|page| page.hits)),
        preemptions: sum(|page| page.preemptions),
        speculation: acceptance_rate
            .or(acceptance_length)
            .map(|_| Speculation { acceptance_rate, acceptance_length }),
        ..ServerSample::default()
    }
}

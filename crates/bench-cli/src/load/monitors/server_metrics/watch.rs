//! Follows one page through a step: how each engine's counters grow, and what its gauges say meanwhile. No I/O.

use itertools::Itertools;

use super::page::{Page, Values};
use super::reading::{Ratio, Reading};
use crate::load::protocol::Quantity::{self, *};

/// Requests that are still in flight are in one half of a ratio and not yet in the other.
const LEAST_SHARE_IN_BOTH_HALVES: f64 = 0.95;

#[derive(Default)]
pub struct Watch {
    /// Each engine's latest values, also of one that the last page lacked. `None` before the first page.
    last: Option<Page>,
    /// Since the step began. It has an entry for each counter that is published.
    growth: Page,
    counters_fell: bool,
    /// The gauges of the latest batches so far, weighted by the requests that were running.
    accept_rate: Ratio,
    accept_length: Ratio,
}

impl Watch {
    /// Without a page from before the step, growth counts from the first one in it.
    pub fn before_the_step(&mut self, page: &Page) {
        self.count(page);
        self.growth = Page::default();
    }

    pub fn during_the_step(&mut self, page: &Page) -> Reading {
        let refreshes = self.growth.sum(Refreshes).unwrap_or(0.0);
        self.count(page);
        if page.sum(Refreshes).is_some() && self.growth.sum(Refreshes) <= Some(refreshes) {
            return self.counted();
        }
        for values in page.0.values() {
            let weight = values.get(&Running).copied().unwrap_or(1.0);
            // An engine that does not speculate, or has had no batch yet, leaves its gauges at zero.
            if let Some(length) = values.get(&AcceptLength).filter(|length| **length > 0.0) {
                self.accept_length += Ratio::weighted(*length, weight);
                values.get(&AcceptRate).inspect(|rate| self.accept_rate += Ratio::weighted(**rate, weight));
            }
        }
        let queued = requests(page, Queued);
        let not_queued = |in_flight: f64| (in_flight - queued.unwrap_or(0.0)).max(0.0);
        Reading {
            queued,
            running: requests(page, Running).or(requests(page, InFlight).map(not_queued)),
            kv_uses: page.0.values().filter_map(kv_use).collect(),
            ..self.counted()
        }
    }

    /// It completes the counters. Its gauges would only say that the step is over.
    pub fn after_the_step(&mut self, page: &Page) -> Reading {
        self.count(page);
        self.counted()
    }

    fn count(&mut self, page: &Page) {
        let Some(last) = &mut self.last else { return self.last = Some(page.clone()) };
        let lacks_an_engine_of =
            |one: &Page, other: &Page| other.0.keys().any(|key| !one.0.contains_key(key));
        // Another server answers, whose counters did not begin at zero just now.
        self.counters_fell |= lacks_an_engine_of(page, last) && lacks_an_engine_of(last, page);
        for (engine, values) in &page.0 {
            let known = last.0.entry(engine.clone()).or_default();
            for (&quantity, &value) in values {
                // Some servers publish a counter only once it has left zero.
                let rise = value - known.insert(quantity, value).unwrap_or(0.0);
                self.counters_fell |= quantity.is_counter() && rise < 0.0;
                if quantity.is_counter() || quantity == Paused {
                    let growth = self.growth.0.entry(engine.clone()).or_default();
                    *growth.entry(quantity).or_default() += rise.max(0.0);
                }
            }
        }
    }

    fn counted(&self) -> Reading {
        let grown = |quantity| self.growth.sum(quantity);
        let (accept_rate, accept_length) = self.acceptance();
        // A scheduler may repeat the lookup for a request that waits, so counts of requests come first.
        let of_requests = self.hits_of_requests();
        let of_lookups = self.hits_of_lookups().filter(|_| of_requests.is_none());
        // With its cache off, a server looks nothing up.
        let looked_up = of_lookups.map(|hits| hits.whole).filter(|tokens| *tokens > 0.0);
        Reading {
            prompt_tokens: looked_up.into_iter().chain(self.prompt_tokens()).reduce(f64::max),
            hits: of_requests.or(of_lookups).or(self.hits_of_blocks()),
            preemptions: grown(Preemptions).or(grown(Paused)),
            accept_rate,
            accept_length,
            counters_fell: self.counters_fell,
            ..Reading::default()
        }
    }

    fn prompt_tokens(&self) -> Option<f64> {
        let grown = |quantity| self.growth.sum(quantity);
        grown(PromptTokens).or_else(|| Some(grown(CachedTokens)? + grown(UncachedTokens)?))
    }

    fn hits_of_requests(&self) -> Option<Ratio> {
        let grown = |quantity| self.growth.sum(quantity);
        let whole = grown(EndedPromptTokens).or(self.prompt_tokens())?;
        let part = grown(CachedTokens).or_else(|| Some((whole - grown(UncachedTokens)?).max(0.0)))?;
        let counts = grown(CachedCounted).zip(grown(PromptsCounted));
        counts
            .is_none_or(|(some, all)| some >= LEAST_SHARE_IN_BOTH_HALVES * all)
            .then_some(Ratio { part, whole })
    }

    fn hits_of_lookups(&self) -> Option<Ratio> {
        let grown = |quantity| self.growth.sum(quantity);
        Some(Ratio {
            part: [Hits, ExternalHits].into_iter().filter_map(grown).sum1()?,
            // Where the engine's own cache is off, only the external one is asked.
            whole: [Queries, ExternalQueries].into_iter().filter_map(grown).reduce(f64::max)?,
        })
    }

    fn hits_of_blocks(&self) -> Option<Ratio> {
        let grown = |quantity| self.growth.sum(quantity);
        let part = grown(ReusedBlocks)?;
        Some(Ratio { part, whole: grown(QueriedBlocks).or_else(|| Some(part + grown(MissedBlocks)?))? })
    }

    /// The share of drafted tokens that were kept, and the tokens a step. Counters come before gauges.
    fn acceptance(&self) -> (Ratio, Ratio) {
        let grown = |quantity: Quantity| self.growth.sum(quantity).unwrap_or(0.0);
        let (drafts, drafted, accepted) = match grown(FirstDraftTokens) {
            drafts if drafts > 0.0 => (drafts, drafts + grown(LaterDraftTokens), grown(EndedAcceptedTokens)),
            _ => (grown(Drafts), grown(DraftTokens), grown(AcceptedTokens)),
        };
        // A request's first token comes from its prompt's step.
        let verified =
            Ratio { part: grown(OutputTokens) - grown(EndedRequests), whole: grown(Verifications) };
        let rates = [Ratio { part: accepted, whole: drafted }, self.accept_rate];
        let lengths = [Ratio { part: accepted + drafts, whole: drafts }, verified, self.accept_length];
        (
            rates.into_iter().find(|rate| rate.whole > 0.0).unwrap_or_default(),
            lengths.into_iter().find(|length| length.whole > 0.0 && length.part > 0.0).unwrap_or_default(),
        )
    }
}

/// A request waits at its decoding engine all the while that its prompt is read at another, and counts once.
fn requests(page: &Page, quantity: Quantity) -> Option<f64> {
    let has_decoders = page.0.keys().any(|engine| engine.has_role("decode"));
    let engines = page.0.iter().filter(|(engine, _)| !(has_decoders && engine.has_role("prefill")));
    engines.filter_map(|(_, values)| values.get(&quantity).copied()).sum1()
}

fn kv_use(values: &Values) -> Option<f64> {
    let by_blocks = || Ratio { part: *values.get(&KvBlocksUsed)?, whole: *values.get(&KvBlocks)? }.get();
    values.get(&KvUse).copied().or_else(by_blocks)
}

//! Equal requests that were sent one at a time: the material of `slot-pollution` and `drift`.

use crate::analysis::findings::prelude::*;

/// One probe, in rounds of neighbouring steps. In a diagnosis, short fills come between one round and the next.
pub struct Rounds<'a> {
    pub rounds: Vec<Vec<&'a Step>>,
    /// The two halves of a request slow down apart: with flash attention, only decoding does.
    pub is_decode: bool,
}

impl<'a> Rounds<'a> {
    /// For each probe its prefill, and then its decoding.
    pub fn all(scope: &Scope<'a>) -> Vec<Self> {
        let steps = scope.of(&[Serial]).those(|step| is_lone(step) && has_fixed_lengths(step));
        let are_neighbours = |a: &&Step, b: &&Step| a.number() + 1 == b.number();
        let probes = by_work(&steps).into_iter().map(|all| all.chunk_by(are_neighbours).map_into().collect());
        iproduct!(probes, [false, true]).map(|(rounds, is_decode)| Self { rounds, is_decode }).collect()
    }

    /// In order. Where a step's sample stops short, its windows stand for its requests.
    fn times_ms(&self, step: &Step) -> Vec<f64> {
        let means = |own: &Window| [own.ttft.mean().or(own.e2e.mean()), own.tpot.mean()];
        let windows = step.windows.iter().filter_map(|window| means(window)[usize::from(self.is_decode)]);
        match self.is_decode {
            // Where the stream is held back, what looks like decoding is only its delivery.
            true if clumps(step).is_some() => Vec::new(),
            _ if !step.sample_is_complete() => windows.map(|us| us / 1e3).collect(),
            true => finished(step).filter_map(typical_tpot_ms).collect(),
            false => finished(step).filter_map(first_output_ms).collect(),
        }
    }

    /// The times of each round.
    pub fn series(&self) -> Vec<Vec<f64>> {
        self.rounds.iter().map(|round| round.iter().map(|step| self.times_ms(step)).concat()).collect()
    }

    /// The first time after each pause within a round.
    pub fn after_idling(&self) -> Vec<f64> {
        let paused = self.rounds.iter().flat_map(|round| &round[1..]).filter(|step| step.plan.pause.0 > 0);
        paused.filter_map(|step| self.times_ms(step).first().copied()).collect()
    }

    pub fn prompt_tokens(&self) -> u32 {
        all_finished(&self.rounds[0]).find_map(prompt_tokens).unwrap_or(0)
    }

    /// A finding about a rise, whose message goes on with `rest`.
    pub fn finding(&self, effect: Effect, rest: &str, advice: String, evidence: Value) -> Outcome {
        let ([from, to], ratio, figure) = (effect.in_words(), effect.ratio(), self.figure());
        let place = format!("For equal requests of {} tokens, sent one at a time", self.prompt_tokens());
        let message = format!("{place}, {figure} rose from {from} to {to} ({ratio:.1}x) {rest}");
        rule_out_lag(&self.rounds.concat(), |step| was_late(step, effect.added_ms()))?;
        Ok(Finding::new(message, advice, evidence, &self.rounds.concat()).costing(effect.share(), figure))
    }

    pub fn figure(&self) -> &'static str {
        let first = if all_finished(&self.rounds[0]).any(|record| record.streamed) { "TTFT" } else { "E2E" };
        if self.is_decode { "TPOT" } else { first }
    }
}

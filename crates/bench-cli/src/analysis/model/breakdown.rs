//! Splits a step's mean TTFT and TPOT into their parts.

use super::placement::Placement;
use super::stretch::prompt_tokens;
use crate::analysis::stats::StepSummary;
use crate::data::costs::{Costs, Term, Work};
use crate::data::model::{Breakdown, TpotParts, TtftParts};
use crate::data::record::Record;
use crate::data::units::to_ms;

/// Sums over requests, in milliseconds.
#[derive(Clone, Debug, Default)]
pub struct Parts {
    /// Waiting, prefill and overhead.
    ttft: [f64; 3],
    first_tokens: f64,
    /// Base, batch, others' prefill, and the TPOT itself.
    tpot: [f64; 4],
    streams: f64,
}

impl Parts {
    /// `decoding` is all that the engine did between the request's first token and its last.
    pub fn add(
        &mut self,
        record: &Record,
        [waiting_ms, prefill_ms]: [f64; 2],
        decoding: Work,
        costs: &Costs,
        tokens_per_step: f64,
    ) {
        if let Some(ttft) = record.ttft().map(to_ms) {
            let prefill = prefill_ms.clamp(0.0, ttft);
            let waiting = (waiting_ms.max(0.0) + to_ms(record.queued_us)).min(ttft - prefill);
            self.ttft
                .iter_mut()
                .zip([waiting, prefill, ttft - prefill - waiting])
                .for_each(|(sum, ms)| *sum += ms);
            self.first_tokens += 1.0;
        }
        if let Some((tpot, tokens)) = record.tpot().zip(record.later_tokens().map(f64::from)) {
            // Where prompts go first they have steps of their own, whose fixed cost is theirs too.
            let prompts_own_steps = |work: &Work| work[Term::PromptStep] - work[Term::MixedStep];
            // A preempted request sat some of the other steps out, and that time is a pause.
            let steps = decoding[Term::Step] - prompts_own_steps(&decoding);
            let each_token = decoding * (1.0 / (steps * tokens_per_step).max(tokens));
            let others_prefill = costs.ms(&each_token.prefill_alone())
                + prompts_own_steps(&each_token) * costs.step_ms(1.0, 0.0);
            let base = costs.step_ms(1.0, prompt_tokens(record) + tokens / 2.0) / tokens_per_step;
            let batch = (costs.ms(&each_token) - others_prefill - base).max(0.0);
            self.tpot
                .iter_mut()
                .zip([base, batch, others_prefill, tpot / 1e3])
                .for_each(|(sum, ms)| *sum += ms);
            self.streams += 1.0;
        }
    }

    pub(super) fn add_placed(&mut self, placement: &Placement, costs: &Costs, tokens_per_step: f64) {
        let timeline = placement.timeline;
        let mut done = vec![Work::default()];
        (0..timeline.rounds.len())
            .for_each(|round| done.push(done[round] + placement.work(round, costs.bend)));
        for (stint, start) in timeline.stints.iter().zip(&placement.start_rounds) {
            let record = stint.record;
            let Some((first, last)) = record.chunks_us.first().zip(record.chunks_us.last()) else { continue };
            // Later requests than the sample's are not known, and their work would be taken for pauses.
            let last_round = timeline.round_at(to_ms(*last)).saturating_sub(1).max(stint.first_round);
            let is_known = timeline.known.len() * 2 < timeline.rounds.len()
                || timeline.known.contains(&last_round)
                || !record.is_ok();
            if stint.is_resumed || !is_known {
                continue;
            }
            // As vLLM counts: the scheduler sees a request when the step under way ends, and it is scheduled when its step is chosen.
            let arrived_ms = stint.arrived_ms + placement.guess.round_trip_ms;
            let under_way = timeline.round_at(arrived_ms).min(*start);
            // A round may hold several steps, which are taken to be equally long.
            let step_ms = |round: usize| {
                placement.duration_ms(round) / (done[round + 1] - done[round])[Term::Step].round().max(1.0)
            };
            let still_to_go =
                (timeline.rounds[under_way].end_ms - arrived_ms).rem_euclid(step_ms(under_way).max(1e-3));
            let seen_ms = if under_way < *start { arrived_ms + still_to_go } else { arrived_ms };
            let ahead_ms = start.checked_sub(1).filter(|_| placement.guess.plans_ahead).map_or(0.0, step_ms);
            let scheduled_ms = (timeline.rounds[*start].begin_ms - ahead_ms).max(seen_ms);
            let first_token_ms = timeline.rounds[stint.first_round].end_ms.min(to_ms(*first));
            let decoding = done[last_round + 1] - done[stint.first_round + 1];
            self.add(
                record,
                [scheduled_ms - seen_ms, first_token_ms - scheduled_ms],
                decoding,
                costs,
                tokens_per_step,
            );
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.ttft.iter_mut().zip(other.ttft).for_each(|(sum, ms)| *sum += ms);
        self.tpot.iter_mut().zip(other.tpot).for_each(|(sum, ms)| *sum += ms);
        (self.first_tokens, self.streams) =
            (self.first_tokens + other.first_tokens, self.streams + other.streams);
    }

    /// These are of the pool that decodes, whose first step is a part of the way from the one that prefills.
    pub(super) fn after(mut self, prefill: &Self) -> Self {
        let [waiting, first_step, overhead] = self.ttft;
        let before = prefill.ttft.map(|sum| sum * self.first_tokens / prefill.first_tokens.max(1.0));
        self.ttft = [before[0] + waiting, before[1], before[2] + first_step + overhead];
        self
    }

    /// Parts that add up to the step's own means, which may be of more requests than were added.
    pub fn breakdown(&self, step: &StepSummary) -> Breakdown {
        let ttft = step.latencies.ttft_ms.filter(|_| self.first_tokens > 0.0).map(|ttft| {
            // What later or unfinished requests add to the mean is a queue.
            let [waiting, prefill, overhead] = self.ttft.map(|sum| sum / self.first_tokens);
            let share = (ttft.mean / (waiting + prefill + overhead)).min(1.0);
            let [prefill, overhead] = [prefill, overhead].map(|ms| tenths_of_us(ms * share));
            TtftParts { waiting: tenths_of_us(ttft.mean - prefill - overhead), prefill, overhead }
        });
        let tpot = step.latencies.tpot_ms.filter(|_| self.streams > 0.0).map(|tpot| {
            let [base, batch, others_prefill, measured] = self.tpot.map(|sum| sum / self.streams);
            let share = tpot.mean / measured.max(base + batch + others_prefill).max(f64::MIN_POSITIVE);
            let base = tenths_of_us(base * share.min(1.0));
            let pauses = tenths_of_us((measured - self.tpot[..3].iter().sum::<f64>() / self.streams) * share);
            let (rest, load) = ((tpot.mean - base - pauses).max(0.0), batch + others_prefill);
            let others_prefill = tenths_of_us(if load > 0.0 { rest * others_prefill / load } else { 0.0 });
            TpotParts { base, batch: tenths_of_us(rest - others_prefill), others_prefill, pauses }
        });
        Breakdown { ttft, tpot }
    }
}

fn tenths_of_us(ms: f64) -> f64 {
    (ms.max(0.0) * 1e4).round() / 1e4
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_s_own_step_is_prefill_and_a_step_that_was_sat_out_is_not() {
        let costs = Costs::of_one_user(0.0, 0.1, 10.0);
        let [step, prompt] = [Work::step(1.0, 0.0, None), Work::prefill(0.0, 100.0, 100.0)];
        let tpot_parts = |last_ms: u64, meanwhile: Work| {
            let (record, mut parts) = (Record::streamed_at(0, [10, 20, last_ms]), Parts::default());
            parts.add(&record, [0.0; 2], step * 2.0 + meanwhile, &costs, 1.0);
            parts.tpot
        };
        assert_eq!(tpot_parts(40, prompt + Work::prompt_steps(1.0, 100.0, true)), [10.0, 0.0, 5.0, 15.0]);
        let own_step = step + prompt + Work::prompt_steps(1.0, 100.0, false);
        assert_eq!(tpot_parts(50, own_step), [10.0, 0.0, 10.0, 20.0]);
        assert_eq!(tpot_parts(50, step * 2.0), [10.0, 0.0, 0.0, 20.0]);
    }
}

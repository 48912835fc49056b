//! Equal requests that were sent one at a time: the material of `slot-pollution` and `drift`.

use super::clumps::clumps;
use super::stream::{ALWAYS, Stream};
use crate::analysis::findings::prelude::*;
use crate::analysis::stats::Window;

/// The two halves of a request slow down apart: with flash attention, only the second does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Prefill,
    Decode,
}

impl Part {
    pub const BOTH: [Self; 2] = [Self::Prefill, Self::Decode];

    /// In order. Where a step's sample stops short, its windows stand for its requests.
    pub fn times_ms(self, step: &Step) -> Vec<f64> {
        let of_window = |window: &Window| match self {
            Self::Prefill => window.ttft.mean().or(window.e2e.mean()),
            Self::Decode => window.tpot.mean(),
        };
        // The typical gap, since one pause of the server can double a short answer's TPOT.
        let tpot_ms = |record| Stream::of(record)?.tpot_ms(ALWAYS).or(Some(record.tpot()? / 1e3));
        match self {
            // Where the stream is held back, what looks like decoding is only its delivery.
            Self::Decode if clumps(step).is_some() => Vec::new(),
            _ if !step.sample_is_complete() => {
                step.windows.iter().filter_map(of_window).map(|us| us / 1e3).collect()
            }
            Self::Prefill => finished(step).filter_map(first_output_ms).collect(),
            Self::Decode => finished(step).filter_map(tpot_ms).collect(),
        }
    }
}

/// Neighbouring steps of one workload. In a diagnosis, short fills come between one round and the next.
#[derive(Clone)]
pub struct Round<'a> {
    pub steps: Vec<&'a Step>,
}

impl<'a> Round<'a> {
    /// The rounds of each probe.
    pub fn all(scope: &Scope<'a>) -> Vec<Vec<Self>> {
        let (mut steps, mut probes) = (scope.of(&[Serial]), Vec::<Vec<Self>>::new());
        steps.retain(|step| is_lone(step) && has_fixed_lengths(step));
        for steps in steps.chunk_by(|a, b| a.summary.step + 1 == b.summary.step && is_same_work(a, b)) {
            match probes.iter_mut().find(|rounds| is_same_work(rounds[0].steps[0], steps[0])) {
                Some(rounds) => rounds.push(Self { steps: steps.to_vec() }),
                None => probes.push(vec![Self { steps: steps.to_vec() }]),
            }
        }
        probes
    }

    pub fn series(&self, part: Part) -> Vec<f64> {
        self.steps.iter().flat_map(|step| part.times_ms(step)).collect()
    }

    /// The first time after each of the round's pauses.
    pub fn after_idling(&self, part: Part) -> impl Iterator<Item = f64> {
        let paused = self.steps.iter().skip(1).filter(|step| step.plan.pause.0 > 0);
        paused.filter_map(move |step| part.times_ms(step).first().copied())
    }

    pub fn prompt_tokens(&self) -> u32 {
        all_finished(&self.steps).find_map(prompt_tokens).unwrap_or(0)
    }

    pub fn figure(&self, part: Part) -> &'static str {
        match part {
            Part::Prefill if all_finished(&self.steps).all(|record| !record.streamed) => "E2E",
            Part::Prefill => "TTFT",
            Part::Decode => "TPOT",
        }
    }

    /// The start of a finding's message.
    pub fn rise(&self, part: Part, effect: Effect) -> String {
        let ([from, to], figure, tokens) = (effect.in_words(), self.figure(part), self.prompt_tokens());
        let ratio = effect.ratio();
        format!(
            "For equal requests of {tokens} tokens, sent one at a time, {figure} rose from {from} to {to} ({ratio:.1}x)"
        )
    }
}

//! Equal requests that were sent one at a time: the material of `slot-pollution` and `drift`.

use super::climb::Climb;
use super::stream::{ALWAYS, Stream};
use crate::analysis::findings::scope::{
    Scope, finished, first_output_ms, last_output_ms, least, prompt_tokens,
};
use crate::analysis::stats::{Step, Window, median};
use crate::data::experiment::Experiment;
use crate::data::record::Record;
use crate::data::text::milliseconds;
use crate::data::units::{Lengths, to_ms};

/// The two halves of a request slow down apart: with flash attention, only the second does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Prefill,
    Decode,
}

impl Part {
    pub const BOTH: [Self; 2] = [Self::Prefill, Self::Decode];

    pub fn figure(self) -> &'static str {
        if self == Self::Prefill { "TTFT" } else { "TPOT" }
    }

    /// Decoding is scaled to the length asked for, since an answer may end early.
    fn ms(self, record: &Record) -> Option<f64> {
        match self {
            Self::Prefill => first_output_ms(record),
            Self::Decode => Some(steady_tpot(record)? / 1000.0 * f64::from(record.asked_output_tokens)),
        }
    }
}

/// The typical time for a token, since one pause of the server can double a short answer's TPOT.
fn steady_tpot(record: &Record) -> Option<f64> {
    let whole = record.tpot()?;
    Some(Stream::of(record)?.tpot_ms(ALWAYS).map_or(whole, |ms| 1e3 * ms))
}

/// Neighbouring steps of one workload. In a diagnosis, short fills come between one round and the next.
#[derive(Clone)]
pub struct Round<'a> {
    pub steps: Vec<&'a Step>,
}

impl<'a> Round<'a> {
    pub fn all(scope: &Scope<'a>) -> Vec<Self> {
        let is_serial = |step: &&Step| {
            let workload = &step.plan.workload;
            let is_fixed = |lengths| matches!(lengths, Some(Lengths::Fixed(_)));
            step.summary.peak_in_flight == 1
                && step.summary.requests.ok > 0
                && is_fixed(workload.input_tokens)
                && is_fixed(workload.output_tokens)
                && workload.turns.unwrap_or(1) == 1
                && workload.mix.len() < 2
        };
        let steps: Vec<&Step> = scope.of(Experiment::Serial).into_iter().filter(is_serial).collect();
        let continues =
            |a: &&Step, b: &&Step| a.summary.step + 1 == b.summary.step && Self::is_same_probe(a, b);
        steps.chunk_by(continues).map(|steps| Self { steps: steps.to_vec() }).collect()
    }

    pub fn is_same_probe(a: &Step, b: &Step) -> bool {
        (&a.plan.workload, a.plan.mode) == (&b.plan.workload, b.plan.mode)
    }

    /// The series of each of `rounds` that sent this round's probe, its own too.
    pub fn series_of_same_probe(&self, rounds: &[Self], part: Part) -> Vec<Vec<f64>> {
        let same = rounds.iter().filter(|other| Self::is_same_probe(self.steps[0], other.steps[0]));
        same.map(|round| round.whole_series(part)).collect()
    }

    fn records(&self) -> impl Iterator<Item = &'a Record> {
        self.steps.iter().flat_map(|step| finished(step))
    }

    pub fn series(&self, part: Part) -> Vec<f64> {
        // Where the stream is held back, what looks like decoding is only its delivery.
        let is_delivery = |record: &Record| {
            let (first, last) = (first_output_ms(record), last_output_ms(record));
            first
                .zip(last)
                .is_some_and(|(first, last)| last - first < to_ms(200) * record.chunks_us.len() as f64)
        };
        if part == Part::Decode
            && 2 * self.records().filter(|r| is_delivery(r)).count() > self.records().count()
        {
            return Vec::new();
        }
        self.records().filter_map(|record| part.ms(record)).collect()
    }

    /// The same to the end of every step. Where a step's sample stops short, its windows stand for its requests.
    pub fn whole_series(&self, part: Part) -> Vec<f64> {
        let of_step = |step: &&'a Step| -> Vec<f64> {
            let sampled = Self { steps: vec![step] }.series(part);
            if step.sample_is_complete() || sampled.is_empty() {
                return sampled;
            }
            let tokens = step.summary.mean_lengths.asked_output.unwrap_or(1.0);
            let micros = |window: &Window| match part {
                Part::Prefill => window.ttft.mean().or(window.e2e.mean()),
                Part::Decode => Some(window.tpot.mean()? * tokens),
            };
            step.windows.iter().filter_map(micros).map(|micros| micros / 1e3).collect()
        };
        self.steps.iter().flat_map(of_step).collect()
    }

    /// The shape that the rounds have in common. Noise only adds time, so the least at each place is the truest.
    pub fn pooled(rounds: &[Self], part: Part) -> Option<Climb> {
        const PASSING_LOAD: f64 = 1.2;
        let series: Vec<Vec<f64>> = rounds.iter().map(|round| round.series(part)).collect();
        let at = |place: usize| {
            let times = || series.iter().filter_map(move |series| series.get(place).copied());
            least(times()).filter(|_| times().count() > usize::from(series.len() > 3))
        };
        let mut times: Vec<f64> = (0..).map_while(at).collect();
        // Slots only fill, so a time far above a later one met a passing load in every round.
        let (mut later, limit) = (f64::MAX, PASSING_LOAD + 3.0 * Self::scatter(rounds, part));
        for time in times.iter_mut().rev() {
            *time = if *time / limit > later { later } else { *time };
            later = later.min(*time);
        }
        Climb::fit(&times)
    }

    /// How much one request differs from the next by chance, as a share. Trends and jumps hardly touch it.
    pub fn scatter(rounds: &[Self], part: Part) -> f64 {
        let series: Vec<Vec<f64>> = rounds.iter().map(|round| round.series(part)).collect();
        let differences = series
            .iter()
            .flat_map(|times| times.windows(3))
            .map(|w| (w[0] * w[2] / (w[1] * w[1])).ln().abs());
        // The median of a second difference is this many standard deviations.
        median(differences.filter(|difference| difference.is_finite()))
            .map_or(0.0, |difference| difference / 1.65)
            .max(0.005)
    }

    /// The first time after the round's last pause.
    pub fn after_idling(&self, part: Part) -> Option<f64> {
        let paused = self.steps.iter().skip(1).rfind(|step| step.plan.pause.0 > 0)?;
        finished(paused).find_map(|record| part.ms(record))
    }

    pub fn prompt_tokens(&self) -> u32 {
        self.records().find_map(prompt_tokens).unwrap_or(0)
    }

    /// `TTFT rose from 110 ms to 220 ms`.
    pub fn rise(&self, part: Part, from_ms: f64, to_ms: f64) -> String {
        let first = self.records().next();
        let (name, parts) = match part {
            Part::Prefill if first.is_some_and(|record| !record.streamed) => ("E2E", 1),
            Part::Prefill => ("TTFT", 1),
            Part::Decode => ("TPOT", first.map_or(1, |record| record.asked_output_tokens.max(1))),
        };
        let [from, to] = [from_ms, to_ms].map(|ms| milliseconds(ms / f64::from(parts)));
        format!("{name} rose from {from} to {to}")
    }
}

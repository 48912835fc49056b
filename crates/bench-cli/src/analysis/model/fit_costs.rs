//! Fits the costs to rounds whose work is known.

use super::placement::Placement;
use super::regression::{Coefficients, Observation, Unknown, cauchy_loss};
use super::timeline::SEVERAL_TOKENS;
use crate::analysis::stats::{median, quantile};
use crate::data::costs::{Costs, Term, Work};

/// Every server has these. The others must earn their place.
const USUAL_TERMS: [Term; 5] = [Term::Step, Term::PromptToken, Term::Request, Term::KvToken, Term::RoundTrip];
/// A server has these as soon as its load has such work.
const TERMS_OF_A_LOAD: [Term; 3] = [Term::MediaPrompt, Term::GrammarRequest, Term::LoadedToken];
const FURTHER_TERMS: [Term; 8] = [
    Term::AttendedPair,
    Term::Prompt,
    Term::PromptStep,
    Term::MixedStep,
    Term::PromptTokensSquared,
    Term::SentToken,
    Term::RootOfBatch,
    Term::KvSaturation,
];
/// Decoding rounds are added up to so many chunks of a stream, since the jitter at a span's two ends stays the same.
const SPAN_CHUNKS: f64 = 12.0;
/// A span ends after so many rounds even within a prompt, or a server that always prefills would give just one.
const MOST_PREFILL_ROUNDS: usize = 12;
/// More add time and no precision.
const MOST_SPANS: usize = 1500;
/// A span's error grows with its length, from that of a span this long.
const JITTER_MS: f64 = 40.0;
/// No span is trusted to better than this share, since neighbours share their errors.
const LEAST_NOISE: f64 = 0.005;
/// Further terms are judged as if spans erred by at least this share, which no user would notice.
const LEAST_ERROR: f64 = 0.03;
/// A further term has to lower the loss by this much, and by this share of it: far beyond chance.
const CLEAR_GAIN: (f64, f64) = (6.0, 0.04);
/// It also has to move three spans by this share. Less is not worth the risk of extending it wrongly.
const NOTICEABLE_CHANGE: f64 = 0.04;
/// A cost counts as shown if its standard error is under this share of it.
const SHOWN_ERROR: f64 = 0.2;
/// Reading a token's keys and values takes about this share of computing it, for models of every size.
pub const KV_SHARE_OF_PREFILL: f64 = 4e-4;

/// Rounds in a row, as one observation.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub work: Work,
    pub ms: f64,
}

pub fn spans(placements: &[Placement], bend: Option<f64>) -> Vec<Span> {
    let mut spans = Vec::new();
    for placement in placements {
        let (prefills, chunk) = (&placement.prefills, placement.timeline.tokens_per_chunk);
        let (mut span, mut prefill_rounds, mut is_certain) = (Span::default(), 0, true);
        for round in placement.timeline.known.clone() {
            let (own, next) = (&prefills[round], prefills.get(round + 1));
            span = Span {
                work: span.work + placement.work(round, bend),
                ms: span.ms + placement.duration_ms(round),
            };
            prefill_rounds += usize::from(own.requests > 0.0);
            is_certain &= !own.is_uncertain;
            // Only where a chunk is a step can the time of a prompt be told from that of the steps around it.
            let is_sharp = chunk < SEVERAL_TOKENS;
            let ends = match next {
                _ if own.is_unfinished && (prefill_rounds < MOST_PREFILL_ROUNDS || !is_sharp) => false,
                None => true,
                Some(next) if next.woken_by.is_some() || own.woken_by.is_some() => true,
                Some(next) if is_sharp && (own.requests > 0.0 || next.requests > 0.0) => true,
                Some(_) => span.work[Term::Step] >= SPAN_CHUNKS * chunk.sqrt(),
            };
            if ends {
                spans.extend(is_certain.then_some(span));
                (span, prefill_rounds, is_certain) = (Span::default(), 0, true);
            }
        }
    }
    spans
}

/// Costs, with what is known of their errors.
#[derive(Clone, Debug)]
pub struct FittedCosts {
    pub costs: Costs,
    terms: Vec<Term>,
    estimate: Coefficients,
    /// Added to each draw.
    shift: Work,
}

impl FittedCosts {
    /// `estimate` may have further unknowns after those of `terms`.
    pub fn new(terms: &[Term], estimate: Coefficients, bend: Option<f64>) -> Self {
        Self {
            costs: costs_of(terms, &estimate.values, bend),
            terms: terms.to_vec(),
            estimate,
            shift: Work::default(),
        }
    }

    pub fn with_usual_terms(spans: &[Span]) -> Option<Self> {
        let is_there = |term: &Term| spans.iter().any(|span| span.work[*term] > 0.0);
        let terms: Vec<Term> =
            USUAL_TERMS.into_iter().chain(TERMS_OF_A_LOAD.into_iter().filter(is_there)).collect();
        Self::with_terms(spans, &terms, None)
    }

    /// Adds the terms that the run calls for, the most useful first.
    pub fn with_all_terms(placements: &[Placement]) -> Option<Self> {
        let mut straight = spans(placements, None);
        let mut best = Self::with_usual_terms(&straight)?;
        let rounds = || placements.iter().flat_map(|placement| &placement.timeline.rounds);
        let most_streams = rounds().map(|round| round.streams).fold(0.0, f64::max);
        // A bend needs batches well past it, or its slope is not known.
        let bends = (0..).map(|power| 2_f64.powi(power)).take_while(|bend| bend * 1.4 + 1.0 <= most_streams);
        let mut bent: Vec<(f64, Vec<Span>)> =
            bends.map(|bend| (bend, spans(placements, Some(bend)))).collect();
        loop {
            let with = |spans: &[Span], added: &[Term], bend| {
                let fit = Self::with_terms(spans, &[&best.terms[..], added].concat(), bend)?;
                Some((fit.gain_over(&best, spans, added.len())?, fit))
            };
            let new_terms = FURTHER_TERMS.iter().filter(|term| !best.terms.contains(term));
            let one_more = new_terms.filter_map(|term| with(&straight, &[*term], best.costs.bend));
            let with_bend = (bent.iter())
                .filter_map(|(bend, spans)| {
                    with(spans, &[Term::StepPastBend, Term::RequestPastBend], Some(*bend))
                })
                .filter(|(_, fit)| {
                    fit.costs.each[Term::Request] + fit.costs.each[Term::RequestPastBend] >= 0.0
                });
            let Some((_, better)) = one_more.chain(with_bend).max_by(|a, b| a.0.total_cmp(&b.0)) else {
                return Some(best);
            };
            if let Some(place) = bent.iter().position(|(bend, _)| Some(*bend) == better.costs.bend) {
                straight = bent.swap_remove(place).1;
                bent.clear();
            }
            best = better;
        }
    }

    fn with_terms(spans: &[Span], terms: &[Term], bend: Option<f64>) -> Option<Self> {
        let stride = spans.len().div_ceil(MOST_SPANS).max(1);
        // Requests to an idle engine are few, and the only witnesses of the round trip.
        let few_are_idle = spans.iter().filter(|span| span.work[Term::RoundTrip] > 0.0).count() < MOST_SPANS;
        let is_kept = |(place, span): &(usize, &Span)| {
            // Not every nth, which could fall in step with the requests.
            (place.wrapping_mul(2_654_435_761) >> 16).is_multiple_of(stride)
                || (few_are_idle && span.work[Term::RoundTrip] > 0.0)
        };
        let observation = |(_, span): (usize, &Span)| Observation {
            amounts: terms.iter().map(|term| span.work[*term]).collect(),
            value: span.ms,
            scale: span.ms + JITTER_MS,
        };
        let observations: Vec<Observation> =
            spans.iter().enumerate().filter(is_kept).map(observation).collect();
        let estimate = Coefficients::new(&observations, &unknowns(spans, terms), LEAST_NOISE)?;
        Some(Self::new(terms, estimate, bend))
    }

    /// For each added term; absent unless it is worth them.
    fn gain_over(&self, simpler: &Self, spans: &[Span], added_terms: usize) -> Option<f64> {
        let scale = |span: &Span| (span.ms + JITTER_MS) * (2.0 * self.estimate.noise).max(LEAST_ERROR);
        let loss = |fit: &Self| {
            spans
                .iter()
                .map(|span| cauchy_loss((span.ms - fit.costs.ms(&span.work)) / scale(span)))
                .sum::<f64>()
        };
        let before = loss(simpler);
        let gain = (before - loss(self)) / added_terms as f64;
        let moves = |span: &&Span| {
            (self.costs.ms(&span.work) - simpler.costs.ms(&span.work)).abs() > NOTICEABLE_CHANGE * span.ms
        };
        (gain > CLEAR_GAIN.0 && gain > CLEAR_GAIN.1 * before && spans.iter().filter(moves).count() >= 3)
            .then_some(gain)
    }

    /// For a round trip that is known better than the few requests to an idle engine show it.
    pub fn set_round_trip(&mut self, ms: f64) {
        self.shift_by(Work::of(&[(Term::RoundTrip, ms - self.costs.each[Term::RoundTrip])]));
    }

    /// The same, where those requests still took as long. The rounds cannot tell a long way with dear mixed steps
    /// from a short way with a cost for every step that has a prompt.
    pub fn shorten_round_trip(&mut self, ms: f64) {
        let each = self.costs.each;
        let moved = (each[Term::RoundTrip] - ms).min(each[Term::MixedStep]).max(0.0);
        self.shift_by(Work::of(&[(Term::PromptStep, moved), (Term::MixedStep, -moved)]));
        self.set_round_trip(ms);
    }

    fn shift_by(&mut self, change: Work) {
        self.shift += change;
        self.costs.each += change;
    }

    pub fn has(&self, term: Term) -> bool {
        self.terms.contains(&term)
    }

    /// Whether the measurements pin the term's cost down.
    pub fn shows(&self, term: Term) -> bool {
        let place = self.terms.iter().position(|own| *own == term);
        place.is_some_and(|place| {
            self.estimate.errors()[place] < SHOWN_ERROR * self.estimate.values[place].abs()
        })
    }

    pub fn draw(&self, rng: &mut impl rand::Rng) -> Costs {
        let mut costs = costs_of(&self.terms, &self.estimate.draw(rng), self.costs.bend);
        costs.each[Term::RequestPastBend] = costs.each[Term::RequestPastBend].max(-costs.each[Term::Request]);
        if !self.has(Term::LoadedToken) {
            costs.each[Term::LoadedToken] = self.costs.each[Term::LoadedToken] * rng.random_range(0.0..2.0);
        }
        costs.each += self.shift;
        for shifted in [Term::RoundTrip, Term::MixedStep] {
            costs.each[shifted] = costs.each[shifted].max(0.0);
        }
        costs
    }
}

fn costs_of(terms: &[Term], values: &[f64], bend: Option<f64>) -> Costs {
    Costs { each: Work::of(&terms.iter().copied().zip(values.iter().copied()).collect::<Vec<_>>()), bend }
}

/// The priors are wide, and follow from the server's own speed. They matter where a run shows too little.
fn unknowns(spans: &[Span], terms: &[Term]) -> Vec<Unknown> {
    let decoding =
        spans.iter().filter(|span| span.work[Term::PromptToken] == 0.0 && span.work[Term::Step] > 0.0);
    let step = quantile(decoding.map(|span| span.ms / span.work[Term::Step]), 0.1).unwrap_or(0.0);
    let beyond_steps = |span: &Span| (span.ms - step * span.work[Term::Step]).max(0.0);
    let prefilling = spans.iter().filter(|span| span.work[Term::PromptToken] > 0.0);
    let prefill =
        median(prefilling.map(|span| beyond_steps(span) / span.work[Term::PromptToken])).unwrap_or(0.0);
    let idle_ttft = median(spans.iter().filter(|span| span.work[Term::RoundTrip] > 0.0).map(|span| span.ms));
    let unknown = |term: &Term| Unknown {
        prior: match term {
            // A token is at least as much arithmetic when it is decoded as when it is prefilled.
            Term::Request => Some((prefill.min(step / 4.0), 2.0 * prefill + step / 50.0 + 1e-6)),
            Term::KvToken => Some((
                prefill.min(step / 4.0) * KV_SHARE_OF_PREFILL,
                (3.0 * prefill + step / 100.0 + 1e-6) * KV_SHARE_OF_PREFILL,
            )),
            Term::RoundTrip => Some((0.0, idle_ttft.unwrap_or(step) / 2.0 + 1e-3)),
            _ => None,
        },
        may_be_negative: *term == Term::RequestPastBend,
    };
    terms.iter().map(unknown).collect()
}

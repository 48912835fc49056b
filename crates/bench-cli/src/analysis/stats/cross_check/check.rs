//! Takes a step's records before any figure does, and its server's metrics once they are summed up.

use std::collections::BTreeMap;

use super::cache::{CacheCheck, Counters, HitRate};
use super::counts::CountCheck;
use super::disagreement::{Disagreement, Subject};
use super::metrics::{self, Load};
use super::sent::{Sent, could_hit, counted_prompt};
use crate::analysis::stats::server::{ServerAccumulator, ServerFigure, ServerSummary};
use crate::data::defect::DefectKind;
use crate::data::plan::{Plan, StepPlan};
use crate::data::record::Record;
use crate::data::timeline::ServerSample;
use crate::data::units::SECOND;

#[derive(Debug, Default)]
pub struct CrossCheck {
    counts: CountCheck,
    cache: CacheCheck,
    sent: Sent,
    of_requests: BTreeMap<Subject, Disagreement>,
    /// The requests with a disagreement that bars a pass.
    pub implausible: u64,
    /// The user takes the replies' counts as they are.
    allows_miscounts: bool,
    is_partial: bool,
}

/// What stands once the witnesses have been heard.
pub struct Checked {
    pub disagreements: Vec<Disagreement>,
    pub hit_rate: Option<HitRate>,
    /// Whether the replies' counts of cached tokens may be given.
    pub cached_counts_stand: bool,
    /// Whether a successful reply without such a count was a miss.
    pub missing_means_zero: bool,
    pub server: Option<ServerSummary>,
    /// What has been left out of `server`.
    struck: Vec<ServerFigure>,
}

/// Rules and the model look at single records and readings, and must see what the figures saw.
impl Checked {
    pub fn amend_reading(&self, sample: &mut ServerSample) {
        self.struck.iter().for_each(|figure| figure.strike_from(sample));
    }

    pub fn amend_record(&self, record: &mut Record) {
        let miss = (self.missing_means_zero && record.is_ok()).then_some(0);
        record.cached_tokens = record.cached_tokens.filter(|_| self.cached_counts_stand).or(miss);
    }
}

impl CrossCheck {
    /// `step` is the part of it that `plan` holds.
    pub fn new(plan: &Plan, step: &StepPlan) -> Self {
        let (workload, counts) =
            (&step.workload, CountCheck::new(plan.targets.get(step.target), &step.workload));
        Self {
            cache: CacheCheck::new(
                workload.any(|own| own.dataset.is_some() || own.corpus.is_some())
                    || counts.prompt_is_replaced,
            ),
            counts,
            sent: Sent::new(step),
            allows_miscounts: DefectKind::ImplausibleCounts.is_among(&plan.gate.allow),
            is_partial: plan.partial_shards().is_some(),
            ..Self::default()
        }
    }

    /// Strikes out of `record` the counts that cannot be right.
    pub fn admit(&mut self, record: &mut Record, plan: &StepPlan) {
        let mut bars_a_pass = false;
        for found in self.counts.disagreements(record) {
            bars_a_pass |= found.bars_a_pass;
            if !self.allows_miscounts {
                self.strike(record, found.about);
            }
            let count_again = |known: &mut Disagreement| *known.requests.get_or_insert(0) += 1;
            self.of_requests.entry(found.about).and_modify(count_again).or_insert(found);
        }
        self.implausible += u64::from(bars_a_pass);
        let could_hit = counted_prompt(record).and(could_hit(record, plan, self.counts.calibration.overhead));
        self.cache.add(record, could_hit);
        self.sent.add(record, could_hit);
    }

    fn strike(&mut self, record: &mut Record, subject: Subject) {
        if subject == Subject::OutputTokens {
            (record.output_tokens, record.reasoning_tokens, record.textless_tokens) = (None, None, None);
            return record.chunk_tokens.clear();
        }
        record.input_tokens.take_if(|_| subject == Subject::InputTokens);
        self.cache.replies_are_void |= record.cached_tokens.take().is_some();
    }

    /// `active_s` is the time from the first request's start to the last one's end.
    pub fn conclude(
        &self,
        server: &ServerAccumulator,
        peak_in_flight: u64,
        active_s: Option<f64>,
    ) -> Checked {
        let mean_streams = active_s.map_or(0.0, |seconds| self.sent.streaming_us / SECOND as f64 / seconds);
        let load = Load { sent: &self.sent, peak_in_flight, mean_streams, is_partial: self.is_partial };
        let summary = server.summary();
        let mut doubts =
            summary.map(|summary| metrics::doubts(&summary, &server.kept, &load)).unwrap_or_default();
        if !self.cache.replies_suffice() {
            doubts.extend(summary.and_then(|summary| metrics::counts_other_prompts(&summary, &load)));
        }
        let mut struck: Vec<ServerFigure> =
            doubts.iter().flat_map(|(_, figures)| *figures).copied().collect();
        let counters = summary.filter(|_| !struck.contains(&ServerFigure::Hits)).and_then(|summary| {
            Some(Counters { rate: summary.prefix_hit_rate?.min(1.0), prompt_tokens: summary.prompt_tokens })
        });
        let mut disagreements: Vec<Disagreement> = self.of_requests.values().cloned().collect();
        disagreements.extend(doubts.into_iter().map(|(disagreement, _)| disagreement));
        let hit_rate = self.cache.hit_rate(counters, &self.sent);
        let cached_counts_stand = hit_rate.is_ok() && !self.cache.replies_are_void;
        if let Err(disagreement) = &hit_rate {
            disagreements.push(disagreement.clone());
            struck.push(ServerFigure::Hits);
        }
        Checked {
            disagreements,
            hit_rate: hit_rate.ok().flatten(),
            cached_counts_stand,
            missing_means_zero: cached_counts_stand && self.cache.replies.missing_means_zero(),
            server: summary.filter(|summary| !summary.counters_fell).map(|summary| summary.without(&struck)),
            struck,
        }
    }
}

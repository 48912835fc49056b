//! Turns a step's events into its figures. A live run, `report`, `compare`, `gate` and `merge` all use this.

use std::sync::Arc;

use super::classes::Classes;
use super::client::ClientAccumulator;
use super::cross_check::{Checked, CrossCheck};
use super::gpu::GpuAccumulator;
use super::histogram::Histogram;
use super::latencies::{Distribution, rounded_ms};
use super::over_time::Stretches;
use super::overlap::Overlap;
use super::reorder::{Lanes, ReorderBuffer};
use super::sample::Sampler;
use super::server::ServerAccumulator;
use super::shortfall::ShortfallAccumulator;
use super::slo::{Measured, SloAccumulator};
use super::steady::SteadyAccumulator;
use super::step::{Curve, Step, cut_at};
use super::summary::StepSummary;
use super::tally::{Groups, Tally, per_second};
use super::totals::Totals;
use super::unfinished::Longest;
use super::windows::Windows;
use super::work::WorkAccumulator;
use crate::data::deployment::MOST_WORKERS;
use crate::data::event::{Entry, Event, Observer};
use crate::data::exit::Result;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::{Pattern, Plan, StepPlan};
use crate::data::record::{Outcome, Phase, Record};
use crate::data::timeline::StepEnd;
use crate::data::units::{Micros, SECOND};

#[derive(Debug, Default)]
pub struct StepAccumulator {
    index: usize,
    plan: StepPlan,
    /// How many processes record the step.
    senders: usize,
    /// The further percentiles that SLOs and the gate's limits name.
    unusual: Vec<Figure>,
    in_flight: u64,
    missing: u64,
    ends: Vec<StepEnd>,
    server: ServerAccumulator,
    gpu: GpuAccumulator,
    health_checks: Vec<(Micros, Micros)>,

    // These take requests as they come.
    tally: Tally,
    totals: Totals,
    cross_check: CrossCheck,
    shortfall: ShortfallAccumulator,
    windows: Windows,
    slos: SloAccumulator,
    by_class: Classes,
    by_turn: Groups<u32>,
    by_model: Groups<String>,
    by_replica: Groups<String>,
    by_shard: Groups<u32>,
    work: WorkAccumulator,
    stretches: Stretches,

    // These take them from the buffer, in the order of their ends.
    buffer: ReorderBuffer,
    lanes: Lanes,
    steady: SteadyAccumulator,
    client: ClientAccumulator,
    sampler: Sampler,
}

impl Observer for StepAccumulator {
    fn observe(&mut self, entries: &[Entry], _: Micros) -> Result<()> {
        entries.iter().for_each(|entry| self.add(entry.event.clone()));
        Ok(())
    }
}

impl StepAccumulator {
    /// For step `index`, which `plan` must list.
    pub fn new(plan: &Plan, index: usize) -> Self {
        let own = plan.share_of(&plan.steps[index]);
        // An SLO is about the whole load.
        let slos = if plan.partial_shards().is_some() { &[][..] } else { &plan.slos };
        let is_unusual = |figure: &Figure| matches!(figure, Figure::Latency(_, statistic) if !Statistic::USUAL.contains(statistic));
        Self {
            index,
            senders: plan.senders(),
            gpu: GpuAccumulator::new(plan.partial_shards().is_some()),
            unusual: plan
                .gate
                .limits(own.mode)
                .into_iter()
                .map(|(figure, _)| figure)
                .chain(slos.iter().map(|slo| slo.figure))
                .filter(is_unusual)
                .collect(),
            cross_check: CrossCheck::new(plan, &own),
            shortfall: ShortfallAccumulator::new(&own, plan.targets.get(own.target)),
            slos: SloAccumulator::new(slos, own.mode),
            by_class: Classes::new(slos, own.mode, Histogram::FULL_PRECISION),
            steady: SteadyAccumulator::new(&own),
            stretches: Stretches::new(&own, slos),
            sampler: Sampler::new(&own),
            plan: own,
            ..Self::default()
        }
    }

    /// Whether the measured part has begun to leave records.
    pub fn has_begun(&self) -> bool {
        self.tally.requests.sent > 0 || !self.ends.is_empty()
    }

    pub fn add(&mut self, event: Event) {
        match event {
            Event::Sent { phase: Phase::Measured, .. } => self.in_flight += 1,
            Event::Request(record) if record.phase == Phase::Measured => self.add_request(*record),
            Event::Client(sample) => self.client.add_sample(&sample),
            Event::Server(sample) => self.server.add(&sample),
            Event::HealthCheck { from_us, at_us } => self.health_checks.push((from_us, at_us)),
            Event::End(end) => self.ends.push(end),
            Event::Gpu(sample) => self.gpu.add(&sample),
            Event::Missing { requests, .. } => self.missing = self.missing.saturating_add(requests),
            Event::Sent { .. } | Event::Request(_) | Event::Planned { .. } | Event::Unknown => {}
        }
    }

    fn add_request(&mut self, mut record: Record) {
        // No figure needs them, and they would crowd the sample.
        (record.text, record.response_id) = (None, None);
        record.request_id = record.request_id.filter(|_| record.flaw.is_some());
        self.in_flight = self.in_flight.saturating_sub(1);
        self.cross_check.admit(&mut record, &self.plan);
        self.by_class.add(&record);
        self.by_turn.add(record.turn, &record, &self.tally);
        self.by_model.add(record.model.clone().unwrap_or_default(), &record, &self.tally);
        let name = record.served_by().filter(|name| self.by_replica.has_room_for(name, MOST_WORKERS));
        self.by_replica.add(name.unwrap_or_default(), &record, &self.tally);
        self.by_shard.add(record.shard.unwrap_or_default(), &record, &self.tally);
        self.tally.add(&record);
        self.totals.add(&record, &self.plan);
        self.shortfall.add(&record, &self.plan);
        self.windows.add(&record);
        self.slos.add(&record);
        self.work.add(&record, &self.plan);
        self.stretches.add(&record);
        self.buffer.push(record);
        while let Some(record) = self.buffer.pop_settled() {
            self.add_in_order(record);
        }
    }

    fn add_in_order(&mut self, record: Record) {
        self.lanes.add(&record);
        self.steady.add(&record);
        self.client.add_request(&record);
        self.sampler.offer(record);
    }

    /// The figures of a step that is still running.
    pub fn so_far(&self) -> StepSummary {
        StepSummary { in_flight: Some(self.in_flight), ..self.summary() }
    }

    pub fn finish(mut self) -> Step {
        // A non-streaming request that was cut off did work that cannot be counted.
        let unseen = self
            .buffer
            .held()
            .filter(|record| record.outcome == Outcome::CutOff && !record.streamed && !record.cancelled);
        let last_start = self.totals.starts.max().unwrap_or(0.0) as Micros;
        self.steady.close_at(
            unseen.map(|record| record.start_us).min().or(cut_at(&self.ends)).unwrap_or(last_start),
        );
        while let Some(record) = self.buffer.pop() {
            self.add_in_order(record);
        }
        let (summary, checked) = (self.summary(), self.checked(self.lanes.peak()));
        self.server.kept.iter_mut().for_each(|sample| checked.amend_reading(sample));
        self.sampler.records_mut().for_each(|record| checked.amend_record(record));
        Step {
            summary,
            curves: Arc::new(Metric::ALL.map(|metric| Curve::of(self.tally.latencies.get(metric)))),
            lengths: self.tally.lengths,
            shortfall: self.shortfall.sums,
            finishing_s: self.seconds_until(self.totals.last_finished.map(|at| at as f64)),
            last_output_us: self.totals.last_outputs.max().map(|at| at as Micros),
            active_users: self.steady.active_users(),
            shares_prefixes: self.totals.shares_prefixes,
            plan: self.plan,
            sample: self.sampler.finish(),
            windows: self.windows.finish().into(),
            gpu_samples: self.gpu.kept.into(),
            server_samples: self.server.kept.into(),
            health_checks: self.health_checks.into(),
            ends: self.ends,
        }
    }

    fn checked(&self, peak_in_flight: u64) -> Checked {
        self.cross_check.conclude(&self.server, peak_in_flight, self.seconds_until(self.totals.ends.max()))
    }

    /// From the first start; absent unless that is above zero.
    fn seconds_until(&self, at_us: Option<f64>) -> Option<f64> {
        Some((at_us? - self.totals.starts.min()?) / SECOND as f64).filter(|seconds| *seconds > 0.0)
    }

    fn longest(&self) -> Option<Longest> {
        let Self { tally, totals, .. } = self;
        // A script hangs up on purpose, and where nothing finished there is nothing to compare with.
        let finished = totals
            .service_e2e
            .moments
            .max()
            .filter(|_| !matches!(self.plan.load.pattern, Pattern::Script { .. }));
        finished.map(|request| Longest {
            first_output: totals.service_ttft.moments.max().unwrap_or(0.0),
            gap: tally
                .latencies
                .get(Metric::Itl)
                .moments
                .max()
                .unwrap_or(0.0)
                .max(tally.latencies.longest_tail),
            request: tally
                .latencies
                .unfinished
                .iter()
                .filter_map(|request| request.served_for)
                .fold(request, f64::max),
            input_tokens: tally.lengths.asked_input.max(),
            output_tokens: tally.lengths.asked_output.max().unwrap_or(0.0),
        })
    }

    fn summary(&self) -> StepSummary {
        let Self { plan, tally, totals, ends, .. } = self;
        let requests = tally.requests;
        let complete = self.missing == 0
            && ends.len() >= self.senders.max(1)
            && ends.iter().all(|end| !end.interrupted && end.stopped.is_none());
        let unsent = ends.iter().fold(0_u64, |sum, end| sum.saturating_add(end.unsent));
        // To the deadline, or else to the last output.
        let duration_s = self.seconds_until(cut_at(ends).map(|at| at as f64).or(totals.last_outputs.max()));
        let in_flight_s = totals.time_in_flight.total().unwrap_or(0) as f64 / SECOND as f64;
        let mut lanes = self.lanes.clone();
        self.buffer.held().for_each(|record| lanes.add(record));
        let checked = self.checked(lanes.peak());
        let is_settled = self.buffer.held().next().is_none();
        let client = self.client.summary(plan, is_settled.then_some(&tally.latencies), &self.unusual);
        let longest = self.longest();
        let (stuck, unfinished) = tally.latencies.split_unfinished(longest.as_ref());
        let measured = Measured {
            tally,
            longest: longest.as_ref(),
            stuck: &stuck,
            unfinished: &unfinished,
            client: &client,
            unsent,
            duration_s,
            has_ended: !ends.is_empty(),
        };
        let by_class = self.by_class.summary(&measured, &self.unusual);
        let unusual_ms = |figure: &Figure| match *figure {
            Figure::Latency(metric, statistic) => {
                Some((*figure, rounded_ms(tally.latencies.value(metric, statistic)?)))
            }
            _ => None,
        };
        StepSummary {
            step: self.index,
            label: plan.label.clone(),
            concurrency: plan.load.pattern.concurrency(),
            rate_per_s: plan.load.pattern.rate_per_s(),
            mode: plan.mode,
            repeat: plan.repeat,
            complete,
            stopped: ends.iter().find_map(|end| end.stopped.clone()),
            defects: Vec::new(),
            requests,
            stuck_requests: stuck.len() as u64,
            longest_stuck_ms: rounded_ms(stuck.iter().map(|request| request.silence).fold(0.0, f64::max)),
            in_flight: None,
            missing_requests: self.missing,
            unsent,
            reused_rows: totals.reused_rows,
            errors: totals.errors.iter().map(|(kind, errors)| (kind.clone(), errors.count)).collect(),
            error_samples: totals
                .errors
                .iter()
                .map(|(kind, errors)| (kind.clone(), errors.first.1.clone()))
                .collect(),
            input_tokens: totals.input_tokens.total().filter(|_| tally.counts_every_input()),
            output_tokens: tally.output_total(),
            reasoning_tokens: totals.reasoning_tokens.total(),
            textless_tokens: totals.textless_tokens.total(),
            without_answer: totals.without_answer,
            flawed_answers: totals.flawed_answers.clone(),
            implausible_counts: self.cross_check.implausible,
            disagreements: checked.disagreements.clone(),
            cached_tokens: totals.cached_tokens.total().filter(|_| checked.cached_counts_stand),
            cache_hit_rate: checked.hit_rate.map(|hits| hits.rate),
            cache_hit_source: checked.hit_rate.map(|hits| hits.source),
            unplanned_hit_share: checked.hit_rate.and_then(|hits| hits.unplanned_share),
            input_token_source: totals.input_source.get(),
            output_token_source: totals.output_source.get(),
            mean_lengths: tally.lengths.means(),
            duration_s,
            requests_per_s: per_second(Some(requests.ok).filter(|ok| *ok > 0), duration_s),
            output_tokens_per_s: per_second(tally.output_total(), duration_s),
            sent_per_s: per_second(requests.sent.checked_sub(1), self.seconds_until(totals.starts.max())),
            backoff_s: totals.backoff_s,
            peak_in_flight: lanes.peak(),
            mean_in_flight: self.seconds_until(totals.ends.max()).map(|active_s| in_flight_s / active_s),
            latencies: tally.latencies.summary(),
            unusual_percentiles: self.unusual.iter().filter_map(unusual_ms).collect(),
            tpot_estimated: totals.tpot_estimated,
            first_byte_ms: Distribution::of(&totals.first_byte),

            queued_ms: Distribution::of(&totals.queued),
            service_ttft_ms: Distribution::of(&totals.service_ttft),
            service_e2e_ms: Distribution::of(&totals.service_e2e),
            steady: (tally.latencies.get(Metric::E2e).get(Statistic::P50))
                .and_then(|typical| self.steady.summary(typical)),
            connections: totals.connections,
            server: checked.server,
            energy: self.gpu.summary(totals.starts.min(), duration_s, tally.output_total()),
            slo: self.slos.summary_with(&measured, &by_class),
            by_class,
            over_time: self.stretches.summary(&client, !ends.is_empty()),
            work: self.work.summary(tally, &checked, duration_s),
            client,
            by_turn: self.by_turn.summary(duration_s),
            by_model: self.by_model.summary(duration_s),
            by_replica: self.by_replica.summary_of_named(duration_s),
            by_shard: self.by_shard.summary(duration_s),
            overlap: Overlap::of(plan, &totals.senders, ends, self.steady.longest_conversation),
        }
    }
}

#[cfg(test)]
impl Step {
    /// A step that ran to its end with these records.
    pub fn of(plan: &Plan, index: usize, mut records: Vec<Record>) -> Self {
        let mut accumulator = StepAccumulator::new(plan, index);
        records.sort_by_key(|record| record.end_us);
        records.into_iter().for_each(|record| accumulator.add(Event::Request(Box::new(record))));
        accumulator.add(Event::End(StepEnd::default()));
        accumulator.finish()
    }
}

//! A step's figures and the state of its SLOs for each `--window`, and when the SLOs broke and came back.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::classes::Classes;
use super::client::ClientSummary;
use super::latencies::Latencies;
use super::slo::{Measured, SloAccumulator, SloSummary};
use super::tally::{MeanLengths, Requests, Tally};
use crate::data::defect::Defect;
use crate::data::metric::Figure;
use crate::data::model::Autoscaling;
use crate::data::plan::StepPlan;
use crate::data::record::Record;
use crate::data::slo::Slo;
use crate::data::units::{Micros, to_seconds};
use crate::data::verdict::Verdict;

/// Each takes about 50 kB. Beyond this, neighbours merge.
const MOST_STRETCHES: u64 = 1024;
/// Percentiles to within half a percent.
const SIGNIFICANT_FIGURES: u8 = 2;

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct OverTime {
    /// With `--window` or a shape, the figures of each stretch of the step.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<WindowSummary>,
    /// The times in which the windows missed the SLOs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub slo_breaches: Vec<Breach>,
}

/// The counts, latencies and SLOs are of the requests that were due in it, whenever they ended.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct WindowSummary {
    /// Its start, in seconds into the step.
    pub from_s: f64,
    /// Its end.
    pub to_s: f64,
    /// How the requests that were due in it ended.
    pub requests: Requests,
    /// The rate at which they were due.
    pub sent_per_s: f64,
    /// The requests that the server finished in it, a second.
    pub requests_per_s: f64,
    /// The tokens that the server delivered in it, a second.
    pub output_tokens_per_s: Option<f64>,
    /// The requests that were due by its end and had not ended.
    pub backlog: u64,
    /// Under `--autoscale`, the most that were serving in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<usize>,
    /// Under `--autoscale`, the fewest that would meet its SLOs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas_needed: Option<usize>,
    /// The mean lengths of its requests.
    pub mean_lengths: MeanLengths,
    #[serde(flatten)]
    pub latencies: Latencies,
    /// The verdicts on its SLOs.
    pub slo: Option<SloSummary>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Breach {
    /// When the SLOs broke, in seconds into the step.
    pub from_s: f64,
    /// When they came back. Null if they never did.
    pub to_s: Option<f64>,
}

#[derive(Debug)]
struct Sums {
    due: Tally,
    slos: SloAccumulator,
    classes: Classes,
    ended: u64,
    succeeded: u64,
    output_tokens: f64,
}

/// The order of the requests plays no part.
#[derive(Debug, Default)]
pub struct Stretches {
    width: Micros,
    /// These two have seen no request.
    slos: SloAccumulator,
    classes: Classes,
    sums: BTreeMap<u64, Sums>,
    last_end: Micros,
    counts_tokens: bool,
    lacks_counts: bool,
}

impl OverTime {
    pub fn add_replicas(&mut self, fleet: &Autoscaling) {
        let place = |second: f64| (second / to_seconds(fleet.window.0.max(1))).round() as usize;
        // The last answers may come after the last window of the load.
        self.windows.retain(|window| place(window.from_s) < fleet.serving.len() || window.requests.sent > 0);
        for window in &mut self.windows {
            let first = place(window.from_s).min(fleet.serving.len().saturating_sub(1));
            let count = place(window.to_s).saturating_sub(place(window.from_s)).max(1);
            window.replicas = fleet.serving.iter().skip(first).take(count).copied().max();
            window.replicas_needed =
                fleet.needed.iter().skip(place(window.from_s)).take(count).copied().max().flatten();
        }
    }

    pub(super) fn limit_by(&mut self, defect: &Defect) {
        self.windows.iter_mut().flat_map(|window| &mut window.slo).for_each(|slo| slo.limit_by(defect));
        self.slo_breaches = breaches(&self.windows);
    }
}

impl WindowSummary {
    pub fn breaks_slos(&self) -> bool {
        self.slo.as_ref().is_some_and(|slo| slo.verdict == Verdict::Fail)
    }

    /// A window is often too short to prove a percentile, so it is enough that none is over its limit.
    pub fn meets_slos(&self) -> bool {
        self.requests.ok > 0
            && self.slo.as_ref().is_some_and(|slo| slo.checks.iter().all(|check| check.looks_met))
    }
}

impl Stretches {
    pub fn new(plan: &StepPlan, slos: &[Slo]) -> Self {
        // A floor on throughput would break whenever the load is low.
        let slos: Vec<Slo> = slos
            .iter()
            .filter(|slo| !matches!(slo.figure, Figure::Throughput | Figure::Requests))
            .cloned()
            .collect();
        Self {
            width: plan.load.window.map_or(0, |window| window.0),
            slos: SloAccumulator::new(&slos, plan.mode),
            classes: Classes::new(&slos, plan.mode, SIGNIFICANT_FIGURES),
            ..Self::default()
        }
    }

    pub fn add(&mut self, record: &Record) {
        let Some(due) = record.offset_us.filter(|_| self.width > 0) else { return };
        let offset = |at: Micros| due.saturating_add(at.min(record.end_us).saturating_sub(record.planned_us));
        // What a deadline ends belongs to the window before it.
        let end = offset(record.end_us).saturating_sub(1).max(due);
        self.last_end = self.last_end.max(end);
        while self.last_end / self.width >= MOST_STRETCHES {
            self.merge_neighbours();
        }
        let sums = self.at(due);
        sums.due.add(record);
        sums.slos.add(record);
        sums.classes.add(record);
        let sums = self.at(end);
        sums.ended += u64::from(record.is_ok() || record.is_failed() || record.cancelled);
        sums.succeeded += u64::from(record.is_ok());
        self.lacks_counts |= record.lacks_output_count();
        let Some(tokens) = record.output_tokens.filter(|_| !record.is_failed()) else { return };
        self.counts_tokens = true;
        for at in &record.chunks_us {
            self.at(offset(*at).min(end)).output_tokens += f64::from(tokens) / record.chunks_us.len() as f64;
        }
    }

    fn empty(slos: &SloAccumulator, classes: &Classes) -> Sums {
        Sums {
            due: Tally::with_figures(SIGNIFICANT_FIGURES),
            slos: slos.clone(),
            classes: classes.clone(),
            ended: 0,
            succeeded: 0,
            output_tokens: 0.0,
        }
    }

    fn at(&mut self, offset: Micros) -> &mut Sums {
        self.sums.entry(offset / self.width).or_insert_with(|| Self::empty(&self.slos, &self.classes))
    }

    fn merge_neighbours(&mut self) {
        let narrow = self.width;
        self.width *= 2;
        for (place, other) in std::mem::take(&mut self.sums) {
            let sums = self.at(place * narrow);
            sums.due.merge(&other.due);
            sums.slos.merge(&other.slos);
            sums.classes.merge(&other.classes);
            sums.ended += other.ended;
            sums.succeeded += other.succeeded;
            sums.output_tokens += other.output_tokens;
        }
    }

    pub fn summary(&self, client: &ClientSummary, has_ended: bool) -> OverTime {
        let Some((last, _)) = self.sums.last_key_value() else { return OverTime::default() };
        let (empty, mut backlog) = (Self::empty(&self.slos, &self.classes), 0);
        let stretch = |place: u64| {
            let Sums { due, slos, classes, ended, succeeded, output_tokens } =
                self.sums.get(&place).unwrap_or(&empty);
            let from = place * self.width;
            let to = from + self.width.min((self.last_end - from).saturating_add(1));
            let seconds = to_seconds(to - from);
            backlog = backlog + due.requests.sent - ended;
            let measured = Measured {
                tally: due,
                longest: None,
                stuck: &[],
                unfinished: &due.latencies.unfinished,
                client,
                unsent: 0,
                duration_s: Some(seconds),
                has_ended,
            };
            WindowSummary {
                from_s: to_seconds(from),
                to_s: to_seconds(to),
                requests: due.requests,
                sent_per_s: due.requests.sent as f64 / seconds,
                requests_per_s: *succeeded as f64 / seconds,
                output_tokens_per_s: (self.counts_tokens && !self.lacks_counts)
                    .then(|| output_tokens / seconds),
                backlog,
                replicas: None,
                replicas_needed: None,
                mean_lengths: due.lengths.means(),
                latencies: due.latencies.summary(),
                slo: slos
                    .summary_with(&measured, &classes.summary(&measured, &[]))
                    .filter(|_| due.requests.sent > 0),
            }
        };
        let windows: Vec<WindowSummary> = (0..=*last).map(stretch).collect();
        OverTime { slo_breaches: breaches(&windows), windows }
    }
}

fn breaches(windows: &[WindowSummary]) -> Vec<Breach> {
    let mut breaches: Vec<Breach> = Vec::new();
    for window in windows {
        match breaches.last_mut().filter(|breach| breach.to_s.is_none()) {
            Some(open) => open.to_s = window.meets_slos().then_some(window.from_s),
            None => {
                breaches.extend(window.breaks_slos().then_some(Breach { from_s: window.from_s, to_s: None }))
            }
        }
    }
    breaches
}

//! The figures and the SLOs of each traffic class.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::latencies::rounded_ms;
use super::slo::{Measured, SloAccumulator, SloSummary};
use super::tally::{Group, Tally, per_second};
use crate::data::class::{ClassName, MOST_CLASSES};
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::Mode;
use crate::data::record::Record;
use crate::data::slo::Slo;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct ClassSummary {
    #[serde(flatten)]
    pub group: Group,
    /// The class's successful requests a second.
    pub requests_per_s: Option<f64>,
    /// The share of its replies that kept to their tools or schema.
    pub valid_share: Option<f64>,
    /// The verdicts on its own SLOs.
    pub slo: Option<SloSummary>,
    /// The further percentiles that SLOs and the gate's limits name, in milliseconds.
    #[serde(skip)]
    unusual_percentiles: Vec<(Figure, f64)>,
}

impl ClassSummary {
    pub fn latency_ms(&self, metric: Metric, statistic: Statistic) -> Option<f64> {
        let unusual =
            self.unusual_percentiles.iter().find(|(figure, _)| *figure == Figure::Latency(metric, statistic));
        self.group.latencies.get(metric)?.get(statistic).or(unusual.map(|(_, ms)| *ms))
    }

    /// A latency is in milliseconds.
    pub fn value(&self, figure: Figure) -> Option<f64> {
        match figure {
            Figure::Latency(metric, statistic) => self.latency_ms(metric, statistic),
            Figure::Throughput => self.group.output_tokens_per_s,
            Figure::Requests => self.requests_per_s,
            Figure::Errors => self.group.requests.share(self.group.requests.failed),
            Figure::Valid => self.valid_share,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Classes {
    significant_figures: u8,
    /// A class with an SLO is here before any request of it, so that its absence cannot pass.
    sums: BTreeMap<ClassName, (Tally, SloAccumulator)>,
}

impl Classes {
    pub fn new(slos: &[Slo], mode: Mode, significant_figures: u8) -> Self {
        let of_class = |name: &ClassName| {
            let own = slos.iter().filter(|slo| slo.class.as_ref() == Some(name));
            let own: Vec<Slo> = own.cloned().collect();
            (name.clone(), (Tally::with_figures(significant_figures), SloAccumulator::new(&own, mode)))
        };
        Self {
            significant_figures,
            sums: slos.iter().filter_map(|slo| slo.class.as_ref()).map(of_class).collect(),
        }
    }

    fn of(&mut self, name: &ClassName) -> Option<&mut (Tally, SloAccumulator)> {
        if !self.sums.contains_key(name) && self.sums.len() < MOST_CLASSES {
            self.sums.insert(
                name.clone(),
                (Tally::with_figures(self.significant_figures), SloAccumulator::default()),
            );
        }
        self.sums.get_mut(name)
    }

    pub fn add(&mut self, record: &Record) {
        if let Some((tally, slos)) = record.class.as_ref().and_then(|name| self.of(name)) {
            tally.add(record);
            slos.add(record);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (name, (other_tally, other_slos)) in &other.sums {
            if let Some((tally, slos)) = self.of(name) {
                tally.merge(other_tally);
                slos.merge(other_slos);
            }
        }
    }

    /// `whole` is of all classes together.
    pub fn summary(&self, whole: &Measured, unusual: &[Figure]) -> Vec<ClassSummary> {
        let of_class = |(name, (tally, slos)): (&ClassName, &(Tally, SloAccumulator))| {
            let (stuck, unfinished) = tally.latencies.split_unfinished(whole.longest);
            // What was never sent has no class yet.
            let share = whole.tally.requests.share(tally.requests.sent).unwrap_or(1.0);
            let unsent = (whole.unsent as f64 * share).ceil() as u64;
            let percentile = |figure: &Figure| match *figure {
                Figure::Latency(metric, statistic) => {
                    Some((*figure, rounded_ms(tally.latencies.value(metric, statistic)?)))
                }
                _ => None,
            };
            ClassSummary {
                group: tally.group(name.to_string(), whole.duration_s),
                requests_per_s: per_second(Some(tally.requests.ok), whole.duration_s),
                valid_share: tally.valid.mean(),
                slo: slos.summary(&Measured {
                    tally,
                    stuck: &stuck,
                    unfinished: &unfinished,
                    unsent,
                    ..*whole
                }),
                unusual_percentiles: unusual.iter().filter_map(percentile).collect(),
            }
        };
        self.sums.iter().map(of_class).collect()
    }
}

impl SloAccumulator {
    /// The summary of all requests, in which each class's SLOs are checked as in `by_class`.
    pub fn summary_with(&self, whole: &Measured, by_class: &[ClassSummary]) -> Option<SloSummary> {
        let of_classes = by_class.iter().flat_map(|class| &class.slo).flat_map(|slo| &slo.checks);
        let mut summary = self.summary(whole)?;
        for check in &mut summary.checks {
            of_classes.clone().find(|own| own.slo == check.slo).inspect(|own| check.clone_from(own));
        }
        summary.verdict = summary.checks.iter().map(|check| check.verdict).max()?;
        Some(summary)
    }
}

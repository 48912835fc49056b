//! Each traffic class's latencies against the load.

use itertools::Itertools;

use super::chart::{Axis, Chart, Mark, PALETTE, Scale, Series, Shape};
use super::group::Group;
use crate::analysis::stats::mean;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::slo::Slo;
use crate::report::words::figure_name;

/// One for each latency that a class has an SLO on, or else for TTFT p90.
pub fn charts(groups: &[Group], slos: &[Slo]) -> Vec<Chart> {
    let own = || slos.iter().filter(|slo| slo.class.is_some() && matches!(slo.figure, Figure::Latency(..)));
    let usual = own().next().is_none().then_some(Figure::Latency(Metric::Ttft, Statistic::Percentile(90.0)));
    let by_load =
        groups.iter().sorted_by(|a, b| a.point.offered().total_cmp(&b.point.offered())).collect_vec();
    let is_in_users = groups.iter().all(|group| group.point.plan.load.pattern.concurrency().is_some());
    let chart = |figure: Figure| {
        let names = groups.iter().flat_map(|group| group.point.plan.workload.class_names()).unique();
        let series = names.zip(PALETTE).map(|(name, colour)| {
            let value = |group: &Group| {
                mean(group.steps().filter_map(|step| step.summary.class(name)?.value(figure)))
            };
            let marks =
                by_load.iter().filter_map(|group| Some(Mark::at(group.point.offered(), value(group)?)));
            Series::new(&**name, colour, Shape::Curve, marks)
        });
        let limit = |slo: &Slo| match figure {
            Figure::Latency(metric, _) if slo.figure == figure => {
                Some((slo.to_string(), slo.limit_ms(metric)?))
            }
            _ => None,
        };
        Chart {
            title: format!("{} by class", figure_name(figure)),
            x: Axis::new(if is_in_users { "users" } else { "sessions a second" }, Scale::FromZero),
            y: Axis::new("ms", Scale::Wide),
            series: series.collect(),
            rules: own().filter_map(limit).collect(),
            ..Chart::default()
        }
    };
    own().map(|slo| slo.figure).chain(usual).unique_by(ToString::to_string).map(chart).collect()
}

//! TTFT and the hit rate against each setting that `predict --set` has swept.

use itertools::Itertools;

use super::chart::{Axis, Chart, Mark, PALETTE, Scale, Series, Shape};
use crate::analysis::what_if::Candidate;
use crate::data::metric::{Metric, Statistic};
use crate::report::what_if::swept_keys;

pub fn charts(ranked: &[Candidate]) -> Vec<Chart> {
    let keys = swept_keys(ranked);
    let chart =
        |key: &str, (name, unit, scale): (&str, &str, Scale), figure: &dyn Fn(&Candidate) -> Option<f64>| {
            let others = |own: &Candidate| {
                let others = own
                    .predicted
                    .settings
                    .iter()
                    .filter(|(other, _)| *other != key && keys.contains(&other.as_str()));
                others.map(|(key, value)| format!("{key}={value}")).join(" ")
            };
            // The best come first, and so keep their colours where there are more lines than those.
            let series = ranked.iter().map(others).unique().zip(PALETTE).map(|(line, colour)| {
                let on_line = ranked.iter().filter(|own| others(own) == line);
                let marks = on_line.filter_map(|own| {
                    Some(Mark::at(own.predicted.settings.get(key)?.parse().ok()?, figure(own)?))
                });
                Series::new(&line, colour, Shape::Curve, marks.sorted_by(|a, b| a.x.total_cmp(&b.x)))
            });
            Chart {
                title: format!("{name} against {key}"),
                x: Axis::new(key, if key == "speed" { Scale::FromZero } else { Scale::Count }),
                y: Axis::new(unit, scale),
                series: series.collect(),
                ..Chart::default()
            }
        };
    let of_key = |key: &&str| {
        let hits = |own: &Candidate| {
            own.step.summary.cache_hit_rate.filter(|_| own.step.shares_prefixes).map(|share| share * 100.0)
        };
        [
            chart(key, ("Capacity", "load", Scale::FromZero), &|own| own.capacity),
            chart(key, ("TTFT p90", "ms", Scale::Wide), &|own| {
                own.step.summary.latency_ms(Metric::Ttft, Statistic::Percentile(90.0))
            }),
            chart(key, ("Hit rate", "% of prompt tokens", Scale::FromZero), &hits),
            chart(key, ("Mean TPOT", "ms", Scale::Wide), &|own| {
                own.step.summary.latency_ms(Metric::Tpot, Statistic::Mean)
            }),
        ]
    };
    keys.iter().flat_map(of_key).collect()
}

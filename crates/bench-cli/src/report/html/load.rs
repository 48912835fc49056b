//! Charts of steps: latency against throughput, and streaming against non-streaming.

use itertools::Itertools;

use super::chart::{ALARM, Axis, Chart, GOOD, Mark, NEUTRAL, PALETTE, Scale, Series, Shape};
use super::group::{Group, spaced};
use crate::analysis::penalty;
use crate::analysis::run::Run;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::slo::Slo;
use crate::data::text::{figure, milliseconds};
use crate::data::verdict::Verdict;
use crate::report::answer::value;

const MOST_LOADS: usize = 100;

/// The groups that differ only in load, each from its lowest.
struct Curves<'a> {
    curves: Vec<Vec<&'a Group<'a>>>,
    /// Tokens a second, or else requests.
    throughput: Figure,
    /// The runs are searches, whose charts are in the unit of their answer.
    capacity_unit: Option<&'static str>,
}

pub fn curves(groups: &[Group], slos: &[Slo]) -> Vec<Chart> {
    let mut curves: Vec<Vec<&Group>> = Vec::new();
    for group in groups {
        match curves.iter_mut().find(|curve| curve[0].curve == group.curve) {
            Some(curve) => curve.push(group),
            None => curves.push(vec![group]),
        }
    }
    curves.truncate(PALETTE.len());
    curves.iter_mut().for_each(|curve| curve.sort_by(|a, b| a.point.offered().total_cmp(&b.point.offered())));
    let unit = |group: &Group| {
        let (_, load) = (group.run.header.capacity.as_ref()?, &group.point.plan.load.pattern);
        load.concurrency().map(|_| "users").or(load.rate_per_s().map(|_| "arrivals a second"))
    };
    let capacity_unit = groups.iter().map(unit).all_equal_value().ok().flatten();
    let mut answered = groups.iter().flat_map(Group::steps).filter(|step| step.summary.requests.ok > 0);
    let in_tokens = answered.all(|step| step.summary.output_tokens_per_s.is_some());
    let curves = Curves {
        curves,
        capacity_unit,
        throughput: if in_tokens { Figure::Throughput } else { Figure::Requests },
    };
    let has_slo = |metric: &Metric| slos.iter().any(|slo| slo.limit_ms(*metric).is_some());
    let usual = [Metric::Ttft, Metric::Tpot, Metric::E2e].into_iter().filter(|metric| !has_slo(metric));
    let metrics = Metric::EVERY.into_iter().filter(has_slo).chain(usual);
    let mut charts: Vec<Chart> = metrics.map(|metric| curves.against_throughput(metric, slos)).collect();
    if capacity_unit.is_none() {
        charts.insert(1, curves.user_against_all());
    }
    charts
}

fn latency(group: &Group, metric: Metric, statistic: Statistic) -> Option<f64> {
    value(&group.point, Figure::Latency(metric, statistic))
}

/// From no load up to the run's capacity.
fn within_capacity(group: &Group) -> Option<[Mark; 2]> {
    let found = group.run.header.capacity.as_ref()?;
    Some([0.0, found.rate_per_s.or(found.concurrency.map(f64::from))?].map(|load| Mark::at(load, 0.0)))
}

impl<'a> Curves<'a> {
    fn groups(&self) -> impl Iterator<Item = &'a Group<'a>> + '_ {
        self.curves.iter().flat_map(|curve| spaced(curve, MOST_LOADS).copied())
    }

    /// The load with the most throughput for its latency, if a higher load shows that the curve bends there.
    fn knee(&self, curve: &[&'a Group<'a>]) -> Option<&'a Group<'a>> {
        let power = |group: &Group| {
            Some(value(&group.point, self.throughput)? / latency(group, Metric::E2e, Statistic::P50)?)
        };
        let powers: Vec<(&Group, f64)> =
            curve.iter().filter_map(|group| Some((*group, power(group)?))).collect();
        let (place, (best, _)) = powers.iter().enumerate().max_by(|a, b| a.1.1.total_cmp(&b.1.1))?;
        (powers.len() > 2 && place + 1 < powers.len()).then_some(best)
    }

    /// Each load in the colour of its verdict, and the capacity or else the knee. Gives the caption too.
    fn annotations(
        &self,
        mark: impl Fn(&Group) -> Option<Mark>,
        verdict: impl Fn(&Group) -> Option<Verdict>,
    ) -> (Vec<Series>, String) {
        let judged = [("meets the SLO", GOOD, Verdict::Pass), ("misses it", ALARM, Verdict::Fail)];
        let mut series = Vec::from(judged.map(|(name, colour, wanted)| {
            Series::new(
                name,
                colour,
                Shape::Verdicts,
                self.groups().filter(|group| verdict(group) == Some(wanted)).filter_map(&mark),
            )
        }));
        if self.capacity_unit.is_some() {
            for (curve, colour) in self.curves.iter().zip(PALETTE) {
                let name = format!("{} within the capacity", curve[0].curve);
                let band = within_capacity(curve[0]).into_iter().flatten();
                series.insert(0, Series::new(name.trim(), colour, Shape::Band, band));
            }
            return (
                series,
                "Each dot is a step. A short one can meet an SLO that a long one would miss.".into(),
            );
        }
        let ringed: Vec<&Group> = self.curves.iter().filter_map(|curve| self.knee(curve)).collect();
        series.push(Series::new(
            "knee",
            NEUTRAL,
            Shape::Rings,
            ringed.iter().filter_map(|group| mark(group)),
        ));
        let loads = ringed
            .iter()
            .filter(|group| mark(group).is_some())
            .map(|group| group.name.as_str())
            .collect::<Vec<_>>()
            .join("; ");
        let caption = match &*loads {
            "" => String::new(),
            _ => format!(" Past the knee, latency grows faster than throughput: {loads}."),
        };
        (series, format!("Each dot is one load.{caption}"))
    }

    fn against_throughput(&self, metric: Metric, slos: &[Slo]) -> Chart {
        let name = metric.name().to_uppercase();
        let unit = if self.throughput == Figure::Throughput { "output tok/s" } else { "req/s" };
        let unit = self.capacity_unit.unwrap_or(unit);
        let mark = |group: &Group, statistic| {
            let x =
                self.capacity_unit.map(|_| group.point.offered()).or(value(&group.point, self.throughput))?;
            let y = latency(group, metric, statistic)?;
            let tip = format!(
                "{}\n{} {unit}, {name} {}",
                group.point.plan.load.pattern,
                figure(x),
                milliseconds(y)
            );
            Some(Mark::with_tip(x, y, tip))
        };
        let own = slos.iter().find_map(|slo| match slo.figure {
            Figure::Latency(own, statistic) if own == metric => Some(statistic),
            _ => None,
        });
        let lead = own.unwrap_or(Statistic::P50);
        let other = if lead == Statistic::P50 { Statistic::P99 } else { Statistic::P50 };
        // With more curves, a second line for each would hide the first.
        let lines: &[_] = match (self.capacity_unit, self.curves.len()) {
            // A search's steps lie so close that their draws differ more than their loads, and would give a zigzag.
            (Some(_), _) => &[(lead, Shape::Dots)],
            (None, ..=2) => &[(lead, Shape::Curve), (other, Shape::DashedCurve)],
            (None, _) => &[(lead, Shape::Curve)],
        };
        let mut series = Vec::new();
        for (curve, colour) in self.curves.iter().zip(PALETTE) {
            for (statistic, shape) in lines {
                let marks = spaced(curve, MOST_LOADS).filter_map(|group| mark(group, *statistic));
                // A search's dots mostly lie under those of their verdicts, so the axis names their statistic.
                let name = self.capacity_unit.map_or(statistic.to_string(), |_| String::new());
                series.push(Series::new(format!("{} {name}", curve[0].curve).trim(), colour, *shape, marks));
            }
        }
        let verdict = |group: &Group| {
            let checks = group.steps().flat_map(|step| &step.summary.slo).flat_map(|slo| &slo.checks);
            checks
                .filter(|check| {
                    check.slo.figure == Figure::Latency(metric, lead) || check.slo.class.is_some()
                })
                .map(|check| check.verdict)
                .max()
        };
        let (annotations, caption) = self.annotations(|group| mark(group, lead), verdict);
        series.extend(annotations);
        Chart {
            title: format!("{name} against {}", self.capacity_unit.map_or("throughput", |_| "load")),
            caption,
            x: Axis::new(unit, Scale::FromZero),
            y: Axis::new(
                self.capacity_unit.map_or(format!("{name}, ms"), |_| format!("{name} {lead}, ms")),
                Scale::Wide,
            ),
            series,
            rules: slos
                .iter()
                .filter_map(|slo| Some((format!("SLO {slo}"), slo.limit_ms(metric)?)))
                .collect(),
        }
    }

    fn user_against_all(&self) -> Chart {
        let mark = |group: &Group| {
            let user = 1e3 / latency(group, Metric::Tpot, Statistic::P50)?;
            let all = value(&group.point, Figure::Throughput)?;
            let tip = format!(
                "{}\n{} tok/s per user, and a throughput of {}",
                group.point.plan.load.pattern,
                figure(user),
                figure(all)
            );
            Some(Mark::with_tip(user, all, tip))
        };
        let line = |(curve, colour): (&Vec<&Group>, _)| {
            Series::new(
                &curve[0].curve,
                colour,
                Shape::Curve,
                spaced(curve, MOST_LOADS).filter_map(|group| mark(group)),
            )
        };
        let (annotations, _) = self.annotations(mark, |group| group.point.slo_verdict());
        Chart {
            title: "Throughput against tokens a second per user".into(),
            caption: "Up and to the right is better. A user's speed is one over median TPOT, so it leaves out TTFT.".into(),
            x: Axis::new("tok/s per user", Scale::FromZero),
            y: Axis::new("throughput, tok/s", Scale::FromZero),
            series: self.curves.iter().zip(PALETTE).map(line).chain(annotations).collect(),
            ..Chart::default()
        }
    }
}

pub fn streaming(run: &Run) -> Chart {
    const MOST_ROWS: usize = 12;
    let mut penalties = penalty::streaming_penalties(run);
    let unit = penalties.first().map_or("", |penalty| penalty.unit);
    penalties.retain(|penalty| penalty.unit == unit);
    let (mut rows, mut streamed, mut non_streaming) = (Vec::new(), Vec::new(), Vec::new());
    for (penalty, row) in spaced(&penalties, MOST_ROWS).zip(0_u32..) {
        let title = run.steps[penalty.stream_steps[0]].plan.title();
        for (marks, value, offset) in
            [(&mut streamed, penalty.stream, -0.19), (&mut non_streaming, penalty.non_stream, 0.19)]
        {
            let tip =
                format!("{title}\n{} {unit}; streaming costs {:.1}%", figure(value), penalty.penalty * 100.0);
            let y = f64::from(row) + offset;
            marks.extend([Mark::at(0.0, y), Mark::with_tip(value, y, tip)]);
        }
        rows.push(title);
    }
    Chart {
        title: "Streaming against non-streaming".into(),
        caption: "The throughput of finished requests in each mode.".into(),
        x: Axis::new(unit, Scale::FromZero),
        y: Axis::new("", Scale::Rows(rows)),
        series: vec![
            Series::new("stream", PALETTE[0], Shape::Bars(0.36), streamed),
            Series::new("non-stream", PALETTE[1], Shape::Bars(0.36), non_streaming),
        ],
        rules: Vec::new(),
    }
}

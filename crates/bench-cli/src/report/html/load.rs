//! Charts of steps: latency against throughput, and streaming against non-streaming.

use super::chart::{Axis, Chart, Mark, NEUTRAL, PALETTE, Scale, Series, Shape};
use super::group::{Group, spaced};
use crate::analysis::penalty;
use crate::analysis::run::Run;
use crate::analysis::stats::{self, Distribution};
use crate::data::metric::Metric;
use crate::data::slo::Slo;
use crate::data::text::{figure, milliseconds};

const MOST_LOADS: usize = 100;

pub fn curves(groups: &[Group], slos: &[Slo]) -> Vec<Chart> {
    let mut curves: Vec<Vec<&Group>> = Vec::new();
    for group in groups {
        match curves.iter_mut().find(|curve| curve[0].curve == group.curve) {
            Some(curve) => curve.push(group),
            None => curves.push(vec![group]),
        }
    }
    curves.truncate(PALETTE.len());
    let offered = |group: &Group| {
        let pattern = &group.point.plan.load.pattern;
        pattern.concurrency().map(f64::from).or(pattern.rate_per_s()).unwrap_or(0.0)
    };
    curves.iter_mut().for_each(|curve| curve.sort_by(|a, b| offered(a).total_cmp(&offered(b))));
    let mut answered = groups.iter().flat_map(Group::steps).filter(|step| step.summary.requests.ok > 0);
    let in_tokens = answered.all(|step| step.summary.output_tokens_per_s.is_some());
    [Metric::Ttft, Metric::Tpot, Metric::E2e]
        .map(|metric| against_throughput(metric, &curves, slos, in_tokens))
        .into()
}

fn throughput(group: &Group, in_tokens: bool) -> Option<f64> {
    let summaries = group.steps().map(|step| &step.summary);
    stats::mean(
        summaries.filter_map(|step| if in_tokens { step.output_tokens_per_s } else { step.requests_per_s }),
    )
}

fn latency(group: &Group, metric: Metric, statistic: fn(Distribution) -> f64) -> Option<f64> {
    stats::mean(group.steps().filter_map(|step| step.summary.latencies.get(metric).map(statistic)))
}

/// The load with the most throughput for its latency, if a higher load shows that the curve bends there.
fn knee<'a>(curve: &[&'a Group<'a>], in_tokens: bool) -> Option<&'a Group<'a>> {
    let power = |group: &Group| {
        Some(throughput(group, in_tokens)? / latency(group, Metric::E2e, |spread| spread.p50)?)
    };
    let powers: Vec<(&Group, f64)> = curve.iter().filter_map(|group| Some((*group, power(group)?))).collect();
    let (place, (best, _)) = powers.iter().enumerate().max_by(|a, b| a.1.1.total_cmp(&b.1.1))?;
    (powers.len() > 2 && place + 1 < powers.len()).then_some(best)
}

fn against_throughput(metric: Metric, curves: &[Vec<&Group>], slos: &[Slo], in_tokens: bool) -> Chart {
    let (name, unit) = (metric.name().to_uppercase(), if in_tokens { "output tok/s" } else { "req/s" });
    let mark = |group: &Group, statistic| {
        let (x, y) = (throughput(group, in_tokens)?, latency(group, metric, statistic)?);
        Some(Mark::with_tip(
            x,
            y,
            format!("{}\n{} {unit}, {name} {}", group.point.plan.load.pattern, figure(x), milliseconds(y)),
        ))
    };
    let (mut series, mut knees) = (Vec::new(), Vec::new());
    for (curve, colour) in curves.iter().zip(PALETTE) {
        let median: fn(Distribution) -> f64 = |spread| spread.p50;
        for (statistic, value, shape) in
            [("p50", median, Shape::Curve), ("p99", |spread| spread.p99, Shape::DashedCurve)]
        {
            let marks = spaced(curve, MOST_LOADS).filter_map(|group| mark(group, value));
            series.push(Series::new(format!("{} {statistic}", curve[0].curve).trim(), colour, shape, marks));
        }
        if let Some((knee, mark)) = knee(curve, in_tokens).and_then(|knee| Some((knee, mark(knee, median)?)))
        {
            knees.push(knee.name.as_str());
            series.push(Series::new("knee", NEUTRAL, Shape::Rings, [mark]));
        }
    }
    let caption = if knees.is_empty() {
        "Each dot is one load. These loads show no knee.".to_owned()
    } else {
        format!(
            "Each dot is one load. Throughput over median E2E is highest at the knee: {}.",
            knees.join("; ")
        )
    };
    Chart {
        title: format!("{name} against throughput"),
        caption,
        x: Axis::new(unit, Scale::FromZero),
        y: Axis::new(format!("{name}, ms"), Scale::Wide),
        series,
        rules: slos.iter().filter_map(|slo| Some((format!("SLO {slo}"), slo.limit_ms(metric)?))).collect(),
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

//! Charts of single requests. Each draws a bounded number of marks, however long the run.

use super::chart::{ALARM, Axis, Chart, Mark, NEUTRAL, PALETTE, Scale, Series, Shape};
use super::group::{Group, spaced};
use crate::analysis::run::Run;
use crate::analysis::stats::{Histogram, Moments, Step, Window};
use crate::data::metric::{Metric, Statistic};
use crate::data::plan::Mode;
use crate::data::record::Record;
use crate::data::text::milliseconds;
use crate::data::timeline::ServerSample;
use crate::data::units::{Micros, to_ms, to_seconds};

const MOST_DOTS: usize = 1200;
const MOST_GROUPS: usize = PALETTE.len();

fn in_ms(metric: Metric, record: &Record) -> Option<f64> {
    match metric {
        Metric::Ttft => record.ttft().map(to_ms),
        Metric::Tpot => record.tpot().map(|micros| micros / 1e3),
        Metric::E2e => record.e2e().map(to_ms),
        Metric::FirstAnswer => record.first_answer().map(to_ms),
        Metric::Itl => None,
    }
}

fn latency_axis(metric: Metric) -> Axis {
    Axis::new(format!("{}, ms", metric.name().to_uppercase()), Scale::Wide)
}

/// Of every `stride` marks, the first and the highest, so that no spike is lost.
fn thinned(marks: impl Iterator<Item = Mark>, stride: usize) -> Vec<Mark> {
    let mut kept: Vec<Mark> = Vec::new();
    for (place, mark) in marks.enumerate() {
        match kept.last_mut() {
            Some(highest) if place % stride > 1 => {
                *highest = if mark.y > highest.y { mark } else { continue }
            }
            _ => kept.push(mark),
        }
    }
    kept
}

fn stride_for(count: usize, most: usize) -> usize {
    2 * count.div_ceil(most).max(1)
}

/// The stride for the groups' requests, and the words for it.
fn thinning(groups: &[Group]) -> (usize, String) {
    let requests = spaced(groups, MOST_GROUPS).flat_map(Group::steps).map(|step| step.sample.len()).sum();
    let stride = stride_for(requests, MOST_DOTS);
    let words = if stride > 2 {
        format!("Of every {stride} requests, the first and the slowest are drawn.")
    } else {
        "Each dot is a request.".to_owned()
    };
    (stride, words)
}

/// Whether a step has more requests than its sample holds.
fn is_long(groups: &[Group]) -> bool {
    groups.iter().flat_map(Group::steps).any(|step| !step.sample_is_complete())
}

/// The mean and the highest of a time in each window.
fn window_marks(group: &Group, times: impl Fn(&Window) -> Moments) -> impl Iterator<Item = Mark> {
    let origin = group.origin() as f64;
    let of_window = move |window: &Window| {
        let (times, at) = (times(window), (window.planned.mean()? - origin).max(0.0) / 1e6);
        Some([times.mean()?, times.max()?].map(|micros| Mark::at(at, micros / 1e3)))
    };
    group.steps().flat_map(|step| step.windows.iter()).filter_map(of_window).flatten()
}

/// Latencies and the server's own metrics, all on one time axis.
pub fn over_time(groups: &[Group]) -> Vec<Chart> {
    let seconds = |origin: Micros, at: Micros| to_seconds(at.saturating_sub(origin));
    let last = |step: &Step| {
        let ends =
            step.sample.iter().map(|record| record.end_us).chain(step.ends.iter().map(|end| end.at_us));
        ends.chain(step.windows.iter().filter_map(|window| Some(window.planned.max()? as Micros))).max()
    };
    let end = |group: &Group| Some(seconds(group.origin(), group.steps().filter_map(last).max()?));
    let time =
        Axis::new("time", Scale::Elapsed).spanning(0.0..groups.iter().filter_map(end).fold(0.0, f64::max));
    let windows = spaced(groups, MOST_GROUPS).flat_map(Group::steps).map(|step| 2 * step.windows.len()).sum();
    let is_long = is_long(groups);
    let (stride, caption) = if is_long {
        (
            stride_for(windows, MOST_DOTS),
            "Each window of time has a dot for its mean and one for its slowest request.".into(),
        )
    } else {
        thinning(groups)
    };
    let chart = |metric: Metric| {
        let mut series = Vec::new();
        for group in spaced(groups, MOST_GROUPS) {
            if is_long {
                let marks = window_marks(
                    group,
                    |window| if metric == Metric::E2e { window.e2e } else { window.ttft },
                );
                series.push(Series::new(&group.name, group.colour, Shape::Dots, thinned(marks, stride)));
                let failed = window_marks(group, |window| window.failures).filter(|_| metric == Metric::E2e);
                series.push(Series::new("failed", ALARM, Shape::Dots, thinned(failed, stride)));
                continue;
            }
            let origin = group.origin();
            let mark = |record: &Record, ms: f64| Mark::at(seconds(origin, record.planned_us), ms);
            let marks = group.records().filter_map(|record| Some(mark(record, in_ms(metric, record)?)));
            series.push(Series::new(&group.name, group.colour, Shape::Dots, thinned(marks, stride)));
            let failed = group.records().filter(|record| record.is_failed() && metric == Metric::E2e);
            let failed =
                failed.map(|record| mark(record, to_ms(record.end_us.saturating_sub(record.planned_us))));
            series.push(Series::new("failed", ALARM, Shape::Dots, thinned(failed, stride)));
        }
        let title = format!("{} over time", metric.name().to_uppercase());
        Chart {
            title,
            caption: caption.clone(),
            x: time.clone(),
            y: latency_axis(metric),
            series,
            rules: Vec::new(),
        }
    };
    let mut charts = vec![chart(Metric::Ttft), chart(Metric::E2e)];
    charts.extend(server_metrics(groups, &time));
    charts.extend(super::gpu::charts(groups, &time));
    charts
}

fn server_metrics(groups: &[Group], time: &Axis) -> [Chart; 3] {
    type Reading = (&'static str, fn(&ServerSample) -> Option<f64>);
    let mut runs: Vec<&Group> = Vec::new();
    for group in groups {
        runs.extend(Some(group).filter(|_| !runs.iter().any(|known| std::ptr::eq(known.run, group.run))));
    }
    fn samples(run: &Run) -> impl Iterator<Item = &ServerSample> {
        run.steps.iter().flat_map(|step| step.server_samples.iter())
    }
    let chart = |title: &str, y: Axis, readings: &[Reading]| {
        let lines = runs.iter().flat_map(|group| readings.iter().map(move |reading| (group, reading)));
        let series = lines.zip(PALETTE).map(|((group, (name, read)), colour)| {
            let (origin, end) = (group.origin(), plotters::prelude::Ranged::range(time).end);
            let marks = samples(group.run).filter_map(|sample| {
                Some(Mark::at(to_seconds(sample.at_us.saturating_sub(origin)).min(end), read(sample)?))
            });
            let mut marks = thinned(marks, stride_for(samples(group.run).count(), MOST_DOTS / 2));
            marks.dedup_by(|later, earlier| (later.x, later.y) == (earlier.x, earlier.y));
            let side = group.name.split(',').next().filter(|_| runs.len() > 1).unwrap_or_default();
            Series::new(format!("{side} {name}").trim(), colour, Shape::Line, marks)
        });
        let caption = "From the server's own metrics.".into();
        Chart {
            title: title.into(),
            caption,
            x: time.clone(),
            y,
            series: series.collect(),
            rules: Vec::new(),
        }
    };
    let mut preemptions = chart(
        "Preemptions",
        Axis::new("since the step began", Scale::Count),
        &[("preemptions", |at| at.preemptions)],
    );
    preemptions.series.retain(|series| series.marks.iter().any(|mark| mark.y > 0.0));
    [
        chart(
            "Requests in the server",
            Axis::new("requests", Scale::Count),
            &[("running", |at| at.running), ("queued", |at| at.queued)],
        ),
        chart(
            "The server's cache",
            Axis::new("%", Scale::FromZero).spanning(0.0..100.0),
            &[
                ("KV cache in use", |at| Some(at.kv_use? * 100.0)),
                ("prefix hit rate", |at| Some(at.prefix_hit_rate? * 100.0)),
            ],
        ),
        preemptions,
    ]
}

pub fn by_order(groups: &[Group]) -> Vec<Chart> {
    let (stride, mut caption) = thinning(groups);
    if is_long(groups) {
        caption += " A long step shows its first requests only.";
    }
    let chart = |metric: Metric| {
        let series = spaced(groups, MOST_GROUPS).map(|group| {
            let numbered = group.steps().flat_map(|step| step.sample.iter().zip(1_u32..));
            let marks =
                numbered.filter_map(|(record, number)| Some(Mark::at(number.into(), in_ms(metric, record)?)));
            Series::new(&group.name, group.colour, Shape::Dots, thinned(marks, stride))
        });
        Chart {
            title: format!("{} by request order", metric.name().to_uppercase()),
            caption: caption.clone(),
            x: Axis::new("request of the step", Scale::Count),
            y: latency_axis(metric),
            series: series.collect(),
            rules: Vec::new(),
        }
    };
    let first = chart(Metric::Ttft);
    vec![if first.is_empty() { chart(Metric::E2e) } else { first }, chart(Metric::Tpot)]
}

pub fn distributions(groups: &[Group]) -> Vec<Chart> {
    /// Finer than a pixel.
    const SIGNIFICANT_FIGURES: u8 = 3;
    let chart = |metric: Metric| {
        let curve = |group: &Group| {
            let mut pooled = Histogram::with_figures(SIGNIFICANT_FIGURES);
            group.steps().for_each(|step| step.curves[metric as usize].add_to(&mut pooled));
            let percents = (1..45).map(|half| 2 * half).chain(90..100).map(f64::from).chain([99.5, 100.0]);
            let marks = percents.filter_map(|percent| {
                Some(Mark::at(pooled.get(Statistic::Percentile(percent))? / 1e3, percent))
            });
            Series::new(&group.name, group.colour, Shape::Line, marks)
        };
        let series = spaced(groups, MOST_GROUPS).map(curve).collect();
        Chart {
            title: format!("{} distribution", metric.name().to_uppercase()),
            caption: "The share of samples at or below each time.".into(),
            x: latency_axis(metric),
            y: Axis::new("percentile", Scale::FromZero).spanning(0.0..100.0),
            series,
            rules: Vec::new(),
        }
    };
    [Metric::Ttft, Metric::Tpot, Metric::Itl, Metric::E2e].map(chart).into()
}

pub fn waterfalls(groups: &[Group]) -> Vec<Chart> {
    const MOST_CHARTS: usize = 4;
    // Streams show more, so whole replies are drawn only where there is nothing else.
    let (streamed, whole): (Vec<&Group>, Vec<&Group>) =
        groups.iter().partition(|group| group.point.plan.mode == Mode::Stream);
    let shown = if streamed.is_empty() { whole } else { streamed };
    spaced(&shown, MOST_CHARTS).filter_map(|group| waterfall(group)).collect()
}

fn waterfall(group: &Group) -> Option<Chart> {
    const ROWS: usize = 32;
    /// Chunks nearer than one such part of the axis would run together, and are drawn as one.
    const TICK_PARTS: u64 = 160;
    let step = group.steps().next()?;
    let waves = 2 * step.plan.load.pattern.concurrency().unwrap_or(0) as usize;
    let opening = &step.sample[..step.sample.len().min(waves.max(ROWS))];
    let shown = || spaced(opening, ROWS);
    let origin = opening.first()?.planned_us;
    let resolution = shown().map(|record| record.end_us.saturating_sub(origin)).max()? / TICK_PARTS;
    let [mut waits, mut firsts, mut failures, mut chunks] = [const { Vec::new() }; 4];
    for (record, row) in shown().zip(0_u32..) {
        let mark = |at: Micros| Mark::at(to_seconds(at.saturating_sub(origin)), row.into());
        let first = record.chunks_us.first().copied().unwrap_or(record.end_us);
        let ttft =
            record.ttft().map(|time| format!("TTFT {}, ", milliseconds(to_ms(time)))).unwrap_or_default();
        let e2e = record.e2e().map_or("-".into(), |time| milliseconds(to_ms(time)));
        let fault = record.error.as_ref().map(|fault| format!("\n{fault}")).unwrap_or_default();
        let tip =
            format!("request {}: {ttft}E2E {e2e}, {} chunks{fault}", record.index, record.chunks_us.len());
        let told = |at| Mark { tip: Some(tip.clone()), ..mark(at) };
        if record.start_us.saturating_sub(record.planned_us) > resolution / 4 {
            waits.extend([mark(record.planned_us), mark(record.start_us)]);
        }
        if record.is_failed() {
            failures.extend([told(record.start_us), told(record.end_us)]);
            continue;
        }
        firsts.extend([told(record.start_us), told(first)]);
        let mut next = 0;
        for at in record.chunks_us.iter().copied() {
            if at >= next {
                next = at.saturating_add(resolution.max(1));
                chunks.push(mark(at));
            }
        }
        chunks.extend(record.chunks_us.last().map(|at| told(*at)));
    }
    Some(Chart {
        title: format!("Requests at {}", group.name),
        caption: format!(
            "A row for each of {} of the step's first {} requests.",
            shown().count(),
            opening.len()
        ),
        x: Axis::new("time, s", Scale::FromZero),
        y: Axis::new("", Scale::Rows(vec![String::new(); shown().count()])),
        series: vec![
            Series::new("waiting to be sent", NEUTRAL, Shape::Bars(0.76), waits),
            Series::new("until the first output", PALETTE[1], Shape::Bars(0.76), firsts),
            Series::new("chunks", PALETTE[0], Shape::Ticks, chunks),
            Series::new("failed", ALARM, Shape::Bars(0.76), failures),
        ],
        rules: Vec::new(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_every_spike_and_small_runs_whole() {
        let marks = || (0..100).map(|x| Mark::at(x.into(), if x == 57 { 9.0 } else { 1.0 }));
        let thin = thinned(marks(), stride_for(100, 10));
        assert_eq!((thin.len(), thin.iter().filter(|mark| mark.y == 9.0).count()), (10, 1));
        assert_eq!(thinned(marks(), stride_for(100, 100)).len(), 100);
    }
}

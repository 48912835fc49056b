//! Charts of the GPUs' readings, on the time axis of the requests.

use itertools::Itertools;

use super::chart::{ALARM, Axis, Chart, Mark, PALETTE, Scale, Series, Shape};
use super::group::{Group, spaced};
use crate::data::gpu::GpuSample;
use crate::data::units::to_seconds;

const MOST_MARKS: usize = 600;

pub fn charts(groups: &[Group], time: &Axis) -> [Chart; 3] {
    let runs: Vec<&Group> = groups.iter().unique_by(|group| std::ptr::from_ref(group.run)).collect();
    let end = plotters::prelude::Ranged::range(time).end;
    let chart = |title: &str, unit: &str, read: fn(&GpuSample) -> Option<f64>| {
        let mut series = Vec::new();
        for (group, colour) in runs.iter().zip(PALETTE) {
            let samples: Vec<&GpuSample> =
                group.run.steps.iter().flat_map(|step| step.gpu_samples.iter()).collect();
            let mark = |sample: &&GpuSample| {
                Some(Mark::at(
                    to_seconds(sample.at_us.saturating_sub(group.origin())).min(end),
                    read(sample)?,
                ))
            };
            let name = group.name.split(',').next().filter(|_| runs.len() > 1).unwrap_or_default();
            let throttled = spaced(&samples, MOST_MARKS).filter(|sample| sample.throttled == Some(true));
            series.push(Series::new(
                name,
                colour,
                Shape::Line,
                spaced(&samples, MOST_MARKS).filter_map(mark),
            ));
            series.push(Series::new("throttled", ALARM, Shape::Dots, throttled.filter_map(mark)));
        }
        let (title, caption) = (title.into(), "Of all watched cards together.".into());
        Chart {
            title,
            caption,
            x: time.clone(),
            y: Axis::new(unit, Scale::FromZero),
            series,
            ..Chart::default()
        }
    };
    [
        chart("GPU power", "watts", |sample| sample.power_w),
        chart("GPU use", "% of the time", |sample| Some(sample.utilization? * 100.0)),
        chart("GPU memory", "GiB in use", |sample| Some(sample.memory_used_mib? / 1024.0)),
    ]
}

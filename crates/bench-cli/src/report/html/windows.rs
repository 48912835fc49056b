//! Charts of a step by `--window`: its load, and its latencies with the windows in which the SLOs were broken.

use super::chart::{ALARM, Axis, Chart, Mark, PALETTE, Scale, Series, Shape};
use super::group::Group;
use crate::analysis::stats::{Step, WindowSummary};
use crate::data::metric::Metric;
use crate::data::plan::Mode;
use crate::data::slo::Slo;
use crate::report::workloads::time_unit;

const MOST_STEPS: usize = 4;

pub fn charts(groups: &[Group]) -> Vec<Chart> {
    let steps = groups.iter().flat_map(|group| group.steps().map(move |step| (group, step)));
    let charts = |(group, step): (&Group, &Step)| {
        let slos = &group.run.plan().slos;
        let usual = if step.plan.mode == Mode::Stream { Metric::Ttft } else { Metric::E2e };
        let is_shown =
            |metric: &Metric| *metric == usual || slos.iter().any(|slo| slo.limit_ms(*metric).is_some());
        let latencies = Metric::EVERY.into_iter().filter(is_shown).map(|metric| latency(step, metric, slos));
        [replicas(step), load(step)].into_iter().chain(latencies).collect::<Vec<_>>()
    };
    steps
        .filter(|(_, step)| !step.summary.over_time.windows.is_empty())
        .take(MOST_STEPS)
        .flat_map(charts)
        .collect()
}

fn marks(step: &Step, of: impl Fn(&WindowSummary) -> Option<f64>) -> Vec<Mark> {
    step.summary
        .over_time
        .windows
        .iter()
        .filter_map(|window| Some(Mark::at(window.from_s / time_unit(step).0, of(window)?)))
        .collect()
}

fn time_axis(step: &Step) -> Axis {
    Axis::new(format!("{} from the start", time_unit(step).1), Scale::FromZero)
}

fn replicas(step: &Step) -> Chart {
    let line = |name: &str, colour, shape, of: fn(&WindowSummary) -> Option<usize>| {
        Series::new(name, colour, shape, marks(step, |window| Some(of(window)? as f64)))
    };
    let needed = step.summary.over_time.windows.iter().filter_map(|window| window.replicas_needed);
    Chart {
        title: "Replicas".into(),
        caption:
            "The most that the autoscaler has serving in each window, and the fewest that meet its SLOs."
                .into(),
        x: time_axis(step),
        y: Axis::new("replicas", Scale::Count),
        series: vec![
            line("autoscaled", PALETTE[0], Shape::Curve, |window| window.replicas),
            line("needed", PALETTE[1], Shape::DashedCurve, |window| window.replicas_needed),
            line("SLOs broken", ALARM, Shape::Rings, |window| {
                window.replicas.filter(|_| window.breaks_slos())
            }),
        ],
        rules: needed.max().map(|fixed| ("fixed fleet".into(), fixed as f64)).into_iter().collect(),
    }
}

fn load(step: &Step) -> Chart {
    Chart {
        title: format!("Step {}: requests by window", step.summary.step),
        caption: "Where more are sent than done, a backlog grows.".into(),
        x: time_axis(step),
        y: Axis::new("req/s", Scale::FromZero),
        series: vec![
            Series::new("sent", PALETTE[0], Shape::Line, marks(step, |window| Some(window.sent_per_s))),
            Series::new("done", PALETTE[1], Shape::Line, marks(step, |window| Some(window.requests_per_s))),
        ],
        rules: Vec::new(),
    }
}

fn latency(step: &Step, metric: Metric, slos: &[Slo]) -> Chart {
    let name = metric.name().to_uppercase();
    let statistic = crate::report::slos::tail(slos, metric);
    let tail = |window: &WindowSummary| window.latencies.get(metric)?.get(statistic);
    let mut series = vec![
        Series::new(
            "p50",
            PALETTE[0],
            Shape::Line,
            marks(step, |window| Some(window.latencies.get(metric)?.p50)),
        ),
        Series::new(statistic.to_string(), PALETTE[1], Shape::Line, marks(step, tail)),
        Series::new(
            "SLOs broken",
            ALARM,
            Shape::Rings,
            marks(step, |window| tail(window).filter(|_| window.breaks_slos())),
        ),
    ];
    series.retain(|series| !series.marks.is_empty());
    Chart {
        title: format!("Step {}: {name} by window", step.summary.step),
        caption: "Of the requests that were due in each window, however late they ended.".into(),
        x: time_axis(step),
        y: Axis::new(format!("{name}, ms"), Scale::Wide),
        series,
        rules: slos
            .iter()
            .filter(|slo| slo.class.is_none())
            .filter_map(|slo| Some((format!("SLO {slo}"), slo.limit_ms(metric)?)))
            .collect(),
    }
}

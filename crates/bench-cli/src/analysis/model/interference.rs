//! Which class hurts which: the same traffic is played without each in turn.

use super::agreement::replayed;
use super::excerpt::TrafficExcerpt;
use super::observed::Observed;
use super::play::{Detail, Served, play};
use super::replay::stretches_on;
use super::server::Server;
use crate::analysis::stats::{ClassSummary, StepSummary, samples_of, statistic_of};
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::model::Interference;
use crate::data::record::Record;

/// Each is played once more, and a reader wants few answers.
const MOST_CLASSES: usize = 8;
/// Any load slows any other. It is worth a sentence if the figure falls to this share without it.
const NOTABLE: f64 = 0.8;
/// Past this factor on a class's own figure, the model does not know how it is served, as under priorities.
const MOST_MISS: f64 = 1.4;

/// Of a predicted step.
pub fn interference_in(excerpt: &TrafficExcerpt, server: &Server, step: &StepSummary) -> Vec<Interference> {
    let played = |without: Option<&str>| {
        let (others, mut records) = (without.map(|class| excerpt.without(class)), Vec::new());
        let mut keep = |served: Served| {
            records.push(served.record);
            Ok(())
        };
        let played =
            play(server, others.as_ref().unwrap_or(excerpt).traffic(), Detail::FirstAndLast, &mut keep);
        played.map_or(Vec::new(), |_| records)
    };
    interference(step, f64::INFINITY, played)
}

/// Of a measured one, whose requests are `observed`.
pub(super) fn interference_among(
    observed: &[Observed],
    server: &Server,
    step: &StepSummary,
) -> Vec<Interference> {
    let played = |without: Option<&str>| {
        let mut stretches = stretches_on(server, observed);
        for stretch in &mut stretches {
            stretch.requests.retain(|request| without.is_none() || request.class.as_deref() != without);
        }
        let pairs =
            stretches.iter().flat_map(|stretch| replayed(server, stretch, false).unwrap_or_default().0);
        pairs.map(|(_, own)| own).collect()
    };
    interference(step, MOST_MISS, played)
}

fn interference(
    step: &StepSummary,
    most_miss: f64,
    played: impl Fn(Option<&str>) -> Vec<Record>,
) -> Vec<Interference> {
    let classes = &step.by_class;
    if !(2..=MOST_CLASSES).contains(&classes.len()) {
        return Vec::new();
    }
    let figures: Vec<(Metric, Statistic)> = classes.iter().map(figure_that_matters).collect();
    let values = |without: Option<&str>| -> Vec<Option<f64>> {
        let records = played(without);
        let value = |(class, &(metric, statistic)): (&ClassSummary, &(Metric, Statistic))| {
            let own = records.iter().filter(|record| record.class.as_deref() == Some(&class.group.name));
            Some(statistic_of(own.flat_map(|record| samples_of(record, metric)), statistic)? / 1e3)
        };
        classes.iter().zip(&figures).map(value).collect()
    };
    let (with_all, without) =
        (values(None), Vec::from_iter(classes.iter().map(|class| values(Some(&class.group.name)))));
    let of_class = |(place, class): (usize, &ClassSummary)| {
        let (metric, statistic) = figures[place];
        let (ms, own_ms) = (class.latency_ms(metric, statistic)?, with_all[place]?);
        let shares =
            without.iter().zip(classes).filter_map(|(values, other)| Some((values[place]? / own_ms, other)));
        let (share, other) = shares.min_by(|a, b| a.0.total_cmp(&b.0))?;
        (share < NOTABLE && (own_ms / ms).max(ms / own_ms) <= most_miss).then(|| Interference {
            class: class.group.name.as_str().into(),
            figure: Figure::Latency(metric, statistic),
            ms,
            without: other.group.name.as_str().into(),
            ms_without: (ms * share * 10.0).round() / 10.0,
        })
    };
    classes.iter().enumerate().filter_map(of_class).collect()
}

/// That of its tightest SLO, or else TTFT p90. Gaps are not played.
fn figure_that_matters(class: &ClassSummary) -> (Metric, Statistic) {
    let shares = class.slo.iter().flat_map(|slo| &slo.checks).filter_map(|check| match check.slo.figure {
        Figure::Latency(metric, statistic) if ![Metric::Itl, Metric::FirstAnswer].contains(&metric) => {
            Some(((metric, statistic), class.latency_ms(metric, statistic)? / check.slo.limit_ms(metric)?))
        }
        _ => None,
    });
    shares
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .map_or((Metric::Ttft, Statistic::Percentile(90.0)), |(figure, _)| figure)
}

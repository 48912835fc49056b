//! An observed run's figures over the clock's time.

use super::chart::{Axis, Chart, Mark, NEUTRAL, PALETTE, Scale, Series, Shape};
use crate::data::observed::{Incident, Window, spelled};
use crate::data::text::brief;
use crate::report::incident::near_the_stretch;

type Figure = fn(&Window) -> Option<f64>;

pub fn charts(incident: &Incident) -> Vec<Chart> {
    let (near, all) = (near_the_stretch(incident), &incident.steps[0].windows[..]);
    let ttft: Figure = |own| Some(own.figures.ttft_ms?.mean);
    let mut charts = vec![
        chart(incident, near, ["Mean TTFT", "ms"], ttft, |own| own.modelled_ttft_ms),
        chart(
            incident,
            near,
            ["Mean TPOT", "ms"],
            |own| Some(own.figures.tpot_ms?.mean),
            |own| own.modelled_tpot_ms,
        ),
        chart(
            incident,
            near,
            ["Requests", "requests a second"],
            |own| Some(own.figures.sent_per_s),
            |_| None,
        ),
        chart(incident, near, ["Mean prompt", "tokens"], |own| own.figures.input_tokens, |_| None),
        chart(incident, near, ["Mean answer", "tokens"], |own| own.figures.output_tokens, |_| None),
        chart(
            incident,
            near,
            ["Cache hit rate", "%"],
            |own| Some(100.0 * own.figures.cache_hit_rate?),
            |_| None,
        ),
    ];
    charts.extend(
        (all.len() > near.len() * 2)
            .then(|| chart(incident, all, ["Mean TTFT, the whole time", "ms"], ttft, |_| None)),
    );
    charts
}

fn chart(
    incident: &Incident,
    windows: &[Window],
    [title, unit]: [&str; 2],
    observed: Figure,
    modelled: Figure,
) -> Chart {
    let unix_s = |second: f64| incident.origin_unix_us as f64 / 1e6 + second;
    let marks = |of: Figure| {
        windows.iter().filter_map(move |window| {
            let (value, time) = (of(window)?, spelled(incident.interval_of(&window.figures).start, "%F %T"));
            let middle = unix_s(window.figures.from_s.midpoint(window.figures.to_s));
            Some(Mark::with_tip(middle, value, format!("{time}: {} {unit}", brief(value))))
        })
    };
    let ends = [windows.first().map(|own| own.figures.from_s), windows.last().map(|own| own.figures.to_s)]
        .map(|own| unix_s(own.unwrap_or(0.0)));
    let slow = incident
        .slow
        .iter()
        .flat_map(|slow| [slow.from_s, slow.to_s])
        .map(|second| Mark::at(unix_s(second), 0.0));
    let has_values = marks(observed).next().is_some();
    Chart {
        title: title.into(),
        x: Axis::new(format!("UTC, from {}", spelled((ends[0] * 1e6) as i64, "%F")), Scale::Clock)
            .spanning(ends[0]..ends[1]),
        y: Axis::new(unit, Scale::Wide),
        series: vec![
            Series::new("the slow stretch", PALETTE[1], Shape::Band, slow.filter(|_| has_values)),
            Series::new("this traffic on the server as it was before", NEUTRAL, Shape::Line, marks(modelled)),
            Series::new("observed", PALETTE[0], Shape::Line, marks(observed)),
        ],
        ..Chart::default()
    }
}

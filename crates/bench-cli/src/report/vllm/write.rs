//! Writes the result. Its lists hold every request, so each takes a pass of its own over the run's events.

use std::io::{self, Write};
use std::iter::Peekable;

use itertools::Itertools;
use serde_json::{Map, Value, json};

use super::figures::Figures;
use super::options::{Latency, Options};
use super::request::{Request, Timing};
use crate::analysis::run::Run;
use crate::analysis::stats::Step;
use crate::data::event::{Entry, Event};
use crate::data::exit::Result;
use crate::data::record::{Phase, Record};
use crate::data::text;
use crate::data::units::to_seconds;
use crate::report::grid::Grid;

/// A list's key, and its entry for one request. vLLM writes 0 for what a failed request lacks.
type List = (&'static str, fn(&Request) -> Value);

const LISTS: [List; 2] = [
    ("latencies", |request| seconds(request.latency(Latency::E2el))),
    ("queue_times", |request| seconds(request.latency(Latency::ClientQueue))),
];

const DETAILED_LISTS: [List; 6] = [
    ("input_lens", |request| json!(request.input_tokens())),
    ("output_lens", |request| json!(request.output_tokens())),
    ("start_times", |request| json!(to_seconds(request.record.start_us))),
    ("ttfts", |request| seconds(request.latency(Latency::Ttft))),
    ("itls", |request| request.gaps().map(to_seconds).collect()),
    ("errors", |request| json!(request.error())),
];

fn seconds(micros: Option<f64>) -> Value {
    json!(micros.unwrap_or(0.0) / 1e6)
}

/// `events` plays the run from its start each time that it is called.
pub fn write<Events: Iterator<Item = Result<Entry>>>(
    out: &mut dyn Write,
    run: &Run,
    options: &Options,
    events: impl Fn() -> Result<Events>,
) -> io::Result<()> {
    let pass = || events().map(Iterator::peekable).map_err(io::Error::other);
    let lists = LISTS.iter().chain(DETAILED_LISTS.iter().filter(|_| options.detailed));
    let mut for_figures = pass()?;
    let mut lists = lists.map(|list| Ok((list, pass()?))).collect::<io::Result<Vec<_>>>()?;
    for step in &run.steps {
        let mut figures = figures(run, step, options, &mut for_figures).map_err(io::Error::other)?;
        figures.retain(|key, _| lists.iter().all(|((list, _), _)| list != key));
        figures.extend(run.header.prediction.as_ref().map(|_| ("predicted".into(), true.into())));
        // The object is left open for the lists.
        let object = Value::Object(figures).to_string();
        out.write_all(object.strip_suffix('}').unwrap_or_default().as_bytes())?;
        let timing = Timing::new(step, options);
        for ((key, entry), events) in &mut lists {
            write!(out, ",\"{key}\":[")?;
            for (place, record) in records(step, events).enumerate() {
                let separator = if place == 0 { "" } else { "," };
                write!(out, "{separator}{}", entry(&timing.of(&record.map_err(io::Error::other)?)))?;
            }
            write!(out, "]")?;
        }
        writeln!(out, "}}")?;
    }
    Ok(())
}

/// The result of the run's first step, without its lists.
pub fn first_figures(
    run: &Run,
    options: &Options,
    events: impl Iterator<Item = Result<Entry>>,
) -> Result<Map<String, Value>> {
    run.steps.first().map_or(Ok(Map::new()), |step| figures(run, step, options, &mut events.peekable()))
}

/// The counts, latencies and goodput of `first_figures`, for a terminal.
pub fn summary(figures: &Map<String, Value>, options: &Options) -> String {
    let figure = |key: &str| figures.get(key).and_then(Value::as_f64).map_or("-".into(), text::figure);
    let percentiles = options.percentiles.iter().map(|percent| format!("p{percent}"));
    let columns: Vec<String> = ["mean".into(), "median".into()].into_iter().chain(percentiles).collect();
    let mut grid = Grid::new(&["ms"], &columns.iter().map(String::as_str).collect::<Vec<_>>());
    for name in options.latencies.iter().map(|latency| latency.name()) {
        grid.row(
            [name.to_owned()]
                .into_iter()
                .chain(columns.iter().map(|column| figure(&format!("{column}_{name}_ms")))),
        );
    }
    let goodput = match options.goodput[..] {
        [] => String::new(),
        _ => format!("\nRequest goodput: {} req/s\n", figure("request_goodput")),
    };
    let count = |key: &str| figures.get(key).and_then(Value::as_u64).unwrap_or(0);
    format!(
        "\nBy vLLM's definitions, {} requests were completed and {} failed, at {} output tokens a second.\n\
         Timed from the actual send:\n\n{}{goodput}",
        count("completed"),
        count("failed"),
        figure("output_throughput"),
        grid.render()
    )
}

fn figures(
    run: &Run,
    step: &Step,
    options: &Options,
    events: &mut Peekable<impl Iterator<Item = Result<Entry>>>,
) -> Result<Map<String, Value>> {
    let mut figures = Figures::new(run, step, options);
    for record in records(step, events) {
        figures.add(&record?);
    }
    Ok(figures.finish())
}

/// The step's measured requests: by planned start if its sample has them all, and else as they ended.
fn records<'a>(
    step: &'a Step,
    events: &'a mut Peekable<impl Iterator<Item = Result<Entry>>>,
) -> Box<dyn Iterator<Item = Result<Record>> + 'a> {
    if step.sample_is_complete() {
        return Box::new(step.sample.iter().cloned().map(Ok));
    }
    let index = step.summary.step;
    let so_far =
        events.peeking_take_while(move |entry| !entry.as_ref().is_ok_and(|entry| entry.step > index));
    Box::new(so_far.filter_map_ok(move |entry| match entry.event {
        Event::Request(record) if entry.step == index && record.phase == Phase::Measured => Some(*record),
        _ => None,
    }))
}

//! What streaming costs, wherever one load was measured in both modes.

use serde::Serialize;

use super::{known_total, mean};
use crate::analysis::run::Step;
use crate::data::plan::Mode;
use crate::data::units::to_seconds;

#[derive(Clone, Debug, Serialize)]
pub struct StreamingPenalty {
    pub stream_steps: Vec<usize>,
    pub non_stream_steps: Vec<usize>,
    /// `tok/s` where both modes have true counts, else `req/s`.
    pub unit: &'static str,
    pub stream: f64,
    pub non_stream: f64,
    /// The part of the throughput that streaming loses.
    pub penalty: f64,
    /// The least and the most of single repeats, where there are several.
    pub range: Option<[f64; 2]>,
    /// Streamed over whole answers' length: in tokens, or in characters where the unit is `req/s`.
    pub output_ratio: Option<f64>,
}

pub fn streaming_penalties(steps: &[Step]) -> Vec<StreamingPenalty> {
    let mut points: Vec<Vec<&Step>> = Vec::new();
    for step in steps.iter().filter(|step| step.summary.complete && step.summary.requests.ok > 0) {
        match points.iter_mut().find(|point| point[0].plan.same_point(&step.plan)) {
            Some(point) => point.push(step),
            None => points.push(vec![step]),
        }
    }
    points.into_iter().filter_map(penalty).collect()
}

fn penalty(point: Vec<&Step>) -> Option<StreamingPenalty> {
    let by_tokens = point.iter().all(|step| step.summary.counts_tokens());
    let (streamed, whole): (Vec<&Step>, Vec<&Step>) =
        point.into_iter().partition(|step| step.plan.mode == Mode::Stream);
    let throughput =
        |steps: &[&Step]| mean(steps.iter().filter_map(|step| finished_per_second(step, by_tokens)));
    let length = |steps: &[&Step]| {
        let lengths = steps.iter().map(|step| step.summary.mean_lengths);
        mean(lengths.filter_map(|lengths| if by_tokens { lengths.output } else { lengths.output_chars }))
    };
    let indices = |steps: &[&Step]| steps.iter().map(|step| step.summary.step).collect();
    let (stream, non_stream) = (throughput(&streamed)?, throughput(&whole).filter(|rate| *rate > 0.0)?);
    let of_repeat = |(one, other): (&&Step, &&Step)| {
        Some(1.0 - throughput(&[one])? / throughput(&[other]).filter(|rate| *rate > 0.0)?)
    };
    let mut by_repeat: Vec<f64> = streamed.iter().zip(&whole).filter_map(of_repeat).collect();
    by_repeat.sort_by(f64::total_cmp);
    Some(StreamingPenalty {
        range: if let [least, .., most] = by_repeat[..] { Some([least, most]) } else { None },
        stream_steps: indices(&streamed),
        non_stream_steps: indices(&whole),
        unit: if by_tokens { "tok/s" } else { "req/s" },
        stream,
        non_stream,
        penalty: 1.0 - stream / non_stream,
        output_ratio: length(&streamed).zip(length(&whole)).map(|(streamed, whole)| streamed / whole),
    })
}

/// Counts finished requests only: a cut-off stream shows its tokens and a cut-off whole reply cannot, which
/// would favour streaming.
pub fn finished_per_second(step: &Step, by_tokens: bool) -> Option<f64> {
    let finished = || step.records.iter().filter(|record| record.is_ok());
    let first_start = step.records.iter().map(|record| record.start_us).min()?;
    let span = finished()
        .filter_map(|record| record.chunks_us.last())
        .max()?
        .checked_sub(first_start)
        .filter(|span| *span > 0)?;
    let done = if by_tokens {
        known_total(finished().map(|record| record.output_tokens))?
    } else {
        finished().count() as u64
    };
    Some(done as f64 / to_seconds(span))
}

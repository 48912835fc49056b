//! What streaming costs, wherever one load was measured in both modes.

use schemars::JsonSchema;
use serde::Serialize;

use super::point::Point;
use super::run::Run;
use super::stats::{Step, mean};
use crate::data::plan::Mode;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct StreamingPenalty {
    /// The steps that streamed.
    pub stream_steps: Vec<usize>,
    /// The steps that did not.
    pub non_stream_steps: Vec<usize>,
    /// `tok/s` where both modes have true counts, else `req/s`.
    pub unit: &'static str,
    /// The throughput when streaming.
    pub stream: f64,
    /// The throughput when not.
    pub non_stream: f64,
    /// The part of the throughput that streaming loses.
    pub penalty: f64,
    /// The least and the most of single repeats, where there are several.
    pub range: Option<[f64; 2]>,
    /// Streamed over whole answers' length: in tokens, or in characters where the unit is `req/s`.
    pub output_ratio: Option<f64>,
}

pub fn streaming_penalties(run: &Run) -> Vec<StreamingPenalty> {
    let mut points = Point::all(run);
    points
        .iter_mut()
        .for_each(|point| point.steps.retain(|step| step.summary.complete && step.summary.requests.ok > 0));
    let (streaming, others): (Vec<Point>, Vec<Point>) =
        points.into_iter().partition(|point| point.plan.mode == Mode::Stream);
    let of_point =
        |point: &Point| penalty(point, others.iter().find(|other| other.plan.same_point(point.plan))?);
    streaming.iter().filter_map(of_point).collect()
}

fn penalty(streaming: &Point, non_streaming: &Point) -> Option<StreamingPenalty> {
    let by_tokens = streaming.counts_tokens() && non_streaming.counts_tokens();
    let (streamed, whole) = (&streaming.steps, &non_streaming.steps);
    let throughput =
        |steps: &[&Step]| mean(steps.iter().filter_map(|step| finished_per_second(step, by_tokens)));
    let length = |point: &Point| point.answer_lengths(by_tokens).mean();
    let (stream, non_stream) = (throughput(streamed)?, throughput(whole).filter(|rate| *rate > 0.0)?);
    let of_repeat = |(one, other): (&&Step, &&Step)| {
        Some(1.0 - throughput(&[one])? / throughput(&[other]).filter(|rate| *rate > 0.0)?)
    };
    let mut by_repeat: Vec<f64> = streamed.iter().zip(whole).filter_map(of_repeat).collect();
    by_repeat.sort_by(f64::total_cmp);
    Some(StreamingPenalty {
        range: if let [least, .., most] = by_repeat[..] { Some([least, most]) } else { None },
        stream_steps: streaming.step_numbers(),
        non_stream_steps: non_streaming.step_numbers(),
        unit: if by_tokens { "tok/s" } else { "req/s" },
        stream,
        non_stream,
        penalty: 1.0 - stream / non_stream,
        output_ratio: length(streaming).zip(length(non_streaming)).map(|(streamed, whole)| streamed / whole),
    })
}

/// Counts finished requests only: a cut-off stream shows its tokens and a cut-off whole reply cannot, which
/// would favour streaming.
pub fn finished_per_second(step: &Step, by_tokens: bool) -> Option<f64> {
    let done = if by_tokens { step.lengths.output.total()? } else { step.summary.requests.ok };
    Some(done as f64 / step.finishing_s?)
}

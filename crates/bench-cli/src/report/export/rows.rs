//! The columns of the table that has a row a request.

use crate::data::header::Header;
use crate::data::plan::StepPlan;
use crate::data::record::{Outcome, Phase, Record};
use crate::data::units::to_ms;

pub struct Row<'a> {
    pub header: &'a Header,
    pub step: &'a StepPlan,
    pub record: &'a Record,
}

#[derive(Clone, Copy)]
pub enum Column {
    Text(fn(&Row) -> Option<String>),
    Count(fn(&Row) -> Option<i64>),
    Number(fn(&Row) -> Option<f64>),
    /// Microseconds since 1970.
    Time(fn(&Row) -> Option<i64>),
}

fn count(value: Option<u32>) -> Option<i64> {
    value.map(i64::from)
}

/// New columns go at the end, for readers that go by place.
pub const COLUMNS: [(&str, Column); 30] = [
    (
        "time",
        Column::Time(|row| row.header.origin_unix_us.checked_add(row.record.planned_us)?.try_into().ok()),
    ),
    ("step", Column::Count(|row| row.record.step.try_into().ok())),
    ("label", Column::Text(|row| row.step.label.clone())),
    ("model", Column::Text(model)),
    ("concurrency", Column::Count(|row| count(row.step.load.pattern.concurrency()))),
    ("rate_per_s", Column::Number(|row| row.step.load.pattern.rate_per_s())),
    ("mode", Column::Text(|row| Some(row.step.mode.name().into()))),
    ("repeat", Column::Count(|row| Some(row.step.repeat.into()))),
    ("index", Column::Count(|row| row.record.index.try_into().ok())),
    ("user", Column::Count(|row| Some(row.record.user.into()))),
    ("turn", Column::Count(|row| Some(row.record.turn.into()))),
    ("outcome", Column::Text(outcome)),
    ("ttft_ms", Column::Number(|row| row.record.ttft().map(to_ms))),
    ("tpot_ms", Column::Number(|row| row.record.tpot().map(|micros| (micros * 10.0).round() / 1e4))),
    ("e2e_ms", Column::Number(|row| row.record.e2e().map(to_ms))),
    ("max_itl_ms", Column::Number(|row| row.record.gaps().max().map(to_ms))),
    ("queued_ms", Column::Number(|row| Some(to_ms(row.record.queued_us)))),
    // Unlike E2E, a request that failed or was cut off has it too.
    (
        "elapsed_ms",
        Column::Number(|row| Some(to_ms(row.record.end_us.saturating_sub(row.record.planned_us)))),
    ),
    ("input_tokens", Column::Count(|row| count(row.record.input_tokens))),
    ("cached_tokens", Column::Count(|row| count(row.record.cached_tokens))),
    ("output_tokens", Column::Count(|row| count(row.record.output_tokens))),
    ("reasoning_tokens", Column::Count(|row| count(row.record.reasoning_tokens))),
    (
        "chunks",
        Column::Count(|row| row.record.chunks_us.len().try_into().ok().filter(|_| !row.record.only_ends)),
    ),
    ("finish_reason", Column::Text(|row| row.record.finish_reason.clone())),
    ("error", Column::Text(|row| row.record.error.as_ref().map(|fault| fault.kind.to_string()))),
    ("error_message", Column::Text(|row| row.record.error.as_ref().map(|fault| fault.message.clone()))),
    ("replica", Column::Text(|row| row.record.served_by())),
    ("shard", Column::Count(|row| count(row.record.shard))),
    ("class", Column::Text(|row| row.record.class.as_deref().map(str::to_owned))),
    ("predicted", Column::Count(|row| Some(row.header.prediction.is_some().into()))),
];

impl<'a> Row<'a> {
    /// `None` for warm-up, which is in no figure either.
    pub fn of(header: &'a Header, record: &'a Record) -> Option<Self> {
        let step = header.plan.steps.get(record.step).filter(|_| record.phase == Phase::Measured)?;
        Some(Self { header, step, record })
    }
}

fn model(row: &Row) -> Option<String> {
    row.record.model.clone().or_else(|| Some(row.header.plan.targets.get(row.step.target)?.model.clone()))
}

fn outcome(row: &Row) -> Option<String> {
    let name = match row.record.outcome {
        Outcome::Ok => "ok",
        Outcome::Failed => "failed",
        Outcome::CutOff if row.record.cancelled => "cancelled",
        Outcome::CutOff => "cut_off",
    };
    Some(name.into())
}

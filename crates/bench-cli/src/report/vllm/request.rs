//! One request as vLLM's client would have measured it.

use std::borrow::Cow;

use super::options::{Latency, Options};
use crate::analysis::stats::Step;
use crate::data::record::Record;
use crate::data::units::Micros;

/// What a step's requests are timed from.
#[derive(Clone, Copy)]
pub struct Timing {
    /// When the first request was sent, and the first of those that were completed.
    pub began: Micros,
    pub first_completed: Micros,
    all_arrive_at_once: bool,
}

impl Timing {
    pub fn new(step: &Step, options: &Options) -> Self {
        let began = step.sample.iter().map(|record| record.start_us).min().unwrap_or(0);
        let completed = step.sample.iter().filter(|record| is_completed(record));
        let first_completed = completed.map(|record| record.start_us).min().unwrap_or(began);
        Self { began, first_completed, all_arrive_at_once: options.all_arrive_at_once }
    }

    pub fn of(self, record: &Record) -> Request<'_> {
        let own = &record.chunks_us[..];
        let chunks_us = record.vllm.as_ref().map_or(own.into(), |view| view.chunks_us(own).into());
        Request { record, chunks_us, timing: self }
    }
}

fn is_completed(record: &Record) -> bool {
    record.vllm.as_ref().and_then(|view| view.completed).unwrap_or(record.is_ok())
}

pub struct Request<'a> {
    pub record: &'a Record,
    pub chunks_us: Cow<'a, [Micros]>,
    timing: Timing,
}

impl Request<'_> {
    pub fn is_completed(&self) -> bool {
        is_completed(self.record)
    }

    pub fn input_tokens(&self) -> Option<u32> {
        self.record.input_tokens.or(self.record.asked_input_tokens)
    }

    /// A request that failed has none, and nor has one with neither text nor a count.
    pub fn output_tokens(&self) -> Option<u32> {
        let counted =
            self.record.vllm.as_ref().and_then(|view| view.output_tokens).or(self.record.output_tokens);
        if self.is_completed() { counted.or(self.record.chunks_us.is_empty().then_some(0)) } else { Some(0) }
    }

    pub fn gaps(&self) -> impl Iterator<Item = Micros> + '_ {
        self.chunks_us.windows(2).map(|pair| pair[1].saturating_sub(pair[0]))
    }

    /// In microseconds. A request has many gaps, and so no one ITL.
    pub fn latency(&self, latency: Latency) -> Option<f64> {
        let record = self.record;
        let since_send = |at: Option<&Micros>| Some(at?.saturating_sub(record.start_us) as f64);
        match latency {
            Latency::Ttft => since_send(self.chunks_us.first().filter(|_| record.streamed)),
            Latency::E2el => since_send(self.chunks_us.last()),
            Latency::Tpot => {
                let later_tokens = self.output_tokens()?.checked_sub(1).filter(|tokens| *tokens > 0)?;
                Some((self.latency(Latency::E2el)? - self.latency(Latency::Ttft)?) / f64::from(later_tokens))
            }
            Latency::Itl => None,
            Latency::ClientQueue if self.timing.all_arrive_at_once => {
                Some(record.start_us.saturating_sub(self.timing.began) as f64)
            }
            Latency::ClientQueue => Some(record.queued_us as f64),
            Latency::E2elWithClientQueue => {
                Some(self.latency(Latency::E2el)? + self.latency(Latency::ClientQueue)?)
            }
        }
    }

    /// Empty where it was completed.
    pub fn error(&self) -> String {
        match &self.record.error {
            _ if self.is_completed() => String::new(),
            Some(fault) => fault.to_string(),
            None if self.record.is_ok() => "no chunk came that vLLM's client takes for a token".into(),
            None => String::new(),
        }
    }
}

//! A run that another tool measured.

use crate::data::event::{Entry, Event};
use crate::data::header::Header;
use crate::data::metric::{Metric, Statistic};
use crate::data::record::Record;

pub struct Imported {
    pub header: Header,
    /// One for each step of the plan.
    pub steps: Vec<ImportedStep>,
}

pub struct ImportedStep {
    /// Empty where the file has only the totals below.
    pub records: Vec<Record>,
    pub completed: u64,
    pub failed: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub duration_s: Option<f64>,
    pub latencies_ms: Vec<(Metric, Statistic, f64)>,
}

impl Imported {
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.steps.iter().enumerate().flat_map(|(step, own)| {
            let entry = move |record: &Record| Entry {
                step,
                event: Event::Request(Box::new(Record { step, ..record.clone() })),
            };
            own.records.iter().map(entry)
        })
    }
}

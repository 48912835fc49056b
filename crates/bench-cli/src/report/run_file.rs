//! `run.json`, which is also what `--format json` prints of a run.

use schemars::JsonSchema;
use serde::Serialize;

use super::{comparison, content};
use crate::analysis::compare::{Comparison, Terms};
use crate::analysis::document::RunDocument;
use crate::analysis::run::Run;
use crate::analysis::stats::StepSummary;

/// A run that was measured or predicted.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Run")]
pub struct RunFile<'a> {
    /// The answer in words, as a report gives it. While the run lasts it may be null.
    answer: Option<String>,
    #[serde(flatten)]
    document: RunDocument<'a>,
}

impl<'a> RunFile<'a> {
    pub fn of(run: &'a Run) -> Self {
        let answer = match Comparison::within(run, &Terms::of(run)) {
            Some(sides) => comparison::document(&sides).answer,
            None => content::document(run).answer,
        };
        let answer = [answer.headline].into_iter().chain(answer.lines).collect::<Vec<_>>().join(" ");
        Self { answer: Some(answer), document: RunDocument::new(run, None) }
    }

    /// `running` are the figures so far of a step that has not ended.
    pub fn so_far(run: &'a Run, running: Option<&'a StepSummary>) -> Self {
        Self { answer: None, document: RunDocument::new(run, running) }
    }
}

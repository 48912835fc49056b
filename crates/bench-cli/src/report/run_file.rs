//! What `--format json` prints: the answer in words, and the figures behind it. Of a run that is `run.json`.

use schemars::JsonSchema;
use serde::Serialize;

use super::document::Document;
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
        let report = match Comparison::within(run, &Terms::of(run)) {
            Some(sides) => comparison::document(&sides),
            None => content::document(run),
        };
        Self { answer: Some(answer_of(report)), document: RunDocument::new(run, None) }
    }

    /// `running` are the figures so far of a step that has not ended.
    pub fn so_far(run: &'a Run, running: Option<&'a StepSummary>) -> Self {
        Self { answer: None, document: RunDocument::new(run, running) }
    }
}

/// A comparison, a ranking or a history.
#[derive(Serialize)]
pub struct Answered<'a, Figures> {
    answer: String,
    #[serde(flatten)]
    figures: &'a Figures,
}

impl<'a, Figures> Answered<'a, Figures> {
    pub fn new(report: Document, figures: &'a Figures) -> Self {
        Self { answer: answer_of(report), figures }
    }
}

fn answer_of(Document { answer, .. }: Document) -> String {
    [answer.headline].into_iter().chain(answer.lines).collect::<Vec<_>>().join(" ")
}

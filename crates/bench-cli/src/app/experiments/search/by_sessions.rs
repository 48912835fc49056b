//! A search among sessions that take too long to try load after load. Probes teach the model the server, the model
//! plays the long runs, and a step of bounded length confirms its answer.

use super::bracket::{Attempt, Bracket, LoadKind};
use super::by_model::trusted;
use super::steps::Search;
use super::too_high::{caveat, measure};
use crate::analysis::model::{Unit, load_limit};
use crate::app::experiments::predict::{Question, probe, unit_of_capacity};
use crate::app::experiments::traffic::Source;
use crate::app::session::Session;
use crate::app::terminal;
use crate::data::exit::Result;
use crate::data::header::Capacity;
use crate::data::verdict::Verdict;

/// With the probes, these take five minutes.
const MOST_CONFIRMATIONS: usize = 2;
/// A load that failed is lowered to this share.
const CORRECTION: f64 = 0.85;

impl Search {
    /// Absent if the model cannot be trusted with this server. `bracket` then has what was measured.
    pub(super) async fn by_sessions(
        &self,
        session: &mut Session,
        bracket: &mut Bracket,
    ) -> Result<Option<Capacity>> {
        let (slos, source) = (session.run.plan().slos.clone(), Source::of(session));
        if unit_of_capacity(&self.template, &slos, None) != Unit::Users {
            return Ok(None);
        }
        let unit = if self.axis == LoadKind::Rate { Unit::SessionsASecond } else { Unit::Users };
        terminal::say(
            "Measuring for about two minutes to learn the server's model. One longer step then confirms the answer.",
        );
        let (steps, limit_under) = (std::slice::from_ref(&self.template), Some((&slos[..], unit)));
        probe(session, Question { steps, limit_under, deployments: &[] }).await?;
        let mut ceiling = self.highest;
        for _ in 0..MOST_CONFIRMATIONS {
            let draw = |run| source.at_unit_rate(&self.template, run);
            let Some(limit) = trusted(&session.run).and_then(|model| load_limit(model, &slos, unit, &draw))
            else {
                break;
            };
            let attempt = Attempt { load: unit.rounded(limit.safe.min(ceiling)), confirming: true };
            let passed =
                measure(session, self.step(attempt, &slos, session.run.steps.len())).await?.is_none();
            bracket.record(attempt, passed);
            if !passed {
                ceiling = attempt.load * CORRECTION;
                continue;
            }
            let (load, words) = (attempt.load, unit.in_words(attempt.load));
            let highest = match unit {
                Unit::Users => limit.highest.ceil().max(load + 1.0),
                Unit::SessionsASecond => unit.rounded(limit.highest).max(load),
            };
            let step = &session.run.steps[session.run.steps.len() - 1];
            let verdict = step.summary.slo.as_ref().map_or(Verdict::Inconclusive, |slo| slo.verdict);
            let (holds, is_capped) = (verdict != Verdict::Fail, load >= unit.rounded(self.highest));
            let summary = if is_capped {
                format!("Capacity: at least {words}, the limit of the search (--max).")
            } else {
                format!(
                    "Capacity: {words}. A real step confirmed it, and simulated long runs meet the SLOs there."
                )
            };
            return Ok(Some(Capacity {
                concurrency: step.summary.concurrency.filter(|_| holds),
                rate_per_s: step.summary.rate_per_s.filter(|_| holds).map(|_| load),
                range: (holds && !is_capped).then_some([load, highest]),
                verdict,
                passing_step: holds.then_some(step.summary.step),
                summary: summary + &caveat(step, verdict),
                ..Capacity::default()
            }));
        }
        // Even a rough model saves the steps that double the load.
        let draw = source.at_unit_rate(&self.template, 0);
        let rough = session.run.model().and_then(|model| model.server.load_limit(&slos, unit, draw, None));
        rough.into_iter().for_each(|(load, _)| bracket.start_at(load));
        terminal::say("The server's model does not hold here, so the search goes on by measurement alone.");
        Ok(None)
    }
}

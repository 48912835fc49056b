//! A search by measurement alone: it narrows the boundary from both sides, and confirms each.

use super::bracket::{Attempt, Bracket, LoadKind};
use super::steps::Search;
use super::too_high::{caveat, is_narrow, measure, why_too_high};
use crate::analysis::run::Run;
use crate::analysis::stats::Step;
use crate::app::session::Session;
use crate::data::exit::Result;
use crate::data::header::Capacity;
use crate::data::metric::Figure;
use crate::data::units::three_figures;
use crate::data::verdict::Verdict;
use crate::report::offered;

/// Ends a search whose boundary keeps moving.
const MOST_STEPS: usize = 48;
/// The highest rate that passed was partly lucky, since a minute of random arrivals often has no burst.
const SAFE_SHARE: f64 = 0.75;
/// The same for one that passed narrowly.
const NARROW_SHARE: f64 = 0.68;

impl Search {
    pub(super) async fn by_bracket(&self, session: &mut Session, mut bracket: Bracket) -> Result<Capacity> {
        let mut ceiling = "the limit of the search (--max)";
        while let Some(attempt) = bracket.next().filter(|_| session.run.steps.len() < MOST_STEPS) {
            let step = self.step(attempt, &session.run.plan().slos, session.run.steps.len());
            let passed = measure(session, step).await?.is_none();
            bracket.record(attempt, passed);
            if passed && bracket.lowest_failing().is_none() && self.has_levelled_off(&session.run) {
                bracket.cap(attempt.load);
                ceiling = "where throughput stopped growing and no latency SLO was set";
            }
        }
        Ok(self.conclude(&bracket, &session.run, ceiling))
    }

    /// With only an error rate to meet, a server that queues would be pushed until it times out.
    fn has_levelled_off(&self, run: &Run) -> bool {
        let has_latency_slo = run.plan().slos.iter().any(|slo| matches!(slo.figure, Figure::Latency(..)));
        let [.., before, _, latest] = &run.steps[..] else { return false };
        let gain = latest
            .summary
            .requests_per_s
            .zip(before.summary.requests_per_s)
            .map(|(latest, before)| latest / before);
        self.axis == LoadKind::Concurrency && !has_latency_slo && gain.is_some_and(|gain| gain < 1.1)
    }

    fn conclude(&self, bracket: &Bracket, run: &Run, ceiling: &str) -> Capacity {
        let load_of = |step: &Step| step.summary.rate_per_s.or(step.summary.concurrency.map(f64::from));
        let step_at = |attempt: Attempt| run.steps.iter().rfind(|step| load_of(step) == Some(attempt.load));
        let (low, high) =
            (bracket.highest_passing().and_then(step_at), bracket.lowest_failing().and_then(step_at));
        let beyond = high.map(|step| {
            let why = why_too_high(run, step.summary.step);
            format!("{} {}", step.plan.load.pattern, why.unwrap_or_default())
        });
        let verdict_of =
            |step: &Step| step.summary.slo.as_ref().map_or(Verdict::Inconclusive, |slo| slo.verdict);
        let is_in_doubt = |step: &Step| {
            verdict_of(step) == Verdict::Inconclusive
                && (step.summary.client.is_limited() || step.summary.was_stalled())
        };
        let (verdict, caveat) = match low {
            _ if bracket.next().is_some() => {
                (Verdict::Inconclusive, " The boundary kept moving, so this is not confirmed.".into())
            }
            _ if high.is_some_and(is_in_doubt) => (
                Verdict::Inconclusive,
                " The load generator lagged at that load, so the server may carry more.".into(),
            ),
            Some(low) => (verdict_of(low), caveat(low, verdict_of(low))),
            // Work that may have been cut short for an innocent reason is no proof of a miss.
            None if high
                .is_some_and(|step| step.summary.broken_work().is_some_and(|it| !it.kind.fails())) =>
            {
                (Verdict::Inconclusive, String::new())
            }
            None => (Verdict::Fail, String::new()),
        };
        let passed = low.and_then(load_of);
        let share = if low.is_some_and(|step| is_narrow(run, step)) { NARROW_SHARE } else { SAFE_SHARE };
        let safe = passed.map(|load| {
            if self.has_random_arrivals() && high.is_some() { three_figures(load * share) } else { load }
        });
        let summary = match (low, beyond) {
            (Some(low), Some(beyond)) if safe != passed => format!(
                "Capacity: {}/s. That leaves a margin for bursts: {} met the SLOs, and {beyond}.",
                safe.unwrap_or_default(),
                low.plan.load.pattern
            ),
            (Some(low), Some(beyond)) => format!("Capacity: {}; {beyond}.", offered(&low.plan.load.pattern)),
            (Some(low), None) => {
                format!("Capacity: at least {}, {ceiling}.", offered(&low.plan.load.pattern))
            }
            (None, beyond) => format!("No load meets the SLOs: even {}.", beyond.unwrap_or_default()),
        };
        let found = low
            .map(|step| &step.summary)
            .filter(|step| verdict != Verdict::Fail && step.broken_work().is_none());
        Capacity {
            concurrency: found.and_then(|step| step.concurrency),
            rate_per_s: found.and_then(|step| step.rate_per_s).and(safe),
            range: found.and(safe).zip(high.and_then(load_of)).map(<[f64; 2]>::from),
            verdict,
            passing_step: found.map(|step| step.step),
            failing_step: high.map(|step| step.summary.step),
            summary: summary + &caveat,
            ..Capacity::default()
        }
    }
}

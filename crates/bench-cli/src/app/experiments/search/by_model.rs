//! A search by rate that the server's model guides. Probes teach the model the loads up to and past the limit, the
//! model plays the long runs that nobody has time to measure, and a hard step at the safe rate confirms it.

use super::bracket::{Attempt, Bracket};
use super::steps::Search;
use super::too_high::{caveat, measure, why_too_high};
use crate::analysis::model::{LoadLimit, Model, Unit, load_limit};
use crate::analysis::run::Run;
use crate::app::experiments::traffic::Source;
use crate::app::session::Session;
use crate::app::terminal;
use crate::data::exit::Result;
use crate::data::header::Capacity;
use crate::data::metric::Figure;
use crate::data::plan::StepPlan;
use crate::data::units::three_figures;
use crate::data::verdict::Verdict;

/// The first probe keeps about so many requests in flight at most, since the preflight saw no limit.
const FIRST_IN_FLIGHT: f64 = 16.0;
/// From one probe to the next the rate grows by at least the first factor, and at most the second.
const GROWTH: (f64, f64) = (1.25, 4.0);
const MOST_PROBES: usize = 8;
const MOST_CONFIRMATIONS: usize = 3;
/// A model whose safe rate is under this share of its likely one knows less than measuring would tell.
const LEAST_SAFE_SHARE: f64 = 0.7;
/// A confirmation is the hardest of so many draws that the model expects to stay within this share of every limit.
const DRAWS: (usize, f64) = (12, 0.85);
/// A rate that failed is lowered by this factor, and one that proves this far too low is confirmed anew.
const CORRECTION: f64 = 1.07;

impl Search {
    /// Somewhat below the limit that the preflight's costs give.
    pub(super) fn first_rate(&self, session: &Session) -> f64 {
        let (guess, alone) =
            (session.first_guess(), self.one_at_a_time() / self.template.workload.mean_turns());
        let limit = guess.load_limit(
            &session.run.plan().slos,
            Unit::SessionsASecond,
            Source::of(session).at_unit_rate(&self.template, 0),
            None,
        );
        limit.map_or(alone, |(limit, _)| {
            (limit / GROWTH.0).min(alone * FIRST_IN_FLIGHT * guess.decode.workers as f64)
        })
    }

    /// Absent if the model cannot be trusted with this server. `bracket` then has what was measured.
    pub(super) async fn by_model(
        &self,
        session: &mut Session,
        bracket: &mut Bracket,
        start: f64,
    ) -> Result<Option<Capacity>> {
        let source = Source::of(session);
        if !self.probe_past_the_limit(session, bracket, start).await? {
            return Ok(None);
        }
        let mut ceiling = self.highest;
        let mut limit = self.limit(&session.run, &source);
        for left in (0..MOST_CONFIRMATIONS).rev() {
            let Some((model, safe)) = trusted(&session.run).zip(limit.map(|limit| limit.safe)) else { break };
            let attempt = Attempt { load: three_figures(safe.min(ceiling)), confirming: true };
            let step = self.hard_step(attempt, model, &session.run, &source);
            let passed = measure(session, step).await?.is_none() && holds_when_steady(&session.run);
            bracket.record(attempt, passed);
            if !passed && left == 0 {
                break;
            }
            limit = self.limit(&session.run, &source);
            match limit {
                _ if !passed => ceiling = attempt.load / CORRECTION,
                Some(limit) if limit.safe.min(ceiling) > attempt.load * CORRECTION && left > 0 => {}
                Some(limit) => return Ok(Some(self.capacity(&session.run, attempt.load, limit))),
                None => break,
            }
        }
        terminal::say("The server's model does not hold here, so the search goes on by measurement alone.");
        Ok(None)
    }

    /// Whether the model explains the probes, and they went as far as a long run at the limit would.
    async fn probe_past_the_limit(
        &self,
        session: &mut Session,
        bracket: &mut Bracket,
        start: f64,
    ) -> Result<bool> {
        let (source, mut rate, mut has_failed) = (Source::of(session), start, false);
        for probes in 1..=MOST_PROBES {
            let attempt = Attempt { load: three_figures(rate.min(self.highest)), confirming: false };
            let step = self.step(attempt, &session.run.plan().slos, session.run.steps.len());
            let passed = measure(session, step).await?.is_none();
            bracket.record(attempt, passed);
            has_failed |= !passed;
            // One short probe may be too little for a model, and a second one settles that.
            let one_run = |model: &Model| {
                model.server.load_limit(
                    &session.run.plan().slos,
                    Unit::SessionsASecond,
                    source.at_unit_rate(&self.template, 0),
                    None,
                )
            };
            let Some((model, (limit, reach))) =
                trusted(&session.run).and_then(|model| Some((model, one_run(model)?)))
            else {
                if probes > 1 || session.run.model().is_none() {
                    break;
                }
                rate = if passed { rate * 2.0 } else { rate / 2.0 };
                continue;
            };
            let has_gone_far_enough = has_failed && reach.beyond(&model.reach, &model.server).is_empty();
            if rate >= self.highest || (has_gone_far_enough && probes > 1) {
                return Ok(true);
            }
            // A probe far past the limit shows a queue and little else, so the next is near it.
            rate = if has_gone_far_enough {
                limit
            } else {
                (limit * GROWTH.0).clamp(rate * GROWTH.0, rate * GROWTH.1)
            };
        }
        Ok(false)
    }

    fn limit(&self, run: &Run, source: &Source) -> Option<LoadLimit> {
        let limit = load_limit(trusted(run)?, &run.plan().slos, Unit::SessionsASecond, &|run| {
            source.at_unit_rate(&self.template, run)
        });
        limit.filter(|limit| limit.safe >= limit.likely * LEAST_SAFE_SHARE)
    }

    /// A draw without a burst would confirm any rate, and the worst one no rate.
    fn hard_step(&self, attempt: Attempt, model: &Model, run: &Run, source: &Source) -> StepPlan {
        /// Beyond the draws of any probe.
        const FIRST_DRAW: usize = 100;
        let slos = &run.plan().slos;
        let step = |draw: usize| self.step(attempt, slos, FIRST_DRAW + run.steps.len() * DRAWS.0 + draw);
        let hardness = |draw: &usize| {
            let slo_use = model
                .server
                .slo_use(slos, source.traffic(&step(*draw)))
                .map_or(f64::INFINITY, |(slo_use, _)| slo_use);
            if slo_use <= DRAWS.1 { slo_use } else { -slo_use }
        };
        let scores: Vec<f64> = (0..DRAWS.0).map(|draw| hardness(&draw)).collect();
        step((0..DRAWS.0).max_by(|a, b| scores[*a].total_cmp(&scores[*b])).unwrap_or(0))
    }

    /// The run's last step has confirmed the rate.
    fn capacity(&self, run: &Run, confirmed: f64, limit: LoadLimit) -> Capacity {
        let (rate, passing) = (three_figures(limit.safe).min(confirmed), run.steps.len() - 1);
        let highest = three_figures(limit.highest).max(confirmed);
        let misses = |step: &usize| {
            run.steps[*step].summary.rate_per_s > Some(confirmed) && why_too_high(run, *step).is_some()
        };
        let rate_of = |step: &usize| run.steps[*step].summary.rate_per_s.unwrap_or(0.0);
        let verdict =
            run.steps[passing].summary.slo.as_ref().map_or(Verdict::Inconclusive, |slo| slo.verdict);
        let is_capped = rate >= three_figures(self.highest);
        let summary = if is_capped {
            format!("Capacity: at least {rate}/s, the limit of the search (--max).")
        } else {
            format!(
                "Capacity: {rate}/s. A real step confirmed it. In simulation, 19 of 20 ten-minute runs at that rate meet the SLOs."
            )
        };
        let holds = verdict != Verdict::Fail;
        Capacity {
            rate_per_s: holds.then_some(rate),
            range: (holds && !is_capped).then_some([rate, highest]),
            verdict,
            passing_step: holds.then_some(passing),
            failing_step: (0..passing).filter(misses).min_by(|a, b| rate_of(a).total_cmp(&rate_of(b))),
            summary: summary + &caveat(&run.steps[passing], verdict),
            ..Capacity::default()
        }
    }
}

pub(super) fn trusted(run: &Run) -> Option<&Model> {
    let is_lagged = run.steps.last().is_some_and(|step| {
        step.summary.slo.as_ref().is_some_and(|slo| slo.verdict == Verdict::Inconclusive)
            && step.summary.client.is_limited()
    });
    // The model knows only how long work takes, and not at which load it stops being done.
    let is_sound = !is_lagged && run.steps.iter().all(|step| step.summary.broken_work().is_none());
    run.model().filter(|model| model.figures.fit.explains_run && model.figures.step_ms.is_some() && is_sound)
}

/// Whether the last step also meets its limits without its start, when the server was empty.
fn holds_when_steady(run: &Run) -> bool {
    let Some(steady) = run.steps.last().and_then(|step| step.summary.steady.as_ref()) else { return true };
    run.plan().slos.iter().all(|slo| match slo.figure {
        Figure::Latency(metric, statistic) if slo.class.is_none() => steady
            .latencies
            .get(metric)
            .and_then(|latency| latency.get(statistic))
            .is_none_or(|ms| slo.is_met_by(ms * 1e3)),
        _ => true,
    })
}

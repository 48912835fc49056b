//! A plan for a load that changes over hours: a fixed fleet, and one that follows the load.

use super::predictor::Predictor;
use crate::analysis::model::{Fleet, MOST_REQUESTS};
use crate::analysis::sizing::money;
use crate::app::cli::round_window;
use crate::app::planner::expected_requests;
use crate::data::deployment::layout_in_words;
use crate::data::exit::{Failure, Result};
use crate::data::header::Capacity;
use crate::data::metric::Figure;
use crate::data::plan::{Load, Pattern, StepPlan};
use crate::data::slo::Slo;
use crate::data::text::roughly;
use crate::data::units::{SECOND, Span, to_seconds};
use crate::data::verdict::Verdict;
use crate::data::what_if::Change;

/// Longer than any model takes to load.
const LONGEST_START_UP: Span = Span(2 * 3600 * SECOND);
/// Each is sized by plays of its own.
const MOST_WINDOWS: u64 = 1024;

/// Refuses what `--autoscale` cannot plan.
pub fn check_day(
    start_up: Span,
    steps: &[StepPlan],
    slos: &[Slo],
    deployments: &[Vec<Change>],
) -> Result<()> {
    let sets_replicas = deployments.iter().flatten().any(|change| matches!(change, Change::Replicas(_)));
    Err(Failure::usage(match steps {
        _ if start_up > LONGEST_START_UP => {
            "--autoscale is the time that a replica takes to start, and at most 2 hours"
        }
        _ if !slos.iter().any(|slo| matches!(slo.figure, Figure::Latency(..))) => {
            "--autoscale sizes a fleet by a latency, so it needs an objective such as --slo 'ttft.p90<1s'"
        }
        _ if deployments.len() > 1 || sets_replicas => {
            "--autoscale chooses the replicas, and takes one value for each other key of --set"
        }
        [step] => match length_of(step).zip(step.load.window) {
            _ if length_of(step).is_none() => {
                "--autoscale follows a load that changes over time; give --trace or --shape"
            }
            _ if requests_of(step) > MOST_REQUESTS as f64 => {
                "a prediction may have 2 million requests; plan a part of this load, by --duration"
            }
            Some((length, window)) if length.0 / window.0.max(1) >= MOST_WINDOWS => {
                "--autoscale sizes at most 1024 windows; lengthen --window"
            }
            _ => return Ok(()),
        },
        _ => "--autoscale plans one load; give one trace or shape, at one speed",
    }))
}

fn requests_of(step: &StepPlan) -> f64 {
    let in_file = step
        .workload
        .dataset
        .as_ref()
        .filter(|_| step.load.pattern.shape().is_none())
        .map(|file| file.requests);
    expected_requests(&StepPlan {
        load: Load { requests: step.load.requests.or(in_file), ..step.load.clone() },
        ..step.clone()
    })
}

/// Absent for a load without a clock of its own.
fn length_of(step: &StepPlan) -> Option<Span> {
    let whole = match (&step.load.pattern, &step.workload.dataset) {
        (Pattern::Shape { shape, .. }, _) => shape.length(),
        (Pattern::Trace { speed }, Some(file)) => Span((file.sample.span().0 as f64 / speed) as u64),
        _ => return None,
    };
    Some(whole.min(step.load.duration.unwrap_or(Span(Span::LONGEST))))
}

impl Predictor<'_> {
    /// Adds the step as replicas that follow it would serve it, and says what that and a fixed fleet cost.
    pub fn plan_day(&mut self, step: &StepPlan, start_up: Span) -> Result<()> {
        /// A day's log that runs some minutes over is still told by the hour.
        const SLACK: f64 = 0.95;
        let (mut step, length) = (step.clone(), length_of(step).unwrap_or_default());
        let window = *step.load.window.get_or_insert(round_window(Span((length.0 as f64 * SLACK) as u64)));
        if self.changed.model.server.layout() == [1, 0] {
            self.changed = self
                .learnt
                .model
                .with(&[&self.changes[..], &[Change::Replicas(2)]].concat(), self.learnt.spelling.is_dynamo);
        }
        let (server, slos) = (self.changed.model.server, self.run.plan().slos.clone());
        // Pauses that were cut make a trace shorter than its file says.
        let least = if step.workload.max_wait.is_some() { Span(0) } else { length };
        let Some(fleet) =
            Fleet::plan(&self.changed.model, &slos, self.source.traffic(&step), [least, window, start_up])
        else {
            return self.fail_even_alone(&step, "No fleet");
        };
        self.predict_on(step, Some(&fleet))?;
        let shown = &self.run.steps[self.run.steps.len() - 1].summary;
        if let Some(defect) = shown.defects.first() {
            let summary = format!(
                "No fleet can be planned, as {defect}. Measure more, or give --url in place of a source."
            );
            self.run.header.capacity = Some(Capacity::none(Verdict::Inconclusive, summary));
            return Ok(());
        }
        let (layout, figures) = (server.layout_with(fleet.fixed), &fleet.figures);
        let (workers, hours) = (layout.iter().sum::<usize>(), to_seconds(figures.length.0) / 3600.0);
        let price = self.run.plan().price_per_hour;
        let [cost_fixed, cost_autoscaled] =
            [workers as f64, figures.mean_workers].map(|own| price.map(|price| price.an_hour(own) * hours));
        let costs =
            |cost: Option<f64>| cost.map(|cost| format!(" and costs {}", money(cost))).unwrap_or_default();
        let windows = &shown.over_time.windows;
        let judged = windows.iter().filter(|window| window.slo.is_some()).count();
        let missed = match windows.iter().filter(|window| window.breaks_slos()).count() {
            0 => "meets the SLOs throughout".into(),
            broken => format!(
                "misses the SLOs in {broken} of {judged} windows of {}",
                roughly(to_seconds(window.0))
            ),
        };
        let mut summary = format!(
            "A fixed fleet needs {}{} for these {}. Autoscaling, with {} to start a replica, runs {:.1} on average{}, which is {:.0}% less, and {missed}.",
            layout_in_words(layout).unwrap_or("1 worker".into()),
            costs(cost_fixed),
            roughly(to_seconds(figures.length.0)),
            roughly(to_seconds(start_up.0)),
            figures.mean_workers,
            costs(cost_autoscaled),
            100.0 * (1.0 - figures.mean_workers / workers as f64),
        );
        if let hopeless @ 1.. = figures.needed.iter().filter(|needed| needed.is_none()).count() {
            summary += &format!(
                " In {hopeless} of {judged} windows no fleet meets them, as requests miss them even alone."
            );
        }
        self.run.header.capacity = Some(Capacity {
            verdict: shown.slo.as_ref().map_or(Verdict::Inconclusive, |slo| slo.verdict),
            passing_step: Some(shown.step),
            replicas: Some(workers),
            cost_per_hour: price.map(|price| price.an_hour(workers as f64)),
            cost_fixed,
            cost_autoscaled,
            summary,
            ..Capacity::default()
        });
        Ok(())
    }
}

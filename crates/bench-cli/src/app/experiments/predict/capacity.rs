//! The highest load that is predicted to meet the SLOs, and the step that shows it.

use super::predictor::Predictor;
use crate::analysis::model::{Reach, Unit, load_limit};
use crate::analysis::sizing;
use crate::app::experiments::traffic::at_rate;
use crate::data::exit::Result;
use crate::data::header::Capacity;
use crate::data::metric::Figure;
use crate::data::plan::{Load, Pattern, StepPlan};
use crate::data::slo::Slo;
use crate::data::units::{Micros, Rate, SECOND, Span};
use crate::data::verdict::Verdict;
use crate::data::what_if::{Change, setting_of};

/// The step that shows a capacity lasts ten minutes, or this many sessions.
const CAPACITY_STEP: (Span, f64) = (Span(600 * SECOND), 5000.0);
/// Enough to judge a p99, so that such a step fails where its requests do.
const ALONE_REQUESTS: u64 = 100;
/// Its users start over this share of it.
const RAMP_SHARE: u64 = 10;
/// A limit that lies beyond the measurements is lowered by this factor, at most so often, until it lies within them.
const LOWERING: (f64, i32) = (0.93, 12);

/// Sessions are counted in users, unless a rate is asked for or no latency would limit them.
pub fn unit_of_capacity(template: &StepPlan, slos: &[Slo], target_rate: Option<Rate>) -> Unit {
    let limits_latency = slos.iter().any(|slo| matches!(slo.figure, Figure::Latency(..)));
    let is_in_users = template.workload.mean_turns() > 1.0 && target_rate.is_none() && limits_latency;
    if is_in_users { Unit::Users } else { Unit::SessionsASecond }
}

impl Predictor<'_> {
    /// The same as `find_capacity` for each deployment. That of the one with the most for a worker is kept.
    pub fn find_capacities(
        &mut self,
        template: &StepPlan,
        target_rate: Option<Rate>,
        deployments: &[Vec<Change>],
    ) -> Result<()> {
        let mut found = Vec::new();
        for changes in deployments {
            self.change(changes);
            self.find_capacity(template, target_rate)?;
            found.push((setting_of(changes), self.run.header.capacity.clone()));
        }
        if let Some(best) = self.run.deployments().first().map(|best| best.predicted.settings.clone()) {
            self.run.header.capacity =
                found.into_iter().find(|(settings, _)| *settings == best).and_then(|(_, own)| own);
        }
        Ok(())
    }

    /// Shows the requests one at a time, unless the run has steps of the user's own. `subject` is what was sought.
    pub(super) fn fail_even_alone(&mut self, template: &StepPlan, subject: &str) -> Result<()> {
        if self.run.steps.is_empty() || !self.changes.is_empty() {
            self.predict(StepPlan {
                load: Load { requests: Some(ALONE_REQUESTS), ..Load::default() },
                ..template.clone()
            })?;
        }
        let summary = format!("{subject} is predicted to meet the SLOs: a request misses them even alone.");
        self.run.header.capacity = Some(Capacity::none(Verdict::Fail, summary));
        Ok(())
    }

    /// Finds the highest load at which `template`'s workload meets the plan's SLOs, and adds a step at that load.
    fn find_capacity(&mut self, template: &StepPlan, target_rate: Option<Rate>) -> Result<()> {
        let (model, slos) = (&self.changed.model, self.run.plan().slos.clone());
        let unit = unit_of_capacity(template, &slos, target_rate);
        let Some(limit) = load_limit(model, &slos, unit, &|run| self.source.at_unit_rate(template, run))
        else {
            return self.fail_even_alone(template, "No load");
        };
        let at = |times: i32| {
            let load = unit.rounded(limit.safe * LOWERING.0.powi(times));
            (load, times > 0, self.typical_draw(&step_at(template, unit, load)))
        };
        let is_measured = |(.., (_, reach)): &(f64, bool, (StepPlan, Reach))| {
            reach.beyond(&model.reach, &model.server).is_empty()
        };
        let (load, is_lowered, (step, _)) =
            (0..=LOWERING.1).map(at).find(is_measured).unwrap_or_else(|| at(0));
        let (pattern, highest) = (step.load.pattern.clone(), unit.rounded(limit.highest).max(load));
        self.predict(step)?;
        let shown = &self.run.steps[self.run.steps.len() - 1].summary;
        if let Some(defect) = shown.defects.first() {
            let summary =
                format!("No capacity can be predicted, as {defect}. Measure more, or use `llmbench search`.");
            self.run.header.capacity = Some(Capacity::none(Verdict::Inconclusive, summary));
            return Ok(());
        }
        let mut checks = shown.slo.iter().flat_map(|slo| &slo.checks);
        let floor = checks.find(|check| check.slo.figure.more_is_better() && !check.looks_met);
        let [own, higher] = [load, highest].map(|load| unit.in_words(load));
        let mut capacity = Capacity {
            concurrency: pattern.concurrency(),
            rate_per_s: pattern.rate_per_s().map(|_| load),
            range: Some([load, highest]),
            verdict: if floor.is_some() { Verdict::Fail } else { Verdict::Pass },
            passing_step: Some(shown.step),
            summary: format!(
                "Predicted capacity: {own}. That leaves a margin for chance and for the model's error; the limit lies below {higher}."
            ),
            ..Capacity::default()
        };
        if is_lowered {
            capacity.summary += " It was also lowered to stay within the loads that were measured.";
        }
        if let Some(floor) = floor {
            capacity.summary +=
                &format!(" But its throughput misses {}, so no load meets all SLOs.", floor.slo);
        }
        sizing::size(&mut capacity, &self.run, target_rate);
        self.run.header.capacity = Some(capacity);
        Ok(())
    }

    /// The step with arrivals that are neither lucky nor unlucky, and what it asks of the server.
    fn typical_draw(&self, step: &StepPlan) -> (StepPlan, Reach) {
        const DRAWS: u64 = 5;
        let draw = |draw| {
            let mut step = step.clone();
            step.workload.seed = step.workload.seed.wrapping_add(draw);
            let slo_use =
                self.changed.model.server.slo_use(&self.run.plan().slos, self.source.traffic(&step));
            (slo_use.unwrap_or((f64::INFINITY, Reach::default())), step)
        };
        let mut draws: Vec<((f64, Reach), StepPlan)> = (0..DRAWS).map(draw).collect();
        draws.sort_by(|a, b| a.0.0.total_cmp(&b.0.0));
        let ((_, reach), step) = draws.swap_remove(draws.len() / 2);
        (step, reach)
    }
}

/// How long a step at that rate has to last, for its queue to show whether the server keeps up.
pub fn long_run(per_second: f64) -> Span {
    let (longest, most_sessions) = CAPACITY_STEP;
    longest.min(Span(((most_sessions / per_second).ceil() as Micros).saturating_mul(SECOND)))
}

fn step_at(template: &StepPlan, unit: Unit, load: f64) -> StepPlan {
    let longest = CAPACITY_STEP.0;
    let (pattern, duration) = match unit {
        Unit::Users => {
            (Pattern::Closed { concurrency: load as u32, ramp: Span(longest.0 / RAMP_SHARE) }, longest)
        }
        Unit::SessionsASecond => (at_rate(&template.load.pattern, load), long_run(load)),
    };
    let load = Load { pattern, duration: Some(duration), ..Load::default() };
    StepPlan { load, label: Some(Capacity::LABEL.into()), ..template.clone() }
}

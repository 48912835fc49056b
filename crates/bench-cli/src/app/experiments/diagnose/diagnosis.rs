//! What the experiments share: the run, the time that is left, and what is known of the server.

use super::gentle::Budget;
use super::sizing::{ProbedCosts, SeenLimits};
use super::steps::{FEW_TOKENS, is_refused, one_by_one, quickest, span};
use crate::analysis::findings::records::{first_output_ms, last_output_ms};
use crate::analysis::findings::signals::stream::typical_tpot_ms;
use crate::analysis::findings::{Absent, Rule, Scope};
use crate::analysis::stats::{Step, quantile};
use crate::app::session::Session;
use crate::data::exit::Failure;
use crate::data::experiment::Experiment;
use crate::data::plan::StepPlan;
use crate::data::units::to_seconds;

/// Counted from the start of the preflight. It leaves room to end the last step and to write the report within five
/// minutes.
const TIME_LIMIT_S: f64 = 286.0;
const LONGEST_STEP_S: f64 = 60.0;
/// After refusals, a limiter's allowance needs time to come back.
const BREATHER_S: f64 = 1.0;

/// Why an experiment ended early.
pub enum Stop {
    OutOfTime,
    /// The step would exceed what `--gentle` may send.
    OverBudget,
    /// Under `--gentle`, the server has become slower than it was. It says how.
    LatencyRose(String),
    /// Not even the smallest request succeeded.
    NoAnswer,
    Failed(Failure),
}

pub struct Diagnosis<'a> {
    pub session: &'a mut Session,
    pub speed: ProbedCosts,
    pub limits: SeenLimits,
    /// Present under `--gentle`.
    pub budget: Option<Budget>,
    /// The shortest prompt that holds a marker, and still differs from every other.
    pub short_prompt: u32,
    /// As the server states it, or as its refusals have shown.
    pub context: Option<u32>,
    /// The length of a reference probe's answer, once the first has been sent.
    pub probe_tokens: Option<u32>,
    ends_at_s: f64,
    /// What is kept back for the experiments after the current one.
    reserved_s: f64,
    /// The part of that which is not lent.
    fixed_s: f64,
}

impl<'a> Diagnosis<'a> {
    pub fn new(session: &'a mut Session, budget: Option<Budget>) -> Self {
        const OWN_WORDS: f64 = 20.0;
        /// A server that llmbench starts may take minutes to load, which are not the diagnosis's.
        const LONGEST_PREFLIGHT_S: f64 = 60.0;
        let target = session.run.plan().targets.first().cloned().unwrap_or_default();
        let tests =
            session.run.header.servers.first().map(|notes| notes.test_ttft_ms.clone()).unwrap_or_default();
        let first_token = tests.into_iter().reduce(f64::min).map_or(1.0, |ms| ms / 1e3);
        let mut speed = ProbedCosts::default();
        // Until it is measured, no token is taken to be slower than the first.
        speed.learn_alone(first_token, 0.0, first_token);
        Self {
            speed,
            limits: SeenLimits::default(),
            budget,
            short_prompt: (target.calibration.overhead + OWN_WORDS * target.calibration.tokens_per_word)
                as u32,
            context: target.context_tokens,
            probe_tokens: None,
            ends_at_s: (to_seconds(session.clock.now()) - LONGEST_PREFLIGHT_S).max(0.0) + TIME_LIMIT_S,
            reserved_s: 0.0,
            fixed_s: 0.0,
            session,
        }
    }

    pub fn now_s(&self) -> f64 {
        to_seconds(self.session.clock.now())
    }

    /// For the current experiment.
    pub fn seconds_left(&self) -> f64 {
        self.ends_at_s - self.reserved_s - self.now_s()
    }

    /// The next experiment needs `own_s` and the later ones `later_s`. Where there is less, all get less alike, but for
    /// the `fixed_s` of those that are worth nothing if they are cut short.
    pub fn share_time(&mut self, own_s: f64, later_s: f64, fixed_s: f64) {
        let share = (self.ends_at_s - self.now_s() - fixed_s) / (own_s + later_s - fixed_s);
        self.reserved_s = fixed_s + (later_s - fixed_s) * share.clamp(0.0, 1.0);
        self.fixed_s = fixed_s;
    }

    pub fn borrow_time(&mut self, seconds: f64) {
        self.reserved_s = (self.reserved_s - seconds).max(self.fixed_s);
    }

    /// For a fault that is about to be shown, which is worth a shorter wait later.
    pub fn take_time(&mut self, seconds: f64) {
        self.fixed_s = (self.fixed_s - seconds).max(0.0);
        self.borrow_time(seconds);
    }

    /// Whether `--only` has left the experiments time to spare.
    pub fn has_few_checks(&self) -> bool {
        self.session.run.plan().checks.len() <= 4
    }

    pub fn wants(&self, rule: &Rule) -> bool {
        rule.is_among(&self.session.run.plan().checks)
    }

    pub fn scope(&self) -> Option<Scope<'_>> {
        Scope::so_far(&self.session.run)
    }

    pub fn steps_of(&self, experiment: Experiment) -> Vec<&Step> {
        self.session.run.steps.iter().filter(|step| step.plan.experiment == Some(experiment)).collect()
    }

    pub fn has_found(&self, rule: &Rule) -> bool {
        self.scope().is_some_and(|scope| scope.outcome(rule).is_ok())
    }

    pub fn has_passed(&self, rule: &Rule) -> bool {
        self.scope().is_some_and(|scope| matches!(scope.outcome(rule), Err(Absent::Passed(_))))
    }

    /// Whether the server has answered 429 or 503.
    pub fn was_refused(&self) -> bool {
        self.session.run.steps.iter().flat_map(|step| &step.sample).any(|record| record.is_refused())
    }

    pub fn expected_s(&self, step: &StepPlan) -> f64 {
        self.speed.of_step(step, self.limits.admitted.unwrap_or(u32::MAX))
    }

    pub async fn measure(&mut self, mut step: StepPlan) -> Result<&Step, Stop> {
        let earlier = &self.session.run.steps;
        if earlier.last().is_some_and(|last| last.sample.iter().any(|record| record.is_refused())) {
            step.pause = span(to_seconds(step.pause.0).max(BREATHER_S));
        }
        // Where requests hang, every step would last until its deadline.
        let (factor, slack_s) =
            if earlier.iter().any(|one| one.summary.stuck_requests > 0) { (1.5, 2.0) } else { (4.0, 6.0) };
        let limit_s = step
            .load
            .duration
            .map_or((factor * self.expected_s(&step) + slack_s).min(LONGEST_STEP_S), |own| to_seconds(own.0));
        let left_s = self.seconds_left() - to_seconds(step.pause.0);
        if left_s < 0.5 {
            return Err(Stop::OutOfTime);
        }
        if self.budget.as_mut().is_some_and(|budget| !budget.spend(&step)) {
            return Err(Stop::OverBudget);
        }
        // A step that has begun may overrun its experiment's time a little, as cutting it short would waste it.
        // The two modes are compared only if their steps are alike, deadline included.
        let overrun_s = if step.experiment == Some(Experiment::Modes) { LONGEST_STEP_S } else { 8.0 };
        let allowed_s = left_s + (self.reserved_s - self.fixed_s + 1.0).min(overrun_s).min(self.reserved_s);
        step.load.duration = Some(span(limit_s.min(allowed_s)));
        let measured = self.session.measure(step).await.map_err(Stop::Failed)?;
        if allowed_s < limit_s && measured.cut_at().is_some() { Err(Stop::OutOfTime) } else { Ok(measured) }
    }

    /// Measures the step that `plan` makes for a prompt of `wanted` tokens, or for as many as the server takes.
    /// Gives that length.
    pub async fn measure_fitting(
        &mut self,
        wanted: u32,
        plan: impl Fn(u32) -> StepPlan,
    ) -> Result<u32, Stop> {
        const ROOM_FOR_OUTPUT: u32 = 32;
        let mut has_retried = false;
        loop {
            let length = wanted.min(self.room(ROOM_FOR_OUTPUT)).max(self.short_prompt);
            let least = 4 * self.short_prompt;
            let step = self.measure(plan(length)).await?;
            if !is_refused(step, length) || length < least.max(256) {
                return Ok(length);
            }
            // A lone 500 may be one of the server's random failures.
            if step.summary.errors.get("http_500") == Some(&1) && !std::mem::replace(&mut has_retried, true) {
                continue;
            }
            // Contexts are mostly powers of two.
            self.context = Some(1 << length.ilog2());
        }
    }

    /// How many tokens surely fit the context beside `used`.
    pub fn room(&self, used: u32) -> u32 {
        self.context.map_or(u32::MAX, |context| (context - context / 10).saturating_sub(used).max(1))
    }

    /// The prompt tokens that the server reads in `seconds`.
    pub fn input_for(&self, seconds: f64) -> u32 {
        (seconds / self.speed.per_input_token()) as u32
    }

    /// The answer that lasts `seconds` for one user, within bounds and the context.
    pub fn output_for(&self, seconds: f64, fewest: u32, most: u32) -> u32 {
        self.output_among(1, seconds, fewest, most)
    }

    /// The same in a batch of so many.
    pub fn output_among(&self, streams: u32, seconds: f64, fewest: u32, most: u32) -> u32 {
        ((seconds / self.speed.tpot(streams)) as u32).clamp(fewest, most).min(self.room(self.short_prompt))
    }

    /// Learns the server's speed, from prompts that are so many tokens longer than a short one. The short requests
    /// come last, so that they are what stays in the slots.
    pub async fn size(&mut self, more_input: u32) -> Result<(), Stop> {
        const OUTPUT: u32 = 16;
        let short = self.short_prompt;
        let longer = |length| one_by_one(Experiment::Sizing, 2, length, FEW_TOKENS);
        let more = self.measure_fitting(short + more_input, longer).await?.saturating_sub(short).max(1);
        let longer_s = self.session.run.steps.last().and_then(|step| quickest(step, last_output_ms));
        let tiny = self.measure(one_by_one(Experiment::Sizing, 3, short, FEW_TOKENS)).await?;
        let waits = tiny.sample.iter().filter_map(first_output_ms);
        let longest_wait = quantile(waits, 1.0).unwrap_or(0.0) / 1e3;
        let times = quickest(tiny, first_output_ms).zip(quickest(tiny, last_output_ms));
        let answers = self.measure(one_by_one(Experiment::Sizing, 2, short, OUTPUT)).await?;
        let (whole_s, first_s) = (quickest(answers, last_output_ms), quickest(answers, first_output_ms));
        // Behind a buffer only the whole time tells; behind a delayed acknowledgement, only the gaps.
        let by_gaps = quickest(answers, typical_tpot_ms);
        let Some((first_token, tiny_s)) = times.or(first_s.zip(first_s)) else {
            return if self.speed.per_input_token() > 0.0 { Ok(()) } else { Err(Stop::NoAnswer) };
        };
        let by_whole_time = whole_s.map_or(0.0, |whole| (whole - tiny_s) / f64::from(OUTPUT - FEW_TOKENS));
        let per_input_token =
            longer_s.map_or(self.speed.per_input_token(), |longer| (longer - tiny_s) / f64::from(more));
        let per_output_token = by_gaps.unwrap_or(0.0).max(by_whole_time);
        self.speed.learn_alone(first_token, per_input_token.max(1e-5), per_output_token.max(2e-4));
        self.speed.longest_wait = longest_wait.max(self.speed.longest_wait);
        Ok(())
    }
}

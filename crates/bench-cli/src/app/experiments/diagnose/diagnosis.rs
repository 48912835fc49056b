//! What the experiments share: the run, the time that is left, and what is known of the server.

use crate::analysis::findings::{self, Code, Scope, first_output_ms, last_output_ms};
use crate::analysis::stats::Step;
use crate::app::session::Session;
use crate::data::exit::Failure;
use crate::data::experiment::Experiment;
use crate::data::plan::{Arrival, Load, Pattern, StepPlan, Workload};
use crate::data::record::{FaultKind, Record};
use crate::data::units::{Lengths, Micros, SECOND, Span, to_seconds};

/// Leaves room for the preflight within five minutes.
const TIME_LIMIT: Micros = 280 * SECOND;
const STEP_LIMIT: Span = Span(45 * SECOND);
/// One token may be empty text.
pub const FEW_TOKENS: u32 = 2;

/// Why an experiment ended early.
pub enum Stop {
    OutOfTime,
    /// Not even the smallest request succeeded.
    NoAnswer,
    Failed(Failure),
}

/// One user's times, in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Speed {
    pub first_token: f64,
    pub per_input_token: f64,
    pub per_output_token: f64,
    /// What each further stream adds to that, as the ladder saw it.
    pub per_stream: f64,
}

pub struct Diagnosis<'a> {
    pub session: &'a mut Session,
    pub speed: Speed,
    /// The speed is measured again before the next experiment.
    pub speed_is_stale: bool,

    /// The shortest prompt that still differs from every other.
    pub short_prompt: u32,
    /// As the server states it, or as its refusals have shown.
    pub context: Option<u32>,
    /// How many requests the server runs at once, where the ladder has found a limit.
    pub admitted: Option<u32>,
    ends_at: Micros,
}

impl<'a> Diagnosis<'a> {
    pub fn new(session: &'a mut Session) -> Self {
        const OWN_WORDS: f64 = 12.0;
        let target = session.run.plan().targets.first().cloned().unwrap_or_default();
        Self {
            speed: Speed::default(),
            speed_is_stale: true,

            short_prompt: (target.calibration.overhead + OWN_WORDS * target.calibration.tokens_per_word)
                as u32,
            context: target.context_tokens,
            admitted: None,
            ends_at: session.clock.now() + TIME_LIMIT,
            session,
        }
    }

    pub fn now_s(&self) -> f64 {
        to_seconds(self.session.clock.now())
    }

    pub fn scope(&self) -> Option<Scope<'_>> {
        Scope::each(&self.session.run).next()
    }

    pub fn has_found(&self, code: Code) -> bool {
        findings::is_found(&self.session.run, code)
    }

    pub async fn measure(&mut self, mut step: StepPlan) -> Result<&Step, Stop> {
        let left = self.ends_at.saturating_sub(self.session.clock.now() + step.pause.0);
        if left < SECOND {
            return Err(Stop::OutOfTime);
        }
        let limit = step.load.duration.unwrap_or(STEP_LIMIT).0;
        step.load.duration = Some(Span(limit.min(left)));
        let measured = self.session.measure(step).await.map_err(Stop::Failed)?;
        if left < limit && measured.cut_at().is_some() { Err(Stop::OutOfTime) } else { Ok(measured) }
    }

    /// Measures the step that `plan` makes for a prompt of `wanted` tokens, or for as many as the server takes.
    /// Gives that length.
    pub async fn measure_fitting(
        &mut self,
        wanted: u32,
        plan: impl Fn(u32) -> StepPlan,
    ) -> Result<u32, Stop> {
        const ROOM_FOR_OUTPUT: u32 = 32;
        loop {
            let length = wanted.min(self.room(ROOM_FOR_OUTPUT)).max(self.short_prompt);
            let least = 4 * self.short_prompt;
            if !is_refused(self.measure(plan(length)).await?, length) || length < least.max(256) {
                return Ok(length);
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
        (seconds / self.speed.per_input_token) as u32
    }

    /// The answer that lasts `seconds` for one user, within bounds and the context.
    pub fn output_for(&self, seconds: f64, fewest: u32, most: u32) -> u32 {
        ((seconds / self.speed.per_output_token) as u32).clamp(fewest, most).min(self.room(self.short_prompt))
    }

    /// Learns the server's speed. The short requests come last, so that they are what stays in the slots.
    pub async fn size(&mut self) -> Result<(), Stop> {
        const MORE_INPUT: u32 = 128;
        const OUTPUT: u32 = 16;
        if !std::mem::take(&mut self.speed_is_stale) {
            return Ok(());
        }
        let (short, more) = (self.short_prompt, MORE_INPUT.min(self.room(self.short_prompt + FEW_TOKENS)));
        let longer = self.measure(one_by_one(Experiment::Sizing, 2, short + more, FEW_TOKENS)).await?;
        let longer_s = quickest(longer, last_output_ms);
        let tiny = self.measure(one_by_one(Experiment::Sizing, 3, short, FEW_TOKENS)).await?;
        let (first_token, tiny_s) =
            quickest(tiny, first_output_ms).zip(quickest(tiny, last_output_ms)).ok_or(Stop::NoAnswer)?;
        let answers = self.measure(one_by_one(Experiment::Sizing, 2, short, OUTPUT)).await?;
        // Behind a buffer only the whole time tells; behind a delayed acknowledgement, only the gaps.
        let by_whole_time = quickest(answers, last_output_ms)
            .map_or(0.0, |whole| (whole - tiny_s) / f64::from(OUTPUT - FEW_TOKENS));
        let by_gaps = quickest(answers, |record| Some(record.tpot()? / 1000.0)).unwrap_or(0.0);
        let per_input_token = longer_s.map_or(0.0, |longer| (longer - tiny_s) / f64::from(more));
        self.speed = Speed {
            first_token,
            per_input_token: per_input_token.max(self.speed.per_input_token).max(1e-5),
            per_output_token: by_whole_time.max(by_gaps).max(2e-4),
            per_stream: 0.0,
        };
        Ok(())
    }
}

/// The least of a time over the step's requests, in seconds.
pub fn quickest(step: &Step, time_ms: fn(&Record) -> Option<f64>) -> Option<f64> {
    Some(step.sample.iter().filter_map(time_ms).reduce(f64::min)? / 1000.0)
}

/// Whether the server turned away every prompt of `length`.
pub fn is_refused(step: &Step, length: u32) -> bool {
    let is_refusal = |record: &Record| {
        let kind = record.error.as_ref().map(|fault| fault.kind);
        matches!(kind, Some(FaultKind::Http(400 | 413 | 422 | 500) | FaultKind::StreamError))
    };
    let mut prompts =
        step.sample.iter().filter(|record| record.asked_input_tokens == Some(length)).peekable();
    prompts.peek().is_some() && prompts.all(is_refusal)
}

pub fn span(seconds: f64) -> Span {
    Span((seconds * SECOND as f64) as Micros)
}

pub fn users(experiment: Experiment, users: u32, requests: u32, input: u32, output: u32) -> StepPlan {
    let [input_tokens, output_tokens] = [input, output].map(|tokens| Some(Lengths::Fixed(tokens)));
    StepPlan {
        label: Some(experiment.label().into()),
        experiment: Some(experiment),
        workload: Workload { input_tokens, output_tokens, ..Workload::default() },
        load: Load { pattern: Pattern::closed(users), requests: Some(requests.into()), ..Load::default() },
        ..StepPlan::default()
    }
}

pub fn one_by_one(experiment: Experiment, requests: u32, input: u32, output: u32) -> StepPlan {
    users(experiment, 1, requests, input, output)
}

pub fn script(experiment: Experiment, arrivals: Vec<Arrival>) -> StepPlan {
    let load = Load {
        requests: Some(arrivals.len() as u64),
        pattern: Pattern::Script { arrivals },
        ..Load::default()
    };
    StepPlan {
        label: Some(experiment.label().into()),
        experiment: Some(experiment),
        load,
        ..StepPlan::default()
    }
}

//! About two minutes of loads that pin a live server's model down. Each varies what the others hold still.

use crate::analysis::model::{Detail, Pool, Reach, Served, Server, TrafficExcerpt, Unit, play};
use crate::app::experiments::traffic::Source;
use crate::app::session::Session;
use crate::data::exit::Result;
use crate::data::plan::{Load, Pattern, StepPlan, Workload};
use crate::data::slo::Slo;
use crate::data::units::{Lengths, MILLISECOND, SECOND, Span};
use crate::data::what_if::Change;

/// The seconds of the steps: one user, a few with long prompts, a growing crowd, the user's own workload, a full cache.
const SECONDS: [f64; 5] = [8.0, 25.0, 28.0, 32.0, 40.0];
/// The other steps keep this share of their time where there is one of the user's own.
const BESIDE_OWN_WORKLOAD: f64 = 0.8;
/// Longer pauses between turns would leave that step with too few of them.
const LONGEST_PAUSE: Span = Span(2 * SECOND);
/// For the server to drop what the last deadline cut off.
const PAUSE: Span = Span(700 * MILLISECOND);
/// No prompt takes longer than this to compute, or a slow server would show too few.
const LONGEST_PREFILL_S: f64 = 2.5;
/// Twice the usual token budget, so that some steps are full.
const LONG_PROMPT: f64 = 2.0 * Pool::USUAL_BUDGET as f64;
/// A chat template alone may be nearly this long.
const SHORT_PROMPT: f64 = 48.0;
/// The crowd shows what a request costs even if the load to predict is small, and is bounded if that is huge.
const CROWD: std::ops::RangeInclusive<f64> = 16.0..=600.0;
/// The probes go this far past the load that is to be predicted, to meet any limit that it would.
const OVERSHOOT: f64 = 1.3;

/// The probes reach for what so many of the deployments would meet, evenly spaced among them.
const MOST_DEPLOYMENTS: usize = 12;

/// What is to be predicted.
#[derive(Clone, Copy, Default)]
pub struct Question<'a> {
    pub steps: &'a [StepPlan],
    /// Present if the highest load that meets those SLOs is.
    pub limit_under: Option<(&'a [Slo], Unit)>,
    pub deployments: &'a [Vec<Change>],
}

pub async fn probe(session: &mut Session, question: Question<'_>) -> Result<()> {
    let (source, Question { steps, limit_under, deployments }) = (Source::of(session), question);
    let wanted = steps.iter().map(|step| (step, TrafficExcerpt::of(source.traffic(step)))).collect();
    let mut prober = Prober { source, session, wanted, limit_under, deployments };
    let (longest, context) = (prober.reach().prompt_tokens, prober.context());
    let own = prober.own_workload();
    let time = SECONDS.map(|seconds| if own.is_some() { seconds * BESIDE_OWN_WORKLOAD } else { seconds });
    let costs = prober.server().front().costs;
    let affordable = (LONGEST_PREFILL_S * 1e3 / costs.prefill_ms(1.0).max(1e-6)).max(4.0 * SHORT_PROMPT);
    let long = LONG_PROMPT.max(longest).min(affordable).min(context * 0.75).max(SHORT_PROMPT);
    let most_output = (context * 0.2).max(8.0);
    prober.measure("alone", 1.0, between(SHORT_PROMPT, long), between(8.0, 16.0), time[0]).await?;

    // Answers last a few prompts, so that each prompt meets streams and some steps only decode.
    let server = prober.server();
    let output = (4.0 * server.front().costs.prefill_ms(long / 2.0) / server.token_ms(1.0, 0.0))
        .clamp(24.0, 120.0)
        .min(most_output / 1.5);
    let few = 4.0 * prober.server().decode.workers as f64;
    prober
        .measure(
            "long prompts",
            few,
            between(SHORT_PROMPT, long),
            between(output / 2.0, output * 1.5),
            time[1],
        )
        .await?;

    let server = prober.server();
    let affordable = time[2] / 4.0 * 1e3 / server.front().costs.prefill_ms(1.5 * SHORT_PROMPT).max(1e-3);
    let users =
        (prober.reach().running * OVERSHOOT).clamp(*CROWD.start(), *CROWD.end()).min(affordable.max(4.0));
    let output = (time[2] / 4.0 * 1e3 / server.token_ms(users, users * 200.0))
        .clamp(16.0, 400.0)
        .min(most_output / 1.5);
    let short = between(SHORT_PROMPT, (2.0 * SHORT_PROMPT).min(long));
    let mut crowd = prober.step(
        "crowd",
        users * server.decode.workers as f64,
        short,
        between(output / 2.0, output * 1.5),
        time[2],
    );
    if let Pattern::Closed { ramp, .. } = &mut crowd.load.pattern {
        *ramp = seconds(time[2] / 2.0);
    }
    prober.session.measure(crowd).await?;

    if let Some(own) = own {
        let step = prober.like(own);
        prober.session.measure(step).await?;
    }

    // As many tokens in the cache as the load will have, if they can be computed in half of the time.
    let (server, reach) = (prober.server(), prober.reach());
    let each = (reach.kv_tokens / reach.running.max(1.0))
        .clamp(2.0 * SHORT_PROMPT, (long.max(longest)).min(context * 0.6).max(2.0 * SHORT_PROMPT));
    let affordable = time[4] / 2.0 * 1e3 / server.front().costs.prefill_ms(each).max(1e-3);
    let users = (reach.running * OVERSHOOT).clamp(8.0, *CROWD.end()).min(affordable.max(2.0));
    let steps_to_fill = users * each / f64::from(server.front().token_budget);
    let output =
        (time[4] / 8.0 * 1e3 / server.token_ms(users, users * each)).clamp(16.0, 300.0) + steps_to_fill;
    let output = output.min(most_output / 1.4);
    let (input, output) = (between(each * 0.75, each * 1.25), between(output * 0.7, output * 1.4));
    prober.measure("full cache", users * server.decode.workers as f64, input, output, time[4]).await
}

struct Prober<'a> {
    session: &'a mut Session,
    source: Source,
    wanted: Vec<(&'a StepPlan, TrafficExcerpt)>,
    deployments: &'a [Vec<Change>],
    limit_under: Option<(&'a [Slo], Unit)>,
}

impl Prober<'_> {
    /// As far as it is known by now.
    fn server(&self) -> Server {
        let model = self.session.run.model().filter(|model| model.figures.step_ms.is_some());
        model.map_or_else(|| self.session.first_guess(), |model| model.server)
    }

    fn context(&self) -> f64 {
        self.session
            .run
            .plan()
            .targets
            .first()
            .and_then(|target| target.context_tokens)
            .map_or(f64::INFINITY, f64::from)
    }

    fn reach_of(server: &Server, load: &TrafficExcerpt) -> Option<Reach> {
        let mut reach = Reach::default();
        let mut add = |served: Served| {
            reach.add(&served.record);
            Ok(())
        };
        let played = play(server, load.traffic(), Detail::FirstAndLast, &mut add).ok()?;
        Some(reach.at(played.peaks))
    }

    /// The wanted workload that asks most of the cache, if any has more to it than its lengths.
    fn own_workload(&self) -> Option<Workload> {
        let server = self.server();
        let weight = |step: &StepPlan, load: &TrafficExcerpt| {
            let (reach, workload) = (Self::reach_of(&server, load)?, &step.workload);
            let has_text = workload.any(|own| own.dataset.is_some() || own.corpus.is_some());
            let is_plain = !reach.shares_prefixes && !has_text && workload.extras() == Default::default();
            (!is_plain).then_some(reach.kv_tokens + reach.prefix_distance)
        };
        let weighed = self.wanted.iter().filter_map(|(step, load)| Some((weight(step, load)?, step)));
        weighed.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, step)| step.workload.clone())
    }

    /// A step of that workload, with other draws, and as many users as can each send a few requests.
    fn like(&self, mut workload: Workload) -> StepPlan {
        /// Of the step: the time over which its users start, and that which their first prompts may take.
        const SHARES: (f64, f64) = (0.2, 0.3);
        let (server, prompt) = (self.server(), workload.mean_lengths().0);
        let prompt_s = server.front().costs.prefill_ms(prompt).max(1e-3) / 1e3;
        let affordable = SECONDS[3] * SHARES.1 / prompt_s * server.front().workers as f64;
        let asked = self.wanted.iter().map(|(step, _)| step).filter(|step| step.workload == workload);
        let asked = asked
            .filter_map(|step| step.load.pattern.concurrency())
            .max()
            .filter(|_| self.limit_under.is_none());
        let reach = self.reach();
        let filling =
            reach.running.max(reach.prefix_distance / prompt.max(1.0)) * server.decode.workers as f64;
        let wanted = asked.map_or(filling, f64::from).max(3.0 * server.decode.workers as f64);
        let concurrency = wanted.min(affordable).clamp(2.0, *CROWD.end()) as u32;
        workload.seed = workload.seed.wrapping_add(1);
        shorten_pauses(&mut workload);
        let pattern = Pattern::Closed { concurrency, ramp: seconds(SECONDS[3] * SHARES.0) };
        let load = Load { pattern, duration: Some(seconds(SECONDS[3])), ..Load::default() };
        StepPlan { label: Some("own workload".into()), pause: PAUSE, workload, load, ..StepPlan::default() }
    }

    /// What the wanted loads would ask of that server, as it is and as it is to be changed.
    fn reach(&self) -> Reach {
        let some = self.deployments.iter().step_by(self.deployments.len().div_ceil(MOST_DEPLOYMENTS).max(1));
        let model = self.session.run.model().filter(|model| model.figures.step_ms.is_some());
        let changed = some.filter_map(|changes| Some(model?.with(changes, false).model.server));
        let on = |server: Server| {
            let at_limit =
                (self.wanted.first().zip(self.limit_under)).and_then(|((step, _), (slos, unit))| {
                    server.load_limit(slos, unit, self.source.at_unit_rate(step, 0), None)
                });
            let of_loads = self.wanted.iter().filter_map(move |(_, load)| Self::reach_of(&server, load));
            of_loads.chain(at_limit.map(|(_, reach)| reach))
        };
        changed.chain([self.server()]).flat_map(on).fold(Reach::default(), Reach::joined)
    }

    fn step(&self, label: &str, users: f64, input: Lengths, output: Lengths, length_s: f64) -> StepPlan {
        let mix = self.wanted.first().map(|(step, _)| step.workload.mix.clone()).unwrap_or_default();
        StepPlan {
            label: Some(label.into()),
            pause: PAUSE,
            workload: Workload {
                input_tokens: Some(input),
                output_tokens: Some(output),
                mix,
                ..Workload::default()
            },
            load: Load {
                pattern: Pattern::closed((users.round() as u32).max(1)),
                duration: Some(seconds(length_s)),
                ..Load::default()
            },
            ..StepPlan::default()
        }
    }

    async fn measure(
        &mut self,
        label: &str,
        users: f64,
        input: Lengths,
        output: Lengths,
        length_s: f64,
    ) -> Result<()> {
        let step = self.step(label, users, input, output, length_s);
        self.session.measure(step).await.map(drop)
    }
}

fn shorten_pauses(workload: &mut Workload) {
    workload.think_time = workload.think_time.min(LONGEST_PAUSE);
    workload.max_wait =
        workload.dataset.as_ref().map(|_| workload.max_wait.unwrap_or(LONGEST_PAUSE).min(LONGEST_PAUSE));
    workload.classes.iter_mut().for_each(|class| shorten_pauses(&mut class.workload));
}

fn between(low: f64, high: f64) -> Lengths {
    Lengths::Uniform((low as u32).max(1), (high.max(low) as u32).max(1))
}

fn seconds(seconds: f64) -> Span {
    Span((seconds * SECOND as f64) as u64)
}

//! The experiments about time: one probe from start to end, a sustained load, an idle spell and long answers.

use super::diagnosis::{Diagnosis, Stop};
use super::gentle;
use super::steps::{arrival, is_refused, one_by_one, script, span, users};
use crate::analysis::findings::rules::throttling::{HOT_SPELL, LEAST_SLOWDOWN, latest_paces};
use crate::analysis::findings::{Code, first_output_ms};
use crate::analysis::stats::{median, quantile};
use crate::data::experiment::Experiment;
use crate::data::plan::{Mode, StepPlan};
use crate::data::units::{SECOND, to_seconds};

const SUSTAINED_S: f64 = 22.0;
/// Just past the 30 seconds after which many servers go to sleep.
const IDLE_S: f64 = 32.0;
/// Just past the usual timeouts of gateways.
const LONG_ANSWERS_S: [f64; 2] = [64.0, 34.0];
const SILENT_ANSWER_S: f64 = 11.0;

fn probe_step(diagnosis: &mut Diagnosis, experiment: Experiment, requests: u32) -> StepPlan {
    let tokens = diagnosis.output_for(0.35, 24, 48);
    let mut step = one_by_one(
        experiment,
        requests,
        diagnosis.short_prompt,
        *diagnosis.probe_tokens.get_or_insert(tokens),
    );
    // A balancer that deals out connections would otherwise show only one replica.
    step.load.new_connections = true;
    step
}

/// Enough of them to show two groups, or others' requests.
pub async fn first_probes(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    let each_s = diagnosis.speed.seconds(1, diagnosis.short_prompt, 24);
    let step = probe_step(diagnosis, Experiment::Probes, (7.0 / each_s).clamp(9.0, 18.0) as u32);
    let waits = diagnosis.measure(step).await?.sample.iter().filter_map(first_output_ms);
    let longest_s = quantile(waits, 0.9).unwrap_or(0.0) / 1e3;
    diagnosis.speed.longest_wait = longest_s.max(diagnosis.speed.first_token());
    Ok(())
}

pub async fn checkpoint(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    let step = probe_step(diagnosis, Experiment::Probes, 3);
    diagnosis.measure(step).await?;
    let rise = diagnosis
        .scope()
        .filter(|_| diagnosis.budget.is_some())
        .and_then(|scope| gentle::rise_in_latency(&scope));
    rise.map_or(Ok(()), |how| Err(Stop::LatencyRose(how)))
}

/// Whether the server seems to be down or to hang, and does not answer another probe either.
pub async fn is_down(diagnosis: &mut Diagnosis<'_>) -> bool {
    if diagnosis.session.run.server_down().is_none() {
        return false;
    }
    let step = StepPlan { pause: span(2.0), ..probe_step(diagnosis, Experiment::Sizing, 1) };
    diagnosis.borrow_time(10.0);
    diagnosis.measure(step).await.is_ok_and(|probe| probe.summary.requests.ok == 0)
}

/// Steps that end by their count and not at a deadline, so that no work is left behind.
pub async fn sustained(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const MOST_USERS: u32 = 64;
    const WAVES: u32 = 3;
    let (limits, short) = (diagnosis.limits, diagnosis.short_prompt);
    let output = diagnosis.output_among(limits.at_the_knee(MOST_USERS), 1.4, 24, 512);
    let crowd = limits.at_the_knee(MOST_USERS).min(limits.fitting(short + output));
    let (began, mut first_ms) = (diagnosis.now_s(), None);
    let (mut until_s, mut has_slowed) = (began + SUSTAINED_S, false);
    for repeat in 0.. {
        let step_began = diagnosis.now_s();
        let step = StepPlan { repeat, ..users(Experiment::Sustained, crowd, WAVES * crowd, short, output) };
        let latest_ms = median(latest_paces(&[diagnosis.measure(step).await?], 3 * SECOND));
        first_ms = first_ms.or(latest_ms);
        // A slowdown that sets in late must be watched for long enough too.
        if latest_ms > first_ms.map(|ms| LEAST_SLOWDOWN * ms) && !std::mem::replace(&mut has_slowed, true) {
            until_s = until_s.max(diagnosis.now_s() + to_seconds(HOT_SPELL));
            diagnosis.borrow_time(to_seconds(HOT_SPELL));
        }
        let step_s = diagnosis.now_s() - step_began;
        if diagnosis.now_s() + step_s / 3.0 >= until_s
            || diagnosis.seconds_left() < step_s
            || latest_ms.is_none()
        {
            break;
        }
    }
    Ok(())
}

/// Sends nothing for a while, and then the probes and one step of the sustained load again.
pub async fn rest(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const SHORTEST_IDLE_S: f64 = 10.0;
    let mut probes = probe_step(diagnosis, Experiment::Rest, 4);
    let mut again = diagnosis.steps_of(Experiment::Sustained).last().map(|step| step.plan.clone());
    let idle_s =
        (diagnosis.seconds_left() - diagnosis.expected_s(&probes) - 3.0).clamp(SHORTEST_IDLE_S, IDLE_S);
    // Waking up may take longer than any estimate.
    diagnosis.borrow_time(45.0);
    (probes.pause, probes.load.duration) = (span(idle_s), Some(span(45.0)));
    diagnosis.measure(probes).await?;
    if let Some(mut step) = again.take() {
        // With fewer waves, fewer of its steps would also read prompts, and it would seem faster for that.
        step.load.duration = None;
        diagnosis.measure(step).await?;
    }
    Ok(())
}

/// A few streams that only decode, for as long as there is time; and one long answer that is not streamed, which a
/// gateway's read timeout meets as silence.
pub async fn long_answers(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const MOST_STREAMS: u32 = 4;
    /// So that a cut after one elapsed time differs from a crash at one instant.
    const STAGGER_S: f64 = 0.4;
    let (short, is_gentle) = (diagnosis.short_prompt, diagnosis.budget.is_some());
    diagnosis.add_overtime();
    let spare_s = diagnosis.seconds_left() - 4.0;
    let is_affordable =
        |seconds: &f64| seconds + SILENT_ANSWER_S <= spare_s && !(is_gentle && *seconds > LONG_ANSWERS_S[1]);
    let seconds = LONG_ANSWERS_S.into_iter().find(is_affordable).unwrap_or(spare_s.min(LONG_ANSWERS_S[1]));
    // The speed is known only roughly, so the answers are too long and the deadline ends them.
    let tokens_for = |diagnosis: &Diagnosis, seconds: f64| {
        diagnosis.output_for(1.3 * seconds, 16, if is_gentle { 4000 } else { 16_000 })
    };
    let mut tokens =
        tokens_for(diagnosis, seconds).min(diagnosis.limits.kv_tokens.map_or(u32::MAX, |pool| pool / 4 * 3));
    let streams = match diagnosis.limits.admitted {
        _ if is_gentle => gentle::MOST_IN_FLIGHT,
        Some(admitted @ ..=8) => admitted.min(2).min((diagnosis.room(0) / (short + tokens)).max(1)),
        _ => MOST_STREAMS.min(diagnosis.limits.fitting(short + tokens)),
    };
    loop {
        let arrivals = (0..streams).map(|place| arrival(f64::from(place) * STAGGER_S, short, tokens));
        let mut step = script(Experiment::LongAnswers, arrivals.collect());
        step.load.duration = Some(span(
            (seconds + f64::from(streams) * STAGGER_S).min(diagnosis.seconds_left() - 1.5).max(1.0),
        ));
        if !is_refused(diagnosis.measure(step).await?, short) || tokens < 512 {
            break;
        }
        // Hosted servers bound an answer's length apart from the context.
        tokens = (1 << (tokens - 1).ilog2()) - short.min(128);
    }
    if diagnosis.wants(Code::StreamCut)
        && !diagnosis.has_found(Code::StreamCut)
        && diagnosis.seconds_left() > SILENT_ANSWER_S + 2.0
    {
        let mut step =
            one_by_one(Experiment::LongAnswers, 1, short, tokens_for(diagnosis, SILENT_ANSWER_S).min(tokens));
        (step.mode, step.load.duration) =
            (Mode::NonStream, Some(span(SILENT_ANSWER_S.min(diagnosis.seconds_left() - 1.5))));
        diagnosis.measure(step).await?;
    }
    Ok(())
}

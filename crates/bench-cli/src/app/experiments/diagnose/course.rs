//! The experiments about time: one probe from start to end, a sustained load, an idle spell and long answers.

use itertools::Itertools;

use super::diagnosis::{Diagnosis, Stop};
use super::gentle;
use super::steps::{arrival, burst, is_refused, one_by_one, script, span};
use crate::analysis::findings::effects::SLIGHT;
use crate::analysis::findings::records::first_output_ms;
use crate::analysis::findings::rules::throttling::{HOT_SPELL, WARMING, step_pace_ms};
use crate::analysis::findings::rules::{cold_start, stream_cut};
use crate::analysis::findings::signals::{speed::Checkpoint, stream::Stream};
use crate::analysis::stats::{Step, quantile};
use crate::data::experiment::Experiment;
use crate::data::plan::{Arrival, Mode, StepPlan};
use crate::data::units::{SECOND, to_seconds};

/// Just past the usual timeouts of servers and of gateways.
const IDLE_S: f64 = (cold_start::USUAL_TIMEOUT / SECOND + 2) as f64;
const LONG_ANSWERS_S: [f64; 2] = [(stream_cut::LONGEST_USUAL_LIMIT / SECOND + 2) as f64, 32.0];
const SILENT_ANSWER_S: f64 = 11.0;
/// So many streams keep a device busy.
const BUSY_STREAMS: u32 = 8;

fn probe_step(diagnosis: &mut Diagnosis, experiment: Experiment, requests: u32) -> StepPlan {
    let tokens = diagnosis.output_for(0.3, 16, 48);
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
    let each_s = diagnosis.speed.seconds(1, diagnosis.short_prompt, 16);
    let step = probe_step(diagnosis, Experiment::Probes, (5.0 / each_s).clamp(9.0, 18.0) as u32);
    let waits = diagnosis.measure(step).await?.sample.iter().filter_map(first_output_ms);
    let longest_s = quantile(waits, 0.9).unwrap_or(0.0) / 1e3;
    diagnosis.speed.longest_wait = longest_s.max(diagnosis.speed.first_token());
    Ok(())
}

pub async fn checkpoint(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    let step = probe_step(diagnosis, Experiment::Probes, 2);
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
    diagnosis.take_time(10.0);
    diagnosis.measure(step).await.is_ok_and(|probe| probe.summary.requests.ok == 0)
}

/// A rung of the ladder again and again, until the server has been busy for long, or has been slow for long.
pub async fn sustained(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const MOST_USERS: u32 = 40;
    const FEWEST_BURSTS: u32 = 3;
    let (limits, short) = (diagnosis.limits, diagnosis.short_prompt);
    let crowd = limits.at_the_knee(MOST_USERS);
    let output = limits.lead_tokens(crowd) + diagnosis.output_among(crowd, 0.8, 24, 512);
    let step = burst(Experiment::Sustained, crowd.min(limits.fitting(short + output)), short, output);
    let rungs = diagnosis.steps_of(Experiment::Ladder).into_iter();
    let cool_ms = rungs.filter(|rung| rung.summary.concurrency >= Some(crowd)).find_map(step_pace_ms);
    let busy_s =
        diagnosis.steps_of(Experiment::LongAnswers).last().and_then(|step| heating_s(step)).unwrap_or(0.0);
    let (mut until_s, mut has_slowed) = (diagnosis.now_s() + to_seconds(WARMING) - busy_s, false);
    for repeat in 1.. {
        let began = diagnosis.now_s();
        let Some(pace_ms) =
            step_pace_ms(diagnosis.measure(StepPlan { repeat: repeat - 1, ..step.clone() }).await?)
        else {
            break;
        };
        let mut is_slow = cool_ms.is_some_and(|ms| pace_ms >= SLIGHT * ms);
        // The ladder itself may have met a hot device.
        if repeat == FEWEST_BURSTS && !is_slow && !has_slowed {
            checkpoint(diagnosis).await?;
            let all = diagnosis.scope().map(|scope| Checkpoint::all(&scope)).unwrap_or_default();
            is_slow = all
                .first()
                .zip(all.last())
                .is_some_and(|(first, last)| last.pace_ms >= SLIGHT * first.pace_ms);
        }
        if is_slow && !std::mem::replace(&mut has_slowed, true) {
            until_s = until_s.max(diagnosis.now_s() + to_seconds(HOT_SPELL));
            diagnosis.take_time(to_seconds(HOT_SPELL));
        }
        let is_done = repeat >= FEWEST_BURSTS && diagnosis.now_s() >= until_s;
        if is_done || diagnosis.seconds_left() < diagnosis.now_s() - began {
            break;
        }
    }
    Ok(())
}

/// For how long the step kept the device busy, less the time at its end in which it could cool again.
fn heating_s(step: &Step) -> Option<f64> {
    let (streams, last) = (Stream::all(step), BUSY_STREAMS as usize - 1);
    let ends = streams.iter().map(Stream::ends).sorted().rev().collect_vec();
    let (from, to) = (streams.get(last)?.begins(), *ends.get(last)?);
    Some(to_seconds(to.saturating_sub(from).saturating_sub(ends[0] - to)))
}

/// Sends nothing for a while, and then the probes and the sustained load again.
pub async fn rest(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const SHORTEST_IDLE_S: f64 = 10.0;
    let mut probes = probe_step(diagnosis, Experiment::Rest, 4);
    let bursts = diagnosis.steps_of(Experiment::Sustained);
    // A slowdown that was watched for long deserves a second look.
    let again: Vec<StepPlan> = bursts.iter().step_by(4).take(2).map(|step| step.plan.clone()).collect();
    // Waking up may take longer than any estimate.
    diagnosis.borrow_time(45.0);
    let idle_s = (diagnosis.seconds_left()
        - 1.5 * again.iter().chain([&probes]).map(|step| diagnosis.expected_s(step)).sum::<f64>())
    .clamp(SHORTEST_IDLE_S, IDLE_S);
    (probes.pause, probes.load.duration) = (span(idle_s), Some(span(45.0)));
    diagnosis.measure(probes).await?;
    for step in again {
        diagnosis.measure(step).await?;
    }
    Ok(())
}

/// Two streams that only decode, for longer than gateways allow. A crowd joins them, so that the device warms up too.
pub async fn long_answers(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const MOST_STREAMS: u32 = 16;
    /// So that a cut after one elapsed time differs from a crash at one instant.
    const STAGGER_S: f64 = 0.2;
    /// The crowd stays for this share of the time.
    const CROWDED: f64 = 0.8;
    let (short, limits) = (diagnosis.short_prompt, diagnosis.limits);
    diagnosis.take_time((LONG_ANSWERS_S[1] + 2.0 - diagnosis.seconds_left()).clamp(0.0, 4.0));
    let spare_s = diagnosis.seconds_left() - 1.5;
    let seconds = LONG_ANSWERS_S.into_iter().find(|seconds| *seconds <= spare_s).unwrap_or(spare_s.max(1.0));
    let pool = limits.kv_tokens.map_or(u32::MAX, |pool| pool / 4 * 3);
    let mut tokens = overlong(diagnosis, seconds).min(pool);
    let room =
        limits.admitted.filter(|admitted| *admitted <= BUSY_STREAMS).map_or(pool, |_| diagnosis.room(0));
    let first = (room / (short + tokens)).clamp(1, limits.admitted.unwrap_or(2).min(2));
    // The crowd's answers end by themselves, so that no server goes on with them through the next experiments.
    let crowded = |streams: u32| diagnosis.speed.long_answer(first + streams, CROWDED * seconds) as u32;
    let fits = |streams: &u32| {
        streams * (short + crowded(*streams)) + first * tokens <= limits.held_tokens.min(room)
    };
    let streams = (0..=MOST_STREAMS.min(limits.streams).saturating_sub(first)).rfind(fits).unwrap_or(0);
    let crowds_tokens = crowded(streams);
    loop {
        let leaving = |place| Arrival {
            hang_up_after: Some(span(seconds)),
            ..arrival(f64::from(place) * 2.0 * STAGGER_S, short, tokens)
        };
        let joining = |place| {
            arrival(
                (1.0 - CROWDED) * seconds + f64::from(place) * STAGGER_S / 2.0,
                short,
                crowds_tokens.min(tokens),
            )
        };
        let mut step = script(
            Experiment::LongAnswers,
            (0..first).map(leaving).chain((0..streams).map(joining)).collect(),
        );
        step.load.duration = Some(span((seconds / CROWDED).min(diagnosis.seconds_left().max(1.0))));

        if !is_refused(diagnosis.measure(step).await?, short) || tokens < 512 {
            return Ok(());
        }
        // Hosted servers bound an answer's length apart from the context.
        tokens = (1 << (tokens - 1).ilog2()) - short.min(128);
    }
}

/// The speed is known only roughly, so such an answer is too long and llmbench ends it.
fn overlong(diagnosis: &Diagnosis, seconds: f64) -> u32 {
    diagnosis.output_for(1.3 * seconds, 16, if diagnosis.budget.is_some() { 4400 } else { 16_000 })
}

/// A gateway's read timeout meets an answer that is not streamed as silence.
pub async fn silent_answer(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    if diagnosis.has_found(&stream_cut::RULE) || diagnosis.seconds_left() < SILENT_ANSWER_S + 1.0 {
        return Ok(());
    }
    let taken = diagnosis.steps_of(Experiment::LongAnswers).last().and_then(|step| step.sample.first());
    let tokens =
        overlong(diagnosis, SILENT_ANSWER_S).min(taken.map_or(u32::MAX, |one| one.asked_output_tokens));
    let mut step = one_by_one(Experiment::SilentAnswer, 1, diagnosis.short_prompt, tokens);
    (step.mode, step.load.duration) = (Mode::NonStream, Some(span(SILENT_ANSWER_S)));
    diagnosis.measure(step).await.map(drop)
}

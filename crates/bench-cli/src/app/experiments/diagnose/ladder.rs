//! Climbs until the server stops gaining: first in requests, then in tokens.

use super::diagnosis::{Diagnosis, Stop};
use super::steps::{FEW_TOKENS, burst, is_refused, one_by_one, span};
use crate::analysis::findings::records::is_swamped;
use crate::analysis::findings::rules::kv_pressure;
use crate::analysis::findings::signals::{failures::passing_per_s, occupancy::Occupancy, speed::Batch};
use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;
use crate::data::plan::{Pattern, StepPlan};
use crate::data::units::Rate;

/// From 40 on, each is a quarter above a usual limit, so that enough requests wait to show it.
const RUNGS: [u32; 6] = [4, 16, 40, 80, 160, MOST_USERS];
/// Stands in for the second where time is short.
const SHORT_RUNG: u32 = 8;
pub const MOST_USERS: u32 = 320;
/// A rung that adds less than this factor to the throughput has gained nothing.
const LEAST_GAIN: f64 = 1.1;
/// Beyond this, the KV cache is as large as a server that fits its card has.
const MOST_TOKENS: u32 = 160_000;
const LONGEST_PREFILL_S: f64 = 16.0;

/// What one burst showed.
struct Rung {
    batch: Option<Batch>,
    /// How many ran at once, if others waited; whether a want of compute is ruled out; and the tokens that they held.
    limit: Option<(u32, bool, u32)>,
    tokens: u32,
    was_preempted: bool,
    answered: u32,
    was_refused: bool,
    is_client_limited: bool,
}

impl Rung {
    fn of(step: &Step) -> Self {
        let refused = step.sample.iter().filter(|record| record.is_refused()).count();
        let own = Occupancy::of(step);
        Self {
            batch: Batch::of(step),
            limit: own.has_queue.then_some((own.streams as u32, own.is_capped, own.tokens as u32)),
            tokens: own.tokens as u32,
            was_preempted: own.was_preempted(),
            answered: step.summary.requests.ok as u32,
            was_refused: 6 * refused > step.sample.len(),
            is_client_limited: is_swamped(step),
        }
    }
}

/// Bursts of short prompts. Where some wait, the same burst with longer answers tells a limit from a want of compute.
pub async fn requests(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    let (given, short) = (diagnosis.limits.knee, diagnosis.short_prompt);
    let rungs = RUNGS.into_iter().filter(|users| given.is_none_or(|given| *users < given)).chain(given);
    let together = diagnosis.output_for((4.0 * diagnosis.speed.first_token()).clamp(0.6, 2.5), 40, 200);
    let (mut best_rate, mut without_gain) = (0.0, 0);
    for mut users in rungs {
        let output = (together + diagnosis.limits.lead_tokens(users)).min(diagnosis.room(short));
        let mut step = burst(Experiment::Ladder, users, short, output);
        let expected_s = diagnosis.expected_s(&step);
        if users > RUNGS[0] && 1.5 * expected_s > diagnosis.seconds_left() {
            if users != RUNGS[1] {
                break;
            }
            // A server this slow runs on a CPU, where a few slots are the commonest trouble of all.
            (users, step) = (SHORT_RUNG, burst(Experiment::Ladder, SHORT_RUNG, short, output));
            diagnosis.borrow_time(3.0 * expected_s);
        }
        let mut rung = Rung::of(diagnosis.measure(step).await?);
        if let Some((admitted, is_cap, _)) = rung.limit.filter(|_| !rung.was_preempted && !rung.was_refused) {
            (diagnosis.limits.admitted, diagnosis.limits.streams) = (Some(admitted), admitted);
            // A limit that high has kept dozens waiting, and a second look would cost much.
            if !(is_cap && admitted >= 128) {
                let users = if is_cap { users.min(admitted + admitted / 2 + 2) } else { users };
                let longer = burst(Experiment::Ladder, users, short, (2 * output).min(diagnosis.room(short)));
                rung = Rung::of(diagnosis.measure(longer).await?);
            }
            diagnosis.limits.admitted =
                rung.limit.filter(|(again, is_cap, _)| *is_cap || *again == admitted).map(|limit| limit.0);
        }
        if note(diagnosis, users, &rung) {
            break;
        }
        let rate = rung.batch.map_or(0.0, |batch| batch.tokens_per_s());
        // One rung without gain may be a cliff, beyond which throughput grows again.
        without_gain = if rate < LEAST_GAIN * best_rate { without_gain + 1 } else { 0 };
        best_rate = rate.max(best_rate);
        if without_gain == 2 || rung.is_client_limited {
            break;
        }
    }
    Ok(())
}

/// Keeps what the rung showed, and tells whether it is the last.
fn note(diagnosis: &mut Diagnosis, users: u32, rung: &Rung) -> bool {
    let (limits, speed) = (&mut diagnosis.limits, &mut diagnosis.speed);
    if rung.was_preempted {
        limits.kv_tokens = Some(rung.tokens);
        return true;
    }
    if let Some(batch) = rung.batch {
        speed.learn_batch(batch.streams, batch.tpot_ms);
        limits.lead_per_request = batch.lead_tokens / f64::from(batch.streams.max(1));
        limits.knee = limits.knee.or((batch.tpot_ms >= 2e3 * speed.tpot(0)).then_some(batch.streams));
    }
    limits.admitted_tokens = rung.limit.map_or(0, |(_, _, tokens)| tokens);
    limits.streams = match limits.admitted {
        Some(admitted) => admitted,
        None if rung.was_refused => limits.streams.max(rung.answered / 2).min(rung.answered).max(1),
        None => users,
    };
    limits.admitted.is_some() || rung.was_refused || rung.answered == 0
}

/// Far fewer requests than the server admits, with long prompts.
pub async fn tokens(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const MOST_LONG_REQUESTS: u32 = 32;
    /// Servers with so few slots often divide one context among them, and fail a request that finds it full.
    const MOST_SLOTS_SHARING_A_CONTEXT: u32 = 8;
    let limits = diagnosis.limits;
    // Holding this many shows that the limit on requests was none on tokens.
    let beyond_the_cap = limits.admitted.map_or(0, |_| 5 * limits.admitted_tokens / 2);
    let affordable = diagnosis.input_for(LONGEST_PREFILL_S.min(0.45 * diagnosis.seconds_left()));
    let given = diagnosis
        .steps_of(Experiment::GivenLoad)
        .into_iter()
        .map(|step| Occupancy::of(step).tokens as u32)
        .max();
    let wanted = if diagnosis.wants(&kv_pressure::RULE) {
        given.map_or(MOST_TOKENS, |held| held + held / 2)
    } else {
        0
    };
    let mut most = wanted.min(affordable).max(beyond_the_cap);
    if limits.streams <= MOST_SLOTS_SHARING_A_CONTEXT {
        most = most.min(diagnosis.room(0) / 4 * 3);
    }
    let first = limits.kv_tokens.map_or(most / 6, |pool| 2 * pool);
    let users = (limits.streams / 2).clamp(limits.streams.min(2), MOST_LONG_REQUESTS);
    // Until one rung has shown it, prompts are taken to be read in small pieces.
    let mut lead_per_token = 1.0 / 512.0;
    for tokens in [first, most].into_iter().filter(|tokens| *tokens > 0).skip(usize::from(wanted == 0)) {
        let step = long_burst(diagnosis, users, tokens, lead_per_token);
        let Some(rung) = measure_long(diagnosis, step.clone()).await? else { continue };
        diagnosis.limits.held_tokens = rung.tokens.max(diagnosis.limits.held_tokens);
        if let Some(batch) = rung.batch {
            diagnosis.speed.learn_context(batch.streams, rung.tokens, batch.tpot_ms);
        }
        let held = rung.limit.filter(|(_, is_cap, _)| *is_cap);
        if rung.was_preempted || held.is_some() {
            diagnosis.limits.kv_tokens = Some(rung.tokens);
        }
        if let Some((admitted, ..)) = held.filter(|_| !diagnosis.has_found(&kv_pressure::RULE)) {
            let (users, (input, output)) = (admitted + admitted / 4 + 2, step.workload.mean_lengths());
            let output = (3 * output as u32 / 2).min(diagnosis.room(input as u32));
            measure_long(diagnosis, burst(Experiment::TokenLadder, users, input as u32, output)).await?;
        }
        if diagnosis.has_found(&kv_pressure::RULE) || rung.was_refused {
            break;
        }
        // A size that the server states, and that its gauge bears out, need not be filled.
        if diagnosis.has_passed(&kv_pressure::RULE) && given.is_none() {
            diagnosis.limits.held_tokens = rung.tokens.max(kv_pressure::ROOMY_POOL as u32);
            break;
        }
        lead_per_token =
            rung.batch.map_or(lead_per_token, |batch| batch.lead_tokens / f64::from(rung.tokens.max(1)));
    }
    Ok(())
}

/// About `tokens` in all. The answers last until all have begun, and then for a few prefills' time.
fn long_burst(diagnosis: &Diagnosis, users: u32, tokens: u32, lead_per_token: f64) -> StepPlan {
    const MOST_LEAD_TOKENS: f64 = 900.0;
    let reading_s = diagnosis.speed.seconds(1, (tokens / users).min(diagnosis.room(0)), 0);
    let together = diagnosis.output_among(users, (3.0 * reading_s).clamp(1.0, 4.0), 24, 400);
    let lead = (1.2 * lead_per_token * f64::from(tokens)).min(MOST_LEAD_TOKENS) as u32;
    let output = (together + lead).min(diagnosis.room(0) / 2).max(FEW_TOKENS);
    let input = (tokens / users).min(diagnosis.room(output)).max(diagnosis.short_prompt);
    // Where the context bounds a prompt, more requests make up for it.
    let users = (tokens / input).clamp(users, users.max(diagnosis.limits.streams / 2));
    burst(Experiment::TokenLadder, users, input, output)
}

/// A full cache would serve the burst in many waves, and the first shows all there is to see. Absent if the prompts
/// were too long for the server.
async fn measure_long(diagnosis: &mut Diagnosis<'_>, mut step: StepPlan) -> Result<Option<Rung>, Stop> {
    let (input, output) = step.workload.mean_lengths();
    // Decoding is slower over long prompts, by an amount that is not known yet.
    let allowed_s = 1.3 * diagnosis.expected_s(&step) + output * diagnosis.speed.tpot(1) + 3.0;
    step.load.duration = Some(span(allowed_s.min(diagnosis.seconds_left()).max(1.0)));
    let measured = diagnosis.measure(step).await?;
    if is_refused(measured, input as u32) {
        diagnosis.context = Some(1 << ((input + output) as u32).max(2).ilog2());
        return Ok(None);
    }
    Ok(Some(Rung::of(measured)))
}

/// Where requests were refused: evenly spaced ones until some are refused again, and then more and longer ones.
pub async fn refusals(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const SECONDS: f64 = 4.0;
    let is_limited = |step: &Step| {
        step.summary.errors.contains_key("http_429") || (step.sample.len() >= 8 && Rung::of(step).was_refused)
    };
    if !diagnosis.was_refused() || !diagnosis.session.run.steps.iter().any(is_limited) {
        return Ok(());
    }
    let short = diagnosis.short_prompt;
    let steady = |per_s: f64, output: u32| {
        let mut step = one_by_one(Experiment::Refusals, (per_s * SECONDS) as u32, short, output);
        step.load.pattern = Pattern::Rate { rate: Rate::each_second(per_s), burstiness: None };
        step
    };
    for per_s in [20.0, 70.0, 240.0] {
        if passing_per_s(diagnosis.measure(steady(per_s, FEW_TOKENS)).await?).is_some() {
            let longer = diagnosis.output_for(0.6, 16, 128);
            return diagnosis.measure(steady(2.0 * per_s, longer)).await.map(drop);
        }
    }
    Ok(())
}

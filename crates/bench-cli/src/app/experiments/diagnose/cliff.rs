//! Looks for a batch size past which steps jump.
//!
//! A batch whose answers end one after another passes through every size in a few seconds. Where its pace falls at
//! once, bursts on the two sides close in on the size.

use super::diagnosis::{Diagnosis, Stop};
use super::sizing::ProbedCosts;
use super::steps::{arrival, burst, script};
use crate::analysis::findings::records::{Interval, length_ms};
use crate::analysis::findings::signals::speed::Batch;
use crate::analysis::findings::signals::stream::{Stream, are_even};
use crate::analysis::stats::{Step, median};
use crate::data::experiment::Experiment;

/// Padding a batch to the next captured size costs less.
const LEAST_JUMP: f64 = 1.13;
const SMALLEST_BATCH: u32 = 8;
/// The batch shrinks no further than this.
const LAST_STREAMS: f64 = 3.0;
/// Gaps on each side of a moment that are compared.
const WINDOW: usize = 9;
const MOST_BISECTIONS: usize = 6;

pub async fn search(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const DRAIN_S: f64 = 5.0;
    let (limits, short) = (diagnosis.limits, diagnosis.short_prompt);
    let top = limits.streams.min(limits.fitting(short + 96));
    if top < SMALLEST_BATCH {
        return Ok(());
    }
    // The batch shrinks by a steady share with each token.
    let folds = (f64::from(top) / LAST_STREAMS).ln();
    let tokens_a_fold = f64::from(diagnosis.output_among(top / 4, DRAIN_S / folds, 25, 200));
    let lead = limits.lead_tokens(top) + 2 * WINDOW as u32;
    let request = |rank: u32| {
        let later = tokens_a_fold * (f64::from(top) / f64::from(rank).max(LAST_STREAMS)).ln();
        arrival(f64::from(rank) * 4e-4, short, (lead + later as u32).min(diagnosis.room(short)))
    };
    let drain = script(Experiment::Drain, (1..=top).map(request).collect());
    let speed = diagnosis.speed;
    let in_the_drain = suspect(diagnosis.measure(drain).await?, &speed);
    let Some((low, high)) = in_the_drain.or_else(|| between_rungs(diagnosis)) else { return Ok(()) };
    bisect(diagnosis, low.max(2), high.min(top)).await
}

/// The sizes between which the pace of the longest stream fell most, if that was a jump.
fn suspect(step: &Step, speed: &ProbedCosts) -> Option<(u32, u32)> {
    let streams = Stream::all(step);
    let longest = streams.iter().max_by_key(|stream| stream.ends())?;
    let all_begun = streams.last()?.begins();
    let gaps: Vec<_> = longest.gaps().filter(|gap| gap.0 >= all_begun).collect();
    let typical = |gaps: &[_]| median(gaps.iter().copied().map(length_ms)).unwrap_or(1.0);
    let running = |at| streams.iter().filter(|stream| stream.spans((at, at))).count() as u32;
    // Beyond what the streams that ended meanwhile had cost.
    let pace = |side: &[Interval]| typical(side) / speed.tpot(running(side[WINDOW / 2].0));
    let fall = |around: &[_]| pace(&around[..WINDOW]) / pace(&around[WINDOW..]);
    let is_even = |side: &[_]| are_even(&side.iter().copied().map(length_ms).collect::<Vec<_>>());
    let jumps = gaps
        .windows(2 * WINDOW)
        .filter(|around| fall(around) >= LEAST_JUMP && around.chunks(WINDOW).all(is_even));
    let around = jumps.max_by(|a, b| fall(a).total_cmp(&fall(b)))?;

    let (low, high) = (running(around[2 * WINDOW - 1].1), running(around[0].0));
    Some(((low - low / 20).saturating_sub(1), high + high / 20 + 1))
}

/// Where tokens cannot be watched, only a fall in the ladder's throughput shows it.
fn between_rungs(diagnosis: &Diagnosis) -> Option<(u32, u32)> {
    let rungs: Vec<Batch> =
        diagnosis.steps_of(Experiment::Ladder).into_iter().filter_map(Batch::of).collect();
    let falls = |pair: &&[Batch]| {
        pair[1].is_even
            && pair[1].streams > pair[0].streams
            && pair[1].tokens_per_s() < pair[0].tokens_per_s()
    };
    rungs.windows(2).find(falls).map(|pair| (pair[0].streams, pair[1].streams))
}

async fn bisect(diagnosis: &mut Diagnosis<'_>, mut low: u32, mut high: u32) -> Result<(), Stop> {
    let Some((mut fast, mut slow)) = tpot_ms(diagnosis, low).await?.zip(tpot_ms(diagnosis, high).await?)
    else {
        return Ok(());
    };
    // A suspect is worth more than the last seconds of the later experiments.
    diagnosis.borrow_time(15.0);
    for _ in 0..MOST_BISECTIONS {
        let began = diagnosis.now_s();
        if !is_jump(diagnosis, [low, high], slow / fast) {
            return Ok(());
        }
        if high <= low + 1 {
            break;
        }
        // Graphs are captured for round sizes, so those are tried first.
        let round = (1..10).rev().map(|bits| (high - 1) >> bits << bits).find(|size| *size > low);
        let middle = if low.is_multiple_of(16) && high - low < 16 {
            low + 1
        } else {
            round.unwrap_or(low.midpoint(high))
        };
        let Some(ms) = tpot_ms(diagnosis, middle).await? else { break };
        if ms * ms < fast * slow {
            (low, fast) = (middle, ms)
        } else {
            (high, slow) = (middle, ms)
        }
        if diagnosis.seconds_left() < 4.0 * (diagnosis.now_s() - began) {
            break;
        }
    }
    if is_jump(diagnosis, [low, high], slow / fast) {
        diagnosis.take_time(8.0);
        for size in [low, high, low] {
            tpot_ms(diagnosis, size).await?;
        }
    }
    Ok(())
}

fn is_jump(diagnosis: &Diagnosis, [low, high]: [u32; 2], slowdown: f64) -> bool {
    slowdown >= LEAST_JUMP * diagnosis.speed.tpot(high) / diagnosis.speed.tpot(low)
}

/// Absent if the tokens came too unevenly to tell.
async fn tpot_ms(diagnosis: &mut Diagnosis<'_>, size: u32) -> Result<Option<f64>, Stop> {
    let output = diagnosis.limits.lead_tokens(size) + diagnosis.output_for(0.3, 20, 100);
    let step = diagnosis.measure(burst(Experiment::BatchSizes, size, diagnosis.short_prompt, output)).await?;
    Ok(Batch::of(step).filter(|batch| batch.is_even).map(|batch| batch.tpot_ms))
}

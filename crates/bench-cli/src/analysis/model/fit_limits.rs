//! Finds the limits on running requests and KV tokens, from the steps in which a request was left waiting.

use itertools::Itertools;

use super::cache::Cache;
use super::placement::Placement;
use crate::analysis::stats::quantile;
use crate::data::timeline::ServerSample;
use crate::data::units::to_ms;

/// A request may miss so many steps on its way through the frontend without being held back.
const SLACK_ROUNDS: usize = 2;
/// A limit must hold requests back for so many steps.
const FEWEST_STEPS: f64 = 20.0;
/// Of the steps that a limit could explain, it must be the only explanation for this share.
const OWN_SHARE: f64 = 0.25;
/// Whole blocks and a watermark leave this share of a full KV cache unused.
const KV_SLACK: f64 = 0.03;
/// A place is refilled a step or two after it is freed, so this share of them may stand empty at the limit.
const TURNOVER: f64 = 0.05;
/// Fewer readings of a gauge may have missed what went on between them.
const FEWEST_READINGS: usize = 5;

#[derive(Clone, Copy, Debug, Default)]
pub struct WorkerLimits {
    pub max_running: Option<u32>,
    pub kv_tokens: Option<u64>,
    /// A request claims room for its whole answer as it starts, and so is never preempted.
    pub reserves_output: bool,
}

/// The engine during one round.
#[derive(Clone, Copy, Default)]
pub struct RoundState {
    pub steps: f64,
    pub running: f64,
    /// By their contexts so far, and with their whole answers.
    pub kv_tokens: [f64; 2],
    /// The same for the request that was left waiting, if the step had room for its prompt.
    pub turned_away: Option<[f64; 2]>,
}

/// One for each of the timeline's rounds.
pub fn occupancy(placement: &Placement) -> Vec<RoundState> {
    let timeline = placement.timeline;
    let mut changes = vec![[0.0; 3]; timeline.rounds.len() + 1];
    let mut add = |from: usize, to: usize, part: usize, amount: f64| {
        changes[from][part] += amount;
        changes[to + 1][part] -= amount;
    };
    let mut waiting = Vec::new();
    let shared = shared_tokens(placement, &mut add);
    for ((stint, start), shared) in timeline.stints.iter().zip(&placement.start_rounds).zip(shared) {
        let whole = stint.record.prompt_tokens() + f64::from(stint.record.asked_output_tokens);
        add(*start, stint.last_round, 0, 1.0);
        add(*start, stint.first_round, 1, stint.prompt_tokens);
        add(*start, stint.last_round, 2, whole);
        waiting.push((
            placement.first_chance(stint.arrived_ms),
            *start,
            [stint.prompt_tokens - shared, whole - shared],
        ));
    }
    for record in timeline.unanswered.iter().filter(|record| !record.is_failed()) {
        let (prompt, until) = (record.prompt_tokens(), timeline.round_at(to_ms(record.end_us)));
        waiting.push((
            placement.first_chance(to_ms(record.start_us)),
            until,
            [prompt, prompt + f64::from(record.asked_output_tokens)],
        ));
    }
    let mut sums = [0.0; 3];
    let of_round = |(round, change): (&super::timeline::Round, [f64; 3])| {
        sums = [0, 1, 2].map(|part| sums[part] + change[part]);
        RoundState {
            steps: round.steps,
            running: sums[0],
            kv_tokens: [round.kv_tokens + sums[1], sums[2]],
            turned_away: None,
        }
    };
    let mut rounds: Vec<RoundState> = timeline.rounds.iter().zip(changes).map(of_round).collect();
    // The one that starts next is at the head of the queue.
    waiting.sort_by_key(|(_, start, _)| *start);
    let mut head_from = 0;
    for (chance, start, needs) in waiting {
        let waited = (chance + SLACK_ROUNDS).max(head_from)..start;
        for round in waited.filter(|round| !placement.prefills[*round].is_unfinished) {
            rounds[round].turned_away = Some(needs);
        }
        head_from = if chance + SLACK_ROUNDS < start { start } else { head_from };
    }
    rounds
}

/// For each stint, the tokens of its prompt that others held already. Those take no room again, and so are taken
/// off the rounds' KV tokens with `add`.
fn shared_tokens(placement: &Placement, add: &mut impl FnMut(usize, usize, usize, f64)) -> Vec<f64> {
    let (timeline, mut cache) = (placement.timeline, Cache::default());
    let mut shared = vec![0.0; timeline.stints.len()];
    let has_prefix = |place: &usize| {
        timeline.stints[*place].record.path[0].tokens > 0 && placement.guess.prefix_reuse > 0.0
    };
    let moments = |place: usize| {
        [(placement.start_rounds[place], true, place), (timeline.stints[place].last_round + 1, false, place)]
    };
    for (round, begins, place) in (0..shared.len()).filter(has_prefix).flat_map(moments).sorted_unstable() {
        let (prefix, before) = (&timeline.stints[place].record.path[..1], cache.held() as f64);
        if begins {
            cache.hold(prefix)
        } else {
            cache.release(prefix)
        }
        let own = f64::from(prefix[0].tokens) * if begins { 1.0 } else { -1.0 };
        let saved = own - (cache.held() as f64 - before);
        shared[place] += if begins { saved } else { 0.0 };
        if round < timeline.rounds.len() {
            [1, 2].into_iter().for_each(|part| add(round, timeline.rounds.len() - 1, part, -saved));
        }
    }
    shared
}

/// `cache_is_full` says that a stream was preempted, or that the server's gauge came near its end. `stated_pool` is
/// the size that the server gives its cache.
pub fn limits(rounds: &[RoundState], cache_is_full: bool, stated_pool: Option<u64>) -> WorkerLimits {
    let steps = |holds: &dyn Fn(&RoundState) -> bool| {
        rounds.iter().filter(|round| holds(round)).map(|round| round.steps).sum::<f64>()
    };
    let blocked = || rounds.iter().filter(|round| round.turned_away.is_some());
    let Some(cap) = quantile(blocked().map(|round| round.running), 0.9) else {
        return WorkerLimits::default();
    };
    let at_cap =
        |round: &RoundState| round.turned_away.is_some() && round.running >= cap - (cap * TURNOVER).floor();
    // A prompt that is placed a round early can put one request too many in a round.
    let cap_holds = steps(&|round| round.running > cap) < 0.2 * steps(&at_cap);
    let by_cap = |round: &RoundState| cap_holds && at_cap(round);

    let pools = [0, 1].map(|kind| rounds.iter().map(|round| round.kv_tokens[kind]).fold(0.0, f64::max));
    let pools = stated_pool.map_or(pools, |tokens| [tokens as f64; 2]);
    let by_pool = |kind: usize, round: &RoundState| {
        round
            .turned_away
            .is_some_and(|needs| round.kv_tokens[kind] + needs[kind] > pools[kind] * (1.0 - KV_SLACK))
    };
    let overfills = steps(&|round| round.kv_tokens[1] > pools[1] * (1.0 + KV_SLACK)) >= FEWEST_STEPS;
    let kind = usize::from(
        !overfills
            && steps(&|round| by_pool(1, round)) > (1.0 + OWN_SHARE) * steps(&|round| by_pool(0, round)),
    );
    let by_kv = |round: &RoundState| by_pool(kind, round);

    // Requests that are merely slow to arrive wait at any load, and neither limit explains them.
    if steps(&|round| by_cap(round) || by_kv(round)) < 0.5 * steps(&|round| round.turned_away.is_some()) {
        return WorkerLimits::default();
    }
    let (cap_steps, kv_steps) = (steps(&by_cap), steps(&by_kv));
    let stands_out = |alone: f64, all: f64| alone >= FEWEST_STEPS && alone >= OWN_SHARE * all;
    let has_kv_limit = ((cache_is_full || stated_pool.is_some()) && kv_steps >= FEWEST_STEPS)
        || stands_out(steps(&|round| by_kv(round) && !by_cap(round)), kv_steps);
    // Among equal requests the two look the same, and a limit on requests is the commoner.
    let has_cap = (!has_kv_limit && cap_steps >= FEWEST_STEPS)
        || stands_out(steps(&|round| by_cap(round) && !by_kv(round)), cap_steps);
    WorkerLimits {
        max_running: has_cap.then_some(cap.max(1.0) as u32),
        kv_tokens: has_kv_limit.then_some(pools[kind] as u64),
        reserves_output: has_kv_limit && kind == 1,
    }
}

/// Requests that seemed to wait while the engine's own queue stayed empty were held up in its frontend, and by
/// none of its limits.
pub fn drop_waits_outside(placement: &Placement, rounds: &mut [RoundState], samples: &[ServerSample]) {
    let is_in_a_wait = |sample: &&ServerSample| {
        let round = rounds.get(placement.timeline.round_at(to_ms(sample.at_us)));
        round.is_some_and(|round| round.turned_away.is_some())
    };
    let denials = samples.iter().filter(is_in_a_wait).filter(|sample| sample.queued == Some(0.0)).count();
    if denials >= FEWEST_READINGS && !samples.iter().any(|sample| sample.queued > Some(0.0)) {
        rounds.iter_mut().for_each(|round| round.turned_away = None);
    }
}

/// For each reading of the server's gauge that is large enough to divide by, the size of the cache.
pub fn pool_sizes<'a>(
    placement: &'a Placement,
    rounds: &'a [RoundState],
    samples: &'a [ServerSample],
) -> impl Iterator<Item = f64> + 'a {
    const LEAST_USE: f64 = 0.01;
    samples.iter().filter_map(|sample| {
        let round = Some(placement.timeline.round_at(to_ms(sample.at_us)))
            .filter(|round| placement.timeline.known.contains(round))?;
        let held = Some(rounds[round].kv_tokens[0]).filter(|_| placement.prefills[round].requests == 0.0)?;
        Some(held / sample.kv_use.filter(|used| *used >= LEAST_USE)?)
    })
}

/// Their median, if they agree.
pub fn pool_by_metrics(sizes: &[f64]) -> Option<u64> {
    const WIDEST_QUARTILES: f64 = 1.2;
    let [low, middle, high] = [0.25, 0.5, 0.75].map(|part| quantile(sizes.iter().copied(), part));
    (sizes.len() >= FEWEST_READINGS && high? < low? * WIDEST_QUARTILES).then_some(middle? as u64)
}

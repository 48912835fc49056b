//! Finds how the scheduler fills its steps: the guess under which the costs explain the rounds best.

use itertools::Itertools;

use super::fit_costs::{FittedCosts, spans};
use super::fit_frontend::Open;
use super::placement::{Guess, Placement, STANDING_STILL};
use super::regression::cauchy_loss;
use super::server::{Pool, Prompts};
use super::timeline::{SEVERAL_TOKENS, Timeline};
use crate::analysis::stats::{median, quantile};
use crate::data::costs::{Costs, Term};
use crate::data::model::Scheduler;

/// No server has a budget outside these.
const BUDGETS: std::ops::RangeInclusive<i32> = 5..=16;
/// A round is taken to be off by this share of its time, and this many milliseconds.
const ROUND_ERROR: (f64, f64) = (0.05, 2.0);
/// One guess beats another by this much of the loss: three rounds that are each off by half.
const CLEAR_GAIN: f64 = 12.0;
/// So many steps must have been seen to use the whole budget.
const FEWEST_FULL_STEPS: usize = 3;
/// A prompt that was placed a round too late does not overfill a step by this factor.
const OVERFULL: f64 = 1.5;
/// So many arrivals at a busy engine say when it chooses its steps.
const FEWEST_VOTES: usize = 8;
/// The quantiles of the waits for a step that bound the round trip: one that allows for misplaced prompts, and the least.
const SHORT_WAITS: [f64; 2] = [0.1, 0.0];
/// That of vLLM and SGLang nearby. It is assumed where a run fits it as well as any.
const USUAL_ROUND_TRIP_MS: f64 = 10.0;

pub struct Scheduling {
    pub guess: Guess,
    /// Absent unless the run shows it.
    pub prefix_reuse: Option<f64>,
    pub scheduler: Option<Scheduler>,
    pub open: Open,
    /// The one among the open round trips that was not measured.
    pub assumed_round_trip_ms: Option<f64>,
}

struct SchedulerGuess {
    guess: Guess,
    costs: Costs,
    loss: f64,
    /// The tokens of the steps that left a prompt unfinished, by their times.
    full_steps: Vec<f64>,
    /// How many steps beside streams got more prompt tokens than the guess allows.
    overfull_steps: usize,
}

pub fn place<'a>(timelines: &'a [Timeline<'a>], guess: Guess) -> Vec<Placement<'a>> {
    timelines.iter().map(|timeline| Placement::new(timeline, guess)).collect()
}

impl SchedulerGuess {
    fn new(timelines: &[Timeline], guess: Guess) -> Option<Self> {
        let placements = place(timelines, guess);
        let costs = FittedCosts::with_usual_terms(&spans(&placements, None))?.costs;
        let (mut loss, mut full_steps, mut overfull_steps) = (0.0, Vec::new(), 0);
        for placement in &placements {
            for round in placement.timeline.known.clone() {
                let (ms, own, prefill) = (
                    placement.duration_ms(round),
                    &placement.timeline.rounds[round],
                    &placement.prefills[round],
                );
                let excess = ms - placement.fitted_ms(round, &costs);
                loss += cauchy_loss(excess / (ROUND_ERROR.0 * ms + ROUND_ERROR.1));
                let allowed = OVERFULL * guess.budget * own.steps.max(1.0);
                overfull_steps += usize::from(own.streams > 0.0 && prefill.work[Term::PromptToken] > allowed);
                if prefill.is_unfinished
                    && prefill.requests > 0.0
                    && !prefill.is_uncertain
                    && own.steps >= 0.5
                {
                    let tokens = prefill.work[Term::PromptToken] + excess / costs.each[Term::PromptToken];
                    full_steps.push(tokens / own.steps + guess.taken_by(own.streams));
                }
            }
        }
        Some(Self { guess, costs, loss, full_steps, overfull_steps })
    }

    fn beats(&self, other: &Self) -> bool {
        self.loss + CLEAR_GAIN < other.loss
    }
}

/// Whether the streams stand still for the steps that end prompts. Absent if too few prompts met streams.
fn scheduler(timelines: &[Timeline]) -> Option<Scheduler> {
    let mut votes = [0, 0];
    for timeline in timelines.iter().filter(|timeline| timeline.tokens_per_chunk < SEVERAL_TOKENS) {
        let decoding = timeline.rounds.iter().filter(|round| round.steps >= 1.0);
        let step_ms = quantile(decoding.map(|round| (round.end_ms - round.begin_ms) / round.steps), 0.1);
        let ends = timeline
            .stints
            .iter()
            .filter(|stint| !stint.is_resumed)
            .map(|stint| &timeline.rounds[stint.first_round]);
        for round in ends.filter(|round| round.streams > 0.0) {
            // A first token that is only late on its way makes a far shorter round.
            let is_a_step = Some((round.end_ms - round.begin_ms) / STANDING_STILL) > step_ms;
            votes[usize::from(round.steps < STANDING_STILL && is_a_step)] += 1;
        }
    }
    let likelier = if votes[1] > 2 * votes[0] { Scheduler::PrefillFirst } else { Scheduler::Mixed };
    (votes[0] + votes[1] >= FEWEST_VOTES).then_some(likelier)
}

/// `header_ms` is how soon replies begin, where that is before their first tokens. `budget` is what the server
/// states, and `prefix_reuse` what its counts show.
pub fn scheduling(
    timelines: &[Timeline],
    header_ms: Option<f64>,
    budget: Option<f64>,
    mut prefix_reuse: Option<f64>,
) -> Option<Scheduling> {
    let scheduler = scheduler(timelines);
    let guess = Guess {
        budget: f64::INFINITY,
        is_prompt_budget: false,
        prefix_reuse: prefix_reuse.unwrap_or(1.0),
        plans_ahead: false,
        round_trip_ms: 0.0,
        scheduler: scheduler.unwrap_or_default(),
    };
    let best_with = |guess| match budget {
        Some(budget) => SchedulerGuess::new(timelines, Guess { budget, ..guess }),
        None => with_best_budget(timelines, guess),
    };
    let mut best = best_with(guess)?;
    let mut requests = timelines.iter().flat_map(|timeline| &timeline.stints).map(|stint| stint.record);
    if prefix_reuse.is_none()
        && requests.any(|request| request.shares_a_prefix() && request.counted_hit.is_none())
        && let Some(without) = best_with(Guess { prefix_reuse: 0.0, ..guess })
    {
        prefix_reuse = best.beats(&without).then_some(1.0).or(without.beats(&best).then_some(0.0));
        best = if prefix_reuse == Some(0.0) { without } else { best };
    }
    let placements = place(timelines, best.guess);
    // The few requests to an idle engine may have met it cold. No round trip is longer than a wait for a step.
    let when_idle = best.costs.each[Term::RoundTrip];
    let at_most = |plans_ahead, share| {
        let waits = placements.iter().flat_map(|placement| waits(placement, plans_ahead));
        // A prompt that seems to have been chosen before it was sent was misplaced.
        quantile(waits.filter(|ms| *ms > 0.0), share).unwrap_or(f64::INFINITY).clamp(0.0, when_idle)
    };
    let plans_ahead =
        plans_ahead(&placements, at_most(false, SHORT_WAITS[0]).min(header_ms.unwrap_or(f64::INFINITY)));
    let [usual, shortest] = SHORT_WAITS.map(|share| at_most(plans_ahead.unwrap_or(false), share));
    let mut open = Open {
        // Current servers on GPUs all plan ahead.
        plans_ahead: plans_ahead.map_or(vec![true, false], |known| vec![known]),
        round_trip_ms: vec![usual, shortest, when_idle],
        prompts: vec![Prompts::Computed],
        token_budget: Vec::new(),
    };
    let idle_starts = placements
        .iter()
        .flat_map(|placement| &placement.prefills)
        .filter(|round| round.woken_by.is_some() && !round.is_uncertain);
    let idle_starts = idle_starts.count();
    // A step's first request is held up by its burst, and where all later ones queue, no wait bounds that.
    let is_unseen = header_ms.is_none() && idle_starts <= timelines.len();
    let assumed_round_trip_ms = is_unseen.then_some(USUAL_ROUND_TRIP_MS);
    if let Some(shorter) = header_ms.or(assumed_round_trip_ms).filter(|ms| *ms < usual) {
        open.round_trip_ms.insert(usize::from(idle_starts >= FEWEST_VOTES), shorter);
    }
    Some(Scheduling {
        guess: Guess { plans_ahead: plans_ahead.unwrap_or(false), round_trip_ms: usual, ..best.guess },
        prefix_reuse,
        scheduler,
        open,
        assumed_round_trip_ms,
    })
}

fn with_best_budget(timelines: &[Timeline], guess: Guess) -> Option<SchedulerGuess> {
    let unsplit = SchedulerGuess::new(timelines, guess)?;
    let largest = beside_streams(&place(timelines, guess)).map(|(_, prompts)| prompts).fold(0.0, f64::max);
    // vLLM and llama.cpp count the streams' tokens too, so the other kind has to be clearly better.
    let kinds = [false, true].map(|is_prompt_budget| Guess { is_prompt_budget, ..guess });
    let split = kinds.into_iter().filter_map(|guess| with_some_budget(timelines, guess, largest));
    Some(split.fold(unsplit, |best, own| if own.beats(&best) { own } else { best }))
}

/// The streams and the prompt tokens of each round that has streams.
fn beside_streams<'a>(placements: &'a [Placement]) -> impl Iterator<Item = (f64, f64)> + 'a {
    placements
        .iter()
        .flat_map(|placement| placement.timeline.rounds.iter().zip(&placement.prefills))
        .filter(|(round, _)| round.streams > 0.0)
        .map(|(round, prefill)| (round.streams, prefill.work[Term::PromptToken]))
}

/// Where no step was seen to be full, the budget holds at least the largest one.
pub fn least_budget(placements: &[Placement]) -> u32 {
    let largest = beside_streams(placements).map(|(streams, prompts)| streams + prompts).fold(0.0, f64::max);
    (largest as u32).checked_next_power_of_two().unwrap_or(u32::MAX).max(Pool::USUAL_BUDGET)
}

/// Prompts that divide a budget evenly are never split, so no step's time shows it. But the largest steps then hold
/// equally many tokens, and leave the next prompt waiting.
pub fn evenly_filled_budget(placements: &[Placement]) -> Option<u32> {
    let largest = beside_streams(placements).map(|(_, prompts)| prompts).reduce(f64::max)?;
    let full_steps = |placement: &Placement| {
        let passed_over =
            placement.timeline.stints.iter().zip(&placement.start_rounds).filter_map(|(stint, start)| {
                start.checked_sub(1).filter(|before| placement.first_chance(stint.arrived_ms) <= *before)
            });
        passed_over
            .filter(|round| placement.prefills[*round].work[Term::PromptToken] == largest)
            .dedup()
            .count()
    };
    (largest > 0.0 && placements.iter().map(full_steps).sum::<usize>() >= FEWEST_FULL_STEPS)
        .then_some(largest as u32)
}

/// `largest` is the most prompt tokens that a round would have if none were split.
fn with_some_budget(timelines: &[Timeline], guess: Guess, largest: f64) -> Option<SchedulerGuess> {
    let rounds = timelines.iter().flat_map(|timeline| &timeline.rounds);
    let most_streams = guess.taken_by(rounds.map(|round| round.streams).fold(0.0, f64::max));
    let with = |budget: f64| {
        SchedulerGuess::new(timelines, Guess { budget, ..guess })
            .filter(|trial| trial.full_steps.len() >= FEWEST_FULL_STEPS.max(trial.overfull_steps))
    };
    let budgets = BUDGETS
        .map(|power| 2_f64.powi(power))
        .filter(|budget| *budget > most_streams && *budget < 2.0 * largest);
    let coarse = budgets.filter_map(with).min_by(|a, b| a.loss.total_cmp(&b.loss))?;
    // Most budgets are powers of two, and another has to be clearly better.
    let measured = |trial: &SchedulerGuess| {
        median(trial.full_steps.iter().copied())
            .filter(|tokens| tokens.is_finite() && *tokens > most_streams + 1.0)
    };
    let fine = measured(&coarse).and_then(with).and_then(|closer| with(measured(&closer)?.round()));
    let best = fine
        .filter(|fine| {
            fine.beats(&coarse) && (fine.guess.budget / coarse.guess.budget - 1.0).abs() > ROUND_ERROR.0
        })
        .unwrap_or(coarse);
    Some(best)
}

/// For requests that came to a busy engine, from being sent to the choice of the step that began their prompts.
fn waits<'a>(placement: &'a Placement, plans_ahead: bool) -> impl Iterator<Item = f64> + 'a {
    let rounds = &placement.timeline.rounds;
    placement.timeline.stints.iter().zip(&placement.start_rounds).filter_map(move |(stint, start)| {
        let chosen =
            rounds.get(start.checked_sub(usize::from(plans_ahead))?).filter(|round| round.streams > 0.0)?;
        (!stint.is_resumed && rounds[*start].streams > 0.0).then_some(chosen.begin_ms - stint.arrived_ms)
    })
}

/// Whether requests begin in the second step after they arrive, and not in the first. Absent if that is unclear.
fn plans_ahead(placements: &[Placement], round_trip_ms: f64) -> Option<bool> {
    let mut votes = [0, 0];
    for placement in placements {
        for (stint, start) in placement.timeline.stints.iter().zip(&placement.start_rounds) {
            let under_way = placement.timeline.round_at(stint.arrived_ms + round_trip_ms);
            let had_room = |round: usize| {
                placement.timeline.rounds[round].streams > 0.0 && !placement.prefills[round].is_unfinished
            };
            if let Some(skipped @ 0..2) = start.checked_sub(under_way + 1)
                && !stint.is_resumed
                // A prompt that is placed in the room that another left may have begun a step later.
                && (*start == stint.first_round || placement.prefills[*start].work[Term::Prompt] == 0.0)
                && (under_way..*start).all(had_room)
            {
                votes[skipped] += 1;
            }
        }
    }
    [0, 1]
        .into_iter()
        .find(|side| votes[*side] >= FEWEST_VOTES && votes[*side] > 2 * votes[1 - side])
        .map(|side| side == 1)
}

//! How many requests and tokens a server ran at once, and whether it kept others waiting, from a step's timeline.
//!
//! A server that is short of compute also keeps requests waiting, but it begins another whenever a prefill ends.
//! One with a limit begins none until a running request is done.

use super::clumps::clumps;
use crate::analysis::findings::prelude::*;
use crate::analysis::model::{Round, Stint, Stretch, Timeline};
use crate::analysis::stats::peak_overlap;
use crate::data::plan::Mode;

/// Fewer deliveries do not show that a stream was flowing.
const FLOWING: usize = 6;
/// At this reading of its gauge the next request may not fit a small cache, and below that one it surely does.
pub const FULL_GAUGE: f64 = 0.8;
const ROOMY_GAUGE: f64 = 0.5;

pub struct Occupancy<'a> {
    pub step: &'a Step,
    /// The most at once.
    pub streams: u64,
    pub tokens: f64,
    /// Others waited meanwhile.
    pub has_queue: bool,
    /// And the step alone rules out a want of compute.
    pub is_capped: bool,
    /// For how long streams stood still while others ran on, until one of those ended: the mark of preemption.
    pub freezes_ms: Vec<f64>,
}

impl<'a> Occupancy<'a> {
    pub fn all(steps: &[&'a Step]) -> Vec<Self> {
        steps.iter().map(|step| Self::of(step)).collect()
    }

    pub fn of(step: &'a Step) -> Self {
        let unseen = Self {
            step,
            streams: 0,
            tokens: 0.0,
            has_queue: false,
            is_capped: false,
            freezes_ms: Vec::new(),
        };
        if hides_its_tokens(step) {
            let Some((admitted, is_capped)) = waves(step) else { return unseen };
            let tokens = admitted as f64 * request_tokens(step);
            return Self { streams: admitted as u64, tokens, has_queue: true, is_capped, ..unseen };
        }
        let stretch = Stretch::as_one_worker(&step.sample);
        let Some(timeline) = stretch.timelines(false).pop() else { return unseen };
        // Each ends a round early, since its last token and its successor's first may swap on the way.
        let spans = timeline
            .stints
            .iter()
            .map(|stint| (stint.first_round as u64, stint.last_round.saturating_sub(1) as u64));
        let streams = peak_overlap(spans.filter(|(first, last)| first < last));
        let present = peak_overlap(in_line(step).map(|record| (record.start_us, record.end_us)));
        let has_queue = (1..present).contains(&streams);
        // A single long wait may be a slow prefill. With many requests waiting, it means a cap.
        let is_crowded = step.summary.concurrency.is_some()
            && present as f64 >= (NOTABLE * streams as f64).max(streams as f64 + 2.0);
        let is_capped = has_queue && holds(step, &timeline, streams) > usize::from(!is_crowded);
        let tokens = most(timeline.rounds.iter().map(|round| round.kv_tokens)).unwrap_or(0.0);
        let freezes_ms = if clumps(step).is_some() { Vec::new() } else { freezes_ms(&timeline, tokens) };
        Self { step, streams, tokens, has_queue, is_capped, freezes_ms }
    }

    /// By the server's own count, where it publishes one.
    pub fn preemptions(&self) -> Option<f64> {
        self.step.summary.server?.preemptions
    }

    /// Absent unless the server's gauge says so clearly, either way. One or two readings may have missed the peak.
    pub fn cache_was_full(&self) -> Option<bool> {
        let server = self.step.summary.server?;
        let peak = server.kv_use?.max;
        (peak >= FULL_GAUGE || (peak > 0.0 && peak <= ROOMY_GAUGE && server.samples > 2))
            .then_some(peak >= FULL_GAUGE)
    }

    pub fn was_preempted(&self) -> bool {
        let has_frozen = self.freezes_ms.len() > 1 && self.cache_was_full() != Some(false);
        self.preemptions().map_or(has_frozen, |count| count > 0.0)
    }
}

/// The prompt and answer of the step's mean request.
pub fn request_tokens(step: &Step) -> f64 {
    let lengths = step.summary.mean_lengths;
    lengths.input.or(lengths.asked_input).unwrap_or(0.0) + lengths.output.unwrap_or(0.0)
}

/// Whether too few deliveries make up an answer to see when it was being generated.
pub fn hides_its_tokens(step: &Step) -> bool {
    let tokens = step.summary.mean_lengths.asked_output.unwrap_or(0.0);
    step.plan.mode == Mode::NonStream
        || clumps(step).is_some_and(|clumps| tokens <= FLOWING as f64 * clumps.tokens)
}

/// The requests that ran or waited their turn. One that was refused did not, nor one that an idle server left hanging.
fn in_line(step: &Step) -> impl Iterator<Item = &Record> {
    let idle_from = step.sample.iter().filter_map(Record::last_output_us).max().unwrap_or(0);
    let was_forgotten =
        move |record: &Record| record.chunks_us.is_empty() && record.end_us > idle_from + SECOND;
    step.sample.iter().filter(move |record| !record.is_failed() && !was_forgotten(record))
}

/// How often, with `admitted` streams flowing, another request was left waiting for much longer than a prefill.
fn holds(step: &Step, timeline: &Timeline, admitted: u64) -> usize {
    let round_at = |at: Micros| timeline.round_at(to_ms(at));
    let (mut joins, mut begins) =
        (vec![0; timeline.rounds.len() + 1], vec![false; timeline.rounds.len() + 1]);
    for record in in_line(step) {
        let served = record
            .chunks_us
            .first()
            .map_or(round_at(record.end_us), |first| round_at(*first).saturating_sub(1));
        joins[round_at(record.start_us).min(served)] += 1;
        (joins[served], begins[served]) = (joins[served] - 1, true);
    }
    let waiting =
        joins.iter().scan(0, |waiting, change| Some(*waiting + change).inspect(|now| *waiting = *now));
    let is_held = |round: &Round, waiting: i32, begins: bool| {
        waiting > 0 && !begins && round.streams >= admitted as f64
    };
    let rounds = itertools::izip!(&timeline.rounds, waiting, begins)
        .chunk_by(|(round, waiting, begins)| is_held(round, *waiting, *begins));
    let prefill_ms = prefill_ms(step, admitted).unwrap_or(f64::INFINITY);
    let is_hold = |lengths_ms: &Vec<f64>| {
        // A pause of the whole server is no hold, so the longest round does not count.
        let flowing_ms = lengths_ms.iter().sum::<f64>() - most(lengths_ms.iter().copied()).unwrap_or(0.0);
        lengths_ms.len() >= FLOWING && flowing_ms >= GROSS * prefill_ms
    };
    let spells = rounds.into_iter().filter(|(is_held, _)| *is_held);
    spells
        .map(|(_, rounds)| rounds.map(|(round, ..)| round.end_ms - round.begin_ms).collect())
        .filter(is_hold)
        .count()
}

/// The most that beginning one more stream should take, from the quickest prompt and from how the first ones began.
fn prefill_ms(step: &Step, admitted: u64) -> Option<f64> {
    let longest = most(step.sample.iter().filter_map(prompt_tokens).map(f64::from)).unwrap_or(1.0);
    let scaled = |record: &Record| {
        let own = prompt_tokens(record)
            .map_or(longest, |all| all.saturating_sub(record.cached_tokens.unwrap_or(0)).into());
        Some(first_output_ms(record)? * (longest / own.max(1.0)).max(1.0))
    };
    let begun =
        in_line(step).filter_map(|record| Some((*record.chunks_us.first()?, record.start_us))).sorted();
    let spacings =
        begun.take(admitted as usize).tuple_windows().map(|(a, b)| to_ms(b.0.saturating_sub(a.0.max(b.1))));
    most(spacings.chain([least(step.sample.iter().filter_map(scaled))?]))
}

fn freezes_ms(timeline: &Timeline, most_tokens: f64) -> Vec<f64> {
    /// When more of the streams stop at one instant, their replica has paused.
    const MOST_STOPPED_TOGETHER: f64 = 0.34;
    let (resumed, fresh): (Vec<&Stint>, Vec<&Stint>) =
        timeline.stints.iter().partition(|stint| stint.is_resumed);
    let ends = fresh.iter().filter_map(|stint| stint.record.chunks_us.last()).sorted().collect_vec();
    let ended_by = |ms: f64| ends.partition_point(|end| to_ms(**end) <= ms);
    let mut all = Vec::new();
    for (round, stints) in resumed.into_iter().into_group_map_by(|stint| timeline.round_at(stint.arrived_ms))
    {
        let Round { streams, kv_tokens, .. } = timeline.rounds[round.saturating_sub(1)];
        // A cache preempts when it is full.
        if stints.len() as f64 > (MOST_STOPPED_TOGETHER * streams).max(1.0)
            || NOTABLE * kv_tokens < most_tokens
        {
            continue;
        }
        for stint in stints {
            let (from, to) = (stint.arrived_ms, timeline.rounds[stint.first_round].end_ms);
            // A replica that stood still to read a prompt goes on with that prompt's first token.
            let was_reading = fresh.binary_search_by_key(&stint.first_round, |one| one.first_round).is_ok();
            all.extend(
                (to - from >= NOTICEABLE_MS && ended_by(to) > ended_by(from) && !was_reading)
                    .then_some(to - from),
            );
        }
    }
    all.into_iter().sorted_by(f64::total_cmp).collect()
}

/// Equal requests that start together also end together, unless some had to wait for the others to end. Gives how
/// many a wave holds, and whether several were full.
fn waves(step: &Step) -> Option<(usize, bool)> {
    /// Ends that are this share of a request's time apart lie in two waves.
    const BETWEEN_WAVES: f64 = 0.3;
    /// Batches of prefill make waves too, so an answer must be so long, and this share of its prompt.
    const DECODING: (u32, u32) = (16, 4);
    let first_end = finished(step).map(|record| record.end_us).min()?;
    let together = finished(step).filter(|record| record.start_us < first_end).collect_vec();
    let service_ms = least(together.iter().filter_map(|record| last_output_ms(record)))?;
    let sizes =
        || together.iter().map(|record| record.output_tokens.map_or(record.output_chars as f64, f64::from));
    let decodes = |one: &&Record| {
        one.asked_input_tokens
            .is_some_and(|input| one.asked_output_tokens >= DECODING.0.max(input / DECODING.1))
    };
    let spread_ms = to_ms(
        together.iter().map(|one| one.start_us).max()? - step.sample.iter().map(|one| one.start_us).min()?,
    );
    let are_alike = GROSS * spread_ms < service_ms && NOTABLE * least(sizes())? >= most(sizes())?;
    let ends = together.iter().map(|record| to_ms(record.end_us)).sorted_by(f64::total_cmp).collect_vec();
    let waves = ends.chunk_by(|earlier, later| later - earlier < BETWEEN_WAVES * service_ms).collect_vec();
    let [full @ .., rest] = &waves[..] else { return None };
    let admitted = full.iter().map(|wave| wave.len()).all_equal_value().ok()?;
    (are_alike && together.iter().all(decodes) && rest.len() <= admitted)
        .then_some((admitted, full.len() > 1))
}

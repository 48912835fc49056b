//! How many requests and tokens a server ran at once, and whether it kept others waiting, from a step's timeline.
//!
//! A server that is short of compute also keeps requests waiting, but it begins another whenever a prefill ends.
//! One with a limit begins none until a running request is done.

use crate::analysis::findings::prelude::*;
use crate::analysis::model::{Round, Stint, Stretch, Timeline};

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
        let (has_queue, is_capped) = (false, false);
        let unseen = Self { step, streams: 0, tokens: 0.0, has_queue, is_capped, freezes_ms: Vec::new() };
        if hides_its_tokens(step) {
            let Some((admitted, is_capped)) = waves(step) else { return unseen };
            let tokens = admitted as f64 * request_tokens(step);
            return Self { streams: admitted as u64, tokens, has_queue: true, is_capped, ..unseen };
        }
        let stretch = Stretch::as_one_worker(&step.sample);
        let Some(timeline) = stretch.timelines(false).pop() else { return unseen };
        // Each ends a round early, since its last token and its successor's first may swap on the way.
        let spans = timeline.stints.iter().map(|it| (it.first_round as u64, it.last_round.max(1) as u64 - 1));
        let streams = peak_overlap(spans.filter(|(first, last)| first < last));
        let present = peak_overlap(in_line(step).map(|record| (record.start_us, record.end_us)));
        let has_queue = (1..present).contains(&streams);
        // A single long wait may be a slow prefill. With many requests waiting, it means a cap.
        let is_crowded = present > streams + 1 && present as f64 >= NOTABLE * streams as f64;
        let by_chance = usize::from(!is_crowded || step.concurrency.is_none());
        let is_capped = has_queue && holds(step, &timeline, streams) > by_chance;
        let tokens = most(timeline.rounds.iter().map(|round| round.kv_tokens)).unwrap_or(0.0);
        let freezes_ms = if clumps(step).is_some() { Vec::new() } else { freezes_ms(&timeline, tokens) };
        Self { step, streams, tokens, has_queue, is_capped, freezes_ms }
    }

    /// The part of the requests' time.
    pub fn frozen_share(&self) -> f64 {
        self.freezes_ms.iter().sum::<f64>() / finished(self.step).filter_map(last_output_ms).sum::<f64>()
    }

    /// Absent unless the server's gauge says so clearly, either way. One or two readings may have missed the peak.
    pub fn cache_was_full(&self) -> Option<bool> {
        let (peak, readings) = (self.step.server?.kv_use?.max, self.step.server?.samples);
        let is_roomy = peak > 0.0 && peak <= ROOMY_GAUGE && readings > 2;
        (peak >= FULL_GAUGE || is_roomy).then_some(!is_roomy)
    }

    pub fn was_preempted(&self) -> bool {
        let has_frozen = self.freezes_ms.len() > 1 && self.cache_was_full() != Some(false);
        preemptions(self.step).map_or(has_frozen, |count| count > 0.0)
    }
}

/// By the server's own count, where it publishes one.
pub fn preemptions(step: &Step) -> Option<f64> {
    step.server?.preemptions
}

pub fn has_preempted(step: &Step) -> bool {
    preemptions(step) > Some(0.0)
}

/// The prompt and answer of the step's mean request.
pub fn request_tokens(step: &Step) -> f64 {
    let lengths = step.mean_lengths;
    lengths.input.or(lengths.asked_input).unwrap_or(0.0) + lengths.output.unwrap_or(0.0)
}

/// Whether too few deliveries make up an answer to see when it was being generated.
pub fn hides_its_tokens(step: &Step) -> bool {
    let tokens = step.mean_lengths.asked_output.unwrap_or(0.0);
    step.plan.mode == Mode::NonStream || clumps(step).is_some_and(|own| tokens <= FLOWING as f64 * own.tokens)
}

/// The requests that ran or waited their turn. One that was refused did not, nor one that an idle server left hanging.
fn in_line(step: &Step) -> impl Iterator<Item = &Record> {
    let idle_from = step.sample.iter().filter_map(Record::last_output_us).max().unwrap_or(0);
    let was_forgotten = move |one: &Record| one.chunks_us.is_empty() && one.end_us > idle_from + SECOND;
    step.sample.iter().filter(move |record| !record.is_failed() && !was_forgotten(record))
}

/// How often, with `admitted` streams flowing, another request was left waiting for much longer than a prefill.
fn holds(step: &Step, timeline: &Timeline, admitted: u64) -> usize {
    let (round_at, count) = (|at: Micros| timeline.round_at(to_ms(at)), timeline.rounds.len() + 1);
    let (mut joins, mut begins, mut waiting) = (vec![0; count], vec![false; count], 0);
    for record in in_line(step) {
        let served = round_at(begun_at(record)).saturating_sub(usize::from(!record.chunks_us.is_empty()));
        joins[round_at(record.start_us).min(served)] += 1;
        (joins[served], begins[served]) = (joins[served] - 1, true);
    }
    let held_ms = itertools::izip!(&timeline.rounds, joins, begins).map(|(round, joins, begins)| {
        waiting += joins;
        (waiting > 0 && !begins && round.streams >= admitted as f64).then_some(round.end_ms - round.begin_ms)
    });
    let (held_ms, prefill_ms) = (held_ms.collect_vec(), prefill_ms(step, admitted).unwrap_or(f64::INFINITY));
    // A pause of the whole server is no hold, so the longest round does not count.
    let flowing_ms = |all_ms: Vec<f64>| all_ms.iter().sum::<f64>() - most(all_ms).unwrap_or(0.0);
    let spells = held_ms.split(Option::is_none).filter(|spell| spell.len() >= FLOWING);
    spells.filter(|spell| flowing_ms(spell.each(|ms| ms)) >= GROSS * prefill_ms).count()
}

/// The most that beginning one more stream should take, from the quickest prompt and from how the first ones began.
fn prefill_ms(step: &Step, admitted: u64) -> Option<f64> {
    let longest = step.sample.iter().filter_map(prompt_tokens).max().unwrap_or(1);
    let new = |one: &Record| Some(prompt_tokens(one)?.saturating_sub(one.cached_tokens.unwrap_or(0)).max(1));
    let larger = |one: &Record| (f64::from(longest) / f64::from(new(one).unwrap_or(longest))).max(1.0);
    let quickest_ms = least(step.sample.iter().filter_map(|one| Some(first_output_ms(one)? * larger(one))))?;
    let begun = in_line(step).filter_map(|one| Some((*one.chunks_us.first()?, one.start_us))).sorted();
    let spacings = begun.take(admitted as usize).tuple_windows().map(|(a, b)| length_ms((a.0.max(b.1), b.0)));
    most(spacings.chain([quickest_ms]))
}

fn freezes_ms(timeline: &Timeline, most_tokens: f64) -> Vec<f64> {
    /// When more of the streams stop at one instant, their replica has paused.
    const MOST_STOPPED_TOGETHER: f64 = 0.34;
    let (resumed, fresh): (Vec<&Stint>, Vec<&Stint>) = timeline.stints.iter().partition(|one| one.is_resumed);
    let ends = fresh.iter().filter_map(|stint| stint.record.chunks_us.last()).sorted().collect_vec();
    let ended_by = |ms: f64| ends.partition_point(|end| to_ms(**end) <= ms);
    let stopped = resumed.iter().counts_by(|stint| timeline.round_at(stint.arrived_ms));
    let freezes = resumed.each(|stint| {
        let (from, to) = (stint.arrived_ms, timeline.rounds[stint.first_round].end_ms);
        let round = timeline.round_at(from);
        let Round { streams, kv_tokens, .. } = timeline.rounds[round.saturating_sub(1)];
        let is_alone = stopped[&round] as f64 <= (MOST_STOPPED_TOGETHER * streams).max(1.0);
        // A replica that stood still to read a prompt goes on with that prompt's first token.
        let was_reading = fresh.binary_search_by_key(&stint.first_round, |one| one.first_round).is_ok();
        let lacked_room = NOTABLE * kv_tokens >= most_tokens && ended_by(to) > ended_by(from);
        (is_alone && lacked_room && !was_reading && to - from >= NOTICEABLE_MS).then_some(to - from)
    });
    freezes.into_iter().sorted_by(f64::total_cmp).collect()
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
    let service_ms = least(together.each(last_output_ms))?;
    let sizes = together.each(|one| Some(one.output_tokens.map_or(one.output_chars as f64, f64::from)));
    let shortest = |one: &Record| DECODING.0.max(one.asked_input_tokens.unwrap_or(u32::MAX) / DECODING.1);
    let starts = (step.sample.first()?.start_us, together.iter().map(|record| record.start_us).max()?);
    let are_alike = GROSS * length_ms(starts) < service_ms && NOTABLE * least(&sizes)? >= most(sizes)?;
    let ends = together.iter().map(|record| to_ms(record.end_us)).sorted_by(f64::total_cmp).collect_vec();
    let waves = ends.chunk_by(|earlier, later| later - earlier < BETWEEN_WAVES * service_ms).collect_vec();
    let [full @ .., rest] = &waves[..] else { return None };
    let admitted = full.iter().map(|wave| wave.len()).all_equal_value().ok()?;
    let decodes = together.iter().all(|one| one.asked_output_tokens >= shortest(one));
    (are_alike && decodes && rest.len() <= admitted).then_some((admitted, full.len() > 1))
}

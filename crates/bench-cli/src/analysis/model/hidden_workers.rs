//! Tells apart the workers behind one URL where no reply names them. The streams of one worker get their chunks
//! together, and those of two workers only by chance.

use foldhash::HashMap;

use super::stretch::{Request, Stretch};
use crate::analysis::stats::median;
use crate::data::units::Micros;

/// More groups than this are streams that share nothing, as from a hosted service.
const MOST_INFERRED: usize = 8;
/// So many streams of a stretch show each of those groups.
const MOST_COUNTED: usize = 400;
/// The chunks of one step lie about this share of a step apart, and at least so many microseconds.
const SPREAD: (f64, f64) = (0.06, 400.0);
/// On a busy machine this share of the chunks is late on its own.
const STRAY: f64 = 0.1;
/// A stream is held against so many of each worker's latest, by so many of its chunks.
const WITNESSES: usize = 3;
const MOST_CHUNKS: usize = 96;
/// Logarithms are slow, and a product of this many factors cannot overflow.
const FACTORS_A_LOGARITHM: usize = 16;
/// Evidence this strong against every worker, in factors of e, means that there is one more.
const AGAINST: f64 = -6.0;
/// A group with less than this part of an even share of the streams is made of strays.
const LEAST_SHARE: f64 = 0.3;

/// How much likelier the chunks of `own` are if `other` is of the same worker, in factors of e.
fn evidence(own: &[Micros], other: &[Micros], spread: f64) -> f64 {
    let own = &own[own.partition_point(|at| Some(at) <= other.first())..];
    let mut gaps = other.array_windows().peekable();
    let mut factor = |at: &Micros| {
        while gaps.next_if(|[_, after]| after < at).is_some() {}
        let [before, after] = gaps.peek()?;
        let distance = at.abs_diff(*before).min(after - at) as f64;
        let likelier = after.abs_diff(*before) as f64 / (2.0 * spread) * (-distance / spread).exp();
        Some(STRAY + (1.0 - STRAY) * likelier)
    };
    let batches = own[..own.len().min(MOST_CHUNKS)].chunks(FACTORS_A_LOGARITHM);
    batches.map(|batch| batch.iter().map_while(&mut factor).product::<f64>().ln()).sum()
}

#[derive(Default)]
struct Group<'a> {
    /// The chunks of its streams that have not ended, the latest last.
    streaming: Vec<&'a [Micros]>,
    last_sent: Micros,
    streams: usize,
}

impl Group<'_> {
    fn evidence(&self, chunks: &[Micros], spread: f64) -> f64 {
        let with =
            |other: &&[Micros]| (evidence(chunks, other, spread) + evidence(other, chunks, spread)) / 2.0;
        let longest = self.streaming.iter().max_by_key(|other| other.last());
        let all: Vec<f64> = self.streaming.iter().rev().take(WITNESSES).chain(longest).map(with).collect();
        all.iter().sum::<f64>() / all.len().max(1) as f64
    }
}

/// Each request's worker among `workers`, or if `may_grow` among as many as it takes, and the streams of each.
fn group(requests: &[Request], workers: usize, may_grow: bool) -> (Vec<usize>, Vec<usize>) {
    let mut order: Vec<usize> = (0..requests.len()).collect();
    order.sort_by_key(|place| requests[*place].chunks_us.first().copied().unwrap_or(Micros::MAX));
    let mut groups: Vec<Group> = (0..workers).map(|_| Group::default()).collect();
    let (mut found, mut homes) = (vec![0; requests.len()], HashMap::<u64, usize>::default());
    for place in order {
        let request = &requests[place];
        let Some(first) = request.chunks_us.first() else {
            found[place] = place % groups.len();
            continue;
        };
        let gaps =
            request.chunks_us.array_windows().map(|[earlier, later]| later.saturating_sub(*earlier) as f64);
        let spread = (median(gaps).unwrap_or(0.0) * SPREAD.0).max(SPREAD.1);
        groups.iter_mut().for_each(|group| group.streaming.retain(|chunks| chunks.last() >= Some(first)));
        let scores: Vec<f64> =
            groups.iter().map(|group| group.evidence(&request.chunks_us, spread)).collect();
        // Among idle workers it is the one that had the prefix which it found, or else the one whose turn it is.
        let own_prefix = u64::from(request.path[0].tokens);
        let strand = request.path[usize::from(request.turn > 0)].strand;
        let has_hit = request.counted_hit
            > Some(if request.turn > 0 { own_prefix as f64 } else { own_prefix as f64 / 2.0 });
        let home = homes.get(&strand).copied().filter(|_| has_hit && request.shares_a_prefix());
        let rank =
            |group: usize| (scores[group], home == Some(group), std::cmp::Reverse(groups[group].last_sent));
        let best = (0..groups.len()).max_by(|a, b| rank(*a).partial_cmp(&rank(*b)).unwrap_or(a.cmp(b)));
        let mut best = best.unwrap_or(0);
        if may_grow && scores[best] < AGAINST && groups.len() <= MOST_INFERRED {
            best = groups.len();
            groups.push(Group::default());
        }
        let group = &mut groups[best];
        group.streaming.push(&request.chunks_us);
        (group.last_sent, group.streams) =
            (request.start_us + 1, group.streams + usize::from(scores.get(best) != Some(&0.0)));
        homes.extend(request.path.iter().map(|segment| (segment.strand, best)));
        found[place] = best;
    }
    (found, groups.iter().map(|group| group.streams).collect())
}

/// How many workers the streams fall into. Absent if that is too many.
pub fn count_workers(stretches: &[Stretch]) -> Option<usize> {
    let count = |stretch: &Stretch| {
        let (_, streams) = group(&stretch.requests[..stretch.requests.len().min(MOST_COUNTED)], 1, true);
        let even = streams.iter().sum::<usize>() as f64 / streams.len() as f64;
        streams.iter().filter(|own| **own as f64 >= LEAST_SHARE * even).count()
    };
    let counts = stretches.iter().map(count).map(|workers| (workers <= MOST_INFERRED).then_some(workers));
    counts.collect::<Option<Vec<usize>>>()?.into_iter().max()
}

pub fn assign_workers(stretch: &mut Stretch, workers: usize) {
    let (found, _) = group(&stretch.requests, workers, false);
    stretch.requests.iter_mut().zip(found).for_each(|(request, worker)| request.worker = worker);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::record::Record;

    #[test]
    fn streams_that_get_their_chunks_together_share_a_worker() {
        let stream = |first_step: u64, step_ms: u64| {
            Record::streamed_at(0, (first_step..first_step + 30).map(|step| step * step_ms))
        };
        let records = [stream(1, 40), stream(1, 47), stream(9, 40), stream(7, 47), stream(20, 40)];
        let mut stretch = Stretch::as_one_worker(&records);
        assert_eq!(count_workers(std::slice::from_ref(&stretch)), Some(2));
        assign_workers(&mut stretch, 2);
        let is_first = |request: &Request| request.worker == stretch.requests[0].worker;
        assert_eq!(
            stretch.requests.iter().map(is_first).collect::<Vec<_>>(),
            [true, false, true, false, true]
        );
    }
}

//! Tells apart the engines behind one URL. The streams of one engine get their chunks together, and those of two
//! engines only by chance.

use std::collections::BTreeSet;

use crate::analysis::stats::median;
use crate::data::record::Record;
use crate::data::units::{MILLISECOND, Micros};

/// More groups than this are streams that share nothing, as from a hosted service.
const MOST_ENGINES: usize = 8;
/// A chunk is together with another within this share of the time between two of its own. By chance, a tenth are.
const TOGETHER: f64 = 0.05;
/// So many chunks must have had company before a stream joins an engine.
const FEWEST_CHUNKS: usize = 3;

#[derive(Default)]
struct Engine {
    chunks: BTreeSet<Micros>,
}

impl Engine {
    /// How far the stream's chunks are from this engine's, in the median. Absent if they hardly overlap.
    fn distance(&self, chunks: &[Micros]) -> Option<f64> {
        let to_nearest = |at: &Micros| {
            let (before, after) = (self.chunks.range(..=*at).next_back()?, self.chunks.range(*at..).next());
            Some((at - before).min(after.map_or(Micros::MAX, |after| after - at)) as f64)
        };
        let overlap = &chunks[..chunks.partition_point(|at| {
            self.chunks.last().is_some_and(|last| *at <= last.saturating_add(MILLISECOND))
        })];
        median(overlap.iter().filter_map(to_nearest))
            .filter(|_| overlap.len() >= FEWEST_CHUNKS.min(chunks.len()))
    }
}

/// The records, each with the engine that served it as its replica. Absent if that makes too many.
pub fn by_engine(records: &[Record]) -> Option<Vec<Record>> {
    let mut records = records.to_vec();
    let mut order: Vec<&mut Record> = records.iter_mut().collect();
    order.sort_by_key(|record| record.chunks_us.first().copied().unwrap_or(Micros::MAX));
    let mut engines: Vec<Engine> = Vec::new();
    for record in order {
        let gaps =
            record.chunks_us.array_windows().map(|[earlier, later]| later.saturating_sub(*earlier) as f64);
        let near = median(gaps).unwrap_or(0.0) * TOGETHER;
        let distances: Vec<Option<f64>> =
            engines.iter().map(|engine| engine.distance(&record.chunks_us)).collect();
        let together = distances
            .iter()
            .enumerate()
            .filter_map(|(place, distance)| Some((distance.filter(|distance| *distance <= near)?, place)));
        let idle = (0..engines.len())
            .filter(|place| distances[*place].is_none())
            .min_by_key(|place| engines[*place].chunks.last());
        let place = match together.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, place)| place).or(idle) {
            // Nothing tells where it went.
            _ if record.chunks_us.is_empty() && !engines.is_empty() => record.index as usize % engines.len(),
            Some(place) => place,
            None if engines.len() == MOST_ENGINES => return None,
            None => {
                engines.push(Engine::default());
                engines.len() - 1
            }
        };
        engines[place].chunks.extend(&record.chunks_us);
        record.replica = Some(place.to_string());
    }
    Some(records)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_that_get_their_chunks_together_share_an_engine() {
        let stream = |first_step: u64, step_ms: u64| {
            Record::streamed_at(0, (first_step..first_step + 30).map(|step| step * step_ms))
        };
        let records =
            by_engine(&[stream(1, 40), stream(1, 47), stream(9, 40), stream(7, 47), stream(20, 40)]).unwrap();
        assert_eq!(records.iter().map(|record| record.replica.clone().unwrap()).collect::<String>(), "01010");
    }
}

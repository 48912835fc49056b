//! Stretches from all of a long step, in bounded memory. The server's model learns from these, so that it does not
//! know a step by its start alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::moments::Moments;
use crate::data::record::Record;
use crate::data::units::Micros;

/// About 1,500 answers of 128 tokens.
pub(super) const MOST_BYTES: usize = 2 << 20;
/// There are between half as many and so many.
const MOST_EXCERPTS: Micros = 8;
/// One lasts so many requests, since it is of use only once the requests from before it have ended.
const SHORTEST: f64 = 2.5;
/// Each cut keeps this share of every excerpt.
const KEPT: f64 = 0.8;

/// All requests that were planned in one stretch of time, by their planned starts.
#[derive(Clone, Debug)]
pub struct Excerpt {
    pub records: Arc<[Record]>,
    /// The time in which the server had no other request of ours.
    pub whole: Range<Micros>,
}

impl Excerpt {
    pub fn bytes(&self) -> usize {
        self.records.iter().map(bytes_of).sum()
    }
}

/// Keeps the requests that were planned within `length` of the start of each `period`. Both only ever drop more.
#[derive(Debug)]
pub struct Excerpter {
    origin: Micros,
    period: Micros,
    length: Micros,
    latest: Micros,
    kept: Vec<Record>,
    bytes: usize,
    durations: Moments,
    /// For the start of each period, the last output of any request from before it.
    clear_from: BTreeMap<Micros, Micros>,
}

impl Excerpter {
    /// `so_far` are all of the step's requests that have ended.
    pub fn new(so_far: Vec<Record>) -> Self {
        let starts = || so_far.iter().map(|record| record.planned_us);
        let (origin, latest) = (starts().min().unwrap_or(0), starts().max().unwrap_or(0));
        let period = ((latest - origin) / (MOST_EXCERPTS / 2)).max(1);
        let mut excerpter = Self {
            origin,
            period,
            length: period,
            latest,
            kept: Vec::new(),
            bytes: 0,
            durations: Moments::default(),
            clear_from: BTreeMap::new(),
        };
        so_far.iter().for_each(|record| excerpter.offer(record));
        excerpter
    }

    fn since_origin(&self, record: &Record) -> Micros {
        record.planned_us.saturating_sub(self.origin)
    }

    pub fn offer(&mut self, record: &Record) {
        let last_output = record.last_output_us().unwrap_or(record.planned_us);
        self.durations.add(last_output.saturating_sub(record.planned_us) as f64);
        self.latest = self.latest.max(record.planned_us);
        while (self.latest.max(last_output) - self.origin) / self.period >= MOST_EXCERPTS {
            self.cut(self.period * 2, self.length);
        }
        let own = self.since_origin(record);
        for period in own / self.period + 1..=last_output.saturating_sub(self.origin) / self.period {
            let known = self.clear_from.entry(period * self.period).or_default();
            *known = last_output.max(*known);
        }
        if own % self.period < self.length {
            self.bytes += bytes_of(record);
            self.kept.push(record.clone());
        }
        while self.bytes > MOST_BYTES {
            let shorter = self.length as f64 * KEPT;
            let is_too_short = shorter < SHORTEST * self.durations.mean().unwrap_or(0.0);
            if is_too_short && self.period <= self.latest - self.origin {
                self.cut(self.period * 2, self.length);
            } else {
                self.cut(self.period, shorter as Micros);
            }
        }
    }

    fn cut(&mut self, period: Micros, length: Micros) {
        let origin = self.origin;
        (self.period, self.length) = (period, length);
        self.kept.retain(|record| record.planned_us.saturating_sub(origin) % period < length);
        self.clear_from.retain(|start, _| start % period == 0);
        self.bytes = self.kept.iter().map(bytes_of).sum();
    }

    pub fn records_mut(&mut self) -> impl Iterator<Item = &mut Record> {
        self.kept.iter_mut()
    }

    /// Empty unless there are several.
    pub fn finish(mut self) -> Vec<Excerpt> {
        self.kept.sort_by_key(|record| (record.planned_us, record.index, record.turn));
        let start_of = |record: &Record| self.since_origin(record) / self.period * self.period;
        let excerpt = |records: &[Record]| {
            let start = start_of(&records[0]);
            let from = self.clear_from.get(&start).copied().unwrap_or(0);
            let to = (self.origin + start).saturating_add(self.length);
            (from < to).then(|| Excerpt { records: records.into(), whole: from..to })
        };
        let all: Vec<Excerpt> =
            self.kept.chunk_by(|a, b| start_of(a) == start_of(b)).filter_map(excerpt).collect();
        if all.len() > 1 { all } else { Vec::new() }
    }
}

pub(super) fn bytes_of(record: &Record) -> usize {
    size_of::<Record>()
        + size_of_val(&record.chunks_us[..])
        + size_of_val(&record.chunk_tokens[..])
        + record.vllm.as_ref().map_or(0, |view| view.bytes())
        + record.error.as_ref().map_or(0, |fault| fault.message.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn excerpts_cover_a_long_step_in_bounded_memory_and_each_is_whole() {
        let record =
            |number: u64| Record::streamed_at(number * 100, (1..=100).map(|token| number * 100 + token * 10));
        let mut excerpter = Excerpter::new((0..1000).map(record).collect());
        (1000..30_000).for_each(|number| excerpter.offer(&record(number)));
        let excerpts = excerpter.finish();
        assert!(excerpts.len() >= 4 && excerpts.iter().map(Excerpt::bytes).sum::<usize>() <= MOST_BYTES);
        assert!(excerpts.last().unwrap().whole.start > 2_200_000_000);
        for Excerpt { records, whole } in &excerpts {
            let is_under_way = |record: &Record| record.end_us > whole.start && record.planned_us < whole.end;
            let under_way = (0..30_000).map(record).filter(is_under_way).count();
            assert_eq!(records.iter().filter(|record| is_under_way(record)).count(), under_way);
        }
    }
}

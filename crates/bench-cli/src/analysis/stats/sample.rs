//! The records that rules and charts look at one by one: a step's earliest, with none left out between them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::excerpts::{Excerpt, Excerpter, MOST_BYTES, bytes_of};
use crate::data::plan::StepPlan;
use crate::data::record::Record;
use crate::data::units::Micros;

/// By planned start. A clone shares the records.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    records: Arc<Vec<Record>>,
    bytes: usize,
    /// So many stay, whatever their size.
    fewest: usize,
    /// Stretches from all of the step, if the earliest records are not all. They may take as much again.
    pub excerpts: Vec<Excerpt>,
}

impl Sample {
    pub const MOST_BYTES: usize = MOST_BYTES;

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Drops records from the end until the rest take at most `most_bytes`.
    pub fn shrink_to(&mut self, most_bytes: usize) {
        while self.excerpts.iter().map(Excerpt::bytes).sum::<usize>() > most_bytes {
            let every_other: Vec<Excerpt> = self.excerpts.drain(..).step_by(2).collect();
            self.excerpts.extend(Some(every_other).filter(|left| left.len() > 1).into_iter().flatten());
        }
        let mut kept = self.records.len();
        while self.bytes > most_bytes && kept > self.fewest {
            kept -= 1;
            self.bytes -= bytes_of(&self.records[kept]);
        }
        if kept < self.records.len() {
            self.records = Arc::new(self.records[..kept].to_vec());
        }
    }
}

impl std::ops::Deref for Sample {
    type Target = [Record];

    fn deref(&self) -> &[Record] {
        &self.records
    }
}

impl<'a> IntoIterator for &'a Sample {
    type Item = &'a Record;
    type IntoIter = std::slice::Iter<'a, Record>;

    fn into_iter(self) -> Self::IntoIter {
        self.records.iter()
    }
}

/// Planned start, conversation, turn and arrival.
type Place = (Micros, u64, u32, u64);

#[derive(Debug, Default)]
pub struct Sampler {
    /// Boxed, since the tree leaves half of its nodes empty when keys come in order.
    kept: BTreeMap<Place, Box<Record>>,
    dropped_from: Option<Place>,
    /// Present once a record has been dropped.
    excerpter: Option<Excerpter>,
    offered: u64,
    bytes: usize,
    fewest: usize,
}

impl Sampler {
    pub fn new(plan: &StepPlan) -> Self {
        // A limit on running requests shows only in whole waves of users, and two repeats show all there is.
        const WAVES: usize = 2;
        const REPEATS_WITH_WAVES: u32 = 2;
        let users = plan.load.pattern.concurrency().filter(|_| plan.repeat < REPEATS_WITH_WAVES).unwrap_or(0);
        // An experiment is short, and its rule needs all of it.
        let fewest = if plan.experiment.is_some() { usize::MAX } else { (WAVES * users as usize).max(1) };
        Self { fewest, ..Self::default() }
    }

    pub fn offer(&mut self, record: Record) {
        self.offered += 1;
        self.excerpter.iter_mut().for_each(|excerpter| excerpter.offer(&record));
        let place = (record.planned_us, record.index, record.turn, self.offered);
        if self.dropped_from.is_some_and(|dropped| place > dropped) {
            return;
        }
        self.bytes += bytes_of(&record);
        self.kept.insert(place, Box::new(record));
        if self.bytes > Sample::MOST_BYTES && self.kept.len() > self.fewest && self.excerpter.is_none() {
            self.excerpter =
                Some(Excerpter::new(self.kept.values().map(|record| (**record).clone()).collect()));
        }
        while self.bytes > Sample::MOST_BYTES
            && self.kept.len() > self.fewest
            && let Some((place, record)) = self.kept.pop_last()
        {
            self.bytes -= bytes_of(&record);
            self.dropped_from = Some(place);
        }
    }

    pub fn records_mut(&mut self) -> impl Iterator<Item = &mut Record> {
        let excerpted = self.excerpter.iter_mut().flat_map(Excerpter::records_mut);
        self.kept.values_mut().map(|record| &mut **record).chain(excerpted)
    }

    pub fn finish(self) -> Sample {
        let records = Arc::new(self.kept.into_values().map(|record| *record).collect());
        let excerpts = self.excerpter.map(Excerpter::finish).unwrap_or_default();
        Sample { records, bytes: self.bytes, fewest: self.fewest, excerpts }
    }
}

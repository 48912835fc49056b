//! Sorts any number of records in bounded memory, by way of an unnamed temporary file.
//!
//! It is our own because the result is read again by every step, and because a log that is nearly in order should
//! cost a single write. Replacement selection gives that; the sorting crates cut their input at fixed sizes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use super::store::Store;

/// The bytes of records that wait to be put in order. Disorder within so many makes no new run.
const WINDOW: usize = 512 << 10;
/// What a waiting record costs beside its bytes.
const OVERHEAD: usize = 64;
/// The runs that are merged at once, each with a read buffer.
const FAN_IN: usize = 64;

pub type Key = (i64, u64);

fn append(store: &mut Store, key: Key, record: &[u8]) -> io::Result<()> {
    let head = [key.0.cast_unsigned(), key.1, record.len() as u64].map(u64::to_le_bytes);
    store.append(head.as_flattened()).and_then(|_| store.append(record)).map(drop)
}

/// One sorted run of a store.
struct Run {
    store: Arc<Store>,
    rest: Range<u64>,
}

impl Read for Run {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = (self.rest.end - self.rest.start).min(buffer.len() as u64) as usize;
        let read = self.store.read_at(&mut buffer[..most], self.rest.start)?;
        self.rest.start += read as u64;
        Ok(read)
    }
}

#[derive(Default)]
pub struct Sorter {
    /// Each with the number of the run that it belongs to.
    waiting: BinaryHeap<Reverse<(usize, Key, Vec<u8>)>>,
    waiting_bytes: usize,
    last_written: Option<(usize, Key)>,
    store: Store,
    runs: Vec<Range<u64>>,
}

impl Sorter {
    pub fn push(&mut self, key: Key, record: Vec<u8>) -> io::Result<()> {
        let run = self.last_written.map_or(0, |(run, last)| run + usize::from(key < last));
        self.waiting_bytes += record.capacity() + OVERHEAD;
        self.waiting.push(Reverse((run, key, record)));
        self.write_down_to(WINDOW)
    }

    fn write_down_to(&mut self, bytes: usize) -> io::Result<()> {
        while self.waiting_bytes > bytes
            && let Some(Reverse((run, key, record))) = self.waiting.pop()
        {
            self.waiting_bytes -= record.capacity() + OVERHEAD;
            if run == self.runs.len() {
                self.runs.push(self.store.len()..self.store.len());
            }
            append(&mut self.store, key, &record)?;
            self.runs[run].end = self.store.len();
            self.last_written = Some((run, key));
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<Sorted> {
        self.write_down_to(0)?;
        let mut sorted = Sorted { store: Arc::new(self.store), runs: self.runs };
        while sorted.runs.len() > FAN_IN {
            let (mut store, mut runs) = (Store::default(), Vec::new());
            for group in sorted.runs.chunks(FAN_IN) {
                let (start, mut merge) = (store.len(), Merge::new(&sorted.store, group)?);
                while let Some((key, record)) = merge.next()? {
                    append(&mut store, key, &record)?;
                }
                runs.push(start..store.len());
            }
            sorted = Sorted { store: Arc::new(store), runs };
        }
        Ok(sorted)
    }
}

pub struct Sorted {
    store: Arc<Store>,
    runs: Vec<Range<u64>>,
}

impl Sorted {
    /// From the start, however often it is called.
    pub fn records(&self) -> io::Result<Merge> {
        Merge::new(&self.store, &self.runs)
    }
}

pub struct Merge {
    runs: Vec<BufReader<Run>>,
    /// The key and length of each run's next record, and the run's place.
    heads: BinaryHeap<Reverse<(Key, u64, usize)>>,
}

impl Merge {
    fn new(store: &Arc<Store>, runs: &[Range<u64>]) -> io::Result<Self> {
        let reader = |run: &Range<u64>| BufReader::new(Run { store: store.clone(), rest: run.clone() });
        let mut merge = Self { runs: runs.iter().map(reader).collect(), heads: BinaryHeap::new() };
        (0..runs.len()).try_for_each(|place| merge.read_head(place))?;
        Ok(merge)
    }

    fn read_head(&mut self, place: usize) -> io::Result<()> {
        let run = &mut self.runs[place];
        if run.buffer().is_empty() && run.get_ref().rest.is_empty() {
            return Ok(());
        }
        let mut words = [[0; 8]; 3];
        run.read_exact(words.as_flattened_mut())?;
        let [first, second, length] = words.map(u64::from_le_bytes);
        self.heads.push(Reverse(((first.cast_signed(), second), length, place)));
        Ok(())
    }

    pub fn next(&mut self) -> io::Result<Option<(Key, Vec<u8>)>> {
        let Some(Reverse((key, length, place))) = self.heads.pop() else { return Ok(None) };
        let mut record = vec![0; length as usize];
        self.runs[place].read_exact(&mut record)?;
        self.read_head(place)?;
        Ok(Some((key, record)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each record is an eighth of the window. Gives the keys as sorted, and the runs that were written.
    fn sort(keys: impl Iterator<Item = i64>) -> (Vec<i64>, usize) {
        let mut sorter = Sorter::default();
        for key in keys {
            sorter.push((key, 0), vec![key as u8; WINDOW / 8]).unwrap();
            assert!(sorter.waiting_bytes <= WINDOW && sorter.store.is_small_in_memory());
        }
        let runs = sorter.runs.len();
        let sorted = sorter.finish().unwrap();
        assert!(sorted.runs.len() <= FAN_IN);
        let mut records = sorted.records().unwrap();
        let keys = std::iter::from_fn(|| records.next().unwrap()).map(|((key, _), record)| {
            assert!(record == vec![key as u8; WINDOW / 8]);
            key
        });
        (keys.collect(), runs)
    }

    #[test]
    fn records_in_reverse_are_sorted_in_more_than_one_merge() {
        let (keys, runs) = sort((-300..300).rev());
        assert_eq!(keys, (-300..300).collect::<Vec<_>>());
        assert!(runs > FAN_IN, "{runs}");
    }

    #[test]
    fn records_nearly_in_order_are_one_run() {
        assert_eq!(sort((0..40).map(|key| key ^ 3)), ((0..40).collect(), 1));
    }
}

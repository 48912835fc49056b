//! How far the requests in flight have come, for the live view. A record tells that only once its request has ended.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::data::class::ClassName;
use crate::data::event::InFlight;
use crate::data::record::Record;
use crate::data::units::Micros;

/// Written by the request's task with plain stores, so that the timed path neither locks nor wakes anything.
#[derive(Default)]
pub struct Progress {
    class: Option<ClassName>,
    planned_us: Micros,
    /// These two are 0 until there is output.
    first_us: AtomicU64,
    last_us: AtomicU64,
    chunks: AtomicU64,
}

impl Progress {
    pub fn update(&self, record: &Record) {
        if let [first, .., last] | [first @ last] = &record.chunks_us[..] {
            self.first_us.store(*first, Relaxed);
            self.last_us.store(*last, Relaxed);
            self.chunks.store(record.chunks_us.len() as u64, Relaxed);
        }
    }
}

/// A request counts as in flight until its `Progress` is dropped.
#[derive(Clone, Default)]
pub struct Board(Arc<Mutex<Vec<Weak<Progress>>>>);

impl Board {
    pub fn add(&self, planned_us: Micros, class: Option<ClassName>) -> Arc<Progress> {
        let progress = Arc::new(Progress { class, planned_us, ..Progress::default() });
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(&progress));
        progress
    }

    /// Also forgets the requests that have ended.
    pub fn read(&self) -> Vec<InFlight> {
        // The list is taken out, so that no sender waits while it is gone through.
        let mut list = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let mut requests = Vec::with_capacity(list.len());
        list.retain(|progress| {
            let Some(progress) = progress.upgrade() else { return false };
            let [first, last] = [&progress.first_us, &progress.last_us].map(|at| at.load(Relaxed));
            requests.push(InFlight {
                class: progress.class.clone(),
                planned_us: progress.planned_us,
                output_us: (first > 0).then_some((first, last.max(first))),
                chunks: progress.chunks.load(Relaxed),
            });
            true
        });
        let mut shared = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        list.append(&mut shared);
        *shared = list;
        requests
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_shows_its_output_so_far_and_goes_when_it_ends() {
        let board = Board::default();
        let (waiting, streaming) = (board.add(5, None), board.add(7, None));
        streaming.update(&Record::streamed_at(0, [10, 20, 30]));
        let under_way = InFlight { class: None, planned_us: 7, output_us: Some((10_000, 30_000)), chunks: 3 };
        assert_eq!(board.read(), [InFlight { planned_us: 5, ..InFlight::default() }, under_way.clone()]);
        drop(waiting);
        assert_eq!(board.read(), [under_way]);
    }
}

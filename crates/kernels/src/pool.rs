//! A thread pool for jobs that last microseconds.
//!
//! Each thread starts on its own run of neighbouring tasks, which keeps its memory reads sequential, and then
//! steals from the far end of the others'. A job waits only for tasks that were begun, so a worker that is
//! asleep or has lost its core delays nothing.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io, slice};

use crate::prefetch::HeadStart;

/// Longer than the gaps within a forward pass, so that workers sleep only when the engine does.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_micros(200);
/// A task that takes longer has probably lost its core. Yielding sooner would hand ours to any background job, for
/// that job's whole time slice.
const SPIN_BEFORE_YIELD: Duration = Duration::from_millis(1);

/// Working memory that belongs to one thread and outlives its tasks.
#[derive(Default)]
pub(crate) struct Scratch(Vec<u32>);

impl Scratch {
    /// `len` values of arbitrary content, starting on a cache line.
    pub fn take<T: bytemuck::Pod>(&mut self, len: usize) -> &mut [T] {
        const LINE_WORDS: usize = 16;
        let words = (len * size_of::<T>()).div_ceil(4);
        if self.0.len() < words + LINE_WORDS {
            self.0.resize(words + LINE_WORDS, 0);
        }
        let start = self.0.as_ptr().addr().wrapping_neg() / 4 % LINE_WORDS;
        &mut bytemuck::cast_slice_mut(&mut self.0[start..start + words])[..len]
    }
}

type Job<'a> = &'a (dyn Fn(usize, &mut Scratch) + Sync);

/// The tasks not yet begun: the first in the low half, the end in the high half.
#[derive(Default)]
#[repr(align(128))]
struct Queue(AtomicU64);

impl Queue {
    fn fill(&self, start: usize, end: usize) {
        self.0.store((end as u64) << 32 | start as u64, Release);
    }

    fn has_tasks(range: u64) -> bool {
        u64::from(range as u32) < range >> 32
    }

    fn pop_front(&self) -> Option<usize> {
        let range = self.0.fetch_update(AcqRel, Relaxed, |range| Self::has_tasks(range).then(|| range + 1));
        range.ok().map(|range| range as u32 as usize)
    }

    fn pop_back(&self) -> Option<usize> {
        let range =
            self.0.fetch_update(AcqRel, Relaxed, |range| Self::has_tasks(range).then(|| range - (1 << 32)));
        range.ok().map(|range| (range >> 32) as usize - 1)
    }
}

#[derive(Default)]
struct Shared {
    queues: Vec<Queue>,
    /// Points at a `Job` while `unfinished` is above zero.
    job: AtomicPtr<()>,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
    /// The address and the size of what the next large job will read.
    expected: [AtomicUsize; 2],
}

impl Shared {
    fn run_tasks(&self, thread: usize, scratch: &mut Scratch) {
        let steal =
            || self.queues[thread + 1..].iter().chain(&self.queues[..thread]).find_map(Queue::pop_back);
        let mut finished = 0;
        while let Some(task) = self.queues[thread].pop_front().or_else(steal) {
            // SAFETY: `Pool::run` stored the job before it filled the queues, and keeps it alive until the
            // task just claimed is subtracted from `unfinished`, below.
            let job = unsafe { *self.job.load(Relaxed).cast::<Job<'_>>() };
            if catch_unwind(AssertUnwindSafe(|| job(task, scratch))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            finished += 1;
        }
        if finished > 0 {
            self.unfinished.fetch_sub(finished, Release);
        }
    }

    fn serve(&self, thread: usize) {
        crate::request_long_time_slices();
        let (mut scratch, mut head_start) = (Scratch::default(), HeadStart::default());
        let has_tasks = || Queue::has_tasks(self.queues[thread].0.load(Relaxed));
        while !self.closing.load(Acquire) {
            let has_woken = spin_until(SPIN_BEFORE_SLEEP, || {
                let [start, len] = self.expected.each_ref().map(|word| word.load(Relaxed));
                while !has_tasks() && head_start.advance(start, len, thread, self.queues.len()) {}
                has_tasks()
            });
            if !has_woken {
                thread::park();
            }
            self.run_tasks(thread, &mut scratch);
        }
    }
}

/// Returns whether it was done in time.
fn spin_until(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    const SPINS_BETWEEN_CLOCK_READS: usize = 16;
    let mut began = None;
    loop {
        for _ in 0..SPINS_BETWEEN_CLOCK_READS {
            if done() {
                return true;
            }
            hint::spin_loop();
        }
        if began.get_or_insert_with(Instant::now).elapsed() > limit {
            return done();
        }
    }
}

pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
}

impl Pool {
    pub fn new(threads: usize) -> io::Result<Self> {
        let queues = (0..threads).map(|_| Queue::default()).collect();
        let shared = Arc::new(Shared { queues, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), scratch: Scratch::default() };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.workers.push(
                thread::Builder::new().name(format!("kernel-{index}")).spawn(move || shared.serve(index))?,
            );
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.queues.len()
    }

    /// Lets idle workers start to fetch `data`. It is only a hint, and they never read it.
    pub fn expect<T>(&self, data: &[T]) {
        self.shared.expected[0].store(data.as_ptr().addr(), Relaxed);
        self.shared.expected[1].store(size_of_val(data), Relaxed);
    }

    /// Calls `job` exactly once for each of `0..tasks`, and returns when all have ended.
    pub fn run(&mut self, tasks: usize, job: impl Fn(usize, &mut Scratch) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| job(task, &mut self.scratch));
        }
        assert!(u32::try_from(tasks).is_ok());
        let (shared, threads) = (&*self.shared, self.threads());
        let job: Job<'_> = &job;
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(tasks, Relaxed);
        for (index, queue) in shared.queues.iter().enumerate() {
            queue.fill(tasks * index / threads, tasks * (index + 1) / threads);
        }
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        shared.run_tasks(0, &mut self.scratch);
        while !spin_until(SPIN_BEFORE_YIELD, || shared.unfinished.load(Acquire) == 0) {
            thread::yield_now();
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel panicked");
    }

    /// Calls `job` with the index and the values of each whole `len`-sized chunk of `data`.
    pub fn for_each_chunk<T: Send>(
        &mut self,
        data: &mut [T],
        len: usize,
        job: impl Fn(usize, &mut [T], &mut Scratch) + Sync,
    ) {
        let chunks = data.len() / len;
        let data = Disjoint::new(data);
        // SAFETY: each index is run once, and chunks do not overlap.
        self.run(chunks, |index, scratch| job(index, unsafe { data.part(index * len, len) }, scratch));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is no error to pass on.
            let _ = worker.join();
        }
    }
}

/// A slice that several threads write, each in its own parts.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `part` hands each element to one thread at a time, which is all that `T: Send` needs.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(data: &'a mut [T]) -> Self {
        Self { start: data.as_mut_ptr(), len: data.len(), borrow: PhantomData }
    }

    #[cfg(target_arch = "x86_64")]
    pub fn address(&self, offset: usize) -> *const T {
        self.start.wrapping_add(offset)
    }

    /// # Safety
    /// No other part that overlaps this one may be alive.
    #[expect(clippy::mut_from_ref, reason = "exclusive by the caller's promise")]
    #[inline(always)]
    pub unsafe fn part(&self, offset: usize, len: usize) -> &mut [T] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: in bounds by the assertion, exclusive by the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.start.add(offset), len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_exactly_once() {
        for threads in [1, 2, 5] {
            let mut pool = Pool::new(threads).unwrap();
            for round in 0..2000 {
                let mut runs = vec![0; round % 67];
                pool.for_each_chunk(&mut runs, 1, |index, chunk, _| chunk[0] += index + 1);
                assert!(runs.iter().copied().eq(1..=runs.len()));
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_survives() {
        let mut pool = Pool::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(9, |task, _| assert_ne!(task, 7)))).is_err());
        let mut values = [0; 9];
        pool.for_each_chunk(&mut values, 3, |index, chunk, _| chunk.fill(index));
        assert_eq!(values, [0, 0, 0, 1, 1, 1, 2, 2, 2]);
    }
}

//! Measures the lag of llmbench's own event loop. A heartbeat wakes through the same poll and run queue as the streams,
//! so it runs exactly as late as a read would.

use std::sync::Arc;

use tokio::runtime::{Handle, RuntimeMetrics};
use tokio_util::sync::CancellationToken;

use super::stalls::StallLog;
use crate::data::timeline::ClientSample;
use crate::data::units::{MILLISECOND, Micros};
use crate::load::clock::Clock;

const BEAT: Micros = 4 * MILLISECOND;
const SAMPLE: Micros = 250 * MILLISECOND;
/// Less than this cannot move a figure by the 2 ms that matter.
const SHORTEST_STALL: Micros = MILLISECOND;

/// Reports a sample four times a second, and a last one when `done` is cancelled.
pub async fn watch(
    clock: Clock,
    done: CancellationToken,
    stalls: Arc<StallLog>,
    mut report: impl FnMut(ClientSample),
) {
    let mut timer = clock.timer();
    // A coarse timer is late by itself, with nothing wrong.
    let allowance = if timer.is_precise() { 0 } else { 2 * MILLISECOND };
    let mut workers = Workers::new(Handle::current().metrics());
    let mut beats = Beats::new(clock.now());
    stalls.beat(clock.now());
    loop {
        let due = clock.now() + BEAT;
        timer.until(due).await;
        let now = clock.now();
        stalls.beat(now);
        beats.add(due + allowance, now);
        if done.is_cancelled() || now - beats.sample.from_us >= SAMPLE {
            let sample = std::mem::replace(&mut beats, Beats::new(now)).finish(now);
            report(ClientSample { busy: workers.busiest_share(now - sample.from_us), ..sample });
            if done.is_cancelled() {
                return;
            }
        }
    }
}

struct Beats {
    sample: ClientSample,
    count: u64,
    total_late: Micros,
}

impl Beats {
    fn new(from_us: Micros) -> Self {
        Self { sample: ClientSample { from_us, ..ClientSample::default() }, count: 0, total_late: 0 }
    }

    fn add(&mut self, due: Micros, woke: Micros) {
        let late = woke.saturating_sub(due);
        self.count += 1;
        self.total_late += late;
        self.sample.max_late_us = self.sample.max_late_us.max(late);
        if late >= SHORTEST_STALL {
            // The stall began at some time since the last beat; a longer one likely began earlier.
            self.sample.stalls_us.push((due.saturating_sub(late.min(BEAT) / 2), woke));
        }
    }

    fn finish(self, at_us: Micros) -> ClientSample {
        ClientSample { at_us, mean_late_us: self.total_late / self.count.max(1), ..self.sample }
    }
}

/// A worker parks whenever it has caught up; one that never does has a backlog that no heartbeat can size.
struct Workers {
    metrics: RuntimeMetrics,
    busy: Vec<Micros>,
}

impl Workers {
    fn new(metrics: RuntimeMetrics) -> Self {
        let mut workers = Self { busy: vec![0; metrics.num_workers()], metrics };
        workers.busiest_share(1);
        workers
    }

    fn busiest_share(&mut self, elapsed: Micros) -> f64 {
        let mut most = 0;
        for (worker, before) in self.busy.iter_mut().enumerate() {
            let total = self.metrics.worker_total_busy_duration(worker).as_micros() as Micros;
            most = most.max(total.saturating_sub(std::mem::replace(before, total)));
        }
        ((most as f64 / elapsed.max(1) as f64).min(1.0) * 1000.0).round() / 1000.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_late_beat_leaves_a_stall() {
        let mut beats = Beats::new(0);
        beats.add(4_000, 4_100);
        beats.add(8_100, 108_100);
        let sample = beats.finish(108_100);
        assert_eq!(sample.stalls_us, [(6_100, 108_100)]);
        assert_eq!((sample.mean_late_us, sample.max_late_us), (50_050, 100_000));
    }
}

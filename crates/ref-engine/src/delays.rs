//! The faults that make steps late, on any device. No I/O: it is handed the time.

use std::time::{Duration, Instant};

use crate::options::Faults;

const CLIFF_SLOWDOWN: f64 = 2.0;
const THROTTLED_SLOWDOWN: f64 = 1.6;
const PAUSE: Duration = Duration::from_millis(200);
const WAKING: Duration = Duration::from_secs(2);

pub struct Delays {
    faults: Faults,
    last_end: Instant,
    next_pause: Instant,
    /// Work warms the device by its duration, and a rest cools it as fast.
    heat: Duration,
}

impl Delays {
    pub fn new(faults: &Faults, now: Instant) -> Self {
        let next_pause = now + faults.pause_every.unwrap_or_default();
        Self { faults: faults.clone(), last_end: now, next_pause, heat: Duration::ZERO }
    }

    /// How much longer to take over a step of so many requests, which began then and has worked for so long.
    pub fn after_step(&mut self, requests: usize, began: Instant, worked: Duration) -> Duration {
        let (faults, idle) = (&self.faults, began.saturating_duration_since(self.last_end));
        let mut total = worked;
        if faults.cliff_above.is_some_and(|most| requests > most) {
            total = total.mul_f64(CLIFF_SLOWDOWN);
        }
        if let Some(after) = faults.throttle_after {
            self.heat = (self.heat.saturating_sub(idle) + total).min(after + after / 4);
            total = if self.heat >= after { total.mul_f64(THROTTLED_SLOWDOWN) } else { total };
        }
        if faults.sleep_after.is_some_and(|after| idle >= after) {
            total += WAKING;
        }
        if let Some(every) = faults.pause_every.filter(|_| began >= self.next_pause) {
            self.next_pause = began + every;
            total += if idle < every { PAUSE } else { Duration::ZERO };
        }
        self.last_end = began + total;
        total - worked
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ServeOptions;

    /// The delays in milliseconds of steps that work for 100 ms, each given as its start and its requests.
    fn delays(flags: &str, steps: &[(u64, usize)]) -> Vec<u128> {
        let (origin, ms) = (Instant::now(), Duration::from_millis);
        let mut delays = Delays::new(&ServeOptions::from_flags(flags).unwrap().faults, origin);
        steps
            .iter()
            .map(|&(at, requests)| {
                delays.after_step(requests, origin + ms(at), ms(100)).as_micros().div_ceil(1000)
            })
            .collect()
    }

    #[test]
    fn each_fault_delays_only_the_steps_that_it_should() {
        assert_eq!(delays("", &[(0, 500), (60_000, 1)]), [0, 0]);
        assert_eq!(delays("--cliff-above 8", &[(0, 8), (100, 9), (300, 8)]), [0, 100, 0]);
        assert_eq!(
            delays("--sleep-after 5", &[(0, 1), (4000, 1), (10_000, 1), (12_100, 1)]),
            [0, 0, 2000, 0]
        );
        assert_eq!(delays("--pause-every 1", &[(900, 1), (1000, 1), (1900, 1), (2000, 1)]), [0, 200, 0, 200]);
        assert_eq!(delays("--throttle-after 0.25", &[(0, 1), (100, 1), (200, 1), (2000, 1)]), [0, 0, 60, 0]);
    }
}

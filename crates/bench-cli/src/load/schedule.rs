//! When requests start. No I/O and no clock: a schedule yields offsets from the start of its step.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::data::plan::Pattern;
use crate::data::shard::Shard;
use crate::data::units::{Micros, SECOND};

/// More users than this enter on ticks, four at a time by default. Waking up costs more than reading a token, and
/// streams that began together tend to share their wake-ups.
const MANY_USERS: u32 = 64;
const ENTRY_TICK: Micros = 1480;

/// Independent random streams under one seed, so that a change to one choice leaves the others as they were.
#[derive(Clone, Copy)]
pub enum Draw {
    Arrivals,
    Lengths,
    Choices,
    HangUps,
    Classes,
}

/// The same numbers for the same seed and repeat, in every mode and at every load.
pub fn seeded(seed: u64, repeat: u32, draw: Draw) -> ChaCha8Rng {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    rng.set_stream(u64::from(repeat) << 8 | draw as u64);
    rng
}

pub struct Schedule {
    pattern: Pattern,
    shard: Shard,
    rng: ChaCha8Rng,
    /// The shard's own entries.
    issued: u64,
    /// The gaps that `elapsed` holds: those of every shard, so that together they make one run's arrivals.
    drawn: u64,
    /// In seconds. Offsets come from this sum, never from the clock, so lateness cannot pile up.
    elapsed: f64,
    has_ended: bool,
}

impl Schedule {
    pub fn new(pattern: Pattern, shard: Shard, seed: u64, repeat: u32) -> Self {
        Self {
            pattern,
            shard,
            rng: seeded(seed, repeat, Draw::Arrivals),
            issued: 0,
            drawn: 0,
            elapsed: 0.0,
            has_ended: false,
        }
    }

    /// Whether all users of a closed loop have entered. Each then sends its own further requests.
    pub fn is_full(&self) -> bool {
        self.pattern.concurrency().is_some_and(|users| self.issued >= self.shard.part_of(users.into()))
    }

    /// Whether the last entry fell past the end of a shape, and so is none.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// When the next user enters.
    /// `own_time` is that of the conversation that it will hold, where a trace or script gives one.
    pub fn next_entry(&mut self, own_time: Micros) -> Micros {
        let place = self.shard.place(self.issued);
        self.issued += 1;
        match &self.pattern {
            Pattern::Closed { concurrency, ramp } => {
                let offset = ramp.0 * place / u64::from(*concurrency).max(1);
                if *concurrency > MANY_USERS { offset - offset % ENTRY_TICK } else { offset }
            }
            &Pattern::Rate { rate, burstiness } => self.arrival(place, burstiness, |_| rate.per_second()),
            &Pattern::Ramp(ramp) => self.arrival(place, ramp.burstiness, |place| ramp.rate_at(place)),
            &Pattern::Shape { burstiness, .. } => {
                // Arrivals at one a second, on a clock that runs as fast as the shape's rate.
                self.arrival(place, burstiness, |_| 1.0);
                let second = self.pattern.shape().and_then(|shape| shape.time_of(self.elapsed));
                self.has_ended = second.is_none();
                second.map_or(Micros::MAX, |second| (second * SECOND as f64).round() as Micros)
            }
            Pattern::Trace { speed } => (own_time as f64 / speed).round() as Micros,
            Pattern::Script { .. } => own_time,
        }
    }

    /// Draws the gaps up to the arrival at `place`, each at the rate of the arrival that ends it.
    fn arrival(&mut self, place: u64, burstiness: Option<f64>, rate_at: impl Fn(u64) -> f64) -> Micros {
        let gamma = burstiness.and_then(|shape| rand_distr::Gamma::new(shape, 1.0 / shape).ok());
        for earlier in std::mem::replace(&mut self.drawn, place)..place {
            self.elapsed += gamma.map_or(1.0, |gamma| self.rng.sample(gamma)) / rate_at(earlier + 1);
        }
        (self.elapsed * SECOND as f64).round() as Micros
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::units::{Rate, Span};

    fn entries(pattern: Pattern, seed: u64, most: usize) -> Vec<Micros> {
        let mut schedule = Schedule::new(pattern, Shard::default(), seed, 0);
        std::iter::from_fn(|| (!schedule.is_full()).then(|| schedule.next_entry(0))).take(most).collect()
    }

    fn rate(burstiness: Option<f64>) -> Pattern {
        Pattern::Rate { rate: Rate::each_second(200.0), burstiness }
    }

    #[test]
    fn users_enter_evenly_over_the_ramp() {
        assert_eq!(entries(Pattern::Closed { concurrency: 4, ramp: Span(1000) }, 0, 9), [0, 250, 500, 750]);
    }

    #[test]
    fn many_users_enter_four_at_a_time() {
        assert_eq!(entries(Pattern::closed(120), 0, 9), [0, 0, 0, 0, 1480, 1480, 1480, 1480, 2960]);
    }

    #[test]
    fn gaps_have_the_mean_and_spread_of_their_distribution() {
        for (burstiness, spread) in [(None, 0.0), (Some(1.0), 1.0), (Some(0.25), 2.0)] {
            let gaps: Vec<f64> =
                entries(rate(burstiness), 3, 50_000).windows(2).map(|w| (w[1] - w[0]) as f64).collect();
            let mean = gaps.iter().sum::<f64>() / gaps.len() as f64;
            let deviation =
                (gaps.iter().map(|gap| (gap - mean).powi(2)).sum::<f64>() / gaps.len() as f64).sqrt();
            assert!((mean / 5000.0 - 1.0).abs() < 0.03, "{burstiness:?}: mean {mean}");
            assert!((deviation / mean - spread).abs() < 0.06, "{burstiness:?}: deviation {deviation}");
        }
    }

    #[test]
    fn the_seed_decides_the_arrivals() {
        assert_eq!(entries(rate(Some(1.0)), 7, 20), entries(rate(Some(1.0)), 7, 20));
        assert_ne!(entries(rate(Some(1.0)), 7, 20), entries(rate(Some(1.0)), 8, 20));
    }
}

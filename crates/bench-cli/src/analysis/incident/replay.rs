//! Plays observed traffic on a model, and says how much of the slowness that gives back.

use super::source::{Arrival, Tally};
use super::stretch::Latency;
use crate::analysis::model::{Call, Detail, Pool, Served, Session, Traffic, play};
use crate::data::observed::{Interval, Moment};
use crate::data::units::to_ms;

/// An interval's arrivals, and those just before it that it finds on the server.
#[derive(Clone)]
pub struct Load {
    pub interval: Interval,
    pub arrivals: Vec<Arrival>,
}

impl Load {
    pub fn within(&self) -> &[Arrival] {
        &self.arrivals[self.arrivals.partition_point(|arrival| arrival.at < self.interval.start)..]
    }

    /// `keep` gets each request of the interval, by its start.
    pub fn play(&self, pool: Pool, keep: &mut dyn FnMut(Moment, Tally)) {
        let origin = self.arrivals.first().map_or(0, |first| first.at);
        let session = |arrival: &Arrival| Session {
            at: (arrival.at - origin).cast_unsigned(),
            calls: [Call {
                known_hit: Some(arrival.cached_tokens as u32),
                ..Call::new(arrival.input_tokens as u32, arrival.output_tokens.round() as u32)
            }]
            .into(),
        };
        let mut add = |Served { record, .. }| {
            let (at, mut tally) = (origin + record.start_us.cast_signed(), Tally::default());
            if let Some((ttft, e2e)) = record.ttft().zip(record.e2e()).filter(|_| at >= self.interval.start) {
                tally.add_answer(to_ms(ttft), to_ms(e2e), record.output_tokens.unwrap_or(0).into());
                keep(at, tally);
            }
            Ok(())
        };
        // A load that is past the model's limits counts as far as it was served.
        let _ = play(
            &pool.into(),
            Traffic::open(self.arrivals.iter().map(session)),
            Detail::FirstAndLast,
            &mut add,
        );
    }

    pub fn tally_on(&self, pool: Pool) -> Tally {
        let mut sum = Tally::default();
        self.play(pool, &mut |_, own| sum = [sum, own].into_iter().sum());
        sum
    }
}

/// The way from the calm's latency to the slow stretch's.
#[derive(Clone, Copy)]
pub struct Scale {
    pub calm: Latency,
    pub slow: Latency,
    /// What the model gives for the calm. Its error there is taken to be its error everywhere.
    pub modelled_calm: Latency,
}

impl Scale {
    pub fn latency(&self, load: &Load, pool: Pool) -> Latency {
        Latency::of(&load.tally_on(pool)).map_or(self.calm, |own| self.corrected(own))
    }

    pub fn corrected(&self, modelled: Latency) -> Latency {
        Latency([0, 1].map(|figure| modelled.0[figure] * self.calm.0[figure] / self.modelled_calm.0[figure]))
    }

    /// How far along it lies, from 0 to about 1. Each figure weighs by how slow it was.
    pub fn share(&self, latency: Latency) -> f64 {
        let (way, own) = (self.slow.slowness(self.calm).map(|own| own.max(0.0)), latency.slowness(self.calm));
        let along = [0, 1].map(|figure| own[figure].min(way[figure]) * way[figure]);
        ((along[0] + along[1]) / (way[0].powi(2) + way[1].powi(2)).max(f64::EPSILON)).max(0.0)
    }

    pub fn share_of(&self, load: &Load, pool: Pool) -> f64 {
        self.share(self.latency(load, pool))
    }
}

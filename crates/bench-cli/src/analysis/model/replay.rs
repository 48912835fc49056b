//! Plays a measured step again, on the server that was fitted to it or on a changed one.

use super::agreement::replayed;
use super::fit_cache::expect_hits;
use super::observed::Observed;
use super::server::Server;
use super::stretch::{Names, Stretch, prefilled_by};
use crate::analysis::stats::{Step, mean, quantile};
use crate::data::record::Record;
use crate::data::units::to_ms;

#[derive(Clone, Copy, Debug)]
pub struct Replay {
    pub ttft_p90_ms: f64,
    pub e2e_ms: f64,
    /// Cached over prompt tokens.
    pub hit_rate: f64,
    /// The most that one worker's running requests held.
    pub kv_tokens: f64,
}

/// The requests as `fitted` must have cached them.
pub(super) fn stretches_on<'a>(fitted: &Server, observed: &[Observed<'a>]) -> Vec<Stretch<'a>> {
    let names = [Record::served_by, prefilled_by].map(|name| Names::of(observed, name));
    let mut stretches: Vec<Stretch> =
        observed.iter().map(|own| Stretch::new(own, &names, fitted.layout(), false)).collect();
    expect_hits(&mut stretches, fitted.front().cache);
    stretches
}

/// The step's whole requests as they were measured, and as `changed` serves them.
pub fn replay_step(step: &Step, fitted: &Server, changed: &Server) -> Option<[Replay; 2]> {
    let stretches = stretches_on(fitted, &Observed::of(step));
    let (mut pairs, mut kv_tokens) = (Vec::new(), 0.0_f64);
    for stretch in &stretches {
        let (own, peaks) = replayed(changed, stretch, false)?;
        pairs.extend(own);
        kv_tokens = kv_tokens.max(peaks.kv_tokens);
    }
    let figures = |records: Vec<&Record>| {
        let since_start = |at: fn(&Record) -> Option<&u64>| {
            records.iter().filter_map(move |record| Some(to_ms(at(record)?.saturating_sub(record.start_us))))
        };
        let tokens = |of: fn(&Record) -> Option<u32>| {
            records.iter().filter_map(|one| of(one)).map(f64::from).sum::<f64>()
        };
        Some(Replay {
            ttft_p90_ms: quantile(since_start(|record| record.chunks_us.first()), 0.9)?,
            e2e_ms: mean(since_start(|record| record.chunks_us.last())).filter(|ms| *ms > 0.0)?,
            hit_rate: tokens(|record| record.cached_tokens) / tokens(|record| record.input_tokens).max(1.0),
            kv_tokens,
        })
    };
    let measured = figures(pairs.iter().map(|(measured, _)| &*measured.record).collect())?;
    Some([measured, figures(pairs.iter().map(|(_, own)| own).collect())?])
}

//! Sends the measured requests through the model again, and sees how near it comes.

use std::collections::BTreeMap;

use super::fitted::rounded;
use super::play::{Detail, Served, play};
use super::server::{LENGTH_FACTORS, Server};
use super::stretch::{Request, Stretch};
use super::traffic::{Call, Session, Traffic};
use super::worker::Peaks;
use crate::analysis::stats::mean;
use crate::data::model::Agreement;
use crate::data::record::Record;
use crate::data::units::to_ms;

/// A model that misses its own run by more than these would miss the targets for other loads too.
const MOST_TPOT_ERROR: f64 = 0.12;
const MOST_TTFT_ERROR: f64 = 0.3;
const MOST_UNEXPLAINED: f64 = 0.2;
/// The model knows no failures, and this share of them changes the load.
const MOST_FAILED: f64 = 0.02;
/// An error in a TTFT shorter than this is weighed against this, since one step more or less decides it.
const SHORT_TTFT_MS: f64 = 25.0;

/// The errors of one step's means, and the requests behind them.
pub struct Misses {
    pub ttft: f64,
    /// The same for single requests, on average.
    pub each_ttft: f64,
    pub tpot: Option<f64>,
    pub weight: f64,
    /// The mean TPOT that the model gave.
    pub own_tpot_ms: Option<f64>,
}

impl Misses {
    pub fn new([ttft_ms, own_ttft_ms]: [f64; 2], tpot: Option<[f64; 2]>, weight: f64) -> Self {
        let tpot =
            tpot.filter(|[measured, _]| *measured > 0.0).map(|[measured, own]| (own / measured - 1.0).abs());
        Self {
            ttft: (own_ttft_ms - ttft_ms).abs() / ttft_ms.max(SHORT_TTFT_MS),
            each_ttft: 0.0,
            tpot,
            weight,
            own_tpot_ms: None,
        }
    }
}

/// Each whole request, with the record that the model gives it. With `keeps_workers`, each goes where it went, and
/// not where the router would send it.
pub fn replayed<'a>(
    server: &Server,
    observed: &'a Stretch,
    keeps_workers: bool,
) -> Option<(Vec<(&'a Request<'a>, Record)>, Peaks)> {
    // A user of a closed loop keeps its place in the queue however fast the server is, and so does its session here.
    let mut chains: BTreeMap<usize, Vec<&Request>> = BTreeMap::new();
    for (place, record) in observed.requests.iter().enumerate().filter(|(_, record)| !record.is_failed()) {
        chains
            .entry(if observed.is_closed_loop { record.user as usize } else { place })
            .or_default()
            .push(record);
    }
    let mut chains: Vec<Vec<&Request>> = chains.into_values().collect();
    chains.sort_by_key(|chain| chain[0].start_us);
    let sessions = chains.iter().map(|chain| session(chain, keeps_workers, server));
    let mut pairs: Vec<(&Request, Record)> = Vec::new();
    let mut compare = |Served { record: own, .. }| {
        let measured = chains[own.index as usize][own.turn as usize];
        let is_whole = measured.is_ok()
            && observed.whole.start <= measured.start_us
            && measured.end_us < observed.whole.end;
        pairs.extend(is_whole.then_some((measured, own)));
        Ok(())
    };
    let as_asked = [1.0; LENGTH_FACTORS];
    let server = Server { length_factors: as_asked, grammar_length_factors: as_asked, ..*server };
    let traffic = Traffic { extras: observed.extras, ..Traffic::open(sessions) };
    let played = play(&server, traffic, Detail::FirstAndLast, &mut compare).ok()?;
    Some((pairs, played.peaks))
}

pub fn replay(server: &Server, observed: &Stretch, keeps_workers: bool) -> Option<Misses> {
    let (pairs, _) = replayed(server, observed, keeps_workers)?;
    let means = |of: fn(&Record) -> Option<f64>| {
        let both = || pairs.iter().filter_map(|(measured, own)| of(measured).zip(of(own)));
        Some([mean(both().map(|pair| pair.0))?, mean(both().map(|pair| pair.1))?])
    };
    let wait = |record: &Record| Some(to_ms(record.chunks_us.first()?.saturating_sub(record.start_us)));
    let (ttft, apart) = (
        means(wait)?,
        mean(pairs.iter().filter_map(|(measured, own)| Some((wait(measured)? - wait(own)?).abs())))?,
    );
    Some(Misses {
        each_ttft: apart / ttft[0].max(SHORT_TTFT_MS),
        own_tpot_ms: means(Record::tpot).map(|[_, own]| own / 1e3),
        ..Misses::new(ttft, means(Record::tpot), (pairs.len() as f64).sqrt())
    })
}

fn session(chain: &[&Request], keeps_workers: bool, server: &Server) -> Session {
    let at = chain[0].start_us;
    let call = |(turn, record): (usize, &&Request)| {
        // A sub-agent runs beside its user's other requests, and keeps its own time.
        let before = turn.checked_sub(1).filter(|before| chain[*before].end_us <= record.start_us);
        // A count far past the limit is wrong, and could take minutes to play.
        let output =
            record.output_tokens.filter(|tokens| record.is_ok() && tokens / 4 <= record.asked_output_tokens);
        Call {
            class: record.class.clone(),
            shared_tokens: record.shared_tokens,
            prefix: record.path[..1].iter().copied().filter(|prefix| prefix.tokens > 0).collect(),
            history: record.path.last().map(|own| own.strand),
            known_hit: (!record.is_traced).then(|| record.hit(server.front().cache.reuse) as u32),
            known_steps: output
                .filter(|_| server.decode.tokens_per_chunk == 1)
                .map(|_| record.chunks_us.len() as u32),
            after: before.map(|before| before as u32).into_iter().collect(),
            pause: record.start_us.saturating_sub(before.map_or(at, |before| chain[before].end_us)),
            hang_up_after: (!record.is_ok()).then(|| record.end_us.saturating_sub(record.start_us)),
            workers: keeps_workers.then_some([record.prefill_worker, record.worker]),
            ..Call::new(record.prompt_tokens() as u32, output.unwrap_or(record.asked_output_tokens))
        }
    };
    Session { at, calls: chain.iter().enumerate().map(call).collect() }
}

/// `failed` is the share of the requests that did.
pub fn agreement(steps: &[Misses], unexplained: Option<f64>, failed: f64) -> Agreement {
    let weighted = |of: fn(&Misses) -> Option<f64>| {
        let known = || steps.iter().filter_map(|step| Some((of(step)?, step.weight)));
        Some(rounded(
            mean(known().map(|(error, weight)| error * weight))? / mean(known().map(|(_, weight)| weight))?,
        ))
    };
    let (ttft_error, tpot_error) = (weighted(|step| Some(step.ttft)), weighted(|step| step.tpot));
    let doubts = [
        (Some(failed), MOST_FAILED, "", " of the requests failed"),
        (tpot_error, MOST_TPOT_ERROR, "it misses the mean TPOT by ", ""),
        (ttft_error, MOST_TTFT_ERROR, "it misses the mean TTFT by ", ""),
        (unexplained, MOST_UNEXPLAINED, "its costs leave ", " of the streams' time unexplained"),
    ];
    let doubt = doubts.into_iter().find_map(|(share, most, before, after)| {
        share.filter(|share| *share > most).map(|share| format!("{before}{:.0}%{after}", share * 100.0))
    });
    let doubt = doubt.or_else(|| steps.is_empty().then(|| "no request ran to its end".to_owned()));
    Agreement {
        explains_run: doubt.is_none(),
        ttft_error,
        tpot_error,
        unexplained: unexplained.map(rounded),
        doubt,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::model::server::{Drafts, Pool};
    use crate::data::costs::Costs;

    #[test]
    fn the_luck_of_measured_drafts_is_no_error_of_the_model() {
        let drafts = Some(Drafts { mean: 2.0, variance: 1.0, error: 0.0 });
        let server = Pool { drafts, ..Pool::new(Costs::of_one_user(0.0, 0.0, 10.0)) }.into();
        let tokens = 13;
        let lucky = Record::streamed_at(0, [10, 20, 30, 40]);
        let records = [Record { output_tokens: Some(tokens), asked_output_tokens: tokens, ..lucky }];
        let misses = replay(&server, &Stretch::as_one_worker(&records), false).unwrap();
        assert!(misses.tpot.unwrap() < 0.01, "{:?}", misses.tpot);
    }
}

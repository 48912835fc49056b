//! Holds the server's metrics against the load that was sent, and against themselves.

use super::disagreement::{Disagreement, Subject};
use super::sent::Sent;
use crate::analysis::stats::server::{ServerFigure, ServerSummary};
use crate::data::timeline::ServerSample;

/// A page for one of two servers shows about half. One for all of them lacks at most a request that has just ended.
const LEAST_SHARE_SHOWN: f64 = 0.75;
/// Above this, a counter's ratio is no longer that of our requests.
const MOST_OVER_OURS: f64 = 1.25;
/// With fewer, a gauge may just lag behind the load.
const FEWEST_READINGS: usize = 4;
/// With fewer on average, every reading may fall between two streams.
const FEWEST_STREAMS: f64 = 1.5;
/// A server may grow the two halves of a share a moment apart.
const MOST_OF_A_SHARE: f64 = 1.01;

/// What was sent, as far as the server's page should show it.
pub struct Load<'a> {
    pub sent: &'a Sent,
    pub peak_in_flight: u64,
    pub mean_streams: f64,
    /// The other shards' requests are on the page too.
    pub is_partial: bool,
}

pub type Doubt = (Disagreement, &'static [ServerFigure]);

fn doubt(seen: String, figures: &'static [ServerFigure]) -> Doubt {
    (Disagreement::of_step(Subject::ServerMetrics, seen), figures)
}

pub fn doubts(server: &ServerSummary, samples: &[ServerSample], load: &Load) -> Vec<Doubt> {
    use ServerFigure::*;
    if server.counters_fell {
        let seen = "the counters on the metrics page fell, so several servers answer it in turn, or the server restarted";
        return vec![doubt(seen.into(), &[Requests, KvUse, Hits, Preemptions, Speculation])];
    }
    let held: Vec<f64> =
        samples.iter().filter_map(|sample| Some(sample.running? + sample.queued.unwrap_or(0.0))).collect();
    let beyond_all = |name: &str, share: Option<f64>, figures| {
        let percent = 100.0 * share.filter(|share| *share > MOST_OF_A_SHARE)?;
        Some(doubt(format!("the metrics page gives {name} of {percent:.0}%"), figures))
    };
    let acceptance = server.speculation.and_then(|speculation| speculation.acceptance_rate);
    // Counters decide where there are any. At a rate, streams may pile up in a slow frontend behind an idle engine.
    let counted = server.prompt_tokens.zip(load.sent.prompt_tokens());
    let part = counted
        .map_or_else(|| lacks_requests(&held, load), |(theirs, (ours, _))| lacks_prompts(theirs, ours, load));
    let has_all_prompts = counted.is_some() && part.is_none();
    let doubts = [
        part.map(|seen| {
            // What it does show of preemptions has happened.
            let figures: &[_] = if server.preemptions > Some(0.0) {
                &[Requests, Hits]
            } else {
                &[Requests, Hits, Preemptions]
            };
            doubt(format!("{seen}, so it shows only some of the servers, or lags"), figures)
        }),
        lacks_requests(&held, load).filter(|_| has_all_prompts && load.sent.is_closed_loop).map(|seen| {
            doubt(
                format!("{seen}, so its gauges show only some ranks, or the frontend lags its engine"),
                &[Requests],
            )
        }),
        repeats_requests(server, &held, load).map(|seen| doubt(seen, &[Requests])),
        beyond_all("a cache hit rate", server.prefix_hit_rate, &[Hits]),
        beyond_all("a use of the KV cache", server.kv_use.map(|used| used.max), &[KvUse]),
        beyond_all("an acceptance of drafts", acceptance, &[Speculation]),
    ];
    doubts.into_iter().flatten().collect()
}

/// Its hit rate is then the server's, and not the step's.
pub fn counts_other_prompts(server: &ServerSummary, load: &Load) -> Option<Doubt> {
    let (theirs, (ours, most)) =
        (server.prefix_hit_rate.and(server.prompt_tokens)?, load.sent.prompt_tokens()?);
    (theirs > MOST_OVER_OURS * most && !load.is_partial).then(|| {
        let seen = format!(
            "the metrics page counted {theirs:.0} prompt tokens where the replies have {ours:.0}, so its hit rate \
             covers others' requests, or counts ours more than once"
        );
        doubt(seen, &[ServerFigure::Hits])
    })
}

fn lacks_prompts(theirs: f64, ours: f64, load: &Load) -> Option<String> {
    (theirs < LEAST_SHARE_SHOWN * (ours - load.sent.counted.max()?)).then(|| {
        format!("the metrics page counted {theirs:.0} of the {ours:.0} prompt tokens that were answered")
    })
}

fn lacks_requests(held: &[f64], load: &Load) -> Option<String> {
    let (most, streams) = (held.iter().copied().reduce(f64::max)?, load.mean_streams);
    (held.len() >= FEWEST_READINGS && streams >= FEWEST_STREAMS && most < LEAST_SHARE_SHOWN * streams).then(
        || {
            format!(
                "the metrics page counted at most {most:.0} of the {streams:.1} requests that were streaming"
            )
        },
    )
}

/// A surplus of any other shape is `other-traffic`.
fn repeats_requests(server: &ServerSummary, held: &[f64], load: &Load) -> Option<String> {
    let (sent, ours) = (load.sent, load.peak_in_flight as f64);
    let has_only_our_prompts = server.prompt_tokens? <= MOST_OVER_OURS * sent.prompt_tokens()?.0;
    let times = held.iter().copied().reduce(f64::max)? / ours;
    let is_repeated = ours >= 2.0
        && times >= 2.0
        && times.fract() == 0.0
        && held.iter().all(|held| held % times == 0.0)
        && held.iter().filter(|held| **held > ours).count() >= FEWEST_READINGS.max(held.len() / 2);
    (is_repeated && has_only_our_prompts && sent.uncounted == 0 && sent.most_choices == 1 && !load.is_partial)
        .then(|| format!("the metrics page counts each of {ours} requests {times} times"))
}

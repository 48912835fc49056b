//! Weighs the traffic against the server: a cause is named for the slowness that the model loses without it.

use itertools::Itertools;

use super::changes::{Limit, ServerChange};
use super::replay::{Load, Scale};
use super::shift::{Aspect, Shift};
use super::source::{Tally, WorkerState};
use super::stretch::Latency;
use super::wording::{Prevention, Words};
use crate::analysis::findings::effects::{NOTABLE, SLIGHT};
use crate::analysis::model::{Pool, TimedCosts};
use crate::data::deployment::MOST_WORKERS;
use crate::data::observed::{Incident, Mean, Period};

use super::case::{Calm, Case};
use super::wording::Reason;

/// The causes must give back this share of the slowness together, and each must account for the second.
const EXPLAINED: f64 = 0.5;
const WORTH_NAMING: f64 = 0.2;

impl Case<'_> {
    /// The changes that the stretch shows, and the limit that it met if the calm may have had that too.
    fn server_changes(
        &self,
        calm: &Calm,
        slow: &std::ops::Range<usize>,
        samples: &[WorkerState],
    ) -> (Vec<ServerChange>, Option<Limit>) {
        let (now, interval) = (self.serving(slow.clone()), self.windows.played(slow));
        let mut changes = Vec::from_iter(ServerChange::in_speed(&calm.samples, samples, &calm.costs, now));
        if now < calm.named {
            let middle = slow.start.midpoint(slow.end);
            let [before, during] = [slow.start.saturating_sub(self.windows.lead(slow) + 1), middle]
                .map(|place| self.server.serving(&self.windows.interval(&(place..place + 1))));
            let lost = before.into_iter().filter(|worker| !during.contains(worker)).collect();
            changes.push(ServerChange::FewerWorkers { before: calm.named, now, lost });
        }
        // A router also sends less to a worker that is slow or gone.
        if changes.is_empty() {
            changes.extend(ServerChange::in_balance(&calm.samples, samples, now));
        }
        let limit = Limit::met_in(samples, &calm.costs).or_else(|| Limit::met_in(&calm.samples, &calm.costs));
        let before = calm.loads.iter().find_map(|load| self.metrics?.cache_tokens(&load.interval));
        let change =
            match (before.zip(self.metrics.and_then(|metrics| metrics.cache_tokens(&interval))), limit) {
                (Some((before, now)), _) if before >= SLIGHT * now => {
                    let limit = limit.map(|_| now);
                    Some(ServerChange::SmallerCache { sizes: Some([before, now]), limit })
                }
                (Some(_), Some(Limit::Tokens(_))) => None,
                _ => limit.and_then(|limit| limit.as_change(&calm.samples)),
            };
        let is_taken =
            change.as_ref().is_some_and(|own| !matches!(own, ServerChange::SmallerCache { limit: None, .. }));
        changes.extend(change);
        (changes, limit.filter(|_| !is_taken))
    }

    /// Gives the causes, and the calm's server with the stretch's samples that it was also learnt from.
    pub fn weigh(
        &self,
        calm: &Calm,
        slow: &std::ops::Range<usize>,
        words: &Words,
        incident: &mut Incident,
    ) -> (Vec<Reason>, Option<(Pool, Vec<WorkerState>)>) {
        let rise =
            Latency::of(&self.windows.tally(&self.stretches.calm)).map(|calm| self.windows.rise(slow, calm));
        let (whole_load, slow) =
            (self.load(&self.windows.played(slow), self.windows.lead(slow)), &rise.unwrap_or(slow.clone()));
        let load = self.load(&self.windows.played(slow), self.windows.lead(slow));
        let samples = self
            .server
            .samples(&load.interval)
            .into_iter()
            .map(|sample| sample.on_one_of(calm.hidden))
            .collect_vec();
        let (changes, limit) = self.server_changes(calm, slow, &samples);
        // Where the server stayed as it was, the stretch shows the costs of batches that the calm never had.
        let more = if changes.is_empty() { samples } else { Vec::new() };
        let costs = TimedCosts::new(&calm.timings_with(&more));
        let pool = calm.pool(costs.as_ref().unwrap_or(&calm.costs), limit);
        let tallies = [
            calm.loads.iter().map(|load| self.traffic.tally(&load.interval)).sum(),
            self.traffic.tally(&load.interval),
            calm.loads.iter().map(|load| load.tally_on(pool)).sum(),
        ];
        let [Some(seen_calm), Some(seen_slow), Some(modelled_calm)] =
            tallies.map(|tally| Latency::of(&tally))
        else {
            return (vec![Words::no_calm()], None);
        };
        let scale = Scale { calm: seen_calm, slow: seen_slow, modelled_calm };
        // At the edge of a limit, a queue hangs on less than the model knows of the server's speed.
        let is_on_edge = changes.is_empty() && limit.is_some() && scale.share_of(&load, pool) < EXPLAINED;
        let (learnt, pool) = (pool, Pool { slowdown: if is_on_edge { SLIGHT } else { 1.0 }, ..pool });

        // Hits that went with a part of the cache are the server's doing.
        let hits = Shift::of_all(Aspect::Hits, &calm.loads, &load);
        let loses_hits = |change: &ServerChange| {
            matches!(change, ServerChange::SmallerCache { .. }) && hits.factor() >= SLIGHT
        };
        let as_sent = if changes.iter().any(loses_hits) { hits.undone(&load) } else { load.clone() };
        let share_with = |left_out: Option<usize>| {
            let (mut pool, own) =
                (pool, changes.iter().enumerate().filter(|(place, _)| Some(*place) != left_out));
            own.clone().for_each(|(_, change)| change.apply(&mut pool));
            scale.share_of(if own.map(|own| own.1).any(loses_hits) { &load } else { &as_sent }, pool)
        };
        let (whole, unchanged) = (share_with(None), scale.latency(&as_sent, pool));
        // What is reported is of the whole stretch.
        let whole_load = if changes.iter().any(loses_hits) { hits.undone(&whole_load) } else { whole_load };
        let on_calm_server = scale.latency(&whole_load, pool);
        self.draw_model(calm.loads.iter().chain([&whole_load]), pool, &scale, incident);
        let [ttft_ms, tpot_ms] = on_calm_server.0.map(|mean| Some(Mean { mean }));
        incident.slow_on_calm_server = incident.slow.clone().map(|slow| Period {
            ttft_ms,
            tpot_ms,
            ttft_p90_ms: None,
            failed: 0,
            ..slow
        });

        let mut reasons = Vec::new();
        for (place, change) in changes.iter().enumerate() {
            let share = whole - share_with(Some(place));
            reasons.extend(
                (share >= WORTH_NAMING)
                    .then(|| words.of_server(change, &hits, on_calm_server, share, self.counts_hits())),
            );
        }
        let by_traffic = scale.share(unchanged);
        // A change of the server makes the usual swings of the traffic count for more.
        let least = if reasons.is_empty() { WORTH_NAMING } else { EXPLAINED };
        if let Some((shift, without)) = Shift::weightiest(&calm.loads, &as_sent, pool, &scale) {
            let share = by_traffic - scale.share(without);
            let (without, prevention) =
                (scale.latency(&shift.undone(&whole_load), pool), || prevention(&whole_load, pool, &scale));
            reasons.extend((share >= least).then(|| words.of_traffic(&shift, without, share, prevention())));
        }
        if whole < EXPLAINED || reasons.is_empty() {
            reasons = vec![words.unexplained(&scale, whole, self.counts_hits())];
        }
        (reasons, Some((learnt, more)))
    }

    fn draw_model<'a>(
        &self,
        loads: impl Iterator<Item = &'a Load>,
        pool: Pool,
        scale: &Scale,
        incident: &mut Incident,
    ) {
        let mut tallies = vec![Tally::default(); self.windows.tallies.len()];
        for load in loads {
            load.play(pool, &mut |at, own| {
                let sum = &mut tallies[self.windows.place(at)];
                *sum = [*sum, own].into_iter().sum();
            });
        }
        for (window, tally) in incident.steps[0].windows.iter_mut().zip(&tallies) {
            let modelled = Latency::of(tally).map(|own| scale.corrected(own).0);
            [window.modelled_ttft_ms, window.modelled_tpot_ms] = [0, 1].map(|figure| Some(modelled?[figure]));
        }
    }
}

/// The least change that keeps the load from being slow: a higher limit, or else more workers.
fn prevention(load: &Load, pool: Pool, scale: &Scale) -> Option<Prevention> {
    const LIMITS: [u32; 2] = [2, 4];
    /// Where requests have grown, no fleet gives them the calm's latency. This one stands for what can be had.
    const AMPLE: usize = 16;
    let best = scale.latency(load, Pool { workers: (pool.workers * AMPLE).min(MOST_WORKERS), ..pool });
    let goal = Latency([0, 1].map(|figure| best.0[figure].max(scale.calm.0[figure])));
    let raised = LIMITS
        .into_iter()
        .filter_map(|factor| Some(Pool { max_running: Some(pool.max_running? * factor), ..pool }));
    let counts =
        std::iter::successors(Some(pool.workers), |count| Some((*count as f64 * NOTABLE).ceil() as usize));
    let larger = counts.skip(1).take_while(|count| *count <= (pool.workers * AMPLE).min(MOST_WORKERS));
    let mut tried = raised
        .chain(larger.map(|workers| Pool { workers, ..pool }))
        .map(|own| (own, scale.latency(load, own)));
    let (changed, latency) = tried.find(|(_, latency)| latency.worst(goal) < 1.0)?;
    (scale.share_of(load, pool) - scale.share(latency) >= WORTH_NAMING).then_some(Prevention {
        before: pool,
        after: changed,
        latency,
    })
}

//! Puts the answer and its figures together.

use itertools::Itertools;

use super::case::{Calm, Case};
use super::changes::Limit;
use super::models::keep_one_deployment;
use super::replay::Load;
use super::shift::Sums;
use super::source::{Source, Tally, WorkerState};
use super::stretch::{Latency, Stretches, Windows, with_surroundings};
use super::wording::Words;
use crate::analysis::model::{Misses, Pool, agreement, from_timings};
use crate::analysis::stats::quantile;
use crate::data::deployment::Deployment;
use crate::data::exit::{Failure, Result};
use crate::data::observed::{
    Incident, Interval, Log, Mean, Metrics, ObservedServer, Period, Window, in_words,
};
use crate::data::server_notes::Software;

/// So many other slow stretches are listed.
const MOST_OTHERS: usize = 3;

pub struct Explained {
    pub incident: Incident,
    /// Absent where there was too little calm to learn from.
    pub server: Option<ObservedServer>,
}

/// `asked` is where the slow stretch is looked for, and `models` are those of the deployment.
pub fn explain(
    mut log: Option<Log>,
    metrics: Option<Metrics>,
    asked: Option<Interval>,
    models: &[String],
) -> Result<Explained> {
    let mut model = metrics.as_ref().and_then(|metrics| metrics.model.clone());
    let spans = [log.as_ref().map(Source::span), metrics.as_ref().map(Source::span)];
    let whole = spans.iter().flatten().cloned().reduce(|a, b| common(&a, &b)).filter(|both| !both.is_empty()).ok_or_else(|| {
        let [of_log, of_metrics] = spans.clone().map(|span| in_words(&span.unwrap_or_default()));
        Failure::usage(format!("the log runs from {of_log} and the metrics from {of_metrics}; a time without a zone is read as UTC"))
    })?;
    let asked = asked
        .map_or(Some(whole.clone()), |asked| Some(common(&asked, &whole)).filter(|both| !both.is_empty()));
    let asked = asked.ok_or_else(|| {
        Failure::usage(format!("nothing lies between --from and --to: the source runs from {}; a time without a zone is read as UTC", in_words(&whole)))
    })?;
    let span = common(&with_surroundings(&asked), &whole);
    if let Some(log) = &mut log {
        model = keep_one_deployment(log, models, &span, &asked)?.or(model);
    }
    let sources = [log.as_ref().map(|log| log as &dyn Source), metrics.as_ref().map(|metrics| metrics as _)];
    let (traffic, of_server) =
        sources[0].or(sources[1]).zip(sources[1].or(sources[0])).ok_or(Failure::usage("name a source"))?;
    // Single requests say more of a worker than sums do, if the log knows each one's worker and hits.
    let is_whole = log
        .as_ref()
        .is_some_and(|log| log.counts_hits && log.serving(&span).len() >= of_server.serving(&span).len());
    let server = if is_whole { traffic } else { of_server };
    let windows = Windows::of(traffic, &span);
    let stretches = windows.stretches(&asked).ok_or_else(|| {
        let count = traffic.tally(&span).ttft_ms.1;
        Failure::cannot_measure(format!(
            "{count:.0} streamed requests from {} are too few to tell slow from calm",
            in_words(&span)
        ))
    })?;
    let case = Case { log: log.as_ref(), metrics: metrics.as_ref(), traffic, server, windows, stretches };
    Ok(case.explain(&asked, model))
}

fn common(one: &Interval, other: &Interval) -> Interval {
    one.start.max(other.start)..one.end.min(other.end)
}

impl Case<'_> {
    fn period(&self, tally: &Tally, interval: &Interval) -> Period {
        let [from_s, to_s] =
            [interval.start, interval.end].map(|at| (at - self.windows.span.start) as f64 / 1e6);
        let [ttft_ms, tpot_ms] = [tally.ttft_ms, tally.tpot_ms].map(|own| Some(Mean { mean: own.get()? }));
        let [input_tokens, output_tokens, cache_hit_rate] =
            [tally.input_tokens, tally.output_tokens, tally.hit_rate].map(|own| own.get());
        let (sent_per_s, failed) = (tally.rate(), tally.failed as u64);
        Period {
            from_s,
            to_s,
            sent_per_s,
            failed,
            input_tokens,
            output_tokens,
            cache_hit_rate,
            ttft_ms,
            tpot_ms,
            ttft_p90_ms: None,
        }
    }

    /// The percentile is that of the longest run.
    fn summary(&self, runs: &[std::ops::Range<usize>]) -> Period {
        let outer = runs.first().map_or(0, |run| run.start)..runs.last().map_or(0, |run| run.end);
        let longest = runs.iter().max_by_key(|run| run.len());
        let ttft_p90_ms = longest.and_then(|run| self.traffic.ttft_p90_ms(&self.windows.interval(run)));
        Period { ttft_p90_ms, ..self.period(&self.windows.tally(runs), &self.windows.interval(&outer)) }
    }

    fn explain(&self, asked: &Interval, model: Option<String>) -> Explained {
        let Stretches { slow, calm, also_slow, .. } = &self.stretches;
        let window = |(place, tally): (usize, &Tally)| Window {
            figures: self.period(tally, &self.windows.interval(&(place..place + 1))),
            is_slow: slow.as_ref().is_some_and(|slow| slow.contains(&place)),
            ..Window::default()
        };
        let mut incident = Incident {
            observed: true,
            model,
            origin_unix_us: self.windows.span.start,
            calm: self.summary(calm),
            slow: slow.clone().map(|slow| self.summary(&[slow])),
            ..Incident::default()
        };
        incident.steps[0].windows = self.windows.tallies.iter().enumerate().map(window).collect();
        let others =
            also_slow.iter().k_largest_by_key(MOST_OTHERS, |run| run.len()).sorted_by_key(|run| run.start);
        incident.notes.extend(others.map(|run| {
            format!(
                "It was also slow from {}; --from and --to explain that.",
                in_words(&self.windows.interval(run))
            )
        }));
        let words = Words {
            log: self.log,
            server: self.server,
            software: self.software(),
            has_metrics: self.metrics.is_some(),
        };
        let calm = self.calm();
        let (reasons, server) = match (&calm, slow) {
            (Some(calm), Some(slow)) => self.weigh(calm, slow, &words, &mut incident),
            (None, Some(_)) => (vec![Words::no_calm()], None),
            (_, None) => (Vec::new(), None),
        };
        let server = calm.map(|calm| self.observed_server(&calm, server, &incident));
        incident.server_model = server.as_ref().and_then(from_timings).map(|model| model.figures);
        Words::answer(&mut incident, asked, reasons);
        Explained { incident, server }
    }

    fn software(&self) -> Option<Software> {
        Software::from_owner(self.metrics?.software)
    }

    fn observed_server(
        &self,
        calm: &Calm,
        learnt: Option<(Pool, Vec<WorkerState>)>,
        incident: &Incident,
    ) -> ObservedServer {
        let (pool, more) = learnt.unwrap_or_else(|| {
            (calm.pool(&calm.costs, Limit::met_in(&calm.samples, &calm.costs)), Vec::new())
        });
        let misses = calm.loads.iter().filter_map(|load| {
            let [seen, own] =
                [Latency::of(&self.traffic.tally(&load.interval))?, Latency::of(&load.tally_on(pool))?];
            Some(Misses::new([seen.0[0], own.0[0]], Some([seen.0[1], own.0[1]]), load.arrivals.len() as f64))
        });
        let stated = calm
            .loads
            .iter()
            .find_map(|load| self.metrics?.cache_tokens(&load.interval))
            .map(|tokens| tokens as u64);
        let prompts = calm.loads.iter().flat_map(Load::within).map(|arrival| arrival.input_tokens);
        ObservedServer {
            model: incident.model.clone(),
            software: self.software(),
            deployment: Deployment {
                workers: Some(pool.workers),
                max_running: pool.max_running,
                kv_tokens: stated.or(pool.cache.tokens),
                ..Deployment::default()
            },
            counts_hits: self.counts_hits(),
            mean_tokens: Sums::of(&calm.loads, |_| true).means(),
            longest_prompt: quantile(prompts, 1.0).unwrap_or(0.0),
            fit: agreement(&misses.collect_vec(), None, 0.0),
            timings: calm.timings_with(&more),
        }
    }
}

//! Metrics as a source. They have only sums, so their traffic is drawn at random around its means.

use itertools::Itertools;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::source::{Arrival, Ratio, Source, Tally, WorkerState};
use crate::analysis::stats::{mean, median};
use crate::data::observed::{Interval, Metrics, Moment, Signal, Signal::*, Timing, Track, seconds_in};

/// A reading stands for so many scrapes. After that, its worker is gone or was not reached.
const FRESH_SCRAPES: i64 = 3;
/// An interval is cut into at most so many parts.
const MOST_PARTS: i64 = 300;
/// A mean's likely error, and what chance adds to that of one request.
const ERROR: f64 = 0.04;
const ERROR_OF_ONE: f64 = 0.3;
/// Lengths lie evenly within this share of their mean, as in common traffic.
const LENGTH_SPREAD: f64 = 0.8;

impl Track {
    /// The counters of prompts, their tokens and the cached ones. SGLang counts them only at a request's end.
    fn prompt_signals(&self) -> [Signal; 3] {
        if self.has(PromptTokens) {
            [FirstTokens, PromptTokens, CachedTokens]
        } else {
            [Ended, EndedPromptTokens, EndedCachedTokens]
        }
    }

    fn tally(&self, interval: &Interval) -> Tally {
        let (rise, [prompts, tokens, cached]) = (|signal| self.rise(signal, interval), self.prompt_signals());
        // With drafts, vLLM's gaps are those between steps.
        let later_tokens =
            if self.has(StreamedTokens) { rise(StreamedTokens) - rise(FirstTokens) } else { rise(Gaps) };
        Tally {
            sent: rise(FirstTokens),
            input_tokens: Ratio(rise(tokens), rise(prompts)),
            output_tokens: Ratio(rise(EndedOutputTokens), rise(Ended)),
            hit_rate: Ratio(rise(cached).min(rise(tokens)), rise(tokens)),
            ttft_ms: Ratio(1e3 * rise(FirstTokenSeconds), rise(FirstTokens)),
            tpot_ms: Ratio(1e3 * rise(GapSeconds), later_tokens.max(0.0)),
            ..Tally::default()
        }
    }
}

impl Metrics {
    fn parts(&self, interval: &Interval, scrapes: i64) -> impl Iterator<Item = Interval> + use<> {
        let (start, length) = (interval.start, interval.end - interval.start);
        let count = (length / (scrapes * self.scrape_us).max(1)).clamp(1, MOST_PARTS);
        (0..count).map(move |part| start + length * part / count..start + length * (part + 1) / count)
    }

    fn level(&self, track: &Track, signal: Signal, at: Moment) -> Option<f64> {
        let level = |signal| track.level(signal, at, FRESH_SCRAPES * self.scrape_us);
        level(signal).or_else(|| {
            Some((level(InFlight)? - level(Queued).unwrap_or(0.0)).max(0.0)).filter(|_| signal == Running)
        })
    }

    /// The part in which `counter` counts those who arrive in `part`: it first counts all who are before them.
    fn when_counted(&self, track: &Track, counter: Signal, part: &Interval) -> Interval {
        let ahead = if counter == Ended { &[Queued, Running][..] } else { &[Queued] };
        let ahead: f64 = ahead.iter().filter_map(|signal| self.level(track, *signal, part.start)).sum();
        let mut starts = (0..MOST_PARTS).map(|scrapes| part.start + scrapes * self.scrape_us);
        let from =
            starts.find(|from| track.rise(counter, &(part.start..*from)) >= ahead).unwrap_or(part.start);
        from..from + (part.end - part.start)
    }
}

impl Source for Metrics {
    fn span(&self) -> Interval {
        self.first_to_last().unwrap_or_default()
    }

    fn resolution_us(&self) -> i64 {
        2 * self.scrape_us
    }

    fn tally(&self, interval: &Interval) -> Tally {
        self.workers.iter().map(|track| track.tally(interval)).chain([Tally::over(interval)]).sum()
    }

    fn ttft_p90_ms(&self, interval: &Interval) -> Option<[Option<f64>; 2]> {
        let rise = |signal| self.workers.iter().map(|track| track.rise(signal, interval)).sum::<f64>();
        let bound = |signal: &Signal| if let FirstTokensWithin(bound) = signal { Some(*bound) } else { None };
        let bounds = self
            .workers
            .iter()
            .flat_map(|track| track.series.keys().filter_map(bound))
            .sorted()
            .dedup()
            .collect_vec();
        let needed = Some(0.9 * rise(FirstTokens)).filter(|needed| *needed > 0.0)?;
        let place = bounds.iter().position(|bound| rise(FirstTokensWithin(*bound)) >= needed)?;
        let ends = [bounds[..place].last().copied().unwrap_or(0), bounds[place]];
        Some(ends.map(|bound| (bound < u64::MAX).then(|| bound as f64 / 1e3)))
    }

    fn arrivals(&self, interval: &Interval) -> Vec<Arrival> {
        let (mut arrivals, mut rng, usual) = (Vec::new(), ChaCha8Rng::seed_from_u64(0), self.tally(interval));
        let mut owed = vec![0.0; self.workers.len()];
        for (part, (worker, track)) in self
            .parts(interval, 1)
            .flat_map(|part| self.workers.iter().enumerate().map(move |own| (part.clone(), own)))
        {
            let queued = |at| self.level(track, Queued, at).unwrap_or(0.0);
            owed[worker] += track.rise(FirstTokens, &part) + queued(part.end) - queued(part.start);
            let count = owed[worker].round().clamp(0.0, super::stretch::MOST_PLAYED);
            owed[worker] -= count;
            let [prompts, answers] = [track.prompt_signals()[0], Ended]
                .map(|counter| track.tally(&self.when_counted(track, counter, &part)));
            let mean =
                |own: &Tally, of: fn(&Tally) -> Ratio| of(own).get().or(of(&usual).get()).unwrap_or(0.0);
            // Each draw is followed by its mirror, which keeps the means.
            let mut spreads = [0.0; 2];
            for place in 0..count as usize {
                spreads = spreads.map(|last| {
                    if place % 2 == 1 { -last } else { rng.random_range(-LENGTH_SPREAD..LENGTH_SPREAD) }
                });
                let input_tokens = mean(&prompts, |own| own.input_tokens) * (1.0 + spreads[0]);
                arrivals.push(Arrival {
                    at: rng.random_range(part.start..=part.end),
                    input_tokens,
                    cached_tokens: input_tokens * mean(&prompts, |own| own.hit_rate),
                    output_tokens: mean(&answers, |own| own.output_tokens) * (1.0 + spreads[1]),
                    ..Arrival::default()
                });
            }
        }
        arrivals.sort_by_key(|arrival| arrival.at);
        arrivals
    }

    fn samples(&self, interval: &Interval) -> Vec<WorkerState> {
        let sample = |part: &Interval, worker: usize, track: &Track| {
            let own = track.tally(part);
            let prompts = track.tally(&self.when_counted(track, track.prompt_signals()[0], part));
            let prompts = if track.has(PromptTokens) { own } else { prompts };
            let (input, tpot_ms) = (prompts.input_tokens.get()?, own.tpot_ms.get()?);
            let prompt = Timing::prompt(input, input * prompts.hit_rate.get()?);
            let context = input + own.output_tokens.get().unwrap_or(0.0) / 2.0;
            // By Little's law, and each stream counts itself.
            let (ms, readings) = (1e3 * seconds_in(part), || self.parts(part, 1).map(|own| own.end));
            let batch = (own.tpot_ms.0 / ms).max(1.0);
            let timing = |took_ms: f64, steps: f64, own_prompt| Timing {
                ms: took_ms,
                error_ms: took_ms * ERROR.hypot(ERROR_OF_ONE / own.sent.max(1.0).sqrt()),
                steps,
                batch,
                kv_tokens: batch * context,
                others: prompt.map(|amount| amount * own.sent * took_ms / ms),
                own: own_prompt,
            };
            let level = |signal| readings().filter_map(move |at| self.level(track, signal, at));
            let running = level(Running).fold(0.0, f64::max);
            Some(WorkerState {
                worker,
                to_first_token: own.ttft_ms.get().map(|ttft_ms| timing(ttft_ms, 1.5, Some(prompt))),
                streaming: Some(timing(tpot_ms, 1.0, None)),
                running,
                held_tokens: running * context,
                queued: mean(level(Queued)),
                kv_use: mean(level(KvUse)),
            })
        };
        let of_worker =
            |(worker, track)| self.parts(interval, 2).filter_map(move |part| sample(&part, worker, track));
        self.workers.iter().enumerate().flat_map(of_worker).collect()
    }

    fn serving(&self, interval: &Interval) -> Vec<usize> {
        self.workers.iter().positions(|track| track.rise(FirstTokens, interval) >= 1.0).collect()
    }

    fn worker_name(&self, worker: usize) -> String {
        self.workers[worker].name.clone()
    }

    fn names_engines(&self) -> bool {
        self.software != "dynamo_frontend"
    }
}

impl Metrics {
    /// The smallest cache of a worker that served, as that states it.
    pub(super) fn cache_tokens(&self, interval: &Interval) -> Option<f64> {
        let smallest = |part: Interval| {
            let stated = |worker: usize| self.level(&self.workers[worker], KvTokens, part.end);
            self.serving(&part).into_iter().filter_map(stated).reduce(f64::min)
        };
        median(self.parts(interval, 2).filter_map(smallest))
    }
}

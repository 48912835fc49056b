//! A log as a source. What a worker did at any moment follows from the first tokens and ends of its requests.

use itertools::Itertools;

use super::source::{Arrival, Ratio, Source, Tally, WorkerState};
use crate::analysis::stats::quantile;
use crate::data::observed::{Grouping, Interval, Log, Logged, Moment, Timing};

/// A stream's time is known to this share. A first token's also depends on where in a step the request came.
const STREAM_ERROR: f64 = 0.06;
const FIRST_TOKEN_ERROR: f64 = 0.25;
/// A few rows with absurd dates must not stretch the windows, so the span is that of all but this share at each end,
/// and a margin.
const STRAY_SHARE: usize = 1000;
/// It tells a worker's speed only over so many tokens.
const FEWEST_TOKENS: u32 = 4;

impl Log {
    fn answered(&self, interval: &Interval) -> impl Iterator<Item = &Logged> + use<'_> {
        self.started_in(interval).iter().filter(|request| !self.labels_of(request).has_failed)
    }

    fn worker_of(&self, request: &Logged) -> usize {
        self.group_of(request, Grouping::Worker).map_or(0, |worker| usize::from(worker) + 1)
    }

    pub(super) fn add_to(&self, tally: &mut Tally, request: &Logged) {
        let (labels, input, output) =
            (self.labels_of(request), request.input_tokens.into(), request.output_tokens.into());
        tally.sent += 1.0;
        if labels.has_failed {
            return tally.failed += 1.0;
        }
        tally.input_tokens.add(Ratio(input, 1.0));
        tally.output_tokens.add(Ratio(output, 1.0));
        // Some servers leave out a count of zero.
        tally.hit_rate.add(Ratio(request.cached_tokens.into(), if self.counts_hits { input } else { 0.0 }));
        if labels.has_first_token {
            tally.add_answer(request.ttft_ms.into(), request.e2e_ms.into(), output);
        }
    }
}

impl Source for Log {
    fn span(&self) -> Interval {
        let start = |place: usize| self.requests.get(place).map_or(0, |request| request.start);
        let (last, strays) =
            (self.requests.len().saturating_sub(1), self.requests.len().div_ceil(STRAY_SHARE));
        let (from, to) = (start(strays.min(last / 2)), start(last - strays.min(last / 2)));
        let margin = (to - from) / 4;
        let near = self.started_in(&(from - margin..to + margin + 1));
        near.first().map_or(0, |first| first.start)..near.last().map_or(0, |last| last.start) + 1
    }

    fn resolution_us(&self) -> i64 {
        0
    }

    fn tally(&self, interval: &Interval) -> Tally {
        let mut tally = Tally::over(interval);
        self.started_in(interval).iter().for_each(|request| self.add_to(&mut tally, request));
        tally
    }

    fn ttft_p90_ms(&self, interval: &Interval) -> Option<[Option<f64>; 2]> {
        let timed = self.answered(interval).filter(|request| self.labels_of(request).has_first_token);
        Some([Some(quantile(timed.map(|request| f64::from(request.ttft_ms)), 0.9)?); 2])
    }

    fn arrivals(&self, interval: &Interval) -> Vec<Arrival> {
        let arrival = |request: &Logged| Arrival {
            at: request.start,
            input_tokens: request.input_tokens.into(),
            cached_tokens: request.cached_tokens.into(),
            output_tokens: request.output_tokens.into(),
            groups: self.labels_of(request).groups,
        };
        self.answered(interval).map(arrival).collect()
    }

    fn samples(&self, interval: &Interval) -> Vec<WorkerState> {
        let longest =
            quantile(self.answered(interval).map(|request| (request.end() - request.start) as f64), 0.99);
        let margin = (longest.unwrap_or(0.0) as Moment).min(interval.end - interval.start);
        let around = self.answered(&(interval.start - margin..interval.end + margin));
        let mut samples = Vec::new();
        for (worker, requests) in
            around.into_group_map_by(|request| self.worker_of(request)).into_iter().sorted_by_key(|own| own.0)
        {
            let course = Course::of(&requests);
            let is_timed = |request: &&Logged| {
                interval.contains(&{ request.start }) && self.labels_of(request).has_first_token
            };
            samples.extend(
                requests
                    .into_iter()
                    .filter(is_timed)
                    .map(|request| WorkerState { worker, ..course.sample(request) }),
            );
        }
        samples
    }

    fn serving(&self, interval: &Interval) -> Vec<usize> {
        self.answered(interval).map(|request| self.worker_of(request)).unique().collect()
    }

    fn worker_name(&self, worker: usize) -> String {
        worker.checked_sub(1).map_or("the server", |worker| self.name(Grouping::Worker, worker as u16)).into()
    }

    fn names_engines(&self) -> bool {
        false
    }
}

/// A worker's state from one first token or end to the next.
#[derive(Clone, Copy, Default)]
struct State {
    from: Moment,
    /// The streams and their contexts, and the integrals of both until `from`.
    levels: [f64; 2],
    integrals: [f64; 2],
    /// All prompts so far, as in a timing.
    prompts: [f64; 3],
}

struct Course(Vec<State>);

fn prompt(request: &Logged) -> [f64; 3] {
    Timing::prompt(request.input_tokens.into(), request.cached_tokens.into())
}

impl State {
    fn at(mut self, at: Moment) -> Self {
        self.integrals = [0, 1].map(|of| self.integrals[of] + self.levels[of] * (at - self.from) as f64);
        Self { from: at, ..self }
    }
}

impl Course {
    fn of(requests: &[&Logged]) -> Self {
        let events = requests
            .iter()
            .flat_map(|request| [(request.first_token(), true, request), (request.end(), false, request)]);
        let states = events.sorted_by_key(|(at, begins, _)| (*at, *begins)).scan(
            State::default(),
            |state, (at, begins, request)| {
                let (sign, context) = (
                    if begins { 1.0 } else { -1.0 },
                    f64::from(request.input_tokens) + f64::from(request.output_tokens) / 2.0,
                );
                *state = state.at(at);
                state.levels = [state.levels[0] + sign, state.levels[1] + sign * context];
                state.prompts =
                    [0, 1, 2].map(|of| state.prompts[of] + f64::from(begins) * prompt(request)[of]);
                Some(*state)
            },
        );
        Self(states.collect())
    }

    fn at(&self, at: Moment) -> State {
        self.0[..self.0.partition_point(|state| state.from <= at)].last().copied().unwrap_or_default().at(at)
    }

    fn timing(&self, from: Moment, to: Moment, steps: f64, error: f64) -> Timing {
        let (before, after, ms) = (self.at(from), self.at(to), (to - from) as f64 / 1e3);
        let [batch, kv_tokens] =
            [0, 1].map(|of| (after.integrals[of] - before.integrals[of]) / (to - from).max(1) as f64);
        let others = [0, 1, 2].map(|of| after.prompts[of] - before.prompts[of]);
        Timing { ms, error_ms: error * ms, steps, batch, kv_tokens, others, own: None }
    }

    fn sample(&self, request: &Logged) -> WorkerState {
        let (first, own) = (request.first_token(), prompt(request));
        let waiting = self.timing(request.start, first, 1.0, FIRST_TOKEN_ERROR);
        let to_first_token = Timing {
            // The step under way is half done, on average.
            steps: 1.0 + waiting.batch.min(1.0) / 2.0,
            batch: waiting.batch + 1.0,
            others: [0, 1, 2].map(|of| (waiting.others[of] - own[of]).max(0.0)),
            own: Some(own),
            ..waiting
        };
        let streaming = (request.output_tokens >= FEWEST_TOKENS)
            .then(|| self.timing(first, request.end(), f64::from(request.output_tokens - 1), STREAM_ERROR));
        let [running, held_tokens] = self.at(first).levels;
        WorkerState {
            to_first_token: Some(to_first_token),
            streaming,
            running,
            held_tokens,
            ..WorkerState::default()
        }
    }
}

//! What a log and metrics can both tell.

use crate::data::observed::{Grouping, Interval, Moment, Timing, seconds_in};

pub trait Source {
    fn span(&self) -> Interval;
    /// The shortest time that it has figures of.
    fn resolution_us(&self) -> i64;
    fn tally(&self, interval: &Interval) -> Tally;
    fn ttft_p90_ms(&self, interval: &Interval) -> Option<[Option<f64>; 2]>;
    /// In the order of time.
    fn arrivals(&self, interval: &Interval) -> Vec<Arrival>;
    fn samples(&self, interval: &Interval) -> Vec<WorkerState>;
    /// The workers that took requests.
    fn serving(&self, interval: &Interval) -> Vec<usize>;
    fn worker_name(&self, worker: usize) -> String;
    /// Whether a worker that it names is one engine, and no router over several.
    fn names_engines(&self) -> bool;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Ratio(pub f64, pub f64);

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub seconds: f64,
    pub sent: f64,
    pub failed: f64,
    pub input_tokens: Ratio,
    pub output_tokens: Ratio,
    pub hit_rate: Ratio,
    pub ttft_ms: Ratio,
    /// Each token counts alike, as in servers' own metrics.
    pub tpot_ms: Ratio,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Arrival {
    pub at: Moment,
    pub input_tokens: f64,
    pub cached_tokens: f64,
    pub output_tokens: f64,
    pub groups: [Option<u16>; Grouping::ALL.len()],
}

/// One worker, at one request or over a few readings.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkerState {
    pub worker: usize,
    pub to_first_token: Option<Timing>,
    pub streaming: Option<Timing>,
    pub running: f64,
    /// The running requests' contexts, with a shared prefix counted for each.
    pub held_tokens: f64,
    /// Only metrics have these.
    pub queued: Option<f64>,
    pub kv_use: Option<f64>,
}

impl Ratio {
    pub fn add(&mut self, Self(part, whole): Self) {
        (self.0, self.1) = (self.0 + part, self.1 + whole);
    }

    pub fn get(self) -> Option<f64> {
        (self.1 > 0.0).then(|| self.0 / self.1)
    }
}

impl Tally {
    pub fn over(interval: &Interval) -> Self {
        Self { seconds: seconds_in(interval), ..Self::default() }
    }

    pub fn add_answer(&mut self, ttft_ms: f64, e2e_ms: f64, output_tokens: f64) {
        self.ttft_ms.add(Ratio(ttft_ms, 1.0));
        self.tpot_ms.add(if output_tokens > 1.0 {
            Ratio(e2e_ms - ttft_ms, output_tokens - 1.0)
        } else {
            Ratio::default()
        });
    }

    pub fn rate(&self) -> f64 {
        if self.seconds > 0.0 { self.sent / self.seconds } else { 0.0 }
    }
}

impl std::iter::Sum for Tally {
    fn sum<All: Iterator<Item = Self>>(all: All) -> Self {
        all.fold(Self::default(), |mut sum, own| {
            (sum.seconds, sum.sent, sum.failed) =
                (sum.seconds + own.seconds, sum.sent + own.sent, sum.failed + own.failed);
            sum.input_tokens.add(own.input_tokens);
            sum.output_tokens.add(own.output_tokens);
            sum.hit_rate.add(own.hit_rate);
            sum.ttft_ms.add(own.ttft_ms);
            sum.tpot_ms.add(own.tpot_ms);
            sum
        })
    }
}

impl WorkerState {
    pub fn on_one_of(self, workers: usize) -> Self {
        let [to_first_token, streaming] =
            [self.to_first_token, self.streaming].map(|own| Some(own?.on_one_of(workers)));
        let [running, held_tokens] = [self.running, self.held_tokens].map(|all| all / workers as f64);
        Self { to_first_token, streaming, running, held_tokens, ..self }
    }

    pub fn timings(&self) -> impl Iterator<Item = Timing> + use<> {
        self.to_first_token.into_iter().chain(self.streaming)
    }
}

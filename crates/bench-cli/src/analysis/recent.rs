//! The last seconds of a running step, requests in flight included. It serves the live view, and enters no report.

use std::collections::VecDeque;

use super::stats::statistic_of;
use crate::data::event::InFlight;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::record::Record;
use crate::data::slo::Slo;
use crate::data::units::{Micros, SECOND, to_seconds};

/// Long enough to hold several requests at one a second, and short enough to show a spike while it lasts.
pub const WINDOW: Micros = 10 * SECOND;
/// The newest samples of a latency that are kept. More would not move a p99 that is read off a screen.
const MOST_SAMPLES: usize = 8192;

#[derive(Clone, Copy, Default)]
struct Totals {
    at: Micros,
    ended: u64,
    failed: u64,
    /// With an estimate of those that the requests in flight have had.
    tokens: f64,
}

pub struct Recent {
    /// For each latency that is followed: when a sample was taken, and its value in microseconds.
    samples: Vec<(Metric, VecDeque<(Micros, f64)>)>,
    in_flight: Vec<InFlight>,
    streams: bool,
    pub ended: u64,
    pub failed: u64,
    tokens: u64,
    chunks: u64,
    /// From the window's start until now.
    history: VecDeque<Totals>,
}

impl Recent {
    pub fn new(slos: &[Slo], streams: bool, began: Micros) -> Self {
        let mut metrics = vec![Metric::Ttft, Metric::Tpot, Metric::E2e];
        // Gaps are as many as tokens, so they are followed only where an SLO asks.
        metrics.extend(slos.iter().any(|slo| slo.limit_ms(Metric::Itl).is_some()).then_some(Metric::Itl));
        Self {
            samples: metrics.into_iter().map(|metric| (metric, VecDeque::new())).collect(),
            in_flight: Vec::new(),
            streams,
            ended: 0,
            failed: 0,
            tokens: 0,
            chunks: 0,
            history: [Totals { at: began, ..Totals::default() }].into(),
        }
    }

    pub fn add(&mut self, record: &Record) {
        self.ended += 1;
        self.failed += u64::from(record.is_failed());
        self.tokens += u64::from(record.output_tokens.unwrap_or(0));
        self.chunks += record.chunks_us.len() as u64;
        for (metric, samples) in &mut self.samples {
            let at_end = |value: f64| (record.end_us, value);
            match metric {
                Metric::Ttft => {
                    samples.extend(record.ttft().map(|wait| (record.planned_us + wait, wait as f64)))
                }
                Metric::Tpot => samples.extend(record.tpot().map(at_end)),
                Metric::Itl => samples.extend(record.gaps().map(|gap| at_end(gap as f64))),
                _ => samples.extend(record.e2e().map(|time| at_end(time as f64))),
            }
            samples.drain(..samples.len().saturating_sub(MOST_SAMPLES));
        }
    }

    /// Moves the window's end to `now`.
    pub fn advance(&mut self, in_flight: Vec<InFlight>, now: Micros) {
        let under_way = in_flight.iter().map(|request| request.chunks).sum::<u64>() as f64;
        let tokens = (self.tokens as f64 + under_way * self.tokens_a_chunk()).max(self.latest().tokens);
        self.history.push_back(Totals { at: now, ended: self.ended, failed: self.failed, tokens });
        while self.history.get(1).is_some_and(|next| now.saturating_sub(next.at) >= WINDOW) {
            self.history.pop_front();
        }
        self.in_flight = in_flight;
    }

    fn latest(&self) -> Totals {
        self.history.back().copied().unwrap_or_default()
    }

    fn tokens_a_chunk(&self) -> f64 {
        if self.chunks > 0 && self.tokens > 0 { self.tokens as f64 / self.chunks as f64 } else { 1.0 }
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// How long each request without output has waited, in microseconds.
    pub fn waits(&self) -> impl Iterator<Item = f64> + Clone + '_ {
        let silent = self.in_flight.iter().filter(|request| request.output_us.is_none());
        silent.map(|request| self.latest().at.saturating_sub(request.planned_us) as f64)
    }

    /// In the unit of an SLO's limit: microseconds, a share, or a rate a second.
    pub fn value(&self, figure: Figure) -> Option<f64> {
        let (first, last) = (self.history.front()?, self.latest());
        let seconds = Some(to_seconds(last.at.saturating_sub(first.at))).filter(|seconds| *seconds > 0.0)?;
        let (ended, failed) = ((last.ended - first.ended) as f64, (last.failed - first.failed) as f64);
        match figure {
            Figure::Latency(metric, statistic) => self.latency(metric, statistic),
            Figure::Throughput => (last.tokens > 0.0).then(|| (last.tokens - first.tokens) / seconds),
            Figure::Requests => Some((ended - failed) / seconds),
            other => (other == Figure::Errors && ended > 0.0).then(|| failed / ended),
        }
    }

    /// A request that is still waiting counts once it has waited longer than the figure without it.
    fn latency(&self, metric: Metric, statistic: Statistic) -> Option<f64> {
        let (_, ended) = self.samples.iter().find(|(followed, _)| *followed == metric)?;
        let now = self.latest().at;
        let streaming = self.in_flight.iter().filter_map(|request| {
            let (first, last) = request.output_us.filter(|_| self.streams)?;
            let later_tokens = request.chunks.saturating_sub(1) as f64 * self.tokens_a_chunk();
            match metric {
                Metric::Ttft => Some((first, first.saturating_sub(request.planned_us) as f64)),
                Metric::Tpot if later_tokens > 0.0 => Some((last, (last - first) as f64 / later_tokens)),
                _ => None,
            }
        });
        let recent =
            ended.iter().copied().chain(streaming).filter(|(at, _)| now.saturating_sub(*at) <= WINDOW);
        let mut samples: Vec<f64> = recent.map(|(_, value)| value).collect();
        let of = |samples: &[f64]| statistic_of(samples.iter().copied(), statistic);
        let known = of(&samples).unwrap_or(0.0);
        let age = |request: &InFlight| now.saturating_sub(request.planned_us) as f64;
        match metric {
            Metric::Ttft if self.streams => samples.extend(self.waits().filter(|wait| *wait > known)),
            Metric::E2e => samples.extend(self.in_flight.iter().map(age).filter(|age| *age > known)),
            _ => {}
        }
        of(&samples)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TTFT: Figure = Figure::Latency(Metric::Ttft, Statistic::P50);

    fn waiting_since(seconds: u64) -> InFlight {
        InFlight { class: None, planned_us: seconds * SECOND, output_us: None, chunks: 0 }
    }

    #[test]
    fn a_backlog_shows_before_any_of_its_requests_has_ended() {
        let mut recent = Recent::new(&[], true, 0);
        recent.add(&Record::streamed_at(0, [50, 60]));
        recent.advance(Vec::new(), SECOND);
        assert_eq!(recent.value(TTFT), Some(50e3));
        recent.advance([1, 2, 3].map(waiting_since).into(), 30 * SECOND);
        assert_eq!(recent.value(TTFT), Some(28e6));
    }

    #[test]
    fn a_request_that_has_only_just_gone_out_lowers_nothing() {
        let mut recent = Recent::new(&[], true, 0);
        recent.add(&Record::streamed_at(0, [2000, 2010]));
        recent.advance(vec![waiting_since(3); 9], 3 * SECOND + 1);
        assert_eq!(recent.value(TTFT), Some(2e6));
    }

    #[test]
    fn long_answers_count_while_they_stream_and_old_seconds_drop_out() {
        let mut recent = Recent::new(&[], true, 0);
        let mut chunks = 1;
        for second in 1..=40 {
            chunks += if second <= 20 { 100 } else { 25 };
            let stream =
                InFlight { class: None, planned_us: 0, output_us: Some((1, second * SECOND + 1)), chunks };
            recent.advance(vec![stream], second * SECOND + 1);
        }
        assert_eq!(recent.value(Figure::Throughput), Some(25.0));
        assert_eq!(recent.value(Figure::Latency(Metric::Tpot, Statistic::P50)), Some(16e3));
        assert_eq!((recent.value(TTFT), recent.value(Figure::Errors)), (None, None));
    }
}

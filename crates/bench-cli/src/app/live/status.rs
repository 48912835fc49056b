//! The words of the live view.

use std::collections::BTreeMap;

use console::style;

use super::trend::Trend;
use crate::analysis::recent::{Recent, WINDOW};
use crate::analysis::stats::StepSummary;
use crate::data::class::ClassName;
use crate::data::event::InFlight;
use crate::data::gpu::GpuSample;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::record::Record;
use crate::data::slo::Slo;
use crate::data::text::{brief, brief_time, excerpt};
use crate::data::timeline::ServerSample;
use crate::data::units::{Micros, SECOND};
use crate::data::verdict::Verdict;

/// More would not fit a screen.
const MOST_CLASSES_SHOWN: usize = 8;

/// All that the live view knows of a step.
pub struct Status {
    pub recent: Recent,
    by_class: BTreeMap<ClassName, Recent>,
    pub server: Option<ServerSample>,
    pub gpu: Option<GpuSample>,
    /// The kind of the latest failure.
    pub last_error: Option<String>,
    requests: Option<u64>,
    slos: Vec<Slo>,
    streams: bool,
    /// Throughput comes last.
    trends: Vec<(Figure, Trend)>,
}

fn median(metric: Metric) -> Figure {
    Figure::Latency(metric, Statistic::P50)
}

fn in_words(figure: Figure, value: Option<f64>) -> String {
    match (figure, value) {
        (_, None) => "-".into(),
        (Figure::Latency(..), Some(micros)) => brief_time(micros / 1e3),
        (Figure::Throughput, Some(rate)) => format!("{} tok/s", brief(rate)),
        (Figure::Requests, Some(rate)) => format!("{} req/s", brief(rate)),
        (_, Some(share)) => format!("{:.1}%", share * 100.0),
    }
}

impl Status {
    pub fn new(recent: Recent, requests: Option<u64>, slos: Vec<Slo>, streams: bool) -> Self {
        let latencies: &[Metric] = if streams { &[Metric::Ttft, Metric::Tpot] } else { &[Metric::E2e] };
        let figures = latencies.iter().copied().map(median).chain([Figure::Throughput]);
        let trends = figures.map(|figure| (figure, Trend::default())).collect();
        Self {
            recent,
            by_class: BTreeMap::new(),
            server: None,
            gpu: None,
            last_error: None,
            requests,
            slos,
            streams,
            trends,
        }
    }

    pub fn follow_class(&mut self, name: &ClassName, began: Micros) {
        self.by_class.insert(name.clone(), Recent::new(&self.slos, self.streams, began));
    }

    pub fn add(&mut self, record: &Record) {
        let own = record.class.as_ref().and_then(|name| self.by_class.get_mut(name));
        own.into_iter().chain([&mut self.recent]).for_each(|recent| recent.add(record));
    }

    pub fn advance(&mut self, in_flight: Vec<InFlight>, now: Micros) {
        for (name, recent) in &mut self.by_class {
            let own = in_flight.iter().filter(|request| request.class.as_ref() == Some(name));
            recent.advance(own.cloned().collect(), now);
        }
        self.recent.advance(in_flight, now);
    }

    /// Each class with its first latency's median.
    fn classes(&self) -> impl Iterator<Item = (&ClassName, &Recent, String)> {
        let metric = if self.streams { Metric::Ttft } else { Metric::E2e };
        self.by_class.iter().take(MOST_CLASSES_SHOWN).map(move |(name, recent)| {
            (
                name,
                recent,
                format!(
                    "{} p50 {}",
                    metric.name().to_uppercase(),
                    in_words(median(metric), recent.value(median(metric)))
                ),
            )
        })
    }

    /// Call once a second.
    pub fn extend_trends(&mut self) {
        self.trends.iter_mut().for_each(|(figure, trend)| trend.push(self.recent.value(*figure)));
    }

    fn shown(&self, figure: Figure) -> String {
        in_words(figure, self.recent.value(figure))
    }

    /// The lines below the progress bar.
    pub fn panel(&self) -> Vec<String> {
        let row = |name: &str, text: String| format!("  {name:<9}{text}");
        let mut lines = Vec::new();
        for (figure, trend) in &self.trends {
            let (name, left, right) = match *figure {
                Figure::Latency(metric, _) => (
                    metric.name().to_uppercase(),
                    format!("p50 {}", self.shown(*figure)),
                    format!("p99 {}", self.shown(Figure::Latency(metric, Statistic::P99))),
                ),
                _ => ("output".into(), self.shown(*figure), self.shown(Figure::Requests)),
            };
            lines.push(row(&name, format!("{left:<14}{right:<14}{} {}", trend.chart(), trend.word())));
        }
        let failures = self.failures().map(|failures| format!(", {}", style(failures).for_stderr().red()));
        lines.push(row("requests", self.counts() + &failures.unwrap_or_default()));
        for (name, recent, latency) in self.classes() {
            let name = excerpt(name, 20);
            lines.push(row(
                "class",
                format!("{name}: {latency}, {} done, {} in flight", recent.ended, recent.in_flight()),
            ));
        }
        lines.extend(self.waiting().map(|waiting| row("waiting", waiting)));
        lines.extend(self.server().map(|server| row("server", server)));
        lines.extend(self.gpu().map(|gpu| row("GPU", gpu)));
        for (is_met, text) in self.slos() {
            let state = if is_met { style("met    ").green() } else { style("MISSED ").red().bold() };
            lines.push(row("SLO", format!("{}{text}", state.for_stderr())));
        }
        let footer = format!("  Figures are of the last {} s. Ctrl-C stops and saves.", WINDOW / SECOND);
        lines.push(style(footer).for_stderr().dim().to_string());
        lines
    }

    /// The same on one line, without escape sequences.
    pub fn line(&self) -> String {
        let figures = self.trends.iter().map(|(figure, trend)| {
            let text = match *figure {
                Figure::Latency(metric, _) => {
                    format!("{} p50 {}", metric.name().to_uppercase(), self.shown(*figure))
                }
                _ if self.recent.value(*figure).is_none() => self.shown(Figure::Requests),
                _ => self.shown(*figure),
            };
            format!("{text} {}", trend.word()).trim_end().to_owned()
        });
        let counts = format!("{}, {}", self.counts(), self.failures().unwrap_or("0 failed".into()));
        let mut parts = vec![figures.collect::<Vec<_>>().join(", "), counts];
        parts.extend(self.classes().map(|(name, _, latency)| format!("{name}: {latency}")));
        parts.extend(self.waiting().map(|waiting| format!("waiting: {waiting}")));
        parts.extend(self.server().map(|server| format!("server: {server}")));
        parts.extend(self.gpu().map(|gpu| format!("GPU: {gpu}")));
        parts.extend(self.slos().filter(|(is_met, _)| !is_met).map(|(_, text)| format!("MISSED {text}")));
        parts.join("; ")
    }

    fn counts(&self) -> String {
        let of = self.requests.map(|requests| format!("/{requests}")).unwrap_or_default();
        format!("{}{of} done, {} in flight", self.recent.ended, self.recent.in_flight())
    }

    fn failures(&self) -> Option<String> {
        self.last_error.as_ref().map(|kind| format!("{} failed (last: {kind})", self.recent.failed))
    }

    fn waiting(&self) -> Option<String> {
        /// Every request waits a little.
        const NOTABLE_US: f64 = SECOND as f64;
        let longest =
            self.recent.waits().reduce(f64::max).filter(|wait| self.streams && *wait > NOTABLE_US)?;
        let count = self.recent.waits().count();
        Some(format!("{count} without a first token, for up to {}", brief_time(longest / 1e3)))
    }

    fn server(&self) -> Option<String> {
        let server = self.server?;
        joined([
            server.running.map(|count| format!("{count:.0} running")),
            server.queued.map(|count| format!("{count:.0} queued")),
            server.kv_use.map(|share| format!("KV cache {:.0}%", share * 100.0)),
            server.prefix_hit_rate.map(|share| format!("prefix hits {:.0}%", share * 100.0)),
            server.preemptions.filter(|count| *count > 0.0).map(|count| format!("{count:.0} preempted")),
        ])
    }

    fn gpu(&self) -> Option<String> {
        let gpu = self.gpu?;
        joined([
            gpu.power_w.map(|watts| format!("{watts:.0} W")),
            gpu.utilization.map(|share| format!("{:.0}% busy", share * 100.0)),
            gpu.memory_used_mib.map(|used| format!("{:.1} GiB", used / 1024.0)),
            gpu.throttled.filter(|is_throttled| *is_throttled).map(|_| "throttled".into()),
        ])
    }

    /// Whether each SLO that has a recent value is met, and the two in words.
    fn slos(&self) -> impl Iterator<Item = (bool, String)> + '_ {
        self.slos.iter().filter_map(|slo| {
            let value = slo
                .class
                .as_ref()
                .map_or(Some(&self.recent), |name| self.by_class.get(name))?
                .value(slo.figure)?;
            Some((slo.is_met_by(value), format!("{slo}, now {}", in_words(slo.figure, Some(value)))))
        })
    }
}

fn joined(parts: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    Some(parts.into_iter().flatten().collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
}

/// What a finished step leaves on the screen, in the figures of its report.
pub fn result_line(step: &StepSummary) -> String {
    let latency = |metric: Metric| {
        Some(format!("{} p50 {}", metric.name().to_uppercase(), brief_time(step.latencies.get(metric)?.p50)))
    };
    let tokens = step.output_tokens_per_s.map(|rate| in_words(Figure::Throughput, Some(rate)));
    let verdict = |verdict| match verdict {
        Verdict::Pass => "SLOs met",
        Verdict::Inconclusive => "SLOs undecided",
        Verdict::Fail => "SLOs MISSED",
    };
    let parts = [
        Some(format!("{}/{} ok", step.requests.ok, step.requests.sent)),
        (step.requests.failed > 0).then(|| format!("{} failed", step.requests.failed)),
        tokens.or(step.requests_per_s.map(|rate| in_words(Figure::Requests, Some(rate)))),
        latency(Metric::Ttft).or(latency(Metric::E2e)),
        latency(Metric::Tpot),
        step.slo.as_ref().map(|slo| verdict(slo.verdict).to_owned()),
    ];
    format!("  {}", joined(parts).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_wait_and_a_missed_slo_are_on_the_line() {
        let slos = vec!["ttft.p99<500ms".parse().unwrap(), "errors<1%".parse().unwrap()];
        let mut status = Status::new(Recent::new(&slos, true, 0), Some(100), slos, true);
        for second in 1..=30 {
            status.recent.add(&Record::streamed_at(0, [second * 1000 - 20, second * 1000]));
            status.recent.advance(vec![InFlight::default()], second * SECOND);
            status.extend_trends();
        }
        status.server =
            Some(ServerSample { queued: Some(41.0), kv_use: Some(0.97), ..ServerSample::default() });
        insta::assert_snapshot!(status.line(), @"TTFT p50 26.0 s rising, TPOT p50 20.0 ms, 2.00 tok/s; 30/100 done, 1 in flight, 0 failed; waiting: 1 without a first token, for up to 30.0 s; server: 41 queued, KV cache 97%; MISSED ttft.p99<500ms, now 30.0 s");
        assert!(status.panel().iter().all(|line| console::measure_text_width(line) < 80));
    }
}

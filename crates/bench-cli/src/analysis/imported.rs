//! The figures of a run that another tool measured.

use super::run::Run;
use super::stats::{Distribution, Latencies, Step};
use crate::data::event::Event;
use crate::data::header::Header;
use crate::data::imported::ImportedStep;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::TokenSource;
use crate::data::record::Record;
use crate::data::timeline::StepEnd;

impl Run {
    pub fn of_imported(header: Header, steps: &[ImportedStep]) -> Self {
        let mut run = Self::new(header);
        for (step, imported) in steps.iter().enumerate() {
            let mut figures = run.next_step();
            for record in &imported.records {
                figures.add(Event::Request(Box::new(Record { step, ..record.clone() })));
            }
            let at_us = imported.records.iter().map(|record| record.end_us).max().unwrap_or(0);
            figures.add(Event::End(StepEnd { at_us, ..StepEnd::default() }));
            let mut step = figures.finish();
            if imported.records.is_empty() {
                take_totals(&mut step, imported);
            }
            run.push_ended(step);
        }
        run
    }
}

fn take_totals(step: &mut Step, totals: &ImportedStep) {
    let ImportedStep { completed, failed, input_tokens, output_tokens, duration_s, .. } = *totals;
    step.lengths.input.add_times(input_tokens as f64 / completed as f64, completed);
    step.lengths.output.add_times(output_tokens as f64 / completed as f64, completed);
    let summary = &mut step.summary;
    let requests = &mut summary.requests;
    (requests.sent, requests.ok, requests.failed) = (completed + failed, completed, failed);
    (summary.input_tokens, summary.output_tokens) = (Some(input_tokens), Some(output_tokens));
    (summary.input_token_source, summary.output_token_source) =
        (Some(TokenSource::Tokenizer), Some(TokenSource::Server));
    (summary.mean_lengths, summary.duration_s) = (step.lengths.means(), duration_s);
    [summary.requests_per_s, summary.output_tokens_per_s] =
        [completed, output_tokens].map(|count| Some(count as f64 / duration_s?));
    let [ttft_ms, tpot_ms, itl_ms, e2e_ms, first_answer_ms] = Metric::EVERY.map(|metric| {
        let stated = |statistic| totals.latencies_ms.iter().find(|own| (own.0, own.1) == (metric, statistic));
        let [mean, p50, p90, p95, p99, max] =
            Statistic::USUAL.map(|usual| stated(usual).map_or(Distribution::UNSTATED, |own| own.2));
        let count = if metric == Metric::Itl { output_tokens.saturating_sub(completed) } else { completed };
        mean.is_finite().then_some(Distribution {
            count,
            mean,
            min: Distribution::UNSTATED,
            p50,
            p90,
            p95,
            p99,
            max,
        })
    });
    summary.latencies = Latencies { ttft_ms, tpot_ms, itl_ms, e2e_ms, first_answer_ms };
    summary.unusual_percentiles = totals
        .latencies_ms
        .iter()
        .map(|&(metric, statistic, ms)| (Figure::Latency(metric, statistic), ms))
        .collect();
}

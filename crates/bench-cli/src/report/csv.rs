//! One row a step, for spreadsheets. A missing figure is an empty cell.

use itertools::Itertools;

use crate::analysis::compare::{Comparison, FigureCheck};
use crate::analysis::findings::Finding;
use crate::analysis::run::Run;
use crate::analysis::stats::{ClassSummary, Step, StepSummary};
use crate::data::metric::{Metric, Statistic};
use crate::data::plan::Mode;

type Column = (&'static str, fn(&StepSummary) -> Option<f64>);

/// Each is there only where a step has its figure.
const OF_SOME_WORKLOADS: [Column; 14] = [
    ("cancelled", |step| Some(step.requests.cancelled as f64).filter(|count| *count > 0.0)),
    ("first_answer_p50_ms", |step| Some(step.work.reasoning_share.and(step.latencies.first_answer_ms)?.p50)),
    ("first_answer_p99_ms", |step| Some(step.work.reasoning_share.and(step.latencies.first_answer_ms)?.p99)),
    ("reasoning_share", |step| step.work.reasoning_share),
    ("valid_share", |step| step.work.valid_share),
    ("session_p50_ms", |step| Some(step.work.sessions.as_ref()?.duration_ms?.p50)),
    ("session_waiting_share", |step| step.work.sessions.as_ref()?.waiting_share),
    ("cache_hit_rate", |step| step.cache_hit_rate),
    ("possible_cache_hit_rate", |step| step.work.sessions.as_ref().and(step.work.possible_cache_hit_rate)),
    ("inputs_per_s", |step| step.work.inputs_per_s),
    ("input_tokens_per_s", |step| step.work.input_tokens_per_s),
    ("audio_s_per_s", |step| step.work.audio_s_per_s),
    ("real_time_factor", |step| step.work.real_time_factor),
    ("acceptance_length", |step| step.server?.speculation?.acceptance_length),
];

pub fn render(run: &Run) -> String {
    let findings = run.findings();
    write(run.steps.iter().map(|step| columns(run, step, &findings)))
}

/// One row a check.
pub fn of_comparison(comparison: &Comparison) -> String {
    let row = |check: &FigureCheck| {
        let columns = [
            ("point", text_cell(Some(&check.point))),
            ("metric", text_cell(Some(&check.name()))),
            ("unit", check.unit.to_owned()),
            ("baseline", cell(check.baseline)),
            ("candidate", cell(check.candidate)),
            ("change", cell(check.change)),
            ("low", cell(check.interval.map(|[low, _]| low))),
            ("high", cell(check.interval.map(|[_, high]| high))),
            ("limit", cell(check.limit)),
            ("outcome", check.outcome().to_owned()),
        ];
        columns.map(|(name, cell)| (name.to_owned(), cell)).into()
    };
    write(comparison.checks.iter().map(row))
}

pub fn write(rows: impl Iterator<Item = Vec<(String, String)>>) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (place, row) in rows.enumerate() {
        let (names, cells): (Vec<String>, Vec<String>) = row.into_iter().unzip();
        // Writing to memory cannot fail.
        let _ = (place == 0).then(|| writer.write_record(names));
        let _ = writer.write_record(cells);
    }
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
}

pub fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Keeps a spreadsheet from running foreign text as a formula.
pub fn text_cell(text: Option<&str>) -> String {
    let text = crate::data::text::printable(text.unwrap_or_default());
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

fn columns(run: &Run, step: &Step, findings: &[Finding]) -> Vec<(String, String)> {
    let summary = &step.summary;
    let slo = summary.slo.as_ref();
    let shown_here = findings.iter().filter(|finding| finding.steps.contains(&summary.step));
    let plain = [
        ("step", summary.step.to_string()),
        ("label", text_cell(summary.label.as_deref())),
        ("model", text_cell(run.target_of(step).map(|target| target.model.as_str()))),
        ("simulated", cell(run.target_of(step).map(|target| target.simulated))),
        ("concurrency", cell(summary.concurrency)),
        ("rate_per_s", cell(summary.rate_per_s)),
        ("mode", summary.mode.name().to_owned()),
        ("repeat", summary.repeat.to_string()),
        ("complete", summary.complete.to_string()),
        ("client_limited", summary.client.is_limited().to_string()),
        ("sent", summary.requests.sent.to_string()),
        ("ok", summary.requests.ok.to_string()),
        ("failed", summary.requests.failed.to_string()),
        ("cut_off", summary.requests.cut_off.to_string()),
        ("input_tokens", cell(summary.input_tokens)),
        ("output_tokens", cell(summary.output_tokens)),
        ("cached_tokens", cell(summary.cached_tokens)),
        ("duration_s", cell(summary.duration_s)),
        ("requests_per_s", cell(summary.requests_per_s)),
        ("output_tokens_per_s", cell(summary.output_tokens_per_s)),
        (
            "steady_output_tokens_per_s",
            cell(summary.steady.as_ref().and_then(|steady| steady.output_tokens_per_s)),
        ),
        ("slo", cell(slo.map(|slo| slo.verdict.name()))),
        ("attainment", cell(slo.and_then(|slo| slo.attainment))),
        ("goodput_per_s", cell(slo.and_then(|slo| slo.goodput_per_s))),
        (
            "capacity",
            cell(run.header.capacity.as_ref().map(|found| found.passing_step == Some(summary.step))),
        ),
        ("findings", shown_here.map(|finding| finding.code).collect::<Vec<_>>().join(" ")),
    ];
    let mut columns: Vec<(String, String)> =
        plain.into_iter().map(|(name, cell)| (name.to_owned(), cell)).collect();
    let has_text =
        run.steps.iter().any(|step| step.plan.workload.task.generates() || step.plan.mode == Mode::Stream);
    for (metric, spread) in
        summary.latencies.named().into_iter().filter(|(metric, _)| has_text || *metric == "e2e")
    {
        for statistic in Statistic::USUAL {
            columns.push((
                format!("{metric}_{statistic}_ms"),
                cell(spread.and_then(|spread| spread.get(statistic))),
            ));
        }
    }
    columns.push(("sent_per_s".into(), cell(summary.sent_per_s)));
    columns.push(("stuck".into(), summary.stuck_requests.to_string()));
    columns.push(("predicted".into(), run.header.prediction.is_some().to_string()));
    columns.push(("cost_per_million_output_tokens".into(), cell(run.cost_per_million_output_tokens(step))));
    let is_used =
        |of: &fn(&StepSummary) -> Option<f64>| run.steps.iter().any(|step| of(&step.summary).is_some());
    columns.extend(
        OF_SOME_WORKLOADS
            .iter()
            .filter(|(_, of)| is_used(of))
            .map(|(name, of)| (name.to_string(), cell(of(summary)))),
    );
    let settings = run.predicted(summary.step).into_iter().flat_map(|own| &own.settings);
    columns.extend(settings.map(|(key, value)| (text_cell(Some(key)), text_cell(Some(value)))));
    for name in run.plan().steps.iter().flat_map(|step| step.workload.class_names()).unique() {
        let own = class_columns(summary.class(name));
        columns.extend(own.map(|(column, cell)| (text_cell(Some(&format!("{name}:{column}"))), cell)));
    }
    columns
}

fn class_columns(class: Option<&ClassSummary>) -> impl Iterator<Item = (String, String)> {
    let (requests, slo) = (class.map(|own| own.group.requests), class.and_then(|own| own.slo.as_ref()));
    let plain = [
        ("sent", cell(requests.map(|own| own.sent))),
        ("ok", cell(requests.map(|own| own.ok))),
        ("output_tokens_per_s", cell(class.and_then(|own| own.group.output_tokens_per_s))),
        ("slo", cell(slo.map(|slo| slo.verdict.name()))),
        ("attainment", cell(slo.and_then(|slo| slo.attainment))),
    ];
    let latency = move |(metric, statistic): (Metric, Statistic)| {
        (
            format!("{}_{statistic}_ms", metric.name()),
            cell(class.and_then(|own| own.latency_ms(metric, statistic))),
        )
    };
    let latencies = Metric::ALL.into_iter().cartesian_product(Statistic::USUAL).map(latency);
    plain.into_iter().map(|(name, cell)| (name.to_owned(), cell)).chain(latencies)
}

#[cfg(test)]
mod tests {
    use crate::analysis::run::Run;
    use crate::data::plan::StepPlan;
    use crate::data::record::Record;

    #[test]
    fn text_stays_text_and_missing_figures_stay_empty() {
        let plan = StepPlan { label: Some("=1+1,\"x\"".into()), ..StepPlan::default() };
        let csv = super::render(&Run::of(vec![(plan, vec![Record::streamed_at(0, [50])])]));
        let row: std::collections::HashMap<String, String> =
            csv::Reader::from_reader(csv.as_bytes()).deserialize().next().unwrap().unwrap();
        assert_eq!((&*row["label"], &*row["ttft_p50_ms"], &*row["tpot_p50_ms"]), ("'=1+1,\"x\"", "50", ""));
    }
}

//! How reports name a load, a workload, a server and a figure.

use itertools::Itertools;

use crate::analysis::run::Run;
use crate::data::api::Task;
use crate::data::metric::Figure;
use crate::data::plan::{Class, Mode, Pattern, StepPlan, TargetPlan, Workload};
use crate::data::text::{self, brief, brief_time};

/// Beyond so many, workloads and servers are only counted.
const MOST_FACTS: usize = 3;

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `a, b and c`.
pub fn listed(names: &[&str]) -> String {
    match names {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        _ => names.concat(),
    }
}

pub fn offered(pattern: &Pattern) -> String {
    match pattern.concurrency() {
        Some(users) => counted(users as usize, "user"),
        None if pattern.shape().is_some() => "shape".into(),
        None => pattern.to_string().replace("rate ", ""),
    }
}

/// Short enough for a table's cell.
pub fn load(step: &StepPlan) -> String {
    let is_whole = step.mode == Mode::NonStream && !step.workload.task.takes_batches();
    text::excerpt(&offered(&step.load.pattern), 14) + if is_whole { " non-streaming" } else { "" }
}

/// The same behind its label.
pub fn step(step: &StepPlan) -> String {
    step.label.as_ref().map(|label| text::excerpt(label, 14) + ", ").unwrap_or_default() + &load(step)
}

/// `TTFT p99`, `throughput`.
pub fn figure_name(figure: Figure) -> String {
    match figure {
        Figure::Latency(metric, statistic) => format!("{} {statistic}", metric.name().to_uppercase()),
        other => other.to_string(),
    }
}

/// The same of a class: `chat's TTFT p99`.
pub fn figure_of(class: Option<&str>, figure: Figure) -> String {
    class.map(|class| format!("{class}'s ")).unwrap_or_default() + &figure_name(figure)
}

/// A latency is given in milliseconds.
pub fn with_unit(figure: Figure, value: f64) -> String {
    match figure {
        Figure::Latency(..) => brief_time(value),
        Figure::Throughput => format!("{} tok/s", brief(value)),
        Figure::Requests => format!("{} req/s", brief(value)),
        _ => format!("{:.1}%", value * 100.0),
    }
}

/// `+12.3%`, or `3.10x` from a doubling on.
pub fn change(ratio: f64) -> String {
    if ratio >= 2.0 { format!("{}x", brief(ratio)) } else { format!("{:+.1}%", percent(ratio - 1.0)) }
}

/// To one decimal, and never -0.0.
pub fn percent(share: f64) -> f64 {
    (share * 1000.0).round() / 10.0 + 0.0
}

/// A full hash is cut as git cuts it.
pub fn commit(commit: &str) -> &str {
    let is_hash = commit.len() >= 40 && commit.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_hash { &commit[..9] } else { commit }
}

pub fn server(target: &TargetPlan) -> String {
    let place = if target.bundled { "the bundled engine".into() } else { target.urls().join(", ") };
    let simulated =
        if target.simulated { " (simulated: a cost model, not a measurement of hardware)" } else { "" };
    format!("{} on {place}, {}{simulated}", target.model, target.api)
}

pub fn workload(workload: &Workload) -> String {
    if !workload.classes.is_empty() {
        let class = |class: &Class| {
            format!("{}% {} ({})", percent(class.share), class.name, self::workload(&class.workload))
        };
        return workload.classes.iter().map(class).join(", ");
    }
    let task = match workload.task {
        Task::Generate => None,
        Task::Embed => Some("embeddings"),
        Task::Rerank => Some("rerank"),
        Task::Transcribe => Some("transcription"),
    };
    let output = if workload.input_tokens.is_some() { "out" } else { "tokens out" };
    let parts = [
        task.map(str::to_owned),
        workload.dataset.as_ref().map(|file| file.path.clone()),
        workload.input_tokens.map(|tokens| format!("{tokens} tokens in")),
        workload.output_tokens.map(|tokens| format!("{tokens} {output}")),
        workload.batch.map(|inputs| format!("{inputs} inputs a request")),
        workload.shared_prefix.map(|prefix| format!("a shared prefix of {}", prefix.tokens)),
        workload.turns.filter(|turns| *turns > 1).map(|turns| format!("{turns} turns")),
        workload.images.map(|images| counted(images.count as usize, "image")),
        workload.audio.map(|length| format!("{length} of audio")),
        workload.constraints.as_ref().map(|_| "tools or a schema".into()),
        workload.cancel.map(|cancel| format!("{:.0}% cancelled", cancel.share * 100.0)),
    ];
    parts.into_iter().flatten().join(", ")
}

/// Each different one of `values` under `name`.
pub fn facts_of(name: &str, values: impl IntoIterator<Item = String>) -> Vec<(String, String)> {
    let mut values: Vec<String> = values.into_iter().filter(|value| !value.is_empty()).unique().collect();
    if values.len() > MOST_FACTS {
        let more = values.split_off(MOST_FACTS - 1).len();
        values.push(format!("and {more} more"));
    }
    values.into_iter().map(|value| (name.to_owned(), value)).collect()
}

pub fn workloads<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Vec<(String, String)> {
    let steps = runs.into_iter().flat_map(|run| &run.plan().steps).filter(|step| step.experiment.is_none());
    facts_of("Workload", steps.map(|step| workload(&step.workload)))
}

pub fn date(run: &Run) -> Vec<(String, String)> {
    let header = &run.header;
    let commit =
        header.commit.as_deref().map(|name| format!(", commit {}", commit(name))).unwrap_or_default();
    facts_of(
        "Date",
        (header.origin_unix_us > 0).then(|| format!("{} UTC{commit}", text::date(header.origin_unix_us))),
    )
}

//! What the table, Markdown and HTML reports say about a run.

use itertools::Itertools;

use super::document::{Block, Document, Role, Section};
use super::grid::Grid;
use super::{answer, classes, doubts, gpu, model, slos, tuning, what_if, words, workloads};
use crate::analysis::findings::{ChecklistItem, DiagnosisReach, checklist, rules::overloaded};
use crate::analysis::penalty;
use crate::analysis::run::Run;
use crate::analysis::stats::{self, Step, StepSummary};
use crate::data::plan::TokenSource;
use crate::data::shard;
use crate::data::text::{self, figure};

/// A longer label is cut in a table, and so is given in full among the notes.
const LONGEST_LABEL: usize = 16;

pub fn document(run: &Run) -> Document {
    if let Some(tuned) = &run.header.tuning {
        return tuning::document(run, tuned);
    }
    let (mut findings, lag) = doubts::set_apart(run, run.findings());
    // A search goes past the limit on purpose.
    let has_capacity = run.header.capacity.as_ref().is_some_and(|found| found.passing_step.is_some());
    findings.retain(|finding| !(has_capacity && finding.code == overloaded::RULE.code));
    // A diagnosis has dozens of small steps, whose figures matter only to its checks.
    let ranked = run.deployments();
    let (mut sections, notes) = match ranked.len() {
        _ if run.plan().is_diagnosis() => (checks(run), Vec::new()),
        0 | 1 => (figures(run), notes(run)),
        _ => {
            // Deployments that are too small are played on purpose.
            findings.retain(|finding| finding.steps.contains(&ranked[0].step.summary.step));
            (vec![what_if::ranking(run, &ranked)], Vec::new())
        }
    };
    sections.extend([what_if::assumptions(run), what_if::flags(&ranked)]);
    sections
        .push(Section::new("Notes", notes.into_iter().chain(lag.map(Block::Text))).with_role(Role::Notes));
    for block in sections.iter_mut().flat_map(|section| &mut section.blocks) {
        if let Block::Table(grid) = block {
            name_steps(run, grid);
        }
    }
    let answer = answer::of(run, warnings(run), (ranked.len() > 1).then(|| what_if::answer(run, &ranked)));
    let title = format!("llmbench: {}", run.plan().model.as_deref().unwrap_or("a run"));
    Document { title, answer, findings, sections }
}

fn checks(run: &Run) -> Vec<Section> {
    let line = |check: ChecklistItem| {
        Block::Text(format!("[{}] {}: {}", check.outcome.name(), check.code, check.detail))
    };
    let reach = DiagnosisReach::of(run).into_iter().flat_map(|reach| reach.lines());
    vec![
        Section::new("SLOs", slos::blocks(run)),
        Section::new("Checklist", checklist(run).into_iter().map(line)),
        Section::new("Speed and reach", reach.map(Block::Text)),
    ]
}

fn figures(run: &Run) -> Vec<Section> {
    let detail = |title: &str, block: Block| Section::new(title, [block]).with_role(Role::Detail);
    let [time, server_model, prediction, cost] = model::sections(run);
    vec![
        Section::new("SLOs", slos::blocks(run)),
        classes::section(run),
        Section::new("By window", workloads::over_time(run)),
        Section::new("Throughput", [throughput(run)].into_iter().chain(workloads::throughput(run, load)))
            .with_role(if run.header.capacity.is_some() { Role::Detail } else { Role::Figures }),
        Section::new("Sessions", [workloads::sessions(run)]),
        prediction,
        cost,
        gpu::section(run),
        Section::new("Streaming", penalties(run)),
        time.titled(),
        detail("Latency", latency(run)),
        detail("By depth of context", workloads::by_depth(run)),
        detail("By turn", groups(run, "turn", few_turns)),
        detail("By model", groups(run, "model", |summary| &summary.by_model)),
        detail("By replica", groups(run, "replica", |summary| &summary.by_replica)),
        detail("By shard", groups(run, "shard", |summary| &summary.by_shard)),
        server_model.with_role(Role::Detail),
    ]
}

/// So that no row has to be looked up by its step's number.
fn name_steps(run: &Run, grid: &mut Grid) {
    if !run.steps.iter().map(load).all_equal() {
        grid.name_steps("load", |step| run.steps.get(step).map(load));
    }
    if run.steps.iter().any(|step| step.plan.label.is_some()) {
        grid.name_steps("label", |step| {
            Some(text::excerpt(run.steps.get(step)?.plan.label.as_ref()?, LONGEST_LABEL))
        });
    }
}

pub fn optional(value: Option<f64>) -> String {
    value.map_or("-".into(), figure)
}

fn load(step: &Step) -> String {
    words::load(&step.plan)
}

/// What qualifies every figure of the run.
fn warnings(run: &Run) -> Vec<String> {
    let mut lines = model::lead(run);
    lines.extend(run.plan().shards.as_ref().map(|shards| match &shards.indices[..] {
        [only] if shards.is_partial() => format!(
            "Shard {only} of {}: this is only its share of the load. Run `llmbench merge` on all shards for \
             the totals, SLOs and findings.",
            shards.count
        ),
        _ if shards.is_partial() => format!(
            "Merged without {} of {}: this is only part of the load, so SLOs and most findings are not judged.",
            shard::named(&shards.missing()),
            shards.count
        ),
        _ => format!("Merged from all shards ({}).", shards.count),
    }));
    lines.extend(run.header.imported_from.as_ref().map(|file| {
        let detail = if run.steps.iter().any(|step| step.sample.is_empty()) {
            " It has only totals; with --save-detailed there would be findings and charts too."
        } else {
            ""
        };
        format!("Read from {file}, which vLLM's client measured, so its own lateness is unknown.{detail}")
    }));
    lines.extend(workloads::headlines(run));
    if !run.header.complete {
        let (begun, planned) = (run.steps.len(), run.plan().steps.len());
        lines.push(if begun < planned {
            format!("Incomplete: {begun} of {planned} steps were started.")
        } else {
            "Incomplete: this run cannot pass a gate.".into()
        });
    }
    lines
}

fn tokens(mean: Option<f64>) -> String {
    mean.map_or("-".into(), |mean| format!("{mean:.0}"))
}

fn throughput(run: &Run) -> Block {
    // Without it, what the deadline cut off would read as failures.
    let shows_cut_off = run.steps.iter().any(|step| step.summary.requests.cut_off > 0);
    let counts: &[&str] = if shows_cut_off { &["ok/sent", "cut off"] } else { &["ok/sent"] };
    // A short random draw can be far from the rate that was asked for.
    let shows_rate = run.steps.iter().any(|step| step.summary.concurrency.is_none());
    let rate: &[&str] = if shows_rate { &["sent/s"] } else { &[] };
    let mut grid = Grid::new(
        &["#", "load"],
        &[counts, rate, &["tokens in", "out", "req/s", "tok/s", "steady"]].concat(),
    );
    for step in run.steps.iter().filter(|step| step.plan.workload.task.generates()) {
        let summary = &step.summary;
        let counts = [
            summary.step.to_string(),
            load(step),
            format!("{}/{}", summary.requests.ok, summary.requests.sent),
        ];
        let cut_off = shows_cut_off.then(|| summary.requests.cut_off.to_string());
        grid.row(
            counts.into_iter().chain(cut_off).chain(shows_rate.then(|| optional(summary.sent_per_s))).chain(
                [
                    tokens(summary.mean_lengths.input),
                    tokens(summary.mean_lengths.output),
                    optional(summary.requests_per_s),
                    optional(summary.output_tokens_per_s),
                    optional(summary.steady.as_ref().and_then(|steady| steady.output_tokens_per_s)),
                ],
            ),
        );
    }
    Block::Table(grid)
}

fn latency(run: &Run) -> Block {
    let mut grid = Grid::new(&["#", "load", "ms"], &["mean", "p50", "p90", "p99", "max"]);
    for step in &run.steps {
        let summary = &step.summary;
        let waited = summary.queued_ms.filter(|queued| queued.max > 0.0);
        let behind_cap = [("queued", waited), ("service", waited.and(summary.service_e2e_ms))];
        let metrics = summary.latencies.named().map(|(name, spread)| (name.to_uppercase(), spread));
        let answer =
            ("first answer".to_owned(), summary.latencies.first_answer_ms.filter(|_| summary.answers_late()));
        let mut metrics = metrics.to_vec();
        metrics.insert(1, answer);
        let metrics = metrics.into_iter().chain(behind_cap.map(|(name, spread)| (name.to_owned(), spread)));
        for (row, (name, spread)) in metrics.filter_map(|(name, spread)| Some((name, spread?))).enumerate() {
            let place = if row == 0 { [summary.step.to_string(), load(step)] } else { Default::default() };
            let figures = [spread.mean, spread.p50, spread.p90, spread.p99, spread.max]
                .map(|ms| optional(ms.is_finite().then_some(ms)));
            grid.row(place.into_iter().chain([name]).chain(figures));
        }
    }
    Block::Table(grid)
}

/// An agent's many turns are told by depth of context instead.
fn few_turns(summary: &StepSummary) -> &[stats::Group] {
    const MOST_TURNS: usize = 8;
    if summary.by_turn.len() <= MOST_TURNS || summary.work.by_depth.len() < 2 {
        &summary.by_turn
    } else {
        &[]
    }
}

fn groups(run: &Run, kind: &str, of: fn(&StepSummary) -> &[stats::Group]) -> Block {
    // Embeddings and rerank have none of the three.
    let of_output = if run.steps.iter().all(|step| step.plan.workload.task.takes_batches()) { 0 } else { 3 };
    let columns =
        [&["ok/sent", "in"], &["tok/s", "TTFT p50", "TPOT p50"][..of_output], &["E2E p50"]].concat();
    let mut grid = Grid::new(&["#", kind], &columns);
    for (step, group) in
        run.steps.iter().flat_map(|step| of(&step.summary).iter().map(move |group| (step, group)))
    {
        let latencies = [group.latencies.ttft_ms, group.latencies.tpot_ms, group.latencies.e2e_ms];
        let counts = [
            step.summary.step.to_string(),
            text::excerpt(group.name.split_once("://").map_or(&group.name, |(_, host)| host), 21),
            format!("{}/{}", group.requests.ok, group.requests.sent),
            tokens(group.mean_lengths.input),
        ];
        let [ttft, tpot, e2e] = latencies.map(|spread| optional(spread.map(|spread| spread.p50)));
        let output = [optional(group.output_tokens_per_s), ttft, tpot].into_iter().take(of_output);
        grid.row(counts.into_iter().chain(output).chain([e2e]));
    }
    Block::Table(grid)
}

fn penalties(run: &Run) -> Vec<Block> {
    let line = |penalty: penalty::StreamingPenalty| {
        let plan = &run.steps[penalty.stream_steps[0]].plan;
        let spread = match penalty.range {
            Some([least, most]) => format!("from {:.1}% to {:.1}% by repeat", least * 100.0, most * 100.0),
            None => "measured once, use --repeats 3 to see the noise".into(),
        };
        let unequal = penalty.output_ratio.filter(|ratio| (ratio - 1.0).abs() > 0.05);
        Block::Text(format!(
            "Streaming penalty at {}: {:.1}% ({} {} streaming, {} non-streaming); {}{}",
            plan.title(),
            words::percent(penalty.penalty),
            figure(penalty.stream),
            penalty.unit,
            figure(penalty.non_stream),
            spread,
            unequal
                .map(|ratio| format!("; streamed answers were {ratio:.2} times as long"))
                .unwrap_or_default()
        ))
    };
    penalty::streaming_penalties(run).into_iter().map(line).collect()
}

/// Each remark once, with the steps that it holds for.
fn notes(run: &Run) -> Vec<Block> {
    let mut notes: Vec<(String, Vec<String>)> = Vec::new();
    for step in run.steps.iter().filter(|step| run.header.imported_from.is_none() || !step.sample.is_empty())
    {
        // Nothing was counted in a prediction.
        for note in remarks(step)
            .into_iter()
            .filter(|note| run.header.prediction.is_none() || !note.contains("counted"))
        {
            let number = format!("#{}", step.summary.step);
            match notes.iter_mut().find(|(known, _)| *known == note) {
                Some((_, steps)) => steps.push(number),
                None => notes.push((note, vec![number])),
            }
        }
    }
    let line = |(note, steps): &(String, Vec<String>)| {
        let steps = if steps.len() == run.steps.len() && steps.len() > 1 {
            "All steps".into()
        } else {
            steps.join(" ")
        };
        Block::Text(format!("{steps}: {note}"))
    };
    notes.iter().map(line).collect()
}

fn remarks(step: &Step) -> Vec<String> {
    let summary = &step.summary;
    let mut remarks: Vec<String> =
        summary.label.iter().filter(|label| label.chars().count() > LONGEST_LABEL).cloned().collect();
    let mut remark = |holds: bool, text: &str| remarks.extend(holds.then(|| text.to_owned()));
    remark(summary.repeat > 0, &format!("repeat {}", summary.repeat));
    match &summary.stopped {
        Some(reason) => remark(true, &format!("stopped early: {reason}")),
        None if summary.missing_requests > 0 => remark(
            true,
            &format!(
                "incomplete: requests.jsonl lacks {} of the requests that were sent",
                summary.missing_requests
            ),
        ),
        None => remark(!summary.complete, "interrupted"),
    }
    for late in step.ends.iter().filter_map(|end| end.lateness()) {
        remark(true, &late);
    }
    for (kind, count) in &summary.errors {
        remark(
            true,
            &format!(
                "{count} failed with {kind}: {}",
                summary.error_samples.get(kind).map_or("", String::as_str)
            ),
        );
    }
    if let Some(users) = summary.concurrency.filter(|_| summary.complete) {
        let active = step.active_users;
        remark(
            active < users as usize,
            &format!("only {active} of the {users} users had a request to send; lengthen the step"),
        );
    }
    remark(summary.requests.cut_off > 0, &format!("{} cut off at the end", summary.requests.cut_off));
    remark(
        summary.backoff_s > 0.0,
        &format!("users waited {} in all after failures", text::milliseconds(summary.backoff_s * 1e3)),
    );
    remark(summary.unsent > 0, &format!("{} never sent, still behind --max-concurrency", summary.unsent));
    remark(
        summary.reused_rows > 0,
        &format!("the dataset ran out, so {} requests reused its rows", summary.reused_rows),
    );
    let resent = summary.connections.resent;
    remark(resent > 0, &format!("{resent} sent again because the server had closed an idle connection"));
    if let Some(hits) = workloads::cache_hits(step) {
        remark(true, &hits);
    }
    if summary.requests.ok > 0 {
        let lengths = summary.mean_lengths;
        if let Some((asked, _)) =
            lengths.asked_input.zip(lengths.input).filter(|(asked, got)| (got / asked - 1.0).abs() > 0.02)
        {
            // Tools, images and audio come on top of the text.
            let has_more = summary.work.tool_calls.is_some() || step.plan.workload.extras().has_media;
            remark(
                summary.by_turn.is_empty() && !has_more,
                &format!("prompts of {asked:.0} tokens were asked for"),
            );
        }
        remark(
            summary.steady.is_none(),
            "too short for a steady window, so start-up and drain weigh on the figures",
        );
        let slowest = |latencies: stats::Latencies| latencies.ttft_ms.map(|ttft| ttft.p99);
        if let Some((all, steady)) = slowest(summary.latencies)
            .zip(summary.steady.as_ref().and_then(|steady| slowest(steady.latencies)))
        {
            remark(
                summary.concurrency > Some(1) && all > 2.0 * steady + 50.0,
                &format!(
                    "TTFT p99 is {} once the users are under way; the rest is their start, which --ramp spreads",
                    text::milliseconds(steady)
                ),
            );
        }
        if let Some(tokens) = summary.textless_tokens.filter(|tokens| *tokens > 0) {
            remark(true, &format!("{tokens} output tokens were counted but came without text"));
        }
        remark(
            summary.without_answer > 0,
            &format!("{} reached no answer, only reasoning; raise --output-tokens", summary.without_answer),
        );
        remark(summary.tpot_estimated, "chunks held several tokens; TPOT takes the first for one");
        let counted_by = match summary.output_token_source {
            Some(TokenSource::Server) => "tokens counted by the server",
            Some(TokenSource::Tokenizer) => "tokens counted by the tokenizer",
            Some(TokenSource::Chunks) => {
                "chunks counted as tokens, as the server reports none; --tokenizer counts the text"
            }
            None => "no token counts, as the server reports none; --tokenizer counts the text",
        };
        remark(step.plan.workload.task.generates(), counted_by);
    }
    remarks.extend(workloads::remarks(step));
    remarks
}

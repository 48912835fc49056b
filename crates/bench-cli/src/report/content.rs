//! What the table, Markdown and HTML reports say about a run.

use super::document::{Block, Document, Section};
use super::grid::Grid;
use super::workloads;
use crate::analysis::penalty;
use crate::analysis::run::Run;
use crate::analysis::stats::{self, Step, StepSummary};
use crate::data::plan::{Mode, TargetPlan, TokenSource};
use crate::data::shard;
use crate::data::text::{self, figure};

/// The title of the section that ends a search.
pub const CAPACITY: &str = "Capacity";
/// The title of the section that ends a diagnosis.
pub const CHECKLIST: &str = "Checklist";

pub fn document(run: &Run) -> Document {
    let mut document = figures(run);
    // A diagnosis has dozens of small steps, whose figures matter only to its checks.
    if run.plan().is_diagnosis() {
        let line = |check: crate::analysis::findings::ChecklistItem| {
            Block::Text(format!("[{}] {}: {}", check.outcome.name(), check.code, check.detail))
        };
        document.sections =
            vec![Section::new(CHECKLIST, crate::analysis::findings::checklist(run).into_iter().map(line))];
    }
    document
}

fn figures(run: &Run) -> Document {
    let [time, server_model, prediction, cost] = super::model::sections(run);
    Document {
        title: format!("llmbench: {}", run.plan().model.as_deref().unwrap_or("a run")),
        lead: heading(run),
        findings: run.findings(),
        sections: vec![
            Section::new("Throughput", [throughput(run)].into_iter().chain(workloads::throughput(run, load))),
            Section::new("Latency", [latency(run)]),
            prediction,
            time,
            server_model,
            cost,
            Section::new("Sessions", [workloads::sessions(run)]),
            Section::new("By depth of context", [workloads::by_depth(run)]),
            Section::new("By turn", [groups(run, "turn", few_turns)]),
            Section::new("By model", [groups(run, "model", |summary| &summary.by_model)]),
            Section::new("By replica", [groups(run, "replica", |summary| &summary.by_replica)]),
            Section::new("By shard", [groups(run, "shard", |summary| &summary.by_shard)]),
            super::gpu::section(run),
            Section::new("Streaming", penalties(run)),
            Section::new("By window", workloads::over_time(run)),
            Section::new("SLOs", objectives(run)),
            Section::new("Notes", notes(run)),
            Section::new(
                CAPACITY,
                run.header.capacity.iter().map(|found| Block::Text(found.summary.clone())),
            ),
        ],
    }
}

pub fn optional(value: Option<f64>) -> String {
    value.map_or("-".into(), figure)
}

pub fn load(step: &Step) -> String {
    let load = match step.plan.load.pattern.concurrency() {
        Some(1) => "1 user".into(),
        Some(users) => format!("{users} users"),
        None => step.plan.load.pattern.to_string().replace("rate ", ""),
    };
    text::excerpt(if step.plan.load.pattern.shape().is_some() { "shape" } else { &load }, 14)
        + if step.plan.mode == Mode::NonStream && !step.plan.workload.task.takes_batches() {
            " non-streaming"
        } else {
            ""
        }
}

pub fn describe(target: &TargetPlan) -> String {
    let place = if target.bundled { "the bundled engine".into() } else { target.urls().join(", ") };
    let simulated =
        if target.simulated { " (simulated: a cost model, not a measurement of hardware)" } else { "" };
    format!("{} on {place}, {}{simulated}", target.model, target.api)
}

fn heading(run: &Run) -> Vec<String> {
    let mut lines = super::model::lead(run);
    lines.extend(run.plan().targets.iter().filter(|target| !target.url.is_empty()).map(describe));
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
            let figures = [spread.mean, spread.p50, spread.p90, spread.p99, spread.max].map(figure);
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
            penalty.penalty * 100.0,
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

fn objectives(run: &Run) -> Vec<Block> {
    let mut blocks = Vec::new();
    for (step, slo) in run.steps.iter().filter_map(|step| Some((step, step.summary.slo.as_ref()?))) {
        let attainment = slo.attainment.map_or("-".into(), |share| format!("{:.1}%", share * 100.0));
        let goodput = optional(slo.goodput_per_s);
        blocks.push(Block::Text(format!(
            "#{} SLOs: {}; attainment {attainment}, goodput {goodput} req/s",
            step.summary.step,
            slo.verdict.name()
        )));
        for check in &slo.checks {
            blocks.push(Block::Item(format!("{} {}: {}", check.verdict.name(), check.slo, check.detail)));
        }
    }
    blocks
}

/// Each remark once, with the steps that it holds for.
fn notes(run: &Run) -> Vec<Block> {
    let mut notes: Vec<(String, Vec<String>)> = Vec::new();
    for step in &run.steps {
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
    let mut remarks: Vec<String> = summary.label.iter().cloned().collect();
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
    if let Some(rate) = summary.cache_hit_rate.filter(|_| step.shares_prefixes) {
        let possible =
            summary.work.possible_cache_hit_rate.map(|most| format!(", of a possible {:.0}%", most * 100.0));
        remark(true, &format!("prefix cache hit rate {:.0}%{}", rate * 100.0, possible.unwrap_or_default()));
    }
    if summary.requests.ok > 0 {
        let lengths = summary.mean_lengths;
        if let Some((asked, _)) =
            lengths.asked_input.zip(lengths.input).filter(|(asked, got)| (got / asked - 1.0).abs() > 0.02)
        {
            // Tools, images and audio come on top of the text.
            let workload = &step.plan.workload;
            let has_more =
                summary.work.tool_calls.is_some() || workload.images.is_some() || workload.audio.is_some();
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

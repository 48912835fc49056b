//! What reports say about the workloads that are more than single requests for text.

use super::document::Block;
use super::grid::Grid;
use super::slos::tail;
use super::words::figure_name;
use crate::analysis::run::Run;
use crate::analysis::stats::{Breach, Distribution, HitSource, Step, WindowSummary};
use crate::data::api::Task;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::Mode;
use crate::data::slo::Slo;
use crate::data::text::{self, figure};

/// Of one step. Where there are more, evenly spaced ones are shown, and those at which the SLOs' state changes.
const MOST_WINDOWS: usize = 40;

fn optional(value: Option<f64>) -> String {
    value.map_or("-".into(), figure)
}

fn percent(share: Option<f64>) -> String {
    share.map_or("-".into(), |share| format!("{:.0}%", share * 100.0))
}

fn median(spread: Option<Distribution>) -> String {
    optional(spread.map(|spread| spread.p50))
}

fn seconds(seconds: f64) -> String {
    format!("{}", (seconds * 1e3).round() / 1e3)
}

/// The unit in which a step's windows are told: its seconds, its name and its sign.
pub fn time_unit(step: &Step) -> (f64, &'static str, &'static str) {
    let width_s = step.summary.over_time.windows.first().map_or(0.0, |first| first.to_s);
    let units = [(3600.0, "hours", "h"), (60.0, "minutes", "min")];
    units.into_iter().find(|(seconds, ..)| width_s >= *seconds).unwrap_or((1.0, "seconds", "s"))
}

/// A table for embeddings and rerank, and one for transcription. `load` names a step's load.
pub fn throughput(run: &Run, load: fn(&Step) -> String) -> [Block; 2] {
    let mut batches =
        Grid::new(&["#", "load"], &["ok/sent", "inputs", "tokens in", "req/s", "inputs/s", "tok/s"]);
    let mut speech =
        Grid::new(&["#", "load"], &["ok/sent", "audio s", "req/s", "audio s/s", "real-time factor"]);
    for step in run.steps.iter().filter(|step| !step.plan.workload.task.generates()) {
        let (summary, work) = (&step.summary, &step.summary.work);
        let each = |total: f64| total / summary.requests.ok.max(1) as f64;
        let whole = |mean: Option<f64>| mean.map_or("-".into(), |mean| format!("{mean:.0}"));
        let counts = [
            summary.step.to_string(),
            load(step),
            format!("{}/{}", summary.requests.ok, summary.requests.sent),
        ];
        if step.plan.workload.task == Task::Transcribe {
            let factor = work.real_time_factor.map_or("-".into(), |factor| format!("{factor:.3}"));
            let figures = [work.audio_s.map(each), summary.requests_per_s, work.audio_s_per_s].map(optional);
            speech.row(counts.into_iter().chain(figures).chain([factor]));
        } else {
            let sizes =
                [work.inputs.map(|inputs| each(inputs as f64)), summary.mean_lengths.input].map(whole);
            let rates = [summary.requests_per_s, work.inputs_per_s, work.input_tokens_per_s].map(optional);
            batches.row(counts.into_iter().chain(sizes).chain(rates));
        }
    }
    [batches, speech].map(Block::Table)
}

pub fn sessions(run: &Run) -> Block {
    let columns = ["sessions done", "p50 s", "p90 s", "waiting for model", "cache hits", "at most"];
    let mut grid = Grid::new(&["#"], &columns);
    for summary in run.steps.iter().map(|step| &step.summary) {
        let Some(sessions) = &summary.work.sessions else { continue };
        let time =
            |of: fn(Distribution) -> f64| optional(sessions.duration_ms.map(|spread| of(spread) / 1e3));
        grid.row([
            summary.step.to_string(),
            format!("{}/{}", sessions.finished, sessions.started),
            time(|spread| spread.p50),
            time(|spread| spread.p90),
            percent(sessions.waiting_share),
            percent(summary.cache_hit_rate),
            percent(summary.work.possible_cache_hit_rate),
        ]);
    }
    Block::Table(grid)
}

pub fn by_depth(run: &Run) -> Block {
    let mut grid = Grid::new(
        &["#", "context"],
        &["ok/sent", "TTFT p50", "TPOT p50", "E2E p50", "cache hits", "at most"],
    );
    for summary in
        run.steps.iter().map(|step| &step.summary).filter(|summary| summary.work.by_depth.len() > 1)
    {
        for depth in &summary.work.by_depth {
            let (requests, latencies) = (depth.group.requests, depth.group.latencies);
            let place = [
                summary.step.to_string(),
                depth.group.name.clone(),
                format!("{}/{}", requests.ok, requests.sent),
            ];
            let times = [latencies.ttft_ms, latencies.tpot_ms, latencies.e2e_ms].map(median);
            grid.row(
                place
                    .into_iter()
                    .chain(times)
                    .chain([depth.cache_hit_rate, depth.possible_cache_hit_rate].map(percent)),
            );
        }
    }
    Block::Table(grid)
}

pub fn over_time(run: &Run) -> Vec<Block> {
    let mut blocks = Vec::new();
    for step in run.steps.iter().filter(|step| !step.summary.over_time.windows.is_empty()) {
        blocks.push(windows(step, &run.plan().slos));
        blocks.extend(breaches(step).into_iter().map(Block::Text));
    }
    blocks
}

pub fn breaches(step: &Step) -> Vec<String> {
    let (unit_s, _, sign) = time_unit(step);
    let time = |own_s: f64| format!("{} {sign}", seconds(own_s / unit_s));
    let line = |breach: &Breach| {
        let back = breach
            .to_s
            .map(|to_s| format!("came back at {}, after {}", time(to_s), time(to_s - breach.from_s)));
        let end = back.unwrap_or("had not come back when the step ended".into());
        format!("#{}: the SLOs broke at {}, and {end}.", step.summary.step, time(breach.from_s))
    };
    step.summary.over_time.slo_breaches.iter().map(line).collect()
}

fn windows(step: &Step, slos: &[Slo]) -> Block {
    let (all, streams) = (&step.summary.over_time.windows, step.plan.mode == Mode::Stream);
    let first = if streams { Metric::Ttft } else { Metric::E2e };
    let mut figures = vec![(first, Statistic::P50), (first, tail(slos, first))];
    let has_slo = slos.iter().any(|slo| slo.limit_ms(Metric::Tpot).is_some());
    figures.extend(
        streams.then(|| (Metric::Tpot, if has_slo { tail(slos, Metric::Tpot) } else { Statistic::P50 })),
    );
    let names: Vec<String> =
        figures.iter().map(|&(metric, statistic)| figure_name(Figure::Latency(metric, statistic))).collect();
    let latencies: Vec<&str> = names.iter().map(String::as_str).collect();
    let judged: &[&str] = if all.iter().any(|window| window.slo.is_some()) { &["SLOs"] } else { &[] };
    let (unit_s, _, sign) = time_unit(step);
    let course = if all.iter().any(|window| window.replicas.is_some()) {
        ["replicas", "needed"]
    } else {
        ["done/s", "backlog"]
    };
    let mut grid =
        Grid::new(&["#"], &[&[&format!("from {sign}"), "sent/s"], &course, &latencies[..], judged].concat());
    let state = |window: &WindowSummary| match (window.breaks_slos(), window.meets_slos()) {
        (true, _) => "BROKEN",
        (_, true) => "met",
        _ => "-",
    };
    for (place, window) in all.iter().enumerate() {
        if place % all.len().div_ceil(MOST_WINDOWS) != 0
            && window.breaks_slos() == all[place - 1].breaks_slos()
        {
            continue;
        }
        let times = figures.iter().map(|&(metric, statistic)| {
            optional(window.latencies.get(metric).and_then(|all| all.get(statistic)))
        });
        let [first, second] = match window.replicas {
            Some(replicas) => {
                [replicas.to_string(), window.replicas_needed.map_or("-".into(), |needed| needed.to_string())]
            }
            None => [figure(window.requests_per_s), window.backlog.to_string()],
        };
        let load = [seconds(window.from_s / unit_s), figure(window.sent_per_s), first, second];
        grid.row(
            [step.summary.step.to_string()]
                .into_iter()
                .chain(load)
                .chain(times)
                .chain(judged.iter().map(|_| state(window).into())),
        );
    }
    Block::Table(grid)
}

/// What a reader must know before the figures.
pub fn headlines(run: &Run) -> Vec<String> {
    let never_answers = |step: &&Step| {
        step.summary.without_answer > 0 && step.summary.without_answer == step.summary.requests.ok
    };
    let guesses_random_words = |step: &&Step| {
        let workload = &step.plan.workload;
        let has_own_words = workload.dataset.is_none() || step.summary.mean_lengths.asked_input.is_some();
        has_own_words
            && workload.corpus.is_none()
            && step.summary.server.is_some_and(|server| server.speculation.is_some())
    };
    let line = |holds: fn(&&Step) -> bool, text: &str| {
        let steps: Vec<String> =
            run.steps.iter().filter(holds).map(|step| format!("#{}", step.summary.step)).collect();
        (!steps.is_empty()).then(|| format!("Warning ({}): {text}", text::excerpt(&steps.join(" "), 40)))
    };
    let lines = [
        line(
            never_answers,
            "no request reached an answer. All output was reasoning, so TTFT is not what a user waits; raise --output-tokens.",
        ),
        line(
            guesses_random_words,
            "the server decodes speculatively and the prompts are random words, so its acceptance and TPOT are not those of real text. Use --corpus or --dataset.",
        ),
    ];
    lines.into_iter().flatten().collect()
}

/// Where prompts repeat on purpose, or enough was cached to show in TTFT.
pub fn notable_hit_rate(step: &Step) -> Option<f64> {
    const NOTICEABLE: f64 = 0.05;
    /// Rows that merely begin with the same word share less.
    const BY_CHANCE: f64 = 0.01;
    let summary = &step.summary;
    let shares_prefixes = step.shares_prefixes && summary.work.possible_cache_hit_rate >= Some(BY_CHANCE);
    summary.cache_hit_rate.filter(|rate| shares_prefixes || *rate >= NOTICEABLE)
}

pub fn cache_hits(step: &Step) -> Option<String> {
    let (summary, rate) = (&step.summary, notable_hit_rate(step)?);
    // The chat template hits too, and is no part of what the prompts share.
    let most =
        summary.work.possible_cache_hit_rate.filter(|most| (100.0 * most).round() >= (100.0 * rate).round());
    let possible = most.map(|most| format!(", of a possible {}", percent(Some(most)))).unwrap_or_default();
    let source =
        if summary.cache_hit_source == Some(HitSource::Metrics) { ", by the server's metrics" } else { "" };
    Some(format!("prefix cache hit rate {}{possible}{source}", percent(Some(rate))))
}

pub fn remarks(step: &Step) -> Vec<String> {
    let (summary, work) = (&step.summary, &step.summary.work);
    let mut remarks = Vec::new();
    if summary.requests.cancelled > 0 {
        remarks.push(format!("{} cancelled by their users", summary.requests.cancelled));
    }
    remarks.extend(
        work.reasoning_share.map(|share| format!("{} of the output was reasoning", percent(Some(share)))),
    );
    remarks.extend(work.tool_calls.map(|calls| format!("{calls} tool calls")));
    match work.valid_share {
        Some(share) => remarks.push(format!("{:.1}% of {} replies were valid", share * 100.0, work.judged)),
        None if step.plan.workload.constraints.is_some() => {
            remarks.push("no reply had a tool call or an answer to check".into())
        }
        None => {}
    }
    remarks.extend(work.invalid.iter().map(|(cause, count)| format!("{count} invalid: {cause}")));
    if let Some(speculation) = summary.server.and_then(|server| server.speculation) {
        let (rate, length) = (percent(speculation.acceptance_rate), optional(speculation.acceptance_length));
        remarks.push(format!(
            "speculative decoding: {rate} of the drafted tokens accepted, {length} tokens a step"
        ));
    }
    if summary.requests.ok > 0
        && step.plan.workload.task.takes_batches()
        && summary.input_token_source.is_none()
    {
        remarks.push("no token counts, as the server reports none; --tokenizer counts the text".into());
    }
    if summary.requests.ok > 0 && step.plan.workload.task == Task::Transcribe && work.audio_s.is_none() {
        remarks.push(
            "no real-time factor, as the server gives no length of the audio; llmbench measures only WAV"
                .into(),
        );
    }
    remarks
}

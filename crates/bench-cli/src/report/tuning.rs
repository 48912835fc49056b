//! What the reports say about a tuning.

use itertools::Itertools;

use super::csv::{cell, text_cell, write};
use super::document::{Answer, Block, Document, KeyFigure, Role, Section};
use super::grid::Grid;
use super::words::{self, change, counted};
use crate::analysis::run::Run;
use crate::analysis::tuning::Confirmation;
use crate::data::text::{brief, brief_time, excerpt};
use crate::data::tuning::{Goal, Score, Trial, TrialOutcome, Tuning};
use crate::data::verdict::Verdict;

pub fn document(run: &Run, tuning: &Tuning) -> Document {
    let (ranked, range_name) =
        (tuning.ranked(), if tuning.goal == Goal::Capacity { "limit" } else { "80% range" });
    let range = |score: &Score| score.range.map(|ends| ends.map(brief).join(".."));
    let mut predicted = Grid::new(&["not started"], &["predicted", range_name, "SLOs"]);
    for (trial, score) in tuning.not_started() {
        let value = if tuning.goal == Goal::Capacity {
            words::offered(&score.load.pattern)
        } else {
            format!("{}/s", brief(score.goodput_per_s))
        };
        predicted.row([
            trial.name(),
            value,
            range(score).unwrap_or("-".into()),
            score.verdict().name().into(),
        ]);
    }
    let mut grid = Grid::new(
        &["rank", "setting", "load"],
        &["goodput/s", range_name, "tok/s", "TTFT p50", "TPOT p50", "SLOs"],
    );
    for ((trial, score), rank) in ranked.iter().zip(1..) {
        let figures = [
            Some(brief(score.goodput_per_s)),
            range(score),
            score.output_tokens_per_s.map(brief),
            score.ttft_p50_ms.map(brief_time),
            score.tpot_p50_ms.map(brief_time),
            Some(score.verdict().name().into()),
        ];
        let place = [rank.to_string(), trial.name(), words::offered(&score.load.pattern)];
        grid.row(place.into_iter().chain(figures.map(|figure| figure.unwrap_or("-".into()))));
    }
    let misses = ranked
        .iter()
        .filter_map(|(trial, score)| Some(format!("{} misses {}.", trial.name(), score.missed.as_ref()?)));
    let unranked = tuning.trials.iter().filter(|trial| tuning.best_score(trial).is_none()).map(|trial| {
        match trial.scores.iter().find_map(|score| tuning.broken_work(score)) {
            Some(defect) => format!("{} is not ranked: {defect}.", trial.name()),
            None => format!("{} {}: {}", trial.name(), trial.outcome.in_words(), cause(trial)),
        }
    });
    let command = tuning.winner().map(|(winner, _)| Block::Command(winner.command.clone()));
    let sections = vec![
        Section::new(
            "Settings",
            [Block::Table(grid)].into_iter().chain(misses.chain(unranked).map(Block::Item)),
        ),
        Section::new("Ruled out by the model", [Block::Table(predicted)]),
        Section::new("The winning command", command).titled().with_role(Role::Answer),
    ];
    Document { title: "llmbench tuning".into(), answer: answer(run, tuning), sections, ..Document::default() }
}

/// A server's last words say the most.
fn cause(trial: &Trial) -> String {
    let mut lines = trial.note.as_deref().unwrap_or_default().lines();
    excerpt(&lines.next().into_iter().chain(lines.next_back()).join(" "), 300)
}

fn answer(run: &Run, tuning: &Tuning) -> Answer {
    let slos = words::facts_of("SLOs", [run.plan().slos.iter().join(", ")]);
    let facts =
        [words::facts_of("Workload", [words::workload(&tuning.workload)]), slos, words::date(run)].concat();
    let mut answer = Answer { verdict: Some(tuning.verdict()), facts, ..Answer::default() };
    let ranked = tuning.ranked();
    match tuning.winner() {
        Some((winner, score)) => {
            let load = words::offered(&score.load.pattern);
            let best = if run.header.complete { "Best" } else { "Best so far" };
            answer.headline = match tuning.goal {
                Goal::Goodput => format!(
                    "{best}: {}, with a goodput of {} req/s.",
                    winner.name(),
                    brief(score.goodput_per_s)
                ),
                Goal::Capacity => format!("{best}: {}, with a capacity of {load}.", winner.name()),
            };
            answer.lines = match tuning.confirmation().zip(ranked.get(1)) {
                Some((confirmation, (second, _))) => confirmed(&confirmation, &second.name(), tuning.goal),
                None if tuning.not_started().next().is_some() => Vec::new(),
                None => Vec::from_iter(
                    (ranked.len() > 1).then(|| "It was not confirmed against the runner-up.".into()),
                ),
            };
            answer
                .lines
                .extend(score.undecided.then(|| "It missed no SLO, but was not shown to meet them.".into()));
            answer.lines.extend(score.doubts.iter().cloned());
            let figures = [
                ("TTFT p50", score.ttft_p50_ms.map(brief_time)),
                ("TPOT p50", score.tpot_p50_ms.map(brief_time)),
                ("throughput", score.output_tokens_per_s.map(|rate| format!("{} tok/s", brief(rate)))),
            ];
            answer.figures =
                figures.into_iter().filter_map(|(name, value)| Some(KeyFigure::new(name, value?))).collect();
            answer.figures_of = format!("At {load}");
        }
        None if tuning.trials.iter().all(|trial| trial.outcome != TrialOutcome::Measured) => {
            answer.headline = "No setting was measured.".into()
        }
        None if ranked.is_empty() && tuning.trials.iter().any(|trial| !trial.scores.is_empty()) => {
            answer.headline = "No setting did the work.".into()
        }
        None => {
            answer.headline = "No setting meets the SLOs.".into();
            answer.lines.extend(ranked.first().map(|(nearest, _)| {
                format!("{} has the most goodput. Lower the load, or rank --by capacity.", nearest.name())
            }));
        }
    }
    if run.header.complete && tuning.not_started().next().is_some() {
        let (all, started) = (tuning.settings, tuning.trials.len());
        answer.lines.push(format!(
            "The server's model ranked all {all} settings, and {started} were started; --all starts the rest."
        ));
    }
    if !run.header.complete {
        answer.verdict = Some(Verdict::Inconclusive);
        answer.lines.push(format!(
            "Incomplete: {} of {} settings were tried.",
            tuning.trials.len(),
            tuning.settings
        ));
    }
    answer
}

fn confirmed(confirmation: &Confirmation, second: &str, goal: Goal) -> Vec<String> {
    let Confirmation { turns, met: [own, other], ratio, is_clear, is_reversed } = *confirmation;
    let verdict = if is_clear { "Confirmed against" } else { "Not clearly ahead of" };
    let goodput = ratio.map(|(ratio, [low, high])| {
        format!("goodput {} ({} to {})", change(ratio), change(low), change(high))
    });
    let slos = (own < turns || other < turns).then(|| format!("SLOs met {own} times against {other}"));
    let evidence = [goodput, slos].into_iter().flatten().join(", ");
    let mut lines = vec![
        format!("{verdict} {second}, in {} each: {evidence}.", counted(turns, "more turn"))
            .replace(": .", "."),
    ];
    lines.extend(
        is_reversed.then(|| format!("{second} had led the grid, and lost when both were measured again.")),
    );
    if 2 * own <= turns {
        lines.push("It does not meet the SLOs reliably at this load.".into());
    } else if !is_clear && goal == Goal::Goodput && other == turns {
        lines.push("Either will do at this load; --by capacity shows which has more room.".into());
    }
    lines
}

/// The front in characters: a bar for each of the two speeds, which trade against each other along it.
pub fn chart(tuning: &Tuning) -> String {
    const BAR: f64 = 14.0;
    let front = tuning.front();
    let most =
        [0, 1].map(|axis| front.iter().map(|(.., speeds)| speeds[axis]).fold(f64::MIN_POSITIVE, f64::max));
    let mut grid = Grid::new(&["the front", "load", "tok/s per user", "throughput, tok/s"], &["SLOs"]);
    for (trial, score, speeds) in &front {
        let bar = |axis: usize| {
            format!(
                "{} {}",
                "#".repeat((speeds[axis] / most[axis] * BAR).round() as usize),
                brief(speeds[axis])
            )
        };
        let verdict = score.verdict().name();
        grid.row([trial.name(), words::offered(&score.load.pattern), bar(0), bar(1), verdict.into()]);
    }
    grid.render()
}

/// A row for each setting at each load.
pub fn csv(tuning: &Tuning) -> String {
    let row = |trial: &Trial, score: Option<&Score>| {
        let columns = [
            ("outcome", serde_json::json!(trial.outcome).as_str().unwrap_or_default().to_owned()),
            ("concurrency", cell(score.and_then(|score| score.load.pattern.concurrency()))),
            ("rate_per_s", cell(score.and_then(|score| score.load.pattern.rate_per_s()))),
            (
                "meets_slos",
                cell(
                    score
                        .map(|score| score.verdict() == Verdict::Pass && tuning.broken_work(score).is_none()),
                ),
            ),
            ("goodput_per_s", cell(score.map(|score| score.goodput_per_s))),
            ("output_tokens_per_s", cell(score.and_then(|score| score.output_tokens_per_s))),
            ("ttft_p50_ms", cell(score.and_then(|score| score.ttft_p50_ms))),
            ("tpot_p50_ms", cell(score.and_then(|score| score.tpot_p50_ms))),
            ("run", text_cell(trial.run.as_deref())),
        ];
        let setting =
            trial.setting.iter().map(|(name, value)| (text_cell(Some(name)), text_cell(Some(value))));
        setting.chain(columns.map(|(name, cell)| (name.to_owned(), cell))).collect::<Vec<_>>()
    };
    let mut rows = Vec::new();
    for trial in &tuning.trials {
        rows.extend(trial.scores.iter().map(|score| row(trial, Some(score))));
        rows.extend(trial.scores.is_empty().then(|| row(trial, None)));
    }
    write(rows.into_iter())
}

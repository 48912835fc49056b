//! What the reports say about the deployments of `predict --set`.

use itertools::Itertools;

use super::answer::{at_step, in_words};
use super::document::{Answer, Block, Role, Section};
use super::grid::Grid;
use super::words;
use crate::analysis::run::Run;
use crate::analysis::sizing::money;
use crate::analysis::what_if::Candidate;
use crate::data::deployment::layout_in_words;
use crate::data::metric::Figure;
use crate::data::text::{brief, brief_time};
use crate::data::verdict::Verdict;

const LAYOUT_KEYS: [&str; 2] = ["replicas", "prefill_workers"];
/// A latency past this share of its limit is within the model's usual error of it.
const NARROW: f64 = 0.88;

/// The keys whose values differ.
pub fn swept_keys<'a>(ranked: &[Candidate<'a>]) -> Vec<&'a str> {
    let keys = ranked.iter().take(1).flat_map(|first| first.predicted.settings.keys());
    keys.filter(|key| !ranked.iter().map(|own| own.predicted.settings.get(*key)).all_equal())
        .map(String::as_str)
        .collect()
}

/// `2 prefill and 5 decode workers with max_running=64`.
fn name(candidate: &Candidate) -> String {
    let (of_layout, others): (Vec<_>, Vec<_>) =
        candidate.predicted.settings.iter().partition(|(key, _)| LAYOUT_KEYS.contains(&key.as_str()));
    let layout =
        (!of_layout.is_empty()).then(|| layout_in_words(candidate.layout).unwrap_or("1 worker".into()));
    let others =
        (!others.is_empty()).then(|| others.iter().map(|(key, value)| format!("{key}={value}")).join(" "));
    layout.into_iter().chain(others).join(" with ")
}

fn cost(run: &Run, candidate: &Candidate) -> Option<String> {
    run.plan().price_per_hour.map(|price| money(price.an_hour(candidate.workers() as f64)))
}

fn described(run: &Run, candidate: &Candidate) -> String {
    let capacity = candidate.capacity.map(|_| format!(", which holds {}", words::load(&candidate.step.plan)));
    let cost = cost(run, candidate).map(|cost| format!(", at {cost} an hour"));
    name(candidate) + &capacity.unwrap_or_default() + &cost.unwrap_or_default()
}

fn why_not(candidate: &Candidate) -> Option<String> {
    let step = candidate.step;
    let worst =
        step.summary.slo.as_ref()?.checks.iter().find(|check| Some(check.verdict) == candidate.verdict)?;
    let defect = step.summary.defects.first().filter(|_| candidate.verdict != Some(Verdict::Fail));
    Some(defect.map_or_else(|| in_words(step, worst), ToString::to_string))
}

/// `ranked` has at least two.
pub fn answer(run: &Run, ranked: &[Candidate]) -> Answer {
    let (best, mut lines) = (&ranked[0], Vec::new());
    let costs_differ = !ranked.iter().map(Candidate::workers).all_equal();
    let beyond = best.predicted.beyond.first().filter(|_| best.verdict.is_none());
    lines.extend(beyond.map(|beyond| format!("That is extrapolated: {beyond}.")));
    let title = match best.verdict {
        None => "Fastest",
        Some(Verdict::Pass) if best.capacity.is_some() => "Most capacity for a worker",
        Some(Verdict::Pass) if costs_differ => "Cheapest that meets the SLOs",
        Some(Verdict::Pass) => "Best within the SLOs",
        Some(Verdict::Inconclusive) => "None is shown to meet the SLOs. The likeliest",
        Some(Verdict::Fail) => "None meets the SLOs. The nearest",
    };
    if best.verdict > Some(Verdict::Pass) {
        lines.extend(why_not(best).map(|cause| format!("There, {cause}.")));
    } else {
        let next = ranked.get(1).filter(|next| next.verdict == best.verdict);
        lines.extend(next.map(|next| {
            let is_waste = next.workers() == best.workers()
                && next.capacity == best.capacity
                && next.is_as_fast_as(best);
            format!(
                "Next best: {}{}.",
                described(run, next),
                if is_waste { ", which gains nothing" } else { "" }
            )
        }));
        let cheaper =
            ranked.iter().filter(|other| other.workers() < best.workers() && best.capacity.is_none());
        let nearest = cheaper.min_by_key(|other| (other.verdict, best.workers() - other.workers()));
        lines.extend(nearest.and_then(|other| {
            let outcome = if other.verdict? == Verdict::Fail { "misses them" } else { "may hold too, but" };
            Some(format!("A cheaper one, {}, {outcome}: {}.", name(other), why_not(other)?))
        }));
        if let Some((slo, share)) =
            best.step.summary.tightest_slo().filter(|(_, share)| *share > NARROW && best.capacity.is_none())
        {
            lines.push(format!(
                "It meets {slo} with only {:.0}% to spare, so measure it before you rely on it.",
                (1.0 - share) * 100.0
            ));
        }
    }
    lines.extend(run.header.capacity.iter().map(|capacity| capacity.summary.clone()));
    let headline = format!("{title}: {}.", described(run, best));
    Answer { lines, ..at_step(run, best.step, best.verdict, headline) }
}

pub fn ranking(run: &Run, ranked: &[Candidate]) -> Section {
    let (keys, slos) = (swept_keys(ranked), &run.plan().slos);
    let own = slos.iter().find(|slo| matches!(slo.figure, Figure::Latency(..)));
    let own_name = own.map(|slo| words::figure_of(slo.class.as_deref(), slo.figure));
    let has_hits = ranked.iter().any(|own| own.step.shares_prefixes);
    let columns = [
        run.header.capacity.as_ref().map(|_| "capacity"),
        run.plan().price_per_hour.map(|_| "an hour"),
        own_name.as_deref(),
        Some("mean TTFT ms"),
        Some("TPOT"),
        has_hits.then_some("hits"),
        Some(if slos.is_empty() { "tok/s" } else { "SLOs" }),
    ];
    let mut grid = Grid::new(&keys, &columns.iter().flatten().copied().collect_vec());
    for candidate in ranked {
        let summary = &candidate.step.summary;
        let cells = [
            candidate.capacity.map(|_| words::load(&candidate.step.plan)),
            cost(run, candidate),
            own.and_then(|slo| summary.value_for(slo)).map(brief_time),
            candidate.predicted.range.ttft_ms.map(|ends| ends.map(brief).join("..")),
            summary.latencies.tpot_ms.map(|tpot| brief_time(tpot.mean)),
            summary.cache_hit_rate.map(|share| format!("{:.0}%", share * 100.0)),
            candidate.verdict.map(|verdict| verdict.name().into()).or(summary.output_tokens_per_s.map(brief)),
        ];
        let cells = cells.into_iter().zip(columns).filter(|(_, name)| name.is_some());
        let values = keys.iter().map(|key| candidate.predicted.settings.get(*key).cloned());
        grid.row(values.chain(cells.map(|(cell, _)| cell)).map(|cell| cell.unwrap_or("-".into())));
    }
    let extrapolated = ranked.iter().filter(|own| !own.predicted.beyond.is_empty()).collect_vec();
    let doubt = extrapolated.first().map(|first| {
        format!(
            "{} of {} are extrapolated, such as {}: {}.",
            extrapolated.len(),
            ranked.len(),
            name(first),
            first.predicted.beyond.join("; ")
        )
    });
    let next = run.header.prediction.iter().flat_map(|made| &made.measure_next).filter(|_| doubt.is_some());
    let next = next
        .map(|flags| format!("The measurement that would help most: llmbench sweep --url URL {flags}"))
        .collect_vec();
    let notes = ["The best comes first. A mean TTFT is given as its 80% range.".to_owned()]
        .into_iter()
        .chain(doubt)
        .chain(next);
    Section::new("Deployments", [Block::Table(grid)].into_iter().chain(notes.map(Block::Text)))
}

/// Of the best deployment, or of the only one.
pub fn flags(ranked: &[Candidate]) -> Section {
    let best = ranked.first().filter(|best| ranked.len() == 1 || best.verdict != Some(Verdict::Fail));
    let flags = best.map(|best| best.predicted.flags.join(" ")).filter(|flags| !flags.is_empty());
    Section::new("As the server's flags", flags.map(Block::Command)).titled().with_role(Role::Answer)
}

pub fn assumptions(run: &Run) -> Section {
    let all =
        run.header.prediction.iter().flat_map(|made| &made.steps).flat_map(|step| &step.assumes).unique();
    Section::new("Assumed, with wider ranges", all.map(|words| Block::Item(words.clone()))).titled()
}

//! Whether a step's work was really done.

use super::garbage::{flawed, garbage};
use crate::analysis::stats::{Step, Tokens};
use crate::data::defect::{Defect, DefectKind::*};
use crate::data::header::Header;
use crate::data::metric::Figure;
use crate::data::slo::Slo;
use crate::data::text::brief_time;
use crate::data::units::to_ms;

/// With more of the prompts' tokens cut off, a gate's usual limit could be met by that alone.
const MOST_PROMPT_MISSING: f64 = 0.05;
/// A few answers may meet the end of the context.
const MOST_ANSWER_MISSING: f64 = 0.1;
/// Real models break a schema now and then. One that mostly does is not following it.
const LEAST_VALID: f64 = 0.5;
/// The share of their time for which users may be kept out. It is well within what a search resolves.
const MOST_KEPT_OUT: f64 = 0.02;
/// Whoever accepts this share of errors measures a server that sheds load on purpose, and the waits that follow.
const MEANT_TO_SHED: f64 = 0.25;
/// A stall of llmbench spoils a step if it is longer than a busy machine's hiccup, and than this share of the step.
const SHORTEST_STALL_MS: f64 = 1000.0;
const MOST_STALLED: f64 = 0.05;

/// Judges the last of a run's steps. Its answers can also show that an earlier step's were garbage.
pub fn judge_newest(header: &Header, steps: &mut [Step]) {
    let Some(newest) = steps.last() else { return };
    let mut found = garbage_beside(newest, steps);
    let own = of_the_server(newest, &header.plan.slos).chain(of_the_measurement(newest, header));
    found.extend(own.map(|defect| (steps.len() - 1, defect)));
    for (index, defect) in found {
        let summary = &mut steps[index].summary;
        let is_known = summary.defects.iter().any(|known| known.kind == defect.kind);
        if !is_known && !defect.kind.is_among(&header.plan.gate.allow) {
            summary.add_defect(defect);
        }
    }
}

fn garbage_beside(newest: &Step, steps: &[Step]) -> Vec<(usize, Defect)> {
    // A sound repeat tells nothing new of other steps, and a long run has thousands.
    if newest.summary.flawed_answers.is_empty() && newest.plan.repeat > 0 {
        return Vec::new();
    }
    let own: Vec<&Step> = steps.iter().filter(|step| step.plan.target == newest.plan.target).collect();
    let Some((flaw, showing)) = garbage(&own) else { return Vec::new() };
    let defect = |step: &Step| {
        let (count, answers) = flawed(&[step], flaw);
        (step.summary.step, Defect::new(CorruptOutput, format!("{count} of {answers} answers were corrupt")))
    };
    showing.into_iter().map(defect).collect()
}

/// What is left of a request on average and what it was to be, if more than that share is missing.
fn cut_to(tokens: Tokens, most_missing: f64) -> Option<[f64; 2]> {
    (tokens.missing > most_missing * tokens.asked)
        .then(|| [tokens.asked - tokens.missing, tokens.asked].map(|sum| sum / tokens.requests as f64))
}

fn of_the_server(step: &Step, slos: &[Slo]) -> impl Iterator<Item = Defect> {
    let (summary, shortfall) = (&step.summary, step.shortfall);
    // An SLO says how much of either the user accepts.
    let accepts = |figure, share| {
        slos.iter().any(|slo| slo.class.is_none() && slo.figure == figure && slo.is_met_by(share))
    };
    let prompts = cut_to(shortfall.prompts, MOST_PROMPT_MISSING)
        .map(|[read, sent]| format!("the server read {read:.0} tokens of prompts of {sent:.0}"));
    let answers = cut_to(shortfall.answers, MOST_ANSWER_MISSING)
        .map(|[made, asked]| format!("answers were cut short, to {made:.0} of {asked:.0} tokens"));
    let invalid = (summary.work.valid_share)
        .filter(|share| *share < LEAST_VALID && !accepts(Figure::Valid, *share))
        .map(|share| format!("only {:.0}% of the replies were valid", share * 100.0));
    let down =
        step.ends.iter().find_map(|end| Some(format!("the server went down: {}", end.server_down.as_ref()?)));
    let unserved = (summary.concurrency.zip(summary.duration_s))
        .map(|(users, seconds)| (shortfall.kept_out_s / seconds / f64::from(users)).min(1.0))
        .filter(|share| *share > MOST_KEPT_OUT && down.is_none())
        .filter(|share| !accepts(Figure::Errors, share.min(MEANT_TO_SHED)))
        .map(|share| format!("users were refused and waited for {:.0}% of their time", share * 100.0));
    let miscounts =
        (summary.implausible_counts > 0).then(|| "the server's token counts cannot be right".into());
    [
        (TruncatedPrompt, prompts),
        (InvalidReplies, invalid),
        (UnservedUsers, unserved),
        (ShortOutput, answers),
        (ImplausibleCounts, miscounts),
        (ServerDown, down),
    ]
    .into_iter()
    .filter_map(|(kind, detail)| Some(Defect::new(kind, detail?)))
}

/// A stall comes last, since it takes back even a failure.
fn of_the_measurement(step: &Step, header: &Header) -> impl Iterator<Item = Defect> + use<> {
    let summary = &step.summary;
    let beyond = header.prediction.as_ref().and_then(|prediction| {
        let doubt = prediction.server_model.fit.doubt.as_ref();
        let beyond =
            || Some(format!("it is extrapolated: {}", prediction.steps.get(summary.step)?.beyond.first()?));
        doubt.map(|doubt| format!("the model does not explain its source: {doubt}")).or_else(beyond)
    });
    let lost_ms = to_ms(step.ends.iter().filter_map(|end| end.lost_to_stall_us).max().unwrap_or(0));
    let stall_ms = summary.client.loop_lateness_max_ms.unwrap_or(0.0).max(lost_ms);
    let whole_ms = summary.duration_s.unwrap_or(0.0) * 1e3 + lost_ms;
    let stall = (stall_ms > SHORTEST_STALL_MS.max(MOST_STALLED * whole_ms))
        .then(|| format!("llmbench itself stood still for {}", brief_time(stall_ms)));
    [
        (Incomplete, (!summary.complete).then(|| "the step is incomplete".into())),
        (PoorOverlap, summary.overlaps_poorly().then(|| "the shards overlap poorly".into())),
        (Extrapolated, beyond),
        (ClientStalled, stall),
    ]
    .into_iter()
    .filter_map(|(kind, detail)| Some(Defect::new(kind, detail?)))
}

//! `prefix-cache-miss`: a long prefix that the server has just seen is computed again.

use serde_json::json;

use crate::analysis::findings::advice::settings;
use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, finished, first_output_ms, lateness_explains, least, numbers};
use crate::analysis::findings::signals::repeats::counts_are_hits;
use crate::analysis::stats::{Step, known_total, median, quantile};
use crate::data::experiment::Experiment;
use crate::data::plan::StepPlan;
use crate::data::record::Record;
use crate::data::server_notes::Software::*;
use crate::data::text::milliseconds;
use crate::data::units::Lengths;

/// Caches work in blocks, and a shorter prefix may not fill one.
const SHORTEST_PREFIX: u32 = 200;
/// A cache that saves less than this share of what it could is not doing its job.
const LEAST_SAVING: f64 = 0.55;
/// No noise saves this share, so some cache is at work.
const SOME_SAVING: f64 = 0.3;
/// The hit rate in the server's metrics from which a miss is not called. Other traffic may have a part in it.
const LEAST_PUBLISHED: f64 = 0.5;
/// By the server's own count, which no noise touches but a busy cache's evictions lower.
const LEAST_CACHED: f64 = 0.3;
const FEWEST_REPEATS: usize = 3;

pub fn judge(scope: &Scope) -> Outcome {
    if scope.target.extra_body.as_ref().is_some_and(|body| body["cache_prompt"] == false) {
        return Outcome::unknown("the requests turn the cache off");
    }
    if !scope.target.replicas.is_empty() {
        return Outcome::unknown("llmbench itself sent the prefixes to several replicas");
    }
    let steps = scope.of(Experiment::Prefixes);
    let (identical, sharing): (Vec<&Step>, Vec<&Step>) =
        steps.iter().filter(|step| prefix(step).is_some()).partition(|step| is_identical(step));
    let Some(tokens) = sharing.iter().filter_map(|step| prefix(step)).max() else {
        return Outcome::unknown("no prompts with a long shared prefix were answered");
    };
    let repeats: Vec<&Record> = sharing.iter().flat_map(|step| repeats(step)).collect();
    let counted = known_total(repeats.iter().map(|record| record.cached_tokens))
        .zip(known_total(repeats.iter().map(|record| record.cached_tokens.map(|_| record.shared_tokens))))
        .filter(|_| repeats.len() >= FEWEST_REPEATS && counts_are_hits(scope))
        .map(|(cached, shared)| cached as f64 / shared.max(1) as f64);
    let timed = Timing::of(&steps, &sharing);
    let published = median(sharing.iter().filter_map(|step| step.summary.server?.prefix_hit_rate));
    let seen = match (&timed, counted) {
        (Some(timed), _) if timed.saving() >= LEAST_SAVING => {
            let [repeat, new] = [timed.repeat_ms, timed.new_ms].map(milliseconds);
            return Outcome::Passed(format!(
                "a known prefix of {tokens} tokens took {repeat}, a new one {new}"
            ));
        }
        (_, Some(share)) if share >= 0.5 => {
            return Outcome::Passed(format!(
                "the server counted {:.0}% of a known prefix as cached",
                share * 100.0
            ));
        }
        _ if published >= Some(LEAST_PUBLISHED) && scope.is_diagnosis() && counted.is_none() => {
            return Outcome::unknown("a known prefix saved little time, but the server's metrics count hits");
        }
        (Some(timed), _) if timed.saving() >= SOME_SAVING => {
            return Outcome::Unknown(format!(
                "a known prefix saved only {:.0}% of a long prompt's time; tokenizing or a transfer may take the rest",
                100.0 * timed.saving()
            ));
        }
        (Some(timed), _) => format!(
            "A prompt whose first {tokens} tokens the server had just seen took {} to its first output, a new one \
             {} and a short one {}",
            milliseconds(timed.repeat_ms),
            milliseconds(timed.new_ms),
            milliseconds(timed.short_ms)
        ),
        // A diagnosis has timed it, and found that there was nothing to save.
        (None, Some(share)) if share < LEAST_CACHED && !scope.is_diagnosis() => format!(
            "Of a shared prefix of {tokens} tokens, the server counted {:.0}% as cached in {} repeats",
            share * 100.0,
            repeats.len()
        ),
        (None, _) => {
            return Outcome::unknown(
                "a long prompt took too little longer than a short one to show a saving",
            );
        }
    };
    let is_ambiguous =
        counted.is_none() && timed.as_ref().is_some_and(|timed| timed.saving() >= SOME_SAVING / 10.0);
    let only_identical = Timing::of(&steps, &identical).is_some_and(|timed| timed.saving() >= LEAST_SAVING);
    let cause = if only_identical {
        "Identical prompts were faster, so the server reuses whole prompts only"
    } else if is_ambiguous && scope.is_diagnosis() {
        "Repeats saved little, so prefix reuse is off or broken, unless tokenizing takes most of that time"
    } else if scope.is_diagnosis() {
        "No repeat was faster, so prefix reuse is off or broken"
    } else {
        "Prefix reuse is off or broken, or the requests reach different replicas"
    };
    let finding = Details {
        severity: Severity::Warning,
        message: format!("{seen}. {cause}."),
        evidence: json!({
            "prefix_tokens": tokens,
            "cached_share": counted,
            "new_ms": timed.as_ref().map(|timed| timed.new_ms),
            "repeat_ms": timed.as_ref().map(|timed| timed.repeat_ms),
            "only_identical": only_identical,
        }),
        advice: if published > Some(0.0) || only_identical {
            "The cache is on, so check that it has room, and that nothing that changes stands before the prefix.".into()
        } else {
            format!(
                "Turn it on{}, and check that no gateway puts a time or an id before the prompt.",
                settings(
                    scope,
                    &[
                        (Vllm, "--enable-prefix-caching"),
                        (Sglang, "leave out --disable-radix-cache"),
                        (
                            TensorrtLlm,
                            "enable_kv_cache_reuse, in an engine built with --use_paged_context_fmha enable"
                        ),
                        (LlamaCpp, "cache_prompt"),
                        (Llmbench, "leave out --no-prefix-reuse"),
                    ]
                )
            )
        },
        steps: numbers(&sharing),
    };
    let finding = match &timed {
        Some(timed) => finding.costing(timed.savable_ms / timed.new_ms, "such a prompt's TTFT"),
        None => finding,
    };
    let saving_ms = timed.map(|timed| timed.new_ms - timed.short_ms);
    Outcome::found_unless(saving_ms.is_some_and(|ms| lateness_explains(&sharing, ms)), finding)
        .only_likely_if(is_ambiguous)
}

fn prefix(step: &Step) -> Option<u32> {
    let prefix = step.plan.workload.shared_prefix.filter(|_| step.summary.requests.ok > 0)?;
    Some(prefix.tokens).filter(|tokens| *tokens >= SHORTEST_PREFIX)
}

fn is_identical(step: &Step) -> bool {
    matches!(step.plan.workload.input_tokens, Some(Lengths::Fixed(tokens)) if prefix(step) >= Some(tokens))
}

/// The requests that were sent when the server had surely seen their prefix.
fn repeats(step: &Step) -> Vec<&Record> {
    let groups = step.plan.workload.shared_prefix.map_or(1, |prefix| prefix.groups.max(1)) as usize;
    let sharing = || finished(step).filter(|record| record.turn == 0 && record.shared_tokens > 0);
    // Groups are drawn at random, so it takes a few rounds to have met nearly all.
    let first_meetings = if groups == 1 { 1 } else { groups.saturating_mul(3) };
    let known_at = sharing().take(first_meetings).filter_map(|record| record.chunks_us.first()).max();
    sharing().filter(|record| known_at.is_some_and(|known| record.start_us >= *known)).collect()
}

/// The first output's time with nothing else in flight.
struct Timing {
    short_ms: f64,
    new_ms: f64,
    repeat_ms: f64,
    savable_ms: f64,
}

impl Timing {
    fn of(all: &[&Step], sharing: &[&Step]) -> Option<Self> {
        let is_alone = |step: &&&Step| step.summary.peak_in_flight == 1;
        let sharing: Vec<&Step> = sharing.iter().filter(is_alone).copied().collect();
        let StepPlan { workload, mode, .. } = &sharing.first()?.plan;
        let (Some(Lengths::Fixed(length)), Some(prefix)) = (workload.input_tokens, workload.shared_prefix)
        else {
            return None;
        };
        let alike = || {
            all.iter().filter(is_alone).filter(|step| {
                (step.plan.workload.output_tokens, step.plan.mode) == (workload.output_tokens, *mode)
            })
        };
        let (mut short, mut new, mut repeat) = (Vec::new(), Vec::new(), Vec::new());
        for step in alike() {
            let mut sharing_before = step.plan.load.warmup > 0;
            for record in finished(step).filter(|record| record.turn == 0) {
                let (Some(asked), Some(ms)) = (record.asked_input_tokens, first_output_ms(record)) else {
                    continue;
                };
                let is_repeat = record.shared_tokens > 0 && std::mem::replace(&mut sharing_before, true);
                match asked {
                    _ if asked <= length / 4 => short.push(ms),
                    _ if asked != length => {}
                    _ if !is_repeat => new.push(ms),
                    _ if prefix.groups == 1 && step.plan.workload == *workload => repeat.push(ms),
                    _ => {}
                }
            }
        }
        (repeat.len() >= FEWEST_REPEATS.min(2 * sharing.len())).then_some(())?;
        let (short_ms, new_ms) = (least(short)?, least(new)?);
        // The part of a new prompt's time that a cache could save.
        let savable = (new_ms - short_ms) * (f64::from(prefix.tokens) / f64::from(length)).min(1.0);
        let repeat_ms = quantile(repeat, 0.15)?;
        (savable >= (0.25 * new_ms).max(10.0) && 2 * prefix.tokens >= length).then_some(Self {
            savable_ms: savable,
            short_ms,
            new_ms,
            repeat_ms,
        })
    }

    fn saving(&self) -> f64 {
        (self.new_ms - self.repeat_ms) / self.savable_ms
    }
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, one_after_another, wording};
    use crate::analysis::run::Run;
    use crate::data::plan::SharedPrefix;

    fn prefixes(short_ms: Option<u64>, repeat_ms: u64, cached_tokens: Option<u32>) -> Run {
        let mut plan = closed(1, 2000, 2);
        plan.workload.shared_prefix = Some(SharedPrefix { tokens: 1800, share: 1.0, groups: 1 });
        let first_ms = |place| if place == 0 { 300 } else { repeat_ms };
        let mut records = one_after_another(4, 2000, |place| vec![first_ms(place), first_ms(place) + 10]);
        records
            .iter_mut()
            .for_each(|record| (record.shared_tokens, record.cached_tokens) = (1800, cached_tokens));
        let short = short_ms.map(|ms| (closed(1, 50, 2), one_after_another(2, 50, |_| vec![ms, ms + 10])));
        Run::of([(plan, records)].into_iter().chain(short).collect())
    }

    #[test]
    fn a_miss_shows_in_times_or_in_counts() {
        insta::assert_snapshot!(
            wording(&prefixes(Some(20), 298, None)) + &wording(&prefixes(None, 298, Some(0)))
        );
    }

    #[test]
    fn a_saving_outweighs_the_counts_and_a_fixed_wait_proves_nothing() {
        assert_eq!(codes(&prefixes(Some(20), 60, Some(0))), [""; 0]);
        assert_eq!(codes(&prefixes(Some(295), 300, None)), [""; 0]);
    }
}

//! `prefix-cache-miss`: a long prefix that the server has just seen is computed again.

use super::{cache_blind_routing, cache_eviction, frontend_blocked};
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::remedy::{Remedy, flags};
use crate::analysis::findings::signals::repeats::{HIT, MISS, Repeats, counts_are_hits, prefix_tokens};
use crate::data::what_if::Change;

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_load("prefix-cache-miss", judge).tested_by(&[Prefixes]).harms(&[Waits]);

fn judge(scope: &Scope) -> Outcome {
    let is_off = scope.target.extra_body.as_ref().is_some_and(|body| body["cache_prompt"] == false);
    require(!is_off, "the requests turn the cache off")?;
    require(scope.target.replicas.is_empty(), "llmbench itself sent the prefixes to several replicas")?;
    let (identical, lone): (Vec<Repeats>, Vec<Repeats>) =
        Repeats::all(scope).into_iter().partition(|one| one.is_whole_prompt);
    let mut steps = scope.of(&[Prefixes]);
    steps.retain(|step| {
        (prefix_tokens(step).is_some() || step.shares_prefixes)
            && identical.iter().all(|one| !std::ptr::eq(one.step, *step))
    });
    let tokens = steps.iter().flat_map(|step| finished(step)).map(|record| record.shared_tokens).max();
    let tokens = tokens.ok_or("no prompts with a long shared prefix were answered")?;
    let (saving, counted) = (best_saving(&lone), counted(&steps).filter(|_| counts_are_hits(scope)));
    let published = median(steps.iter().filter_map(|step| step.summary.server?.prefix_hit_rate));
    let times = lone
        .iter()
        .find_map(|one| one.short_and_new_ms)
        .zip(quantile(lone.iter().flat_map(|one| one.times_ms.clone()), QUICK));
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    let seen = match (saving.zip(times), counted) {
        (Some((HIT.., ([_, new_ms], repeat_ms))), _) => {
            let [repeat, new] = [repeat_ms, new_ms].map(milliseconds);
            return passed(format!("a known prefix of {tokens} tokens took {repeat}, a new one {new}"));
        }
        (_, Some(share @ HIT..)) => {
            return passed(format!("the server counted {} of a known prefix as cached", percent(share)));
        }
        (_, None) if published >= Some(HIT) => {
            Err("a known prefix saved little time, but the server's metrics count hits")?
        }
        (Some((share @ MISS.., _)), _) => Err(format!(
            "a known prefix saved only {} of a prompt's time; tokenizing or a transfer may take the rest",
            percent(share)
        ))?,
        (Some((_, ([short_ms, new_ms], repeat_ms))), _) => {
            rule_out_lag(&steps, |step| was_late(step, new_ms - short_ms))?;
            let [repeat, new, short] = [repeat_ms, new_ms, short_ms].map(milliseconds);
            format!(
                "A prompt whose first {tokens} tokens the server had just seen took {repeat} to its first output, a \
                 new one {new} and a short one {short}"
            )
        }
        // A diagnosis has timed it, and found that there was nothing to save.
        _ if scope.is_diagnosis() => {
            Err("a long prompt took too little longer than a short one to show a saving")?
        }
        _ => {
            let fitted =
                || scope.model().filter(|model| model.figures.fit.explains_run)?.figures.prefix_reuse;
            let share = counted
                .or_else(fitted)
                .filter(|share| *share < MISS)
                .ok_or("nothing shows what a prefix saved")?;
            format!("Of shared prefixes of up to {tokens} tokens, the server reused {}", percent(share))
        }
    };
    if scope.shows(&cache_blind_routing::RULE) || scope.shows(&cache_eviction::RULE) {
        return passed("the cache works; its misses have another cause");
    }
    // No cache saves the tokenizing.
    scope.rule_out_if(counted.is_none() && saving >= Some(QUICK * MISS), &frontend_blocked::RULE)?;
    let only_identical = best_saving(&identical) >= Some(HIT);
    let cause = match only_identical {
        true => "Identical prompts were faster, so the server reuses whole prompts only",
        false if scope.is_diagnosis() => "Prefix reuse is off or broken",
        false => "Prefix reuse is off or broken, or the requests reach different replicas",
    };
    let others = [
        (Sglang, "without --disable-radix-cache"),
        (TensorrtLlm, "enable_kv_cache_reuse"),
        (Llmbench, "without --no-prefix-reuse"),
    ];
    let advice = match published > Some(0.0) || only_identical {
        true => "The cache is on, so check that it has room, and that nothing that changes stands before the prefix.".into(),
        false => format!(
            "Turn it on{}, and check that no gateway puts a time or an id before the prompt.",
            flags(scope, Change::PrefixCache(true), &others)
        ),
    };
    let evidence = json!({"prefix_tokens": tokens, "cached_share": counted, "only_identical": only_identical,
                          "new_ms": times.map(|own| own.0[1]), "repeat_ms": times.map(|own| own.1)});
    let finding = Finding::new(format!("{seen}. {cause}."), advice, evidence, &steps);
    Ok(
        match (Remedy::for_users_load(scope, &[Change::PrefixCache(true)]).filter(Remedy::gains_hits), times)
        {
            (Some(remedy), _) => remedy.cures(finding),
            (_, Some(([short_ms, new_ms], _))) => {
                finding.costing(1.0 - short_ms / new_ms, "such a prompt's TTFT")
            }
            _ => finding,
        },
    )
}

fn best_saving(all: &[Repeats]) -> Option<f64> {
    let savings = all.iter().flat_map(|one| one.timed.iter().copied()).collect_vec();
    quantile(savings.iter().copied(), 1.0 - QUICK).filter(|_| savings.len() > 1)
}

/// The part of their prefixes that the server counted as cached, for the requests that came when it had surely seen them.
fn counted(steps: &[&Step]) -> Option<f64> {
    let mut shares = Vec::new();
    for step in steps {
        let sharing = || finished(step).filter(|record| record.shared_tokens > 0);
        let firsts =
            sharing().unique_by(|record| record.prefix_group).filter_map(|record| record.chunks_us.first());
        let known_at = firsts.max().copied().unwrap_or(Micros::MAX);
        let repeats = sharing().filter(|record| record.start_us >= known_at);
        shares.extend(
            repeats.filter_map(|one| Some(f64::from(one.cached_tokens?) / f64::from(one.shared_tokens))),
        );
    }
    mean(shares.iter().copied()).filter(|_| shares.len() > 2)
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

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

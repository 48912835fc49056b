//! `prefix-cache-miss`: a long prefix that the server has just seen is computed again.

use crate::analysis::findings::prelude::*;

rule!("prefix-cache-miss", EachLoad(judge), experiments: &[Prefixes], harms: &[Waits]);

const CURE: Change = Change::PrefixCache(true);

fn judge(scope: &Scope) -> Outcome {
    let is_off = scope.target.extra_body.as_ref().is_some_and(|body| body["cache_prompt"] == false);
    require!(!is_off, "the requests turn the cache off");
    require!(scope.target.replicas.is_empty(), "llmbench itself sent the prefixes to several replicas");
    let mut lone = Repeats::all(scope);
    let identical = lone.extract_if(.., |own| own.is_whole_prompt).collect_vec();
    let steps = scope.of(&[Prefixes]).those(|step| prefix_tokens(step).is_some() || step.shares_prefixes);
    let steps = steps.those(|step| identical.iter().all(|one| one.step.number() != step.number()));
    let tokens = all_finished(&steps).map(|record| record.shared_tokens).max();
    let tokens = tokens.ok_or("no prompts with a long shared prefix were answered")?;
    let (saving, counted) = (best_saving(&lone), counted(&steps).filter(|_| counts_are_hits(scope)));
    let published = median(steps.each(|step| step.server?.prefix_hit_rate));
    let repeat_ms = quantile(lone.iter().flat_map(|one| &one.times_ms), QUICK);
    let times = lone.iter().find_map(|one| one.short_and_new_ms).zip(repeat_ms).map(|([a, b], c)| [a, b, c]);
    let [short, new, repeat] = times.unwrap_or_default().map(milliseconds);
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    let seen = match (saving.zip(times), counted) {
        (Some((HIT.., _)), _) => pass!("a known prefix of {tokens} tokens took {repeat}, a new one {new}"),
        (_, Some(share @ HIT..)) => {
            pass!("the server counted {} of a known prefix as cached", percent(share))
        }
        (_, None) if published >= Some(HIT) => {
            unknown!("a known prefix saved little time, but the server's metrics count hits")
        }
        (Some((share @ MISS.., _)), _) => {
            let rest = "tokenizing or a transfer may take the rest";
            unknown!("a known prefix saved only {} of a prompt's time; {rest}", percent(share))
        }
        (Some((_, [short_ms, new_ms, _])), _) => {
            rule_out_lag(&steps, |step| was_late(step, new_ms - short_ms))?;
            format!(
                "A prompt whose first {tokens} tokens the server had just seen took {repeat} to its first output, a \
                 new one {new} and a short one {short}"
            )
        }
        (None, _) => {
            // A diagnosis has timed it, and found that there was nothing to save.
            require!(!scope.is_diagnosis(), "a long prompt was too quick to show a saving");
            let fitted = || scope.model().filter(|own| own.figures.fit.explains_run)?.figures.prefix_reuse;
            let share = counted.or_else(fitted).unwrap_or(1.0);
            require!(share < MISS, "nothing shows what a prefix saved");
            format!("Of shared prefixes of up to {tokens} tokens, the server reused {}", percent(share))
        }
    };
    if scope.shows(&cache_blind_routing::RULE) || scope.shows(&cache_eviction::RULE) {
        pass!("the cache works; its misses have another cause");
    }
    // No cache saves the tokenizing.
    scope.rule_out_if(counted.is_none() && saving >= Some(QUICK * MISS), &frontend_blocked::RULE)?;
    let only_identical = best_saving(&identical) >= Some(HIT);
    let cause = match only_identical {
        true => "Identical prompts were faster, so the server reuses whole prompts only",
        false if scope.is_diagnosis() => "Prefix reuse is off or broken",
        false => "Prefix reuse is off or broken, or the requests reach different replicas",
    };
    let advice = advice(scope, published > Some(0.0) || only_identical);
    let evidence = json!({"prefix_tokens": tokens, "cached_share": counted, "only_identical": only_identical,
                          "new_ms": times.map(|own| own[1]), "repeat_ms": times.map(|own| own[2])});
    let finding = Finding::new(format!("{seen}. {cause}."), advice, evidence, &steps);
    Ok(match (Remedy::for_users_load(scope, &[CURE]).filter(Remedy::gains_hits), times) {
        (Some(remedy), _) => remedy.cures(finding),
        (_, Some([short_ms, new_ms, _])) => finding.costing(1.0 - short_ms / new_ms, "such a prompt's TTFT"),
        _ => finding,
    })
}

fn advice(scope: &Scope, is_on: bool) -> String {
    if is_on {
        return "The cache is on, so check that it has room, and that nothing that changes stands before the prefix.".into();
    }
    let (sglang, own) = ("without --disable-radix-cache", "without --no-prefix-reuse");
    let on = flags(scope, CURE, &[(Sglang, sglang), (TensorrtLlm, "enable_kv_cache_reuse"), (Llmbench, own)]);
    format!("Turn it on{on}, and check that no gateway puts a time or an id before the prompt.")
}

fn best_saving(all: &[Repeats]) -> Option<f64> {
    let savings = all.iter().flat_map(|one| &one.timed);
    quantile(savings.clone(), 1.0 - QUICK).filter(|_| savings.count() > 1)
}

/// The part of their prefixes that the server counted as cached, for the requests that came when it had surely seen them.
fn counted(steps: &[&Step]) -> Option<f64> {
    let shares = steps.iter().flat_map(|step| {
        let sharing = finished(step).filter(|record| record.shared_tokens > 0).collect_vec();
        let firsts = sharing.iter().unique_by(|one| one.prefix_group).filter_map(|one| one.chunks_us.first());
        let known_at = firsts.max().copied().unwrap_or(Micros::MAX);
        let repeats = sharing.those(|record| record.start_us >= known_at);
        repeats.each(|one| Some(f64::from(one.cached_tokens?) / f64::from(one.shared_tokens)))
    });
    mean(shares.clone()).filter(|_| shares.count() > 2)
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn prefixes(short_ms: Option<u64>, repeat_ms: u64, cached: Option<u32>) -> Run {
        let long = repeated(4, 1800, |place| (if place == 0 { 300 } else { repeat_ms }, cached));
        run_of([long].into_iter().chain(short_ms.map(|ms| in_turn(2, 50, 2, |_, token| ms + 10 * token))))
    }

    #[test]
    fn a_miss_shows_in_times_or_in_counts() {
        assert_snapshot!(wording(&prefixes(Some(20), 298, None)) + &wording(&prefixes(None, 298, Some(0))));
        assert_eq!(codes(&prefixes(Some(20), 60, Some(0))), NOTHING, "a saving outweighs the counts");
        assert_eq!(codes(&prefixes(Some(295), 300, None)), NOTHING, "a fixed wait proves nothing");
    }
}

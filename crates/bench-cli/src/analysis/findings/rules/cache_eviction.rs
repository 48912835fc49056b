//! `cache-eviction`: prefixes that were cached are gone when they come again.

use crate::analysis::findings::prelude::*;

rule!("cache-eviction", EachLoad(judge), harms: &[Waits, Pace]);

fn judge(scope: &Scope) -> Outcome {
    let shares = scope.of(&[GivenLoad]).iter().any(|step| step.shares_prefixes);
    require!(shares, "the load shares no prefixes");
    let (remedy, tokens) = larger_cache(scope).ok_or("the model shows no cache's size")?;
    let (title, [now, then], needed) = (title(remedy.step), remedy.hits_in_percent(), remedy.change);
    // A cache that gives no hit at all is more likely switched off.
    if !remedy.gains_hits() || now < 1.0 {
        pass!("a larger cache would raise the hits only from {now:.0}% to {then:.0}%");
    }
    let message = format!(
        "At {title}, {now:.0}% of the prompt tokens came from the cache, where {then:.0}% could. Prefixes are evicted \
         before they come again: a worker's cache holds {tokens} tokens, and about {needed} would keep them."
    );
    let needed_tokens = needed.to_string().parse::<u64>().ok();
    let evidence = json!({"kv_tokens": tokens, "needed_kv_tokens": needed_tokens, "hit_rate": [now / 100.0, then / 100.0]});
    let finding = Finding::new(message, cache_advice(scope, Some(needed)), evidence, &[remedy.step]);
    Ok(remedy.cures(finding).only_a_note_if(!remedy.helps()))
}

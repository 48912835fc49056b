//! `cache-blind-routing`: the caches work, but a repeated prefix lands on a replica that has not seen it.
//!
//! One cache misses only the first request. Behind a blind router each replica misses once, so the misses come early
//! and then stop.

use crate::analysis::findings::prelude::*;
use crate::data::model::RoutingKind;

rule!("cache-blind-routing", EachLoad(judge), experiments: &[Prefixes], harms: &[Waits]);

fn judge(scope: &Scope) -> Outcome {
    require!(scope.target.replicas.is_empty(), "llmbench itself sent the prefixes to several replicas");
    let advice = if scope.target.dialect.asks_for_workers {
        "Have the router send one prefix to one worker (Dynamo: --router-mode kv)."
    } else {
        "Have the router send one prefix to one replica (SMG: --policy cache_aware). vllm-router reads no chat \
         prompt, so have it hash a session's header."
    };
    by_repeats(scope, advice).or_else(|absent| by_the_model(scope, advice).ok_or(absent))
}

fn by_repeats(scope: &Scope, advice: &str) -> Outcome {
    let longest = Repeats::all(scope).into_iter().max_set_by_key(|one| one.times_ms.len());
    let all = longest.iter().filter(|one| one.hits.len() > 2).collect_vec();
    let mixed = all.those(|one| (1..one.hits.len()).contains(&one.misses()));
    let (sent, misses) = all.iter().fold((0, 0), |sum, one| (sum.0 + one.hits.len(), sum.1 + one.misses()));
    require!(misses < sent, "no repeated prefix was a clear hit");
    // A pause of the server can make one or two hits look like misses.
    if mixed.len() < 2 || CLEAR * (mixed.len() as f64) < all.len() as f64 || misses <= 2 {
        pass!("{} of {sent} repeats on new connections were hits", sent - misses);
    }
    let late = mixed.iter().flat_map(|one| &one.hits[one.hits.len().div_ceil(2)..]);
    let late = late.filter(|(is_hit, _)| !is_hit).count() as f64 / misses as f64;
    require!(2.0 * late <= 1.0, "{misses} of {sent} repeats missed, late as well as early");
    // Others' prompts delay ours at any time, and not mostly at a prefix's first repeats.
    scope.rule_out_if(late > QUICK, &other_traffic::RULE)?;
    let timed = mixed.iter().flat_map(|one| one.hits.clone()).collect_vec();
    let times = |of_hits| timed.each(|(is_hit, ms)| (is_hit == of_hits).then_some(ms));
    let effect = Effect::contrast(&times(true), &times(false), 0.0).ok_or("no repeat was timed")?;
    let ([hit, miss], replicas) = (effect.in_words(), mixed.iter().fold(1, |n, one| n.max(1 + one.misses())));
    let seen = format!("a miss took {miss} and a hit {hit}");
    effect.decide(Size::SLOWER, &seen)?;
    let message = format!(
        "A prefix was computed up to {replicas} times before its repeats became hits: {seen}. The caches work, but a \
         router spreads one prefix over about {replicas} replicas."
    );
    let evidence = json!({"replicas": replicas, "miss_ms": effect.slow_ms, "hit_ms": effect.usual_ms});
    // A conversation's next turn meets its own replica once in so many times.
    let lost_ms = effect.added_ms() * (1.0 - 1.0 / replicas as f64);
    let finding = Finding::new(message, advice, evidence, &mixed.iter().map(|one| one.step).collect_vec());
    Ok(finding.costing(lost_ms / (effect.usual_ms + lost_ms), "a second turn's TTFT"))
}

fn by_the_model(scope: &Scope, advice: &str) -> Option<Finding> {
    let (figures, cure) = (&scope.model()?.figures, Change::Routing(RoutingKind::CacheAware));
    figures.routing.filter(|routing| *routing != RoutingKind::CacheAware)?;
    let remedy = Remedy::for_users_load(scope, &[cure]).filter(|own| own.gains_hits() && own.helps())?;
    let replicas = if figures.prefill_workers > 0 { figures.prefill_workers } else { figures.replicas };
    let (title, [now, then]) = (title(remedy.step), remedy.hits_in_percent());
    let message = format!(
        "At {title}, the router spread prefixes over {replicas} workers without regard to their caches. So {now:.0}% \
         of the prompt tokens were hits, where {then:.0}% could be."
    );
    Some(remedy.cures(Finding::new(message, advice, json!({"replicas": replicas}), &[remedy.step])))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn misses_that_come_early_and_then_stop_are_the_routers() {
        let missing = |misses| {
            let long = repeated(10, 1960, |place| (if place < misses { 300 } else { 25 }, None));
            let steps = [in_turn(2, 50, 2, |_, token| 20 + 10 * token), long.clone(), long];
            diagnosis("cache-blind-routing,prefix-cache-miss", steps.map(|step| (Prefixes, step)))
        };
        assert_snapshot!(wording(&missing(4)));
        assert_eq!(codes(&missing(1)), NOTHING);
        assert_eq!(codes(&missing(10)), ["prefix-cache-miss"]);
        // A miss that is as quick as a hit costs nothing.
        let step = repeated(10, 1960, |place| (87, Some(if place < 3 { 0 } else { 1920 })));
        assert_eq!(codes(&diagnosis("cache-blind-routing", vec![(Prefixes, step); 2])), NOTHING);
    }
}

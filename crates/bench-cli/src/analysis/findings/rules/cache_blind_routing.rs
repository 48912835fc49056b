//! `cache-blind-routing`: the caches work, but a repeated prefix lands on a replica that has not seen it.
//!
//! One cache misses only the first request. Behind a blind router each replica misses once, so the misses come early
//! and then stop.

use super::other_traffic;
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::remedy::Remedy;
use crate::analysis::findings::signals::repeats::Repeats;
use crate::data::{model::RoutingKind, what_if::Change};

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_load("cache-blind-routing", judge).tested_by(&[Prefixes]).harms(&[Waits]);

const CURE: Change = Change::Routing(RoutingKind::CacheAware);

fn judge(scope: &Scope) -> Outcome {
    let advice = match scope.target.dialect.asks_for_workers {
        true => "Have the router send one prefix to one worker (Dynamo: --router-mode kv).",
        false => {
            "Have the router send one prefix to one replica (SMG: --policy cache_aware). vllm-router reads no chat \
             prompt, so have it hash a session's header."
        }
    };
    by_repeats(scope, advice).or_else(|absent| by_the_model(scope, advice).ok_or(absent))
}

fn by_repeats(scope: &Scope, advice: &str) -> Outcome {
    let mut all = Repeats::all(scope);
    let longest = all.iter().map(|repeats| repeats.times_ms.len()).max();
    all.retain(|repeats| {
        repeats.hits().len() > 2
            && Some(repeats.times_ms.len()) == longest
            && scope.target.replicas.is_empty()
    });
    let mixed = all.iter().filter(|one| (1..one.hits().len()).contains(&one.misses())).collect_vec();
    let (misses, sent) =
        all.iter().fold((0, 0), |sums, one| (sums.0 + one.misses(), sums.1 + one.hits().len()));
    require(misses < sent, "no repeated prefix was a clear hit")?;
    // A pause of the server can make one or two hits look like misses.
    if mixed.len() < 2 || CLEAR * (mixed.len() as f64) < all.len() as f64 || misses <= 2 {
        return passed(format!("{} of {sent} repeats on new connections were hits", sent - misses));
    }
    let late = |one: &&Repeats| {
        one.hits().iter().skip(one.hits().len().div_ceil(2)).filter(|(is_hit, _)| !is_hit).count()
    };
    let late = mixed.iter().map(late).sum::<usize>() as f64 / misses as f64;
    require(2.0 * late <= 1.0, format!("{misses} of {sent} repeats missed, late as well as early"))?;
    // Others' prompts delay ours at any time, and not mostly at a prefix's first repeats.
    scope.rule_out_if(late > QUICK, &other_traffic::RULE)?;
    let times = |of_hits| {
        mixed.iter().flat_map(|one| one.hits()).filter(|one| one.0 == of_hits).map(|one| one.1).collect_vec()
    };
    let effect = Effect::contrast(&times(true), &times(false), 0.0).ok_or("no repeat was timed")?;
    let [hit, miss] = effect.in_words();
    let seen = format!("a miss took {miss} and a hit {hit}");
    effect.decide(Size::SLOWER, &seen)?;
    let replicas = 1 + mixed.iter().map(|one| one.misses()).max().unwrap_or(0);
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
    let figures = &scope.model().filter(|_| scope.target.replicas.is_empty())?.figures;
    figures.routing.filter(|routing| *routing != RoutingKind::CacheAware)?;
    let remedy = Remedy::for_users_load(scope, &[CURE])
        .filter(|remedy| remedy.gains_hits() && remedy.gain() >= SLIGHT)?;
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

    fn repeats(is_miss: fn(usize) -> bool) -> Run {
        let mut plan = closed(1, 2000, 2);
        plan.workload.shared_prefix = Some(SharedPrefix { tokens: 1960, share: 1.0, groups: 1 });
        let mut records =
            one_after_another(10, 2000, |place| if is_miss(place) { vec![300, 310] } else { vec![25, 35] });
        records.iter_mut().for_each(|record| record.shared_tokens = 1960);
        let short = (Prefixes, closed(1, 50, 2), one_after_another(2, 50, |_| vec![20, 30]));
        let long = (Prefixes, plan, records);
        diagnosis("cache-blind-routing,prefix-cache-miss", vec![short, long.clone(), long])
    }

    #[test]
    fn misses_that_come_early_and_then_stop_are_the_routers() {
        insta::assert_snapshot!(wording(&repeats(|place| place < 4)));
        assert_eq!(codes(&repeats(|place| place == 0)), [""; 0]);
        assert_eq!(codes(&repeats(|_| true)), ["prefix-cache-miss"]);
    }

    #[test]
    fn a_miss_that_is_as_quick_as_a_hit_costs_nothing() {
        let mut plan = closed(1, 2000, 2);
        plan.workload.shared_prefix = Some(SharedPrefix { tokens: 1960, share: 1.0, groups: 1 });
        let mut records = one_after_another(10, 2000, |_| vec![87, 97]);
        for (place, record) in records.iter_mut().enumerate() {
            (record.shared_tokens, record.cached_tokens) = (1960, Some(if place < 3 { 0 } else { 1920 }));
        }
        assert_eq!(codes(&diagnosis("cache-blind-routing", vec![(Prefixes, plan, records); 2])), [""; 0]);
    }
}

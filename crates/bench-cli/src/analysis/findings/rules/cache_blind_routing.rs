//! `cache-blind-routing`: the caches work, but a repeated prefix lands on a replica that has not seen it.
//!
//! One cache misses only the first request. Behind a blind router each replica misses once, so the misses come early
//! and then stop.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, numbers};
use crate::analysis::findings::signals::repeats::Repeats;
use crate::analysis::stats::median;
use crate::data::text::milliseconds;

/// A pause of the server can make one or two hits look like misses.
const FEWEST_MISSES: usize = 3;

pub fn judge(scope: &Scope) -> Outcome {
    let mut all = Repeats::all(scope);
    all.retain(|repeats| repeats.hits.len() >= 3);
    let mixed: Vec<&Repeats> = all.iter().filter(|one| (1..one.hits.len()).contains(&one.misses())).collect();
    let (misses, sent): (usize, usize) =
        (all.iter().map(Repeats::misses).sum::<usize>(), all.iter().map(|one| one.hits.len()).sum());
    if misses == sent {
        return Outcome::unknown("no repeated prefix was a clear hit");
    }
    let early =
        |one: &&Repeats| one.hits[..one.hits.len().div_ceil(2)].iter().filter(|is_hit| !**is_hit).count();
    let (early, all_mixed) =
        (mixed.iter().map(early).sum::<usize>(), mixed.iter().map(|one| one.misses()).sum::<usize>());
    if mixed.len() < 2 || 3 * mixed.len() < 2 * all.len() || all_mixed < FEWEST_MISSES {
        return Outcome::Passed(format!("{} of {sent} repeats on new connections were hits", sent - misses));
    }
    if 5 * early < 3 * all_mixed {
        return Outcome::Unknown(format!("{misses} of {sent} repeats missed, late as well as early"));
    }
    let time_ms = |of_hits: bool| {
        let judged = mixed.iter().flat_map(|one| one.hits.iter().zip(&one.times_ms));
        median(judged.filter(|(is_hit, _)| **is_hit == of_hits).map(|(_, ms)| *ms)).unwrap_or(0.0)
    };
    let (hit_ms, miss_ms) = (time_ms(true), time_ms(false));
    let replicas = 1 + mixed.iter().map(|one| one.misses()).max().unwrap_or(0);
    let details = Details {
        severity: Severity::Warning,
        message: format!(
            "A prefix was computed up to {replicas} times before its repeats became hits, with {} prefixes of {}: a \
             miss took {} and a hit {}. The caches work, but a router spreads one prefix over about {replicas} \
             replicas.",
            mixed.len(),
            all.len(),
            milliseconds(miss_ms),
            milliseconds(hit_ms)
        ),
        evidence: json!({"replicas": replicas, "miss_ms": miss_ms, "hit_ms": hit_ms,
                         "hits": all.iter().map(|one| &one.hits).collect::<Vec<_>>()}),
        advice: "Have the router send one prefix or session to one replica: by a prefix-aware policy, or by hashing \
                 a session's header."
            .into(),
        steps: numbers(mixed.iter().map(|one| &one.step)),
    };
    // A conversation's next turn meets its own replica once in so many times.
    let missed = 1.0 - 1.0 / replicas as f64;
    let share = 1.0 - hit_ms / (missed * miss_ms + (1.0 - missed) * hit_ms);
    // Others' prompts delay ours at any time, and not always at a prefix's first repeats.
    Outcome::Found(details.costing(share, "a second turn's TTFT"))
        .only_likely_if(mixed.len() < all.len() || early < all_mixed)
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, diagnosis, one_after_another, wording};
    use crate::analysis::run::Run;
    use crate::data::experiment::Experiment::Prefixes;
    use crate::data::plan::SharedPrefix;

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
}

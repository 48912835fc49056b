//! `kv-pressure`: the server holds only so many tokens, so long requests wait or are preempted.

use super::{other_traffic, uneven_replicas};
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::remedy::{Remedy, cache_advice, larger_cache, raised};
use crate::analysis::findings::signals::occupancy::{Occupancy, request_tokens};
use crate::analysis::findings::signals::{batch::Batch, speed::IdleSpeed};
use crate::data::what_if::Change;

#[distributed_slice(RULES)]
pub static RULE: Rule =
    Rule::of_load("kv-pressure", judge).tested_by(&[TokenLadder, Ladder]).harms(&[Waits, Pace, Gaps]);

/// A pool of this size is what a server that fits its card comes with.
pub const ROOMY_POOL: f64 = 130_000.0;

fn judge(scope: &Scope) -> Outcome {
    let loaded = scope.of(&[Ladder, TokenLadder, GivenLoad]);
    let was_preempted = |step: &&Step| step.summary.server.and_then(|server| server.preemptions) > Some(0.0);
    let steps = loaded.into_iter().chain(scope.steps.iter().copied().filter(was_preempted));
    let all = Occupancy::all(&steps.unique_by(|step| step.summary.step).collect_vec());
    // Given more room, the running requests would take it.
    let fitted = larger_cache(scope).filter(|(remedy, tokens)| {
        remedy.after.kv_tokens > SLIGHT * *tokens as f64 && remedy.gain() >= SLIGHT
    });
    let is_fitted = |one: &Occupancy| fitted.is_some_and(|(remedy, _)| std::ptr::eq(remedy.step, one.step));
    let is_counted = |one: &Occupancy| {
        one.preemptions() > Some(0.0) || (one.is_capped && one.cache_was_full() == Some(true))
    };
    // A slow replica can look like a hold once, but not at the same tokens in another step.
    let is_repeated = |one: &Occupancy| {
        let is_alike = |other: &&Occupancy| {
            other.is_capped && (1.0 / CLEAR..CLEAR).contains(&(other.tokens / one.tokens))
        };
        admits_fewer(one, &all)
            && one.cache_was_full() != Some(false)
            && all.iter().filter(is_alike).count() > 1
    };
    let shown = all
        .iter()
        .filter(|one| is_fitted(one) || is_counted(one) || one.was_preempted() || is_repeated(one))
        .collect_vec();
    let harm = |one: &&&Occupancy| {
        (is_fitted(one), is_users_load(one.step), one.freezes_ms.len(), one.tokens as u64)
    };
    let Some(worst) = shown.iter().max_by_key(harm) else { return without_pressure(scope, &all) };
    let steps = shown.iter().map(|one| one.step).collect_vec();
    if !shown.iter().any(|one| is_fitted(one) || is_counted(one)) {
        // A slow replica's streams freeze, and its queue stands still, whenever it reads prompts.
        scope.rule_out(&[&uneven_replicas::RULE])?;
        scope.rule_out_if(!shown.iter().any(|one| one.was_preempted()), &other_traffic::RULE)?;
        rule_out_lag(&steps, |step| worst.freezes_ms.last().is_some_and(|ms| has_stalled(step, *ms)))?;
    }
    // Beside other traffic, most of the cache is not ours to count.
    let held =
        most(shown.iter().map(|one| one.tokens.round())).filter(|_| worst.is_capped || worst.streams > 2);
    let stated = scope.notes().and_then(|notes| notes.deployment.kv_tokens);
    let pool = fitted.map(|(_, tokens)| tokens).or(stated).or(held.map(|tokens| tokens as u64));
    let sizes = pool.into_iter().flat_map(raised).map(Change::KvTokens);
    let remedy = fitted.map(|(remedy, _)| remedy).or_else(|| Remedy::of(scope, worst.step, sizes));
    Ok(finding(scope, worst, pool, remedy.filter(|remedy| remedy.gain() >= SLIGHT), &steps))
}

/// Whether clearly more streams ran when they were shorter, which no limit on requests allows.
pub fn admits_fewer(one: &Occupancy, all: &[Occupancy]) -> bool {
    let mut shorter = all.iter().filter(|other| request_tokens(other.step) < request_tokens(one.step));
    one.is_capped && shorter.any(|other| other.streams as f64 >= CLEAR * one.streams as f64)
}

/// By what the server states, if its gauge bears that out under our load.
pub fn stated_room(scope: &Scope, one: &Occupancy) -> Option<f64> {
    let (stated, gauge) = (scope.notes()?.deployment.kv_tokens? as f64, one.step.summary.server?.kv_use?.max);
    (gauge > 0.0 && gauge * stated <= CLEAR * one.tokens).then_some(stated)
}

fn without_pressure(scope: &Scope, all: &[Occupancy]) -> Outcome {
    let long = all.iter().filter(|one| one.step.plan.experiment == Some(TokenLadder) && one.streams > 1);
    let fullest =
        long.max_by_key(|one| one.tokens as u64).ok_or("no long requests were seen running together")?;
    let (tokens, stated) = (fullest.tokens, stated_room(scope, fullest));
    match stated.filter(|room| *room >= ROOMY_POOL) {
        _ if all.iter().any(|one| admits_fewer(one, all)) => {
            Err("long requests waited once, but not again at as many tokens".into())
        }
        Some(room) => {
            passed(format!("{tokens:.0} tokens were held at once, of the {room:.0} that its metrics show"))
        }
        None if tokens >= ROOMY_POOL || !scope.only(&[GivenLoad]).is_empty() => {
            passed(format!("{tokens:.0} tokens were held at once"))
        }
        None => {
            Err(format!("only {tokens:.0} tokens could be held at once, and the cache may fill beyond that")
                .into())
        }
    }
}

fn finding(
    scope: &Scope,
    worst: &Occupancy,
    pool: Option<u64>,
    remedy: Option<Remedy>,
    steps: &[&Step],
) -> Finding {
    let (step, admitted, longest_ms) =
        (worst.step, worst.has_queue.then_some(worst.streams), worst.freezes_ms.last());
    let seen = [
        admitted.map(|admitted| format!("at most {admitted} of {} ran at once", step.summary.peak_in_flight)),
        longest_ms.map(|ms| format!("streams froze for up to {} while others ran on", milliseconds(*ms))),
        worst
            .preemptions()
            .filter(|count| *count > 0.0)
            .map(|count| format!("the server counted {count:.0} preemptions")),
    ];
    let seen = Some(seen.iter().flatten().join("; "))
        .filter(|seen| !seen.is_empty())
        .unwrap_or("some had to wait".into());
    let (size, length) =
        (pool.map_or(String::new(), |pool| format!(" at about {pool} tokens")), request_tokens(step));
    let message = format!(
        "At {}, with requests of {length:.0} tokens, {seen}. The KV cache is full{size}, so the limit is in tokens and \
         not in requests.",
        title(step)
    );
    let evidence = json!({"kv_tokens": pool, "admitted": admitted, "preemptions": worst.preemptions(), "longest_freeze_ms": longest_ms});
    let gain = IdleSpeed::alone(scope)
        .zip(Batch::of(step))
        .map(|(speed, batch)| speed.gain_from_doubling(batch.tpot_ms));
    let is_past_the_knee = pool >= Some(ROOMY_POOL as u64) || gain.is_some_and(|gain| gain < SLIGHT * SLIGHT);
    let advice = cache_advice(scope, remedy.map(|remedy| remedy.change));
    let finding = Finding::new(message, advice, evidence, steps)
        .only_a_note_if(is_past_the_knee && !is_users_load(step));
    let waiting = admitted.map_or(0.0, |admitted| 1.0 - admitted as f64 / step.summary.peak_in_flight as f64);
    let frozen =
        worst.freezes_ms.iter().sum::<f64>() / finished(step).filter_map(last_output_ms).sum::<f64>();
    match remedy {
        Some(remedy) => remedy.cures(finding),
        None => finding.costing(waiting.max(frozen), "the requests' time at that load"),
    }
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    /// Eight streams of 100 tokens. Those from `frozen` on stop at the token that `at` gives until the others are done.
    fn burst(frozen: u64, at: fn(u64) -> u64) -> Run {
        let chunk_ms =
            |user, token| 100 + 10 * token + if user >= frozen && token >= at(user) { 900 } else { 0 };
        let records = (0..8).map(|user| request(0, 900, (0..100).map(move |token| chunk_ms(user, token))));
        Run::of(vec![(closed(8, 900, 100), records.collect())])
    }

    #[test]
    fn streams_that_freeze_one_by_one_are_preempted_and_half_at_once_is_a_replicas_pause() {
        insta::assert_snapshot!(wording(&burst(6, |user| 5 * user)));
        assert!(!codes(&burst(4, |_| 30)).contains(&"kv-pressure"));
    }

    #[test]
    fn a_limit_that_stays_at_equal_tokens_is_no_cap_on_requests() {
        let step = |input: u32, admitted: u64| {
            let chunks = move |user| (0..64).map(move |token| user / admitted * 700 + 50 + 10 * token);
            (closed(24, input, 64), (0..24).map(|user| request(0, input, chunks(user))).collect())
        };
        assert_eq!(codes(&Run::of(vec![step(500, 12), step(2200, 3)])), ["kv-pressure"]);
        assert_eq!(codes(&Run::of(vec![step(500, 12), step(2200, 12)])), ["queueing"]);
    }
}

//! `kv-pressure`: the server holds only so many tokens, so long requests wait or are preempted.

use crate::analysis::findings::prelude::*;

rule!("kv-pressure", EachLoad(judge), experiments: &[TokenLadder, Ladder], harms: &[Waits, Pace, Gaps]);

/// A pool of this size is what a server that fits its card comes with.
pub const ROOMY_POOL: f64 = 130_000.0;

fn judge(scope: &Scope) -> Outcome {
    let steps = [scope.of(&[Ladder, TokenLadder, GivenLoad]), scope.steps.those(has_preempted)].concat();
    let all = Occupancy::all(&steps.into_iter().unique_by(|step| step.number()).collect_vec());
    // Given more room, the running requests would take it.
    let fitted = larger_cache(scope).filter(|(own, size)| own.after.kv_tokens > SLIGHT * *size as f64);
    let (cure, size) = fitted.filter(|(remedy, _)| remedy.helps()).unzip();
    let is_fitted = |one: &Occupancy| cure.is_some_and(|remedy| remedy.step.number() == one.step.number());
    let is_full = |one: &Occupancy| one.is_capped && one.cache_was_full() == Some(true);
    let is_sure = |one: &Occupancy| is_fitted(one) || has_preempted(one.step) || is_full(one);
    let shown = Vec::from_iter(&all).those(|it| is_sure(it) || it.was_preempted() || is_repeated(it, &all));
    let harm = |one: &Occupancy| (is_users_load(one.step), one.freezes_ms.len(), one.tokens as u64);
    let worst = shown.iter().max_by_key(|one| (is_fitted(one), harm(one)));
    let Some(worst) = worst else { return without_pressure(scope, &all) };
    let steps = shown.iter().map(|one| one.step).collect_vec();
    if shown.those(is_sure).is_empty() {
        // A slow replica's streams freeze, and its queue stands still, whenever it reads prompts.
        scope.rule_out(&[&uneven_replicas::RULE])?;
        scope.rule_out_if(!shown.iter().any(|one| one.was_preempted()), &other_traffic::RULE)?;
        rule_out_lag(&steps, |step| worst.freezes_ms.last().is_some_and(|ms| has_stalled(step, *ms)))?;
    }
    // Beside other traffic, most of the cache is not ours to count.
    let held = most(shown.iter().map(|one| one.tokens)).filter(|_| worst.is_capped || worst.streams > 2);
    let stated = scope.notes().and_then(|notes| notes.deployment.kv_tokens);
    let pool = size.or(stated).or(held.map(|tokens| tokens.round() as u64));
    let played = || Remedy::of(scope, worst.step, &raised(pool?, Change::KvTokens));
    Ok(finding(scope, worst, pool, cure.or_else(played).filter(Remedy::helps), &steps))
}

/// A slow replica can look like a hold once, but not at the same tokens in another step.
fn is_repeated(one: &Occupancy, all: &[Occupancy]) -> bool {
    let alike = all.iter().filter(|own| own.is_capped && (own.tokens / one.tokens).ln().abs() < CLEAR.ln());
    admits_fewer(one, all) && one.cache_was_full() != Some(false) && alike.count() > 1
}

/// Whether clearly more streams ran when they were shorter, which no limit on requests allows.
pub fn admits_fewer(one: &Occupancy, all: &[Occupancy]) -> bool {
    let mut shorter = all.iter().filter(|other| request_tokens(other.step) < request_tokens(one.step));
    one.is_capped && shorter.any(|other| other.streams as f64 >= CLEAR * one.streams as f64)
}

/// By what the server states, if its gauge bears that out under our load.
pub fn stated_room(scope: &Scope, one: &Occupancy) -> Option<f64> {
    let (stated, gauge) = (scope.notes()?.deployment.kv_tokens? as f64, one.step.server?.kv_use?.max);
    (gauge > 0.0 && gauge * stated <= CLEAR * one.tokens).then_some(stated)
}

fn without_pressure(scope: &Scope, all: &[Occupancy]) -> Outcome {
    let long = all.iter().filter(|one| one.step.plan.experiment == Some(TokenLadder) && one.streams > 1);
    let fullest = highest(long, |one| one.tokens).ok_or("no long requests were seen running together")?;
    let (tokens, has_waited) = (fullest.tokens, all.iter().any(|one| admits_fewer(one, all)));
    require!(!has_waited, "long requests waited once, but not again at as many tokens");
    if let Some(room @ ROOMY_POOL..) = stated_room(scope, fullest) {
        pass!("{tokens:.0} tokens were held at once, of the {room:.0} that its metrics show");
    }
    let is_enough = tokens >= ROOMY_POOL || !scope.only(&[GivenLoad]).is_empty();
    require!(is_enough, "only {tokens:.0} tokens could be held at once, and the cache may fill beyond that");
    pass!("{tokens:.0} tokens were held at once")
}

fn finding(scope: &Scope, one: &Occupancy, pool: Option<u64>, fix: Option<Remedy>, all: &[&Step]) -> Finding {
    let (step, admitted, frozen_ms) = (one.step, one.has_queue.then_some(one.streams), one.freezes_ms.last());
    let (title, length, counted) = (title(step), request_tokens(step), preemptions(step));
    let seen = [
        admitted.map(|admitted| format!("at most {admitted} of {} ran at once", step.peak_in_flight)),
        frozen_ms.map(|ms| format!("streams froze for up to {} while others ran on", milliseconds(*ms))),
        counted.filter(|own| *own > 0.0).map(|own| format!("the server counted {own:.0} preemptions")),
    ];
    let seen = seen.into_iter().flatten().pad_using(1, |_| "some had to wait".into()).join("; ");
    let size = pool.map_or(String::new(), |pool| format!(" at about {pool} tokens"));
    let message = format!(
        "At {title}, with requests of {length:.0} tokens, {seen}. The KV cache is full{size}, so the limit is in tokens \
         and not in requests."
    );
    let evidence = json!({"kv_tokens": pool, "admitted": admitted, "preemptions": counted, "longest_freeze_ms": frozen_ms});
    let gain = IdleSpeed::alone(scope).and_then(|own| Some(own.gain_from_doubling(Batch::of(step)?.tpot_ms)));
    let is_past_the_knee = pool >= Some(ROOMY_POOL as u64) || gain.is_some_and(|gain| gain < SLIGHT * SLIGHT);
    let finding = Finding::new(message, cache_advice(scope, fix.map(|own| own.change)), evidence, all);
    let finding = finding.only_a_note_if(is_past_the_knee && !is_users_load(step));
    let lost = one.frozen_share().max(admitted.map_or(0.0, |n| 1.0 - n as f64 / step.peak_in_flight as f64));
    let Some(remedy) = fix else { return finding.costing(lost, "the requests' time at that load") };
    remedy.cures(finding)
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    /// Eight streams of 100 tokens. Those from `first` on stop at the token that `at` gives until the others are done.
    fn frozen(first: u64, at: fn(u64) -> u64) -> Run {
        let delay_ms = |user, token| if user >= first && token >= at(user) { 900 } else { 0 };
        run_of([burst(8, 900, 100, |user, token| 100 + 10 * token + delay_ms(user, token))])
    }

    #[test]
    fn streams_that_freeze_one_by_one_are_preempted_and_half_at_once_is_a_replicas_pause() {
        assert_snapshot!(wording(&frozen(6, |user| 5 * user)));
        assert!(!codes(&frozen(4, |_| 30)).contains(&"kv-pressure"));
    }

    #[test]
    fn a_limit_that_stays_at_equal_tokens_is_no_cap_on_requests() {
        let step = |input, slots: u64| burst(24, input, 64, |user, n| user / slots * 700 + 50 + 10 * n);
        assert_eq!(codes(&run_of([step(500, 12), step(2200, 3)])), ["kv-pressure"]);
        assert_eq!(codes(&run_of([step(500, 12), step(2200, 12)])), ["queueing"]);
    }
}

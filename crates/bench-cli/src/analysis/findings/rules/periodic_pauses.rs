//! `periodic-pauses`: all streams pause again and again, though no prompt arrives.

use crate::analysis::findings::prelude::*;

rule!("periodic-pauses", EachLoad(judge), experiments: &[LongAnswers], harms: &[Gaps]);

/// Without a rhythm, so many long pauses are more than a busy machine's hiccups.
const FEWEST_IRREGULAR: usize = 5;
/// Timers go off at least this often, so a shorter watch rules out nothing.
const SHORTEST_WATCH_MS: f64 = 30_000.0;

fn judge(scope: &Scope) -> Outcome {
    let watched = scope.of(&[LongAnswers, GivenLoad]).those(|step| clumps(step).is_none()).each(Pauses::of);
    if let Some(finding) = watched.iter().find_map(|own| Some(finding(own, own.rhythm()?, "every"))) {
        return Ok(finding);
    }
    // Only a diagnosis has looked for the other traffic that pauses streams at random.
    for pauses in watched.iter().filter(|_| scope.is_diagnosis()) {
        // On a CPU a step is long, and a neighbour can double or triple it.
        let long = pauses.lengths_from(HICCUP_MS.max(GROSS * GROSS * pauses.usual_gap_ms));
        if let (count @ FEWEST_IRREGULAR.., Some(pause_ms)) = (long.len(), median(long)) {
            scope.rule_out(&[&other_traffic::RULE])?;
            rule_out_lag(&[pauses.step], |step| has_stalled(step, pause_ms))?;
            let period_ms = pauses.watched_ms / count as f64;
            return Ok(finding(pauses, Rhythm { count, period_ms, pause_ms }, "on average every"));
        }
    }
    let watched_ms = most(watched.iter().map(|pauses| pauses.watched_ms)).unwrap_or(0.0);
    require!(watched_ms >= SHORTEST_WATCH_MS, "no streams could be watched for long");
    pass!("streams ran for {} without recurring pauses", milliseconds(watched_ms))
}

fn finding(pauses: &Pauses, Rhythm { count, period_ms, pause_ms }: Rhythm, when: &str) -> Finding {
    let caught_up = share_of(pauses.all.those(|one| 2.0 * one.ms >= pause_ms), |one| one.caught_up) > 0.5;
    let place = match caught_up {
        true => "The held tokens then came at once, so the frontend or a proxy",
        false => "No tokens were made up for, so the engine's process",
    };
    let rival = ". Without its metrics, a client that sends long prompts at that interval is not ruled out";
    let rival = if pauses.step.server.is_some() { "" } else { rival };
    let [pause, period, gap] = [pause_ms, period_ms, pauses.usual_gap_ms].map(milliseconds);
    let message = format!(
        "Streams paused together {count} times, for about {pause} {when} {period}, with no prompt of llmbench's to \
         read; their usual gap is {gap}. {place} stands still: most likely for garbage collection or a job on a \
         timer{rival}."
    );
    let advice = "Log Python's collections (`gc.callbacks`) and freeze the heap after start-up (`gc.freeze`). Look for \
                  a scraper or a log flush with that period, and for a CPU quota on the container.";
    let evidence =
        json!({"pauses": count, "pause_ms": pause_ms, "period_ms": period_ms, "caught_up": caught_up});
    Finding::new(message, advice, evidence, &[pauses.step]).costing(pause_ms / period_ms, "a stream's time")
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    /// Two streams that pause for 200 ms after every 130 tokens.
    fn paused(with_prompts: bool) -> Run {
        let stream = request(0, 32, (0..900).map(|token| 30 + 10 * token + token / 130 * 200));
        let prompt = |n: u64| request(1500 * n - 175, 2000, [1500 * n + 30]);
        let prompts = (1..7).map(prompt).filter(|_| with_prompts);
        Run::of(vec![(closed(3, 32, 900), [stream.clone(), stream].into_iter().chain(prompts).collect())])
    }

    #[test]
    fn pauses_count_only_where_no_prompt_of_ours_was_being_read() {
        assert_snapshot!(wording(&paused(false)));
        assert_eq!(codes(&paused(true)), NOTHING);
    }
}

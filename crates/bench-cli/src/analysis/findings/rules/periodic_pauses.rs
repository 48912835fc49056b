//! `periodic-pauses`: all streams pause again and again, though no prompt arrives.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, stall_explains};
use crate::analysis::findings::signals::clumps::clumps;
use crate::analysis::findings::signals::pauses::{Pauses, Rhythm};
use crate::analysis::stats::{Step, median};
use crate::data::experiment::Experiment;
use crate::data::text::milliseconds;

/// Without a rhythm, pauses must be this long and this many to be more than a busy machine's hiccups.
const SHORTEST_IRREGULAR_MS: f64 = 120.0;
const FEWEST_IRREGULAR: usize = 5;
/// On a CPU a step is long, and a neighbour can double or triple it.
const FEWEST_IRREGULAR_GAPS: f64 = 4.0;
/// Streams must be watched for this long before the absence of pauses says anything.
const SHORTEST_WATCH_MS: f64 = 8000.0;

pub fn judge(scope: &Scope) -> Outcome {
    let mut steps = scope.of_any(&[Experiment::LongAnswers, Experiment::GivenLoad]);
    steps.retain(|step| clumps(step).is_none());
    let watched: Vec<(&Step, Pauses)> =
        steps.into_iter().filter_map(|step| Some((step, Pauses::of(step)?))).collect();
    for (step, pauses) in &watched {
        let (rhythm, when) = match pauses.rhythm() {
            Some(rhythm) => (rhythm, "every"),
            // Only a diagnosis has looked for the other traffic that pauses streams at random.
            None => match irregular(pauses).filter(|_| scope.is_diagnosis()) {
                Some(rhythm) => (rhythm, "on average every"),
                None => continue,
            },
        };
        let finding = finding(step, pauses, &rhythm, when);
        return Outcome::found_unless(when != "every" && stall_explains(&[step], rhythm.pause_ms), finding);
    }
    match watched.iter().map(|(_, pauses)| pauses.watched_ms).reduce(f64::max) {
        Some(ms) if ms >= SHORTEST_WATCH_MS => {
            Outcome::Passed(format!("streams ran for {} without recurring pauses", milliseconds(ms)))
        }
        _ => Outcome::unknown("no streams could be watched for long"),
    }
}

fn irregular(pauses: &Pauses) -> Option<Rhythm> {
    let shortest_ms = SHORTEST_IRREGULAR_MS.max(FEWEST_IRREGULAR_GAPS * pauses.usual_gap_ms);
    let long = Some(pauses.longer_than(shortest_ms)).filter(|long| long.len() >= FEWEST_IRREGULAR)?;
    let pause_ms = median(long.iter().map(|pause| pause.ms))?;
    Some(Rhythm { count: long.len(), period_ms: pauses.watched_ms / long.len() as f64, pause_ms })
}

fn finding(step: &Step, pauses: &Pauses, rhythm: &Rhythm, when: &str) -> Details {
    let Rhythm { count, period_ms, pause_ms } = *rhythm;
    let long = pauses.longer_than((pause_ms - pauses.usual_gap_ms) / 2.0);
    let is_frontend = 2 * long.iter().filter(|pause| pause.caught_up).count() > long.len();
    let place = if is_frontend {
        "The held tokens then came at once, so the frontend or a proxy"
    } else {
        "No tokens were made up for, so the engine's process"
    };
    let rival = if step.summary.server.is_some() {
        ""
    } else {
        ". Without its metrics, a client that sends long prompts at that interval is not ruled out"
    };
    Details {
        severity: Severity::Warning,
        message: format!(
            "Streams paused together {count} times, for about {} {when} {}, with no prompt of llmbench's to read; \
             their usual gap is {}. {place} stands still: most likely for garbage collection or a job on a timer{rival}.",
            milliseconds(pause_ms),
            milliseconds(period_ms),
            milliseconds(pauses.usual_gap_ms)
        ),
        evidence: json!({"pauses": count, "pause_ms": pause_ms, "period_ms": period_ms, "caught_up": is_frontend}),
        advice: "Log Python's collections (`gc.callbacks`) and freeze the heap after start-up (`gc.freeze`). Look for \
                 a scraper or a log flush with that period, and for a CPU quota on the container."
            .into(),
        steps: vec![step.summary.step],
    }
    .costing((pause_ms - pauses.usual_gap_ms) / period_ms, "a stream's time")
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;

    /// Two streams that pause for 200 ms after every 130 tokens.
    fn paused(with_prompts: bool) -> Run {
        let stream = request(0, 32, (0..900).map(|token| 30 + 10 * token + token / 130 * 200));
        let prompt = |n: u64| request(1500 * n - 175, 2000, [1500 * n + 30]);
        let prompts = (1..7).map(prompt).filter(|_| with_prompts);
        Run::of(vec![(closed(3, 32, 900), [stream.clone(), stream].into_iter().chain(prompts).collect())])
    }

    #[test]
    fn pauses_count_only_where_no_prompt_of_ours_was_being_read() {
        insta::assert_snapshot!(wording(&paused(false)));
        assert_eq!(codes(&paused(true)), [""; 0]);
    }
}

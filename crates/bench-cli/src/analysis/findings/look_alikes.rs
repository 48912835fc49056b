//! Which finding stands when two faults look alike.

use super::outcome::Outcome::{self, *};
use super::registry::Code::{self, *};
use super::registry::Finding;
use super::scope::Scope;
use super::signals::wander::wander;

/// `outcome` is that of `code`'s own rule. `shows` tells whether another rule sees its fault in the same target.
/// No two codes may ask about each other.
pub fn settle(code: Code, outcome: Outcome, shows: impl Fn(Code) -> bool) -> Outcome {
    let passed = |seen: &str| Passed(seen.to_owned());
    let beside_others = || Outcome::unknown("other traffic could explain what was seen");
    match (code, outcome) {
        (Drift | Throttling | PeriodicPauses, Found(_) | Likely(_)) if shows(OtherTraffic) => beside_others(),
        (
            Queueing | KvPressure | SlotPollution | UnevenReplicas | AbandonedWork | ColdStart
            | StreamingPenalty | CacheBlindRouting,
            Likely(_),
        ) if shows(OtherTraffic) => beside_others(),
        (KvPressure, Found(details))
            if ["preemptions", "admitted"].iter().all(|key| details.evidence[key].is_null())
                && shows(UnevenReplicas) =>
        {
            Outcome::unknown("streams froze, but a slow replica's do that whenever it reads prompts")
        }
        (UnevenReplicas, Likely(details))
            if details.evidence["figure"] == "ttft" && shows(PeriodicPauses) =>
        {
            Outcome::unknown("some lone requests began late, but they may have met the periodic pauses")
        }
        (AbandonedWork, Found(_) | Likely(_) | Lagged(_)) if shows(StreamingPenalty) => Outcome::unknown(
            "a request was slow after hang-ups, but the slow frontend's backlog could explain that",
        ),
        (BufferedStream, Likely(details)) if details.evidence["whole"] == true && shows(OtherTraffic) => {
            beside_others()
        }
        (BufferedStream, Likely(_)) if shows(DelayedAck) => {
            passed("tokens were held back only while an acknowledgement was due, which is delayed-ack")
        }
        (StreamingPenalty, Likely(_)) if shows(Drift) || shows(SlotPollution) || shows(Throttling) => {
            Outcome::unknown("one pair of steps cannot tell a penalty from a server that slows down anyway")
        }
        (Drift, Found(_) | Likely(_)) | (SlotPollution, Likely(_)) if shows(Throttling) => {
            passed("the slowdown is throttling: a rest undoes it")
        }
        (SlotPollution, Likely(_) | Passed(_) | Unknown(_)) if shows(Drift) => {
            passed("the slowdown is drift: short prompts do not undo it")
        }
        (SlotPollution, Likely(_)) if shows(UnevenReplicas) => {
            Outcome::unknown("serial probes reach replicas of different speeds")
        }
        (PrefixCacheMiss, Found(_) | Likely(_)) if shows(CacheBlindRouting) => {
            passed("each replica's cache works; the misses are cache-blind-routing")
        }
        (PrefixCacheMiss, Likely(_)) if shows(FrontendBlocked) => Outcome::unknown(
            "a known prefix saved little, but the frontend takes much of a long prompt's time",
        ),
        (_, Likely(details)) => Found(details),
        (_, outcome) => outcome,
    }
}

/// These findings compare the server's speed at two moments, so they must exceed what it changes by on its own.
pub fn beyond_noise(code: Code, outcome: Outcome, scope: &Scope) -> Outcome {
    /// The experiment had more chances to meet a large swing than the long answers had.
    const MARGIN: f64 = 1.4;
    let (Drift | Throttling | StreamingPenalty | BatchCliff | DelayedAck | UnevenReplicas, Found(details)) =
        (code, &outcome)
    else {
        return outcome;
    };
    let evidence = &details.evidence;
    let slowdown =
        evidence["slowdown"].as_f64().or(evidence["cost"]["share"].as_f64().map(|share| 1.0 / (1.0 - share)));
    match slowdown.zip(wander(scope)) {
        Some((slowdown, wander)) if slowdown < wander.powf(MARGIN) => Unknown(format!(
            "it differed by {slowdown:.1}x, but under one load its speed varies by {wander:.1}x; try on a quieter machine"
        )),
        _ => outcome,
    }
}

/// Drops the findings that only repeat another.
pub fn drop_repeats(findings: &mut Vec<Finding>) {
    /// The first says nothing new about steps in which the second was found.
    const REPEATS: [(Code, Code); 3] =
        [(ShortOutput, UnequalOutput), (ShortOutput, StreamCut), (StuckRequests, KvPressure)];
    for (repeat, original) in REPEATS {
        let Some(steps) = findings.iter().find(|one| one.code == original).map(|one| one.steps.clone())
        else {
            continue;
        };
        findings.retain(|one| one.code != repeat || !one.steps.iter().all(|step| steps.contains(step)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::findings::fixtures::{closed, diagnosis, request};
    use crate::analysis::findings::outcome::{Details, Severity};
    use crate::data::experiment::Experiment;

    /// Whether a penalty of `share` stands beside a long answer whose nth gap takes `gap_ms(n)`.
    fn stands(share: f64, gap_ms: fn(u64) -> u64) -> bool {
        let chunks = (0..1500).scan(0, |at, n| Some(*at + gap_ms(n)).inspect(|next| *at = *next));
        let run = diagnosis(
            "streaming-penalty",
            vec![(Experiment::LongAnswers, closed(1, 32, 1500), vec![request(0, 32, chunks)])],
        );
        let details = Details {
            severity: Severity::Warning,
            message: String::new(),
            evidence: serde_json::json!({}),
            advice: String::new(),
            steps: Vec::new(),
        };
        let scope = Scope::each(&run).next().unwrap();
        matches!(
            beyond_noise(StreamingPenalty, Found(details.costing(share, "throughput")), &scope),
            Found(_)
        )
    }

    #[test]
    fn a_difference_must_exceed_the_swings_that_one_load_shows() {
        let neighbour = |n| if n / 200 % 2 == 0 { 20 } else { 26 };
        assert!(!stands(0.2, neighbour));
        assert!(stands(0.5, neighbour));
        assert!(stands(0.2, |_| 20));
        assert!(stands(0.2, |n| if n < 700 { 20 } else { 30 }));
    }
}

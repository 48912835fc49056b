//! Which finding stands when two faults look alike.

use super::outcome::Outcome;
use super::registry::{Code, Finding};

/// `outcome` is that of `code`'s own rule. `shows` tells whether another rule sees its fault in the same target.
pub fn settle(code: Code, outcome: Outcome, shows: impl Fn(Code) -> bool) -> Outcome {
    let passed = |seen: &str| Outcome::Passed(seen.to_owned());
    match (code, outcome) {
        (Code::AbandonedWork, Outcome::Found(_) | Outcome::Lagged(_)) if shows(Code::StreamingPenalty) => {
            Outcome::unknown(
                "a request waited after hang-ups, but the slow frontend's backlog could explain that",
            )
        }
        (Code::BufferedStream, Outcome::Likely(_)) if shows(Code::DelayedAck) => {
            passed("tokens were held back only while an acknowledgement was due, which is delayed-ack")
        }
        (Code::StreamingPenalty, Outcome::Likely(_)) if shows(Code::Drift) || shows(Code::SlotPollution) => {
            Outcome::unknown("one pair of steps cannot tell a penalty from a server that slows down anyway")
        }
        (Code::SlotPollution, Outcome::Likely(_) | Outcome::Passed(_) | Outcome::Unknown(_))
            if shows(Code::Drift) =>
        {
            passed("the slowdown is drift: short prompts do not undo it")
        }
        (_, Outcome::Likely(details)) => Outcome::Found(details),
        (_, outcome) => outcome,
    }
}

/// Drops the findings that only repeat another.
pub fn drop_repeats(findings: &mut Vec<Finding>) {
    // That the shorter of two unequal sides is short says nothing new.
    let unequal = findings
        .iter()
        .find(|finding| finding.code == Code::UnequalOutput)
        .map(|finding| finding.steps.clone());
    findings.retain(|finding| {
        let is_covered = |steps: &Vec<usize>| finding.steps.iter().all(|step| steps.contains(step));
        finding.code != Code::ShortOutput || !unequal.as_ref().is_some_and(is_covered)
    });
}

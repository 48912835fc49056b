//! `unexplained`: the symptoms that no finding claims.

use super::outcome::{Details, Severity};
use super::registry::{Code, Finding};
use super::scope::Scope;
use super::symptoms::{self, Kind, Symptom};
use crate::analysis::run::Run;

/// The findings that account for a kind of symptom, wherever in the target's steps they were found.
fn claimants(kind: Kind) -> &'static [Code] {
    use Code::*;
    match kind {
        Kind::ThroughputFalls => &[
            BatchCliff,
            KvPressure,
            Throttling,
            Drift,
            SlotPollution,
            StreamingPenalty,
            UnevenReplicas,
            OtherTraffic,
            RateLimited,
            Errors,
            StreamCut,
            StuckRequests,
        ],
        Kind::SlowRequests => &[
            UnevenReplicas,
            OtherTraffic,
            PeriodicPauses,
            Throttling,
            Drift,
            SlotPollution,
            PrefixCacheHit,
            CacheBlindRouting,
            AbandonedWork,
            DelayedAck,
        ],
        Kind::SharedPauses => &[PeriodicPauses, FrontendBlocked, OtherTraffic, BufferedStream, KvPressure],
        Kind::FrozenStreams => {
            &[KvPressure, UnevenReplicas, PeriodicPauses, PrefillStall, BufferedStream, OtherTraffic]
        }
        Kind::SlowerAtTheEnd => {
            &[Drift, Throttling, SlotPollution, OtherTraffic, Overloaded, AbandonedWork, StreamingPenalty]
        }
        Kind::WideningGaps => {
            &[Drift, Throttling, SlotPollution, OtherTraffic, UnevenReplicas, StreamingPenalty]
        }
        Kind::LongWaits => &[
            Queueing,
            KvPressure,
            Overloaded,
            BufferedStream,
            OtherTraffic,
            AbandonedWork,
            StreamingPenalty,
            ColdStart,
        ],
        Kind::BeyondTheModel | Kind::MissedSlo => &[],
    }
}

pub fn left_over(run: &Run, findings: &[Finding]) -> Vec<Details> {
    if run.plan().partial_shards().is_some() || run.header.prediction.is_some() {
        return Vec::new();
    }
    let mut left: Vec<Symptom> = Vec::new();
    for scope in Scope::each(run) {
        let is_here = |finding: &&Finding| {
            finding.steps.iter().any(|step| scope.steps.iter().any(|own| own.summary.step == *step))
        };
        for symptom in symptoms::all(&scope) {
            let shares_a_step = |steps: &[usize]| steps.iter().any(|step| symptom.steps.contains(step));
            let claims = |finding: &Finding| match (symptom.kind, finding.code) {
                (Kind::BeyondTheModel | Kind::MissedSlo, _) | (_, Code::ClientLimited) => {
                    shares_a_step(&finding.steps)
                }
                (kind, code) => claimants(kind).contains(&code),
            };
            // These two are news only where nothing else was seen.
            let repeats = matches!(symptom.kind, Kind::BeyondTheModel | Kind::MissedSlo)
                && left.iter().any(|other| shares_a_step(&other.steps));
            if !repeats && !findings.iter().filter(is_here).any(claims) {
                left.push(symptom);
            }
        }
    }
    left.into_iter().map(|symptom| details(run, symptom)).collect()
}

fn details(run: &Run, symptom: Symptom) -> Details {
    let Symptom { kind, seen, mut evidence, steps, cost: (share, of) } = symptom;
    let rivals = match kind {
        Kind::ThroughputFalls => {
            "a batch size beyond the captured GPU graphs, a full KV cache, or a slow frontend"
        }
        Kind::SlowRequests => "a slow replica, other traffic, or a machine that is busy now and then",
        Kind::SharedPauses => {
            "garbage collection, a blocked frontend, other traffic, or compiling for a new shape"
        }
        Kind::FrozenStreams => "preemption, one replica's pauses, or lost packets",
        Kind::SlowerAtTheEnd => "heat, something that grows with use, or other traffic that set in",
        Kind::WideningGaps => "a parser or detokenizer that goes over the whole answer for each token",
        Kind::LongWaits => "a queue in a gateway or in the server, or other traffic",
        Kind::BeyondTheModel => "pauses, preemption, other traffic, or a speed that comes and goes",
        Kind::MissedSlo => "simply more load than the server can carry within that objective",
    };
    let advice = match kind {
        Kind::MissedSlo => "`llmbench search` finds the highest load that meets it.",
        _ if run.plan().is_diagnosis() => {
            "Find the slow requests in requests.jsonl, and by their `request_id` in the server's log."
        }
        _ => "`llmbench diagnose`, with the same workload and load, tests for these.",
    };
    evidence["symptom"] = serde_json::json!(kind);
    Details {
        severity: if kind == Kind::MissedSlo { Severity::Info } else { Severity::Warning },
        message: format!("{seen}. No test has shown why; it may be {rivals}."),
        evidence,
        advice: advice.into(),
        steps,
    }
    .costing(share, of)
}

//! Every finding: its code, its rule, and the experiment that provokes it.

use serde::Serialize;

use super::outcome::{Details, Outcome, Severity};
use super::rules;
use super::scope::Scope;
use crate::analysis::run::Run;
use crate::data::experiment::Experiment::{self, *};

#[derive(Clone, Copy)]
pub enum Rule {
    /// Looks at the run as a whole.
    Run(fn(&Run) -> Vec<Details>),
    /// Looks at one target, and needs its whole load, which one shard has not seen.
    Load(fn(&Scope) -> Outcome),
    /// Looks at one target's requests one by one.
    Requests(fn(&Scope) -> Outcome),
    /// Made of the symptoms that the other rules have left.
    Last,
}

macro_rules! registry {
    ($($code:ident $name:literal $kind:ident($($rule:ident)?) $experiment:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
        pub enum Code {
            $(#[serde(rename = $name)] $code,)*
        }

        impl Code {
            /// In the order of the checklist.
            pub const ALL: &[Self] = &[$(Self::$code),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$code => $name,)* }
            }

            pub(super) fn rule(self) -> Rule {
                match self { $(Self::$code => Rule::$kind $((rules::$rule::judge))?,)* }
            }

            /// Absent where `diagnose` has none for it.
            pub fn experiment(self) -> Option<Experiment> {
                match self { $(Self::$code => $experiment,)* }
            }
        }
    };
}

registry! {
    ClientLimited     "client-limited"      Run(client_limited)         None;
    PoorOverlap       "poor-overlap"        Run(poor_overlap)           None;
    StuckRequests     "stuck-requests"      Run(stuck_requests)         None;
    ImplausibleCounts "implausible-counts"  Run(implausible_counts)     None;
    Errors            "errors"              Run(errors)                 None;
    Overloaded        "overloaded"          Load(overloaded)            None;
    OtherTraffic      "other-traffic"       Load(other_traffic)         Some(Probes);
    UnevenReplicas    "uneven-replicas"     Load(uneven_replicas)       Some(Ladder);
    SlotPollution     "slot-pollution"      Load(slot_pollution)        Some(Serial);
    Drift             "drift"               Load(drift)                 Some(Serial);
    BufferedStream    "buffered-stream"     Requests(buffered_stream)   Some(OutputLengths);
    ShortOutput       "short-output"        Requests(short_output)      Some(OutputLengths);
    DelayedAck        "delayed-ack"         Load(delayed_ack)           Some(Connections);
    PrefixCacheMiss   "prefix-cache-miss"   Load(prefix_cache_miss)     Some(Prefixes);
    CacheBlindRouting "cache-blind-routing" Load(cache_blind_routing)   Some(Prefixes);
    PrefixCacheHit    "prefix-cache-hit"    Requests(prefix_cache_hit)  Some(Serial);
    RateLimited       "rate-limited"        Requests(rate_limited)      Some(Refusals);
    Queueing          "queueing"            Load(queueing)              Some(Ladder);
    KvPressure        "kv-pressure"         Load(kv_pressure)           Some(TokenLadder);
    BatchCliff        "batch-cliff"         Load(batch_cliff)           Some(Drain);
    CorruptOutput     "corrupt-output"      Requests(corrupt_output)    Some(Ladder);
    StreamingPenalty  "streaming-penalty"   Load(streaming_penalty)     Some(Modes);
    PrefillStall      "prefill-stall"       Load(prefill_stall)         Some(Injection);
    FrontendBlocked   "frontend-blocked"    Load(frontend_blocked)      Some(Injection);
    Throttling        "throttling"          Load(throttling)            Some(Sustained);
    ColdStart         "cold-start"          Load(cold_start)            Some(Rest);
    AbandonedWork     "abandoned-work"      Load(abandoned_work)        Some(HangUps);
    TruncatedPrompt   "truncated-prompt"    Requests(truncated_prompt)  Some(PromptLengths);
    PeriodicPauses    "periodic-pauses"     Load(periodic_pauses)       Some(LongAnswers);
    StreamCut         "stream-cut"          Requests(stream_cut)        Some(LongAnswers);
    UnequalOutput     "unequal-output"      Run(unequal_output)         None;
    Unexplained       "unexplained"         Last()                      None;
}

impl Code {
    /// Whether a list of names, such as a plan's `checks`, holds it.
    pub fn is_among(self, names: &[String]) -> bool {
        names.iter().any(|name| name == self.name())
    }

    /// `diagnose --only` still reports these: they account for failures, or cast doubt on what was asked about.
    pub(super) fn is_never_left_out(self) -> bool {
        matches!(self, Self::RateLimited | Self::StreamCut | Self::CorruptOutput | Self::OtherTraffic)
    }

    pub(super) fn doubts_the_figures(self) -> bool {
        matches!(self, Self::ClientLimited | Self::PoorOverlap | Self::ImplausibleCounts)
    }

    pub fn with(self, details: Details) -> Finding {
        let Details { severity, message, evidence, advice, steps } = details;
        Finding { code: self, severity, message, evidence, advice, steps }
    }
}

impl std::fmt::Display for Code {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

/// An entry of `findings` in `run.json`. `Details` describes the fields.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    pub message: String,
    pub evidence: serde_json::Value,
    pub advice: String,
    pub steps: Vec<usize>,
}

impl Finding {
    /// The share that `Details::costing` stated, or else 0.
    pub(super) fn cost(&self) -> f64 {
        self.evidence["cost"]["share"].as_f64().unwrap_or(0.0)
    }
}

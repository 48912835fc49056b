//! `stream-cut`: something ends every request that reaches one elapsed time.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, longest_answer_ms, numbers};
use crate::analysis::findings::signals::failures::Cut;
use crate::data::text::milliseconds;

/// Gateways' usual limits begin here, so a shorter answer has provoked none of them.
const SHORTEST_TELLING_MS: f64 = 15_000.0;

pub fn judge(scope: &Scope) -> Outcome {
    let Some(Cut { after_ms, requests, were_silent }) = Cut::of(scope) else {
        return match longest_answer_ms(scope) {
            Some(ms) if ms >= SHORTEST_TELLING_MS => {
                Outcome::Passed(format!("an answer ran for {}", milliseconds(ms)))
            }
            Some(ms) => Outcome::Unknown(format!("the longest answer ran for only {}", milliseconds(ms))),
            None => Outcome::unknown("no answer finished"),
        };
    };
    let steps = numbers(requests.iter().map(|(step, _)| step));
    let sampled: usize =
        steps.iter().filter_map(|step| scope.run.steps.get(*step)).map(|step| step.sample.len()).sum();
    let how = requests[0].1.error.as_ref().map_or("no finish reason".into(), |fault| fault.kind.to_string());
    let (state, cause, setting) = if were_silent {
        (
            "while silent",
            "how long it waits for a reply",
            "nginx: `proxy_read_timeout`; a load balancer's idle timeout",
        )
    } else {
        (
            "in mid-answer",
            "how long a request may last",
            "Envoy: the route's `timeout`; a load balancer's request timeout",
        )
    };
    let details = Details {
        severity: Severity::Error,
        message: format!(
            "{} of {sampled} requests were ended {state} after {} each ({how}), and none lasted longer. A gateway, or \
             the server, limits {cause}.",
            requests.len(),
            milliseconds(after_ms)
        ),
        evidence: json!({"after_ms": after_ms, "after_s": after_ms / 1e3, "cut": requests.len(), "were_silent": were_silent}),
        advice: format!("Raise that timeout above your longest request ({setting})."),
        steps,
    };
    Outcome::Found(details.costing(requests.len() as f64 / sampled.max(1) as f64, "those requests"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::findings::fixtures::{closed, codes, failed, request, wording};
    use crate::analysis::run::Run;
    use crate::data::record::{FaultKind, Record};

    /// Four streams that start 300 ms apart and break after `lasted_ms(their number)`, and one that ends well.
    fn broken(lasted_ms: fn(u64) -> u64, whole_ms: u64) -> Run {
        let record = |n| Record {
            chunks_us: vec![300_000 * n + 9; 1 + n as usize],
            ..failed(300 * n, lasted_ms(n), FaultKind::Truncated)
        };
        Run::of(vec![(
            closed(5, 32, 2),
            (0..4).map(record).chain([request(0, 32, [30, whole_ms])]).collect(),
        )])
    }

    #[test]
    fn one_elapsed_time_is_a_cut_and_one_instant_is_a_crash() {
        insta::assert_snapshot!(wording(&broken(|n| 7500 + n, 40)));
        assert_eq!(codes(&broken(|n| 7700 - 300 * n, 40)), ["errors"]);
    }

    #[test]
    fn one_length_of_silence_is_a_read_timeout_whenever_it_began() {
        let record = |n: u64| Record {
            chunks_us: vec![2_000_000 * n],
            ..failed(0, 2000 * n + 5000, FaultKind::Truncated)
        };
        let records = (0..4).map(record).chain([request(0, 32, [30, 20_000])]);
        let records = records.map(|record| Record { first_byte_us: Some(0), ..record });
        let findings = Run::of(vec![(closed(5, 32, 2), records.collect())]).findings();
        assert_eq!((findings.len(), &findings[0].evidence["after_s"]), (1, &json!(5.0)));
    }

    #[test]
    fn a_time_that_another_request_outlasted_is_no_limit() {
        assert_eq!(codes(&broken(|n| 7500 + n, 12_000)), ["errors"]);
    }
}

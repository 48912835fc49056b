//! `stream-cut`: something ends every request that reaches one elapsed time.

use crate::analysis::findings::prelude::*;
use crate::analysis::findings::signals::failures::Cut;

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_requests("stream-cut", judge)
    .tested_by(&[LongAnswers, SilentAnswer])
    .harms(&[Pace])
    .always_judged();

/// Gateways' usual limits end here, so a shorter answer has not provoked them all.
pub const LONGEST_USUAL_LIMIT: Micros = 60 * SECOND;

fn judge(scope: &Scope) -> Outcome {
    let Some(Cut { after_ms, requests, were_silent }) = Cut::of(scope) else {
        return match longest_answer_ms(&scope.steps).ok_or("no answer finished")? {
            ms if ms > to_ms(LONGEST_USUAL_LIMIT) => {
                passed(format!("an answer ran for {}", milliseconds(ms)))
            }
            ms => Err(format!(
                "the longest answer ran for only {}, and a limit may lie beyond",
                milliseconds(ms)
            )
            .into()),
        };
    };
    let mut steps: Vec<&Step> = requests.iter().map(|(step, _)| *step).collect();
    steps.dedup_by_key(|step| step.summary.step);
    let (cut, sampled) = (requests.len(), steps.iter().map(|step| step.sample.len()).sum::<usize>());
    let how = requests[0].1.error.as_ref().map_or("no finish reason".into(), |fault| fault.kind.to_string());
    let (state, cause, setting) = match were_silent {
        true => (
            "while silent",
            "how long it waits for a reply",
            "nginx: `proxy_read_timeout`; a load balancer's idle timeout",
        ),
        false => (
            "in mid-answer",
            "how long a request may last",
            "Envoy: the route's `timeout`; a load balancer's request timeout",
        ),
    };
    let message = format!(
        "{cut} of {sampled} requests were ended {state} after {} each ({how}), and none lasted longer. A gateway, or \
         the server, limits {cause}.",
        milliseconds(after_ms)
    );
    let advice = format!("Raise that timeout above your longest request ({setting}).");
    let evidence =
        json!({"after_ms": after_ms, "after_s": after_ms / 1e3, "cut": cut, "were_silent": were_silent});
    Ok(Finding::new(message, advice, evidence, &steps)
        .into_error()
        .costing(cut as f64 / sampled as f64, "those requests"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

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

//! `stream-cut`: something ends every request that reaches one elapsed time.

use crate::analysis::findings::prelude::*;

rule!("stream-cut", EachRequest(judge), experiments: &[LongAnswers, SilentAnswer], harms: &[Pace],
      is_always_judged: true);

/// Gateways' usual limits end here, so a shorter answer has not provoked them all.
pub const LONGEST_USUAL_LIMIT: Micros = 60 * SECOND;

fn judge(scope: &Scope) -> Outcome {
    let Some(Cut { after_ms, requests, were_silent }) = Cut::of(scope) else {
        let longest_ms = longest_answer_ms(&scope.steps).ok_or("no answer finished")?;
        let (longest, is_long) = (milliseconds(longest_ms), longest_ms > to_ms(LONGEST_USUAL_LIMIT));
        require!(is_long, "the longest answer ran for only {longest}, and a limit may lie beyond");
        pass!("an answer ran for {longest}");
    };
    let steps = requests.iter().map(|(step, _)| *step).unique_by(|step| step.number()).collect_vec();
    let (cut, sampled, after) = (requests.len(), all_sent(&steps).count(), milliseconds(after_ms));
    let how = fault_of(requests[0].1).map_or("no finish reason".into(), |kind| kind.to_string());
    let (state, cause, setting) = if were_silent {
        ("while silent", "it waits for a reply", "nginx: `proxy_read_timeout`; a load balancer's idle")
    } else {
        ("in mid-answer", "a request may last", "Envoy: the route's `timeout`; a load balancer's request")
    };
    let message = format!(
        "{cut} of {sampled} requests were ended {state} after {after} each ({how}), and none lasted longer. A gateway, \
         or the server, limits how long {cause}."
    );
    let advice = format!("Raise that timeout above your longest request ({setting} timeout).");
    let evidence =
        json!({"after_ms": after_ms, "after_s": after_ms / 1e3, "cut": cut, "were_silent": were_silent});
    let finding = Finding::new(message, advice, evidence, &steps).into_error();
    Ok(finding.costing(cut as f64 / sampled as f64, "those requests"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{FaultKind::Truncated, *};

    /// Four streams that start 300 ms apart and break after `lasted_ms(their number)`, and one that ends well.
    fn broken(lasted_ms: fn(u64) -> u64, whole_ms: u64) -> Run {
        let chunks_us = |n: u64| vec![300_000 * n + 9; 1 + n as usize];
        let cut = |n| Record { chunks_us: chunks_us(n), ..failed(300 * n, lasted_ms(n), Truncated) };
        run_of([(closed(5, 32, 2), (0..4).map(cut).chain([request(0, 32, [30, whole_ms])]).collect())])
    }

    #[test]
    fn one_elapsed_time_is_a_cut_and_one_instant_is_a_crash() {
        assert_snapshot!(wording(&broken(|n| 7500 + n, 40)));
        assert_eq!(codes(&broken(|n| 7700 - 300 * n, 40)), ["errors"]);
        assert_eq!(codes(&broken(|n| 7500 + n, 12_000)), ["errors"], "another request outlasted it");
        // One length of silence is a read timeout, whenever it began.
        let cut = |ms: u64| Record { chunks_us: vec![1000 * ms], ..failed(0, ms + 5000, Truncated) };
        let records = [cut(0), cut(2000), cut(4000), cut(6000), request(0, 32, [30, 20_000])];
        let records = records.map(|record| Record { first_byte_us: Some(0), ..record });
        let findings = run_of([(closed(5, 32, 2), records.into())]).findings();
        assert_eq!((findings.len(), &findings[0].evidence["after_s"]), (1, &json!(5.0)));
    }
}

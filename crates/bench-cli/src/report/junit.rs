//! JUnit XML for CI systems: one case a check. An inconclusive check is a skipped case.

use super::comparison::sentence;
use super::markup::Escaped;
use crate::analysis::compare::Comparison;
use crate::analysis::findings::{self, Finding, Outcome};
use crate::analysis::run::Run;
use crate::data::verdict::Verdict;

struct Case {
    group: String,
    name: String,
    verdict: Verdict,
    detail: String,
}

/// The steps of a search or a diagnosis are only the means to its checks, and may well miss an SLO.
pub fn of_run(run: &Run) -> String {
    let checklist = findings::checklist(run).into_iter().map(|check| Case {
        group: "diagnose".into(),
        name: check.code.into(),
        verdict: match check.outcome {
            Outcome::Passed => Verdict::Pass,
            Outcome::Found => Verdict::Fail,
            Outcome::CouldNotTell => Verdict::Inconclusive,
        },
        detail: check.detail,
    });
    let capacity = run.header.capacity.iter().map(|capacity| Case {
        group: "search".into(),
        name: "capacity".into(),
        verdict: capacity.verdict,
        detail: capacity.summary.clone(),
    });
    let answers: Vec<Case> = checklist.chain(capacity).collect();
    let cases = if answers.is_empty() { of_steps(run) } else { answers };
    render(&cases, &super::content::document(run).lead, &run.findings())
}

fn of_steps(run: &Run) -> Vec<Case> {
    let mut cases = Vec::new();
    for (index, plan) in run.plan().steps.iter().enumerate() {
        let group = format!("#{index} {}", plan.title());
        let summary = run.steps.get(index).map(|step| &step.summary);
        let verdict = match summary {
            Some(summary) if summary.requests.ok == 0 && summary.requests.failed > 0 => Verdict::Fail,
            Some(summary) if summary.complete && summary.requests.ok > 0 => Verdict::Pass,
            _ => Verdict::Inconclusive,
        };
        let detail = summary.map_or("not begun".into(), |summary| {
            let samples = summary.error_samples.iter().map(|(kind, message)| format!("; {kind}: {message}"));
            format!(
                "{} of {} requests succeeded{}",
                summary.requests.ok,
                summary.requests.sent,
                samples.collect::<String>()
            )
        });
        cases.push(Case { group: group.clone(), name: "measured".into(), verdict, detail });
        for check in summary.and_then(|summary| summary.slo.as_ref()).into_iter().flat_map(|slo| &slo.checks)
        {
            let (name, detail) = (check.slo.to_string(), check.detail.clone());
            cases.push(Case { group: group.clone(), name, verdict: check.verdict, detail });
        }
    }
    cases
}

pub fn of_comparison(comparison: &Comparison) -> String {
    let checks = comparison.checks.iter().map(|check| Case {
        group: check.point.clone(),
        name: check.metric.to_string(),
        verdict: check.verdict.unwrap_or(Verdict::Pass),
        detail: sentence(check),
    });
    let slos = comparison.slos.iter().map(|slo| Case {
        group: slo.point.clone(),
        name: slo.slo.to_string(),
        verdict: slo.verdict,
        detail: slo.detail.clone(),
    });
    let obstacles = comparison.obstacles.iter().map(|obstacle| Case {
        group: "evidence".into(),
        name: obstacle.clone(),
        verdict: Verdict::Inconclusive,
        detail: obstacle.clone(),
    });
    let cases: Vec<Case> = checks.chain(slos).chain(obstacles).collect();
    render(&cases, &super::comparison::document(comparison).lead, &comparison.findings)
}

fn render(cases: &[Case], lead: &[String], findings: &[Finding]) -> String {
    let count = |verdict| cases.iter().filter(|case| case.verdict == verdict).count();
    let counts = format!(
        r#"name="llmbench" tests="{}" failures="{}" errors="0" skipped="{}""#,
        cases.len(),
        count(Verdict::Fail),
        count(Verdict::Inconclusive)
    );
    let mut xml = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {counts}>\n  <testsuite {counts}>\n"
    );
    for Case { group, name, verdict, detail } in cases {
        let (group, name, detail) = (Escaped(group), Escaped(name), Escaped(detail));
        let body = match verdict {
            Verdict::Pass => format!("<system-out>{detail}</system-out>"),
            Verdict::Inconclusive => format!(r#"<skipped message="inconclusive: {detail}"/>"#),
            Verdict::Fail => format!(r#"<failure message="{detail}">{detail}</failure>"#),
        };
        xml += &format!("    <testcase classname=\"{group}\" name=\"{name}\">{body}</testcase>\n");
    }
    let findings =
        findings.iter().map(|f| format!("{}[{}] {} Try: {}", f.severity.name(), f.code, f.message, f.advice));
    let notes = lead.iter().cloned().chain(findings).collect::<Vec<_>>().join("\n");
    xml + &format!("    <system-out>{}</system-out>\n  </testsuite>\n</testsuites>\n", Escaped(&notes))
}

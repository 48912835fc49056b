//! JUnit XML for CI systems: one case a check. An inconclusive check is a skipped case.
//!
//! quick-xml writes it. The JUnit crates do not fit: quick-junit puts `skipped` on `<testsuites>`, which Jenkins'
//! schema refuses, and junit-report neither counts skipped cases nor escapes its CDATA.

use std::io;

use quick_xml::events::{BytesDecl, BytesText, Event};

use super::comparison::sentence;
use crate::analysis::compare::Comparison;
use crate::analysis::findings::{self, CheckOutcome, Finding};
use crate::analysis::run::Run;
use crate::data::text::printable;
use crate::data::verdict::Verdict;

type Xml = quick_xml::Writer<Vec<u8>>;

struct Case {
    group: String,
    name: String,
    verdict: Verdict,
    detail: String,
}

/// A search or a diagnosis reports its result and not its steps, which miss SLOs by design.
pub fn of_run(run: &Run) -> String {
    let checklist = findings::checklist(run).into_iter().map(|check| Case {
        group: "diagnose".into(),
        name: check.code.to_string(),
        verdict: match check.outcome {
            CheckOutcome::Passed => Verdict::Pass,
            CheckOutcome::Found => Verdict::Fail,
            CheckOutcome::CouldNotTell => Verdict::Inconclusive,
        },
        detail: check.detail,
    });
    let capacity = run.header.capacity.iter().map(|capacity| Case {
        group: "search".into(),
        name: "capacity".into(),
        verdict: run.verdict().unwrap_or(capacity.verdict),
        detail: capacity.summary.clone(),
    });
    let tuning = run.header.tuning.iter().map(|tuning| Case {
        group: "tune".into(),
        name: "a setting meets the SLOs".into(),
        verdict: if run.header.complete { tuning.verdict() } else { Verdict::Inconclusive },
        detail: tuning.winner().map(|(winner, _)| winner.name()).unwrap_or_default(),
    });
    let answers: Vec<Case> = checklist.chain(capacity).chain(tuning).collect();
    let mut cases = if answers.is_empty() { of_steps(run) } else { answers };
    if run.header.prediction.is_some() {
        cases.iter_mut().for_each(|case| case.verdict = case.verdict.max(Verdict::Inconclusive));
    }
    render(&cases, &super::content::document(run).answer.in_words(), &run.findings())
}

fn of_steps(run: &Run) -> Vec<Case> {
    let mut cases = Vec::new();
    for (index, plan) in run.plan().steps.iter().enumerate() {
        let group = format!("#{index} {}", plan.title());
        let summary = run.steps.get(index).map(|step| &step.summary);
        let verdict = match summary {
            Some(summary) if summary.requests.ok == 0 && summary.requests.failed > 0 => Verdict::Fail,
            Some(summary) if summary.requests.ok > 0 => {
                summary.defects.iter().fold(Verdict::Pass, |verdict, defect| defect.kind.limit(verdict))
            }
            _ => Verdict::Inconclusive,
        };
        let detail = summary.map_or("not started".into(), |summary| {
            let samples = summary.error_samples.iter().map(|(kind, message)| format!("; {kind}: {message}"));
            let samples = samples.chain(summary.defects.iter().map(|defect| format!("; {}", defect.detail)));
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
        name: check.name(),
        verdict: check.verdict.unwrap_or(Verdict::Pass),
        detail: sentence(check),
    });
    let slos = comparison.slos.iter().map(|slo| Case {
        group: slo.point.clone(),
        name: slo.slo.to_string(),
        verdict: slo.verdict,
        detail: slo.detail.clone(),
    });
    let evidence = |verdict| {
        move |words: &String| Case {
            group: "evidence".into(),
            name: words.clone(),
            verdict,
            detail: words.clone(),
        }
    };
    let obstacles = (comparison.broken_work.iter().map(evidence(Verdict::Fail)))
        .chain(comparison.obstacles.iter().map(evidence(Verdict::Inconclusive)));
    let cases: Vec<Case> = checks.chain(slos).chain(obstacles).collect();
    render(&cases, &super::comparison::document(comparison).answer.in_words(), &comparison.findings)
}

fn render(cases: &[Case], lead: &[String], findings: &[Finding]) -> String {
    let findings =
        findings.iter().map(|f| format!("{}[{}] {} Try: {}", f.severity.name(), f.code, f.message, f.advice));
    let notes = lead.iter().cloned().chain(findings).collect::<Vec<_>>().join("\n");
    let mut xml = Xml::new_with_indent(Vec::new(), ' ', 2);
    // Writing to memory cannot fail.
    let _ = write_suite(&mut xml, cases, &notes);
    String::from_utf8_lossy(&xml.into_inner()).into_owned() + "\n"
}

fn write_suite(xml: &mut Xml, cases: &[Case], notes: &str) -> io::Result<()> {
    let count = |verdict| cases.iter().filter(|case| case.verdict == verdict).count().to_string();
    let (tests, failures, skipped) =
        (cases.len().to_string(), count(Verdict::Fail), count(Verdict::Inconclusive));
    let totals = [("name", "llmbench"), ("tests", &*tests), ("failures", &*failures), ("errors", "0")];
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    xml.create_element("testsuites").with_attributes(totals).write_inner_content(|xml| {
        let suite =
            xml.create_element("testsuite").with_attributes(totals).with_attribute(("skipped", &*skipped));
        suite.write_inner_content(|xml| {
            cases.iter().try_for_each(|case| write_case(xml, case))?;
            xml.create_element("system-out").write_text_content(BytesText::new(&legal(notes))).map(drop)
        })?;
        Ok(())
    })?;
    Ok(())
}

fn write_case(xml: &mut Xml, case: &Case) -> io::Result<()> {
    let [group, name, detail] = [&case.group, &case.name, &case.detail].map(|text| legal(text));
    let element = xml.create_element("testcase").with_attributes([("classname", &*group), ("name", &*name)]);
    element.write_inner_content(|xml| {
        let text = BytesText::new(&detail);
        match case.verdict {
            Verdict::Pass => xml.create_element("system-out").write_text_content(text),
            Verdict::Fail => {
                xml.create_element("failure").with_attribute(("message", &*detail)).write_text_content(text)
            }
            Verdict::Inconclusive => {
                let message = format!("inconclusive: {detail}");
                xml.create_element("skipped").with_attribute(("message", &*message)).write_empty()
            }
        }
        .map(drop)
    })?;
    Ok(())
}

/// Without the characters that XML cannot hold, even escaped.
fn legal(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The elements and attributes are those of Jenkins' junit-10.xsd, which has `skipped` on the inner suite only.
    #[test]
    fn each_verdict_has_its_element_and_text_stays_text() {
        let cases = [Verdict::Pass, Verdict::Fail, Verdict::Inconclusive].map(|verdict| Case {
            group: "a\"b".into(),
            name: "e2e<1s".into(),
            verdict,
            detail: "&\0\u{ffff}".into(),
        });
        let expected = r#"<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="llmbench" tests="3" failures="1" errors="0">
  <testsuite name="llmbench" tests="3" failures="1" errors="0" skipped="1">
    <testcase classname="a&quot;b" name="e2e&lt;1s">
      <system-out>&amp; �</system-out>
    </testcase>
    <testcase classname="a&quot;b" name="e2e&lt;1s">
      <failure message="&amp; �">&amp; �</failure>
    </testcase>
    <testcase classname="a&quot;b" name="e2e&lt;1s">
      <skipped message="inconclusive: &amp; �"/>
    </testcase>
    <system-out>]]&gt;</system-out>
  </testsuite>
</testsuites>
"#;
        assert_eq!(render(&cases, &["]]>".into()], &[]), expected);
    }
}

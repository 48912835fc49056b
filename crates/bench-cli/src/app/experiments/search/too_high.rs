//! Whether a step of a search shows that its load is too high.

use crate::analysis::findings::rules::overloaded;
use crate::analysis::run::Run;
use crate::analysis::stats::{SloCheck, Step, deviation, mean, samples_of};
use crate::app::session::Session;
use crate::app::terminal;
use crate::data::exit::{Failure, Result};
use crate::data::metric::{Figure, Statistic};
use crate::data::plan::StepPlan;
use crate::data::record::Record;
use crate::data::slo::Slo;
use crate::data::verdict::Verdict;

/// A step is cut into so many stretches, each long enough to hold whole queues.
const STRETCHES: usize = 6;
/// Student's t for 90% on one side, with that many.
const SURE: f64 = 1.48;

/// Measures the step, and says why its load is too high, if it is. Fails if the server is gone for good.
pub async fn measure(session: &mut Session, step: StepPlan) -> Result<Option<String>> {
    let was_down = session.run.server_down().is_some();
    if session.measure(step.clone()).await?.summary.was_stalled() {
        session.measure(step).await?;
    }
    let (run, index) = (&session.run, session.run.steps.len() - 1);
    // A load may bring a server down that is back for the next, lighter one.
    if let Some(down) = run.server_down().filter(|_| was_down) {
        return Err(Failure::cannot_measure(down));
    }
    let failure = why_too_high(run, index);
    terminal::say(&format!(
        "  {}",
        failure.as_ref().map_or("The load is not too high.".into(), |why| format!("The load {why}."))
    ));
    Ok(failure)
}

/// Why a step's load is too high, if it is. A floor on throughput says nothing of that, and is judged at the end.
pub fn why_too_high(run: &Run, index: usize) -> Option<String> {
    let step = &run.steps[index].summary;
    if let Some(defect) = step.broken_work() {
        return Some(format!("is not served: {defect}"));
    }
    let is_missed = |check: &&SloCheck| {
        !matches!(check.slo.figure, Figure::Throughput | Figure::Requests) && !check.looks_met
    };
    if let Some(missed) = step.slo.iter().flat_map(|slo| &slo.checks).find(is_missed) {
        return Some(format!("misses {} ({})", missed.slo, missed.detail));
    }
    let is_overloaded = step.rate_per_s.is_some()
        && run
            .findings()
            .iter()
            .any(|finding| finding.code == overloaded::RULE.code && finding.steps.contains(&index));
    (is_overloaded || step.stopped.is_some()).then(|| "overloads the server".into())
}

/// What to say of a confirming step whose SLOs have this verdict.
pub fn caveat(step: &Step, verdict: Verdict) -> String {
    match (verdict, step.summary.defects.first()) {
        (Verdict::Pass, _) => String::new(),
        (_, Some(defect)) => format!(" It is not confirmed: {defect}."),
        (Verdict::Inconclusive, None) => {
            " There were too few samples to confirm it; raise --requests or --duration.".into()
        }
        (Verdict::Fail, None) => {
            " But its throughput is below the SLO's floor, so no load meets them all.".into()
        }
    }
}

/// Whether the step met an SLO too narrowly to expect another to. Requests that arrive together wait together, so the
/// error comes from how stretches of the step differ, and not from the number of requests.
pub fn is_narrow(run: &Run, step: &Step) -> bool {
    run.plan().slos.iter().any(|slo| is_in_doubt(slo, step))
}

fn is_in_doubt(slo: &Slo, step: &Step) -> bool {
    let Figure::Latency(metric, statistic) = slo.figure else { return false };
    let of_stretch = |records: &[Record]| {
        let samples = records
            .iter()
            .filter(|record| slo.covers(record.class.as_deref()))
            .flat_map(|record| samples_of(record, metric));
        mean(samples.map(|sample| {
            if statistic == Statistic::Mean { sample } else { f64::from(!slo.is_met_by(sample)) }
        }))
    };
    let stretches: Vec<f64> =
        step.sample.chunks(step.sample.len().div_ceil(STRETCHES).max(1)).filter_map(of_stretch).collect();
    let highest = mean(stretches.iter().copied()).unwrap_or(0.0)
        + SURE * deviation(&stretches) / (STRETCHES as f64).sqrt();
    match statistic {
        Statistic::Mean => !slo.is_met_by(highest),
        Statistic::Percentile(percent) => highest > 1.0 - percent / 100.0,
        Statistic::Max => false,
    }
}

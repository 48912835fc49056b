//! Finds the highest load that meets the SLOs: short probes find the boundary, and full steps confirm it.

mod bracket;

use crate::analysis::findings::Code;
use crate::analysis::run::Run;
use crate::analysis::stats::{SloCheck, Step};
use crate::app::session::Session;
use crate::app::terminal;
use crate::data::exit::Result;
use crate::data::header::Capacity;
use crate::data::metric::Figure;
use crate::data::plan::{Load, Pattern, StepPlan};
use crate::data::slo::Slo;
use crate::data::units::{Rate, Span};
use crate::data::verdict::Verdict;
pub use bracket::Axis;
use bracket::{Bracket, Trial};

/// Ends a search whose boundary keeps moving.
const MOST_STEPS: usize = 48;

pub struct Search {
    pub axis: Axis,
    pub start: Option<f64>,
    pub highest: f64,
    /// The load as it was asked for, before any default. Its users or rate are replaced in each step.
    pub load: Load,
    /// Absent for the default staggered start.
    pub ramp: Option<Span>,
    /// All users start at once, and their first requests are measured too.
    pub burst: bool,
    /// Every step is this one at another load.
    pub template: StepPlan,
    /// One request's time on the idle server.
    pub request_s: f64,
}

impl Search {
    pub async fn run(&self, session: &mut Session) -> Result<Capacity> {
        let one_user = if self.axis == Axis::Rate { (1.0 / self.request_s).clamp(0.01, 100.0) } else { 1.0 };
        let mut bracket = Bracket::new(self.axis, self.start.unwrap_or(one_user), self.highest);
        let mut ceiling = "the limit of the search (--max)";
        while let Some(trial) = bracket.next().filter(|_| session.run.steps.len() < MOST_STEPS) {
            let step = self.step(trial, &session.run.plan().slos);
            session.measure(step).await?;
            let index = session.run.steps.len() - 1;
            let failure = why_too_high(&session.run, index);
            terminal::say(&format!("  {}", failure.as_deref().unwrap_or("meets the SLOs")));
            bracket.record(trial, failure.is_none());
            if failure.is_none() && bracket.lowest_failing().is_none() && self.has_levelled_off(&session.run)
            {
                bracket.cap(trial.load);
                ceiling = "where throughput stopped growing and no latency SLO was set";
            }
        }
        Ok(self.conclude(&bracket, &session.run, ceiling))
    }

    fn step(&self, trial: Trial, slos: &[Slo]) -> StepPlan {
        let fewest = if trial.confirming {
            slos.iter().map(Slo::samples_needed).max().unwrap_or(0).max(20)
        } else {
            6
        };
        let workload = &self.template.workload;
        let (pattern, requests) = match self.axis {
            Axis::Concurrency => (
                self.closed(trial.load as u32),
                workload.requests_for(trial.load as u32, if trial.confirming { 5 } else { 2 }) as f64,
            ),
            Axis::Rate => {
                // A backlog needs time to show.
                let seconds = (self.request_s * 4.0).max(4.0) * if trial.confirming { 3.0 } else { 1.0 };
                (self.at_rate(trial.load), trial.load * seconds * f64::from(workload.turns.unwrap_or(1)))
            }
        };
        // Whoever asks for a burst wants it judged.
        let mut load = Load { pattern, lead_in: self.axis == Axis::Concurrency && !self.burst, ..self.load };
        let measured = (requests.ceil() as u64).saturating_sub(load.lead_in_requests());
        // --requests is a floor: a fixed count would leave the users beyond it idle, and any load would pass.
        if load.requests.is_some() || load.duration.is_none() {
            load.requests = Some(measured.max(load.requests.unwrap_or(fewest)));
        }
        let stage = if trial.confirming { "confirm" } else { "probe" };
        let label = self.template.label.as_ref().map_or(stage.into(), |label| format!("{label}, {stage}"));
        StepPlan { load, label: Some(label), ..self.template.clone() }
    }

    fn closed(&self, concurrency: u32) -> Pattern {
        let ramp = self.ramp.or(self.burst.then_some(Span(0)));
        ramp.map_or(Pattern::closed(concurrency), |ramp| Pattern::Closed { concurrency, ramp })
    }

    fn at_rate(&self, per_second: f64) -> Pattern {
        let burstiness = match self.load.pattern {
            Pattern::Rate { burstiness, .. } => burstiness,
            _ => Some(1.0),
        };
        Pattern::Rate { rate: Rate::each_second(per_second), burstiness }
    }

    /// With only an error rate to meet, a server that queues would be pushed until it times out.
    fn has_levelled_off(&self, run: &Run) -> bool {
        let has_latency_slo = run.plan().slos.iter().any(|slo| matches!(slo.figure, Figure::Latency(..)));
        let [.., before, _, latest] = &run.steps[..] else { return false };
        let gain = latest
            .summary
            .requests_per_s
            .zip(before.summary.requests_per_s)
            .map(|(latest, before)| latest / before);
        self.axis == Axis::Concurrency && !has_latency_slo && gain.is_some_and(|gain| gain < 1.1)
    }

    fn conclude(&self, bracket: &Bracket, run: &Run, ceiling: &str) -> Capacity {
        let load_of = |step: &Step| step.summary.rate_per_s.or(step.summary.concurrency.map(f64::from));
        let step_at = |trial: Trial| run.steps.iter().rfind(|step| load_of(step) == Some(trial.load));
        let (low, high) =
            (bracket.highest_passing().and_then(step_at), bracket.lowest_failing().and_then(step_at));
        let beyond = high.map(|step| {
            format!("{} {}", step.plan.load.pattern, why_too_high(run, step.summary.step).unwrap_or_default())
        });
        let verdict_of =
            |step: &Step| step.summary.slo.as_ref().map_or(Verdict::Inconclusive, |slo| slo.verdict);
        let is_in_doubt =
            |step: &Step| verdict_of(step) == Verdict::Inconclusive && step.summary.client.is_limited();
        let (verdict, caveat) = match low.map(verdict_of) {
            _ if bracket.next().is_some() => {
                (Verdict::Inconclusive, " The boundary kept moving, so this is not confirmed.")
            }
            _ if high.is_some_and(is_in_doubt) => (
                Verdict::Inconclusive,
                " The load generator lagged at that load, so the server may carry more.",
            ),
            Some(Verdict::Inconclusive) => (
                Verdict::Inconclusive,
                " There were too few samples to confirm it; raise --requests or --duration.",
            ),
            Some(Verdict::Fail) => {
                (Verdict::Fail, " But its throughput is below the SLO's floor, so no load meets them all.")
            }
            Some(Verdict::Pass) => (Verdict::Pass, ""),
            None => (Verdict::Fail, ""),
        };
        let summary = match (low, beyond) {
            (Some(low), Some(beyond)) => format!("Capacity: {}; {beyond}.", low.plan.load.pattern),
            (Some(low), None) => format!("Capacity: at least {}, {ceiling}.", low.plan.load.pattern),
            (None, beyond) => format!("No load meets the SLOs: even {}.", beyond.unwrap_or_default()),
        };
        let found = low.filter(|_| verdict != Verdict::Fail).map(|step| &step.summary);
        Capacity {
            concurrency: found.and_then(|step| step.concurrency),
            rate_per_s: found.and_then(|step| step.rate_per_s),
            verdict,
            passing_step: found.map(|step| step.step),
            failing_step: high.map(|step| step.summary.step),
            summary: summary + caveat,
        }
    }
}

/// Why a step's load is too high, if it is. A floor on throughput says nothing of that, and is judged at the end.
fn why_too_high(run: &Run, index: usize) -> Option<String> {
    let step = &run.steps[index].summary;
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
            .any(|finding| finding.code == Code::Overloaded && finding.steps.contains(&index));
    (is_overloaded || step.stopped.is_some()).then(|| "overloads the server".into())
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::app::cli::Settings;
    use crate::load::transport::scripted::{Script, Scripted};

    /// Six slots; a request holds one for 500 ms, the first token coming after 50.
    async fn search(axis: Axis, flags: &str) -> (Capacity, Run) {
        let (origin, slots) = (tokio::time::Instant::now(), Mutex::new([0; 6]));
        let server = Scripted::new(move |_, _| {
            let (now, mut slots) = (origin.elapsed().as_millis() as u64, slots.lock().unwrap());
            let free_at = slots.iter_mut().min().unwrap();
            *free_at = now.max(*free_at) + 500;
            Script::ok().words(*free_at - 450 - now, 50, 10).done()
        });
        search_on(server, axis, flags).await
    }

    async fn search_on(server: Scripted, axis: Axis, flags: &str) -> (Capacity, Run) {
        let mut session = Session::simulated(flags, server);
        let template = session.run.header.plan.steps.remove(0);
        let given = Settings::from_line(flags).load;
        let search = Search {
            axis,
            start: None,
            highest: 4096.0,
            load: given.loads().unwrap().remove(0),
            ramp: given.ramp,
            burst: given.burst,
            template,
            request_s: 0.5,
        };
        (search.run(&mut session).await.unwrap(), session.run)
    }

    #[tokio::test(start_paused = true)]
    async fn the_slot_count_is_the_capacity_under_a_ttft_slo() {
        let (capacity, run) = search(Axis::Concurrency, "--slo ttft.p99<200ms").await;
        assert_eq!(
            (capacity.concurrency, capacity.rate_per_s, capacity.verdict),
            (Some(6), None, Verdict::Pass)
        );
        let above = &run.steps[capacity.failing_step.unwrap()].summary;
        assert_eq!((above.concurrency, above.requests.sent), (Some(7), 100));
    }

    #[tokio::test(start_paused = true)]
    async fn few_requests_or_long_conversations_leave_no_user_idle() {
        for flags in ["--slo ttft.max<200ms --requests 4", "--slo ttft.max<200ms --turns 8"] {
            assert_eq!(search(Axis::Concurrency, flags).await.0.concurrency, Some(6), "{flags}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_queue_of_the_first_wave_is_no_limit_unless_a_burst_is_asked_for() {
        // One prefill at a time, of 50 ms, and then a second of decoding: 21 users never meet, and each more adds 50 ms.
        let capacity = async |flags| {
            let (origin, free_at) = (tokio::time::Instant::now(), Mutex::new(0));
            let server = Scripted::new(move |_, _| {
                let (now, mut free_at) = (origin.elapsed().as_millis() as u64, free_at.lock().unwrap());
                *free_at = now.max(*free_at) + 50;
                Script::ok().words(*free_at - now, 100, 11).done()
            });
            search_on(server, Axis::Concurrency, flags).await.0.concurrency
        };
        assert_eq!(capacity("--slo ttft.max<220ms").await, Some(24));
        assert_eq!(capacity("--slo ttft.max<220ms --burst").await, Some(4));
    }

    #[tokio::test(start_paused = true)]
    async fn a_rate_search_ends_at_what_the_server_sustains_within_two_minutes() {
        let began = tokio::time::Instant::now();
        let rate = search(Axis::Rate, "--slo ttft.p90<200ms --rate 1/s --arrivals constant")
            .await
            .0
            .rate_per_s
            .unwrap();
        assert!((11.3..=12.2).contains(&rate), "{rate}");
        assert!(began.elapsed().as_secs() < 120);
    }

    #[tokio::test(start_paused = true)]
    async fn a28_a_search_ends_when_nothing_passes_and_when_everything_does() {
        let none = search(Axis::Concurrency, "--slo ttft.p50<10ms").await.0;
        assert_eq!((none.concurrency, none.verdict), (None, Verdict::Fail));
        let lax = search(Axis::Concurrency, "--slo errors<1%").await.0;
        assert!(lax.concurrency <= Some(32) && lax.summary.contains("stopped growing"), "{lax:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_throughput_floor_is_judged_at_the_capacity() {
        assert_eq!(
            search(Axis::Concurrency, "--slo ttft.p90<200ms,throughput>100").await.0.concurrency,
            Some(6)
        );
        assert_eq!(
            search(Axis::Concurrency, "--slo ttft.p90<200ms,throughput>500").await.0.verdict,
            Verdict::Fail
        );
    }
}

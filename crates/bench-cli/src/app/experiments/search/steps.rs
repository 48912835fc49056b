//! What a search is asked, and the steps that it measures.

use super::bracket::{Attempt, LoadKind};
use crate::app::experiments::traffic::at_rate;
use crate::data::plan::{Load, Pattern, StepPlan, Workload};
use crate::data::slo::Slo;
use crate::data::units::{SECOND, Span};

/// A probe at a rate lasts so many requests on the idle server, and at least so many seconds.
const PROBE: (f64, f64) = (6.0, 4.0);
/// A confirmation of random arrivals lasts so many, within these seconds: long enough for queues to come and go.
const CONFIRMATION: (f64, std::ops::RangeInclusive<f64>) = (36.0, 20.0..=90.0);
/// Evenly spaced arrivals settle at once, and a confirmation is so many probes long. No other is shorter.
const EVEN_CONFIRMATION: f64 = 3.0;
/// A step that takes so many times as long as its arrivals is overloaded, and is cut off.
const LONGEST_DRAIN: f64 = 3.0;

/// Among long sessions a probe and a confirmation last so many seconds, of which the users take this share to start.
const AMONG_SESSIONS: ([u64; 2], f64) = ([30, 75], 0.25);
/// At a rate, the load is whole only once the first sessions end. So those steps also last so many sessions.
const SESSIONS_AT_A_RATE: [f64; 2] = [2.0, 3.0];
/// A search by measurement takes about fifteen steps of two sessions, which must fit into five minutes.
const LONG_SESSION_S: f64 = 10.0;

pub struct Search {
    pub axis: LoadKind,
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
    /// The rate at which the idle server would be busy with one request after another.
    pub(super) fn one_at_a_time(&self) -> f64 {
        (1.0 / self.request_s).clamp(0.01, 100.0)
    }

    pub(super) fn has_random_arrivals(&self) -> bool {
        self.axis == LoadKind::Rate && !matches!(self.load.pattern, Pattern::Rate { burstiness: None, .. })
    }

    /// On the idle server.
    fn session_s(&self) -> f64 {
        let workload = &self.template.workload;
        workload.mean_turns() * (self.request_s + workload.mean_pause_s())
    }

    pub(super) fn has_long_sessions(&self) -> bool {
        self.template.workload.mean_turns() > 1.0 && self.session_s() > LONG_SESSION_S && !self.burst
    }

    /// How long a step's arrivals last.
    pub fn seconds(&self, confirming: bool) -> f64 {
        if self.has_long_sessions() {
            let stage = usize::from(confirming);
            return (SESSIONS_AT_A_RATE[stage] * self.session_s()).max(AMONG_SESSIONS.0[stage] as f64);
        }
        let probe = (self.request_s * PROBE.0).max(PROBE.1);
        let for_queues =
            (self.request_s * CONFIRMATION.0).clamp(*CONFIRMATION.1.start(), *CONFIRMATION.1.end());
        match confirming {
            false => probe,
            true if self.has_random_arrivals() => for_queues.max(probe * EVEN_CONFIRMATION),
            true => probe * EVEN_CONFIRMATION,
        }
    }

    /// Steps with another `draw` have other arrivals and lengths, so that one lucky opening cannot decide them all.
    pub(super) fn step(&self, attempt: Attempt, slos: &[Slo], draw: usize) -> StepPlan {
        /// A prime, so that neighbouring seeds share no draw.
        const DRAWS: u64 = 1_000_003;
        let fewest = if attempt.confirming {
            slos.iter().map(|slo| self.requests_to_judge(slo)).max().unwrap_or(0).max(20)
        } else {
            6
        };
        let workload = &self.template.workload;
        let (pattern, requests) = match self.axis {
            LoadKind::Concurrency => (
                self.closed(attempt.load as u32),
                workload.requests_for(attempt.load as u32, if attempt.confirming { 5 } else { 2 }) as f64,
            ),
            LoadKind::Rate => (
                at_rate(&self.load.pattern, attempt.load),
                attempt.load * self.seconds(attempt.confirming) * workload.mean_turns(),
            ),
        };
        // Whoever asks for a burst wants it judged.
        let mut load =
            Load { pattern, lead_in: self.axis == LoadKind::Concurrency && !self.burst, ..self.load };
        if self.axis == LoadKind::Concurrency && self.has_long_sessions() && load.requests.is_none() {
            let duration = *load
                .duration
                .get_or_insert(Span(AMONG_SESSIONS.0[usize::from(attempt.confirming)] * SECOND));
            let ramp = self.ramp.unwrap_or(Span((duration.0 as f64 * AMONG_SESSIONS.1) as u64));
            (load.pattern, load.lead_in) =
                (Pattern::Closed { concurrency: attempt.load as u32, ramp }, false);
        }
        if self.axis == LoadKind::Rate && self.has_long_sessions() && load.requests.is_none() {
            let to_judge = fewest as f64 / (attempt.load * workload.mean_turns()) + self.session_s();
            let seconds = self.seconds(attempt.confirming).max(to_judge).ceil() as u64;
            load.duration.get_or_insert(Span(seconds.saturating_mul(SECOND).min(Span::LONGEST)));
        }
        let measured = (requests.ceil() as u64).saturating_sub(load.lead_in_requests());
        // --requests is a floor: a fixed count would leave the users beyond it idle, and any load would pass.
        if load.requests.is_some() || load.duration.is_none() {
            load.requests = Some(measured.max(load.requests.unwrap_or(fewest)));
        }
        if let Some(requests) =
            load.requests.filter(|_| self.axis == LoadKind::Rate && workload.mean_turns() == 1.0)
        {
            let longest = (requests as f64 / attempt.load + self.request_s) * LONGEST_DRAIN;
            load.duration
                .get_or_insert(Span((longest.ceil() as u64).saturating_mul(SECOND).min(Span::LONGEST)));
        }
        let stage = if attempt.confirming { "confirm" } else { "probe" };
        let label = self.template.label.as_ref().map_or(stage.into(), |label| format!("{label}, {stage}"));
        let seed = workload.seed.wrapping_mul(DRAWS).wrapping_add(draw as u64 + 1);
        StepPlan {
            load,
            label: Some(label),
            workload: Workload { seed, ..workload.clone() },
            ..self.template.clone()
        }
    }

    /// A class gets its share only on average, so it is sent two standard deviations more than it needs.
    fn requests_to_judge(&self, slo: &Slo) -> u64 {
        let (needed, share) =
            (slo.samples_needed() as f64, self.template.workload.share_of_requests(slo.class.as_deref()));
        ((needed + 2.0 * ((needed + 2.0) * (1.0 - share)).max(0.0).sqrt()) / share).ceil() as u64
    }

    fn closed(&self, concurrency: u32) -> Pattern {
        let ramp = self.ramp.or(self.burst.then_some(Span(0)));
        ramp.map_or(Pattern::closed(concurrency), |ramp| Pattern::Closed { concurrency, ramp })
    }
}

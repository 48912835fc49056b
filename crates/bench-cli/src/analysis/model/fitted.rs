//! A server as it was fitted, with what is known of its errors.

use rand::Rng;
use rand_distr::StandardNormal;

use super::fit_costs::FittedCosts;
use super::reach::Reach;
use super::server::{Pool, Server};
use crate::data::costs::Term;
use crate::data::model::ModelFigures;

/// Half of an 80% interval, in standard deviations.
pub const HALF_WIDTH: f64 = 1.2816;

#[derive(Clone, Debug)]
pub struct Model {
    /// Where the measurements show nothing, it holds an assumption; `figures` never do.
    pub server: Server,
    pub figures: ModelFigures,
    pub reach: Reach,
    /// How many requests each user of a table's rows sent.
    pub requests_per_user: Option<u64>,
    /// What the measured images and sound added to each prompt.
    pub media_tokens: u32,
    pub(super) costs: FittedCosts,
    pub(super) prefill_costs: Option<FittedCosts>,
    /// The standard deviation of the server's whole speed from one run to the next, as a share.
    pub(super) speed_error: f64,
    /// The same for what the model misses of a mean TTFT, and of the other means.
    pub(super) ttft_error: f64,
    pub(super) tpot_error: f64,
    /// What it misses of a TTFT however short that is.
    pub(super) ttft_error_ms: f64,
}

impl Model {
    /// A server that would have given about the same measurements. `luck` is its speed, in standard deviations.
    pub(super) fn draw(&self, luck: f64, rng: &mut impl Rng) -> Server {
        let is_budget_known = self.figures.token_budget.is_some() || self.requests_per_user.is_some();
        let larger = 1 << rng.random_range(0..3);
        let mut draw = |mut pool: Pool, costs: &FittedCosts| {
            pool.costs = costs.draw(rng);
            pool.slowdown *= (self.speed_error * luck).exp();
            if let Some(drafts) = &mut pool.drafts {
                drafts.mean *= (drafts.error * rng.sample::<f64, _>(StandardNormal)).exp();
            }
            pool.token_budget = pool.token_budget.saturating_mul(if is_budget_known { 1 } else { larger });
            pool
        };
        let mut decode = draw(self.server.decode, &self.costs);
        let prefill =
            self.server.prefill.zip(self.prefill_costs.as_ref()).map(|(pool, costs)| draw(pool, costs));
        if let Some(merged) = self.prefill_costs.as_ref().filter(|_| prefill.is_none()) {
            decode.costs = decode.costs.with_prompts_of(&merged.draw(rng));
        }
        Server { decode, prefill, seed: rng.random(), ..self.server }
    }

    /// The server at the slow end of its 80% interval.
    pub(super) fn slowest_likely(&self) -> Server {
        self.server.slower_by((HALF_WIDTH * self.tpot_error.hypot(self.speed_error)).exp())
    }

    pub(super) fn draw_any(&self, rng: &mut impl Rng) -> Server {
        self.draw(rng.sample(StandardNormal), rng)
    }
}

/// The costs as the straight lines that `run.json` states, through the batches and prompts that were seen.
pub fn cost_figures(fitted: &FittedCosts, reach: &Reach, usual_prompt: f64) -> ModelFigures {
    /// A curve is stated if it leaves its line by this share.
    const VISIBLY_BENT: f64 = 0.04;
    let (costs, most) = (&fitted.costs, reach.running.max(2.0).round());
    let batch = |requests: f64| costs.step_ms(requests, 0.0);
    let shows_batch = [Term::Request, Term::RootOfBatch, Term::RequestPastBend, Term::StepPastBend]
        .iter()
        .any(|term| fitted.shows(*term));
    let slope = (shows_batch && reach.running > 1.0).then(|| (batch(most) - batch(1.0)) / (most - 1.0));
    let sizes = (0..).map(|power| 2_f64.powi(power)).take_while(|size| *size < most).chain([most]);
    let curve: Vec<(u32, f64)> = sizes.map(|size| (size as u32, rounded(batch(size)))).collect();
    let attention = costs.each[Term::AttendedPair] * usual_prompt / 2.0;
    ModelFigures {
        step_ms: (fitted.shows(Term::Step) || fitted.shows(Term::RootOfBatch))
            .then(|| rounded((batch(1.0) - slope.unwrap_or(0.0)).max(0.0))),
        ms_per_request: slope.map(rounded),
        ms_per_kv_token: fitted.shows(Term::KvToken).then(|| rounded(costs.each[Term::KvToken])),
        prefill_ms_per_token: fitted
            .shows(Term::PromptToken)
            .then(|| rounded(costs.each[Term::PromptToken] + attention)),
        round_trip_ms: fitted.shows(Term::RoundTrip).then(|| rounded(costs.each[Term::RoundTrip])),
        batch_curve_ms: (slope.is_some() && bend(&curve) > VISIBLY_BENT).then_some(curve),
        replicas: 1,
        ..ModelFigures::default()
    }
}

/// How far the cost of a step leaves the line between its smallest and its largest batch at most, as a share.
pub fn bend(curve: &[(u32, f64)]) -> f64 {
    let [(fewest, first_ms), .., (most, last_ms)] = *curve else { return 0.0 };
    let slope = (last_ms - first_ms) / (f64::from(most) - f64::from(fewest));
    let line = |batch: u32| first_ms + slope * (f64::from(batch) - f64::from(fewest));
    let each = curve.iter().map(|(batch, ms)| (ms / line(*batch)).ln().abs());
    each.filter(|share| share.is_finite()).fold(0.0, f64::max)
}

/// To four figures.
pub fn rounded(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bend_is_measured_from_the_line_between_the_ends() {
        assert_eq!(bend(&[(1, 10.0), (4, 24.0), (8, 24.0)]), 1.5_f64.ln());
        assert_eq!(bend(&[(1, 10.0), (4, 16.0), (8, 24.0)]), 0.0);
    }
}

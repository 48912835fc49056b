//! Fits the model to mean latencies alone. Each row is played through the model, which tells what work lay behind
//! its TTFT and its TPOT; the costs then follow as they do from rounds.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::agreement::{Misses, agreement};
use super::fit_costs::{FittedCosts, KV_SHARE_OF_PREFILL};
use super::fitted::{Model, cost_figures};
use super::play::{Detail, Served, play};
use super::reach::Reach;
use super::regression::{Coefficients, Observation, Unknown, cauchy_loss};
use super::server::{LENGTH_FACTORS, Pool, Server};
use super::traffic::{Call, Session, Traffic};
use crate::analysis::stats::median;
use crate::data::costs::{Costs, Term, Work};
use crate::data::measured_load::MeasuredLoad;
use crate::data::model::{Agreement, ModelFigures};
use crate::data::units::{Micros, SECOND, to_ms};

const TERMS: [Term; 7] = [
    Term::Step,
    Term::PromptStep,
    Term::PromptToken,
    Term::Request,
    Term::RootOfBatch,
    Term::KvToken,
    Term::RoundTrip,
];
/// The likely errors of a row's TPOT and TTFT, as shares. TTFT depends on much that a table does not say.
const TPOT_ERROR: f64 = 0.03;
const TTFT_ERROR: f64 = 0.2;
/// The rows of one shape were measured together, and share an error of about this size.
const SHAPE_ERROR: f64 = 0.04;
/// A table's rows are never trusted to better than those errors, however well they fit.
const LEAST_NOISE: f64 = 1.0;
/// A table says little about its habits, and wrong ones mislead it about the cost of a prompt. So it is taken for a
/// usual published result, unless it fits better otherwise: by this much of the loss for another scheduler, and for
/// a number of requests that differs by a factor of e.
const UNUSUAL: (f64, f64) = (4.0, 4.0);
const USUAL_REQUESTS_PER_USER: f64 = 10.0;
/// What is tried where a row does not say how many requests each user sent: llmbench's default is 4, and 10 is
/// common in published results. It decides how much the opening burst weighs in the mean TTFT.
const REQUESTS_PER_USER: [u64; 6] = [2, 4, 6, 8, 10, 16];
/// A longer row is played at this length, which changes little.
const MOST_REQUESTS_PER_USER: u64 = 24;
/// A TTFT so many times the model's without limits, and this share of the request's time, shows a queue.
const QUEUED: (f64, f64) = (2.5, 0.04);
/// Fewer rows can be fitted exactly, whatever the server does.
const FEWEST_ROWS_TO_CHECK: usize = 3;

/// What a table does not show, and is chosen by how well it fits.
#[derive(Clone, Copy)]
struct Habits {
    token_budget: u32,
    length_spread: f64,
    requests_per_user: u64,
}

impl Habits {
    fn unusualness(&self) -> f64 {
        let is_other = (self.token_budget, self.length_spread) != SCHEDULERS[0];
        UNUSUAL.0 * f64::from(is_other)
            + UNUSUAL.1 * (self.requests_per_user as f64 / USUAL_REQUESTS_PER_USER).ln().powi(2)
    }
}

/// Budgets, and how far lengths vary: benchmarks either fix them or draw them within a tenth. The usual one is first.
const SCHEDULERS: [(u32, f64); 4] = [(8192, 0.1), (2048, 0.1), (2048, 0.0), (8192, 0.0)];

/// The mean work behind a row's latencies, and what the row asked of the server.
struct Played {
    ttft: Work,
    tpot: Work,
    ttft_ms: f64,
    reach: Reach,
}

struct Fit {
    server: Server,
    habits: Habits,
    costs: FittedCosts,
    played: Vec<Played>,
    loss: f64,
}

pub fn from_table(rows: &[MeasuredLoad]) -> Option<Model> {
    let mut unlimited = best_fit(rows, rough_server(rows)?)?;
    let is_queued = |(row, played): &(&MeasuredLoad, &Played)| {
        row.users.is_some()
            && row.ttft_ms > QUEUED.0 * unlimited.server.decode.costs.ms(&played.ttft)
            && row.share_before_first_token() > QUEUED.1
    };
    let (queued, free): (Vec<_>, Vec<_>) = rows.iter().zip(&unlimited.played).partition(is_queued);
    let [queued, free] = [queued, free].map(|rows| rows.into_iter().map(|(row, _)| *row).collect::<Vec<_>>());
    if !queued.is_empty() && !free.is_empty() {
        let without_queues = best_fit(&free, unlimited.server)?;
        let limited =
            with_limit(&queued, &without_queues).and_then(|server| fit(rows, server, without_queues.habits));
        unlimited = limited.filter(|limited| limited.loss < unlimited.loss).unwrap_or(unlimited);
    }
    Some(model(rows, unlimited))
}

/// How near a model from elsewhere comes to the rows.
pub fn error_on_table(server: &Server, rows: &[MeasuredLoad]) -> Agreement {
    let misses =
        |row: &MeasuredLoad| Some(misses(row, &play_row(row, server, REQUESTS_PER_USER[1])?, server));
    agreement(&rows.iter().filter_map(misses).collect::<Vec<_>>(), None, 0.0)
}

fn misses(row: &MeasuredLoad, played: &Played, server: &Server) -> Misses {
    let [ttft, tpot] =
        [played.ttft, played.tpot].map(|work| server.decode.costs.ms(&work) * server.decode.slowdown);
    // With prefill apart, that is only the work of the pool that decodes.
    let ttft = if server.prefill.is_some() { played.ttft_ms } else { ttft };
    Misses::new([row.ttft_ms, ttft], Some([row.tpot_ms, tpot]), 1.0)
}

fn model(rows: &[MeasuredLoad], Fit { server, habits, costs, played, .. }: Fit) -> Model {
    let misses: Vec<Misses> =
        rows.iter().zip(&played).map(|(row, played)| misses(row, played, &server)).collect();
    let reach = played.iter().fold(Reach::default(), |reach, row| reach.joined(row.reach));
    let mut fit = agreement(&misses, None, 0.0);
    if rows.len() < FEWEST_ROWS_TO_CHECK {
        (fit.explains_run, fit.doubt) =
            (false, Some(format!("{FEWEST_ROWS_TO_CHECK} loads are the fewest that can check it")));
    }
    Model {
        speed_error: 0.0,
        ttft_error: fit.ttft_error.unwrap_or(1.0).min(1.0).hypot(TTFT_ERROR),
        ttft_error_ms: 0.0,
        tpot_error: fit.tpot_error.unwrap_or(1.0).hypot(TPOT_ERROR),
        figures: ModelFigures {
            max_running: server.decode.max_running,
            kv_tokens: server.decode.cache.tokens,
            fit,
            ..cost_figures(&costs, &reach, 0.0)
        },
        requests_per_user: median(
            rows.iter().map(|row| row.requests_per_user().unwrap_or(habits.requests_per_user) as f64),
        )
        .map(|each| each as u64),
        server,
        reach,
        media_tokens: 0,
        costs,
        prefill_costs: None,
    }
}

/// Good enough to play the rows once: in a closed loop the order of the steps hardly depends on their costs.
fn rough_server(rows: &[MeasuredLoad]) -> Option<Server> {
    let least = |of: fn(&MeasuredLoad) -> f64| rows.iter().map(of).reduce(f64::min);
    let (step, prefill) =
        (least(|row| row.tpot_ms)?, least(|row| row.ttft_ms / f64::from(row.input_tokens))?);
    Some(Pool { plans_ahead: true, ..Pool::new(Costs::of_one_user(step / 4.0, prefill / 2.0, step)) }.into())
}

fn best_fit(rows: &[MeasuredLoad], start: Server) -> Option<Fit> {
    let is_open = rows.iter().any(|row| row.users.is_some() && row.requests.is_none());
    let counts = if is_open { &REQUESTS_PER_USER[..] } else { &REQUESTS_PER_USER[..1] };
    let habits = SCHEDULERS.iter().flat_map(|&(token_budget, length_spread)| {
        counts.iter().map(move |&requests_per_user| Habits { token_budget, length_spread, requests_per_user })
    });
    let score = |fit: &Fit| fit.loss + fit.habits.unusualness();
    let best =
        habits.filter_map(|habits| fit(rows, start, habits)).min_by(|a, b| score(a).total_cmp(&score(b)))?;
    // At a rate the batch does depend on the costs, so the rows are played again with better ones.
    let again = |last: &Fit| fit(rows, last.server, last.habits);
    std::iter::successors(Some(best), again).skip(1).take(3).min_by(|a, b| a.loss.total_cmp(&b.loss))
}

fn fit(rows: &[MeasuredLoad], start: Server, habits: Habits) -> Option<Fit> {
    let factor =
        |place: usize| 1.0 + habits.length_spread * ((2 * place + 1) as f64 / LENGTH_FACTORS as f64 - 1.0);
    let mut server = Server { length_factors: std::array::from_fn(factor), ..start };
    server.decode.token_budget = habits.token_budget;
    let played = rows
        .iter()
        .map(|row| play_row(row, &server, habits.requests_per_user))
        .collect::<Option<Vec<_>>>()?;
    let mut shapes: Vec<(u32, u32)> = rows.iter().map(|row| (row.input_tokens, row.output_tokens)).collect();
    shapes.sort_unstable();
    shapes.dedup();
    // With a shape for most rows, a shape's error is just the row's.
    shapes.truncate(if shapes.len() * 2 > rows.len() { 0 } else { 32 });
    let mut observations = Vec::new();
    for (row, played) in rows.iter().zip(&played) {
        let own_shape = |ms: f64| {
            shapes
                .iter()
                .map(move |shape| if *shape == (row.input_tokens, row.output_tokens) { ms } else { 0.0 })
        };
        let amounts =
            |work: Work, ms: f64| TERMS.iter().map(|term| work[*term]).chain(own_shape(ms)).collect();
        observations.push(Observation {
            amounts: amounts(played.tpot, row.tpot_ms),
            value: row.tpot_ms,
            scale: row.tpot_ms * TPOT_ERROR,
        });
        observations.push(Observation {
            amounts: amounts(played.ttft, 0.0),
            value: row.ttft_ms,
            scale: row.ttft_ms * TTFT_ERROR,
        });
    }
    let (step, prefill) =
        (start.decode.costs.step_ms(1.0, 0.0), start.decode.costs.each[Term::PromptToken].max(1e-6));
    let prior = |term: &Term| match term {
        Term::KvToken => Some((prefill * KV_SHARE_OF_PREFILL, 1.5 * prefill * KV_SHARE_OF_PREFILL)),
        Term::Request => Some((prefill.min(step / 4.0), 2.0 * prefill + step / 50.0)),
        Term::RootOfBatch => Some((0.0, step / 3.0)),
        // Prompts of one length cannot show this, and without it longer ones would seem too costly.
        Term::PromptStep => Some((2.0 * step, step)),
        Term::RoundTrip => Some((0.0, 10.0 * step)),
        _ => None,
    };
    let of_shapes = shapes.iter().map(|_| Unknown { prior: Some((0.0, SHAPE_ERROR)), may_be_negative: true });
    let unknowns: Vec<Unknown> = TERMS
        .iter()
        .map(|term| Unknown { prior: prior(term), may_be_negative: false })
        .chain(of_shapes)
        .collect();
    let estimate = Coefficients::new(&observations, &unknowns, LEAST_NOISE)?;
    let shape_errors = estimate.values[TERMS.len()..].iter().map(|error| error / SHAPE_ERROR);
    let loss = observations
        .iter()
        .map(|observation| observation.residual(&estimate.values))
        .chain(shape_errors)
        .map(cauchy_loss)
        .sum();
    let costs = FittedCosts::new(&TERMS, estimate, None);
    server.decode.costs = costs.costs;
    Some(Fit { server, habits, costs, played, loss })
}

/// The limit that gives the queued rows their TTFTs. It is on tokens if other rows ran more requests at once.
fn with_limit(queued: &[MeasuredLoad], free: &Fit) -> Option<Server> {
    /// The limit is looked for in so many steps of 4% on each side of Little's estimate.
    const STEPS: i32 = 10;
    let running =
        |row: &MeasuredLoad| row.users.map_or(0.0, f64::from) * (1.0 - row.share_before_first_token());
    let cap = median(queued.iter().map(running))?;
    let pool = median(
        queued
            .iter()
            .map(|row| running(row) * (f64::from(row.input_tokens) + f64::from(row.output_tokens) * 0.7)),
    )?;
    let seen = free.played.iter().fold(Reach::default(), |reach, row| reach.joined(row.reach));
    let factors = || (-STEPS..=STEPS).map(|step| 1.04_f64.powi(step));
    let caps = factors().map(|factor| (cap * factor).round()).filter(|cap| *cap >= seen.running);
    let changed = |change: &dyn Fn(&mut Pool)| {
        let mut server = free.server;
        change(&mut server.decode);
        server
    };
    let caps = caps.map(|cap| changed(&|pool| pool.max_running = Some(cap as u32)));
    let pools = factors().map(|factor| pool * factor).filter(|pool| *pool >= seen.kv_tokens * 0.9);
    let pools = pools.flat_map(|size| {
        [false, true].map(|reserves| {
            changed(&|pool| (pool.cache.tokens, pool.reserves_output) = (Some(size as u64), reserves))
        })
    });
    let loss = |server: &Server| {
        let of_row = |row| {
            let Misses { ttft, tpot, .. } =
                misses(row, &play_row(row, server, free.habits.requests_per_user)?, server);
            Some(cauchy_loss(ttft / TTFT_ERROR) + cauchy_loss(tpot? / TPOT_ERROR))
        };
        // Where both fit, a limit on requests is the commoner.
        Some(
            queued.iter().map(of_row).sum::<Option<f64>>()? + f64::from(server.decode.cache.tokens.is_some()),
        )
    };
    caps.chain(pools)
        .filter_map(|server| Some((loss(&server)?, server)))
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, server)| server)
}

fn play_row(row: &MeasuredLoad, server: &Server, usual_requests_per_user: u64) -> Option<Played> {
    /// For a rate whose row does not say.
    const USUAL_REQUESTS: u64 = 500;
    const MOST_REQUESTS_AT_A_RATE: u64 = 3000;
    let requests = match row.users.map(u64::from) {
        Some(users) => {
            row.requests.unwrap_or(users * usual_requests_per_user).min(users * MOST_REQUESTS_PER_USER)
        }
        None => row.requests.unwrap_or(USUAL_REQUESTS).min(MOST_REQUESTS_AT_A_RATE),
    };
    let (mut rng, mut seconds) = (ChaCha8Rng::seed_from_u64(0), 0.0);
    let calls: std::rc::Rc<[Call]> = [Call::new(row.input_tokens, row.output_tokens)].into();
    let sessions = (0..requests).map(|_| {
        let at = (seconds * SECOND as f64) as Micros;
        seconds += row.rate_per_s.map_or(0.0, |rate| rng.sample::<f64, _>(rand_distr::Exp1) / rate);
        Session { at, calls: calls.clone() }
    });
    let traffic =
        Traffic { users: row.users.filter(|_| row.rate_per_s.is_none()), ..Traffic::open(sessions) };
    let mut played = Played {
        ttft: Work::round_trip(row.input_tokens.into()),
        tpot: Work::default(),
        ttft_ms: 0.0,
        reach: Reach::default(),
    };
    let mut add = |served: Served| {
        played.ttft += served.work_before_first * (1.0 / requests as f64);
        played.tpot += served.work_after_first
            * (1.0 / f64::from(served.record.later_tokens().unwrap_or(1)) / requests as f64);
        played.ttft_ms += to_ms(served.record.ttft().unwrap_or(0)) / requests as f64;
        played.reach.add(&served.record);
        Ok(())
    };
    let peaks = play(server, traffic, Detail::FirstAndLast, &mut add).ok()?.peaks;
    Some(Played { reach: played.reach.at(peaks), ..played })
}

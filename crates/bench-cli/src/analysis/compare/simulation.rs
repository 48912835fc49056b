//! The gate's error rates, by seeded simulation. `--nocapture` prints the tables of `docs/gating.md`.
//!
//! Each trial has the four default checks. TTFT, TPOT and throughput have independent noise, which is the hardest
//! case for both false alarms and passes, and a regression strikes only one of them.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Binomial, StandardNormal, StudentT};

use super::estimate::{Evidence, Noise, Repeat, counting_variance};
use crate::data::gate::GatePlan;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::Mode;
use crate::data::turns::{FALSE_ALARMS, Role, Turns};
use crate::data::verdict::Verdict;

const TRIALS: u32 = 4000;
const REQUESTS: u64 = 100;
const REPEATS: u32 = Turns::DEFAULT_REPEATS;

#[derive(Clone, Copy, Default)]
struct World {
    /// Standard deviations from repeat to repeat, and from run to run.
    noise: f64,
    between_runs: f64,
    /// The machine slows by this share each turn.
    drift: f64,
    /// Noise follows Student's t with three degrees of freedom, at the same standard deviation.
    heavy_tails: bool,
    /// The chance that a request fails, on either side.
    errors: f64,
    /// Of the candidate's TTFT.
    regression: f64,
}

const CALM: World =
    World { noise: 0.02, between_runs: 0.0, drift: 0.0, heavy_tails: false, errors: 0.0, regression: 0.0 };

/// The shares of trials that passed and failed.
#[derive(Clone, Copy)]
struct Rates {
    pass: f64,
    fail: f64,
}

impl World {
    fn deviate(self, rng: &mut ChaCha8Rng) -> f64 {
        if self.heavy_tails {
            rng.sample(StudentT::new(3.0).unwrap()) / 3_f64.sqrt()
        } else {
            rng.sample(StandardNormal)
        }
    }

    fn sample(self, figure: Figure, role: Role, turn: u32, rng: &mut ChaCha8Rng) -> Repeat {
        let at = f64::from(turn);
        let is_struck = role == Role::Candidate && figure == Figure::Latency(Metric::Ttft, Statistic::P50);
        let regression = if is_struck { figure.shift_of(self.regression) } else { 0.0 };
        let value = regression + self.drift * at + self.noise * self.deviate(rng);
        Repeat { value: if figure == Figure::Errors { self.error_rate(rng) } else { value }, at }
    }

    fn error_rate(self, rng: &mut ChaCha8Rng) -> f64 {
        rng.sample(Binomial::new(REQUESTS, self.errors).unwrap()) as f64 / REQUESTS as f64
    }

    /// `ab` with a budget of `max_repeats`.
    fn ab(self, max_repeats: u32, rng: &mut ChaCha8Rng) -> Verdict {
        let turns = Turns { repeats: REPEATS, max_repeats, candidate_targets: 1 };
        let empty = Evidence { baselines: vec![Vec::new()], in_turns: true, ..Evidence::default() };
        let mut evidence = vec![empty; limits().len()];
        for repeat in 0..max_repeats {
            for (role, turn) in Role::in_turn(repeat).into_iter().zip(2 * repeat..) {
                for ((figure, _), evidence) in limits().into_iter().zip(&mut evidence) {
                    let side = if role == Role::Candidate {
                        &mut evidence.candidate
                    } else {
                        &mut evidence.baselines[0]
                    };
                    side.push(self.sample(figure, role, turn, rng));
                }
            }
            if turns.is_look(repeat + 1) {
                match verdict(&evidence, FALSE_ALARMS * turns.alarm_share(repeat + 1)) {
                    Verdict::Inconclusive => {}
                    settled => return settled,
                }
            }
        }
        Verdict::Inconclusive
    }

    /// `gate`, with `--noise` if it is stated.
    fn gate(self, baselines: usize, stated: Option<f64>, rng: &mut ChaCha8Rng) -> Verdict {
        let mut run = |figure, role| -> Vec<Repeat> {
            let level = if figure == Figure::Errors { 0.0 } else { self.between_runs * self.deviate(rng) };
            let samples = (0..REPEATS).map(|repeat| self.sample(figure, role, repeat, rng));
            samples.map(|sample| Repeat { value: sample.value + level, ..sample }).collect()
        };
        let noise = stated.map_or(Noise::Unknown { figures: limits().len() - 1 }, Noise::Stated);
        let evidence = limits().into_iter().map(|(figure, _)| Evidence {
            baselines: (0..baselines).map(|_| run(figure, Role::Baseline)).collect(),
            candidate: run(figure, Role::Candidate),
            noise: if figure == Figure::Errors { Noise::default() } else { noise },
            ..Evidence::default()
        });
        verdict(&evidence.collect::<Vec<_>>(), FALSE_ALARMS)
    }
}

fn limits() -> Vec<(Figure, f64)> {
    GatePlan::default().limits(Mode::Stream)
}

fn verdict(evidence: &[Evidence], false_alarms: f64) -> Verdict {
    let judge = |((figure, limit), one): ((Figure, f64), &Evidence)| {
        let counts = |samples: &[Repeat]| {
            let sent = (REQUESTS * samples.len() as u64) as f64;
            (REQUESTS as f64 * samples.iter().map(|sample| sample.value).sum::<f64>(), sent)
        };
        let counting = counting_variance([counts(&one.baselines.concat()), counts(&one.candidate)]);
        let one = Evidence { counting: counting.filter(|_| figure == Figure::Errors), ..one.clone() };
        one.estimate().unwrap().verdict(figure.shift_of(limit), false_alarms / evidence.len() as f64)
    };
    limits().into_iter().zip(evidence).map(judge).max().unwrap()
}

/// The rates between equal servers, and with a regression of 10%.
fn row(name: &str, world: World, trial: impl Fn(World, &mut ChaCha8Rng) -> Verdict) -> [Rates; 2] {
    row_with(0.1, name, world, trial)
}

fn row_with(
    regression: f64,
    name: &str,
    world: World,
    trial: impl Fn(World, &mut ChaCha8Rng) -> Verdict,
) -> [Rates; 2] {
    let [equal, worse] = [0.0, regression].map(|regression| rates(World { regression, ..world }, &trial));
    let cells =
        [equal.fail, equal.pass, worse.fail, worse.pass].map(|share| format!("{:.1}%", share * 100.0));
    println!("| {name} | {} |", cells.join(" | "));
    [equal, worse]
}

fn rates(world: World, trial: impl Fn(World, &mut ChaCha8Rng) -> Verdict) -> Rates {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let verdicts: Vec<Verdict> = (0..TRIALS).map(|_| trial(world, &mut rng)).collect();
    let share =
        |wanted| verdicts.iter().filter(|verdict| **verdict == wanted).count() as f64 / f64::from(TRIALS);
    Rates { pass: share(Verdict::Pass), fail: share(Verdict::Fail) }
}

#[test]
fn ab_meets_its_error_rates() {
    let budget = Turns::default_budget(REPEATS);
    let mut misses = Vec::new();
    for (name, world) in [
        ("2% noise", CALM),
        ("2% noise, drift", World { drift: 0.01, ..CALM }),
        ("2% noise, heavy tails", World { heavy_tails: true, ..CALM }),
        ("2% noise, drift, heavy tails", World { drift: 0.01, heavy_tails: true, ..CALM }),
    ] {
        let [equal, worse] = row(&format!("`ab` | {name}"), world, |world, rng| world.ab(budget, rng));
        let [five_equal, five] =
            row(&format!("`ab --max-repeats 5` | {name}"), world, |world, rng| world.ab(REPEATS, rng));
        let is_met = equal.fail.max(five_equal.fail) <= 0.01
            && equal.pass >= 0.95
            && worse.fail.min(five.fail) >= 0.95;
        misses.extend((!is_met).then_some(name));
    }
    for (name, world) in [
        ("2% noise; 2% of requests fail", World { errors: 0.02, ..CALM }),
        ("5% noise", World { noise: 0.05, ..CALM }),
        ("15% noise, drift, heavy tails", World { noise: 0.15, drift: 0.01, heavy_tails: true, ..CALM }),
    ] {
        let [equal, _] = row(&format!("`ab` | {name}"), world, |world, rng| world.ab(budget, rng));
        misses.extend((equal.fail > 0.01).then_some(name));
    }
    let at_the_limit = rates(World { regression: 0.05, ..CALM }, |world, rng| world.ab(budget, rng));
    println!("a regression of exactly the limit passes `ab` in {:.1}%", at_the_limit.pass * 100.0);
    assert_eq!(misses, [""; 0]);
}

/// The rates of `gate` for each number of baselines. No equal build may fail more often than one in twenty, and no
/// further baseline may catch fewer regressions of 12%.
fn gate_rows(between_runs: f64, noise: f64) -> [[Rates; 2]; 5] {
    let world = World { between_runs, noise, ..CALM };
    let rows = [1, 2, 3, 5, 10].map(|baselines| {
        let name = format!("{}% | {}% | {baselines}", between_runs * 100.0, noise * 100.0);
        row_with(0.12, &name, world, |world, rng| world.gate(baselines, None, rng))
    });
    assert!(rows.iter().all(|[equal, _]| equal.fail <= 0.05));
    assert!(rows.is_sorted_by_key(|[_, worse]| worse.fail));
    rows
}

#[test]
fn on_a_quiet_machine_gate_passes_equal_builds_and_fails_a_regression() {
    assert!(gate_rows(0.0, 0.005).iter().all(|[equal, worse]| equal.pass >= 0.99 && worse.fail >= 0.99));
}

#[test]
fn gate_meets_its_error_rates_at_the_usual_noise() {
    let [.., [equal, worse]] = gate_rows(0.01, 0.02);
    assert!(equal.fail <= 0.01 && worse.fail >= 0.95);
}

#[test]
fn gate_meets_its_error_rates_on_a_shared_machine() {
    gate_rows(0.03, 0.005);
    gate_rows(0.03, 0.02);
}

#[test]
fn a_stated_noise_keeps_false_alarms_to_one_in_a_hundred() {
    // The last column is the least share of regressions of 10% that must be caught.
    for (name, world, stated, power) in [
        ("`--noise 1%`, none", CALM, 0.01, 0.95),
        ("`--noise 1%`, none; heavy tails", World { heavy_tails: true, ..CALM }, 0.01, 0.95),
        ("`--noise 1%`, 1%", World { between_runs: 0.01, ..CALM }, 0.01, 0.95),
        ("`--noise 3%`, 3%", World { between_runs: 0.03, ..CALM }, 0.03, 0.2),
    ] {
        let [equal, worse] = row(name, world, |world, rng| world.gate(1, Some(stated), rng));
        assert!(equal.fail <= 0.01 && worse.fail >= power, "{name}");
    }
}

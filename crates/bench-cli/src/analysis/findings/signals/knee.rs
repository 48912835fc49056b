//! Where several rounds of one climb level off, on a machine whose speed wanders.
//!
//! Neighbouring requests meet nearly the same speed, so their ratios keep the shape that the times lose.

const FARTHEST_NEIGHBOUR: usize = 3;
/// With fewer, a single change of speed can pass for the knee.
const FEWEST_ROUNDS: usize = 3;
/// These three bound the work.
const MOST_ROUNDS: usize = 8;
const MOST_KNEES: usize = 160;
const SLOWDOWNS: i32 = 36;

/// The place, counted from 0 and below `length`, at which the straight rise that best fits all rounds ends.
pub fn of_rounds(rounds: &[Vec<f64>], length: usize, scatter: f64) -> Option<f64> {
    if rounds.len() < FEWEST_ROUNDS {
        return None;
    }
    let logs = |times: &Vec<f64>| times.iter().take(length).map(|time| time.max(1e-3).ln()).collect();
    let rounds: Vec<Vec<f64>> = rounds.iter().take(MOST_ROUNDS).map(logs).collect();
    let error = |knee: f64, slowdown: f64| -> f64 {
        let shape = |place: usize| ((slowdown - 1.0) * (place as f64 / knee).min(1.0)).ln_1p();
        let rest = |logs: &Vec<f64>| logs.iter().enumerate().map(|(place, log)| log - shape(place)).collect();
        rounds.iter().map(|logs| roughness(rest(logs), scatter)).sum()
    };
    let quarters = (4..=4 * length.saturating_sub(1)).step_by((4 * length).div_ceil(MOST_KNEES).max(1));
    let fits = quarters
        .map(|quarters| quarters as f64 / 4.0)
        .flat_map(|knee| (1..=SLOWDOWNS).map(move |step| (knee, 1.07f64.powi(step))));
    let scored = fits.map(|(knee, slowdown)| (knee, error(knee, slowdown)));
    scored.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(knee, _)| knee)
}

/// How much neighbours differ. A large jump counts little more than a small one.
fn roughness(values: Vec<f64>, scatter: f64) -> f64 {
    let pairs = (1..=FARTHEST_NEIGHBOUR).flat_map(|distance| values.iter().zip(values.iter().skip(distance)));
    pairs.map(|(earlier, later)| ((later - earlier) / scatter).powi(2).ln_1p()).sum()
}

//! Which steps' answers were garbage.
//!
//! Equal answers prove nothing, and a weak model repeats itself at any load. So only what no healthy model writes
//! counts by itself, and the rest only as a shift against the lightest load.

use statrs::distribution::{DiscreteCDF, Hypergeometric};

use crate::analysis::stats::Step;
use crate::data::answer::Flaw;

/// A model may write a row of exclamation marks once or twice.
const FEWEST_FLAWED: u64 = 3;
const LEAST_DEGENERATE_SHARE: f64 = 0.005;
/// A shift must at least double the share of flawed answers, to this share, and be no likelier than this by chance.
const LEAST_SHIFTED_SHARE: f64 = 0.05;
const MOST_CHANCE: f64 = 1e-4;
/// Up to so many in flight is light, whatever the run's lightest step was.
const LIGHT_LOAD: u64 = 4;
/// An answer of this length shows noise as well as any longer one.
const CHARS_TO_SHOW_NOISE: f64 = 100.0;

/// The gravest flaw of one server's answers, and the steps that have it.
pub fn garbage<'a>(steps: &[&'a Step]) -> Option<(Flaw, Vec<&'a Step>)> {
    let light = lightest(steps);
    let with = |flaw: Flaw| {
        let mut showing: Vec<&Step> =
            steps.iter().copied().filter(|step| flawed(&[step], flaw).0 > 0).collect();
        let (count, answers) = flawed(&showing, flaw);
        showing.retain(|step| match flaw {
            Flaw::ForeignMarker => true,
            Flaw::Degenerate => {
                count >= FEWEST_FLAWED.min(answers) && count as f64 >= LEAST_DEGENERATE_SHARE * answers as f64
            }
            Flaw::Noise | Flaw::Repetition => has_shifted(step, &light, flaw),
        });
        (!showing.is_empty()).then_some((flaw, showing))
    };
    [Flaw::ForeignMarker, Flaw::Degenerate, Flaw::Noise, Flaw::Repetition].into_iter().find_map(with)
}

/// The flawed answers of the steps, and all.
pub fn flawed(steps: &[&Step], flaw: Flaw) -> (u64, u64) {
    (
        steps.iter().filter_map(|step| step.summary.flawed_answers.get(&flaw)).sum(),
        steps.iter().map(|step| step.summary.requests.ok).sum(),
    )
}

pub fn lightest<'a>(steps: &[&'a Step]) -> Vec<&'a Step> {
    let least = steps.iter().map(|step| step.summary.peak_in_flight).min().unwrap_or(0);
    steps.iter().copied().filter(|step| step.summary.peak_in_flight <= least.max(LIGHT_LOAD)).collect()
}

fn has_shifted(step: &Step, light: &[&Step], flaw: Flaw) -> bool {
    // The longer a weak model goes on, and the more random words it was given, the sooner it loses its way.
    let lengths = step.summary.mean_lengths;
    let chars = |step: &Step| step.lengths.output_chars.mean();
    let is_comparable = |light: &&Step| {
        let own = light.summary.mean_lengths;
        let is_as_long = match flaw {
            Flaw::Noise => chars(light) >= chars(step).map(|chars| 0.9 * chars.min(CHARS_TO_SHOW_NOISE)),
            _ => {
                own.output >= lengths.output.map(|tokens| 0.9 * tokens)
                    && own.input >= lengths.input.map(|tokens| 0.5 * tokens)
            }
        };
        is_as_long && 2 * light.summary.peak_in_flight <= step.summary.peak_in_flight
    };
    let light: Vec<&Step> = light.iter().copied().filter(is_comparable).collect();
    let ((before, few), (now, many)) = (flawed(&light, flaw), flawed(&[step], flaw));
    let share = now as f64 / many.max(1) as f64;
    // Were the flawed answers spread at random over both, would the light steps have got so few?
    let chance =
        || Hypergeometric::new(few + many, before + now, few).map_or(1.0, |spread| spread.cdf(before));
    now >= FEWEST_FLAWED
        && share >= LEAST_SHIFTED_SHARE.max(2.0 * before as f64 / few.max(1) as f64)
        && chance() <= MOST_CHANCE
}

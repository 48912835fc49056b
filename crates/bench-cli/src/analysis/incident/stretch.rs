//! Cuts the time into windows, and finds the slowest stretch of them and the calm around it.

use std::ops::Range;

use itertools::Itertools;

use super::source::{Source, Tally};
use crate::analysis::stats::{median, quantile};
use crate::data::observed::{Interval, Moment, seconds_in};

const WIDTHS_S: [i64; 13] = [5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 21_600, 86_400];
/// A week then has windows of five minutes.
const MOST_WINDOWS: f64 = 2500.0;
/// A usual window has so many requests, and one with under a quarter of that has no figures.
const REQUESTS_A_WINDOW: f64 = 16.0;
/// What counts as slow. Calm windows differ by less, and a user notices no shorter delay.
const SLOW_TTFT: f64 = 2.0;
const SLOW_TTFT_MS: f64 = 100.0;
const SLOW_TPOT: f64 = 1.25;
/// Most of so many neighbours must be slow, so that one burst is no incident.
const NEIGHBOURS: usize = 5;
/// A stretch goes on while its windows are this share of the way to slow.
const STILL_SLOW: f64 = 0.7;
/// And this share of the way to its worst.
const STILL_GRAVE: f64 = 0.25;
/// The calm is that of the windows which are not so far past slow, against this quantile.
const SURELY_SLOW: f64 = 1.5;
const CALM_QUANTILE: f64 = 0.35;
/// The calm is taken from so many times the stretch's length on each side, or so many windows, in at most so many runs.
const SURROUNDINGS: usize = 4;
const FEWEST_AROUND: usize = 40;
const MOST_RUNS: usize = 4;
/// An interval is played as far as so many requests, in which chance evens out.
pub const MOST_PLAYED: f64 = 40_000.0;

/// The time that is read for a stretch within `asked`.
pub fn with_surroundings(asked: &Interval) -> Interval {
    const HOUR: Moment = 3_600_000_000;
    let margin = (asked.end - asked.start).saturating_mul(2).clamp(HOUR / 6, 6 * HOUR);
    asked.start.saturating_sub(margin)..asked.end.saturating_add(margin)
}

/// Mean TTFT and TPOT.
#[derive(Clone, Copy, Debug)]
pub struct Latency(pub [f64; 2]);

impl Latency {
    pub fn of(tally: &Tally) -> Option<Self> {
        Some(Self([tally.ttft_ms.get()?, tally.tpot_ms.get()?].map(|ms| ms.max(f64::EPSILON))))
    }

    /// For each figure, 0 at `calm` and 1 where it begins to be slow.
    pub fn slowness(self, calm: Self) -> [f64; 2] {
        let slow = [SLOW_TTFT.max(1.0 + SLOW_TTFT_MS / calm.0[0]), SLOW_TPOT];
        [0, 1].map(|figure| (self.0[figure] / calm.0[figure]).log(slow[figure]))
    }

    pub fn worst(self, calm: Self) -> f64 {
        let [ttft, tpot] = self.slowness(calm);
        ttft.max(tpot)
    }
}

pub struct Windows {
    pub span: Interval,
    pub width: Moment,
    pub tallies: Vec<Tally>,
}

/// In windows.
pub struct Stretches {
    pub slow: Option<Range<usize>>,
    pub peak: f64,
    pub calm: Vec<Range<usize>>,
    pub also_slow: Vec<Range<usize>>,
}

impl Windows {
    /// Without their tallies.
    pub fn empty(span: &Interval, requests: f64, resolution_us: Moment) -> Self {
        let least_s = seconds_in(span) / (requests / REQUESTS_A_WINDOW).clamp(1.0, MOST_WINDOWS);
        let least = ((least_s * 1e6) as Moment).max(resolution_us);
        let width =
            WIDTHS_S.iter().map(|seconds| seconds * 1_000_000).find(|width| *width >= least).unwrap_or(least);
        let count = span.end.div_euclid(width) - span.start.div_euclid(width) + 1;
        Self { span: span.clone(), width, tallies: vec![Tally::default(); count as usize] }
    }

    pub fn of(source: &dyn Source, span: &Interval) -> Self {
        let mut windows = Self::empty(span, source.tally(span).sent, source.resolution_us());
        windows.tallies = (0..windows.tallies.len())
            .map(|place| source.tally(&windows.interval(&(place..place + 1))))
            .collect();
        windows
    }

    /// The windows begin at round times, and the outer ones end with the span.
    pub fn interval(&self, windows: &Range<usize>) -> Interval {
        let at = |place: usize| (self.span.start.div_euclid(self.width) + place as Moment) * self.width;
        at(windows.start).max(self.span.start)..at(windows.end).min(self.span.end)
    }

    pub fn place(&self, at: Moment) -> usize {
        ((at.div_euclid(self.width) - self.span.start.div_euclid(self.width)).max(0) as usize)
            .min(self.tallies.len() - 1)
    }

    pub fn tally(&self, runs: &[Range<usize>]) -> Tally {
        runs.iter().flat_map(|run| &self.tallies[run.clone()]).copied().sum()
    }

    /// As much of it as is played.
    pub fn played(&self, windows: &Range<usize>) -> Interval {
        let (whole, share) =
            (self.interval(windows), MOST_PLAYED / self.tally(std::slice::from_ref(windows)).sent);
        whole.start..whole.start + ((whole.end - whole.start) as f64 * share.min(1.0)) as Moment
    }

    fn latency(&self, place: usize) -> Option<Latency> {
        Latency::of(&self.tallies[place]).filter(|_| self.tallies[place].ttft_ms.1 >= REQUESTS_A_WINDOW / 4.0)
    }

    /// Each window's slowness against the usual one among some of them, of which half may be slow.
    fn scores(&self, among: impl Iterator<Item = usize>) -> Option<Vec<Option<f64>>> {
        let mut all = among.filter_map(|place| self.latency(place)).collect_vec();
        let usual = |all: &[Latency], share: f64| {
            let of = |figure: usize| quantile(all.iter().map(|own| own.0[figure]), share);
            Some(Latency([of(0)?, of(1)?]))
        };
        let quick = usual(&all, CALM_QUANTILE)?;
        all.retain(|own| own.worst(quick) < SURELY_SLOW);
        let calm = usual(&all, 0.5).unwrap_or(quick);
        Some((0..self.tallies.len()).map(|place| Some(self.latency(place)?.worst(calm))).collect())
    }

    /// A queue takes a while to grow, so its cause may have begun this many windows before it was slow.
    pub fn lead(&self, slow: &Range<usize>) -> usize {
        const BUILDING_UP: Moment = 15_000_000;
        ((BUILDING_UP / self.width) as usize).min(slow.start / 3).max(1)
    }

    /// The part of the stretch that leads up to its worst. After that the cause may be gone, and only its queue left.
    pub fn rise(&self, slow: &Range<usize>, calm: Latency) -> Range<usize> {
        let score = |place: &usize| self.latency(*place).map_or(0.0, |own| own.worst(calm));
        let worst = slow.clone().max_by(|a, b| score(a).total_cmp(&score(b))).unwrap_or(slow.start);
        let start = slow.clone().find(|place| score(place) >= score(&worst) / 3.0).unwrap_or(worst);
        start..(worst + 1).max(start + (slow.len() / 3).max(NEIGHBOURS - 1)).min(slow.end)
    }

    fn around(&self, run: &Range<usize>) -> impl Iterator<Item = usize> + use<> {
        let reach = (SURROUNDINGS * run.len()).max(FEWEST_AROUND);
        let before = run.start.saturating_sub(reach)..run.start.saturating_sub(self.lead(run));
        before.chain(run.end + 1..self.tallies.len().min(run.end + reach))
    }

    /// Absent where too few windows have figures. The slow stretch has its worst moment within `asked`.
    pub fn stretches(&self, asked: &Interval) -> Option<Stretches> {
        let (all, asked) = (0..self.tallies.len(), self.place(asked.start)..self.place(asked.end - 1) + 1);
        (all.clone().filter_map(|place| self.latency(place)).count() >= NEIGHBOURS).then_some(())?;
        let rough = self.scores(all.clone())?;
        let (centre, peak) = worst_of(&rough, asked.clone());
        // A busy hour is slower than the night, so the stretch is judged against its own surroundings.
        let core = grown(&rough, centre, (peak / 2.0).max(STILL_SLOW));
        let scores = self.scores(self.around(&core)).unwrap_or(rough);
        let (centre, peak) = worst_of(&scores, core.start.max(asked.start)..core.end.min(asked.end));
        // Beside a grave incident, a busy time is still calm.
        let level = peak * STILL_GRAVE;
        let slow = (peak >= 1.0).then(|| grown(&scores, centre, level.max(STILL_SLOW)));
        let is_slow = |place: &usize| lasting(&scores, *place) >= level.max(1.0);
        let near = match &slow {
            Some(slow) => self.around(slow).collect_vec(),
            None => {
                let busiest = asked.max_by(|a, b| self.tallies[*a].sent.total_cmp(&self.tallies[*b].sent))?;
                (busiest.saturating_sub(2 * FEWEST_AROUND)..all.end.min(busiest + 2 * FEWEST_AROUND))
                    .collect()
            }
        };
        let calm =
            runs(near.into_iter().filter(|place| !is_slow(place))).k_largest_by_key(MOST_RUNS, Range::len);
        let calm = calm.sorted_by_key(|run| run.start).collect_vec();
        // A busy minute has slow windows too, but as a whole it is little worse than the rest.
        let usual = Latency::of(&self.tally(&calm));
        let is_worse = |run: &Range<usize>| {
            Latency::of(&self.tally(std::slice::from_ref(run)))
                .zip(usual)
                .is_none_or(|(own, usual)| own.worst(usual) >= 1.0)
        };
        let slow = slow.and_then(|slow| {
            [slow, grown(&scores, centre, 1.0)]
                .into_iter()
                .filter(|run| run.len() > NEIGHBOURS / 2)
                .find(is_worse)
        });
        let elsewhere =
            all.filter(is_slow).filter(|place| slow.as_ref().is_none_or(|slow| !slow.contains(place)));
        let also_slow = runs(elsewhere).filter(|run| run.len() > NEIGHBOURS / 2 && slow.is_some()).collect();
        Some(Stretches { slow, peak, calm, also_slow })
    }
}

fn runs(places: impl Iterator<Item = usize>) -> impl Iterator<Item = Range<usize>> {
    places
        .map(|place| place..place + 1)
        .coalesce(|a, b| if a.end == b.start { Ok(a.start..b.end) } else { Err((a, b)) })
}

/// The slowness that most of a window's neighbours reach.
fn lasting(scores: &[Option<f64>], place: usize) -> f64 {
    let score = |offset: usize| *scores.get((place + offset).checked_sub(NEIGHBOURS / 2)?)?;
    median((0..NEIGHBOURS).map(|offset| score(offset).unwrap_or(0.0))).unwrap_or(0.0)
}

fn worst_of(scores: &[Option<f64>], among: Range<usize>) -> (usize, f64) {
    let each = among.clone().map(|place| (place, lasting(scores, place).min(scores[place].unwrap_or(0.0))));
    each.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((among.start, 0.0))
}

/// The run around `centre` that lies furthest above `level` in sum. No one window counts for more than another can
/// take away.
fn grown(scores: &[Option<f64>], centre: usize, level: f64) -> Range<usize> {
    let reach = |side: &mut dyn Iterator<Item = &Option<f64>>| {
        let sums = side.scan(0.0, |sum, score| {
            *sum += (score.unwrap_or(level / 2.0) - level).clamp(-STILL_SLOW, STILL_SLOW);
            Some(*sum).filter(|sum| *sum > -1.0)
        });
        let ends = [0.0].into_iter().chain(sums).enumerate();
        ends.fold((0, 0.0), |best, own| if own.1 > best.1 { own } else { best }).0
    };
    centre - reach(&mut scores[..centre].iter().rev())..centre + 1 + reach(&mut scores[centre + 1..].iter())
}

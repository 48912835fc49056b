//! Whose traffic changed, and in what: the change whose undoing takes most of the slowness away.

use itertools::Itertools;

use super::replay::{Load, Scale};
use super::source::Arrival;
use super::stretch::Latency;
use crate::analysis::findings::effects::{CLEAR, NOTABLE};
use crate::analysis::model::Pool;
use crate::data::observed::{Grouping, seconds_in};

/// A group is named if undoing its part gains this share of what undoing everyone's does.
const MOST_OF_THE_GAIN: f64 = 0.7;
/// A mean or a rate of fewer requests is chance.
const FEWEST_REQUESTS: f64 = 8.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aspect {
    Rate,
    Prompts,
    Answers,
    Hits,
}

impl Aspect {
    pub fn name(self) -> &'static str {
        ["rate", "prompts", "answers", "hits"][self as usize]
    }
}

pub type Group = (Grouping, u16);

/// Of some requests: their number, their time, and their prompt, cached and output tokens.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sums {
    pub requests: f64,
    seconds: f64,
    tokens: [f64; 3],
}

#[derive(Clone, Copy, Debug)]
pub struct Shift {
    pub aspect: Aspect,
    pub group: Option<Group>,
    pub calm: Sums,
    pub slow: Sums,
}

impl Sums {
    pub fn of(loads: &[Load], is_counted: impl Fn(&Arrival) -> bool) -> Self {
        let mut sums =
            Self { seconds: loads.iter().map(|load| seconds_in(&load.interval)).sum(), ..Self::default() };
        loads
            .iter()
            .flat_map(Load::within)
            .filter(|arrival| is_counted(arrival))
            .for_each(|arrival| sums.add(arrival));
        sums
    }

    fn add(&mut self, arrival: &Arrival) {
        let own = [arrival.input_tokens, arrival.cached_tokens, arrival.output_tokens];
        (self.requests, self.tokens) = (self.requests + 1.0, [0, 1, 2].map(|of| self.tokens[of] + own[of]));
    }

    fn without(self, part: Self) -> Self {
        Self {
            requests: self.requests - part.requests,
            tokens: [0, 1, 2].map(|of| self.tokens[of] - part.tokens[of]),
            ..self
        }
    }

    pub fn means(self) -> [f64; 3] {
        self.tokens.map(|tokens| tokens / self.requests.max(1.0))
    }

    /// As it is reported.
    pub fn figure(self, aspect: Aspect) -> f64 {
        let [input, cached, output] = self.means();
        [self.requests / self.seconds, input, output, cached / input.max(1.0)][aspect as usize]
    }
}

fn is_in(group: Option<Group>, arrival: &Arrival) -> bool {
    group.is_none_or(|(grouping, group)| arrival.groups[grouping as usize] == Some(group))
}

impl Shift {
    pub fn of_all(aspect: Aspect, calm: &[Load], slow: &Load) -> Self {
        Self {
            aspect,
            group: None,
            calm: Sums::of(calm, |_| true),
            slow: Sums::of(std::slice::from_ref(slow), |_| true),
        }
    }

    /// By what factor it raises the work that it bears on.
    pub fn factor(&self) -> f64 {
        let ([input_before, cached, _], [input, cached_now, _]) = (self.calm.means(), self.slow.means());
        // Longer prompts, or more requests without a prefix, lower the hit rate and lose no hit.
        let rates = self.calm.figure(Aspect::Rate) / self.slow.figure(Aspect::Rate);
        let cached = cached * rates.min(input / input_before).min(1.0);
        match self.aspect {
            _ if self.slow.requests < FEWEST_REQUESTS => 1.0,
            Aspect::Rate => self.slow.figure(Aspect::Rate) * self.calm.seconds / self.calm.requests.max(1.0),
            _ if self.calm.requests < FEWEST_REQUESTS => 1.0,
            Aspect::Hits => (input - cached_now).max(1.0) / (input - cached).max(1.0),
            other => self.slow.figure(other) / self.calm.figure(other).max(1.0),
        }
    }

    /// The load as it would have been without it.
    pub fn undone(&self, load: &Load) -> Load {
        let (factor, mut kept) = (self.factor(), 0.0);
        let undo = |mut arrival: Arrival| {
            match self.aspect {
                _ if !is_in(self.group, &arrival) => {}
                Aspect::Rate => {
                    kept += 1.0 / factor;
                    (kept >= 1.0).then(|| kept -= 1.0)?;
                }
                Aspect::Prompts => {
                    // Only the added tokens go, so that hits which were lost as well stay lost.
                    let ([before, ..], [input, cached, _]) = (self.calm.means(), self.slow.means());
                    let share = (1.0 - (input - before) / (input - cached).max(1.0)).max(0.0);
                    let own = (arrival.input_tokens - arrival.cached_tokens) * share;
                    arrival.input_tokens /= factor;
                    arrival.cached_tokens = (arrival.input_tokens - own).max(0.0);
                }
                Aspect::Answers => arrival.output_tokens /= factor,
                Aspect::Hits => {
                    arrival.cached_tokens =
                        arrival.input_tokens - (arrival.input_tokens - arrival.cached_tokens) / factor
                }
            }
            Some(arrival)
        };
        Load {
            interval: load.interval.clone(),
            arrivals: load.arrivals.iter().copied().filter_map(undo).collect(),
        }
    }

    /// The group of that kind with the most added work, if the others' traffic changed far less.
    fn narrowed(&self, grouping: Grouping, calm: &[Load], slow: &Load) -> Option<Self> {
        let by_group = |loads: &[Load], all: Sums| {
            let grouped = loads
                .iter()
                .flat_map(Load::within)
                .filter_map(|own| Some((own.groups[grouping as usize]?, own)));
            grouped.into_grouping_map().fold(
                Sums { seconds: all.seconds, ..Sums::default() },
                |mut sums, _, own| {
                    sums.add(own);
                    sums
                },
            )
        };
        let (before, empty) =
            (by_group(calm, self.calm), Sums { seconds: self.calm.seconds, ..Sums::default() });
        let each = by_group(std::slice::from_ref(slow), self.slow).into_iter().sorted_by_key(|own| own.0);
        let each = each.map(|(group, slow)| Self {
            group: Some((grouping, group)),
            calm: before.get(&group).copied().unwrap_or(empty),
            slow,
            ..*self
        });
        let added = |own: &Self| {
            let [input, cached, output] = own.slow.tokens;
            (1.0 - 1.0 / own.factor()) * if own.aspect == Aspect::Answers { output } else { input - cached }
        };
        let own = each.max_by(|a, b| added(a).total_cmp(&added(b))).filter(|own| own.factor() >= CLEAR)?;
        let rest = Self { calm: self.calm.without(own.calm), slow: self.slow.without(own.slow), ..*self };
        (rest.slow.requests >= FEWEST_REQUESTS && rest.factor().powi(2) < own.factor()).then_some(own)
    }

    /// With the latency without it.
    pub fn weightiest(calm: &[Load], slow: &Load, pool: Pool, scale: &Scale) -> Option<(Self, Latency)> {
        let whole = scale.share_of(slow, pool);
        let mut tried = Vec::new();
        for aspect in [Aspect::Rate, Aspect::Prompts, Aspect::Answers, Aspect::Hits] {
            let all = Self::of_all(aspect, calm, slow);
            let groups = Grouping::ALL.into_iter().filter(|grouping| *grouping != Grouping::Worker);
            let groups = groups.filter_map(|grouping| all.narrowed(grouping, calm, slow));
            // A team and its one key are the same requests.
            let shifts = groups
                .unique_by(|own| own.slow.tokens.map(f64::to_bits))
                .chain((all.factor() >= NOTABLE).then_some(all));
            tried.extend(shifts.map(|shift| (shift, scale.latency(&shift.undone(slow), pool))));
        }
        let gain = |(_, latency): &(Self, Latency)| whole - scale.share(*latency);
        let most = tried.iter().map(gain).reduce(f64::max)?;
        let of_groups =
            tried.iter().filter(|own| own.0.group.is_some() && gain(own) >= MOST_OF_THE_GAIN * most);
        let best = |a: &&(Self, Latency), b: &&(Self, Latency)| gain(b).total_cmp(&gain(a));
        of_groups.min_by(best).or(tried.iter().min_by(best)).copied()
    }
}

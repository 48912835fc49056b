//! The steps that share a colour in the charts.

use plotters::style::RGBColor;

use super::chart::PALETTE;
use crate::analysis::compare::{Comparison, Named, Ranking};
use crate::analysis::point::Point;
use crate::analysis::run::Run;
use crate::analysis::stats::Step;
use crate::data::record::Record;
use crate::data::units::Micros;

/// One point of one run, with its repeats.
pub struct Group<'a> {
    pub name: String,
    /// Groups that differ only in load share it.
    pub curve: String,
    pub colour: RGBColor,
    pub run: &'a Run,
    pub point: Point<'a>,
}

impl<'a> Group<'a> {
    pub fn of_run(run: &'a Run) -> Vec<Self> {
        let points = Point::all(run).into_iter().filter(|point| !point.steps.is_empty());
        points.enumerate().map(|(place, point)| Self::new(place, None, run, point)).collect()
    }

    /// The first baseline stands for the others.
    pub fn of_comparison(comparison: &Comparison<'a>) -> Vec<Self> {
        let mut groups = Vec::new();
        for pair in &comparison.pairs {
            let baseline = comparison.baselines.first().zip(pair.baselines.first());
            let sides = baseline.map(|side| ("baseline", side));
            for (side, (named, point)) in
                sides.into_iter().chain([("candidate", (&comparison.candidate, &pair.candidate))])
            {
                // Alternating steps have their side in their label.
                let side = Some(side).filter(|_| !comparison.is_in_turns());
                groups.push(Self::new(groups.len(), side, named.run, point.clone()));
            }
        }
        groups
    }

    /// A run keeps its colour at every load.
    pub fn of_ranking(ranking: &Ranking<'a>) -> Vec<Self> {
        let of_run = |(place, named): (usize, &Named<'a>)| {
            let Named { name, run } = *named;
            let points = Point::all(run).into_iter().filter(|point| !point.steps.is_empty());
            points.map(move |point| Self::new(place, Some(name), run, point))
        };
        ranking.runs.iter().enumerate().flat_map(of_run).collect()
    }

    fn new(place: usize, side: Option<&str>, run: &'a Run, point: Point<'a>) -> Self {
        let plan = point.plan;
        let target =
            (run.plan().targets.len() > 1 && plan.label.is_none()).then(|| format!("target {}", plan.target));
        let prefix: Vec<&str> = side.into_iter().chain(target.as_deref()).collect();
        let mode = run.plan().steps.iter().any(|step| step.mode != plan.mode).then(|| plan.mode.name());
        // A search's probes and confirmations lie on one curve.
        let label = plan.label.as_deref().filter(|_| run.header.capacity.is_none());
        let curve: Vec<&str> = prefix.iter().copied().chain(label).chain(mode).collect();
        let name = [&prefix[..], &[&point.title()]].concat().join(", ");
        Self { name, curve: curve.join(", "), colour: PALETTE[place % PALETTE.len()], run, point }
    }

    pub fn steps(&self) -> impl Iterator<Item = &'a Step> + Clone + '_ {
        self.point.steps.iter().copied()
    }

    pub fn records(&self) -> impl Iterator<Item = &'a Record> + Clone + '_ {
        self.steps().flat_map(|step| &step.sample)
    }

    /// The first measured start of the group's run.
    pub fn origin(&self) -> Micros {
        self.run.steps.iter().find_map(|step| step.sample.first()).map_or(0, |record| record.planned_us)
    }
}

/// At most `most` of the items, evenly spaced, with the first and the last.
pub fn spaced<T>(items: &[T], most: usize) -> impl Iterator<Item = &T> + Clone {
    let count = items.len().min(most);
    (0..count).map(move |place| &items[place * (items.len() - 1) / (count - 1).max(1)])
}

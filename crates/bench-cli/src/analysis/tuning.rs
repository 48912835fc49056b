//! Ranks the settings of a tuning, and judges its winner against the runner-up.

use std::cmp::Ordering;

use itertools::Itertools;

use super::compare::{USUAL_NOISE, ratio_of_samples};
use super::stats::{Step, deviation, is_good, mean};
use crate::data::defect::Defect;
use crate::data::record::{Outcome, Record};
use crate::data::slo::Slo;
use crate::data::tuning::{Goal, Score, Trial, TrialOutcome, Tuning};
use crate::data::verdict::Verdict;
use crate::data::work_done::WorkDone;

/// A setting that does not reach this share of the best is dropped. Short steps differ by far less by chance.
pub const HOPELESS: f64 = 0.5;
/// A smaller lead is no reason to prefer a setting.
const LEAST_LEAD: f64 = 1.01;
/// A measured setting that reaches this share of the low end of a prediction leaves no room for that one to win.
const AS_GOOD: f64 = 0.95;

/// Requests that come together fare alike, so the error is that between parts of the steps, with that of a restart.
fn goodput_range(repeats: &[Step], goodput: f64) -> Option<[f64; 2]> {
    const PARTS: usize = 6;
    /// Student's t for 80%, with that many.
    const HALF_WIDTH: f64 = 1.48;
    let checks = repeats.first()?.summary.slo.iter().flat_map(|slo| &slo.checks);
    let slos: Vec<Slo> = checks.map(|check| check.slo.clone()).collect();
    let good_share = |part: &[Record]| {
        mean(
            part.iter()
                .filter(|record| record.outcome != Outcome::CutOff)
                .map(|record| f64::from(is_good(&slos, record))),
        )
    };
    let parts = repeats.iter().flat_map(|step| step.sample.chunks(step.sample.len().div_ceil(PARTS).max(1)));
    let shares: Vec<f64> = parts.filter_map(good_share).collect();
    let error = deviation(&shares)
        / (shares.len() as f64).sqrt()
        / mean(shares.iter().copied()).filter(|share| *share > 0.0)?;
    Some([-1.0, 1.0].map(|side| goodput * (1.0 + side * HALF_WIDTH * error.hypot(USUAL_NOISE)).max(0.0)))
}

impl Score {
    /// `None` without a step.
    pub fn of(repeats: &[Step]) -> Option<Self> {
        let summaries = || repeats.iter().map(|step| &step.summary);
        let slos = || summaries().filter_map(|step| step.slo.as_ref());
        let missed = slos().flat_map(|slo| &slo.checks).find(|check| !check.looks_met);
        let missed = missed.map(|check| format!("{} ({})", check.slo, check.detail));
        let missed = missed
            .or_else(|| summaries().find_map(|step| Some(format!("the step ({})", step.stopped.as_ref()?))));
        let undecided = slos().flat_map(|slo| &slo.checks).find(|check| check.verdict != Verdict::Pass);
        let undecided = undecided.filter(|_| missed.is_none());
        let goodput_per_s = mean(slos().map(|slo| slo.goodput_per_s.unwrap_or(0.0))).unwrap_or(0.0);
        Some(Self {
            load: repeats.first()?.plan.load.clone(),
            undecided: undecided.is_some(),
            broken_work: summaries().find_map(|step| step.broken_work()).cloned(),
            work: WorkDone::of(&repeats.iter().collect::<Vec<_>>()),
            doubts: Vec::from_iter(
                undecided.map(|check| format!("{} is undecided: {}.", check.slo, check.detail)),
            ),
            missed,
            goodput_per_s,
            range: goodput_range(repeats, goodput_per_s),
            scout_goodput_per_s: None,
            output_tokens_per_s: mean(summaries().filter_map(|step| step.output_tokens_per_s)),
            ttft_p50_ms: mean(summaries().filter_map(|step| Some(step.latencies.ttft_ms?.p50))),
            tpot_p50_ms: mean(summaries().filter_map(|step| Some(step.latencies.tpot_ms?.p50))),
        })
    }

    pub fn verdict(&self) -> Verdict {
        match (&self.missed, self.undecided) {
            (Some(_), _) => Verdict::Fail,
            (None, true) => Verdict::Inconclusive,
            (None, false) => Verdict::Pass,
        }
    }

    /// Users, or requests a second.
    pub fn offered(&self) -> f64 {
        let pattern = &self.load.pattern;
        pattern.concurrency().map(f64::from).or(pattern.rate_per_s()).unwrap_or(0.0)
    }

    /// Tokens a second for one user, and in all.
    pub fn speeds(&self) -> Option<[f64; 2]> {
        Some([1e3 / self.tpot_p50_ms.filter(|tpot| *tpot > 0.0)?, self.output_tokens_per_s?])
    }

    pub fn value(&self, goal: Goal) -> f64 {
        if goal == Goal::Capacity { self.offered() } else { self.goodput_per_s }
    }

    /// Whether a setting with that prediction need not be started.
    pub fn is_as_good_as(&self, predicted: &Self, goal: Goal) -> bool {
        let least = predicted.range.map_or(predicted.value(goal), |[low, _]| low);
        (self.missed.is_none(), self.value(goal)) >= (predicted.missed.is_none(), AS_GOOD * least)
    }

    /// Meeting the SLOs comes before all else.
    pub fn against(&self, other: &Self, goal: Goal) -> Ordering {
        let load = |score: &Self| if goal == Goal::Capacity { score.offered() } else { 0.0 };
        (self.missed.is_none().cmp(&other.missed.is_none()))
            .then(load(self).total_cmp(&load(other)))
            .then(self.goodput_per_s.total_cmp(&other.goodput_per_s))
    }

    /// Whether a setting whose short step gave this has no chance against `best`.
    pub fn is_hopeless_against(&self, best: &Self) -> bool {
        let could_win_on_slos = self.missed.is_none() && best.missed.is_some();
        let does_more_work = best.work.defects_against(&self.work, &[]).next().is_some();
        !could_win_on_slos
            && !does_more_work
            && best.scout_goodput_per_s.is_some_and(|best| self.goodput_per_s < HOPELESS * best)
    }
}

/// How the two best settings did when they were measured again.
#[derive(Debug, PartialEq)]
pub struct Confirmation {
    /// Of each side.
    pub turns: usize,
    /// In how many of them the winner, and the runner-up, met the SLOs.
    pub met: [usize; 2],
    /// The winner's goodput over the runner-up's, and its 95% interval.
    pub ratio: Option<(f64, [f64; 2])>,
    pub is_clear: bool,
    /// The winner had come second in the grid.
    pub is_reversed: bool,
}

impl Tuning {
    /// The work that a score's server did not do, by itself or beside the other settings.
    pub fn broken_work(&self, score: &Score) -> Option<Defect> {
        let rivals =
            self.trials.iter().flat_map(|trial| &trial.scores).filter(|rival| rival.broken_work.is_none());
        let mut beside = rivals.flat_map(|rival| score.work.defects_against(&rival.work, &self.allowed));
        score.broken_work.clone().or_else(|| beside.next())
    }

    pub fn best_score<'a>(&self, trial: &'a Trial) -> Option<&'a Score> {
        trial
            .scores
            .iter()
            .filter(|score| self.broken_work(score).is_none())
            .max_by(|a, b| a.against(b, self.goal))
            .filter(|_| trial.outcome == TrialOutcome::Measured)
    }

    /// The settings that were measured, from the best, by the grid alone.
    pub fn by_grid(&self) -> Vec<(&Trial, &Score)> {
        let mut ranked: Vec<_> =
            self.trials.iter().filter_map(|trial| Some((trial, self.best_score(trial)?))).collect();
        ranked.sort_by(|(_, a), (_, b)| b.against(a, self.goal));
        ranked
    }

    /// Those that the model ruled out, with their predictions.
    pub fn not_started(&self) -> impl Iterator<Item = (&Trial, &Score)> {
        let left = self
            .predictions
            .iter()
            .filter(|own| self.trials.iter().all(|trial| trial.setting != own.setting));
        left.filter_map(|trial| Some((trial, trial.scores.first()?)))
    }

    /// The same after the confirmation.
    pub fn ranked(&self) -> Vec<(&Trial, &Score)> {
        let mut ranked = self.by_grid();
        if self.confirmation().is_some_and(|confirmation| confirmation.is_reversed) {
            ranked.swap(0, 1);
        }
        ranked
    }

    /// Absent unless it meets the SLOs.
    pub fn winner(&self) -> Option<(&Trial, &Score)> {
        self.ranked().into_iter().next().filter(|(_, score)| score.missed.is_none())
    }

    pub fn turns_of<'a>(&'a self, trial: &'a Trial) -> impl Iterator<Item = &'a Trial> {
        self.turns.iter().filter(|turn| turn.setting == trial.setting)
    }

    /// It uses no figure of the grid, since the best of many is flattered by luck.
    pub fn confirmation(&self) -> Option<Confirmation> {
        let [(first, _), (second, _), ..] = self.by_grid()[..] else { return None };
        // A turn whose server failed has no score, and counts as a miss.
        let sides = [first, second]
            .map(|trial| self.turns_of(trial).map(|turn| self.best_score(turn)).collect::<Vec<_>>());
        let turns = Some(sides[0].len().min(sides[1].len())).filter(|turns| *turns > 0)?;
        let [met_first, met_second] = sides
            .each_ref()
            .map(|side| side[..turns].iter().flatten().filter(|score| score.missed.is_none()).count());
        let [first, second] = sides.each_ref().map(|side| {
            side[..turns]
                .iter()
                .map(|score| score.map_or(0.0, |score| score.goodput_per_s))
                .collect::<Vec<_>>()
        });
        let leads = |own: &[f64], other: &[f64]| {
            ratio_of_samples(own, other).is_some_and(|(ratio, [low, _])| low > 1.0 && ratio >= LEAST_LEAD)
        };
        let is_reversed = met_second > met_first || (met_second == met_first && leads(&second, &first));
        let ((own, other), met) = if is_reversed {
            ((&second, &first), [met_second, met_first])
        } else {
            ((&first, &second), [met_first, met_second])
        };
        let is_clear = (turns > 1 && met == [turns, 0]) || leads(own, other);
        Some(Confirmation { turns, met, ratio: ratio_of_samples(own, other), is_clear, is_reversed })
    }

    /// A tie is a pass: either setting will do.
    pub fn verdict(&self) -> Verdict {
        match (self.winner(), self.confirmation()) {
            (None, _) => Verdict::Fail,
            (Some((_, score)), _) if score.undecided => Verdict::Inconclusive,
            (_, Some(confirmation)) if 2 * confirmation.met[0] <= confirmation.turns => Verdict::Inconclusive,
            _ => Verdict::Pass,
        }
    }

    /// Each score whose work was done, with its setting and its speeds, from the fastest for one user.
    pub fn speeds(&self) -> Vec<(&Trial, &Score, [f64; 2])> {
        let all = self.trials.iter().flat_map(|trial| trial.scores.iter().map(move |score| (trial, score)));
        let sound = all.filter(|(_, score)| self.broken_work(score).is_none());
        let speeds = sound.filter_map(|(trial, score)| Some((trial, score, score.speeds()?)));
        speeds.sorted_by(|a, b| b.2[0].total_cmp(&a.2[0])).collect()
    }

    /// The scores that no other is at least as fast as both for one user and in all, and faster in one.
    pub fn front(&self) -> Vec<(&Trial, &Score, [f64; 2])> {
        let mut scores = self.speeds();
        let all: Vec<[f64; 2]> = scores.iter().map(|(.., speeds)| *speeds).collect();
        scores.retain(|(.., own)| {
            !all.iter().any(|other| other != own && other[0] >= own[0] && other[1] >= own[1])
        });
        scores
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trial(name: &str, goodput_per_s: f64, meets: bool) -> Trial {
        let score = Score { goodput_per_s, missed: (!meets).then(String::new), ..Score::default() };
        Trial { setting: [("x".into(), name.into())].into(), scores: vec![score], ..Trial::default() }
    }

    /// The winner, and whether clearly so, when `a` led the grid and the two then gave these goodputs.
    fn after(a: [f64; 3], b: [f64; 3]) -> (String, bool, Verdict) {
        let trials = vec![trial("misses", 99.0, false), trial("b", 10.0, true), trial("a", 11.0, true)];
        let turns = a.map(|rate| trial("a", rate.abs(), rate > 0.0)).into_iter();
        let turns = turns.chain(b.map(|rate| trial("b", rate.abs(), rate > 0.0))).collect();
        let tuning = Tuning { trials, turns, ..Tuning::default() };
        (tuning.winner().unwrap().0.name(), tuning.confirmation().unwrap().is_clear, tuning.verdict())
    }

    #[test]
    fn the_turns_confirm_a_winner_call_a_tie_or_undo_a_lucky_lead() {
        assert_eq!(after([11.0, 11.1, 10.9], [10.0, 10.1, 9.9]), ("x=a".into(), true, Verdict::Pass));
        assert_eq!(after([10.0, 10.4, 9.8], [10.1, 10.3, 9.9]), ("x=a".into(), false, Verdict::Pass));
        assert_eq!(after([9.0, 9.1, 8.9], [10.0, 10.1, 9.9]), ("x=b".into(), true, Verdict::Pass));
        // A minus marks a turn that missed the SLOs.
        assert_eq!(after([-11.0, -11.0, -11.0], [10.0, 10.1, 9.9]), ("x=b".into(), true, Verdict::Pass));
        assert_eq!(after([-11.0, 11.0, -11.0], [-10.0, -10.1, -9.9]).2, Verdict::Inconclusive);
    }

    #[test]
    fn a_slow_setting_that_meets_the_slos_is_not_dropped_for_a_fast_one_that_misses_them() {
        let score = |goodput, meets| Score {
            scout_goodput_per_s: Some(goodput),
            ..trial("", goodput, meets).scores.remove(0)
        };
        assert!(score(4.0, true).is_hopeless_against(&score(10.0, true)));
        assert!(!score(6.0, false).is_hopeless_against(&score(10.0, true)));
        assert!(!score(4.0, true).is_hopeless_against(&score(10.0, false)));
    }
}

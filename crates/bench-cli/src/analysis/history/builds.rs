//! The figures of each build, as series with their changes.

use itertools::Itertools;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::levels::{self, Shift, Terms};
use crate::analysis::compare::USUAL_NOISE;
use crate::analysis::difference::differences;
use crate::analysis::point::Point;
use crate::analysis::run::Run;
use crate::analysis::stats::{Moments, mean};
use crate::data::defect::{Defect, DefectKind};
use crate::data::gate::GatePlan;
use crate::data::metric::{Figure, Metric};
use crate::data::work_done::WorkDone;

/// The chance of any change in a history that has none, shared by all its series.
const FALSE_CHANGES: f64 = 0.01;
/// A smaller change is within what another day or machine does.
const LEAST_CHANGE: f64 = 0.02;
/// The same for a share of requests, in points.
const LEAST_CHANGE_OF_SHARE: f64 = 0.01;
/// Builds that agree more closely than this do so by luck or by rounding.
const LEAST_NOISE: f64 = 0.002;

/// One run of a history.
#[derive(Serialize, JsonSchema)]
pub struct Build {
    /// The run's name.
    pub run: String,
    /// What was measured, if that is known.
    pub commit: Option<String>,
    /// When it was measured, in microseconds since 1970.
    pub origin_unix_us: u64,
    /// Every planned step was measured.
    pub complete: bool,
    /// The work that it did not do. Its speed at those loads is left out.
    pub broken_work: Vec<Defect>,
    /// Why it was not held against the build before it.
    pub not_compared: Option<String>,
    #[serde(skip)]
    readings: Vec<Reading>,
}

/// One figure at one load.
struct Reading {
    /// All that shaped the requests, and the model.
    asked: Value,
    work: WorkDone,
    point: String,
    metric: Figure,
    unit: &'static str,
    /// A value for each repeat, on the scale on which figures are compared.
    repeats: Moments,
    requests: u64,
}

/// A series of builds, and where it changed.
#[derive(Serialize, JsonSchema)]
pub struct History {
    /// Each lasting change of a figure.
    pub changes: Vec<LevelChange>,
    /// The builds, from the oldest.
    pub builds: Vec<Build>,
    /// One for each figure at each load.
    pub series: Vec<Series>,
}

#[derive(Serialize, JsonSchema)]
pub struct Series {
    /// The load and mode.
    pub point: String,
    /// The figure, such as `ttft.p50`.
    pub metric: Figure,
    /// The unit of the values.
    pub unit: &'static str,
    /// One for each build.
    pub values: Vec<Option<f64>>,
    /// Builds that stand out from both their neighbours, and so are no change.
    pub outliers: Vec<usize>,
    /// The share by which the figure must change, in the middle of the series, to be found.
    pub detectable: Option<f64>,
}

#[derive(Serialize, JsonSchema)]
pub struct LevelChange {
    /// The first build of the new level.
    pub run: String,
    /// The figure that changed.
    pub metric: Figure,
    /// After over before. Absent where that is a share of none.
    pub ratio: Option<f64>,
    /// The 95% range of that ratio. Null for a share.
    pub interval: Option<[f64; 2]>,
    /// The change is a regression.
    pub worse: bool,
    /// The load and mode.
    pub point: String,
    /// The level before it.
    pub before: f64,
    /// The level after it.
    pub after: f64,
    /// The commit of the first build of the new level.
    pub commit: Option<String>,
    /// The last build of the old level.
    pub previous_run: String,
    /// The commit of the last build of the old level.
    pub previous_commit: Option<String>,
    /// How many builds show the new level.
    pub builds_since: usize,
    #[serde(skip)]
    pub build: usize,
    #[serde(skip)]
    pub series: usize,
}

impl Build {
    /// It keeps the figures that `gate` checks.
    pub fn of(name: &str, run: &Run, gate: &GatePlan) -> Self {
        let (mut readings, mut broken_work) = (Vec::new(), Vec::new());
        for point in Point::all(run) {
            broken_work.extend(point.broken_work().cloned());
            let (is_broken, work) = (point.broken_work().next().is_some(), WorkDone::of(&point.steps));
            let requests = point.steps.iter().map(|step| step.summary.requests.sent).sum();
            for (metric, _) in
                point.plan.limits(gate).into_iter().filter(|(it, _)| it.is_share() || !is_broken)
            {
                let (repeats, unit) = point.repeats(metric);
                let reading = Reading {
                    asked: point.asked_of_a_build(),
                    work,
                    point: point.title(),
                    metric,
                    unit,
                    repeats,
                    requests,
                };
                readings.extend((repeats.count > 0).then_some(reading));
            }
        }
        let header = &run.header;
        Self {
            run: name.to_owned(),
            commit: header.commit.clone(),
            origin_unix_us: header.origin_unix_us,
            complete: header.complete,
            broken_work: broken_work.into_iter().unique_by(|defect| defect.kind).collect(),
            not_compared: None,
            readings,
        }
    }
}

impl Reading {
    fn is_of_figure(&self, other: &Self) -> bool {
        (self.metric, self.unit) == (other.metric, other.unit)
    }

    /// What keeps it from being held against an earlier reading of its figure.
    fn unlike(&self, earlier: &Self, allowed: &[String]) -> Vec<String> {
        let settings =
            if self.asked == earlier.asked { Vec::new() } else { differences(&earlier.asked, &self.asked) };
        let settings = settings.iter().filter(|difference| !difference.is_among(allowed));
        let is_per_request = matches!(self.metric, Figure::Latency(Metric::E2e, _)) || self.unit == "req/s";
        let work = (self.work.defects_against(&earlier.work, allowed))
            .chain(earlier.work.defects_against(&self.work, allowed))
            .filter(|defect| {
                !self.metric.is_share() && (is_per_request || defect.kind != DefectKind::UnequalOutput)
            });
        (settings
            .map(|difference| difference.between("the earlier build", "this one") + &difference.allowance()))
        .chain(work.map(|defect| format!("in one of the two, {defect}")))
        .collect()
    }
}

impl History {
    /// `builds` go from the oldest to the newest, and may differ in the `allowed` settings.
    pub fn of(mut builds: Vec<Build>, allowed: &[String]) -> Self {
        let mut columns: Vec<Vec<(usize, &Reading)>> = Vec::new();
        let mut not_compared = vec![None; builds.len()];
        for (place, build) in builds.iter().enumerate() {
            for reading in &build.readings {
                let unlike = |column: &[(usize, &Reading)]| {
                    let (_, last) =
                        column.last().filter(|(at, last)| *at < place && last.is_of_figure(reading))?;
                    Some(reading.unlike(last, allowed))
                };
                if let Some(column) =
                    columns.iter_mut().find(|column| unlike(column).is_some_and(|it| it.is_empty()))
                {
                    column.push((place, reading));
                    continue;
                }
                // A series that goes on in this build is another load's.
                let goes_on = |column: &[(usize, &Reading)]| {
                    let (_, last) = column[column.len() - 1];
                    build
                        .readings
                        .iter()
                        .any(|own| own.is_of_figure(last) && own.unlike(last, allowed).is_empty())
                };
                let ended = columns.iter().rev().filter(|column| !goes_on(column));
                let nearest = ended.filter_map(|column| unlike(column)).min_by_key(Vec::len);
                not_compared[place] =
                    not_compared[place].take().or(nearest.and_then(|it| it.into_iter().next()));
                columns.push(vec![(place, reading)]);
            }
        }
        let risk = FALSE_CHANGES / columns.iter().filter(|column| column.len() > 1).count().max(1) as f64;
        let (mut series, mut changes) = (Vec::new(), Vec::new());
        for column in &columns {
            let Reading { point, metric, unit, .. } = column[column.len() - 1].1;
            let scaled: Vec<f64> =
                column.iter().map(|(_, reading)| reading.repeats.mean().unwrap_or(0.0)).collect();
            let levels = levels::find(&scaled, &terms(column, risk));
            changes.extend(levels.shifts.iter().map(|shift| change(&builds, column, shift, series.len())));
            let mut values = vec![None; builds.len()];
            column
                .iter()
                .zip(scaled)
                .for_each(|((place, _), value)| values[*place] = Some(metric.off_scale(value)));
            series.push(Series {
                point: point.clone(),
                metric: *metric,
                unit,
                values,
                outliers: levels.outliers.iter().map(|outlier| column[*outlier].0).collect(),
                detectable: levels
                    .detectable
                    .map(|shift| if metric.is_share() { shift } else { shift.exp_m1() }),
            });
        }
        changes.sort_by_key(|change| change.build);
        builds.iter_mut().zip(not_compared).for_each(|(build, why)| build.not_compared = why);
        Self { changes, builds, series }
    }
}

fn terms(column: &[(usize, &Reading)], risk: f64) -> Terms {
    let readings = || column.iter().map(|(_, reading)| reading);
    let of_mean = |reading: &&Reading| {
        let repeats = Some(reading.repeats).filter(|repeats| repeats.count > 1)?;
        Some(repeats.variance()? / (repeats.count - 1) as f64)
    };
    let within = mean(readings().filter_map(of_mean));
    if readings().any(|reading| reading.metric.is_share()) {
        // A request more or less is chance.
        let one_request =
            mean(readings().map(|reading| (reading.requests.max(1) as f64).powi(-2))).unwrap_or(1.0);
        let least_variance = within.unwrap_or(0.0).max(one_request);
        return Terms {
            risk,
            least_shift: LEAST_CHANGE_OF_SHARE,
            least_variance,
            assumed_variance: within.map(|_| least_variance),
        };
    }
    Terms {
        risk,
        least_shift: LEAST_CHANGE.ln_1p(),
        least_variance: within.unwrap_or(0.0).max(LEAST_NOISE.powi(2)),
        assumed_variance: within.map(|within| within + USUAL_NOISE.powi(2)),
    }
}

fn change(builds: &[Build], column: &[(usize, &Reading)], shift: &Shift, series: usize) -> LevelChange {
    let ((build, reading), previous) = (column[shift.at], &builds[column[shift.at - 1].0]);
    let (metric, size) = (reading.metric, shift.after - shift.before);
    let [before, after] = [shift.before, shift.after].map(|level| metric.off_scale(level));
    let [one, other] = [size - shift.margin, size + shift.margin].map(|end| metric.off_scale(end));
    LevelChange {
        run: builds[build].run.clone(),
        metric,
        ratio: (before > 1e-9).then(|| after / before),
        interval: (!metric.is_share()).then_some([one.min(other), one.max(other)]),
        worse: size > 0.0,
        point: reading.point.clone(),
        before,
        after,
        commit: builds[build].commit.clone(),
        previous_run: previous.run.clone(),
        previous_commit: previous.commit.clone(),
        builds_since: shift.values_since,
        build,
        series,
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;
    use rand_distr::StandardNormal;

    use super::*;
    use crate::data::metric::{Metric, Statistic};

    const HISTORIES: usize = 1000;

    /// Thirty builds with three figures, of which the second is 10% worse from `step` on. `noise` is between builds,
    /// and as large again between repeats.
    fn history(rng: &mut ChaCha8Rng, noise: f64, repeats: usize, step: usize) -> History {
        let figures =
            [Metric::Ttft, Metric::Tpot, Metric::E2e].map(|metric| Figure::Latency(metric, Statistic::P50));
        let mut draw = || noise * rng.sample::<f64, _>(StandardNormal);
        let mut reading = |build: usize, metric: Figure| {
            let (level, mut values) = (
                draw() + if build >= step && metric == figures[1] { 1.1_f64.ln() } else { 0.0 },
                Moments::default(),
            );
            (0..repeats).for_each(|_| values.add(3.0 + level + draw()));
            Reading {
                asked: Value::Null,
                work: WorkDone::default(),
                point: String::new(),
                metric,
                unit: "ms",
                repeats: values,
                requests: 100,
            }
        };
        let build = |build: usize| Build {
            run: build.to_string(),
            commit: None,
            origin_unix_us: 0,
            complete: true,
            broken_work: Vec::new(),
            not_compared: None,
            readings: figures.map(|metric| reading(build, metric)).into(),
        };
        History::of((0..30).map(build).collect(), &[])
    }

    #[test]
    fn at_most_one_in_fifty_histories_of_equal_builds_has_a_change() {
        for (noise, repeats) in [(0.01, 3), (0.02, 1), (0.05, 5)] {
            let mut rng = ChaCha8Rng::seed_from_u64(1);
            let changed =
                (0..HISTORIES).filter(|_| !history(&mut rng, noise, repeats, 30).changes.is_empty()).count();
            println!("noise {noise}, {repeats} repeats: {changed} of {HISTORIES} have a false change");
            assert!(changed * 50 <= HISTORIES, "noise {noise}: {changed}");
        }
    }

    #[test]
    fn a_step_of_a_tenth_is_placed_on_its_build_wherever_it_is() {
        for (noise, least_share) in [(0.01, 0.97), (0.02, 0.85)] {
            let mut rng = ChaCha8Rng::seed_from_u64(2);
            let is_placed = |trial: &usize| {
                let step = 1 + trial % 29;
                matches!(&history(&mut rng, noise, 3, step).changes[..], [only] if only.build == step && only.worse)
            };
            let placed = (0..HISTORIES).filter(is_placed).count();
            println!("noise {noise}: {placed} of {HISTORIES} are placed on their build");
            assert!(placed as f64 >= least_share * HISTORIES as f64, "noise {noise}: {placed}");
        }
    }
}

//! Charts of many runs: a ranking, a history and a tuning.

use itertools::Itertools;

use super::chart::{ALARM, Axis, Chart, GOOD, Mark, NEUTRAL, PALETTE, Scale, Series, Shape};
use crate::analysis::compare::{LoadRanking, Ranking};
use crate::analysis::history::{self, History};
use crate::data::text::brief;
use crate::data::tuning::{Goal, Score, Trial, Tuning};
use crate::report::history as wording;
use crate::report::words::{self, change, figure_name, with_unit};

const MOST_CHARTS: usize = 24;
const MOST_BARS: usize = 24;

fn bar(row: usize, value: f64, tip: String) -> [Mark; 2] {
    [Mark::at(0.0, row as f64), Mark::with_tip(value, row as f64, tip)]
}

pub fn ranking(ranking: &Ranking) -> Vec<Chart> {
    let mut charts = vec![capacities(ranking)];
    charts.extend(ranking.loads.iter().filter_map(standings).take(MOST_CHARTS));
    charts
}

fn capacities(ranking: &Ranking) -> Chart {
    let all = &ranking.capacities[..ranking.capacities.len().min(MOST_BARS)];
    let bars = all
        .iter()
        .enumerate()
        .filter_map(|(row, it)| Some(bar(row, it.capacity?, format!("{}: {}", it.run, brief(it.capacity?)))));
    let missed = all.iter().enumerate().filter_map(|(row, it)| Some(Mark::at(it.missed_at?, row as f64)));
    let is_rate = all.iter().map(|it| it.is_rate).all_equal_value();
    Chart {
        title: "Capacity".into(),
        caption: "The highest load that met the SLOs.".into(),
        x: Axis::new(
            is_rate.map_or("users, or req/s", |is_rate| if is_rate { "req/s" } else { "users" }),
            Scale::FromZero,
        ),
        y: Axis::new("", Scale::Rows(all.iter().map(|it| it.run.to_owned()).collect())),
        series: vec![
            Series::new("", PALETTE[0], Shape::Bars(0.6), bars.flatten()),
            Series::new("too much", ALARM, Shape::Ticks, missed),
        ],
        ..Chart::default()
    }
}

fn standings(load: &LoadRanking) -> Option<Chart> {
    let (figure, runs) = (load.ranked_by?, &load.runs[..load.runs.len().min(MOST_BARS)]);
    let (first, mut series) = (runs.first()?.value?, Vec::new());
    for (row, standing) in runs.iter().enumerate() {
        let Some(value) = standing.value.filter(|_| standing.rank.is_some()) else { continue };
        let against = standing.ratio.map(|ratio| format!(", {}", change(ratio))).unwrap_or_default();
        let tip = format!("{}: {}{against}", standing.run, with_unit(figure, value));
        series.push(Series::new(
            "",
            PALETTE[standing.place % PALETTE.len()],
            Shape::Bars(0.6),
            bar(row, value, tip),
        ));
        let ends = standing.interval.into_iter().flatten().filter(|_| !figure.is_share());
        let ends =
            ends.map(|end| Mark::at(value * end / standing.ratio.unwrap_or(value / first), row as f64));
        series.push(Series::new("95% interval", NEUTRAL, Shape::Bars(0.14), ends));
    }
    let unit = with_unit(figure, 1.0).trim_start_matches(|c: char| !c.is_alphabetic()).to_owned();
    Some(Chart {
        title: format!("{} at {}", crate::report::ranking::ranked_by(load)?, load.point),
        caption: format!(
            "{} is better. Intervals are against the first.",
            if figure.more_is_better() { "More" } else { "Less" }
        ),
        x: Axis::new(unit, Scale::FromZero),
        y: Axis::new("", Scale::Rows(runs.iter().map(|standing| standing.run.to_owned()).collect())),
        series,
        ..Chart::default()
    })
}

pub fn history(history: &History) -> Vec<Chart> {
    let has_changed = |number: usize| history.changes.iter().any(|change| change.series == number);
    let changed_first = wording::shown(history).sorted_by_key(|(number, _)| !has_changed(*number));
    changed_first.take(MOST_CHARTS).map(|(number, series)| builds(history, number, series)).collect()
}

fn builds(history: &History, number: usize, series: &history::Series) -> Chart {
    let (factor, unit) = if series.metric.is_share() { (100.0, "%") } else { (1.0, series.unit) };
    let mark = |place: usize| {
        let value = series.values[place]?;
        let tip = format!("{}\n{}", wording::name(&history.builds[place]), wording::level(series, value));
        Some(Mark::with_tip(place as f64 + 1.0, value * factor, tip))
    };
    let changes: Vec<_> = history.changes.iter().filter(|change| change.series == number).collect();
    let rings = |is_worse: bool| {
        changes.iter().filter(move |change| change.worse == is_worse).filter_map(|change| mark(change.build))
    };
    let mut levels = Vec::from_iter(changes.first().map(|first| Mark::at(1.0, first.before * factor)));
    for change in &changes {
        levels.extend(
            [change.before, change.after].map(|level| Mark::at(change.build as f64 + 0.5, level * factor)),
        );
    }
    levels.extend(changes.last().map(|last| Mark::at(history.builds.len() as f64, last.after * factor)));
    let told = changes.iter().map(|change| {
        let size = change.ratio.map(words::change).unwrap_or_default();
        format!("{size} from {}.", wording::name(&history.builds[change.build]))
    });
    Chart {
        title: format!("{} at {}", figure_name(series.metric), series.point),
        caption: if changes.is_empty() { "No change.".into() } else { told.take(4).join(" ") },
        x: Axis::new("build, from the oldest", Scale::Count),
        y: Axis::new(unit, Scale::FromZero),
        series: vec![
            Series::new("level", NEUTRAL, Shape::Line, levels),
            Series::new("", PALETTE[0], Shape::Dots, (0..history.builds.len()).filter_map(mark)),
            Series::new("worse", ALARM, Shape::Rings, rings(true)),
            Series::new("better", GOOD, Shape::Rings, rings(false)),
        ],
        ..Chart::default()
    }
}

pub fn tuning(tuning: &Tuning) -> Vec<Chart> {
    let (scores, front) = (tuning.speeds(), tuning.front());
    let marks = |is_shown: &dyn Fn(&Score) -> bool| -> Vec<Mark> {
        let mark = |(trial, score, [user, all]): &(&Trial, &Score, [f64; 2])| {
            let load = words::offered(&score.load.pattern);
            Mark::with_tip(
                *user,
                *all,
                format!(
                    "{} at {load}\n{} tok/s per user, and a throughput of {}",
                    trial.name(),
                    brief(*user),
                    brief(*all)
                ),
            )
        };
        scores.iter().filter(|(_, score, _)| is_shown(score)).map(mark).collect()
    };
    let winner = tuning.winner();
    let labels = scores.iter().map(|(trial, _, [user, all])| Mark::with_tip(*user, *all, trial.name()));
    let front = Chart {
        title: "Throughput against tokens a second per user".into(),
        caption: "Each dot is a setting at a load. None is faster in both ways than one on the front.".into(),
        x: Axis::new("tok/s per user", Scale::FromZero),
        y: Axis::new("throughput, tok/s", Scale::FromZero),
        series: vec![
            Series::new(
                "the front",
                NEUTRAL,
                Shape::Line,
                marks(&|score| front.iter().any(|(_, own, _)| std::ptr::eq(*own, score))),
            ),
            Series::new("meets the SLOs", GOOD, Shape::Verdicts, marks(&|score| score.missed.is_none())),
            Series::new("misses them", ALARM, Shape::Verdicts, marks(&|score| score.missed.is_some())),
            Series::new(
                winner.map(|(trial, _)| trial.name()).unwrap_or_default(),
                PALETTE[0],
                Shape::Rings,
                marks(&|score| winner.is_some_and(|(_, best)| std::ptr::eq(best, score))),
            ),
            Series::new("", NEUTRAL, Shape::Labels, labels),
        ],
        ..Chart::default()
    };
    let ranked: Vec<_> = tuning.ranked().into_iter().take(MOST_BARS).collect();
    let by_capacity = tuning.goal == Goal::Capacity;
    let bars = |meets: bool| {
        let own = ranked.iter().enumerate().filter(move |(_, (_, score))| score.missed.is_none() == meets);
        own.flat_map(|(row, (trial, score))| {
            let value = if by_capacity { score.offered() } else { score.goodput_per_s };
            bar(row, value, format!("{}: {}", trial.name(), brief(value)))
        })
    };
    let in_users = by_capacity && ranked.iter().any(|(_, score)| score.load.pattern.concurrency().is_some());
    let ranks = Chart {
        title: if by_capacity { "Capacity" } else { "Goodput" }.into(),
        caption: if by_capacity {
            "The highest load that met the SLOs."
        } else {
            "Requests that met every limit."
        }
        .into(),
        x: Axis::new(if in_users { "users" } else { "req/s" }, Scale::FromZero),
        y: Axis::new("", Scale::Rows(ranked.iter().map(|(trial, _)| trial.name()).collect())),
        series: vec![
            Series::new("meets the SLOs", GOOD, Shape::Bars(0.6), bars(true)),
            Series::new("misses them", ALARM, Shape::Bars(0.6), bars(false)),
        ],
        ..Chart::default()
    };
    vec![ranks, front]
}

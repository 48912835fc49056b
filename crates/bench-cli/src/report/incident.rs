//! What the reports say about an observed run.

use super::document::{Answer, Block, Document, Role, Section};
use super::grid::Grid;
use super::words;
use crate::analysis::findings::Finding;
use crate::data::observed::{Cause, Incident, Mean, Period, Window, spelled};
use crate::data::text::{brief, brief_time, sparkline};

pub fn document(incident: &Incident) -> Document {
    let mut grid =
        Grid::new(&["when"], &["req/s", "prompt", "answer", "hits", "failed", "TTFT", "TTFT p90", "TPOT"]);
    let periods = [("calm", Some(&incident.calm)), ("slow", incident.slow.as_ref())];
    for (name, period) in periods.into_iter().filter_map(|(name, period)| Some((name, period?))) {
        let p90 = period.ttft_p90_ms.map(|ends| match ends.map(|ms| ms.map(brief_time)) {
            [Some(low), Some(high)] if low != high => {
                format!("{low}..{high}").replacen(" ms..", "..", usize::from(high.ends_with("ms")))
            }
            [low, None] => format!("over {}", low.unwrap_or_default()),
            [_, high] => high.unwrap_or_default(),
        });
        let time = |own: Option<Mean>| own.map(|own| brief_time(own.mean));
        let tokens = |own: Option<f64>| own.map(|tokens| format!("{tokens:.0}"));
        let cells = [
            Some(name.into()),
            Some(brief(period.sent_per_s)),
            tokens(period.input_tokens),
            tokens(period.output_tokens),
            period.cache_hit_rate.map(|rate| format!("{:.0}%", 100.0 * rate)),
            (period.failed > 0).then(|| period.failed.to_string()),
            time(period.ttft_ms),
            p90,
            time(period.tpot_ms),
        ];
        grid.row(cells.map(|cell| cell.unwrap_or("-".into())));
    }
    let finding = |cause: &Cause| Finding {
        code: cause.code.name(),
        ..Finding::new(cause.message.clone(), &cause.advice, cause.evidence.clone(), &[])
    };
    let facts = [
        words::facts_of("Observed in", incident.sources.clone()),
        words::facts_of("Model", incident.model.clone()),
    ];
    Document {
        title: "llmbench explain".into(),
        answer: Answer { headline: incident.answer.clone(), facts: facts.concat(), ..Answer::default() },
        findings: incident.findings.iter().map(finding).collect(),
        sections: vec![
            Section::new("Means", [Block::Table(grid)]),
            Section::new("Notes", incident.notes.iter().cloned().map(Block::Item)).with_role(Role::Notes),
        ],
    }
}

/// The windows that the model was learnt from and played on.
pub fn near_the_stretch(incident: &Incident) -> &[Window] {
    let (windows, slow) = (&incident.steps[0].windows, incident.slow.as_ref());
    let Some(slow) = slow else { return windows };
    let (from, to) = (slow.from_s.min(incident.calm.from_s), slow.to_s.max(incident.calm.to_s));
    let place = |second: f64| windows.partition_point(|window| window.figures.from_s < second);
    windows.get(place(from)..place(to)).unwrap_or(windows)
}

/// Each column is the worst of its windows.
pub fn chart(incident: &Incident) -> String {
    const COLUMNS: usize = 60;
    let windows = near_the_stretch(incident);
    let Some((first, last)) = windows.first().zip(windows.last()) else { return String::new() };
    let (each, repeat) = (windows.len().div_ceil(COLUMNS), (COLUMNS / windows.len()).max(1));
    let columns = || windows.chunks(each).flat_map(|own| std::iter::repeat_n(own, repeat));
    let row = |name: &str, of: fn(&Period) -> Option<f64>, unit: fn(f64) -> String| {
        let values: Vec<_> =
            columns().map(|own| own.iter().filter_map(|own| of(&own.figures)).reduce(f64::max)).collect();
        let most = values.iter().flatten().fold(f64::MIN_POSITIVE, |most, own| most.max(*own));
        format!("{name:<6}{} up to {}\n", sparkline(&values, 0.0, most), unit(most))
    };
    let marks: String =
        columns().map(|own| if own.iter().any(|own| own.is_slow) { '^' } else { ' ' }).collect();
    let [from, to] = [incident.interval_of(&first.figures).start, incident.interval_of(&last.figures).end]
        .map(|at| spelled(at, "%b %-d %T"));
    [
        row("TTFT", |own| Some(own.ttft_ms?.mean), brief_time),
        row("TPOT", |own| Some(own.tpot_ms?.mean), brief_time),
        row("req/s", |own| Some(own.sent_per_s), brief),
        if incident.slow.is_some() { format!("slow  {}\n", marks.trim_end()) } else { String::new() },
        format!("UTC   {from}{to:>0$}\n", marks.len().saturating_sub(from.len()).max(to.len() + 1)),
    ]
    .concat()
}

//! Arithmetic on short series of numbers.

use std::borrow::Borrow;

use crate::data::metric::Statistic;

use crate::data::units::Micros;

/// The most spans that are open at any one instant.
pub fn peak_overlap(spans: impl IntoIterator<Item = (Micros, Micros)>) -> u64 {
    // An end sorts before a start at the same instant.
    let mut edges: Vec<(Micros, i64)> =
        spans.into_iter().flat_map(|(start, end)| [(start, 1), (end, -1)]).collect();
    edges.sort_unstable();
    let open = edges.iter().scan(0, |open, (_, change)| {
        *open += change;
        Some(*open)
    });
    open.max().unwrap_or(0).max(0) as u64
}

pub fn mean(values: impl IntoIterator<Item = impl Borrow<f64>>) -> Option<f64> {
    let (sum, count) =
        values.into_iter().fold((0.0, 0_u64), |(sum, count), one| (sum + one.borrow(), count + 1));
    (count > 0).then(|| sum / count as f64)
}

/// The standard deviation of a sample; zero for fewer than two values.
pub fn deviation(values: &[f64]) -> f64 {
    if values.len() < 2 { 0.0 } else { statrs::statistics::Statistics::std_dev(values) }
}

/// Which of `count` sorted values stands at `quantile`, counted from 1.
pub fn nearest_rank(quantile: f64, count: u64) -> Option<u64> {
    // Keeps a product such as 0.55 × 100 from rounding up a rank.
    const ROUNDING: f64 = 1e-9;
    (count > 0).then(|| ((quantile * count as f64 - ROUNDING).ceil() as u64).clamp(1, count))
}

/// For the short series that rules compare. A step's percentiles come from its histograms.
pub fn quantile(values: impl IntoIterator<Item = impl Borrow<f64>>, quantile: f64) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().map(|value| *value.borrow()).collect();
    let rank = nearest_rank(quantile, values.len() as u64)?;
    Some(*values.select_nth_unstable_by(rank as usize - 1, f64::total_cmp).1)
}

pub fn median(values: impl IntoIterator<Item = impl Borrow<f64>>) -> Option<f64> {
    quantile(values, 0.5)
}

pub fn statistic_of(values: impl IntoIterator<Item = f64>, statistic: Statistic) -> Option<f64> {
    match statistic {
        Statistic::Mean => mean(values),
        Statistic::Percentile(percent) => quantile(values, percent / 100.0),
        Statistic::Max => quantile(values, 1.0),
    }
}

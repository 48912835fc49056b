//! The course of one figure, as a small chart and a word.

use std::collections::VecDeque;

use crate::data::text::sparkline;

const POINTS: usize = 24;
/// One window back, so that the two values share no samples.
const COMPARED_WITH: usize = 10;
/// A figure of ten seconds moves by less than this factor by chance.
const NOTABLE: f64 = 1.3;

/// A value a second.
#[derive(Default)]
pub struct Trend(VecDeque<Option<f64>>);

impl Trend {
    pub fn push(&mut self, value: Option<f64>) {
        self.0.drain(..self.0.len().saturating_sub(POINTS - 1));
        self.0.push_back(value);
    }

    /// From zero to the highest value, and always of one width.
    pub fn chart(&self) -> String {
        let highest = self.0.iter().flatten().copied().fold(f64::MIN_POSITIVE, f64::max);
        format!("{:POINTS$}", sparkline(&self.0, 0.0, highest))
    }

    /// Empty unless the figure has moved.
    pub fn word(&self) -> &'static str {
        let back = |points: usize| self.0.iter().rev().nth(points).copied().flatten();
        match back(0).zip(back(COMPARED_WITH)) {
            Some((now, before)) if now > before * NOTABLE => "rising",
            Some((now, before)) if now * NOTABLE < before => "falling",
            _ => "",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(values: impl IntoIterator<Item = f64>) -> Trend {
        let mut trend = Trend::default();
        values.into_iter().for_each(|value| trend.push(Some(value)));
        trend
    }

    #[test]
    fn only_a_clear_move_gets_a_word() {
        assert_eq!(of((1..=12).map(f64::from)).word(), "rising");
        assert_eq!(of((1..=12).rev().map(f64::from)).word(), "falling");
        assert_eq!(of((100..=120).map(f64::from)).word(), "");
        assert_eq!(of([0.0, 7.0, 14.0]).chart().trim_end(), "▁▅█");
        assert_eq!(of((0..99).map(f64::from)).chart().chars().count(), POINTS);
    }
}

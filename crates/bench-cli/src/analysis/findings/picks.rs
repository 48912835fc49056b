//! Picks from the short lists of steps and times that rules work on.

use std::borrow::Borrow;

pub trait Picks<T: Copy>: AsRef<[T]> {
    fn those(&self, holds: impl Fn(T) -> bool) -> Vec<T> {
        self.each(|one| holds(one).then_some(one))
    }

    /// What `of` gives, for those that have it.
    fn each<U>(&self, of: impl FnMut(T) -> Option<U>) -> Vec<U> {
        self.as_ref().iter().copied().filter_map(of).collect()
    }
}

impl<T: Copy> Picks<T> for [T] {}

/// Of several, the last.
pub fn highest<T>(all: impl IntoIterator<Item = T>, by: impl Fn(&T) -> f64) -> Option<T> {
    all.into_iter().max_by(|a, b| by(a).total_cmp(&by(b)))
}

/// Of several, the first.
pub fn lowest<T>(all: impl IntoIterator<Item = T>, by: impl Fn(&T) -> f64) -> Option<T> {
    all.into_iter().min_by(|a, b| by(a).total_cmp(&by(b)))
}

pub fn least(values: impl IntoIterator<Item = impl Borrow<f64>>) -> Option<f64> {
    values.into_iter().map(|value| *value.borrow()).reduce(f64::min)
}

pub fn most(values: impl IntoIterator<Item = impl Borrow<f64>>) -> Option<f64> {
    values.into_iter().map(|value| *value.borrow()).reduce(f64::max)
}

/// The part of `all` that `holds`; 0 if there are none.
pub fn share_of<T>(all: impl IntoIterator<Item = T>, holds: impl Fn(T) -> bool) -> f64 {
    crate::analysis::stats::mean(all.into_iter().map(|one| f64::from(holds(one)))).unwrap_or(0.0)
}

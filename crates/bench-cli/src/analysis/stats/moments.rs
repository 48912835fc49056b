//! The count, mean, spread and extremes of numbers that are not kept.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Moments {
    pub count: u64,
    sum: f64,
    squares: f64,
    min: f64,
    max: f64,
}

impl Moments {
    pub fn add(&mut self, value: f64) {
        self.add_times(value, 1);
    }

    pub fn add_times(&mut self, value: f64, count: u64) {
        let sum = value * count as f64;
        self.merge(&Self { count, sum, squares: value * sum, min: value, max: value });
    }

    pub fn merge(&mut self, other: &Self) {
        *self = match (self.count, other.count) {
            (_, 0) => return,
            (0, _) => *other,
            _ => Self {
                count: self.count + other.count,
                sum: self.sum + other.sum,
                squares: self.squares + other.squares,
                min: self.min.min(other.min),
                max: self.max.max(other.max),
            },
        }
    }

    /// `None` without values: a missing figure is never zero.
    fn known(&self, value: f64) -> Option<f64> {
        (self.count > 0).then_some(value)
    }

    /// The sum of whole numbers.
    pub fn total(&self) -> Option<u64> {
        self.known(self.sum).map(|sum| sum as u64)
    }

    pub fn mean(&self) -> Option<f64> {
        self.known(self.sum / self.count as f64)
    }

    pub fn variance(&self) -> Option<f64> {
        Some((self.squares / self.count as f64 - self.mean()?.powi(2)).max(0.0))
    }

    pub fn min(&self) -> Option<f64> {
        self.known(self.min)
    }

    pub fn max(&self) -> Option<f64> {
        self.known(self.max)
    }

    /// Adds a whole number, if it is known.
    pub fn add_known(&mut self, value: Option<impl Into<u64>>) {
        if let Some(value) = value {
            self.add(value.into() as f64);
        }
    }
}

impl<'a> std::iter::Sum<&'a Self> for Moments {
    fn sum<I: Iterator<Item = &'a Self>>(parts: I) -> Self {
        let mut all = Self::default();
        parts.for_each(|part| all.merge(part));
        all
    }
}

//! Chooses the next load to try from the verdicts so far. No I/O.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadKind {
    Concurrency,
    Rate,
}

/// The boundary is close enough when the loads on its two sides differ by this much, or by one user.
const RESOLUTION: f64 = 1.06;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attempt {
    pub load: f64,
    /// A step long enough to judge by, where the others are short probes.
    pub confirming: bool,
}

pub struct Bracket {
    axis: LoadKind,
    start: f64,
    lowest: f64,
    highest: f64,
    /// The latest verdict at each load.
    tried: Vec<(Attempt, bool)>,
}

impl Bracket {
    pub fn new(axis: LoadKind, start: f64, highest: f64, lowest: f64) -> Self {
        let mut bracket = Self { axis, start, lowest, highest, tried: Vec::new() };
        (bracket.start, bracket.lowest) =
            (bracket.rounded(start.min(highest)), bracket.rounded(lowest.min(highest)));
        bracket
    }

    /// Counts only until a load has been tried.
    pub fn start_at(&mut self, load: f64) {
        self.start = self.rounded(load.min(self.highest));
    }

    pub fn record(&mut self, attempt: Attempt, passed: bool) {
        self.tried.retain(|(earlier, _)| earlier.load != attempt.load);
        self.tried.push((attempt, passed));
    }

    /// Tries no load above `load`.
    pub fn cap(&mut self, load: f64) {
        self.highest = load;
    }

    pub fn lowest_failing(&self) -> Option<Attempt> {
        self.tried
            .iter()
            .filter(|(_, passed)| !passed)
            .map(|(attempt, _)| *attempt)
            .min_by(|a, b| a.load.total_cmp(&b.load))
    }

    /// A pass above a failure was luck.
    pub fn highest_passing(&self) -> Option<Attempt> {
        let ceiling = self.lowest_failing().map_or(f64::INFINITY, |attempt| attempt.load);
        self.tried
            .iter()
            .map(|(attempt, _)| *attempt)
            .filter(|attempt| attempt.load < ceiling)
            .max_by(|a, b| a.load.total_cmp(&b.load))
    }

    /// `None` once both sides of the boundary are confirmed.
    pub fn next(&self) -> Option<Attempt> {
        let (low, high) = (self.highest_passing(), self.lowest_failing());
        let wanted = match (low.map(|attempt| attempt.load), high.map(|attempt| attempt.load)) {
            (None, None) => Some(self.start),
            (Some(low), None) => (low < self.highest).then(|| self.rounded(low * 2.0).min(self.highest)),
            (None, Some(high)) => (high > self.lowest).then(|| self.rounded(high / 2.0).max(self.lowest)),
            (Some(low), Some(high)) => Some(self.rounded((low * high).sqrt()))
                .filter(|mid| high > low * RESOLUTION && low < *mid && *mid < high),
        };
        let unconfirmed = [low, high].into_iter().flatten().find(|attempt| !attempt.confirming);
        wanted
            .map(|load| Attempt { load, confirming: false })
            .or(unconfirmed.map(|attempt| Attempt { confirming: true, ..attempt }))
    }

    /// Whole users, or a rate of three figures.
    fn rounded(&self, load: f64) -> f64 {
        match self.axis {
            LoadKind::Concurrency => load.round().max(1.0),
            LoadKind::Rate => format!("{load:.2e}").parse().unwrap_or(load),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn search(mut bracket: Bracket, passes: impl Fn(Attempt) -> bool) -> (Option<f64>, Vec<Attempt>) {
        let mut trials = Vec::new();
        while let Some(attempt) = bracket.next() {
            bracket.record(attempt, passes(attempt));
            trials.push(attempt);
            assert!(trials.len() < 60);
        }
        (bracket.highest_passing().map(|attempt| attempt.load), trials)
    }

    #[test]
    fn every_small_capacity_is_found_exactly_and_confirmed_from_both_sides() {
        for capacity in (1..=16).map(f64::from) {
            let (found, trials) = search(Bracket::new(LoadKind::Concurrency, 1.0, 4096.0, 1.0), |attempt| {
                attempt.load <= capacity
            });
            let confirmed: Vec<f64> =
                trials.iter().filter(|attempt| attempt.confirming).map(|attempt| attempt.load).collect();
            assert_eq!((found, confirmed), (Some(capacity), vec![capacity, capacity + 1.0]));
            assert!(trials.iter().all(|attempt| attempt.load <= 2.0 * capacity));
        }
    }

    #[test]
    fn a_confirmation_overrules_a_probe_either_way() {
        for probed in [5.0, 11.0] {
            let passes = |attempt: Attempt| attempt.load <= if attempt.confirming { 8.0 } else { probed };
            assert_eq!(search(Bracket::new(LoadKind::Concurrency, 1.0, 4096.0, 1.0), passes).0, Some(8.0));
        }
    }

    #[test]
    fn a_rate_is_found_from_above_or_below() {
        for start in [1.0, 100.0] {
            let found =
                search(Bracket::new(LoadKind::Rate, start, 1e4, start / 8.0), |attempt| attempt.load <= 37.0)
                    .0
                    .unwrap();
            assert!((37.0 / RESOLUTION..=37.0).contains(&found), "{found}");
        }
    }

    #[test]
    fn a_search_ends_at_its_limits() {
        assert_eq!(search(Bracket::new(LoadKind::Concurrency, 1.0, 100.0, 1.0), |_| true).0, Some(100.0));
        assert_eq!(search(Bracket::new(LoadKind::Rate, 4.0, 100.0, 0.5), |_| false).0, None);
    }
}

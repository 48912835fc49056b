//! Chooses how to search.

use super::bracket::{Bracket, LoadKind};
use super::steps::Search;
use crate::app::session::Session;
use crate::data::exit::Result;
use crate::data::header::Capacity;

impl Search {
    pub async fn run(&self, session: &mut Session) -> Result<Capacity> {
        let start = match (self.start, self.axis) {
            (Some(start), _) => start,
            (None, LoadKind::Concurrency) => 1.0,
            (None, LoadKind::Rate) => self.first_rate(session),
        };
        let mut bracket = Bracket::new(self.axis, start, self.highest, self.lowest(start));
        let by_model = match self.axis {
            _ if self.has_long_sessions() => self.by_sessions(session, &mut bracket).await?,
            LoadKind::Rate => self.by_model(session, &mut bracket, start).await?,
            LoadKind::Concurrency => None,
        };
        if let Some(capacity) = by_model {
            return Ok(capacity);
        }
        self.by_bracket(session, bracket).await
    }

    /// Below this load, requests hardly ever meet.
    fn lowest(&self, start: f64) -> f64 {
        const LEAST_SHARE: f64 = 0.125;
        if self.axis == LoadKind::Concurrency { 1.0 } else { start.min(self.one_at_a_time()) * LEAST_SHARE }
    }
}

//! A gateway's log, as no more than the times, lengths and groups of its requests.

use super::{Interval, Moment};

/// What requests are told apart by. Of groups that explain an incident equally, the first here is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grouping {
    Team,
    Key,
    User,
    Model,
    Worker,
}

impl Grouping {
    pub const ALL: [Self; 5] = [Self::Team, Self::Key, Self::User, Self::Model, Self::Worker];

    pub fn name(self) -> &'static str {
        ["team", "key", "user", "model", "worker"][self as usize]
    }
}

/// What many requests have in common.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Labels {
    /// For each grouping, the group's place among the log's names.
    pub groups: [Option<u16>; Grouping::ALL.len()],
    pub has_failed: bool,
    pub has_first_token: bool,
}

/// Packed, since millions are held at once.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, packed(4))]
pub struct Logged {
    pub start: Moment,
    pub ttft_ms: f32,
    pub e2e_ms: f32,
    pub input_tokens: u32,
    pub cached_tokens: u32,
    pub output_tokens: u32,
    /// Its place among the log's.
    pub labels: u32,
    /// Two records of one call have the same.
    pub id: Option<std::num::NonZeroU32>,
}

#[derive(Default)]
pub struct Log {
    /// By their starts.
    pub requests: Vec<Logged>,
    pub labels: Vec<Labels>,
    /// Whether any request has cached tokens.
    pub counts_hits: bool,
    /// For each grouping, its groups as they may be shown.
    pub names: [Vec<String>; Grouping::ALL.len()],
}

impl Logged {
    pub fn first_token(&self) -> Moment {
        self.start + (f64::from(self.ttft_ms) * 1e3) as Moment
    }

    pub fn end(&self) -> Moment {
        self.start + (f64::from(self.e2e_ms) * 1e3) as Moment
    }
}

impl Log {
    pub fn started_in(&self, interval: &Interval) -> &[Logged] {
        let place = |at: Moment| self.requests.partition_point(|request| request.start < at);
        self.requests.get(place(interval.start)..place(interval.end)).unwrap_or_default()
    }

    pub fn labels_of(&self, request: &Logged) -> &Labels {
        &self.labels[request.labels as usize]
    }

    pub fn group_of(&self, request: &Logged, grouping: Grouping) -> Option<u16> {
        self.labels_of(request).groups[grouping as usize]
    }

    pub fn name(&self, grouping: Grouping, group: u16) -> &str {
        &self.names[grouping as usize][usize::from(group)]
    }

    pub fn keep_models(&mut self, models: &[Option<u16>]) {
        let model = |request: &Logged| self.labels[request.labels as usize].groups[Grouping::Model as usize];
        self.requests.retain(|request| models.contains(&model(request)));
    }
}

//! Measured requests with what the model has to know of each: its workers, and its place among the prefixes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::{Deref, Range};

use foldhash::HashMap;

use super::cache::Segment;
use super::observed::Observed;
use crate::analysis::stats::median;
use crate::data::costs::Extras;
use crate::data::deployment::MOST_WORKERS;
use crate::data::record::{Outcome, Record};
use crate::data::timeline::ServerSample;
use crate::data::units::Micros;

/// Stands for every prefix whose first request is not known.
const UNKNOWN_PREFIX: u64 = 1 << 32;
/// Where no reply says, a handover is taken to last so many steps: the rest of the one under way, and its own.
const HANDOVER_STEPS: f64 = 1.5;

#[derive(Clone, Debug)]
pub struct Request<'a> {
    pub record: Cow<'a, Record>,
    pub worker: usize,
    pub prefill_worker: usize,
    /// Its last strand is its session's own.
    pub path: Vec<Segment>,
    /// The requests that left its prefix in a cache are among these.
    pub is_traced: bool,
    /// The cached tokens that the server counted.
    pub counted_hit: Option<f64>,
    /// Those that a cache should have had, and the part of them that was in its slower tier.
    pub expected_hit: f64,
    pub loaded: f64,
}

impl Deref for Request<'_> {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.record
    }
}

impl Request<'_> {
    pub fn prompt_tokens(&self) -> f64 {
        prompt_tokens(self)
    }

    /// `reuse` is the part of a prefix that is reused, where the server does not count it.
    pub fn hit(&self, reuse: f64) -> f64 {
        self.counted_hit.unwrap_or(self.expected_hit * reuse).min(self.prompt_tokens() - 1.0).max(0.0)
    }

    pub fn shares_a_prefix(&self) -> bool {
        f64::from(self.shared_tokens) > self.prompt_tokens() / 10.0
    }
}

pub fn prompt_tokens(record: &Record) -> f64 {
    record.input_tokens.or(record.asked_input_tokens).unwrap_or(0).into()
}

#[derive(Clone)]
pub struct Stretch<'a> {
    pub requests: Vec<Request<'a>>,
    pub whole: Range<Micros>,
    pub is_closed_loop: bool,
    pub extras: Extras,
    pub server_samples: &'a [ServerSample],
}

/// Numbers the workers that the replies name.
pub struct Names(BTreeMap<String, usize>);

impl Names {
    pub fn of(observed: &[Observed], name: fn(&Record) -> Option<String>) -> Self {
        let answered =
            observed.iter().flat_map(|stretch| stretch.records).filter(|record| record.ttft().is_some());
        let mut names: BTreeMap<String, usize> = answered.filter_map(name).map(|name| (name, 0)).collect();
        names.values_mut().zip(0..).for_each(|(own, number)| *own = number);
        // A name for each request is no worker's.
        Self(if names.len() > MOST_WORKERS { BTreeMap::new() } else { names })
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// A request that names none is given one of `workers`, in turn.
    fn number(&self, name: Option<String>, place: usize, workers: usize) -> usize {
        name.and_then(|name| self.0.get(&name).copied()).unwrap_or(place % workers.max(1))
    }
}

pub fn prefilled_by(record: &Record) -> Option<String> {
    Some(format!("{} {}", record.replica.as_deref().unwrap_or_default(), record.prefill_worker.as_ref()?))
}

impl<'a> Stretch<'a> {
    /// `names` and `layout` are of the workers that decode, and of those that only prefill. Some servers count
    /// only hits, and then `no_count_is_a_miss`.
    pub fn new(
        observed: &Observed<'a>,
        names: &[Names; 2],
        layout: [usize; 2],
        no_count_is_a_miss: bool,
    ) -> Self {
        let mut sessions = HashMap::<u64, Vec<Segment>>::default();
        let template = template_tokens(observed.records);
        let mut request = |(place, record): (usize, &'a Record)| {
            let length = (prompt_tokens(record) as u32).max(1);
            let counted = record.cached_tokens.or((no_count_is_a_miss && record.is_ok()).then_some(0));
            let earlier = sessions.get(&record.index).filter(|_| record.turn > 0).cloned();
            let is_traced = earlier.is_some() || record.prefix_group.is_some() || record.shared_tokens == 0;
            let mut path = earlier.unwrap_or_else(|| opening_path(record, counted, template, place));
            sessions.entry(record.index).or_insert_with(|| path.clone());
            path[0].tokens = path[0].tokens.min(length);
            path[1].tokens = length - path[0].tokens;
            Request {
                record: Cow::Borrowed(record),
                worker: names[0].number(record.served_by(), place, layout[0]),
                prefill_worker: names[1].number(prefilled_by(record), place, layout[1]),
                path,
                is_traced,
                counted_hit: counted.map(f64::from),
                expected_hit: record.shared_tokens.into(),
                loaded: 0.0,
            }
        };
        Self {
            requests: observed.records.iter().enumerate().map(&mut request).collect(),
            whole: observed.whole.clone(),
            is_closed_loop: observed.is_closed_loop,
            extras: observed.extras,
            server_samples: observed.server_samples,
        }
    }

    /// Only so many of its requests.
    pub fn first(&self, requests: usize) -> Self {
        let to =
            self.requests.get(requests).map_or(self.whole.end, |next| next.planned_us.min(self.whole.end));
        Self {
            requests: self.requests.iter().take(requests).cloned().collect(),
            whole: self.whole.start..to,
            ..*self
        }
    }

    /// The requests of each worker that had any.
    pub fn by_worker(&self) -> impl Iterator<Item = Vec<&Request<'a>>> {
        let mut workers = BTreeMap::<usize, Vec<&Request>>::new();
        self.requests.iter().for_each(|request| workers.entry(request.worker).or_default().push(request));
        workers.into_values()
    }

    /// The requests as the pool that prefills saw them, and as the one that decodes did.
    pub fn split(&self) -> [Self; 2] {
        let told = median(self.requests.iter().filter_map(|request| Some(request.handover_us? as f64)));
        let step =
            median(self.requests.iter().flat_map(|request| request.gaps().take(8)).map(|gap| gap as f64));
        let usual = told.unwrap_or(HANDOVER_STEPS * step.unwrap_or(0.0)) as Micros;
        let handed_over = |request: &Request| {
            let first = request.chunks_us.first()?;
            Some(first.saturating_sub(request.handover_us.unwrap_or(usual)).max(request.start_us))
        };
        let prefilled = |request: &Request<'a>| {
            let mut record =
                Record { chunks_us: Vec::new(), chunk_tokens: Vec::new(), ..(*request.record).clone() };
            if let Some(at) = handed_over(request) {
                (record.chunks_us, record.end_us, record.outcome) = (vec![at], at, Outcome::Ok);
                (record.output_tokens, record.asked_output_tokens, record.first_byte_us) = (Some(1), 1, None);
            }
            // The replies' counts are a router's guesses, or those of the other pool.
            Request {
                record: Cow::Owned(record),
                worker: request.prefill_worker,
                counted_hit: None,
                ..request.clone()
            }
        };
        let decoded = |request: &Request<'a>| {
            let at = handed_over(request)?;
            let record = Record {
                planned_us: at,
                start_us: at,
                queued_us: 0,
                first_byte_us: None,
                ..(*request.record).clone()
            };
            let counted_hit = Some(request.prompt_tokens());
            Some(Request { record: Cow::Owned(record), counted_hit, ..request.clone() })
        };
        // A stream that is cut off loses its last chunk, which tells its handover.
        let untold = self.requests.iter().filter(|request| told.is_some() && request.handover_us.is_none());
        let known_until = untold.filter_map(handed_over).min().unwrap_or(Micros::MAX).min(self.whole.end);
        let mut decoding: Vec<Request> = self.requests.iter().filter_map(decoded).collect();
        decoding.sort_by_key(|request| request.start_us);
        let pool = |requests, to| Self {
            requests,
            whole: self.whole.start..to,
            is_closed_loop: false,
            extras: self.extras,
            server_samples: &[],
        };
        [pool(self.requests.iter().map(prefilled).collect(), known_until), pool(decoding, self.whole.end)]
    }
}

/// What the hits show of the chat template that stands before a shared prefix.
fn template_tokens(records: &[Record]) -> u32 {
    let openings = records.iter().filter(|record| record.turn == 0 && record.prefix_group.is_some());
    let beyond = |record: &Record| {
        Some(f64::from(record.cached_tokens.filter(|hit| *hit > 0)?.saturating_sub(record.shared_tokens)))
    };
    median(openings.filter_map(beyond)).unwrap_or(0.0) as u32
}

/// A prefix that other sessions have too, and the session's own strand, whose length is left open.
fn opening_path(record: &Record, counted: Option<u32>, template: u32, place: usize) -> Vec<Segment> {
    let (strand, tokens) = match record.prefix_group {
        Some(group) => (group.into(), record.shared_tokens.saturating_add(template)),
        None if record.turn > 0 => (UNKNOWN_PREFIX, 0),
        None => (UNKNOWN_PREFIX, counted.unwrap_or(u32::MAX).min(record.shared_tokens)),
    };
    vec![Segment { strand, tokens }, Segment { strand: UNKNOWN_PREFIX + 1 + place as u64, tokens: 0 }]
}

/// A moment in a request's life.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    Sent,
    FirstToken,
    End,
}

impl Stretch<'_> {
    /// Those of the requests that got a token, in order, each with its request's place.
    pub fn moments(&self) -> Vec<(Moment, usize)> {
        let of_request = |(place, request): (usize, &Request)| {
            let first = (*request.chunks_us.first()?).max(request.start_us);
            let times = [
                (request.start_us, Moment::Sent),
                (first, Moment::FirstToken),
                (request.end_us.max(first), Moment::End),
            ];
            Some(times.map(|(at, moment)| (at, moment, place)))
        };
        let mut all: Vec<_> = self.requests.iter().enumerate().filter_map(of_request).flatten().collect();
        all.sort_unstable();
        all.into_iter().map(|(_, moment, place)| (moment, place)).collect()
    }
}

impl<'a> Stretch<'a> {
    /// A whole deployment, taken for one worker.
    pub fn as_one_worker(records: &'a [Record]) -> Self {
        let observed = Observed { records, whole: 0..Micros::MAX, ..Observed::default() };
        Self::new(&observed, &[(); 2].map(|()| Names(BTreeMap::new())), [1, 0], false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_lucky_hit_does_not_lengthen_a_prefix() {
        let prefix = |hits: [u32; 5]| {
            let records = hits.map(|hit| Record {
                input_tokens: Some(2000),
                prefix_group: Some(0),
                shared_tokens: 359,
                cached_tokens: Some(hit),
                ..Record::streamed_at(0, [20])
            });
            Stretch::as_one_worker(&records).requests[0].path[0].tokens
        };
        assert_eq!([prefix([0, 0, 383, 383, 383]), prefix([0, 320, 320, 320, 384])], [383, 359]);
    }
}

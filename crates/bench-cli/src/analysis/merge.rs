//! Joins the records of shards on one clock. No I/O, and no figure: those are computed from the result.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde_json::{Value, json};

use crate::analysis::difference::differences;
use crate::data::event::{Entry, Event, comes_first};
use crate::data::exit::{Failure, Result};
use crate::data::header::Header;
use crate::data::plan::Plan;
use crate::data::shard::{Shards, named};

/// A shard's run, or an earlier merge.
pub struct Part {
    pub name: String,
    pub header: Header,
    /// Whether each of its shards ran every step to an end. An earlier merge that lacks some shards may well be.
    is_complete: bool,
    /// The requests that it sent and has no record of.
    missing: u64,
}

/// How the events of the parts become those of one run.
pub struct Merge {
    pub header: Header,
    /// What the user should be warned of.
    pub warnings: Vec<String>,
    /// Each with its place among the parts as they were given.
    parts: Vec<(usize, Part)>,
    has_replicas: bool,
}

impl Part {
    pub fn new(
        name: String,
        header: Header,
        events: impl IntoIterator<Item = Result<Entry>>,
    ) -> Result<Self> {
        let (mut finished, mut missing) = (0, 0_u64);
        for entry in events {
            match entry?.event {
                Event::End(end) if !end.interrupted => finished += 1,
                Event::Missing { requests, .. } => missing = missing.saturating_add(requests),
                _ => {}
            }
        }
        let is_complete = missing == 0 && finished == header.plan.senders() * header.plan.steps.len();
        Ok(Self { name, header, is_complete, missing })
    }

    fn plan(&self) -> &Plan {
        &self.header.plan
    }

    fn shards(&self) -> Result<&Shards> {
        self.plan().shards.as_ref().ok_or_else(|| {
            Failure::usage(format!(
                "{} is a whole run, not a shard; measure each part with --shard I/N",
                self.name
            ))
        })
    }
}

impl Merge {
    pub fn new(parts: Vec<Part>, allow_missing: bool) -> Result<Self> {
        let shards = check_shard_set(&parts)?;
        let mut parts: Vec<(usize, Part)> = parts.into_iter().enumerate().collect();
        parts.sort_by_key(|(_, part)| part.plan().shards.as_ref().map(|shards| shards.indices.clone()));
        let Some((_, first)) = parts.first() else {
            return Err(Failure::usage("name the shards' run folders"));
        };
        parts.iter().try_for_each(|(_, part)| check_match(first, part))?;
        if shards.is_partial() && !allow_missing {
            return Err(Failure::usage(format!(
                "missing: {} of {}. Add what is missing, or pass --allow-missing to merge the rest as an incomplete run",
                named(&shards.missing()),
                shards.count
            )));
        }

        if let Some((_, part)) = parts.iter().find(|(_, part)| part.missing > 0 && !allow_missing) {
            return Err(Failure::usage(format!(
                "{} lacks the records of {} requests that it sent. Copy it again, or pass --allow-missing to merge the rest as an incomplete run",
                part.name, part.missing
            )));
        }

        let first = first.header.clone();
        let incomplete = parts.iter().filter(|(_, part)| !part.is_complete);
        let mut warnings: Vec<String> = incomplete
            .map(|(_, part)| format!("{} is incomplete, so the merged run is too", part.name))
            .collect();
        let complete = !shards.is_partial() && warnings.is_empty();
        warnings.extend(parts.iter_mut().filter_map(|(_, part)| correct_clock(&first.plan, part)));
        let origin_unix_us = parts.iter().map(|(_, part)| part.header.origin_unix_us).min().unwrap_or(0);
        let mut header = Header { complete, origin_unix_us, ..first };
        header.plan.shards = Some(shards);
        let has_replicas = list_replicas(&mut header.plan, &parts);
        warnings.extend(has_replicas.then(|| {
            "the shards had different URLs, so those are reported as replicas, without server metrics".into()
        }));
        Ok(Self { header, warnings, parts, has_replicas })
    }

    /// The events of all parts on one clock and in order. `open` gives those of the part at a place.
    pub fn events<Events: Iterator<Item = Result<Entry>>>(
        &self,
        open: impl Fn(usize) -> Result<Events>,
    ) -> Result<impl Iterator<Item = Result<Entry>>> {
        let mut streams = Vec::new();
        for (rank, (place, part)) in self.parts.iter().enumerate() {
            // Every shard read the same metrics, unless each had a server of its own.
            let keeps_metrics = rank == 0 && !self.has_replicas;
            let kept = open(*place)?.filter_ok(move |entry| {
                keeps_metrics || !matches!(entry.event, Event::Server(_) | Event::Gpu(_))
            });
            streams.push(kept.map_ok(move |entry| self.adopt(part, entry)));
        }
        Ok(streams.into_iter().kmerge_by(comes_first))
    }

    fn adopt(&self, part: &Part, mut entry: Entry) -> Entry {
        entry.event.shift(part.header.origin_unix_us - self.header.origin_unix_us);
        if let Event::Request(record) = &mut entry.event
            && self.has_replicas
            && record.replica.is_none()
        {
            let target =
                part.plan().steps.get(entry.step).and_then(|step| part.plan().targets.get(step.target));
            record.replica = target.map(|target| target.url.clone());
        }
        entry
    }
}

/// A machine with a wrong clock starts at the wrong time and records the right one. The server's clock tells.
fn correct_clock(first: &Plan, part: &mut Part) -> Option<String> {
    /// A `Date` is in whole seconds, and some servers renew it only once a second.
    const BEYOND_DOUBT_S: u64 = 3;
    let (reference, own) =
        first.targets.first().zip(part.plan().targets.first()).filter(|(a, b)| a.url == b.url)?;
    let behind_s = own.clock_lead_s?.saturating_sub(reference.clock_lead_s?);
    (behind_s.unsigned_abs() >= BEYOND_DOUBT_S).then_some(())?;
    let origin = &mut part.header.origin_unix_us;
    *origin = origin.saturating_add_signed(behind_s.saturating_mul(1_000_000));
    Some(format!(
        "by the server's clock, that of {} is {} s {} the first shard's; its times are corrected. Keep the machines' clocks in step",
        part.name,
        behind_s.unsigned_abs(),
        if behind_s > 0 { "behind" } else { "ahead of" }
    ))
}

fn check_shard_set(parts: &[Part]) -> Result<Shards> {
    let (mut count, mut holders) = (None, BTreeMap::new());
    for part in parts {
        let (name, shards) = (&part.name, part.shards()?);
        let (first, expected) = *count.get_or_insert((name, shards.count));
        if shards.count != expected {
            return Err(Failure::usage(format!(
                "{name} is {} of {}, and {first} is one of {expected}; merge the shards of one run",
                named(&shards.indices),
                shards.count
            )));
        }
        for index in &shards.indices {
            if let Some(other) = holders.insert(*index, name) {
                return Err(Failure::usage(format!(
                    "shard {index} is repeated: it is in both {other} and {name}; name only one of them"
                )));
            }
        }
    }
    Ok(Shards { count: count.map_or(0, |(_, count)| count), indices: holders.into_keys().collect() })
}

/// All that shards of one run have in common. They may reach a server under different addresses.
fn settings(plan: &Plan) -> Value {
    let step = |(index, step): (usize, &crate::data::plan::StepPlan)| {
        let mut settings = json!(step);
        if let Some(target) = plan.targets.get(step.target) {
            settings["target"] = json!({
                "model": target.model,
                "api": target.api,
                "temperature": target.dialect.temperature,
                "ignore_eos": target.dialect.ignore_eos,
                "extra_body": target.extra_body,
                "timeout": target.timeout,
                "idle_timeout": target.idle_timeout,
            });
        }
        (format!("step {index}"), settings)
    };
    let mut settings: Value = plan.steps.iter().enumerate().map(step).collect();
    (settings["slos"], settings["gate"]) = (json!(plan.slos), json!(plan.gate));
    settings
}

fn check_match(first: &Part, part: &Part) -> Result<()> {
    const MOST_SHOWN: usize = 6;
    let lines: Vec<String> = match [first, part].map(|part| part.plan().steps.len()) {
        [expected, own] if expected != own => vec![format!("it has {own} steps, not {expected}")],
        _ => differences(&settings(first.plan()), &settings(part.plan()))
            .iter()
            .take(MOST_SHOWN)
            .map(|difference| difference.between(&first.name, &part.name))
            .collect(),
    };
    if lines.is_empty() {
        return Ok(());
    }
    Err(Failure::usage(format!(
        "{} ({}) does not match {}:\n  {}\nEvery shard needs the same flags, but for --shard and --out.",
        part.name,
        named(&part.shards()?.indices),
        first.name,
        lines.join("\n  ")
    )))
}

/// Shards that were given different URLs have measured replicas. Tells whether any were.
fn list_replicas(plan: &mut Plan, parts: &[(usize, Part)]) -> bool {
    let mut differ = false;
    for (index, target) in plan.targets.iter_mut().enumerate() {
        let mut urls = target.urls().to_vec();
        for own in parts.iter().filter_map(|(_, part)| part.plan().targets.get(index)) {
            differ |= BTreeSet::from_iter(own.urls()) != BTreeSet::from_iter(target.urls());
            for url in own.urls() {
                urls.extend((!urls.contains(url)).then(|| url.clone()));
            }
        }
        target.replicas = if urls.len() > 1 { urls } else { Vec::new() };
    }
    differ
}

//! Joins the records of shards on one clock. No I/O, and no figure: those are computed from the result.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::analysis::difference::differences;
use crate::data::exit::{Failure, Result};
use crate::data::header::{Header, Recording};
use crate::data::plan::Plan;
use crate::data::shard::{Shards, named};
use crate::data::timeline::{Entry, Event};

/// A shard's folder, or that of an earlier merge.
pub struct Part {
    pub name: String,
    pub recording: Recording,
}

impl Part {
    fn plan(&self) -> &Plan {
        &self.recording.header.plan
    }

    /// Whether each of its shards ran every step to an end. An earlier merge that lacks some shards may well be.
    fn is_complete(&self) -> bool {
        let is_finished = |entry: &&Entry| matches!(&entry.event, Event::End(end) if !end.interrupted);
        self.recording.entries.iter().filter(is_finished).count()
            == self.plan().senders() * self.plan().steps.len()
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

/// Also gives what the user should be warned of.
pub fn merge(mut parts: Vec<Part>, allow_missing: bool) -> Result<(Recording, Vec<String>)> {
    let shards = check_shard_set(&parts)?;
    parts.sort_by_key(|part| part.plan().shards.as_ref().map(|shards| shards.indices.clone()));
    let Some(first) = parts.first() else { return Err(Failure::usage("name the shards' run folders")) };
    parts.iter().try_for_each(|part| check_match(first, part))?;
    if shards.is_partial() && !allow_missing {
        return Err(Failure::usage(format!(
            "missing: {} of {}. Add what is missing, or pass --allow-missing to merge the rest as an incomplete run",
            named(&shards.missing()),
            shards.count
        )));
    }

    let first = first.recording.header.clone();
    let mut notes: Vec<String> = parts
        .iter()
        .filter(|part| !part.is_complete())
        .map(|part| format!("{} is incomplete, so the merged run is too", part.name))
        .collect();
    let complete = !shards.is_partial() && notes.is_empty();
    notes.extend(parts.iter_mut().filter_map(|part| correct_clock(&first.plan, part)));
    let mut header = Header {
        complete,
        origin_unix_us: parts.iter().map(|part| part.recording.header.origin_unix_us).min().unwrap_or(0),
        ..first
    };
    header.plan.shards = Some(shards);
    let has_replicas = list_replicas(&mut header.plan, &parts);
    notes.extend(has_replicas.then(|| {
        "the shards had different URLs, so those are reported as replicas, without server metrics".into()
    }));
    let mut merged = Recording { header, ..Recording::default() };
    for (place, part) in parts.into_iter().enumerate() {
        let Recording { header: own, mut records, mut entries } = part.recording;
        let later_by = own.origin_unix_us - merged.header.origin_unix_us;
        for record in &mut records {
            record.shift(later_by);
            let target = own.plan.steps.get(record.step).and_then(|step| own.plan.targets.get(step.target));
            if has_replicas && record.replica.is_none() {
                record.replica = target.map(|target| target.url.clone());
            }
        }
        // Every shard read the same metrics, unless each had a server of its own.
        entries.retain(|entry| !matches!(entry.event, Event::Server(_)) || (place == 0 && !has_replicas));
        entries.iter_mut().for_each(|entry| entry.event.shift(later_by));
        merged.records.append(&mut records);
        merged.entries.append(&mut entries);
    }
    merged.records.sort_by_key(|record| (record.step, record.end_us));
    merged.entries.sort_by_key(|entry| (entry.step, entry.event.at_us()));
    Ok((merged, notes))
}

/// A machine with a wrong clock starts at the wrong time and records the right one. The server's clock tells.
fn correct_clock(first: &Plan, part: &mut Part) -> Option<String> {
    /// A `Date` is in whole seconds, and some servers renew it only once a second.
    const BEYOND_DOUBT_S: u64 = 3;
    let (reference, own) =
        first.targets.first().zip(part.plan().targets.first()).filter(|(a, b)| a.url == b.url)?;
    let behind_s = own.clock_lead_s?.saturating_sub(reference.clock_lead_s?);
    (behind_s.unsigned_abs() >= BEYOND_DOUBT_S).then_some(())?;
    let origin = &mut part.recording.header.origin_unix_us;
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
fn list_replicas(plan: &mut Plan, parts: &[Part]) -> bool {
    let mut differ = false;
    for (index, target) in plan.targets.iter_mut().enumerate() {
        let mut urls = target.urls().to_vec();
        for own in parts.iter().filter_map(|part| part.plan().targets.get(index)) {
            differ |= BTreeSet::from_iter(own.urls()) != BTreeSet::from_iter(target.urls());
            for url in own.urls() {
                urls.extend((!urls.contains(url)).then(|| url.clone()));
            }
        }
        target.replicas = if urls.len() > 1 { urls } else { Vec::new() };
    }
    differ
}

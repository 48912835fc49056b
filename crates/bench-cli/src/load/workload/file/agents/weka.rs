//! Weka's traces: a session an object, with its sub-agents among its requests.

use serde_json::Value;

use super::timeline::{Frontier, RecordedSession};
use crate::data::units::SECOND;
use crate::load::workload::file::dates::duration;
use crate::load::workload::file::fields::{Field, Fields, plain};
use crate::load::workload::file::names;
use crate::load::workload::file::options::TimeUnit;
use crate::load::workload::file::request::blocks;
use crate::load::workload::file::row::{Input, Output, Row, RowTurn, Sharing, stable_hash};

const USUAL_BLOCK_TOKENS: u32 = 64;
/// The published files have their requests' starts in whole seconds.
const ROUNDING: i64 = SECOND as i64;

pub fn is_trace(item: &Value) -> bool {
    let first = &item["requests"][0];
    item.get("hash_id_scope").is_some()
        || (first.get("t").is_some() && first.get("in").or(first.get("requests")).is_some())
}

/// `number` tells apart the traces of one run, whatever their ids.
pub fn session(mut trace: Fields, number: u64) -> Result<Row, String> {
    let session =
        format!("{} {number}", trace.take_named("id").map(|id| plain(&id.value)).unwrap_or_default());
    let is_global = trace.take_named("hash_id_scope").is_some_and(|scope| scope.value == "global");
    let mut reader = Reader {
        block_tokens: trace.take_tokens(names::BLOCK_SIZE)?.unwrap_or(USUAL_BLOCK_TOKENS).max(1),
        scope: if is_global { 0 } else { stable_hash(&session) },
        timeline: RecordedSession::default(),
    };
    reader.agent(required(&mut trace, "requests")?.list()?, &[], 0)?;
    Ok(Row { session: Some(session), turns: reader.timeline.turns, ..Row::default() })
}

fn required(fields: &mut Fields, name: &str) -> Result<Field, String> {
    fields.take_named(name).ok_or_else(|| format!("it has no `{name}`"))
}

fn micros(field: Option<Field>, unit: TimeUnit) -> Result<Option<i64>, String> {
    field.map(|field| duration(&field, unit).map(u64::cast_signed)).transpose()
}

struct Reader {
    block_tokens: u32,
    /// Added to the ids, which mean other text in another trace.
    scope: u64,
    timeline: RecordedSession,
}

/// A sub-agent that its parent has yet to wait for.
struct Spawned {
    last_request: u32,
    /// The parent's first request from this time on waits for it.
    joins_at: i64,
}

impl Reader {
    /// Adds an agent's requests, whose times count from `origin`. Gives the last, or `parent` if it has none.
    fn agent(&mut self, entries: Vec<Value>, parent: &[u32], origin: i64) -> Result<Vec<u32>, String> {
        let (mut spawned, mut frontier) = (Vec::<Spawned>::new(), Frontier::default());
        let (mut last, mut last_start) = (parent.to_vec(), None);
        let is_rounded = entries.iter().all(|entry| entry["t"].as_f64().is_none_or(|t| t.fract() == 0.0));
        for (entry, number) in entries.into_iter().zip(1_u64..) {
            let mut add = |entry| {
                let Value::Object(entry) = entry else { return Err("it is not an object".to_owned()) };
                let mut entry = Fields::new(entry);
                let t = micros(Some(required(&mut entry, "t")?), TimeUnit::SECONDS)?.unwrap_or(0);
                let at = origin + t;
                if entry.has_named("requests agent_id") {
                    spawned.extend(self.sub_agent(entry, at, &last, last_start.unwrap_or(origin))?);
                    return Ok(());
                }
                let ended = Some(frontier.awaited_at(at, &self.timeline)).filter(|ended| !ended.is_empty());
                let mut after = ended.unwrap_or(parent.to_vec());
                after.extend(
                    spawned.extract_if(.., |agent| agent.joins_at <= at).map(|agent| agent.last_request),
                );
                // The stated pause counts from the request before, and covers the time that sub-agents took too.
                let stated = micros(entry.take_named("think_time"), TimeUnit::SECONDS)?
                    .filter(|_| after == last && last_start.is_some());
                let lasted = micros(entry.take_named("api_time"), TimeUnit::SECONDS)?.unwrap_or(0);
                let request = self.timeline.push(
                    self.request(entry)?,
                    after,
                    (at, at + lasted),
                    stated.map(i64::cast_unsigned),
                );
                // An overlap that rounding can explain is none.
                frontier.add(request, at + lasted - if is_rounded { lasted % ROUNDING } else { 0 });
                (last, last_start) = (vec![request], Some(at));
                Ok(())
            };
            add(entry).map_err(|cause| format!("request {number}: {cause}"))?;
        }
        Ok(last)
    }

    fn sub_agent(
        &mut self,
        mut entry: Fields,
        at: i64,
        parent: &[u32],
        parent_start: i64,
    ) -> Result<Option<Spawned>, String> {
        let requests = entry.take_named("requests").map_or(Ok(Vec::new()), Field::list)?;
        let Some(first) = requests.first() else { return Ok(None) };
        let lasted = micros(entry.take_named("duration_ms"), TimeUnit::MILLISECONDS)?.unwrap_or(0);
        // Newer captures count a sub-agent's times from the trace's start, and older ones from its own.
        let is_absolute =
            first["t"].as_f64().is_some_and(|t| t > 0.0 && t * SECOND as f64 >= (at - ROUNDING) as f64);
        // In the older ones `t` is when it reported back: less its duration, that is the end of the parent's request.
        let began = Some(at - lasted).filter(|began| *began >= parent_start).unwrap_or(at);
        let last = self.agent(requests, parent, if is_absolute { 0 } else { began })?;
        let is_awaited = entry.take_named("status").is_none_or(|status| status.value != "async_launched");
        Ok(last.first().filter(|_| is_awaited && last != parent).map(|last| Spawned {
            last_request: *last,
            joins_at: if is_absolute { self.timeline.end_of(*last) - ROUNDING } else { i64::MIN },
        }))
    }

    /// A request that was broken off has no output, and is still sent.
    fn request(&self, mut entry: Fields) -> Result<RowTurn, String> {
        let tokens = required(&mut entry, "in")?.tokens()?.max(1);
        let output = required(&mut entry, "out")?.tokens()?.max(1);
        let blocks = blocks(&mut entry)?.into_iter().map(|id| id.wrapping_add(self.scope)).collect();
        let sharing = Some(Sharing::BlockTokens(self.block_tokens));
        Ok(RowTurn::new(Input::Length { tokens, blocks, sharing }, Output::Tokens(output)))
    }
}

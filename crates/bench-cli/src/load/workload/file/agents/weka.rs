//! Weka's traces: a session an object, with its sub-agents among its requests.

use serde_json::Value;

use super::timeline::{Timeline, required, time};
use crate::data::units::{MILLISECOND, Micros, SECOND};
use crate::load::workload::file::fields::{Field, Fields};
use crate::load::workload::file::messages::plain;
use crate::load::workload::file::parse::blocks;
use crate::load::workload::file::row::{Input, Output, Row, RowTurn, Sharing, stable_hash};

const USUAL_BLOCK_TOKENS: u32 = 64;
/// Requests' times are rounded to whole seconds.
const ROUNDING: i64 = SECOND as i64;

pub fn is_trace(item: &Value) -> bool {
    let first = &item["requests"][0];
    item.get("hash_id_scope").is_some()
        || (first.get("t").is_some() && first.get("in").or(first.get("requests")).is_some())
}

/// `number` tells apart the traces of one run, whatever their ids.
pub fn session(mut trace: Fields, number: u64) -> Result<Row, String> {
    let session = format!("{} {number}", trace.take(&["id"]).map(|id| plain(&id.value)).unwrap_or_default());
    let is_global = trace.take(&["hashidscope"]).is_some_and(|scope| scope.value == "global");
    let mut reader = Reader {
        block_tokens: trace.take(&["blocksize"]).map_or(Ok(USUAL_BLOCK_TOKENS), |size| size.tokens())?.max(1),
        scope: if is_global { 0 } else { stable_hash(&session) },
        timeline: Timeline::default(),
    };
    reader.agent(required(&mut trace, &["requests"], "requests")?.list()?, Vec::new(), 0)?;
    Ok(Row { session: Some(session), turns: reader.timeline.turns, ..Row::default() })
}

struct Reader {
    block_tokens: u32,
    /// Added to the ids, which mean other text in another trace.
    scope: u64,
    timeline: Timeline,
}

/// A sub-agent that its parent has yet to wait for.
struct Spawned {
    last_request: u32,
    /// The parent's first request from this time on waits for it.
    joins_at: i64,
}

impl Reader {
    /// Adds an agent's requests, whose times count from `origin`. Gives the last, or `after` if it has none.
    fn agent(&mut self, entries: Vec<Value>, mut after: Vec<u32>, origin: i64) -> Result<Vec<u32>, String> {
        let (mut spawned, mut last_start) = (Vec::<Spawned>::new(), None);
        for (entry, number) in entries.into_iter().zip(1_u64..) {
            let mut add = |entry| {
                let Value::Object(entry) = entry else { return Err("it is not an object".to_owned()) };
                let mut entry = Fields::new(entry);
                let at = time(Some(required(&mut entry, &["t"], "t")?), SECOND)?
                    .unwrap_or(0)
                    .cast_signed()
                    .saturating_add(origin);
                if entry.has(&["requests"]) || entry.has(&["agentid"]) {
                    spawned.extend(self.sub_agent(entry, at, &after, last_start.unwrap_or(origin))?);
                    return Ok(());
                }
                let joined: Vec<u32> = spawned
                    .extract_if(.., |agent| agent.joins_at <= at)
                    .map(|agent| agent.last_request)
                    .collect();
                // The stated pause covers the time that sub-agents took too.
                let stated = time(entry.take(&["thinktime"]), SECOND)?
                    .filter(|_| joined.is_empty() && last_start.is_some());
                let end = at.saturating_add_unsigned(time(entry.take(&["apitime"]), SECOND)?.unwrap_or(0));
                after = vec![self.timeline.push(
                    self.request(entry)?,
                    [&after[..], &joined].concat(),
                    (at, end),
                    stated,
                )];
                last_start = Some(at);
                Ok(())
            };
            add(entry).map_err(|cause| format!("request {number}: {cause}"))?;
        }
        Ok(after)
    }

    fn sub_agent(
        &mut self,
        mut entry: Fields,
        at: i64,
        parent: &[u32],
        parent_start: i64,
    ) -> Result<Option<Spawned>, String> {
        let requests = entry.take(&["requests"]).map_or(Ok(Vec::new()), Field::list)?;
        let Some(first) = requests.first() else { return Ok(None) };
        let lasted: Micros = time(entry.take(&["durationms"]), MILLISECOND)?.unwrap_or(0);
        // Newer captures count a sub-agent's times from the trace's start, and older ones from its own.
        let is_absolute =
            first["t"].as_f64().is_some_and(|t| t > 0.0 && t * SECOND as f64 >= (at - ROUNDING) as f64);
        // In the older ones `t` is when it reported back: less its duration, that is the end of the parent's request.
        let began =
            Some(at.saturating_sub_unsigned(lasted)).filter(|began| *began >= parent_start).unwrap_or(at);
        let last = self.agent(requests, parent.to_vec(), if is_absolute { 0 } else { began })?;
        let is_awaited = entry.take(&["status"]).is_none_or(|status| status.value != "async_launched");
        Ok(last.first().filter(|_| is_awaited && last != parent).map(|last| Spawned {
            last_request: *last,
            joins_at: if is_absolute { self.timeline.end_of(*last) - ROUNDING } else { i64::MIN },
        }))
    }

    /// A request that was broken off has no output, and is still sent.
    fn request(&self, mut entry: Fields) -> Result<RowTurn, String> {
        let tokens = required(&mut entry, &["in"], "in")?.tokens()?.max(1);
        let output = required(&mut entry, &["out"], "out")?.tokens()?.max(1);
        let blocks =
            blocks(entry.take(&["hashids"]))?.into_iter().map(|id| id.wrapping_add(self.scope)).collect();
        let sharing = Some(Sharing::BlockTokens(self.block_tokens));
        Ok(RowTurn::new(Input::Length { tokens, blocks, sharing }, Output::Tokens(output)))
    }
}

//! Which workers served a request, as routers and servers tell it in a reply.

use http::HeaderMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::data::record::Record;
use crate::data::units::Micros;
use crate::data::{secrets, text};

/// SMG's and LiteLLM's.
const WORKER_HEADERS: [&str; 2] = ["x-smg-routed-worker-id", "x-litellm-model-api-base"];
/// A pod's URL fits.
const LONGEST_NAME: usize = 160;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    worker: Option<String>,
    prefill_worker: Option<String>,
    handover_ms: Option<f64>,
    /// The share of the prompt that the router found in the cache of the worker that computed it.
    found_share: Option<f64>,
}

#[derive(Deserialize)]
struct Nvext {
    worker_id: WorkerIds,
    timing: Option<Timing>,
}

#[derive(Deserialize)]
struct WorkerIds {
    prefill_worker_id: Option<u64>,
    prefill_dp_rank: Option<u32>,
    decode_worker_id: Option<u64>,
    decode_dp_rank: Option<u32>,
}

#[derive(Default, Deserialize)]
struct Timing {
    kv_transfer_estimated_latency_ms: Option<f64>,
    kv_hit_rate: Option<f64>,
}

impl Origin {
    /// Dynamo's. Another shape under that name says nothing.
    pub(super) fn of_nvext(nvext: &RawValue) -> Option<Box<Self>> {
        let Nvext { worker_id: ids, timing } = serde_json::from_str(nvext.get()).ok()?;
        let name = |id: Option<u64>, rank: Option<u32>| Some(format!("{:x}/{}", id?, rank.unwrap_or(0)));
        let worker = name(ids.decode_worker_id, ids.decode_dp_rank);
        let prefill_worker =
            name(ids.prefill_worker_id, ids.prefill_dp_rank).filter(|name| Some(name) != worker.as_ref());
        let timing = timing.filter(|_| prefill_worker.is_some()).unwrap_or_default();
        Some(Box::new(Self {
            worker,
            prefill_worker,
            handover_ms: timing.kv_transfer_estimated_latency_ms,
            found_share: timing.kv_hit_rate.filter(|share| (0.0..=1.0).contains(share)),
        }))
    }

    pub(super) fn of_rank(rank: u32) -> Box<Self> {
        Box::new(Self { worker: Some(format!("rank {rank}")), ..Self::default() })
    }

    /// With what only the earlier message said.
    pub(super) fn after(self, earlier: Self) -> Self {
        Self {
            worker: self.worker.or(earlier.worker),
            prefill_worker: self.prefill_worker.or(earlier.prefill_worker),
            handover_ms: self.handover_ms.or(earlier.handover_ms),
            found_share: self.found_share.or(earlier.found_share),
        }
    }

    /// The record may already have a worker from the reply's head, which then stands before this one.
    pub(super) fn complete(self, record: &mut Record) {
        if let Some(inner) = self.worker {
            record.worker =
                Some(record.worker.take().map_or(inner.clone(), |outer| format!("{outer} {inner}")).into());
        }
        record.prefill_worker = self.prefill_worker.map(Into::into);
        record.handover_us = self.handover_ms.map(|ms| (ms * 1e3) as Micros);
        // The count in `usage` is then that of the worker which decodes, whose misses cost no time.
        if let Some((share, tokens)) = self.found_share.zip(record.input_tokens) {
            record.cached_tokens = Some(((share * f64::from(tokens)) as u32).min(tokens.saturating_sub(1)));
        }
    }
}

pub fn worker_in(headers: &HeaderMap) -> Option<Box<str>> {
    let name = WORKER_HEADERS.into_iter().find_map(|name| headers.get(name))?;
    Some(worker_name(name.to_str().ok()?).into())
}

/// A worker's address as a server gave it, fit to be shown and saved.
pub fn worker_name(given: &str) -> String {
    let place = given.split(['?', '#']).next().unwrap_or_default();
    text::printable(&text::excerpt(
        &secrets::redact_in_name(&secrets::without_credentials(place)),
        LONGEST_NAME,
    ))
}

#[cfg(test)]
mod tests {
    use super::super::testing::capture;
    use super::super::{Decoder, Reply};
    use super::*;
    use crate::data::api::{Api, Dialect};
    use crate::data::record::Outcome;

    fn record(name: &str) -> Record {
        let (mut decoder, mut reply) =
            (Decoder::new(Api::OpenaiChat, &Dialect::default(), true), Reply::default());
        decoder.feed(capture(name).body.as_bytes(), |update| reply.take(update, 0)).unwrap();
        reply.conclude(Ok(Outcome::Ok), 0);
        reply.record
    }

    #[test]
    fn dynamo_names_a_worker_and_with_prefill_apart_two() {
        let whole = record("dynamo/chat_stream_nvext");
        assert!(whole.worker.is_some() && whole.prefill_worker.is_none() && whole.handover_us.is_none());
        let split = record("dynamo/chat_stream_nvext_disaggregated");
        assert!(
            split.prefill_worker.is_some() && split.worker.is_some() && split.worker != split.prefill_worker
        );
        assert_eq!(split.handover_us, Some(99_068));
    }
}

//! Finds the request fields that a server accepts and obeys.

use super::probe::Prober;
use crate::data::api::{Api, Dialect};
use crate::data::record::{Fault, FaultKind, Record};
use crate::load::protocol::AT_LIMIT;

pub const SHORT_PROBE_WORDS: usize = 8;

/// An optional field: how to copy it between dialects, and what is lost without it.
struct Optional {
    copy: fn(&mut Dialect, &Dialect),
    loss: Option<&'static str>,
}

const OPTIONAL: [Optional; 4] = [
    Optional {
        copy: |to, from| to.temperature = from.temperature,
        loss: Some("temperature, so it samples by its own default"),
    },
    Optional {
        copy: |to, from| to.ignore_eos = from.ignore_eos,
        loss: Some("ignore_eos, so answers may end before the length asked for"),
    },
    Optional {
        copy: |to, from| to.stream_usage = from.stream_usage,
        loss: Some("stream_options, so its streams may carry no token counts"),
    },
    Optional { copy: |to, from| to.chunk_usage = from.chunk_usage && to.stream_usage, loss: None },
];

pub fn is_rejection(fault: &Fault) -> bool {
    matches!(fault.kind, FaultKind::Http(400 | 422))
}

/// Leaves the prober with a dialect that works, and gives the record of a short probe in it.
pub async fn settle(prober: &mut Prober) -> Result<Record, Fault> {
    let record = with_enough_tokens(prober).await?;
    if !Prober::overran(&record) {
        return Ok(record);
    }
    let ignored = prober.endpoint.plan.dialect.clone();
    if let Some(other) = with_other_limit(prober.endpoint.plan.api, &ignored)
        && let Ok(record) = attempt(prober, &other).await
        && !Prober::overran(&record)
    {
        log::info!("The server ignores {}; using {}.", ignored.limit_field.name(), other.limit_field.name());
        return Ok(record);
    }
    prober.endpoint.plan.dialect = ignored;
    log::info!("warning: the server ignores the output limit, so answers will be longer than asked for.");
    Ok(record)
}

/// A reasoning model may refuse a low limit, or spend all of it before it says anything.
async fn with_enough_tokens(prober: &mut Prober) -> Result<Record, Fault> {
    let needs_more = |result: &Result<Record, Fault>| match result {
        Ok(record) => record.chunks_us.is_empty() && record.finish_reason.as_deref() == Some(AT_LIMIT),
        Err(fault) => is_rejection(fault),
    };
    let mut best = with_accepted_fields(prober).await;
    while needs_more(&best) && prober.raise_limit() {
        // If no limit helps, the first refusal is the one to show.
        if let Ok(record) = with_accepted_fields(prober).await {
            best = Ok(record);
        }
    }
    best
}

async fn with_accepted_fields(prober: &mut Prober) -> Result<Record, Fault> {
    match prober.ask(SHORT_PROBE_WORDS).await {
        Err(rejection) if is_rejection(&rejection) => rebuild(prober, &rejection).await,
        other => other,
    }
}

async fn attempt(prober: &mut Prober, dialect: &Dialect) -> Result<Record, Fault> {
    prober.endpoint.plan.dialect = dialect.clone();
    prober.ask(SHORT_PROBE_WORDS).await
}

fn with_other_limit(api: Api, dialect: &Dialect) -> Option<Dialect> {
    let other = Dialect { limit_field: api.protocol().other_limit_field()?, ..dialect.clone() };
    (other != *dialect).then_some(other)
}

/// Starts from the barest request and adds back one field at a time; error messages are too varied to read.
async fn rebuild(prober: &mut Prober, rejection: &Fault) -> Result<Record, Fault> {
    let wanted = prober.endpoint.plan.dialect.clone();
    let mut accepted = wanted.clone();
    OPTIONAL.iter().for_each(|field| (field.copy)(&mut accepted, &Dialect::default()));
    let mut record =
        match (attempt(prober, &accepted).await, with_other_limit(prober.endpoint.plan.api, &accepted)) {
            (Err(fault), Some(other)) if is_rejection(&fault) => {
                accepted = other;
                attempt(prober, &accepted)
                    .await
                    .map_err(|_| fault)
                    .inspect_err(|_| prober.endpoint.plan.dialect = wanted.clone())?
            }
            (result, _) => result.inspect_err(|_| prober.endpoint.plan.dialect = wanted.clone())?,
        };
    log::info!("The server refused the first request ({rejection}); adapting.");
    for field in &OPTIONAL {
        let mut richer = accepted.clone();
        (field.copy)(&mut richer, &wanted);
        if richer == accepted {
            continue;
        }
        match attempt(prober, &richer).await {
            Ok(answered) => (accepted, record) = (richer, answered),
            Err(fault) if is_rejection(&fault) => {
                field.loss.iter().for_each(|loss| log::info!("It rejects {loss}."))
            }
            // Any other fault says nothing against the field.
            Err(_) => accepted = richer,
        }
    }
    prober.endpoint.plan.dialect = accepted;
    Ok(record)
}

//! Finds out whether a server takes its own answer back, with all that it attached to it.

use super::dialect::SHORT_PROBE_WORDS;
use super::probe::Prober;
use crate::data::record::{FaultKind, Record};
use crate::data::units::{Micros, SECOND};
use crate::load::message::{Message, Part};
use crate::load::workload::Prompt;

/// Each higher limit takes up to 16 times as long, so only a probe as quick as this is followed by another.
const QUICK: Micros = SECOND;

/// `short` is the record of the prober's last probe.
pub async fn settle(prober: &mut Prober, short: &Record) {
    let limit = prober.output_tokens;
    // Reasoning that was cut short has no signature yet, so its refusal would prove nothing.
    let needs_more = |last: &Record| last.lacks_answer() && last.end_us - last.start_us < QUICK;
    let mut last = Ok(short.clone());
    while last.as_ref().is_ok_and(needs_more) && prober.raise_limit() {
        last = prober.ask(SHORT_PROBE_WORDS).await;
    }
    prober.output_tokens = limit;
    let Some(mut messages) = prober.last_exchange.take() else { return };
    messages.push(Message::user("Go on."));
    let given = Prompt { messages, output_tokens: limit, ..Prompt::default() };
    let mut plain = given.clone();
    plain
        .messages
        .iter_mut()
        .for_each(|message| message.parts.retain(|part| !matches!(part, Part::Given(_))));
    let body = |prompt| prober.endpoint.request(prompt, false).body;
    if body(&given) == body(&plain) {
        return;
    }
    if let Err(refusal) = prober.send(given, SHORT_PROBE_WORDS).await
        && matches!(refusal.kind, FaultKind::Http(400 | 404 | 422))
        && prober.send(plain, SHORT_PROBE_WORDS).await.is_ok()
    {
        log::info!(
            "The server refuses its own answer in a history ({refusal}); sending back only text and calls."
        );
        prober.endpoint.plan.dialect.plain_answers = true;
    }
}

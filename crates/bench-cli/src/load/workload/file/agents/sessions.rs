//! From a session's records to its requests, and what each waits for.

use std::collections::HashMap;

use itertools::Itertools;

use super::call::Call;
use super::layouts::Records;
use super::timeline::{Frontier, RecordedSession};
use crate::data::units::Micros;
use crate::load::message::{Message, Role};
use crate::load::workload::file::row::{Output, Row, RowTurn, dialogue_turns};

/// No stack of frameworks, clients, gateways and servers puts more spans between two records of a call.
const MOST_LAYERS: usize = 64;
/// A span that calls within it fill to this share did nothing but wait for them.
const FILLED: f64 = 0.9;

pub fn row(mut calls: Vec<Call>, records: Records) -> Row {
    calls.sort_by_key(|call| {
        if records == Records::Spans { (0, call.start, call.end) } else { (call.round, None, None) }
    });
    match records {
        Records::Messages => conversation(calls),
        Records::Rounds => rounds(calls),
        Records::Spans => spans(calls),
    }
}

/// Every recorded answer stays in the history, so that the rows after it still fit.
fn conversation(mut lines: Vec<Call>) -> Row {
    let tools = lines.iter_mut().find_map(|line| line.turn.tools.take());
    // The pause before each request: that of the rows between two answers.
    let is_answer =
        |line: &Call| line.turn.input.messages().last().is_some_and(|last| last.role == Role::Assistant);
    let asked = lines.split(is_answer).filter(|lines| !lines.is_empty());
    let delays: Vec<Micros> = asked.map(|lines| lines.iter().map(|line| line.pause).sum()).collect();
    let mut messages: Vec<Message> = Vec::new();
    for message in lines.iter().flat_map(|line| line.turn.input.messages()) {
        if message.role != Role::System || messages.first() != Some(message) {
            messages.push(message.clone());
        }
    }
    let mut turns = dialogue_turns(messages, true);
    for (place, turn) in turns.iter_mut().enumerate() {
        turn.delay = delays.get(place).copied().unwrap_or(0);
        turn.after = Some((place as u32).checked_sub(1).into_iter().collect());
    }
    Row { turns, tools, ..Row::default() }
}

/// A round waits for the one before, and then for the recorded gap or else for its tools. One that has a start of its
/// own and no end is also sent no sooner than that.
fn rounds(rounds: Vec<Call>) -> Row {
    let at = rounds.iter().find_map(|round| round.start);
    let (mut timeline, mut last) = (RecordedSession::default(), None);
    for (Call { mut turn, start, end, pause, .. }, number) in rounds.into_iter().zip(0_u32..) {
        let times = start.zip(end);
        let stated = last
            .filter(|(had_times, _): &(bool, Micros)| !had_times || times.is_none())
            .map(|(_, wait)| wait);
        turn.at = start.filter(|_| end.is_none() && start > at);
        timeline.push(turn, Vec::from_iter(number.checked_sub(1)), times.unwrap_or_default(), stated);
        last = Some((times.is_some(), pause));
    }
    Row { at, turns: timeline.turns, ..Row::default() }
}

/// A call waits for all that had ended when it began, so calls that overlapped do so again.
fn spans(calls: Vec<Call>) -> Row {
    let (at, mut timeline, mut frontier) =
        (calls.first().and_then(|call| call.start), RecordedSession::default(), Frontier::default());
    for Call { turn, start, end, .. } in calls {
        // Nothing is known to have waited for a call whose end is not recorded.
        let (start, end) = (start.unwrap_or(0), end.unwrap_or(i64::MAX));
        let after = frontier.awaited_at(start, &timeline);
        frontier.add(timeline.push(turn, after, (start, end), None), end);
    }
    Row { at, turns: timeline.turns, ..Row::default() }
}

/// One span for each call. An exporter may write a span twice, and each layer that a call passes may trace it.
pub fn distinct(calls: Vec<Call>, parents: &HashMap<String, String>) -> Vec<Call> {
    let last_copies = calls
        .into_iter()
        .enumerate()
        .rev()
        .unique_by(|(place, call)| (call.id.clone(), call.start, call.id.is_empty().then_some(*place)));
    let calls = last_copies.sorted_by_key(|(place, _)| *place).map(|(_, call)| call).collect_vec();
    let places: HashMap<&String, usize> =
        calls.iter().enumerate().map(|(place, call)| (&call.id, place)).collect();
    let ancestors =
        |call: &Call| std::iter::successors(parents.get(&call.id), |id| parents.get(*id)).take(MOST_LAYERS);
    let nesting = |(place, call)| {
        (ancestors(call).count(), place, ancestors(call).find_map(|id| places.get(id).copied()))
    };
    let innermost_first = calls.iter().enumerate().map(nesting).sorted().rev().collect_vec();
    // For each span, the calls within it.
    let (mut within, mut calls) =
        (vec![Vec::<usize>::new(); calls.len()], calls.into_iter().map(Some).collect_vec());
    for (_, place, outer) in innermost_first {
        let mut standing = std::mem::take(&mut within[place]);
        let inner = standing.iter().filter_map(|inner| calls[*inner].as_ref()).collect_vec();
        let is_wrapper = calls[place].as_ref().is_some_and(|call| only_wraps(call, &inner));
        match (calls[place].take_if(|_| is_wrapper), &standing[..]) {
            (Some(wrapper), [only]) => calls[*only] = calls[*only].take().map(|inner| merged(wrapper, inner)),
            (Some(_), _) => {}
            (None, _) => standing = vec![place],
        }
        outer.into_iter().for_each(|outer| within[outer].extend(&standing));
    }
    calls.into_iter().flatten().collect()
}

/// Whether `outer` made no call of its own: its counts are those of the calls within it, or so is its time.
fn only_wraps(outer: &Call, inner: &[&Call]) -> bool {
    let agrees = |side: usize| {
        let (own, counts) = (
            outer.counts[side]?,
            inner.iter().filter_map(|call| call.counts[side]).map(u64::from).collect_vec(),
        );
        (!counts.is_empty())
            .then(|| counts.contains(&own.into()) || counts.iter().sum::<u64>() == u64::from(own))
    };
    let lasted = |call: &Call| call.end.zip(call.start).map(|(end, start)| end.saturating_sub(start) as f64);
    let is_filled = lasted(outer)
        .is_some_and(|whole| inner.iter().filter_map(|call| lasted(call)).sum::<f64>() >= FILLED * whole);
    !inner.is_empty() && (is_filled || agrees(0).or(agrees(1)).unwrap_or(true) || agrees(1) == Some(true))
}

/// The call as the outer layer timed it, with the most that either layer knows of its prompt and answer.
fn merged(outer: Call, inner: Call) -> Call {
    let known = |call: &Call| (call.turn.input.size(), call.counts[0].is_some());
    let (start, end) = (outer.start, outer.end.or(inner.end));
    let counts = [0, 1].map(|side| inner.counts[side].or(outer.counts[side]));
    let has_answer =
        inner.counts[1].is_some() || outer.counts[1].is_none() && inner.turn.output != Output::Unknown;
    let output = if has_answer { inner.turn.output.clone() } else { outer.turn.output.clone() };
    let fuller = if known(&outer) > known(&inner) { outer } else { inner };
    Call { start, end, counts, turn: RowTurn { output, ..fuller.turn }, ..fuller }
}

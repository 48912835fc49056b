//! A conversation under way. It is handed each reply, and tells which requests are then ready. No I/O and no clock.

use super::conversation::{History, Prompt, ResentReasoning, Turn};
use super::lengths::BYTES_A_TOKEN;
use crate::data::units::Micros;
use crate::load::message::{Message, Role};
use crate::load::protocol::Reply;

/// What a tool returns where the workload has nothing for it.
const NO_RESULT: &str = "ok";

pub struct Session {
    started: Micros,
    /// Request `n` is at `n - 1` until it is ready, with how many requests it still waits for.
    waiting: Vec<(Option<Turn>, usize)>,
    /// For each request, those that wait for it.
    dependents: Vec<Vec<u32>>,
}

pub struct Ready {
    pub turn: u32,
    pub prompt: Prompt,
    /// From the end of the reply that was handed in, or else from the session's start.
    pub wait: Micros,
}

impl Session {
    /// `started` is the opening's planned start. Gives also the requests that do not wait for any other.
    pub fn begin(follow_ups: Vec<Turn>, started: Micros) -> (Self, Vec<Ready>) {
        let mut session =
            Self { started, waiting: Vec::new(), dependents: vec![Vec::new(); follow_ups.len()] };
        let mut ready = Vec::new();
        for (turn, number) in follow_ups.into_iter().zip(1_u32..) {
            let mut pending = 0;
            for earlier in
                turn.after.as_deref().unwrap_or(&[number - 1]).iter().filter(|earlier| **earlier < number)
            {
                session.dependents[*earlier as usize].push(number);
                pending += 1;
            }
            if pending == 0 {
                ready.push(Ready { turn: number, wait: session.wait(&turn, started), prompt: turn.prompt });
                session.waiting.push((None, 0));
            } else {
                session.waiting.push((Some(turn), pending));
            }
        }
        (session, ready)
    }

    /// The prompts that wait for request `turn`, and can be written without its reply.
    pub fn unwritten_after(&self, turn: u32) -> impl Iterator<Item = (u32, &Prompt)> {
        self.dependents.get(turn as usize).into_iter().flatten().filter_map(|number| {
            let prompt = &self.waiting[*number as usize - 1].0.as_ref()?.prompt;
            prompt.unwritten.is_some().then_some((*number, prompt))
        })
    }

    /// Takes the reply to request `turn`, whose prompt was `sent`, however it ended.
    pub fn take_reply(&mut self, turn: u32, sent: Prompt, reply: &Reply) -> Vec<Ready> {
        let mut freed = Vec::new();
        for number in self.dependents.get_mut(turn as usize).map(std::mem::take).unwrap_or_default() {
            let (waiting, pending) = &mut self.waiting[number as usize - 1];
            *pending -= 1;
            freed.extend(waiting.take_if(|_| *pending == 0).map(|next| (number, next)));
        }
        // Only a turn that builds on the history needs a copy of it.
        let builds_on_it = |next: &Turn| next.history != History::Included;
        let mut histories =
            std::iter::repeat_n(sent.messages, freed.iter().filter(|(_, next)| builds_on_it(next)).count());
        let ready = |(number, next): (u32, Turn)| {
            let history = if builds_on_it(&next) { histories.next() } else { None };
            let wait = self.wait(&next, reply.record.end_us);
            Ready { turn: number, wait, prompt: next.following(history.unwrap_or_default(), reply) }
        };
        freed.into_iter().map(ready).collect()
    }

    fn wait(&self, turn: &Turn, free_at: Micros) -> Micros {
        turn.think_time.max(self.started.saturating_add(turn.not_before).saturating_sub(free_at))
    }
}

impl Turn {
    /// The whole prompt, given the messages of the last one and the reply to them.
    pub(super) fn following(self, mut history: Vec<Message>, reply: &Reply) -> Prompt {
        let (mut prompt, last) = (self.prompt, &reply.record);
        let mut resent = last.input_tokens;
        match self.history {
            // Text begins with the last prompt, unless its trace says what it shares.
            History::Included => {
                history.clear();
                resent = resent.filter(|_| prompt.input_tokens.is_none() && self.after.is_none())
            }
            History::Recorded => {}
            History::Live => {
                let answer = reply.as_message(history.len());
                let (said, reasoning) = answer.as_ref().map_or((0, 0), |_| said_and_reasoning_tokens(reply));
                let shared = resent.map_or(last.shared_tokens, |input| input.saturating_add(said));
                let own_bytes: usize = prompt.messages.iter().map(|message| message.text().len()).sum();
                let own = self.added_tokens.unwrap_or((own_bytes / BYTES_A_TOKEN) as u32);
                prompt.resent_reasoning = (reasoning > 0 && resent.is_some()).then(|| ResentReasoning {
                    tokens: reasoning,
                    prompt_tokens: shared.saturating_add(own),
                });
                resent = Some(shared);
                prompt.messages = match answer {
                    Some(answer) => after_answer(answer, prompt.messages),
                    None => without_answer(&mut history, prompt.messages),
                };
            }
        }
        history.append(&mut prompt.messages);
        Prompt { messages: history, shared_tokens: resent.unwrap_or(prompt.shared_tokens), ..prompt }
    }
}

/// Of one choice. Where the server does not count the reasoning apart, it has its share of the text.
fn said_and_reasoning_tokens(reply: &Reply) -> (u32, u32) {
    let (record, reasoning_bytes) = (&reply.record, reply.reasoning.len() as f64);
    let output = record.output_tokens.unwrap_or(0);
    let by_text = f64::from(output) * reasoning_bytes / (reasoning_bytes + reply.text.len() as f64).max(1.0);
    let reasoning = record.reasoning_tokens.unwrap_or(by_text as u32).min(output);
    let choices = record.choices.unwrap_or(1).max(1);
    ((output - reasoning) / choices, reasoning / choices)
}

/// Every call of the answer gets a result. A result that no call takes is said by the user.
fn after_answer(answer: Message, added: Vec<Message>) -> Vec<Message> {
    let (mut added, mut messages) = (added.into_iter().peekable(), Vec::new());
    for call in answer.calls() {
        let result = added.next_if(|message| message.role == Role::Tool);
        messages
            .push(Message::tool_result(&call.id, result.map_or(NO_RESULT.into(), |result| result.said())));
    }
    for message in added {
        let was_result = message.role == Role::Tool;
        match messages.last_mut().filter(|last| was_result && last.role == Role::User) {
            Some(last) => last.absorb(message, "\n\n"),
            None => messages.push(if was_result { Message::user(message.said()) } else { message }),
        }
    }
    messages.insert(0, answer);
    messages
}

/// The turn joins the unanswered one, since templates insist that roles alternate and strict servers refuse an
/// empty message. Gives what is left to add.
fn without_answer(history: &mut [Message], added: Vec<Message>) -> Vec<Message> {
    let Some(unanswered) = history.last_mut() else { return added };
    for message in added {
        let gap = if message.text().starts_with(char::is_whitespace) { "" } else { "\n\n" };
        unanswered.absorb(message, gap);
    }
    Vec::new()
}

//! A request under way, seen as pieces of text.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use axum::http::StatusCode;

use super::app::App;
use super::channel;
use super::error::ApiError;
use super::job::{Job, output_limit};
use crate::options::ErrorKind;
use crate::scheduler::{Cancel, Event, Finish, Request};
use crate::text::{Detokenizer, StopStrings};

/// A request that is to fail part-way does so at this token, or at its last.
const FAILING_TOKEN: usize = 4;

/// What one step adds. Its text may be empty.
pub struct Piece {
    pub text: String,
    pub end: Option<End>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum End {
    Token,
    Limit,
    StopString(String),
}

pub enum Failure {
    Error(ApiError),
    /// The connection is to be broken off.
    Disconnect,
}

#[derive(Default)]
pub struct Progress {
    pub slot: usize,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    pub is_context_full: bool,
    /// From getting a slot to the first token.
    pub prefill_time: Duration,
    /// From the first token to the latest.
    pub decode_time: Duration,
}

/// Dropping it frees the request's slot.
pub struct Generation {
    app: Arc<App>,
    events: channel::Receiver,
    detokenizer: Detokenizer,
    stop_strings: StopStrings,
    started: Instant,
    planned_failure: Option<ErrorKind>,
    pub progress: Progress,
}

impl Generation {
    /// Checks the job and queues it.
    pub async fn start(app: Arc<App>, job: Job) -> Result<Self, ApiError> {
        let (Job { frontend, prompt, max_tokens, streams, mut settings }, faults) =
            (job, &app.options.faults);
        let permit = Arc::new(Arc::clone(&app.permits).try_acquire_owned().map_err(|_| queue_full(&app))?);
        let (sampler, stop_strings) = (settings.sampler(frontend, &app)?, settings.take_stop_strings()?);
        let prompt = prompt.tokenize(&app, Arc::clone(&permit)).await?;
        app.block_frontend(prompt.len()).await;
        let max_tokens = output_limit(&app, frontend, prompt.len(), max_tokens)?;

        let failures_among = |requests: u64| (requests as f64 * faults.error_rate + 1e-9) as u64;
        let seen = app.requests_seen.fetch_add(1, Ordering::Relaxed);
        let planned_failure = (failures_among(seen + 1) > failures_among(seen)).then_some(faults.error_kind);
        if planned_failure == Some(ErrorKind::Status) {
            return Err(injected_error());
        }

        let cost = frontend.pick(&faults.detokenize_ms).filter(|&ms| ms > 0.0);
        let detokenizer = cost.map(|ms| app.detokenizer.queue(Duration::from_secs_f64(ms / 1e3), streams));
        let (sink, events) = channel::open(permit, detokenizer, !faults.ignore_disconnects);
        let (progress, arrived) =
            (Progress { prompt_tokens: prompt.len(), ..Progress::default() }, Instant::now());
        app.engine.submit(Request {
            prompt,
            max_tokens,
            min_tokens: if settings.ignore_eos == Some(true) {
                max_tokens
            } else {
                settings.min_tokens.unwrap_or(0)
            },
            sampler,
            reuses_prefix: !faults.no_prefix_reuse && settings.cache_prompt != Some(false),
            arrived,
            sink: Box::new(sink),
        });
        Ok(Self {
            app,
            events,
            detokenizer: Detokenizer::default(),
            stop_strings,
            started: arrived,
            planned_failure,
            progress,
        })
    }

    /// Waits for the next step. There is none after a failure or a piece with an end.
    pub async fn next(&mut self) -> Result<Piece, Failure> {
        let mut text = String::new();
        loop {
            match self.events.next().await {
                Some((Event::Started { slot, cached_tokens }, at)) => {
                    (self.progress.slot, self.progress.cached_tokens, self.started) =
                        (slot, cached_tokens, at);
                }
                Some((Event::Token { token, finish, ends_step }, at)) => {
                    self.count_token(at);
                    self.app.await_frontend().await;
                    let mut piece = self.decode(token, finish);
                    if self
                        .app
                        .options
                        .faults
                        .corrupt_above
                        .is_some_and(|most| self.app.engine.stats().running > most)
                    {
                        piece.text = "!".into();
                    }
                    text = if text.is_empty() { piece.text } else { text + &piece.text };
                    if !ends_step && piece.end.is_none() {
                        continue;
                    }
                    let piece = Piece { text, end: piece.end };
                    let is_due = piece.end.is_some() || self.progress.output_tokens >= FAILING_TOKEN;
                    let Some(kind) = self.planned_failure.filter(|_| is_due) else { return Ok(piece) };
                    self.events.cancel(Cancel::HungUp);
                    return Err(if kind == ErrorKind::Disconnect {
                        Failure::Disconnect
                    } else {
                        Failure::Error(injected_error())
                    });
                }
                None => {
                    return Err(Failure::Error(ApiError::new(
                        StatusCode::INTERNAL_SERVER_ERROR,
                        "the engine has stopped; its standard error says why",
                    )));
                }
            }
        }
    }

    fn count_token(&mut self, at: Instant) {
        let (progress, elapsed) = (&mut self.progress, at.saturating_duration_since(self.started));
        if progress.output_tokens == 0 {
            progress.prefill_time = elapsed;
        }
        progress.decode_time = elapsed.saturating_sub(progress.prefill_time);
        progress.output_tokens += 1;
        progress.is_context_full = progress.prompt_tokens + progress.output_tokens >= self.app.context;
    }

    fn decode(&mut self, token: u32, finish: Option<Finish>) -> Piece {
        let text = self.detokenizer.push(&self.app.model.tokenizer, token, finish.is_some());
        let (text, stop_string) = self.stop_strings.push(&text, finish.is_some());
        if stop_string.is_some() {
            self.events.cancel(Cancel::StopString);
        }
        let finish = finish.map(|finish| if finish == Finish::Limit { End::Limit } else { End::Token });
        Piece { text, end: stop_string.map(End::StopString).or(finish) }
    }
}

fn queue_full(app: &App) -> ApiError {
    let (slots, queue) = (app.options.slots, app.options.queue);
    let message =
        format!("all {slots} slots and {queue} places in the queue are taken; retry later or raise --queue");
    ApiError { code: Some("queue_full"), ..ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message) }
}

fn injected_error() -> ApiError {
    ApiError::new(
        StatusCode::INTERNAL_SERVER_ERROR,
        "this request failed on purpose, because of --error-rate",
    )
}

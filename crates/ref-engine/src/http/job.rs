//! What a client asked for, whichever frontend it came through, and the checks on it.

use std::sync::Arc;

use axum::http::StatusCode;
use serde::Deserialize;
use tokio::sync::OwnedSemaphorePermit;

use super::app::App;
use super::error::ApiError;
use crate::options::Frontend;
use crate::sampling::Sampler;
use crate::text::{Message, StopStrings};

const MOST_STOP_STRINGS: usize = 16;
const LONGEST_STOP_STRING: usize = 256;
/// Text with more bytes than this for each token of the context is refused without being tokenized.
const MOST_BYTES_PER_TOKEN: usize = 64;
/// Longer text is tokenized away from the threads that send tokens.
const INLINE_TEXT_BYTES: usize = 1024;

pub struct Job {
    pub frontend: Frontend,
    pub prompt: Prompt,
    /// `None` for as many as the context holds.
    pub max_tokens: Option<usize>,
    pub streams: bool,
    pub settings: Settings,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one prompt, as text or as token ids")]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    ListOfOne([String; 1]),
    #[serde(skip)]
    Chat(Vec<Message>),
}

/// The fields that all frontends name alike.
#[derive(Default, Deserialize)]
pub struct Settings {
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    /// Signed for OpenAI and llama.cpp, unsigned for Triton.
    seed: Option<serde_json::Number>,
    n: Option<u64>,
    pub stop: Option<Stop>,
    pub min_tokens: Option<usize>,
    pub ignore_eos: Option<bool>,
    pub cache_prompt: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected the stop strings as text or as a list of texts")]
pub enum Stop {
    One(String),
    Many(Vec<String>),
}

impl Settings {
    pub fn sampler(&self, frontend: Frontend, app: &App) -> Result<Option<Sampler>, ApiError> {
        if self.n.is_some_and(|choices| choices != 1) {
            return Err(ApiError::invalid("n must be 1; send one request for each choice"));
        }
        // Each frontend has the default of the server that it imitates.
        let default = frontend.pick(&app.options.default_temperature).unwrap_or(match frontend {
            Frontend::OpenAi => 1.0,
            Frontend::Triton => 0.0,
            Frontend::LlamaCpp => 0.8,
        });
        let (temperature, top_p) = (self.temperature.unwrap_or(default as f32), self.top_p.unwrap_or(1.0));
        if !(temperature >= 0.0 && temperature.is_finite() && (0.0..=1.0).contains(&top_p)) {
            return Err(ApiError::invalid("temperature must be at least 0, and top_p from 0 to 1"));
        }
        let top_k = self.top_k.and_then(|top_k| usize::try_from(top_k).ok()).filter(|&top_k| top_k > 0);
        let seed = match self.seed.as_ref().map(|seed| (seed.as_i64(), seed.as_u64())) {
            None | Some((Some(-1), _)) => rand::random(),
            Some((signed, unsigned)) => unsigned
                .or(signed.map(i64::cast_unsigned))
                .ok_or_else(|| ApiError::invalid("seed must be a whole number"))?,
        };
        Ok(Sampler::new(temperature, top_k, top_p, seed))
    }

    pub fn take_stop_strings(&mut self) -> Result<StopStrings, ApiError> {
        let strings = match self.stop.take() {
            None => Vec::new(),
            Some(Stop::One(string)) => vec![string],
            Some(Stop::Many(strings)) => strings,
        };
        if strings.len() > MOST_STOP_STRINGS
            || strings.iter().any(|string| string.len() > LONGEST_STOP_STRING)
        {
            return Err(ApiError::invalid(format!(
                "send at most {MOST_STOP_STRINGS} stop strings of at most {LONGEST_STOP_STRING} bytes"
            )));
        }
        Ok(StopStrings::new(strings))
    }
}

impl Prompt {
    /// Tokens that the model knows, at least one. `permit` is held for as long as the work lasts, even if its client
    /// hangs up, so that the queue's limit bounds that work too.
    pub async fn tokenize(
        self,
        app: &Arc<App>,
        permit: Arc<OwnedSemaphorePermit>,
    ) -> Result<Vec<u32>, ApiError> {
        let mut tokens = match self {
            Self::Tokens(tokens) => tokens,
            Self::Text(text) | Self::ListOfOne([text]) => encode(app, text, true, permit).await?,
            Self::Chat(messages) => {
                encode(app, app.model.template.render(&messages).map_err(ApiError::invalid)?, false, permit)
                    .await?
            }
        };
        if let Some(kept) = app.options.faults.truncate_prompts {
            tokens.drain(..tokens.len().saturating_sub(kept));
        }
        match tokens.iter().max() {
            None => Err(ApiError::invalid("the prompt is empty")),
            Some(&token) if token as usize >= app.model.vocabulary => Err(ApiError::invalid(format!(
                "token {token} is not among the model's {} tokens",
                app.model.vocabulary
            ))),
            Some(_) => Ok(tokens),
        }
    }
}

async fn encode(
    app: &Arc<App>,
    mut text: String,
    add_start: bool,
    permit: Arc<OwnedSemaphorePermit>,
) -> Result<Vec<u32>, ApiError> {
    if let Some(kept) = app.options.faults.truncate_prompts {
        text.drain(..text.floor_char_boundary(text.len().saturating_sub(kept * MOST_BYTES_PER_TOKEN)));
    } else if text.len() > app.context * MOST_BYTES_PER_TOKEN {
        return Err(over_context(app, format!("the prompt has {} bytes", text.len())));
    }
    let (is_short, app) = (text.len() <= INLINE_TEXT_BYTES, Arc::clone(app));
    let encode = move || {
        let _held = permit;
        app.model.tokenizer.encode(&text, add_start).map_err(ApiError::invalid)
    };
    if is_short {
        return encode();
    }
    let crashed = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the tokenizer crashed");
    tokio::task::spawn_blocking(encode).await.map_err(crashed)?
}

/// How many tokens a request may generate.
pub fn output_limit(
    app: &App,
    frontend: Frontend,
    prompt_tokens: usize,
    asked: Option<usize>,
) -> Result<usize, ApiError> {
    let room = app.context.saturating_sub(prompt_tokens);
    let limit = match asked {
        Some(0) => return Err(ApiError::invalid("the output limit must be at least 1")),
        _ if room == 0 => return Err(over_context(app, format!("the prompt has {prompt_tokens} tokens"))),
        // llama.cpp generates until the context is full.
        Some(asked) if asked > room && frontend != Frontend::LlamaCpp => {
            return Err(over_context(
                app,
                format!("the request has {prompt_tokens} prompt tokens and asks for {asked} more"),
            ));
        }
        _ => asked.unwrap_or(room).min(room),
    };
    Ok(limit.min(app.options.faults.cap_output.unwrap_or(limit)))
}

fn over_context(app: &App, size: String) -> ApiError {
    let or_raise = if app.context < app.model.max_context { " or raise --ctx" } else { "" };
    let message =
        format!("the maximum context length is {} tokens, but {size}; shorten it{or_raise}", app.context);
    ApiError { code: Some("context_length_exceeded"), ..ApiError::invalid(message) }
}

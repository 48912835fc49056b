//! OpenAI's chat completions, completions and model list.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::extract::State;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::answer::{Answer, Asked};
use super::app::App;
use super::body::JsonBody;
use super::error::ApiError;
use super::generation::{End, Piece, Progress};
use super::job::{Job, Prompt, Settings};
use super::reply::{Events, Format, respond};
use super::tasks::{TOKENS_AN_IMAGE, audio_tokens, only_simulated, stand_in};
use crate::options::Frontend;
use crate::text::Message;

const DEFAULT_COMPLETION_TOKENS: usize = 16;

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/models", get(models))
        .route(
            "/v1/chat/completions",
            post(async |State(app), JsonBody(body)| complete(app, body, true).await),
        )
        .route("/v1/completions", post(async |State(app), JsonBody(body)| complete(app, body, false).await))
}

async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    let owner = if app.model.weights.is_some() { "llmbench" } else { "llmbench-simulated" };
    let model = json!({"id": app.options.model, "object": "model", "created": now(), "owned_by": owner, "max_model_len": app.context});
    Json(json!({"object": "list", "data": [model]}))
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Body {
    messages: Option<Vec<ChatMessage>>,
    prompt: Option<Prompt>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    #[serde(flatten)]
    settings: Settings,
    #[serde(flatten)]
    asked: Asked,
}

#[derive(Deserialize, Default)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

#[derive(Deserialize)]
struct ChatMessage {
    role: String,
    content: Option<Content>,
    tool_calls: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text or a list of parts")]
enum Content {
    Text(String),
    Parts(Vec<Value>),
}

impl ChatMessage {
    fn into_text(self, app: &App) -> Result<Message, ApiError> {
        let mut texts = match self.content {
            None => Vec::new(),
            Some(Content::Text(text)) => vec![text],
            Some(Content::Parts(parts)) => {
                parts.iter().map(|part| text_of(part, app)).collect::<Result<_, _>>()?
            }
        };
        texts.extend(self.tool_calls.iter().flatten().map(|call| call["function"].to_string()));
        Ok(Message { role: self.role, content: texts.join("\n") })
    }
}

fn text_of(part: &Value, app: &App) -> Result<String, ApiError> {
    let image = part["image_url"]["url"].as_str().map(|url| (url, TOKENS_AN_IMAGE));
    let sound = part["input_audio"]["data"].as_str().or(part["audio_url"]["url"].as_str());
    match (part["text"].as_str(), image.or(sound.map(|base64| (base64, audio_tokens(base64.len() / 4 * 3)))))
    {
        (Some(text), _) => Ok(text.into()),
        (None, Some((data, tokens))) => {
            only_simulated(app, "images or audio").map(|()| stand_in(data, tokens))
        }
        (None, None) => Err(ApiError::invalid("a part of a message is not text, an image or audio")),
    }
}

async fn complete(app: Arc<App>, mut body: Body, is_chat: bool) -> Result<Response, ApiError> {
    let mut answer = Answer::default();
    let prompt = if is_chat {
        let messages = body.messages.filter(|messages| !messages.is_empty());
        let messages =
            messages.ok_or_else(|| ApiError::invalid("messages must hold at least one message"))?;
        let mut messages =
            messages.into_iter().map(|message| message.into_text(&app)).collect::<Result<Vec<_>, _>>()?;
        // A model with weights says what it says.
        if app.model.weights.is_none() {
            answer = Answer::new(&body.asked, messages.last().is_some_and(|last| last.role == "tool"));
            let tools = body
                .asked
                .tools
                .is_array()
                .then(|| Message { role: "system".into(), content: body.asked.tools.to_string() });
            messages.splice(0..0, tools);
        }
        Prompt::Chat(messages)
    } else {
        body.prompt
            .ok_or_else(|| ApiError::invalid("prompt is missing; messages go to /v1/chat/completions"))?
    };
    let max_tokens =
        body.max_completion_tokens.or(body.max_tokens).or((!is_chat).then_some(DEFAULT_COMPLETION_TOKENS));
    let max_tokens = max_tokens.into_iter().chain(answer.length()).min();
    body.settings.min_tokens =
        answer.length().or(answer.reasoning_among(usize::MAX)).max(body.settings.min_tokens);
    let streams = body.stream == Some(true);
    let (prefix, object) = match (is_chat, streams) {
        (true, true) => ("chatcmpl", "chat.completion.chunk"),
        (true, false) => ("chatcmpl", "chat.completion"),
        (false, _) => ("cmpl", "text_completion"),
    };
    let id = format!("{prefix}-{:016x}", rand::random::<u64>());
    let envelope = json!({"id": id, "object": object, "created": now(), "model": app.options.model});
    let format = OpenAi {
        envelope,
        is_chat,
        options: body.stream_options.unwrap_or_default(),
        has_sent_role: false,
        answer,
    };
    Ok(respond(
        app,
        Job { frontend: Frontend::OpenAi, prompt, max_tokens, streams, settings: body.settings },
        format,
    )
    .await)
}

struct OpenAi {
    /// The fields that every chunk repeats, and the last chunk's own.
    envelope: Value,
    is_chat: bool,
    options: StreamOptions,
    has_sent_role: bool,
    answer: Answer,
}

impl OpenAi {
    fn wrap(&mut self, choice: Option<Value>, usage: Option<&Progress>) -> &Value {
        self.envelope["choices"] = Value::Array(choice.into_iter().collect());
        self.envelope["usage"] = usage.map_or(Value::Null, |progress| {
            json!({
                "prompt_tokens": progress.prompt_tokens,
                "completion_tokens": progress.output_tokens,
                "total_tokens": progress.prompt_tokens + progress.output_tokens,
                "prompt_tokens_details": {"cached_tokens": progress.cached_tokens},
            })
        });
        if let Some(tokens) = usage.and_then(|progress| self.answer.reasoning_among(progress.output_tokens)) {
            self.envelope["usage"]["completion_tokens_details"] = json!({"reasoning_tokens": tokens});
        }
        &self.envelope
    }

    /// `message_key` is where chat puts the text.
    fn choice(&mut self, piece: &Piece, progress: &Progress, message_key: &str) -> Value {
        let usual = |end: &End| if *end == End::Limit { "length" } else { "stop" };
        let reason = piece
            .end
            .as_ref()
            .map(|end| self.answer.finish_reason(progress.output_tokens).unwrap_or(usual(end)));
        let (key, mut output) = match (self.is_chat, self.answer.is_plain()) {
            (true, true) => (message_key, json!({"content": piece.text})),
            (true, false) => (message_key, self.answer.fields(&piece.text, progress.output_tokens)),
            (false, _) => ("text", json!(piece.text)),
        };
        if self.is_chat && !std::mem::replace(&mut self.has_sent_role, true) {
            output["role"] = "assistant".into();
        }
        json!({"index": 0, key: output, "logprobs": null, "finish_reason": reason})
    }
}

impl Format for OpenAi {
    fn piece(&mut self, piece: &Piece, progress: &Progress, events: &mut Events) {
        let choice = self.choice(piece, progress, "delta");
        events.push(
            self.wrap(Some(choice), (self.options.continuous_usage_stats == Some(true)).then_some(progress)),
        );
        if piece.end.is_some() && self.options.include_usage == Some(true) {
            events.push(self.wrap(None, Some(progress)));
        }
    }

    fn body(&mut self, piece: &Piece, progress: &Progress) -> Value {
        let choice = self.choice(piece, progress, "message");
        self.wrap(Some(choice), Some(progress)).clone()
    }

    fn terminator(&self) -> Option<&'static str> {
        Some("[DONE]")
    }
}

//! llama.cpp's own completion route.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use serde::Deserialize;
use serde_json::{Value, json};

use super::app::App;
use super::body::JsonBody;
use super::generation::{End, Piece, Progress};
use super::job::{Job, Prompt, Settings};
use super::reply::{Events, Format, respond};
use crate::options::Frontend;

pub fn routes() -> Router<Arc<App>> {
    Router::new().route("/completion", post(complete))
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Body {
    prompt: Prompt,
    /// Negative for no limit.
    n_predict: Option<i64>,
    stream: Option<bool>,
    #[serde(flatten)]
    settings: Settings,
}

async fn complete(State(app): State<Arc<App>>, JsonBody(body): JsonBody<Body>) -> Response {
    let job = Job {
        frontend: Frontend::LlamaCpp,
        prompt: body.prompt,
        max_tokens: body.n_predict.and_then(|limit| usize::try_from(limit).ok()),
        streams: body.stream == Some(true),
        settings: body.settings,
    };
    let format = LlamaCpp { model: app.options.model.clone() };
    respond(app, job, format).await
}

struct LlamaCpp {
    model: String,
}

impl LlamaCpp {
    fn summary(&self, text: &str, end: Option<&End>, progress: &Progress) -> Value {
        let (stop_type, stopping_word) = match end {
            Some(End::Token) => ("eos", ""),
            Some(End::StopString(string)) => ("word", string.as_str()),
            Some(End::Limit) | None => ("limit", ""),
        };
        json!({
            "index": 0, "content": text, "id_slot": progress.slot, "stop": true, "model": self.model,
            "tokens_predicted": progress.output_tokens, "tokens_evaluated": progress.prompt_tokens,
            "truncated": progress.is_context_full, "stop_type": stop_type, "stopping_word": stopping_word,
            "tokens_cached": progress.prompt_tokens + progress.output_tokens - 1,
            "timings": {
                "cache_n": progress.cached_tokens,
                "prompt_n": progress.prompt_tokens - progress.cached_tokens,
                "prompt_ms": progress.prefill_time.as_secs_f64() * 1e3,
                "predicted_n": progress.output_tokens,
                "predicted_ms": progress.decode_time.as_secs_f64() * 1e3,
            },
        })
    }
}

impl Format for LlamaCpp {
    fn piece(&mut self, piece: &Piece, progress: &Progress, events: &mut Events) {
        if !piece.text.is_empty() {
            events.push(json!({
                "index": 0, "content": piece.text, "stop": false,
                "tokens_predicted": progress.output_tokens, "tokens_evaluated": progress.prompt_tokens,
            }));
        }
        if piece.end.is_some() {
            events.push(self.summary("", piece.end.as_ref(), progress));
        }
    }

    fn body(&mut self, piece: &Piece, progress: &Progress) -> Value {
        self.summary(&piece.text, piece.end.as_ref(), progress)
    }
}

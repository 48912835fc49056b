//! Embeddings, rerank and transcription on the simulated model. They take the scheduler's time as their tokens
//! would, and their results are hashes of their inputs.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::app::App;
use super::body::{JsonBody, WholeBody};
use super::error::ApiError;
use super::generation::{Failure, Generation, Piece, Progress};
use super::job::{Job, Prompt, Settings};
use super::reply::{Events, Format, respond};
use crate::options::Frontend;
use crate::text::words;

const DIMENSIONS: u64 = 64;
/// As vLLM.
const MOST_INPUTS: usize = 1024;
/// So many of a request's inputs are with the scheduler at once, so that one large batch cannot fill its queue.
const INPUTS_AT_ONCE: usize = 8;
/// What a vision model's encoder commonly makes of an image, whatever its size.
pub const TOKENS_AN_IMAGE: usize = 256;
const AUDIO_TOKENS_A_SECOND: f64 = 25.0;
const WORDS_A_SECOND: f64 = 2.5;
/// 16 kHz at 16 bits. A WAV file states its own.
const AUDIO_BYTES_A_SECOND: u32 = 32_000;

pub fn routes() -> Router<Arc<App>> {
    let embed = ["/v1/embeddings", "/api/embed", "/embed"].map(|route| (route, post(embed)));
    let rerank = ["/v1/rerank", "/v2/rerank", "/rerank"].map(|route| (route, post(rerank)));
    let router = Router::new().route("/v1/audio/transcriptions", post(transcribe));
    embed.into_iter().chain(rerank).fold(router, |router, (route, handler)| router.route(route, handler))
}

pub fn only_simulated(app: &App, what: &str) -> Result<(), ApiError> {
    match app.model.weights {
        None => Ok(()),
        Some(_) => Err(ApiError::invalid(format!(
            "this model does not support {what}; --model builtin:simulated does"
        ))),
    }
}

/// Text of so many tokens that stands for an image or a sound. It is the same for the same data, as a cache expects.
pub fn stand_in(data: &str, tokens: usize) -> String {
    let seed = words::hash(data);
    let token = |place: usize| (words::hash(&format!("{place} {seed}")) % u64::from(words::END)) as u32;
    words::decode(&(0..tokens).map(token).collect::<Vec<_>>())
}

pub fn audio_tokens(bytes: usize) -> usize {
    (bytes as f64 / f64::from(AUDIO_BYTES_A_SECOND) * AUDIO_TOKENS_A_SECOND).ceil() as usize
}

fn job(text: String, max_tokens: usize, streams: bool) -> Job {
    let mut settings = Settings::default();
    (settings.ignore_eos, settings.cache_prompt) = (Some(true), Some(false));
    Job {
        frontend: Frontend::OpenAi,
        prompt: Prompt::Text(text),
        max_tokens: Some(max_tokens),
        streams,
        settings,
    }
}

fn texts(body: &Value, names: [&str; 2]) -> Result<Vec<String>, ApiError> {
    let field = body.get(names[0]).unwrap_or(&body[names[1]]);
    let list = field.as_array().map_or(std::slice::from_ref(field), Vec::as_slice);
    let texts: Option<Vec<String>> = list.iter().map(|text| text.as_str().map(str::to_owned)).collect();
    texts.filter(|texts| (1..=MOST_INPUTS).contains(&texts.len())).ok_or_else(|| {
        ApiError::invalid(format!("{} must be a text, or a list of 1 to {MOST_INPUTS} texts", names[0]))
    })
}

/// Gives the tokens of all the texts.
async fn read_all(app: &Arc<App>, texts: Vec<String>) -> Result<usize, ApiError> {
    let reads = stream::iter(texts).map(|text| read(Arc::clone(app), text));
    reads.buffer_unordered(INPUTS_AT_ONCE).try_fold(0, |sum, tokens| async move { Ok(sum + tokens) }).await
}

async fn read(app: Arc<App>, text: String) -> Result<usize, ApiError> {
    let mut generation = Generation::start(app, job(text, 1, false)).await?;
    match generation.next().await {
        Ok(_) => Ok(generation.progress.prompt_tokens),
        Err(Failure::Error(error)) => Err(error),
        Err(Failure::Disconnect) => {
            Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "this request failed on purpose"))
        }
    }
}

/// From 0 to 1.
fn score(text: &str) -> f64 {
    (words::hash(text) % 10_000) as f64 / 1e4
}

async fn embed(
    State(app): State<Arc<App>>,
    uri: Uri,
    JsonBody(body): JsonBody<Value>,
) -> Result<Json<Value>, ApiError> {
    only_simulated(&app, "embeddings")?;
    let texts = texts(&body, ["input", "inputs"])?;
    let vector =
        |seed: u64| (0..DIMENSIONS).map(|place| score(&format!("{place} {seed}"))).collect::<Value>();
    let vectors: Vec<Value> = texts.iter().map(|text| vector(words::hash(text))).collect();
    let (tokens, model) = (read_all(&app, texts).await?, &app.options.model);
    Ok(Json(match uri.path() {
        "/embed" => vectors.into(),
        "/api/embed" => json!({"model": model, "embeddings": vectors, "prompt_eval_count": tokens}),
        _ => {
            let item = |(index, vector)| json!({"object": "embedding", "index": index, "embedding": vector});
            let data: Vec<Value> = vectors.into_iter().enumerate().map(item).collect();
            json!({"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}})
        }
    }))
}

async fn rerank(
    State(app): State<Arc<App>>,
    JsonBody(body): JsonBody<Value>,
) -> Result<Json<Value>, ApiError> {
    only_simulated(&app, "rerank")?;
    let query = body["query"].as_str().filter(|query| query.len() <= app.context);
    let query = query.ok_or_else(|| ApiError::invalid("query must be a text that fits the context"))?;
    let pairs: Vec<String> =
        texts(&body, ["documents", "texts"])?.iter().map(|text| format!("{query}\n{text}")).collect();
    let mut scores: Vec<(usize, f64)> = pairs.iter().map(|pair| score(pair)).enumerate().collect();
    scores.sort_by(|a, b| b.1.total_cmp(&a.1));
    scores.truncate(body["top_n"].as_u64().filter(|most| *most > 0).map_or(usize::MAX, |most| most as usize));
    let tokens = read_all(&app, pairs).await?;
    let results = |name: &str| {
        scores.iter().map(|(index, score)| json!({"index": index, name: score})).collect::<Value>()
    };
    // TEI's shape is known by its name for the documents.
    Ok(Json(match body.get("documents") {
        None => results("score"),
        Some(_) => {
            json!({"model": app.options.model, "results": results("relevance_score"), "usage": {"total_tokens": tokens}})
        }
    }))
}

fn find(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    bytes.windows(wanted.len()).position(|window| window == wanted)
}

/// The content of a multipart form's field.
fn field<'a>(form: &'a [u8], boundary: &str, name: &str) -> Option<&'a [u8]> {
    let part = &form[find(form, format!("; name=\"{name}\"").as_bytes())?..];
    let content = &part[find(part, b"\r\n\r\n")? + 4..];
    Some(&content[..find(content, format!("\r\n--{boundary}").as_bytes())?])
}

async fn transcribe(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: WholeBody,
) -> Result<Response, ApiError> {
    only_simulated(&app, "transcription")?;
    let form = &body.bytes;
    let kind = headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let boundary = kind.split_once("boundary=").map_or("", |(_, boundary)| boundary.trim_matches('"'));
    let file = field(form, boundary, "file").filter(|file| !file.is_empty());
    let file = file.ok_or_else(|| ApiError::invalid("send multipart/form-data with the audio as `file`"))?;
    let stated = file.get(28..32).filter(|_| file.starts_with(b"RIFF")).and_then(|rate| rate.try_into().ok());
    let seconds =
        file.len() as f64 / f64::from(stated.map_or(AUDIO_BYTES_A_SECOND, u32::from_le_bytes).max(1000));
    let sound = stand_in(&String::from_utf8_lossy(file), (seconds * AUDIO_TOKENS_A_SECOND).ceil() as usize);
    let streams = field(form, boundary, "stream") == Some(b"true");
    let job = job(sound, (seconds * WORDS_A_SECOND).ceil() as usize, streams);
    // Its room is for bodies that are arriving, not for those that wait for an answer.
    drop(body);
    Ok(respond(app, job, Transcript { seconds, text: String::new() }).await)
}

/// In OpenAI's shapes.
struct Transcript {
    seconds: f64,
    text: String,
}

impl Format for Transcript {
    fn piece(&mut self, piece: &Piece, progress: &Progress, events: &mut Events) {
        self.text += &piece.text;
        events.push(json!({"type": "transcript.text.delta", "delta": piece.text}));
        if piece.end.is_some() {
            let usage = json!({"type": "tokens", "input_tokens": progress.prompt_tokens, "output_tokens": progress.output_tokens});
            events.push(json!({"type": "transcript.text.done", "text": self.text, "usage": usage}));
        }
    }

    fn body(&mut self, piece: &Piece, _: &Progress) -> Value {
        json!({"text": piece.text, "usage": {"type": "duration", "seconds": self.seconds}})
    }
}

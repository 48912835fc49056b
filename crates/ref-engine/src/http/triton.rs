//! Triton's generate extension, with the inputs of TensorRT-LLM's `ensemble`, under any model name.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::app::App;
use super::body::JsonBody;
use super::error::ApiError;
use super::generation::{Piece, Progress};
use super::job::{Job, Prompt, Settings, Stop};
use super::reply::{Events, Format, respond};
use crate::options::Frontend;

/// Names and types. The first two inputs are required.
const INPUTS: [(&str, &str); 14] = [
    ("text_input", "BYTES"),
    ("max_tokens", "INT32"),
    ("stream", "BOOL"),
    ("min_tokens", "INT32"),
    ("min_length", "INT32"),
    ("end_id", "INT32"),
    ("temperature", "FP32"),
    ("top_k", "INT32"),
    ("top_p", "FP32"),
    ("seed", "UINT64"),
    ("stop_words", "BYTES"),
    ("exclude_input_in_output", "BOOL"),
    ("return_num_input_tokens", "BOOL"),
    ("return_num_output_tokens", "BOOL"),
];
const OUTPUTS: [(&str, &str); 3] =
    [("text_output", "BYTES"), ("num_input_tokens", "INT32"), ("num_output_tokens", "INT32")];

pub fn routes() -> Router<Arc<App>> {
    let server = json!({"name": "llmbench", "version": env!("CARGO_PKG_VERSION"), "extensions": ["generate", "model_configuration"]});
    let index = async |State(app): State<Arc<App>>| {
        Json(json!([{"name": app.options.model, "version": "1", "state": "READY"}]))
    };
    Router::new()
        .route("/v2", get(Json(server)))
        .route("/v2/health/live", get(StatusCode::OK))
        .route("/v2/health/ready", get(StatusCode::OK))
        .route("/v2/repository/index", post(index))
        // A hub name holds a slash, so the rest of the path is split by hand.
        .route("/v2/models/{*path}", get(describe).post(generate))
}

/// The model's name in a path that ends with `action`.
fn model_name<'a>(path: &'a str, action: &str) -> Option<&'a str> {
    let model = path.strip_suffix(action)?;
    Some(model.rsplit_once("/versions/").map_or(model, |(name, _)| name))
}

async fn describe(Path(path): Path<String>) -> Response {
    if model_name(&path, "/ready").is_some() {
        return StatusCode::OK.into_response();
    }
    if ["/generate", "/generate_stream", "/stats"].iter().any(|action| path.ends_with(action)) {
        return StatusCode::NOT_FOUND.into_response();
    }
    let dims = |name: &str| if name == "stop_words" { -1 } else { 1 };
    if let Some(name) = model_name(&path, "/config") {
        let tensor = |(name, kind): (&str, &str), is_optional: bool| {
            let data_type = format!("TYPE_{}", kind.replace("BYTES", "STRING"));
            json!({"name": name, "data_type": data_type, "dims": [dims(name)], "optional": is_optional})
        };
        let inputs: Vec<_> =
            INPUTS.into_iter().enumerate().map(|(index, input)| tensor(input, index >= 2)).collect();
        let config = json!({
            "name": name, "backend": "llmbench", "max_batch_size": 1, "parameters": {},
            "input": inputs, "output": OUTPUTS.map(|output| tensor(output, false)),
            "model_transaction_policy": {"decoupled": true},
        });
        return Json(config).into_response();
    }
    let tensor =
        |(name, kind): (&str, &str)| json!({"name": name, "datatype": kind, "shape": [-1, dims(name)]});
    let metadata = json!({
        "name": model_name(&path, ""), "versions": ["1"], "platform": "llmbench",
        "inputs": INPUTS.map(tensor), "outputs": OUTPUTS.map(tensor),
    });
    Json(metadata).into_response()
}

#[derive(Deserialize)]
struct Inputs {
    text_input: String,
    max_tokens: usize,
    stream: Option<bool>,
    min_length: Option<usize>,
    end_id: Option<i64>,
    stop_words: Option<Stop>,
    exclude_input_in_output: Option<bool>,
    return_num_input_tokens: Option<bool>,
    return_num_output_tokens: Option<bool>,
    #[serde(flatten)]
    settings: Settings,
}

type Body = Result<JsonBody<Map<String, Value>>, ApiError>;

async fn generate(State(app): State<Arc<App>>, Path(path): Path<String>, body: Body) -> Response {
    match read(&path, body) {
        Ok((job, format)) => respond(app, job, format).await,
        Err(error) => error.respond_with(error_body(&error)),
    }
}

fn read(path: &str, body: Body) -> Result<(Job, Triton), ApiError> {
    let streamed_model = model_name(path, "/generate_stream");
    let model = streamed_model.or(model_name(path, "/generate"));
    let model = model.ok_or_else(|| {
        ApiError::new(StatusCode::NOT_FOUND, "only generate and generate_stream are served")
    })?;
    let JsonBody(mut fields) = body?;
    if let Some(Value::Object(parameters)) = fields.remove("parameters") {
        fields.extend(parameters);
    }
    let inputs = Inputs::deserialize(Value::Object(fields))
        .map_err(|cause| ApiError::invalid(format!("bad input: {cause}")))?;
    let streams = inputs.stream == Some(true);
    if streams && streamed_model.is_none() {
        return Err(ApiError::invalid("stream is true, so send this request to generate_stream"));
    }
    let mut settings = inputs.settings;
    settings.min_tokens = settings.min_tokens.or(inputs.min_length);
    settings.ignore_eos = settings.ignore_eos.or(inputs.end_id.map(|id| id == -1));
    settings.stop = settings.stop.or(inputs.stop_words);
    let echoes = !streams && inputs.exclude_input_in_output != Some(true);
    let format = Triton {
        model: model.to_owned(),
        echo: if echoes { inputs.text_input.clone() } else { String::new() },
        is_event_stream: streamed_model.is_some(),
        counts_input: inputs.return_num_input_tokens == Some(true),
        tokens_reported: (inputs.return_num_output_tokens == Some(true)).then_some(0),
    };
    let (prompt, max_tokens) = (Prompt::Text(inputs.text_input), Some(inputs.max_tokens));
    Ok((Job { frontend: Frontend::Triton, prompt, max_tokens, streams, settings }, format))
}

fn error_body(error: &ApiError) -> Value {
    json!({"error": error.message})
}

struct Triton {
    model: String,
    /// What goes before the output.
    echo: String,
    is_event_stream: bool,
    counts_input: bool,
    /// The sum of the counts sent so far, if the client asked for them: each event counts only its own tokens.
    tokens_reported: Option<usize>,
}

impl Format for Triton {
    fn piece(&mut self, piece: &Piece, progress: &Progress, events: &mut Events) {
        events.push(self.body(piece, progress));
    }

    fn body(&mut self, piece: &Piece, progress: &Progress) -> Value {
        let mut body = json!({"model_name": self.model, "model_version": "1", "text_output": format!("{}{}", self.echo, piece.text)});
        if self.counts_input {
            body["num_input_tokens"] = progress.prompt_tokens.into();
        }
        if let Some(reported) = &mut self.tokens_reported {
            body["num_output_tokens"] =
                (progress.output_tokens - std::mem::replace(reported, progress.output_tokens)).into();
        }
        body
    }

    fn error(&self, error: &ApiError) -> Value {
        error_body(error)
    }

    fn is_always_event_stream(&self) -> bool {
        self.is_event_stream
    }
}

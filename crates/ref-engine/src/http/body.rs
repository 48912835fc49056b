//! Reads a request's body, within limits on its size, its time and the memory of all bodies together.

use std::sync::Arc;

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;

use super::app::App;
use super::error::ApiError;

const MAX_BODY_BYTES: usize = 8 << 20;
/// What all large bodies may take together while they arrive. Further ones wait their turn.
pub const UPLOAD_BYTES: usize = 8 * MAX_BODY_BYTES;
/// A body of up to this size never waits, so that stuck uploads cannot hold up ordinary prompts.
const SMALL_BODY_BYTES: usize = 64 << 10;
/// Parsing takes about a hundred bytes for each value, however short. A context of token ids comes on top of these.
const SPARE_JSON_VALUES: usize = 100_000;

pub struct WholeBody {
    pub bytes: Vec<u8>,
    share: Option<OwnedSemaphorePermit>,
}

impl FromRequest<Arc<App>> for WholeBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        let limit = app.options.client_timeout;
        tokio::time::timeout(limit, Self::read(request.into_body(), app)).await.map_err(|_| {
            let message = format!("the body took over {limit:?}; send it faster, or fewer large ones at once, or raise --client-timeout");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        })?
    }
}

impl WholeBody {
    async fn read(mut body: Body, app: &App) -> Result<Self, ApiError> {
        let longest = body
            .size_hint()
            .upper()
            .map_or(MAX_BODY_BYTES, |declared| declared.min(MAX_BODY_BYTES as u64) as usize);
        let mut whole = Self { bytes: Vec::new(), share: None };
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|cause| ApiError::invalid(format!("cannot read the body: {cause}")))?;
            let Some(data) = frame.data_ref() else { continue };
            let len = whole.bytes.len() + data.len();
            if len > MAX_BODY_BYTES {
                return Err(too_large(format!("{} MiB", MAX_BODY_BYTES >> 20)));
            }
            if len > SMALL_BODY_BYTES && whole.share.is_none() {
                // All at once, since bodies that each held a part could wait for each other. It is never closed.
                whole.share = Arc::clone(&app.upload_bytes).acquire_many_owned(longest as u32).await.ok();
                whole.bytes.reserve_exact(longest.saturating_sub(whole.bytes.len()));
            }
            whole.bytes.extend_from_slice(data);
        }
        Ok(whole)
    }
}

fn too_large(limit: String) -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over the limit of {limit}"))
}

/// A JSON body under any content type, since `curl -d` sends the wrong one.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<App>> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        let (body, most) = (WholeBody::from_request(request, app).await?, app.context + SPARE_JSON_VALUES);
        if body.bytes.len() > most && count_values(&body.bytes) > most {
            return Err(too_large(format!("{most} JSON values")));
        }
        Json::from_bytes(&body.bytes)
            .map(|Json(body)| Self(body))
            .map_err(|rejection| ApiError::invalid(rejection.body_text()))
    }
}

/// About how many values a JSON text has, without building any. A list or an object counts as several, for its room.
fn count_values(json: &[u8]) -> usize {
    const CONTAINER: usize = 4;
    let (mut count, mut is_in_text, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match (byte, is_in_text) {
            (b'"', _) => is_in_text = !is_in_text,
            (b'\\', true) => _ = bytes.next(),
            (b',', false) => count += 1,
            (b'[' | b'{', false) => count += CONTAINER,
            _ => {}
        }
    }
    count
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_stands_in_a_text_is_not_counted() {
        assert_eq!(super::count_values(br#"{"a,[": [1, 2], "b": "\",{\\", "c": 3}"#), 2 * 4 + 3);
    }
}

//! Reads a request's body.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;

use super::error::ApiError;

pub const MAX_BODY_BYTES: usize = 8 << 20;

/// A JSON body under any content type, since `curl -d` sends the wrong one.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let bytes =
            Bytes::from_request(request, state).await.map_err(|rejection| match rejection.status() {
                status @ StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(
                    status,
                    format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20),
                ),
                status => ApiError::new(status, rejection.body_text()),
            })?;
        Json::from_bytes(&bytes)
            .map(|Json(body)| Self(body))
            .map_err(|rejection| ApiError::invalid(rejection.body_text()))
    }
}

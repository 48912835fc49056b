//! Sends a request over any transport, and reads its reply.

use bytes::Bytes;

use super::connection::{Connection, Request, Transport};
use crate::data::record::{Fault, FaultKind};
use crate::load::protocol::{SIZE_LIMIT, error_text, refusal_text};

pub async fn read(connection: &mut dyn Connection) -> Option<Result<Bytes, Fault>> {
    std::future::poll_fn(|cx| connection.poll_read(cx)).await
}

/// Sends the request; any status but success is a fault, in the server's own words.
pub async fn begin(connection: &mut dyn Connection, request: &Request) -> Result<(), Fault> {
    const LONGEST_ERROR_BODY: usize = 64 << 10;
    let status = connection.send(request).await?;
    if (200..300).contains(&status) {
        return Ok(());
    }
    let mut body = Vec::new();
    while let Some(Ok(bytes)) = read(connection).await {
        body.extend_from_slice(&bytes);
        if body.len() > LONGEST_ERROR_BODY {
            connection.close();
            break;
        }
    }
    let read = if status < 500 { refusal_text } else { error_text };
    let words = read(&String::from_utf8_lossy(&body));
    let reason = || {
        http::StatusCode::from_u16(status)
            .ok()
            .and_then(|code| code.canonical_reason())
            .unwrap_or("no message")
    };
    Err(Fault::new(FaultKind::Http(status), if words.is_empty() { reason() } else { &words }))
}

/// The whole body of a GET, for what lies off the timed path.
pub async fn get(transport: &dyn Transport, route: &str) -> Result<Vec<u8>, Fault> {
    call(transport, route, None).await
}

/// The same for a POST, if there is a `body`.
pub async fn call(transport: &dyn Transport, route: &str, body: Option<Bytes>) -> Result<Vec<u8>, Fault> {
    const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);
    let fetch = async {
        let mut connection = transport.untimed_connection();
        begin(&mut *connection, &Request { route: route.to_owned(), body, headers: http::HeaderMap::new() })
            .await?;
        let mut body = Vec::new();
        while let Some(bytes) = read(&mut *connection).await {
            body.extend_from_slice(&bytes?);
            if body.len() > SIZE_LIMIT {
                return Err(Fault::new(
                    FaultKind::TooLarge,
                    format!("{route} is over {} MiB", SIZE_LIMIT >> 20),
                ));
            }
        }
        Ok(body)
    };
    let late = |_| Err(Fault::new(FaultKind::Timeout, format!("no answer from {route} within {TIMEOUT:?}")));
    tokio::time::timeout(TIMEOUT, fetch).await.unwrap_or_else(late)
}

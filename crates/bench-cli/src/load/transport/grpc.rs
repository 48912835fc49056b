//! gRPC's status, which travels in trailers, or in the headers of a call that was refused at once.

use http::HeaderMap;

use crate::data::record::{Fault, FaultKind};

/// A refusal counts under the HTTP status that gRPC's gateways give it, so that one rule serves both.
pub fn check_headers(headers: &HeaderMap) -> Result<(), Fault> {
    failure(headers).map_or(Ok(()), |(status, words)| Err(Fault::new(FaultKind::Http(status), words)))
}

pub fn check_trailers(trailers: &HeaderMap) -> Result<(), Fault> {
    failure(trailers).map_or(Ok(()), |(_, words)| Err(Fault::new(FaultKind::StreamError, words)))
}

fn failure(fields: &HeaderMap) -> Option<(u16, String)> {
    let code = String::from_utf8_lossy(fields.get("grpc-status")?.as_bytes());
    let status = match &*code {
        "0" => return None,
        "3" | "9" | "11" => 400,
        "4" => 504,
        "5" => 404,
        "7" => 403,
        "8" => 429,
        "12" => 501,
        "14" => 503,
        "16" => 401,
        _ => 500,
    };
    let message = fields.get("grpc-message").map_or(&[][..], |message| message.as_bytes());
    Some((
        status,
        format!("gRPC status {code}: {}", percent_encoding::percent_decode(message).decode_utf8_lossy()),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fields(code: &str) -> HeaderMap {
        [("grpc-status", code), ("grpc-message", "no%20room")]
            .into_iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect()
    }

    #[test]
    fn a_status_other_than_zero_is_a_fault_in_the_servers_words() {
        assert_eq!((check_headers(&HeaderMap::new()), check_trailers(&fields("0"))), (Ok(()), Ok(())));
        assert_eq!(
            check_headers(&fields("14")),
            Err(Fault::new(FaultKind::Http(503), "gRPC status 14: no room"))
        );
        assert_eq!(check_trailers(&fields("13")).unwrap_err().kind, FaultKind::StreamError);
    }
}

//! The id that a server gives its reply, by which the request can be found in the server's log.

use crate::data::{secrets, text};

/// Every API that has an id puts it among the first fields of its first message.
const SEARCHED_BYTES: usize = 1024;
const LONGEST_ID: usize = 128;

/// `opening` is the start of the reply's body, which may end anywhere.
pub fn response_id(opening: &[u8]) -> Option<String> {
    let opening = String::from_utf8_lossy(&opening[..opening.len().min(SEARCHED_BYTES)]);
    let value = opening.split_once(r#""id""#)?.1.trim_start().strip_prefix(':')?;
    let id = value.trim_start().strip_prefix('"')?.split_once('"')?.0;
    (1..=LONGEST_ID).contains(&id.len()).then(|| text::printable(&secrets::redact(id)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::protocol::testing::capture;

    #[test]
    fn real_servers_ids_are_found() {
        for (name, start) in [
            ("vllm/v1_chat_stream_usage", "chatcmpl-"),
            ("vllm/v1_chat_nonstream", "chatcmpl-"),
            ("llama.cpp/chat_stream", "chatcmpl-"),
            ("llama.cpp/responses_stream", "resp_"),
        ] {
            let id = response_id(capture(name).body.as_bytes());
            assert!(id.as_ref().is_some_and(|id| id.starts_with(start)), "{name}: {id:?}");
        }
    }

    #[test]
    fn a_number_or_half_an_id_is_none() {
        for opening in [r#"{"id": 7}"#, r#"{"id": "chat"#, r#"{"id": ""}"#, r#"{"text": "id"}"#] {
            assert_eq!(response_id(opening.as_bytes()), None, "{opening}");
        }
    }
}

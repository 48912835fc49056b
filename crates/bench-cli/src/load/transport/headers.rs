//! Reads the times and counts in a reply's headers.

use std::time::Duration;

use http::header::{DATE, HeaderMap, HeaderValue, RETRY_AFTER};
use jiff::Timestamp;

/// How many seconds the server's clock is ahead of `now`.
pub fn clock_lead_s(headers: &HeaderMap, now: Timestamp) -> Option<i64> {
    Some(date(headers.get(DATE)?)?.as_second() - now.as_second())
}

/// How long the server asks its client to wait. OpenAI and Azure also send the finer `retry-after-ms`.
pub fn retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let number = |value: &HeaderValue, unit_s: f64| {
        Duration::try_from_secs_f64(value.to_str().ok()?.trim().parse::<f64>().ok()? * unit_s).ok()
    };
    if let Some(wait) = headers.get("retry-after-ms").and_then(|value| number(value, 1e-3)) {
        return Some(wait);
    }
    let value = headers.get(RETRY_AFTER)?;
    // A date is on the server's clock, which may not be ours.
    let until =
        || date(value)?.duration_since(headers.get(DATE).and_then(date).unwrap_or(now)).try_into().ok();
    number(value, 1.0).or_else(until)
}

/// The prompt's tokens, which TEI's own routes and TGI's whole replies tell nowhere else.
pub fn input_tokens(headers: &HeaderMap) -> Option<u32> {
    let count = ["x-compute-tokens", "x-prompt-tokens"].into_iter().find_map(|name| headers.get(name))?;
    count.to_str().ok()?.trim().parse().ok().filter(|tokens| *tokens > 0)
}

fn date(value: &HeaderValue) -> Option<Timestamp> {
    jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value.as_bytes()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait_ms(fields: &[(&'static str, &str)]) -> Option<u128> {
        let headers = fields.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        retry_after(&headers.collect(), Timestamp::UNIX_EPOCH).map(|wait| wait.as_millis())
    }

    #[test]
    fn retry_after_is_seconds_milliseconds_or_a_date() {
        let (early, late) = ("Thu, 01 Jan 1970 00:00:02 GMT", "Thu, 01 Jan 1970 00:00:07 GMT");
        assert_eq!(wait_ms(&[("retry-after", "3")]), Some(3000));
        assert_eq!(wait_ms(&[("retry-after", "1"), ("retry-after-ms", "250")]), Some(250));
        assert_eq!(wait_ms(&[("retry-after", late)]), Some(7000));
        assert_eq!(wait_ms(&[("retry-after", late), ("date", early)]), Some(5000));
        assert_eq!(wait_ms(&[("retry-after", early), ("date", late)]), None);
        for nonsense in ["-1", "NaN", "1e999", "soon", ""] {
            assert_eq!(wait_ms(&[("retry-after", nonsense)]), None, "{nonsense}");
        }
    }
}

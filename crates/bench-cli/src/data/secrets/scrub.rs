//! Copies of settings that are safe to save.

use serde_json::Value;

use super::choices::scrub_choices;
use super::command::scrub_command;
use super::find::hide_named_values;
use super::names::names_a_secret;
use super::registry::{REDACTED, redact, redact_in_name};

/// A copy of `json` that is safe to save; the secrets in it are registered.
pub fn scrub_json(json: &Value) -> Value {
    let mut json = json.clone();
    hide_named_values(&mut json);
    without_known_values(json)
}

fn without_known_values(json: Value) -> Value {
    match json {
        Value::String(text) if text != REDACTED => redact(&text).into(),
        Value::Number(number) if redact(&number.to_string()) == REDACTED => REDACTED.into(),
        Value::Array(items) => items.into_iter().map(without_known_values).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .map(|(name, value)| (redact_in_name(&name), without_known_values(value)))
            .collect(),
        other => other,
    }
}

/// Whether two saved values can have been the same. Releases differ in what they redact, which is no difference
/// between runs.
pub fn may_be_equal(first: &Value, second: &Value) -> bool {
    match (first, second) {
        (Value::String(a), Value::String(b)) => a == b || may_hide(a, b) || may_hide(b, a),
        (Value::String(text), Value::Number(_)) | (Value::Number(_), Value::String(text)) => text == REDACTED,
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| may_be_equal(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(name, a)| b.get(name).is_some_and(|b| may_be_equal(a, b)))
        }
        _ => first == second,
    }
}

fn may_hide(redacted: &str, text: &str) -> bool {
    let kept: Vec<&str> = redacted.split(REDACTED).collect();
    let [first, middle @ .., last] = &kept[..] else { return false };
    let inner = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    inner
        .and_then(|inner| middle.iter().try_fold(inner, |rest, part| Some(rest.split_once(part)?.1)))
        .is_some()
}

/// A command line that is safe to save: no key, header value or URL credential, however short.
pub fn scrub_arguments(arguments: impl IntoIterator<Item = String>) -> Vec<String> {
    let arguments: Vec<String> = arguments.into_iter().collect();
    let template = ["--serve", "--engine"].into_iter().find_map(|flag| value_of(flag, &arguments));
    let hide = |flag: &str, value: &str| match flag {
        _ if flag.starts_with("--") && !flag.contains(['=', ' ']) && names_a_secret(flag) => {
            REDACTED.to_owned()
        }
        "--extra-body" | "--extra_body" => {
            match serde_json::from_str(value).map(|body| (scrub_json(&body), body)) {
                Ok((scrubbed, body)) if scrubbed != body => scrubbed.to_string(),
                _ => redact(value),
            }
        }
        "--header" | "-H" => format!("{}: {REDACTED}", value.split([':', '=']).next().unwrap_or_default()),
        "--serve" | "--build" | "--engine" => scrub_command(value),
        "--baseline" | "--candidate"
            if value.trim().contains(char::is_whitespace) || value.contains("{port}") =>
        {
            scrub_command(value)
        }
        "--try" => scrub_choices(template.unwrap_or_default(), value),
        "--url" | "--base-url" | "--metrics-url" | "--baseline" | "--candidate"
            if !value.contains("://") && !value.contains(char::is_whitespace) =>
        {
            redact(without_credentials(&format!("http://{value}")).trim_start_matches("http://"))
        }
        _ => redact(&without_credentials(value)),
    };
    let is_command = |flag: &str| ["--serve", "--build", "--engine"].contains(&flag);
    let mut previous = "";
    let mut scrubbed = Vec::new();
    for argument in &arguments {
        scrubbed.push(match argument.split_once('=') {
            _ if is_command(previous) => hide(previous, argument),
            Some((flag, value)) if flag.starts_with("--") && !flag.contains(' ') => {
                format!("{flag}={}", hide(flag, value))
            }
            _ if argument.len() > 2 && argument.starts_with("-H") => {
                format!("-H{}", hide("-H", &argument[2..]))
            }
            _ => hide(previous, argument),
        });
        previous = argument;
    }
    scrubbed
}

fn value_of<'a>(flag: &str, arguments: &'a [String]) -> Option<&'a str> {
    arguments.iter().enumerate().find_map(|(at, argument)| match argument.strip_prefix(flag)? {
        "" => arguments.get(at + 1).map(String::as_str),
        rest => rest.strip_prefix('='),
    })
}

/// Drops the `user:password@` and the query of a URL; other text is returned as it is.
pub fn without_credentials(text: &str) -> String {
    match url::Url::parse(text) {
        Ok(mut url) if url.has_host() && (text.contains('@') || url.query().is_some()) => {
            let _ = (url.set_username(""), url.set_password(None));
            url.set_query(None);
            url.to_string()
        }
        _ => text.to_owned(),
    }
}

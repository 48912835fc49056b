//! Finds and registers the secrets in headers, shell commands and JSON.

use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use regex::Regex;
use serde_json::Value;

use super::names::{describes_a_secret, names_a_secret};
use super::registry::{REDACTED, SHORTEST_DISTINCTIVE, register, register_suspected};

/// Commands within commands, or JSON within strings, are followed so far.
pub const DEEPEST: usize = 8;
/// No vocabulary is this large, so a smaller number under a name like `bad_token` is a token's id.
const SMALLEST_NUMERIC_TOKEN: f64 = 1e6;

/// Registers a header's value, and the credential inside `Bearer …`. Plain words such as `true` stay readable
/// elsewhere; the value of a header is never written out by llmbench itself.
pub fn register_header(name: &str, value: &str) {
    if names_a_secret(name) {
        register_credential(value);
    } else if value.len() >= SHORTEST_DISTINCTIVE {
        register_suspected(value);
        value
            .split_once(' ')
            .into_iter()
            .for_each(|(_scheme, credential)| register_suspected(credential.trim()));
    }
}

/// The value and its parts, since a server may echo one key of a list, or a cookie without its name.
fn register_credential(value: &str) {
    register(value);
    value.split([',', ';']).for_each(|part| register(part.trim()));
    let parts = value.split(|c: char| c.is_whitespace() || ",;:=&|\"'[]()".contains(c));
    parts.filter(|part| part.len() >= SHORTEST_DISTINCTIVE).for_each(register_suspected);
    if let Some((scheme, credential)) = value.split_once(' ').filter(|(scheme, _)| is_scheme(scheme)) {
        register(credential.trim());
        if scheme.eq_ignore_ascii_case("basic") {
            register_basic(credential.trim());
        }
    }
    // The shell that runs the command will expand it.
    let variable = value.strip_prefix('$').map(|name| name.trim_matches(['{', '}']));
    if let Some((_, expanded)) =
        std::env::vars_os().find(|(name, _)| variable.is_some_and(|wanted| name == wanted))
    {
        register(&expanded.to_string_lossy());
    }
}

fn is_scheme(word: &str) -> bool {
    ["bearer", "basic", "token", "apikey", "api-key", "key"]
        .iter()
        .any(|scheme| word.eq_ignore_ascii_case(scheme))
}

fn register_basic(encoded: &str) {
    let login =
        base64::Engine::decode(&base64::engine::general_purpose::STANDARD, encoded).unwrap_or_default();
    String::from_utf8_lossy(&login)
        .split_once(':')
        .into_iter()
        .for_each(|(_user, password)| register(password));
}

/// Registers what a shell command passes under a secret's name, in flags, variables, headers, URLs and JSON, and the
/// keys that it inherits from the environment.
pub fn register_in_named_places(command: &str) {
    register_in_words(&words_of(command), 0);
    for (name, value) in std::env::vars_os() {
        if names_a_secret(&name.to_string_lossy()) && value.len() >= SHORTEST_DISTINCTIVE {
            register_suspected(&value.to_string_lossy());
        }
    }
}

pub fn register_in_arguments(words: &[String]) {
    register_in_words(words, 0);
}

fn words_of(command: &str) -> Vec<String> {
    shlex::split(command).unwrap_or_else(|| command.split_whitespace().map(str::to_owned).collect())
}

/// A word may hold another command, as after `ssh host` or `sh -c`, or another setting, as in `--env=HF_TOKEN=X`.
fn register_in_words(words: &[String], depth: usize) {
    if depth > DEEPEST {
        return;
    }
    for (at, word) in words.iter().enumerate() {
        let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let setting = word.split_once('=').filter(|(name, _)| is_name(name));
        let (name, value) = setting.map_or((word.as_str(), None), |(name, value)| (name, Some(value)));
        let is_flag = name.starts_with('-') && is_name(name);
        let later = words[at + 1..].iter().map(String::as_str).take_while(|word| is_flag && is_value(word));
        let mut values = value.into_iter().chain(later);
        if is_name(name) && names_a_secret(name) {
            values.next().into_iter().for_each(register_credential);
            // `--api-key A B` gives vLLM two keys.
            values.filter(|_| name.ends_with("key") || name.ends_with('s')).for_each(register_suspected);
        } else if name == "-H" || is_flag && (name.ends_with("header") || name.ends_with("headers")) {
            let headers = values.filter_map(|header| header.split_once([':', '=']));
            let headers = headers.filter(|(_, value)| !value.starts_with("//"));
            headers.for_each(|(name, value)| register_header(name.trim(), value.trim()));
        }
        register_in_text(word, 0, depth);
        match value {
            Some(value) => register_in_words(&words_of(value), depth + 1),
            None if word.contains(char::is_whitespace) => register_in_words(&words_of(word), depth + 1),
            None => {}
        }
    }
}

/// Neither the next flag nor the end of the command.
fn is_value(word: &str) -> bool {
    let is_redirection = word.trim_start_matches(['1', '2']).starts_with(['>', '<']);
    !(word.starts_with(['-', '&', '|', ';']) || word.contains("{port}") || is_redirection)
}

/// Looks for a URL's login, JSON, and `NAME: VALUE` or `NAME=VALUE` with a value of at least `shortest` bytes.
fn register_in_text(text: &str, shortest: usize, depth: usize) {
    /// After a slash or an at sign, a name is a host.
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?i-u)([/@]?[a-z][\w.-]*)\\*["']?\s*[:=]\s*|\b(bearer)\s+"#)
            .expect("the pattern is valid")
    });
    if let Ok(url) = url::Url::parse(text) {
        let login = url.password().or(Some(url.username()).filter(|_| url.scheme().starts_with("http")));
        login.into_iter().for_each(|login| register(&percent_decode_str(login).decode_utf8_lossy()));
    }
    let json = text.replace("{port}", "0");
    let json = json.find(['{', '[']).and_then(|start| serde_json::from_str::<Value>(&json[start..]).ok());
    if let Some(mut json) = json.filter(|_| depth < DEEPEST) {
        return hide_within(&mut json, None, depth + 1);
    }
    for found in NAME.captures_iter(text) {
        let Some(name) = found.get(1).or(found.get(2)).map(|name| name.as_str()) else { continue };
        if name.starts_with(['/', '@']) || !names_a_secret(name) {
            continue;
        }
        let rest = text[found.get_match().end()..].trim_start_matches(['\\', '"', '\'', '[']);
        let rest =
            rest.split_once(' ').filter(|(scheme, _)| is_scheme(scheme)).map_or(rest, |(_, rest)| rest);
        let value =
            rest.split(|c: char| c.is_whitespace() || "\\\"',;&]}".contains(c)).next().unwrap_or_default();
        if value.len() >= shortest {
            register(value);
        }
    }
}

/// Registers and replaces every value that stands under a secret's name, however deep.
pub fn hide_named_values(json: &mut Value) {
    hide_within(json, None, 0);
}

/// `secret` is the name that makes `json` a secret, if one does.
fn hide_within(json: &mut Value, secret: Option<&str>, depth: usize) {
    match json {
        Value::String(text) if secret.is_some() => {
            register_credential(text);
            *json = REDACTED.into();
        }
        Value::String(text) => register_in_text(text, SHORTEST_DISTINCTIVE, depth),
        Value::Number(number) => {
            let is_small = number.as_f64().is_some_and(|number| number < SMALLEST_NUMERIC_TOKEN);
            if secret.is_some_and(|name| !(is_small && name.to_lowercase().contains("token"))) {
                register(&number.to_string());
                *json = REDACTED.into();
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| hide_within(item, secret, depth)),
        Value::Object(fields) => {
            // As in `{"name": "api-key", "value": …}`.
            let label = fields.get("name").and_then(Value::as_str).filter(|name| names_a_secret(name));
            let label = label.map(str::to_owned);
            for (name, value) in fields.iter_mut() {
                let secret = match name.as_str() {
                    // A JSON schema may describe a field named `password` or `key`.
                    _ if is_schema(value) => None,
                    "value" if label.is_some() => label.as_deref(),
                    name if names_a_secret(name) => Some(name),
                    name => secret.filter(|_| !describes_a_secret(name)),
                };
                hide_within(value, secret, depth);
            }
        }
        Value::Null | Value::Bool(_) => {}
    }
}

fn is_schema(value: &Value) -> bool {
    let kind = value["type"].as_str().unwrap_or_default();
    value.get("value").is_none()
        && ["string", "number", "integer", "boolean", "array", "object"].contains(&kind)
}

//! Keeps keys out of every output. A secret is registered where it enters, since a server may echo it anywhere.

use std::sync::RwLock;

pub const REDACTED: &str = "[redacted]";

/// Shorter values would blot out ordinary words and numbers.
const SHORTEST_SECRET: usize = 4;

static SECRETS: RwLock<Vec<String>> = RwLock::new(Vec::new());

pub fn register(secret: &str) {
    let mut secrets = SECRETS.write().unwrap_or_else(|poisoned| poisoned.into_inner());
    if secret.len() >= SHORTEST_SECRET && !secrets.iter().any(|known| known == secret) {
        secrets.push(secret.to_owned());
        // Longest first, or a secret that contains another would be left half readable.
        secrets.sort_by_key(|known| std::cmp::Reverse(known.len()));
    }
}

pub fn redact(text: &str) -> String {
    let secrets = SECRETS.read().unwrap_or_else(|poisoned| poisoned.into_inner());
    secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, REDACTED))
}

/// Whether a flag, variable or JSON key of this name holds a credential.
fn names_a_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let is_count = name.ends_with("per_token") || name.ends_with("per-token");
    ["key", "keys", "token", "secret", "password", "passwd", "authorization"]
        .iter()
        .any(|end| name.ends_with(end))
        && !is_count
}

/// Registers a header's value, and the credential inside `Bearer …`. Plain words such as `true` stay readable
/// elsewhere; the value of a header is never written out by llmbench itself.
pub fn register_header(name: &str, value: &str) {
    if names_a_secret(name) || value.len() >= 8 {
        register(value);
        if let Some((_scheme, credential)) = value.split_once(' ') {
            register(credential.trim());
        }
    }
}

/// Registers what a shell command passes as `--api-key X`, `--token=X` or `HF_TOKEN=X`.
pub fn register_in_command(command: &str) {
    register_in_words(&words_of(command), 0);
}

pub fn register_in_arguments(words: &[String]) {
    register_in_words(words, 0);
}

fn words_of(command: &str) -> Vec<String> {
    shlex::split(command).unwrap_or_else(|| command.split_whitespace().map(str::to_owned).collect())
}

/// A word may hold another command, as after `ssh host` or `sh -c`, or another setting, as in `--env=HF_TOKEN=X`.
fn register_in_words(words: &[String], depth: usize) {
    const DEEPEST: usize = 8;
    let look_into = |text: &str| {
        if depth < DEEPEST {
            register_in_words(&words_of(text), depth + 1)
        }
    };
    for (at, word) in words.iter().enumerate() {
        if let Ok(url) = url::Url::parse(word) {
            url.password().into_iter().for_each(register);
        }
        match word.split_once('=') {
            Some((name, value)) if names_a_secret(name) && !name.contains(char::is_whitespace) => {
                register(value);
                value.split_whitespace().take(1).for_each(register);
            }
            Some((name, value)) if !name.contains(char::is_whitespace) => look_into(value),
            None if word.starts_with('-') && names_a_secret(word) => {
                words
                    .get(at + 1)
                    .filter(|value| !value.starts_with('-'))
                    .into_iter()
                    .for_each(|value| register(value));
            }
            _ => {}
        }
        if word.contains(char::is_whitespace) {
            look_into(word);
        }
    }
}

/// A copy of `json` that is safe to save; the secrets in it are registered.
pub fn scrub_json(json: &serde_json::Value) -> serde_json::Value {
    use serde_json::Value;
    match json {
        Value::Object(fields) => Value::Object(
            fields
                .iter()
                .map(|(name, value)| match value {
                    Value::String(secret) if names_a_secret(name) => {
                        register(secret);
                        (name.clone(), REDACTED.into())
                    }
                    _ => (name.clone(), scrub_json(value)),
                })
                .collect(),
        ),
        Value::Array(items) => Value::Array(items.iter().map(scrub_json).collect()),
        other => other.clone(),
    }
}

/// A command line that is safe to save: no key, header value or URL credential, however short.
pub fn scrub_arguments(arguments: impl IntoIterator<Item = String>) -> Vec<String> {
    let hide = |flag: &str, value: &str| match flag {
        "--api-key" => REDACTED.to_owned(),
        "--header" | "-H" => format!("{}: {REDACTED}", value.split([':', '=']).next().unwrap_or_default()),
        "--url" | "--base-url" | "--metrics-url" | "--baseline" | "--candidate"
            if !value.contains("://") && !value.contains(char::is_whitespace) =>
        {
            redact(without_credentials(&format!("http://{value}")).trim_start_matches("http://"))
        }
        _ => redact(&without_credentials(value)),
    };
    let mut previous = String::new();
    let mut scrubbed = Vec::new();
    for argument in arguments {
        scrubbed.push(match argument.split_once('=') {
            Some((flag, value)) if flag.starts_with("--") && !flag.contains(' ') => {
                format!("{flag}={}", hide(flag, value))
            }
            _ if argument.len() > 2 && argument.starts_with("-H") => {
                format!("-H{}", hide("-H", &argument[2..]))
            }
            _ => hide(&previous, &argument),
        });
        previous = argument;
    }
    scrubbed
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_found_within_a_quoted_command_or_a_setting() {
        for (command, key) in [
            ("ssh host 'vllm serve --api-key nested-one --port {port}'", "nested-one"),
            ("sh -c 'HF_TOKEN=nested-two server'", "nested-two"),
            ("docker run --env=HF_TOKEN=nested-three image", "nested-three"),
        ] {
            register_in_command(command);
            assert!(!redact(command).contains(key), "{}", redact(command));
        }
    }

    #[test]
    fn a_url_without_a_scheme_loses_its_credentials_too() {
        assert_eq!(
            scrub_arguments(["--url", "me:pw@h:1?key=a%2Bb", "--url=h:2"].map(String::from)),
            ["--url", "h:1/", "--url=h:2"]
        );
    }

    #[test]
    fn a_saved_command_line_holds_no_credentials() {
        let line =
            "--api-key k1 --api-key=k2 --header X-Auth:v -HCookie:c --url http://u:p@h/v1?key=z --seed 7";
        assert_eq!(
            scrub_arguments(line.split(' ').map(str::to_owned)).join(" "),
            "--api-key [redacted] --api-key=[redacted] --header X-Auth: [redacted] -HCookie: [redacted] \
             --url http://h/v1 --seed 7"
        );
    }

    #[test]
    fn keys_inside_a_server_command_are_found() {
        let command = "HF_TOKEN=hf_zq81 vllm serve --api-key 'sk zq82' --max-tokens 81920";
        register_in_command(command);
        assert_eq!(
            redact(command),
            "HF_TOKEN=[redacted] vllm serve --api-key '[redacted]' --max-tokens 81920"
        );
    }

    #[test]
    fn keys_inside_an_extra_body_are_found() {
        let saved = scrub_json(&serde_json::json!({"auth": {"api_key": "zq83zq83"}, "top_k": 5}));
        assert_eq!(saved, serde_json::json!({"auth": {"api_key": REDACTED}, "top_k": 5}));
        assert_eq!(redact("bad key zq83zq83"), "bad key [redacted]");
    }
}

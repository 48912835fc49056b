//! The spellings that vLLM's parser takes, rewritten as the one that clap takes. clap's own prefix matching would
//! let llmbench's flags make a prefix ambiguous that is not so in vLLM, and would not say what it could mean.

use std::ffi::{OsStr, OsString};

use clap::Args;
use serde_json::{Value, json};

use super::flags::{BenchServeFlags, OwnFlags};
use crate::data::exit::{Failure, Result};

/// serde_json reads nothing that is nested deeper.
const DEEPEST_KEY: usize = 64;

struct Names {
    vllm: Vec<String>,
    own: Vec<String>,
}

impl Names {
    fn new() -> Self {
        let longs = |command: clap::Command| -> Vec<String> {
            command.get_arguments().filter_map(|flag| flag.get_long().map(str::to_owned)).collect()
        };
        let mut own = longs(OwnFlags::augment_args(clap::Command::default()));
        own.extend(["format", "quiet"].map(String::from));
        let mut vllm = longs(BenchServeFlags::augment_args(clap::Command::default()));
        vllm.retain(|name| !own.contains(name));
        vllm.push("help".into());
        Self { vllm, own }
    }

    fn starting_with(&self, prefix: &str) -> Vec<&str> {
        self.vllm.iter().map(String::as_str).filter(|name| name.starts_with(prefix)).collect()
    }

    /// The whole name for a prefix or a name with underscores. An unknown one is left for clap to report.
    fn resolve(&self, written: &str) -> Result<String> {
        let name = written.replace('_', "-");
        if self.vllm.contains(&name) || self.own.contains(&name) {
            return Ok(name);
        }
        match self.starting_with(&name)[..] {
            [] => Ok(name),
            [only] => Ok(only.to_owned()),
            ref several => Err(Failure::usage(format!(
                "--{written} is ambiguous; it could be --{}",
                several.join(", --")
            ))),
        }
    }
}

/// Whether `vllm bench serve` would take a flag of this name, which has no dashes in front.
pub fn is_vllm_flag(written: &str) -> bool {
    let names = Names::new();
    names.resolve(written).is_ok_and(|name| names.vllm.contains(&name))
}

/// `words` are those after `bench serve`. Each header gets a `--header` of its own, by which its value is known to
/// be a secret.
pub fn normalize(words: impl IntoIterator<Item = OsString>) -> Result<Vec<OsString>> {
    let names = Names::new();
    let (mut words, mut normal, mut body) = (words.into_iter().peekable(), Vec::new(), None);
    while let Some(word) = words.next() {
        let Some((written, value)) = split_flag(&word) else {
            normal.push(word);
            continue;
        };
        let (written, keys) =
            written.split_once('.').map_or((written, None), |(name, keys)| (name, Some(keys)));
        match (names.resolve(written)?.as_str(), keys) {
            ("extra-body", Some(keys)) => {
                let value = value.map(OsStr::to_owned).or_else(|| words.next());
                let value =
                    value.ok_or_else(|| Failure::usage(format!("--extra-body.{keys} needs a value")))?;
                set_field(body.get_or_insert(json!({})), keys, &value.to_string_lossy())?;
            }
            ("header", None) if value.is_none() => {
                while let Some(header) = words.next_if(|next| !next.as_encoded_bytes().starts_with(b"-")) {
                    normal.extend(["--header".into(), header]);
                }
            }
            (name, _) => {
                let mut flag = OsString::from(format!("--{name}"));
                if let Some(value) = value {
                    flag.extend([OsStr::new("="), value]);
                }
                normal.push(if keys.is_some() && !takes_keys(name) { word.clone() } else { flag });
            }
        }
    }
    // As in vLLM, the dotted fields replace a whole --extra-body.
    normal.extend(body.into_iter().flat_map(|body| ["--extra-body".into(), body.to_string().into()]));
    Ok(normal)
}

/// Other flags with dotted keys. They are refused or ignored, so clap need only see their names.
fn takes_keys(name: &str) -> bool {
    ["chat-template-kwargs", "random-mm-limit-mm-per-prompt"].contains(&name)
}

/// The name and the value of `--name` or `--name=value`.
fn split_flag(word: &OsStr) -> Option<(&str, Option<&OsStr>)> {
    use std::os::unix::ffi::OsStrExt;
    let mut parts = word.as_bytes().strip_prefix(b"--")?.splitn(2, |byte| *byte == b'=');
    let name = str::from_utf8(parts.next()?).ok().filter(|name| !name.is_empty())?;
    Some((name, parts.next().map(OsStr::from_bytes)))
}

/// `keys` is a dotted path. With a `+` at its end, the value is a list of texts with commas between them.
fn set_field(body: &mut Value, keys: &str, text: &str) -> Result<()> {
    let (keys, value) = match keys.strip_suffix('+') {
        Some(keys) => (keys, text.split(',').collect()),
        None => (keys, serde_json::from_str(text).unwrap_or_else(|_| Value::from(text))),
    };
    if keys.split('.').count() > DEEPEST_KEY {
        return Err(Failure::usage(format!("--extra-body has a path of more than {DEEPEST_KEY} keys")));
    }
    let field = keys.split('.').fold(body, |parent, key| {
        if !parent.is_object() {
            *parent = json!({});
        }
        &mut parent[key]
    });
    match (field, value) {
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (field, value) => *field = value,
    }
    Ok(())
}

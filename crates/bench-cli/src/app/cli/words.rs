//! The command line as text.

use std::ffi::OsString;

use super::bench_serve;
use crate::data::exit::Result;

/// This process's command line, with the flags of `bench serve` spelled as clap takes them.
pub fn words() -> Result<Vec<OsString>> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    if words.get(1..3).is_some_and(|command| command == ["bench", "serve"]) {
        let flags = bench_serve::normalize(words.split_off(3))?;
        words.extend(flags);
    }
    Ok(words)
}

/// The same as text.
pub fn arguments() -> Vec<String> {
    let rest = words().unwrap_or_default().into_iter().skip(1);
    ["llmbench".to_owned()].into_iter().chain(rest.map(|word| word.to_string_lossy().into_owned())).collect()
}

//! Plays a file, or tells why it is refused.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::app::session::Session;
use crate::data::data_file::DataFile;
use crate::data::exit::Result;
use crate::load::transport::scripted::{Script, Scripted};
use crate::load::workload::{Datasets, Order, ReadOptions, RowRules};

/// What the server takes for each token that is asked for.
pub const TOKEN_MS: u64 = 100;
/// One pixel.
pub const PNG: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGNgZGAAAAAHAALpEtlMAAAAAElFTkSuQmCC";

pub struct Played {
    /// Each request's start in milliseconds, its words and its output length, sorted.
    pub requests: Vec<(u64, u64, u64)>,
    /// In the order of their arrival.
    pub bodies: Vec<Value>,
}

impl Played {
    pub fn starts(&self) -> Vec<u64> {
        self.requests.iter().map(|(start, ..)| *start).collect()
    }
}

pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/samples/files").join(name)
}

pub fn saved(content: impl AsRef<[u8]>) -> tempfile::TempPath {
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&file, content).unwrap();
    file
}

pub fn lines(rows: &[Value]) -> String {
    rows.iter().map(|row| format!("{row}\n")).collect()
}

pub fn words(body: &Value) -> Vec<&str> {
    let contents =
        body["messages"].as_array().unwrap().iter().filter_map(|message| message["content"].as_str());
    contents.flat_map(str::split_whitespace).collect()
}

/// `flags` end in the one that takes the file.
pub fn play(flags: &str, file: &Path) -> Played {
    let bodies = Arc::new(Mutex::new(Vec::new()));
    let seen = bodies.clone();
    let server = Scripted::new(move |_, body| {
        seen.lock().unwrap().push(body.clone());
        let tokens = body["max_tokens"].as_u64().unwrap();
        Script::ok().words(TOKEN_MS, TOKEN_MS, tokens).usage(words(body).len() as u64, tokens).done()
    });
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    let run = runtime.block_on(Session::simulate(&format!("--verbatim {flags} {}", file.display()), server));
    let sample = run.steps[0].sample.iter();
    let mut requests: Vec<_> = sample
        .map(|record| {
            (
                record.start_us / 1000,
                record.input_tokens.unwrap_or(0).into(),
                record.asked_output_tokens.into(),
            )
        })
        .collect();
    requests.sort_unstable();
    Played { requests, bodies: bodies.lock().unwrap().clone() }
}

pub fn play_rows(flags: &str, rows: &[Value]) -> Played {
    play(flags, &saved(lines(rows)))
}

pub fn read(file: &Path, order: Order) -> Result<DataFile> {
    Datasets::default().read(file, ReadOptions::new(order, usize::MAX), &RowRules::default())
}

pub fn refusal(file: &Path, order: Order) -> String {
    read(file, order).unwrap_err().message
}

//! Bad model files and flags are refused by name.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::support::fixture;
use crate::device::{self, Limits};
use crate::model::Model;
use crate::{Error, ServeOptions};

fn open(flags: &str, downloaded: Option<&Path>) -> Result<(), Error> {
    let options = ServeOptions::from_flags(&format!("--device cpu --threads 1 {flags}")).unwrap();
    let model = Model::load(&options.model, downloaded)?;
    device::open(&options, &model, Limits::new(&options, &model)?).map(drop)
}

#[track_caller]
fn assert_refused(result: Result<(), Error>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.is_usage() && error.to_string().contains(expected), "{error}");
}

/// Opens a copy of the Llama fixture in which `file` has been changed.
fn open_changed(file: &str, change: impl FnOnce(&mut Vec<u8>)) -> Result<(), Error> {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixture("llama")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let path = folder.path().join(file);
    let mut bytes = fs::read(&path).unwrap();
    change(&mut bytes);
    fs::write(&path, bytes).unwrap();
    open("", Some(if file.ends_with(".gguf") { &path } else { folder.path() }))
}

fn set(key: &str, value: Value) -> impl FnOnce(&mut Vec<u8>) {
    move |bytes| {
        let mut json: Value = serde_json::from_slice(bytes).unwrap();
        json[key] = value;
        *bytes = json.to_string().into();
    }
}

#[test]
fn bad_flags() {
    assert_refused(open("--model builtin:huge", None), "builtin:tiny");
    assert_refused(open("--model no/such-folder", None), "builtin:tiny");
    assert_refused(open("--ctx 257", Some(&fixture("llama"))), "limit of 256");
    assert_refused(open("--ctx 200 --kv-cells 100", Some(&fixture("llama"))), "--kv-cells");
}

#[test]
fn flags_for_the_other_kind_of_model() {
    let warns = |flags, is_simulated| {
        ServeOptions::from_flags(flags).unwrap().unused_flags_warning(is_simulated).is_some()
    };
    assert!(warns("--sim-drift 1%", false) && warns("--threads 2", true));
    assert!(!warns("--sim-drift 1%", true) && !warns("--threads 2", false));
}

#[test]
fn bad_configurations() {
    for (key, value, expected) in [
        ("model_type", json!("gemma"), "llama, qwen2 and qwen3"),
        ("num_key_value_heads", json!(0), "number of key-value heads"),
        ("num_key_value_heads", json!(3), "number of heads"),
        ("head_dim", json!(24), "head size"),
        ("hidden_size", json!(64), "calls for 285 x 64"),
        ("num_hidden_layers", json!(3), "lacks the tensor model.layers.2"),
        ("vocab_size", json!(u64::MAX), "vocabulary size"),
        ("rope_parameters", json!({"rope_type": "yarn"}), "yarn"),
        ("rope_parameters", json!({"rope_type": "linear"}), "lacks a factor"),
        ("use_sliding_window", json!(true), "sliding window"),
    ] {
        assert_refused(open_changed("config.json", set(key, value)), expected);
    }
}

#[test]
fn damaged_files() {
    const SHARD: &str = "model-00001-of-00002.safetensors";
    for file in ["config.json", "tokenizer.json", SHARD, "model.gguf"] {
        for kept in [0.0, 0.02, 0.9] {
            assert_refused(
                open_changed(file, |bytes| bytes.truncate((bytes.len() as f32 * kept) as usize)),
                file,
            );
        }
    }
    assert_refused(open_changed(SHARD, |bytes| bytes[20_000..30_000].fill(0xff)), "NaN");
    let unknown_decoder = set("decoder", json!({"type": "ByteLevel", "add_prefix_space": 7}));
    assert_refused(open_changed("tokenizer.json", unknown_decoder), "cannot load");
    let outside = set("weight_map", json!({"lm_head.weight": "../other.safetensors"}));
    assert_refused(open_changed("model.safetensors.index.json", outside), "its own folder");
}

#[test]
fn no_damaged_byte_in_a_gguf_header_causes_a_panic() {
    const HEADER_BYTES: usize = 6400;
    let (original, file) =
        (fs::read(fixture("qwen2/model.gguf")).unwrap(), tempfile::NamedTempFile::new().unwrap());
    let open_damaged = |&at: &usize| {
        let mut bytes = original.clone();
        bytes[at] = bytes[at].wrapping_add([1, 0x80, 0xff][at % 3]);
        fs::write(file.path(), bytes).unwrap();
        let opened = open("--slots 1 --kv-cells 16", Some(file.path()));
        assert!(
            !opened.as_ref().is_err_and(|error| error.to_string().contains("it is damaged")),
            "byte {at} panicked"
        );
        opened.is_err()
    };
    assert!((0..HEADER_BYTES).step_by(7).filter(open_damaged).count() > 100);
}

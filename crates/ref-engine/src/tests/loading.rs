//! Bad model files and flags are refused by name.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::support::fixture;
use crate::device;
use crate::model::Model;
use crate::{Error, ServeOptions, preview_model};

fn open(flags: &str, downloaded: Option<&Path>) -> Result<(), Error> {
    let options = ServeOptions::from_flags(&format!("--device cpu --threads 1 {flags}")).unwrap();
    let model = Model::load(&options.model, downloaded)?;
    device::open(&options, &model, None).map(drop)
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
        ("model_type", json!("gemma"), "llama, mistral, qwen2, qwen3 and qwen3_moe"),
        ("num_key_value_heads", json!(0), "number of key-value heads"),
        ("num_key_value_heads", json!(3), "number of heads"),
        ("head_dim", json!(24), "head size"),
        ("hidden_size", json!(64), "calls for 285 x 64"),
        ("num_hidden_layers", json!(3), "lacks the tensor model.layers.2"),
        ("vocab_size", json!(u64::MAX), "vocabulary size"),
        ("rope_parameters", json!({"rope_type": "yarn"}), "yarn"),
        ("rope_parameters", json!({"rope_type": "linear"}), "lacks a factor"),
        ("rope_scaling", json!({"type": "dynamic"}), "dynamic"),
        ("quantization_config", json!({"quant_method": "awq"}), "quantized with awq"),
        ("use_sliding_window", json!(true), "sliding window"),
    ] {
        assert_refused(open_changed("config.json", set(key, value)), expected);
    }
}

#[test]
fn a_mistral_is_served_within_its_sliding_window() {
    assert_refused(open("--ctx 201", Some(&fixture("mistral"))), "limit of 200");
}

#[test]
fn the_start_of_a_file_tells_what_the_engine_lacks() {
    const HEADER_BYTES: usize = 12_000;
    let whole = fs::read(fixture("qwen2/model.gguf")).unwrap();
    let preview = |bytes: &[u8]| preview_model("model.gguf", bytes);
    assert!((0..6000).step_by(61).all(|len| !preview(&whole[..len]).unwrap()));
    assert!(preview(&whole[..HEADER_BYTES]).unwrap());
    let changed = |after: &str, skipped: usize, new: &[u8]| {
        let mut head = whole[..HEADER_BYTES].to_vec();
        let at = head.windows(after.len()).position(|window| window == after.as_bytes()).unwrap();
        head[at + after.len() + skipped..][..new.len()].copy_from_slice(new);
        preview(&head).map(drop)
    };
    // A tensor's type follows its name, its rank and its two sizes. A text follows its key, its type and its length.
    for (number, name) in [(11, "type Q3_K;"), (23, "type IQ4_XS;"), (200, "type 200;")] {
        assert_refused(changed("blk.1.ffn_up.weight", 4 + 16, &[number]), name);
    }
    assert_refused(changed("general.architecture", 4 + 8, b"gemma"), "architecture is \"gemma\"");
    assert_refused(changed("tokenizer.ggml.model", 4 + 8, b"bert"), "tokenizer is \"bert\"");
    assert_refused(preview(b"<!doctype html>").map(drop), "not a whole GGUF");
    assert_refused(preview_model("config.json", br#"{"model_type": "phi3"}"#).map(drop), "phi3");
    assert!(preview_model("config.json", &fs::read(fixture("mistral/config.json")).unwrap()).unwrap());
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

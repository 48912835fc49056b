//! Rebuilds the tokenizer that a GGUF file describes.

use serde_json::{Value, json};

use super::gguf_metadata::Metadata;
use crate::text::{ChatTemplate, Tokenizer};

const CONTROL_TOKEN: i32 = 3;
const USER_DEFINED_TOKEN: i32 = 4;
/// Chat models end their turn with these, also where the file names another token as the end of text.
const TURN_ENDS: [&str; 3] = ["<|im_end|>", "<|eot_id|>", "<|endoftext|>"];

/// The tokenizer, the chat template and the tokens that end an answer.
pub fn load(metadata: &Metadata) -> Result<(Tokenizer, ChatTemplate, Vec<u32>), String> {
    let kind = metadata.text("tokenizer.ggml.model").unwrap_or_default();
    if kind != "gpt2" {
        return Err(format!(
            "its tokenizer is {kind:?}, not byte-level BPE; give this model as a safetensors folder"
        ));
    }
    let strings = |key: &str| -> Result<Vec<_>, _> {
        metadata
            .list(key)
            .iter()
            .map(|value| value.to_string().map_err(|_| format!("{key} holds more than text")))
            .collect()
    };
    let (tokens, merges) = (strings("tokenizer.ggml.tokens")?, strings("tokenizer.ggml.merges")?);
    let id = |role: &str| {
        metadata.count(&format!("tokenizer.ggml.{role}_token_id")).filter(|&id| id < tokens.len())
    };
    let text = |role: &str| id(role).map_or("", |id| tokens[id].as_str());

    let kinds =
        metadata.list("tokenizer.ggml.token_type").iter().map(|kind| kind.to_i32().unwrap_or_default());
    let added = tokens
        .iter()
        .zip(kinds)
        .enumerate()
        .filter(|(_, (_, kind))| [CONTROL_TOKEN, USER_DEFINED_TOKEN].contains(kind));
    let added = added.map(|(id, (token, kind))| {
        json!({"id": id, "content": token, "special": kind == CONTROL_TOKEN,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let family = metadata.text("tokenizer.ggml.pre").unwrap_or("default");
    let is_llama3 = matches!(family, "llama-bpe" | "llama3" | "llama-v3");
    let adds_start = metadata.count("tokenizer.ggml.add_bos_token").map_or(is_llama3, |flag| flag != 0);
    let vocabulary: serde_json::Map<_, _> =
        tokens.iter().enumerate().map(|(id, &token)| (token.clone(), id.into())).collect();
    let described = json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "normalizer": (family == "qwen2").then(|| json!({"type": "NFC"})),
        "pre_tokenizer": pre_tokenizer(family, is_llama3)?,
        "post_processor": id("bos").filter(|_| adds_start).map(|id| start_with(id, text("bos"))),
        "decoder": byte_level(false),
        "model": {"type": "BPE", "ignore_merges": is_llama3, "vocab": vocabulary, "merges": merges},
    })
    .to_string();
    let tokenizer = Tokenizer::from_json(described.as_bytes())?;

    let named = ["eos", "eot", "eom"].into_iter().filter_map(id).map(|id| id as u32);
    let end_tokens = named.chain(TURN_ENDS.iter().filter_map(|token| tokenizer.id_of(token))).collect();
    Ok((
        tokenizer,
        ChatTemplate::new(metadata.text("tokenizer.chat_template"), text("bos"), text("eos")),
        end_tokens,
    ))
}

fn byte_level(splits_words: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits_words})
}

fn pre_tokenizer(family: &str, is_llama3: bool) -> Result<Value, String> {
    let words_with = |digits: &str| {
        let pattern = [
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
            r"[^\r\n\p{L}\p{N}]?\p{L}+",
            digits,
            r" ?[^\s\p{L}\p{N}]+[\r\n]*",
            r"\s*[\r\n]+",
            r"\s+(?!\S)",
            r"\s+",
        ];
        json!([{"type": "Split", "pattern": {"Regex": pattern.join("|")}, "behavior": "Isolated", "invert": false}, byte_level(false)])
    };
    let steps = match family {
        "default" | "gpt-2" => json!([byte_level(true)]),
        "smollm" => json!([{"type": "Digits", "individual_digits": true}, byte_level(true)]),
        "qwen2" | "deepseek-r1-qwen" => words_with(r"\p{N}"),
        _ if is_llama3 => words_with(r"\p{N}{1,3}"),
        _ => {
            return Err(format!(
                "its pre-tokenizer {family:?} is unknown; give this model as a safetensors folder"
            ));
        }
    };
    Ok(json!({"type": "Sequence", "pretokenizers": steps}))
}

fn start_with(id: usize, token: &str) -> Value {
    let sequence = |name: &str| json!({"Sequence": {"id": name, "type_id": 0}});
    json!({
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": token, "type_id": 0}}, sequence("A")],
        "pair": [sequence("A"), sequence("B")],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    })
}

//! Rebuilds the tokenizer that a GGUF file describes.

use serde_json::{Value, json};

use super::metadata::Metadata;
use super::sentencepiece;
use crate::text::{ChatTemplate, Tokenizer};

const NORMAL_TOKEN: i32 = 1;
const UNKNOWN_TOKEN: i32 = 2;
const CONTROL_TOKEN: i32 = 3;
const USER_DEFINED_TOKEN: i32 = 4;
/// Chat models end their turn with these, also where the file names another token as the end of text.
const TURN_ENDS: [&str; 3] = ["<|im_end|>", "<|eot_id|>", "<|endoftext|>"];
const LLAMA3: [&str; 3] = ["llama-bpe", "llama3", "llama-v3"];

/// The tokenizer, the chat template and the tokens that end an answer.
pub fn load(metadata: &Metadata) -> Result<(Tokenizer, ChatTemplate, Vec<u32>), String> {
    let tokens = strings(metadata, "tokenizer.ggml.tokens")?;
    let kinds =
        metadata.list("tokenizer.ggml.token_type").iter().map(|kind| kind.to_i32().unwrap_or_default());
    let kinds: Vec<_> = kinds.chain(std::iter::repeat(NORMAL_TOKEN)).take(tokens.len()).collect();
    let kind = metadata.text("tokenizer.ggml.model").unwrap_or_default();
    let (mut described, usually_adds_start) = match kind {
        "gpt2" => describe_byte_level(metadata)?,
        "llama" => (describe_sentencepiece(metadata, &tokens, &kinds), true),
        _ => {
            return Err(format!(
                "its tokenizer is {kind:?}, neither byte-level BPE nor SentencePiece; give this model as a safetensors folder"
            ));
        }
    };
    let id = |role: &str| {
        let usual = ["bos", "eos"].iter().zip(1..).find(|(usual, _)| kind == "llama" && **usual == role);
        let id = metadata.count(&format!("tokenizer.ggml.{role}_token_id")).or(usual.map(|(_, id)| id));
        id.filter(|&id| id < tokens.len())
    };
    let text = |role: &str| id(role).map_or("", |id| tokens[id]);

    let added = (0..tokens.len())
        .filter(|&id| [UNKNOWN_TOKEN, CONTROL_TOKEN, USER_DEFINED_TOKEN].contains(&kinds[id]));
    let added = added.map(|id| {
        json!({"id": id, "content": tokens[id], "special": kinds[id] != USER_DEFINED_TOKEN,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let adds_start =
        metadata.count("tokenizer.ggml.add_bos_token").map_or(usually_adds_start, |flag| flag != 0);
    described["added_tokens"] = added.collect();
    described["post_processor"] =
        id("bos").filter(|_| adds_start).map(|id| start_with(id, text("bos"))).into();
    described["model"]["vocab"] = tokens.iter().copied().zip(0..).collect();
    let tokenizer = Tokenizer::from_json(described.to_string().as_bytes())?;

    let named = ["eos", "eot", "eom"].into_iter().filter_map(id).map(|id| id as u32);
    let end_tokens = named.chain(TURN_ENDS.iter().filter_map(|token| tokenizer.id_of(token))).collect();
    Ok((
        tokenizer,
        ChatTemplate::new(metadata.text("tokenizer.chat_template"), text("bos"), text("eos")),
        end_tokens,
    ))
}

fn strings<'a>(metadata: &'a Metadata, key: &str) -> Result<Vec<&'a str>, String> {
    let texts = metadata.list(key).iter().map(|value| value.to_string().map(String::as_str));
    texts.collect::<Result<_, _>>().map_err(|_| format!("{key} holds more than text"))
}

/// As in llama.cpp, the text after each special token starts with a space.
fn describe_sentencepiece(metadata: &Metadata, tokens: &[&str], kinds: &[i32]) -> Value {
    const SPACE: &str = "\u{2581}";
    let replace =
        |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let adds_space = metadata.count("tokenizer.ggml.add_space_prefix") != Some(0);
    let prefix = adds_space.then(|| json!({"type": "Prepend", "prepend": SPACE}));
    let normalizers: Vec<_> = prefix.into_iter().chain([replace(" ", SPACE)]).collect();
    let scores = metadata.list("tokenizer.ggml.scores");
    let score = |id: usize| scores.get(id).and_then(|score| score.to_f32().ok()).unwrap_or_default();
    let pieces = (0..tokens.len()).filter(|&id| kinds[id] == NORMAL_TOKEN).map(|id| (tokens[id], score(id)));
    let unknown = kinds.iter().position(|&kind| kind == UNKNOWN_TOKEN).map(|id| tokens[id]);
    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": true, "unk_token": unknown, "merges": sentencepiece::merges(pieces)},
    })
}

/// Also says whether this family begins with its start token.
fn describe_byte_level(metadata: &Metadata) -> Result<(Value, bool), String> {
    let family = metadata.text("tokenizer.ggml.pre").unwrap_or("default");
    let is_tiktoken = LLAMA3.contains(&family) || family == "tekken";
    let described = json!({
        "normalizer": (family == "qwen2").then(|| json!({"type": "NFC"})),
        "pre_tokenizer": pre_tokenizer(family)?,
        "decoder": byte_level(false),
        "model": {"type": "BPE", "ignore_merges": is_tiktoken, "merges": strings(metadata, "tokenizer.ggml.merges")?},
    });
    Ok((described, is_tiktoken))
}

fn byte_level(splits_words: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits_words})
}

fn pre_tokenizer(family: &str) -> Result<Value, String> {
    const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
    const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let split = |words: &str, digits: &str, after_marks: &str| {
        let pattern =
            format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+{after_marks}*|\s*[\r\n]+|\s+(?!\S)|\s+");
        json!([{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}, byte_level(false)])
    };
    let words_with =
        |digits| split(&format!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{LEAD}\p{{L}}+"), digits, r"[\r\n]");
    let steps = match family {
        "default" | "gpt-2" => json!([byte_level(true)]),
        "smollm" => json!([{"type": "Digits", "individual_digits": true}, byte_level(true)]),
        "qwen2" | "deepseek-r1-qwen" => words_with(r"\p{N}"),
        "tekken" => split(&format!("{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"), r"\p{N}", r"[\r\n/]"),
        _ if LLAMA3.contains(&family) => words_with(r"\p{N}{1,3}"),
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

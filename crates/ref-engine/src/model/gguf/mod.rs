//! A model in a GGUF file, or in the numbered parts of one.

mod header;
mod metadata;
mod sentencepiece;
mod tokenizer;

use std::collections::HashMap;
use std::path::Path;

use kernels::{Heads, Matrix};

use self::header::{Header, Unreadable};
use self::metadata::Metadata;
use super::config::{Config, Mixture, check_architecture};
use super::loaded::Model;
use super::stored::{StoredTensor, map_file};
use super::weights::{Checkpoint, Weights};
use crate::Error;

/// Hugging Face's name for each part of a tensor's name, and GGUF's.
const NAMES: [(&str, &str); 16] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate.", "ffn_gate_inp."),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub fn load(path: &Path) -> Result<Model, Error> {
    let Header { metadata, mut tensors } = read_header(path)?;
    let parts = metadata.count("split.count").unwrap_or(1);
    if parts > 1 {
        let ending = |part: usize| format!("-{part:05}-of-{parts:05}.gguf");
        let stem = path.to_str().and_then(|path| path.strip_suffix(&ending(1)));
        let stem = stem.ok_or_else(|| {
            Error::in_file(path)(format!(
                "it is one of {parts} parts; name the one that ends in {}",
                ending(1)
            ))
        })?;
        for part in 2..=parts {
            tensors.extend(read_header(format!("{stem}{}", ending(part)).as_ref())?.tensors);
        }
    }
    let mut config = parse_config(&metadata, &tensors).map_err(Error::in_file(path))?;
    if let Some(divisors) = tensors.get("rope_freqs.weight") {
        let divisors = divisors.map("rope_freqs.weight")?.to_f32();
        config
            .scale_rope(|pair, _| divisors.get(pair).copied().unwrap_or_default())
            .map_err(Error::in_file(path))?;
    }
    let (tokenizer, template, end_tokens) = tokenizer::load(&metadata).map_err(Error::in_file(path))?;
    let interleaved_head =
        (metadata.text("general.architecture") == Some("llama")).then_some(config.heads.size);
    Ok(Model::new(
        Weights::new(config, Tensors { tensors, interleaved_head }),
        tokenizer,
        template,
        end_tokens,
    ))
}

/// See [`super::preview_model`].
pub fn preview(bytes: &[u8]) -> Result<bool, String> {
    match Header::parse(Path::new(""), bytes) {
        Err(Unreadable::Incomplete(_)) if b"GGUF".iter().zip(bytes).all(|(magic, byte)| magic == byte) => {
            Ok(false)
        }
        Err(Unreadable::Incomplete(cause) | Unreadable::Unsupported(cause)) => Err(cause),
        // A later part holds only tensors.
        Ok(header) if header.metadata.count("split.no").is_some_and(|part| part > 0) => Ok(true),
        Ok(Header { metadata, tensors }) => {
            parse_config(&metadata, &tensors).and_then(|_| tokenizer::load(&metadata)).map(|_| true)
        }
    }
}

fn read_header(path: &Path) -> Result<Header, Error> {
    Header::parse(path, &map_file(path)?).map_err(
        |(Unreadable::Incomplete(cause) | Unreadable::Unsupported(cause))| Error::in_file(path)(cause),
    )
}

fn parse_config(metadata: &Metadata, tensors: &HashMap<String, StoredTensor>) -> Result<Config, String> {
    let architecture = metadata.text("general.architecture").unwrap_or_default();
    check_architecture(architecture)?;
    let key = |name: &str| format!("{architecture}.{name}");
    let count = |name: &str| metadata.count(&key(name)).ok_or_else(|| format!("it lacks {}", key(name)));
    let (hidden, query) = (count("embedding_length")?, count("attention.head_count")?);
    let size = count("attention.key_length").unwrap_or(hidden / query.max(1));
    if count("rope.dimension_count").is_ok_and(|turned| turned != size) {
        return Err("the engine has no partial RoPE".into());
    }
    let mixture = match count("expert_count").unwrap_or(0) {
        0 => None,
        experts if architecture == "qwen3moe" => {
            Some(Mixture { experts, used: count("expert_used_count")?, normalises: true })
        }
        _ => return Err("the engine has experts only for qwen3moe".into()),
    };
    let embedding = tensors.get("token_embd.weight").and_then(|tensor| tensor.shape.first().copied());
    let mut config = Config {
        layers: count("block_count")?,
        hidden,
        feed_forward: count(if mixture.is_some() {
            "expert_feed_forward_length"
        } else {
            "feed_forward_length"
        })?,
        mixture,
        heads: Heads { query, key_value: count("attention.head_count_kv").unwrap_or(query), size },
        vocabulary: embedding.unwrap_or(metadata.list("tokenizer.ggml.tokens").len()),
        max_context: count("context_length")?,
        norm_epsilon: metadata.number(&key("attention.layer_norm_rms_epsilon")).unwrap_or(1e-5),
        rope_frequencies: Vec::new(),
        tied_embedding: !tensors.contains_key("output.weight"),
    }
    .checked(metadata.number(&key("rope.freq_base")).unwrap_or(10_000.0).into())?;
    match metadata.text(&key("rope.scaling.type")).unwrap_or("none") {
        "none" => {}
        "linear" => {
            config.scale_rope(|_, _| metadata.number(&key("rope.scaling.factor")).unwrap_or_default())?
        }
        other => return Err(format!("its RoPE scaling is {other:?}; the engine has linear and llama3")),
    }
    config.keep_within(count("attention.sliding_window").ok().filter(|_| architecture == "llama"));
    Ok(config)
}

struct Tensors {
    tensors: HashMap<String, StoredTensor>,
    /// The head size, where the converter has put the two elements of each RoPE pair side by side.
    interleaved_head: Option<usize>,
}

impl Checkpoint for Tensors {
    fn read(&self, name: &str) -> Result<Option<Matrix>, Error> {
        let name = NAMES.iter().fold(name.to_owned(), |name, (theirs, ours)| name.replace(theirs, ours));
        // One tensor holds the same matrix of all of a layer's experts.
        if let Some((layer, rest)) = name.split_once(".mlp.experts.")
            && let Some((expert, part)) = rest.split_once('.')
        {
            let name = format!("{layer}.ffn_{}", part.replace("_proj", "_exps"));
            let own = self.tensors.get(&name).zip(expert.parse().ok());
            return own.map(|(all, expert)| all.slice(expert).map(&name)).transpose();
        }
        let tensor = self.tensors.get(&name).map(|tensor| tensor.map(&name)).transpose()?;
        let is_rotated = name.contains(".attn_q.") || name.contains(".attn_k.");
        let Some(size) = self.interleaved_head.filter(|_| is_rotated) else { return Ok(tensor) };
        let source = |row: usize| row / size * size + row % (size / 2) * 2 + row % size / (size / 2);
        // A tensor of the wrong shape is passed on as it is, to be refused by name.
        Ok(tensor.map(
            |matrix| if matrix.rows().is_multiple_of(size) { matrix.reorder_rows(source) } else { matrix },
        ))
    }
}

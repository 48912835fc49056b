//! A model in one GGUF file.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::{Content, TensorInfo};
use kernels::{Format, Heads, Matrix};

use super::config::check_architecture;
use super::gguf_metadata::Metadata;
use super::weights::{Checkpoint, rows_and_columns};
use super::{Config, Model, Weights, gguf_tokenizer};
use crate::Error;

/// Hugging Face's name for each part of a tensor's name, and GGUF's.
const NAMES: [(&str, &str); 15] = [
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
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub fn load(path: &Path) -> Result<Model, Error> {
    parse(path).map_err(Error::in_file(path))
}

fn parse(path: &Path) -> Result<Model, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let content = Content::read(&mut BufReader::new(file)).map_err(|error| {
        format!("it is not a whole GGUF file ({error}); for safetensors, give their folder")
    })?;
    let metadata = Metadata(content.metadata);
    let architecture = metadata.text("general.architecture").unwrap_or_default();
    check_architecture(architecture)?;
    let mut file = Tensors {
        path: path.to_owned(),
        infos: content.tensor_infos,
        data_offset: content.tensor_data_offset,
        interleaved_head: None,
    };
    let config = parse_config(&metadata, architecture, &file)?;
    file.interleaved_head = (architecture == "llama").then_some(config.heads.size);
    let (tokenizer, template, end_tokens) = gguf_tokenizer::load(&metadata)?;
    Ok(Model::new(Weights::new(config, file), tokenizer, template, end_tokens))
}

fn parse_config(metadata: &Metadata, architecture: &str, file: &Tensors) -> Result<Config, String> {
    let key = |name: &str| format!("{architecture}.{name}");
    let count = |name: &str| metadata.count(&key(name)).ok_or_else(|| format!("it lacks {}", key(name)));
    let (hidden, query) = (count("embedding_length")?, count("attention.head_count")?);
    let size = count("attention.key_length").unwrap_or(hidden / query.max(1));
    if count("rope.dimension_count").is_ok_and(|turned| turned != size)
        || count("expert_count").is_ok_and(|experts| experts > 0)
    {
        return Err("the engine has neither partial RoPE nor experts".into());
    }
    let embedding = file.infos.get("token_embd.weight").and_then(|info| info.shape.dims().first());
    let mut config = Config {
        layers: count("block_count")?,
        hidden,
        feed_forward: count("feed_forward_length")?,
        heads: Heads { query, key_value: count("attention.head_count_kv").unwrap_or(query), size },
        vocabulary: *embedding.ok_or("it lacks token_embd.weight")?,
        max_context: count("context_length")?,
        norm_epsilon: metadata.number(&key("attention.layer_norm_rms_epsilon")).unwrap_or(1e-5),
        rope_frequencies: Vec::new(),
        tied_embedding: !file.infos.contains_key("output.weight"),
    }
    .checked(metadata.number(&key("rope.freq_base")).unwrap_or(10_000.0).into())?;
    match metadata.text(&key("rope.scaling.type")).unwrap_or("none") {
        "none" => {}
        "linear" => {
            config.scale_rope(|_, _| metadata.number(&key("rope.scaling.factor")).unwrap_or_default())?
        }
        other => return Err(format!("its RoPE scaling is {other:?}; the engine has linear and llama3")),
    }
    if let Some(divisors) = file.tensor("rope_freqs.weight")?.map(|row| row.to_f32()) {
        config.scale_rope(|pair, _| divisors.get(pair).copied().unwrap_or_default())?;
    }
    Ok(config)
}

struct Tensors {
    path: PathBuf,
    infos: HashMap<String, TensorInfo>,
    data_offset: u64,
    /// The head size, where the converter has put the two elements of each RoPE pair side by side.
    interleaved_head: Option<usize>,
}

impl Tensors {
    fn tensor(&self, name: &str) -> Result<Option<Matrix>, String> {
        let read = |info| self.read_tensor(info).map_err(|error| format!("tensor {name}: {error}"));
        self.infos.get(name).map(read).transpose()
    }

    fn read_tensor(&self, info: &TensorInfo) -> Result<Matrix, Box<dyn std::error::Error>> {
        let (kind, mut file) = (info.ggml_dtype, File::open(&self.path)?);
        let shape = rows_and_columns(info.shape.dims());
        let shape = shape
            .filter(|&(rows, columns)| rows > 0 && columns > 0 && columns.is_multiple_of(kind.block_size()));
        let (rows, columns) = shape.ok_or("its shape is not a matrix")?;
        let len = (columns / kind.block_size()).saturating_mul(kind.type_size()).saturating_mul(rows);
        let start = self.data_offset.saturating_add(info.offset);
        if start.saturating_add(len as u64) > file.metadata()?.len() {
            return Err("the file ends before it does; download it again".into());
        }
        let format = match kind {
            GgmlDType::F32 => Format::F32,
            GgmlDType::F16 => Format::F16,
            GgmlDType::BF16 => Format::Bf16,
            GgmlDType::Q8_0 => Format::Q8_0,
            _ => return Err(format!("it is {kind:?}; use an F16, BF16, F32 or Q8_0 file").into()),
        };
        let mut bytes = vec![0; len];
        file.seek(SeekFrom::Start(start))?;
        file.read_exact(&mut bytes)?;
        Ok(Matrix::new(format, rows, columns, bytes).ok_or("its size does not match its shape")?)
    }
}

impl Checkpoint for Tensors {
    fn read(&self, name: &str) -> Result<Option<Matrix>, Error> {
        let name = NAMES.iter().fold(name.to_owned(), |name, (theirs, ours)| name.replace(theirs, ours));
        let tensor = self.tensor(&name).map_err(Error::in_file(&self.path))?;
        let is_rotated = name.contains(".attn_q.") || name.contains(".attn_k.");
        let Some(size) = self.interleaved_head.filter(|_| is_rotated) else { return Ok(tensor) };
        let source = |row: usize| row / size * size + row % (size / 2) * 2 + row % size / (size / 2);
        // A tensor of the wrong shape is passed on as it is, to be refused by name.
        Ok(tensor.map(
            |matrix| if matrix.rows().is_multiple_of(size) { matrix.reorder_rows(source) } else { matrix },
        ))
    }
}

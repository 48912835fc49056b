//! A model in Hugging Face's layout: safetensors beside JSON files.

use std::collections::{BTreeSet, HashMap};
use std::f32::consts::TAU;
use std::fs;
use std::path::Path;

use candle_core::DType;
use candle_core::safetensors::SliceSafetensors;
use kernels::{Format, Heads, Matrix};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::config::{Mixture, check_architecture};
use super::stored::{StoredTensor, map_file};
use super::weights::Checkpoint;
use super::{Config, Model, Weights};
use crate::Error;
use crate::text::{ChatTemplate, Tokenizer};

/// What transformers takes for a Mistral whose configuration names none.
const MISTRAL_WINDOW: usize = 4096;

pub fn load(folder: &Path) -> Result<Model, Error> {
    if let Some(missing) =
        ["config.json", "tokenizer.json"].into_iter().find(|file| !folder.join(file).exists())
    {
        return Err(Error::in_file(folder)(format!(
            "it has no {missing}; a model's folder holds config.json, tokenizer.json and safetensors, and a GGUF is named by its file"
        )));
    }
    let config_path = folder.join("config.json");
    let described: Value = read_json(&config_path)?;
    let config = parse_config(&described).map_err(Error::in_file(&config_path))?;

    let tokenizer_path = folder.join("tokenizer.json");
    let json = fs::read(&tokenizer_path).map_err(Error::in_file(&tokenizer_path))?;
    let tokenizer = Tokenizer::from_json(&json).map_err(Error::in_file(&tokenizer_path))?;
    let settings: Value = read_json_if_present(&folder.join("tokenizer_config.json"))?.unwrap_or_default();
    let special =
        |key: &str| settings[key].as_str().or(settings[key]["content"].as_str()).unwrap_or_default();
    let template_path = folder.join("chat_template.jinja");
    let source = template_path
        .exists()
        .then(|| fs::read_to_string(&template_path))
        .transpose()
        .map_err(Error::in_file(&template_path))?;
    let source = source.as_deref().or_else(|| default_template(&settings["chat_template"]));
    let template = ChatTemplate::new(source, special("bos_token"), special("eos_token"));

    let generation: Value = read_json_if_present(&folder.join("generation_config.json"))?.unwrap_or_default();
    let listed = [&described["eos_token_id"], &generation["eos_token_id"]];
    let listed =
        listed.into_iter().flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    let end_tokens = listed
        .filter_map(|id| u32::deserialize(id).ok())
        .chain(tokenizer.id_of(special("eos_token")))
        .collect();

    Ok(Model::new(Weights::new(config, Shards::open(folder)?), tokenizer, template, end_tokens))
}

/// See [`super::preview_model`].
pub fn preview(config: &[u8]) -> Result<bool, String> {
    serde_json::from_slice(config).map_or(Ok(false), |described| parse_config(&described).map(|_| true))
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    serde_json::from_slice(&fs::read(path).map_err(Error::in_file(path))?).map_err(Error::in_file(path))
}

fn read_json_if_present<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    path.exists().then(|| read_json(path)).transpose()
}

fn default_template(templates: &Value) -> Option<&str> {
    let named =
        || templates.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
    templates.as_str().or_else(named)
}

#[derive(Deserialize)]
struct ConfigFile {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
    hidden_act: Option<String>,
    use_sliding_window: Option<bool>,
    rope_theta: Option<f64>,
}

#[derive(Deserialize)]
struct Experts {
    #[serde(alias = "num_local_experts")]
    num_experts: usize,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    #[serde(default)]
    norm_topk_prob: bool,
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Option<Vec<usize>>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Rope {
    rope_theta: Option<f64>,
    rope_type: Option<String>,
    r#type: Option<String>,
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

fn parse_config(described: &Value) -> Result<Config, String> {
    check_architecture(described["model_type"].as_str().unwrap_or_default())?;
    let file = ConfigFile::deserialize(described).map_err(|error| error.to_string())?;
    if file.use_sliding_window == Some(true) || file.hidden_act.is_some_and(|name| name != "silu") {
        return Err("the engine has no sliding window and no activation but SiLU".into());
    }
    if let Some(method) = described["quantization_config"]["quant_method"].as_str() {
        return Err(format!("it is quantized with {method}; take the original weights, or a GGUF file"));
    }
    let experts = (described["model_type"] == "qwen3_moe").then(|| Experts::deserialize(described));
    let experts = experts.transpose().map_err(|error| error.to_string())?;
    if experts.as_ref().is_some_and(|own| {
        own.decoder_sparse_step > Some(1) || own.mlp_only_layers.iter().flatten().count() > 0
    }) {
        return Err("only some of its layers have experts; the engine needs them in all".into());
    }
    // transformers 5 writes the second, and lets the first replace it whole.
    let ropes = [&described["rope_scaling"], &described["rope_parameters"]];
    let rope = ropes.into_iter().find(|rope| rope.as_object().is_some_and(|rope| !rope.is_empty()));
    let rope =
        rope.map(Rope::deserialize).transpose().map_err(|error| error.to_string())?.unwrap_or_default();
    let mut config = Config {
        layers: file.num_hidden_layers,
        hidden: file.hidden_size,
        feed_forward: experts.as_ref().map_or(file.intermediate_size, |own| own.moe_intermediate_size),
        mixture: experts.map(|own| Mixture {
            experts: own.num_experts,
            used: own.num_experts_per_tok,
            normalises: own.norm_topk_prob,
        }),
        heads: Heads {
            query: file.num_attention_heads,
            key_value: file.num_key_value_heads.unwrap_or(file.num_attention_heads),
            size: file.head_dim.unwrap_or(file.hidden_size / file.num_attention_heads.max(1)),
        },
        vocabulary: file.vocab_size,
        max_context: file.max_position_embeddings,
        norm_epsilon: file.rms_norm_eps,
        rope_frequencies: Vec::new(),
        tied_embedding: file.tie_word_embeddings,
    }
    .checked(rope.rope_theta.or(file.rope_theta).unwrap_or(10_000.0))?;
    if described["model_type"] == "mistral" {
        let window = described
            .get("sliding_window")
            .map_or(Some(MISTRAL_WINDOW), |window| usize::deserialize(window).ok());
        config.keep_within(window);
    }
    match rope.rope_type.as_deref().or(rope.r#type.as_deref()).unwrap_or("default") {
        "default" => {}
        "linear" => config.scale_rope(|_, _| rope.factor)?,
        "llama3" => config.scale_rope(|_, frequency| {
            let turns = rope.original_max_position_embeddings * frequency / TAU;
            let kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor))
                .clamp(0.0, 1.0);
            (kept + (1.0 - kept) / rope.factor).recip()
        })?,
        other => return Err(format!("its RoPE scaling is {other:?}; the engine has linear and llama3")),
    }
    Ok(config)
}

/// Each tensor, or why it cannot be used.
struct Shards(HashMap<String, Result<StoredTensor, String>>);

impl Shards {
    fn open(folder: &Path) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }
        let index_path = folder.join("model.safetensors.index.json");
        let files: BTreeSet<_> = match read_json_if_present::<Index>(&index_path)? {
            Some(index) => index.weight_map.into_values().collect(),
            None => ["model.safetensors".to_owned()].into(),
        };
        let mut shards = HashMap::new();
        for file in files {
            if Path::new(&file).file_name() != Some(file.as_ref()) {
                return Err(Error::in_file(&index_path)(format!("{file:?} is not a file of its own folder")));
            }
            let path = folder.join(file);
            let bytes = map_file(&path)?;
            for (name, tensor) in SliceSafetensors::new(&bytes).map_err(Error::in_file(&path))?.tensors() {
                let format = match DType::try_from(tensor.dtype()) {
                    Ok(DType::F32) => Ok(Format::F32),
                    Ok(DType::F16) => Ok(Format::F16),
                    Ok(DType::BF16) => Ok(Format::Bf16),
                    _ => Err(format!(
                        "the model's tensor {name} is {:?}, not F32, F16 or BF16",
                        tensor.dtype()
                    )),
                };
                let start = (tensor.data().as_ptr().addr() - bytes.as_ptr().addr()) as u64;
                let (path, shape) = (path.clone(), tensor.shape().to_vec());
                shards.insert(name, format.map(|format| StoredTensor { path, start, format, shape }));
            }
        }
        Ok(Self(shards))
    }
}

impl Checkpoint for Shards {
    fn read(&self, name: &str) -> Result<Option<Matrix>, Error> {
        self.0.get(name).map(|tensor| tensor.as_ref().map_err(Error::usage)?.map(name)).transpose()
    }
}

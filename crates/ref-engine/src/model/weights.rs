//! A model's weights, in the one form that every device loads.
//!
//! Nothing is read until it is asked for, so a device that converts one layer at a time never holds two
//! copies of the model. Matrices are mapped, in their file's format. Query and key rows are in Hugging Face's order,
//! in which RoPE pairs element `i` of a head with element `i + size / 2`.

use kernels::Matrix;

use super::Config;
use crate::Error;

/// Tensors by their Hugging Face names. A vector is a matrix of one row.
pub(super) trait Checkpoint: Send + Sync {
    fn read(&self, name: &str) -> Result<Option<Matrix>, Error>;
}

pub struct Weights {
    pub config: Config,
    checkpoint: Box<dyn Checkpoint>,
}

/// One transformer block. `M` is a device's own form of a matrix.
pub struct Layer<M = Matrix> {
    pub attention_norm: Vec<f32>,
    /// The query, key and value projections, stacked in that order.
    pub qkv: M,
    /// Their biases, in Qwen2.
    pub qkv_bias: Option<Vec<f32>>,
    /// The norms of each query head and each key head, in Qwen3.
    pub head_norms: Option<[Vec<f32>; 2]>,
    pub attention_output: M,
    pub feed_forward_norm: Vec<f32>,
    /// A row for each expert. Without it there is only one.
    pub router: Option<M>,
    pub experts: Vec<FeedForward<M>>,
}

pub struct FeedForward<M = Matrix> {
    /// The gate projection stacked on the up projection.
    pub gate_up: M,
    pub down: M,
}

impl Layer {
    pub fn convert<M>(self, mut convert: impl FnMut(Matrix) -> Result<M, Error>) -> Result<Layer<M>, Error> {
        Ok(Layer {
            attention_norm: self.attention_norm,
            qkv: convert(self.qkv)?,
            qkv_bias: self.qkv_bias,
            head_norms: self.head_norms,
            attention_output: convert(self.attention_output)?,
            feed_forward_norm: self.feed_forward_norm,
            router: self.router.map(&mut convert).transpose()?,
            experts: (self.experts.into_iter())
                .map(|own| Ok(FeedForward { gate_up: convert(own.gate_up)?, down: convert(own.down)? }))
                .collect::<Result<_, Error>>()?,
        })
    }
}

impl Weights {
    pub(super) fn new(config: Config, checkpoint: impl Checkpoint + 'static) -> Self {
        Self { config, checkpoint: Box::new(checkpoint) }
    }

    /// One row for each token.
    pub fn embedding(&self) -> Result<Matrix, Error> {
        self.matrix("model.embed_tokens.weight", self.config.vocabulary, self.config.hidden)
    }

    pub fn layer(&self, index: usize) -> Result<Layer, Error> {
        let Config { hidden, feed_forward, mixture, heads, .. } = self.config;
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let matrix = |part: &str, rows, columns| self.matrix(&name(&format!("{part}.weight")), rows, columns);
        let vector = |part: &str, len| self.vector(&name(part), len);
        let has = |part: &str| self.checkpoint.read(&name(part)).map(|tensor| tensor.is_some());
        if has("self_attn.o_proj.bias")? || has("mlp.down_proj.bias")? {
            return Err(Error::usage("the engine cannot run a model with biases on its output projections"));
        }
        let qkv_bias = || -> Result<_, Error> {
            let parts = [("q", heads.query_width()), ("k", heads.key_width()), ("v", heads.key_width())];
            let parts = parts.iter().map(|(part, len)| vector(&format!("self_attn.{part}_proj.bias"), *len));
            Ok(parts.collect::<Result<Vec<_>, _>>()?.concat())
        };
        let head_norms = || -> Result<_, Error> {
            Ok([
                vector("self_attn.q_norm.weight", heads.size)?,
                vector("self_attn.k_norm.weight", heads.size)?,
            ])
        };
        let block = |prefix: &str| -> Result<_, Error> {
            let [gate, up] =
                ["gate", "up"].map(|part| matrix(&format!("{prefix}.{part}_proj"), feed_forward, hidden));
            Ok(FeedForward {
                gate_up: gate?.stack(&up?),
                down: matrix(&format!("{prefix}.down_proj"), hidden, feed_forward)?,
            })
        };
        Ok(Layer {
            attention_norm: vector("input_layernorm.weight", hidden)?,
            qkv: matrix("self_attn.q_proj", heads.query_width(), hidden)?
                .stack(&matrix("self_attn.k_proj", heads.key_width(), hidden)?)
                .stack(&matrix("self_attn.v_proj", heads.key_width(), hidden)?),
            qkv_bias: has("self_attn.q_proj.bias")?.then(qkv_bias).transpose()?,
            head_norms: has("self_attn.q_norm.weight")?.then(head_norms).transpose()?,
            attention_output: matrix("self_attn.o_proj", hidden, heads.query_width())?,
            feed_forward_norm: vector("post_attention_layernorm.weight", hidden)?,
            router: mixture.map(|own| matrix("mlp.gate", own.experts, hidden)).transpose()?,
            experts: match mixture {
                Some(own) => (0..own.experts)
                    .map(|expert| block(&format!("mlp.experts.{expert}")))
                    .collect::<Result<_, _>>()?,
                None => vec![block("mlp")?],
            },
        })
    }

    pub fn final_norm(&self) -> Result<Vec<f32>, Error> {
        self.vector("model.norm.weight", self.config.hidden)
    }

    /// The projection to logits, or `None` where that is the embedding.
    pub fn output(&self) -> Result<Option<Matrix>, Error> {
        let read = || self.matrix("lm_head.weight", self.config.vocabulary, self.config.hidden);
        (!self.config.tied_embedding).then(read).transpose()
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>, Error> {
        let values = self.matrix(name, 1, len)?.to_f32();
        if values.iter().all(|value| value.is_finite()) {
            Ok(values)
        } else {
            Err(Error::usage(format!("the model's tensor {name} is infinite or NaN; download it again")))
        }
    }

    fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Matrix, Error> {
        match self.checkpoint.read(name)? {
            Some(matrix) if (matrix.rows(), matrix.columns()) == (rows, columns) => Ok(matrix),
            Some(matrix) => Err(Error::usage(format!(
                "the model's tensor {name} is {} x {}, but its configuration calls for {rows} x {columns}",
                matrix.rows(),
                matrix.columns()
            ))),
            None => Err(Error::usage(format!("the model lacks the tensor {name}; is a file missing?"))),
        }
    }
}

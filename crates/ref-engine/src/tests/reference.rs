//! The forward pass in candle's f32 tensors, with no cache and none of our kernels.

use candle_core::{D, Device, Result, Tensor};
use kernels::Matrix;

use crate::model::{Config, Layer, Weights};

/// The logits after each token.
pub fn logits(weights: &Weights, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
    let (config, embedding) = (&weights.config, weights.embedding().unwrap());
    let mut residual = tensor(&embedding)?.index_select(&Tensor::new(tokens, &Device::Cpu)?, 0)?;
    for index in 0..config.layers {
        let layer = weights.layer(index).unwrap();
        residual = (attention(config, &layer, &norm(config, &residual, &layer.attention_norm)?)? + residual)?;
        residual =
            (feed_forward(config, &layer, &norm(config, &residual, &layer.feed_forward_norm)?)? + residual)?;
    }
    let output = weights.output().unwrap().unwrap_or(embedding);
    project(&norm(config, &residual, &weights.final_norm().unwrap())?, &output)?.to_vec2()
}

/// Every expert computes every token, and those that were not picked weigh nothing.
fn feed_forward(config: &Config, layer: &Layer, input: &Tensor) -> Result<Tensor> {
    let each = layer.experts.iter().map(|expert| {
        let gate_up = project(input, &expert.gate_up)?.chunk(2, 1)?;
        project(&(gate_up[0].silu()? * &gate_up[1])?, &expert.down)
    });
    let all = Tensor::stack(&each.collect::<Result<Vec<_>>>()?, 1)?;
    let Some((router, mixture)) = layer.router.as_ref().zip(config.mixture) else { return all.sum(1) };
    let weights = project(input, router)?.exp()?;
    let least = weights.sort_last_dim(false)?.0.narrow(1, mixture.used - 1, 1)?;
    let picked = (weights.broadcast_ge(&least)?.to_dtype(weights.dtype())? * &weights)?;
    let total = if mixture.normalises { &picked } else { &weights }.sum_keepdim(1)?;
    all.broadcast_mul(&picked.broadcast_div(&total)?.unsqueeze(2)?)?.sum(1)
}

fn tensor(matrix: &Matrix) -> Result<Tensor> {
    Tensor::from_vec(matrix.to_f32(), (matrix.rows(), matrix.columns()), &Device::Cpu)
}

fn project(input: &Tensor, matrix: &Matrix) -> Result<Tensor> {
    input.matmul(&tensor(matrix)?.t()?)
}

fn norm(config: &Config, input: &Tensor, weight: &[f32]) -> Result<Tensor> {
    let rms = (input.sqr()?.mean_keepdim(D::Minus1)? + f64::from(config.norm_epsilon))?.sqrt()?;
    input.broadcast_div(&rms)?.broadcast_mul(&Tensor::new(weight, &Device::Cpu)?)
}

fn rotate(config: &Config, head: &Tensor) -> Result<Tensor> {
    let positions = Tensor::arange(0f32, head.dim(0)? as f32, &Device::Cpu)?.unsqueeze(1)?;
    let angles = positions.broadcast_mul(&Tensor::new(&config.rope_frequencies[..], &Device::Cpu)?)?;
    let (halves, cos, sin) = (head.chunk(2, 1)?, angles.cos()?, angles.sin()?);
    let front = ((&halves[0] * &cos)? - (&halves[1] * &sin)?)?;
    let back = ((&halves[1] * &cos)? + (&halves[0] * &sin)?)?;
    Tensor::cat(&[front, back], 1)
}

fn attention(config: &Config, layer: &Layer, input: &Tensor) -> Result<Tensor> {
    let (heads, tokens) = (config.heads, input.dim(0)?);
    let mut qkv = project(input, &layer.qkv)?;
    if let Some(bias) = &layer.qkv_bias {
        qkv = qkv.broadcast_add(&Tensor::new(&bias[..], &Device::Cpu)?)?;
    }
    let part = |index: usize| qkv.narrow(1, index * heads.size, heads.size)?.contiguous();
    let turned = |index: usize| match &layer.head_norms {
        Some(norms) => {
            rotate(config, &norm(config, &part(index)?, &norms[usize::from(index >= heads.query)])?)
        }
        None => rotate(config, &part(index)?),
    };
    let causal = Tensor::tril2(tokens, candle_core::DType::F32, &Device::Cpu)?.log()?;
    let attend = |head: usize| {
        let key_head = heads.query + head / (heads.query / heads.key_value);
        let scores =
            ((turned(head)?.matmul(&turned(key_head)?.t()?)? / (heads.size as f64).sqrt())? + &causal)?;
        let weights = scores.broadcast_sub(&scores.max_keepdim(1)?)?.exp()?;
        weights.broadcast_div(&weights.sum_keepdim(1)?)?.matmul(&part(key_head + heads.key_value)?)
    };
    let attended = (0..heads.query).map(attend).collect::<Result<Vec<_>>>()?;
    project(&Tensor::cat(&attended, 1)?, &layer.attention_output)
}

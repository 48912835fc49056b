//! The shape of a model.

use kernels::{Heads, MAX_COLUMNS};

#[derive(Debug, Clone)]
pub struct Config {
    pub layers: usize,
    pub hidden: usize,
    /// Of one expert, where there are several.
    pub feed_forward: usize,
    pub mixture: Option<Mixture>,
    pub heads: Heads,
    pub vocabulary: usize,
    pub max_context: usize,
    pub norm_epsilon: f32,
    /// Radians a position for each of the `heads.size / 2` pairs of a head, with any scaling applied.
    pub rope_frequencies: Vec<f32>,
    /// Whether the embedding is also the output projection.
    pub tied_embedding: bool,
}

/// Each layer has `experts` feed-forward blocks, of which a router picks `used` for a token.
#[derive(Debug, Clone, Copy)]
pub struct Mixture {
    pub experts: usize,
    pub used: usize,
    /// The picked experts' weights add up to one.
    pub normalises: bool,
}

impl Config {
    /// How many weights of all layers' matrices a token meets.
    pub fn layer_weights(&self) -> usize {
        self.layers
            * self.hidden
            * (self.heads.qkv_width()
                + self.heads.query_width()
                + 3 * self.feed_forward * self.mixture.map_or(1, |own| own.used))
    }

    /// Checks the sizes, which come from a file, and fills in unscaled `rope_frequencies`.
    pub(super) fn checked(mut self, rope_base: f64) -> Result<Self, String> {
        let Heads { query, key_value, size } = self.heads;
        let (experts, used) = self.mixture.map_or((1, 1), |own| (own.experts, own.used));
        for (name, value, step, most) in [
            ("number of experts", experts, 1, 1024),
            ("number of experts a token", used, 1, experts),
            ("number of layers", self.layers, 1, 1024),
            ("hidden size", self.hidden, 2, MAX_COLUMNS),
            ("feed-forward size", self.feed_forward, 2, MAX_COLUMNS),
            ("vocabulary size", self.vocabulary, 1, 1 << 22),
            ("context length", self.max_context, 1, 1 << 30),
            ("head size", size, 16, 256),
            ("number of key-value heads", key_value, 1, 256),
            ("number of heads", query, key_value, 256),
        ] {
            if value == 0 || value > most || !value.is_multiple_of(step) {
                return Err(format!(
                    "its {name} is {value}; the engine needs a multiple of {step} up to {most}"
                ));
            }
        }
        if !(rope_base >= 1.0 && self.norm_epsilon > 0.0) {
            return Err("its RoPE base must be at least 1 and its norm epsilon above 0".into());
        }
        self.rope_frequencies =
            (0..size / 2).map(|pair| rope_base.powf(-2.0 * pair as f64 / size as f64) as f32).collect();
        Ok(self)
    }

    /// Within its window, attention that slides is ordinary attention.
    pub(super) fn keep_within(&mut self, sliding_window: Option<usize>) {
        self.max_context = sliding_window
            .filter(|&window| window > 0)
            .map_or(self.max_context, |window| window.min(self.max_context));
    }

    /// Stretches each pair's wavelength by its divisor.
    pub(super) fn scale_rope(&mut self, divisor: impl Fn(usize, f32) -> f32) -> Result<(), String> {
        for (pair, frequency) in self.rope_frequencies.iter_mut().enumerate() {
            *frequency /= divisor(pair, *frequency);
            if !frequency.is_finite() {
                return Err("its RoPE scaling lacks a factor".into());
            }
        }
        Ok(())
    }
}

pub(super) fn check_architecture(name: &str) -> Result<(), String> {
    match name {
        "llama" | "mistral" | "qwen2" | "qwen3" | "qwen3_moe" | "qwen3moe" => Ok(()),
        _ => Err(format!(
            "its architecture is {name:?}; the engine runs llama, mistral, qwen2, qwen3 and qwen3_moe"
        )),
    }
}

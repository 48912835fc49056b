//! The two models that need no files.

use kernels::{Heads, Matrix};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::weights::Checkpoint;
use super::{Config, Model, Weights};
use crate::Error;
use crate::text::{ChatTemplate, Tokenizer, words};

const TEMPLATE: &str =
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:";

/// Wide feed-forward blocks and narrow heads give attention about the share of the work that it has in a
/// real model, so that a unified cache slows it by a like factor.
const LAYERS: usize = 4;
const HIDDEN: usize = 256;
const FEED_FORWARD: usize = 1536;
const HEADS: Heads = Heads { query: 2, key_value: 1, size: 32 };

pub fn simulated() -> Model {
    Model {
        weights: None,
        tokenizer: Tokenizer::Words,
        template: ChatTemplate::new(Some(TEMPLATE), "", ""),
        end_tokens: vec![words::END],
        vocabulary: words::VOCABULARY,
        max_context: 1 << 20,
    }
}

/// A Llama of six million seeded weights.
pub fn tiny() -> Model {
    let pairs = HEADS.size / 2;
    let config = Config {
        layers: LAYERS,
        hidden: HIDDEN,
        feed_forward: FEED_FORWARD,
        mixture: None,
        heads: HEADS,
        vocabulary: words::VOCABULARY,
        max_context: 1 << 15,
        norm_epsilon: 1e-5,
        rope_frequencies: (0..pairs).map(|pair| 100_000f32.powf(-(pair as f32) / pairs as f32)).collect(),
        tied_embedding: false,
    };
    Model { max_context: config.max_context, weights: Some(Weights::new(config, Seeded)), ..simulated() }
}

struct Seeded;

impl Checkpoint for Seeded {
    fn read(&self, name: &str) -> Result<Option<Matrix>, Error> {
        // Large queries make attention sharp, so that the output depends on the whole context.
        let (rows, columns, gain) =
            match name.strip_suffix(".weight").and_then(|name| name.rsplit('.').next()) {
                Some("norm" | "input_layernorm" | "post_attention_layernorm") => {
                    return Ok(Some(Matrix::from_f32(HIDDEN, &[1.0; HIDDEN])));
                }
                Some("embed_tokens") => (words::VOCABULARY, HIDDEN, 16.0),
                Some("lm_head") => (words::VOCABULARY, HIDDEN, 2.0),
                Some("q_proj") => (HEADS.query_width(), HIDDEN, 3.0),
                Some("k_proj" | "v_proj") => (HEADS.key_width(), HIDDEN, 1.0),
                Some("o_proj") => (HIDDEN, HEADS.query_width(), 1.0),
                Some("gate_proj" | "up_proj") => (FEED_FORWARD, HIDDEN, 1.0),
                Some("down_proj") => (HIDDEN, FEED_FORWARD, 1.0),
                _ => return Ok(None),
            };
        let mut random = ChaCha8Rng::seed_from_u64(words::hash(name));
        let bound = gain * (3.0 / columns as f32).sqrt();
        let mut values: Vec<_> =
            (0..rows * columns).map(|_| bound * (2.0 * random.random::<f32>() - 1.0)).collect();
        if name == "lm_head.weight" {
            // A logit of zero is never the largest, so that greedy answers run to their limit.
            values[words::END as usize * columns..][..columns].fill(0.0);
        }
        Ok(Some(Matrix::from_f32(columns, &values)))
    }
}

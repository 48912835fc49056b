//! A simulated server's speed, size, noise and defect, all drawn from one seed.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Times are in milliseconds.
#[derive(Clone, Debug)]
pub struct Profile {
    pub seed: u64,
    pub step_ms: f64,
    pub prefill_ms: f64,
    pub decode_ms: f64,
    /// The cells at which attention costs a token as much as the rest of the model.
    pub attention_cells: f64,
    pub chunk: usize,
    pub slots: usize,
    pub context: usize,
    pub lists_context: bool,
    pub template: usize,
    pub tokens_per_word: f64,
    pub counts_cached: bool,
    /// Above 1 with speculative decoding.
    pub tokens_a_step: usize,
    pub round_trip_ms: f64,
    /// Each step varies evenly by up to this share.
    pub jitter: f64,
    /// The mean time between pauses of the whole server, which last 20 to 300 ms.
    pub pause_every_ms: f64,
    /// A neighbour slows the server by this factor, for seconds at a time.
    pub neighbour: f64,
    /// The first step takes this much longer.
    pub cold_ms: f64,
    pub defect: Defect,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    None,
    FewSlots,
    /// With flash attention, only decoding pays for the other slots' cells.
    UnifiedCache {
        is_used: bool,
        flash: bool,
    },
    Drift {
        per_request: f64,
        per_second: f64,
    },
    Buffer {
        tokens: usize,
    },
    SlowFrontend {
        token_ms: f64,
    },
    OutputCap {
        tokens: usize,
    },
    NoPrefixReuse,
    /// A proxy in front answers with another request's cache entry.
    FalseHits,
    WholePrefill,
    Truncation {
        tokens: usize,
    },
    Nagle,
    IgnoredHangUps,
}

fn log_uniform(rng: &mut impl Rng, low: f64, high: f64) -> f64 {
    rng.random_range(low.ln()..high.ln()).exp()
}

fn pick<T: Copy>(rng: &mut impl Rng, choices: &[T]) -> T {
    *choices.choose(rng).unwrap()
}

impl Profile {
    /// A server with the defect that `code` names; any other code gives a healthy one.
    pub fn draw(code: &str, seed: u64) -> Self {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        rng.set_stream(code.bytes().map(u64::from).sum());
        let prefill_ms = log_uniform(rng, 0.02, 3.0);
        let is_gpu = prefill_ms < 0.3;
        let mut profile = Self {
            seed: rng.random(),
            step_ms: if is_gpu { log_uniform(rng, 4.0, 30.0) } else { log_uniform(rng, 10.0, 60.0) },
            prefill_ms,
            decode_ms: prefill_ms * rng.random_range(1.0..2.0),
            attention_cells: if is_gpu { log_uniform(rng, 6e3, 16e3) } else { log_uniform(rng, 2e3, 5e3) },
            chunk: pick(rng, if prefill_ms < 0.1 { &[512, 1024, 2048] } else { &[128, 256, 512] }),
            slots: pick(rng, &[32, 48, 64, 128, 256]),
            context: pick(rng, if is_gpu { &[8192, 32_768, 131_072] } else { &[2048, 4096, 8192] }),
            lists_context: rng.random_bool(0.6),
            template: rng.random_range(0..35),
            tokens_per_word: pick(rng, &[1.0, 1.0, 1.15, 1.4]),
            counts_cached: rng.random_bool(0.5),
            tokens_a_step: pick(rng, &[1, 1, 1, 1, 3]),
            round_trip_ms: pick(rng, &[0.0, 0.0, 2.0, 20.0, 80.0]),
            jitter: pick(rng, &[0.01, 0.05, 0.15, 0.3]),
            pause_every_ms: pick(rng, &[1e9, 10e3, 3e3]),
            neighbour: if rng.random_bool(0.33) { rng.random_range(1.2..2.0) } else { 1.0 },
            cold_ms: pick(rng, &[0.0, 1500.0]),
            defect: Defect::None,
        };
        profile.defect = profile.inject(code, rng);
        profile
    }

    fn inject(&mut self, code: &str, rng: &mut impl Rng) -> Defect {
        match code {
            "queueing" => {
                self.slots = pick(rng, &[1, 2, 3, 4, 6, 8, 12, 16, 24]);
                Defect::FewSlots
            }
            "slot-pollution" => {
                self.slots =
                    pick(rng, if self.prefill_ms < 0.3 { &[4, 8, 15, 32, 64] } else { &[3, 4, 6, 8, 15] });
                Defect::UnifiedCache { is_used: rng.random_bool(0.5), flash: rng.random_bool(0.25) }
            }
            "drift" if rng.random_bool(0.5) => {
                Defect::Drift { per_request: log_uniform(rng, 0.002, 0.02), per_second: 0.0 }
            }
            "drift" => Defect::Drift { per_request: 0.0, per_second: log_uniform(rng, 0.01, 0.05) },
            "buffered-stream" => {
                Defect::Buffer { tokens: pick(rng, &[12, 16, 32, 64, usize::MAX, usize::MAX]) }
            }
            "streaming-penalty" => {
                // The frontend carries 15% to 60% of what the engine makes for 32 users.
                let token_ms = (self.step_ms / 32.0 + self.decode_ms) / self.tokens_a_step as f64;
                Defect::SlowFrontend { token_ms: token_ms / rng.random_range(0.15..0.6) }
            }
            "short-output" => Defect::OutputCap { tokens: rng.random_range(16..40) },
            "prefix-cache-miss" => Defect::NoPrefixReuse,
            "prefix-cache-hit" => {
                self.counts_cached = true;
                Defect::FalseHits
            }
            "prefill-stall" => Defect::WholePrefill,
            "truncated-prompt" => {
                Defect::Truncation { tokens: pick(rng, &[512, 1024, 2048, 4096]).min(self.context) }
            }
            "delayed-ack" => {
                // The wait ends 40 ms after the headers, so only a quicker first token can be held by it.
                (self.step_ms, self.prefill_ms) = (self.step_ms.min(15.0), self.prefill_ms.min(0.15));
                self.round_trip_ms = self.round_trip_ms.min(20.0);
                Defect::Nagle
            }
            "abandoned-work" => {
                self.slots =
                    pick(rng, if self.prefill_ms < 0.3 { &[4, 16, 64, 128, 256] } else { &[1, 2, 4, 8, 32] });
                Defect::IgnoredHangUps
            }
            _ => Defect::None,
        }
    }

    /// Whether the server truly has what `code` names. Few slots are a cap, whatever else is wrong.
    pub fn has(&self, given: &str, code: &str) -> bool {
        code == given || (code == "queueing" && self.slots < 32)
    }
}

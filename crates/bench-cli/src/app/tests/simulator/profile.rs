//! A simulated server's speed, size, noise, surroundings and defects, all drawn from one seed.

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
    /// When they run out, the youngest request is preempted, and later computed again.
    pub kv_tokens: usize,
    /// Its prefix cache keeps so many.
    pub remembered_prompts: usize,
    pub context: usize,
    pub lists_context: bool,
    pub template: usize,
    pub tokens_per_word: f64,
    pub counts_cached: bool,
    /// A separate prefill hands the whole prompt over, which the decoder counts as cached.
    pub counts_all_as_cached: bool,
    /// Above 1 with speculative decoding.
    pub tokens_a_step: usize,
    pub round_trip_ms: f64,
    /// Each step varies evenly by up to this share.
    pub jitter: f64,
    /// The mean time between hiccups of the whole server, which last 10 to 100 ms.
    pub pause_every_ms: f64,
    /// A neighbour slows the server by this factor, for seconds at a time.
    pub neighbour: f64,
    /// The first step takes this much longer.
    pub cold_ms: f64,
    /// Behind a router that sends one prefix to one of them, and deals out the rest in turn.
    pub replicas: usize,
    /// Other clients' requests a second.
    pub others_per_s: f64,
    pub defects: Vec<Injected>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Injected {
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
    BlockingTokenizer {
        token_ms: f64,
    },
    OutputCap {
        tokens: usize,
    },
    NoPrefixReuse,
    WholePrefill,
    Truncation {
        tokens: usize,
    },
    Nagle,
    IgnoredHangUps,
    /// A request is admitted only if its whole answer will fit, so none is preempted.
    ReservedCache,
    Cliff {
        above: usize,
        slowdown: f64,
    },
    Pauses {
        every_ms: f64,
        ms: f64,
    },
    Throttle {
        after_ms: f64,
        slowdown: f64,
    },
    Sleep {
        after_ms: f64,
        waking_ms: f64,
    },
    /// Above so many running requests, this share of those that begin gets garbage, or else another's marker.
    Corruption {
        above: usize,
        share: f64,
        leaks: bool,
    },
    SlowReplica {
        slowdown: f64,
    },
    BlindRouter {
        is_random: bool,
    },
    RateLimit {
        per_s: f64,
        burst: f64,
        status: u16,
    },
    Timeout {
        ms: f64,
    },
    Failures {
        share: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strength {
    Mild,
    Moderate,
    Gross,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Surroundings {
    Plain,
    Replicas,
    SlowLink,
    OtherTraffic,
    NoisyMachine,
}

/// What the simulation can give a server, by the code of its finding.
pub const FAULTS: [&str; 23] = [
    "errors",
    "rate-limited",
    "stream-cut",
    "uneven-replicas",
    "slot-pollution",
    "drift",
    "buffered-stream",
    "short-output",
    "delayed-ack",
    "prefix-cache-miss",
    "cache-blind-routing",
    "queueing",
    "kv-pressure",
    "batch-cliff",
    "corrupt-output",
    "streaming-penalty",
    "prefill-stall",
    "frontend-blocked",
    "throttling",
    "cold-start",
    "abandoned-work",
    "truncated-prompt",
    "periodic-pauses",
];

fn log_uniform(rng: &mut impl Rng, low: f64, high: f64) -> f64 {
    rng.random_range(low.ln()..high.ln()).exp()
}

fn pick<T: Copy>(rng: &mut impl Rng, choices: &[T]) -> T {
    *choices.choose(rng).unwrap()
}

impl Profile {
    /// A server on its own with the gross form of the fault that `code` names; any other code gives a healthy one.
    pub fn draw(code: &str, seed: u64) -> Self {
        Self::healthy(seed).with(code, Strength::Gross)
    }

    /// Four in five are at a GPU's speed.
    pub fn healthy(seed: u64) -> Self {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let is_gpu = rng.random_bool(0.8);
        let prefill_ms = if is_gpu { log_uniform(rng, 0.03, 0.3) } else { log_uniform(rng, 0.5, 2.0) };
        Self {
            seed: rng.random(),
            step_ms: if is_gpu { log_uniform(rng, 8.0, 35.0) } else { log_uniform(rng, 20.0, 60.0) },
            prefill_ms,
            decode_ms: prefill_ms * rng.random_range(0.6..1.5),
            attention_cells: if is_gpu { log_uniform(rng, 6e3, 16e3) } else { log_uniform(rng, 2e3, 5e3) },
            chunk: pick(rng, if is_gpu { &[512, 2048, 2048] } else { &[128, 256, 512] }),
            slots: pick(rng, if is_gpu { &[256, 256, 1024] } else { &[128, 256, 256] }),
            kv_tokens: log_uniform(rng, 2e5, 1e6) as usize,
            context: pick(rng, if is_gpu { &[8192, 32_768, 131_072] } else { &[4096, 8192, 8192] }),
            lists_context: rng.random_bool(0.7),
            template: rng.random_range(0..35),
            tokens_per_word: pick(rng, &[1.0, 1.0, 1.15, 1.4]),
            counts_cached: rng.random_bool(0.5),
            counts_all_as_cached: rng.random_bool(0.1),
            tokens_a_step: pick(rng, &[1, 1, 1, 1, 1, 3]),
            round_trip_ms: pick(rng, &[0.0, 0.0, 2.0, 10.0]),
            jitter: pick(rng, &[0.01, 0.05, 0.1]),
            pause_every_ms: pick(rng, &[1e9, 1e9, 15e3]),
            neighbour: 1.0,
            cold_ms: pick(rng, &[0.0, 1500.0]),
            replicas: 1,
            others_per_s: 0.0,
            remembered_prompts: 4,
            defects: Vec::new(),
        }
    }

    pub fn set_in(mut self, setting: Surroundings) -> Self {
        let rng = &mut ChaCha8Rng::seed_from_u64(self.seed);
        match setting {
            Surroundings::Plain => {}
            Surroundings::Replicas => self.replicas = pick(rng, &[2, 3, 4]),
            Surroundings::SlowLink => self.round_trip_ms = rng.random_range(60.0..250.0),
            // Their prompts take a tenth to a quarter of the server's time.
            Surroundings::OtherTraffic => {
                self.others_per_s = rng.random_range(0.1..0.25) / (0.6 * self.prefill_ms)
            }
            Surroundings::NoisyMachine => {
                (self.jitter, self.pause_every_ms) = (0.25, 4e3);
                self.neighbour = rng.random_range(1.1..1.5);
            }
        }
        self
    }

    pub fn has(&self, defect: Injected) -> bool {
        self.defects.contains(&defect)
    }

    /// Each triple below is the range of a fault from mild to gross, cut into thirds. The ranges are what users have
    /// met, and do not end where the experiments' reach does.
    pub fn with(mut self, code: &str, strength: Strength) -> Self {
        let rng = &mut ChaCha8Rng::seed_from_u64(self.seed);
        rng.set_stream(code.bytes().map(u64::from).sum());
        let (third, place) = (strength as usize, (strength as usize as f64 + rng.random::<f64>()) / 3.0);
        let within = |mild: f64, gross: f64| mild * (gross / mild).powf(place);
        let defect = match code {
            "queueing" => {
                self.slots =
                    pick(rng, [&[96, 128, 192, 256][..], &[24, 32, 48, 64], &[1, 2, 4, 8, 16]][third]);
                return self;
            }
            "kv-pressure" => {
                self.kv_tokens = within(120_000.0, 6000.0) as usize;
                self.context = self.context.min(1 << self.kv_tokens.ilog2());
                if rng.random_bool(0.7) {
                    return self;
                }
                Injected::ReservedCache
            }
            "prefill-stall" if strength == Strength::Gross => Injected::WholePrefill,
            "prefill-stall" => {
                self.chunk = [4096, 8192][third];
                return self;
            }
            "slot-pollution" => {
                self.slots = pick(rng, [&[3, 4][..], &[6, 8], &[15, 32]][third]);
                Injected::UnifiedCache { is_used: rng.random_bool(0.5), flash: rng.random_bool(0.25) }
            }
            "drift" if rng.random_bool(0.5) => {
                Injected::Drift { per_request: within(1e-4, 2e-3), per_second: 0.0 }
            }
            "drift" => Injected::Drift { per_request: 0.0, per_second: within(0.0015, 0.02) },
            "buffered-stream" => {
                Injected::Buffer { tokens: pick(rng, [&[8, 10][..], &[16, 32, 64], &[usize::MAX]][third]) }
            }
            // The share of what the engine makes for 128 users that the frontend carries.
            "streaming-penalty" => {
                let token_ms = (self.step_ms / 128.0 + self.decode_ms) / self.tokens_a_step as f64;
                Injected::SlowFrontend { token_ms: token_ms / within(0.75, 0.1) }
            }
            "frontend-blocked" => Injected::BlockingTokenizer { token_ms: within(0.02, 0.4) },
            "short-output" => Injected::OutputCap { tokens: within(100.0, 16.0) as usize },
            "prefix-cache-miss" => Injected::NoPrefixReuse,
            "truncated-prompt" => {
                Injected::Truncation { tokens: [4096, 2048, 512][third].min(self.context / 2) }
            }
            "delayed-ack" => {
                // The wait ends 40 ms after the headers, so only a quicker first token can be held by it.
                (self.step_ms, self.prefill_ms) =
                    (self.step_ms.min([22.0, 15.0, 8.0][third]), self.prefill_ms.min(0.1));
                Injected::Nagle
            }
            "abandoned-work" => Injected::IgnoredHangUps,
            "batch-cliff" => Injected::Cliff {
                above: pick(rng, &[8, 16, 24, 32, 64, 96, 128]),
                slowdown: within(1.2, 3.5),
            },
            "periodic-pauses" => Injected::Pauses { every_ms: within(12e3, 1.2e3), ms: within(80.0, 400.0) },
            "throttling" => {
                Injected::Throttle { after_ms: log_uniform(rng, 10e3, 60e3), slowdown: within(1.15, 2.2) }
            }
            "cold-start" => Injected::Sleep { after_ms: within(45e3, 5e3), waking_ms: within(800.0, 12e3) },
            "corrupt-output" => Injected::Corruption {
                above: within(128.0, 4.0) as usize,
                share: within(0.02, 0.8),
                leaks: rng.random_bool(0.5),
            },
            "uneven-replicas" => {
                self.replicas = self.replicas.max(pick(rng, &[2, 3, 4]));
                Injected::SlowReplica { slowdown: within(1.25, 4.0) }
            }
            "cache-blind-routing" => {
                self.replicas = pick(rng, [&[2][..], &[3, 4], &[6, 8]][third]);
                Injected::BlindRouter { is_random: rng.random_bool(0.5) }
            }
            "rate-limited" => {
                let per_s = within(100.0, 2.0);
                Injected::RateLimit {
                    per_s,
                    burst: per_s * pick(rng, &[1.0, 2.0]),
                    status: pick(rng, &[429, 429, 503]),
                }
            }
            "stream-cut" => Injected::Timeout {
                ms: pick(rng, [&[45e3, 60e3][..], &[15e3, 29e3, 30e3], &[5e3, 10e3]][third]),
            },
            "errors" => Injected::Failures { share: within(0.004, 0.3) },
            _ => return self,
        };
        self.defects.push(defect);
        self
    }
}

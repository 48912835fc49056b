//! What happens around the requests: the load generator's lag, the server's metrics and a step's end.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::units::{MILLISECOND, Micros, to_ms};

/// How punctual llmbench's own event loop was between two moments.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ClientSample {
    /// The shard, where there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<u32>,
    /// The first moment.
    pub from_us: Micros,
    /// The second.
    pub at_us: Micros,
    /// How late the loop ran on average.
    pub mean_late_us: Micros,
    /// The latest that it ran.
    pub max_late_us: Micros,
    /// The part of the time in which the busiest thread had work waiting.
    pub busy: f64,
    /// Spans in which a read could have lain unseen.
    pub stalls_us: Vec<(Micros, Micros)>,
}

/// One reading of the server's own metrics. What the server does not publish is absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServerSample {
    /// When it was taken.
    pub at_us: Micros,
    /// Requests that wait to be admitted.
    pub queued: Option<f64>,
    /// The requests in the batch.
    pub running: Option<f64>,
    /// The part of the KV cache in use, from 0 to 1.
    pub kv_use: Option<f64>,
    /// The same for the fullest engine, where there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fullest_kv_use: Option<f64>,
    /// Since the step began, cached ones too. A prompt that was looked up twice may count twice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_tokens: Option<f64>,
    /// The part of the prompt tokens since the step began that came from the cache, from 0 to 1.
    pub prefix_hit_rate: Option<f64>,
    /// How often a running request was put back since the step began.
    pub preemptions: Option<f64>,
    /// How well the drafts have guessed since the step began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speculation: Option<Speculation>,
    /// A counter has fallen, so the step's readings are not all of one server.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub counters_fell: bool,
}

/// How well a server's speculative decoding guesses.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Speculation {
    /// The share of the drafted tokens that were kept.
    pub acceptance_rate: Option<f64>,
    /// The tokens that a step with a draft gives, the model's own included.
    pub acceptance_length: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StepEnd {
    /// The shard, where there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<u32>,
    /// Where the step's schedule began.
    pub began_us: Option<Micros>,
    /// How long after its place in the timetable that was.
    pub late_us: Micros,
    /// When the step ended.
    pub at_us: Micros,
    /// When the deadline or an interruption ended the step, rather than its last request.
    pub cut_at_us: Option<Micros>,
    /// Ctrl-C or a signal ended it.
    pub interrupted: bool,
    /// Why the step was given up early.
    pub stopped: Option<String>,
    /// Requests that were due but still behind `--max-concurrency` at the deadline.
    pub unsent: u64,
    /// llmbench was stalled across the deadline, so `cut_at_us` is where the stall began: this much too early.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost_to_stall_us: Option<Micros>,
    /// The last error of a server that was down when the step ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_down: Option<String>,
}

impl StepEnd {
    /// In words, if the step began noticeably after its place in the timetable.
    pub fn lateness(&self) -> Option<String> {
        const NOTICEABLE: Micros = 20 * MILLISECOND;
        let who = self.shard.map_or("the step".into(), |shard| format!("shard {shard}"));
        (self.late_us > NOTICEABLE)
            .then(|| format!("{who} began {} late", crate::data::text::milliseconds(to_ms(self.late_us))))
    }
}

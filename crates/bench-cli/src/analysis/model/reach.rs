//! How far a load went, so that a prediction can say where it leaves what was measured.

use std::f64::consts::LN_2;

use super::server::Server;
use super::worker::Peaks;
use crate::data::record::Record;

/// A line is trusted this far past its last point.
const TRUSTED: f64 = 1.3;
/// What the model's form is off by, as a share, for each factor of e beyond the measured loads.
const ERROR_OF_DISTANCE: f64 = 0.03;
/// The moments at which a router shuns a worker cannot be foreseen. They moved measured throughputs by about this.
const ERROR_OF_SHUNNING: f64 = 0.1;
/// Past this share of the time a router soon sees an overload, and by shunning that worker causes the next.
const MOST_SHUNNING: f64 = 0.01;

/// On one worker.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reach {
    pub running: f64,
    pub kv_tokens: f64,
    pub prompt_tokens: f64,
    pub shares_prefixes: bool,
    /// The tokens that entered the cache between two uses of a prefix that stayed in it.
    pub prefix_distance: f64,
    /// Prefixes came back from the cache's slower tier.
    pub loads_prefixes: bool,
    /// The share of the time for which a router had cause to shun a worker.
    pub shunning: f64,
}

/// A way in which a predicted load goes further than any measured one.
#[derive(Clone, Debug, PartialEq)]
pub struct Excess {
    /// What that may put a prediction off by, as a share.
    pub error: f64,
    pub words: String,
}

impl Excess {
    /// One that has no size counts as twice too far.
    pub fn unmeasured(words: String) -> Self {
        Self { error: ERROR_OF_DISTANCE * LN_2, words }
    }
}

impl Reach {
    pub fn add(&mut self, record: &Record) {
        let prompt = record.input_tokens.unwrap_or(0);
        self.prompt_tokens = self.prompt_tokens.max(prompt.into());
        self.shares_prefixes |= record.shared_tokens > prompt / 10;
    }

    pub fn at(self, peaks: Peaks) -> Self {
        let Peaks { running, kv_tokens, prefix_distance, loads_prefixes, overloaded_ms, length_ms } = peaks;
        let shunning = overloaded_ms / length_ms.max(1.0);
        Self { running, kv_tokens, prefix_distance, loads_prefixes, shunning, ..self }
    }

    pub fn joined(self, other: Self) -> Self {
        Self {
            running: self.running.max(other.running),
            kv_tokens: self.kv_tokens.max(other.kv_tokens),
            prompt_tokens: self.prompt_tokens.max(other.prompt_tokens),
            shares_prefixes: self.shares_prefixes || other.shares_prefixes,
            prefix_distance: self.prefix_distance.max(other.prefix_distance),
            loads_prefixes: self.loads_prefixes || other.loads_prefixes,
            shunning: self.shunning.max(other.shunning),
        }
    }

    pub fn beyond(&self, seen: &Self, server: &Server) -> Vec<Excess> {
        let unseen_limit = |is_known: bool| if is_known { "" } else { ", and a limit may lie between" };
        // A cache of known size evicts what it must. Of any other, only what was seen to stay is known to.
        let may_evict = server.front().cache.tokens.is_none() && seen.shares_prefixes;
        let distance = if may_evict { self.prefix_distance } else { 0.0 };
        let sides = [
            (
                self.running,
                seen.running,
                "requests run at once",
                unseen_limit(server.decode.max_running.is_some()),
            ),
            (
                self.kv_tokens,
                seen.kv_tokens,
                "tokens are in the KV cache",
                unseen_limit(server.decode.cache.tokens.is_some()),
            ),
            (self.prompt_tokens, seen.prompt_tokens, "tokens are in a prompt", ""),
            (
                distance,
                seen.prefix_distance.max(seen.kv_tokens),
                "tokens enter the cache before a prefix comes again",
                ", and it may be evicted by then",
            ),
        ];
        let excess = |(own, seen, what, risk): (f64, f64, &str, &str)| {
            let words = format!("{own:.0} {what}, where {seen:.0} were measured{risk}");
            (own > seen * TRUSTED)
                .then(|| Excess { error: ERROR_OF_DISTANCE * (own / seen.max(1.0)).ln().max(0.0), words })
        };
        let unseen = [
            (
                self.shares_prefixes && !seen.shares_prefixes && server.front().cache.reuse > 0.0,
                "shared prefixes are taken to be reused",
            ),
            (self.loads_prefixes && !seen.loads_prefixes, "prefixes come back from the host's memory"),
        ];
        let unseen = unseen.into_iter().filter(|(holds, _)| *holds);
        let unseen = unseen.map(|(_, what)| Excess::unmeasured(format!("{what}, which was not measured")));
        let shunning = (self.shunning > MOST_SHUNNING).then(|| Excess {
            error: ERROR_OF_SHUNNING,
            words: "the router shuns overloaded workers by loads that are seconds old, so such runs differ widely".into(),
        });
        sides.into_iter().filter_map(excess).chain(unseen).chain(shunning).collect()
    }
}

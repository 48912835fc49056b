//! How far a load went, so that a prediction can say where it leaves what was measured.

use super::engine::Peaks;
use super::server::Server;
use crate::data::record::Record;

/// A line is trusted this far past its last point.
const TRUSTED: f64 = 1.3;

/// On one replica.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reach {
    pub running: f64,
    pub kv_tokens: f64,
    pub prompt_tokens: f64,
    pub shares_prefixes: bool,
}

/// A way in which a predicted load goes further than any measured one.
#[derive(Clone, Debug, PartialEq)]
pub struct Excess {
    pub times: f64,
    pub words: String,
}

impl Reach {
    pub fn add(&mut self, record: &Record) {
        let prompt = record.input_tokens.unwrap_or(0);
        self.prompt_tokens = self.prompt_tokens.max(prompt.into());
        self.shares_prefixes |= record.shared_tokens > prompt / 10;
    }

    pub fn at(self, peaks: Peaks) -> Self {
        Self { running: peaks.running, kv_tokens: peaks.kv_tokens, ..self }
    }

    pub fn joined(self, other: Self) -> Self {
        Self {
            running: self.running.max(other.running),
            kv_tokens: self.kv_tokens.max(other.kv_tokens),
            prompt_tokens: self.prompt_tokens.max(other.prompt_tokens),
            shares_prefixes: self.shares_prefixes || other.shares_prefixes,
        }
    }

    pub fn beyond(&self, seen: &Self, server: &Server) -> Vec<Excess> {
        let unseen_limit = |is_known: bool| if is_known { "" } else { ", and a limit may lie between" };
        let sides = [
            (self.running, seen.running, "requests run at once", unseen_limit(server.max_running.is_some())),
            (
                self.kv_tokens,
                seen.kv_tokens,
                "tokens are in the KV cache",
                unseen_limit(server.kv_tokens.is_some()),
            ),
            (self.prompt_tokens, seen.prompt_tokens, "tokens are in a prompt", ""),
        ];
        let excess = |(own, seen, what, risk): (f64, f64, &str, &str)| {
            let words = format!("{own:.0} {what}, where {seen:.0} were measured{risk}");
            (own > seen * TRUSTED).then(|| Excess { times: own / seen.max(1.0), words })
        };
        let prefixes = (self.shares_prefixes && !seen.shares_prefixes).then(|| Excess {
            times: 2.0,
            words: "shared prefixes are taken to be reused, which was not measured".into(),
        });
        sides.into_iter().filter_map(excess).chain(prefixes).collect()
    }
}

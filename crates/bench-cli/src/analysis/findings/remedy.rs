//! What to change, in the flags of the server at hand, and what the model says that this would gain.

use super::prelude::*;
use crate::analysis::model::{Replay, replay_step};
use crate::data::what_if::{Spelling, setting_of};

/// The factors by which a limit is raised.
const RAISES: [f64; 7] = [1.5, 2.0, 3.0, 4.0, 6.0, 8.0, 16.0];
/// The least change is advised that comes within this share of the best one's gain.
const NEAR_THE_BEST: f64 = 0.03;

/// ` (vLLM: --max-num-seqs)`, or the settings of every server if this one is unknown. Empty if none applies.
pub fn settings(scope: &Scope, all: &[(Software, &str)]) -> String {
    let software = scope.notes().and_then(|notes| notes.software).or(Software::from_api(scope.target.api));
    let command = scope.target.serve.as_deref().unwrap_or_default();
    // Nobody runs the reference engine without knowing it.
    let is_at_hand = |own| software.map_or(own != Llmbench, |known| known == own);
    let is_on = |flag: &str| flag.contains("-enable-") && command.split_whitespace().contains(&flag);
    let named = all.those(|(own, flag)| is_at_hand(own) && !is_on(flag));
    let named = named.iter().map(|(own, flag)| format!("{}: {flag}", own.name())).join("; ");
    if named.is_empty() { named } else { format!(" ({named})") }
}

/// The same for a change that the model knows, with `others` for the servers whose flags it does not.
pub fn flags(scope: &Scope, change: Change, others: &[(Software, &str)]) -> String {
    let block_tokens = scope.notes().and_then(|notes| notes.deployment.block_tokens);
    let is_dynamo = scope.target.dialect.asks_for_workers;
    let spelling = |own| Spelling { software: Some(own), is_dynamo, block_tokens };
    let known = [Vllm, Sglang, LlamaCpp, Llmbench].each(|own| Some((own, change.as_flag(spelling(own))?)));
    let all = known.iter().map(|(own, flag)| (*own, &flag[..])).chain(others.iter().copied());
    settings(scope, &all.collect_vec())
}

pub fn raised(size: u64, change: fn(u64) -> Change) -> Vec<Change> {
    RAISES.iter().map(|factor| (factor * size as f64).ceil() as u64).dedup().map(change).collect()
}

/// The user's load with the KV cache that would serve it best, and the size that one worker's has now.
pub fn larger_cache<'a>(scope: &Scope<'a>) -> Option<(Remedy<'a>, u64)> {
    let tokens = scope.model()?.server.front().cache.tokens?;
    Some((Remedy::for_users_load(scope, &raised(tokens, Change::KvTokens))?, tokens))
}

pub fn cache_advice(scope: &Scope, change: Option<Change>) -> String {
    let size = change.map(|own| format!("room for {own} tokens{}", flags(scope, own, &[])));
    let (vllm, sglang, dtype) = ("--gpu-memory-utilization", "--mem-fraction-static", "--kv-cache-dtype");
    let more = settings(scope, &[(Vllm, vllm), (Sglang, sglang), (TensorrtLlm, "free_gpu_memory_fraction")]);
    let bits = settings(scope, &[(Vllm, dtype), (Sglang, dtype), (LlamaCpp, "--cache-type-k")]);
    let size = size.unwrap_or("more room".into());
    format!("Give the KV cache {size}, from more memory{more} or by fewer bits{bits}.")
}

/// One step, played as it was and with a change.
#[derive(Clone, Copy)]
pub struct Remedy<'a> {
    pub step: &'a Step,
    pub change: Change,
    pub before: Replay,
    pub after: Replay,
}

impl<'a> Remedy<'a> {
    /// With the first of `changes` that gains about as much as any. Absent unless the model gives the step back.
    pub fn of(scope: &Scope, step: &'a Step, changes: &[Change]) -> Option<Self> {
        let model = scope.model()?;
        let [measured, before] = replay_step(step, &model.server, &model.server)?;
        let is_near = |a: f64, b: f64, size: Size| (a.max(b) <= size.over(a.min(b))).then_some(());
        is_near(measured.e2e_ms, before.e2e_ms, Size::factor(NOTABLE))?;
        is_near(measured.ttft_p90_ms, before.ttft_p90_ms, Size { factor: CLEAR, ms: HICCUP_MS })?;
        let played = |change| {
            let changed = model.with(&[change], scope.target.dialect.asks_for_workers).model.server;
            Some(Self { step, change, before, after: replay_step(step, &model.server, &changed)?[1] })
        };
        let all = changes.each(played);
        let (best, hits) = (lowest(&all, |it| -it.gain())?, most(all.iter().map(|it| it.after.hit_rate))?);
        let ttft_ms = least(all.iter().map(|one| one.after.ttft_p90_ms))?;
        let falls_short = |one: &Self| (1.0 - one.gain() / best.gain()).max(hits - one.after.hit_rate);
        let mut quick = all.iter().filter(|one| one.after.ttft_p90_ms <= NOTABLE * ttft_ms);
        Some(*quick.find(|one| falls_short(one) <= NEAR_THE_BEST).unwrap_or(best))
    }

    /// The same for the load of the user's own that would gain most.
    pub fn for_users_load(scope: &Scope<'a>, changes: &[Change]) -> Option<Self> {
        let loads = scope.of(&[GivenLoad]).those(|step| step.plan.repeat == 0);
        highest(loads.each(|step| Self::of(scope, step, changes)), Self::gain)
    }

    /// By what factor requests would be quicker. In a closed loop that is the gain in throughput.
    pub fn gain(&self) -> f64 {
        self.before.e2e_ms / self.after.e2e_ms
    }

    pub fn helps(&self) -> bool {
        self.gain() >= SLIGHT
    }

    /// Whether a tenth more of the prompt tokens would come from the cache.
    pub fn gains_hits(&self) -> bool {
        1.0 + self.after.hit_rate - self.before.hit_rate >= SLIGHT
    }

    pub fn hits_in_percent(&self) -> [f64; 2] {
        [self.step.cache_hit_rate.unwrap_or(self.before.hit_rate), self.after.hit_rate].map(|own| 100.0 * own)
    }

    /// Gives the finding its cost, and its advice a promise.
    pub fn cures(&self, mut finding: Finding) -> Finding {
        let (before, after, measured) = (self.before, self.after, &self.step.latencies);
        let ttft_ms = [measured.ttft_ms.map_or(before.ttft_p90_ms, |ttft| ttft.p90), after.ttft_p90_ms];
        let e2e_ms = [1.0, self.gain()].map(|by| measured.e2e_ms.map_or(before.e2e_ms, |e2e| e2e.mean) / by);
        let ([ttft, new_ttft], [e2e, new_e2e]) = (ttft_ms.map(milliseconds), e2e_ms.map(milliseconds));
        let (title, settings) = (title(self.step), setting_of(&[self.change]));
        finding.advice += &format!(
            " At {title}, by the server's model, TTFT p90 then goes from {ttft} to {new_ttft}, and the mean E2E from \
             {e2e} to {new_e2e}."
        );
        finding.evidence["remedy"] = json!({"settings": settings, "ttft_p90_ms": ttft_ms, "e2e_ms": e2e_ms});
        finding.costing(1.0 - 1.0 / self.gain(), "E2E at that load")
    }
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn only_the_settings_of_the_server_at_hand_are_named_and_none_that_is_on() {
        let named = |software, command: &str| {
            let mut run = Run::of(Vec::new());
            run.header.servers = vec![ServerNotes { software, ..ServerNotes::default() }];
            run.header.plan.targets[0].serve = Some(command.into());
            flags(&Scope::each(&run).next().unwrap(), Change::PrefixCache(true), &[])
        };
        assert_eq!(named(None, ""), " (vLLM: --enable-prefix-caching; llama.cpp: --cache-prompt)");
        assert_eq!(named(Some(Vllm), ""), " (vLLM: --enable-prefix-caching)");
        assert_eq!(named(Some(Vllm), "vllm serve m --enable-prefix-caching") + &named(Some(Ollama), ""), "");
    }
}

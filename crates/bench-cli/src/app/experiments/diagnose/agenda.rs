//! Which experiments a diagnosis runs, in which order, and how much time each can count on.

use super::gentle;
use crate::analysis::findings::Rule;
use crate::data::experiment::Experiment::{self, *};

pub struct Item {
    pub experiment: Experiment,
    /// Earlier experiments leave it this much. Together they stay within the time limit.
    pub seconds: f64,
    /// The reference probes follow it.
    pub has_checkpoint: bool,
    pub sends: &'static str,
}

impl Item {
    /// It takes as long on any server.
    pub fn is_a_wait(&self) -> bool {
        matches!(self.experiment, LongAnswers | Sustained | Rest)
    }
}

const fn item(experiment: Experiment, seconds: f64, has_checkpoint: bool, sends: &'static str) -> Item {
    Item { experiment, seconds, has_checkpoint, sends }
}

/// Fresh slots are needed first. The heavy loads follow each other, so that the server is hot before its rest.
const AGENDA: [Item; 18] = [
    item(Probes, 7.0, false, "up to 18 small requests, one at a time, and 2 more between experiments"),
    item(
        Serial,
        18.0,
        true,
        "rounds of prompts of up to 4,096 tokens, one at a time, with short ones between",
    ),
    item(OutputLengths, 4.0, false, "one user's answers of 4 to 256 tokens"),
    item(Connections, 3.0, false, "tiny requests on reused and new connections"),
    item(Prefixes, 12.0, true, "two to five long prefixes, each up to 12 times"),
    item(GivenLoad, 30.0, false, "the workload and load that were given"),
    item(Ladder, 22.0, false, "bursts of 4 to 320 short prompts, until throughput stops growing"),
    item(Refusals, 6.0, false, "if requests were refused, 20 to 480 a second for 4 s"),
    item(Injection, 9.0, true, "a prompt of up to 24,000 tokens among 8 streams, with health checks"),
    item(Drain, 10.0, false, "a full batch whose answers end one by one"),
    item(TokenLadder, 24.0, true, "bursts of long prompts, of up to 160,000 tokens in all"),
    item(Modes, 8.0, false, "up to 128 users, streamed and not"),
    item(PromptLengths, 4.0, false, "a prompt past the context, or of up to 24,000 tokens"),
    item(HangUps, 14.0, false, "up to 192 requests that hang up"),
    item(LongAnswers, 34.0, false, "2 streams of 62 s, and up to 16 that join them"),
    item(Sustained, 6.0, true, "bursts of up to 40 users, until the load has lasted 22 s"),
    item(Rest, 39.0, false, "nothing for 32 s, and then the first probes and those bursts again"),
    item(SilentAnswer, 2.0, false, "one answer of 11 s that is not streamed"),
];

pub fn agenda(checks: &[String], is_gentle: bool, has_given_load: bool) -> Vec<&'static Item> {
    let is_needed = |experiment| match experiment {
        Probes => true,
        GivenLoad => has_given_load,
        _ => Rule::all().any(|rule| rule.is_among(checks) && rule.experiments.contains(&experiment)),
    };
    let is_allowed = |experiment| !is_gentle || gentle::EXPERIMENTS.contains(&experiment);
    AGENDA.iter().filter(|item| is_needed(item.experiment) && is_allowed(item.experiment)).collect()
}

//! The figures of one step: an entry of `steps` in `run.json`. `docs/metrics.md` defines each.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::classes::ClassSummary;
use super::client::ClientSummary;
use super::cross_check::{Disagreement, HitSource};
use super::gpu::Energy;
use super::latencies::{Distribution, Latencies};
use super::over_time::OverTime;
use super::overlap::Overlap;
use super::server::ServerSummary;
use super::slo::SloSummary;
use super::steady::Steady;
use super::tally::{Group, MeanLengths, Requests};
use super::work::WorkSummary;
use crate::data::answer::Flaw;
use crate::data::defect::{Defect, DefectKind};
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::{Mode, TokenSource};
use crate::data::slo::Slo;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct StepSummary {
    /// Its place in `plan.steps`, from 0.
    pub step: usize,
    /// The name that a scenario, `--label` or an experiment gave it.
    pub label: Option<String>,
    /// The users, where the load is a closed loop. In a shard, its share of them.
    pub concurrency: Option<u32>,
    /// The arrivals a second that were asked for, where the load is a rate.
    pub rate_per_s: Option<f64>,
    /// Whether the answers were streamed.
    pub mode: Mode,
    /// Which repeat of its load it is, from 0.
    pub repeat: u32,
    /// The step ran to its planned end.
    pub complete: bool,
    /// Why it was given up early.
    pub stopped: Option<String>,
    /// Signs that its work was not done or not soundly measured. With one, it passes nothing.
    pub defects: Vec<Defect>,
    /// How its requests ended.
    pub requests: Requests,
    /// Those of the cut-off requests that had waited or been silent far longer than any that finished.
    pub stuck_requests: u64,
    #[serde(skip)]
    pub longest_stuck_ms: f64,
    /// Present while the step lasts: the requests that are out, and not yet in the figures.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub in_flight: Option<u64>,
    /// Requests that the step sent, and whose records the folder has lost.
    pub missing_requests: u64,
    /// Due before the deadline, and still behind `--max-concurrency` when it came.
    pub unsent: u64,
    /// Requests beyond the dataset's last row, for which it started over.
    pub reused_rows: u64,
    /// How many requests failed, by kind of failure.
    pub errors: BTreeMap<String, u64>,
    /// One message of each kind.
    pub error_samples: BTreeMap<String, String>,
    /// The prompt tokens of the successful requests. Null if one has no count.
    pub input_tokens: Option<u64>,
    /// The output tokens that were delivered. Null if a successful request has no count.
    pub output_tokens: Option<u64>,
    /// The output tokens that the server counts as reasoning.
    pub reasoning_tokens: Option<u64>,
    /// The output tokens whose text never came.
    pub textless_tokens: Option<u64>,
    /// Successful requests whose output was all reasoning.
    pub without_answer: u64,
    /// How many answers looked corrupt, by kind.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub flawed_answers: BTreeMap<Flaw, u64>,
    /// Requests with a count that cannot be right, and that verdicts rest on.
    pub implausible_counts: u64,
    /// Why figures are withheld.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub disagreements: Vec<Disagreement>,
    /// The prompt tokens that the replies count as cached.
    pub cached_tokens: Option<u64>,
    /// Cached over input tokens, by the replies or else by the server's counters.
    pub cache_hit_rate: Option<f64>,
    /// Where the hit rate comes from.
    pub cache_hit_source: Option<HitSource>,
    /// The hits beyond the template and what is shared on purpose, as a share of the prompts that were meant to be new.
    #[serde(skip)]
    pub unplanned_hit_share: Option<f64>,
    /// The least trusted source of the prompts' counts.
    pub input_token_source: Option<TokenSource>,
    /// The least trusted source of the answers' counts.
    pub output_token_source: Option<TokenSource>,
    /// The mean lengths of its successful requests.
    pub mean_lengths: MeanLengths,
    /// From the first measured start to the last output, or to the deadline.
    pub duration_s: Option<f64>,
    /// Successful requests over that time.
    pub requests_per_s: Option<f64>,
    /// The throughput: output tokens over that time.
    pub output_tokens_per_s: Option<f64>,
    /// At a rate or in a trace, the rate that was really sent.
    pub sent_per_s: Option<f64>,
    /// What users waited after failures, added up.
    pub backoff_s: f64,
    /// The most requests that were out at once.
    pub peak_in_flight: u64,
    /// How many were out on average.
    pub mean_in_flight: Option<f64>,
    #[serde(flatten)]
    pub latencies: Latencies,
    /// The further percentiles that SLOs and the gate's limits name, in milliseconds.
    #[serde(skip)]
    pub unusual_percentiles: Vec<(Figure, f64)>,
    /// Chunks carried several tokens and the server did not tell the first one's size.
    pub tpot_estimated: bool,
    /// The time from when a request was due to be sent to the headers of its reply.
    pub first_byte_ms: Option<Distribution>,

    /// The wait behind `--max-concurrency`.
    pub queued_ms: Option<Distribution>,
    /// TTFT from the actual send, which leaves that wait out.
    pub service_ttft_ms: Option<Distribution>,
    /// E2E from the actual send.
    pub service_e2e_ms: Option<Distribution>,
    /// The figures while the load was neither filling nor draining. Null if the step was too short.
    pub steady: Option<Steady>,
    /// How often a request had to connect.
    pub connections: Connections,
    /// How punctual llmbench itself was.
    pub client: ClientSummary,
    /// The server's own metrics, if it has any.
    pub server: Option<ServerSummary>,
    #[serde(flatten)]
    pub energy: Energy,
    /// The verdicts on the SLOs. Null without any.
    pub slo: Option<SloSummary>,
    /// The figures of each class of traffic.
    pub by_class: Vec<ClassSummary>,
    /// The figures of each turn of the conversations.
    pub by_turn: Vec<Group>,
    /// The figures of each model of a `--mix`.
    pub by_model: Vec<Group>,
    /// The figures of each URL, or of each worker behind one.
    pub by_replica: Vec<Group>,
    /// In a merged run, the figures of each shard.
    pub by_shard: Vec<Group>,
    /// In a merged run, how well the shards ran together.
    pub overlap: Option<Overlap>,
    #[serde(flatten)]
    pub work: WorkSummary,
    #[serde(flatten)]
    pub over_time: OverTime,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Connections {
    /// The requests whose time includes connecting.
    pub new: u64,
    /// Those that went again because the server had closed an idle connection.
    pub resent: u64,
}

impl StepSummary {
    /// It limits every verdict on the step.
    pub fn add_defect(&mut self, defect: Defect) {
        let of_classes = self.by_class.iter_mut().flat_map(|class| &mut class.slo);
        self.slo.iter_mut().chain(of_classes).for_each(|slo| slo.limit_by(&defect));
        self.over_time.limit_by(&defect);
        self.defects.push(defect);
    }

    /// The first sign that the server did not do the step's work.
    pub fn broken_work(&self) -> Option<&Defect> {
        self.defects.iter().find(|defect| defect.kind.is_broken_work())
    }

    pub fn was_stalled(&self) -> bool {
        self.defects.iter().any(|defect| defect.kind == DefectKind::ClientStalled)
    }

    pub fn latency_ms(&self, metric: Metric, statistic: Statistic) -> Option<f64> {
        let unusual = || {
            self.unusual_percentiles.iter().find(|(figure, _)| *figure == Figure::Latency(metric, statistic))
        };
        self.latencies.get(metric)?.get(statistic).or_else(|| Some(unusual()?.1))
    }

    /// A latency is in milliseconds.
    pub fn value(&self, figure: Figure) -> Option<f64> {
        match figure {
            Figure::Latency(metric, statistic) => self.latency_ms(metric, statistic),
            Figure::Throughput => self.output_tokens_per_s.or(self.work.input_tokens_per_s),
            Figure::Requests => self.requests_per_s,
            Figure::Errors => self.requests.share(self.failed_or_stuck()),
            Figure::Valid => self.work.valid_share,
        }
    }

    pub fn class(&self, name: &str) -> Option<&ClassSummary> {
        self.by_class.iter().find(|class| class.group.name == name)
    }

    /// The figure that the SLO limits, of its class if it has one.
    pub fn value_for(&self, slo: &Slo) -> Option<f64> {
        slo.class.as_ref().map_or_else(|| self.value(slo.figure), |name| self.class(name)?.value(slo.figure))
    }

    /// The latency SLO that is nearest to its limit or furthest past it, and its figure as a share of that limit.
    pub fn tightest_slo(&self) -> Option<(&Slo, f64)> {
        let checks = self.slo.iter().flat_map(|slo| &slo.checks);
        let shares = checks.filter_map(|check| {
            let Figure::Latency(metric, _) = check.slo.figure else { return None };
            Some((&check.slo, self.value_for(&check.slo)? / check.slo.limit_ms(metric)?))
        });
        shares.max_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// The requests that a verdict counts as errors.
    pub fn failed_or_stuck(&self) -> u64 {
        self.requests.failed + self.stuck_requests
    }

    /// Whether its output was counted in tokens, and not in chunks.
    pub fn counts_tokens(&self) -> bool {
        self.output_token_source.is_some_and(|source| source != TokenSource::Chunks)
    }

    /// Whether reasoning made the first answer come noticeably after the first token.
    pub fn answers_late(&self) -> bool {
        const NOTICEABLE: f64 = 1.05;
        let Latencies { ttft_ms, first_answer_ms, .. } = self.latencies;
        ttft_ms.zip(first_answer_ms).is_some_and(|(ttft, answer)| answer.mean > NOTICEABLE * ttft.mean)
    }

    pub fn overlaps_poorly(&self) -> bool {
        self.overlap.is_some_and(|overlap| overlap.is_poor())
    }
}

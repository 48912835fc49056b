//! An incident's causes and its answer, in words.

use itertools::Itertools;
use serde_json::{Value, json};

use super::changes::ServerChange;
use super::replay::Scale;
use super::shift::{Aspect, Shift};
use super::source::Source;
use super::stretch::Latency;
use crate::analysis::findings::effects::SLIGHT;
use crate::analysis::model::Pool;
use crate::data::observed::{Cause, Code, Grouping, Incident, Interval, Log, Period, in_words};
use crate::data::server_notes::Software;
use crate::data::text::{brief, brief_time};
use crate::data::what_if::{Change, Spelling, setting_of};

pub struct Words<'a> {
    pub log: Option<&'a Log>,
    pub server: &'a dyn Source,
    pub software: Option<Software>,
    pub has_metrics: bool,
}

pub struct Reason {
    code: Code,
    /// It follows "because".
    clause: String,
    /// Sentences that follow the clause in the finding.
    detail: String,
    advice: String,
    evidence: Value,
    /// Of the slowness.
    share: f64,
}

pub struct Prevention {
    pub before: Pool,
    pub after: Pool,
    pub latency: Latency,
}

fn latency(Latency([ttft, tpot]): Latency) -> String {
    format!("a mean TTFT of {} and a TPOT of {}", brief_time(ttft), brief_time(tpot))
}

fn as_json(Latency([ttft, tpot]): Latency) -> Value {
    json!({"ttft_ms": ttft, "tpot_ms": tpot})
}

impl Words<'_> {
    fn workers(&self, workers: &[usize]) -> Vec<String> {
        workers.iter().map(|worker| self.server.worker_name(*worker)).collect()
    }

    fn flag(&self, change: Change) -> String {
        let flag = change.as_flag(Spelling { software: self.software, ..Spelling::default() });
        flag.map(|flag| format!(" ({flag})")).unwrap_or_default()
    }

    fn names_workers(&self) -> bool {
        self.server.names_engines()
            || self.log.is_some_and(|log| log.names[Grouping::Worker as usize].len() > 1)
    }

    /// `unchanged` is the latency of the same traffic on the calm's server.
    pub fn of_server(
        &self,
        change: &ServerChange,
        hits: &Shift,
        unchanged: Latency,
        share: f64,
        counts_hits: bool,
    ) -> Reason {
        let [hits_before, hits_now] = [hits.calm, hits.slow].map(|sums| 100.0 * sums.figure(Aspect::Hits));
        let check_cards =
            "Look for a redeploy, another kind of card, or throttling (`nvidia-smi -q -d PERFORMANCE`).";
        let (code, clause, advice, evidence) = match change {
            ServerChange::Slower { factor, workers } if workers.is_empty() => {
                let doubt = if self.names_workers() {
                    ""
                } else {
                    " A lost replica can look the same: a `worker` column, or the workers' metrics, would tell."
                };
                let clause = format!("the server took {factor:.1} times as long for the same work");
                (Code::SlowerServer, clause, format!("{check_cards}{doubt}"), json!({"slowdown": factor}))
            }
            ServerChange::Slower { factor, workers } => {
                let names = self.workers(workers);
                let clause = format!(
                    "{} took {factor:.1} times as long as the other workers for the same work",
                    names.join(" and ")
                );
                (
                    Code::UnevenReplicas,
                    clause,
                    format!("Take it out of the pool. {check_cards}"),
                    json!({"slowdown": factor, "workers": names}),
                )
            }
            ServerChange::SlowerPrompts { factor } => {
                let clause =
                    format!("prompts took {factor:.1} times as long, while the other steps kept their speed");
                match counts_hits {
                    true => (Code::SlowerServer, clause, check_cards.into(), json!({"slowdown": factor})),
                    false => {
                        let advice = "The log counts no cached tokens, so it cannot tell lost cache hits from a slower prefill. \
                                      Add a `cached_tokens` column, or --prometheus.";
                        (
                            Code::Unexplained,
                            clause,
                            advice.into(),
                            json!({"slowdown": factor, "missing": ["cached_tokens"]}),
                        )
                    }
                }
            }
            ServerChange::FewerWorkers { before, now, lost } => {
                let names = self.workers(lost);
                let who = if names.is_empty() {
                    String::new()
                } else {
                    format!(", without {}", names.join(" and "))
                };
                let advice = "Find out why it stopped, and keep a spare worker for this load.";
                let evidence = json!({"workers_before": before, "workers_serving": now, "workers": names});
                (
                    Code::UnevenReplicas,
                    format!("only {now} of {before} workers served{who}"),
                    advice.into(),
                    evidence,
                )
            }
            ServerChange::Skewed { worker, share, workers } => {
                let name = self.server.worker_name(*worker);
                let clause =
                    format!("{name} took {:.0}% of the requests for {workers} workers", 100.0 * share);
                let advice =
                    "Look at the router: sticky sessions or one hot prefix can pin traffic to a worker.";
                (
                    Code::UnevenReplicas,
                    clause,
                    advice.into(),
                    json!({"share_of_requests": share, "workers": [name]}),
                )
            }
            ServerChange::LowerLimit { most_running, before } => {
                let clause = format!(
                    "a worker ran at most {most_running:.0} requests at once, where it had run {before:.0} or more"
                );
                let advice = format!(
                    "Raise its limit again, to {0:.0} or more{1}.",
                    2.0 * before,
                    self.flag(Change::MaxRunning((2.0 * before).round() as u32))
                );
                (
                    Code::Queueing,
                    clause,
                    advice,
                    json!({"max_running": most_running.round(), "running_before": before.round()}),
                )
            }
            ServerChange::SmallerCache { sizes, limit } => {
                let cache = match (sizes, limit) {
                    (Some([before, now]), _) => {
                        format!("the KV cache shrank from {before:.0} to {now:.0} tokens")
                    }
                    (None, limit) => format!(
                        "the KV cache was full with about {:.0} tokens of requests",
                        limit.unwrap_or(0.0)
                    ),
                };
                let lost = format!(", and the hit rate fell from {hits_before:.0}% to {hits_now:.0}%");
                let clause = cache + if hits.factor() >= SLIGHT { &lost } else { "" };
                let advice = match sizes {
                    Some([before, _]) => format!("Give it its {before:.0} tokens back."),
                    None => {
                        "Give the KV cache more room. The server's metrics would show whether it had shrunk."
                            .into()
                    }
                };
                let code = if limit.is_some() { Code::KvPressure } else { Code::CacheEviction };
                (
                    code,
                    clause,
                    advice,
                    json!({"kv_tokens": sizes, "cache_hit_rate": [hits_before / 100.0, hits_now / 100.0]}),
                )
            }
        };
        let mut reason = Reason { code, clause, advice, evidence, share, detail: String::new() };
        reason.detail = format!(
            " On the server as it was before, the same traffic would have had {}.",
            latency(unchanged)
        );
        reason.evidence["without"] = as_json(unchanged);
        reason
    }

    pub fn of_traffic(
        &self,
        shift: &Shift,
        without: Latency,
        share: f64,
        prevention: Option<Prevention>,
    ) -> Reason {
        let group = shift
            .group
            .zip(self.log)
            .map(|((grouping, group), log)| (grouping.name(), log.name(grouping, group)));
        let who = group.map(|(kind, name)| format!("{kind} {name}"));
        let whose = who.as_ref().map_or("the".into(), |who| format!("{who}'s"));
        let figures @ [before, now] = [shift.calm, shift.slow].map(|sums| sums.figure(shift.aspect));
        let (clause, advice) = match shift.aspect {
            Aspect::Rate => (
                format!("{whose} rate rose from {} to {} requests a second", brief(before), brief(now)),
                "Limit that rate at the gateway.",
            ),
            Aspect::Prompts => (
                format!("{whose} prompts grew from {before:.0} to {now:.0} tokens"),
                "Shorten those prompts, or give them workers of their own.",
            ),
            Aspect::Answers => (
                format!("{whose} answers grew from {before:.0} to {now:.0} tokens"),
                "Lower those requests' `max_tokens`.",
            ),
            Aspect::Hits => (
                format!("{whose} cache hit rate fell from {:.0}% to {:.0}%", 100.0 * before, 100.0 * now),
                "Look for something new at the start of the prompts, such as a time. A router that stopped following prefixes loses hits too.",
            ),
        };
        let mut detail = format!(
            " The server was as fast as before. Without that change it would have had {}.",
            latency(without)
        );
        if self.log.is_none() {
            detail += " Metrics do not say whose traffic it was; a gateway's log would.";
        }
        let mut evidence = json!({
            "changed": shift.aspect.name(), "from_to": figures, "without": as_json(without),
            "grouping": group.map(|own| own.0), "group": group.map(|own| own.1),
        });
        let mut advice = advice.to_owned();
        if let Some(Prevention { before, after, latency: then }) = prevention {
            let (change, words) =
                match after.max_running.zip(before.max_running).filter(|(after, before)| after != before) {
                    Some((most, was)) => {
                        (Change::MaxRunning(most), format!("a limit of {most} running requests for {was}"))
                    }
                    None => (
                        Change::Replicas(after.workers),
                        format!("{} workers in place of {}", after.workers, before.workers),
                    ),
                };
            advice += &format!(
                " With {words}{}, the same traffic would have had {}.",
                self.flag(change),
                latency(then)
            );
            evidence["remedy"] = as_json(then);
            evidence["remedy"]["settings"] = json!(setting_of(&[change]));
        }
        Reason { code: Code::TrafficShift, clause, detail, advice, evidence, share }
    }

    /// `share` is what the model does give back.
    pub fn unexplained(&self, scale: &Scale, share: f64, counts_hits: bool) -> Reason {
        let [ttft, tpot] = scale.slow.slowness(scale.calm);
        let gaps = [
            (!counts_hits, "cached_tokens", "a `cached_tokens` column, for lost cache hits"),
            (
                !self.names_workers(),
                "worker",
                "a `worker` column or the workers' own metrics, for a lost or slow replica",
            ),
            (
                !self.has_metrics,
                "num_requests_waiting",
                "--prometheus, whose `num_requests_waiting` tells a queue in the engine from a delay before it",
            ),
            (self.log.is_none(), "log", "the gateway's log, for the lengths of single requests"),
        ];
        let gaps = gaps.iter().filter(|(is_missing, ..)| *is_missing).collect_vec();
        let only_waits = ttft >= 1.0 && tpot < 1.0;
        let place = if only_waits {
            " The time went before the first token, while streams kept their speed."
        } else {
            ""
        };
        let advice = match gaps.iter().map(|gap| gap.2).join("; ") {
            sources if sources.is_empty() => {
                "Look at the gateway, the network and the server's frontend.".into()
            }
            sources => format!("These would show more: {sources}."),
        };
        Reason {
            code: Code::Unexplained,
            clause: "neither the traffic nor the engine changed enough".into(),
            detail: format!(" The model accounts for {:.0}% of the slowness.{place}", 100.0 * share),
            advice,
            evidence: json!({"missing": gaps.iter().map(|gap| gap.1).collect_vec()}),
            share: 1.0 - share,
        }
    }

    pub fn no_calm() -> Reason {
        Reason {
            code: Code::Unexplained,
            clause: "there is too little calm around it to learn the server from".into(),
            detail: String::new(),
            advice: "Give more of the time before or after it.".into(),
            evidence: json!({}),
            share: 1.0,
        }
    }

    pub fn answer(incident: &mut Incident, asked: &Interval, mut reasons: Vec<Reason>) {
        let of = |period: &Period| Some(Latency([period.ttft_ms?.mean, period.tpot_ms?.mean]));
        let Some(slow) = &incident.slow else {
            let figures =
                of(&incident.calm).map(|own| format!(", with {}", latency(own))).unwrap_or_default();
            return incident.answer =
                format!("No stretch from {} was slower than the time around it{figures}.", in_words(asked));
        };
        let rise = of(&incident.calm).zip(of(slow)).map_or("it was slow".into(), |(calm, slow)| {
            let slowness = slow.slowness(calm);
            let shown = [0, 1].into_iter().filter(|figure| slowness[*figure] >= slow.worst(calm).min(1.0));
            let [from, to] = [calm, slow].map(|own| own.0.map(brief_time));
            let each = shown.enumerate().map(|(place, figure)| {
                format!(
                    "{}{} from {} to {}",
                    ["TTFT", "TPOT"][figure],
                    [" rose", ""][place],
                    from[figure],
                    to[figure]
                )
            });
            format!("mean {}", each.collect_vec().join(" and "))
        });
        reasons.sort_by(|a, b| b.share.total_cmp(&a.share));
        let link = if reasons.iter().any(|own| own.code == Code::Unexplained) {
            ", and the source cannot tell why:"
        } else {
            ", because"
        };
        let clauses = reasons.iter().map(|own| &own.clause).join(", and ");
        incident.answer = format!("From {} {rise}{link} {clauses}.", in_words(&incident.interval_of(slow)));
        let cause = |Reason { code, clause, detail, advice, mut evidence, share }| {
            evidence["share_of_slowness"] = json!(f64::min(share, 1.0));
            let message = format!("In the slow stretch, {clause}.{detail}");
            Cause { code, severity: "warning".into(), message, evidence, advice, steps: [0] }
        };
        incident.findings = reasons.into_iter().map(cause).collect();
    }
}

//! A change to a deployment, as `predict --set` names it and as each server's flags do.

use std::fmt;

use itertools::Itertools;

use crate::data::deployment::MOST_WORKERS;
use crate::data::model::RoutingKind;
use crate::data::server_notes::Software;
use crate::data::text;
use crate::data::tuning::Setting;

/// Each takes up to a second to predict, and a longer ranking is not read.
pub const MOST_DEPLOYMENTS: usize = 512;
/// Cards differ by far less than this factor.
const MOST_SPEED: f64 = 1000.0;

const KEYS: [&str; 8] = [
    "max_running",
    "token_budget",
    "kv_tokens",
    "prefix_cache",
    "replicas",
    "prefill_workers",
    "routing",
    "speed",
];
const ROUTINGS: [(RoutingKind, &str); 4] = [
    (RoutingKind::RoundRobin, "round-robin"),
    (RoutingKind::LeastLoaded, "least-loaded"),
    (RoutingKind::CacheAware, "cache-aware"),
    (RoutingKind::Random, "random"),
];

/// Sizes and limits are those of one worker.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Change {
    MaxRunning(u32),
    TokenBudget(u32),
    KvTokens(u64),
    PrefixCache(bool),
    Replicas(usize),
    PrefillWorkers(usize),
    Routing(RoutingKind),
    Speed(f64),
}

/// One `--set`: the values to try for one key.
#[derive(Clone, Debug)]
pub struct Choices(pub Vec<Change>);

impl std::str::FromStr for Choices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, values) =
            text.split_once('=').ok_or("write KEY=VALUE, such as max_running=64,128 or replicas=1..8")?;
        let (key, mut changes) = (key.trim().to_lowercase().replace('-', "_"), Vec::new());
        for value in values.to_lowercase().split(',').map(str::trim) {
            let Some(ends) = value.split_once("..") else {
                changes.push(Change::parse(&key, value)?);
                continue;
            };
            let ends = ends.0.trim().parse::<u64>().ok().zip(ends.1.trim().parse().ok());
            let (from, to) = ends.filter(|(from, to)| from <= to && to - from < MOST_DEPLOYMENTS as u64).ok_or(format!(
                "a range takes each whole number from its first to its last, at most {MOST_DEPLOYMENTS}; list other values with commas"
            ))?;
            for value in from..=to {
                changes.push(Change::parse(&key, &value.to_string())?);
            }
        }
        Ok(Self(changes.into_iter().unique_by(ToString::to_string).collect()))
    }
}

/// Every combination, with the last key turning fastest. Without choices, the one that changes nothing.
pub fn deployments(all: &[Choices]) -> Result<Vec<Vec<Change>>, String> {
    if let Some(key) = all.iter().filter_map(|choices| Some(choices.0.first()?.key())).duplicates().next() {
        return Err(format!("--set names {key} twice; list its values once: --set {key}=A,B"));
    }
    if all.iter().fold(1_usize, |count, choices| count.saturating_mul(choices.0.len())) > MOST_DEPLOYMENTS {
        return Err(format!(
            "--set spans more than the limit of {MOST_DEPLOYMENTS} deployments; try fewer values at once"
        ));
    }
    Ok(all.iter().map(|choices| choices.0.iter().copied()).multi_cartesian_product().collect())
}

pub fn setting_of(changes: &[Change]) -> Setting {
    changes.iter().map(|change| (change.key().to_owned(), change.to_string())).collect()
}

impl Change {
    fn parse(key: &str, value: &str) -> Result<Self, String> {
        let count = |least: u64, most: u64| {
            // The last group of 131,072 would pass for a value of its own.
            let count = value.parse().ok().filter(|_| value == "0" || !value.starts_with('0'));
            count.filter(|count| (least..=most).contains(count)).ok_or(format!(
                "{key} is a whole number from {least} to {most}, without separators, and not '{value}'"
            ))
        };
        Ok(match key {
            "max_running" => Self::MaxRunning(count(1, 1 << 20)? as u32),
            "token_budget" => Self::TokenBudget(count(1, 1 << 24)? as u32),
            "kv_tokens" => Self::KvTokens(count(1, 1 << 40)?),
            "replicas" => Self::Replicas(count(1, MOST_WORKERS as u64)? as usize),
            "prefill_workers" => Self::PrefillWorkers(count(0, MOST_WORKERS as u64)? as usize),
            "prefix_cache" if ["on", "true", "off", "false"].contains(&value) => {
                Self::PrefixCache(["on", "true"].contains(&value))
            }
            "prefix_cache" => return Err("prefix_cache is on or off".into()),
            "routing" => {
                let known = ROUTINGS.iter().find(|(_, name)| *name == value.replace('_', "-"));
                Self::Routing(
                    known
                        .ok_or(format!("routing is one of {}", ROUTINGS.map(|(_, name)| name).join(", ")))?
                        .0,
                )
            }
            "speed" => {
                let factor = value
                    .trim_end_matches('x')
                    .parse()
                    .ok()
                    .filter(|own| (1.0 / MOST_SPEED..=MOST_SPEED).contains(own));
                Self::Speed(
                    factor.ok_or(format!(
                        "speed is a factor such as 1.5, and at most {MOST_SPEED} either way"
                    ))?,
                )
            }
            _ => {
                let flag = format!("--{}", key.trim_start_matches('_').replace('_', "-"));
                let by_flag = FLAGS
                    .iter()
                    .find_map(|flags| flags.sizes.iter().position(|names| names.contains(&&*flag)));
                let near = by_flag.map(|place| KEYS[place]).or(text::closest(key, KEYS));
                let hint = near.map(|near| format!("did you mean {near}? ")).unwrap_or_default();
                return Err(format!("there is no key {key}; {hint}The keys are {}", KEYS.join(", ")));
            }
        })
    }

    pub fn key(self) -> &'static str {
        KEYS[match self {
            Self::MaxRunning(_) => 0,
            Self::TokenBudget(_) => 1,
            Self::KvTokens(_) => 2,
            Self::PrefixCache(_) => 3,
            Self::Replicas(_) => 4,
            Self::PrefillWorkers(_) => 5,
            Self::Routing(_) => 6,
            Self::Speed(_) => 7,
        }]
    }

    /// As that server spells it. Absent where it has no flag for it, or is not known.
    pub fn as_flag(self, server: Spelling) -> Option<String> {
        // Dynamo's workers take the flags of their engine, which is most often vLLM.
        let software = server.software.or(server.is_dynamo.then_some(Software::Vllm));
        let flags = || FLAGS.iter().find(|flags| Some(flags.software) == software);
        let sized = |place: usize, size: u64| Some(format!("{} {size}", flags()?.sizes[place][0]));
        match self {
            Self::MaxRunning(most) => sized(0, most.into()),
            Self::TokenBudget(most) => sized(1, most.into()),
            Self::KvTokens(tokens) => sized(2, tokens.div_ceil(flags()?.unit(server.block_tokens))),
            Self::PrefixCache(is_on) => flags()?.prefix_cache[usize::from(is_on)].map(str::to_owned),
            Self::Routing(kind) => {
                let (flag, names) = if server.is_dynamo {
                    ("--router-mode", ["round-robin", "least-loaded", "kv", "random"])
                } else {
                    ("--policy", ["round_robin", "least_load", "cache_aware", "random"])
                };
                Some(format!(
                    "{flag} {} (at the router)",
                    names[ROUTINGS.iter().position(|(own, _)| *own == kind)?]
                ))
            }
            Self::Replicas(_) | Self::PrefillWorkers(_) | Self::Speed(_) => None,
        }
    }

    /// The changes that a server's command names, and its other words. Prefix caching is on unless it says otherwise.
    pub fn in_command(words: &[String], block_tokens: Option<u32>) -> (Vec<Self>, Vec<&str>) {
        let mut words = words
            .iter()
            .flat_map(|word| word.splitn(if word.starts_with("--") { 2 } else { 1 }, '='))
            .peekable();
        let (mut changes, mut rest, mut has_cache) = (Vec::new(), Vec::new(), true);
        while let Some(word) = words.next() {
            let flag = word.replace('_', "-");
            let switch = FLAGS
                .iter()
                .find_map(|flags| flags.prefix_cache.iter().position(|name| *name == Some(&*flag)));
            let sized = FLAGS.iter().find_map(|flags| {
                let place = flags.sizes.iter().position(|names| names.contains(&&*flag))?;
                let unit = if KEYS[place] == "kv_tokens" { flags.unit(block_tokens) } else { 1 };
                Self::parse(KEYS[place], &words.peek()?.parse::<u64>().ok()?.checked_mul(unit)?.to_string())
                    .ok()
            });
            match (switch, sized) {
                (Some(place), _) => has_cache = place == 1,
                (_, Some(change)) => changes.extend(words.next().map(|_| change)),
                _ => rest.push(word),
            }
        }
        changes.push(Self::PrefixCache(has_cache));
        (changes, rest)
    }
}

/// Its value.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::MaxRunning(most) | Self::TokenBudget(most) => most.fmt(f),
            Self::KvTokens(tokens) => tokens.fmt(f),
            Self::PrefixCache(is_on) => f.write_str(if is_on { "on" } else { "off" }),
            Self::Replicas(workers) | Self::PrefillWorkers(workers) => workers.fmt(f),
            Self::Routing(kind) => {
                f.write_str(ROUTINGS.iter().find(|(own, _)| *own == kind).map_or("", |(_, name)| name))
            }
            Self::Speed(factor) => factor.fmt(f),
        }
    }
}

/// What decides how a server's settings are spelt.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spelling {
    pub software: Option<Software>,
    pub is_dynamo: bool,
    pub block_tokens: Option<u32>,
}

struct ServerFlags {
    software: Software,
    /// For the first three keys, each with its other spellings.
    sizes: [&'static [&'static str]; 3],
    /// Off, and on.
    prefix_cache: [Option<&'static str>; 2],
}

impl ServerFlags {
    /// The tokens in one of what its cache's size is counted in.
    fn unit(&self, block_tokens: Option<u32>) -> u64 {
        const VLLM_BLOCK_TOKENS: u32 = 16;
        if self.software == Software::Vllm {
            block_tokens.unwrap_or(VLLM_BLOCK_TOKENS).max(1).into()
        } else {
            1
        }
    }
}

const FLAGS: [ServerFlags; 4] = [
    ServerFlags {
        software: Software::Vllm,
        sizes: [&["--max-num-seqs"], &["--max-num-batched-tokens"], &["--num-gpu-blocks-override"]],
        prefix_cache: [Some("--no-enable-prefix-caching"), Some("--enable-prefix-caching")],
    },
    ServerFlags {
        software: Software::Sglang,
        sizes: [&["--max-running-requests"], &["--chunked-prefill-size"], &["--max-total-tokens"]],
        prefix_cache: [Some("--disable-radix-cache"), None],
    },
    ServerFlags {
        software: Software::LlamaCpp,
        sizes: [&["--parallel", "-np"], &["--batch-size", "-b"], &["--ctx-size", "-c"]],
        prefix_cache: [Some("--no-cache-prompt"), Some("--cache-prompt")],
    },
    ServerFlags {
        software: Software::Llmbench,
        sizes: [&["--slots"], &["--prefill-chunk"], &["--kv-cells"]],
        prefix_cache: [Some("--no-prefix-reuse"), None],
    },
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_ranges_span_every_combination() {
        let choices = ["Replicas = 1..3, 8", "prefix-cache=ON,off"].map(|text| text.parse().unwrap());
        let all = deployments(&choices).unwrap();
        assert_eq!((all.len(), &all[7][..]), (8, &[Change::Replicas(8), Change::PrefixCache(false)][..]));
        assert_eq!(deployments(&[]).unwrap(), [[]]);
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, cause) in [
            ("replica=2", "did you mean replicas?"),
            ("max-num-seqs=2", "did you mean max_running?"),
            ("kv_tokens=131,072", "without separators"),
            ("kv_tokens=1000..90000", "at most 512"),
            ("replicas=0", "from 1 to 256"),
            ("routing=sticky", "round-robin, least-loaded"),
            ("speed=nan", "a factor"),
        ] {
            assert!(text.parse::<Choices>().unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn each_servers_flags_are_read_as_they_are_written() {
        let changes = [
            Change::MaxRunning(8),
            Change::TokenBudget(512),
            Change::KvTokens(6400),
            Change::PrefixCache(false),
        ];
        for software in FLAGS.map(|flags| flags.software) {
            let server = Spelling { software: Some(software), is_dynamo: false, block_tokens: Some(64) };
            let command =
                format!("bash -c serve {}", changes.map(|change| change.as_flag(server).unwrap()).join(" "));
            let words: Vec<String> = command.replacen(" 8", "=8", 1).split(' ').map(String::from).collect();
            assert_eq!(
                Change::in_command(&words, Some(64)),
                (changes.into(), vec!["bash", "-c", "serve"]),
                "{command}"
            );
        }
    }
}

//! The flags of `vllm bench serve` that `sweep` takes, rewritten as its own. They keep its defaults; `bench_serve`
//! has all of vLLM's flags, with vLLM's defaults.

use std::ffi::OsString;

use clap::{Arg, ArgAction};

use super::flags::Flags;
use crate::data::exit::{Failure, Result};

pub const BENCH_SERVE_ADVICE: &str = "`llmbench bench serve` takes a whole line of vLLM's, with vLLM's defaults: \
    the server at 127.0.0.1:8000, completions, and its lengths and counts";

const HOST: &str = "127.0.0.1";
const PORT: &str = "8000";
const RENAMED: [(&str, &str); 8] = [
    ("num-prompts", "requests"),
    ("num-warmups", "warmup"),
    ("served-model-name", "model"),
    ("random-output-len", "output-tokens"),
    ("sharegpt-output-len", "output-tokens"),
    ("custom-output-len", "output-tokens"),
    ("output-len", "output-tokens"),
    ("input-len", "random-input-len"),
];
const REWRITTEN: [&str; 11] = [
    "backend",
    "base-url",
    "host",
    "port",
    "endpoint",
    "request-rate",
    "dataset-name",
    "dataset-path",
    "random-input-len",
    "random-prefix-len",
    "random-range-ratio",
];
/// What llmbench does anyway, or has no use for.
const IGNORED_SWITCHES: [&str; 5] =
    ["ignore-eos", "trust-remote-code", "disable-tqdm", "save-result", "save-detailed"];
const IGNORED_VALUES: [&str; 2] = ["percentile-metrics", "metric-percentiles"];

pub fn arguments() -> impl Iterator<Item = Arg> {
    let flag = |name: &'static str| Arg::new(name).long(name).hide(true);
    let with_values = RENAMED.iter().map(|(name, _)| *name).chain(REWRITTEN).chain(IGNORED_VALUES).map(flag);
    with_values.chain(IGNORED_SWITCHES.map(|name| flag(name).action(ArgAction::SetTrue)))
}

/// Rewrites the command line, before it is laid over a scenario.
pub fn translate(flags: &mut Flags) -> Result<()> {
    if let Some(flag) = arguments().find(|flag| flags.has(flag.get_id().as_str())) {
        crate::app::terminal::say(&format!(
            "note: --{} is a flag of vLLM's, and this command has llmbench's defaults. {BENCH_SERVE_ADVICE}.",
            flag.get_id()
        ));
    }
    if flags.has("save-result") {
        crate::app::terminal::say(
            "note: every run is saved; `llmbench report RUN --format vllm` writes vLLM's result file",
        );
    }
    // That is vLLM's default rate. It stays in place for `add_defaults`.
    match number::<f64>(flags, "request-rate")?.or(flags.has("num-prompts").then_some(f64::INFINITY)) {
        Some(f64::INFINITY) => flags.set("request-rate", ["inf"]),
        Some(rate) => flags.set("rate", [format!("{rate}/s")]),
        None => {}
    }
    for name in IGNORED_SWITCHES.into_iter().chain(IGNORED_VALUES) {
        flags.take(name);
    }
    for (theirs, ours) in RENAMED {
        if let Some(value) = flags.take(theirs) {
            flags.set(ours, [value]);
        }
    }
    target(flags)?;
    workload(flags)
}

/// Adds vLLM's defaults, for what no layer has set.
pub fn add_defaults(flags: &mut Flags) {
    let (backend, endpoint) = (flags.take("backend"), flags.take("endpoint"));
    if (endpoint.is_some() || (backend.is_some() && !flags.has("url"))) && !flags.has("serve") {
        let base = flags.take("url").unwrap_or_else(|| format!("http://{HOST}:{PORT}"));
        flags.set("url", [format!("{}{}", base.trim_end_matches('/'), endpoint.unwrap_or_default())]);
    }
    let is_unpaced = flags.take("request-rate").is_some();
    if ["concurrency", "rate", "trace"].iter().any(|load| flags.has(load)) {
        return;
    }
    if let Some(cap) = flags.take("max-concurrency") {
        flags.take("burstiness");
        flags.set("concurrency", [cap]);
    } else if is_unpaced {
        // With no rate and no cap, vLLM sends everything at once.
        let everything = flags.take("requests").unwrap_or_else(|| "1000".into());
        flags.take("burstiness");
        flags.set("requests", [&everything]);
        flags.set("concurrency", [everything]);
    }
}

fn number<T: std::str::FromStr>(flags: &mut Flags, name: &str) -> Result<Option<T>> {
    let parse = |text: String| {
        text.parse().map_err(|_| Failure::usage(format!("--{name} {text} is not a number that it takes")))
    };
    flags.take(name).map(parse).transpose()
}

fn target(flags: &mut Flags) -> Result<()> {
    let [backend, base, host, port] = ["backend", "base-url", "host", "port"].map(|name| flags.take(name));
    if let Some(backend) = &backend {
        let api = match backend.as_str() {
            "vllm" | "openai" => "openai-completions",
            "openai-chat" | "openai-responses" => backend,
            _ => {
                return Err(Failure::usage(format!(
                    "--backend {backend} is not a text backend of vLLM's; use --api"
                )));
            }
        };
        flags.set("api", [api]);
        flags.set("backend", [backend]);
    }
    if base.is_some() || host.is_some() || port.is_some() {
        if flags.has("url") || flags.has("serve") {
            return Err(Failure::usage(
                "--base-url, --host and --port stand in for --url; with --url or --serve, leave them out",
            ));
        }
        let local =
            || format!("http://{}:{}", host.as_deref().unwrap_or(HOST), port.as_deref().unwrap_or(PORT));
        flags.set("url", [base.unwrap_or_else(local)]);
    }
    Ok(())
}

fn workload(flags: &mut Flags) -> Result<()> {
    let (name, path) = (flags.take("dataset-name"), flags.take("dataset-path"));
    let (input, prefix) =
        (number::<u32>(flags, "random-input-len")?, number::<u32>(flags, "random-prefix-len")?.unwrap_or(0));
    let spread = number::<f64>(flags, "random-range-ratio")?.unwrap_or(0.0);
    match (name.as_deref(), path) {
        (Some("random"), _) | (None, None) => {}
        (Some(name @ ("sharegpt" | "custom" | "burstgpt" | "timed_trace")), None) => {
            return Err(Failure::usage(format!("--dataset-name {name} needs --dataset-path")));
        }
        (None | Some("sharegpt" | "custom" | "burstgpt" | "timed_trace"), Some(path)) => {
            flags.set(if name.as_deref() == Some("timed_trace") { "trace" } else { "dataset" }, [path]);
            // vLLM sends the first turn only.
            if name.as_deref() == Some("sharegpt") && !flags.has("turns") {
                flags.set("turns", ["1"]);
            }
            return Ok(());
        }
        (Some(name), _) => {
            return Err(Failure::usage(format!(
                "--dataset-name {name} is not supported; export it to a file for --dataset"
            )));
        }
    }
    if !(0.0..1.0).contains(&spread) {
        return Err(Failure::usage("--random-range-ratio lies from 0 to below 1"));
    }
    let range = |mean: u32, shift: u32| -> OsString {
        let bound = |factor: f64| (f64::from(mean) * factor).round().max(1.0) + f64::from(shift);
        if spread == 0.0 {
            bound(1.0).to_string()
        } else {
            format!("{}..{}", bound(1.0 - spread), bound(1.0 + spread))
        }
        .into()
    };
    if let Some(input) = input.or((name.is_some() && !flags.has("input-tokens")).then_some(1024)) {
        flags.set("input-tokens", [range(input, prefix)]);
    }
    if spread > 0.0 {
        let output = number(flags, "output-tokens")?.unwrap_or(128);
        flags.set("output-tokens", [range(output, 0)]);
    }
    if prefix > 0 {
        flags.set("shared-prefix", [prefix.to_string()]);
    }
    Ok(())
}

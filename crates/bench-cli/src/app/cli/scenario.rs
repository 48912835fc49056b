//! Scenario files: the flags of `sweep` as TOML, with a list of steps that each change some of them.

use std::io::Read;
use std::path::Path;

use toml::{Table, Value};

use super::flags::{ClassFlags, FlagText, Flags, workload_names};
use super::settings::Settings;
use crate::data::exit::{Failure, Result};
use crate::data::text;

const FORMAT: i64 = 1;
const LARGEST_FILE: u64 = 1 << 20;
/// Keys whose values are read relative to the scenario file.
const PATHS: [&str; 3] = ["dataset", "trace", "ca-cert"];
/// The same where there is such a file, since these also take a name or JSON.
const PERHAPS_PATHS: [&str; 4] = ["tokenizer", "corpus", "tools", "json-schema"];

macro_rules! built_in {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../../scenarios/", $name, ".toml")))),*]
    };
}

const BUILT_IN: &[(&str, &str)] = built_in![
    "smoke",
    "chat",
    "rag",
    "summarise",
    "agents",
    "coding-agents",
    "tools",
    "structured",
    "reasoning",
    "natural-text",
    "images",
    "transcription",
    "embeddings",
    "rerank",
    "spike",
    "streaming-overload",
    "streaming-overload-fixed",
    "frontend-penalty",
    "frontend-penalty-fixed",
    "fake-streaming",
    "fake-streaming-fixed",
    "slot-slowdown",
    "slot-slowdown-fixed",
    "idle-slots",
    "idle-slots-fixed",
    "kv-pressure",
    "kv-pressure-fixed"
];

#[derive(Clone)]
pub struct Scenario {
    pub name: String,
    pub description: String,
    base: Section,
    steps: Vec<Section>,
}

#[derive(Clone, Default)]
struct Section {
    flags: Flags,
    /// What holds only when the bundled engine is the target.
    bundled: Flags,
}

impl Scenario {
    /// A file, or else a built-in name.
    pub fn load(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if let Some((_, toml)) = BUILT_IN.iter().find(|(known, _)| *known == name && !path.is_file()) {
            return Self::parse(name, toml, Path::new(""));
        }
        let toml = read_text(path).map_err(|error| {
            let names: Vec<&str> = BUILT_IN.iter().map(|(name, _)| *name).collect();
            let hint = text::closest(name, names.clone())
                .map(|near| format!(" Did you mean {near}?"))
                .unwrap_or_default();
            Failure::usage(format!(
                "cannot read the scenario {name}: {error}.{hint} Built in: {}",
                names.join(", ")
            ))
        })?;
        Self::parse(name, &toml, &path.with_file_name(""))
    }

    pub fn built_in() -> Result<Vec<Self>> {
        BUILT_IN.iter().map(|(name, toml)| Self::parse(name, toml, Path::new(""))).collect()
    }

    fn parse(name: &str, toml: &str, folder: &Path) -> Result<Self> {
        let bad = |message: String| Failure::usage(format!("{name}: {message}"));
        // The parser's own report quotes the line, which may hold a key.
        let mut table: Table = toml.parse().map_err(|error: toml::de::Error| {
            let line = error
                .span()
                .map_or(0, |span| toml.bytes().take(span.start).filter(|byte| *byte == b'\n').count())
                + 1;
            bad(format!("line {line}: {}", error.message()))
        })?;
        if let Some(format) = table.remove("format").filter(|format| format.as_integer() != Some(FORMAT)) {
            return Err(bad(format!("it has format {format}, and this llmbench reads format {FORMAT}")));
        }
        let description = table
            .remove("description")
            .as_ref()
            .and_then(Value::as_str)
            .unwrap_or_default()
            .trim()
            .to_owned();
        let steps = match table.remove("steps") {
            None => Vec::new(),
            Some(Value::Array(steps)) => steps,
            Some(_) => return Err(bad("write each step under its own [[steps]]".into())),
        };
        let step = |(step, number): (Value, usize)| {
            Section::parse(step, folder).map_err(|cause| bad(format!("step {number}: {cause}")))
        };
        let steps = steps.into_iter().zip(1..).map(step).collect::<Result<_>>()?;
        Ok(Self {
            name: name.to_owned(),
            description,
            base: Section::parse(table.into(), folder).map_err(bad)?,
            steps,
        })
    }

    /// All that it sets for its first step, for `--classes` to choose from.
    pub(super) fn as_class(&self, is_bundled: bool) -> Result<Flags> {
        let step = self.steps.first().cloned().unwrap_or_default();
        let flags = if is_bundled { self.for_bundled(&step) } else { self.base.flags.under(&step.flags) };
        if flags.has("trace") || flags.has("classes") || !flags.classes.is_empty() {
            return Err(Failure::usage(format!(
                "{} has a trace or classes of its own, so it cannot be a class",
                self.name
            )));
        }
        Ok(flags)
    }

    fn for_bundled(&self, step: &Section) -> Flags {
        self.base.flags.under(&self.base.bundled).under(&step.flags).under(&step.bundled)
    }

    /// Every setting as a flag, so that an edit of the file can be told from one of its comments.
    pub fn as_flags(&self) -> Vec<String> {
        let sections = [&self.base].into_iter().chain(&self.steps).enumerate();
        let of_section = |(number, section): (usize, &Section)| {
            let step = if number == 0 { String::new() } else { format!(" of step {number}") };
            let placed = |flags: &Flags, table: &str| -> Vec<String> {
                flags
                    .that_bear_on_figures()
                    .iter()
                    .map(|flag| format!("{flag} in the scenario{table}{step}"))
                    .collect()
            };
            [placed(&section.flags, ""), placed(&section.bundled, "'s [bundled]")].concat()
        };
        sections.flat_map(of_section).collect()
    }

    /// The settings of each step, with `flags` over them.
    pub(super) fn settings(&self, flags: &Flags, may_be_bundled: bool) -> Result<Vec<Settings>> {
        let only_the_base = [Section::default()];
        let steps = if self.steps.is_empty() { &only_the_base[..] } else { &self.steps };
        let settings_of = |(step, number): (&Section, usize)| {
            let general = self.base.flags.under(&step.flags).under(flags);
            let mut chosen = if !may_be_bundled || general.has("url") || general.has("serve") {
                general
            } else {
                self.for_bundled(step).under(flags)
            };
            // In a file of format 1, a cap without a load is a number of users.
            if !["concurrency", "rate", "shape", "trace"].iter().any(|load| chosen.has(load))
                && let Some(users) = chosen.text("max-concurrency")
            {
                chosen.retain(|name| !["max-concurrency", "burstiness"].contains(&name));
                chosen.set("concurrency", users)?;
            }
            let place = if self.steps.is_empty() {
                self.name.clone()
            } else {
                format!("{}, step {number}", self.name)
            };
            chosen.settings_for(may_be_bundled).map_err(|failure| failure.within(place))
        };
        steps.iter().zip(1..).map(settings_of).collect()
    }
}

impl Section {
    fn parse(value: Value, folder: &Path) -> Result<Self, String> {
        let Value::Table(mut table) = value else { return Err("it is not a table of settings".into()) };
        let mut bundled = match table.remove("bundled") {
            Some(Value::Table(bundled)) => bundled,
            Some(_) => return Err("`bundled` is not a table of settings".into()),
            None => Table::new(),
        };
        // Wherever it stands, it must not get in the way of --url.
        if let Some(engine) = table.remove("engine") {
            bundled.entry("engine").or_insert(engine);
        }
        Ok(Self { flags: flags(table, folder)?, bundled: flags(bundled, folder)? })
    }
}

/// The flags that one class may set for itself.
pub(super) fn class_keys() -> Vec<String> {
    workload_names().into_iter().chain(["slo", "header", "extra-body"].map(String::from)).collect()
}

fn flags(mut table: Table, folder: &Path) -> Result<Flags, String> {
    let has_tables = table.get("classes").and_then(|list| list.get(0)).is_some_and(Value::is_table);
    let listed = has_tables.then(|| table.remove("classes")?.try_into::<Vec<Table>>().ok()).flatten();
    let class = |(mut class, number): (Table, usize)| {
        if let Some(model) = class.remove("model") {
            class.entry("mix").or_insert(model);
        }
        let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let [name, share] = ["name", "share"].map(|key| class.remove(key).map(text));
        let flags =
            of_keys(class, folder, &class_keys()).map_err(|cause| format!("class {number}: {cause}"))?;
        Ok(ClassFlags { name: name.unwrap_or_default(), share, flags })
    };
    let classes = listed.into_iter().flatten().zip(1..).map(class).collect::<Result<_, String>>()?;
    let mut flags = of_keys(table, folder, &Flags::names())?;
    flags.classes = classes;
    Ok(flags)
}

fn of_keys(table: Table, folder: &Path, names: &[String]) -> Result<Flags, String> {
    let mut flags = FlagText::default();
    for (key, value) in table {
        let name = key.replace('_', "-");
        if !names.contains(&name) {
            if Flags::names().contains(&name) {
                return Err(format!(
                    "`{key}` holds for all classes together; set it above the first [[classes]]"
                ));
            }
            let known = names
                .iter()
                .map(String::as_str)
                .chain(["steps", "bundled", "description", "format", "name", "share"])
                .filter(|known| *known != name);
            let hint = super::hints::setting_for(&name)
                .or(text::closest(&name, known))
                .map(|near| format!(" Did you mean `{near}`?"))
                .unwrap_or_default();
            return Err(format!(
                "unknown key `{key}`.{hint} The keys are the flags of `llmbench sweep --help`."
            ));
        }
        let values = match value {
            Value::Array(values) if values.is_empty() => return Err(format!("`{key}` is an empty list")),
            // One list, and not a flag that is repeated.
            Value::Array(tools) if name == "tools" => vec![serde_json::json!(tools).to_string().into()],
            Value::Array(values) => values,
            value => vec![value],
        };
        let text = |value: Value| match value {
            Value::String(path)
                if PATHS.contains(&name.as_str())
                    || (PERHAPS_PATHS.contains(&name.as_str()) && folder.join(&path).exists()) =>
            {
                folder.join(path).into_os_string()
            }
            Value::String(text) => text.into(),
            Value::Table(_) => serde_json::json!(value).to_string().into(),
            other => other.to_string().into(),
        };
        flags.set(&name, values.into_iter().map(text));
    }
    flags.parse().map_err(|failure| failure.message)
}

/// Reads UTF-8 or UTF-16, with or without a byte order mark.
fn read_text(path: &Path) -> std::io::Result<String> {
    let mut text = String::new();
    let file = std::fs::File::open(path)?.take(LARGEST_FILE + 1);
    encoding_rs_io::DecodeReaderBytes::new(file).read_to_string(&mut text)?;
    if text.len() as u64 > LARGEST_FILE {
        return Err(std::io::Error::other("it is over the limit of 1 MiB"));
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::cli::settings::run_spec;
    use crate::app::planner::DraftPlan;

    const SCENARIO: &str = r#"
        concurrency = [2, 4]
        burst = true
        input_tokens = 2000
        extra-body = { top_k = 1 }
        [bundled]
        model = "builtin:tiny"
        input-tokens = 50
        [[steps]]
        label = "closed"
        [[steps]]
        rate = "2/s"
    "#;

    fn settings(toml: &str, given: &[(&str, &str)]) -> Result<Vec<Settings>> {
        let mut flags = FlagText::default();
        given.iter().for_each(|(name, value)| flags.set(name, [value]));
        Scenario::parse("s.toml", toml, Path::new(""))?.settings(&flags.parse()?, true)
    }

    #[test]
    fn a_cap_without_a_load_is_a_number_of_users() {
        let plan = |toml| DraftPlan::new(run_spec(&settings(toml, &[]).unwrap()).unwrap()).unwrap().steps;
        assert_eq!(plan("max-concurrency = 3"), plan("concurrency = 3"));
    }

    #[test]
    fn a_step_replaces_the_load_and_keeps_the_rest() {
        let steps = settings(SCENARIO, &[]).unwrap();
        assert_eq!((&steps[0].load.concurrency[..], steps[0].load.burst), (&[2, 4][..], true));
        assert!(
            steps[1].load.concurrency.is_empty() && !steps[1].load.burst && steps[1].load.rate.len() == 1
        );
        assert_eq!(steps[1].target.extra_body.as_deref(), Some(r#"{"top_k":1}"#));
        assert_eq!(steps[1].workload.input_tokens[0].mean(), 50.0);
    }

    #[test]
    fn flags_win_and_a_url_drops_what_was_for_the_bundled_engine() {
        let steps = settings(SCENARIO, &[("url", "h:1"), ("concurrency", "9")]).unwrap();
        assert!(steps.iter().all(|step| step.load.concurrency == [9] && step.load.rate.is_empty()));
        assert_eq!(
            (steps[0].target.model.as_deref(), steps[0].workload.input_tokens[0].mean()),
            (None, 2000.0)
        );
    }

    #[test]
    fn a_step_can_turn_a_switch_off_and_a_default_hides_no_key() {
        let steps =
            settings("plain = true\nseed = 7\n[[steps]]\n[[steps]]\nplain = false", &[("turns", "2")])
                .unwrap();
        let seen: Vec<_> = steps.iter().map(|step| (step.target.plain, step.workload.seed)).collect();
        assert_eq!(seen, [(true, 7), (false, 7)]);
    }

    #[test]
    fn mistakes_are_named_with_their_place() {
        for (toml, expected) in [
            ("concurency = 2", "s.toml: unknown key `concurency`. Did you mean `concurrency`?"),
            (
                "[[steps]]\n[[steps]]\nrate = 2",
                "s.toml: step 2: invalid value '2' for '--rate <RATE>': a rate needs its unit",
            ),
            ("seed = 1\napi-key = sk-123", "s.toml: line 2: "),
            ("max_tokens = 2", "s.toml: unknown key `max_tokens`. Did you mean `output-tokens`?"),
            (
                "dataset = 'a'\n[[steps]]\nshared-prefix = 5",
                "s.toml, step 1: --dataset cannot be used with --shared-prefix",
            ),
            ("format = 2", "s.toml: it has format 2"),
        ] {
            let message = settings(toml, &[]).err().unwrap().message;
            assert!(message.starts_with(expected) && !message.contains("sk-123"), "{message}");
        }
    }

    #[test]
    fn every_built_in_scenario_makes_a_plan() {
        for scenario in Scenario::built_in().unwrap() {
            let draft =
                DraftPlan::new(run_spec(&scenario.settings(&Flags::default(), true).unwrap()).unwrap())
                    .unwrap();
            assert!(!draft.steps.is_empty() && !scenario.description.is_empty(), "{}", scenario.name);
        }
    }
}

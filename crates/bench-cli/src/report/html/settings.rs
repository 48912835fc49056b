//! The command and settings of a run, as the end of the page shows them.

use serde::Serialize;
use serde_json::{Value, json};

use super::group::spaced;
use crate::analysis::point::Point;
use crate::analysis::run::Run;

#[derive(Serialize)]
pub struct Settings<'a> {
    /// Empty where the page shows one run.
    name: &'a str,
    command: String,
    version: &'a str,
    began: String,
    lines: String,
}

pub fn of<'a>(name: &'a str, run: &'a Run) -> Settings<'a> {
    const MOST_POINTS: usize = 50;
    let plan = run.plan();
    let words = plan.command.iter().map(|word| shlex::try_quote(word).unwrap_or_default());
    let command = words.collect::<Vec<_>>().join(" ");
    let began = crate::data::text::date(run.header.origin_unix_us) + " UTC";
    let mut lines = format!("slos: {}\ngate: {}\n", flat(&json!(plan.slos)), flat(&json!(plan.gate)));
    lines.extend(
        plan.targets
            .iter()
            .enumerate()
            .map(|(at, target)| format!("\ntarget {at}: {}\n", flat(&json!(target)))),
    );
    let points = Point::all(run);
    lines.extend(
        spaced(&points, MOST_POINTS)
            .map(|point| format!("\n{}: {}\n", point.title(), flat(&json!(point.plan)))),
    );
    Settings { name, command, version: &run.header.llmbench, began, lines }
}

/// JSON on one line, with room to wrap.
fn flat(value: &Value) -> String {
    match value {
        Value::Object(fields) => {
            let fields = fields.iter().filter(|(_, value)| !value.is_null());
            format!(
                "{{{}}}",
                fields.map(|(key, value)| format!("{key}: {}", flat(value))).collect::<Vec<_>>().join(", ")
            )
        }
        other => crate::data::text::excerpt(&other.to_string(), 2000),
    }
}

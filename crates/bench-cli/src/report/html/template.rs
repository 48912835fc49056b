//! Fills `page.html`. Every value is escaped unless it is marked safe.

use minijinja::{Environment, Error, HtmlEscape, Output, State, UndefinedBehavior, Value};

use crate::data::text;

pub fn render(values: Value) -> String {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_keep_trailing_newline(true);
    environment.set_formatter(write_value);
    environment.add_global("style", Value::from_safe_string(include_str!("page.css").into()));
    environment.add_global(
        "script",
        Value::from_safe_string([include_str!("tooltips.js"), include_str!("page.js")].join("\n")),
    );
    // The extension turns auto-escaping on.
    environment.render_named_str("page.html", include_str!("page.html"), values).unwrap_or_else(|error| {
        format!("This is a bug in llmbench; please report it: {}\n", HtmlEscape(&error.to_string()))
    })
}

/// Drops control characters too. Slashes need no escape, and URLs and model names stay searchable without one.
fn write_value(out: &mut Output, state: &State, value: &Value) -> Result<(), Error> {
    match value.as_str().filter(|_| !value.is_safe()) {
        Some(foreign) => {
            let escaped = HtmlEscape(&text::printable(foreign)).to_string();
            out.write_str(&escaped.replace("&#x2f;", "/")).map_err(Error::from)
        }
        None => minijinja::escape_formatter(out, state, value),
    }
}

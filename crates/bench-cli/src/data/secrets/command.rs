//! Shell commands as they may be shown and saved: a value stays only where it cannot be a secret.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::find::{DEEPEST, register_in_named_places};
use super::plain::{Place, is_name};
use super::registry::{REDACTED, redact, redact_in_name, register_suspected};

/// A shorter value would be found by chance in what the server prints.
const SHORTEST_SOUGHT: usize = 6;

/// `$NAME` and `${NAME}`, which the shell fills in, and `{name}`, which llmbench does.
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)\$\{(\w+)\}|\$([A-Z_][A-Z0-9_]*\b|\d\b)|\$$|\{[A-Za-z_][\w.-]*\}")
        .expect("the pattern is valid")
});

fn stays(value: &str, place: Place) -> bool {
    place.admits(&REFERENCE.replace_all(value, ""))
}

pub fn scrub_command(command: &str) -> String {
    redact(&Walk { stays: &mut stays }.command(command, Place::Setting, 0))
}

/// What `scrub_command` hides, but for what is named a secret: a new key makes no other server.
pub fn hidden_settings(command: &str) -> Vec<String> {
    let hidden = values_of(command).into_iter().filter(|(value, place)| !stays(value, *place));
    hidden.filter(|(_, place)| *place != Place::Secret).map(|(value, _)| value).collect()
}

/// One of the values that `tune` tries for `{name}`, judged by where that stands in `template`.
pub fn scrub_choice(template: &str, name: &str, value: &str) -> String {
    let marker = format!("{{{name}}}");
    let places = values_of(template).into_iter().filter(|(own, _)| own.contains(&marker));
    let place = match places.map(|(_, place)| place).min() {
        Some(Place::Secret) => Place::Secret,
        Some(Place::Variable) => Place::under(name, Place::Other),
        own => Place::under(name, own.unwrap_or(Place::Choice).max(Place::Choice)),
    };
    // A value may be several words that the template quotes.
    if !value.is_empty() && (place < Place::Choice && !place.admits(value)) {
        return REDACTED.into();
    }
    redact_in_name(&Walk { stays: &mut stays }.command(value, place, 0))
}

/// Registers what a server may echo of its command, and of the variables that the command names.
pub fn register_in_command(command: &str) {
    register_in_named_places(command);
    let variables = REFERENCE.captures_iter(command).filter_map(|found| found.get(1).or(found.get(2)));
    let expanded = variables.filter_map(|name| std::env::var(name.as_str()).ok());
    let hidden = values_of(command).into_iter().filter(|(value, place)| !stays(value, *place));
    // Ordinary words are hidden in the command alone, or messages would lose them too.
    for value in hidden.map(|(value, _)| value).chain(expanded) {
        let whole = Some(value.as_str()).filter(|value| redact(value) == *value);
        let parts = whole.into_iter().chain(value.split([' ', '&', '=', ',', ';', ':']));
        parts
            .filter(|part| part.len() >= SHORTEST_SOUGHT && !Place::Choice.admits(part))
            .for_each(register_suspected);
    }
}

fn values_of(command: &str) -> Vec<(String, Place)> {
    let mut values = Vec::new();
    let mut note = |value: &str, place| {
        values.push((value.to_owned(), place));
        true
    };
    Walk { stays: &mut note }.command(command, Place::Setting, 0);
    values
}

/// Copies a command, and asks of each value in it whether it stays.
struct Walk<'a> {
    stays: &'a mut dyn FnMut(&str, Place) -> bool,
}

impl Walk<'_> {
    /// `place` is that of the first word.
    fn command(&mut self, command: &str, mut place: Place, depth: usize) -> String {
        static WORD: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"(?s)(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|[^ \t\r\n;&|()<>'"\\])+"#)
                .expect("the pattern is valid")
        });
        let (mut copy, mut done) = (String::new(), 0);
        for typed in WORD.find_iter(command) {
            let between = &command[done..typed.start()];
            if between.contains([';', '&', '|', '\n']) {
                place = Place::Setting;
            }
            // The empty quotes keep a leading `#` from beginning a comment.
            let word = shlex::split(&format!("''{}", typed.as_str())).unwrap_or_default().concat();
            let variable =
                assignment(typed.as_str()).and(assignment(&word)).filter(|(name, _)| !is_flag(name));
            let shown = match variable {
                Some((name, value)) if place > Place::Variable => self.variable(name, value),
                _ if is_flag(&word) => word.clone(),
                _ => self.value(&word, place, depth),
            };
            copy.extend([between, &if shown == word { typed.as_str().into() } else { quoted(&shown) }]);
            place = match word.as_str() {
                "" if typed.as_str().starts_with('\\') => place,
                _ if is_flag(&word) => Place::under(&word, Place::Other),
                // The program is still to come.
                "exec" | "env" => Place::Setting,
                _ if place == Place::Setting && variable.is_some() => place,
                _ => Place::Other,
            };
            done = typed.end();
        }
        copy + &command[done..]
    }

    fn value(&mut self, text: &str, place: Place, depth: usize) -> String {
        if depth > DEEPEST {
            return self.whole(text, Place::Secret);
        }
        match assignment(text) {
            Some((flag, value)) if is_flag(flag) => {
                return format!("{flag}={}", self.value(value, Place::under(flag, Place::Other), depth + 1));
            }
            _ if place <= Place::Variable => return self.whole(text, place),
            _ if REFERENCE.replace_all(text, "").starts_with(['{', '[']) => {
                return self.json(text, place, depth);
            }
            // As in `ssh host 'vllm serve --port 80'`, which may begin with a variable.
            _ if text.contains(" -") || text.contains(" {port}") => {
                return self.command(text, Place::Setting, depth + 1);
            }
            Some((name, value)) => return self.variable(name, value),
            None => {}
        }
        match text.split_once("://") {
            Some((scheme, rest)) if is_name(scheme) => format!("{scheme}://{}", self.url(rest)),
            _ => self.whole(text, place),
        }
    }

    fn variable(&mut self, name: &str, value: &str) -> String {
        format!("{name}={}", self.whole(value, Place::under(name, Place::Variable)))
    }

    fn whole(&mut self, text: &str, place: Place) -> String {
        if (self.stays)(text, place) { text.into() } else { REDACTED.into() }
    }

    /// What follows the scheme. A login and a query are secrets, whatever their names.
    fn url(&mut self, text: &str) -> String {
        let (text, query) =
            text.split_once(['?', '#']).map_or((text, None), |(text, query)| (text, Some(query)));
        let (login, text) = text.rsplit_once('@').map_or((None, text), |(login, text)| (Some(login), text));
        let (host, path) = text.split_at(text.find('/').unwrap_or(text.len()));
        let login = login.map(|login| self.whole(login, Place::Secret) + "@").unwrap_or_default();
        let query = query.map(|query| format!("?{}", self.whole(query, Place::Secret))).unwrap_or_default();
        format!("{login}{}{}{query}", self.whole(host, Place::Setting), self.whole(path, Place::Setting))
    }

    /// Token by token, since a template or a Python dictionary is no valid JSON.
    fn json(&mut self, text: &str, mut place: Place, depth: usize) -> String {
        static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"(?s)(?:"((?:\\.|[^"\\])*)"|'([^']*)'|(\{[A-Za-z_][a-zA-Z0-9_.-]*\}|[^ \t\r\n{}\[\],:"']+))( *:)?"#)
                .expect("the pattern is valid")
        });
        let shown = |found: &Captures| {
            let token = (1..=3).find_map(|group| found.get(group)).map_or("", |token| token.as_str());
            let shown = if found.get(4).is_some() {
                place = Place::under(token, Place::Other);
                self.whole(token, Place::Setting)
            } else {
                self.value(token, place, depth + 1)
            };
            found[0].replacen(token, &shown, 1)
        };
        TOKEN.replace_all(text, shown).into_owned()
    }
}

/// A value may be joined to a flag of one dash, as in `-pPASSWORD`, so that must be plain as a whole.
fn is_flag(word: &str) -> bool {
    let word = REFERENCE.replace_all(word, "");
    match word.strip_prefix("--") {
        Some(name) => is_name(name),
        None => word.strip_prefix('-').is_some_and(|name| {
            name.starts_with(|c: char| c.is_ascii_alphabetic())
                && !name.contains('/')
                && Place::Choice.admits(name)
        }),
    }
}

/// The padding of base64 makes no assignment.
fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, value)| {
        !name.contains(['/', ':']) && is_name(name) && !value.trim_start_matches('=').is_empty()
    })
}

fn quoted(word: &str) -> Cow<'_, str> {
    let needs_quotes = word.contains(|c: char| c.is_whitespace() || "'\";&|()<>\\".contains(c));
    if needs_quotes { format!("'{}'", word.replace('\'', r"'\''")).into() } else { word.into() }
}

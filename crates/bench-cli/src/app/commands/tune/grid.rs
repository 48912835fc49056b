//! The settings that `--try` spans, and the server's command for each.

use std::str::FromStr;

use itertools::Itertools;

use crate::data::exit::{Failure, Result};
use crate::data::secrets;
use crate::data::tuning::Setting;

/// At a few minutes a server, more would take days.
const MOST_SETTINGS: usize = 1000;
/// llmbench fills it in itself.
const PORT: &str = "port";

/// One `--try`.
#[derive(Clone)]
pub struct Knob {
    name: String,
    values: Vec<String>,
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

impl FromStr for Knob {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, values) = text.split_once('=').ok_or("write NAME=A,B, such as slots=8,16,32")?;
        if !is_name(name.trim()) || name.trim() == PORT {
            return Err("a name is made of letters, digits, - and _, and is not port");
        }
        let values =
            secrets::split_choices(values).ok_or("a quote or a bracket in the values has no partner")?;
        let values = values.into_iter().map(|value| value.trim().to_owned()).unique().collect();
        Ok(Self { name: name.trim().into(), values })
    }
}

/// `template` in pieces, each with the name that it stands for if it is a `{NAME}`. A shell's `${NAME}` is none.
fn pieces(template: &str) -> Vec<(&str, Option<&str>)> {
    let (mut pieces, mut done) = (Vec::new(), 0);
    for (open, _) in template.match_indices('{').filter(|(open, _)| !template[..*open].ends_with('$')) {
        if let Some((name, _)) = template[open + 1..].split_once('}').filter(|(name, _)| is_name(name)) {
            let end = open + name.len() + 2;
            pieces.extend([(&template[done..open], None), (&template[open..end], Some(name))]);
            done = end;
        }
    }
    pieces.push((&template[done..], None));
    pieces
}

/// Values go in as they were typed, so one may be empty or hold several flags.
pub fn fill(template: &str, setting: &Setting) -> String {
    let filled = |(text, name): (&str, Option<&str>)| {
        name.and_then(|name| setting.get(name)).cloned().unwrap_or(text.into())
    };
    pieces(template).into_iter().map(filled).collect()
}

/// Every combination, with the last knob turning fastest. `flag` is the one that gave `template`.
pub fn settings(knobs: &[Knob], flag: &str, template: &str) -> Result<Vec<Setting>> {
    let named: Vec<&str> = pieces(template).into_iter().filter_map(|(_, name)| name).collect();
    let mistake = if let Some(twice) = knobs.iter().map(|knob| &knob.name).duplicates().next() {
        format!("--try names {twice} twice; list its values once: --try {twice}=A,B")
    } else if let Some(Knob { name, .. }) = knobs.iter().find(|knob| !named.contains(&&*knob.name)) {
        format!("--{flag} has no {{{name}}}, so --try {name} would change nothing")
    } else if let Some(name) =
        named.iter().find(|name| **name != PORT && knobs.iter().all(|knob| knob.name != **name))
    {
        format!("--{flag} has {{{name}}}, which nothing fills in; add --try {name}=A,B")
    } else if knobs.iter().fold(1_usize, |count, knob| count.saturating_mul(knob.values.len()))
        > MOST_SETTINGS
    {
        format!("the grid has more than the limit of {MOST_SETTINGS} settings; try fewer values at once")
    } else {
        let choices =
            knobs.iter().map(|knob| knob.values.iter().map(|value| (knob.name.clone(), value.clone())));
        return Ok(choices.multi_cartesian_product().map(Setting::from_iter).collect());
    };
    Err(Failure::usage(mistake))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commands(template: &str, knobs: &[&str]) -> Result<Vec<String>> {
        let knobs: Vec<Knob> = knobs.iter().map(|knob| knob.parse().unwrap()).collect();
        Ok(settings(&knobs, "serve", template)?.iter().map(|setting| fill(template, setting)).collect())
    }

    #[test]
    fn only_the_knobs_are_filled_in_and_each_once() {
        let filled = commands(r#"s ${HOME} {port} '{"k":{a}}' {b}"#, &["a=1, 2,1", "b={a},"]).unwrap();
        let ends: Vec<&str> =
            filled.iter().map(|line| line.strip_prefix(r#"s ${HOME} {port} '{"k":"#).unwrap()).collect();
        assert_eq!(ends, ["1}' {a}", "1}' ", "2}' {a}", "2}' "]);
    }

    #[test]
    fn a_comma_in_quotes_or_brackets_stays_in_its_value() {
        let values =
            [r#"--draft '{"method":"ngram","tokens":3}'"#, r#"{"a":"}","b":[1,2]}"#, "'3,1'", r"0\,1", ""];
        let filled = commands("{v}", &[&format!("v={}", values.join(","))]).unwrap();
        assert_eq!(filled, values);
        for unpaired in ["v=[1,2", "v=1],2", "v='1,2"] {
            assert!(unpaired.parse::<Knob>().err().unwrap().contains("no partner"), "{unpaired}");
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (template, knobs, cause) in [
            ("s {slot}", &["slots=1"][..], "has no {slots}"),
            ("s {a} {b}", &["a=1"], "add --try b="),
            ("s {a}", &["a=1", "a=2"], "names a twice"),
        ] {
            assert!(commands(template, knobs).unwrap_err().message.contains(cause), "{cause}");
        }
    }
}

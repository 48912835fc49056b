//! The labels that pick one deployment. They are parsed and quoted anew, so nothing else of them reaches a query.

use std::sync::LazyLock;

use itertools::Itertools;
use regex::Regex;

static MATCHER: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let value = r#"(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^,"'{}]*))"#;
    Regex::new(&format!("^ *([A-Za-z_][A-Za-z0-9_]*) *(=~|!~|!=|=) *{value} *(?:,|$)")).ok()
});

/// Each a label, an operator and a quoted value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector(Vec<String>);

impl std::str::FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let mut rest = text.strip_prefix('{').and_then(|inner| inner.strip_suffix('}')).unwrap_or(text);
        let mut matchers = Vec::new();
        while !rest.trim().is_empty() {
            let found = MATCHER.as_ref().and_then(|matcher| matcher.captures(rest));
            let found = found
                .filter(|found| &found[1] != "__name__")
                .ok_or("write labels, such as namespace=prod,pod=~llama.*")?;
            let value = match (found.get(3), found.get(4).or(found.get(5))) {
                (Some(escaped), _) => serde_json::from_str(&format!("\"{}\"", escaped.as_str()))
                    .map_err(|_| "between double quotes, write a backslash twice")?,
                (_, plain) => plain.map_or("", |plain| plain.as_str().trim()).to_owned(),
            };
            // PromQL's strings take JSON's escapes.
            matchers.push(format!("{}{}{}", &found[1], &found[2], serde_json::Value::from(value)));
            rest = &rest[found[0].len()..];
        }
        Ok(Self(matchers))
    }
}

impl Selector {
    pub fn joined(all: &[Self]) -> Self {
        Self(all.iter().flat_map(|own| own.0.clone()).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For the series whose names match a pattern of ours.
    pub(super) fn query(&self, names: &str) -> String {
        format!("{{{}}}", [format!("__name__=~\"{names}\"")].iter().chain(&self.0).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_typed_stays_a_value() {
        let query = |text: &str| text.parse::<Selector>().map(|own| own.query("up"));
        for text in [r#"{job="a b", pod=~"x\\.y"}"#, r"job=a b,pod=~x\.y", r"job = 'a b' , pod=~'x\.y',"] {
            assert_eq!(query(text).unwrap(), r#"{__name__=~"up",job="a b",pod=~"x\\.y"}"#);
        }
        assert_eq!(query(r#"job='"} or up{a="'"#).unwrap(), r#"{__name__=~"up",job="\"} or up{a=\""}"#);
        for text in [r#"job="a"} or up{b="c""#, "job", "__name__=up", "rate(up[5m])"] {
            assert!(query(text).is_err(), "{text}");
        }
    }
}

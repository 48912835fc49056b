//! Prometheus's text format.

/// One line of a page.
pub struct Series<'a> {
    pub name: &'a str,
    /// Values keep their escapes.
    labels: Vec<(&'a str, &'a str)>,
    pub value: f64,
}

impl<'a> Series<'a> {
    /// `None` for a comment, a broken line, or a value that is no count or share.
    pub fn parse(line: &'a str) -> Option<Self> {
        let line = Some(line.trim()).filter(|line| !line.starts_with('#'))?;
        let (name, mut rest) = line.split_at(line.find(['{', ' ', '\t'])?);
        let mut labels = Vec::new();
        if let Some(mut inside) = rest.trim_start().strip_prefix('{') {
            rest = loop {
                inside = inside.trim_start_matches([',', ' ']);
                if let Some(after) = inside.strip_prefix('}') {
                    break after;
                }
                let (label, quoted) = inside.split_once('=')?;
                let (value, after) = split_quoted(quoted.trim_start())?;
                labels.push((label.trim(), value));
                inside = after;
            };
        }
        let value =
            rest.split_whitespace().next()?.parse().ok().filter(|value| (0.0..1e18).contains(value))?;
        Some(Self { name, labels, value })
    }

    pub fn label(&self, name: &str) -> Option<&'a str> {
        self.labels.iter().find(|(label, _)| *label == name).map(|(_, value)| *value)
    }
}

/// What stands between the leading quotation mark and its mate, and what follows.
fn split_quoted(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('"')?;
    let mut escaped = false;
    let end = text.bytes().position(|byte| {
        let closes = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    })?;
    Some((&text[..end], &text[end + 1..]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Series;

    #[test]
    fn labels_may_hold_anything_and_a_timestamp_may_follow() {
        let series = Series::parse(r#"a:b{model="x} 9,\"y\\", kind="used",} 2.5e1 1700000000"#).unwrap();
        assert_eq!((series.name, series.label("kind"), series.value), ("a:b", Some("used"), 25.0));
    }

    #[test]
    fn what_is_no_count_is_left_out() {
        for line in ["", "# TYPE a 1", "a", "a NaN", "a +Inf", "a -1", "a{b=\"c} 1", "{\"json\": 1}"] {
            assert!(Series::parse(line).is_none(), "{line}");
        }
    }

    proptest! {
        #[test]
        fn any_line_gives_a_finite_value_or_none(line in r#"(a|é|\{|\}|=|"|\\|,| |1|e999|b="c"){0,16}"#) {
            prop_assert!(Series::parse(&line).is_none_or(|series| series.value.is_finite()));
        }
    }
}

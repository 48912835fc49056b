//! Small helpers for text shown to people.

pub const NOT_UTF_8: &str = "it is not UTF-8 text; save it as UTF-8 (in Excel, as \"CSV UTF-8\")";

/// A file's bytes as text: UTF-8, or what its byte order mark says.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err(NOT_UTF_8.into()),
    }
}

/// Makes foreign text safe for a terminal: no escape sequences, no reordering. Line breaks stay.
pub fn printable(text: &str) -> String {
    let is_unsafe = |c: char| {
        (c.is_control() && c != '\n') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars().map(|c| if is_unsafe(c) { ' ' } else { c }).collect()
}

/// One line of at most `limit` characters, and an ellipsis where some were cut.
pub fn excerpt(text: &str, limit: usize) -> String {
    let mut line = text.split_whitespace().flat_map(|word| [" ", word]).skip(1).flat_map(str::chars);
    let kept: String = line.by_ref().take(limit).collect();
    if line.next().is_some() { kept + "…" } else { kept }
}

/// A figure with as many decimals as its size deserves.
pub fn figure(value: f64) -> String {
    match value.abs() {
        size if size >= 1000.0 => format!("{value:.0}"),
        size if size >= 100.0 => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

pub fn milliseconds(ms: f64) -> String {
    if ms.abs() >= 10_000.0 { format!("{:.1} s", ms / 1000.0) } else { format!("{} ms", figure(ms)) }
}

/// Three significant figures, for a headline or a screen that changes.
pub fn brief(value: f64) -> String {
    match value.abs() {
        size if size >= 99.95 => format!("{value:.0}"),
        size if size >= 9.995 => format!("{value:.1}"),
        size if size >= 0.09995 || size == 0.0 => format!("{value:.2}"),
        _ => format!("{value:.4}"),
    }
}

pub fn brief_time(ms: f64) -> String {
    if ms.abs() >= 999.5 { format!("{} s", brief(ms / 1000.0)) } else { format!("{} ms", brief(ms)) }
}

/// A block for each value, from the lowest at `low` to the highest at `high`.
pub fn sparkline<'a>(values: impl IntoIterator<Item = &'a Option<f64>>, low: f64, high: f64) -> String {
    const BLOCKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let block = |value: f64| BLOCKS[(((value - low) / (high - low) * 7.0).round() as usize).min(7)];
    values.into_iter().map(|value| value.map_or(' ', block)).collect()
}

/// A moment in microseconds since 1970, to the minute.
pub fn date(unix_us: u64) -> String {
    let moment = i64::try_from(unix_us).ok().and_then(|us| jiff::Timestamp::from_microsecond(us).ok());
    moment.map(|moment| moment.strftime("%Y-%m-%d %H:%M").to_string()).unwrap_or_default()
}

/// A length of time as an estimate would be spoken.
pub fn roughly(seconds: f64) -> String {
    match seconds {
        s if s < 120.0 => format!("{:.0} s", s.max(1.0)),
        s if s < 7200.0 => format!("{:.0} min", s / 60.0),
        s => format!("{:.1} h", s / 3600.0),
    }
}

/// The known name that `given` is most likely a slip for.
pub fn closest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(given, name), name));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// Whether a list of words with spaces between them holds this one.
pub fn is_among(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|known| known == word)
}

/// An error with the chain of its causes, which is where libraries keep the useful part.
pub fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut parts: Vec<String> =
        std::iter::successors(Some(error), |e| e.source()).map(|e| e.to_string()).collect();
    parts.dedup();
    parts.join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_cannot_reach_a_terminal() {
        assert_eq!(printable("a\x1b[2Jb\r\u{9b}c\nd"), "a [2Jb  c\nd");
    }

    #[test]
    fn an_excerpt_is_one_line_cut_between_characters() {
        assert_eq!(excerpt(" é\n\n üß long", 4), "é üß…");
        assert_eq!(excerpt("a b", 3), "a b");
    }
}

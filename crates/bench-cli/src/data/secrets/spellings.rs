//! The ways in which an echo may spell a secret.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use regex::Regex;

/// From this length on, a match in another case is no ordinary word.
const SHORTEST_CASELESS: usize = 12;
/// Encoders seldom escape letters and digits. Allowing for it in a longer secret would make its pattern slow to build.
const LONGEST_FULLY_ESCAPED: usize = 64;
/// A shorter piece of base64 could occur by chance.
const SHORTEST_BASE64: usize = 8;

/// Matches the secret with any of its characters escaped, and in base64. `None` if it is too long for a pattern.
pub fn pattern(secret: &str) -> Option<Regex> {
    let encoded =
        base64_forms(secret).into_iter().map(|form| form.chars().map(punctuation_escaped).collect());
    let plain = secret.chars().map(|c| {
        let spellings =
            if secret.len() <= LONGEST_FULLY_ESCAPED { escaped(c) } else { punctuation_escaped(c) };
        if c.is_ascii_alphabetic() && secret.len() >= SHORTEST_CASELESS {
            format!("(?:{spellings}|(?i-u:{c}))")
        } else {
            spellings
        }
    });
    let forms: Vec<String> = std::iter::once(plain.collect()).chain(encoded).collect();
    Regex::new(&forms.join("|")).ok()
}

fn punctuation_escaped(c: char) -> String {
    if c.is_ascii_alphanumeric() { c.to_string() } else { escaped(c) }
}

/// As JSON, Python, a shell, a URL or HTML writes `c`, also where the text was escaped more than once.
fn escaped(c: char) -> String {
    let (code, bytes) = (u32::from(c), c.to_string().into_bytes());
    let percent: String = bytes.iter().map(|byte| format!("%(?:25)*{byte:02x}")).collect();
    let python: String = bytes.iter().map(|byte| format!(r"\\+x{byte:02x}")).collect();
    let json: String = c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!(r"\\+u{unit:04x}")).collect();
    let html = format!("&(?:amp;)*(?:#0*{code}|#x0*{code:x});");
    let special = match c {
        ' ' => r"|\+",
        '\n' => r"|\\+n",
        '\r' => r"|\\+r",
        '\t' => r"|\\+t",
        '\'' => r#"|'\\+''|'"'"'"#,
        _ => "",
    };
    // Any named entity will do, since the rest of the secret must match too.
    let (entity, backslashes) =
        if c.is_ascii_alphanumeric() { ("", "") } else { ("|&(?:amp;)*[a-z]+;", r"\\*") };
    let literal = regex::escape(&c.to_string());
    format!("(?:(?i-u:{percent}|{python}|{json}|{html}{entity}{special})|{backslashes}{literal})")
}

/// The characters that the secret alone decides, at each of the three offsets that it can have in longer text.
fn base64_forms(secret: &str) -> Vec<String> {
    let mut forms = Vec::new();
    for offset in 0..3_usize {
        let bytes = [&[0_u8; 2][..offset], secret.as_bytes()].concat();
        let own = (offset * 8).div_ceil(6)..bytes.len() * 8 / 6;
        for alphabet in [STANDARD_NO_PAD, URL_SAFE_NO_PAD] {
            forms.extend(alphabet.encode(&bytes).get(own.clone()).map(str::to_owned));
        }
    }
    forms.retain(|form| form.len() >= SHORTEST_BASE64);
    forms.dedup();
    forms
}

//! Looks over an answer for what no healthy model writes. It runs off the timed path, and reads little of a long one.

use super::markers;
use super::protocol::Reply;
use crate::data::answer::Flaw;

/// Token 0 of the common vocabularies, which sampling gives once the logits are not numbers, and half a character.
const DEGENERATE_RUNS: [&str; 4] = [
    "!!!!!!!!!!!!",
    "<unk><unk><unk><unk>",
    "<pad><pad><pad><pad>",
    "\u{fffd}\u{fffd}\u{fffd}\u{fffd}\u{fffd}\u{fffd}\u{fffd}\u{fffd}",
];
/// Once an answer has gone wrong it stays so, and its last characters show it.
const TAIL_CHARS: usize = 96;
const REPEATED_CHARS: usize = 48;
const LONGEST_PIECE: usize = 12;
const FEWEST_CHARS: usize = 16;
/// Prose has few symbols, and over a third of its Latin letters are vowels, against a fifth of random ones.
const MOST_SYMBOLS: f64 = 0.35;
const FEWEST_VOWELS: f64 = 0.24;
const MOST_SCRIPT_CHANGES: usize = 6;

pub fn flaw(reply: &Reply) -> Option<Flaw> {
    let record = &reply.record;
    let texts = [&reply.text, &reply.reasoning];
    if texts.iter().any(|text| markers::holds_foreign(text, record.step, record.index)) {
        return Some(Flaw::ForeignMarker);
    }
    of_text(texts.into_iter().find(|text| !text.is_empty()).filter(|_| record.is_ok())?)
}

fn of_text(text: &str) -> Option<Flaw> {
    let tail: Vec<char> = text.chars().rev().take(TAIL_CHARS).collect();
    let visible = || tail.iter().copied().filter(|c| !c.is_whitespace());
    let marks = visible().take_while(|c| *c == '!').count();
    if marks >= DEGENERATE_RUNS[0].len()
        || (marks >= 4 && marks == visible().count())
        || DEGENERATE_RUNS.iter().any(|run| text.contains(run))
    {
        return Some(Flaw::Degenerate);
    }
    let end = tail.get(..REPEATED_CHARS);
    if end.is_some_and(|end| (1..=LONGEST_PIECE).any(|piece| end[piece..] == end[..end.len() - piece])) {
        return Some(Flaw::Repetition);
    }
    (visible().count() >= FEWEST_CHARS && is_noise(&visible().collect::<Vec<_>>())).then_some(Flaw::Noise)
}

fn is_noise(chars: &[char]) -> bool {
    let count = |holds: fn(char) -> bool| chars.iter().filter(|c| holds(**c)).count() as f64;
    let symbols = count(|c| !c.is_alphanumeric() && !".,'\"-:;?()，。、".contains(c));
    let (latin, vowels) = (count(|c| c.is_ascii_lowercase()), count(|c| "aeiouy".contains(c)));
    // Roughly by Unicode's blocks: Latin with its accents, then Greek to Thai, and all of East Asia as one.
    let script = |c: char| match u32::from(c) {
        ..0x370 | 0x1e00..0x1f00 => 0,
        code @ ..0x2e80 => code >> 8,
        _ => 0x30,
    };
    let scripts: Vec<u32> = chars.iter().copied().filter(|c| c.is_alphabetic()).map(script).collect();
    symbols > MOST_SYMBOLS * chars.len() as f64
        || (latin >= 40.0 && vowels < FEWEST_VOWELS * latin)
        || scripts.windows(2).filter(|pair| pair[0] != pair[1]).count() > MOST_SCRIPT_CHANGES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prose_in_any_language_has_no_flaw() {
        for text in [
            "",
            "Yes!",
            "Wow!!! That is, without any doubt, the best story (of three) that I have heard: thank you.",
            "Das Mädchen lief über die Brücke, und niemand wusste, wohin sie an diesem Abend wollte.",
            "今天的天气很好，我们一起去公园散步，然后在 Python 课上学习了新的内容。",
            "Вчера мы долго гуляли по городу и говорили о том, что будет дальше.",
        ] {
            assert_eq!(of_text(text), None, "{text}");
        }
    }

    #[test]
    fn each_kind_of_garbage_is_told_apart() {
        for (text, flaw) in [
            ("!!!!".to_owned(), Flaw::Degenerate),
            (format!("Once upon{} a time", "!".repeat(12)), Flaw::Degenerate),
            (format!("Once{}", " !".repeat(12)), Flaw::Degenerate),
            (format!("It was{}", " so very".repeat(8)), Flaw::Repetition),
            ("the}{[/ ##_> =%$ a@@ <|~ ^*\\".to_owned(), Flaw::Noise),
            ("ing的ция تم ous界 ный ter값 ση ed".to_owned(), Flaw::Noise),
            ("xkcq wrtp zzgh bnmv qlkd fjsh trwq pmnb vcxz lkjh gfds".to_owned(), Flaw::Noise),
        ] {
            assert_eq!(of_text(&text), Some(flaw), "{text}");
        }
    }
}

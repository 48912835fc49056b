//! The report for a pull request, a job summary or a chat. It reads well whether it is rendered or not.

use console::{Alignment, measure_text_width, pad_str};
use itertools::Itertools;

use super::document::{Block, Document, Role, Section};
use super::grid::Grid;
use crate::data::text::printable;

pub fn render(document: &Document) -> String {
    let answer = &document.answer;
    let mut parts =
        vec![format!("## {}", inline(&document.title)), format!("**{}**", inline(&answer.headline))];
    parts.extend(answer.lines.iter().chain(&answer.figures_in_words()).map(|line| escaped(line)));
    parts.push(answer.facts.iter().map(|(name, fact)| format!("- {name}: {}", inline(fact))).join("\n"));
    parts.extend(document.sections(&[Role::Answer]).map(section));
    for finding in &document.findings {
        parts.push(format!(
            "> **{}** `{}`: {}\n>\n> **Try:** {}",
            finding.severity.name(),
            finding.code,
            inline(&finding.message),
            inline(&finding.advice)
        ));
    }
    parts.extend(
        [Role::Figures, Role::Detail, Role::Notes]
            .iter()
            .flat_map(|role| document.sections(std::slice::from_ref(role)))
            .map(section),
    );
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n") + "\n"
}

fn section(section: &Section) -> String {
    let mut text = format!("### {}", inline(&section.title));
    let mut is_in_a_list = false;
    for block in &section.blocks {
        let is_item = matches!(block, Block::Item(_))
            || (section.role == Role::Notes && matches!(block, Block::Text(_)));
        text += if is_item && is_in_a_list { "\n" } else { "\n\n" };
        text += &match block {
            Block::Text(text) | Block::Item(text) => {
                format!("{}{}", if is_item { "- " } else { "" }, escaped(text))
            }
            Block::Command(command) => code(&printable(command).replace('\n', " ")),
            Block::Table(grid) => table(grid),
        };
        is_in_a_list = is_item;
    }
    text
}

fn table(grid: &Grid) -> String {
    // A bar ends a cell even within code. A backslash before it must not take its escape away.
    let cell = |text: &String| inline(text).replace("\\|", "\\ |").replace('|', "\\|");
    let mut rows: Vec<Vec<String>> = [grid.head()]
        .into_iter()
        .chain(grid.body().iter().map(Vec::as_slice))
        .map(|row| row.iter().map(cell).collect())
        .collect();
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| measure_text_width(cell)).fold(3, usize::max)
    };
    let columns: Vec<(usize, bool)> =
        (0..grid.head().len()).map(|column| (width(column), column < grid.word_columns)).collect();
    rows.insert(
        1,
        columns
            .iter()
            .map(|(width, is_words)| "-".repeat(width - 1) + if *is_words { "-" } else { ":" })
            .collect(),
    );
    let line = |row: &Vec<String>| {
        let padded = |(cell, (width, is_words)): (&String, &(usize, bool))| {
            pad_str(cell, *width, if *is_words { Alignment::Left } else { Alignment::Right }, None)
                .into_owned()
        };
        format!("| {} |", row.iter().zip(&columns).map(padded).join(" | "))
    };
    rows.iter().map(line).join("\n")
}

/// For text that begins a line, where a list, a heading or a rule could begin too.
fn escaped(text: &str) -> String {
    let mut text = inline(text);
    let marker = text.len() - text.trim_start_matches(|c: char| c.is_ascii_digit()).len();
    let rest = &text[marker..];
    let numbers_an_item = rest.starts_with(['.', ')']) && !rest[1..].starts_with(|c: char| c != ' ');
    if if marker == 0 { rest.starts_with(['-', '+', '=', '#', '|']) } else { numbers_an_item } {
        text.insert(marker, '\\');
    }
    text
}

/// One line without markup. A forge links mentions, issue numbers and addresses even where they are escaped, so a
/// word that could be any of these becomes code.
fn inline(text: &str) -> String {
    let text = printable(text);
    let (mut words, mut parts) = (text.split_whitespace(), Vec::new());
    while let Some(word) = words.next() {
        // Our own messages quote commands in backticks.
        let length = || words.clone().position(|later| later.contains('`'));
        let more = if word.starts_with('`') && word.matches('`').count() == 1 {
            length().map_or(0, |place| place + 1)
        } else {
            0
        };
        let phrase = [word].into_iter().chain(words.by_ref().take(more)).join(" ");
        let core = phrase.trim_end_matches([',', '.', ';', ':', ')']);
        let (opening, core) = core.split_at(core.len() - core.trim_start_matches('(').len());
        let closing = &phrase[opening.len() + core.len()..];
        let quoted =
            core.strip_prefix('`').and_then(|rest| rest.strip_suffix('`')).filter(|inner| !inner.is_empty());
        parts.push(if is_plain(core) {
            phrase.clone()
        } else {
            format!("{opening}{}{closing}", code(quoted.unwrap_or(core)))
        });
    }
    parts.join(" ")
}

fn is_plain(word: &str) -> bool {
    let is_within_a_word = |at: usize| {
        word[..at].ends_with(char::is_alphanumeric) && word[at + 1..].starts_with(char::is_alphanumeric)
    };
    !word.contains(['<', '>', '&', '\\', '`', '*', '[', ']', '~', '$', '@'])
        && (word == "#" || !word.contains('#'))
        && !word.contains("://")
        && !word.to_ascii_lowercase().contains("www.")
        && word.match_indices('_').all(|(at, _)| is_within_a_word(at))
}

fn code(text: &str) -> String {
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0) + 1);
    let pad = if fence.len() > 1 { " " } else { "" };
    format!("{fence}{pad}{text}{pad}{fence}")
}

#[cfg(test)]
mod tests {
    use super::escaped;

    #[test]
    fn markup_stays_text() {
        assert_eq!(
            escaped("- <img src=x> ![a](http://h/b)\n@all a`b _c_"),
            "\\- `<img` `src=x>` `![a](http://h/b`) `@all` `` a`b `` `_c_`"
        );
        assert_eq!([escaped("1. a"), escaped("# a"), escaped("1.5 s")], [r"1\. a", r"\# a", "1.5 s"]);
    }

    #[test]
    fn our_own_sentences_read_well_unrendered() {
        let sentence = "#3 misses ttft.p99<1s at http://h:1, despite ignore_eos; run `llmbench diagnose`.";
        assert_eq!(
            escaped(sentence),
            "`#3` misses `ttft.p99<1s` at `http://h:1`, despite ignore_eos; run `llmbench diagnose`."
        );
    }
}

//! The report for a pull request or a job summary.

use super::document::{Block, Document};
use super::grid::Grid;

pub fn render(document: &Document) -> String {
    let mut parts = vec![format!("## {}", escaped(&document.title))];
    parts.extend(document.lead.iter().map(|line| escaped(line)));
    for finding in &document.findings {
        parts.push(format!(
            "> **{}** `{}`: {}\n>\n> **Try:** {}",
            finding.severity.name(),
            finding.code,
            escaped(&finding.message),
            escaped(&finding.advice)
        ));
    }
    for section in document.sections() {
        parts.push(format!("### {}", escaped(&section.title)));
        parts.extend(section.blocks.iter().map(|block| match block {
            Block::Text(text) => escaped(text),
            Block::Item(text) => format!("- {}", escaped(text)),
            Block::Table(grid) => table(grid),
        }));
    }
    parts.join("\n\n") + "\n"
}

fn table(grid: &Grid) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let row = |cells: &[String]| line(cells.iter().map(|cell| inline(cell)).collect());
    let rule = (0..grid.head().len()).map(|column| if column < grid.word_columns { "---" } else { "--:" });
    let mut lines = vec![row(grid.head()), line(rule.map(str::to_owned).collect())];
    lines.extend(grid.body().iter().map(|cells| row(cells)));
    lines.join("\n")
}

/// For text that begins a line, where a list or a rule could begin too.
fn escaped(text: &str) -> String {
    let mut text = inline(text.trim());
    let marker = text.len() - text.trim_start_matches(|c: char| c.is_ascii_digit()).len();
    if text[marker..].starts_with(if marker == 0 { ['-', '+', '='] } else { ['.', ')', ')'] }) {
        text.insert(marker, '\\');
    }
    text
}

/// One line without markup. A forge links mentions, issue numbers and addresses even where they are escaped, so an
/// empty comment breaks those up.
fn inline(text: &str) -> String {
    let mut line = String::new();
    for c in crate::data::text::printable(text).chars() {
        match c {
            '\n' => line.push(' '),
            '<' => line += "&lt;",
            '>' => line += "&gt;",
            '&' => line += "&amp;",
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' => line.extend(['\\', c]),
            '@' => line += "@<!---->",
            '#' => line += "\\#<!---->",
            _ => line.push(c),
        }
    }
    line.replace("://", ":<!---->//").replace("www.", "www<!---->.")
}

#[cfg(test)]
mod tests {
    #[test]
    fn markup_stays_text() {
        insta::assert_snapshot!(
            super::escaped("- <img src=x> | ![a](http://h/b)\n# @all `x`"),
            @r"\- &lt;img src=x&gt; \| !\[a\](http:<!---->//h/b) \#<!----> @<!---->all \`x\`"
        );
        assert_eq!(super::escaped("1. a"), r"1\. a");
    }
}

//! A table of plain text.

use comfy_table::{CellAlignment, ColumnConstraint, Row, Table, Width, presets};
use serde::Serialize;

use crate::data::text;
use crate::data::verdict::Verdict;

/// The columns of a terminal.
pub const WIDTH: usize = 80;
/// A name that is cut shorter than this can no longer be recognised.
const NARROWEST_WORDS: u16 = 8;

#[derive(Serialize)]
pub struct Grid {
    /// So many columns from the left hold words; the rest hold numbers.
    pub word_columns: usize,
    head: Vec<String>,
    body: Vec<Vec<String>>,
    /// For each cell, what a page colours it as.
    verdicts: Vec<Vec<Option<Verdict>>>,
}

/// What a cell says, if it is a verdict.
pub fn verdict_of(cell: &str) -> Option<Verdict> {
    match cell {
        "pass" | "met" | "better" => Some(Verdict::Pass),
        "inconclusive" => Some(Verdict::Inconclusive),
        "fail" | "BROKEN" | "worse" => Some(Verdict::Fail),
        _ => None,
    }
}

fn plain(cell: &str) -> String {
    text::printable(cell).replace('\n', " ")
}

impl Grid {
    pub fn new(words: &[&str], numbers: &[&str]) -> Self {
        let head = words.iter().chain(numbers).map(|title| title.to_string()).collect();
        Self { word_columns: words.len(), head, body: Vec::new(), verdicts: Vec::new() }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let cells: Vec<String> = cells.into_iter().map(|cell| plain(&cell)).collect();
        self.verdicts.push(cells.iter().map(|cell| verdict_of(cell)).collect());
        self.body.push(cells);
    }

    /// Colours a figure of the last row.
    pub fn judge(&mut self, column: usize, verdict: Option<Verdict>) {
        if let Some(cell) = self.verdicts.last_mut().and_then(|row| row.get_mut(column)) {
            *cell = verdict;
        }
    }

    /// In a table whose rows begin with a step's number, adds a column after that, unless it has one of that name.
    pub fn name_steps(&mut self, column: &str, name: impl Fn(usize) -> Option<String>) {
        if self.head.first().is_none_or(|first| first != "#") || self.head.iter().any(|known| known == column)
        {
            return;
        }
        self.head.insert(1, column.into());
        self.word_columns += 1;
        for (cells, verdicts) in self.body.iter_mut().zip(&mut self.verdicts) {
            cells.insert(1, plain(&cells[0].parse().ok().and_then(&name).unwrap_or_default()));
            verdicts.insert(1, None);
        }
    }

    pub fn head(&self) -> &[String] {
        &self.head
    }

    pub fn body(&self) -> &[Vec<String>] {
        &self.body
    }

    /// Columns for a terminal; empty without rows. To fit, gaps narrow and then words are cut, but never numbers.
    pub fn render(&self) -> String {
        if self.body.is_empty() {
            return String::new();
        }
        let mut table = Table::new();
        // No cell holds a line break, so a cell is cut at its column's edge rather than after a word.
        table.load_style(presets::NOTHING).set_delimiter('\n').set_truncation_indicator("…");
        for cells in [&self.head].into_iter().chain(&self.body) {
            let mut row = Row::from(cells);
            row.max_height(1);
            table.add_row(row);
        }
        let mut widths = table.column_max_content_widths();
        let gap = self.fit(&mut widths);
        for (place, (column, width)) in table.column_iter_mut().zip(widths).enumerate() {
            column.set_padding((0, gap));
            column.set_constraint(ColumnConstraint::Absolute(Width::Fixed(width.saturating_add(gap))));
            if place >= self.word_columns {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        table.trim_fmt() + "\n"
    }

    /// Narrows the widest columns of words as far as needed, and gives the gap between columns.
    fn fit(&self, widths: &mut [u16]) -> u16 {
        let content: usize = widths.iter().copied().map(usize::from).sum();
        let gaps = widths.len().saturating_sub(1);
        if content + 2 * gaps <= WIDTH {
            return 2;
        }
        for _ in WIDTH..content + gaps {
            match widths.iter_mut().take(self.word_columns).max() {
                Some(widest) if *widest > NARROWEST_WORDS => *widest -= 1,
                _ => break,
            }
        }
        1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(name: &str) -> String {
        let mut grid = Grid::new(&["#", "name"], &["tok/s"]);
        grid.row(["0", name, "1234567"].map(String::from));
        grid.row(["", "漢字", "5"].map(String::from));
        grid.render()
    }

    #[test]
    fn words_go_left_and_numbers_right() {
        assert_eq!(rendered("a\nb"), "#  name    tok/s\n0  a b   1234567\n   漢字        5\n");
        assert_eq!(Grid::new(&["name"], &[]).render(), "");
    }

    #[test]
    fn a_long_name_is_cut_to_fit_and_no_number_is() {
        let table = rendered(&format!("a {}", "b".repeat(200)));
        let lines: Vec<&str> = table.lines().collect();
        assert_eq!((lines.len(), lines[1]), (3, &*format!("0 a {}… 1234567", "b".repeat(67))));
    }
}

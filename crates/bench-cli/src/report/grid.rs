//! A table of plain text.

use console::{Alignment, measure_text_width, pad_str};

/// The columns of a terminal.
pub const WIDTH: usize = 80;

pub struct Grid {
    /// So many columns from the left hold words; the rest hold numbers.
    pub word_columns: usize,
    rows: Vec<Vec<String>>,
}

impl Grid {
    const NARROWEST_WORDS: usize = 8;

    pub fn new(words: &[&str], numbers: &[&str]) -> Self {
        Self {
            word_columns: words.len(),
            rows: vec![words.iter().chain(numbers).map(|title| title.to_string()).collect()],
        }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(
            cells.into_iter().map(|cell| crate::data::text::printable(&cell).replace('\n', " ")).collect(),
        );
    }

    pub fn head(&self) -> &[String] {
        &self.rows[0]
    }

    pub fn body(&self) -> &[Vec<String>] {
        &self.rows[1..]
    }

    /// Columns for a terminal; empty without rows. To fit, gaps narrow and then words are cut, but never numbers.
    pub fn render(&self) -> String {
        let width = |column: usize| {
            self.rows.iter().filter_map(|row| row.get(column)).map(|cell| measure_text_width(cell)).max()
        };
        let mut widths: Vec<usize> = (0..).map_while(width).collect();
        let total = |widths: &[usize], gap| widths.iter().map(|width| width + gap).sum::<usize>();
        let gap = if total(&widths, 2) <= WIDTH + 2 { 2 } else { 1 };
        let excess = total(&widths, gap).saturating_sub(WIDTH + gap);
        if let Some(widest) = widths.iter_mut().take(self.word_columns).max() {
            *widest -= excess.min(widest.saturating_sub(Self::NARROWEST_WORDS));
        }
        let line = |row: &Vec<String>| {
            let align = |column| if column < self.word_columns { Alignment::Left } else { Alignment::Right };
            let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
                pad_str(cell, *width, align(column), (measure_text_width(cell) > *width).then_some("…"))
            });
            cells.collect::<Vec<_>>().join(&" ".repeat(gap)).trim_end().to_owned() + "\n"
        };
        if self.rows.len() > 1 { self.rows.iter().map(line).collect() } else { String::new() }
    }
}

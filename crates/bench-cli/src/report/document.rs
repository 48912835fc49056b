//! What a report says, apart from how it is drawn. All text here is plain; each format escapes it for itself.

use serde::Serialize;

use super::grid::Grid;
use crate::analysis::findings::Finding;

pub struct Document {
    pub title: String,
    /// What stands before everything else.
    pub lead: Vec<String>,
    pub findings: Vec<Finding>,
    pub sections: Vec<Section>,
}

#[derive(Serialize)]
pub struct Section {
    pub title: String,
    /// Whether a terminal, where tables mostly explain themselves, needs the title too.
    pub shows_title: bool,
    pub blocks: Vec<Block>,
}

#[derive(Serialize)]
#[serde(tag = "kind", content = "content", rename_all = "lowercase")]
pub enum Block {
    Text(String),
    /// An entry of a list, below the text before it.
    Item(String),
    Table(Grid),
}

impl Section {
    pub fn new(title: impl Into<String>, blocks: impl IntoIterator<Item = Block>) -> Self {
        let has_content = |block: &Block| !matches!(block, Block::Table(grid) if grid.body().is_empty());
        Self {
            title: title.into(),
            shows_title: false,
            blocks: blocks.into_iter().filter(has_content).collect(),
        }
    }
}

impl Document {
    /// The sections that have something to say.
    pub fn sections(&self) -> impl Iterator<Item = &Section> {
        self.sections.iter().filter(|section| !section.blocks.is_empty())
    }
}

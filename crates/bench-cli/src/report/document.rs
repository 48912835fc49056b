//! What a report says, apart from how it is drawn. All text here is plain; each format escapes it for itself.

use serde::Serialize;

use super::grid::Grid;
use crate::analysis::findings::Finding;
use crate::data::verdict::Verdict;

#[derive(Default)]
pub struct Document {
    pub title: String,
    pub answer: Answer,
    /// From the weightiest.
    pub findings: Vec<Finding>,
    pub sections: Vec<Section>,
}

/// All that a reader in a hurry needs. A page begins with it, and a terminal ends with it.
#[derive(Default, Serialize)]
pub struct Answer {
    /// Absent where nothing was judged.
    pub verdict: Option<Verdict>,
    pub headline: String,
    /// What explains or qualifies the headline.
    pub lines: Vec<String>,
    /// The load or the run that the figures are of.
    pub figures_of: String,
    pub figures: Vec<KeyFigure>,
    /// The workload, the server and the date, each with its name.
    pub facts: Vec<(String, String)>,
}

#[derive(Serialize)]
pub struct KeyFigure {
    pub name: String,
    pub value: String,
    /// Against its SLO, if it has one.
    pub verdict: Option<Verdict>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// It is part of the answer, and stands next to it.
    Answer,
    Figures,
    /// A page folds it away.
    Detail,
    /// Small doubts, which come after all else.
    Notes,
}

#[derive(Serialize)]
pub struct Section {
    pub title: String,
    /// Whether a terminal, where tables mostly explain themselves, needs the title too.
    pub shows_title: bool,
    pub role: Role,
    pub blocks: Vec<Block>,
}

#[derive(Serialize)]
#[serde(tag = "kind", content = "content", rename_all = "lowercase")]
pub enum Block {
    Text(String),
    /// An entry of a list, below the text before it.
    Item(String),
    /// A line to copy, which is never wrapped.
    Command(String),
    Table(Grid),
}

impl KeyFigure {
    pub fn new(name: impl Into<String>, value: String) -> Self {
        Self { name: name.into(), value, verdict: None }
    }
}

impl Answer {
    /// The figures as one sentence; `None` without any.
    pub fn figures_in_words(&self) -> Option<String> {
        let figures: Vec<String> =
            self.figures.iter().map(|figure| format!("{} {}", figure.name, figure.value)).collect();
        (!figures.is_empty()).then(|| format!("{}: {}.", self.figures_of, figures.join(", ")))
    }

    /// All of it, a line for each part.
    pub fn in_words(&self) -> Vec<String> {
        let facts = self.facts.iter().map(|(name, fact)| format!("{name}: {fact}"));
        [self.headline.clone()]
            .into_iter()
            .chain(self.lines.clone())
            .chain(self.figures_in_words())
            .chain(facts)
            .collect()
    }
}

impl Section {
    pub fn new(title: impl Into<String>, blocks: impl IntoIterator<Item = Block>) -> Self {
        let has_content = |block: &Block| !matches!(block, Block::Table(grid) if grid.body().is_empty());
        Self {
            title: title.into(),
            shows_title: false,
            role: Role::Figures,
            blocks: blocks.into_iter().filter(has_content).collect(),
        }
    }

    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub fn titled(self) -> Self {
        Self { shows_title: true, ..self }
    }
}

impl Document {
    /// The sections in one of `roles` that have something to say.
    pub fn sections<'a>(&'a self, roles: &'a [Role]) -> impl Iterator<Item = &'a Section> {
        self.sections.iter().filter(|section| roles.contains(&section.role) && !section.blocks.is_empty())
    }
}

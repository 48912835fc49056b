//! Divides a step's queries into the tiles of `tiles.cuh`, and their pages among blocks.

use super::launch::word;
use crate::{BatchLayout, Heads, PAGE_CELLS};

/// The size of the kernels' `Tile`.
pub(crate) const TILE_WORDS: usize = 5;
const MOST_SPLITS: usize = 32;

/// Each has a kernel of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Sequences with one new row.
    Decoding,
    Prompt,
}

impl Kind {
    /// The kernels' `DECODING_QUERIES` and `PROMPT_QUERIES`.
    pub fn tile_queries(self) -> usize {
        if self == Self::Decoding { 8 } else { 64 }
    }

    /// Tiles are split until they make this many blocks.
    pub fn wanted_blocks(self, splitting: Splitting) -> usize {
        splitting.multiprocessors * if self == Self::Decoding { 3 } else { 2 }
    }

    /// A shorter share would not pay for its merging.
    fn pages_per_split(self, splitting: Splitting) -> usize {
        splitting.pages * if self == Self::Decoding { 1 } else { 4 }
    }
}

/// How readily tiles are split.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Splitting {
    pub multiprocessors: usize,
    /// A decoding tile is not split into shares shorter than about this.
    pub pages: usize,
}

impl Splitting {
    pub fn for_card(multiprocessors: usize) -> Self {
        Self { multiprocessors, pages: 8 }
    }
}

/// One kernel's part of a step.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    pub tiles: usize,
    /// No tile has more. If this is above one, the blocks are at most those wanted.
    pub splits: usize,
}

/// Appends the tiles of the sequences of one kind.
pub(crate) fn push_tiles(
    kind: Kind,
    layout: &BatchLayout,
    heads: Heads,
    splitting: Splitting,
    words: &mut Vec<u32>,
) -> Tiling {
    let (group, most_queries) = (heads.query / heads.key_value, kind.tile_queries());
    let is_own = |rows: usize| (rows == 1) == (kind == Kind::Decoding);
    let sequences = layout.sequences().iter().filter(|sequence| is_own(sequence.rows.len()));
    let tiles: usize =
        sequences.clone().map(|sequence| (sequence.rows.len() * group).div_ceil(most_queries)).sum();
    let room = (kind.wanted_blocks(splitting) / (tiles * heads.key_value).max(1)).clamp(1, MOST_SPLITS);
    // The shape of a decoding step must not depend on its lengths, or its graph could not be replayed.
    let mut most_splits = if kind == Kind::Decoding { room } else { 1 };
    for sequence in sequences {
        let end = sequence.rows.end * group;
        // The longest tiles start first, so that short ones fill the end of the launch.
        for first in (sequence.rows.start * group..end).step_by(most_queries).rev() {
            let queries = most_queries.min(end - first);
            let visible = layout.positions()[(first + queries - 1) / group] as usize + 1;
            let pages =
                if layout.visits_masked() { sequence.pages.len() } else { visible.div_ceil(PAGE_CELLS) };
            let splits = pages.div_ceil(kind.pages_per_split(splitting)).min(room);
            most_splits = most_splits.max(splits);
            words.extend([first, queries, sequence.pages.start, pages, splits].map(word));
        }
    }
    Tiling { tiles, splits: most_splits }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tiles(kind: Kind, is_unified: bool, multiprocessors: usize) -> (usize, Vec<u32>) {
        let (mut layout, mut words) = (BatchLayout::default(), Vec::new());
        layout.reset(is_unified);
        layout.push(495..520, 0..70);
        layout.push(200..201, 70..90);
        let heads = Heads { query: 6, key_value: 2, size: 16 };
        let tiling = push_tiles(kind, &layout, heads, Splitting::for_card(multiprocessors), &mut words);
        assert_eq!(tiling.tiles * TILE_WORDS, words.len());
        (tiling.splits, words)
    }

    #[test]
    fn tiles_stop_at_their_last_visible_page_unless_the_cache_is_unified() {
        assert_eq!(tiles(Kind::Prompt, false, 1).1, [[64, 11, 0, 33, 1], [0, 64, 0, 33, 1]].concat());
        assert_eq!(tiles(Kind::Prompt, true, 1).1, [[64, 11, 0, 70, 1], [0, 64, 0, 70, 1]].concat());
        assert_eq!(tiles(Kind::Decoding, false, 0).1, [75, 3, 70, 13, 1]);
        assert_eq!(tiles(Kind::Decoding, true, 0).1, [75, 3, 70, 20, 1]);
    }

    #[test]
    fn a_decoding_grid_depends_on_the_card_alone_and_a_prompts_on_its_length_too() {
        assert_eq!(tiles(Kind::Decoding, false, 10), (15, vec![75, 3, 70, 13, 2]));
        assert_eq!(tiles(Kind::Decoding, true, 10), (15, vec![75, 3, 70, 20, 3]));
        assert_eq!([false, true].map(|is_unified| tiles(Kind::Prompt, is_unified, 10).0), [2, 3]);
    }
}

//! Bailian's traces: a request a row, which names the request that it follows.

use std::collections::HashMap;

use crate::load::workload::file::row::{ChatIds, Row};

#[derive(Default)]
pub struct Chats {
    /// For each request, the first of its session and its own number there.
    places: HashMap<u64, (u64, u32)>,
    /// The requests so far of each session that has several.
    lengths: HashMap<u64, u32>,
}

impl Chats {
    /// Makes `row` a part of its parent's session. One whose parent is not among the earlier rows begins its own.
    pub fn link(&mut self, row: &mut Row, (id, parent): ChatIds) {
        let [turn] = &mut row.turns[..] else { return };
        let parent = self.places.get(&parent).copied();
        let place = parent.map_or((id, 0), |(first, _)| {
            let length = self.lengths.entry(first).or_insert(1);
            *length += 1;
            (first, *length - 1)
        });
        self.places.insert(id, place);
        (turn.at, turn.after) = (row.at, Some(parent.map(|(_, number)| number).into_iter().collect()));
        row.session = Some(place.0.to_string());
    }
}

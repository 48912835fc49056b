//! What the readers of agents' sessions share.

use crate::data::units::{Micros, Span};
use crate::load::workload::file::fields::{Field, Fields, Names};
use crate::load::workload::file::row::RowTurn;

/// A session's requests with the times at which they were recorded, in microseconds.
#[derive(Default)]
pub struct Timeline {
    pub turns: Vec<RowTurn>,
    ends: Vec<i64>,
    first_start: Option<i64>,
}

impl Timeline {
    /// Gives its number. Its pause is the time from the end of the last that it waits for, unless one is `stated`.
    pub fn push(
        &mut self,
        turn: RowTurn,
        after: Vec<u32>,
        (start, end): (i64, i64),
        stated: Option<Micros>,
    ) -> u32 {
        let first_start = *self.first_start.get_or_insert(start);
        let free_at = after.iter().map(|earlier| self.ends[*earlier as usize]).max().unwrap_or(first_start);
        let delay = stated.unwrap_or(start.saturating_sub(free_at).max(0).cast_unsigned());
        self.turns.push(RowTurn { delay: delay.min(Span::LONGEST), after: Some(after), ..turn });
        self.ends.push(end);
        self.turns.len() as u32 - 1
    }

    /// The last request so far, as a list to wait for.
    pub fn last(&self) -> Vec<u32> {
        (self.turns.len() as u32).checked_sub(1).into_iter().collect()
    }

    pub fn end_of(&self, number: u32) -> i64 {
        self.ends[number as usize]
    }
}

pub fn required(fields: &mut Fields, names: Names, spelled: &str) -> Result<Field, String> {
    fields.take(names).ok_or_else(|| format!("it has no `{spelled}`"))
}

/// A length of time that counts in units of `unit` microseconds.
pub fn time(field: Option<Field>, unit: Micros) -> Result<Option<Micros>, String> {
    let micros = |field: Field| {
        // Clocks that disagree leave pauses just below zero.
        let number = field.value.as_f64().map(|number| number.max(0.0)).or(field.number());
        Ok(((number.ok_or_else(|| field.is_not("a length of time"))? * unit as f64).round() as Micros)
            .min(1 << 60))
    };
    field.map(micros).transpose()
}

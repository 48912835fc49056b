//! The items of a JSON file, one at a time, as serde_json reads them.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Read};

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::fields::Fields;
use super::lines::{BadRow, LARGEST_ROW, OnItem, too_large};
use super::names::{self, is_among};
use super::open::TextFile;
use crate::data::text::NOT_UTF_8;

const HOW_TO_SAVE: &str =
    "save one JSON array, or one object a line, with no comma after the last item or after a line";

/// One line of JSONL.
pub fn line(text: &str) -> Result<Value, String> {
    serde_json::from_str(text).map_err(|error| invalid(&error))
}

fn invalid(error: &serde_json::Error) -> String {
    let cause = error.to_string();
    let cause = cause.split(" at line ").next().unwrap_or_default();
    let advice = if cause.contains("unicode") { NOT_UTF_8 } else { HOW_TO_SAVE };
    format!("not valid JSON: {cause} (column {}); {advice}", error.column())
}

/// Reads arrays and objects, one after another. Gives the other fields of an object whose list was read.
pub fn read(file: TextFile, on_item: &mut OnItem) -> Result<Map<String, Value>, BadRow> {
    let position = Position { line: Cell::new(1), row_bytes: Cell::new(0) };
    let first = serde_json::Deserializer::from_str(&file.head).into_iter::<IgnoredAny>().next();
    let mut items = Items {
        position: &position,
        on_item,
        is_large: first.is_some_and(|first| first.is_err_and(|error| error.is_eof())),
        row_line: None,
        refused: None,
        beside_list: Map::new(),
    };
    let mut json =
        serde_json::Deserializer::from_reader(Counting { reader: file.reader, position: &position });
    let error = loop {
        let read = match json.end() {
            Ok(()) => return Ok(items.beside_list),
            Err(error) if error.is_io() => Err(error),
            Err(_) => de::Deserializer::deserialize_any(&mut json, &mut items),
        };
        if let Err(error) = read {
            break error;
        }
        items.is_large = false;
    };
    let line = position.line.get();
    Err(match (items.refused, items.row_line) {
        (Some(refused), _) => refused,
        (_, row_line) if error.is_io() => (row_line.unwrap_or(line), io::Error::from(error).to_string()),
        (_, None) if error.is_eof() => (line, "the file ends before its array does; is it cut short?".into()),
        _ => (error.line() as u64, invalid(&error)),
    })
}

/// serde_json takes a byte at a time, so this is where it stands.
struct Position {
    line: Cell<u64>,
    row_bytes: Cell<usize>,
}

struct Counting<'a, R> {
    reader: R,
    position: &'a Position,
}

impl<R: Read> Read for Counting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.reader.read(buffer)?;
        let Position { line, row_bytes } = self.position;
        line.set(line.get() + buffer[..read].iter().filter(|byte| **byte == b'\n').count() as u64);
        row_bytes.set(row_bytes.get() + read);
        if row_bytes.get() > LARGEST_ROW { Err(io::Error::other(too_large())) } else { Ok(read) }
    }
}

struct Items<'a, 'b> {
    position: &'a Position,
    on_item: &'a mut OnItem<'b>,
    /// The first value is too long to look at whole. If it is an object around a list, that list is streamed.
    is_large: bool,
    /// Where the row that is being read began.
    row_line: Option<u64>,
    refused: Option<BadRow>,
    beside_list: Map<String, Value>,
}

impl Items<'_, '_> {
    fn begin_row(&mut self) {
        self.row_line = Some(self.position.line.get());
        self.position.row_bytes.set(0);
    }

    fn end_row<E: de::Error>(&mut self, item: Value) -> Result<(), E> {
        let line = self.row_line.take().unwrap_or(self.position.line.get());
        self.position.row_bytes.set(0);
        (self.on_item)(line, item).map_err(|cause| {
            self.refused = Some((line, cause));
            E::custom("refused")
        })
    }
}

impl<'de> Visitor<'de> for &mut Items<'_, '_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list or an object")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        self.row_line = None;
        while list.next_element_seed(Element(&mut *self))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.begin_row();
        let (mut object, mut had_list) = (Map::new(), false);
        while let Some(key) = entries.next_key::<String>()? {
            // The requests of a Weka trace are one session.
            let is_a_row = || object.contains_key("block_size") || Fields::new(object.clone()).has_prompt();
            if self.is_large && is_among(&key, names::LISTS) && !is_a_row() {
                entries.next_value_seed(&mut *self)?;
                had_list = true;
            } else {
                object.insert(key, entries.next_value()?);
            }
        }
        if had_list {
            self.beside_list.extend(object);
            Ok(())
        } else {
            self.end_row(Value::Object(object))
        }
    }
}

/// Reads a list of rows.
impl<'de> DeserializeSeed<'de> for &mut Items<'_, '_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_seq(self)
    }
}

struct Element<'r, 'a, 'b>(&'r mut Items<'a, 'b>);

impl<'de> DeserializeSeed<'de> for Element<'_, '_, '_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        self.0.begin_row();
        let item = Value::deserialize(json)?;
        self.0.end_row(item)
    }
}

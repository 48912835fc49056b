//! The items of a JSON file, one at a time, as serde_json reads them.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Read};

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::fields::{self, Fields};
use super::lines::{BadRow, LARGEST_ROW, OnItem, too_large};
use super::open::TextFile;

/// One line of JSONL.
pub fn line(text: &str) -> Result<Value, String> {
    serde_json::from_str(text.trim_end_matches(',')).map_err(|error| invalid(&error))
}

fn invalid(error: &serde_json::Error) -> String {
    let cause = error.to_string();
    let cause = cause.split(" at line ").next().unwrap_or_default();
    format!("not valid JSON: {cause} (column {})", error.column())
}

/// Reads arrays and objects, one after another. Gives the other keys of an object whose list was read.
pub fn read(file: TextFile, on_item: &mut OnItem) -> Result<Vec<String>, BadRow> {
    let position =
        Position { line: Cell::new(1), row_bytes: Cell::new(0), is_between_values: Cell::new(false) };
    let first = serde_json::Deserializer::from_str(&file.head).into_iter::<IgnoredAny>().next();
    let mut items = Items {
        position: &position,
        on_item,
        is_large: first.is_some_and(|first| first.is_err_and(|error| error.is_eof())),
        row_line: None,
        refused: None,
        other_keys: Vec::new(),
    };
    let mut json =
        serde_json::Deserializer::from_reader(Counting { reader: file.reader, position: &position });
    let error = loop {
        let read = match json.end() {
            Ok(()) => return Ok(items.other_keys),
            Err(error) if error.is_io() => Err(error),
            Err(_) => de::Deserializer::deserialize_any(&mut json, &mut items),
        };
        if let Err(error) = read {
            break error;
        }
        items.is_large = false;
        position.is_between_values.set(true);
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
    is_between_values: Cell<bool>,
}

struct Counting<'a, R> {
    reader: R,
    position: &'a Position,
}

impl<R: Read> Read for Counting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.reader.read(buffer)?;
        let Position { line, row_bytes, is_between_values } = self.position;
        for byte in &mut buffer[..read] {
            // Rows that were copied out of a list keep their commas.
            if is_between_values.get() && *byte == b',' {
                *byte = b' ';
            }
            is_between_values.set(is_between_values.get() && byte.is_ascii_whitespace());
            line.set(line.get() + u64::from(*byte == b'\n'));
        }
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
    other_keys: Vec<String>,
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
        loop {
            match list.next_element_seed(Element(&mut *self)) {
                Ok(Some(())) => {}
                // Lists that are written by hand often end in a comma.
                Err(error) if self.row_line.is_none() && error.to_string().starts_with("trailing comma") => {
                    return Ok(());
                }
                end => return end.map(drop),
            }
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.begin_row();
        let (mut object, mut had_list) = (Map::new(), false);
        while let Some(key) = entries.next_key::<String>()? {
            // The requests of a Weka trace are one session.
            let is_a_row = || object.contains_key("block_size") || Fields::new(object.clone()).has_prompt();
            if self.is_large && fields::is_list_name(&key) && !is_a_row() {
                entries.next_value_seed(List(&mut *self))?;
                had_list = true;
            } else {
                object.insert(key, entries.next_value()?);
            }
        }
        if had_list {
            self.other_keys.extend(object.into_iter().map(|(key, _)| key));
            Ok(())
        } else {
            self.end_row(Value::Object(object))
        }
    }
}

struct List<'r, 'a, 'b>(&'r mut Items<'a, 'b>);

impl<'de> DeserializeSeed<'de> for List<'_, '_, '_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_seq(self.0)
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

//! Bytes that are only appended to. Past a small size they lie in an unnamed temporary file.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// The bytes that are collected before they are written. A smaller trace never reaches the disk.
const WRITE_BUFFER: usize = 256 << 10;

#[derive(Default)]
pub struct Store {
    file: Option<File>,
    written: u64,
    tail: Vec<u8>,
}

impl Store {
    pub fn len(&self) -> u64 {
        self.written + self.tail.len() as u64
    }

    /// Gives their place.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<Range<u64>> {
        let start = self.len();
        self.tail.extend_from_slice(bytes);
        if self.tail.len() >= WRITE_BUFFER {
            let file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
            self.file.insert(file).write_all_at(&self.tail, self.written)?;
            self.written = self.len();
            self.tail.clear();
        }
        Ok(start..self.len())
    }

    /// What one `append` was given lies wholly in the file or wholly in memory.
    pub fn get(&self, place: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (place.end - place.start) as usize];
        match &self.file {
            Some(file) if place.start < self.written => file.read_exact_at(&mut bytes, place.start)?,
            _ => drop(self.read_at(&mut bytes, place.start)?),
        }
        Ok(bytes)
    }

    pub fn read_at(&self, buffer: &mut [u8], start: u64) -> io::Result<usize> {
        match &self.file {
            Some(file) if start < self.written => file.read_at(buffer, start),
            _ => (&self.tail[(start - self.written) as usize..]).read(buffer),
        }
    }
}

#[cfg(test)]
impl Store {
    pub fn is_small_in_memory(&self) -> bool {
        self.tail.len() < WRITE_BUFFER
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_appended_comes_back_from_the_file_and_from_memory() {
        let (mut store, record) = (Store::default(), |number: usize| vec![number as u8; 1000 * number]);
        let places: Vec<_> = (0..60).map(|number| store.append(&record(number)).unwrap()).collect();
        assert!(store.written > 0 && !store.tail.is_empty());
        assert!(
            places.into_iter().enumerate().all(|(number, place)| store.get(place).unwrap() == record(number))
        );
    }
}

//! A weight matrix as model files hold it, before a device lays it out its own way.

mod format;
pub(crate) mod low_bit;

use std::sync::Arc;

pub use format::Format;
pub(crate) use format::{Q8_BLOCK, q8_blocks};

/// A row-major matrix with one row for each output and one column for each input. Its rows may differ in format.
#[derive(Clone)]
pub struct Matrix {
    parts: Vec<Part>,
    columns: usize,
}

/// Rows that lie together, in memory or in a mapped file.
#[derive(Clone)]
pub(crate) struct Part {
    pub format: Format,
    pub rows: usize,
    bytes: Arc<dyn AsRef<[u8]> + Send + Sync>,
}

impl Part {
    pub fn bytes(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }
}

impl Matrix {
    /// `None` unless `bytes` holds exactly such a matrix, and not an empty one.
    pub fn new(
        format: Format,
        rows: usize,
        columns: usize,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Option<Self> {
        (format.matrix_bytes(rows, columns)? == bytes.as_ref().len())
            .then(|| Self { parts: vec![Part { format, rows, bytes: Arc::new(bytes) }], columns })
    }

    pub fn from_f32(columns: usize, values: &[f32]) -> Self {
        let bytes: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self::new(Format::F32, values.len() / columns, columns, bytes).expect("the values are whole rows")
    }

    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// A row's format and bytes.
    pub(crate) fn row(&self, mut row: usize) -> (Format, &[u8]) {
        for part in &self.parts {
            if row < part.rows {
                let len = part.bytes().len() / part.rows;
                return (part.format, &part.bytes()[row * len..][..len]);
            }
            row -= part.rows;
        }
        panic!("the matrix has no such row")
    }

    /// The matrix cut wherever the format changes.
    pub(crate) fn split_by_format(&self) -> impl Iterator<Item = (Format, Self)> {
        let runs = self.parts.chunk_by(|above, below| above.format == below.format);
        runs.map(|parts| (parts[0].format, Self { parts: parts.to_vec(), columns: self.columns }))
    }

    #[inline(always)]
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.columns);
        let (format, bytes) = self.row(row);
        format.decode(bytes, out);
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.columns];
        values.chunks_mut(self.columns).enumerate().for_each(|(row, out)| self.decode_row(row, out));
        values
    }

    /// This matrix with the rows of `below` after its own. Nothing is copied.
    pub fn stack(mut self, below: &Self) -> Self {
        assert_eq!(self.columns, below.columns);
        self.parts.extend_from_slice(&below.parts);
        self
    }

    /// The matrix whose row `r` is this one's row `source(r)`. It must not be a stack.
    pub fn reorder_rows(&self, source: impl Fn(usize) -> usize) -> Self {
        let [part] = &self.parts[..] else { panic!("a stack's rows cannot be reordered") };
        let rows: Vec<_> = (0..part.rows).map(|row| self.row(source(row)).1).collect();
        Self { parts: vec![Part { bytes: Arc::new(rows.concat()), ..*part }], columns: self.columns }
    }
}

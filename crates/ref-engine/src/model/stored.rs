//! A tensor where it lies in a model's file.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use kernels::{Format, Matrix};
use memmap2::{Mmap, MmapOptions};

use crate::Error;

pub(super) struct StoredTensor {
    pub path: PathBuf,
    pub start: u64,
    pub format: Format,
    pub shape: Vec<usize>,
}

impl StoredTensor {
    /// Each tensor has its own mapping, so that what a device has taken does not stay resident.
    pub fn map(&self, name: &str) -> Result<Matrix, Error> {
        self.try_map().map_err(|cause| Error::in_file(&self.path)(format!("tensor {name}: {cause}")))
    }

    /// One of the matrices of a tensor with three dimensions. Any other keeps a shape that `map` refuses.
    pub fn slice(&self, index: usize) -> Self {
        let (shape, start) = match self.shape[..] {
            [count, rows, columns] if index < count => {
                let len = self.format.matrix_bytes(rows, columns).unwrap_or(0);
                (vec![rows, columns], self.start.saturating_add(len.saturating_mul(index) as u64))
            }
            _ => (Vec::new(), self.start),
        };
        Self { path: self.path.clone(), start, format: self.format, shape }
    }

    fn try_map(&self) -> Result<Matrix, Box<dyn std::error::Error>> {
        let misshapen = || format!("its shape {:?} is not a matrix of {:?}", self.shape, self.format);
        let (rows, columns) = match self.shape[..] {
            [columns] => (1, columns),
            [rows, columns] => (rows, columns),
            _ => return Err(misshapen().into()),
        };
        let len = self.format.matrix_bytes(rows, columns).ok_or_else(misshapen)?;
        if self.start.saturating_add(len as u64) > self.path.metadata()?.len() {
            return Err("the file ends before it does; download it again".into());
        }
        let bytes = map(&self.path, MmapOptions::new().offset(self.start).len(len))?;
        Ok(Matrix::new(self.format, rows, columns, bytes).ok_or_else(misshapen)?)
    }
}

/// A whole file, of which only what is looked at is read.
pub(super) fn map_file(path: &Path) -> Result<Mmap, Error> {
    map(path, &MmapOptions::new()).map_err(Error::in_file(path))
}

fn map(path: &Path, options: &MmapOptions) -> io::Result<Mmap> {
    // SAFETY: a model file is not rewritten while it loads, and every mapping ends before the engine serves.
    unsafe { options.map(&File::open(path)?) }
}

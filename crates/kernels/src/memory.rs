//! Memory straight from the operating system: zeroed, and resident only once it is touched.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{io, slice};

use memmap2::{MmapMut, MmapOptions, MmapRaw};

pub(crate) fn reserve(bytes: usize) -> io::Result<MmapMut> {
    MmapOptions::new().len(bytes).no_reserve_swap().map_anon()
}

/// Packs many matrices into large mappings, so that huge pages can back them: decoding reads every weight
/// for every token, and would otherwise miss the TLB every 4 KiB.
#[derive(Default)]
pub struct Arena {
    mapping: Option<Arc<MmapRaw>>,
    used: usize,
}

impl Arena {
    const MAPPING_BYTES: usize = 512 << 20;
    const CACHE_LINE: usize = 64;

    pub(crate) fn take(&mut self, len: usize) -> io::Result<Region> {
        let bytes = (len * size_of::<i16>()).next_multiple_of(Self::CACHE_LINE);
        let mapping = match &self.mapping {
            Some(mapping) if mapping.len() - self.used >= bytes => Arc::clone(mapping),
            _ => {
                let mapping = reserve(bytes.max(Self::MAPPING_BYTES))?;
                // Only a hint: small pages work too.
                #[cfg(target_os = "linux")]
                let _ = mapping.advise(memmap2::Advice::HugePage);
                self.used = 0;
                Arc::clone(self.mapping.insert(Arc::new(mapping.into())))
            }
        };
        let offset = self.used;
        self.used += bytes;
        Ok(Region { mapping, offset, len })
    }
}

/// A part of an arena that no other region overlaps, starting on a cache line.
pub(crate) struct Region {
    mapping: Arc<MmapRaw>,
    offset: usize,
    len: usize,
}

impl Deref for Region {
    type Target = [i16];

    fn deref(&self) -> &[i16] {
        // SAFETY: `Arena::take` gave this aligned, in-bounds range to this region alone, which keeps it mapped.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr().add(self.offset).cast(), self.len) }
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [i16] {
        // SAFETY: as in `deref`, and `&mut self` makes the borrow exclusive.
        unsafe { slice::from_raw_parts_mut(self.mapping.as_mut_ptr().add(self.offset).cast(), self.len) }
    }
}

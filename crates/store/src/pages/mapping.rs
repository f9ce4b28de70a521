//! A range of mapped memory.

use std::{fs, io};

use memmap2::{Advice, MmapOptions, MmapRaw};

pub struct Mapping(MmapRaw);

impl Mapping {
    /// Maps `file` read-only. Files are only ever changed with `pwrite`, which reports errors.
    pub fn of_file(file: &fs::File, capacity: usize) -> io::Result<Self> {
        let mapped = MmapOptions::new().len(capacity).map_raw_read_only(file)?;
        Ok(Self(mapped))
    }

    pub(super) fn anonymous(capacity: usize) -> io::Result<Self> {
        let mapped = MmapOptions::new().len(capacity).map_anon()?;
        // Only a hint, which a kernel without huge pages refuses.
        let _ = mapped.advise(Advice::HugePage);
        Ok(Self(mapped.into()))
    }

    pub(crate) fn capacity(&self) -> usize {
        self.0.len()
    }

    /// The address of a range, which must lie within the mapping.
    pub(super) fn address(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset + length <= self.capacity());
        self.0.as_mut_ptr().wrapping_add(offset)
    }
}

//! An export that needs no room on the disk. It reads the pages of one pinned commit, and so holds up that
//! database's checkpoints until it is dropped.

use std::sync::Arc;

use crate::{Database, Reader, Result};

pub struct PinnedExport {
    reader: Reader,
    pages_read: u32,
}

impl PinnedExport {
    /// Pins the newest durable commit. This blocks while it checks each page, since an error that is found later can
    /// only break the download off.
    pub fn new(database: &Arc<Database>) -> Result<Self> {
        let mut reader = database.reader()?;
        reader.pin()?;
        (1..=reader.page_count()).try_for_each(|number| reader.page(number).map(drop))?;
        Ok(Self {
            reader,
            pages_read: 0,
        })
    }

    pub fn size(&self) -> u64 {
        u64::from(self.reader.page_size()) * u64::from(self.reader.page_count())
    }

    /// Returns the next whole pages, about `most` bytes of them.
    pub fn read(&mut self, most: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while bytes.len() < most && self.pages_read < self.reader.page_count() {
            self.pages_read += 1;
            bytes.extend_from_slice(self.reader.page(self.pages_read)?);
        }
        self.reader.check_faults()?;
        self.reader.renew();
        Ok(bytes)
    }
}

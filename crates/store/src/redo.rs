//! Applies deltas from the log to a write set, and checks the resulting pages against their logged hashes.

use std::sync::Arc;

use crate::replay::Pages;
use crate::{Database, Reader, Result, State, WriteSet};

pub(crate) struct Redo {
    /// The reader keeps the base file mapped.
    base: Reader,
    write_set: WriteSet,
    first_damaged: Option<u32>,
}

impl Redo {
    /// Starts an empty write set over the durable commit.
    pub fn start(mut base: Reader) -> Result<Self> {
        base.pin()?;
        Ok(Self {
            write_set: WriteSet::new(&base, u64::MAX),
            base,
            first_damaged: None,
        })
    }

    /// Checks the pages, after the last delta. A page that was built on a damaged one does not match its hash.
    pub fn finish(&mut self) {
        self.base.release();
        self.first_damaged = self.write_set.mark_damaged();
    }

    pub fn first_damaged(&self) -> Option<u32> {
        self.first_damaged
    }

    pub fn database(&self) -> &Arc<Database> {
        self.base.database()
    }

    pub fn write_set(&self) -> &WriteSet {
        &self.write_set
    }

    pub fn into_write_set(self) -> WriteSet {
        self.write_set
    }
}

impl Pages for Redo {
    fn resize(&mut self, min_page_count: u32, state: &State) -> Result<()> {
        self.write_set.resize(min_page_count);
        if min_page_count == 0 && state.page_count > 0 {
            self.write_set.set_page_size(state.page_size);
        }
        self.write_set.resize(state.page_count);
        Ok(())
    }

    fn shape(&self) -> (u32, u32) {
        (self.write_set.page_size(), self.write_set.page_count())
    }

    fn read(&self, number: u32, page: &mut [u8]) -> Result<()> {
        page.copy_from_slice(self.write_set.unchecked_page(&self.base, number));
        Ok(())
    }

    fn write(&mut self, number: u32, page: &[u8], hash: u64) -> Result<()> {
        self.write_set.write_expecting(number, page, Some(hash))
    }
}

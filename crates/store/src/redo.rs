//! Applies deltas from the log to a write set, and checks the resulting pages against their logged hashes.

use std::sync::Arc;

use crate::delta::Delta;
use crate::replay::Pages;
use crate::{Database, Reader, Result, State, WriteSet};

pub(crate) struct Redo {
    /// The reader keeps the base file mapped.
    base: Reader,
    pub write_set: WriteSet,
    /// The first page that [`Redo::finish`] has found not to match its hash.
    pub first_damaged: Option<u32>,
    buffer: Vec<u8>,
}

impl Redo {
    /// Starts an empty write set over the durable commit.
    pub fn start(mut base: Reader) -> Result<Self> {
        base.pin()?;
        Ok(Self {
            write_set: WriteSet::new(&base, u64::MAX),
            base,
            first_damaged: None,
            buffer: Vec::new(),
        })
    }

    /// Checks the pages, after the last delta. A page that was built on a damaged one does not match its hash.
    pub fn finish(&mut self) {
        self.base.release();
        self.first_damaged = self.write_set.mark_damaged();
    }

    pub fn database(&self) -> &Arc<Database> {
        self.base.database()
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

    fn patch(&mut self, delta: &Delta<'_>) -> Result<()> {
        let page = self.write_set.unchecked_page(&self.base, delta.number);
        page.clone_into(&mut self.buffer);
        delta.apply(&mut self.buffer);
        self.write_set
            .write_expecting(delta.number, &self.buffer, Some(delta.hash))
    }

    fn shape(&self) -> Option<(u32, u32)> {
        Some((self.write_set.page_size(), self.write_set.page_count()))
    }
}

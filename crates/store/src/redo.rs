//! Applies deltas from the log to a write set, and checks the resulting pages against their logged hashes.

use crate::replay::Pages;
use crate::{Reader, Result, State, WriteSet};

pub(crate) struct Redo {
    base: Reader,
    write_set: WriteSet,
}

pub(crate) struct Redone {
    pub write_set: WriteSet,
    /// The reader keeps the base file mapped until the write set is published.
    pub reader: Reader,
    /// The first page that does not match its hash in the log, since what it was built on is damaged.
    pub damaged: Option<u32>,
}

impl Redo {
    /// Starts an empty write set over the durable commit.
    pub fn start(mut base: Reader) -> Result<Self> {
        base.pin()?;
        Ok(Self {
            write_set: WriteSet::new(&base, u64::MAX),
            base,
        })
    }

    pub fn finish(mut self) -> Redone {
        self.base.release();
        Redone {
            damaged: self.write_set.mark_damaged(),
            write_set: self.write_set,
            reader: self.base,
        }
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

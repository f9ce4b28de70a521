//! Reads every page of a database, to see that they add up to the checksum that the log carried.

use std::sync::Arc;

use crate::state::page_hash;
use crate::{Database, Result, State};

impl Database {
    /// Returns the state that was checked. It holds checkpoints up for as long as reading takes.
    pub fn verify(self: &Arc<Self>) -> Result<State> {
        let mut reader = self.reader_in(None)?;
        let (state, file) = self.with_progress(|progress| {
            (reader.pin()).map(|()| (progress.durable, progress.file.clone()))
        })?;
        let hashes = (1..=state.page_count).map(|number| page_hash(number, reader.page(number)));
        if hashes.fold(0, |sum, hash| sum ^ hash) == state.checksum {
            return Ok(state);
        }
        let file = file.open(&self.shared, self.name())?;
        Err(file.damaged(0, "its pages do not add up to the database's checksum"))
    }
}

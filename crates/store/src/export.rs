//! A consistent copy of a database that is in use. It pins nothing: the base file is copied while
//! checkpoints write to it, and the log then repairs the copy as it would after a crash (invariant 3).

use std::sync::atomic::Ordering::SeqCst;

use crate::entry::Action;
use crate::replay::{self, Pages};
use crate::shard::Shared;
use crate::staged::measure;
use crate::state::page_offset;
use crate::{Database, Error, Handle, Result, State};

const COPY_SIZE: usize = 1 << 20;

/// A complete SQLite file in scratch space, checked against the database's checksum.
pub struct Export {
    pub file: Handle,
    pub state: State,
}

/// Keeps the log from being purged past an index.
struct LogHold<'a> {
    shared: &'a Shared,
    key: usize,
}

impl Drop for LogHold<'_> {
    fn drop(&mut self) {
        self.shared.log_holds.lock().remove(self.key);
    }
}

impl Database {
    /// Blocks for as long as copying takes. The copy has every commit that was durable at the start.
    pub fn export(&self) -> Result<Export> {
        let shared = &*self.shared;
        let key = shared.log_holds.lock().insert(0);
        let hold = LogHold { shared, key };
        let unpublished_from = shared.unpublished_from.load(SeqCst);
        let (source, saved, unsaved_from) = self.with_progress(|progress| {
            if self.durable_head().is_dropped {
                return Err(Error::Dropped(self.name().to_owned()));
            }
            let source = progress.file.open(shared, self.name())?;
            Ok((source, progress.saved, progress.unsaved_from))
        })?;
        let from = unpublished_from.min(unsaved_from.unwrap_or(u64::MAX));
        shared.log_holds.lock()[hold.key] = from;

        let mut copy = Export {
            file: self.scratch_file()?,
            state: saved,
        };
        let mut buffer = vec![0; COPY_SIZE];
        for offset in (0..saved.file_size()).step_by(COPY_SIZE) {
            let bytes = &mut buffer[..COPY_SIZE.min((saved.file_size() - offset) as usize)];
            source.read_at(bytes, offset)?;
            copy.file.write_at(bytes, offset)?;
        }

        let mut state = saved;
        let indexes = from..shared.log_end.load(SeqCst);
        replay::read_whole_commits(&shared.log, indexes, |_, change| match &change.action {
            // After an install the numbers skip one, and the copy stays at the state before it.
            Action::Pages(part)
                if change.database == self.id() && part.state.commit == state.commit + 1 =>
            {
                replay::apply(&mut copy, &mut state, part)
            }
            _ => Ok(()),
        })?;
        copy.state = state;
        if measure(&copy.file, state.page_size)?.checksum != state.checksum {
            return Err(source.damaged(0, "its pages do not add up to the database's checksum"));
        }
        Ok(copy)
    }
}

impl Pages for Export {
    fn resize(&mut self, lowest: u32, state: &State) -> Result<()> {
        if lowest < self.state.page_count {
            (self.file).resize(u64::from(lowest) * u64::from(state.page_size))?;
        }
        if lowest < state.page_count {
            self.file.resize(state.file_size())?;
        }
        self.state = *state;
        Ok(())
    }

    fn read(&self, number: u32, page: &mut [u8]) -> Result<()> {
        (self.file).read_at(page, page_offset(number, self.state.page_size))
    }

    fn write(&mut self, number: u32, page: &[u8], _hash: u64) -> Result<()> {
        (self.file).write_at(page, page_offset(number, self.state.page_size))
    }
}

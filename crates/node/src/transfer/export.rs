//! A database on its way to a client, as the bytes of a SQLite file.

use dolerite_engine::Result;
use dolerite_store::{Handle, PinnedExport, StagedFile};
use tokio::sync::OwnedSemaphorePermit;

pub(super) enum Source {
    /// A private copy, so that a slow client holds nothing else up.
    Copy(Handle),
    /// A snapshot of the database itself, for a volume that has no room for a copy.
    Pinned(PinnedExport),
    /// A private copy without the remains of deleted rows.
    Vacuumed(StagedFile),
}

pub struct Export {
    source: Source,
    size: u64,
    offset: u64,
    _permit: OwnedSemaphorePermit,
}

impl Export {
    pub(super) fn new(source: Source, permit: OwnedSemaphorePermit) -> Result<Self> {
        let size = match &source {
            Source::Copy(file) => file.size()?,
            Source::Pinned(pages) => pages.size(),
            Source::Vacuumed(staged) => staged.file().size()?,
        };
        Ok(Self {
            source,
            size,
            offset: 0,
            _permit: permit,
        })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_at_end(&self) -> bool {
        self.offset == self.size()
    }

    /// Reads the next bytes, about `most` of them.
    pub fn read(&mut self, most: usize) -> Result<Vec<u8>> {
        let read = |file: &Handle| {
            let mut bytes = vec![0; (self.size - self.offset).min(most as u64) as usize];
            file.read_at(&mut bytes, self.offset).map(|_| bytes)
        };
        let bytes = match &mut self.source {
            Source::Pinned(pages) => pages.read(most)?,
            Source::Copy(file) => read(file)?,
            Source::Vacuumed(staged) => read(staged.file())?,
        };
        self.offset += bytes.len() as u64;
        Ok(bytes)
    }
}

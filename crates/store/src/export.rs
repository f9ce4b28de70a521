//! A consistent copy of a database that is in use. It pins nothing: the base file is copied while
//! checkpoints write to it, and the log then repairs the copy as it would after a crash (invariant 3).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::assembler::{Target, read_page_commits};
use crate::base_file::{BaseFile, staged_name};
use crate::delta::Delta;
use crate::entry::Fragment;
use crate::replay::{self, Pages, ReplayResult};
use crate::shard::Shared;
use crate::staged::measure;
use crate::state::{page_hash, page_offset};
use crate::{
    CommitId, CopyId, Database, Error, Handle, LogIndex, Reader, Result, SealedFile, State,
    integrity,
};

const COPY_SIZE: usize = 1 << 20;

/// A complete SQLite file in scratch space, checked against the database's checksum.
pub struct Export {
    pub file: Handle,
    pub state: State,
}

/// A base file that checkpoints may be writing to.
pub(crate) struct LiveBaseFile {
    database: Arc<Database>,
    base: Arc<BaseFile>,
    file: Handle,
    pub checkpointed: State,
    /// The first entry that a copy may lack.
    pub replay_from: LogIndex,
}

impl LiveBaseFile {
    /// The caller must keep the log from being purged past [`Database::replay_from`].
    pub fn open(database: &Arc<Database>) -> Result<Self> {
        let loaded =
            integrity::load_hashes(database).and_then(|()| integrity::inspect_file(database));
        let replay_from = database.replay_from();
        database.with_progress(|progress| {
            database.durable_view().check(None, database.name())?;
            loaded?;
            progress.file.check_hashes()?;
            Ok(Self {
                database: database.clone(),
                base: progress.file.clone(),
                file: progress.file.open()?,
                checkpointed: progress.checkpointed,
                replay_from,
            })
        })
    }

    /// Calls `visit` with each piece of the file and its offset, unless a page is damaged (invariant 11).
    /// It then reads on, so that one repair is enough for the next try.
    pub fn copy<E: From<Error>>(
        &self,
        mut visit: impl FnMut(&[u8], u64) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let size = self.checkpointed.file_size();
        let mut buffer = vec![0; COPY_SIZE.min(size as usize)];
        let page_size = self.checkpointed.page_size as usize;
        let mut outcome = Ok(());
        for offset in (0..size).step_by(COPY_SIZE) {
            let bytes = &mut buffer[..COPY_SIZE.min((size - offset) as usize)];
            self.file.read_or_zero(bytes, offset, page_size);
            let first = (offset / page_size as u64) as u32 + 1;
            for (page, number) in bytes.chunks_mut(page_size).zip(first..) {
                if page_hash(number, page) != self.base.hashes.get(number) {
                    outcome = outcome.and(self.read_newest(number, page));
                }
            }
            if outcome.is_ok() {
                visit(bytes, offset)?;
            }
        }
        Ok(outcome?)
    }

    /// Replaces a page that a checkpoint is writing, or that is damaged, with its newest version. Replay leads to the
    /// same page from any later version (invariant 3).
    fn read_newest(&self, number: u32, page: &mut [u8]) -> Result<()> {
        let pin = |mut reader: Reader| reader.pin().map(|()| reader);
        let reader = match self.database.reader_in(None).and_then(pin) {
            Err(Error::Dropped(_)) => return Ok(()),
            pinned => pinned?,
        };
        // A page that the database no longer has is left alone. Replay cuts it off, or the copy fails its checksum.
        let view = reader.view();
        if view.file.id == self.base.id
            && number <= view.page_count
            && view.page_size == self.checkpointed.page_size
        {
            page.copy_from_slice(reader.page(number)?);
            // This waits for the entry being applied, so that the replay which follows finds the page's commit in the
            // log.
            self.database.shared.applied_end();
        }
        Ok(())
    }
}

/// Calls `visit` with the fragments of each commit from the entry `from` on that continues one of the copies, which are
/// given with the ids of their commits. A copy cannot follow its database past an install, so it stays at the state before that.
pub(crate) fn read_continuations(
    shared: &Shared,
    from: LogIndex,
    mut commit_ids: BTreeMap<CopyId, CommitId>,
    mut visit: impl FnMut(CopyId, &Fragment<'_>) -> ReplayResult,
) -> Result<()> {
    let copies = BTreeSet::from_iter(commit_ids.keys().copied());
    let target_of = |id| copies.contains(&id).then_some(Target::Unknown);
    let entries = from..shared.next_to_apply.get();
    read_page_commits(&shared.log, entries, target_of, |_, id, fragment| {
        if commit_ids[&id] == fragment.parent {
            visit(id, fragment)?;
            if fragment.is_last {
                commit_ids.insert(id, fragment.state.commit_id);
            }
        }
        Ok(())
    })
}

impl Export {
    /// Blocks for as long as copying takes. The copy has every commit that was durable at the start.
    pub fn new(database: &Arc<Database>) -> Result<Self> {
        Self::write_to(database, database.scratch_file()?)
    }

    /// Makes the copy as a staged file, from which a database can be created.
    pub fn stage(database: &Arc<Database>) -> Result<SealedFile> {
        let staged = database.stage()?;
        let file = database.shared.staging.open(&staged_name(staged.id()))?;
        let copy = Self::write_to(database, file)?;
        staged.seal(copy.state.page_size)
    }

    fn write_to(database: &Arc<Database>, file: Handle) -> Result<Self> {
        let hold = database.shared.log.hold(LogIndex::MIN);
        let base = LiveBaseFile::open(database)?;
        hold.move_to(base.replay_from);
        let mut copy = Self {
            file,
            state: base.checkpointed,
        };
        base.copy(|bytes, offset| copy.file.write_at(bytes, offset))?;

        let mut state = base.checkpointed;
        let commit_ids = BTreeMap::from([(database.copy_id(), state.commit_id)]);
        read_continuations(
            &database.shared,
            base.replay_from,
            commit_ids,
            |_, fragment| replay::apply(&mut copy, &mut state, fragment),
        )?;
        copy.state = state;
        if measure(&copy.file, state.page_size)?.0.checksum != state.checksum {
            let problem = "its pages do not add up to the database's checksum";
            return Err(base.file.damaged(0, problem));
        }
        Ok(copy)
    }
}

impl Pages for Export {
    fn resize(&mut self, min_page_count: u32, state: &State) -> Result<()> {
        if min_page_count < self.state.page_count {
            (self.file).resize(u64::from(min_page_count) * u64::from(state.page_size))?;
        }
        if min_page_count < state.page_count {
            self.file.resize(state.file_size())?;
        }
        self.state = *state;
        Ok(())
    }

    fn patch(&mut self, delta: &Delta<'_>) -> Result<()> {
        let offset = page_offset(delta.number, delta.page_size);
        let mut page = vec![0; delta.page_size as usize];
        self.file.read_at(&mut page, offset)?;
        delta.apply(&mut page);
        self.file.write_at(&page, offset)
    }

    fn shape(&self) -> Option<(u32, u32)> {
        Some((self.state.page_size, self.state.page_count))
    }
}

/// An export that needs no room on the disk. It reads the pages of one pinned commit, and so holds up that
/// database's checkpoints until it is dropped.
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
        self.reader.view().file_size()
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

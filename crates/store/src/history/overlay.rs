//! A rebuild that leaves its copy as it is and keeps the changed pages beside it, as recovery does. Many
//! past states can so share one file.

use std::sync::Arc;

use super::rebuild::{PageStore, Rebuild, RebuildTarget, Rebuilt};
use crate::base_file::BaseFile;
use crate::manifest::DatabaseRecord;
use crate::redo::Redo;
use crate::replay::Pages;
use crate::shard::Shared;
use crate::state::{page_hash, page_offset};
use crate::{CopyId, Database, LogIndex, Ownership, Result, SealedFile, Shard, StagedFile, State};

pub struct Overlay {
    staged: Arc<StagedFile>,
    redo: Redo,
}

/// A database as it once was. It is in no list of databases, and must only be read.
pub struct PastState {
    /// The state as it was logged. `database` counts as owned whatever this says, so that sessions can read it.
    state: State,
    database: Arc<Database>,
    file: Arc<StagedFile>,
    /// The state of `file`.
    checkpointed: State,
    /// The fewest pages that the database has had since `checkpointed`.
    min_page_count: u32,
    changed: Vec<u32>,
}

impl RebuildTarget for Overlay {}

impl PageStore for Overlay {
    fn start(
        shared: &Arc<Shared>,
        name: &str,
        file: Arc<StagedFile>,
        state: State,
    ) -> Result<Self> {
        let record = DatabaseRecord::new(shared.new_id(), name, file.id(), state);
        let database = Database::new(BaseFile::new(shared, &record, true), state);
        let redo = Redo::start(database.reader_for_replay()?)?;
        Ok(Self { staged: file, redo })
    }

    fn pages(&mut self) -> &mut impl Pages {
        &mut self.redo
    }
}

impl Rebuild<Overlay> {
    /// Goes on from a state that an earlier rebuild has reached.
    pub fn resume(&mut self, id: CopyId, past: &PastState) -> Result<()> {
        self.add(
            id,
            past.database.name(),
            past.file.clone(),
            past.checkpointed,
        )?;
        let Rebuilt { state, pages, .. } = self.databases.get_mut(&id).expect("it was just added");
        *state = past.state;
        pages.redo.resize(past.min_page_count, state)?;
        let mut reader = past.database.reader()?;
        reader.pin()?;
        for &number in &past.changed {
            let page = reader.page(number)?;
            let hash = Some(page_hash(number, page));
            pages.redo.write_set.write_expecting(number, page, hash)?;
        }
        Ok(())
    }

    /// Checks the pages against the recorded checksum. Returns `None` if the database does not exist at this point.
    pub fn into_past(mut self, id: CopyId) -> Result<Option<PastState>> {
        let Some(Rebuilt { state, pages, .. }) = self.databases.remove(&id) else {
            return Ok(None);
        };
        let Overlay { staged, mut redo } = pages;
        redo.finish();
        let database = redo.database().clone();
        let file = staged.file();
        if let Some(number) = redo.first_damaged {
            let problem = format!("page {number} does not match its hash in the log");
            return Err(file.damaged(page_offset(number, state.page_size), problem));
        }
        let write_set = &redo.write_set;
        let in_file = staged.hashes(&database.state());
        let logged = |page| write_set.expected_hash(page);
        let hash = |page| logged(page).unwrap_or_else(|| in_file[page as usize - 1]);
        let hashes = Vec::from_iter((1..=state.page_count).map(hash));
        if !database.progress().file.hashes.accept(&hashes, &state) {
            return Err(file.damaged(0, "its pages do not add up to the recorded checksum"));
        }
        let past = PastState {
            state,
            checkpointed: database.state(),
            min_page_count: write_set.min_page_count(),
            changed: write_set.written().collect(),
            file: staged,
            database,
        };
        let mut owned = state;
        owned.ownership = Ownership::Owned;
        let publisher = past.database.publisher();
        publisher.restore(redo.write_set, owned, LogIndex::MIN)?;
        Ok(Some(past))
    }
}

impl PastState {
    /// The database can be read for as long as the past state is kept.
    pub fn database(&self) -> &Arc<Database> {
        &self.database
    }

    pub fn ownership(&self) -> Ownership {
        self.state.ownership
    }

    /// The bytes of changed pages, in memory or spilled.
    pub fn size(&self) -> u64 {
        self.changed.len() as u64 * u64::from(self.database.state().page_size)
    }

    /// The file under the changed pages, and its size.
    pub fn file(&self) -> (&Arc<StagedFile>, u64) {
        (&self.file, self.checkpointed.file_size())
    }

    /// Writes the past state to a staged file in `shard`, and checks that against the checksum.
    pub fn stage_in(&self, shard: &Shard) -> Result<SealedFile> {
        let staged = shard.stage()?;
        let state = self.database.state();
        let mut reader = self.database.reader()?;
        reader.pin()?;
        // A damaged page is left out, which the checksum then shows.
        let pages =
            (1..=state.page_count).filter_map(|number| Some((number, reader.page(number).ok()?)));
        staged.file().write_pages(pages)?;
        let sealed = staged.seal(state.page_size)?;
        if sealed.state.checksum != state.checksum {
            let problem = "its pages do not add up to the recorded checksum";
            return Err(self.file.file().damaged(0, problem));
        }
        Ok(sealed)
    }
}

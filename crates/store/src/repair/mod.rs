//! Repairs a database's damaged pages from other copies of it, while it is in use (invariant 11).
//!
//! The sources are tried in turn, each for what the earlier ones have left: the base file itself, whose fault may
//! have passed, then a file that someone has put in its place, then those that the caller has. A page is good,
//! wherever it came from, if it has the hash that is expected at the newest durable commit.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod protocol;
mod queue;
mod roll_forward;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::page_hashes::complete;
use crate::scrub::find_damage;
use crate::state::{page_hash, page_offset};
use crate::{
    Database, Error, Handle, Reader, Result, Scrub, Shard, State, StateMachine, integrity,
};
use protocol::{BATCH_SIZE, RepairItem};
pub use protocol::{RepairReply, RepairRequest};
pub use queue::{Damage, DamageReport, RepairQueue};
use roll_forward::RollForward;

/// Another copy of a database: a replica, or the backup.
pub trait RepairSource {
    /// Names the source in the server's log messages.
    fn name(&self) -> String;
    /// Asks the source. The call should return only once `database` has reached the reply's commit, if that is soon.
    fn fetch(
        &mut self,
        database: &Arc<Database>,
        request: &RepairRequest,
    ) -> std::result::Result<RepairReply, String>;
}

/// Makes one attempt to repair each of the shard's damaged databases, or with `only_new` each that has damage
/// which no attempt has seen. One thread at a time may call it.
pub fn repair<'a>(
    shard: &Shard,
    only_new: bool,
    mut sources: impl FnMut() -> Vec<Box<dyn RepairSource + 'a>>,
) {
    let queue = shard.repairs();
    for id in queue.ids(only_new) {
        let is_requested = queue.begin_attempt(id);
        let attempt = |database: Arc<Database>| {
            let repair = Repair::new(shard, &database);
            match repair.and_then(|repair| repair.run(sources(), is_requested)) {
                Ok(is_whole) => is_whole,
                Err(Error::Dropped(_)) => database.is_dropped(),
                Err(error) => {
                    tracing::error!("cannot repair database \"{}\": {error}", database.name());
                    false
                }
            }
        };
        queue.end_attempt(id, shard.database_by_id(id).is_none_or(attempt));
    }
}

struct Repair<'a> {
    database: &'a Arc<Database>,
    reader: Reader,
    /// Applying is paused while a damaged version is replaced, so that a follower does not build on it.
    state_machine: &'a StateMachine,
}

impl<'a> Repair<'a> {
    fn new(shard: &'a Shard, database: &'a Arc<Database>) -> Result<Self> {
        let reader = database.reader_in(None)?;
        integrity::inspect_file(database)?;
        Ok(Self {
            database,
            reader,
            state_machine: shard.state_machine(),
        })
    }

    /// Returns whether the database is whole.
    fn run(
        mut self,
        mut sources: Vec<Box<dyn RepairSource + '_>>,
        is_requested: bool,
    ) -> Result<bool> {
        let Some((damage, is_new)) = self.count_damage()? else {
            return Ok(true);
        };
        if is_new {
            tracing::error!("{damage}");
        }
        let base = self.database.durable_view().file.clone();
        let mut files = base.open_displaced()?;
        files.insert(0, base.open()?);

        let mut failures = Vec::new();
        for file in &files {
            // Computing hashes reads a whole file, so a mere retry leaves it out.
            if is_requested && !base.hashes.are_known() {
                self.recover_hashes_from_file(file)?;
            }
        }
        for source in &mut sources {
            if !base.hashes.are_known()
                && let Err(why) = self.recover_hashes(&mut **source)?
            {
                failures.push(format!("{}: {why}", source.name()));
            }
        }
        for file in &files {
            let name = file.path().display().to_string();
            self.repair_from(&name, |this, pages| {
                this.repair_from_file(file, pages).map(Ok)
            })?;
        }
        for source in &mut sources {
            let name = source.name();
            let fetch = |this: &mut Self, pages: &_| this.repair_from_source(&mut **source, pages);
            if let Some(why) = self.repair_from(&name, fetch)? {
                failures.push(format!("{name}: {why}"));
            }
        }

        let Some((damage, _)) = self.count_damage()? else {
            return Ok(true);
        };
        if is_new {
            let why = match sources.is_empty() {
                true => "there is no replica and no backup".to_owned(),
                false if failures.is_empty() => "no other copy has those pages".to_owned(),
                false => failures.join("; "),
            };
            let name = self.database.name();
            tracing::error!("cannot repair database \"{name}\" for now ({why}): {damage}");
        }
        Ok(false)
    }

    /// Updates the queue's count of damaged pages. Returns any damage, and whether it is more than was known.
    fn count_damage(&mut self) -> Result<Option<(Damage, bool)>> {
        let damage = self.current_damage()?;
        let count = match damage.as_ref().map(|damage| &damage.pages) {
            None => 0,
            Some(Some(pages)) => pages.len() as u64,
            Some(None) => self.database.state().page_count.into(),
        };
        let queue = &self.database.shared.repairs;
        let is_new = queue.count_damaged(self.database.copy_id(), count);
        Ok(damage.map(|damage| (damage, is_new)))
    }

    fn current_damage(&mut self) -> Result<Option<Damage>> {
        let paused = self.state_machine.pause_applying();
        self.reader.pin()?;
        if self.reader.damaged_versions().is_empty() {
            self.reader.view().file.mark_versions_good();
        }
        drop(paused);
        let damage = find_damage(&self.reader, Vec::new());
        self.reader.release();
        Ok(damage)
    }

    /// Calls `repair_batch` with each batch of damaged pages. If that says why its source is of no use, returns why.
    fn repair_from(
        &mut self,
        source: &str,
        mut repair_batch: impl FnMut(&mut Self, &[u32]) -> Result<Fetched<usize>>,
    ) -> Result<Option<String>> {
        let pages = self.current_damage()?.and_then(|damage| damage.pages);
        let batch = BATCH_SIZE / self.database.state().page_size.max(512) as usize;
        let mut count = 0;
        let mut failure = None;
        for pages in pages.unwrap_or_default().chunks(batch) {
            let repaired = repair_batch(self, pages);
            self.reader.release();
            match repaired? {
                Ok(more) => count += more,
                Err(why) => {
                    failure = Some(why);
                    break;
                }
            }
        }
        if count > 0 {
            self.database.shared.repairs.count_repaired(count as u64);
            let name = self.database.name();
            let noun = if count == 1 { "page" } else { "pages" };
            tracing::warn!("repaired {count} {noun} of database \"{name}\" from {source}");
        }
        Ok(failure)
    }

    fn repair_from_file(&mut self, file: &Handle, numbers: &[u32]) -> Result<usize> {
        let log = RollForward::from_base_file(self.database);
        let size = self.database.state().page_size;
        let read = |&number| {
            let mut page = vec![0; size as usize];
            // What cannot be read stays zeros, which the log may well write over.
            let _ = file.read_at(&mut page, page_offset(number, size));
            (number, page)
        };
        let pages = numbers.iter().map(read).collect();
        let is_in_log = self.database.durable_view().file.has_damaged_versions();
        self.restore_pages(pages, is_in_log.then_some(log))
    }

    fn repair_from_source(
        &mut self,
        source: &mut dyn RepairSource,
        numbers: &[u32],
    ) -> Result<Fetched<usize>> {
        let log = RollForward::from_now(self.database);
        let reply = match self.fetch(source, RepairItem::Pages(numbers.to_vec())) {
            Ok(reply) => reply,
            Err(why) => return Ok(Err(why)),
        };
        let mut pages =
            BTreeMap::from_iter(reply.pages.into_iter().map(|(n, page)| (n, page.into())));
        pages.retain(|number, _| numbers.binary_search(number).is_ok());
        self.restore_pages(pages, Some(log)).map(Ok)
    }

    fn fetch(&self, source: &mut dyn RepairSource, wanted: RepairItem) -> Fetched<RepairReply> {
        let commit = self.database.commit_number();
        source.fetch(self.database, &RepairRequest { commit, wanted })
    }

    /// Puts those of `pages` that have the expected hash in place of the damaged ones, and returns their number.
    fn restore_pages(
        &mut self,
        mut pages: BTreeMap<u32, Vec<u8>>,
        mut log: Option<RollForward<'_>>,
    ) -> Result<usize> {
        // Most of the replay is done before the applier is held up.
        if let Some(log) = &mut log {
            log.replay(&mut pages, self.database.commit_number())?;
        }
        let paused = self.state_machine.pause_applying();
        self.reader.pin()?;
        let reader = &self.reader;
        let view = self.reader.view();
        if let Some(log) = &mut log {
            log.replay(&mut pages, view.commit)?;
        }
        pages.retain(|&number, page| {
            number <= view.page_count
                && page.len() == view.page_size as usize
                && page_hash(number, page) == reader.hash_in(view, number)
        });

        let mut in_base = Vec::new();
        for (&number, page) in &pages {
            if !reader.replace_version(number, page)? {
                in_base.push(number);
            }
        }
        drop(paused);

        // The pin keeps a checkpoint from writing anything newer to these pages meanwhile (invariant 6).
        if !in_base.is_empty() {
            let writer = view.file.writer()?;
            writer.write_pages(in_base.iter().map(|number| (*number, &pages[number][..])))?;
            writer.mark_good(&in_base)?;
        }
        Ok(pages.len())
    }

    /// Computes the hashes from a file in which every page is good that has not been written since the checkpoint.
    fn recover_hashes_from_file(&mut self, file: &Handle) -> Result<()> {
        let state = self.pin()?;
        let reader = &self.reader;
        let view = self.reader.view();
        let in_version = |page| reader.has_version(page).then(|| reader.hash_in(view, page));
        self.accept_hashes(&complete(file, &state, in_version), &state)?;
        Ok(())
    }

    fn pin(&mut self) -> Result<State> {
        let reader = &mut self.reader;
        (self.database).with_progress(|progress| reader.pin().map(|()| progress.durable))
    }

    /// Takes the hashes of the pinned `state` if they add up, and then finds the damaged pages.
    fn accept_hashes(&mut self, hashes: &[u64], state: &State) -> Result<bool> {
        let is_right = self.reader.view().file.hashes.accept(hashes, state);
        self.reader.release();
        let mut scrub = Scrub::new(self.database.clone());
        while is_right && scrub.step()?.is_some() {}
        Ok(is_right)
    }

    /// Gets the hashes of all pages from another copy.
    fn recover_hashes(&mut self, source: &mut dyn RepairSource) -> Result<Fetched<()>> {
        let mut log = RollForward::from_now(self.database);
        let mut hashes = Vec::new();
        let count = self.database.state().page_count as usize;
        while hashes.len() < count {
            match self.fetch(source, RepairItem::HashesAfter(hashes.len() as u32)) {
                Ok(reply) if reply.hashes.is_empty() => break,
                Ok(reply) => hashes.extend(reply.hashes),
                Err(why) => return Ok(Err(why)),
            }
        }
        let state = self.pin()?;
        log.replay(&mut hashes, state.commit)?;
        if !self.accept_hashes(&hashes, &state)? {
            return Ok(Err("its page hashes do not add up to the checksum".into()));
        }
        Ok(Ok(()))
    }
}

/// What a source gave, or why it could not.
type Fetched<T> = std::result::Result<T, String>;

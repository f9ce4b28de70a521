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
use std::sync::atomic::Ordering::SeqCst;

use crate::base_file::open_displaced;
use crate::page_hashes::complete;

use crate::scrub::find_damage;
use crate::state::{page_hash, page_offset};
use crate::{Database, Error, Handle, Reader, Result, Scrub, Shard, State, StateMachine};
use protocol::{BATCH_SIZE, Item};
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
        let is_asked_for = queue.begin_attempt(id);
        let attempt = |database: Arc<Database>| match Repair::new(shard, &database)
            .and_then(|repair| repair.run(sources(), is_asked_for))
        {
            Ok(is_whole) => is_whole,
            Err(Error::Dropped(_)) => database.is_dropped(),
            Err(error) => {
                tracing::error!("cannot repair database \"{}\": {error}", database.name());
                false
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
        database.integrity().inspect_file()?;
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
        is_asked_for: bool,
    ) -> Result<bool> {
        let (queue, id, name) = (
            &self.database.shared.repairs,
            self.database.copy_id(),
            self.database.name(),
        );
        let Some(damage) = self.current_damage()? else {
            queue.count_damaged(id, 0);
            return Ok(true);
        };
        let is_new = queue.count_damaged(id, self.size_of(&damage));
        if is_new {
            tracing::error!("{damage}");
        }
        let (shared, base) = (
            &self.database.shared,
            self.database.durable_head().file.clone(),
        );
        let mut files = open_displaced(shared, name)?;
        files.insert(0, base.open(shared, name)?);

        let mut failures = Vec::new();
        // Computing hashes reads a whole file, so a mere retry leaves it out.
        for file in files
            .iter()
            .filter(|_| is_asked_for && !base.hashes.are_known())
        {
            self.recover_hashes_from_file(file)?;
        }
        for source in sources.iter_mut().filter(|_| !base.hashes.are_known()) {
            let outcome = self.recover_hashes(&mut **source)?;
            failures.extend(outcome.err().map(|why| format!("{}: {why}", source.name())));
        }
        for file in &files {
            let source = file.path().display().to_string();
            self.repair_from(&source, |this, pages| {
                this.repair_from_file(file, pages).map(Ok)
            })?
            .ok();
        }
        for source in &mut sources {
            let name = source.name();
            let outcome = self.repair_from(&name, |this, pages| {
                this.repair_from_source(&mut **source, pages)
            })?;
            failures.extend(outcome.err().map(|why| format!("{name}: {why}")));
        }

        let Some(damage) = self.current_damage()? else {
            queue.count_damaged(id, 0);
            return Ok(true);
        };
        queue.count_damaged(id, self.size_of(&damage));
        if is_new {
            let why = match sources.is_empty() {
                true => "there is no replica and no backup".to_owned(),
                false if failures.is_empty() => "no other copy has those pages".to_owned(),
                false => failures.join("; "),
            };
            tracing::error!("cannot repair database \"{name}\" for now ({why}): {damage}");
        }
        Ok(false)
    }

    fn size_of(&self, damage: &Damage) -> u64 {
        let all = || self.database.state().page_count.into();
        damage
            .pages
            .as_ref()
            .map_or_else(all, |pages| pages.len() as u64)
    }

    fn current_damage(&mut self) -> Result<Option<Damage>> {
        let paused = self.state_machine.pause_applying();
        self.reader.pin()?;
        if self.reader.damaged_versions().is_empty() {
            self.reader
                .head()
                .file
                .has_damaged_versions
                .store(false, SeqCst);
        }
        drop(paused);
        let damage = find_damage(&self.reader, Vec::new());
        self.reader.release();
        Ok(damage)
    }

    /// Calls `restore_pages` with each batch of damaged pages, until it says why its source is of no use.
    fn repair_from(
        &mut self,
        source: &str,
        mut restore_pages: impl FnMut(&mut Self, &[u32]) -> Result<Fetched<usize>>,
    ) -> Result<Fetched<()>> {
        let pages = self
            .current_damage()?
            .and_then(|damage| damage.pages)
            .unwrap_or_default();
        let batch = BATCH_SIZE / self.database.state().page_size.max(512) as usize;
        let (mut count, mut outcome) = (0, Ok(()));
        for pages in pages.chunks(batch) {
            let repaired = restore_pages(self, pages);
            self.reader.release();
            match repaired? {
                Ok(more) => count += more,
                Err(why) => {
                    outcome = Err(why);
                    break;
                }
            }
        }
        if count > 0 {
            self.database.shared.repairs.count_repaired(count as u64);
            let (name, noun) = (
                self.database.name(),
                if count == 1 { "page" } else { "pages" },
            );
            tracing::warn!("repaired {count} {noun} of database \"{name}\" from {source}");
        }
        Ok(outcome)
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
        let is_in_log = self
            .database
            .durable_head()
            .file
            .has_damaged_versions
            .load(SeqCst);
        self.restore_pages(pages, is_in_log.then_some(log))
    }

    fn repair_from_source(
        &mut self,
        source: &mut dyn RepairSource,
        numbers: &[u32],
    ) -> Result<Fetched<usize>> {
        let log = RollForward::from_now(self.database);
        let reply = match self.fetch(source, Item::Pages(numbers.to_vec())) {
            Ok(reply) => reply,
            Err(why) => return Ok(Err(why)),
        };
        let pages = reply
            .pages
            .into_iter()
            .filter(|(number, _)| numbers.binary_search(number).is_ok());
        self.restore_pages(
            pages.map(|(number, page)| (number, page.into())).collect(),
            Some(log),
        )
        .map(Ok)
    }

    fn fetch(&self, source: &mut dyn RepairSource, wanted: Item) -> Fetched<RepairReply> {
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
        let (reader, head) = (&self.reader, self.reader.head());
        if let Some(log) = &mut log {
            log.replay(&mut pages, head.commit)?;
        }
        pages.retain(|&number, page| {
            number <= head.page_count
                && page.len() == head.page_size as usize
                && page_hash(number, page) == reader.hash_in(head, number)
        });
        let count = pages.len();
        let mut in_base = Vec::new();
        for (number, page) in pages {
            if !reader.replace_version(number, &page)? {
                in_base.push((number, page));
            }
        }
        drop(paused);

        // The pin keeps a checkpoint from writing anything newer to these pages meanwhile (invariant 6).
        if !in_base.is_empty() {
            let writer = head
                .file
                .writer(&self.database.shared, self.database.name())?;
            let pages = in_base.iter().map(|(number, page)| (*number, page));
            let end = writer.handle.write_pages(pages, &mut Vec::new())?;
            writer.handle.sync()?;
            head.file.set_size(head.file.size().max(end));
            writer.handle.redirect_mappings(writer.handle.inode()?)?;
            in_base
                .iter()
                .for_each(|(number, _)| head.file.damaged.remove(*number));
        }
        Ok(count)
    }

    /// Works the hashes out from a file in which every page is good that has not been written since the checkpoint.
    fn recover_hashes_from_file(&mut self, file: &Handle) -> Result<()> {
        let state = self.pin()?;
        let (reader, head) = (&self.reader, self.reader.head());
        let in_version = |page| reader.has_version(page).then(|| reader.hash_in(head, page));
        self.accept_hashes(&complete(file, &state, in_version), &state)
            .map(drop)
    }

    fn pin(&mut self) -> Result<State> {
        let reader = &mut self.reader;
        (self.database).with_progress(|progress| reader.pin().map(|()| progress.durable))
    }

    /// Takes the hashes of the pinned `state` if they add up, and then finds the damaged pages.
    fn accept_hashes(&mut self, hashes: &[u64], state: &State) -> Result<bool> {
        let is_right = self.reader.head().file.hashes.accept(hashes, state);
        self.reader.release();
        let mut scrub = Scrub::new(self.database.clone());
        while is_right && scrub.step()?.is_some() {}
        Ok(is_right)
    }

    /// Gets the hashes of all pages from another copy.
    fn recover_hashes(&mut self, source: &mut dyn RepairSource) -> Result<Fetched<()>> {
        let (mut log, mut hashes) = (RollForward::from_now(self.database), Vec::new());
        let count = self.database.state().page_count as usize;
        while hashes.len() < count {
            match self.fetch(source, Item::HashesAfter(hashes.len() as u32)) {
                Ok(reply) if reply.hashes.is_empty() => break,
                Ok(reply) => hashes.extend(reply.hashes),
                Err(why) => return Ok(Err(why)),
            }
        }
        let state = self.pin()?;
        log.replay(&mut hashes, state.commit)?;
        let is_right = self.accept_hashes(&hashes, &state)?;
        Ok(is_right
            .then_some(())
            .ok_or_else(|| "its page hashes do not add up to the checksum".to_owned()))
    }
}

/// What a source gave, or why it could not.
type Fetched<T> = std::result::Result<T, String>;

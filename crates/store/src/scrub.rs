//! Reads a database's pages from the disk itself, past the kernel's cache, and marks those that are damaged.

use std::sync::Arc;

use crate::base_file::BaseFile;
use crate::state::{page_hash, page_offset};
use crate::{Damage, Database, Error, Handle, Reader, Result, State, integrity};

const STEP: usize = 1 << 20;

/// One pass over a database. It holds nothing between its steps.
pub struct Scrub {
    database: Arc<Database>,
    /// How many pages have been read.
    done: u32,
    /// The damaged pages that this pass has found, some of which may have been repaired since.
    damaged: Vec<u32>,
}

impl Scrub {
    pub fn new(database: Arc<Database>) -> Self {
        Self {
            database,
            done: 0,
            damaged: Vec::new(),
        }
    }

    /// Reads about a megabyte. Returns how many bytes that was, or `None` at the end.
    pub fn step(&mut self) -> Result<Option<u64>> {
        let database = &self.database;
        let mut reader = database.reader_in(None)?;
        reader.pin()?;
        let file = reader.view().file.clone();
        let shared = &database.shared;
        if self.done == 0 {
            integrity::inspect_file(database)?;
        }
        if !file.hashes.are_known() {
            return Ok(None);
        }
        if self.done >= reader.page_count() {
            file.hashes.scrub(&shared.hashes);
            return Ok(None);
        }
        let handle = match file.open() {
            Err(_) if database.durable_view().file.id != file.id => return Ok(Some(0)),
            opened => opened?,
        };

        let size = reader.page_size() as usize;
        let count = (STEP / size).min((reader.page_count() - self.done) as usize);
        let start = page_offset(self.done + 1, reader.page_size());
        let length = (count * size) as u64;
        let bytes = handle.read_uncached(start..start + length).ok();
        for (place, number) in (0..count).zip(self.done + 1..) {
            let page = bytes.as_ref().map(|bytes| &bytes[place * size..][..size]);
            let is_good = match reader.has_version(number) {
                // Reading a damaged version queues it for repair.
                true => reader.page(number).is_ok(),
                false => {
                    matches(&file, number, page)
                        || matches_when_read_again(&reader, &handle, number)
                }
            };
            self.damaged.extend((!is_good).then_some(number));
        }
        self.done += count as u32;
        shared.repairs.count_scrubbed(length);
        Ok(Some(length))
    }
}

fn matches(file: &BaseFile, number: u32, page: Option<&[u8]>) -> bool {
    page.is_some_and(|page| page_hash(number, page) == file.hashes.get(number))
}

/// Reads one page again, since a checkpoint may have been writing it, or only its neighbour may be unreadable.
fn matches_when_read_again(reader: &Reader, handle: &Handle, number: u32) -> bool {
    let file = &reader.view().file;
    let size = reader.page_size();
    let start = page_offset(number, size);
    let page = handle.read_uncached(start..start + u64::from(size)).ok();
    let is_good = matches(file, number, page.as_deref());
    file.mark_damaged((!is_good).then_some(number));
    is_good
}

/// Reads every page at full speed. Returns the state that was checked, or [`Error::DamagedPages`].
pub fn verify(database: &Arc<Database>) -> Result<State> {
    let mut scrub = Scrub::new(database.clone());
    let mut reader = database.reader_in(None)?;
    while scrub.step()?.is_some() {}
    let state = database.with_progress(|progress| reader.pin().map(|()| progress.durable))?;
    if let Some(damage) = find_damage(&reader, scrub.damaged) {
        return Err(Error::DamagedPages(damage.into()));
    }
    let hashes = (1..=state.page_count).map(|number| reader.hash_in(reader.view(), number));
    match hashes.fold(0, |sum, hash| sum ^ hash) == state.checksum {
        true => Ok(state),
        false => Err(reader.view().file.damage_error(None)),
    }
}

/// Returns what is known to be damaged at the pinned commit, together with `pages`.
pub(crate) fn find_damage(reader: &Reader, mut pages: Vec<u32>) -> Option<Damage> {
    let file = &reader.view().file;
    let path = file.path();
    if !file.hashes.are_known() {
        return Some(Damage { path, pages: None });
    }
    // Versions are listed first, since a checkpoint moves their damage to the base file.
    pages.extend(reader.damaged_versions());
    if file.has_damaged_pages() {
        let is_damaged = |&number: &u32| file.is_damaged(number) && !reader.has_version(number);
        pages.extend((1..=reader.page_count()).filter(is_damaged));
    }
    pages.sort_unstable();
    pages.dedup();
    (!pages.is_empty()).then_some(Damage {
        path,
        pages: Some(pages),
    })
}

//! Which of a shard's databases have damaged pages, for whoever repairs them and for operators.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{CopyId, OneShot};

/// How many runs of pages a message names.
const NAMED_RUNS: usize = 20;

/// What is wrong with one database's file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage {
    pub path: PathBuf,
    /// The damaged pages in order, or `None` if the page hashes are lost too, so that no page can be trusted.
    pub pages: Option<Vec<u32>>,
}

impl fmt::Display for Damage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path.display();
        let pages = match self.pages.as_deref() {
            None => {
                return write!(
                    formatter,
                    "{path} is damaged: it does not match its checksum, and there are no page hashes to tell where"
                );
            }
            Some([page]) => return write!(formatter, "page {page} of {path} is damaged"),
            Some(pages) => pages,
        };
        let mut runs = pages.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first} to {last}"),
            _ => run[0].to_string(),
        });
        let named = Vec::from_iter(runs.by_ref().take(NAMED_RUNS)).join(", ");
        let more = runs.next().map_or("", |_| " and more");
        let count = pages.len();
        write!(
            formatter,
            "{count} pages of {path} are damaged: {named}{more}"
        )
    }
}

/// A shard's damage, with counts since the shard was opened.
#[derive(Clone, Debug, Default)]
pub struct DamageReport {
    /// The name of each database that awaits repair, and how many of its pages are known to be damaged.
    pub databases: Vec<(String, u64)>,
    pub pages_found: u64,
    pub pages_repaired: u64,
    pub bytes_scrubbed: u64,
}

/// The databases that await repair. Whoever finds damage adds to the queue, and [`crate::repair`] works it off.
#[derive(Default)]
pub struct RepairQueue {
    by_database: Mutex<BTreeMap<CopyId, Entry>>,
    has_damage: AtomicBool,
    on_request: OnceLock<Box<dyn Fn() + Send + Sync>>,
    pages_found: AtomicU64,
    pages_repaired: AtomicU64,
    bytes_scrubbed: AtomicU64,
}

#[derive(Default)]
struct Entry {
    name: String,
    pages: u64,
    /// This is set while there is damage that no attempt has seen, and succeeds when the next one has ended.
    next_attempt: Option<OneShot>,
    this_attempt: Option<OneShot>,
}

impl RepairQueue {
    /// Whether any database awaits repair. Asking takes no lock.
    pub fn has_damage(&self) -> bool {
        self.has_damage.load(SeqCst)
    }

    /// Sets what is called whenever there is new work for [`crate::repair`]. Only the first call counts.
    pub fn on_request(&self, callback: impl Fn() + Send + Sync + 'static) {
        self.on_request.get_or_init(|| Box::new(callback));
    }

    /// Asks for an attempt at repair soon. The returned wait succeeds when that has ended, however it went.
    pub(crate) fn add(&self, id: CopyId, name: &str) -> OneShot {
        let mut all = self.by_database.lock();
        let entry = all.entry(id).or_default();
        name.clone_into(&mut entry.name);
        let attempt = (entry
            .next_attempt
            .get_or_insert_with(OneShot::already_requested))
        .clone();
        self.has_damage.store(true, SeqCst);
        drop(all);
        self.on_request.get().inspect(|callback| callback());
        attempt
    }

    /// Returns the wait for an attempt that is due or under way, provided that somebody repairs this shard.
    pub(crate) fn attempt(&self, id: CopyId) -> Option<OneShot> {
        let all = self.by_database.lock();
        let entry = all.get(&id).filter(|_| self.on_request.get().is_some())?;
        entry.next_attempt.clone().or(entry.this_attempt.clone())
    }

    pub(crate) fn ids(&self, only_due: bool) -> Vec<CopyId> {
        let all = self.by_database.lock();
        let wanted = all
            .iter()
            .filter(|(_, one)| !only_due || one.next_attempt.is_some());
        wanted.map(|(id, _)| *id).collect()
    }

    pub(crate) fn has(&self, id: CopyId) -> bool {
        self.has_damage() && self.by_database.lock().contains_key(&id)
    }

    /// Forgets the damage of a database whose base file is no longer in use.
    pub(crate) fn remove(&self, id: CopyId) {
        let mut all = self.by_database.lock();
        let entry = all.remove(&id).unwrap_or_default();
        self.has_damage.store(!all.is_empty(), SeqCst);
        drop(all);
        for attempt in entry.this_attempt.into_iter().chain(entry.next_attempt) {
            attempt.resolve(Ok(()));
        }
    }

    /// Returns whether the attempt was requested, and so is not a mere retry.
    pub(crate) fn begin_attempt(&self, id: CopyId) -> bool {
        let mut all = self.by_database.lock();
        all.get_mut(&id).is_some_and(|entry| {
            entry.this_attempt = entry.next_attempt.take();
            entry.this_attempt.is_some()
        })
    }

    /// Records how many pages are damaged, and returns whether that is more than were known.
    pub(crate) fn count_damaged(&self, id: CopyId, pages: u64) -> bool {
        let mut all = self.by_database.lock();
        let Some(entry) = all.get_mut(&id) else {
            return false;
        };
        let before = std::mem::replace(&mut entry.pages, pages);
        (self.pages_found).fetch_add(pages.saturating_sub(before), Relaxed);
        pages > before
    }

    pub(crate) fn end_attempt(&self, id: CopyId, is_whole: bool) {
        let mut all = self.by_database.lock();
        let Some(entry) = all.get_mut(&id) else {
            return;
        };
        let attempt = entry.this_attempt.take();
        if is_whole && entry.next_attempt.is_none() {
            all.remove(&id);
        }
        self.has_damage.store(!all.is_empty(), SeqCst);
        drop(all);
        attempt.inspect(|attempt| attempt.resolve(Ok(())));
    }

    pub(crate) fn count_repaired(&self, pages: u64) {
        self.pages_repaired.fetch_add(pages, Relaxed);
    }

    pub(crate) fn count_scrubbed(&self, bytes: u64) {
        self.bytes_scrubbed.fetch_add(bytes, Relaxed);
    }

    pub fn report(&self) -> DamageReport {
        let all = self.by_database.lock();
        let summary = |entry: &Entry| (entry.name.clone(), entry.pages);
        DamageReport {
            databases: all.values().map(summary).collect(),
            pages_found: self.pages_found.load(Relaxed),
            pages_repaired: self.pages_repaired.load(Relaxed),
            bytes_scrubbed: self.bytes_scrubbed.load(Relaxed),
        }
    }
}

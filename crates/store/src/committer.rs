//! Group commit: takes what the databases have committed, writes it as one batch, and publishes it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use parking_lot::{Condvar, Mutex};

use crate::base_file::staged_name;
use crate::catalog::Catalog;
use crate::entry::PayloadBuilder;
use crate::group::{Encoder, Group};
use crate::log::{Entry, EntryKind};
use crate::shard::Shared;
use crate::{Database, Error, Result};

/// An entry is closed once it holds this much, so none is much more than twice as large.
const ENTRY_SIZE: usize = 1 << 20;
const ENTRIES_PER_BATCH: usize = 4;
/// The longest that a commit waits for a sync when nobody asks for one.
const UNREQUESTED_DELAY: Duration = Duration::from_millis(10);
/// A single node never has an election.
const TERM: u64 = 0;

/// The databases that have groups to write.
#[derive(Default)]
pub(crate) struct Inbox {
    state: Mutex<InboxState>,
    changed: Condvar,
}

#[derive(Default)]
struct InboxState {
    databases: Vec<Arc<Database>>,
    is_requested: bool,
    /// The committer is waiting with no timeout.
    is_asleep: bool,
    is_closed: bool,
}

impl Inbox {
    pub fn enqueue(&self, database: Arc<Database>) -> Result<()> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(Error::Closed);
        }
        state.databases.push(database);
        if std::mem::take(&mut state.is_asleep) {
            self.changed.notify_one();
        }
        Ok(())
    }

    pub fn request(&self) {
        self.state.lock().is_requested = true;
        self.changed.notify_one();
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_one();
    }

    /// Waits until a batch is due. Returns false once closed.
    pub fn wait(&self) -> bool {
        let mut state = self.state.lock();
        while !state.is_requested && !state.is_closed {
            let waited = self.changed.wait_for(&mut state, UNREQUESTED_DELAY);
            if waited.timed_out() && !state.is_requested && !state.is_closed {
                if !state.databases.is_empty() {
                    break;
                }
                state.is_asleep = true;
                self.changed.wait(&mut state);
                state.is_asleep = false;
            }
        }
        !state.is_closed
    }

    pub fn take(&self) -> Vec<Arc<Database>> {
        let mut state = self.state.lock();
        state.is_requested = false;
        std::mem::take(&mut state.databases)
    }
}

pub(crate) struct Committer {
    shared: Arc<Shared>,
    catalog: Arc<Catalog>,
    queue: VecDeque<Arc<Database>>,
    /// Groups of which only some parts are written.
    unfinished: VecDeque<Encoder>,
    /// Staged files of lost groups, which must stay while recovery might still find their entries.
    abandoned_files: Vec<u64>,
    is_failing: bool,
    payload: PayloadBuilder,
    deltas: Vec<u8>,
}

impl Committer {
    pub fn new(shared: Arc<Shared>, catalog: Arc<Catalog>) -> Self {
        Self {
            shared,
            catalog,
            queue: VecDeque::new(),
            unfinished: VecDeque::new(),
            abandoned_files: Vec::new(),
            is_failing: false,
            payload: PayloadBuilder::default(),
            deltas: Vec::new(),
        }
    }

    /// Writes one batch. Returns whether it left work for another.
    pub fn write_batch(&mut self) -> bool {
        self.queue.extend(self.shared.inbox.take());
        let (entries, encoders) = self.encode_batch();
        if !entries.is_empty() {
            let mut log = self.shared.log.lock();
            let appended = log.append(&entries, None);
            let is_in_doubt = log.has_doubtful_batch();
            self.shared.log_end.store(log.indexes().end, SeqCst);
            self.shared.log_written.store(log.written(), SeqCst);
            drop(log);
            match appended {
                Ok(()) => self.publish(encoders),
                Err(error) => self.fail(encoders, &error),
            }
            if !is_in_doubt {
                self.remove_abandoned_files();
            }
            let unfinished = self.unfinished.iter().map(|encoder| encoder.first_index);
            let floor = unfinished.fold(self.shared.log_end.load(SeqCst), u64::min);
            self.shared.unpublished_from.store(floor, SeqCst);
        }
        !self.queue.is_empty() || !self.unfinished.is_empty()
    }

    /// Gives each database one part at most, so that a large commit does not hold up small ones.
    fn encode_batch(&mut self) -> (Vec<Entry>, Vec<Encoder>) {
        let first_index = self.shared.log_end.load(SeqCst);
        let (mut entries, mut encoders) = (Vec::new(), Vec::new());
        let busy = self.unfinished.iter().map(|encoder| encoder.database.id());
        let busy: Vec<u64> = busy.collect();
        let mut resumed = self.unfinished.len().min(ENTRIES_PER_BATCH / 2);
        let mut turns = self.queue.len();
        while entries.len() < ENTRIES_PER_BATCH && resumed + turns > 0 {
            let encoder = if resumed > 0 {
                resumed -= 1;
                self.unfinished.pop_front()
            } else {
                turns -= 1;
                self.start_next_group(&busy)
            };
            let Some(mut encoder) = encoder else { continue };
            let index = first_index + entries.len() as u64;
            encoder.encode_part(&mut self.payload, index, &mut self.deltas);
            encoders.push(encoder);
            if self.payload.size() >= ENTRY_SIZE {
                entries.push(self.finish_entry(index));
            }
        }
        if self.payload.size() > 0 {
            entries.push(self.finish_entry(first_index + entries.len() as u64));
        }
        (entries, encoders)
    }

    fn start_next_group(&mut self, busy: &[u64]) -> Option<Encoder> {
        let database = self.queue.pop_front()?;
        let (group, stays_queued) = match busy.contains(&database.id()) {
            true => (None, true),
            false => database.take_group(),
        };
        if stays_queued {
            self.queue.push_back(database.clone());
        }
        group.map(|(group, parent)| Encoder::new(database, group, parent))
    }

    fn finish_entry(&mut self, index: u64) -> Entry {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Entry {
            index,
            term: TERM,
            kind: EntryKind::Changes,
            payload: self.payload.finish(since_epoch.as_micros() as u64).into(),
        }
    }

    fn publish(&mut self, encoders: Vec<Encoder>) {
        if std::mem::take(&mut self.is_failing) {
            tracing::info!("the log can be written again");
        }
        for encoder in encoders {
            if !encoder.is_done {
                self.unfinished.push_back(encoder);
                continue;
            }
            let (database, group) = (&encoder.database, &encoder.group);
            let (first, last) = (encoder.first_index, encoder.last_index);
            database.publish(group, encoder.state, first, last);
            self.catalog.apply(database, group);
            self.shared.bytes_committed.fetch_add(group.size(), SeqCst);
            database.prune(group);
            group.receipt.settle(Ok(()));
        }
    }

    fn fail(&mut self, encoders: Vec<Encoder>, error: &Error) {
        if !std::mem::replace(&mut self.is_failing, true) {
            tracing::error!("writes fail until the log can be written again: {error}");
        }
        // What never reached the log whole is lost for certain, whatever became of this batch.
        let certain = match error {
            Error::OutcomeUnknown(cause) => cause,
            error => error,
        };
        for encoder in encoders {
            let later_groups = encoder.database.lose_tip(certain);
            let own_error = if encoder.is_done { error } else { certain };
            self.abandon(&encoder.database, &encoder.group, own_error);
            for group in later_groups {
                self.abandon(&encoder.database, &group, certain);
            }
        }
    }

    fn abandon(&mut self, database: &Database, group: &Group, error: &Error) {
        self.abandoned_files.extend(group.new_file());
        self.catalog.abandon(database, group);
        group.receipt.settle(Err(error.clone()));
    }

    fn remove_abandoned_files(&mut self) {
        for file in self.abandoned_files.drain(..) {
            // Whatever stays behind is removed at the next start.
            let _ = self.shared.staging.remove(&staged_name(file));
        }
    }
}

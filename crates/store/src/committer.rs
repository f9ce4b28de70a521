//! A single node's commits: each batch is written, synced and published before the next.

use std::io::ErrorKind;
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};

use crate::batcher::Batcher;
use crate::commit_group::{CommitGroup, Encoder};
use crate::database_list::DatabaseList;
use crate::log::{BatchMetadata, Entry, EntryKind};
use crate::shard::Shared;
use crate::staged::remove_staged;
use crate::{Database, Error, FileId, LogIndex, Term};

pub(crate) struct Committer {
    shared: Arc<Shared>,
    database_list: Arc<DatabaseList>,
    batcher: Batcher,
    /// The staged files of lost commit groups, which must stay while recovery might still find their entries.
    abandoned_files: Vec<FileId>,
    /// The limit on the size of files, if the last batch failed for want of space.
    failed_under: Option<u64>,
}

fn file_size_limit() -> Option<u64> {
    getrlimit(Resource::Fsize).current
}

impl Committer {
    pub fn new(shared: Arc<Shared>, database_list: Arc<DatabaseList>) -> Self {
        Self {
            shared,
            database_list,
            batcher: Batcher::default(),
            abandoned_files: Vec::new(),
            failed_under: None,
        }
    }

    /// Writes one batch. Returns whether it left work for another.
    pub fn write_batch(&mut self) -> bool {
        self.batcher.fill_from(&self.shared.commit_queue);
        let first_index = self.shared.next_to_apply.get();
        let (payloads, encoders) = self.batcher.next_batch(first_index);
        let entry = |(index, payload)| Entry {
            index,
            // A single node never has an election.
            term: Term::MIN,
            kind: EntryKind::Changes,
            payload,
        };
        let indexes = first_index.up_to(LogIndex::MAX);
        let entries: Vec<Entry> = indexes.zip(payloads).map(entry).collect();
        if !entries.is_empty() {
            let log = &self.shared.log;
            let appended = log.append(&entries, BatchMetadata::default());
            let log_end = log.indexes().end;
            let is_in_doubt = log.has_batch_in_doubt();
            self.shared.next_to_apply.set(log_end);
            match appended {
                Ok(()) => self.publish(encoders),
                Err(error) => self.fail(encoders, &error),
            }
            if !is_in_doubt {
                self.remove_abandoned_files();
            }
            let unpublished_from = self.batcher.first_unfinished().unwrap_or(log_end);
            self.shared.unpublished_from.set(unpublished_from);
            self.shared.replication.notify_next_apply();
        } else if self.shared.health.take_log_probe_request() {
            self.probe();
        }
        self.batcher.has_work()
    }

    /// Probes a failed log with an empty batch, since a load balancer sends an unhealthy node no write that would.
    fn probe(&mut self) {
        // An empty batch may fit under a limit that refused a real one.
        let is_still_limited =
            self.failed_under.is_some() && self.failed_under == file_size_limit();
        let log = &self.shared.log;
        if !is_still_limited && log.append(&[], BatchMetadata::default()).is_ok() {
            self.clear_log_fault();
            self.remove_abandoned_files();
        }
    }

    fn clear_log_fault(&self) {
        if self.shared.health.set_log_fault(None) {
            tracing::info!("the log can be written again");
        }
    }

    fn publish(&mut self, encoders: Vec<Encoder>) {
        self.clear_log_fault();
        for encoder in self.batcher.keep_unfinished(encoders) {
            assert!(
                encoder.last_index < self.shared.next_to_apply.get(),
                "invariant 1: only synced entries are published"
            );
            let entries = encoder.first_index..=encoder.last_index;
            (self.database_list).publish(&encoder.database, &encoder.group, encoder.state, entries);
            encoder.group.receipt.resolve(Ok(()));
        }
    }

    fn fail(&mut self, encoders: Vec<Encoder>, error: &Error) {
        // A commit whose last fragment was not in this batch is lost for certain, whatever became of the batch.
        let certain = match error {
            Error::OutcomeUnknown(cause) => cause,
            error => error,
        };
        let health = &self.shared.health;
        if !health.set_log_fault(Some(certain.clone())) {
            tracing::error!("writes fail until the log can be written again: {error}");
        }
        self.failed_under = file_size_limit().filter(|_| certain.is_disk_full());
        if matches!(certain, Error::Io { cause, .. } if cause.kind() == ErrorKind::NotFound) {
            // The segment has been removed, so the earlier commits in it are now only in memory.
            health.request_checkpoint();
        }
        for encoder in encoders {
            let later_groups = encoder.database.publisher().discard_tip(certain);
            let own_error = if encoder.is_done { error } else { certain };
            self.abandon(&encoder.database, &encoder.group, own_error);
            for group in later_groups {
                self.abandon(&encoder.database, &group, certain);
            }
        }
    }

    fn abandon(&mut self, database: &Database, group: &CommitGroup, error: &Error) {
        self.abandoned_files.extend(group.new_file());
        self.database_list.abandon(database, group);
        group.receipt.resolve(Err(error.clone()));
    }

    fn remove_abandoned_files(&mut self) {
        for file in self.abandoned_files.drain(..) {
            remove_staged(&self.shared, file);
        }
    }
}

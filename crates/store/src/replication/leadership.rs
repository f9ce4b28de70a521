//! A leader's own commit groups, from when they are encoded until the log shows their outcome.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::batcher::Batcher;
use crate::commit_group::{CommitGroup, Encoder};
use crate::database_list::DatabaseList;
use crate::log::compress;
use crate::shard::Shared;
use crate::staged::remove_staged;
use crate::{CommitNumber, CopyId, Database, Error, LogIndex, Receipt, Term};

/// How many batches may be in flight at once.
const PIPELINE_DEPTH: usize = 8;

#[derive(Default)]
pub(super) struct Proposer {
    batcher: Batcher,
    /// The commit groups whose last fragment has been proposed, in the order of the log.
    proposed: VecDeque<Encoder>,
    /// For each batch in flight, how many of its entries are not applied yet.
    batches: VecDeque<usize>,
}

/// A commit group that this node proposed before it stepped down. A later leader may still commit it.
pub(super) struct InDoubt {
    pub term: Term,
    pub database: CopyId,
    /// Within one term, a database uses no commit number twice.
    pub commit: CommitNumber,
    pub receipt: Receipt,
}

impl Proposer {
    pub fn is_idle(&mut self, shared: &Shared) -> bool {
        self.batcher.fill_from(&shared.commit_queue);
        self.batches.is_empty() && !self.batcher.has_work()
    }

    /// Whether a proposed entry is still unsynced on this node. A batch sent now would only queue behind that sync
    /// on every node. Held back, it gathers more commits.
    fn is_waiting_for_disk(&self, shared: &Shared) -> bool {
        let synced_and_unapplied = shared.log.indexes().end - shared.next_to_apply.get();
        synced_and_unapplied < self.batches.iter().sum::<usize>() as u64
    }

    pub fn next_proposals(&mut self, shared: &Shared) -> Vec<Bytes> {
        self.batcher.fill_from(&shared.commit_queue);
        if self.batches.len() >= PIPELINE_DEPTH || self.is_waiting_for_disk(shared) {
            return Vec::new();
        }
        // The entries get their indexes when they are proposed.
        let (payloads, encoders) = self.batcher.next_batch(LogIndex::MIN);
        for encoder in self.batcher.keep_unfinished(encoders) {
            self.batcher.mark_proposed(&encoder);
            self.proposed.push_back(encoder);
        }
        if !payloads.is_empty() {
            self.batches.push_back(payloads.len());
        }
        payloads.iter().map(|payload| compress(payload)).collect()
    }

    /// Takes the commit group that the next completed commit in the log stands for.
    pub fn take_committed(&mut self, database: CopyId) -> Encoder {
        let next = self.proposed.pop_front();
        let next = next.filter(|encoder| encoder.database.copy_id() == database);
        let encoder = next.expect("invariant 9: a leader's entries commit in its own order");
        self.batcher.mark_published(&encoder);
        encoder
    }

    pub fn count_applied_entry(&mut self) {
        self.batches[0] -= 1;
        self.batches.pop_front_if(|left| *left == 0);
    }

    /// Discards every tip, and returns the commits that are in doubt. New writes must be refused already.
    pub fn end(
        mut self,
        term: Term,
        shared: &Shared,
        database_list: &DatabaseList,
    ) -> Vec<InDoubt> {
        let discard = |database: &Database, group: &CommitGroup| {
            database_list.abandon(database, group);
            // Should the group commit after all, its file is made again from the log.
            if let Some(file) = group.new_file() {
                remove_staged(shared, file);
            }
        };
        let mut lost = Vec::new();
        let mut discard_tip = |database: &Database| {
            for group in database.publisher().discard_tip(&Error::NotLeader) {
                discard(database, &group);
                lost.push(group.receipt);
            }
        };
        for database in database_list.all() {
            discard_tip(&database);
        }
        // The queues also have the databases that are being created, which are not in the list of databases.
        self.batcher.fill_from(&shared.commit_queue);
        let (queued, unfinished) = self.batcher.into_work();
        for database in queued {
            discard_tip(&database);
            database.publisher().take_group();
        }
        for encoder in unfinished {
            discard(&encoder.database, &encoder.group);
            lost.push(encoder.group.receipt);
        }
        for receipt in lost {
            receipt.resolve(Err(Error::NotLeader));
        }

        let in_doubt = |encoder: Encoder| {
            discard(&encoder.database, &encoder.group);
            InDoubt {
                term,
                database: encoder.database.copy_id(),
                commit: encoder.state.commit,
                receipt: encoder.group.receipt,
            }
        };
        self.proposed.into_iter().map(in_doubt).collect()
    }
}

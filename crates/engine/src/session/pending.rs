//! A session's commits that may not be durable yet, and what has to wait for them.

use dolerite_store::Database;

use super::borrowed::Released;
use crate::{Error, ErrorKind, ReceiptSet, Result};

#[derive(Default)]
pub(super) struct PendingCommits {
    /// Replies must wait for this.
    receipt: Option<ReceiptSet>,
    /// The next read must wait for this, since a snapshot shows only durable commits.
    awaited_commit: Option<AwaitedCommit>,
    async_commit: Option<AsyncCommit>,
}

struct AwaitedCommit {
    receipt: dolerite_store::Receipt,
    /// Describing a statement must wait too.
    has_changed_schema: bool,
}

/// The latest commit that was acknowledged without waiting for the disk.
struct AsyncCommit {
    receipt: dolerite_store::Receipt,
    /// The database's count of lost tips when the commit was made.
    losses: u64,
}

impl PendingCommits {
    /// Adds the end of a transaction. Fails if the store refused its commit.
    #[inline]
    pub fn add(&mut self, released: Released, is_synchronous: bool) -> Result<()> {
        if is_synchronous && let Some(leadership_check) = &released.leadership_check {
            self.receipt.get_or_insert_default().add(leadership_check);
        }
        let Some(receipt) = released.receipt? else {
            return Ok(());
        };
        if is_synchronous {
            self.receipt.get_or_insert_default().add(&receipt);
        } else {
            self.async_commit = Some(AsyncCommit {
                receipt: receipt.clone(),
                losses: released.losses,
            });
        }
        let has_changed_schema =
            released.has_changed_schema || self.blocks_describe() && self.is_ahead_of_disk();
        self.awaited_commit = Some(AwaitedCommit {
            receipt,
            has_changed_schema,
        });
        Ok(())
    }

    #[inline]
    pub fn take_receipt(&mut self) -> Option<ReceiptSet> {
        self.receipt.take()
    }

    /// Makes the next read wait for another session's commit, which may have changed the schema.
    pub fn read_after(&mut self, receipt: dolerite_store::Receipt) {
        self.awaited_commit = Some(AwaitedCommit {
            receipt,
            has_changed_schema: true,
        });
    }

    /// Makes a describe wait for the tip that the session last saw, which has another schema than it expected.
    pub fn expect_new_schema(&mut self) {
        if let Some(awaited) = &mut self.awaited_commit {
            awaited.has_changed_schema = true;
        }
    }

    #[inline]
    pub fn awaited_commit(&self) -> Option<&dolerite_store::Receipt> {
        self.awaited_commit.as_ref().map(|barrier| &barrier.receipt)
    }

    pub fn clear_awaited_commit(&mut self) {
        self.awaited_commit = None;
    }

    /// Only a change to the schema blocks a describe, so that a pipeline of unprepared writes can share one sync.
    pub fn blocks_describe(&self) -> bool {
        self.awaited_commit
            .as_ref()
            .is_some_and(|barrier| barrier.has_changed_schema)
    }

    pub fn is_ahead_of_disk(&self) -> bool {
        self.awaited_commit()
            .is_some_and(|receipt| receipt.outcome().is_none())
    }

    /// Fails once if an acknowledged commit may be lost, so that the client does not build on it unawares.
    #[inline]
    pub fn check_none_lost(&mut self, database: &Database) -> Result<()> {
        let is_lost = |last: &mut AsyncCommit| match last.receipt.outcome() {
            Some(outcome) => outcome.is_err(),
            None => last.losses != database.losses(),
        };
        if self.async_commit.take_if(is_lost).is_none() {
            return Ok(());
        }
        let message = "the log could not be written or the leader has changed, so this session's latest \
                       commits with synchronous_commit = off may be lost; this statement was not run";
        Err(Error::new(ErrorKind::OutcomeUnknown, message))
    }

    /// Each copy of a database counts its own lost tips.
    pub fn switch_database(&mut self, database: &Database) {
        if let Some(last) = &mut self.async_commit {
            last.losses = database.losses();
        }
    }
}

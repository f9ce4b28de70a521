//! How commits enter a database on a single node or a leader: the writer begins on the tip, and ends by adding
//! to a commit group. The invariants are those of the [crate].

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};

use super::{CommitView, Database, Inner};
use crate::base_file::map_with_room;
use crate::commit_group::{CommitGroup, Operation};
use crate::entry::term_of;
use crate::volume::{admit_commit, admit_file};
use crate::{
    CommitNumber, Error, Mapping, OneShot, Ownership, Receipt, RequestId, Result, SealedFile,
    State, Term, WriteSet,
};

/// The interface for whoever has a database's write lock. Sessions reach it through [`crate::Reader`].
pub(crate) struct Writer<'a> {
    pub(super) database: &'a Arc<Database>,
}

impl Writer<'_> {
    /// Registers the caller as the one writer and returns the database's pages as of the tip. If `ownership` is
    /// given, this copy of the database must be in that state. Clients ask for `Owned`, which refuses them a copy
    /// that is moving in or has moved away.
    pub fn begin_write(&self, ownership: Option<Ownership>) -> Result<Arc<CommitView>> {
        // A commit takes the hashes of the pages that it replaces out of the checksum, so they must be known.
        self.begin_write_if(ownership, |tip| tip.file.check_hashes())
    }

    pub(super) fn begin_write_if(
        &self,
        ownership: Option<Ownership>,
        check: impl FnOnce(&CommitView) -> Result<()>,
    ) -> Result<Arc<CommitView>> {
        let tip = &mut self.database.inner.lock().tip;
        // The task that moves a database into this shard writes to the new copy without the write lock. A client
        // that has the lock must be refused here, before it could be registered as a second writer.
        if ownership.is_some_and(|wanted| wanted != tip.view.ownership) {
            return Err(Error::Moved);
        }
        let term = self.database.shared.replication.check_is_leader()?;
        tip.view.check(None, self.database.name())?;
        check(&tip.view)?;
        tip.begin_write(term);
        Ok(tip.view.clone())
    }

    pub fn writer_term(&self) -> Option<Term> {
        self.database.inner.lock().tip.writer_term()
    }

    /// If the commits that the writer builds on have been discarded, gives the reason. Otherwise it takes no lock.
    pub fn loss(&self) -> Option<Error> {
        if !self.database.is_tip_lost.load(SeqCst) {
            return None;
        }
        self.database.inner.lock().tip.loss().cloned()
    }

    pub fn poll_loss(&self, context: &Context<'_>) -> Poll<Error> {
        self.database.inner.lock().tip.poll_loss(context)
    }

    /// In a cluster, returns a receipt that succeeds once this node is proved to lead in the writer's term.
    pub fn confirm_leadership(&self) -> Option<Receipt> {
        let replication = &self.database.shared.replication;
        if !replication.is_enabled() {
            return None;
        }
        Some(replication.confirmation(self.writer_term()?))
    }

    /// Ends the write without a commit.
    pub fn release(&self) {
        let _ = self.end_write(&mut self.database.inner.lock());
    }

    /// Fails if the database has been dropped, or if the commits that the writer built on were discarded meanwhile
    /// because the log failed or the leader changed (invariant 2 of the crate).
    fn end_write(&self, inner: &mut Inner) -> Result<()> {
        if let Some(error) = inner.tip.end_write() {
            self.database.is_tip_lost.store(false, SeqCst);
            self.database.undo_tip(inner);
            return Err(error);
        }
        inner.tip.view.check(None, self.database.name())
    }

    /// Ends the write by adding `write_set` to the open commit group, or to a new one.
    pub fn commit(&self, write_set: WriteSet, request: Option<RequestId>) -> Result<Receipt> {
        let database = self.database;
        // This sets aside disk space for the commit's log entry and checkpoint, or fails if there is none.
        let admission = admit_commit(database, &write_set).inspect_err(|_| self.release())?;
        let inner = &mut *database.inner.lock();
        // The node that forwarded the request takes a later term in the log as proof that it did not commit.
        let is_for_another_term =
            request.is_some_and(|id| Some(term_of(id)) != inner.tip.writer_term());
        self.end_write(inner)?;
        if is_for_another_term {
            return Err(Error::NotLeader);
        }
        let tip = &inner.tip.view;
        let mut resized = None;
        if !inner.tip.groups.back().is_some_and(CommitGroup::is_open) {
            let view = database.view_after(tip, &write_set, tip.commit + 1)?;
            self.add_group(inner, view, Operation::pages(&inner.tip.view))?;
        } else if (write_set.page_size(), write_set.page_count()) != (tip.page_size, tip.page_count)
        {
            resized = Some(database.view_after(tip, &write_set, tip.commit)?);
        }
        let group = inner.tip.join_newest_group(resized);
        group.add(write_set, request);
        database.shared.log.metrics().count_commit();
        admission.hold_until(&group.receipt);
        Ok(group.receipt.clone())
    }

    /// Ends the write with a commit that changes only the ownership, and has a number of at least `commit`.
    pub fn pass_ownership(&self, ownership: Ownership, commit: CommitNumber) -> Result<Receipt> {
        let inner = &mut *self.database.inner.lock();
        self.end_write(inner)?;
        let tip = &inner.tip.view;
        assert_ne!(
            tip.ownership,
            Ownership::Departed,
            "invariant 10: a departure is final"
        );
        let view = CommitView {
            commit: commit.max(tip.commit + 1),
            ownership,
            ..CommitView::clone(tip)
        };
        self.add_group(inner, view, Operation::pages(&inner.tip.view))
    }

    /// Ends the write with a commit that replaces every page with those of `sealed`.
    pub fn install(&self, sealed: SealedFile) -> Result<Receipt> {
        let database = self.database;
        let old_size = database.state().file_size();
        let admission = admit_file(&database.shared, sealed.state.file_size(), old_size);
        let admission = admission.inspect_err(|_| self.release())?;
        let inner = &mut *database.inner.lock();
        self.end_write(inner)?;
        let state = State {
            commit: inner.tip.view.commit + 1,
            placement_epoch: database.placement_epoch,
            ownership: inner.tip.view.ownership,
            ..sealed.state
        };
        let mapping = Some(map_with_room(sealed.file(), state.file_size())?);
        let file = sealed.base_file(database.id, database.name());
        sealed.keep();
        let view = CommitView::of_file(&file, &state, &database.pins);
        let receipt = self.add_group(
            inner,
            CommitView { mapping, ..view },
            Operation::Install(state),
        )?;
        admission.hold_until(&receipt);
        Ok(receipt)
    }

    /// Queues the creation of a new database. Nobody else can reach it yet, so no write has to begin.
    pub fn create_database(&self, mapping: Option<Arc<Mapping>>) -> Result<Receipt> {
        let inner = &mut *self.database.inner.lock();
        let view = CommitView {
            mapping,
            ..CommitView::clone(&inner.tip.view)
        };
        self.add_group(inner, view, Operation::Create(inner.progress.checkpointed))
    }

    /// Queues the drop without beginning a write. A writer that has begun one fails when it commits.
    pub fn drop_database(&self, term: Option<Term>) -> Result<Receipt> {
        let inner = &mut *self.database.inner.lock();
        self.database.shared.replication.check_term(term)?;
        if let Some(error) = inner.tip.loss() {
            return Err(error.clone());
        }
        inner.tip.view.check(None, self.database.name())?;
        let view = inner.tip.view.after_drop(&self.database.pins);
        self.add_group(inner, view, Operation::Drop)
    }

    fn add_group(
        &self,
        inner: &mut Inner,
        view: CommitView,
        operation: Operation,
    ) -> Result<Receipt> {
        assert!(
            inner.tip.loss().is_none(),
            "invariant 2: nothing is built on a lost tip"
        );
        let queue = &self.database.shared.commit_queue;
        if !inner.is_queued {
            queue.enqueue(self.database.clone())?;
            inner.is_queued = true;
        }
        let receipt = Receipt(OneShot::new(queue.clone().into()));
        let group = inner.tip.advance(view, operation, receipt.clone());
        inner.tip.groups.push_back(group);
        Ok(receipt)
    }
}

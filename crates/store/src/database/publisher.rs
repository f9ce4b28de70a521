//! How commits leave a database's tip: they are taken for the log, and then published to readers or discarded.
//! The invariants are those of the [crate].

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::SeqCst;

use super::{CommitView, Database, PublishedCommit};
use crate::commit_group::{CommitGroup, Operation};
use crate::{CommitNumber, Error, LogIndex, OneShot, Ownership, Receipt, Result, State, WriteSet};

/// The interface for whoever writes or applies the log: the committer, the applier and recovery.
pub(crate) struct Publisher<'a> {
    pub(super) database: &'a Database,
}

impl Publisher<'_> {
    /// Closes the oldest group to further commits, and returns it with the durable state. Also says whether the
    /// database has more groups, and so stays queued.
    pub fn take_group(&self) -> (Option<(CommitGroup, State)>, bool) {
        let mut inner = self.database.inner.lock();
        let group = inner.tip.groups.pop_front();
        inner.is_queued = !inner.tip.groups.is_empty();
        let durable = inner.progress.durable;
        (group.map(|group| (group, durable)), inner.is_queued)
    }

    /// Makes `view`, which another node wrote, the tip of an idle database. The caller publishes the group next.
    pub fn adopt(&self, view: CommitView, operation: Operation) -> CommitGroup {
        let tip = &mut self.database.inner.lock().tip;
        assert!(
            tip.writer_term().is_none(),
            "invariant 9: only a leader has writers"
        );
        tip.advance(view, operation, Receipt(OneShot::already_requested()))
    }

    /// Shows readers a group that `entries` have made durable (invariant 1).
    pub fn publish(&self, group: &CommitGroup, state: State, entries: RangeInclusive<LogIndex>) {
        assert!(
            group.receipt.outcome().is_none(),
            "invariant 1: a receipt succeeds after its commit is published"
        );
        let mut inner = self.database.inner.lock();
        let progress = &mut inner.progress;
        assert_eq!(
            group.parent.commit, progress.durable.commit,
            "invariant 2: commits are published in order"
        );
        progress.durable = state;
        progress.durable_index = *entries.end();
        match group.operation {
            Operation::Pages { .. } => {
                _ = progress.uncheckpointed_from.get_or_insert(*entries.start())
            }
            Operation::Create(_) | Operation::Install(_) => {
                progress.file = group.view.file.clone();
                progress.checkpointed = state;
                progress.uncheckpointed_from = None;
            }
            Operation::Drop => {}
        }
        self.database.durable_view.store(group.view.clone());
        inner.tip.receipt.take_if(|tip| tip.is_same(&group.receipt));
        drop(inner);

        let keeps_ownership = group.view.ownership == group.parent.ownership;
        self.notify_listeners(state.commit, group.pages().filter(|_| keeps_ownership));
    }

    /// Frees the versions that a published group has superseded.
    pub fn prune(&self, group: &CommitGroup) {
        let CommitView { table, commit, .. } = &*group.view;
        let kept = table.prune(group.pages().unwrap_or_default(), *commit);
        // Versions that a reader keeps are tried once more after the next commit, by when most readers have finished.
        // A checkpoint frees the rest.
        let kept_before = std::mem::replace(&mut self.database.inner.lock().unpruned, kept);
        if !kept_before.is_empty() {
            table.prune(&kept_before, *commit);
        }
    }

    /// Gives up every commit that is not durable (invariant 2). Returns the groups that had not been taken yet.
    pub fn discard_tip(&self, error: &Error) -> VecDeque<CommitGroup> {
        let mut inner = self.database.inner.lock();
        // The flag is set before the writer is woken, so that the writer cannot miss it.
        let has_writer = inner.tip.writer_term().is_some();
        self.database.is_tip_lost.store(has_writer, SeqCst);
        if !inner.tip.lose(error) && inner.tip.receipt.is_some() {
            self.database.undo_tip(&mut inner);
        }
        std::mem::take(&mut inner.tip.groups)
    }

    /// Publishes the pages that were replayed from the entry `first` on, to a database that has no readers yet.
    pub fn restore(&self, write_set: WriteSet, state: State, first: LogIndex) -> Result<()> {
        let database = self.database;
        let inner = &mut *database.inner.lock();
        let mut view = database.view_after(&inner.tip.view, &write_set, state.commit)?;
        view.ownership = state.ownership;
        view.table
            .link(state.commit, write_set.into_pages(), &mut Vec::new());
        self.database.set_both_views(inner, view);
        inner.progress.durable = state;
        inner.progress.uncheckpointed_from = Some(first);
        Ok(())
    }

    /// Makes the database look as if it had moved away, for a shard that this node no longer hosts.
    pub fn mark_discarded(&self) {
        let database = self.database;
        let mut inner = database.inner.lock();
        let mut view = database.durable_view().after_drop(&database.pins);
        view.ownership = Ownership::Departed;
        view.file.retire();
        let commit = view.commit;
        database.set_both_views(&mut inner, view);
        drop(inner);
        database.shared.repairs.remove(database.id);
        self.notify_listeners(commit, None);
    }

    fn notify_listeners(&self, commit: CommitNumber, pages: Option<&[u32]>) {
        let published = PublishedCommit { commit, pages };
        let mut listeners = self.database.listeners.lock();
        listeners.retain(|listener| listener(&published));
    }
}

//! The committer's side: publishing groups, or losing them.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use super::{Applied, Database, Head, Inner};
use crate::group::{Group, Work};
use crate::{Error, LogIndex, Receipt, Result, State, WriteSet};

impl Database {
    /// Closes the oldest group to further commits. Also says whether the database stays queued, because it
    /// has more.
    pub(crate) fn take_group(&self) -> (Option<(Group, State)>, bool) {
        let mut inner = self.inner.lock();
        let group = inner.groups.pop_front();
        inner.is_queued = !inner.groups.is_empty();
        let parent = inner.progress.durable;
        (group.map(|group| (group, parent)), inner.is_queued)
    }

    /// Shows readers a group that the log entries `first..=last` have made durable (invariant 1).
    pub(crate) fn publish(&self, group: &Group, state: State, first: LogIndex, last: LogIndex) {
        let mut inner = self.inner.lock();
        let progress = &mut inner.progress;
        (progress.durable, progress.durable_index) = (state, last);
        match group.work {
            Work::Pages { .. } => drop(progress.unsaved_from.get_or_insert(first)),
            Work::Create(_) | Work::Install(_) => {
                progress.file = group.head.file.clone();
                (progress.saved, progress.unsaved_from) = (state, None);
            }
            Work::Drop => {}
        }
        self.durable_head.store(group.head.clone());
        let is_the_tip = |receipt: &mut Receipt| receipt.is_same(&group.receipt);
        inner.tip_receipt.take_if(is_the_tip);
        drop(inner);

        let keeps_ownership = group.head.ownership == group.parent.ownership;
        self.tell_listeners(&Applied {
            commit: state.commit,
            pages: group.pages().filter(|_| keeps_ownership),
        });
    }

    /// Frees the versions that a published group has superseded.
    pub(crate) fn prune(&self, group: &Group) {
        let Head { table, commit, .. } = &*group.head;
        let kept = table.prune(group.pages().unwrap_or_default(), *commit);
        // Those get a second chance, which most readers are short enough for. A checkpoint takes the rest.
        let kept_before = std::mem::replace(&mut self.inner.lock().unpruned, kept);
        if !kept_before.is_empty() {
            table.prune(&kept_before, *commit);
        }
    }

    /// Gives up every commit that is not durable (invariant 2). Returns the groups not yet taken.
    pub(crate) fn lose_tip(&self, error: &Error) -> VecDeque<Group> {
        let mut inner = self.inner.lock();
        if inner.claim.is_some() {
            // The writer goes on seeing consistent pages until it notices.
            inner.loss = Some(error.clone());
            self.is_claim_lost.store(true, SeqCst);
            inner.wake_on_loss.take().into_iter().for_each(Waker::wake);
        } else if inner.tip_receipt.is_some() {
            self.undo_tip(&mut inner);
        }
        std::mem::take(&mut inner.groups)
    }

    pub(super) fn undo_tip(&self, inner: &mut Inner) {
        // Not before: a writer that still had the lost tip would cache it under the new count.
        self.losses.fetch_add(1, SeqCst);
        inner.tip = self.durable_head.load_full();
        inner.tip_receipt = None;
        inner.tip.table.discard_after(inner.tip.commit);
    }

    /// Makes durable what recovery has replayed from the log entries `first` on.
    pub(crate) fn restore(&self, write_set: WriteSet, state: State, first: LogIndex) -> Result<()> {
        let inner = &mut *self.inner.lock();
        let head = Head {
            commit: state.commit,
            ownership: state.ownership,
            ..self.head_after(&inner.tip, &write_set, false)?
        };
        let table = &head.table;
        table.link(state.commit, write_set.into_pages(), &mut Vec::new());
        self.set_both_heads(inner, head);
        (inner.progress.durable, inner.progress.unsaved_from) = (state, Some(first));
        Ok(())
    }
}

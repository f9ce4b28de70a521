//! The writer's side: claiming the tip, and adding groups to it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};

use super::{Database, Head, Inner};
use crate::base_file::{fits, map_with_room};
use crate::entry::term_of;
use crate::group::{Group, Work};
use crate::{
    CommitNumber, Error, Mapping, Ownership, Receipt, RequestId, Result, SealedFile, State, Term,
    WriteSet,
};

impl Database {
    pub(crate) fn claim_tip(&self, ownership: Option<Ownership>) -> Result<Arc<Head>> {
        // A commit takes the hashes of the pages that it replaces out of the checksum.
        self.claim_tip_if(ownership, |tip| self.check_hashes(&tip.file))
    }

    /// Puts `file` in place of every page in one commit, however damaged they are. The caller has the turn to write.
    pub fn replace(self: &Arc<Self>, file: SealedFile) -> Result<Receipt> {
        // The committer needs the file to stay mapped until it has the group.
        let _reader = self.reader()?;
        self.claim_tip_if(Some(Ownership::Owned), |_| Ok(()))?;
        self.install(file)
    }

    fn claim_tip_if(
        &self,
        ownership: Option<Ownership>,
        check: impl FnOnce(&Head) -> Result<()>,
    ) -> Result<Arc<Head>> {
        let mut inner = self.inner.lock();
        // First, since whoever fills an arriving copy takes no turns with clients.
        if ownership.is_some_and(|wanted| wanted != inner.tip.ownership) {
            return Err(Error::Moved);
        }
        assert!(inner.claim.is_none(), "a database has one writer at a time");
        let term = self.shared.replication.check_is_leader()?;
        self.check_writable(&inner)?;
        check(&inner.tip)?;
        inner.claim = Some(term);
        Ok(inner.tip.clone())
    }

    pub(crate) fn tip(&self) -> Arc<Head> {
        self.inner.lock().tip.clone()
    }

    pub(crate) fn claim_term(&self) -> Option<Term> {
        self.inner.lock().claim
    }

    pub(crate) fn claim_loss(&self) -> Option<Error> {
        let is_lost = self.is_claim_lost.load(SeqCst);
        is_lost.then(|| self.inner.lock().loss.clone())?
    }

    pub(crate) fn poll_claim_loss(&self, context: &Context<'_>) -> Poll<Error> {
        let mut inner = self.inner.lock();
        inner.wake_on_loss = Some(context.waker().clone());
        inner.loss.clone().map_or(Poll::Pending, Poll::Ready)
    }

    pub(crate) fn confirm_claim(&self) -> Option<Receipt> {
        let replication = &self.shared.replication;
        let term = replication.is_on().then(|| self.inner.lock().claim)??;
        Some(replication.confirmation(term))
    }

    pub(crate) fn release_tip(&self) {
        let _ = self.end_claim(&mut self.inner.lock());
    }

    /// Fails if the tip that was claimed has been lost meanwhile (invariant 2).
    fn end_claim(&self, inner: &mut Inner) -> Result<()> {
        (inner.claim, inner.wake_on_loss) = (None, None);
        match inner.loss.take() {
            Some(error) => {
                self.is_claim_lost.store(false, SeqCst);
                self.undo_tip(inner);
                Err(error)
            }
            None => self.check_writable(inner),
        }
    }

    fn check_writable(&self, inner: &Inner) -> Result<()> {
        match &inner.loss {
            Some(error) => Err(error.clone()),
            None if inner.tip.is_dropped => Err(Error::Dropped(self.name.clone())),
            None => Ok(()),
        }
    }

    pub(crate) fn commit(
        self: &Arc<Self>,
        write_set: WriteSet,
        request: Option<RequestId>,
    ) -> Result<Receipt> {
        let admission = self.admit(&write_set).inspect_err(|_| self.release_tip())?;
        let inner = &mut *self.inner.lock();
        let is_for_another_term = request.is_some_and(|id| Some(term_of(id)) != inner.claim);
        self.end_claim(inner)?;
        if is_for_another_term {
            return Err(Error::NotLeader);
        }
        let joins_group = inner.groups.back().is_some_and(Group::is_open);
        let shape = (write_set.page_size(), write_set.page_count());
        if !joins_group || shape != (inner.tip.page_size, inner.tip.page_count) {
            let head = self.head_after(&inner.tip, &write_set, joins_group)?;
            match inner.groups.back_mut().filter(|_| joins_group) {
                Some(group) => {
                    inner.tip = Arc::new(head);
                    group.head = inner.tip.clone();
                }
                None => drop(self.add_group(inner, head, Work::pages(&inner.tip))?),
            }
        }
        let group = inner.groups.back_mut().expect("it was joined or added");
        group.add(write_set, request);
        self.shared.log.meters.count_commit();
        admission.hold_until(&group.receipt);
        Ok(group.receipt.clone())
    }

    /// Ends the claim with a commit that changes no page, and has a number of at least `commit`.
    pub(crate) fn pass_ownership(
        self: &Arc<Self>,
        ownership: Ownership,
        commit: CommitNumber,
    ) -> Result<Receipt> {
        let inner = &mut *self.inner.lock();
        self.end_claim(inner)?;
        let head = Head {
            commit: commit.max(inner.tip.commit + 1),
            ownership,
            ..Head::clone(&inner.tip)
        };
        self.add_group(inner, head, Work::pages(&inner.tip))
    }

    pub(crate) fn head_after(
        &self,
        tip: &Head,
        write_set: &WriteSet,
        joins_group: bool,
    ) -> Result<Head> {
        let mut head = Head {
            commit: tip.commit + u64::from(!joins_group),
            page_size: write_set.page_size(),
            page_count: write_set.page_count(),
            ..tip.clone()
        };
        let size = u64::from(head.page_size) * u64::from(head.page_count);
        if !head.mapping.as_ref().is_some_and(|now| fits(now, size)) {
            let file = head.file.open(&self.shared, &self.name)?;
            head.mapping = Some(map_with_room(&file, size)?);
        }
        Ok(head)
    }

    pub(crate) fn install(self: &Arc<Self>, sealed: SealedFile) -> Result<Receipt> {
        let admission =
            (self.shared).admit_file(sealed.state.file_size(), self.state().file_size());
        let admission = admission.inspect_err(|_| self.release_tip())?;
        let inner = &mut *self.inner.lock();
        self.end_claim(inner)?;
        let state = State {
            commit: inner.tip.commit + 1,
            placement_epoch: self.placement_epoch,
            ownership: inner.tip.ownership,
            ..sealed.state
        };
        let mapping = Some(map_with_room(sealed.file(), state.file_size())?);
        let file = sealed.into_base_file();
        let head = Head::of_file(&file, &state, &self.pins);
        self.add_group(inner, Head { mapping, ..head }, Work::Install(state))
            .inspect(|receipt| admission.hold_until(receipt))
    }

    pub(crate) fn announce_creation(
        self: &Arc<Self>,
        mapping: Option<Arc<Mapping>>,
    ) -> Result<Receipt> {
        let inner = &mut *self.inner.lock();
        let (head, state) = (Head::clone(&inner.tip), inner.progress.saved);
        self.add_group(inner, Head { mapping, ..head }, Work::Create(state))
    }

    pub(crate) fn announce_drop(self: &Arc<Self>, term: Option<Term>) -> Result<Receipt> {
        let inner = &mut *self.inner.lock();
        self.shared.replication.check_term(term)?;
        self.check_writable(inner)?;
        let head = self.head_after_drop(&inner.tip);
        self.add_group(inner, head, Work::Drop)
    }

    pub(crate) fn head_after_drop(&self, tip: &Head) -> Head {
        Head {
            commit: tip.commit + 1,
            is_dropped: true,
            ownership: tip.ownership,
            ..Head::of_file(&tip.file, &State::default(), &self.pins)
        }
    }

    fn add_group(self: &Arc<Self>, inner: &mut Inner, head: Head, work: Work) -> Result<Receipt> {
        if !inner.is_queued {
            self.shared.inbox.enqueue(self.clone())?;
            inner.is_queued = true;
        }
        let parent = std::mem::replace(&mut inner.tip, Arc::new(head));
        let receipt = Receipt::new(self.shared.inbox.clone().into());
        inner.tip_receipt = Some(receipt.clone());
        inner.groups.push_back(Group {
            parent,
            head: inner.tip.clone(),
            work,
            receipt: receipt.clone(),
        });
        Ok(receipt)
    }
}

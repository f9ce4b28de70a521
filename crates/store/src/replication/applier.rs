//! Applies committed entries in order.
//!
//! The leader's own commits are in memory already, and only need publishing. A follower builds them from the log, by
//! the rules of [`crate::assembler`], since a Raft snapshot may have brought a database further than the entries that
//! follow it. Any other change that does not fit shows that this replica differs (invariant 9 of the crate).

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::follower::{PartialCommit, ReplicatedCommit};
use super::leadership::{InDoubt, Proposer};
use crate::assembler::{Assembler, Step, Target, read_changes};
use crate::database_list::DatabaseList;
use crate::entry::{Action, Change, Payload};
use crate::log::{Entry, EntryKind};
use crate::replay::ReplayResult;
use crate::shard::Shared;
use crate::{Error, LogIndex, MembershipEntry, Receipt, Result, Term};

/// One call applies about this many bytes of entries, so that a long backlog lets checkpoints start.
const BYTES_PER_CALL: usize = 4 << 20;

pub(super) struct Applier {
    shared: Arc<Shared>,
    database_list: Arc<DatabaseList>,
    /// The term of the last entry that was applied.
    term: Term,
    /// Collects the fragments of commits that span several entries.
    assembler: Assembler<PartialCommit>,
    /// This is set while the node leads the shard.
    leadership: Option<Proposer>,
    last_led_term: Term,
    /// What this node proposed before it stepped down, until the log shows whether that has committed.
    in_doubt: Vec<InDoubt>,
}

/// One database's part of an entry, with all the work done that could fail.
enum Prepared {
    /// The change is skipped, or is this leader's own.
    Nothing,
    Fragment(PartialCommit),
    Commit(Box<ReplicatedCommit>),
}

impl Applier {
    pub fn recover(
        shared: Arc<Shared>,
        database_list: Arc<DatabaseList>,
        replayed: Range<LogIndex>,
    ) -> Result<Self> {
        let log = shared.log.clone();
        let term = log.term(replayed.end - 1).unwrap_or_default();
        // Only a commit of the last term can still be finished, and none of a single node's can.
        let mut assembler = Assembler::new();
        for index in replayed.start.up_to(replayed.end) {
            if term > Term::MIN && log.term(index) == Some(term) {
                read_changes(&log, index, |change| {
                    assembler.advance(index, change, None);
                    Ok(())
                })?;
            }
        }
        let mut applier = Self {
            shared,
            database_list,
            term,
            assembler,
            leadership: None,
            last_led_term: Term::MIN,
            in_doubt: Vec::new(),
        };
        applier.set_applied(replayed.end - 1);
        while applier.shared.next_to_apply.get() <= log.committed() {
            match applier.apply(log.committed()) {
                // Raft will ask for these entries to be applied again.
                Err(error) if error.is_disk_full() => break,
                applied => applied?,
            };
        }
        Ok(applier)
    }

    pub fn apply(&mut self, committed: LogIndex) -> Result<bool> {
        self.shared.replication.check_running()?;
        let mut bytes = 0;
        for index in self.shared.next_to_apply.get().up_to(committed + 1) {
            // The log has only synced entries, so nothing is published before it is durable here (invariant 1).
            let entry = self.shared.log.read(index)?;
            let applied = self.apply_entry(&entry);
            let damaged = |problem: &str| self.shared.log.damaged(index, problem);
            if !applied.map_err(|error| error.into_error(damaged))? {
                return Ok(false);
            }
            bytes += entry.payload.len();
            if bytes >= BYTES_PER_CALL {
                break;
            }
        }
        Ok(true)
    }

    /// Does all that can fail first, so that an entry takes effect wholly or not at all.
    fn apply_entry(&mut self, entry: &Entry) -> ReplayResult<bool> {
        if entry.term != self.term {
            self.enter_term(entry.term);
        }
        let payload = Payload::of(entry)?;
        let has_writer = |change: &Change<'_>| {
            let database = self.database_list.by_id(change.database);
            database.is_some_and(|database| !database.is_idle())
        };
        if self.leadership.is_none() && payload.changes.iter().any(has_writer) {
            return Ok(false);
        }
        let prepared = payload.changes.iter().map(|change| self.prepare(change));
        let prepared = prepared.collect::<ReplayResult<Vec<_>>>()?;

        let shared = self.shared.clone();
        let mut applying = shared.applying.lock();
        let mut receipts = Vec::new();
        for (change, prepared) in payload.changes.iter().zip(prepared) {
            receipts.extend(self.publish(entry, change, prepared));
        }
        if let (EntryKind::Changes, Some(leadership)) = (entry.kind, &mut self.leadership) {
            leadership.count_applied_entry();
        }
        // A Raft snapshot may have brought a newer membership than the entries that follow it.
        let known = applying.membership.as_ref().map(|known| known.index);
        if entry.kind == EntryKind::Membership && known < Some(entry.index) {
            applying.membership = Some(MembershipEntry {
                index: entry.index,
                payload: Bytes::copy_from_slice(&entry.payload),
            });
        }
        self.set_applied(entry.index);
        drop(applying);
        shared
            .replication
            .notify_applied(entry.index, entry.term, &payload.requests);
        for receipt in receipts {
            receipt.resolve(Ok(()));
        }
        Ok(true)
    }

    /// An entry of a new term proves that an earlier leader's unfinished commits will never be finished.
    fn enter_term(&mut self, term: Term) {
        self.stop_leading();
        self.term = term;
        self.assembler = Assembler::new();
        for commit in self.in_doubt.extract_if(.., |commit| commit.term < term) {
            commit.receipt.resolve(Err(Error::NotLeader));
        }
    }

    fn set_applied(&self, index: LogIndex) {
        self.shared.next_to_apply.set(index + 1);
        let unpublished_from = self.assembler.first_unfinished().unwrap_or(index + 1);
        self.shared.unpublished_from.set(unpublished_from);
    }

    fn prepare(&mut self, change: &Change<'_>) -> ReplayResult<Prepared> {
        if self.leadership.is_some() {
            return Ok(Prepared::Nothing);
        }
        let database = self.database_list.by_id(change.database);
        let target = match (&database, &change.action) {
            (Some(database), _) => Target::At(database.commit_number()),
            // A Raft snapshot has brought a later database of the same name.
            (None, Action::Create { name, .. }) if self.database_list.get(name).is_some() => {
                Target::Unknown
            }
            (None, _) => Target::Absent,
        };
        let step = self.assembler.decide(change, target, true)?;
        if step == Step::Skip {
            return Ok(Prepared::Nothing);
        }
        let shared = &self.shared;
        let mut partial = PartialCommit::Nothing;
        match self.assembler.take_gathered(change) {
            Some(gathered) => partial = gathered,
            // Most commits have no earlier fragments. If this one does, a failure or a restart has dropped them from memory.
            None => self.assembler.reread(&shared.log, change, |_, action| {
                partial.add(shared, database.as_ref(), action)
            })?,
        }
        partial.add(shared, database.as_ref(), &change.action)?;
        if step == Step::Hold {
            return Ok(Prepared::Fragment(partial));
        }
        let commit = partial.finish(shared, database, change)?;
        Ok(Prepared::Commit(Box::new(commit)))
    }

    /// Makes a change take effect, and returns the receipt that it fulfils.
    fn publish(
        &mut self,
        entry: &Entry,
        change: &Change<'_>,
        prepared: Prepared,
    ) -> Option<Receipt> {
        let (gathered, commit) = match prepared {
            Prepared::Nothing => (None, None),
            Prepared::Fragment(partial) => (Some(partial), None),
            Prepared::Commit(commit) => (None, Some(commit)),
        };
        let entries = self.assembler.advance(entry.index, change, gathered)?..=entry.index;
        if let Some(leadership) = &mut self.leadership {
            let own = leadership.take_committed(change.database);
            self.database_list
                .publish(&own.database, &own.group, own.state, entries);
            return Some(own.group.receipt);
        }
        let number = commit?.publish(&self.database_list, entries);
        let key = (entry.term, change.database, number);
        let is_same = |own: &InDoubt| (own.term, own.database, own.commit) == key;
        let position = self.in_doubt.iter().position(is_same)?;
        Some(self.in_doubt.swap_remove(position).receipt)
    }

    /// Continues after a Raft snapshot that ends with this entry.
    pub fn skip_to(&mut self, index: LogIndex, term: Term) {
        self.assembler = Assembler::new();
        self.term = term;
        self.set_applied(index);
    }

    /// Drops the pins that unfinished commits have on their databases, which are about to be replaced.
    pub fn release_databases(&mut self) {
        self.assembler.drop_gathered();
    }

    pub fn begin_leading(&mut self, term: Term) -> bool {
        let may_begin = self.term == term && self.last_led_term < term;
        if may_begin {
            assert!(
                self.leadership.is_none(),
                "invariant 9: a leadership ends with its term"
            );
            self.leadership = Some(Proposer::default());
            self.last_led_term = term;
            self.pause_leading(false);
        }
        may_begin
    }

    pub fn pause_leading(&mut self, is_paused: bool) {
        let replication = &self.shared.replication;
        let is_writable =
            self.leadership.is_some() && !is_paused && replication.check_running().is_ok();
        replication.set_writable_term(is_writable.then_some(self.last_led_term));
    }

    pub fn leadership(&mut self) -> Option<&mut Proposer> {
        self.leadership.as_mut()
    }

    pub fn stop_leading(&mut self) {
        if let Some(leadership) = self.leadership.take() {
            self.shared.replication.set_writable_term(None);
            let in_doubt = leadership.end(self.last_led_term, &self.shared, &self.database_list);
            self.in_doubt.extend(in_doubt);
        }
    }

    pub fn fail_in_doubt(&mut self, cause: Error) {
        let unknown = Error::OutcomeUnknown(Arc::new(cause));
        for commit in self.in_doubt.drain(..) {
            commit.receipt.resolve(Err(unknown.clone()));
        }
    }
}

//! The log as Raft sees it: the shard's log, with the entries that are not synced yet laid over it.
//!
//! A follower that lags may need entries that are only on disk. Raft is told that they are unavailable for now, the
//! log thread reads them, and the replica then has Raft try again. So a slow disk delays no heartbeat.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use dolerite_store::log::{Entry, Hold};
use dolerite_store::{LogIndex, Shard, Term};
use raft::eraftpb::{self, ConfState, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use super::message::to_raft;
use crate::{Membership, Role};

pub(super) struct Storage {
    shard: Arc<Shard>,
    initial: RaftState,
    /// The first entry that Raft can read. Only the replica moves it, so the log never shrinks under Raft.
    first: LogIndex,
    /// Keeps the shard from purging the entries from `first` on.
    hold: Hold,
    term_before_first: Term,
    last: LogIndex,
    /// The entries that are not durable yet, each with the number of the write that has it.
    unsynced: VecDeque<(u64, Entry)>,
    unsynced_size: usize,
    /// Raft asks for entries through a shared reference.
    disk_reads: RefCell<DiskReads>,
}

#[derive(Default)]
struct DiskReads {
    /// The reads that the log thread has yet to be asked for.
    wanted: Vec<Range<LogIndex>>,
    /// The first index of each read that is wanted or under way, so that none is asked for twice.
    pending: BTreeSet<LogIndex>,
    /// What one read has found from this index on, while Raft sends it. Nothing means that the read has failed.
    found: Option<(LogIndex, Vec<Entry>)>,
}

pub(super) fn conf_state(membership: &Membership) -> ConfState {
    let voters = membership.voters().map(|voter| u64::from(voter.id));
    let learners = membership
        .members
        .iter()
        .filter(|one| one.role != Role::Voter);
    ConfState::from((voters, learners.map(|learner| u64::from(learner.id))))
}

impl Storage {
    pub fn new(shard: Arc<Shard>, membership: Option<&Membership>) -> Self {
        let log = shard.log();
        let hold = log.hold(LogIndex::MIN);
        let after_founding = membership.map_or(LogIndex::MIN, |known| known.founded_at + 1);
        let first = log.indexes().start.max(after_founding);
        let hard_state = HardState {
            term: log.vote().term.into(),
            vote: log.vote().candidate,
            commit: log.committed().max(shard.applied_index()).into(),
            ..HardState::default()
        };
        Self {
            initial: RaftState::new(hard_state, membership.map(conf_state).unwrap_or_default()),
            first,
            hold,
            term_before_first: log.term(first - 1).expect("the log is held"),
            last: log.indexes().end - 1,
            unsynced: VecDeque::new(),
            unsynced_size: 0,
            disk_reads: RefCell::default(),
            shard,
        }
    }

    /// A storage with the shard's vote, but as if the log had never had an entry. Only a Raft snapshot may follow.
    pub fn empty(shard: Arc<Shard>, membership: Option<&Membership>) -> Self {
        let mut storage = Self::new(shard, membership);
        storage.initial.hard_state.commit = 0;
        storage.restart_after(LogIndex::MIN, Term::MIN);
        storage
    }

    /// The last index up to which the shard's log has what Raft thinks it has.
    ///
    /// Raft can count further. If an entry is synced, replaced and then received again, Raft takes it for synced
    /// while the disk still has its replacement.
    pub fn last_synced(&self) -> LogIndex {
        let first_unsynced = self.unsynced.front();
        first_unsynced.map_or(self.last, |(_, entry)| entry.index - 1)
    }

    pub fn unsynced_size(&self) -> usize {
        self.unsynced_size
    }

    /// Adds the entries of the write with this number. They replace any from the first of them on.
    pub fn append(&mut self, write: u64, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        self.forget_from(first.index);
        for entry in entries {
            self.last = entry.index;
            self.unsynced_size += entry.payload.len();
            self.unsynced.push_back((write, entry.clone()));
        }
    }

    fn forget_from(&mut self, index: LogIndex) {
        while let Some((_, entry)) = self.unsynced.pop_back_if(|(_, last)| last.index >= index) {
            self.unsynced_size -= entry.payload.len();
        }
    }

    /// Leaves the entries of all writes up to this one to the shard's log, which now has them.
    pub fn mark_synced(&mut self, write: u64) {
        while let Some((_, entry)) = self.unsynced.pop_front_if(|(number, _)| *number <= write) {
            self.unsynced_size -= entry.payload.len();
        }
    }

    /// Empties the log, which goes on after a Raft snapshot that ends with this entry.
    pub fn restart_after(&mut self, index: LogIndex, term: Term) {
        self.forget_from(LogIndex::MIN);
        self.first = index + 1;
        self.last = index;
        self.term_before_first = term;
    }

    /// Lets the shard purge the entries that are applied and older than the last `retained` bytes. The entries from
    /// `needed` on are kept as well, unless sending a Raft snapshot would be cheaper than sending them.
    pub fn release(&mut self, retained: u64, needed: Option<LogIndex>) {
        let log = self.shard.log();
        // A volume that is filling up needs the space more than a follower that may fall behind.
        let mut keep = log.start_of_last(retained.min(self.shard.space().room() / 4));
        if let Some(needed) = needed.filter(|&needed| needed < keep) {
            let data = self.shard.data_size();
            keep = needed.max(log.start_of_last(2 * (retained + data)));
        }
        let keep = keep
            .max(log.indexes().start)
            .min(self.shard.state_machine().snapshot_index() + 1);
        if keep > self.first {
            self.term_before_first = log.term(keep - 1).expect("the log is held");
            self.first = keep;
        }
        self.hold.move_to(self.first);
    }

    fn unsynced(&self, index: LogIndex) -> Option<&Entry> {
        let (_, first) = self.unsynced.front()?;
        let position = u64::from(index).checked_sub(first.index.into())?;
        self.unsynced.get(position as usize).map(|(_, entry)| entry)
    }

    /// Reads the disk if the entry is old, as it may be after a restart.
    pub fn membership_at(&self, index: LogIndex) -> crate::Result<Membership> {
        Membership::decode(&self.read(index, true)?.payload)
    }

    /// The entries that Raft has wanted to send since the last call, and that are only on disk.
    pub fn take_wanted_reads(&mut self) -> Vec<Range<LogIndex>> {
        std::mem::take(&mut self.disk_reads.get_mut().wanted)
    }

    /// Lets Raft have the entries that were read from `first` on, until [`Storage::end_read`].
    pub fn offer_read(&mut self, first: LogIndex, entries: Vec<Entry>) {
        self.disk_reads.get_mut().found = Some((first, entries));
    }

    pub fn end_read(&mut self, first: LogIndex) {
        let reads = self.disk_reads.get_mut();
        reads.pending.remove(&first);
        reads.found = None;
    }

    /// Gives an entry with its payload, if that takes no disk.
    fn read_for_sending(&self, index: LogIndex) -> Result<Entry, StorageError> {
        let recent = self.unsynced(index).cloned();
        if let Some(entry) = recent.or_else(|| self.shard.log().read_from_memory(index)) {
            return Ok(entry);
        }
        match &self.disk_reads.borrow().found {
            // The log reports a damaged entry by itself. Calling it compacted gets the follower a Raft snapshot.
            Some((first, found)) if *first == index && found.is_empty() => {
                Err(StorageError::Compacted)
            }
            Some((first, found)) => u64::from(index)
                .checked_sub((*first).into())
                .and_then(|position| found.get(position as usize).cloned())
                .ok_or(StorageError::LogTemporarilyUnavailable),
            None => Err(StorageError::LogTemporarilyUnavailable),
        }
    }

    fn want_read(&self, first: LogIndex) {
        let mut reads = self.disk_reads.borrow_mut();
        if reads.pending.insert(first) {
            reads.wanted.push(first..self.last_synced() + 1);
        }
    }

    fn read(&self, index: LogIndex, with_payload: bool) -> dolerite_store::Result<Entry> {
        if let Some(entry) = self.unsynced(index) {
            return Ok(entry.clone());
        }
        let log = self.shard.log();
        if !with_payload && let Some((term, kind)) = log.term(index).zip(log.kind(index)) {
            return Ok(Entry {
                index,
                term,
                kind,
                payload: Bytes::new(),
            });
        }
        log.read_as_stored(index)
    }
}

impl raft::Storage for Storage {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        context: GetEntriesContext,
    ) -> raft::Result<Vec<eraftpb::Entry>> {
        // Raft needs payloads only to send them, since the apply worker reads the log for itself.
        let is_for_sending = context.can_async();
        let mut room = max_size.into().unwrap_or(u64::MAX);
        let mut entries = Vec::new();
        for index in (low..high).map(LogIndex::from) {
            let entry = match is_for_sending {
                true => self.read_for_sending(index),
                false => self.read(index, false).map_err(|_| StorageError::Compacted),
            };
            let entry = match entry {
                Ok(entry) => entry,
                Err(StorageError::LogTemporarilyUnavailable) if !entries.is_empty() => break,
                Err(error) => {
                    if error == StorageError::LogTemporarilyUnavailable {
                        self.want_read(index);
                    }
                    return Err(error.into());
                }
            };
            room = room.saturating_sub(entry.payload.len() as u64);
            entries.push(to_raft(entry));
            if room == 0 {
                break;
            }
        }
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        let index = LogIndex::from(index);
        let term = if index + 1 < self.first {
            return Err(StorageError::Compacted.into());
        } else if index + 1 == self.first {
            Some(self.term_before_first)
        } else if index > self.last {
            None
        } else {
            let unsynced = self.unsynced(index).map(|entry| entry.term);
            unsynced.or_else(|| self.shard.log().term(index))
        };
        Ok(term.ok_or(StorageError::Unavailable)?.into())
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.first.into())
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last.into())
    }

    /// Raft gets only a position. The files travel on a connection of their own, and are at least that recent.
    fn snapshot(&self, _request_index: u64, _to: u64) -> raft::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        snapshot.mut_metadata().index = self.shard.state_machine().snapshot_index().into();
        Ok(snapshot)
    }
}

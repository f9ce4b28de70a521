//! The log as Raft sees it: the shard's log, with the entries that are still being written laid over it.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use dolerite_store::Shard;
use dolerite_store::log::{Entry, Hold};
use raft::eraftpb::{self, ConfState, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use super::message::to_raft;
use crate::{Membership, Role};

pub(super) struct Storage {
    shard: Arc<Shard>,
    initial: RaftState,
    /// Moved only by the replica, so the log never shrinks under Raft.
    first: u64,
    hold: Hold,
    term_before_first: u64,
    last: u64,
    /// Each with the number of the job that writes it.
    unwritten: VecDeque<(u64, Entry)>,
    unwritten_size: usize,
}

pub(super) fn conf_state(membership: &Membership) -> ConfState {
    let ids = |votes: bool| {
        let members = membership.members.iter();
        members
            .filter(move |one| (one.role == Role::Voter) == votes)
            .map(|one| one.id)
    };
    ConfState::from((ids(true), ids(false)))
}

impl Storage {
    pub fn new(shard: Arc<Shard>, membership: Option<&Membership>) -> Self {
        let log = shard.log();
        let hold = log.hold(0);
        let first = (log.indexes().start).max(membership.map_or(0, |known| known.founded_at + 1));
        let hard_state = HardState {
            term: log.vote().term,
            vote: log.vote().candidate,
            commit: log.committed().max(shard.commit_index()),
            ..HardState::default()
        };
        Self {
            initial: RaftState::new(hard_state, membership.map(conf_state).unwrap_or_default()),
            first,
            hold,
            term_before_first: log.term(first - 1).expect("it is held"),
            last: log.indexes().end - 1,
            unwritten: VecDeque::new(),
            unwritten_size: 0,
            shard,
        }
    }

    /// With the vote, but as if the log had never had an entry. Only a snapshot may follow.
    pub fn empty(shard: Arc<Shard>, membership: Option<&Membership>) -> Self {
        let mut storage = Self::new(shard, membership);
        storage.initial.hard_state.commit = 0;
        storage.restart_after(0, 0);
        storage
    }

    /// Up to here the shard's log has what Raft thinks it has. Raft can count further: an entry that was
    /// written, replaced and then sent again passes for written while the log still has its replacement.
    pub fn last_written(&self) -> u64 {
        (self.unwritten.front()).map_or(self.last, |(_, entry)| entry.index - 1)
    }

    pub fn unwritten_size(&self) -> usize {
        self.unwritten_size
    }

    pub fn append(&mut self, job: u64, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        self.forget_from(first.index);
        self.last = first.index + entries.len() as u64 - 1;
        for entry in entries {
            self.unwritten_size += entry.payload.len();
            self.unwritten.push_back((job, entry.clone()));
        }
    }

    fn forget_from(&mut self, index: u64) {
        while let Some((_, entry)) = self.unwritten.pop_back_if(|(_, last)| last.index >= index) {
            self.unwritten_size -= entry.payload.len();
        }
    }

    pub fn note_written(&mut self, job: u64) {
        while let Some((_, entry)) = self.unwritten.pop_front_if(|(its_job, _)| *its_job <= job) {
            self.unwritten_size -= entry.payload.len();
        }
    }

    /// Starts again after a snapshot that ends with this entry.
    pub fn restart_after(&mut self, index: u64, term: u64) {
        self.forget_from(0);
        (self.first, self.last, self.term_before_first) = (index + 1, index, term);
    }

    /// Lets the entries before `index`, which are applied, be purged.
    pub fn release_before(&mut self, index: u64) {
        if index > self.first {
            self.term_before_first = self.shard.log().term(index - 1).expect("it is held");
            self.first = index;
        }
        self.hold.move_to(self.first);
    }

    fn unwritten(&self, index: u64) -> Option<&Entry> {
        let position = index.checked_sub(self.unwritten.front()?.1.index)?;
        (self.unwritten.get(position as usize)).map(|(_, entry)| entry)
    }

    pub fn read(&self, index: u64, with_payload: bool) -> dolerite_store::Result<Entry> {
        let log = self.shard.log();
        match (self.unwritten(index), log.term(index).zip(log.kind(index))) {
            (Some(entry), _) => Ok(entry.clone()),
            (None, Some((term, kind))) if !with_payload => Ok(Entry {
                index,
                term,
                kind,
                payload: Bytes::new(),
            }),
            _ => log.read_as_stored(index),
        }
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
        // Raft needs payloads only to send them. The applier reads its own.
        let is_for_sending = context.can_async();
        let mut room = max_size.into().unwrap_or(u64::MAX);
        let mut entries = Vec::new();
        for index in low..high {
            // The log reports its damage, and the follower gets a snapshot in place of the entry.
            let entry = (self.read(index, is_for_sending)).map_err(|_| StorageError::Compacted)?;
            room = room.saturating_sub(entry.payload.len() as u64);
            entries.push(to_raft(entry));
            if room == 0 {
                break;
            }
        }
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        let term = match self.unwritten(index) {
            _ if index + 1 < self.first => return Err(StorageError::Compacted.into()),
            _ if index + 1 == self.first => Some(self.term_before_first),
            _ if index > self.last => None,
            Some(entry) => Some(entry.term),
            None => self.shard.log().term(index),
        };
        Ok(term.ok_or(StorageError::Unavailable)?)
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.first)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last)
    }

    /// Only a position. The files go by a connection of their own, from a snapshot that is no older.
    fn snapshot(&self, _request_index: u64, _to: u64) -> raft::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        snapshot.mut_metadata().index = self.shard.snapshot_index();
        Ok(snapshot)
    }
}

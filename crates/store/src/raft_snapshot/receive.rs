//! Turns a Raft snapshot's pieces into staged files, each checked against its database's checksum.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Buf;

use super::{BYTES, DATABASE, DELTAS, END, RaftSnapshotMetadata, START};
use crate::base_file::staged_name;
use crate::codec::{FORMAT_VERSION, Malformed, checksum, take_count, take_name, take_number};
use crate::entry::{Action, Change};
use crate::manifest::DatabaseRecord;
use crate::replay::{self, ReplayError, ReplayResult};
use crate::shard::Shared;
use crate::staged::{measure, remove_staged};
use crate::{CopyId, Error, Export, FileId, Handle, MembershipEntry, Result, State};

/// Syncing this often keeps the log's syncs from queueing behind one huge one.
const SYNC_EVERY: u64 = 32 << 20;

/// The synced files of a Raft snapshot that has yet to be installed. Dropping it removes them.
pub struct ReceivedRaftSnapshot {
    pub(super) shared: Arc<Shared>,
    pub(crate) position: RaftSnapshotMetadata,
    pub(crate) databases: BTreeMap<CopyId, DatabaseRecord>,
    /// The page hashes of each file, by its id.
    pub(crate) hashes: BTreeMap<FileId, Vec<u64>>,
}

pub struct RaftSnapshotReceiver {
    received: ReceivedRaftSnapshot,
    has_started: bool,
    has_ended: bool,
    /// The file being copied, and how much of it has come.
    copying: Option<(Handle, u64)>,
}

impl RaftSnapshotReceiver {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self {
            received: ReceivedRaftSnapshot::empty(shared),
            has_started: false,
            has_ended: false,
            copying: None,
        }
    }

    /// Returns whether that was the last piece.
    pub fn add(&mut self, piece: &[u8]) -> Result<bool> {
        let decoded = self.decode(piece);
        let damaged = |problem: &str| self.damaged(&format!("a piece of it {problem}"));
        decoded.map_err(|error| error.into_error(damaged))?;
        Ok(self.has_ended)
    }

    fn damaged(&self, problem: &str) -> Error {
        let offset = self.copying.as_ref().map_or(0, |(_, offset)| *offset);
        Error::damaged("the snapshot", offset, problem)
    }

    fn decode(&mut self, mut piece: &[u8]) -> ReplayResult {
        let input = &mut piece;
        if input.try_get_u64_le()? != checksum(0, input) {
            return Err(ReplayError::Entry("has a wrong checksum"));
        }
        let kind = input.try_get_u8()?;
        match (kind, self.has_started && !self.has_ended) {
            (START, false) if !self.has_ended => self.start(input),
            (DATABASE, true) => self.add_database(input),
            (BYTES, true) => {
                let (file, offset) = self.copying.as_mut().ok_or(Malformed)?;
                file.write_at(input, *offset)?;
                *offset += input.len() as u64;
                if offset.is_multiple_of(SYNC_EVERY) {
                    file.sync()?;
                }
                Ok(())
            }
            (DELTAS, true) => self.add_deltas(&Change::decode(input)?),
            (END, true) if **input == (self.received.databases.len() as u32).to_le_bytes() => {
                self.has_ended = true;
                Ok(())
            }
            _ => Err(ReplayError::Entry("is out of place")),
        }
    }

    fn start(&mut self, input: &mut &[u8]) -> ReplayResult {
        let version = input.try_get_u32_le()?;
        if version > FORMAT_VERSION {
            let path = "the snapshot".into();
            return Err(Error::NewerFormat { path, version }.into());
        }
        self.received.position = RaftSnapshotMetadata {
            index: take_count(input)?,
            term: take_count(input)?,
            membership: MembershipEntry::decode(input)?,
        };
        self.has_started = true;
        Ok(())
    }

    fn add_database(&mut self, input: &mut &[u8]) -> ReplayResult {
        let shared = &self.received.shared;
        let databases = &mut self.received.databases;
        let record = DatabaseRecord {
            id: take_number(input)?,
            name: take_name(input)?.to_owned(),
            file: shared.new_id(),
            checkpointed: State::decode(input)?,
        };
        if databases.contains_key(&record.id) {
            return Err(ReplayError::Entry("repeats a database"));
        }
        let name = staged_name(record.file);
        databases.insert(record.id, record);
        self.copying = Some((shared.staging.create(&name)?, 0));
        Ok(())
    }

    fn add_deltas(&mut self, change: &Change<'_>) -> ReplayResult {
        let shared = &self.received.shared;
        let databases = &mut self.received.databases;
        let (Action::Pages(fragment), Some(record)) =
            (&change.action, databases.get_mut(&change.database))
        else {
            return Err(Malformed.into());
        };
        let file = shared.staging.open(&staged_name(record.file))?;
        // The commit's first fragment resizes the file, so the later ones find it at the new size.
        let state = match fragment.sequence {
            0 => record.checkpointed,
            _ => fragment.state,
        };
        let mut copy = Export { file, state };
        replay::apply(&mut copy, &mut record.checkpointed, fragment)
    }

    /// Reads and syncs every file.
    pub fn finish(mut self) -> Result<ReceivedRaftSnapshot> {
        if !self.has_ended {
            return Err(self.damaged("it ends too early"));
        }
        let staging = &self.received.shared.staging;
        for record in self.received.databases.values() {
            let file = staging.open(&staged_name(record.file))?;
            let (found, hashes) = measure(&file, record.checkpointed.page_size)?;
            if !found.has_same_pages(&record.checkpointed) {
                let name = &record.name;
                let problem = format!("the pages of \"{name}\" do not add up to its checksum");
                return Err(self.damaged(&problem));
            }
            file.sync()?;
            self.received.hashes.insert(record.file, hashes);
        }
        staging.sync()?;
        Ok(self.received)
    }
}

impl ReceivedRaftSnapshot {
    pub(crate) fn empty(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            position: RaftSnapshotMetadata::default(),
            databases: BTreeMap::new(),
            hashes: BTreeMap::new(),
        }
    }

    pub fn position(&self) -> &RaftSnapshotMetadata {
        &self.position
    }
}

impl Drop for ReceivedRaftSnapshot {
    fn drop(&mut self) {
        for record in self.databases.values() {
            remove_staged(&self.shared, record.file);
        }
    }
}

//! A Raft snapshot: a whole shard as a stream of bounded pieces, made while the shard is being written to.
//!
//! Nothing is pinned. Each base file is sent while checkpoints write to it, and then the deltas that repair
//! the copies (invariant 3). So each database arrives exactly as it was at some commit, which is no older
//! than the snapshot's position and may be newer.
//!
//! ```text
//! piece:  checksum u64 | kind u8 | its fields
//! ```

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod install;
mod receive;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bytes::BufMut;

use crate::codec::{FORMAT_VERSION, PutNumber, checksum, put_name};
use crate::database_list::DatabaseList;
use crate::entry::{Action, Change};
use crate::export::{LiveBaseFile, read_continuations};
use crate::folder::failed;
use crate::log::Hold;
use crate::shard::Shared;
use crate::{Database, Error, LogIndex, MembershipEntry, Result, Term};
pub(crate) use install::Install;
pub use receive::{RaftSnapshotReceiver, ReceivedRaftSnapshot};

const START: u8 = 1;
const DATABASE: u8 = 2;
const BYTES: u8 = 3;
const DELTAS: u8 = 4;
const END: u8 = 5;

/// Says where the log goes on after a Raft snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RaftSnapshotMetadata {
    /// The last entry that the snapshot makes obsolete.
    pub index: LogIndex,
    pub term: Term,
    pub membership: Option<MembershipEntry>,
}

pub struct RaftSnapshot {
    shared: Arc<Shared>,
    position: RaftSnapshotMetadata,
    databases: Vec<Arc<Database>>,
    _hold: Hold,
}

impl RaftSnapshot {
    pub(crate) fn take(shared: Arc<Shared>, database_list: &DatabaseList) -> Self {
        let hold = shared.log.hold(LogIndex::MIN);
        let applying = shared.applying.lock();
        let index = shared.unpublished_from.get() - 1;
        let position = RaftSnapshotMetadata {
            index,
            term: shared.log.term(index).expect("it is not purged"),
            membership: applying.membership.clone(),
        };
        let databases = database_list.all();
        drop(applying);
        let needed = databases.iter().map(|database| database.replay_from());
        hold.move_to(needed.fold(index + 1, Ord::min));
        Self {
            shared,
            position,
            databases,
            _hold: hold,
        }
    }

    pub fn position(&self) -> &RaftSnapshotMetadata {
        &self.position
    }

    /// Calls `send` with each piece, of about 1 MiB at most.
    pub fn write(&self, mut send: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
        let mut piece = Vec::new();
        let mut emit = |kind: u8, fill: &dyn Fn(&mut Vec<u8>)| {
            piece.clear();
            piece.put_u64_le(0);
            piece.put_u8(kind);
            fill(&mut piece);
            let sum = checksum(0, &piece[8..]);
            piece[..8].copy_from_slice(&sum.to_le_bytes());
            send(&piece).map_err(failed("send a snapshot of", self.shared.folder.path()))
        };
        emit(START, &|piece| {
            piece.put_u32_le(FORMAT_VERSION);
            piece.put_number(self.position.index);
            piece.put_number(self.position.term);
            MembershipEntry::encode(self.position.membership.as_ref(), piece);
        })?;

        let mut commit_ids = BTreeMap::new();
        let mut replay_from = LogIndex::MAX;
        for database in &self.databases {
            let base = match LiveBaseFile::open(database) {
                Err(Error::Dropped(_)) => continue,
                opened => opened?,
            };
            emit(DATABASE, &|piece| {
                piece.put_number(database.copy_id());
                put_name(piece, database.name());
                base.checkpointed.encode(piece);
            })?;
            base.copy(|bytes, _| emit(BYTES, &|piece| piece.put_slice(bytes)))?;
            commit_ids.insert(database.copy_id(), base.checkpointed.commit_id);
            replay_from = replay_from.min(base.replay_from);
        }

        let count = commit_ids.len() as u32;
        read_continuations(
            &self.shared,
            replay_from,
            commit_ids,
            |database, fragment| {
                let action = Action::Pages(*fragment);
                let change = Change { database, action };
                Ok(emit(DELTAS, &|piece| change.encode(piece))?)
            },
        )?;
        emit(END, &|piece| piece.put_u32_le(count))
    }
}

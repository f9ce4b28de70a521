//! A whole shard as a stream of bounded pieces, made while it is being written to.
//!
//! Nothing is pinned. Each base file is sent while checkpoints write to it, and then the deltas that repair
//! the copies (invariant 3). So each database arrives exactly as it was at some commit, which is no older
//! than the snapshot's position and may be newer.
//!
//! ```text
//! piece:  checksum u64 | kind u8 | its fields
//! ```

#[cfg(any(test, fuzzing))]
pub(crate) mod checks;
mod install;
mod receive;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bytes::BufMut;

use crate::codec::{FORMAT_VERSION, PutNumber, checksum, put_name};
use crate::entry::Action;
use crate::export::MovingBase;
use crate::folder::failed;
use crate::log::Hold;
use crate::shard::Shared;
use crate::{Database, Error, LogIndex, MembershipEntry, Result, Shard, Term, replay};
pub use receive::{ReceivedSnapshot, SnapshotReceiver};

const START: u8 = 1;
const DATABASE: u8 = 2;
const BYTES: u8 = 3;
const DELTAS: u8 = 4;
const END: u8 = 5;

/// Where the log goes on from a snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The last entry that is not needed.
    pub index: LogIndex,
    pub term: Term,
    pub membership: Option<MembershipEntry>,
}

pub struct Snapshot {
    shared: Arc<Shared>,
    position: Position,
    databases: Vec<Arc<Database>>,
    _hold: Hold,
}

impl Shard {
    /// Keeps the log from being purged until it is dropped.
    pub fn snapshot(&self) -> Snapshot {
        let shared = self.shared.clone();
        let hold = shared.log.hold(LogIndex::MIN);
        let applying = shared.applying.lock();
        let index = self.snapshot_index();
        let position = Position {
            index,
            term: shared.log.term(index).expect("it is not purged"),
            membership: applying.membership.clone(),
        };
        let databases = self.databases();
        drop(applying);
        let needed = databases.iter().map(|database| database.replay_from());
        hold.move_to(needed.fold(index + 1, Ord::min));
        Snapshot {
            shared,
            position,
            databases,
            _hold: hold,
        }
    }
}

impl Snapshot {
    pub fn position(&self) -> &Position {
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

        let (mut stamps, mut replay_from) = (BTreeMap::new(), LogIndex::MAX);
        for database in &self.databases {
            let base = match MovingBase::open(database) {
                Err(Error::Dropped(_)) => continue,
                opened => opened?,
            };
            emit(DATABASE, &|piece| {
                piece.put_number(database.copy_id());
                put_name(piece, database.name());
                base.saved.encode(piece);
            })?;
            base.copy(|bytes, _| emit(BYTES, &|piece| piece.put_slice(bytes)))?;
            stamps.insert(database.copy_id(), base.saved.stamp);
            replay_from = replay_from.min(base.replay_from);
        }

        let entries = replay_from..self.shared.log_end.get();
        replay::read_whole_commits(&self.shared.log, entries, |_, change| {
            // Nothing follows the copy past an install, so it stays at the state before that.
            if let Action::Pages(part) = &change.action
                && let Some(stamp) = stamps.get_mut(&change.database)
                && part.parent == *stamp
            {
                emit(DELTAS, &|piece| change.encode(piece))?;
                if part.is_last {
                    *stamp = part.state.stamp;
                }
            }
            Ok(())
        })?;
        emit(END, &|piece| piece.put_u32_le(stamps.len() as u32))
    }
}

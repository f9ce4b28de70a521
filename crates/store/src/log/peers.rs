//! How far a member has seen the other voters' logs come, by which it recognises one that was restored from an old
//! copy. The watermark keeps this over a restart.

use bytes::Buf;
use serde::{Deserialize, Serialize};

use super::EntryId;
use crate::codec::{Decoded, take_count, take_number};
use crate::{LogIndex, Term};

/// No more peers fit in the watermark's sector.
const MAX_PEERS: usize = 12;

/// What a member has on its disk. Neither the term nor the entry ever goes back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerProgress {
    pub term: Term,
    /// The entry is a committed one, which no leader replaces.
    pub entry: EntryId,
}

impl PeerProgress {
    /// Whether a watermark can hold these numbers, which a peer has sent.
    pub fn is_valid(&self) -> bool {
        let term = self.term.max(self.entry.term);
        u64::from(term).max(self.entry.index.into()) < crate::COUNT_LIMIT
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peers {
    /// The entry at which the Raft group was founded or last recovered. A recovery may take members back.
    founded_at: LogIndex,
    /// Each slot has a member and its progress. A free slot has member 0.
    slots: [(u64, PeerProgress); MAX_PEERS],
}

impl Peers {
    pub fn founded_at(&self) -> LogIndex {
        self.founded_at
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, PeerProgress)> {
        self.slots.iter().copied().filter(|(id, _)| *id != 0)
    }

    pub fn of(&self, member: u64) -> Option<PeerProgress> {
        let found = self.iter().find(|(id, _)| *id == member);
        found.map(|(_, progress)| progress)
    }

    /// Does nothing for a member that is not tracked.
    pub fn record(&mut self, member: u64, latest: PeerProgress) {
        if let Some((_, known)) = self.slots.iter_mut().find(|(id, _)| *id == member) {
            (known.term, known.entry) =
                (known.term.max(latest.term), known.entry.max(latest.entry));
        }
    }

    /// Tracks `members` from now on, and forgets the others.
    pub fn track(&mut self, founded_at: LogIndex, members: impl Iterator<Item = u64>) {
        let known = Some(std::mem::take(self)).filter(|known| known.founded_at == founded_at);
        self.founded_at = founded_at;
        for (slot, id) in self.slots.iter_mut().zip(members) {
            *slot = (id, known.and_then(|all| all.of(id)).unwrap_or_default());
        }
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = u64> {
        let fields = |&(id, PeerProgress { term, entry })| {
            [id, u64::from(term), entry.term.into(), entry.index.into()]
        };
        std::iter::once(self.founded_at.into()).chain(self.slots.iter().flat_map(fields))
    }

    pub(super) fn decode(input: &mut &[u8]) -> Decoded<Self> {
        let mut peers = Self {
            founded_at: take_number(input)?,
            ..Self::default()
        };
        for (id, progress) in &mut peers.slots {
            *id = input.try_get_u64_le()?;
            progress.term = take_count(input)?;
            progress.entry.term = take_count(input)?;
            progress.entry.index = take_count(input)?;
        }
        Ok(peers)
    }
}

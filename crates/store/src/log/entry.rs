//! What a log records: entries, votes, and how far the entries are committed.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::codec::{Decoded, take_count, take_number};
use crate::{LogIndex, Term};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    /// The entry that a new leader appends first.
    Empty,
    Changes,
    /// Compressed changes, which [`super::Log::read`] returns as plain ones.
    Compressed,
    Membership,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub index: LogIndex,
    pub term: Term,
    pub kind: EntryKind,
    pub payload: Bytes,
}

/// Entry ids are ordered as Raft compares the ends of two logs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EntryId {
    pub term: Term,
    pub index: LogIndex,
}

impl EntryId {
    /// An id that is ordered after every entry that there will ever be.
    pub fn never() -> Self {
        Self::end_of_term(Term::from(crate::COUNT_LIMIT - 1))
    }

    /// An id that is ordered after every entry of `term`, and before those of later terms.
    pub fn end_of_term(term: Term) -> Self {
        let index = LogIndex::MAX;
        Self { term, index }
    }
}

/// Of two votes that one member has cast, the greater is the later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Vote {
    pub term: Term,
    /// The member that got the vote, or 0 for none.
    pub candidate: u64,
}

impl Vote {
    pub(crate) fn decode(input: &mut &[u8]) -> Decoded<Self> {
        let term = take_count(input)?;
        let candidate = take_number(input)?;
        Ok(Self { term, candidate })
    }
}

/// What a batch records besides its entries.
#[derive(Clone, Copy, Debug, Default)]
pub struct BatchMetadata {
    pub vote: Option<Vote>,
    /// A majority has the entries up to this one, which must be in the log by the end of the batch.
    pub committed: Option<LogIndex>,
}

/// How an emptied log begins, in case the process dies before its first segment is there.
#[derive(Clone, Copy, Debug)]
pub struct LogReset {
    /// Segments before this one are void.
    pub sequence: u64,
    pub previous_term: Term,
    pub vote: Vote,
}

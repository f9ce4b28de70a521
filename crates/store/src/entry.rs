//! The payload of a log entry that changes databases: a time, request ids and a list of changes.

use bytes::{Buf, BufMut};

use crate::codec::{
    Decoded, Malformed, PutNumber, put_bytes, put_name, take_bytes, take_name, take_number,
};
use crate::delta::Delta;
use crate::log::{Entry, EntryKind, KEPT_BUFFER};
use crate::{CommitId, CopyId, FileId, State, Term};

/// The sender of a write chooses its id, so that it can recognise the write in the log. The high half of the id is the
/// only term in which the write may commit.
pub type RequestId = u128;

pub(crate) fn request_id(term: Term, random: u64) -> RequestId {
    RequestId::from(u64::from(term)) << 64 | RequestId::from(random)
}

pub(crate) fn term_of(request: RequestId) -> Term {
    Term::from((request >> 64) as u64)
}

/// The tag with which a change is stored. A node halts at a tag that it does not know, so a cluster may log a new kind
/// only once its cluster version says that every member can read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum RecordKind {
    Create = 1,
    Pages = 2,
    Install = 3,
    Drop = 4,
    Chunk = 5,
}

impl RecordKind {
    fn decode(tag: u8) -> Decoded<Self> {
        let all = [
            Self::Create,
            Self::Pages,
            Self::Install,
            Self::Drop,
            Self::Chunk,
        ];
        all.into_iter()
            .find(|&kind| kind as u8 == tag)
            .ok_or(Malformed)
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Payload<'a> {
    pub unix_micros: u64,
    pub requests: Vec<RequestId>,
    pub changes: Vec<Change<'a>>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Change<'a> {
    pub database: CopyId,
    pub action: Action<'a>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action<'a> {
    /// A new database whose first state is the staged file `file`.
    Create {
        name: &'a str,
        file: FileId,
        state: State,
    },
    Pages(Fragment<'a>),
    /// The staged file `file` replaces every page.
    Install {
        parent: CommitId,
        file: FileId,
        state: State,
    },
    Drop,
    /// A piece of the staged file that a creation or an install will name, for followers and the backup.
    Chunk {
        file: FileId,
        sequence: u32,
        offset: u64,
        bytes: &'a [u8],
    },
}

impl Action<'_> {
    /// How many fragments of the same commit came before this one. Only pages and chunks are numbered.
    pub fn sequence(&self) -> Option<u32> {
        match self {
            Self::Pages(Fragment { sequence, .. }) | Self::Chunk { sequence, .. } => {
                Some(*sequence)
            }
            _ => None,
        }
    }

    /// Whether this change completes its commit.
    pub fn is_last(&self) -> bool {
        match self {
            Self::Pages(fragment) => fragment.is_last,
            Self::Chunk { .. } => false,
            _ => true,
        }
    }
}

/// Some of a commit's deltas. The commit counts only once its last fragment is in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fragment<'a> {
    pub parent: CommitId,
    /// The resulting state. Its hashes are final only in the last fragment.
    pub state: State,
    /// The fewest pages that the database had at any point during the commit (invariant 4).
    pub min_page_count: u32,
    pub sequence: u32,
    pub is_last: bool,
    pub deltas: &'a [u8],
}

impl<'a> Fragment<'a> {
    /// Decodes the deltas, each of which must be for a page that the resulting state has. It ends at the first error.
    pub fn deltas(&self) -> impl Iterator<Item = Decoded<Delta<'a>>> {
        let mut input = self.deltas;
        std::iter::from_fn(move || {
            if input.is_empty() {
                return None;
            }
            match Delta::decode(&mut input, self.state.page_size) {
                Ok(delta) if (1..=self.state.page_count).contains(&delta.number) => Some(Ok(delta)),
                _ => {
                    input = &[];
                    Some(Err(Malformed))
                }
            }
        })
    }
}

/// Collects changes into one payload.
#[derive(Default)]
pub(crate) struct PayloadBuilder {
    requests: Vec<RequestId>,
    changes: Vec<u8>,
}

impl PayloadBuilder {
    pub fn size(&self) -> usize {
        self.changes.len()
    }

    pub fn add(&mut self, change: &Change<'_>, requests: &[RequestId]) {
        change.encode(&mut self.changes);
        self.requests.extend(requests);
    }

    /// Returns the payload, and leaves the builder empty.
    pub fn finish(&mut self, unix_micros: u64) -> Vec<u8> {
        let mut output = Vec::with_capacity(12 + 16 * self.requests.len() + self.changes.len());
        output.put_u64_le(unix_micros);
        output.put_u32_le(self.requests.len() as u32);
        for request in self.requests.drain(..) {
            output.put_u128_le(request);
        }
        output.append(&mut self.changes);
        self.changes.shrink_to(KEPT_BUFFER);
        output
    }
}

impl<'a> Payload<'a> {
    /// An entry of any other kind than [`EntryKind::Changes`] counts as having no changes.
    pub fn of(entry: &'a Entry) -> Decoded<Self> {
        match entry.kind {
            EntryKind::Changes => Self::decode(&entry.payload),
            _ => Ok(Self::default()),
        }
    }

    pub fn decode(mut input: &'a [u8]) -> Decoded<Self> {
        let unix_micros = input.try_get_u64_le()?;
        let requests = (0..input.try_get_u32_le()?)
            .map(|_| Ok(input.try_get_u128_le()?))
            .collect::<Decoded<_>>()?;
        let mut changes = Vec::new();
        while !input.is_empty() {
            changes.push(Change::decode(&mut input)?);
        }
        Ok(Self {
            unix_micros,
            requests,
            changes,
        })
    }
}

impl<'a> Change<'a> {
    pub fn encode(&self, output: &mut Vec<u8>) {
        output.put_number(self.database);
        match &self.action {
            Action::Create { name, file, state } => {
                output.put_u8(RecordKind::Create as u8);
                put_name(output, name);
                output.put_number(*file);
                state.encode(output);
            }
            Action::Pages(fragment) => {
                output.put_u8(RecordKind::Pages as u8);
                output.put_number(fragment.parent);
                fragment.state.encode(output);
                output.put_u32_le(fragment.min_page_count);
                output.put_u32_le(fragment.sequence);
                output.put_u8(fragment.is_last.into());
                put_bytes(output, fragment.deltas);
            }
            Action::Install {
                parent,
                file,
                state,
            } => {
                output.put_u8(RecordKind::Install as u8);
                output.put_number(*parent);
                output.put_number(*file);
                state.encode(output);
            }
            Action::Drop => output.put_u8(RecordKind::Drop as u8),
            Action::Chunk {
                file,
                sequence,
                offset,
                bytes,
            } => {
                output.put_u8(RecordKind::Chunk as u8);
                output.put_number(*file);
                output.put_u32_le(*sequence);
                output.put_u64_le(*offset);
                put_bytes(output, bytes);
            }
        }
    }

    pub fn decode(input: &mut &'a [u8]) -> Decoded<Self> {
        let database = take_number(input)?;
        let action = match RecordKind::decode(input.try_get_u8()?)? {
            RecordKind::Create => Action::Create {
                name: take_name(input)?,
                file: take_number(input)?,
                state: State::decode(input)?,
            },
            RecordKind::Pages => Action::Pages(Fragment {
                parent: take_number(input)?,
                state: State::decode(input)?,
                min_page_count: input.try_get_u32_le()?,
                sequence: input.try_get_u32_le()?,
                is_last: input.try_get_u8()? != 0,
                deltas: take_bytes(input)?,
            }),
            RecordKind::Install => Action::Install {
                parent: take_number(input)?,
                file: take_number(input)?,
                state: State::decode(input)?,
            },
            RecordKind::Drop => Action::Drop,
            RecordKind::Chunk => Action::Chunk {
                file: take_number(input)?,
                sequence: input.try_get_u32_le()?,
                offset: input.try_get_u64_le()?,
                bytes: take_bytes(input)?,
            },
        };
        Ok(Self { database, action })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_reads_back_and_a_cut_one_does_not() {
        let state = State {
            commit: 3_u64.into(),
            page_size: 512,
            page_count: 2,
            ..State::default()
        };
        let (name, parent, file) = ("app", CommitId::from(4_u64), FileId::from(5_u64));
        let fragment = Fragment {
            parent,
            state,
            min_page_count: 1,
            sequence: 6,
            is_last: true,
            deltas: b"deltas",
        };
        let install = Action::Install {
            parent,
            file,
            state,
        };
        let create = Action::Create { name, file, state };
        let changes =
            [create, install, Action::Drop, Action::Pages(fragment)].map(|action| Change {
                database: CopyId::from(9_u64),
                action,
            });
        let mut builder = PayloadBuilder::default();
        for change in &changes {
            builder.add(change, &[u128::MAX]);
        }
        let bytes = builder.finish(77);
        let expected = Payload {
            unix_micros: 77,
            requests: vec![u128::MAX; 4],
            changes: changes.into(),
        };
        assert_eq!(Payload::decode(&bytes), Ok(expected));
        assert_eq!(Payload::decode(&bytes[..bytes.len() - 1]), Err(Malformed));
    }
}

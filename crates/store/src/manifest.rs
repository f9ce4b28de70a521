//! The file that says what the base files hold, and which part of the log recovery needs.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};

use crate::codec::{
    Decoded, PutNumber, put_bytes, put_name, seal, take_bytes, take_count, take_index, take_name,
    take_number, unseal,
};
use crate::folder::Folder;
use crate::log::{LogReset, Vote};
use crate::{CopyId, Error, FileId, Handle, LogIndex, Result, State};

const MAGIC: &[u8; 8] = b"DOLERMAN";
pub(crate) const NAME: &str = "manifest";

pub(crate) struct Manifest {
    /// Replay starts at the first of these entries. It must reach the last, since a checkpoint may have
    /// begun to write what they hold.
    pub needed: Range<LogIndex>,
    pub databases: Vec<DatabaseRecord>,
    /// Dropped databases whose files may still be there.
    pub dropped: Vec<String>,
    /// The log is kept from this entry on, which may be earlier than `needed` for the sake of followers and the backup.
    pub kept_from: LogIndex,
    /// A manifest with a membership has exactly the databases that there were before the entry `needed.end`.
    pub membership: Option<MembershipEntry>,
    /// This is set while a Raft snapshot takes the place of the log.
    pub log_reset: Option<LogReset>,
}

/// The newest membership entry that has been applied. The store does not look inside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MembershipEntry {
    pub index: LogIndex,
    pub payload: Bytes,
}

impl MembershipEntry {
    pub(crate) fn encode(membership: Option<&Self>, output: &mut Vec<u8>) {
        output.put_number(membership.map_or(LogIndex::MIN, |known| known.index));
        let payload = membership.map_or(&[][..], |known| &known.payload);
        put_bytes(output, payload);
    }

    pub(crate) fn decode(input: &mut &[u8]) -> Decoded<Option<Self>> {
        let index = take_count(input)?;
        let payload = Bytes::copy_from_slice(take_bytes(input)?);
        Ok((index > LogIndex::MIN).then_some(Self { index, payload }))
    }
}

/// A database, its base file, and the last state that the file held whole.
pub(crate) struct DatabaseRecord {
    pub id: CopyId,
    pub name: String,
    pub file: FileId,
    pub checkpointed: State,
}

impl DatabaseRecord {
    pub fn new(id: CopyId, name: &str, file: FileId, checkpointed: State) -> Self {
        Self {
            id,
            name: name.to_owned(),
            file,
            checkpointed,
        }
    }
}

impl Manifest {
    /// A folder without a manifest is new, and has never purged its log.
    pub fn read(folder: &Folder) -> Result<Self> {
        if !folder.contains(NAME)? {
            return Ok(Self::empty());
        }
        let file = folder.open(NAME)?;
        Self::unseal(&file, &file.read_all()?)
    }

    pub fn empty() -> Self {
        let first = LogIndex::FIRST;
        Self {
            needed: first..first,
            databases: Vec::new(),
            dropped: Vec::new(),
            kept_from: first,
            membership: None,
            log_reset: None,
        }
    }

    /// The error for a folder that should have a manifest and has none.
    pub fn missing(folder: &Folder) -> Error {
        Error::damaged(folder.path_of(NAME), 0, "it is missing")
    }

    /// Decodes `bytes`, which were read from `file`.
    pub fn unseal(file: &Handle, bytes: &[u8]) -> Result<Self> {
        unseal(file, MAGIC, bytes, Self::decode)
    }

    fn decode(input: &mut &[u8]) -> Decoded<Self> {
        let needed = take_index(input)?..take_index(input)?;
        let mut databases = Vec::new();
        for _ in 0..input.try_get_u32_le()? {
            databases.push(DatabaseRecord {
                id: take_number(input)?,
                name: take_name(input)?.to_owned(),
                file: take_number(input)?,
                checkpointed: State::decode(input)?,
            });
        }
        let dropped = (0..input.try_get_u32_le()?)
            .map(|_| take_name(input).map(str::to_owned))
            .collect::<Decoded<_>>()?;
        let mut manifest = Self {
            needed,
            databases,
            dropped,
            kept_from: take_index(input)?,
            membership: MembershipEntry::decode(input)?,
            log_reset: None,
        };
        if input.has_remaining() {
            manifest.log_reset = Some(LogReset {
                sequence: take_count(input)?,
                previous_term: take_count(input)?,
                vote: Vote::decode(input)?,
            });
        }
        Ok(manifest)
    }

    /// Replaces the folder's manifest atomically and durably.
    pub fn write(&self, folder: &Folder) -> Result<()> {
        folder.replace(NAME, &seal(MAGIC, &self.encode()))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut body = Vec::new();
        body.put_number(self.needed.start);
        body.put_number(self.needed.end);
        body.put_u32_le(self.databases.len() as u32);
        for record in &self.databases {
            body.put_number(record.id);
            put_name(&mut body, &record.name);
            body.put_number(record.file);
            record.checkpointed.encode(&mut body);
        }
        body.put_u32_le(self.dropped.len() as u32);
        for name in &self.dropped {
            put_name(&mut body, name);
        }
        body.put_number(self.kept_from);
        MembershipEntry::encode(self.membership.as_ref(), &mut body);
        if let Some(start) = self.log_reset {
            body.put_number(start.sequence);
            body.put_number(start.previous_term);
            body.put_number(start.vote.term);
            body.put_number(start.vote.candidate);
        }
        body
    }
}

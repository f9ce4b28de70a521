//! Whether this server may write to an archive, and where it goes on.
//!
//! | The archive's last segment                                  | Then                        |
//! |-------------------------------------------------------------|-----------------------------|
//! | There is none                                               | the first timeline          |
//! | ends with an entry of this log                              | it goes on                  |
//! | is this server's, but the entries after it have been purged | a new timeline, after a gap |
//! | is anything else                                            | refused, unless taken over  |
//!
//! A restored folder is no exception. A stopped or idle original leaves no sign that it will come back.

use std::path::Path;
use std::{fs, io};

use dolerite_store::log::EntryKind::{Changes, Packed};
use dolerite_store::{Shard, replace_file};
use serde::{Deserialize, Serialize};

use crate::error::failed;
use crate::format::{Origin, SegmentHeader, checksum};
use crate::takeover::Takeover;
use crate::{Error, Result, Time};

pub(crate) const IDENTITY_FILE: &str = "backup-identity";

/// What a data folder knows of itself.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub owner: u64,
    /// Kept until the folder has a timeline of its own.
    pub restored: Option<RestoredFrom>,
    /// Another folder with this owner may be the archive's, so a purged log no longer passes for its.
    pub was_refused: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct RestoredFrom {
    pub archive: u64,
    /// The last that the archive had then. It is 0 with several shards, where that shows nothing of the others.
    pub last_segment: u64,
    pub timeline: u64,
    pub index: u64,
}

pub(crate) fn random_id() -> u64 {
    getrandom::u64().expect("the system has a source of randomness")
}

impl Identity {
    pub fn read_or_create(data: &Path) -> Result<Self> {
        let path = data.join(IDENTITY_FILE);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let identity = Self {
                    owner: random_id(),
                    restored: None,
                    was_refused: false,
                };
                identity.write(data).map(|()| identity)
            }
            read => read
                .and_then(|bytes| postcard::from_bytes(&bytes).map_err(io::Error::other))
                .map_err(failed("read", &path)),
        }
    }

    pub fn write(&self, data: &Path) -> Result<()> {
        let bytes = postcard::to_stdvec(self).expect("it is plain data");
        Ok(replace_file(data, IDENTITY_FILE, &bytes)?)
    }
}

pub(crate) enum Claim {
    GoOn,
    NewTimeline(Origin),
    /// A newer leader has shipped entries that this node has yet to apply.
    Wait,
}

pub(crate) struct Claimant<'a> {
    pub shard: &'a Shard,
    pub url: String,
    pub identity: Identity,
    pub is_in_cluster: bool,
    pub takeover: &'a Takeover,
}

impl Claimant<'_> {
    pub fn claim(&self, head: &SegmentHeader) -> Result<Claim> {
        let (log, committed) = (self.shard.log(), self.shard.commit_index());
        let is_owner = head.owner == self.identity.owner;
        let is_behind = committed + 1 < head.next_index;
        let agrees = match head.last_change.filter(|_| !is_behind) {
            Some(mark) => match log.read(mark.index) {
                Err(dolerite_store::Error::NotInLog(_)) => is_owner && !self.identity.was_refused,
                entry => checksum(&entry?.payload) == mark.checksum,
            },
            None => is_owner && !is_behind,
        };
        // After `cluster recover`, this log may have changes where the archive has a lost leader's elections.
        let end = head.next_index.min(log.indexes().end);
        let mut after_mark = head.last_change.map_or(end, |mark| mark.index + 1)..end;
        let has_more = after_mark.any(|index| matches!(log.kind(index), Some(Changes | Packed)));
        if agrees && !has_more && log.indexes().start <= head.next_index {
            return Ok(Claim::GoOn);
        } else if agrees {
            return Ok(Claim::NewTimeline(gap_after(head)));
        } else if is_owner && is_behind && self.is_in_cluster {
            return Ok(Claim::Wait);
        }
        let restored = self
            .identity
            .restored
            .filter(|from| from.archive == head.archive);
        let problem = match restored {
            Some(from) if self.takeover.is_allowed() => {
                let RestoredFrom {
                    timeline, index, ..
                } = from;
                return Ok(Claim::NewTimeline(Origin::Restore { timeline, index }));
            }
            None if self.takeover.is_allowed() => return Ok(Claim::NewTimeline(Origin::New)),
            Some(from) if from.last_segment == 0 || from.last_segment == head.number => {
                "belongs to the server that this folder was restored from, which may still be running or may start again"
            }
            Some(_) => {
                "has been written to since this folder was restored, by a server that may still be running"
            }
            None if is_owner => {
                "holds commits that this data folder lacks, so the folder is an old copy"
            }
            None => "belongs to another server",
        };
        Err(refusal(&self.url, problem, self.takeover.advice()))
    }
}

/// The last moment that the timeline has, up to this segment.
pub(crate) fn end_of(head: &SegmentHeader) -> Time {
    let began = head.timeline.began;
    head.last_change.map_or(began, |mark| mark.time.max(began))
}

pub(crate) fn gap_after(head: &SegmentHeader) -> Origin {
    let after = end_of(head);
    Origin::Gap { after }
}

fn refusal(url: &str, problem: &str, advice: &str) -> Error {
    Error::Refused(format!(
        "the backup at {url} {problem}. Give this server a --backup of its own, or get that one's data with \
         `dolerite restore` into a new folder. If the other server is gone for good, {advice}"
    ))
}

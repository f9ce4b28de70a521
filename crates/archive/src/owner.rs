//! Decides whether this server may write to an archive, and in which timeline.
//!
//! | The archive's last segment                                  | The server                            |
//! |-------------------------------------------------------------|---------------------------------------|
//! | does not exist                                              | begins the first timeline             |
//! | ends with an entry of this log                              | continues the timeline                |
//! | is this server's, but the entries after it have been purged | begins a new timeline, after a gap    |
//! | is anything else                                            | is refused, unless it may take over   |
//!
//! A restored folder is refused too, because an original that is stopped or idle looks the same as one that is gone.

use std::path::{Path, PathBuf};
use std::{fs, io};

use dolerite_store::log::EntryKind::{Changes, Compressed};
use dolerite_store::{LogIndex, Shard, replace_file};
use serde::{Deserialize, Serialize};

use crate::error::failed;
use crate::format::{Origin, SegmentHeader, checksum};
use crate::takeover::Takeover;
use crate::{Error, ReadClusterId, Result};

pub(crate) const IDENTITY_FILE: &str = "backup-identity";

/// The contents of [`IDENTITY_FILE`], by which a data folder recognizes its archive.
#[derive(Serialize, Deserialize)]
pub(crate) struct Identity {
    /// The owner id in the segments that this folder writes.
    id: u64,
    /// Where the folder was restored from. This is cleared once the folder has a timeline of its own.
    restored: Option<RestoredFrom>,
    /// After a refusal, the archive may belong to a copy of this folder, so an equal id no longer proves ownership.
    was_refused: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct RestoredFrom {
    pub archive: u64,
    /// The archive's last segment at the time of the restore. It is 0 with several shards, because shard 0's
    /// segments do not show whether the others have been written to.
    pub last_segment: u64,
    pub timeline: u64,
    pub index: LogIndex,
}

pub(crate) fn random_id() -> u64 {
    dolerite_platform::random::u64().expect("the system has a source of randomness")
}

impl Identity {
    /// Gives the folder `data` a new identity.
    pub fn create(data: &Path, restored: Option<RestoredFrom>) -> Result<Self> {
        let identity = Self {
            id: random_id(),
            restored,
            was_refused: false,
        };
        identity.write(data)?;
        Ok(identity)
    }

    fn read_or_create(data: &Path) -> Result<Self> {
        let path = data.join(IDENTITY_FILE);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::create(data, None),
            read => read
                .and_then(|bytes| postcard::from_bytes(&bytes).map_err(io::Error::other))
                .map_err(failed("read", &path)),
        }
    }

    fn write(&self, data: &Path) -> Result<()> {
        let bytes = postcard::to_stdvec(self).expect("it is plain data");
        Ok(replace_file(data, IDENTITY_FILE, &bytes)?)
    }
}

/// How a server that is not refused attaches to an archive.
pub(crate) enum Attach {
    Continue,
    NewTimeline(Origin),
    /// A newer leader has shipped entries that this node has not applied yet.
    Wait,
}

/// This server in its role as an archive's owner. The nodes of a cluster share one owner id.
pub(crate) struct Owner {
    data: PathBuf,
    identity: Identity,
    read_cluster_id: Option<ReadClusterId>,
    takeover: Takeover,
}

impl Owner {
    pub fn load(
        data: &Path,
        read_cluster_id: Option<ReadClusterId>,
        takes_over: bool,
    ) -> Result<Self> {
        Ok(Self {
            data: data.to_owned(),
            identity: Identity::read_or_create(data)?,
            read_cluster_id,
            takeover: Takeover::load(data, takes_over)?,
        })
    }

    pub fn is_cluster(&self) -> bool {
        self.read_cluster_id.is_some()
    }

    /// Adopts the cluster's id, if this is a node of one. Returns false while the node does not know that id.
    pub fn resolve_id(&mut self, shard: &Shard) -> bool {
        if let Some(read_cluster_id) = self.read_cluster_id {
            let Some(id) = read_cluster_id(shard) else {
                return false;
            };
            self.identity.id = id;
        }
        true
    }

    /// The id to write in segments. Call [`Owner::resolve_id`] first.
    pub fn id(&self) -> u64 {
        self.identity.id
    }

    pub fn takeover(&mut self) -> &mut Takeover {
        &mut self.takeover
    }

    /// Decides how to attach to the archive at `url`, which ends with `head`, or fails with [`Error::Refused`].
    pub fn check(&self, shard: &Shard, url: &str, head: &SegmentHeader) -> Result<Attach> {
        let log = shard.log();
        let is_owner = head.owner == self.identity.id;
        let is_behind = shard.applied_index() + 1 < head.next_index;
        let log_matches = match head.last_change.filter(|_| !is_behind) {
            Some(mark) => match log.read(mark.index) {
                Err(dolerite_store::Error::NotInLog(_)) => is_owner && !self.identity.was_refused,
                entry => checksum(&entry?.payload) == mark.checksum,
            },
            None => is_owner && !is_behind,
        };
        if !log_matches {
            if is_owner && is_behind && self.is_cluster() {
                return Ok(Attach::Wait);
            }
            return self.take_over(url, head).map(Attach::NewTimeline);
        }
        // After `cluster recover`, this log may have changes where the archive has a lost leader's elections.
        let end = head.next_index.min(log.indexes().end);
        let start = head.last_change.map_or(end, |mark| mark.index + 1);
        let has_diverged = start
            .up_to(end)
            .any(|index| matches!(log.kind(index), Some(Changes | Compressed)));
        if has_diverged || log.indexes().start > head.next_index {
            return Ok(Attach::NewTimeline(Origin::Gap {
                after: head.end_time(),
            }));
        }
        Ok(Attach::Continue)
    }

    /// Returns the origin of the timeline that takes over another server's archive, if that is allowed.
    fn take_over(&self, url: &str, head: &SegmentHeader) -> Result<Origin> {
        let restored = self
            .identity
            .restored
            .filter(|from| from.archive == head.archive);
        if self.takeover.is_allowed() {
            return Ok(restored.map_or(Origin::New, |from| Origin::Restore {
                timeline: from.timeline,
                index: from.index,
            }));
        }
        let problem = match restored {
            Some(from) if from.last_segment == 0 || from.last_segment == head.number => {
                "belongs to the server that this folder was restored from, which may still be running or may start again"
            }
            Some(_) => {
                "has been written to since this folder was restored, by a server that may still be running"
            }
            None if head.owner == self.identity.id => {
                "holds commits that this data folder lacks, so the folder is an old copy"
            }
            None => "belongs to another server",
        };
        let advice = self.takeover.advice();
        Err(Error::Refused(format!(
            "the backup at {url} {problem}. Give this server a --backup of its own, or get that one's data with \
             `dolerite restore` into a new folder. If the other server is gone for good, {advice}"
        )))
    }

    /// Records that the archive is now this server's. A takeover or a restore can begin only one timeline.
    pub fn record_attached(&mut self) -> Result<()> {
        self.takeover.spend();
        if self.identity.restored.is_some() || self.identity.was_refused {
            self.identity.restored = None;
            self.identity.was_refused = false;
            self.identity.write(&self.data)?;
        }
        Ok(())
    }

    pub fn record_refused(&mut self) -> Result<()> {
        self.identity.was_refused = true;
        self.identity.write(&self.data)
    }
}

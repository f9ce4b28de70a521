//! Entries from the nearest place that has them: the local log, cached segments, or the archive.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use dolerite_store::Shard;
use dolerite_store::log::EntryKind;

use crate::format::{Manifest, SnapshotName, Timeline, segment_name};
use crate::route::{self, Source, Visit};
use crate::segments::{self, Cursor, Entry, Shelf};
use crate::{Backup, Bucket, Error, HistorySource, Phase, Result};

/// What a small file takes on disk.
const LEAST_CHARGE: u64 = 4096;

/// Segments in local files. The first in are the first out.
pub(super) struct Segments {
    folder: PathBuf,
    limit: u64,
    /// Each file with its size, and the sum of those.
    kept: RefCell<(VecDeque<(PathBuf, u64)>, u64)>,
}

impl Segments {
    pub fn new(folder: PathBuf, limit: u64) -> Self {
        Self {
            folder,
            limit,
            kept: RefCell::default(),
        }
    }
}

/// Those of one archive, in case it is emptied and begun again.
struct SegmentsOf<'a>(&'a Segments, u64);

impl SegmentsOf<'_> {
    fn path(&self, number: u64) -> PathBuf {
        self.0.folder.join(format!("{:016x}-{number:016x}", self.1))
    }
}

/// A file that cannot be written or read is fetched again.
impl Shelf for SegmentsOf<'_> {
    fn has(&self, number: u64) -> bool {
        self.path(number).exists()
    }

    fn take(&self, number: u64) -> Option<Bytes> {
        fs::read(self.path(number)).ok().map(Bytes::from)
    }

    fn note(&self, number: u64, bytes: &Bytes) {
        let (path, (files, total)) = (self.path(number), &mut *self.0.kept.borrow_mut());
        if path.exists() {
            return;
        } else if fs::write(&path, bytes).is_err() {
            let _ = fs::remove_file(&path);
            return;
        }
        let size = LEAST_CHARGE.max(bytes.len() as u64);
        files.push_back((path, size));
        *total += size;
        while let Some((path, size)) = files.pop_front_if(|_| *total > self.0.limit) {
            let _ = fs::remove_file(path);
            *total -= size;
        }
    }
}

pub(super) struct Nearby<'a> {
    bucket: &'a Bucket,
    /// If this node has the shard.
    backup: Option<&'a Backup>,
    /// If it has not.
    last_segment: Option<u64>,
    segments: &'a Segments,
    snapshots: Vec<SnapshotName>,
    /// The archive's last, if that has no snapshot yet. The local log then goes on from none of them.
    young_timeline: Option<Timeline>,
    manifests: RefCell<BTreeMap<SnapshotName, Arc<Manifest>>>,
}

impl<'a> Nearby<'a> {
    pub fn new(history: &'a HistorySource, segments: &'a Segments) -> Result<Self> {
        let (bucket, backup, head) = match history {
            HistorySource::Local(backup) => (&backup.bucket, Some(&**backup), None),
            HistorySource::Archive(bucket, index) => {
                (bucket, None, Some(bucket.head_with(*index)?))
            }
        };
        let own_timeline = match backup
            .map(Backup::status)
            .map(|own| (own.phase, own.error, own.timeline))
        {
            Some((Phase::Refused, Some(error), _)) => return Err(Error::Refused(error)),
            None | Some((Phase::Standby, ..)) => None,
            Some((_, _, timeline)) => Some(timeline.ok_or(Error::NotAttached)?),
        };
        let (snapshots, last_segment) =
            (bucket.snapshots()?, head.as_ref().map(|head| head.number));
        let mut young_timeline = None;
        if let Some(newest) = snapshots
            .last()
            .filter(|newest| Some(newest.timeline) != own_timeline)
        {
            let head =
                head.map_or_else(|| bucket.head(newest.first_segment), |head| Ok(Some(head)))?;
            young_timeline = head
                .map(|head| head.timeline)
                .filter(|last| last.number != newest.timeline);
        }
        Ok(Self {
            snapshots,
            young_timeline,
            manifests: RefCell::default(),
            bucket,
            backup,
            last_segment,
            segments,
        })
    }

    /// Returns whether there is another way than by the snapshot that `error` names.
    pub fn give_up_snapshot(&mut self, error: &Error) -> bool {
        route::give_up_snapshot(self.bucket, &mut self.snapshots, error)
    }

    fn read_locally(shard: &Shard, cursor: &mut Cursor, visit: &mut Visit<'_>) -> Result<()> {
        for index in cursor.index..=shard.commit_index() {
            let entry = shard.log().read(index)?;
            let has_changes = entry.kind == EntryKind::Changes;
            let (payload, source) = (
                if has_changes { &entry.payload[..] } else { &[] },
                "the log",
            );
            if visit(&Entry {
                index,
                payload,
                source,
            })?
            .is_break()
            {
                break;
            }
            cursor.index += 1;
        }
        Ok(())
    }
}

impl Source for Nearby<'_> {
    fn bucket(&self) -> &Bucket {
        self.bucket
    }

    fn snapshots(&self) -> &[SnapshotName] {
        &self.snapshots
    }

    fn manifest(&self, snapshot: &SnapshotName) -> Result<Arc<Manifest>> {
        if let Some(manifest) = self.manifests.borrow().get(snapshot) {
            return Ok(manifest.clone());
        }
        let manifest = Arc::new(self.bucket().manifest(snapshot)?);
        self.manifests
            .borrow_mut()
            .insert(*snapshot, manifest.clone());
        Ok(manifest)
    }

    fn last_timeline(&self) -> Result<Option<Timeline>> {
        Ok(self.young_timeline.clone())
    }

    fn read(&self, manifest: &Manifest, cursor: &mut Cursor, visit: &mut Visit<'_>) -> Result<()> {
        let bucket = self.bucket;
        let shelf = &SegmentsOf(self.segments, manifest.archive);
        let archived = segments::Segments {
            bucket,
            manifest,
            last: self.last_segment,
            read_ahead: segments::READ_AHEAD,
            shelf,
        };
        let Some(shard) = self.backup.map(|backup| &backup.shard) else {
            return archived.read(cursor, visit).map(drop);
        };
        let log = shard.log();
        let newest = self
            .snapshots
            .last()
            .filter(|_| self.young_timeline.is_none());
        let is_current = newest.is_some_and(|newest| newest.timeline == manifest.name.timeline);
        let _hold = is_current.then(|| log.hold(cursor.index));
        let local_from = if is_current {
            log.indexes().start
        } else {
            u64::MAX
        };
        if cursor.index < local_from {
            let mut has_ended = false;
            let flow = archived.read(cursor, |entry| match entry.index < local_from {
                true => visit(entry).inspect(|flow| has_ended = flow.is_break()),
                false => Ok(ControlFlow::Break(())),
            })?;
            match flow {
                _ if has_ended => return Ok(()),
                _ if cursor.index >= local_from => {}
                // An earlier timeline ends where the next segment is another's.
                ControlFlow::Break(()) if !is_current => return Ok(()),
                ControlFlow::Break(()) => {
                    let message = "that point fell in a gap of the backup";
                    return Err(Error::NotKept(message.to_owned()));
                }
                ControlFlow::Continue(()) => {
                    return Err(Error::Missing(
                        bucket.url_of(&segment_name(cursor.segment + 1)),
                    ));
                }
            }
        }
        Self::read_locally(shard, cursor, visit)
    }
}

//! Reads entries from the nearest place that has them: the local log, cached segments, or the archive.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use dolerite_store::log::EntryKind;
use dolerite_store::{LogIndex, Shard};

use crate::format::{BaseBackupName, Manifest, Timeline, segment_name};
use crate::plan::{self, ArchiveView, OnEntry};
use crate::segments::{self, Cursor, Entry, SegmentCache};
use crate::{Backup, Bucket, Error, HistorySource, Phase, Result, catalog};

/// The disk space that even the smallest file takes.
const MIN_FILE_SIZE: u64 = 4096;

/// A FIFO cache of segments in local files.
pub(super) struct SegmentFiles {
    folder: PathBuf,
    limit: u64,
    /// Each file with its size, and the sum of those.
    kept: RefCell<(VecDeque<(PathBuf, u64)>, u64)>,
}

impl SegmentFiles {
    pub fn new(folder: PathBuf, limit: u64) -> Self {
        Self {
            folder,
            limit,
            kept: RefCell::default(),
        }
    }
}

/// The cached segments of one archive. Files are named by its id, in case the archive is emptied and begun again.
struct SegmentsOf<'a>(&'a SegmentFiles, u64);

impl SegmentsOf<'_> {
    fn path(&self, number: u64) -> PathBuf {
        self.0.folder.join(format!("{:016x}-{number:016x}", self.1))
    }
}

/// A file that cannot be written or read is fetched again.
impl SegmentCache for SegmentsOf<'_> {
    fn contains(&self, number: u64) -> bool {
        self.path(number).exists()
    }

    fn get(&self, number: u64) -> Option<Bytes> {
        fs::read(self.path(number)).ok().map(Bytes::from)
    }

    fn insert(&self, number: u64, bytes: &Bytes) {
        let (path, (files, total)) = (self.path(number), &mut *self.0.kept.borrow_mut());
        if path.exists() {
            return;
        } else if fs::write(&path, bytes).is_err() {
            let _ = fs::remove_file(&path);
            return;
        }
        let size = MIN_FILE_SIZE.max(bytes.len() as u64);
        files.push_back((path, size));
        *total += size;
        while let Some((path, size)) = files.pop_front_if(|_| *total > self.0.limit) {
            let _ = fs::remove_file(path);
            *total -= size;
        }
    }
}

pub(super) struct CachedArchive<'a> {
    bucket: &'a Bucket,
    /// The running backup, if this node has the shard.
    backup: Option<&'a Backup>,
    /// The archive's last segment, if this node lacks the shard.
    last_segment: Option<u64>,
    segments: &'a SegmentFiles,
    base_backups: Vec<BaseBackupName>,
    /// The archive's last timeline, if that has no base backup yet. The local log then continues none of the base
    /// backups.
    unfinished_timeline: Option<Timeline>,
    manifests: RefCell<BTreeMap<BaseBackupName, Arc<Manifest>>>,
}

impl<'a> CachedArchive<'a> {
    pub fn new(history: &'a HistorySource, segments: &'a SegmentFiles) -> Result<Self> {
        let (bucket, backup, head) = match history {
            HistorySource::Local(backup) => (&backup.bucket, Some(&**backup), None),
            HistorySource::Archive(bucket, index) => {
                (bucket, None, Some(catalog::head_with(bucket, *index)?))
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
        let (base_backups, last_segment) = (
            catalog::base_backups(bucket)?,
            head.as_ref().map(|head| head.number),
        );
        let mut unfinished_timeline = None;
        if let Some(newest) = base_backups
            .last()
            .filter(|newest| Some(newest.timeline) != own_timeline)
        {
            let head = head.map_or_else(
                || catalog::head(bucket, newest.first_segment),
                |head| Ok(Some(head)),
            )?;
            unfinished_timeline = head
                .map(|head| head.timeline)
                .filter(|last| last.number != newest.timeline);
        }
        Ok(Self {
            base_backups,
            unfinished_timeline,
            manifests: RefCell::default(),
            bucket,
            backup,
            last_segment,
            segments,
        })
    }

    /// Excludes the base backup that `error` names, and returns whether an earlier one can replace it.
    pub fn exclude_base_backup(&mut self, error: &Error) -> bool {
        plan::exclude_base_backup(self.bucket, &mut self.base_backups, error)
    }

    fn read_locally(shard: &Shard, cursor: &mut Cursor, on_entry: &mut OnEntry<'_>) -> Result<()> {
        for index in cursor.index.up_to(shard.applied_index() + 1) {
            let entry = shard.log().read(index)?;
            let has_changes = entry.kind == EntryKind::Changes;
            let payload = if has_changes { &entry.payload[..] } else { &[] };
            let entry = Entry {
                index,
                payload,
                source: "the log",
            };
            if on_entry(&entry)?.is_break() {
                break;
            }
            cursor.index += 1;
        }
        Ok(())
    }
}

impl ArchiveView for CachedArchive<'_> {
    fn bucket(&self) -> &Bucket {
        self.bucket
    }

    fn base_backups(&self) -> &[BaseBackupName] {
        &self.base_backups
    }

    fn manifest(&self, base_backup: &BaseBackupName) -> Result<Arc<Manifest>> {
        if let Some(manifest) = self.manifests.borrow().get(base_backup) {
            return Ok(manifest.clone());
        }
        let manifest = Arc::new(catalog::manifest(self.bucket, base_backup)?);
        self.manifests
            .borrow_mut()
            .insert(*base_backup, manifest.clone());
        Ok(manifest)
    }

    fn last_timeline(&self) -> Result<Option<Timeline>> {
        Ok(self.unfinished_timeline.clone())
    }

    fn read(
        &self,
        manifest: &Manifest,
        cursor: &mut Cursor,
        on_entry: &mut OnEntry<'_>,
    ) -> Result<()> {
        let bucket = self.bucket;
        let cache = &SegmentsOf(self.segments, manifest.archive);
        let archived = segments::SegmentReader {
            bucket,
            manifest,
            last: self.last_segment,
            read_ahead: segments::READ_AHEAD,
            cache,
        };
        let Some(shard) = self.backup.map(|backup| &backup.shard) else {
            return archived.read(cursor, on_entry).map(drop);
        };
        let log = shard.log();
        let newest = self
            .base_backups
            .last()
            .filter(|_| self.unfinished_timeline.is_none());
        let is_current = newest.is_some_and(|newest| newest.timeline == manifest.name.timeline);
        let _hold = is_current.then(|| log.hold(cursor.index));
        let local_from = if is_current {
            log.indexes().start
        } else {
            LogIndex::MAX
        };
        if cursor.index < local_from {
            let mut has_ended = false;
            let flow = archived.read(cursor, |entry| {
                if entry.index < local_from {
                    on_entry(entry).inspect(|flow| has_ended = flow.is_break())
                } else {
                    Ok(ControlFlow::Break(()))
                }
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
        Self::read_locally(shard, cursor, on_entry)
    }
}
